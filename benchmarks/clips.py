"""Generated clips with sensor noise, a textured background and H.264 compression."""

import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import imageio.v3 as iio
import numpy as np
from scipy.ndimage import gaussian_filter

import pyro_gpode as pg
from benchmarks import systems
from benchmarks.harness import Case, Row, Trial, run
from pyro_gpode.forecasting.baselines import Autoregression
from pyro_gpode.plots.style import save

SIDE, ZOOM, NOISE = 64, 2, 0.01
"""Frames are drawn `ZOOM` times as large as they are read."""

ROWS, COLUMNS = (np.indices((ZOOM * SIDE,) * 2) + 0.5) / ZOOM
Generator = np.random.Generator


@dataclass(frozen=True)
class Clip:
    frames: np.ndarray
    places: list[np.ndarray]
    """Each object's `(frame, 2)` of x and y, from the corner of the frame as it is read."""
    given: int


def swing(
    rng: Generator, count: int, period: float, pivot: tuple[float, ...], angle: float
) -> np.ndarray:
    """A damped pendulum. `pivot` is its x and y, and the length."""
    t = 2 * np.pi / period * np.arange(count)
    angles = systems.pendulum([angle], t, 0, 0, friction=rng.uniform(0.02, 0.05))[1][0, :, 0]
    return np.column_stack([np.sin(angles), np.cos(angles)]) * pivot[2] + pivot[:2]


def texture(rng: Generator, count: int) -> np.ndarray:
    coarse, fine = (gaussian_filter(rng.normal(size=ROWS.shape), width) for width in (10, 1.5))
    return np.tile(0.4 + 0.07 * coarse / coarse.std() + 0.03 * fine / fine.std(), (count, 1, 1))


def disc(places: np.ndarray, radius: float, softness: float = 1 / ZOOM) -> np.ndarray:
    x, y = places.T[:, :, None, None]
    return np.clip((radius - np.hypot(COLUMNS - x, ROWS - y)) / softness + 0.5, 0, 1)


def painted(frames: np.ndarray, cover: np.ndarray, shade: float) -> np.ndarray:
    return frames + cover * (shade - frames)


def small_bob(rng: Generator) -> Clip:
    period = rng.uniform(26, 36)
    places = swing(rng, round(4.5 * period), period, (32, -5, 52), rng.uniform(0.45, 0.55))
    frames = painted(texture(rng, len(places)), disc(places, 2.5), 0.95)
    return Clip(frames, [places], round(2.5 * period))


def shadow(rng: Generator) -> Clip:
    period = rng.uniform(26, 36)
    places = swing(rng, round(7 * period), period, (30, -2, 42), rng.uniform(0.4, 0.55))
    frames = texture(rng, len(places)) * (1 - 0.35 * disc(places * 1.1 + [1, 6], 5, 3))
    light = 1 + 0.01 * rng.normal(size=(len(places), 1, 1))
    return Clip(light * painted(frames, disc(places, 4), 0.9), [places], round(5 * period))


def two_objects(rng: Generator) -> Clip:
    period = rng.uniform(30, 38)
    count, faster = round(7 * period), period / rng.uniform(1.25, 1.6)
    first = swing(rng, count, period, (32, 0, 54), rng.uniform(0.3, 0.45))
    second = swing(rng, count, faster, (30, 0, 30), -rng.uniform(0.3, 0.5))
    frames = painted(painted(texture(rng, count), disc(first, 3.5), 0.9), disc(second, 3), 0.85)
    return Clip(frames, [first, second], round(5 * period))


def hidden(rng: Generator) -> Clip:
    period = rng.uniform(26, 36)
    places = swing(rng, round(7 * period), period, (32, -5, 50), rng.uniform(0.45, 0.55))
    frames = painted(texture(rng, len(places)), disc(places, 3.5), 0.05)
    post = abs(COLUMNS - rng.uniform(27, 37)) < 4
    return Clip(painted(frames, post, 0.65), [places], round(5 * period))


def wheel(rng: Generator) -> Clip:
    """Its first period is about 20 frames, and its last about twice that."""
    spokes, t = int(rng.integers(3, 7)), np.arange(300)
    slowing = rng.uniform(350, 500)
    phase = 2 * np.pi / rng.uniform(18, 22) * slowing * (1 - np.exp(-t / slowing))
    radius, bearing = np.hypot(ROWS - 32, COLUMNS - 32), np.arctan2(ROWS - 32, COLUMNS - 32)
    off = abs((spokes * bearing - phase[:, None, None] + np.pi) % (2 * np.pi) - np.pi) / spokes
    cover = np.clip(2 * (1.5 - off * radius), 0, 1) * (radius < 25) + (abs(radius - 25) < 1.5)
    given = int(np.searchsorted(phase, phase[-1] - 4 * np.pi))
    return Clip(painted(texture(rng, len(t)), cover.clip(0, 1), 0.9), [], given)


def filmed(clip: Clip, rng: Generator, path: Path) -> pg.Sequences:
    frames = clip.frames + NOISE * rng.normal(size=clip.frames.shape)
    iio.imwrite(path, (255 * frames.clip(0, 1)).round().astype(np.uint8), fps=30, quality=6)
    return pg.read(path)


