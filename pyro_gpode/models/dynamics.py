"""Dynamics carry initial states along a drawn field."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from pyro.poutine.runtime import effectful
from torch import Tensor

from pyro_gpode.data.batch import Batch
from pyro_gpode.fields.drawn import DrawnField, Function
from pyro_gpode.solvers.ode import Solver


class Dynamics:
    """The equations of motion for each draw of the global sites. Subclasses are dataclasses."""

    field: DrawnField
    solver: Solver

    def solve(self, state: Tensor, batch: Batch) -> Tensor:
        """The path `(..., sequence, time, state)` through `(..., sequence, state)`.

        The state holds at each sequence's first context row. This is a Pyro effect of type
        `solve`, so a handler such as the filter can see it and stand in for it.
        """
        return _solve(self, state, batch)

    def integrate(self, state: Tensor, batch: Batch) -> Tensor:
        """As `solve`, with exactly one leading axis, that of the draws. A subclass gives this."""
        raise NotImplementedError

    def drift_paths(self, state: Tensor, batch: Batch) -> Tensor:
        """As `integrate`, along the field alone."""
        return self.solver.rollout(self.field, state, batch.t, batch.u, batch.start)

    def obstacle(self, like: Tensor) -> str | None:
        """What keeps it off the compiled back end, if anything does."""
        return self.solver.obstacle(self.field, like)

    def plus(self, name: str, rate: Callable[[Tensor], Tensor]) -> Self:
        """With one more term in the field, in standardized units.

        `rate` maps the state followed by the inputs, `(draw, row, input)`, to `(draw, row, state)`.
        """
        changed: Any = self
        terms = self.field.terms | {name: (Function(rate),)}
        return replace(changed, field=replace(self.field, terms=terms))

    def _through(self, state: Tensor, batch: Batch) -> Tensor:
        state, leading = by_draw(state, self.field.draws)
        path = self.integrate(state, batch)
        return path.reshape(*leading, *path.shape[1:])


@dataclass(frozen=True)
class ODE(Dynamics):
    """`dz/dt = f(z, u)`."""

    field: DrawnField
    solver: Solver

    def integrate(self, state: Tensor, batch: Batch) -> Tensor:
        return self.drift_paths(state, batch)


@effectful(type="solve")
def _solve(dynamics: Dynamics, state: Tensor, batch: Batch) -> Tensor:
    return dynamics._through(state, batch)


def by_draw(state: Tensor, draws: int) -> tuple[Tensor, tuple[int, ...]]:
    """`(..., sequence, state)` as `(draw, sequence, state)`, and the axes to give back to it."""
    flat = state.reshape(-1, *state.shape[-2:])
    if len(flat) < draws:
        return flat.expand(draws, -1, -1), (draws,)
    return flat, tuple(state.shape[:-2])
