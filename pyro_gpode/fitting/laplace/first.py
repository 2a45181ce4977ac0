"""Where a search begins."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from pyro_gpode.data.smoothing import Smoother
from pyro_gpode.fitting.laplace.bases import Monomials
from pyro_gpode.fitting.laplace.noise import Noise
from pyro_gpode.fitting.laplace.point import Point
from pyro_gpode.fitting.laplace.prior import Prior, TermPrior
from pyro_gpode.fitting.laplace.timeline import Timeline
from pyro_gpode.kernels.linear import linear_factors, polynomial_factors

Array = np.ndarray

ROWS_AT_ONCE = 2000

EFFECT_ROUNDS, RIDGE = 12, 1e-4


@dataclass(frozen=True)
class FromSlopes:
    """The smoothed channels are the state, at order 2 with their slopes. The field begins at 0."""

    noise: Noise
    bandwidth: float
    order: int
    lift: Array | None = None
    """`(2 * channel, state)`: with further states, all of them from the channels and slopes."""

    def path(self, timeline: Timeline) -> Array:
        t, y = timeline.series.t, timeline.series.y
        smoother, rows = Smoother(t, y, self.bandwidth), np.argwhere(np.isfinite(y).any(-1))
        parts = self.order if self.lift is None else 2
        states = np.full((*t.shape, parts * y.shape[2]), np.nan)
        for some in np.array_split(rows, len(rows) // ROWS_AT_ONCE + 1):
            states[*some.T] = np.hstack([*smoother.at(some[:, 0], some[:, 1])[:parts]])
        path = timeline.interpolated(np.where(np.tile(np.isfinite(y), parts), states, np.nan))
        if self.lift is not None:
            return _filled(path @ self.lift, timeline, np.flatnonzero(~self.lift.any(0)))
        if count := timeline.series.effects:
            path[:, -count:] = effects = _first_effects(timeline, path)
            if self.order == 2:
                clock = np.cumsum(timeline.steps) - timeline.steps
                elapsed = clock - clock[timeline.is_first][timeline.is_first.cumsum() - 1]
                path[:, y.shape[2] - count : y.shape[2]] = effects * elapsed[:, None]
        return path


@dataclass(frozen=True)
class FromLinear:
    """A linear system that fits already: the channels, and then a chain of hidden states."""

    noise: Noise
    affine: Array
    """`(state, argument + 1)`, with the constant last."""
    is_chain: bool = True
    """False if a hidden state does nothing. The rate that would define it is then the system's own,
    and holding that as it begins would leave it with no uncertainty."""

    @property
    def basis(self) -> Monomials:
        return Monomials(linear_factors(self.affine.shape[1] - 1))

    def path(self, timeline: Timeline) -> Array:
        size, nothing = len(self.affine), 0 * self.affine
        prior = Prior((TermPrior(self.basis, nothing, nothing),), self.affine)
        timeline = Timeline.from_series(replace(timeline.series, targets=None))
        anywhere = np.zeros((len(timeline.steps), size))
        return Point.around_path(timeline, prior, np.zeros(0), self.noise, anywhere).smoothed.path


@dataclass(frozen=True)
class FromPaths:
    """A fit without process noise, with what it found of the program's unknowns."""

    noise: Noise
    rows: Array
    """`(sequence, time, value)`: each sequence's own sites, and then its state."""
    others: Array
    spreads: Array

    def path(self, timeline: Timeline) -> Array:
        assert timeline.series.places is not None
        return timeline.interpolated(self.rows[*np.moveaxis(timeline.series.places, -1, 0)])


Guess = FromSlopes | FromLinear | FromPaths


def _filled(path: Array, timeline: Timeline, spare: Array) -> Array:
    """At 0, nothing would tell a state what to stand for. It begins as the one before it, delayed
    by a radian."""
    nodes, first = np.arange(len(path)), np.flatnonzero(timeline.is_first)[timeline.owners]
    earlier = np.maximum(nodes - round(1 / timeline.steps.mean()), first)
    for state in spare:
        path[:, state] = path[earlier, state - 1]
    return path


def _first_effects(timeline: Timeline, path: Array) -> Array:
    """`(node, effect)`. At effects of 0 nothing would tell the search which way to part them.

    So the rates are regressed on monomials, and on quadratic ones times each sequence's effects,
    by alternating least squares. That begins along the main ways in which sequences miss the fit.
    """
    series, nodes = timeline.series, timeline.row_nodes
    count, rows = series.effects, (np.diff(series.t) > 0) & np.isfinite(series.y[:, 1:]).any(-1)
    owners, before, after = rows.nonzero()[0], path[nodes[:, :-1][rows]], path[nodes[:, 1:][rows]]
    rates = ((after - before) / np.diff(series.t)[rows][:, None])[:, -series.channels : -count]
    unseen = [*(k for k in series.unseen if k < path.shape[1]), *range(-count, 0)]
    x = np.delete((before + after) / 2, unseen, 1)
    basis = Monomials(polynomial_factors(x.shape[1]))
    shared = basis.at(x).values
    varying, by_owner = shared[:, basis.degrees < 3], np.eye(len(nodes))[:, owners]

    def regressed(design: Array) -> Array:
        ridge = RIDGE * len(design) * np.eye(design.shape[1])
        return np.linalg.solve(design.T @ design + ridge, design.T @ rates)

    residuals = (varying[:, :, None] * (rates - shared @ regressed(shared))[:, None]).reshape(
        len(x), -1
    )
    effects = np.linalg.svd(by_owner @ residuals, full_matrices=False)[0][:, :count]
    effects = np.pad(effects, [(0, 0), (0, count - effects.shape[1])])
    for _ in range(EFFECT_ROUNDS):
        effects = (effects - effects.mean(0)) / effects.std(0).clip(1e-9)
        crossed = (effects[owners, :, None] * varying[:, None]).reshape(len(x), -1)
        common, own = np.split(regressed(np.hstack([shared, crossed])), [shared.shape[1]])
        slopes = (varying @ own.reshape(count, varying.shape[1], -1)).swapaxes(0, 1)
        left = rates - shared @ common
        noise = np.mean((left - crossed @ own) ** 2) + 1e-12
        gram = np.tensordot(by_owner, slopes @ slopes.mT, 1) + noise * np.eye(count)
        effects = np.linalg.solve(gram, np.tensordot(by_owner, slopes @ left[..., None], 1))[..., 0]
    return effects[timeline.is_first.cumsum() - 1]