def simple_tracker(frames: np.ndarray, given: int) -> np.ndarray:
    """The centre of the changes, an autoregression on it, and frames by kernel regression."""
    weights = (frames[:given] - np.median(frames[:given], 0)) ** 4
    centres = np.einsum("fhw,chw->fc", weights, np.indices(frames.shape[1:]))
    centres /= weights.sum((1, 2))[:, None]
    asked = pg.Sequences(centres[None]).extended(len(frames) - 1, 1)
    fitted = Autoregression.fitted(pg.Sequences(centres[None]), given)
    ahead = fitted.forecast(asked, asked.observed)[0][0, given:]
    squares = np.square(ahead[:, None] - centres).sum(-1)
    near = np.exp(squares.min(1, keepdims=True) - squares)
    return np.tensordot(near / near.sum(1, keepdims=True), frames[:given], 1)


def scored(trial: Trial, data: pg.Sequences, given: int, places: list[np.ndarray]) -> Row:
    started = time.monotonic()
    result = trial.fit(data.packed(data.context_rows(given)))
    row, frames = {"fit_seconds": time.monotonic() - started}, data.y[0]
    print(f"  {result.plan.reasons['model']}")
    by_mean = np.square(frames[:given].mean(0) - frames[given:]).mean()
    for name, ahead in {
        "error": result.predict(data, context=given).mean[0, given:],
        "tracker_error": simple_tracker(frames, given),
    }.items():
        row[name] = np.square(ahead - frames[given:]).mean() / by_mean
    if not places:
        return row
    track = result.track(data, context=given)
    save(pg.plots.track(track, data), trial.figure())
    misses, inside = [], []
    for _, rows in track.groupby("object"):
        mean, low, high = (
            (rows[[f"x_{kind}", f"y_{kind}"]].to_numpy() + 0.5) / ZOOM
            for kind in ("mean", "q05", "q95")
        )
        truth = min(places, key=lambda path, mean=mean: abs(path - mean).mean())
        misses.append(np.linalg.norm(mean - truth, axis=1)[:given].max())
        inside.append(((low < truth) & (truth < high))[given:].mean())
    return row | {"worst_pixels": max(misses), "coverage90": np.mean(inside)}


def generated(make: Callable[[Generator], Clip], number: int, trial: Trial) -> Row:
    rng = np.random.default_rng([trial.seed, number])
    clip = make(rng)
    with tempfile.TemporaryDirectory() as folder:
        data = filmed(clip, rng, Path(folder) / "clip.mp4")
    return scored(trial, data, clip.given, clip.places)


def drifting(
    make: Callable[[Generator], tuple[np.ndarray, float]], number: int, trial: Trial
) -> Row:
    """Ten periods are forecast from twenty, while the light wanders, under each `--follow`."""
    rng = np.random.default_rng([trial.seed, number])
    frames, period = make(rng)
    wander = gaussian_filter(rng.normal(size=(2, len(frames))).cumsum(1), (0, 20))
    overall, sideways = (0.1 * (wander - wander[:, :1]) / np.ptp(wander))[..., None, None]
    lit = frames * (1 + 2 * overall + sideways * (COLUMNS / SIDE - 0.5))
    with tempfile.TemporaryDirectory() as folder:
        data = filmed(Clip(lit, [], 0), rng, Path(folder) / "clip.mp4")
    given, row = len(frames) - round(10 * period), {}
    for follow in ("auto", "objects", "angle", "features"):
        with suppress(pg.UsageError):  # there may be nothing of that kind to follow
            row[follow] = relative_error(trial, data, given, follow=follow)
    return row | {"over_best": row["auto"] / min(row.values())}


def long_swing(rng: Generator) -> tuple[np.ndarray, float]:
    period = rng.uniform(16, 22)
    t = 2 * np.pi / period * np.arange(round(30 * period))
    angles = systems.pendulum([rng.uniform(0.4, 0.55)], t, 0, 0, friction=0.005)[1][0, :, 0]
    places = np.column_stack([np.sin(angles), np.cos(angles)]) * 46 + (32, 0)
    return painted(texture(rng, len(t)), disc(places, 3.5), 0.85), period


def long_orbit(rng: Generator) -> tuple[np.ndarray, float]:
    period = rng.uniform(16, 22)
    phase = 2 * np.pi / period * np.arange(round(30 * period))
    places = np.column_stack([22 * np.cos(phase), 13 * np.sin(phase + 0.4)]) + 32
    return painted(texture(rng, len(phase)), disc(places, 4), 0.05), period


def relative_error(trial: Trial, data: pg.Sequences, given: int, **options: str) -> float:
    result, frames = trial.fit(data.packed(data.context_rows(given)), **options), data.y[0]
    print(f"  {result.plan.reasons['model']}")
    ahead = result.predict(data, context=given, only_future=True).mean[0]
    errors = (np.square(mean - frames[given:]).mean() for mean in (ahead, frames[:given].mean(0)))
    return float(np.divide(*errors))


def camera(trial: Trial) -> Row:
    """The last ten frames of a real film, from those before."""
    data = pg.read(trial.data / "pendulum_film/pendulum.gif")
    return {"error": relative_error(trial, data, int(data.observed.sum()) - 10)}


KINDS = [small_bob, shadow, two_objects, hidden, wheel]
CASES: dict[str, Case] = {
    make.__name__.replace("_", "-"): partial(generated, make, k) for k, make in enumerate(KINDS)
}
CASES |= {
    "drifting-swing": partial(drifting, long_swing, len(KINDS)),
    "drifting-orbit": partial(drifting, long_orbit, len(KINDS) + 1),
    "camera": camera,
}

if __name__ == "__main__":
    run(__doc__, CASES)
