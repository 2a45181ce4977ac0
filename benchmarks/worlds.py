"""Worlds of images with default settings: the error as a share of the mean image's, and the bands.

300 sequences are trained on. Of 60 others, 5 frames are given and the mean of 40 samples is scored.
"""

import gzip
import resource
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor, nn

import pyro_gpode as pg
from benchmarks.harness import Case, Row, Trial, run
from benchmarks.systems import solve
from pyro_gpode.data.digits import threes

TRAINED, TESTED, GIVEN, SAMPLES = 300, 60, 5, 40
CONTEXTS, AHEAD = (1, 3, 8), np.array([1, 10, 25])
DOWN, RIGHT = np.indices((32, 32), np.float32) - 15.5
World = Callable[..., pg.Sequences]


def orbit(count: int, seed: int, frames: int = 41) -> pg.Sequences:
    """A dark planet on a patterned ground, under a softened inverse-square force."""
    rng, t = np.random.default_rng(seed), np.arange(frames)

    def rate(x: float, y: float, u: float, v: float) -> list[float]:
        pull = 22 / (x * x + y * y + 9) ** 1.5
        return [u, v, -pull * x, -pull * y]

    places = rng.uniform(6, 11, count) * np.exp(2j * np.pi * rng.random(count))
    speeds = 1j * places / abs(places) ** 1.5 * 22**0.5 * rng.uniform(0.65, 0.95, count)
    starts = np.column_stack([places.real, places.imag, speeds.real, speeds.imag])
    x, y = np.array([solve(rate, list(start), t)[:, :2] for start in starts]).T.swapaxes(1, 2)
    pattern = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=DOWN.shape), 1.5)
    ground = 0.7 + 0.08 * pattern / pattern.std()
    cover = (3 - np.hypot(RIGHT - x[..., None, None], DOWN - y[..., None, None])).clip(0, 1)
    film = ground + cover * (0.1 - ground) + 0.01 * rng.normal(size=cover.shape)
    return pg.Sequences(film.clip(0, 1), t)


def pulse(count: int, seed: int, frames: int = 41) -> pg.Sequences:
    """A ring whose radius follows Van der Pol's equation. Its centre never moves."""
    rng, t = np.random.default_rng(seed), 0.3 * np.arange(frames)
    starts = rng.uniform(-2, 2, (count, 2))
    x = np.array([solve(lambda x, v: [v, (1 - x * x) * v - x], list(s), t)[:, 0] for s in starts])
    off = np.hypot(DOWN, RIGHT) - 8.5 - 2.2 * x[..., None, None]
    return pg.Sequences(np.exp(-np.square(off / 1.5)), t)


def tethered(count: int, seed: int, frames: int = 41) -> pg.Sequences:
    """Small threes that each look different, on a damped spring that stiffens."""
    rng, t = np.random.default_rng(seed), 0.25 * np.arange(frames)

    def rate(x: float, y: float, u: float, v: float) -> list[float]:
        stiffness = 0.6 + (x * x + y * y) / 60
        return [u, v, -stiffness * x - 0.05 * u, -1.3 * stiffness * y - 0.05 * v]

    pictures = threes()[:400] if count > TESTED else threes()[400:]
    small = pictures[rng.permutation(len(pictures))[:count]].reshape(-1, 14, 2, 14, 2).mean((2, 4))
    film = np.zeros((count, frames, 32, 32), np.float32)
    for k, start in enumerate(rng.uniform(-5, 5, (count, 4))):
        x, y = solve(rate, list(start), t).T[:2, :, None, None]
        film[k] = ndimage.map_coordinates(
            small[k] / 255, [DOWN - y + 6.5, RIGHT - x + 6.5], order=1
        )
    return pg.Sequences(film, t)


def springs(count: int, seed: int, frames: int = 41) -> pg.Sequences:
    """Two like squares that repel each other, in a bowl."""
    rng, t = np.random.default_rng(seed), np.arange(frames)

    def rate(*state: float) -> Any:
        places, apart = np.reshape(state[:4], (2, 2)), np.subtract(state[:2], state[2:4])
        push = 200 * apart / (apart @ apart) ** 2
        return [*state[4:], *(-0.03 * places + [push, -push]).ravel()]

    first = rng.uniform(4, 8, count) * np.exp(2j * np.pi * rng.random(count))
    places = np.column_stack([first.real, first.imag, -first.real, -first.imag])
    starts = np.hstack([places + rng.normal(0, 1, (count, 4)), rng.normal(0, 0.5, (count, 4))])
    paths = np.array([solve(rate, list(start), t)[:, :4] for start in starts], np.float32)
    x, y = (paths[..., k::2, None, None] for k in range(2))
    squares = (2.5 - abs(RIGHT - x)).clip(0, 1) * (2.5 - abs(DOWN - y)).clip(0, 1)
    return pg.Sequences(squares.max(2), t)


def mnist_digits(trial: Trial, count: int, seed: int) -> pg.Sequences:
    with gzip.open(trial.data / "mnist/t10k-images-idx3-ubyte.gz") as file:
        images = np.frombuffer(file.read(), np.uint8, offset=16).reshape(-1, 28, 28)
    return pg.datasets.digits(
        count, seed, images=images[:2000] if count > TESTED else images[2000:]
    )


def centres(frames: np.ndarray) -> np.ndarray:
    weights = (frames - 0.1).clip(0)
    return (weights * (DOWN + 1j * RIGHT)).sum((-2, -1)) / weights.sum((-2, -1)).clip(1e-9)


