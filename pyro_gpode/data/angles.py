"""Channels that are angles, and jump by a whole turn where they wrap."""

from __future__ import annotations

import numpy as np

from pyro_gpode.data.sequences import Sequences

Turns = tuple[tuple[int, float, float], ...]
"""For each such channel, its place, the least value of its range, and a whole turn."""

RANGES = (0.0, 360.0), (-180.0, 360.0), (0.0, 2 * np.pi), (-np.pi, 2 * np.pi)

ROUNDING = 2e-4
"""Of a turn. A value may lie so far outside its range."""

LIKE_THE_OTHERS, LONGEST_STEP = 1.5, 0.35
"""Less a turn, no jump is more than the first times the largest other step, and no step at all is
more than the second share of a turn."""


def turns_in(data: Sequences) -> Turns:
    """The channels that stay within one turn, and whose jumps are ordinary steps but for a turn."""
    found, rows = [], data.flat
    for channel, column in enumerate([] if data.is_images else rows.y.T):
        values, owners = column[np.isfinite(column)], rows.owners[np.isfinite(column)]
        steps = abs(np.diff(values))[np.diff(owners) == 0]
        for least, turn in RANGES:
            is_jump = steps > turn / 2
            is_inside = (abs(values - least - turn / 2) <= (0.5 + ROUNDING) * turn).all()
            if is_inside and is_jump.any() and is_jump.mean() < 0.5:
                usual, across = steps[~is_jump].max(), turn - steps[is_jump].min()
                if across <= LIKE_THE_OTHERS * usual and max(usual, across) <= LONGEST_STEP * turn:
                    found.append((channel, least, turn))
                    break
    return tuple(found)


def unwrapped(data: Sequences, turns: Turns) -> Sequences:
    if not turns:
        return data
    y = data.y.copy()
    for channel, _, turn in turns:
        for path in y[..., channel]:
            path[np.isfinite(path)] = np.unwrap(path[np.isfinite(path)], period=turn)
    return Sequences(y, data.t, data.u, data.labels)


def whole_turns(values: np.ndarray, turns: Turns) -> np.ndarray:
    """What has to be taken from `(..., channel)` to bring each angle into its range."""
    excess = np.zeros_like(values)
    for channel, least, turn in turns:
        excess[..., channel] = turn * np.floor((values[..., channel] - least) / turn)
    return excess
