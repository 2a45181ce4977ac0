"""The prior of the weights, term by term, with the variances that the evidence gives it.

A term's weights are `(output, function)`. The unknown ones are flat in that order, term after term,
and any damping and the program's other unknowns come last. As a function of all those, the
likelihood is `exp(information_vector . w - w . information . w / 2)`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import logit
from torch.distributions import Distribution

from pyro_gpode.fitting.laplace import subsets
from pyro_gpode.fitting.laplace.bases import (
    Basis,
    Bumps,
    Coupled,
    Monomials,
    Pairs,
    Waves,
    inducing_of,
)
from pyro_gpode.fitting.laplace.subsets import inverse_root
from pyro_gpode.fitting.laplace.timeline import Timeline
from pyro_gpode.fitting.laplace.wanted import ANY_TERM, Asked, log_density
from pyro_gpode.kernels import Dissipative, Polynomial
from pyro_gpode.kernels.of_codes import harmonics

Array = np.ndarray

SLAB = 1.5
"""The prior spread of what a monomial adds to a rate, in units of that rate's own size."""

LEAST_SPREAD, LEAST_SHARE = 0.3, 1e-10
"""A monomial that hardly varies counts as varying by the first. No variance falls below the second
share of its usual value, so that it can come back."""

LEAST_RATE = 0.05

FIRST_GP_SHARE = 0.1
"""Of a rate's mean square, where a GP's variance starts."""

MOST_SHARE = 30.0
"""The largest for a GP that carries the field. Past it, the jitter on its Gram matrix would leave
an uncertainty between the inducing points that shows in the paths."""

FASTEST_CHANGE = 30.0
"""Of a variance, in one round."""

CERTAIN = 0.999

CURVE_ODDS = 20.0
"""As for a GP or any other addition. Among many monomials, one always fits the noise a little."""


