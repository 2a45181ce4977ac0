"""Simulated systems whose truth is known. Each returns noisy data and the noise-free values."""

from collections.abc import Callable

import numpy as np
from scipy.integrate import solve_ivp

import pyro_gpode as pg


def solve(rate: Callable[..., list[float]], start: list[float], t: np.ndarray) -> np.ndarray:
    """`(time, state)`, from `start` at `t[0]`."""
    return solve_ivp(lambda _, z: rate(*z), t[[0, -1]], start, t_eval=t, rtol=1e-9, atol=1e-9).y.T


def noisy(
    truth: np.ndarray, t: np.ndarray, noise: float, seed: int
) -> tuple[pg.Sequences, np.ndarray]:
    y = truth + noise * np.random.default_rng(seed).standard_normal(truth.shape)
    return pg.Sequences(y.reshape(-1, *y.shape[-2:]), t), truth


def van_der_pol(seed: int, even: bool = True) -> tuple[pg.Sequences, np.ndarray]:
    """Hegde et al.'s setting: 50 rows up to time 7 to train on, and 50 more to forecast."""
    t = np.arange(100) / 7
    if not even:
        t[1:50] = np.sort(np.random.default_rng([seed, 1]).uniform(0, 7, 49))
    truth = solve(lambda x, v: [v, 0.5 * (1 - x * x) * v - x], [-1.5, 2.5], t)
    return noisy(truth, t, 0.05**0.5, seed)


def pendulum(
    angles: list[float], t: np.ndarray, noise: float, seed: int, friction: float = 0.0
) -> tuple[pg.Sequences, np.ndarray]:
    """Angle and velocity of `x'' = -sin(x) - friction x'`, let go from rest at each angle."""
    paths = [solve(lambda x, v: [v, -np.sin(x) - friction * v], [a, 0], t) for a in angles]
    return noisy(np.stack(paths), t, noise, seed)


def double_well(seed: int, rows: int = 4000) -> tuple[pg.Sequences, np.ndarray]:
    """`dz = 4z(1 - z^2) dt + dB`, seen every 0.05 with noise 0.1."""
    kicks = np.random.default_rng([seed, 1]).standard_normal((rows, 25)) * 0.002**0.5
    z, path = 1.0, []
    for row in kicks.tolist():
        path.append([z])
        for kick in row:
            z += 0.002 * 4 * z * (1 - z * z) + kick
    return noisy(np.array(path), 0.05 * np.arange(rows), 0.1, seed)


def pendulum_film(seed: int, swings: int = 5, frames: int = 24, size: int = 64) -> np.ndarray:
    """A small damped bob before a still, grainy background: `(time, size, size)` uint8."""
    rng = np.random.default_rng(seed)
    t = np.arange(swings * frames) * 6.6 / frames
    angle = pendulum([0.9], t, 0, seed, friction=0.03)[1][0, :, 0, None, None]
    rows, columns = np.mgrid[:size, :size] / size
    distance = np.hypot(columns - 0.5 - 0.5 * np.sin(angle), rows - 0.2 - 0.5 * np.cos(angle))
    cover = np.clip((0.06 - distance) * size + 0.5, 0, 1)
    film = cover + (1 - cover) * rng.uniform(0.1, 0.5, (size, size))
    return (255 * (film + 0.01 * rng.standard_normal(film.shape)).clip(0, 1)).astype(np.uint8)
