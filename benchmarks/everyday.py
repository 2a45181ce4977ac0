"""Everyday series with default settings: an engineer's jobs, and generated kinds beside two peers.

The peers are an autoregression and, with the `peers` extra, statsforecast's automatic ETS.
"""

import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from scipy import signal

import pyro_gpode as pg
from benchmarks.harness import Case, Row, Trial, run
from benchmarks.measured import autoregression_crps, scored, summarize
from benchmarks.tasks import Task, record, split
from pyro_gpode.forecasting.baselines import Autoregression
from pyro_gpode.forecasting.metrics import covered, crps, gaussian_crps

Generator = np.random.Generator
ROWS = 600
T = np.arange(ROWS)


def fitted(trial: Trial, data: pg.Sequences, **options) -> tuple[pg.Result, Row]:
    started = time.monotonic()
    result = trial.fit(data, **options)
    print(f"  {result.plan.reasons['model'].split(':')[0]}")
    return result, {"fit_seconds": time.monotonic() - started}


def demand(trial: Trial, **options) -> Row:
    """Hourly means. Six weeks are trained on, and each day of two more is forecast at midnight."""
    table = pd.read_csv(trial.data / "demand/demand_taylor.csv", parse_dates=["time"])
    whole = pg.read(table.resample("h", on="time").mean()[-8 * 168 :].reset_index())
    result, row = fitted(trial, whole.packed(whole.context_rows(6 * 168)), **options)
    rows = np.arange(6 * 168, 8 * 168, 24)[:, None] + np.arange(-168, 24)
    labels = replace(whole.labels, ids=[])
    days = pg.Sequences(whole.y[0, rows], whole.t[0, rows], labels=labels)
    found, truth = result.predict(days, context=168, only_future=True), days.y[:, 168:]
    return row | {
        "mape": 100 * abs(np.median(found.samples, 0) / truth - 1).mean(),
        "last_week_mape": 100 * abs(days.y[:, :24] / truth - 1).mean(),
        "coverage90": covered(found.samples, truth).mean(),
    }


def heaters(trial: Trial) -> Row:
    """A free run over the second experiment, after its first five rows."""
    result, row = fitted(trial, pg.read(trial.data / "tclab/tclab_a.csv", inputs="Q1,Q2"))
    scores = result.evaluate(trial.data / "tclab/tclab_b.csv", context=5)
    for name, own in scores["by_channel"].items():
        row |= {f"{name}_{key}": own[key] for key in ("crps", "coverage90")}
    return row | {"mse": scores["mse"], "arx_mse": scores["trivial"]["autoregression"]["mse"]}


def battery(trial: Trial, alone: bool) -> Row:
    """B0005's band up to cycle 300, from 70 cycles: alone, or after three other cells."""
    table = pd.read_csv(trial.data / "battery/battery_nasa.csv")
    own, read = table[table.cell == "B0005"], partial(pg.read, time="cycle", sequence="cell")
    result, row = fitted(trial, read(own[:70] if alone else table[table.cell != "B0005"]))
    found = result.predict(read(own[:70]), until=300, only_future=True)
    low, high = found.quantile([0.05, 0.95])
    inside = covered(found.samples[:, 0, : len(own) - 70, 0], own.capacity[70:].to_numpy())
    return row | {"lowest": low.min(), "highest": high.max(), "coverage90": inside.mean()}


def lasting(rng: Generator, share: float) -> np.ndarray:
    return signal.lfilter([1], [1, -share], rng.normal(size=ROWS)) * (1 - share**2) ** 0.5


