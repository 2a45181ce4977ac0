"""Gaussian moments of an SDE, with Kalman updates where there are observations.

A step adds some noise, carries the Gaussian along the drift, and adds the rest. The shares are
the trapezoid rule's, or Simpson's where an interval has several steps. Each of the three parts
keeps the covariance positive semi-definite, whatever the step's length.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from pyro_gpode.solvers.grid import Grid
from pyro_gpode.solvers.jumps import Jumps
from pyro_gpode.solvers.updates import FREEDOM, UPDATES, Limits, under_limit

JITTER = 1e-12
"""Added to a covariance's diagonal before it is factored, so that it may start at zero."""


class Coefficients(Protocol):
    """An SDE at states `z`, `(draw, row, state)`, and inputs `u`, `(row, input)`.

    Each sequence may have several rows, next to each other.
    """

    def drift(self, z: Tensor, u: Tensor) -> Tensor: ...

    def jacobian(self, z: Tensor, u: Tensor) -> Tensor: ...

    def covariance(self, z: Tensor, u: Tensor) -> Tensor:
        """`L L^T`. It has one row if it is the same everywhere."""

    def root(self, z: Tensor, u: Tensor) -> Tensor:
        """`L`."""

    def flow(self, z: Tensor, u: Tensor, h: Tensor) -> Tensor:
        """One RK4 step of the drift, of length `h`, `(row,)`."""


