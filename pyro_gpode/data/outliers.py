"""Values that lie far off the path of their neighbours."""

from __future__ import annotations

import warnings

import numpy as np
from scipy.ndimage import median_filter

from pyro_gpode.data.sequences import Sequences

NEIGHBOURS = 5
"""A running median over so many rows passes over two wild values in a row."""

USUAL_CHANGE, WILD = 0.8, 4.0
"""A value is wild at so many times this quantile of the changes from row to row. For Gaussian
noise that is seven standard deviations."""

LEAST_ROWS = 12
MOST_NAMED, MOST_COMPARED = 5, 200

ALIKE, MOST_SLACK = 1.0, 3.0
"""In standard deviations of a channel. It may differ by the first, and as much as the others do.
The second limits the square of that."""


def wild_values(data: Sequences) -> np.ndarray:
    """A mask of `data.y`. No pixel is wild."""
    wild = np.zeros(data.y.shape, bool)
    for channel in range(len(data.labels.channels)):
        present = np.isfinite(data.y[..., channel])
        series = [y[kept] for y, kept in zip(data.y[..., channel], present, strict=True)]
        changes = abs(np.concatenate([np.diff(values) for values in series]))
        if len(changes) < LEAST_ROWS or not (usual := np.quantile(changes, USUAL_CHANGE)):
            continue
        for sequence, values in enumerate(series):
            if len(values) >= NEIGHBOURS:
                wild[sequence, present[sequence], channel] = _jumps(values) > WILD * usual
    return wild


def without_wild_values(data: Sequences) -> Sequences:
    """With each wild value replaced by the median of its neighbours, so that no row is lost."""
    if not (wild := wild_values(data)).any():
        return data
    y = data.y.copy()
    for sequence, channel in np.argwhere(wild.any(1)):
        values, present = y[sequence, :, channel], np.isfinite(y[sequence, :, channel])
        smooth = median_filter(values[present], NEIGHBOURS, mode="mirror")
        values[present] = np.where(wild[sequence, present, channel], smooth, values[present])
    return Sequences(y, data.t, data.u, data.labels)


def warn_of_wild_values(data: Sequences) -> None:
    places, labels = _unlike_similar_rows(data, np.argwhere(wild_values(data))), data.labels
    named = []
    for sequence, row, channel in places[:MOST_NAMED]:
        time = labels.shown(data.t[sequence, row : row + 1])[0]
        text = f"{labels.channels[channel]} = {data.y[sequence, row, channel]:g} at {labels.time} "
        text += str(time) if labels.dates else f"{time:.10g}"
        named.append(f"{text} in sequence {labels.ids[sequence]}" if len(data) > 1 else text)
    if named:
        warnings.warn(
            f"{len(places)} value(s) lie far from their neighbours, such as {'; '.join(named)}. If "
            "they are outliers, they spoil a Gaussian fit: use --likelihood student-t.",
            stacklevel=1,
        )


def _unlike_similar_rows(data: Sequences, places: np.ndarray) -> np.ndarray:
    """Those of the `(sequence, row, channel)` that no other channel accounts for. A sharp sensor
    jumps too, but it reads about the same in the row that is most alike in the other channels."""
    if data.y.shape[2] == 1 or not len(places):
        return places
    spreads = np.nanstd(data.y, (0, 1))
    rows = (data.y / np.where(spreads > 0, spreads, 1)).reshape(-1, len(spreads))
    is_unlike = np.ones(len(places), bool)
    for k, (sequence, row, channel) in enumerate(places[:MOST_COMPARED]):
        own = sequence * data.y.shape[1] + row
        squares = np.square(rows - rows[own])
        distances = np.delete(squares, channel, 1).sum(1)
        distances[own] = np.inf
        nearest = np.where(np.isnan(squares).any(1), np.inf, distances).argmin()
        is_alike = squares[nearest, channel] < ALIKE**2 + min(distances[nearest], MOST_SLACK)
        is_whole_row = (places[:, :2] == (sequence, row)).all(1).sum() > len(spreads) / 2
        is_unlike[k] = is_whole_row or nearest == own or not is_alike
    return places[is_unlike]


def _jumps(values: np.ndarray) -> np.ndarray:
    jumps = abs(values - median_filter(values, NEIGHBOURS, mode="mirror"))
    # At an end, a steep path is far from the median too, but lies where its neighbours point.
    for end, inward in ((0, 1), (-1, -1)):
        line = 2 * values[end + inward] - values[end + 2 * inward]
        slack = abs(values[end + inward] - values[end + 2 * inward])
        jumps[end] = min(jumps[end], abs(values[end] - line) - slack)
    return jumps
