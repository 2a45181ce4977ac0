"""Worlds of images that nobody designed for: each seed draws shapes, joints, ground and forces.

300 sequences are trained on. Of 40 others, 5 frames are given and the mean of 40 samples is scored,
as a share of the better still picture's error. `shared-NAME` takes a world of `worlds/more.py` in
the folder of public data, and `-learned` sets `follow="learned"`.
"""

import copy
import importlib
import resource
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import ndimage

import pyro_gpode as pg
from benchmarks.harness import Case, Row, Trial, run
from pyro_gpode.fitting.choice.auto import chosen

FRAMES, TRAINED, TESTED, GIVEN, SAMPLES, SUBSTEPS = 30, 300, 40, 5, 40, 8
PIXELS = np.add.outer(1j * (np.arange(32) - 15.5), np.arange(32) - 15.5).astype(np.complex64)
"""Places are complex: right, plus i times down."""

World = Callable[[int, int], np.ndarray]
"""Frames, from a number of sequences and a seed."""


def motions(world: np.random.Generator, rng: np.random.Generator, count: int) -> np.ndarray:
    """`(joint, sequence, time)`: coupled swings, which soften or stiffen, and fade or feed."""
    size = world.integers(1, 4)
    stiffness, curve = world.uniform(0.5, 2.5, (size, 1)), world.uniform(-0.15, 0.4, (size, 1))
    coupling, friction = world.uniform(0, 0.4), world.choice([0, 0.05, -0.3], (size, 1))
    x, v = rng.uniform(-1, 1, (size, count)), rng.uniform(-0.5, 0.5, (size, count))
    step, path = world.uniform(0.2, 0.35) / SUBSTEPS, []
    for _ in range(FRAMES * SUBSTEPS):
        path.append(x)
        drag = np.where(friction < 0, friction * (1 - 4 * x * x), friction)
        v = v + step * (coupling * (x.mean(0) - x) - stiffness * (x + curve * x**3) - drag * v)
        x = x + step * v
    return np.stack(path[::SUBSTEPS], -1)


def drawn_world(number: int, count: int, seed: int) -> np.ndarray:
    world, rng = np.random.default_rng([number, 0]), np.random.default_rng([number, 1, seed])
    joints, colours = motions(world, rng, count), world.choice([1, 3])
    shade, texture = world.uniform(0, 1, (colours, 1, 1)), world.choice([0, 0.08])
    is_own = world.random() < 0.25
    pattern = rng.normal(size=(count, 1, 1, 32, 32)) if is_own else world.normal(size=(32, 32))
    pattern = ndimage.gaussian_filter(pattern, 2.5, axes=(-2, -1))
    frames = (shade + texture * pattern / pattern.std()).astype(np.float32)
    place = 0j
    for joint in joints[..., None, None].astype(np.float32):
        if world.random() < 0.5:  # it is not joined to the part before
            place = complex(*world.uniform(-5, 5, 2))
        way, radius = np.exp(2j * np.pi * world.random()), world.uniform(1.2, 3)
        if world.random() < 0.5:  # a slider, and else a hinge
            start = place = place + world.uniform(3, 6) * way * joint
            along = world.choice([0.01, 5]) * np.exp(2j * np.pi * world.random())
        else:
            start, along = place, world.uniform(6, 10) * way * np.exp(1j * joint)
            place = start + along
        share = ((PIXELS - start) / along).real.clip(0, 1)
        cover = (radius + 0.5 - abs(PIXELS - start - share * along)).clip(0, 1)[:, :, None]
        paint = (shade + world.uniform(0.35, 0.65, shade.shape)) % 1
        frames = (frames + cover * (paint - frames)).astype(np.float32)
    return frames.clip(0, 1) if colours == 3 else frames[:, :, 0].clip(0, 1)


def shared_world(name: str, trial: Trial) -> World:
    sys.path.append(str(trial.data / "worlds"))
    return getattr(importlib.import_module("more"), name)


def scored(make: World, trial: Trial, **options: Any) -> Row:
    trained, started = make(TRAINED, 0), time.monotonic()
    result = trial.fit(pg.Sequences(trained), **options)
    row = {"fit_seconds": time.monotonic() - started}
    print(f"  {result.plan.reasons['model']}")
    return held_out(result, make) | row | {"peak_mb": resource.getrusage(0).ru_maxrss / 1024}


def held_out(result: pg.Result, make: World) -> Row:
    """Coverage is of the pixels that lie over 0.1 from their sequence's median."""
    test = make(TESTED, 1)
    truth = test[:, GIVEN:]
    found = result.predict(pg.Sequences(test), context=GIVEN, num_samples=SAMPLES, only_future=True)
    stills = result.data.y.mean((0, 1)), truth.mean(1, keepdims=True)
    low, high = found.quantile([0.05, 0.95])
    changes = abs(truth - np.median(test, 1, keepdims=True)) > 0.1
    return {
        "error": np.square(found.mean - truth).mean()
        / min(np.square(s - truth).mean() for s in stills),
        "coverage90": ((low - 0.01 <= truth) & (truth <= high + 0.01))[changes].mean(),
    }


def svi_gain(name: str, trial: Trial) -> Row:
    """The error at the start that SVI gets, after it, and after it with one part frozen."""
    make = shared_world(name, trial)
    data = pg.Sequences(make(TRAINED, 0))
    start, row = chosen(data, {"follow": "learned", "seed": trial.seed}, trial.verbose)[:2], {}
    for case in ("start", "trained", "encoder", "decoder", "field"):
        model, guide = copy.deepcopy(start)
        parts = {"encoder": guide.states, "decoder": model.decoder, "field": guide.field}
        if case in parts:
            parts[case].requires_grad_(False)
        idle = {"steps": 1, "learning_rate": 1e-9} if case == "start" else {}
        result = trial.fit(data, model=model, guide=guide, **idle)
        row[f"{case}_frozen" if case in parts else case] = held_out(result, make)["error"]
    return row


def random(trial: Trial, **options: Any) -> Row:
    return scored(partial(drawn_world, trial.seed), trial, **options)


def shared(name: str, trial: Trial, **options: Any) -> Row:
    return scored(shared_world(name, trial), trial, **options)


def film(name: str, trial: Trial) -> Row:
    """The last quarter from the rest, as a share of the mean image's error."""
    data = pg.read(trial.data / "swinging_things" / f"{name}.mov")
    frames, given = data.y[0], 3 * data.t.shape[1] // 4
    result = trial.fit(data.packed(data.context_rows(given)))
    print(f"  {result.plan.reasons['model']}")
    ahead = result.predict(data, context=given, only_future=True).mean[0]
    errors = (np.square(mean - frames[given:]).mean() for mean in (ahead, frames[:given].mean(0)))
    return {"error": np.divide(*errors)}


SHARED = (
    *("cart_pole", "double_pendulum", "membrane", "unlike_pair"),
    *("own_ground", "drifting_digits", "beating_digits"),
)
CASES: dict[str, Case] = {"random": random} | {f"shared-{k}": partial(shared, k) for k in SHARED}
CASES |= {f"{name}-learned": partial(case, follow="learned") for name, case in CASES.items()}
CASES |= {f"svi-{name}": partial(svi_gain, name) for name in SHARED}
CASES |= {name: partial(film, name) for name in ("apple", "leaf")}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run(__doc__, CASES, dict.fromkeys(CASES, 1) | {"random": 20})
