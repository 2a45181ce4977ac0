"""A GP's lengthscales and inducing points, as the evidence wants them, and whether it is needed."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pyro_gpode.fitting.laplace.bases import inducing_of
from pyro_gpode.fitting.laplace.newton import Mode, searched
from pyro_gpode.fitting.laplace.point import Point
from pyro_gpode.fitting.laplace.prior import MOST_SHARE, Prior, TermPrior, whitened
from pyro_gpode.fitting.laplace.timeline import Timeline
from pyro_gpode.fitting.laplace.trials import SHORT_SEARCH, better_of
from pyro_gpode.fitting.laplace.wanted import Asked

Array = np.ndarray

SLIGHT = 0.5
"""A smaller gain of log evidence does not pay for another search."""

LENGTHSCALES = (0.5, 1.0, 2.0)
"""The first that are tried, in units of the root of the number of arguments."""

LONGER, SHORTER = 2.5, 1 / 1.6
"""The factors by which they then change."""

FINER = 0.4

LONGEST_LENGTHSCALE, SHORTEST_LENGTHSCALE = 30.0, 0.15

UNSEEN_LENGTHSCALE = 1e6

LEAST_SHARE = 1e-4
"""Under other lengthscales, an output's variance starts from at least this share of its usual."""

FAINT_SHARES = 10.0 ** -np.arange(1, 8)
"""Of a rate's mean square: the variances at which a GP may stay that the data does not need."""

UNMINDED = 1.0
"""The loss of log evidence that such a GP may cause."""


def gp_along(
    asked: Asked,
    timeline: Timeline,
    path: Array,
    is_chain: bool,
    lengthscale: Array | None = None,
    share: float = 1.0,
) -> TermPrior:
    """`lengthscale` is of the arguments that the field sees. By default it is a middling one."""
    x, seen = np.hstack([path, timeline.inputs]), _seen(timeline, path)
    if lengthscale is None:
        lengthscale = np.full(len(seen), LENGTHSCALES[1] * math.sqrt(len(seen)))
        lengthscale = lengthscale if asked.lengthscale is None else asked.lengthscale
    of_all = np.full(x.shape[1], UNSEEN_LENGTHSCALE)
    of_all[seen] = lengthscale
    return TermPrior.from_asked(
        asked, asked.basis(x, of_all, share, timeline.series.knowledge), timeline, path, is_chain
    )


def with_gp(mode: Mode, gp: Asked) -> Mode:
    point, place = mode.point, len(mode.point.prior.terms)
    size = len(_seen(point.timeline, point.states))
    lengthscales = [np.full(size, factor * math.sqrt(size)) for factor in LENGTHSCALES]
    if size > 1:  # a curve in one argument alone takes few inducing points, and may be sharp
        lengthscales += list(np.where(np.eye(size), LENGTHSCALES[0], LONGEST_LENGTHSCALE / 3))
    trials = [
        _Trial.regressed(point, point.prior.with_term(place, _term(point, gp, lengthscale)))
        for lengthscale in lengthscales
    ]
    best = max(trials, key=lambda trial: trial.log_evidence)
    # Beside physics alone, process noise may hold so much that a trial at its level gains little.
    if place and best.log_evidence < _Trial.regressed(point, point.prior).log_evidence + SLIGHT:
        return mode
    return with_better_lengthscales(best.search(point), (gp,))


def with_better_lengthscales(mode: Mode, terms: tuple[Asked, ...]) -> Mode:
    """Of the GPs among these terms, unless they are fixed."""
    names = {asked.name for asked in terms if asked.is_gp and not asked.holds("lengthscale")}
    for place, term in 2 * list(enumerate(mode.point.prior.terms)):
        if term.asked.name in names:
            mode = better_of(mode, partial(_with_better_lengthscales, mode, place))
    return mode