def linear(order: int, noise: float, rng: Generator) -> np.ndarray:
    pairs = rng.uniform(0.9, 0.995, order // 2) * np.exp(1j * rng.uniform(0.1, 1.2, order // 2))
    y = signal.lfilter([1], np.poly([*pairs, *pairs.conj()]).real, rng.normal(size=2 * ROWS))[ROWS:]
    return y + noise * y.std() * rng.normal(size=ROWS)


def shifts(rng: Generator) -> np.ndarray:
    return (5 * rng.normal(size=ROWS) * (rng.random(ROWS) < 0.012)).cumsum() + rng.normal(size=ROWS)


def jumping_swing(rng: Generator) -> np.ndarray:
    """A damped swing that noise keeps going, around a level that jumps now and then."""
    pole = rng.uniform(0.93, 0.98) * np.exp(1j * rng.uniform(0.3, 0.8))
    swing = signal.lfilter([1], np.poly([pole, pole.conj()]).real, rng.normal(size=ROWS))
    level = (4 * rng.normal(size=ROWS) * (rng.random(ROWS) < 0.012)).cumsum()
    return level + swing / swing.std() + 0.1 * rng.normal(size=ROWS)


def spikes(rng: Generator) -> np.ndarray:
    wild = 12 * rng.normal(size=ROWS) * (rng.random(ROWS) < 0.015)
    return np.sin(T / rng.uniform(2, 5)) + 0.3 * lasting(rng, 0.5) + wild


DESIGNED: dict[str, tuple[Callable[[Generator], np.ndarray], int | None]] = {
    "walk": (lambda rng: (0.1 + rng.normal(size=ROWS)).cumsum() + rng.normal(size=ROWS), None),
    "shifts": (shifts, None),
    "spikes": (spikes, None),
    "sharp-season": (lambda rng: 3 * rng.normal(size=24)[T % 24] + lasting(rng, 0.95), 24),
    "rare-counts": (lambda rng: rng.poisson(0.3 * np.exp(0.8 * lasting(rng, 0.9))), None),
    "linear-4": (partial(linear, 4, 0.001), None),
    "linear-6": (partial(linear, 6, 0.01), None),
    "linear-10": (partial(linear, 10, 0.001), None),
}
UNSEEN: dict[str, tuple[Callable[[Generator], np.ndarray], int | None]] = {
    "sales": (
        lambda rng: np.exp(
            0.003 * T + 0.3 * rng.normal(size=12)[T % 12] + 0.05 * lasting(rng, 0.8)
        ),
        12,
    ),
    "bending-trend": (
        lambda rng: (0.2 * lasting(rng, 0.98)).cumsum() + 0.5 * rng.normal(size=ROWS),
        None,
    ),
    "saturating": (lambda rng: 10 / (1 + np.exp((180 - T) / 60)) + 0.2 * lasting(rng, 0.6), None),
    "volatile": (
        lambda rng: signal.lfilter(
            [1], [1, -0.8], rng.normal(size=ROWS) * np.exp(0.7 * lasting(rng, 0.97))
        ),
        None,
    ),
    "drifting-season": (
        lambda rng: (
            (2 + 0.5 * lasting(rng, 0.995)) * np.sin(2 * np.pi * T / 7 + 0.5 * lasting(rng, 0.995))
            + 0.4 * rng.normal(size=ROWS)
        ),
        7,
    ),
    "jumping-swing": (jumping_swing, None),
}


def ets_crps(task: Task, whole: np.ndarray) -> float:
    """It is fitted to the training rows, and then follows all rows up to each origin."""
    from statsforecast.models import AutoETS

    model = AutoETS(task.period or 1).fit(task.train.y[0, :, 0])
    distances = []
    for t, truth in zip(
        task.test.t[:, task.context :], task.test.y[:, task.context :, 0], strict=True
    ):
        found = model.forward(whole[: int(t[0])], len(t), level=[90])
        spread = (found["hi-90"] - found["lo-90"]) / 3.29
        distances.append(gaussian_crps(found["mean"], spread**2, truth))
    return float(np.mean(distances) / task.train.y.std())


def differences_crps(task: Task) -> float:
    """Of an autoregression on the changes from row to row, by 200 simulated paths."""
    changes, rng = np.diff(task.train.y[0, :, 0]), np.random.default_rng(0)
    fitted = Autoregression.fitted(record(changes), task.context - 1)
    given, truth = np.split(task.test.y[..., 0], [task.context], 1)
    paths = np.tile((np.diff(given) - fitted.centre) / fitted.spread, (200, 1, 1))
    for _ in range(truth.shape[1]):
        mean = paths[..., -fitted.lags :] @ fitted.coefficients[:-1] + fitted.coefficients[-1]
        paths = np.dstack([paths, rng.normal(mean, np.sqrt(fitted.covariance))])
    ahead = paths[..., task.context - 1 :] * fitted.spread + fitted.centre
    return float(crps(given[:, -1:] + ahead.cumsum(-1), truth).mean() / task.train.y.std())


def generated(draw: Callable, period: int | None, number: int, trial: Trial) -> Row:
    """Half is trained on. At 30 origins, 48 rows are given and 12 forecast."""
    y = np.asarray(draw(np.random.default_rng([trial.seed, number])), float)
    task = split(record(y), 0.5, 48, 12, 30, period)
    result, row = fitted(trial, task.train, period=period)
    row |= scored(result, task)
    row["over_differences"] = row["crps"] / differences_crps(task)
    with suppress(ImportError):
        row["over_best"] = row["crps"] / min(ets_crps(task, y), autoregression_crps(task))
    return row


CASES: dict[str, Case] = {
    "demand": demand,
    "demand-periods": partial(demand, period=["24h", "7D"]),
    "heaters": heaters,
    "battery": partial(battery, alone=False),
    "battery-alone": partial(battery, alone=True),
}
for number, (name, kind) in enumerate((DESIGNED | UNSEEN).items()):
    CASES[name] = partial(generated, *kind, number)

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if "ratio" in (table := run(__doc__, CASES)):
        summarize(table.dropna(subset="ratio"))