@dataclass(frozen=True, eq=False)
class TermPrior:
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
    asked: Asked = ANY_TERM

    @cached_property
    def free(self) -> Array:
        """`(output, function)`: the weights that are unknown."""
        return self.usual > 0

    @classmethod
    def from_asked(
        cls, asked: Asked, basis: Basis, timeline: Timeline, path: Array, is_chain: bool
    ) -> TermPrior:
        """As `along`, within what the model's own term allows."""
        outputs = len(asked.acts_on)
        is_sparse = isinstance(asked.kernel, Polynomial) and not asked.is_tied
        term = cls.along(basis, timeline, path, outputs, is_sparse, is_chain)
        usual, variances = term.usual, term.variances
        if asked.is_tied:
            usual = np.where(term.free, usual[term.free].mean(), 0)
            variances = usual * variances.sum() / term.usual.sum()
        if asked.variance is not None:
            variances = asked.variance * term.free
        if not isinstance(basis, Coupled):
            usual, variances = (part * asked.acts_on[:, None] for part in (usual, variances))
        present = np.ones(np.count_nonzero(usual), bool) if is_sparse else None
        is_fixed = asked.holds("variance")
        return cls(basis, usual, variances, term.chances, present, is_fixed, asked)

    @classmethod
    def along(
        cls,
        basis: Basis,
        timeline: Timeline,
        path: Array,
        outputs: int,
        sparse: bool = False,
        is_chain: bool = False,
    ) -> TermPrior:
        """With variances that suit the sizes of the rates along this path.

        In a chain, the first rates only say what the hidden states are, and stay as they begin but
        for the inputs' share. Otherwise endless fields would fit alike, along a curved ridge.
        """
        x, rates = np.hstack([path, timeline.inputs]), _rates(timeline, path[:, -outputs:])
        defining, series = is_chain * (outputs - timeline.series.channels), timeline.series
        rates[outputs - series.effects :] = 0
        if isinstance(basis, Coupled):
            usual = np.full((1, basis.size), np.mean(rates**2))
            return cls(basis, usual, usual)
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
    terms: tuple[TermPrior, ...]
    centre: Array | None = None
    """`(output, argument + 1)`, with the constant last: a linear field that the terms add to."""
    others: int = 0
    """How many unknowns the program has besides. Their prior is standard normal."""

    @property
    def bases(self) -> list[Basis]:
        return [term.basis for term in self.terms]

    @cached_property
    def dampings(self) -> int:
        """How many free values the damping has. Their prior is standard normal too."""
        damped = (term for term in self.terms if isinstance(term.asked.kernel, Dissipative))
        return sum(len(term.asked.acts_on) for term in damped)

    @cached_property
    def owners(self) -> Array:
        """For each flat weight, the place of its term, or one past the last."""
        counts = [*(term.free.sum() for term in self.terms), self.dampings + self.others]
        return np.repeat(np.arange(len(counts)), counts)

    @cached_property
    def spreads(self) -> Array:
        variances = [term.variances[term.free] for term in self.terms]
        return np.sqrt(np.concatenate([*variances, np.ones(self.dampings + self.others)]))

    @property
    def log_hyperprior(self) -> float:
        """Of the variances and lengthscales that the user gave a prior."""
        return sum(_log_hyperprior(term) for term in self.terms)

    def shaped(self, flat: Array) -> list[Array]:
        """Each term's weights."""
        parts = [np.zeros(term.free.shape) for term in self.terms]
        for place, (term, weights) in enumerate(zip(self.terms, parts, strict=True)):
            weights[term.free] = flat[self.owners == place]
        return parts

    def others_in(self, flat: Array) -> Array:
        return flat[len(flat) - self.others :]

    def damping_in(self, flat: Array) -> Array:
        return flat[len(flat) - self.others - self.dampings : len(flat) - self.others]

    def named(self, name: str) -> TermPrior | None:
        return next((term for term in self.terms if term.asked.name == name), None)

    @property
    def gp(self) -> TermPrior | None:
        """The last term, if it has inducing points."""
        return next((term for term in self.terms[-1:] if term.asked.is_gp), None)

    def with_term(self, place: int, term: TermPrior) -> Prior:
        """In place of the term there, or after the last."""
        return replace(self, terms=(*self.terms[:place], term, *self.terms[place + 1 :]))

    def with_strict_odds(self) -> Prior:
        """A search begins with even odds for curved monomials. While its process noise is still
        large, a true one could not earn more, and once dropped it would not come back."""
        terms = (
            replace(term, chances=_chances(term.basis, CURVE_ODDS))
            if term.chances is not None and isinstance(term.basis, Monomials)
            else term
            for term in self.terms
        )
        return replace(self, terms=tuple(terms))

    def posterior(self, information: Array, information_vector: Array) -> tuple[Array, Array]:
        """The mean of the weights and a root of their covariance, both over their `spreads`."""
        return whitened(information, information_vector, self.spreads)

    def tuned(
        self, information: Array, information_vector: Array, rounds: int = 1
    ) -> tuple[Prior, float]:
        """With better variances, and the logarithm of the likelihood's mean under the prior."""
        prior = self
        for _ in range(rounds):
            prior = prior._rescaled(information, information_vector)
        for place, term in enumerate(prior.terms):
            if term.chances is not None:
                prior, log_mean = prior._thinned(place, information, information_vector)
                return prior, log_mean + prior.log_hyperprior
        mean, root = prior.posterior(information, information_vector)
        return prior, _log_mean(
            mean, root, prior.spreads * information_vector
        ) + prior.log_hyperprior

    def _rescaled(self, information: Array, information_vector: Array) -> Prior:
        """MacKay's rule: the squared size of the weights, over how many the data determine."""
        if all(term.chances is not None or term.is_fixed for term in self.terms):
            return self
        mean, root = self.posterior(information, information_vector)
        terms, squares, known = [], self.shaped(mean**2), self.shaped(1 - (root**2).sum(1))
        for term, square, count in zip(self.terms, squares, known, strict=True):
            if term.chances is not None or term.is_fixed:
                terms.append(term)
                continue
            now, usual, square, count = (
                part.sum(None if term.asked.is_tied else 1, keepdims=True)
                for part in (term.variances, term.usual, square, count)
            )
            share = now / usual.clip(1e-300)
            if isinstance(term.asked.kernel.variance, Distribution):
                share = share * _likeliest_change(term, square.item(), count.item())
            elif term.asked.is_gp or isinstance(term.basis, Pairs | Waves):
                ratio = square / count.clip(1e-12)
                share = share * ratio.clip(1 / FASTEST_CHANGE, FASTEST_CHANGE)
            else:  # one more weight, of the usual size, keeps the uncertainty about those left open
                share = (share * square + 1) / (count + 1)
            share = share.clip(
                LEAST_SHARE, MOST_SHARE if term.asked.is_gp and term.asked.is_alone else None
            )
            terms.append(replace(term, variances=share * term.usual))
        return replace(self, terms=tuple(terms))

    def _thinned(
        self, place: int, information: Array, information_vector: Array
    ) -> tuple[Prior, float]:
        """Each weight of the sparse term gets its mean square as its variance. A Gaussian prior
        then holds nearly the same uncertainty as the average over all sets of weights."""
        term = self.terms[place]
        assert term.chances is not None and term.present is not None
        own, free = self.owners == place, term.free
        spreads, slab = self.spreads[~own], np.sqrt(term.usual[free])
        mean, root = whitened(information[~own][:, ~own], information_vector[~own], spreads)
        cross = spreads[:, None] * information[~own][:, own]
        explained = root.T @ cross
        found = subsets.averaged(
            (information[own][:, own] - explained.T @ explained) * np.outer(slab, slab),
            (information_vector[own] - mean @ cross) * slab,
            np.broadcast_to(logit(term.chances), free.shape)[free],
            term.present,
        )
        variances = term.usual.copy()
        variances[free] *= found.squares.clip(LEAST_SHARE)
        term = replace(term, variances=variances, present=found.best)
        others = _log_mean(mean, root, spreads * information_vector[~own])
        return self.with_term(place, term), others + found.log_evidence


