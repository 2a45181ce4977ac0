"""The part of the program's field that is no term of the prior: physics, a network, an edit."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from pyro_gpode.fields.drawn import DrawnField
from pyro_gpode.fields.free_values import size_of
from pyro_gpode.fitting.laplace.noise import Noise
from pyro_gpode.fitting.laplace.program import Program
from pyro_gpode.fitting.laplace.timeline import Timeline

Array = np.ndarray

PARAMETERS_AT_ONCE = 64

SECOND_NUDGE = 1e-4
"""The least step of a difference that is differentiated again."""


class Rest:
    """At one value of the unknowns. Each node runs as a sequence, with its own sequence's sites."""

    def __init__(
        self, program: Program, timeline: Timeline, others: Array, noise: Noise, own: Array
    ) -> None:
        self.program, self.others = program, others
        owners, first = torch.tensor(timeline.owners), torch.zeros(len(own), dtype=torch.long)
        self.batch = program.batch(timeline.series).cut(owners, first, first + 1)
        self.free, self.states = program.free_values(others, noise), program.model.plan.latent_dim
        self.own = program.tensor(np.pad(own, [(0, 0), (0, size_of(program.first))]))
        self._columns: Array | None = None
        with torch.no_grad():
            self._by_state = self._nudged_in_state(self.free, program.nudge)

    @torch.no_grad()
    def at(self, x: Array) -> tuple[Array, Array]:
        """The rates `(node, output)`, and their slopes in the own sites and in the state."""
        rates, slopes = self._with_slopes(self._by_state, x, self.program.nudge)
        return rates.numpy(), slopes.numpy()

    def columns(self, points: Array) -> Array:
        """`(stage, node, output, unknown)`: the slopes in the program's global unknowns."""
        if self._columns is None:
            self._columns = np.concatenate(
                [self._by_sites(points), self._by_parameters(points)], -1
            )
        return self._columns

    @torch.enable_grad()
    def pull_back(self, points: Array, by_rates: Array, by_slopes: Array) -> Array:
        """The gradient by those unknowns, from those by what `at` gives at each stage."""
        free, nudge = self.free.clone().requires_grad_(), max(SECOND_NUDGE, self.program.nudge)
        fields, total = self._nudged_in_state(free, nudge), 0 * free.sum()
        for x, by_rate, by_slope in zip(points, by_rates, by_slopes, strict=True):
            rates, slopes = self._with_slopes(fields, x, nudge)
            total = total + (rates * torch.tensor(by_rate)).sum()
            total = total + (slopes * torch.tensor(by_slope)).sum()
        by_free, *others = torch.autograd.grad(
            total, [free, *self._parameters], materialize_grads=True
        )
        parts = by_free[: size_of(self.program.shared)], *(part.flatten() for part in others)
        return torch.cat(parts).double().numpy()

    @property
    def _parameters(self) -> list[Tensor]:
        estimates = self.program.estimates()
        return [estimates[name] for name in self.program.parameters]

    def _fields(self, free: Tensor, own: Tensor) -> list[tuple[slice, DrawnField]]:
        self.program.set_parameters(self.others)
        path = free.new_zeros(len(free), len(self.batch), 1, self.states)
        runs = self.program.runs(self.batch, free, own.expand(len(free), -1, -1), path)
        return [(run.draws, self.program.rest_of(run.field)) for run in runs]

    def _rates(
        self, fields: list[tuple[slice, DrawnField]], x: Array, shifts: Tensor | None = None
    ) -> Tensor:
        """`(draw, node, output)`. `shifts` move the state in each draw."""
        state, inputs = self.program.tensor(x).tensor_split([self.states], 1)
        state = state.expand(fields[-1][0].stop, -1, -1)
        state = state if shifts is None else state + shifts[:, None]
        rates = torch.cat(
            [field(state[draws], inputs).expand_as(state[draws]) for draws, field in fields]
        )
        return rates[..., -self.program.model.process.outputs :].double()

    def _nudges(self, size: float) -> tuple[Tensor, ...]:
        """Of the own sites and of the state, for a first draw without and one for each."""
        own = self.program.own_size
        nudges = size * torch.eye(1 + own + self.states).to(self.free)
        return nudges[:, 1 : 1 + own], nudges[:, 1 + own :]

    def _nudged_in_state(self, free: Tensor, size: float) -> list[tuple[slice, DrawnField]]:
        nudges = torch.nn.functional.pad(self._nudges(size)[0], (0, size_of(self.program.first)))
        return self._fields(free.expand(len(nudges), -1), self.own + nudges[:, None])

    def _with_slopes(
        self, fields: list[tuple[slice, DrawnField]], x: Array, size: float
    ) -> tuple[Tensor, Tensor]:
        rates = self._rates(fields, x, self._nudges(size)[1])
        return rates[0], (rates[1:] - rates[0]).movedim(0, -1) / size

    @torch.no_grad()
    def _by_sites(self, points: Array) -> Array:
        count, size = size_of(self.program.shared), self.program.nudge
        nudges = torch.nn.functional.pad(
            size * torch.eye(count, len(self.free)).to(self.free), (0, 0, 1, 0)
        )
        fields = self._fields(self.free + nudges, self.own)
        rates = torch.stack([self._rates(fields, x) for x in points], 1)
        return ((rates[1:] - rates[0]).movedim(0, -1) / size).numpy()

    @torch.enable_grad()
    def _by_parameters(self, points: Array) -> Array:
        """A gradient is linear in its weights, so differentiating it by them gives the Jacobian."""
        shape = *points.shape[:2], self.program.model.process.outputs
        if not self.program.parameters:
            return np.zeros((*shape, 0))
        fields = self._fields(self.free[None], self.own)
        rates = torch.stack([self._rates(fields, x)[0] for x in points])
        weights = torch.zeros_like(rates, requires_grad=True)
        parts = torch.autograd.grad(rates, self._parameters, weights, create_graph=True)
        gradient = torch.cat([part.flatten() for part in parts])
        columns = [
            torch.autograd.grad(gradient, weights, some, True, is_grads_batched=True)[0]
            for some in torch.eye(len(gradient)).to(gradient).split(PARAMETERS_AT_ONCE)
        ]
        return torch.cat(columns).movedim(0, -1).numpy()
