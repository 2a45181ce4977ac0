"""ODEBench and six chaotic flows, beside PySINDy and a polynomial map."""

import time
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import combinations_with_replacement, product

import numpy as np
from scipy.integrate import solve_ivp

import pyro_gpode as pg
from benchmarks.harness import Case, Row, Trial, run, show
from pyro_gpode.forecasting.metrics import covered, crps

ODEBENCH_ROWS, ODEBENCH_NOISE = 150, 0.05
RIGHT = 0.9
"""A path is right if its R^2 is above this."""

FLOWS = ("Lorenz", "Rossler", "Chua", "Halvorsen", "Thomas", "Lorenz84")
TRAINED, GIVEN, AHEAD, ROWS_PER_PERIOD, CHAOS_NOISE = 512, 60, 300, 30, 0.02
ORIGINS = (512, 962, 1412, 1862, 2312)
LOST = 0.5
"""In standard deviations: the error at which a forecast has lost the flow."""

BLOWN_UP = 1e6
Simulator = Callable[[np.ndarray, np.ndarray], np.ndarray]


def r_squared(path: np.ndarray, truth: np.ndarray) -> float:
    """Pooled over the states. A path that blew up has none."""
    explained = 1 - np.sum((path - truth) ** 2) / np.sum((truth - truth.mean(0)) ** 2)
    return float(explained) if np.isfinite(explained) else -np.inf


def pysindy_simulator(y: np.ndarray, t: np.ndarray) -> Simulator:
    """Of 18 settings, the one whose simulation fits the training rows best."""
    import pysindy

    def simulated(model: pysindy.SINDy, start: np.ndarray, times: np.ndarray) -> np.ndarray:
        powers, weights = model.feature_library.powers_, model.coefficients()

        def blows_up(_: float, z: np.ndarray) -> float:
            return BLOWN_UP - abs(z).max()

        blows_up.terminal = True
        rate = lambda _, z: weights @ np.prod(z**powers, 1)  # noqa: E731
        path = solve_ivp(rate, times[[0, -1]], start, "LSODA", times, events=blows_up).y.T
        return path if len(path) == len(times) else np.full((len(times), len(start)), np.nan)

    models = [
        pysindy.SINDy(
            optimizer=pysindy.STLSQ(threshold),
            feature_library=pysindy.PolynomialLibrary(degree),
            differentiation_method=slopes(),
        ).fit(y, t=t)
        for degree, threshold, slopes in product(
            (1, 2, 3),
            (0.01, 0.05, 0.2),
            (pysindy.FiniteDifference, pysindy.SmoothedFiniteDifference),
        )
    ]
    return partial(simulated, max(models, key=lambda m: r_squared(simulated(m, y[0], t), y)))


def odebench_system(paths: np.ndarray, t: np.ndarray, trial: Trial) -> Row:
    rng = np.random.default_rng(trial.seed)
    y = paths[0] * (1 + ODEBENCH_NOISE * rng.normal(size=paths[0].shape))
    started = time.monotonic()
    result = trial.fit(pg.Sequences(y[None], t))
    row = {"fit_seconds": time.monotonic() - started}
    peer = pysindy_simulator(y, t) if find_spec("pysindy") else None
    for name, truth in zip(("same", "new"), paths, strict=True):
        start = dict(zip(result.data.labels.channels, truth[0], strict=True))
        try:
            drawn = result.simulate(start, t).latent[:, 0, :, : len(start)]
        except (pg.NumericalError, pg.UsageError):
            drawn = np.full((1, *truth.shape), np.nan)  # counted as wrong, and as not covered
        row[f"{name}_right"] = r_squared(np.median(drawn, 0), truth) > RIGHT
        row[f"{name}_coverage90"] = covered(drawn[:, 1:], truth[1:]).mean()
        row[f"{name}_crps"] = crps(drawn, truth).mean() / np.sqrt(truth.var(0).mean())
        if peer:
            row[f"{name}_pysindy"] = r_squared(peer(truth[0], t), truth) > RIGHT
    return row


