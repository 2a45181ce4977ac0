"""The rates that the prior's terms give at one stage of the solver's steps, with their slopes.

Under stated knowledge they are `e(x) + G(x) sum_k A_k(x) g(x_k)`, where the `x_k` are the mirror
images of `x` and the equilibria. That is still linear in `g`, so each basis serves as it is.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_gpode.fields.knowledge import Knowledge
from pyro_gpode.fitting.laplace.bases import NUDGE, Basis, Coupled, Local
from pyro_gpode.fitting.laplace.prior import Prior
from pyro_gpode.kernels import Dissipative
from pyro_gpode.kernels.structured import DAMPING_SPREAD, damped, usual_damping

Array = np.ndarray


class Rates(NamedTuple):
    """`(node, output)` and `(node, output, state)`; or the gradients by those."""

    values: Array
    slopes: Array

    def plus(self, other: Rates | None) -> Rates:
        if other is None:
            return self
        return Rates(self.values + other.values, self.slopes + other.slopes)


class Factor(NamedTuple):
    """A matrix that multiplies rates, `(node or 1, output, output)`. None is the identity."""

    matrix: Array | None = None
    slopes: Array | None = None
    """`(node, output, output, state)`, if it depends on the state."""

    def times(self, values: Array) -> Array:
        return values if self.matrix is None else (self.matrix @ values[..., None])[..., 0]

    def after(self, gains: Array) -> Array:
        return gains if self.matrix is None else gains @ self.matrix

    def __call__(self, rates: Rates) -> Rates:
        if self.matrix is None:
            return rates
        slopes = self.matrix @ rates.slopes
        if self.slopes is not None:
            slopes += np.einsum("kojs,kj->kos", self.slopes, rates.values)
        return Rates(self.times(rates.values), slopes)

    def pull_back(self, by: Rates) -> Rates:
        if self.matrix is None:
            return by
        values = (by.values[:, None] @ self.matrix)[:, 0]
        if self.slopes is not None:
            values += np.einsum("kojs,kos->kj", self.slopes, by.slopes)
        return Rates(values, self.matrix.mT @ by.slopes)


class Visit(NamedTuple):
    """One of the `x_k`, with its `A_k`."""

    x: Array
    factor: Factor = Factor()
    stretch: Array | float = 1.0
    """The derivative of each of its coordinates by the state's."""


