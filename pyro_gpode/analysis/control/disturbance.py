"""A disturbance that lasts shows as a filter that errs the same way row after row.

If it goes on, so will the filter's corrections. Adding their effect to a forecast leaves a
controller with no steady offset (Pannocchia and Rawlings, 2003).
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from pyro_gpode.solvers.moments import Measurement, Sweep
from pyro_gpode.solvers.updates import FREEDOM

Array = np.ndarray

MEMORY = 30
"""In rows, of the running means."""

CHANCE = 2.5
"""Innovations count half if their running mean lies so many of its standard errors from 0."""

MOST_Z = 3.0
"""As a sign of a disturbance, an innovation counts as at most this. One that lasts still shows."""

MOST_ROWS_AHEAD = 1000


@dataclass(frozen=True)
class Disturbance:
    """Running means, in the model's units, with the last row's linear model."""

    z: Array | float = 0.0
    mean_innovation: Array | float = 0.0
    correction: Array | float = 0.0
    last: tuple[Array, Array, float] | None = None
    """The slope of the state in the one before, that of the channels in it, and the gap."""

    def after(
        self,
        sweep: Sweep,
        measurement: Measurement,
        innovations: Array,
        spreads: Array,
        gaps: Array,
    ) -> Disturbance:
        """The sweep begins one row before the `innovations`, `(row, channel)`."""
        moves = (sweep.mean - sweep.predicted_mean)[:, 0, 1:].cpu().numpy()
        is_sound = np.isfinite(moves).all((1, 2))
        if not (is_sound.any() and gaps[-1] > 0):
            return self
        z, mean_innovation, correction = self.z, self.mean_innovation, self.correction
        for new, spread, move in zip(innovations, spreads, moves[is_sound].mean(0), strict=True):
            share = np.isfinite(new) / MEMORY
            new = np.where(share > 0, new, 0)
            z = z + share * ((new / spread).clip(-MOST_Z, MOST_Z) - z)
            if measurement.family == "student-t":  # the weight that the filter has given it
                new = new * np.minimum(1, (FREEDOM + 1) / (FREEDOM + (new / spread) ** 2))
            mean_innovation = mean_innovation + share * (new - mean_innovation)
            correction = correction + (move - correction) / MEMORY
        transition = sweep.transition[:, 0, -1].cpu().numpy()[is_sound].mean(0)
        matrix = measurement.matrix[0, 0, -1].cpu().numpy()
        return Disturbance(z, mean_innovation, correction, (transition, matrix, float(gaps[-1])))

    def offsets(self, ahead: Array) -> Array | None:
        """`(time, channel)`, so long after the last row."""
        if self.last is None:
            return None
        transition, matrix, gap = self.last
        errors = np.abs(self.z).max() * math.sqrt(2 * MEMORY - 1)
        belief = 1 - 0.5 ** ((errors / CHANCE) ** 4)
        # The last row's correction is in the belief already.
        states = [np.zeros(len(transition)), np.zeros(len(transition))]
        for _ in range(min(math.ceil(ahead.max() / gap), MOST_ROWS_AHEAD) - 1):
            states.append(transition @ (states[-1] + self.correction))
        by_row = np.array(states) @ matrix.T + self.mean_innovation
        by_row[0] -= matrix @ self.correction
        rows = np.arange(len(by_row))
        return belief * np.transpose([np.interp(ahead / gap, rows, column) for column in by_row.T])