def odebench(trial: Trial) -> Row:
    """Shares of the systems; the time and the CRPS are medians."""
    arrays = np.load(trial.data / "odebench" / "systems.npz")
    kept = np.linspace(0, len(arrays["t"]) - 1, ODEBENCH_ROWS).round().astype(int)
    rows = []
    for key in (key for key in arrays if key.endswith("/y")):
        rows.append(odebench_system(arrays[key][:, kept].astype(float), arrays["t"][kept], trial))
        show(f"  system {key.removesuffix('/y')}", rows[-1])
    columns = {name: np.nan_to_num([row[name] for row in rows], nan=np.inf) for name in rows[0]}
    return {
        name: np.median(values) if name.endswith(("seconds", "crps")) else np.mean(values)
        for name, values in columns.items()
    }


def polynomial_map(y: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Ridge regression of each step on monomials of the last two rows.

    The degree and the ridge are those that forecast the last fifth of the training rows best.
    """

    def monomials(before: np.ndarray, last: np.ndarray, degree: int) -> np.ndarray:
        x = np.concatenate([np.ones_like(last[..., :1]), before, last], -1)
        factors = list(combinations_with_replacement(range(x.shape[-1]), degree))
        return x[..., factors].prod(-1)

    def fitted(rows: np.ndarray, degree: int, ridge: float) -> Callable[..., np.ndarray]:
        x = monomials(rows[:-2], rows[1:-1], degree)
        weights = np.linalg.solve(
            x.T @ x + ridge * np.eye(x.shape[1]), x.T @ np.diff(rows, axis=0)[1:]
        )

        def forecast(past: np.ndarray, count: int = AHEAD) -> np.ndarray:
            path = list(past[-2:])
            for _ in range(count):
                step = monomials(*path[-2:], degree) @ weights
                path.append(np.clip(path[-1] + step, -BLOWN_UP, BLOWN_UP))
            return np.array(path[2:])

        return forecast

    def error(setting: tuple[int, float]) -> float:
        forecast, count = fitted(y[: len(y) * 4 // 5], *setting), ROWS_PER_PERIOD
        origins = range(len(y) * 4 // 5, len(y) - count, count // 3)
        return np.mean([abs(forecast(y[:k], count) - y[k : k + count]).mean() for k in origins])

    return fitted(y, *min(product((2, 3), (1e-3, 1e-2, 1e-1, 1)), key=error))


def periods_foreseen(path: np.ndarray, truth: np.ndarray) -> float:
    is_lost = ~(np.sqrt(np.mean((path - truth) ** 2, 1)) <= LOST)
    return (is_lost.argmax() if is_lost.any() else len(truth)) / ROWS_PER_PERIOD


def chaos(name: str, trial: Trial) -> Row:
    clean = np.load(trial.data / "chaos" / "flows.npz")[name].astype(float)
    centre, spread = clean.mean(0), clean.std(0)
    y = clean + CHAOS_NOISE * spread * np.random.default_rng(trial.seed).normal(size=clean.shape)
    result = trial.fit(pg.Sequences(y[None, :TRAINED]))
    truths, standard = (clean - centre) / spread, (y - centre) / spread
    peer, rows = polynomial_map(standard[:TRAINED]), []
    for origin in ORIGINS:
        given, truth = slice(origin - GIVEN, origin), truths[origin : origin + AHEAD]
        try:
            found = result.predict(pg.Sequences(y[None, given]), until=GIVEN + AHEAD - 1)
            median = (np.median(found.samples[:, 0, GIVEN:], 0) - centre) / spread
        except pg.DivergenceError:
            median = np.full_like(truth, np.nan)
        rows.append([periods_foreseen(path, truth) for path in (median, peer(standard[given]))])
    return dict(zip(("periods", "polynomial_map"), np.mean(rows, 0), strict=True))


CASES: dict[str, Case] = {"odebench": odebench} | {
    name.lower(): partial(chaos, name) for name in FLOWS
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run(__doc__, CASES, 1)
