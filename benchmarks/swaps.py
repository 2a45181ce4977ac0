"""Swap a prior, a guide or a model file, and see what the forecasts of new paths lose.

Eight paths of 40 rows are fitted. Sixteen new ones are forecast from their first ten rows, and
scored against their noise-free values. A case is named `SYSTEM/SWAP`.
"""

import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from pyro.infer.autoguide import AutoMultivariateNormal, AutoNormal

import pyro_gpode as pg
from benchmarks.harness import ROOT, Row, Trial, run
from benchmarks.systems import solve
from pyro_gpode.forecasting.metrics import covered

TIMES, NOISE = np.arange(40) / 4, 0.05
TRAINED, NEW, GIVEN = 8, 16, 10

SYSTEMS = {
    "pendulum": lambda x, v: [v, -np.sin(x)],
    "van-der-pol": lambda x, v: [v, 0.6 * (1 - x * x) * v - x],
    "saturating": lambda x, y: [np.tanh(2 * y) - 0.15 * x, -np.tanh(x) - 0.1 * y],
}


class Empty(pg.models.GPODE):
    pass


def auto(family: Any) -> dict[str, Any]:
    return {"guide": lambda model, data: pg.guides.autoguide(family, model, data)}


GUIDE_FILES = "encoder", "flow", "low_rank", "mean_field"
SWAPS: dict[str, dict[str, Any]] = {
    "default": {},
    "ode": {"model": "ode"},
    "linear-decoder": {"decoder": "linear"},
    "subclass": {"model": Empty},
    **{prior: {"prior": prior} for prior in ("rbf", "matern52")},
    **{guide: {"guide": guide} for guide in ("per-sequence", "map", "shooting")},
    **{guide: {"inducing_guide": guide} for guide in ("diagonal", "full")},
    **{name: {"guide": ROOT / "guides" / f"{name}.py"} for name in GUIDE_FILES},
    "auto-normal": auto(AutoNormal),
    "auto-multivariate": auto(AutoMultivariateNormal),
    **{name: {"file": f"models/{name}"} for name in ("gp_ode", "gp_sde", "sensor_offsets")},
}
ONLY_PENDULUM = {
    "hamiltonian": {"prior": "hamiltonian"},
    "divergence-free": {"prior": "divergence-free"},
    "gp_ode_second_order": {"file": "models/gp_ode_second_order"},
    "known_physics": {"file": "models/known_physics"},
}


def mixed(channels: int, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    angles = rng.uniform(0, 2 * np.pi, channels)
    return states @ [np.cos(angles), np.sin(angles)]


def curved(states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Fifty waves across the plane of the states."""
    return np.cos(states @ rng.normal(size=(2, 50)) + rng.uniform(0, 2 * np.pi, 50))


def passing(states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A row of fifty sensors, each of which responds while the first state is near it."""
    places = rng.uniform(states[..., 0].min(), states[..., 0].max(), 50)
    return 2 * np.exp(-(((states[..., :1] - places) / 0.4) ** 2))


SENSORS: dict[str, Callable[..., np.ndarray]] = {
    "": lambda states, rng: states,
    "-12": partial(mixed, 12),
    "-100": partial(mixed, 100),
    "-curved": curved,
    "-passing": passing,
}


def swapped(system: str, sensors: str, options: dict[str, Any], trial: Trial) -> Row:
    rng = np.random.default_rng([trial.seed, list(SYSTEMS).index(system)])
    starts = rng.uniform(-1.3, 1.3, (TRAINED + NEW, 2))
    clean = np.array([solve(SYSTEMS[system], start, TIMES) for start in starts])
    clean = SENSORS[sensors](clean, rng)
    y = clean + NOISE * rng.normal(size=clean.shape)
    started = time.process_time()
    result = trial.fit(pg.Sequences(y[:TRAINED], TIMES), **options)
    seconds = time.process_time() - started
    forecast = result.predict(pg.Sequences(y[TRAINED:], TIMES), context=GIVEN)
    paths, truth = forecast.noise_free[:, :, GIVEN:], clean[TRAINED:, GIVEN:]
    low, high = np.quantile(paths, [0.05, 0.95], axis=0)
    return {
        "rmse": np.sqrt(np.mean((paths.mean(0) - truth) ** 2)),
        "coverage90": np.mean((low <= truth) & (truth <= high)),
        "of_values90": covered(forecast.samples[:, :, GIVEN:], y[TRAINED:, GIVEN:]).mean(),
        "log_evidence": result.log_evidence(),
        "cpu_seconds": seconds,
    }


def _gradient(x: float, y: float) -> list[float]:
    return [-np.sin(x) * (1 + 0.4 * np.cos(y)) / 3, -np.sin(y) * (1.2 + 0.4 * np.cos(x)) / 3]


STRUCTURED = {
    "hamiltonian": lambda x, v: [v, -np.sin(x)],
    "divergence-free": lambda x, y: [np.sin(y) * (1 + x * x / 5), -x + 2 * x * (np.cos(y) - 1) / 5],
    "curl-free": _gradient,
}


def true_prior(prior: str, trial: Trial) -> Row:
    """Beside `rbf`, on a field that has the prior's structure. New paths are simulated from their
    true starts, so that the error is the field's alone."""
    rng = np.random.default_rng([trial.seed, list(STRUCTURED).index(prior)])
    starts = rng.uniform(-1.3, 1.3, (TRAINED + NEW, 2))
    clean = np.array([solve(STRUCTURED[prior], start, TIMES) for start in starts])
    y = clean + NOISE * rng.normal(size=clean.shape)
    errors, evidences = [], []
    for name in (prior, "rbf"):
        result = trial.fit(pg.Sequences(y[:TRAINED], TIMES), prior=name)
        paths = [
            result.simulate({"y0": x, "y1": v}, TIMES).noise_free.mean(0)[0]
            for x, v in starts[TRAINED:]
        ]
        errors.append(np.sqrt(np.mean((paths - clean[TRAINED:]) ** 2)))
        evidences.append(result.log_evidence())
    return {
        "rmse": errors[0],
        "rmse_rbf": errors[1],
        "log_bayes_factor": evidences[0] - evidences[1],
        "wins": errors[0] < errors[1] and evidences[0] > evidences[1],
    }


CASES = {f"true-{prior}": partial(true_prior, prior) for prior in STRUCTURED} | {
    f"{system}{sensors}/{name}": partial(swapped, system, sensors, options)
    for system in SYSTEMS
    for sensors in SENSORS
    for name, options in (SWAPS | (ONLY_PENDULUM if system + sensors == "pendulum" else {})).items()
    if not sensors or name in ("default", "ode", "per-sequence", "linear-decoder")
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run(__doc__, CASES, 3)
