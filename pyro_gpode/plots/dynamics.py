"""Pictures of the state space: paths, the phase portrait, and the learned field."""

import numpy as np
from matplotlib.figure import Figure

from pyro_gpode.errors import UsageError
from pyro_gpode.forecasting.forecast import Forecast
from pyro_gpode.forecasting.quantiles import quantiles
from pyro_gpode.plots.style import GIVEN, LATER, MODEL, TRUTH, literal, panels
from pyro_gpode.result import Result

MOST_PANELS = 4


def latent(found: Forecast, trained_span: float = np.inf) -> Figure:
    """Mean paths in their principal components, over twice `trained_span`; or named states.

    Args:
        found: What `predict` or `simulate` returns.
        trained_span: The length of the training sequences, in the data's unit of time.
    """
    if found.state_names:
        return _named_states(found)
    since = found.t[:12] - found.t[:12, :1]
    paths = np.where(
        (since <= 2 * trained_span + found.data.spacing)[..., None],
        found.latent[:, :12].mean(0),
        np.nan,
    )
    points = paths[np.isfinite(paths[..., 0])]
    _, singular, axes = np.linalg.svd(points - points.mean(0), full_matrices=False)
    scores, shares = (
        (paths - points.mean(0)) @ axes.T,
        singular**2 / max(np.sum(singular**2), 1e-30),
    )
    names = [f"component {i + 1} ({share:.0%})" for i, share in enumerate(shares)]
    if len(names) == 1:
        scores, names = np.dstack([since, scores]), ["time", *names]
    figure, grid = panels(1, min(2, len(names) // 2), 4.2, 3.8)
    for k, axis in enumerate(grid[0]):
        for path, time in zip(scores[..., 2 * k : 2 * k + 2], since, strict=True):
            axis.plot(
                *path[time <= trained_span].T, color=MODEL, linewidth=1.2, label="training length"
            )
            axis.plot(*path[time >= trained_span].T, "--", color=LATER, linewidth=1, label="later")
            axis.plot(*path[0], "o", color=GIVEN, markersize=4, label="start")
        axis.set(xlabel=names[2 * k], ylabel=names[2 * k + 1])
    figure.legend(handles=grid[0, 0].lines[:3], loc="outside upper center", ncols=3, frameon=False)
    return figure


def _named_states(found: Forecast) -> Figure:
    data, names = found.data, found.state_names[:6]
    figure, axes = panels(len(names), min(len(data), 3), 4.5, 1.8, sharex="col", sharey="row")
    for (state, sequence), axis in np.ndenumerate(axes):
        real = np.isfinite(data.t[sequence])
        t, draws = data.labels.shown(data.t[sequence, real]), found.latent[:, sequence, real, state]
        axis.fill_between(t, *quantiles(draws, [0.05, 0.95]), color=MODEL, alpha=0.2, linewidth=0)
        axis.plot(t, draws.mean(0), color=MODEL)
        axes[state, 0].set_ylabel(literal(names[state]))
        axes[-1, sequence].set_xlabel(literal(data.labels.time))
    return figure


def phase(found: Forecast) -> Figure:
    """The first two channels against each other, or one channel against its rate of change.

    Args:
        found: What `predict` or `simulate` returns.
    """
    figure, ((axis,),) = panels(1, 1, 5, 4.2)
    names = [literal(name) for name in found.data.labels.channels]
    for n in range(min(len(found.data), 6)):
        mean, t = found.mean[n], found.t[n]
        if len(names) > 1:
            axis.plot(*found.data.y[n, :, :2].T, ".", color=TRUTH, markersize=3, label="data")
            axis.plot(*mean[:, :2].T, color=MODEL, label="mean")
        else:
            rate = np.diff(mean[:, 0]) / np.where(np.diff(t) > 0, np.diff(t), np.nan)
            axis.plot((mean[1:, 0] + mean[:-1, 0]) / 2, rate, color=MODEL, label="mean")
    axis.set(
        xlabel=names[0], ylabel=names[1] if len(names) > 1 else f"rate of change of {names[0]}"
    )
    axis.legend(handles=axis.lines[: min(2, len(names))], frameon=False)
    return figure


def missing_terms(result: Result, num_samples: int = 200) -> Figure:
    """What the GP adds to each rate of a mechanism, with its 90% band, beside the known rate.

    Each row is one rate, and each column one state, over the range that the data visits. The other
    states stay at their medians. A band that holds 0 throughout shows nothing to be missing.

    Args:
        result: A fit with physics and a GP.
        num_samples: The draws behind the band.
    """
    shares, names = result.residual_shares(), result.state_names
    rates = sorted((name for name in shares if shares[name]), key=shares.__getitem__)[::-1]
    if not rates:
        raise UsageError('This run has no GP beside its physics. Fit without prior="none".')
    paths = np.median(result.predict(result.data, num_samples=8).latent, 0)
    points = paths[np.isfinite(paths[..., 0])]
    figure, axes = panels(
        min(len(rates), MOST_PANELS), min(len(names), MOST_PANELS), 3.8, 2.8, sharex="col"
    )
    for column, column_axes in enumerate(axes.T):
        states = np.tile(np.median(points, 0), (41, 1))
        line = states[:, column] = np.linspace(points[:, column].min(), points[:, column].max(), 41)
        known = result.field(states, term="physics", num_samples=num_samples)
        added = result.field(states, num_samples=num_samples) - known
        for axis, name in zip(column_axes, rates, strict=False):
            rate = names.index(name)
            band = np.percentile(added[..., rate], [5, 95], axis=0)
            axis.axhline(0, color="0.7", linewidth=0.8)
            axis.plot(line, known[..., rate].mean(0), "--", color=TRUTH, label="the equations")
            axis.plot(line, added[..., rate].mean(0), color=MODEL, label="what the GP adds")
            axis.fill_between(line, *band, color=MODEL, alpha=0.2, linewidth=0)
            axis.set_ylabel(f"rate of {literal(name)}")
        column_axes[-1].set_xlabel(literal(names[column]))
    figure.legend(handles=axes[0, 0].lines[1:], loc="outside upper center", ncols=2, frameon=False)
    return figure


def field(result: Result, parts: bool = False, found: Forecast | None = None) -> Figure:
    """The mean field over the first two states, on its standard deviation.

    The other states stay at their means.

    Args:
        result: A fitted model.
        parts: Give each term of the prior a panel too.
        found: A forecast whose paths to draw.
    """
    found = found or result.predict(result.data[:6], num_samples=8)
    paths = np.median(found.latent, 0)
    points = paths[np.isfinite(paths[..., 0])]
    size = min(2, points.shape[1])
    margin = 0.3 * np.ptp(points, axis=0) + 0.1 * result.model.process.units.state.scale.numpy()
    lines = np.linspace(points.min(0) - margin, points.max(0) + margin, 33).T[:size]
    states = np.tile(points.mean(0), (*[33] * size, 1))
    states[..., :size] = np.stack(np.meshgrid(*lines), -1)
    terms = [term.name for term in result.model.process.terms] + ["physics"] * bool(
        result.plan.physics
    )
    shown = [None, *terms] if parts and len(terms) > 1 else [None]
    figure, axes = panels(1, len(shown), 5, 4)
    names = [literal(name) for name in result.state_names]
    for axis, term in zip(axes[0], shown, strict=True):
        rates = result.field(states, term=term, num_samples=48)[..., :size]
        axis.set(title=(term or "learned field").replace("_", "-"), xlabel=names[0])
        if size == 1:
            axis.fill_between(
                lines[0], *np.percentile(rates[..., 0], [5, 95], axis=0), color=MODEL, alpha=0.2
            )
            axis.plot(lines[0], rates.mean(0), color=MODEL)
            axis.set_ylabel("rate of change, with 90% band")
            continue
        shade = axis.contourf(*lines, np.sqrt(rates.var(0).mean(-1)), 12, cmap="Oranges")
        figure.colorbar(shade, label="standard deviation")
        axis.streamplot(
            *lines, *np.moveaxis(rates.mean(0), -1, 0), color="0.35", linewidth=0.6, density=0.9
        )
        axis.plot(paths[:12, :, 0].T, paths[:12, :, 1].T, color=MODEL, linewidth=1.2)
        axis.set(ylabel=names[1], xlim=lines[0, [0, -1]], ylim=lines[1, [0, -1]])
    return figure
