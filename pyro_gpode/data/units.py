"""The one map between the model's units and the user's, for channels, states and inputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

POWERS = {"plain": 1.0, "sqrt": 0.5, "log": 0.0}

KNEE_SHARE = 0.01
"""Of the least value, if that is above 0: the curve is then its pure form over all the data."""

NODES = 40
"""Of Gauss and Hermite's rule, for the moments of a Gaussian that has been through a curve."""

Values = TypeVar("Values", Tensor, np.ndarray)


class Angle(NamedTuple):
    """A channel that wraps. The model sees it as a path without jumps."""

    channel: int
    least: float
    turn: float
    """The user's values lie from `least` to one `turn` above it."""
    centre: float
    """A path begins within half a turn of this."""

    def wrapped(self, values: Any) -> Any:
        return (values - self.least) % self.turn + self.least

    def near(self, values: Any, others: Any) -> Any:
        """The same directions, within half a turn of the `others`."""
        return values - self.turn * np.round((values - others) / self.turn)

    def as_start(self, values: Any) -> Any:
        """Where a path from these begins. Values outside the range are on a path already."""
        is_in_range = abs(values - self.least - self.turn / 2) <= self.turn / 2
        return np.where(is_in_range, self.near(values, self.centre), values)

    def unwrapped(self, path: np.ndarray, last: float = np.nan) -> np.ndarray:
        """It goes on from the `last` value before it, if there was one. NaN stays as it is."""
        is_known, path = np.isfinite(path), path.copy()
        if is_known.any():
            known = np.unwrap(path[is_known], period=self.turn)
            first = self.as_start(known[0]) if np.isnan(last) else self.near(known[0], last)
            path[is_known] = known + (first - known[0])
        return path


@dataclass(frozen=True)
class Logarithm:
    """`log(y + shift)`. With a `floor`, smaller arguments are raised to it."""

    shift: Tensor
    floor: float | None = None

    def bend(self, y: Tensor) -> Tensor:
        shifted = y + self.shift.to(y)
        return (shifted if self.floor is None else shifted.clamp(min=self.floor)).log()

    def straighten(self, bent: Tensor) -> Tensor:
        return bent.exp() - self.shift.to(bent)

    def log_slope(self, bent: Tensor) -> Tensor:
        """The logarithm of the derivative of `straighten`."""
        return bent


@dataclass(frozen=True)
class SignedPower:
    """Box and Cox's power of `|y| + shift`, with the sign of `y` (John and Draper, 1980).

    It takes any number, so new data always fits it.
    """

    power: float
    shift: Tensor

    def bend(self, y: Tensor) -> Tensor:
        logarithm = (y.abs() / self.shift.to(y)).log1p()
        return y.sign() * (
            (self.power * logarithm).expm1() / self.power if self.power else logarithm
        )

    def straighten(self, bent: Tensor) -> Tensor:
        return bent.sign() * self.shift.to(bent) * self._logarithm(bent).expm1()

    def log_slope(self, bent: Tensor) -> Tensor:
        return (1 - self.power) * self._logarithm(bent) + self.shift.to(bent).log()

    def _logarithm(self, bent: Tensor) -> Tensor:
        return (self.power * bent.abs()).log1p() / self.power if self.power else bent.abs()


Curve = Logarithm | SignedPower


def signed_power_for(scale: str, y: np.ndarray) -> SignedPower:
    """For `(row, channel)`. A measured 0 is taken to lie below the least value above it."""
    least = np.where(abs(y) > 0, abs(y), np.inf).min(0)
    knee = least * np.where(np.nanmin(y, 0) > 0, KNEE_SHARE, 0.5)
    return SignedPower(POWERS[scale], torch.tensor(knee))


