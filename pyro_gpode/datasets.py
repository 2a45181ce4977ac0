"""Generated sequences of 32 x 32 images, after Yildiz et al. (2019) and Iakovlev et al. (2023).

Each function returns `Sequences`. With `uneven`, each sequence has random times of its own.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import combinations

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from pyro_gpode.data.digits import threes
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError
from pyro_gpode.settings import number

SIDE, GRAVITY = 32, 9.81
ROD_LENGTH, ROD_WIDTH = 14.0, 3.0
BALL_RADIUS, BALL_SPEED, MOST_BALLS = 3.84, 1.6, 5
"""In pixels, and in pixels a frame."""

STEPS_PER_FRAME = 40

_DOWN, _RIGHT = np.indices((SIDE, SIDE), np.float32) - (SIDE - 1) / 2


def pendulum(
    count: int = 300,
    seed: int = 0,
    *,
    frames: int = 51,
    uneven: bool = False,
    lengths: tuple[float, float] = (1.0, 1.0),
    max_angle: float = np.pi,
) -> Sequences:
    """A rod that swings without friction, filmed every 0.06 seconds.

    Args:
        count: How many sequences.
        seed: Other seeds give other sequences.
        frames: In each sequence.
        uneven: Whether the times between frames vary.
        lengths: The range of the pendulums' lengths, in metres. They set the pace, and do not show.
        max_angle: The largest angle from which one starts, in radians.
    """
    rng, t = _times(count, seed, frames, 0.06, uneven)
    start = rng.uniform(-1, 1, (2, count)) * [[max_angle], [np.pi / 2]]
    stiffness = GRAVITY / rng.uniform(*lengths, count)

    def swing(angle: np.ndarray, speed: np.ndarray, step: np.ndarray) -> None:
        angle += speed * step / 2
        speed -= stiffness * np.sin(angle) * step
        angle += speed * step / 2

    angles = _positions(swing, start[0], start[1], t).astype(np.float32)[..., None, None]
    along = _DOWN * np.cos(angles) + _RIGHT * np.sin(angles)
    beside = _RIGHT * np.cos(angles) - _DOWN * np.sin(angles)
    away = np.hypot(beside, along - along.clip(0, ROD_LENGTH))
    return Sequences(_covered(ROD_WIDTH / 2 - away), t)


def digits(
    count: int = 300,
    seed: int = 0,
    *,
    frames: int = 31,
    uneven: bool = False,
    images: ArrayLike | None = None,
) -> Sequences:
    """Digits that each spin either way at their own speed, filmed 15 times a second.

    Args:
        count, seed, frames, uneven: As for `pendulum`.
        images: `(image, 28, 28)` of uint8 to draw from. By default the 500 built-in threes.
    """
    rng, t = _times(count, seed, frames, 1 / 15, uneven)
    pictures = threes() if images is None else np.asarray(images)
    if pictures.dtype != np.uint8 or pictures.shape[1:] != (28, 28):
        raise UsageError(
            f"images is {pictures.dtype} of {pictures.shape}; expected uint8 of (n, 28, 28)."
        )
    chosen = np.resize(rng.permutation(len(pictures)), count)
    speeds = rng.choice([-np.pi, np.pi], (count, 1)) * rng.uniform(1, 2, (count, 1))
    angles = (rng.uniform(0, 2 * np.pi, (count, 1)) + speeds * t)[..., None, None]
    y = np.empty((count, frames, SIDE, SIDE), np.float32)
    for k, picture in enumerate(pictures[chosen] / 255):
        source = (_RIGHT + 1j * _DOWN) * np.exp(-1j * angles[k]) + 13.5 * (1 + 1j)
        y[k] = ndimage.map_coordinates(picture, [source.imag, source.real], order=1)
    return Sequences(y, t)


def balls(
    count: int = 300, seed: int = 0, *, frames: int = 31, uneven: bool = False, number: int = 1
) -> Sequences:
    """Equal discs that bounce off the frame's edges and off each other, without loss.

    Args:
        count, seed, frames, uneven: As for `pendulum`.
        number: Of discs, up to five.
    """
    rng, t = _times(count, seed, frames, 1.0, uneven)
    if number not in range(1, MOST_BALLS + 1):
        raise UsageError(f"number is {number!r}; expected a whole number from 1 to {MOST_BALLS}.")
    wall, places = SIDE / 2 - BALL_RADIUS, np.zeros((count, number), complex)
    for k in range(number):
        is_blocked = np.ones(count, bool)
        while is_blocked.any():
            places[is_blocked, k] = rng.uniform(-wall, wall, (is_blocked.sum(), 2)) @ [1, 1j]
            is_blocked[:] = (abs(places[:, :k] - places[:, k, None]) < 2 * BALL_RADIUS).any(1)

    def fly(place: np.ndarray, speed: np.ndarray, step: np.ndarray) -> None:
        place += speed * step[:, None]
        for along, pace in ((place.real, speed.real), (place.imag, speed.imag)):
            pace[(abs(along) > wall) & (along * pace > 0)] *= -1
        for one, other in combinations(range(number), 2):
            apart = place[:, one] - place[:, other]
            closing = ((speed[:, other] - speed[:, one]) / apart).real.clip(0)
            exchanged = closing * apart * (abs(apart) < 2 * BALL_RADIUS)
            speed[:, one] += exchanged
            speed[:, other] -= exchanged

    speeds = BALL_SPEED * np.exp(2j * np.pi * rng.random(places.shape))
    path = _positions(fly, places, speeds, t).astype(np.complex64)[..., None, None]
    away = np.min([abs(_RIGHT + 1j * _DOWN - path[:, :, k]) for k in range(number)], 0)
    return Sequences(_covered(BALL_RADIUS - away), t)


def _times(
    count: int, seed: int, frames: int, spacing: float, uneven: bool
) -> tuple[np.random.Generator, np.ndarray]:
    """An uneven gap is a quarter of the spacing, plus an exponential wait."""
    shape = number("count", count, int, 1, 10**5), number("frames", frames, int, 2, 10**4) - 1
    rng = np.random.default_rng(number("seed", seed, int, 0, 2**32 - 1))
    gaps = 0.25 + rng.exponential(0.75, shape) if uneven else np.ones(shape)
    return rng, spacing * np.pad(gaps.cumsum(1), [(0, 0), (1, 0)])


def _positions(
    move: Callable[[np.ndarray, np.ndarray, np.ndarray], None],
    position: np.ndarray,
    speed: np.ndarray,
    t: np.ndarray,
) -> np.ndarray:
    """At each time. `move` changes the position and the speed in place, over one small step."""
    positions = [position.copy()]
    for gaps in np.diff(t).T:
        for _ in range(STEPS_PER_FRAME):
            move(position, speed, gaps / STEPS_PER_FRAME)
        positions.append(position.copy())
    return np.stack(positions, 1)


def _covered(depth: np.ndarray) -> np.ndarray:
    """The share of each pixel that a shape covers, from how far inside it the centre lies."""
    return (depth + 0.5).clip(0, 1)
