"""What stating something buys, and whether the evidence notices a false statement.

A case `SYSTEM/STATEMENT` fits 30 noisy rows of one path, and simulates new starts. `nothing`
states nothing and `all` everything that is true. A case `false/STATEMENT` states what is not so.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import pyro_gpode as pg
from benchmarks.harness import Row, Trial, run
from benchmarks.systems import solve

ROWS, NEW = 30, 6

NOISE = 0.1
"""As a share of each channel's spread."""


@dataclass(frozen=True)
class System:
    names: list[str]
    rate: Callable[..., list[float]]
    start: list[float]
    span: float
    box: tuple[list[float], list[float]]
    """New starts are drawn from it."""
    true: dict[str, Any]

    def table(self, rng: np.random.Generator) -> pd.DataFrame:
        t = np.linspace(0, self.span, ROWS)
        clean = solve(self.rate, self.start, t)
        y = clean + NOISE * clean.std(0) * rng.normal(size=clean.shape)
        return pd.DataFrame(y, columns=self.names).assign(time=t)


ODD, SPEED = {"x": -1, "v": -1}, {"x": "v"}
SYSTEMS = {
    "pendulum": System(
        ["x", "v"],
        lambda x, v: [v, -np.sin(x) - 0.3 * v],
        [2.2, 0],
        9,
        ([-2, -1], [2, 1]),
        {
            "derivative": SPEED,
            "equilibrium": {"x": 0, "v": 0},
            "symmetry": ODD,
            "signs": {"v": {"v": -1}},
            "prior": "dissipative",
        },
    ),
    "predators": System(
        ["prey", "predators"],
        lambda x, y: [x * (1 - x / 6 - y / (1 + 0.2 * x)), y * (0.7 * x / (1 + 0.2 * x) - 0.8)],
        [3.5, 0.4],
        12,
        ([0.5, 0.3], [4, 2]),
        {
            "per_capita": ["prey", "predators"],
            "equilibrium": {"prey": 0.8 / 0.54, "predators": (1 - 0.8 / 3.24) * 0.7 / 0.54},
            "signs": {"prey": {"predators": -1}, "predators": {"prey": 1}},
        },
    ),
    "epidemic": System(
        ["S", "I", "R"],
        lambda s, i, r: [-1.2 * s * i, 1.2 * s * i - 0.3 * i, 0.3 * i],
        [0.97, 0.03, 0],
        16,
        ([0.5, 0.02, 0], [0.9, 0.2, 0.2]),
        {
            "conserved": {"S": 1, "I": 1, "R": 1},
            "per_capita": ["S", "I"],
            "signs": {"S": {"I": -1}, "I": {"S": 1}, "R": {"I": 1}},
        },
    ),
    "wells": System(
        ["x", "v"],
        lambda x, v: [v, x - x**3 - 0.25 * v],
        [1.45, 0],
        12,
        ([-1.4, -0.3], [1.4, 0.3]),
        {"symmetry": ODD, "derivative": SPEED, "equilibrium": {"x": 1, "v": 0}},
    ),
}
FALSE = {
    "per_capita": ("epidemic", ["R"]),
    "conserved": ("epidemic", {"S": 1, "I": 1}),
    "derivative": ("predators", {"prey": "predators"}),
    "equilibrium": ("pendulum", {"x": 0.6, "v": 0}),
    "symmetry": ("pendulum", {"x": -1}),
    "signs": ("predators", {"prey": {"predators": 1}}),
}


