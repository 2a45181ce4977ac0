"""A track with its bands, over a frame and against time."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pyro_gpode.data.sequences import Sequences
from pyro_gpode.plots.style import GIVEN, LATER, MODEL, literal

EXPOSURES = 4
"""So many frames are laid over each other."""


def track(table: pd.DataFrame, film: Sequences) -> Figure:
    """The track of each object in the first sequence.

    Args:
        table: What `result.track(film)` returns.
        film: The frames to draw it on.
    """
    labels = film.labels
    if len(film) > 1:
        table = table[table.iloc[:, 0] == table.iloc[0, 0]]
    names = ["x", "y"] if "object" in table else ["angle"]
    figure = Figure(figsize=(10, 3.8), dpi=150, layout="constrained")
    axes = figure.subplot_mosaic([["frame", name] for name in names], width_ratios=[1, 1.8])
    _draw_frames(axes["frame"], film)
    objects = [rows for _, rows in table.groupby("object")] if "object" in table else [table]
    for rows, colour in zip(objects, (MODEL, LATER, GIVEN), strict=False):
        t = rows[labels.time]
        for name in names:
            low, high = rows[f"{name}_q05"], rows[f"{name}_q95"]
            axes[name].fill_between(t, low, high, color=colour, alpha=0.25, linewidth=0)
            axes[name].plot(t, rows[f"{name}_mean"], color=colour, linewidth=1)
            axes[name].set_ylabel(f"{name}, with 90% band")
        if "object" in table:
            seen, unseen = rows[rows.seen], rows[~rows.seen]
            bars = [abs(unseen[[f"{k}_q05", f"{k}_q95"]].T - unseen[f"{k}_mean"]) for k in "yx"]
            axes["frame"].errorbar(
                unseen.x_mean, unseen.y_mean, bars[0], bars[1], fmt="none", ecolor=colour, alpha=0.3
            )
            axes["frame"].plot(seen.x_mean, seen.y_mean, ".", color=colour, markersize=2)
            for name in names:
                axes[name].plot(seen[labels.time], seen[f"{name}_mean"], "k.", markersize=2)
    axes[names[-1]].set_xlabel(literal(labels.time))
    return figure


def _draw_frames(axis: Axes, film: Sequences) -> None:
    frames = np.nan_to_num(film.y[0, film.observed[0]])
    frames = frames.mean(1) if frames.ndim == 4 else frames
    background = np.median(frames, 0)
    changes = frames[np.linspace(0, len(frames) - 1, EXPOSURES).astype(int)] - background
    strongest = np.take_along_axis(changes, abs(changes).argmax(0)[None], 0)[0]
    width, height = film.labels.frame_size or background.shape[::-1]
    axis.imshow(background + strongest, "gray", extent=(-0.5, width - 0.5, height - 0.5, -0.5))
