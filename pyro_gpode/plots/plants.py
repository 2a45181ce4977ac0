"""Figures for a control engineer: step responses, and a filter's residuals."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from pyro_gpode.analysis.linearization import LinearModel
from pyro_gpode.errors import UsageError
from pyro_gpode.plots.style import MODEL, literal, panels
from pyro_gpode.result import Result

TIME_CONSTANTS, POINTS = 5, 100
MOST_LAGS, MOST_CHANNELS = 40, 8


def step(linear: LinearModel, times: Any = None) -> Figure:
    """Each output's response to a unit step of each input: the median, and the 90% band.

    Args:
        linear: What `result.linearize` returns.
        times: Numbers, after the step. By default five of the slowest time constant.
    """
    if not linear.inputs:
        raise UsageError("This run has no inputs to step.")
    if times is None:
        slowest = 1 / abs(np.median(linear.poles[:, 0].real))
        times = np.linspace(0, TIME_CONSTANTS * slowest + linear.delay.max(), POINTS)
    low, median, high = np.quantile(linear.step(times), [0.05, 0.5, 0.95], axis=0)
    figure, axes = panels(len(linear.outputs), len(linear.inputs), 3.8, 2.3, sharex=True)
    for i, output in enumerate(linear.outputs):
        for k, name in enumerate(linear.inputs):
            axes[i, k].fill_between(
                times, low[:, i, k], high[:, i, k], color=MODEL, alpha=0.25, lw=0
            )
            axes[i, k].plot(times, median[:, i, k], color=MODEL)
            axes[i, k].set_title(literal(f"{output} after a unit step of {name}"), fontsize=10)
    figure.supxlabel("seconds" if linear.labels.dates else literal(linear.labels.time))
    return figure


def residuals(result: Result, data: Any = None) -> Figure:
    """Each channel's z-scores and their autocorrelation, with the bands that chance would fill.

    Args:
        result: A fitted model.
        data: As for `result.residuals`.
    """
    table = result.residuals(data)
    count = max(1, len(result.data.labels.channels))
    *keys, time = (table.iloc[:, k] for k in range(table.shape[1] - count))
    owners = table.groupby(keys).ngroup() if keys else np.zeros(len(table))
    if isinstance(time.dtype, pd.PeriodDtype):
        time = time.dt.to_timestamp()
    names = table.columns[-count:][:MOST_CHANNELS]
    figure, axes = panels(len(names), 2, 4.6, 2.1)
    for name, (left, right) in zip(names, axes, strict=True):
        z = table[name]
        lags = np.arange(1, max(2, min(MOST_LAGS, len(z) // 4)) + 1)
        products = [(z * z.groupby(owners).shift(lag)).mean() for lag in lags]
        left.plot(time, z, ".", color=MODEL, markersize=2)
        left.axhspan(-2, 2, color="0.9", zorder=0)
        left.set(ylabel=literal(name), xlabel=literal(str(time.name)))
        right.bar(lags, np.divide(products, (z**2).mean()), color=MODEL)
        right.axhspan(*np.array([-2, 2]) / max(z.count(), 1) ** 0.5, color="0.9", zorder=0)
        right.set(ylabel="autocorrelation", xlabel="lag, in rows")
    return figure
