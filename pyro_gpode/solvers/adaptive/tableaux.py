"""Two embedded Runge-Kutta pairs, and the rules of step-size control that both back ends share."""

from typing import NamedTuple

import numpy as np

NOISE_SHARE, TOLERANCES = 1e-3, (1e-8, 1e-4)
"""A step's error, relative to each state, is held to this share of the noise, within these bounds.
The errors of many steps add up, and are still to be far below the noise."""

OWN_FLOOR, COMMON_FLOOR = 1e-3, 1e-7
"""A state counts as at least this share of its own largest value so far, and of any state's."""

LEAST_SCALE = 1e-30
"""Below this, a state counts as 0. The far tail of a pulse is then not followed in tiny steps."""

ESCAPE = 1e8
"""Where the steps give out, a state has run away if its rate would carry it so far out."""

SAFETY, SHRINK, GROW = 0.9, 0.2, 5.0
"""A new step is this share of the one that would just do, and at least or at most these times the
last."""


class Tableau(NamedTuple):
    """Stage `i` is at `times[i]`, from the `weights` of the slopes so far. The last is the end."""

    weights: np.ndarray
    times: np.ndarray
    errors: np.ndarray
    """The weights that give the end less that of the embedded method."""
    exponent: float
    """The error grows as the step to the inverse of this."""

    @classmethod
    def of(cls, rows: list[list[float]], embedded: list[float], order: int) -> "Tableau":
        weights = np.array([row + [0] * (len(rows) - len(row)) for row in rows], float)
        return cls(weights, weights.sum(1), weights[-1] - embedded, 1 / (order + 1))


EXPLICIT = Tableau.of(
    [
        [],
        [1 / 5],
        [3 / 40, 9 / 40],
        [44 / 45, -56 / 15, 32 / 9],
        [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729],
        [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656],
        [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84],
    ],
    [5179 / 57600, 0, 7571 / 16695, 393 / 640, -92097 / 339200, 187 / 2100, 1 / 40],
    4,
)
"""Dormand and Prince (1980), of order 5."""

IMPLICIT = Tableau.of(
    [
        [1 / 4],
        [1 / 2, 1 / 4],
        [17 / 50, -1 / 25, 1 / 4],
        [371 / 1360, -137 / 2720, 15 / 544, 1 / 4],
        [25 / 24, -49 / 48, 125 / 16, -85 / 12, 1 / 4],
    ],
    [59 / 48, -17 / 96, 225 / 32, -85 / 12, 0],
    3,
)
"""The L-stable, singly diagonally implicit method of order 4 in Hairer and Wanner (1996)."""