@dataclass(frozen=True)
class Measurement:
    """Independent channels, each around the location `matrix z + bias`."""

    y: Tensor
    """`(row, time, channel)`."""
    mask: Tensor
    """The values that are scored."""
    used: Tensor
    """`(row, time)`: the rows that also update the state. The others are scored as forecasts."""
    matrix: Tensor
    """`(draw, row, time, channel, state)`. Here and below, the first three axes may be 1."""
    bias: Tensor
    """`(draw, row, time, channel)`."""
    variance: Tensor
    """As `bias`. For a Student-t, the square of its scale."""
    family: str = "gaussian"
    growing: tuple[Tensor, Tensor] | None = None
    """A `growth` and a `zero`, the same at all times: the variance rises by the expectation of
    `growth * (location - zero)^2`."""
    limits: Limits | None = None
    """If some channels are censored."""

    @property
    def draws(self) -> int:
        return len(self.matrix)

    def of(self, y: Tensor, mask: Tensor, used: Tensor) -> Measurement:
        """The same measurement of other values, at the first times of its rows."""
        times = slice(y.shape[1])
        matrix, bias, variance = (
            part[:, :, times] for part in (self.matrix, self.bias, self.variance)
        )
        return replace(self, y=y, mask=mask, used=used, matrix=matrix, bias=bias, variance=variance)

    def after_empty_row(self) -> Measurement:
        """With one more time in front, at which nothing is measured."""
        y, mask, used = (
            torch.cat([torch.zeros_like(part[:, :1]), part], 1)
            for part in (self.y, self.mask, self.used)
        )
        matrix, bias, variance = (
            torch.cat([part[:, :, :1], part], 2) if part.shape[2] > 1 else part
            for part in (self.matrix, self.bias, self.variance)
        )
        return replace(self, y=y, mask=mask, used=used, matrix=matrix, bias=bias, variance=variance)

    def moments(self, mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
        """Each value's mean and variance, `(draw, row, time, channel)`, under a Gaussian state."""
        location = (self.matrix * mean[..., None, :]).sum(-1) + self.bias
        location_variance = ((self.matrix @ covariance) * self.matrix).sum(-1)
        if self.family == "poisson":
            rate = (location + location_variance / 2).exp()
            return rate, rate + rate**2 * location_variance.expm1()
        noise = self.variance
        if self.growing is not None:
            growth, zero = self.growing
            noise = noise + growth * ((location - zero) ** 2 + location_variance)
        if self.family == "student-t":
            noise = noise * FREEDOM / (FREEDOM - 2)
        return location, location_variance + noise

    def at(self, k: int) -> tuple[Tensor, ...]:
        """The matrix, bias and variance at one time."""
        parts = self.matrix, self.bias, self.variance
        return tuple(part[:, :, min(k, part.shape[2] - 1)] for part in parts)


class Sweep(NamedTuple):
    """One pass forward. All but the first are `(draw, row, time, ...)`."""

    log_likelihood: Tensor
    mean: Tensor
    covariance: Tensor
    predicted_mean: Tensor
    """Before the update at that time."""
    predicted_covariance: Tensor
    transition: Tensor
    """The slope of the state in the state one time earlier; the identity at first."""
    jumped: Tensor
    """What the measurement says that jumps added to the predicted covariance, past the usual."""


def sweep(
    dynamics: Coefficients,
    mean: Tensor,
    covariance: Tensor,
    grid: Grid,
    method: str,
    measurement: Measurement | None = None,
    noise: Tensor | None = None,
    at_mean: bool = False,
    kicks: Tensor | None = None,
    jumps: Jumps | None = None,
) -> Sweep:
    """Propagate `(draw, row, state)` moments through a grid that was made with `even`.

    With standard normal `noise`, `(draw, row, time, state)`, the Gaussian gives way to a draw from
    it at each time after the first, so that `mean` is a sample path. With `at_mean`, cubature takes
    `L L^T` at the mean. `kicks`, `(draw, row, step, state)`, are added just before each step.
    """
    advance = partial(_cubature, at_mean=at_mean) if method == "cubature" else _linearized
    identity = torch.eye(mean.shape[-1]).to(mean).expand_as(covariance)
    total, rows = mean.new_zeros(mean.shape[:2]), torch.arange(mean.shape[1], device=mean.device)
    counts, rate, records = grid.ends.diff(dim=1, prepend=grid.ends[:, :1]), None, []
    if jumps is not None:
        (chances, sizes), jump = jumps.in_intervals(grid), jumps.root @ jumps.root.T
    for k, most in enumerate(counts.amax(0).tolist()):
        transition = identity
        for j in range(most):
            index = rows, (grid.ends[:, k - 1] + j).clamp(max=grid.steps.shape[1] - 1)
            h, u = grid.steps[index] * (j < counts[:, k]), grid.inputs[index]
            early = (h * torch.where(counts[:, k] == 1, 1 / 2, (1 + j % 2) / 3).to(h))[
                :, None, None
            ]
            if kicks is not None and j == 0:
                mean, rate = mean + kicks[:, *index] * (counts[:, k, None] > 0), None
            if rate is None:
                rate = advance(dynamics, mean, covariance, u, None)[3]
            mean, covariance, slope, rate = advance(dynamics, mean, covariance + early * rate, u, h)
            covariance = covariance + (h[:, None, None] - early) * rate
            transition = slope @ transition
        predicted, jumped, score = (mean, covariance), torch.zeros_like(covariance), 0 * total
        if jumps is not None and measurement is not None:
            chance, added = chances[:, k], sizes[:, k, None, None].to(mean) * jump
            predicted = mean, covariance + chance[:, None, None].to(mean) * added
            mean, covariance, score, share = _update_either(
                mean, covariance, measurement, k, chance, added
            )
            jumped = (share - chance)[..., None, None].to(mean) * added
        elif measurement is not None:
            mean, covariance, score = _updated(mean, covariance, measurement, k)
        total = total + score
        if noise is not None and k:
            mean = mean + (factor(covariance) @ noise[:, :, k, :, None])[..., 0]
            covariance = torch.zeros_like(covariance)
        if (
            measurement is not None
            or noise is not None
            or grid.inputs.shape[-1]
            or len(counts[:, k].unique()) > 1
        ):
            rate = None
        records.append((mean, covariance, *predicted, transition, jumped))
    return Sweep(total, *(torch.stack(column, 2) for column in zip(*records, strict=True)))


def factor(covariance: Tensor) -> Tensor:
    """A Cholesky factor of a matrix that may be singular. It is NaN after a blow-up."""
    diagonal = covariance.diagonal(dim1=-2, dim2=-1).detach()
    slack = 2 * covariance.shape[-1] * torch.finfo(covariance.dtype).eps
    lower, failed = torch.linalg.cholesky_ex(covariance + (slack * diagonal + JITTER).diag_embed())
    return lower.masked_fill(failed[..., None, None] > 0, torch.nan) if failed.any() else lower


def _cubature(
    dynamics: Coefficients,
    mean: Tensor,
    covariance: Tensor,
    u: Tensor,
    h: Tensor | None,
    at_mean: bool,
) -> tuple[Tensor, ...]:
    """The moments after the flow, its slope, and the expected `L L^T` there."""
    size = mean.shape[-1]
    axes = math.sqrt(size) * factor(covariance).mT
    points = (mean[:, :, None] + torch.cat([axes, -axes], 2)).flatten(1, 2)
    u, slope = u.repeat_interleave(2 * size, 0), covariance
    if h is not None:
        points = dynamics.flow(points, u, h.repeat_interleave(2 * size))
        cloud = points.unflatten(1, (-1, 2 * size))
        mean = cloud.mean(2)
        away = cloud - mean[:, :, None]
        covariance = away.mT @ away / (2 * size)
        stretched = (away[:, :, :size] - away[:, :, size:]).detach() / 2
        slope = torch.linalg.solve_triangular(axes.detach(), stretched, upper=True).mT
    if at_mean:
        return mean, covariance, slope, dynamics.covariance(mean, u[:: 2 * size])
    rate = dynamics.covariance(points, u)
    return (
        mean,
        covariance,
        slope,
        rate if rate.shape[1] == 1 else rate.unflatten(1, (-1, 2 * size)).mean(2),
    )


def _linearized(
    dynamics: Coefficients, mean: Tensor, covariance: Tensor, u: Tensor, h: Tensor | None
) -> tuple[Tensor, ...]:
    slope = covariance
    if h is not None:
        halves = torch.stack([h / 2, h], 1).flatten()
        ahead = dynamics.flow(mean.repeat_interleave(2, 1), u.repeat_interleave(2, 0), halves)
        points = torch.cat([mean[:, :, None], ahead.unflatten(1, (-1, 2))], 2)
        jacobians = dynamics.jacobian(points.flatten(1, 2), u.repeat_interleave(3, 0))
        first, middle, last = (jacobians.unflatten(1, (-1, 3)) * h[:, None, None, None]).unbind(2)
        second = middle + middle @ first / 2
        third = middle + middle @ second / 2
        slope = (
            torch.eye(mean.shape[-1]).to(mean)
            + (first + 2 * (second + third) + last + last @ third) / 6
        )
        mean, covariance = points[:, :, 2], slope @ covariance @ slope.mT
        covariance = (covariance + covariance.mT) / 2
    return mean, covariance, slope, dynamics.covariance(mean, u)


def _updated(
    mean: Tensor, covariance: Tensor, measurement: Measurement, k: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The moments after the values at one time, and their log-likelihood."""
    if not measurement.mask[:, k].any():
        return mean, covariance, mean.new_zeros(mean.shape[:2])
    is_plain = measurement.family == "gaussian" and not (measurement.growing or measurement.limits)
    return (_update if is_plain else _update_by_channel)(mean, covariance, measurement, k)


def _update_either(
    mean: Tensor,
    covariance: Tensor,
    measurement: Measurement,
    k: int,
    chance: Tensor,
    added: Tensor,
) -> tuple[Tensor, ...]:
    """With a jump that has `added` to the covariance, and without. The two results merge into one
    Gaussian (Bar-Shalom's GPB1). The last result is the jump's share in it."""
    calm, jumped = (_updated(mean, covariance + part, measurement, k) for part in (0, added))
    with_jump = chance.log() + jumped[2]
    score = torch.logaddexp((-chance).log1p() + calm[2], with_jump)
    share = torch.where(measurement.used[:, k], (with_jump - score).exp(), chance)
    weight, apart = share[..., None, None].to(mean), (jumped[0] - calm[0])[..., None]
    merged = calm[1].lerp(jumped[1], weight) + weight * (1 - weight) * apart @ apart.mT
    return calm[0] + (weight * apart)[..., 0], merged, score.to(mean), share


def _update(
    mean: Tensor, covariance: Tensor, measurement: Measurement, k: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The information form, whose cost is linear in the number of channels."""
    matrix, bias, variance = measurement.at(k)
    mask, variance = measurement.mask[:, k], variance.double()
    weight, lower = mask * variance.rsqrt(), factor(covariance).double()
    innovation = weight * (measurement.y[:, k] - bias - (matrix @ mean[..., None])[..., 0])
    seen = weight[..., None] * (matrix.double() @ lower)
    precision = torch.linalg.cholesky_ex(torch.eye(mean.shape[-1]).to(lower) + seen.mT @ seen)[0]
    both = torch.cat([lower.mT, seen.mT @ innovation[..., None]], -1)
    root, whitened = torch.linalg.solve_triangular(precision, both, upper=False).split(
        mean.shape[-1], -1
    )
    distance = innovation.square().sum(-1) - whitened.square().sum((-1, -2))
    volume = (mask * (2 * math.pi * variance).log()).sum(-1) + 2 * precision.diagonal(
        dim1=-2, dim2=-1
    ).log().sum(-1)
    used = measurement.used[:, k, None]
    return (
        mean + used * (root.mT @ whitened)[..., 0].to(mean),
        torch.where(used[..., None], (root.mT @ root).to(mean), covariance),
        -0.5 * (distance + volume).to(mean),
    )


def _update_by_channel(
    mean: Tensor, covariance: Tensor, measurement: Measurement, k: int
) -> tuple[Tensor, Tensor, Tensor]:
    matrix, bias, noise = (part.double() for part in measurement.at(k))
    y, present = measurement.y[:, k].double(), measurement.mask[:, k]
    after, spread, total = mean.double(), covariance.double(), mean.new_zeros(())
    for c in range(y.shape[-1]):
        loadings = matrix[..., c, :]
        shared = (spread @ loadings[..., None])[..., 0]
        location, variance = (loadings * after).sum(-1) + bias[..., c], (loadings * shared).sum(-1)
        own_noise = noise[..., c]
        if measurement.growing is not None:
            growth, zero = (part[:, :, 0, c] for part in measurement.growing)
            own_noise = own_noise + growth * ((location - zero) ** 2 + variance)
        tilted = UPDATES[measurement.family](y[:, c], location, variance, own_noise)
        if (limits := measurement.limits) and (
            is_zero := limits.is_zero(measurement.y[:, k])[:, c]
        ).any():
            under = under_limit(measurement.family, limits.limit[c], location, variance, own_noise)
            tilted = tuple(torch.where(is_zero, *pair) for pair in zip(under, tilted, strict=True))
        score, gradient, curvature = (torch.where(present[:, c], part, 0) for part in tilted)
        after = after + shared * gradient[..., None]
        spread = spread - curvature[..., None, None] * shared[..., None] * shared[..., None, :]
        total = total + score.to(mean)
    used = measurement.used[:, k, None]
    return (
        torch.where(used, after.to(mean), mean),
        torch.where(used[..., None], spread.to(mean), covariance),
        total,
    )
