"""What `forward` builds from a draw of the global sites: a system, and the way to solve it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from pyro.ops.provenance import ProvenanceTensor, get_provenance, track_provenance
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import effectful
from torch import Tensor

from pyro_gpode.data.batch import Batch
from pyro_gpode.data.scaling import Scaling
from pyro_gpode.errors import UsageError
from pyro_gpode.fields.drawn import DrawnField, Function, Part
from pyro_gpode.models.plan import Plan, lengths_in
from pyro_gpode.solvers import engine
from pyro_gpode.solvers.belief import Belief
from pyro_gpode.solvers.grid import Clock
from pyro_gpode.solvers.runaways import INFINITY
from pyro_gpode.solvers.schedule import Forcing, Schedule
from pyro_gpode.solvers.steppers import Stepper
from pyro_gpode.solvers.system import System


@dataclass(frozen=True)
class Dynamics:
    """The equations of motion for each draw. As it stands, the ODE `dz/dt = f(z, u)`."""

    system: System
    forcing: Forcing
    stepper: Stepper

    @property
    def field(self) -> DrawnField:
        return self.system.field

    def solve(self, state: Tensor, batch: Batch) -> Tensor:
        """The path `(..., sequence, time, state)` through `(..., sequence, state)`.

        The state holds at the row `batch.start`. This is a Pyro effect of type `solve`, so a
        handler such as the filter can see it and stand in for it.
        """
        return _solve(self, state, batch)

    def plus(self, name: str, rate: Callable[[Tensor], Tensor]) -> Self:
        """With one more term in the field, in standardized units.

        `rate` maps the state followed by the inputs, `(draw, row, input)`, to `(draw, row, state)`.
        At order 2 it may give the accelerations alone.
        """
        if self.field.order == 2:
            rate = partial(_accelerations, rate, self.field.parts[0])
        field = replace(self.field, terms=self.field.terms | {name: (Function(rate),)})
        return replace(self, system=replace(self.system, field=field))

    def schedule(self, batch: Batch) -> Schedule:
        return self.forcing.schedule(batch.t, batch.u)

    def integrate(self, start: Belief, batch: Batch) -> Tensor:
        """One path for each draw, `(draw, sequence, time, state)`."""
        return engine.solve(self.system, start, self.schedule(batch), self.stepper).states

    def along_drift(self) -> Dynamics:
        """The same equations with no noise in them, and in one piece."""
        return Dynamics(self.system, self.forcing, self.stepper.for_drift())

    def obstacle(self, state: Tensor, batch: Batch) -> str | None:
        """What keeps it off the compiled back end, if anything does."""
        return self.stepper.obstacle_under(self.field, state, self.schedule(batch))

    def through(self, state: Tensor, batch: Batch) -> Tensor:
        """What `solve` gives where no handler stands in for it."""
        state, leading = by_draw(state, self.field.draws)
        if not batch.scored and batch.context.any():
            state = self.system.inferred(state)
        start = initial_belief(state, batch)
        path = self.with_sources(self.integrate(start, batch), start, batch)
        return path.reshape(*leading, *path.shape[1:])

    def with_sources(self, value: Tensor, start: Belief, batch: Batch) -> Tensor:
        """For `pyro.render_model`, marked with the sites that it follows from.

        Pyro finds a model's graph by marks on its tensors, and both back ends drop those.
        """
        held = (tensor for part in self.field.parts for tensor in vars(part).values())
        if not any(
            isinstance(x, ProvenanceTensor) for x in (start.mean, *start.parameters.values(), *held)
        ):
            return value
        field = self.system.given(start.parameters).field
        rate = field(
            start.state.expand(max(field.draws, len(start.state)), -1, -1),
            self.schedule(batch).seen[:, 0],
        )
        return track_provenance(value, get_provenance([rate, start.parameters]))


@effectful(type="solve")
def _solve(dynamics: Dynamics, state: Tensor, batch: Batch) -> Tensor:
    return dynamics.through(state, batch)


def _accelerations(rate: Callable[[Tensor], Tensor], usual: Part, x: Tensor) -> Tensor:
    added, positions = rate(x), usual(x[:, :1]).shape[-1]
    if added[..., :-positions].any():
        raise UsageError(
            "At order 2 a position's rate is its velocity, and no term can add to it. Give the "
            "accelerations alone, or use --order 1."
        )
    return added[..., -positions:]


class HeldAtInfinity(Messenger):
    """A path that blows up stays at a size that arithmetic can still take."""

    def _pyro_post_solve(self, message: dict[str, Any]) -> None:
        message["value"] = message["value"].nan_to_num(INFINITY).clamp(-INFINITY, INFINITY)


def initial_belief(state: Tensor, batch: Batch) -> Belief:
    """That `(draw, sequence, state)` holds at the row `batch.start`."""
    row = batch.start
    time = batch.t.gather(1, row[:, None])[:, 0] if row.any() else None
    return Belief(state, time=time, parameters=batch.parameters or {})


def by_draw(state: Tensor, draws: int) -> tuple[Tensor, tuple[int, ...]]:
    """`(..., sequence, state)` as `(draw, sequence, state)`, and the axes to give back to it."""
    flat = state.reshape(-1, *state.shape[-2:])
    if len(flat) < draws:
        return flat.expand(draws, -1, -1), (draws,)
    return flat, tuple(state.shape[:-2])


def forcing_of(plan: Plan, scaling: Scaling) -> Forcing:
    span = scaling.span / scaling.unit if plan.time_input else None
    periods = tuple(period / scaling.unit for period in lengths_in(plan.period))
    clock = Clock(span, periods, plan.harmonics)
    return Forcing(clock, plan.between_rows == "linear", len(scaling.doses))
