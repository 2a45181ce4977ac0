"""Where an object is in each frame, from how the frames differ from the background."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from pyro_gpode.models.images.film import Film

FASTEST = 0.2
"""A move of this share of the frame's side costs as much as missing the object in a frame."""

LEAST_VISIBLE = 0.75
"""Of its usual area. An object that shows less is partly hidden, and its centre would be off."""

EDGE = 0.2, 0.55
"""Between these shares of the object's contrast, a pixel goes from outside it to inside."""


@dataclass(frozen=True)
class Look:
    """What tells one object from the background."""

    sign: float
    """1 if it is brighter, -1 if it is darker, and 0 if it may be either."""
    contrast: float
    radius: float
    area: float

    @classmethod
    def from_changes(cls, changes: np.ndarray, sign: float) -> Look | None:
        """Of the most striking blob in `(frame, colour, height, width)`, if there is any."""
        strength = blurred(strength_of(changes[:: len(changes) // 60 + 1], sign), 0.7, 1)
        contrast = float(np.quantile(strength.max((1, 2)), 0.6))
        if contrast <= 0:
            return None
        areas = []
        for frame in strength:
            blobs = ndimage.label(frame > contrast / 2)[0]
            if blob := blobs.flat[frame.argmax()]:
                areas.append(np.sum(blobs == blob))
        area = float(np.median(areas or [1]))
        return cls(sign, contrast, max(1.0, (area / np.pi) ** 0.5), area)

    @property
    def reach(self) -> float:
        """The radius of a disc that holds all of the object."""
        return 1.3 * self.radius + 1.5

    def places(self, changes: np.ndarray, film: Film) -> tuple[np.ndarray, np.ndarray]:
        """Its row and column in each frame, `(frame, 2)`, and the area that shows there."""
        low, high = (share * self.contrast for share in EDGE)
        strength = strength_of(changes, self.sign)
        cell = max(2, int(self.radius / 2))  # the centre is found finely afterwards
        score = blurred(strength.clip(max=self.contrast) / self.contrast, 0.7 * self.radius, cell)
        places = cell * np.concatenate([_best_path(score[frames]) for frames in film.sequences])
        margin = int(self.reach) + 2 * cell
        corners, side = places.astype(int) - margin, np.arange(2 * margin + 1)
        rows, columns = (corners[:, k, None] + margin + side for k in range(2))
        padded = np.pad(strength, [(0, 0), (margin, margin), (margin, margin)])
        patches = padded[np.arange(len(places))[:, None, None], rows[:, :, None], columns[:, None]]
        inside = ((patches - low) / (high - low)).clip(0, 1)
        pixels = np.indices(inside.shape[1:], np.float32)
        for _ in range(4):  # the window follows the centre
            away = distances(places - corners, inside.shape[1:])
            weights = inside * (self.reach - away).clip(0, 1)
            areas = weights.sum((1, 2))
            centres = np.einsum("fhw,chw->fc", weights, pixels) / areas.clip(1e-6)[:, None]
            places = np.where(areas[:, None] > 0.5, centres + corners, places)
        return places, areas

    def seen(self, changes: np.ndarray, film: Film) -> np.ndarray:
        """The places, with NaN where the object is hidden or has run into another."""
        places, areas = self.places(changes, film)
        whole = (LEAST_VISIBLE * self.area < areas) & (areas * LEAST_VISIBLE**2 < self.area)
        return np.where(whole[:, None], places, np.nan)


def distances(places: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """`(frame, height, width)`: from each frame's place to each pixel."""
    rows, columns = (
        np.square(np.arange(side) - places[:, k, None], dtype=np.float32)
        for k, side in enumerate(shape)
    )
    return np.sqrt(rows[:, :, None] + columns[:, None])


def strength_of(changes: np.ndarray, sign: float) -> np.ndarray:
    """`(frame, height, width)`: how much brighter each pixel is, or darker, or with 0 either."""
    if sign:
        return (sign * changes.mean(1)).clip(0)
    return np.sqrt(np.square(changes).mean(1))


def blurred(frames: np.ndarray, width: float, cell: int) -> np.ndarray:
    """At every `cell`-th row and column."""
    down, across = (
        ndimage.gaussian_filter1d(np.eye(side, dtype=np.float32), width)[::cell]
        for side in frames.shape[1:]
    )
    return down @ frames @ across.T


def _best_path(score: np.ndarray) -> np.ndarray:
    """By Viterbi's method: a path of high scores and short moves, which keeps to one thing."""
    reach = FASTEST * max(score.shape[1:])
    down, across = (
        np.square(np.subtract.outer(np.arange(side), np.arange(side)) / reach, dtype=np.float32)
        for side in score.shape[1:]
    )
    totals = [score[0]]
    for frame in score[1:]:
        best = (totals[-1][None] - down[:, :, None]).max(1)
        totals.append(frame + (best[:, :, None] - across[None]).max(1))
    path = [np.unravel_index(totals[-1].argmax(), score.shape[1:])]
    for total in reversed(totals[:-1]):
        reached = total - down[path[-1][0]][:, None] - across[path[-1][1]]
        path.append(np.unravel_index(reached.argmax(), reached.shape))
    return np.array(path[::-1], float)