@dataclass(frozen=True)
class Units:
    """`user's value = curve.straighten(offset + scale * model's value)`, along the last axis.

    The curve covers as many of the leading coordinates as it has shifts. The map is torch's, and so
    differentiable. It also takes NumPy arrays, and then returns them.
    """

    offset: Tensor
    scale: Tensor
    curve: Curve | None = None

    def __len__(self) -> int:
        return len(self.scale)

    def to_user(self, values: Values) -> Values:
        if isinstance(values, np.ndarray):
            return self.to_user(torch.tensor(values, dtype=torch.float64)).numpy()
        bent = self._bent(values)
        if self.curve is None:
            return bent
        count = len(self.curve.shift)
        return torch.cat([self.curve.straighten(bent[..., :count]), bent[..., count:]], -1)

    def to_model(self, values: Values) -> Values:
        """It is not finite where a logarithm does not exist."""
        if isinstance(values, np.ndarray):
            return self.to_model(torch.tensor(values, dtype=torch.float64)).numpy()
        if self.curve is not None:
            count = len(self.curve.shift)
            values = torch.cat([self.curve.bend(values[..., :count]), values[..., count:]], -1)
        return (values - self.offset.to(values)) / self.scale.to(values)

    def log_slope(self, values: Values) -> Values:
        """The logarithm of the derivative of `to_user`, at values in the model's units."""
        if isinstance(values, np.ndarray):
            return self.log_slope(torch.tensor(values, dtype=torch.float64)).numpy()
        curving = torch.zeros_like(values)
        if self.curve is not None:
            count = len(self.curve.shift)
            curving[..., :count] = self.curve.log_slope(self._bent(values)[..., :count])
        return curving + self.scale.to(values).log()

    def curvature(self, values: Tensor) -> Tensor:
        """The second derivative of `to_user` over the first."""
        if self.curve is None:
            return torch.zeros_like(values)
        with torch.enable_grad():
            values = values.detach().requires_grad_()
            return torch.autograd.grad(self.log_slope(values).sum(), values)[0]

    def moments(self, mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
        """In the user's units, of a Gaussian in the model's.

        By Mehler's formula, two functions of normals with the correlation `r` have the covariance
        `sum_k a_k b_k r^k`, where `a` and `b` are their coefficients in Hermite's polynomials.
        """
        if self.curve is None:
            scale = self.scale.to(mean)
            return self.to_user(mean), covariance * scale[:, None] * scale
        nodes, weights = map(mean.new_tensor, np.polynomial.hermite_e.hermegauss(NODES))
        spread = covariance.diagonal(dim1=-2, dim2=-1).clamp(min=0).sqrt()
        values = self.to_user(mean[..., None, :] + nodes[:, None] * spread[..., None, :])
        products = spread[..., None] * spread[..., None, :]
        correlation = torch.where(products > 0, covariance / products, 0)
        weights, total = weights / weights.sum(), torch.zeros_like(covariance)
        centre, lower, hermite = weights @ values, torch.ones_like(nodes), nodes
        for k in range(1, NODES):
            own = (weights * hermite) @ (values - centre[..., None, :])
            total += own[..., None] * own[..., None, :] * correlation**k
            lower, hermite = hermite, (nodes * hermite - k**0.5 * lower) / (k + 1) ** 0.5
        return centre, total

    def _bent(self, values: Tensor) -> Tensor:
        return torch.addcmul(self.offset.to(values), values, self.scale.to(values))


@dataclass(frozen=True)
class FieldUnits:
    """The units of what the field meets."""

    state: Units
    """Under `--log` and counts, it stops at the channels' logarithms."""
    inputs: Units
    """Without the doses."""
    time: float
    """The length of the model's unit of time."""
    order: int = 1
    effects: int = 0
    """How many of a sequence's own numbers the field sees between the state and the inputs."""
    names: tuple[str, ...] = ()
    """Of the inputs."""
    origin: float = 0.0
    span: float = 1.0
    """In the time that physics gets, where the model's begins and how long the training data is."""
    logarithm: Logarithm | None = None
    """The rest of the way to the natural units of physics, where `state` stops short."""

    def inputs_to_user(self, seen: Tensor) -> Tensor:
        """From the inputs followed by the clock or the doses, which are left out."""
        inputs = seen[..., : len(self.inputs)]
        return self.inputs.to_user(inputs) if len(self.inputs) else inputs