@dataclass(eq=False)
class Stage:
    visits: list[Visit]
    """The first is at the state itself."""
    states: int
    gain: Factor = Factor()
    given: Rates | None = None
    damping: Factor = Factor()
    by_damping: Rates | None = None
    """The slope of each damped rate in its own free value of the damping."""
    _locals: dict[Basis, list[Local]] = field(default_factory=dict)

    @classmethod
    def at(cls, x: Array, states: int, knowledge: Knowledge | None) -> Stage:
        if knowledge is None:
            return cls([Visit(x)], states)
        field_map, equilibria = knowledge.field_map, knowledge.equilibria
        flips, outputs = field_map.flips.numpy(), field_map.outputs
        shares = flips[:, None, :outputs] * np.eye(outputs) / len(flips)
        stage = cls([], states)
        for flip, share in zip(flips, shares, strict=True):
            stage.visits.append(Visit(flip * x, Factor(share[None]), flip[:states]))
        if equilibria is not None:

            def corrections(points: Tensor) -> Tensor:
                pairs = zip(field_map.flips, torch.tensor(shares), strict=True)
                parts = [share @ equilibria.matrices(flip * points) for flip, share in pairs]
                return torch.stack(parts).sum(0).transpose(0, 1)

            matrices, slopes = _with_slopes(corrections, x, states)
            for k, point in enumerate(equilibria.points.numpy()):
                factor = Factor(matrices[:, k], slopes[:, k])
                stage.visits.append(Visit(np.tile(point, (len(x), 1)), factor, 0.0))
        if field_map.shapes_noise and field_map.is_constant:
            stage.gain = Factor(field_map.gain(torch.zeros(1, outputs).double()).numpy())
        elif field_map.shapes_noise:
            stage.gain = Factor(*_with_slopes(field_map.gain, x[:, :outputs], states))
        if field_map.derivatives.any():
            stage.given = Rates(*_with_slopes(field_map.given_rates, x, states))
        return stage

    def rates(self, prior: Prior, weights: Array, outputs: int) -> Rates:
        """Of the prior's centre and terms, without the `given` ones."""
        nodes = len(self.visits[0].x)
        total = Rates(np.zeros((nodes, outputs)), np.zeros((nodes, outputs, self.states)))
        if (centre := prior.centre) is not None:
            slopes = np.broadcast_to(centre[:, : self.states], total.slopes.shape)
            for x, factor, stretch in self.visits:
                values = x @ centre[:, :-1].T + centre[:, -1]
                total = total.plus(factor(Rates(values, slopes * stretch)))
        for basis, part in zip(prior.bases, prior.shaped(weights), strict=True):
            self._locals[basis], own = self.locals(basis), None
            for visit, local in zip(self.visits, self._locals[basis], strict=True):
                slopes = basis.jacobian(local, part)[..., : self.states] * visit.stretch
                own = visit.factor(Rates(basis.rates(local, part), slopes)).plus(own)
            assert own is not None
            if is_damped(basis):
                own = self._damped(own.plus(self.given), prior.damping_in(weights))
            total = total.plus(own)
        return self.gain(total)

    def locals(self, basis: Basis) -> list[Local]:
        """Any basis, at each visit."""
        return self._locals.get(basis) or [basis.at(visit.x) for visit in self.visits]

    def gains(self, basis: Basis, of_rates: Array) -> list[Array]:
        """From the effect of a change in the rates, that of one in the basis at each visit."""
        outer = self._damping_of(basis).after(self.gain.after(of_rates))
        return [visit.factor.after(outer) for visit in self.visits]

    def functions(self, basis: Basis, outputs: int) -> Array:
        """`(node, output, weight)`: the rates that each weight gives."""
        identity = np.broadcast_to(np.eye(outputs), (len(self.visits[0].x), outputs, outputs))
        pairs = zip(self.gains(basis, identity), self.locals(basis), strict=True)
        if isinstance(basis, Coupled):
            return np.sum([gain @ basis.functions(local.x) for gain, local in pairs], 0)
        parts = [gain[..., None] * local.values[:, None, None] for gain, local in pairs]
        return basis.mixed(np.sum(parts, 0)).reshape(len(identity), outputs, -1)

    def change(self, basis: Basis, weights: Array) -> Array:
        """`(node, output)`: what these weights add to the rates."""
        pairs = zip(self.visits, self.locals(basis), strict=True)
        values = np.sum([one.factor.times(basis.rates(local, weights)) for one, local in pairs], 0)
        return self.gain.times(self._damping_of(basis).times(values))

    def damping_columns(self) -> Array:
        """`(node, output, free value)`."""
        assert self.by_damping is not None
        columns = self.by_damping.values[:, None] * np.eye(self.by_damping.values.shape[1])
        return columns if self.gain.matrix is None else self.gain.matrix @ columns

    def pull_back(self, basis: Basis, by: Rates) -> Array:
        """The gradient by the weights."""
        by, gradients = self._damping_of(basis).pull_back(self.gain.pull_back(by)), []
        for (x, factor, stretch), local in zip(self.visits, self.locals(basis), strict=True):
            by_values, by_slopes = factor.pull_back(by)
            by_arguments = np.zeros((*by_values.shape, x.shape[1]))
            by_arguments[..., : self.states] = by_slopes * stretch
            gradients.append(basis.pull_back(local, by_values, by_arguments))
        return np.sum(gradients, 0)

    def pull_back_damping(self, by: Rates) -> Array:
        assert self.by_damping is not None
        by, own = self.gain.pull_back(by), self.by_damping
        return (by.values * own.values).sum(0) + (by.slopes * own.slopes).sum((0, 2))

    def _damped(self, rates: Rates, free: Array) -> Rates:
        damping = usual_damping(len(free)).numpy() * np.exp(DAMPING_SPREAD * free)
        self.damping = Factor(damped(torch.tensor(damping)).numpy()[None])
        after = self.damping(rates)
        pairs = zip(after, rates, strict=True)
        self.by_damping = Rates(*(DAMPING_SPREAD * (new - old) for new, old in pairs))
        return after

    def _damping_of(self, basis: Basis) -> Factor:
        return self.damping if is_damped(basis) else Factor()


def is_damped(basis: Basis) -> bool:
    return isinstance(basis, Coupled) and isinstance(basis.gp.kernel, Dissipative)


def _with_slopes(
    function: Callable[[Tensor], Tensor], x: Array, states: int
) -> tuple[Array, Array]:
    """Its values at `(node, argument)`, and on one more axis their slopes in the state."""
    nudged = x + NUDGE * np.eye(states + 1, x.shape[1], -1)[:, None]
    values = function(torch.tensor(nudged).flatten(0, 1)).unflatten(0, nudged.shape[:2]).numpy()
    return values[0], np.moveaxis(values[1:] - values[0], 0, -1) / NUDGE
