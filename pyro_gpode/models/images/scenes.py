"""Two scenes for camera films: objects that are tracked, and one picture that repeats."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_gpode.models.images.arms import Arm
from pyro_gpode.models.images.base import Scene, like
from pyro_gpode.models.images.film import Film
from pyro_gpode.models.images.following import Look, distances
from pyro_gpode.models.images.rails import Rail
from pyro_gpode.models.images.sprites import Sprite

HARMONICS = 12

LEAST_TURNS, TURNS_PER_DEGREE, BEND_HARMONICS = 3, 2, 5


@dataclass(frozen=True)
class Thing:
    look: Look
    rail: Rail
    sprite: Sprite


@dataclass(frozen=True)
class Objects(Scene):
    """A still background, and things that move before it."""

    background: np.ndarray
    things: list[Thing]

    @property
    def names(self) -> list[str]:
        if len(self.things) == 1:
            return self.things[0].rail.names
        return [f"{name}{k}" for k, thing in enumerate(self.things, 1) for name in thing.rail.names]

    @property
    def followed(self) -> list[tuple[int, float]]:
        firsts = np.cumsum([0, *(len(thing.rail.names) for thing in self.things)])
        return [(firsts[k], thing.rail.stray) for k, thing in enumerate(self.things)]

    def seen(self, film: Film) -> list[np.ndarray]:
        """Each thing's places. A later one is looked for in what the earlier ones leave."""
        changes, found = film.frames - self.background, []
        for thing in self.things:
            found.append(thing.look.seen(changes, film))
            changes = without(changes, found[-1], thing.look)
        return found

    def encode(self, film: Film) -> np.ndarray:
        pairs = zip(self.things, self.seen(film), strict=True)
        return np.hstack([thing.rail.coordinates(places) for thing, places in pairs])

    @property
    def description(self) -> str:
        return f"{len(self.things)} tracked object(s)"

    def places(self, codes: np.ndarray) -> list[np.ndarray]:
        return [own.numpy() for own in self._places(torch.tensor(codes))]

    def draw(self, codes: Tensor, appearance: Tensor) -> Tensor:
        frames = like(self.background, codes)
        for thing, places in zip(self.things, self._places(codes), strict=True):
            frames = frames + thing.sprite.changes(places, self.background)
        return frames

    def _places(self, codes: Tensor) -> list[Tensor]:
        parts = codes.split([len(thing.rail.names) for thing in self.things], -1)
        return [thing.rail.places(own) for thing, own in zip(self.things, parts, strict=True)]


