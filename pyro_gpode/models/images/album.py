"""Pictures that blend into each other as a few codes change: kernel regression on the codes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pyro_gpode.models.images.base import like

MOST_PICTURES, FRAMES_PER_PICTURE = 256, 2
RIDGE = 0.01

WIDTH = 1.5
"""Of a picture's kernel, in units of the largest distance from any codes to a picture's."""


@dataclass(frozen=True)
class Album:
    centres: np.ndarray
    """`(picture, code)`."""
    width: float
    pictures: np.ndarray
    """`(picture, colour, height, width)`."""

    @classmethod
    def fitted(cls, codes: np.ndarray, changes: np.ndarray) -> Album:
        """`codes` is `(frame, object, code)`, and the objects' pictures add up to the `changes`."""
        most = min(MOST_PICTURES, len(codes) // FRAMES_PER_PICTURE)
        centres, gap = spread_out(codes.reshape(-1, codes.shape[-1]), most, 1e-6)
        empty = cls(centres, WIDTH * gap, changes[:0])
        weights = empty._weights(torch.tensor(codes)).numpy()
        solver = np.linalg.solve(weights.T @ weights + RIDGE * np.eye(len(centres)), weights.T)
        return cls(centres, empty.width, np.tensordot(solver.astype(np.float32), changes, 1))

    def changes(self, codes: Tensor) -> Tensor:
        return torch.tensordot(self._weights(codes), like(self.pictures, codes), 1)

    def _weights(self, codes: Tensor) -> Tensor:
        """Codes that are unlike any seen get the nearest picture, which is still a sharp one."""
        centres = like(self.centres, codes)
        middle = centres.mean(0)
        codes, centres = (codes - middle) / self.width, (centres - middle) / self.width
        nearness = 2 * codes @ centres.T - centres.square().sum(-1)
        nearness = nearness - nearness.amax(-1, keepdim=True)
        return nearness.clamp(min=-40).softmax(-1).sum(1)  # no denormal numbers


def spread_out(points: np.ndarray, most: int, closest: float) -> tuple[np.ndarray, float]:
    """Some of the points, each as far as can be from those before; and that last distance."""
    chosen, away = [0], np.linalg.norm(points - points[0], axis=1)
    while len(chosen) < most and away.max() > closest:
        chosen.append(int(away.argmax()))
        away = np.minimum(away, np.linalg.norm(points - points[chosen[-1]], axis=1))
    return points[chosen], max(closest, float(away.max()))
