"""Drawn vector fields: immutable functions, batched over draws.

Every part maps `x`, the state followed by the inputs, from `(draw, row, input)` to
`(draw, row, output)`. A tensor that is the same in all draws may have a first axis of 1.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np
import torch
from torch import Tensor

from pyro_gpode.fields.field_map import FieldMap
from pyro_gpode.kernels.linear import polynomial_factors


@dataclass(frozen=True)
class Affine:
    """`A x + c`. `matrix` is `A^T` stacked on `c`: `(draw, input + 1, output)`."""

    matrix: Tensor

    @cached_property
    def _split(self) -> tuple[Tensor, Tensor]:
        return self.matrix[:, :-1], self.matrix[:, -1:]

    def __call__(self, x: Tensor) -> Tensor:
        slope, constant = self._split
        return x @ slope + constant

    def jacobian(self, x: Tensor) -> Tensor:
        return self._split[0].mT[:, None].expand(*x.shape[:2], -1, -1)


@dataclass(frozen=True)
class Cubic:
    """A sum of the `monomials` of `x`. `weights` is `(draw, monomial, output)`.

    `x` is stopped at plus or minus `reach`, `(input,)`, and the sum at `ceiling`, `(output,)`.
    """

    weights: Tensor
    reach: Tensor
    ceiling: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        total = monomials(x.clamp(-self.reach, self.reach)) @ self.weights
        return total.clamp(-self.ceiling, self.ceiling)

    def jacobian(self, x: Tensor) -> Tensor:
        return row_jacobian(self, x.expand(max(len(x), len(self.weights)), -1, -1))


def monomials(x: Tensor) -> Tensor:
    """In the order of `polynomial_factors`, along the last axis."""
    entries = torch.nn.functional.pad(x, (1, 0), value=1)
    first, second, third = torch.tensor(polynomial_factors(x.shape[-1]), device=x.device).T
    return entries[..., first] * entries[..., second] * entries[..., third]


@dataclass(frozen=True)
class Fourier:
    """`sum_i cos(w_i . x / lengthscale + phase_i) amplitude_i`."""

    inverse_lengthscale: Tensor
    frequencies: Tensor
    phases: Tensor
    amplitudes: Tensor

    @cached_property
    def _waves(self) -> tuple[Tensor, Tensor]:
        return (self.frequencies * self.inverse_lengthscale[:, None]).mT, self.phases[:, None]

    def __call__(self, x: Tensor) -> Tensor:
        frequencies, phases = self._waves
        return torch.cos(x @ frequencies + phases) @ self.amplitudes

    def jacobian(self, x: Tensor) -> Tensor:
        frequencies, phases = self._waves
        slopes = -torch.sin(x @ frequencies + phases)
        return torch.einsum("srf,sfo,sif->sroi", slopes, self.amplitudes, frequencies)


@dataclass(frozen=True)
class Radial:
    """`B sum_m [a d (d . v_m) + (b - c |d|^2) v_m] exp(-|d|^2 / 2)`, `d = x / lengthscale - z_m`.

    `centres` holds the `z_m`, already divided by the lengthscale, and `weights` the `v_m`.
    Without `mixing`, which is `B`, it is a plain expansion in the `profile` of that `smoothness`.
    """

    inverse_lengthscale: Tensor
    centres: Tensor
    weights: Tensor
    mixing: Tensor | None = None
    coefficients: tuple[int, int, int] = (0, 1, 0)
    smoothness: int = 0

    @cached_property
    def _fixed(self) -> tuple[Tensor, ...]:
        own = self.centres[..., : self.weights.shape[-1]]
        return (
            self.inverse_lengthscale[:, None],
            self.centres.mT,
            -0.5 * self.centres.square().sum(-1)[:, None],
            own,
            own.square().sum(-1)[:, None],
            (own * self.weights).sum(-1)[:, None],
        )

    def __call__(self, x: Tensor) -> Tensor:
        if self.smoothness:
            d = (x * self.inverse_lengthscale[:, None])[:, :, None] - self.centres[:, None]
            return profile(d.square().sum(-1), self.smoothness)[0] @ self.weights
        # Expanding the squares leaves only matrix products of shape (row, inducing).
        inverse, centres, half_norms, own, own_norms, along = self._fixed
        x = x * inverse
        exponent = torch.add(x @ centres + half_norms, (x * x).sum(-1, keepdim=True), alpha=-0.5)
        decay = exponent.clamp(max=1).exp()
        if self.mixing is None:
            return decay @ self.weights
        a, b, c = self.coefficients
        states = self.weights.shape[-1]
        if states < x.shape[-1]:
            x = x[..., :states]
            exponent = x @ own.mT - 0.5 * (own_norms + (x * x).sum(-1, keepdim=True))
        outward = (x @ self.weights.mT - along) * decay
        straight = ((b + 2 * c * exponent) * decay if c else b * decay) @ self.weights
        bent = x * outward.sum(-1, keepdim=True) - outward @ own
        return torch.add(straight, bent, alpha=a) @ self.mixing.mT

    def jacobian(self, x: Tensor) -> Tensor:
        inverse, v = self.inverse_lengthscale[:, None], self.weights[:, None]
        d = (x * inverse)[:, :, None] - self.centres[:, None]
        decay = profile(d.square().sum(-1, keepdim=True), self.smoothness)[1]
        if self.mixing is None:
            return -((decay * v).mT @ d) * inverse[:, None]
        a, b, c = self.coefficients
        states = v.shape[-1]
        own = d[..., :states]
        along = (own * v).sum(-1, keepdim=True) * decay
        terms = a * along * own + (b - c * own.square().sum(-1, keepdim=True)) * decay * v
        cross = (decay * own).mT @ v
        identity = torch.eye(states, dtype=x.dtype, device=x.device)
        bracket = a * (along.sum(-2, keepdim=True) * identity + cross) - 2 * c * cross.mT
        total = torch.nn.functional.pad(bracket, (0, x.shape[-1] - states)) - terms.mT @ d
        return self.mixing[:, None] @ total * inverse[:, None]


@dataclass(frozen=True)
class Function:
    """Any other part, such as a user's kernel. It runs on the torch back end."""

    function: Callable[[Tensor], Tensor]

    def __call__(self, x: Tensor) -> Tensor:
        return self.function(x)

    def jacobian(self, x: Tensor) -> Tensor:
        return row_jacobian(self.function, x)