@dataclass(frozen=True)
class Turning(Scene):
    """A picture that repeats as an angle advances, such as a wheel's. A turn is one repeat."""

    background: np.ndarray
    axes: np.ndarray
    """`(2, pixel)`: they give the cosine and sine of the angle."""
    waves: np.ndarray
    """`(2 * HARMONICS + 1, colour, height, width)`."""
    known: np.ndarray
    """`(2, frame)`: times and angles of the first training sequence, to count whole turns by."""
    bends: np.ndarray
    """Weights of the waves by which the angle that `axes` give runs ahead of a steady one."""

    @classmethod
    def from_film(cls, film: Film, fitted: np.ndarray) -> Turning:
        """The pictures are learned from the frames that `fitted` marks."""
        background = film.frames.mean(0)
        changes = (film.frames - background).reshape(len(film.t), -1)
        some = changes[:: len(changes) // 400 + 1]
        axes = np.linalg.eigh(some @ some.T)[1][:, -2:].T @ some
        scene = cls(
            background,
            axes / (changes @ axes.T).std(0)[:, None].clip(1e-9),
            axes,
            axes,
            np.zeros(2 * HARMONICS + 1),
        )
        angles, first = scene._angles(film), film.sequences[0]
        if angles[first[-1]] < angles[0]:
            scene, angles = replace(scene, axes=scene.axes * [[1], [-1]]), -angles
        scene = replace(scene, bends=_bends(angles[first], film.t[first]))
        angles = scene._angles(film)
        design = _waves(angles[fitted])
        solver = np.linalg.solve(design.T @ design + 0.1 * np.eye(design.shape[1]), design.T)
        waves = (solver @ changes[fitted]).reshape(-1, *background.shape).astype(np.float32)
        return replace(scene, waves=waves, known=np.stack([film.t[first], angles[first]]))

    @property
    def names(self) -> list[str]:
        return ["angle"]

    def encode(self, film: Film) -> np.ndarray:
        angles, (times, known) = self._angles(film), self.known
        pace = (known[-1] - known[max(-4, -len(known))]) / (np.ptp(times[-4:]) or 1)
        for frames in film.sequences:
            start = film.t[frames[0]]
            expected = np.interp(start, times, known) + pace * max(0, start - times[-1])
            angles[frames] += 2 * np.pi * np.round((expected - angles[frames[0]]) / (2 * np.pi))
        return angles[:, None]

    @property
    def description(self) -> str:
        return "the angle of a picture that repeats"

    @property
    def is_phase(self) -> bool:
        return True

    def draw(self, codes: Tensor, appearance: Tensor) -> Tensor:
        multiples = codes * torch.arange(1, HARMONICS + 1).to(codes)
        design = torch.cat([torch.ones_like(codes), multiples.cos(), multiples.sin()], 1)
        return like(self.background, codes) + torch.tensordot(design, like(self.waves, codes), 1)

    def _angles(self, film: Film) -> np.ndarray:
        cosine, sine = self.axes @ (film.frames - self.background).reshape(len(film.t), -1).T
        angles = np.arctan2(sine, cosine, dtype=np.float64)
        angles -= _waves(angles) @ self.bends
        return np.concatenate([np.unwrap(angles[frames]) for frames in film.sequences])


def without(changes: np.ndarray, places: np.ndarray, look: Look) -> np.ndarray:
    """The changes, with a disc around each place blanked."""
    covered = distances(places, changes.shape[-2:]) < look.reach
    return np.where(covered[:, None], 0, changes)


def as_arrays(scene: Scene) -> dict[str, np.ndarray]:
    if not isinstance(scene, Objects):
        return {name: np.asarray(value) for name, value in vars(scene).items()}
    arrays = {"background": scene.background}
    for k, thing in enumerate(scene.things):
        for part in vars(thing).values():
            arrays |= {f"{k}_{name}": np.asarray(value) for name, value in vars(part).items()}
    return arrays


def from_arrays(arrays: dict[str, np.ndarray]) -> Scene:
    def part(kind: type, k: int) -> Any:
        values = [arrays[f"{k}_{field.name}"] for field in fields(kind)]
        return kind(*(value if value.ndim else value.item() for value in values))

    if "waves" in arrays:
        return Turning(**arrays)
    if "pivot" in arrays:
        return Arm(arrays["background"], arrays["pivot"], float(arrays["floor"]), arrays["picture"])
    count = sum(name.endswith("_paint") for name in arrays)
    things = [Thing(part(Look, k), part(Rail, k), part(Sprite, k)) for k in range(count)]
    return Objects(arrays["background"], things)


def _waves(angles: np.ndarray) -> np.ndarray:
    multiples = angles[:, None] * np.arange(1, HARMONICS + 1)
    return np.column_stack([np.ones(len(angles)), np.cos(multiples), np.sin(multiples)])


def _bends(angles: np.ndarray, t: np.ndarray) -> np.ndarray:
    """What repeats in each turn of a steady advance is the measurement's fault, not the motion."""
    weights, turns = np.zeros(2 * HARMONICS + 1), np.ptp(angles) / (2 * np.pi)
    if turns < LEAST_TURNS or (np.diff(angles) <= 0).mean() > 0.05:
        return weights
    used = np.r_[1 : 1 + BEND_HARMONICS, 1 + HARMONICS : 1 + HARMONICS + BEND_HARMONICS]
    degree = min(2 + int(turns / TURNS_PER_DEGREE), len(t) // 10)
    trend = np.polynomial.legendre.legvander(2 * (t - t[0]) / np.ptp(t) - 1, degree)
    weights[used] = np.linalg.lstsq(np.hstack([_waves(angles)[:, used], trend]), angles)[0][
        : len(used)
    ]
    return weights
