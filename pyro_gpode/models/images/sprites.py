"""An object's picture at any place: a patch that moves with it, and what that patch leaves out."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from pyro_gpode.models.images.album import spread_out
from pyro_gpode.models.images.base import like

MOST_CENTRES, CLOSEST_CENTRES = 48, 1.5
"""Of the bumps over the places, from which shadows, rods and strings are drawn; and in pixels."""

RIDGE = 0.01


@dataclass(frozen=True)
class Sprite:
    """It changes a frame by `visible * (paint - cover * background)`, plus a sum of `extras`."""

    paint: np.ndarray
    cover: np.ndarray
    """Both `(colour, side, side)`, centred on the object."""
    visible: np.ndarray
    """`(height, width)`: 0 where something stands in front."""
    centres: np.ndarray
    width: float
    extras: np.ndarray
    """`(centre, colour, height, width)`, weighted by the object's nearness to each centre."""

    @classmethod
    def fitted(
        cls,
        changes: np.ndarray,
        background: np.ndarray,
        places: np.ndarray,
        whole: np.ndarray,
        radius: float,
    ) -> Sprite:
        """`whole` marks the frames in which all of the object shows."""
        sprite = cls.plain(
            changes[whole], background, places[whole], int(np.ceil(1.3 * radius)) + 2
        )
        centres, gap = spread_out(places, min(MOST_CENTRES, len(places) // 2), CLOSEST_CENTRES)
        at = torch.tensor(places, dtype=torch.float32)
        drawn = sprite.changes(at, background).numpy()
        sprite = replace(sprite, centres=centres, width=1.3 * gap)
        prior = 0.1 * np.square(drawn).max() + 1e-12
        visible = ((drawn * changes).sum((0, 1)) + prior) / (np.square(drawn).sum((0, 1)) + prior)
        left, bumps = changes - visible.clip(0, 1.5) * drawn, sprite._bumps(at).numpy()
        solver = np.linalg.solve(bumps.T @ bumps + RIDGE * np.eye(len(centres)), bumps.T)
        extras = np.tensordot(solver.astype(np.float32), left, 1)
        # Most pixels hold noise alone, which would be copied into every forecast.
        errors = np.linalg.norm(solver, axis=1)[:, None, None, None] * np.median(left.std(0))
        extras *= abs(extras) > 2 * errors
        return replace(sprite, visible=visible.clip(0, 1.5), extras=extras)

    @classmethod
    def plain(
        cls, changes: np.ndarray, background: np.ndarray, places: np.ndarray, reach: int
    ) -> Sprite:
        """The patch alone, which reaches so many pixels from the object's centre."""
        patches, behind = (_around(images, places, reach) for images in (changes, background[None]))
        # Where a patch hangs over the frame's edge, the ground only seems to vary.
        inside = _around(np.ones_like(background[None]), places, reach).clip(0, 1)
        varied = inside * (behind - behind.sum(0) / inside.sum(0).clip(1e-6))
        cover = (-(patches * varied).mean(0) / (np.square(varied).mean(0) + 1e-4)).clip(0, 1)
        paint = (patches + cover * behind).sum(0) / inside.sum(0).clip(1)
        return cls(paint, cover, np.ones_like(background[0]), places[:0], 1.0, changes[:0])

    def changes(self, places: Tensor, background: np.ndarray, own: Tensor | None = None) -> Tensor:
        """`(frame, colour, height, width)`. `own` is added to the paint, frame by frame."""
        corners, shape = self.paint.shape[-1] // 2 - places, background.shape[-2:]
        paint = like(self.paint, places) + (0 if own is None else own)
        changes = _cut(paint, corners, shape)
        if self.cover.any():
            covered = _cut(like(self.cover, places), corners, shape)
            changes = changes - covered * like(background, places)
        if not len(self.centres):
            return changes
        extras = torch.tensordot(self._bumps(places), like(self.extras, places), 1)
        return like(self.visible, places) * changes + extras

    def around(self, frames: np.ndarray, places: np.ndarray) -> np.ndarray:
        """The patch of each frame that the sprite would cover at that place."""
        return _around(frames, places, self.paint.shape[-1] // 2)

    def _bumps(self, places: Tensor) -> Tensor:
        squares = ((places[:, None] - like(self.centres, places)) / self.width).square().sum(-1)
        bumps = torch.exp(-squares.clamp(max=40))
        # Far from every place that was seen, only the patch is drawn.
        return bumps / (bumps.sum(1, keepdim=True) + 0.01)


def _around(images: np.ndarray, places: np.ndarray, reach: int) -> np.ndarray:
    corners = torch.tensor(places - reach, dtype=torch.float32)
    return _cut(like(images, corners), corners, (2 * reach + 1,) * 2).numpy()


def _cut(images: Tensor, corners: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Windows of a shape, whose top left corners may lie between pixels. Outside an image is 0."""
    down, across = (
        _interpolation(corners[:, k], side, images.shape[k - 2])[:, None]
        for k, side in enumerate(shape)
    )
    return down @ images @ across.mT


def _interpolation(first: Tensor, count: int, side: int) -> Tensor:
    """`(frame, count, side)`: Keys's (1981) cubic weights of `side` pixels, for `count` places that
    lie a pixel apart. They depend on the difference of the two numbers alone."""
    away = (first[:, None] + torch.arange(1 - side, count).to(first)).abs().clamp(max=2)
    near, far = (1.5 * away - 2.5) * away**2 + 1, -0.5 * (away - 1) * (away - 2) ** 2
    return torch.where(away < 1, near, far).unfold(1, side, 1).flip(-1)