def shifts(samples: np.ndarray, truth: np.ndarray) -> np.ndarray:
    misses = centres(samples) - centres(truth)
    return np.stack([misses.real, misses.imag], -1)


def swings(samples: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """The angles between rods."""
    return np.angle(centres(samples) * centres(truth).conj())[..., None]


def bands(result: pg.Result, test: pg.Sequences, place: Callable[..., np.ndarray]) -> Row:
    """The share of the places that the samples' 90% band holds, by frames given and ahead."""
    row = {}
    for given in CONTEXTS:
        rows = np.isin(np.arange(test.t.shape[1]), [*range(given), *(given - 1 + AHEAD)])
        asked = test.packed(np.broadcast_to(rows, test.t.shape))
        found = result.predict(asked, context=given, num_samples=SAMPLES, only_future=True)
        misses = place(found.samples, found.data.y)
        low, high = np.quantile(misses, [0.05, 0.95], axis=0, method="weibull")
        held = ((low <= 0) & (high >= 0)).mean((0, 2))
        row |= {f"held_{given}_{ahead}": share for ahead, share in zip(AHEAD, held, strict=True)}
    return row


class ResNet(nn.Module):
    """A user's own encoder of single frames, to three codes."""

    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Conv2d(1, 12, 4, 4)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(12, 12, 3, 1, 1), nn.SiLU(), nn.Conv2d(12, 12, 3, 1, 1))
            for _ in range(2)
        )
        self.last = nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(12 * 16, 6))

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        maps = self.first(frames)
        for block in self.blocks:
            maps = maps + block(maps)
        loc, log_scale = self.last(maps).chunk(2, -1)
        return loc, log_scale.exp()


def own_encoder(trial: Trial) -> Row:
    torch.manual_seed(trial.seed)
    return world(pg.datasets.pendulum, trial, place=swings, encoder=ResNet())


def world(
    make: World | None, trial: Trial, file: str | None = None, place: Any = None, **options: Any
) -> Row:
    make = make or partial(mnist_digits, trial)
    trained, test = make(TRAINED, 2 * trial.seed), make(TESTED, 2 * trial.seed + 1)
    started = time.monotonic()
    result = trial.fit(trained, file, **options)
    row = {"fit_seconds": time.monotonic() - started}
    print(f"  {result.plan.reasons['model']}")
    found = result.predict(test, context=GIVEN, num_samples=SAMPLES, only_future=True)
    errors = (
        np.square(mean - found.data.y).mean() for mean in (found.mean, trained.y.mean((0, 1)))
    )
    row |= {"error": np.divide(*errors), "peak_mb": resource.getrusage(0).ru_maxrss / 1024}
    if place:
        longer = make(TESTED, 2 * trial.seed + 1, frames=max(CONTEXTS) + AHEAD.max())
        row |= bands(result, longer, place)
    return row


def angles(samples: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """By how much each sample is turned from the truth, from their profiles around the centre."""
    circles = np.arange(2, 13)[:, None] * np.exp(2j * np.pi * np.arange(64) / 64) + 13.5 + 13.5j
    pixels = np.eye(28 * 28).reshape(-1, 28, 28)
    polar = np.array(
        [ndimage.map_coordinates(p, [circles.imag, circles.real], order=1) for p in pixels]
    )
    drawn, real = (
        np.fft.rfft(np.tensordot(a.reshape(*a.shape[:-2], -1), polar, 1)) for a in (samples, truth)
    )
    match = np.fft.irfft(np.einsum("r,...rk->...k", np.arange(2, 13), drawn * real.conj()), 4096)
    return (match.argmax(-1)[..., None] + 2048) % 4096 - 2048


def turning_threes(trial: Trial, **options: Any) -> Row:
    result = trial.fit(pg.rotating_digits(), **options)
    return bands(result, pg.rotating_digits("test", 3), angles)


def growth(trial: Trial, count: int, frames: int) -> Row:
    """Run each size in a process of its own, so that the peak is its own."""
    data, started = pg.datasets.pendulum(count, trial.seed, frames=frames), time.monotonic()
    trial.fit(data)
    return {
        "fit_seconds": time.monotonic() - started,
        "peak_mb": resource.getrusage(0).ru_maxrss / 1024,
    }


DESIGNED: dict[str, World | None] = {
    "pendulum": pg.datasets.pendulum,
    "uneven": partial(pg.datasets.pendulum, uneven=True),
    "lengths": partial(pg.datasets.pendulum, lengths=(0.5, 2), max_angle=2),
    "digits": None,
    "ball": pg.datasets.balls,
    "three-balls": partial(pg.datasets.balls, number=3),
}
UNSEEN = {make.__name__: make for make in (orbit, pulse, tethered, springs)}
CASES: dict[str, Case] = {
    name: partial(world, make, place={"pendulum": swings, "ball": shifts}.get(name))
    for name, make in (DESIGNED | UNSEEN).items()
}
CASES["pendulum-conv"] = partial(world, pg.datasets.pendulum, place=swings, encoder="conv")
CASES["pendulum-resnet"] = own_encoder
CASES |= {f"{k}-neural": partial(world, v, file="models/neural_ode") for k, v in DESIGNED.items()}
CASES |= {f"threes-{model}": partial(turning_threes, model=model) for model in ("ode", "sde")}
SIZES = {"base": (100, 25), "sequences": (1000, 25), "frames": (100, 250)}
CASES |= {f"growth-{k}": partial(growth, count=n, frames=t) for k, (n, t) in SIZES.items()}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run(__doc__, CASES)
