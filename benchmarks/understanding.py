"""Equilibria, equations, simulations and updates on noisy systems whose truth is known."""

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import numpy as np
import pandas as pd
from scipy.integrate import solve_ivp

import pyro_gpode as pg
from benchmarks.harness import Case, Row, Trial, run
from pyro_gpode.data.labels import Labels
from pyro_gpode.errors import DivergenceError
from pyro_gpode.forecasting.metrics import covered, crps

SEQUENCES, ROWS, SAME_PLACE = 6, 50, 0.35
"""An equilibrium is the true one within the last, in standard deviations of the data."""


@dataclass(frozen=True)
class System:
    rates: Callable[[float, float], tuple[float, float]]
    starts: tuple[list[float], list[float]]
    span: float
    equilibria: list[tuple[float, float, bool | None, float]]
    """Each one's place, whether it is stable (None for a centre), and its period."""
    terms: dict[tuple[str, str], float] | None
    cycle: float | None = None

    def paths(self, rng: np.random.Generator, count: int, t: np.ndarray) -> np.ndarray:
        solve = partial(solve_ivp, lambda _, z: self.rates(*z), t[[0, -1]], t_eval=t, rtol=1e-8)
        return np.array([solve(start).y.T for start in rng.uniform(*self.starts, (count, 2))])


SYSTEMS = {
    "lotka-volterra": System(
        lambda x, y: (x - 0.5 * x * y, 0.4 * x * y - 0.8 * y),
        ([1, 1], [3.5, 3.5]),
        12,
        [(2, 2, None, 2 * np.pi / 0.8**0.5)],
        {("x", "x"): 1, ("x", "x*y"): -0.5, ("y", "x*y"): 0.4, ("y", "y"): -0.8},
    ),
    "van-der-pol": System(
        lambda x, y: (y, (1 - x * x) * y - x),
        ([-1.5, -1.5], [1.5, 1.5]),
        10,
        [(0, 0, False, 2 * np.pi / 0.75**0.5)],
        {("x", "y"): 1, ("y", "x"): -1, ("y", "y"): 1, ("y", "x^2*y"): -1},
        cycle=6.663,
    ),
    "pendulum": System(
        lambda x, y: (y, -np.sin(x) - 0.3 * y),
        ([-2, -1], [2, 1]),
        15,
        [(0, 0, True, 2 * np.pi / (1 - 0.15**2) ** 0.5)],
        None,
    ),
    "bistable": System(
        lambda x, y: (y, x - x**3 - 0.4 * y),
        ([-1.8, -1], [1.8, 1]),
        10,
        [(-1, 0, True, 2 * np.pi / 1.4), (0, 0, False, np.nan), (1, 0, True, 2 * np.pi / 1.4)],
        {("x", "y"): 1, ("y", "x"): 1, ("y", "x^3"): -1, ("y", "y"): -0.4},
    ),
}


def equilibrium_scores(system: System, table: pd.DataFrame, spread: np.ndarray) -> Row:
    table = table[table.found > 0.5]
    places, right, errors = table[["x_mean", "y_mean"]].to_numpy(), [], []
    is_true = np.zeros(len(table), bool)
    for x, y, stable, period in system.equilibria:
        near = np.linalg.norm((places - [x, y]) / spread, axis=1) < SAME_PLACE
        is_true |= near
        right.append(near.any() and stable in (None, table.stable[near].mean() > 0.5))
        if np.isfinite(period):
            errors.append(abs(table.period[near].mean() / period - 1))
    row = {"equilibria_right": all(right), "invented": table.supported[~is_true].sum()}
    row["period_error"] = np.max(errors)
    if system.cycle:
        row["cycle_error"] = abs(table.cycle_period.mean() / system.cycle - 1)
    return row


def weak_ensemble(y: np.ndarray, t: np.ndarray) -> set[tuple[str, str]]:
    """The terms of PySINDy's weak form, by the median of an ensemble."""
    import pysindy

    library = pysindy.WeakPDELibrary(
        function_library=pysindy.PolynomialLibrary(3), spatiotemporal_grid=t, K=100
    )
    optimizer = pysindy.EnsembleOptimizer(pysindy.STLSQ(0.1), bagging=True, n_models=50)
    model = pysindy.SINDy(optimizer=optimizer, feature_library=library)
    model.fit(list(y), t=[t] * len(y), feature_names=["x", "y"])
    names = [name.replace(" ", "*") for name in model.get_feature_names()]
    return {("xy"[state], names[term]) for state, term in np.argwhere(model.coefficients())}


def understood(system: System, noise: float, trial: Trial) -> Row:
    rng, t = np.random.default_rng(trial.seed), np.linspace(0, system.span, ROWS)
    clean = system.paths(rng, SEQUENCES, t)
    spread = clean.std((0, 1))
    y = clean + noise * spread * rng.normal(size=clean.shape)
    result = trial.fit(pg.Sequences(y, t, labels=Labels(channels=["x", "y"])))
    print(f"  {result.plan.reasons['model'].partition(':')[0]}")
    if trial.verbose:
        result.save(trial.out / f"{trial.name}-{trial.seed}", overwrite=True)
    row = equilibrium_scores(system, result.equilibria(), spread)
    if system.terms:
        found = result.equations().set_index(["state", "term"])
        row["terms_right"] = set(found.index) == system.terms.keys()
        found, truth = found.reindex(list(system.terms)), list(system.terms.values())
        row["terms_coverage90"] = ((found.q05 <= truth) & (truth <= found.q95)).mean()
        if find_spec("pysindy"):
            np.random.seed(trial.seed)  # PySINDy draws from NumPy's global state
            row["pysindy_right"] = weak_ensemble(y, t) == system.terms.keys()
    inside, refused = [], 0
    for path in system.paths(rng, 8, t):
        try:
            simulated = result.simulate(dict(zip("xy", path[0], strict=True)), t)
        except DivergenceError:  # which counts as a path that no band holds
            inside, refused = [*inside, 0.0], refused + 1
        else:
            inside.append(covered(simulated.latent[:, 0, 1:, :2], path[1:]).mean())
    return row | {"paths_coverage90": np.mean(inside), "refused": refused}


def update(system: System, trial: Trial) -> Row:
    """A tenth more rows of one long sequence, scored on new sequences."""
    rng, t = np.random.default_rng(trial.seed), system.span / ROWS * np.arange(330)
    y = system.paths(rng, 9, t)
    y += 0.1 * y.std((0, 1)) * rng.normal(size=y.shape)
    first, test = (
        trial.fit(pg.Sequences(y[:1, :300], t[:300])),
        pg.Sequences(y[1:, 100:160], t[:60]),
    )
    seconds, scores = [], []
    for go_on in (first.update, trial.fit):
        started = time.monotonic()
        result = go_on(pg.Sequences(y[:1], t))
        seconds.append(time.monotonic() - started)
        scores.append(crps(result.predict(test, context=20).samples, test.y)[:, 20:].mean())
    return {"time_ratio": seconds[0] / seconds[1], "crps_ratio": scores[0] / scores[1]}


CASES: dict[str, Case] = {
    f"{name}-{noise:.0%}"[:-1]: partial(understood, system, noise)
    for noise in (0.05, 0.15)
    for name, system in SYSTEMS.items()
} | {"update": partial(update, SYSTEMS["van-der-pol"])}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run(__doc__, CASES, 5)
