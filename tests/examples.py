"""Small data sets and parts that several test modules use."""

from pathlib import Path

import numpy as np
import torch

import pyro_gpode as pg
from pyro_gpode.data.digits import threes, turning
from pyro_gpode.data.units import FieldUnits, Units
from pyro_gpode.fields.process import FieldProcess
from pyro_gpode.solvers.belief import Belief
from pyro_gpode.solvers.engine import solve
from pyro_gpode.solvers.schedule import Schedule
from pyro_gpode.solvers.system import System

ROOT = Path(__file__).parents[1]
SMALL = {"num_inducing": 6, "num_features": 16, "width": 16}
QUICK = SMALL | {"steps": 4, "particles": 1, "batch_size": 8, "start": "slopes", "progress": False}
STATIONARY = ["rbf", "matern32", "matern52", "divergence-free", "curl-free", "hamiltonian"]
PRIORS = [*STATIONARY, "linear", "rotation"]


def spirals(count=3, rows=24, noise=0.1, seed=0):
    """Slowly decaying turns. Sequences depend on the seed alone, whatever the noise."""
    rng, t = np.random.default_rng(seed), 0.3 * np.arange(rows)
    start = rng.uniform(1, 2, (count, 1)) * np.exp(2j * np.pi * rng.random((count, 1)))
    z = start * np.exp((1j - 0.05) * t)
    y = np.stack([z.real, z.imag], -1)
    return pg.Sequences(y + noise * rng.standard_normal(y.shape), t)


def images(count=4, rows=8):
    return pg.Sequences(turning(threes()[:count]).y[:, :rows, ::3, 2:26:2])


def process(prior, states=4, inputs=1, order=1, inducing=5, features=8, dtype=torch.float64):
    """A field process with unequal lengthscales and a variance other than 1."""
    none = torch.zeros(0)
    units = FieldUnits(
        Units(torch.zeros(states), torch.ones(states)), Units(none, none), 1.0, order
    )
    built = FieldProcess(pg.kernels.parse(prior), units, inputs, inducing, features).to(dtype)
    for term in built.terms:
        term.logs["variance"].data.fill_(np.log(0.6))
        if "lengthscale" in term.logs:
            term.logs["lengthscale"].data.copy_(torch.linspace(0.9, 2.1, states + inputs).log())
    return built


def rollout(stepper, field, state, t, u, anchor=None):
    """The ODE's path through a state that holds at the rows `anchor`, or else at the first."""
    time = None if anchor is None else t.gather(1, anchor[:, None])[:, 0]
    return solve(System(field), Belief(state, time=time), Schedule(t, u), stepper).states


def prior_sites(built, draws):
    shapes = built.event_shapes
    return {site: torch.randn(draws, *shape).to(built.like) for site, shape in shapes.items()}
