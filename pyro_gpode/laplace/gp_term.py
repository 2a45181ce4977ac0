"""Add a GP to a fitted field, with the lengthscales and inducing points that the evidence wants."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pyro_gpode import kernels
from pyro_gpode.laplace.bases import Bumps
from pyro_gpode.laplace.newton import Mode, searched
from pyro_gpode.laplace.point import Point
from pyro_gpode.laplace.prior import Prior, Term
from pyro_gpode.laplace.trials import SHORT_SEARCH, better_of

Array = np.ndarray

SLIGHT = 0.5
"""A smaller gain of log evidence does not pay for another search."""

LENGTHSCALES = (0.5, 1.0, 2.0)
"""The first that are tried, in units of the root of the number of arguments."""

LONGER, SHORTER = 2.5, 1 / 1.6
"""The factors by which they then change."""

LONGEST_LENGTHSCALE, SHORTEST_LENGTHSCALE = 30.0, 0.15

UNSEEN_LENGTHSCALE = 1e6

LEAST_SHARE = 1e-4
"""Under other lengthscales, an output's variance starts from at least this share of its usual."""

DOUBTED_SHARES = 10.0 ** -np.arange(1, 8)
"""Of a rate's mean square: the variances at which a GP may stay that the data does not need."""

UNMINDED = 1.0
"""The loss of log evidence that such a GP may cause."""


@dataclass(frozen=True)
class WantedGP:
    kernel: kernels.StationaryKernel
    least_inducing: int
    most_inducing: int

    def term(self, point: Point, lengthscale: Array) -> Term:
        """`lengthscale` is of the arguments that the field sees."""
        x, seen = point.steps.arguments, lengthscale
        lengthscale = np.full(x.shape[1], UNSEEN_LENGTHSCALE)
        lengthscale[_seen(point)] = seen
        bumps = Bumps.covering(x, self.kernel, lengthscale, self.least_inducing, self.most_inducing)
        return Term.along(bumps, point.course, point.steps.path, point.noise.outputs)


def with_gp(mode: Mode, gp: WantedGP) -> Mode:
    point, size = mode.point, len(_seen(mode.point))
    lengthscales = [np.full(size, factor * math.sqrt(size)) for factor in LENGTHSCALES]
    if size > 1:  # a curve in one argument alone takes few inducing points, and may be sharp
        lengthscales += list(np.where(np.eye(size), LENGTHSCALES[0], LONGEST_LENGTHSCALE / 3))
    trials = [
        _Trial.of(point, point.prior.with_gp(gp.term(point, lengthscale)))
        for lengthscale in lengthscales
    ]
    best = max(trials, key=lambda trial: trial.log_evidence)
    if best.log_evidence < _Trial.of(point, point.prior).log_evidence + SLIGHT:
        return mode
    mode = best.search(point)
    for _ in range(2):
        mode = better_of(mode, partial(_with_better_lengthscales, mode, gp))
    return mode


def with_doubted_gp(mode: Mode, gp: WantedGP) -> Mode:
    """A GP that the evidence does not ask for stays at a variance that it does not mind, since
    the data cannot show that a law has no curve besides."""
    point, size = mode.point, len(_seen(mode.point))
    term = gp.term(point, np.full(size, LENGTHSCALES[-1] * math.sqrt(size)))
    without = _Trial.of(point, point.prior, rounds=0).log_evidence
    for share in DOUBTED_SHARES:
        doubted = replace(term, variances=share * term.usual, is_fixed=True)
        trial = _Trial.of(point, point.prior.with_gp(doubted), rounds=0)
        if trial.log_evidence > without - UNMINDED:
            return replace(trial.search(point), unseen_shocks=mode.unseen_shocks)
    return mode


@dataclass(frozen=True)
class _Trial:
    """Another prior, judged by the regression that holds around a point."""

    prior: Prior
    features: Array
    weights: Array
    """Those that come closest to the present field, so that damped steps can go on from it."""
    log_evidence: float

    @classmethod
    def of(cls, point: Point, prior: Prior, rounds: int = 3) -> _Trial:
        features = np.dstack([point.steps.features_of(basis) for basis in prior.bases])
        design = point.design_of(features, prior)
        information, present = design.T @ design, (point.design @ point.weights) @ design
        prior, evidence = prior.tuned(information, present + point.residuals @ design, rounds)
        weights = prior.spreads * prior.posterior(information, present)[0]
        return cls(prior, features, weights, evidence)

    def search(self, point: Point) -> Mode:
        change = self.features @ self.prior.shaped(self.weights).T
        change -= point.features @ point.prior.shaped(point.weights).T
        return searched(point.moved(self.prior, self.weights, change), SHORT_SEARCH)


def _with_better_lengthscales(mode: Mode, gp: WantedGP) -> Mode:
    """All together, and then one at a time."""
    point, size = mode.point, len(_seen(mode.point))
    best = first = _Trial.of(point, point.prior)
    for which in (np.ones(size), *np.eye(size)):
        longer = _stretched(point, best, gp, LONGER**which)
        best = _stretched(point, best, gp, SHORTER**which) if longer is best else longer
    return mode if best is first else best.search(point)


def _stretched(point: Point, best: _Trial, gp: WantedGP, factors: Array) -> _Trial:
    """With the lengthscales multiplied again and again, for as long as that gains."""
    bumps = best.prior.bases[-1]
    assert isinstance(bumps, Bumps)
    lengthscale = bumps.lengthscale[_seen(point)] * factors
    if lengthscale.max() > LONGEST_LENGTHSCALE or lengthscale.min() < SHORTEST_LENGTHSCALE:
        return best
    term = gp.term(point, lengthscale)
    earlier = np.maximum(best.prior.terms[-1].variances[:, :1], LEAST_SHARE * term.usual[:, :1])
    term = replace(term, variances=np.repeat(earlier, term.basis.size, 1))
    trial = _Trial.of(point, best.prior.with_gp(term))
    gains = trial.log_evidence > best.log_evidence + SLIGHT
    return _stretched(point, trial, gp, factors) if gains else best


def _seen(point: Point) -> Array:
    return np.delete(np.arange(point.steps.arguments.shape[1]), point.course.series.unseen)
