"""The phase portrait: flow, nullclines and equilibria, with shade where no data lies."""

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from pyro_gpode.analysis.space import Space
from pyro_gpode.plots.style import GIVEN, LATER, MODEL, TRUTH, literal, panels
from pyro_gpode.result import Result

SIDE, DRAWS, MARGIN = 45, 32, 0.3
SHADE = "#dbdbdb"


@torch.no_grad()
def portrait(result: Result, equilibria: pd.DataFrame | None = None) -> Figure:
    """The phase portrait over the first two coordinates.

    The others are at their expectation, and the inputs at their means.

    Args:
        result: A fitted model.
        equilibria: What `result.equilibria` returns, to mark them.
    """
    space, size = result._space, min(2, result.plan.latent_dim)
    table = result.equilibria() if equilibria is None else equilibria
    values = space.units.to_user(space.states)[:, :size]
    low, high = values.min(0), values.max(0)
    least = np.where(low > 0, low / 4, -np.inf)  # what is always positive may have a logarithm
    margin = MARGIN * (high - low).clip(1e-9)
    lines = np.linspace(np.maximum(low - margin, least), high + margin, SIDE).T
    grid = np.stack(np.meshgrid(*lines), -1).reshape(-1, size)
    leading = np.nan_to_num(
        space.units.to_model(np.pad(grid, [(0, 0), (0, len(space.names) - size)]))[:, :size]
    )
    states = space.given(space.paths[..., :size], leading).mean(1)
    rates = space.rates(states, space.inputs.mean(0, keepdim=True), DRAWS, 0)[..., :size]
    unknown = ~space.is_near(leading)

    figure, ((axis,),) = panels(1, 1, 7, 5)
    if size == 1:
        handles = _line(axis, space, lines[0], rates[..., 0], unknown)
    else:
        handles = _plane(axis, space, lines, rates.mean(0).T.reshape(2, SIDE, SIDE), unknown)
        handles += axis.plot(*values.T, ".", color=TRUTH, markersize=2, label="fitted states")
    axis.set(xlabel=literal(space.names[0]), xlim=lines[0, [0, -1]])
    places = np.pad(table[[f"{name}_mean" for name in space.names[:size]]], [(0, 0), (0, 2 - size)])
    for name, kind, face in (
        ("stable", table.stable >= 0.9, MODEL),
        ("unstable", table.stable <= 0.1, "white"),
        ("stability in doubt", (table.stable > 0.1) & (table.stable < 0.9), "0.6"),
    ):
        if kind.any():
            handles += axis.plot(*places[kind].T, "o", color=MODEL, mfc=face, ms=9, label=name)
    handles.append(Patch(label="no data near", facecolor=SHADE))
    figure.legend(handles=handles, loc="outside upper center", ncols=3, frameon=False)
    return figure


def _line(axis: Axes, space: Space, x: np.ndarray, rates: np.ndarray, unknown: np.ndarray) -> list:
    axis.fill_between(
        x, 0, 1, where=unknown.tolist(), transform=axis.get_xaxis_transform(), color=SHADE
    )
    axis.axhline(0, color=TRUTH, linewidth=0.6)
    low, high = np.percentile(rates, [5, 95], axis=0)
    axis.fill_between(x, low, high, color=MODEL, alpha=0.2, linewidth=0)
    axis.set_ylabel(f"rate of change of {literal(space.names[0])}")
    return axis.plot(x, rates.mean(0), color=MODEL, label="mean, with 90% band")


def _plane(
    axis: Axes, space: Space, lines: np.ndarray, rates: np.ndarray, unknown: np.ndarray
) -> list:
    axis.contourf(*lines, unknown.reshape(SIDE, SIDE), [0.5, 1.5], colors=SHADE)
    axis.streamplot(lines[0], lines[1], rates[0], rates[1], color="0.55", linewidth=0.6)
    handles = []
    for name, rate, colour in zip(space.names, rates, (GIVEN, LATER), strict=False):
        if rate.min() < 0 < rate.max():
            axis.contour(*lines, rate, [0], colors=colour, linewidths=1.6)
            handles.append(Line2D([], [], color=colour, label=f"steady {literal(name)}"))
    axis.set(ylabel=literal(space.names[1]), ylim=lines[1, [0, -1]])
    return handles
