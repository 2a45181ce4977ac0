"""A rigid arm on a fixed pivot, such as a pendulum whose rod shows more than its bob."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.ndimage import map_coordinates
from torch import Tensor

from pyro_gpode.models.images.base import Scene, like
from pyro_gpode.models.images.film import Film

FAINT = 0.25
"""Changes below this share of the usual strongest one are left out of the arm's outline."""

SLENDER = 3
"""An arm's outline is at least so many times as long as it is wide."""

BEARINGS, BEARING_WIDTH = 360, 0.06
"""Pixels vote for one of so many bearings, and those within about this angle then refine it."""

HALF_ANGLE, FINENESS = 0.6, 2
"""The picture reaches so far to either side of the arm, with so many samples to a pixel."""


@dataclass(frozen=True)
class Arm(Scene):
    """Its angle is 0 straight down, and grows to the right."""

    background: np.ndarray
    pivot: np.ndarray
    floor: float
    """The least change that counts as part of the arm."""
    picture: np.ndarray
    """`(colour, radius, angle)`: what the arm adds to the background."""

    @classmethod
    def from_film(cls, film: Film, fitted: np.ndarray) -> Arm | None:
        """None if what moves is not slender, or does not point at one place."""
        changes = film.frames - film.median
        floor = FAINT * float(np.median(abs(changes).mean(1).max((1, 2))))
        pivot = _pivot((abs(changes).mean(1) - floor).clip(0))
        if pivot is None:
            return None
        arm = cls(film.median, pivot, floor, np.empty(0))
        angles = arm.encode(film)[:, 0]
        some = np.flatnonzero(fitted & np.isfinite(angles))
        some = some[:: len(some) // 60 + 1]
        radii = np.arange(0, arm._polar()[0].max(), 1 / FINENESS)[:, None]
        beside = np.linspace(-HALF_ANGLE, HALF_ANGLE, len(radii))
        views = []
        for change, angle in zip(changes[some], angles[some], strict=True):
            at = pivot[:, None, None] + radii * _pointing(angle + beside).T[:, None]
            views.append([map_coordinates(plane, at, cval=np.nan) for plane in change])
        picture = np.ma.median(np.ma.masked_invalid(views), 0).filled(0)
        return replace(arm, picture=picture) if len(some) else None

    @property
    def names(self) -> list[str]:
        return ["angle"]

    @property
    def description(self) -> str:
        return "an arm on a pivot"

    @property
    def followed(self) -> list[tuple[int, float]]:
        return [(0, 0.0)]

    def encode(self, film: Film) -> np.ndarray:
        radii, bearings = (part.ravel() for part in self._polar())
        strength = abs(film.frames - self.background).mean(1).reshape(len(film.t), -1)
        bins = ((bearings / (2 * np.pi) + 0.5) * BEARINGS).astype(int)
        angles = np.full(len(film.t), np.nan)
        for frame, weights in enumerate((strength - self.floor).clip(0, 2 * self.floor) * radii):
            if weights.any():
                angle = ((np.bincount(bins, weights).argmax() + 0.5) / BEARINGS - 0.5) * 2 * np.pi
                for _ in range(4):
                    off = _wrapped(bearings - angle)
                    near = weights * np.exp(-0.5 * (off / BEARING_WIDTH) ** 2)
                    angle += np.average(off, weights=near)
                angles[frame] = angle
        for frames in film.sequences:
            seen = frames[np.isfinite(angles[frames])]
            angles[seen] = np.unwrap(angles[seen])
        return angles[:, None]

    def draw(self, codes: Tensor, appearance: Tensor) -> Tensor:
        radii, bearings = (like(part, codes) for part in self._polar())
        across = ((bearings - codes[:, :, None] + np.pi) % (2 * np.pi) - np.pi) / HALF_ANGLE
        outward = 2 * FINENESS * radii / (self.picture.shape[1] - 1) - 1
        at = torch.stack(torch.broadcast_tensors(across, outward), -1)
        picture = like(self.picture, codes).expand(len(codes), -1, -1, -1)
        changes = torch.nn.functional.grid_sample(picture, at, align_corners=True)
        return like(self.background, codes) + changes

    def places(self, codes: np.ndarray) -> list[np.ndarray]:
        """Of the arm's widest part, weighted to its far end, which is where a bob is."""
        radii = np.arange(self.picture.shape[1]) / FINENESS
        mass = (abs(self.picture).mean(0) - self.floor).clip(0).sum(1) * radii**2
        heavy = mass > 0.6 * mass.max()
        length = np.average(radii[heavy], weights=mass[heavy]) if heavy.any() else 0.0
        return [self.pivot + length * _pointing(codes[..., 0])]

    def _polar(self) -> tuple[np.ndarray, np.ndarray]:
        """Each pixel's distance and bearing from the pivot."""
        down, right = np.indices(self.background.shape[-2:]) - self.pivot[:, None, None]
        return np.hypot(down, right), np.arctan2(right, down)


def _pivot(outlines: np.ndarray) -> np.ndarray | None:
    """Where the long axes of the outlines, `(frame, height, width)`, meet."""
    pixels = np.indices(outlines.shape[1:]).reshape(2, -1)
    outlines = outlines.reshape(len(outlines), -1)
    outlines = outlines[outlines.any(1)]
    if not len(outlines):
        return None
    centres = outlines @ pixels.T / outlines.sum(1, keepdims=True)
    spreads, axes = np.linalg.eigh([np.cov(pixels, aweights=w, bias=True) for w in outlines])
    if np.median(spreads[:, 1] - SLENDER**2 * spreads[:, 0]) <= 0:
        return None
    normals, weights = axes[:, :, 0], np.ones(len(axes))
    offsets = np.vecdot(normals, centres)
    for _ in range(8):  # a hand or a shadow bends some of the axes
        pivot = np.linalg.lstsq(normals * weights[:, None], offsets * weights)[0]
        weights = (abs(normals @ pivot - offsets) + 0.1) ** -0.5
    return pivot if abs(pivot).max() < 3 * pixels.max() else None


def _pointing(angles: np.ndarray) -> np.ndarray:
    return np.stack([np.cos(angles), np.sin(angles)], -1)


def _wrapped(angles: np.ndarray) -> np.ndarray:
    return (angles + np.pi) % (2 * np.pi) - np.pi
