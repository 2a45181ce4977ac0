"""An object's picture at any place: a patch that moves with it, and what that patch leaves out."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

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
    def of(
        cls,
        changes: np.ndarray,
        background: np.ndarray,
        places: np.ndarray,
        whole: np.ndarray,
        radius: float,
    ) -> Sprite:
        """`whole` marks the frames in which all of the object shows."""
        reach = int(np.ceil(1.3 * radius)) + 2
        corners, side = places[whole] - reach, (2 * reach + 1,) * 2
        patches, behind = _cut(changes[whole], corners, side), _cut(background[None], corners, side)
        varied = behind - behind.mean(0)
        cover = (-(patches * varied).mean(0) / (np.square(varied).mean(0) + 1e-4)).clip(0, 1)
        paint = (patches + cover * behind).mean(0)
        centres, width = _spread_out(places)
        nothing = np.zeros((len(centres), *background.shape), np.float32)
        sprite = cls(paint, cover, np.ones_like(background[0]), centres, width, nothing)

        drawn = sprite.changes(places, background)
        prior = 0.1 * np.square(drawn).max() + 1e-12
        visible = ((drawn * changes).sum((0, 1)) + prior) / (np.square(drawn).sum((0, 1)) + prior)
        left, bumps = changes - visible.clip(0, 1.5) * drawn, sprite._bumps(places)
        solver = np.linalg.solve(bumps.T @ bumps + RIDGE * np.eye(len(centres)), bumps.T)
        extras = np.tensordot(solver.astype(np.float32), left, 1)
        # Most pixels hold noise alone, which would be copied into every forecast.
        errors = np.linalg.norm(solver, axis=1)[:, None, None, None] * np.median(left.std(0))
        extras *= abs(extras) > 2 * errors
        return replace(sprite, visible=visible.clip(0, 1.5), extras=extras)

    def changes(self, places: np.ndarray, background: np.ndarray) -> np.ndarray:
        """`(frame, colour, height, width)`."""
        both = np.concatenate([self.paint, self.cover])[None]
        moved = _cut(both, self.paint.shape[-1] // 2 - places, background.shape[-2:])
        paint, cover = np.split(moved, 2, 1)
        extras = np.tensordot(self._bumps(places), self.extras, 1)
        return self.visible * (paint - cover * background) + extras

    def _bumps(self, places: np.ndarray) -> np.ndarray:
        squares = np.square((places[:, None] - self.centres) / self.width).sum(-1)
        bumps = np.exp(-squares)
        # Far from every place that was seen, only the patch is drawn.
        return (bumps / (bumps.sum(1, keepdims=True) + 0.01)).astype(np.float32)


def _spread_out(places: np.ndarray) -> tuple[np.ndarray, float]:
    """Some of the places, each as far as can be from those before; and that last distance."""
    chosen, away = [0], np.linalg.norm(places - places[0], axis=1)
    while len(chosen) < min(MOST_CENTRES, len(places) // 2) and away.max() > CLOSEST_CENTRES:
        chosen.append(int(away.argmax()))
        away = np.minimum(away, np.linalg.norm(places - places[chosen[-1]], axis=1))
    return places[chosen], 1.3 * max(CLOSEST_CENTRES, float(away.max()))


def _cut(images: np.ndarray, corners: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Windows of a shape, whose top left corners may lie between pixels. Outside an image is 0."""
    down, across = (
        _cubic(corners[:, k, None] + np.arange(side), images.shape[2 + k])[:, None]
        for k, side in enumerate(shape)
    )
    return down @ images @ across.swapaxes(-1, -2)


def _cubic(wanted: np.ndarray, side: int) -> np.ndarray:
    """Keys's (1981) interpolation weights of each of `side` pixels, for each wanted place."""
    away = abs(wanted.astype(np.float32)[..., None] - np.arange(side, dtype=np.float32)).clip(max=2)
    near = (1.5 * away - 2.5) * away**2 + 1
    return np.where(away < 1, near, -0.5 * (away - 1) * (away - 2) ** 2)