def from_new_starts(system: System, options: dict[str, Any], trial: Trial) -> Row:
    """The error of the median, in standard deviations of the training data. A start from which
    the forecast is refused counts as an infinite error."""
    rng = np.random.default_rng(trial.seed)
    table, t = system.table(rng), np.linspace(0, system.span / 2, ROWS // 2)
    result, errors, inside = trial.fit(pg.read(table), **options), [], []
    for start in rng.uniform(*system.box, (NEW, len(system.names))):
        truth = solve(system.rate, start, t)[1:]
        try:
            paths = result.simulate(start, t, num_samples=100).noise_free[:, 0, 1:]
        except pg.NumericalError:
            errors.append(np.inf)
            continue
        low, median, high = np.quantile(paths, [0.05, 0.5, 0.95], axis=0)
        errors.append(np.sqrt(np.mean(((median - truth) / table.std()[system.names].values) ** 2)))
        inside.append(np.mean((low <= truth) & (truth <= high)))
    factor = result.choice.log_bayes_factor
    return {
        "error": np.median(errors),
        "coverage90": np.mean(inside),
        "log_bayes_factor": np.nan if factor is None else factor,
    }


def contradicted(statement: str, trial: Trial) -> Row:
    name, value = FALSE[statement]
    table = SYSTEMS[name].table(np.random.default_rng(trial.seed))
    result = trial.fit(pg.read(table), **{statement: value})
    return {
        "log_bayes_factor": result.choice.log_bayes_factor or np.nan,
        "says_so": "contradicts" in str(result),
    }


def house(trial: Trial) -> Row:
    """The share of the draws in which each steady gain is positive."""
    inputs = ["T_ext", "P_hea", "I_sol"]
    table = pd.read_csv(next((trial.data / "house").glob("*.csv")))[:-1]
    signs = {"T_int": dict.fromkeys(inputs, 1) | {"T_int": -1}}
    result = trial.fit(pg.read(table, time="Time", inputs=inputs), signs=signs)
    gains = result.linearize().gain[:, 0]
    shares = dict(zip(inputs, (gains > 0).mean(0), strict=True))
    return shares | {"heater": np.median(gains[:, 1]), "factor": result.choice.log_bayes_factor}


def hundred_swings(prior: str, frames: bool, trial: Trial) -> Row:
    """The amplitude of a frictionless pendulum's last swings, over its true one."""
    rng, period = np.random.default_rng(trial.seed), 6.7
    t = np.arange(0, 3 * period, 0.3)
    clean = np.array([solve(lambda x, v: [v, -np.sin(x)], [a, 0], t) for a in (1, 0.6, 1.3)])
    data = pg.Sequences(clean + 0.03 * rng.normal(size=clean.shape), t)
    if frames:
        across, down = np.meshgrid(*2 * [np.linspace(-1.4, 1.4, 32)])
        angle = clean[..., 0, None, None]
        squares = (across - np.sin(angle)) ** 2 + (down + 0.4 - np.cos(angle)) ** 2
        data = pg.Sequences(np.exp(-squares / 0.04), t)
    forecast = trial.fit(data, prior=prior).predict(data[:1], until=100 * period, num_samples=20)
    late = forecast.samples[:, 0, -round(3 * period / 0.3) :]
    if frames:
        bright = late * (late > 0.3)
        angles = np.arcsin(((bright * across).sum((2, 3)) / bright.sum((2, 3))).clip(-1, 1))
    else:
        angles = forecast.noise_free[:, 0, -late.shape[1] :, 0]
    amplitudes = np.ptp(angles, axis=1) / 2
    return {"amplitude": np.median(amplitudes), "worst": abs(amplitudes - 1).max()}


def _cases(name: str, system: System) -> dict[str, Any]:
    each = {option: {option: value} for option, value in system.true.items()}
    together = {option: value for option, value in system.true.items() if option != "prior"}
    stated = {"nothing": {}} | each | {"all": together}
    return {f"{name}/{k}": partial(from_new_starts, system, v) for k, v in stated.items()}


CASES = {name: case for pair in SYSTEMS.items() for name, case in _cases(*pair).items()}
CASES |= {f"false/{statement}": partial(contradicted, statement) for statement in FALSE}
CASES |= {"house": house} | {
    f"swings/{prior}{'-frames' * frames}": partial(hundred_swings, prior, frames)
    for prior in ("hamiltonian", "dissipative")
    for frames in (False, True)
}

if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"):
        run(__doc__, CASES, seeds=10)
