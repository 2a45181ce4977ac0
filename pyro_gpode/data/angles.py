"""Which channels are angles, and jump by a whole turn where they wrap.

Two explanations of a channel's large jumps are weighed by their evidence. As an angle, it took an
ordinary step across the end of its range. Otherwise it switches between a low and a high level now
and then, as the sales of a shop that closes do.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import betaln

from pyro_gpode.data.sequences import Sequences
from pyro_gpode.data.units import Angle

RANGES = (0.0, 360.0), (-180.0, 360.0), (0.0, 2 * np.pi), (-np.pi, 2 * np.pi)
"""Each is its least value and a whole turn."""

ROUNDING = 2e-4
"""Of a turn. A value may lie so far outside its range."""

AGAINST = math.log(1000)
"""The log odds against an angle, beforehand."""

MOST_SPREAD = 1 / 8
"""Of a turn. Steps that are less sure than this could as well have gone the other way round."""


def angles_in(data: Sequences, may_turn_starts: bool) -> tuple[Angle, ...]:
    """With `may_turn_starts`, each sequence is taken to begin within half a turn of the mean
    direction, so that 359 and 1 begin side by side. Otherwise it begins as it is written."""
    found, rows = [], data.flat
    for channel, column in enumerate(rows.y.T):
        values, owners = column[np.isfinite(column)], rows.owners[np.isfinite(column)]
        for least, turn in RANGES:
            is_inside = (abs(values - least - turn / 2) <= (0.5 + ROUNDING) * turn).all()
            if is_inside and _log_bayes_factor(values, owners, turn) > AGAINST:
                angle = Angle(channel, least, turn, least + turn / 2)
                mean = np.angle(np.exp(2j * np.pi * values / turn).mean()) * turn / (2 * np.pi)
                centre = float(angle.near(mean, values[0])) if may_turn_starts else angle.centre
                found.append(angle._replace(centre=centre))
                break
    return tuple(found)


def unwrapped(data: Sequences, angles: Sequence[Angle]) -> Sequences:
    """With each angle as a path without jumps. Its labels say so, and then it is left as it is."""
    if not angles or data.labels.angles:
        return data
    y = data.y.copy()
    for angle in angles:
        for path in y[..., angle.channel]:
            path[:] = angle.unwrapped(path)
    return Sequences(y, data.t, data.u, replace(data.labels, angles=tuple(angles)))


def wrapped(data: Sequences) -> Sequences:
    """The inverse of `unwrapped`."""
    y = data.y.copy()
    for angle in data.labels.angles:
        y[..., angle.channel] = angle.wrapped(y[..., angle.channel])
    return Sequences(y, data.t, data.u, replace(data.labels, angles=()))


def nearest(values: np.ndarray, others: np.ndarray, angles: Sequence[Angle]) -> np.ndarray:
    """`(..., channel)`, with each angle moved by whole turns next to the other, if there is one."""
    if not angles:
        return values
    values, others = (np.array(part) for part in np.broadcast_arrays(values, others))
    for angle in angles:
        own, other = values[..., angle.channel], others[..., angle.channel]
        values[..., angle.channel] = np.where(np.isnan(other), own, angle.near(own, other))
    return values


def _log_bayes_factor(values: np.ndarray, owners: np.ndarray, turn: float) -> float:
    """Of an angle against switches of level. Both predict a step from the last one and from the
    place on the circle. Switches also have to account for when they came and where they led."""
    goes_on = np.diff(owners) == 0
    steps = np.diff(values)[goes_on]
    is_jump, shortest = abs(steps) > turn / 2, (np.diff(values) + turn / 2) % turn - turn / 2
    phase, last = 2 * np.pi * values[:-1] / turn, np.append(0, shortest * goes_on)[:-1]
    design = np.column_stack([np.ones_like(last), last, np.sin(phase), np.cos(phase)])[goes_on]
    if not is_jump.any() or (~is_jump).sum() <= design.shape[1]:
        return -math.inf
    resolution, shortest = np.diff(np.unique(values)).min(), shortest[goes_on]
    as_angle, spread = _regression(design, shortest, resolution)
    if spread > MOST_SPREAD * turn:
        return -math.inf
    as_switches = _regression(design[~is_jump], shortest[~is_jump], resolution)[0]
    is_high = values[:-1][goes_on] > (values.min() + values.max()) / 2
    for side in (is_high, ~is_high):
        landings = values[1:][goes_on][side & is_jump]
        as_switches += betaln(1 + len(landings), 1 + side.sum() - len(landings))
        as_switches += _landing(landings, turn, resolution)
    return as_angle - as_switches


def _regression(design: np.ndarray, y: np.ndarray, resolution: float) -> tuple[float, float]:
    """The log evidence of least squares by Schwarz's criterion, and the residuals' spread."""
    count, size = design.shape
    squares = np.square(y - design @ np.linalg.lstsq(design, y)[0]).sum()
    # No rounded value is more than sure.
    variance = max(squares / (count - size), resolution**2 / (2 * math.pi))
    fit = count * math.log(2 * math.pi * variance) + squares / variance
    return -(fit + size * math.log(count)) / 2, math.sqrt(variance)


def _landing(values: np.ndarray, turn: float, resolution: float) -> float:
    """The log evidence of where switches led: anywhere in that half, to a level, or to just 0."""
    anywhere = -math.log(turn / 2)
    ways = [len(values) * anywhere]
    if len(values) > 2:
        ways.append(_regression(np.ones((len(values), 1)), values, resolution)[0] + anywhere / 2)
    if not values.any():
        ways.append(-len(values) * math.log(resolution))
    return max(ways)
