"""Codes that are linear functions of the pixels. They assume nothing of what moves."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from pyro_gpode.models.images.album import Album
from pyro_gpode.models.images.base import Scene, like, principal_axes, some_of
from pyro_gpode.models.images.film import Film

MOST_FRAMES, COMPONENTS, FRAMES_PER_COMPONENT = 4000, 100, 10

FAINTEST = 0.02
"""Weaker principal components, beside the first, are mostly noise."""


@dataclass(frozen=True)
class Projected(Scene):
    background: np.ndarray
    projection: np.ndarray
    """`(pixel, code)`."""
    album: Album

    @classmethod
    def from_film(cls, film: Film, projection: np.ndarray) -> Projected:
        background = film.frames.mean(0)
        changes = film.frames[some_of(len(film.t), MOST_FRAMES)] - background
        codes = (changes.reshape(len(changes), -1) @ projection).astype(float)
        return cls(background, projection, Album.fitted(codes[:, None], changes))

    @property
    def names(self) -> list[str]:
        return [f"feature {k + 1}" for k in range(self.projection.shape[1])]

    @property
    def description(self) -> str:
        return f"{len(self.names)} linear feature(s)"

    def encode(self, film: Film) -> np.ndarray:
        changes = (film.frames - self.background).reshape(len(film.t), -1)
        return (changes @ self.projection).astype(float)

    def draw(self, codes: Tensor, appearance: Tensor) -> Tensor:
        return like(self.background, codes) + self.album.changes(codes[:, None])


def slowest_features(film: Film) -> np.ndarray:
    """`(pixel, feature)`: the linear features of unit variance that change least from frame to
    frame (Wiskott and Sejnowski, 2002). They put a loop of frames on a circle."""
    axes, whitened = whitened_components(film, COMPONENTS)
    changes = np.diff(whitened, axis=0)[np.diff(film.owners) == 0]
    return (axes.T @ np.linalg.eigh(changes.T @ changes)[1]).astype(np.float32)


def whitened_components(film: Film, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The map `(component, pixel)` from a centred frame, and each frame's components."""
    changes = (film.frames - film.frames.mean(0)).reshape(len(film.t), -1)
    count = int(np.clip(len(changes) // FRAMES_PER_COMPONENT, 2, most))
    axes, sizes = principal_axes(changes[some_of(len(changes), MOST_FRAMES)], count)
    is_clear = sizes > FAINTEST * sizes[0]
    axes = axes[is_clear] / sizes[is_clear, None]
    return axes, (changes @ axes.T).astype(float)
