"""A field on the channels alone, where the hidden coordinates only help to shape it.

A model may use hidden coordinates to imitate a curve. The data then lies on a surface in its state
space, and whatever the field does off that surface means nothing.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pyro_gpode.analysis.space import Space
from pyro_gpode.fields.drawn import DrawnField, Function

BUMPS, RIDGE, DRAWS = 60, 0.01, 8

LEAST_EXPLAINED = 0.95
"""Of each channel's rate. Below it, the hidden coordinates hold something of their own."""


@dataclass(frozen=True)
class Closure:
    """The hidden coordinates as a line in the channels, plus bumps that are as wide as the data."""

    spread: Tensor
    centres: Tensor
    weights: Tensor

    @classmethod
    def from_space(cls, space: Space) -> Closure | None:
        """None if nothing is hidden, or if the channels do not determine their own rates."""
        visible, states = space.meaningful, torch.tensor(space.states)
        if not 0 < visible < len(space.names):
            return None
        spread, known = torch.tensor(space.spread[:visible]), states[:, :visible]
        centres = known[:: max(4, len(known) // BUMPS)] / spread
        design = cls(spread, centres, torch.empty(0))._features(known)
        gram = design.T @ design + RIDGE * torch.eye(design.shape[1])
        closure = cls(spread, centres, torch.linalg.solve(gram, design.T @ states[:, visible:]))
        rates, closed = (
            space.rates(points, space.inputs, DRAWS, 0).mean(0)[:, :visible]
            for points in (space.states, closure.completed(known).numpy())
        )
        left = np.square(rates - closed).sum(0) / np.square(rates).sum(0).clip(1e-300)
        return closure if left.max() < 1 - LEAST_EXPLAINED else None

    def completed(self, channels: Tensor) -> Tensor:
        return torch.cat([channels, self._features(channels) @ self.weights.to(channels)], -1)

    def reduced(self, field: DrawnField) -> DrawnField:
        visible = len(self.spread)

        def rate(x: Tensor) -> Tensor:
            return field(self.completed(x[..., :visible]), x[..., visible:])[..., :visible]

        return DrawnField({"reduced": (Function(rate),)}, field.draws)

    def _features(self, channels: Tensor) -> Tensor:
        scaled = channels / self.spread.to(channels)
        bumps = torch.exp(-(scaled[..., None, :] - self.centres.to(scaled)).square().sum(-1) / 2)
        return torch.cat([torch.ones_like(scaled[..., :1]), scaled, bumps], -1)