@dataclass(frozen=True)
class Known:
    """`rate(x, parameters) @ mixing`. Since `rate` holds nothing that is drawn, it can be traced
    once for all draws. `parameters` is `(draw, row or 1, parameter)`."""

    rate: Callable[[Tensor, Tensor], Tensor]
    parameters: Tensor
    mixing: Tensor | None = None
    time_origin: float | None = None
    """If `rate` reads the time, where the model's begins on that clock, in the model's units."""

    def __call__(self, x: Tensor) -> Tensor:
        parameters = self.parameters
        if (rows := parameters.shape[1]) > 1:  # the SDE's moments ask at several points for each
            parameters = parameters.repeat_interleave(x.shape[1] // rows, 1)
        rate = self.rate(x, parameters)
        return rate if self.mixing is None else rate @ self.mixing

    def jacobian(self, x: Tensor) -> Tensor:
        """By plain autograd: under `torch.func`, tensors hold no numbers that NumPy could read."""
        keeps_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            x = x if x.requires_grad else x.detach().requires_grad_()
            rates = self(x) + 0 * x.sum(-1, keepdim=True)  # a rate need not depend on x
            rows = [
                torch.autograd.grad(rate.sum(), x, retain_graph=True, create_graph=keeps_graph)[0]
                for rate in rates.unbind(-1)
            ]
        return torch.stack(rows, -2)


Part = Affine | Cubic | Fourier | Radial | Known | Function


LEAST_STATE = 1e-30
"""Where a positive state is stopped. It is too small to start an epidemic or a population."""


def spread_over(part: Part, matrix: Tensor) -> Part:
    """The part's outputs times `matrix`. One that is compiled stays so."""
    if isinstance(part, Affine):
        return Affine(part.matrix @ matrix)
    if isinstance(part, Fourier):
        return replace(part, amplitudes=part.amplitudes @ matrix)
    if isinstance(part, Cubic):
        return Cubic(part.weights @ matrix, part.reach, part.ceiling @ matrix.abs())
    if isinstance(part, Radial) and part.mixing is None:
        return replace(part, weights=part.weights @ matrix)
    if (
        isinstance(part, Radial)
        and part.mixing is not None
        and matrix.shape[-1] == matrix.shape[-2]
    ):
        return replace(part, mixing=matrix.mT @ part.mixing)
    if isinstance(part, Known) and part.mixing is None:
        return replace(part, mixing=matrix[None])
    return Function(lambda x: part(x) @ matrix)


@dataclass(frozen=True)
class DrawnField:
    """The right-hand side of the ODE, as a sum of named terms.

    At order 2 the state is a position and a velocity, and the terms give the acceleration.
    """

    terms: dict[str, tuple[Part, ...]]
    draws: int
    order: int = 1
    gains: Tensor | None = None
    """`(draw or 1, row or 1, dose, state)`: how far a unit of each dose moves the state."""
    effects: Tensor | None = None
    """`(draw or 1, row or 1, effect)`: each row's own numbers, seen between state and inputs."""
    positive: bool = False
    """Whether the solver keeps the state above 0."""
    field_map: FieldMap | None = None
    mapped: frozenset[str] = frozenset()
    """What the user has stated, and the terms whose sum goes through it. Others are added after."""

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        return tuple(part for parts in self.terms.values() for part in parts)

    @cached_property
    def sides(self) -> tuple[tuple[Part, ...], tuple[Part, ...]]:
        """The parts that go through the map, and the others."""
        inside = [parts for name, parts in self.terms.items() if name in self.mapped]
        outside = [parts for name, parts in self.terms.items() if name not in self.mapped]
        return sum(inside, ()), sum(outside, ())

    def only(self, name: str) -> DrawnField:
        """The field of one term."""
        return replace(self, terms={name: self.terms[name]})

    def carrying(self, state: Tensor) -> tuple[DrawnField, Tensor]:
        """The field and the state, with the effects as further coordinates that never move."""
        longer = self._with_effects(state)
        matrix = torch.eye(state.shape[-1], longer.shape[-1]).to(state)
        terms = {k: tuple(spread_over(p, matrix) for p in parts) for k, parts in self.terms.items()}
        gains = None if self.gains is None else self.gains @ matrix
        return replace(self, terms=terms, gains=gains, effects=None), longer

    def kicks(self, doses: Tensor | None, draws: int) -> Tensor | None:
        """`(draw, row, step, state)`, from `(..., row, step, dose)`, if there are doses."""
        if doses is None or self.gains is None:
            return None
        return (doses @ self.gains).expand(draws, -1, -1, -1)

    def __call__(self, state: Tensor, inputs: Tensor | None = None) -> Tensor:
        """`d state / dt` at `state`, `(draw, row, state)`, and `inputs`, `(row, input)`."""
        x = with_inputs(self._with_effects(state), inputs)
        rate = self._rate(x)
        return rate if self.order == 1 else torch.cat([state[..., rate.shape[-1] :], rate], -1)

    def jacobian(self, state: Tensor, inputs: Tensor | None = None) -> Tensor:
        """The derivative of the rate by the state: `(draw, row, state, state)`."""
        x, size = with_inputs(self._with_effects(state), inputs), state.shape[-1]
        inside, outside = self.sides
        jacobians = [part.jacobian(x) for part in outside]
        if inside:
            every = x.expand(max(len(x), self.draws), -1, -1)
            jacobians.append(row_jacobian(self._mapped_rate, every))
        jacobian = torch.stack(torch.broadcast_tensors(*jacobians)).sum(0)[..., :size]
        if self.order == 1:
            return jacobian
        velocity = torch.eye(size, dtype=x.dtype, device=x.device)[size // 2 :]
        return torch.cat([velocity.expand_as(jacobian), jacobian], -2)

    def _rate(self, x: Tensor) -> Tensor:
        inside, outside = self.sides
        return summed((self._mapped_rate, *outside) if inside else outside, x)

    def _mapped_rate(self, x: Tensor) -> Tensor:
        assert self.field_map is not None
        return self.field_map(partial(summed, self.sides[0]), x)

    def _with_effects(self, state: Tensor) -> Tensor:
        return with_inputs(state, self.effects)


def summed(parts: Sequence[Callable[[Tensor], Tensor]], x: Tensor) -> Tensor:
    total = parts[0](x)
    for part in parts[1:]:
        total = total + part(x)
    return total


def profile(squares: Tensor, smoothness: int) -> tuple[Tensor, Tensor]:
    """A correlation at `|d|^2`, and its derivative by `-|d|^2 / 2`.

    `smoothness` is 0 for the RBF, and `2 nu` for a Matern kernel.
    """
    if smoothness == 0:
        height = torch.exp(-0.5 * squares)
        return height, height
    r = (smoothness * squares + 1e-20).sqrt()  # the square root has no gradient at 0
    decay = torch.exp(-r)
    if smoothness == 3:
        return (1 + r) * decay, 3 * decay
    return (1 + r + r * r / 3) * decay, 5 / 3 * (1 + r) * decay


@cache
@torch.inference_mode(False)
def ordinary_values(count: int) -> Tensor:
    """Positive numbers with no relation between them, in float64, to try a function on."""
    return torch.tensor(np.random.default_rng(0).uniform(0.2, 0.8, count))


def with_inputs(state: Tensor, inputs: Tensor | None) -> Tensor:
    """The state with the inputs after it."""
    if inputs is None or not inputs.shape[-1]:
        return state
    return torch.cat([state, inputs.expand(*state.shape[:-1], -1)], -1)


def row_jacobian(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`(..., output, input)` by autograd, for a function that treats the rows of `x` apart."""
    rows = tuple(range(x.dim() - 1))
    return torch.func.jacrev(lambda z: function(z).sum(rows) if rows else function(z))(x).movedim(
        0, -2
    )
