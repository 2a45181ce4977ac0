"""What the runs of format 3 need besides their folders."""

from pathlib import Path

import pyro.distributions as dist
import torch

import pyro_gpode as pg
from tests.format_2 import ONE_COMPARTMENT

FOLDERS = Path(__file__).parent / "format-3"

SPRING = pg.Physics(
    lambda state, inputs, k: torch.stack([state[..., 1], -k * state[..., 0]], -1),
    {"k": dist.HalfNormal(1.0)},
)

SCENES = {
    "alike": "Alike",
    "walls": "Alike",
    "on-rail": "OnRail",
    "on-loop": "OnLoop",
    "spinning": "Spinning",
    "projected": "Projected",
    "tracked": "Objects",
    "arm": "Arm",
    "turning": "Turning",
}
"""The runs of images, with the class of each one's scene."""

RUNS = {
    "polynomial": ({}, 20),
    "wandering": ({}, 50),
    "ode": ({}, 10),
    "wide": ({}, 15),
    "angle": ({}, 50),
    "unnamed-physics": ({"physics": SPRING}, 20),
    "population": ({"physics": ONE_COMPARTMENT}, 2),
} | dict.fromkeys(SCENES, ({}, 6))
"""For each run, the parts of the user's own that `load` takes, and its forecast's context."""

FRAMES = 10
"""Of a forecast of images, context included."""


def seeded_forecast(result, name, num_samples):
    """Of the first sequences of the training data. A film is cut short, to keep the files small."""
    data = result.data[:2]
    if data.is_images:
        data = pg.Sequences(data.y[:1, :FRAMES], data.t[:1, :FRAMES])
    return result.predict(data, context=RUNS[name][1], num_samples=num_samples, seed=0)
