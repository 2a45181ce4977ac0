"""The prior of the weights, term by term, with the variances that the evidence gives it.

Weights are `(output, function)`, and the unknown ones are flat in that order. As a function of
those, the likelihood is `exp(pull . w - w . information . w / 2)`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import logit

from pyro_gpode.kernels.of_codes import harmonics
from pyro_gpode.laplace import subsets
from pyro_gpode.laplace.bases import Basis, Bumps, Monomials, Pairs, Waves
from pyro_gpode.laplace.course import Course
from pyro_gpode.laplace.linearized import split
from pyro_gpode.laplace.subsets import inverse_root

Array = np.ndarray

SLAB = 1.5
"""The prior spread of what a monomial adds to a rate, in units of that rate's own size."""

LEAST_SPREAD, LEAST_SHARE = 0.3, 1e-10
"""A monomial that hardly varies counts as varying by the first. No variance falls below the second
share of its usual value, so that it can come back."""

LEAST_RATE = 0.05

FIRST_GP_SHARE = 0.1
"""Of a rate's mean square, where a GP's variance starts."""

FASTEST_CHANGE = 30.0
"""Of that variance, in one round."""

CERTAIN = 0.999


@dataclass(frozen=True, eq=False)
class Term:
    basis: Basis
    usual: Array
    variances: Array
    """Both `(output, function)`: before the evidence has spoken, and now. A weight that is held
    at 0 has none."""
    chances: Array | None = None
    """For a sparse term, `(function,)`: the prior probability that each weight is there."""
    present: Array | None = None
    """For a sparse term, the likeliest set of weights."""
    is_fixed: bool = False
    """Whether its variances stay as they are."""

    @classmethod
    def along(
        cls, basis: Basis, course: Course, path: Array, outputs: int, sparse: bool = False
    ) -> Term:
        """With variances that suit the sizes of the rates along this path.

        In a chain, the first rates only say what the hidden states are, and stay as they begin but
        for the inputs' share. Otherwise endless fields would fit alike, along a curved ridge.
        """
        x, rates = np.hstack([path, course.inputs]), _rates(course, path[:, -outputs:])
        defining, series = outputs - course.series.channels, course.series
        rates[outputs - series.effects :] = 0
        if isinstance(basis, Waves):  # higher harmonics are fainter, as under a smooth kernel
            usual = np.outer(rates**2, harmonics()[0] ** -4)
            return cls(basis, usual, usual)
        if isinstance(basis, Pairs):  # a push along one axis accelerates along that one alone
            usual = np.kron(rates[:, None] ** 2 * np.eye(outputs, 2), np.ones(basis.size // 2))
            return cls(basis, usual, FIRST_GP_SHARE * usual)
        if isinstance(basis, Bumps):
            usual = np.outer(rates**2, np.ones(basis.size))
            usual[:defining] = 0
            return cls(basis, usual, FIRST_GP_SHARE * usual)
        spreads = np.where(basis.degrees, basis.at(x).values.std(0).clip(LEAST_SPREAD), 1)
        usual = np.outer(SLAB * rates, 1 / spreads) ** 2
        is_input = (basis.degrees == 1) & (basis.factors[:, 2] > len(rates))
        if series.drifting is None:
            usual[:defining] *= is_input
        else:
            usual *= np.outer(np.isin(np.arange(outputs), series.drifting), basis.degrees == 0)
        usual[:, np.isin(basis.factors - 1, series.unseen).any(1)] = 0
        if not sparse:
            return cls(basis, usual, usual)
        return cls(basis, usual, usual, _chances(basis), np.ones(np.count_nonzero(usual), bool))


@dataclass(frozen=True)
class Prior:
    terms: tuple[Term, ...]
    centre: Array | None = None
    """`(output, argument + 1)`, with the constant last: a linear field that the terms add to."""

    @property
    def bases(self) -> list[Basis]:
        return [term.basis for term in self.terms]

    @cached_property
    def free(self) -> Array:
        """`(output, function)`: the weights that are unknown."""
        return np.hstack([term.usual > 0 for term in self.terms])

    @cached_property
    def spreads(self) -> Array:
        return np.sqrt(np.hstack([term.variances for term in self.terms])[self.free])

    def shaped(self, flat: Array) -> Array:
        weights = np.zeros(self.free.shape)
        weights[self.free] = flat
        return weights

    @property
    def gp(self) -> Term | None:
        """The term of bumps, which is the last if there is one."""
        return self.terms[-1] if isinstance(self.terms[-1].basis, Bumps) else None

    def with_gp(self, term: Term) -> Prior:
        return self.with_term(len(self.terms) - (self.gp is not None), term)

    def with_term(self, place: int, term: Term) -> Prior:
        """In place of the term there, or after the last."""
        return replace(self, terms=(*self.terms[:place], term, *self.terms[place + 1 :]))

    def posterior(self, information: Array, pull: Array) -> tuple[Array, Array]:
        """The mean of the weights and a root of their covariance, both over their `spreads`."""
        return _whitened(information, pull, self.spreads)

    def tuned(self, information: Array, pull: Array, rounds: int = 1) -> tuple[Prior, float]:
        """With better variances, and the logarithm of the likelihood's mean under the prior."""
        prior = self
        for _ in range(rounds):
            prior = prior._rescaled(information, pull)
        for place, term in enumerate(prior.terms):
            if term.chances is not None:
                return prior._thinned(place, information, pull)
        mean, root = prior.posterior(information, pull)
        return prior, _log_mean(mean, root, prior.spreads * pull)

    def _rescaled(self, information: Array, pull: Array) -> Prior:
        """MacKay's rule: the squared size of the weights, over how many the data determine."""
        if all(term.chances is not None or term.is_fixed for term in self.terms):
            return self
        mean, root = self.posterior(information, pull)
        terms, squares = [], split(self.shaped(mean**2), self.bases)
        known = split(self.shaped(1 - (root**2).sum(1)), self.bases)
        for term, square, count in zip(self.terms, squares, known, strict=True):
            if term.chances is not None or term.is_fixed:
                terms.append(term)
                continue
            share = term.variances.sum(1) / term.usual.sum(1).clip(1e-300)
            if not isinstance(term.basis, Monomials):
                ratio = square.sum(1) / count.sum(1).clip(1e-12)
                share = share * ratio.clip(1 / FASTEST_CHANGE, FASTEST_CHANGE)
            else:  # one more weight, of the usual size, keeps the doubt about those left open
                share = (share * square.sum(1) + 1) / (count.sum(1) + 1)
            terms.append(replace(term, variances=share.clip(LEAST_SHARE)[:, None] * term.usual))
        return replace(self, terms=tuple(terms))

    def _thinned(self, place: int, information: Array, pull: Array) -> tuple[Prior, float]:
        """Each weight of the sparse term gets its mean square as its variance. A Gaussian prior
        then holds nearly the same doubt as the average over all sets of weights."""
        term = self.terms[place]
        assert term.chances is not None and term.present is not None
        owners = np.repeat(np.arange(len(self.terms)), [basis.size for basis in self.bases])
        own = np.broadcast_to(owners == place, self.free.shape)[self.free]
        free = term.usual > 0
        spreads, slab = self.spreads[~own], np.sqrt(term.usual[free])
        mean, root = _whitened(information[~own][:, ~own], pull[~own], spreads)
        cross = spreads[:, None] * information[~own][:, own]
        explained = root.T @ cross
        found = subsets.averaged(
            (information[own][:, own] - explained.T @ explained) * np.outer(slab, slab),
            (pull[own] - mean @ cross) * slab,
            np.broadcast_to(logit(term.chances), free.shape)[free],
            term.present,
        )
        variances = term.usual.copy()
        variances[free] *= found.squares.clip(LEAST_SHARE)
        term = replace(term, variances=variances, present=found.best)
        others = _log_mean(mean, root, spreads * pull[~own])
        return self.with_term(place, term), others + found.log_evidence


def _rates(course: Course, path: Array) -> Array:
    """The root mean square of each coordinate's rate."""
    moving = course.steps[:-1] > 0
    moves, steps = np.diff(path, axis=0)[moving], course.steps[:-1][moving]
    return np.sqrt((moves**2).sum(0) / (steps**2).sum()).clip(LEAST_RATE)


def _chances(basis: Monomials) -> Array:
    """A rate is expected to have about one monomial of each higher degree. It has all the linear
    ones, since around the data's centre any curved term brings those with it."""
    degrees = basis.degrees
    return np.where(degrees <= 1, CERTAIN, 1 / (1 + np.bincount(degrees)[degrees]))


def _whitened(information: Array, pull: Array, spreads: Array) -> tuple[Array, Array]:
    root = inverse_root(information * np.outer(spreads, spreads) + np.eye(len(spreads)))
    return root @ ((spreads * pull) @ root), root


def _log_mean(mean: Array, root: Array, pull: Array) -> float:
    return float(mean @ pull / 2 + np.log(root.diagonal()).sum())
