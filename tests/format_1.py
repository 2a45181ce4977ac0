"""What the trained runs of format 1 need besides their folders."""

from pathlib import Path

import pyro.distributions as dist
import torch

import pyro_gpode as pg

FOLDERS = Path(__file__).parent / "format-1"
CONTEXT = 6


def turn(state, inputs, rate):
    x, y = state.unbind(-1)
    return torch.stack([-rate * y, rate * x], -1)


TRAINED = {
    "ode": {},
    "sde-inputs": {},
    "sde-student-t": {},
    "shooting": {},
    "counts": {},
    "model-file": {"model": FOLDERS / "parts/model_file.py"},
    "physics": {"physics": pg.Physics(turn, {"rate": dist.LogNormal(-2.3, 0.3)})},
    "images": {},
}
"""For each run, the parts of the user's own that `load` takes."""
