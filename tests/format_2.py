"""What the runs of format 2 need besides their folders."""

from pathlib import Path

import pyro.distributions as dist

import pyro_gpode as pg

FOLDERS = Path(__file__).parent / "format-2"

ONE_COMPARTMENT = pg.Physics(
    lambda state, inputs, CL, V: -(CL / V)[..., None] * state,
    {"CL": dist.LogNormal(0.0, 1.0), "V": dist.LogNormal(2.0, 1.0)},
    states={"amount": 0.0},
    observe=lambda state, inputs, V: state / V[..., None],
    varying=["CL"],
    doses={"AMT": "amount"},
)

RUNS = {
    "season": ({}, 30),
    "calibrated": ({}, 40),
    "population": ({"physics": ONE_COMPARTMENT}, 2),
    "effects": ({}, 3),
    "film": ({}, 30),
    "digits": ({}, 1),
    "nuts": ({}, 6),
}
"""For each run, the parts of the user's own that `load` takes, and its forecast's context."""


def seeded_forecast(result, name, num_samples):
    """Of the first sequences of the held-out data, or else of the training data."""
    data = (result.holdout or result).data[:2]
    return result.predict(data, context=RUNS[name][1], num_samples=num_samples, seed=0)
