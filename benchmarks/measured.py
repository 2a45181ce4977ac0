"""Default settings on fifteen measured series, against a least-squares autoregression (ARX)."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import pyro_gpode as pg
from benchmarks.harness import Row, Trial, run, show
from benchmarks.tasks import TASKS, Task
from pyro_gpode.forecasting.baselines import Autoregression
from pyro_gpode.forecasting.metrics import covered, crps, gaussian_crps


def autoregression_crps(task: Task) -> float:
    test, ahead = task.test, slice(task.context, None)
    fitted = Autoregression.fitted(task.train, task.context)
    mean, variance = fitted.forecast(test, test.context_rows(task.context))
    distance = gaussian_crps(mean[:, ahead], variance[:, ahead], test.y[:, ahead])
    return float((distance / task.train.y.std((0, 1))).mean())


def scored(result: pg.Result, task: Task) -> Row:
    """The CRPS of 200 samples, with each channel divided by its training spread."""
    samples = result.predict(task.test, context=task.context).samples[:, :, task.context :]
    truth = task.test.y[:, task.context :]
    score = float((crps(samples, truth) / task.train.y.std((0, 1))).mean())
    ratio = score / autoregression_crps(task)
    return {"crps": score, "ratio": ratio, "coverage90": covered(samples, truth).mean()}


def measured(load: Callable[[Path], Task], trial: Trial) -> Row:
    task, started = load(trial.data), time.monotonic()
    result = trial.fit(task.train, period=task.period)
    seconds = time.monotonic() - started
    for weight, member in result.members:
        print(f"  {weight:.0%} {member.plan.reasons['model'].split(':')[0]}")
    return scored(result, task) | {"fit_seconds": seconds}


def summarize(table: pd.DataFrame) -> None:
    by_case = table.groupby("case").mean()
    overall = {
        "geometric_mean_ratio": np.exp(np.log(by_case.ratio).mean()),
        "worst_ratio": by_case.ratio.max(),
        "mean_coverage": by_case.coverage90.mean(),
        "least_coverage": by_case.coverage90.min(),
        "longest_fit_seconds": table.fit_seconds.max(),
    }
    show("all", overall)


if __name__ == "__main__":
    summarize(run(__doc__, {name: partial(measured, load) for name, load in TASKS.items()}))