def with_faint_gp(mode: Mode, gp: Asked) -> Mode:
    """A GP that the evidence does not ask for stays at a variance that it does not mind, since
    the data cannot show that a law has no curve besides."""
    point, place = mode.point, len(mode.point.prior.terms)
    size = len(_seen(point.timeline, point.states))
    term = _term(point, gp, np.full(size, LENGTHSCALES[-1] * math.sqrt(size)))
    without = _Trial.regressed(point, point.prior, rounds=0).log_evidence
    for share in FAINT_SHARES:
        faint = replace(term, variances=share * term.usual, is_fixed=True)
        trial = _Trial.regressed(point, point.prior.with_term(place, faint), rounds=0)
        if trial.log_evidence > without - UNMINDED:
            return replace(trial.search(point), unseen_process_noise=mode.unseen_process_noise)
    return mode


@dataclass(frozen=True)
class _Trial:
    """Another prior, judged by the regression that holds around a point."""

    prior: Prior
    weights: Array
    """Those that come closest to the present field, so that damped steps can go on from it."""
    log_evidence: float

    @classmethod
    def regressed(cls, point: Point, prior: Prior, rounds: int = 3) -> _Trial:
        design = point.design if prior is point.prior else point.design_of(prior)
        information, present = design.T @ design, (point.design @ point.weights) @ design
        prior, evidence = prior.tuned(information, present + point.residuals @ design, rounds)
        weights = prior.spreads * prior.posterior(information, present)[0]
        # The rates are not linear in the last unknowns, so those stay where they are.
        if count := prior.dampings + prior.others:
            terms, last = slice(len(weights) - count), point.weights[-count:]
            information_vector, spreads = (
                (present - information[:, terms.stop :] @ last)[terms],
                prior.spreads[terms],
            )
            weights[terms] = (
                spreads * whitened(information[terms, terms], information_vector, spreads)[0]
            )
            weights[terms.stop :] = last
        return cls(prior, weights, evidence)

    def search(self, point: Point) -> Mode:
        change = point.steps.response(self.prior, self.weights)
        change -= point.steps.response(point.prior, point.weights)
        return searched(point.moved(self.prior, self.weights, change), SHORT_SEARCH)


def _term(point: Point, asked: Asked, lengthscale: Array, share: float = 1.0) -> TermPrior:
    is_chain = point.prior.centre is not None
    return gp_along(asked, point.timeline, point.states, is_chain, lengthscale, share)


def _with_better_lengthscales(mode: Mode, place: int) -> Mode:
    """All together, and then one at a time."""
    point, size = mode.point, len(_seen(mode.point.timeline, mode.point.states))
    best = first = _Trial.regressed(point, point.prior)
    # A GP that carries the field deserves finer steps too.
    powers = (1.0, FINER) if point.prior.terms[place].asked.is_alone else (1.0,)
    for which in (power * axis for power in powers for axis in (np.ones(size), *np.eye(size))):
        longer = _stretched(point, best, place, LONGER**which)
        best = _stretched(point, best, place, SHORTER**which) if longer is best else longer
    return mode if best is first else best.search(point)


def _stretched(point: Point, best: _Trial, place: int, factors: Array) -> _Trial:
    """With the lengthscales multiplied again and again, for as long as that gains."""
    before = best.prior.terms[place]
    lengthscale = inducing_of(before.basis)[1][_seen(point.timeline, point.states)] * factors
    if lengthscale.max() > LONGEST_LENGTHSCALE or lengthscale.min() < SHORTEST_LENGTHSCALE:
        return best
    # A smooth field's variance grows about as the square of its lengthscale.
    share = before.variances.max() / before.usual.max() * factors.max() ** 2
    term = _term(point, before.asked, lengthscale, min(share, MOST_SHARE))
    if not term.is_fixed:
        earlier = np.maximum(before.variances[:, :1], LEAST_SHARE * term.usual[:, :1])
        term = replace(term, variances=np.repeat(earlier, term.basis.size, 1))
    trial = _Trial.regressed(point, best.prior.with_term(place, term))
    gains = trial.log_evidence > best.log_evidence + SLIGHT
    return _stretched(point, trial, place, factors) if gains else best


def _seen(timeline: Timeline, path: Array) -> Array:
    return np.delete(np.arange(path.shape[1] + timeline.inputs.shape[1]), timeline.series.unseen)