def _likeliest_change(term: TermPrior, square: float, count: float) -> float:
    """MacKay's rule under a prior on the variance, by a search over factors."""
    factors = np.geomspace(1 / FASTEST_CHANGE, FASTEST_CHANGE, 101)
    scores = log_density(term.asked.kernel.variance, term.variances.max() * factors)
    return float(factors[(scores - (count * np.log(factors) + square / factors) / 2).argmax()])


def _log_hyperprior(term: TermPrior) -> float:
    kernel, total = term.asked.kernel, 0.0
    if isinstance(kernel.variance, Distribution):
        total += log_density(kernel.variance, term.variances.max(keepdims=True)).sum()
    if isinstance(prior := getattr(kernel, "lengthscale", None), Distribution):
        total += log_density(prior, inducing_of(term.basis)[1]).sum()
    return float(total)


def _rates(timeline: Timeline, path: Array) -> Array:
    """The root mean square of each coordinate's rate."""
    moving = timeline.steps[:-1] > 0
    moves, steps = np.diff(path, axis=0)[moving], timeline.steps[:-1][moving]
    return np.sqrt((moves**2).sum(0) / (steps**2).sum()).clip(LEAST_RATE)


def _chances(basis: Monomials, odds: float = 1.0) -> Array:
    """These are the `odds` against a rate's having any monomial of each higher degree. It has
    all the linear ones, since around the data's centre any curved term brings those with it."""
    degrees = basis.degrees
    return np.where(degrees <= 1, CERTAIN, 1 / (1 + odds * np.bincount(degrees)[degrees]))


def whitened(information: Array, information_vector: Array, spreads: Array) -> tuple[Array, Array]:
    root = inverse_root(information * np.outer(spreads, spreads) + np.eye(len(spreads)))
    return root @ ((spreads * information_vector) @ root), root


def _log_mean(mean: Array, root: Array, information_vector: Array) -> float:
    return float(mean @ information_vector / 2 + np.log(root.diagonal()).sum())
