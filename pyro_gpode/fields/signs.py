"""Stated signs of a field's slopes, as probit factors at many states in and around the data.

This is the construction of Riihimaki and Vehtari (2010) for monotonic GPs.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pyro_gpode.data.units import Units
from pyro_gpode.fields.drawn import DrawnField

SITE = "stated_signs"

POINTS = 96

STEP = 0.05
"""Of the central differences. A monotonic function's secants have the sign of its slopes."""


class Sign(NamedTuple):
    rate: int
    argument: int
    sign: int


class Signs(nn.Module):
    """A hidden coordinate has no meaning of its own, and so neither has a slope at which it is held
    still. Beside hidden ones, a sign is of the rate once they have settled. That of an input also
    holds at once."""

    def __init__(
        self, stated: list[Sign], units: Units, named: int, order: int, arguments: int
    ) -> None:
        """The first `named` coordinates have a meaning."""
        super().__init__()
        self.stated, self.units, self.order = stated, units, order
        self.hidden = list(range(named, len(units))) if order == 1 else []
        self.at_once = [one for one in stated if self.hidden and one.argument >= len(units)]
        self.points = nn.Buffer(torch.zeros(POINTS, arguments))
        count = len(stated) + len(self.at_once) + bool(self.hidden)
        self.softness = nn.Buffer(torch.full((count,), math.inf))
        """The width of each probit. Until a fit has set it, the factors say nothing."""
        self.log_odds = nn.Buffer(torch.zeros(()))
        """How much likelier the signs are under the posterior without them than under the prior."""

    def log_factor(self, field: DrawnField) -> Tensor:
        """`(draw,)`."""
        return torch.special.log_ndtr(self.margins(field) / self.softness).sum((1, 2))

    def margins(self, field: DrawnField) -> Tensor:
        """`(draw, point, statement)`: positive where it holds."""
        hidden, columns = self.hidden, sorted({*self.hidden, *(s.argument for s in self.stated)})
        jacobian = self._jacobian(field, columns)
        found = []
        for rate, argument, sign in self.stated:
            # The Schur complement of the hidden block, times that block's determinant, which is
            # positive if they settle at all. So nothing is divided by 0.
            block = jacobian[..., [rate, *hidden], :]
            block = block[..., [columns.index(k) for k in (argument, *hidden)]]
            found.append(sign * (-1) ** len(hidden) * torch.linalg.det(block))
        for rate, argument, sign in self.at_once:
            found.append(sign * jacobian[..., rate, columns.index(argument)])
        if hidden:  # they have to settle
            block = jacobian[..., hidden, :][..., [columns.index(k) for k in hidden]]
            found.append(torch.linalg.det(-block))
        return torch.stack(found, -1)

    def _jacobian(self, field: DrawnField, columns: list[int]) -> Tensor:
        """`(draw, point, rate, column)`, of the user's rates up to a positive factor on each."""
        size, points = len(self.units), self.points
        steps = STEP * torch.eye(points.shape[1]).to(points)[columns]
        x = points[:, None, None] + torch.stack([steps, -steps])
        state, inputs = x.flatten(0, 2).tensor_split([size], -1)
        rates = field(state.expand(field.draws, -1, -1), inputs).unflatten(1, x.shape[:3])
        if self.order == 1:
            slopes = self.units.log_slope(x[..., :size])
            rates = rates * (slopes - self.units.log_slope(points[:, None, None, :size])).exp()
        rates = rates[..., -size // self.order :]
        return (rates[:, :, 0] - rates[:, :, 1]).mT / (2 * STEP)
