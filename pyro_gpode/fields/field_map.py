"""The map that makes any field `g` obey what the user has stated, exactly.

    f(x) = M(x) (e(x) + d(x) * mean_S S g(S x))

`S` runs over the changes of sign of a symmetry. `d` is the level of each per-capita coordinate, 0
for one whose rate `e` is another coordinate, and else 1. `M` takes out of a rate whatever would
change a conserved sum. Process noise goes through the same `M d`. All is in the model's units.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pyro_gpode.data.units import Units

RESTORING_STEPS = 2


@dataclass(frozen=True, eq=False)
class FieldMap:
    """Its methods take the state `z`, or all arguments `x`, on the last axis."""

    units: Units
    """From the coordinates that have a rate to the user's units."""
    flips: Tensor
    """`(image, argument)`: the whole group of changes of sign, with the identity first."""
    per_capita: Tensor
    """`(output,)`."""
    zeros: Tensor
    """`(output,)`: the user's 0, rounded as the model's states are, so that it is met exactly."""
    is_given: Tensor
    """`(output,)`: the rates that are other coordinates, and so have nothing to learn."""
    derivatives: Tensor
    """`(coordinate, output)`: what a unit of the first adds to the second in a unit of the model's
    time, in the user's units. Physics that says the same leaves its entry at 0."""
    sums: Tensor
    """`(sum, output)`: the weights of the conserved sums, in the user's units."""
    least: Tensor
    """`(output,)`: for a per-capita level that is never negative, its limit of detection."""

    @property
    def outputs(self) -> int:
        return len(self.per_capita)

    @cached_property
    def output_flips(self) -> Tensor:
        """`(image, output)`. At order 2 an acceleration changes sign with its position."""
        return self.flips[:, : self.outputs]

    @cached_property
    def shapes_noise(self) -> bool:
        return bool(self.per_capita.any() or self.is_given.any() or len(self.sums))

    @cached_property
    def is_constant(self) -> bool:
        """Whether `gain` is the same at all states."""
        return not (self.per_capita.any() or (len(self.sums) and self.units.curve))

    @cached_property
    def is_affine(self) -> bool:
        """Whether `d` and `e` are affine and `M` is constant, which the compiled loops cover."""
        if self.units.curve is not None:
            return not self.shapes_noise
        free = self.sums[:, ~(self.per_capita | self.is_given)]
        return int(torch.linalg.matrix_rank(free)) == len(self.sums)

    def __call__(self, raw: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """The mapped field, without `given_rates`."""
        rate = raw(x)
        for flip in self.flips[1:].to(x):
            rate = rate + flip[: self.outputs] * raw(flip * x)
        rate = rate / len(self.flips)
        if not self.shapes_noise:
            return rate
        z = x[..., : self.outputs]
        return self.conserving(z, self.levels(z) * rate)

    def given_rates(self, x: Tensor) -> Tensor:
        """`M e`."""
        z = x[..., : self.outputs]
        rates = self.units.to_user(z) @ self.derivatives.to(z) / self._slopes(z)
        return self.conserving(z, rates)

    def levels(self, z: Tensor) -> Tensor:
        """`d`, of about unit size along the data."""
        if self.units.curve is None:
            slopes, others = self.affine_levels
            return slopes.to(z) * (z - self.zeros.to(z)) + others.to(z)
        amounts = self.units.to_user(z) - self.units.to_user(self.zeros.to(z))
        levels = amounts / (self._slopes(z) * self._usual_levels.to(z))
        return torch.where(self.per_capita.to(z.device), levels, (~self.is_given).to(z))

    @cached_property
    def affine_levels(self) -> tuple[Tensor, Tensor]:
        """On a plain scale, `d = slopes * (z - zeros) + others`."""
        return self.per_capita / self._usual_levels, (~(self.per_capita | self.is_given)).double()

    def mixing(self, z: Tensor) -> Tensor:
        """`M = I - P C^T (C P C^T)^-1 C`, where `C` holds the sums' gradients.

        The diagonal `P` says which coordinates make up for the others. On a plain scale those that
        nothing else is stated of do, if they can. Otherwise all do, by their squared levels.
        """
        if self.is_affine:
            return self._constant_mixing.to(z)
        return self._mixing(self._gradients(z), self.levels(z).square())

    def gain(self, z: Tensor) -> Tensor:
        """`M d`, `(..., output, output)`."""
        return self.mixing(z) * self.levels(z)[..., None, :]

    def conserving(self, z: Tensor, rates: Tensor) -> Tensor:
        if not len(self.sums):
            return rates
        return (self.mixing(z) * rates[..., None, :]).sum(-1)

    def with_sums_of(self, earlier: Tensor, z: Tensor) -> Tensor:
        """The state near `z` that has the `earlier` one's sums, by Newton's method. On a curved
        scale, a finite step along `M` leaves them a little."""
        if self.units.curve is None or not len(self.sums):
            return z
        wanted = self.units.to_user(earlier)
        for _ in range(RESTORING_STEPS):
            excess = (self.units.to_user(z) - wanted) / self._slopes(z)
            z = z - (excess - self.conserving(z, excess))
        return z

    def inferred(self, z: Tensor) -> Tensor:
        """A Gaussian belief cannot say that a level is exactly 0, and any trace of one would grow.
        So a state that was inferred from measurements lacks what could not have been detected."""
        return (
            torch.where(z < self.least.to(z), self.zeros.to(z), z) if self.per_capita.any() else z
        )

    def symmetric_root(self, root: Tensor) -> Tensor:
        """`(..., output, source)`: a root of the mean of a covariance's mirror images."""
        images = [flip[:, None] * root for flip in self.output_flips.to(root)]
        return torch.cat(images, -1) / len(images) ** 0.5

    def _slopes(self, z: Tensor) -> Tensor:
        if self.units.curve is None:
            return self.units.scale.to(z)
        return self.units.log_slope(z).exp()

    def _gradients(self, z: Tensor) -> Tensor:
        gradients = self.sums.to(z) * self._slopes(z)[..., None, :]
        return gradients / gradients.norm(dim=-1, keepdim=True)

    @cached_property
    def _usual_levels(self) -> Tensor:
        centre = torch.zeros(self.outputs, dtype=torch.float64)
        return (1 + (self.units.to_user(centre) / self._slopes(centre)).square()).sqrt()

    @cached_property
    def _constant_mixing(self) -> Tensor:
        return self._mixing(self._gradients(0 * self.units.scale), self.affine_levels[1])

    @staticmethod
    def _mixing(gradients: Tensor, shares: Tensor) -> Tensor:
        spread = (gradients * shares[..., None, :]).mT
        gram = (gradients @ spread).nan_to_num(0, 0, 0)  # a path may have run away
        taken = spread @ torch.linalg.pinv(gram, hermitian=True) @ gradients
        return torch.eye(shares.shape[-1]).to(taken) - taken
