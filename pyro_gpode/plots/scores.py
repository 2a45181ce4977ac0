"""Figures of training and of accuracy."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from pyro_gpode.forecasting.verdict import BASELINES
from pyro_gpode.plots.style import MODEL, literal, panels
from pyro_gpode.result import Result

_BASELINE_STYLES: dict[str, dict[str, Any]] = {
    "mean": {"color": "0.3", "linestyle": "--"},
    "last": {"color": "0.65", "linewidth": 0.8},
    "autoregression": {"color": "0.1", "linestyle": "-.", "linewidth": 1},
    "seasonal_naive": {"color": "0.45", "linestyle": ":"},
}


def elbo(result: Result) -> Figure:
    """The ELBO's three terms at each step, with their running medians."""
    figure, axes = panels(1, 3, 3.6, 2.6)
    names = "expected log-likelihood", "KL of the initial states", "KL of the field"
    for axis, name, values in zip(axes[0], names, result.history.numpy().T, strict=True):
        smooth = (
            pd.Series(values).rolling(len(values) // 40 + 1, min_periods=1, center=True).median()
        )
        axis.plot(values, color=MODEL, alpha=0.2, linewidth=0.5)
        axis.plot(smooth, color=MODEL)
        axis.set(title=name, xlabel="step")
        if (reach := smooth.max() - smooth.min()) > 0:
            axis.set_ylim(smooth.min() - 0.2 * reach, smooth.max() + 0.2 * reach)
    return figure


def comparison(table: pd.DataFrame) -> Figure:
    """What `pg.compare` returns. Bars reach two standard errors to each side."""
    titles = {
        "behind": "log-likelihood behind the best",
        "mse": "mean squared error",
        "crps": "CRPS",
        "coverage90": "inside the 90% interval",
        "seconds": "seconds to fit",
    }
    figure, axes = panels(1, len(titles), 2.7, 0.8 + 0.35 * len(table), sharey=True)
    places = -np.arange(len(table))
    for axis, (key, title) in zip(axes[0], titles.items(), strict=True):
        bars = 2 * table[f"{key}_se"] if f"{key}_se" in table else None
        axis.errorbar(table[key], places, xerr=bars, fmt="o", color=MODEL)
        axis.set_title(title, fontsize=10)
        axis.grid(axis="y", color="0.92")
    axes[0, 0].set_yticks(places, [literal(str(name)) for name in table.index])
    axes[0, 3].axvline(0.9, color=MODEL, alpha=0.25, linewidth=5)
    return figure


def horizon(runs: dict[str, dict[str, Any]]) -> Figure:
    """Each named `evaluate(by_horizon=True)`, beside the first one's baselines."""
    figure, ((axis,),) = panels(1, 1, 6.5, 3.4)
    first = next(iter(runs.values()))["mse_by_horizon"]
    curves: list[tuple[str, list[float], dict[str, Any]]] = [
        (literal(name), scores["mse_by_horizon"]["model"], {}) for name, scores in runs.items()
    ]
    curves += [
        (BASELINES[k], first[k], style) for k, style in _BASELINE_STYLES.items() if k in first
    ]
    lines = [
        axis.plot(np.arange(len(errors)) + 1, errors, marker="." * (len(errors) < 20), **style)[0]
        for _, errors, style in curves
    ]
    axis.set(xlabel="rows after the context", ylabel="mean squared error", ylim=(0, None))
    figure.legend(lines, [name for name, _, _ in curves], loc="outside right upper", frameon=False)
    return figure


def backtest(scores: dict[str, Any]) -> Figure:
    """What `Result.backtest` returns, by horizon: the error, and the coverage of 90% intervals."""
    titles = {"mse": "mean squared error"}
    if "crps" in scores:
        titles = {"crps": "CRPS", "coverage90": "share inside the 90% interval"}
    figure, axes = panels(1, len(titles), 5, 3.4)
    for axis, (key, title) in zip(axes[0], titles.items(), strict=True):
        for name, curve in scores[f"{key}_by_horizon"].items():
            style = _BASELINE_STYLES.get(name, {"color": MODEL, "linewidth": 2})
            marker = "." if len(curve) < 20 else ""
            axis.plot(
                np.arange(len(curve)) + 1,
                curve,
                marker=marker,
                label=BASELINES.get(name, name),
                **style,
            )
        axis.set(xlabel="rows ahead", ylabel=title, ylim=(0, None))
    if "crps" in scores:
        axes[0, 1].axhline(0.9, color=MODEL, alpha=0.25, linewidth=5)
        axes[0, 1].set_ylim(0, 1.03)
    figure.legend(
        *axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False
    )
    return figure
