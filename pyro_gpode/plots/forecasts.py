"""Forecasts beside the data: bands for vectors, frames and an animation for images."""

import os
from pathlib import Path

import numpy as np
from matplotlib import dates
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from PIL import Image

from pyro_gpode.data.outputs import output_file
from pyro_gpode.errors import UsageError
from pyro_gpode.forecasting.forecast import Forecast
from pyro_gpode.forecasting.quantiles import quantiles
from pyro_gpode.plots.style import GIVEN, LATER, MODEL, TRUTH, literal, panels
from pyro_gpode.settings import names_in

MOST_CHANNELS, MOST_SEQUENCES = 6, 3


def forecast(
    found: Forecast, trained_span: float = np.inf, channels: str | list[str] | None = None
) -> Figure:
    """The first few sequences and channels. Frames later than `trained_span` are marked.

    Args:
        found: What `predict` or `simulate` returns.
        trained_span: The length of the training sequences, in the data's unit of time.
        channels: The names of those to draw. By default the first six.
    """
    known = found.data.labels.channels
    names = names_in(channels, known) or known[:MOST_CHANNELS]
    for name in sorted(set(names) - set(known)):
        raise UsageError(f"There is no channel {name!r}, only: {', '.join(known) or 'frames'}.")
    figure = _frames(found, trained_span) if found.data.is_images else _bands(found, names)
    notes = [f"The first {MOST_SEQUENCES} of {len(found.data)} sequences."]
    notes = notes if len(found.data) > MOST_SEQUENCES else []
    if len(names) < len(known):
        notes.append(f"{len(names)} of {len(known)} channels; --channels chooses which.")
    if notes:
        figure.supxlabel(" ".join(notes), fontsize="small", color="0.4")
    return figure


def animate(found: Forecast, path: str | os.PathLike[str]) -> None:
    """Write a GIF of the first few image sequences: truth, mean and spread, from the top.

    Args:
        found: What `predict` or `simulate` returns.
        path: The file to write.
    """
    shown = slice(0, 8), slice(0, 320)
    rows = [_rgb(array[shown]) for array in (found.data.y, found.mean, _spread(found))]
    frames = np.concatenate([np.concatenate(list(row), 2) for row in rows], 1)
    zoom = max(1, 84 // frames.shape[1] * 3, 84 // found.mean.shape[-2])
    pixels = (255 * frames).astype(np.uint8).repeat(zoom, 1).repeat(zoom, 2)
    images = [Image.fromarray(frame if found.mean.ndim == 5 else frame[..., 0]) for frame in pixels]
    with output_file(Path(path), found.data.labels) as file:
        images[0].save(file, "GIF", save_all=True, append_images=images[1:], duration=90, loop=0)


def _bands(found: Forecast, names: list[str]) -> Figure:
    data, labels = found.data, found.data.labels
    count = min(len(data), MOST_SEQUENCES)
    figure, axes = panels(len(names), count, 4 if count > 1 else 8, 1.9, sharex="col", sharey="row")
    for (place, n), axis in np.ndenumerate(axes):
        channel, real = labels.channels.index(names[place]), np.isfinite(data.t[n])
        t, y, given = labels.shown(data.t[n, real]), data.y[n, real, channel], found.given[n, real]
        levels = quantiles(found.samples[:, n, real, channel], [0.05, 0.25, 0.75, 0.95])
        if np.isinf(levels).any():  # a band that is open runs to the panel's edge
            shown = np.append(levels, y)[np.isfinite(np.append(levels, y))]
            levels = levels.clip(shown.min(), shown.max())
            axis.set_ylim(shown.min(), shown.max())
        axis.fill_between(
            t, levels[0], levels[3], color=MODEL, alpha=0.18, linewidth=0, label="90%"
        )
        axis.fill_between(t, levels[1], levels[2], color=MODEL, alpha=0.3, linewidth=0, label="50%")
        axis.plot(t, found.mean[n, real, channel], color=MODEL, linewidth=1.3, label="mean")
        for rows, colour, name in ((given, GIVEN, "given"), (~given, TRUTH, "not given")):
            axis.plot(
                t[rows],
                y[rows],
                ".",
                color=colour,
                markersize=4 if len(t) < 300 else 1.5,
                label=name,
            )
        if labels.dates:
            locator = axis.xaxis.get_major_locator()
            axis.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, tz=t.tz))
        axes[place, 0].set_ylabel(literal(names[place]))
        axes[-1, n].set_xlabel(literal(labels.time) + (f" ({t.tz})" if labels.timezone else ""))
        axes[0, n].set_title(
            literal(f"{labels.sequence or 'sequence'} {labels.ids[n]}") if len(data) > 1 else ""
        )
    figure.legend(
        *axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False
    )
    return figure


def _frames(found: Forecast, trained_span: float) -> Figure:
    count, (height, width) = min(len(found.data), MOST_SEQUENCES), found.mean.shape[-2:]
    figure, axes = panels(count, 1, 11, min(4, 0.5 + 1.9 * height / width))
    spread = _spread(found)
    for n, axis in enumerate(axes[:, 0]):
        t = found.t[n][np.isfinite(found.t[n])]
        kinds = np.where(found.given[n, : len(t)], 0, np.where(t - t[0] <= trained_span, 1, 2))
        given, within, later = (np.flatnonzero(kinds == kind) for kind in range(3))
        groups = [
            _some(given, 2),
            _some(within, 7 if len(later) else 14),
            _some(later[-max(16, len(within)) :], 7 if len(within) else 14),
        ]
        shown = np.concatenate(groups)
        strips = [
            np.concatenate(list(_rgb(array[n : n + 1, shown])[0]), 1)
            for array in (found.data.y, found.mean, spread)
        ]
        axis.imshow(
            np.concatenate(strips),
            extent=(0, len(shown), 3, 0),
            aspect=height / width,
            interpolation="nearest",
        )
        for left, group, colour in zip(
            np.cumsum([0, *map(len, groups)]), groups, (GIVEN, MODEL, LATER), strict=False
        ):
            axis.add_patch(
                Rectangle((left, -0.16), len(group), 0.13, color=colour, linewidth=0, clip_on=False)
            )
        axis.set_xticks(np.arange(len(shown)) + 0.5, [f"{time:.4g}" for time in t[shown]])
        axis.set_yticks([0.5, 1.5, 2.5], ["truth", "mean", "spread"])
        axis.tick_params(length=0)
    axes[-1, 0].set_xlabel(literal(found.data.labels.time))
    marks = {"given": GIVEN, "within the training length": MODEL, "later": LATER}
    figure.legend(
        handles=[Patch(color=c, label=name) for name, c in marks.items()],
        loc="outside upper center",
        ncols=3,
        frameon=False,
    )
    return figure


def _some(rows: np.ndarray, most: int) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, min(most, len(rows))).round().astype(int)]


def _spread(found: Forecast) -> np.ndarray:
    spread = found.std[:8]
    return spread / max(float(np.nanmax(spread)), 1e-6)


def _rgb(images: np.ndarray) -> np.ndarray:
    """`(sequence, time, height, width, 3)`, grey where the value is missing."""
    stack = images if images.ndim == 5 else images[:, :, None]
    return np.nan_to_num(
        np.moveaxis(stack[:, :, [0, 1, 2] if stack.shape[2] >= 3 else [0, 0, 0]], 2, -1), nan=0.5
    ).clip(0, 1)
