"""The curve that an object keeps to. One coordinate along it is easier to forecast than two."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.polynomial import Polynomial
from scipy.spatial import KDTree
from torch import Tensor

from pyro_gpode.models.images.base import Scene, like
from pyro_gpode.models.images.film import Film

MOST_STRAY, MOST_STRAY_SHARE = 0.4, 0.02
"""Places may lie off the curve by so many pixels, or by this share of their spread along it."""

TRIAL_SLACK = 5.0
"""Where forecasts decide whether a rail is kept, it may be so many times as loose."""

DEGREE, POINTS = 4, 400

LEAST_GAP = 0.3
"""In radians, between the ends of an arc."""


class _Circle(NamedTuple):
    """Angles are 0 straight down, and grow to the right."""

    centre: np.ndarray
    radius: float
    stray: float
    gap: float
    opening: float
    """The widest angle in which no place lies, and its middle."""

    @classmethod
    def through(cls, places: np.ndarray, slack: float) -> _Circle | None:
        """None if the places lie on none."""
        design = np.column_stack([2 * places, np.ones(len(places))])
        centre = np.linalg.lstsq(design, np.square(places).sum(1))[0][:2]
        around = (places - centre) @ [1, 1j]
        radii, angles = abs(around), np.sort(np.angle(around))
        if radii.std() > slack * min(MOST_STRAY, MOST_STRAY_SHARE * radii.mean()):
            return None
        gaps = np.diff(angles, append=angles[0] + 2 * np.pi)
        opening = angles[gaps.argmax()] + gaps.max() / 2
        return cls(centre, float(radii.mean()), float(radii.std()), gaps.max(), opening)


@dataclass(frozen=True)
class Rail:
    points: np.ndarray
    """`(point, 2)`; empty for an object that moves freely."""
    stray: float
    """The usual distance from it, in pixels."""

    @classmethod
    def through(cls, places: np.ndarray, slack: float = 1.0) -> Rail:
        """`slack` is a factor on how far the places may stray."""
        places = places[np.isfinite(places[:, 0])]
        centre = places.mean(0)
        axes = np.linalg.svd(places - centre, full_matrices=False)[2]
        axes = axes * np.sign(axes[0, abs(axes[0]).argmax()])
        along, across = axes @ (places - centre).T
        curve = Polynomial.fit(along, across, min(DEGREE, len(np.unique(along.round())) - 1))
        stray = float(np.std(across - curve(along)))
        if stray > slack * max(MOST_STRAY, MOST_STRAY_SHARE * along.std()):
            return cls._on_circle(places, slack)
        grid = np.linspace(along.min() - 1, along.max() + 1, POINTS)
        return cls(np.column_stack([grid, curve(grid)]) @ axes + centre, stray)

    @classmethod
    def _on_circle(cls, places: np.ndarray, slack: float) -> Rail:
        """An arc that bends too far for a polynomial. A whole circle has no beginning."""
        circle = _Circle.through(places, slack)
        if circle is None or circle.gap < LEAST_GAP:
            return cls(np.empty((0, 2)), 0.0)
        grid = circle.opening + np.linspace(LEAST_GAP / 4, 2 * np.pi - LEAST_GAP / 4, POINTS)
        points = circle.centre + circle.radius * np.column_stack([np.cos(grid), np.sin(grid)])
        return cls(points, circle.stray)

    @property
    def names(self) -> list[str]:
        return ["along"] if len(self.points) else ["y", "x"]

    def coordinates(self, places: np.ndarray) -> np.ndarray:
        """`(frame, 1 or 2)`, in pixels. Past its ends the curve goes straight on."""
        if not len(self.points):
            return places
        nearest = KDTree(self.points).query(np.nan_to_num(places))[1]
        tangents = np.gradient(self.points, self._lengths, axis=0)[nearest]
        beyond = np.vecdot(places - self.points[nearest], tangents)
        return (self._lengths[nearest] + beyond)[:, None]

    def places(self, coordinates: Tensor) -> Tensor:
        if not len(self.points):
            return coordinates
        lengths, points = like(self._lengths, coordinates), like(self.points, coordinates)
        along = coordinates[..., 0].contiguous()
        after = torch.searchsorted(lengths, along).clamp(1, len(lengths) - 1)
        share = (along - lengths[after - 1]) / (lengths[after] - lengths[after - 1])
        return torch.lerp(points[after - 1], points[after], share[..., None])

    @property
    def _lengths(self) -> np.ndarray:
        lengths = np.append(0, np.linalg.norm(np.diff(self.points, axis=0), axis=1).cumsum())
        return lengths - lengths[-1] / 2


@dataclass(frozen=True)
class OnRail(Scene):
    """A scene of one object, whose code is the way along its rail.

    With both coordinates, a fit could hide what it cannot explain in the object's tiny strays.
    """

    background: np.ndarray
    free: Scene
    rail: Rail

    @property
    def names(self) -> list[str]:
        return self.rail.names

    @property
    def description(self) -> str:
        return "the way of an object's centre along a curve"

    @property
    def followed(self) -> list[tuple[int, float]]:
        return [(0, self.rail.stray)]

    def encode(self, film: Film) -> np.ndarray:
        return self.rail.coordinates(self.free.encode(film))

    def appearance(self, film: Film, codes: np.ndarray) -> np.ndarray:
        return self.free.appearance(film, self.places(codes)[0])

    def draw(self, codes: Tensor, appearance: Tensor) -> Tensor:
        return self.free.draw(self.rail.places(codes), appearance)

    def places(self, codes: np.ndarray) -> list[np.ndarray]:
        return [self.rail.places(torch.tensor(codes)).numpy()]


@dataclass(frozen=True)
class OnLoop(Scene):
    """As `OnRail`, for an object that goes all the way round a circle."""

    background: np.ndarray
    free: Scene
    centre: np.ndarray
    radius: float
    stray: float

    @property
    def names(self) -> list[str]:
        return ["angle"]

    @property
    def description(self) -> str:
        return "the angle of an object's centre on a circle"

    @property
    def is_loop(self) -> bool:
        return True

    @property
    def followed(self) -> list[tuple[int, float]]:
        return [(0, self.stray)]

    def encode(self, film: Film) -> np.ndarray:
        angles = np.angle((self.free.encode(film) - self.centre) @ [1, 1j])
        for frames in film.sequences:
            seen = frames[np.isfinite(angles[frames])]
            angles[seen] = np.unwrap(angles[seen])
        return angles[:, None]

    def appearance(self, film: Film, codes: np.ndarray) -> np.ndarray:
        return self.free.appearance(film, self.places(codes)[0])

    def draw(self, codes: Tensor, appearance: Tensor) -> Tensor:
        return self.free.draw(self._places(codes), appearance)

    def places(self, codes: np.ndarray) -> list[np.ndarray]:
        return [self._places(torch.tensor(codes)).numpy()]

    def _places(self, codes: Tensor) -> Tensor:
        return like(self.centre, codes) + self.radius * torch.cat([codes.cos(), codes.sin()], -1)


def on_its_curve(free: Scene, film: Film) -> OnRail | OnLoop | None:
    """A scene of one object with a single code, unless that object moves freely."""
    places = free.encode(film)
    if len((rail := Rail.through(places, TRIAL_SLACK)).points):
        return OnRail(free.background, free, rail)
    circle = _Circle.through(places[np.isfinite(places[:, 0])], TRIAL_SLACK)
    return circle and OnLoop(free.background, free, circle.centre, circle.radius, circle.stray)
