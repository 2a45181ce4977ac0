"""The unknown noise of the measurements and of the system, as one vector with a Gaussian prior."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.special import log_ndtr

from pyro_gpode.data.scaling import COUNT_SHIFT
from pyro_gpode.fitting.laplace.timeline import Timeline
from pyro_gpode.models.noise_sites import PRIOR_SPREAD, USUAL
from pyro_gpode.solvers.updates import FREEDOM

Array = np.ndarray

MIXING_SPREAD = 10.0

LEAST = 1e-4
"""No standard deviation falls below this, so that data without noise leaves covariances regular."""

LIMIT_REACH = -100.0, 4.0
"""In spreads: how far under a limit a value counts as lying. Beyond, the formulas lose digits."""

GROWING_SHARES = np.array([0.5, 0.8, 0.95, 0.99, 0.999])
"""Those that are tried, of a channel's mean variance."""


class Measured(NamedTuple):
    """Gaussian measurements that stand in for the real ones, near their present locations."""

    nodes: Array
    channels: Array
    rows: Array
    """`(measurement, state)`: each sees its row times the state."""
    values: Array
    variances: Array
    slopes: Array
    """`(measurement, parameter)`, of the variances."""
    correction: float
    """The real log-likelihood less theirs."""


class FoundJumps(NamedTuple):
    """Rare shocks, beside the steady process noise."""

    nodes: Array
    """At which the state is taken to have jumped, just before it is measured."""
    covariance: Array
    """`(state, state)`, of one jump."""
    rate: float
    log_prior: float
    """Of their being at those nodes."""


@dataclass(frozen=True)
class Sensors:
    """What is known of the measurements beforehand."""

    family: str
    groups: Array
    """`(channel,)`: the number of each one's level of noise."""
    zeros: Array | None = None
    """`(channel,)`: where the user's 0 lies, if noise may grow with the distance from it."""
    counts: tuple[Array, Array] | None = None
    """For counts, the offset and scale of the logarithms that the values are."""


@dataclass(frozen=True)
class Noise:
    """A measurement has the variance `steady^2 + (growing * level)^2`. The system's noise has the
    root `(1 + mixing) process_noise`, where `mixing` is strictly lower triangular."""

    sensors: Sensors
    values: Array
    """The logarithms of `steady`, `growing` and `process_noise`, the entries of `mixing`, and then
    the free values of the program's own spreads."""
    free: Array
    """Which of them are unknown. Others stay, and a noise that is absent stays at `LEAST`."""
    outputs: int

    @classmethod
    def from_guesses(cls, sensors: Sensors, steady: Array, root: Array, mixes: bool) -> Noise:
        """From guesses of each channel's noise, and of a lower triangular root of the system's."""
        groups, outputs = sensors.groups, len(root)
        levels = np.bincount(groups, steady) / np.bincount(groups)
        # A column with nearly no diagonal would need a huge mixing.
        padded = root @ root.T + np.diag(1e-6 * np.square(root).sum(1) + LEAST**2)
        lower = np.linalg.cholesky(padded)
        spreads = np.concatenate([levels, 0 * levels, lower.diagonal()]).clip(LEAST)
        mixing = (lower / lower.diagonal())[np.tril_indices(outputs, -1)]
        free = np.repeat(
            [sensors.family != "poisson", False, True, mixes],
            [len(levels), len(levels), outputs, len(mixing)],
        )
        return cls(sensors, np.concatenate([np.log(spreads), mixing]), free, outputs)

    @cached_property
    def places(self) -> tuple[slice, ...]:
        """Of `steady`, `growing`, `process_noise`, `mixing` and the program's own."""
        levels = int(self.sensors.groups.max()) + 1
        ends = np.cumsum([0, levels, levels, self.outputs, math.comb(self.outputs, 2)]).tolist()
        return tuple(map(slice, ends, [*ends[1:], len(self.values)]))

    @property
    def is_logarithm(self) -> Array:
        return np.arange(len(self.values)) < self.places[3].start

    @property
    def drives(self) -> bool:
        """Whether the system has noise of its own."""
        return bool(self.free[self.places[2]].any())

    @property
    def mixing(self) -> Array:
        """With its unit diagonal."""
        matrix = np.eye(self.outputs)
        matrix[np.tril_indices(self.outputs, -1)] = self.values[self.places[3]]
        return matrix

    @property
    def prior(self) -> tuple[Array, Array]:
        """Each value's mean and spread."""
        spreads = np.where(self.is_logarithm, PRIOR_SPREAD, 1.0)
        spreads[self.places[3]] = MIXING_SPREAD
        return self.is_logarithm * math.log(USUAL), spreads

    @property
    def log_prior(self) -> float:
        """Without its constant."""
        centre, spread = self.prior
        return -float(np.square((self.values - centre) / spread)[self.free].sum()) / 2

    def moved(self, step: Array) -> Noise:
        values = self.values + step
        return replace(
            self, values=np.where(self.is_logarithm, values.clip(math.log(LEAST)), values)
        )

    def with_process_noise(self, process_noise: Array, like: Noise | None = None) -> Noise:
        """With independent process noise of these sizes, which stay unless `like` fits them."""
        values, free = self.values.copy(), self.free.copy()
        own = slice(self.places[2].start, self.places[3].stop)
        values[self.places[2]], values[self.places[3]] = np.log(process_noise.clip(LEAST)), 0
        free[own] = False if like is None else like.free[like.places[2].start : like.places[3].stop]
        return replace(self, values=values, free=free)

    def symmetric(self, flips: Array) -> Noise:
        """With independent process noise for outputs that do not change sign together."""
        rows, columns = np.tril_indices(self.outputs, -1)
        values, free = self.values.copy(), self.free.copy()
        are_alike = (flips[:, rows] == flips[:, columns]).all(0)
        values[self.places[3]] *= are_alike
        free[self.places[3]] &= are_alike
        return replace(self, values=values, free=free)

    def for_program(self, steady: Array | None, is_unknown: bool, own: int) -> Noise:
        """With so many values of the program's own. With `steady`, the program says how values are
        measured, and the likelihood's levels begin there."""
        values, free, sensors = self.values, self.free, self.sensors
        if steady is not None:
            sensors, system = Sensors("written", np.arange(len(steady))), self.places[2].start
            levels = np.log(np.append(steady, 0 * steady).clip(LEAST))
            values = np.append(levels, values[system:])
            free = np.append(np.repeat([is_unknown, False], len(steady)), free[system:])
        return Noise(
            sensors,
            np.append(values, np.zeros(own)),
            np.append(free, np.ones(own, bool)),
            self.outputs,
        )

    def process(self, size: int) -> tuple[Array, Array]:
        """A root of the covariance that a unit of time adds to the state, `(state, output)`, and
        its slope in each of the values."""
        process_noise, still = np.exp(self.values[self.places[2]]), size - self.outputs
        root = np.vstack([np.zeros((still, self.outputs)), self.mixing * process_noise])
        slopes = np.zeros((len(self.values), *root.shape))
        slopes[self.places[2]] = root * np.eye(self.outputs)[:, None]
        rows, columns = np.tril_indices(self.outputs, -1)
        slopes[self.places[3].start + np.arange(len(rows)), still + rows, columns] = process_noise[
            columns
        ]
        return root, slopes

    @property
    def process_noise(self) -> Array:
        """`(output,)`: the spread that a unit of time adds to each."""
        return np.linalg.norm(self.process(self.outputs)[0], axis=1)

    def measured(
        self, timeline: Timeline, picks: Array, locations: Array, location_variances: Array
    ) -> Measured:
        """Of channels that are coordinates of the state, which `picks`, `(channel, state)`, marks.
        `locations` and `location_variances` are the smoothed moments of what each value sees.
        For one under a limit they are those given all other values."""
        sensors, y = self.sensors, timeline.values
        measured = partial(Measured, timeline.nodes, timeline.channels, picks[timeline.channels])
        slopes, rows = np.zeros((len(y), len(self.values))), np.arange(len(y))
        if sensors.counts is not None:
            offset, scale = (part[timeline.channels] for part in sensors.counts)
            y = np.round(np.exp(offset + scale * y) - COUNT_SHIFT)
            rate = np.exp((offset + scale * locations).clip(-30, 30))
            variances = 1 / (np.maximum(rate, y / 3) * scale**2)  # a far guess takes short steps
            residuals = (y - rate) * scale * variances
            real = stats.poisson.logpmf(y, rate)
            return measured(
                locations + residuals, variances, slopes, excess(real, residuals, variances)
            )
        groups, levels = sensors.groups[timeline.channels], self.places[1].start
        slopes[rows, groups] = np.exp(2 * self.values[groups])
        if sensors.zeros is not None:
            squares = (locations - sensors.zeros[timeline.channels]) ** 2 + location_variances
            growing = np.exp(2 * self.values) * self.free
            slopes[rows, levels + groups] = growing[levels + groups] * squares
        variances = slopes.sum(1)
        is_zero, real, slopes = timeline.margins > 0, None, 2 * slopes
        y, residuals = y + timeline.margins, np.zeros(len(y))
        if sensors.family != "gaussian":
            residuals = np.where(
                is_zero, (locations - y).clip(0), np.sqrt((y - locations) ** 2 + location_variances)
            )
            real = stats.t.logpdf(residuals, FREEDOM, scale=np.sqrt(variances))
            widening = (FREEDOM + residuals**2 / variances) / (FREEDOM + 1)
            variances, slopes = widening * variances, widening[:, None] * slopes
        correction = (
            0.0 if real is None else excess(*(a[~is_zero] for a in (real, residuals, variances)))
        )
        if is_zero.any():
            given = (part[is_zero] for part in (y, locations, location_variances, variances))
            y[is_zero], variances[is_zero], of_zeros = _under_limits(*given)
            correction += of_zeros
        return measured(y, variances, slopes, correction)

    def growing_where(
        self, timeline: Timeline, residuals: Array, location_variances: Array, gain: float
    ) -> Noise:
        """With noise that grows in each channel where that adds so much to the log-likelihood.

        `residuals` are those of each value's prediction from all others, and `location_variances`
        are that prediction's variances.
        """
        if self.sensors.zeros is None:
            return self
        values, free, levels = self.values.copy(), self.free.copy(), self.places[1].start
        for channel in np.flatnonzero(~free[self.places[1]]):
            rows = timeline.channels == channel
            squares = (timeline.values - residuals - self.sensors.zeros[channel])[
                rows
            ] ** 2 + location_variances[rows]
            usual = squares.mean()
            shares = np.append(0, GROWING_SHARES)[:, None, None]
            sizes = np.exp(2 * values[channel] + np.linspace(-1, 2, 16))[:, None]
            variances = sizes * (1 - shares + shares * squares / usual) + location_variances[rows]
            scores = -(np.log(variances) + residuals[rows] ** 2 / variances).sum(-1) / 2
            if scores.max() > scores[0].max() + gain:
                best, size = np.unravel_index(scores.argmax(), scores.shape)
                share, variance = shares[best].item(), sizes[size].item()
                values[channel] = math.log((1 - share) * variance) / 2
                values[levels + channel] = math.log(share * variance / usual) / 2
                free[levels + channel] = True
        return replace(self, values=values, free=free).moved(0 * values)


def _under_limits(
    limits: Array, locations: Array, location_variances: Array, variances: Array
) -> tuple[Array, Array, float]:
    """The Gaussian values and variances that move a belief's moments as these facts would, as in
    expectation propagation (Minka, 2001), and their `excess`."""
    spreads = np.sqrt(location_variances + variances)
    z = ((limits - locations) / spreads).clip(*LIMIT_REACH)
    hazards = inverse_mills_ratio(z)
    totals, residuals = spreads**2 / (hazards * (z + hazards)), -spreads / (z + hazards)
    return (
        limits - z * spreads + residuals,
        totals - location_variances,
        excess(log_ndtr(z), residuals, totals),
    )


def inverse_mills_ratio(z: Array) -> Array:
    """How far below 0 a standard normal value lies on average, given that it is under `z`."""
    return np.exp(stats.norm.logpdf(z) - log_ndtr(z))


def excess(real: Array, residuals: Array, variances: Array) -> float:
    """Of the `real` log-likelihoods over those of Gaussian stand-ins."""
    return float((real + (np.log(2 * math.pi * variances) + residuals**2 / variances) / 2).sum())
