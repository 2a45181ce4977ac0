"""Correct a mechanism's Gaussian guide by adaptive importance sampling.

Draws come in rounds from a growing mixture of Student-t distributions. The first components have
the weighted moments of all draws so far. Where parameters trade off along a ridge that bends, no
single one fits, so later components sit where the weights are largest, and take the shape of the
draws around them (Raftery and Bao, 2010).
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyro_gpode.data.batch import Batch
from pyro_gpode.fields.free_values import free_of, size_of
from pyro_gpode.forecasting.chains import Chains
from pyro_gpode.forecasting.importance import (
    TESTING_DRAWS,
    Weighed,
    can_be_tested,
    count_unknowns,
    joined,
    weighed,
)
from pyro_gpode.forecasting.posterior import Posterior
from pyro_gpode.forecasting.widening import widen_laplace_autoguides
from pyro_gpode.guides.whitened import give_values
from pyro_gpode.runtime.randomness import Stream, seeded

WIDE_ROUNDS, WIDE_DRAWS = 3, 4000
LOCAL_ROUNDS, LOCAL_DRAWS = 60, 500

MOST_UNKNOWNS_FOR_LOCAL = 12
"""In more dimensions, a draw has no near neighbours to take a shape from."""

NEIGHBOURS = 200

TAIL_FREEDOM = 6.0

KEPT_DRAWS = 2000

LEAST_EFFECTIVE_DRAWS = 100
"""With fewer, the guide is left as it is."""

HEAVIEST_SHARE = 0.001
"""Of all weight. A heavier draw marks a part of the posterior that the mixture hardly reaches."""


def corrected(posterior: Posterior) -> Posterior:
    """A mechanism's posterior with weighted draws in the guide's place, if weights can mend it."""
    model = posterior.model
    widen_laplace_autoguides(posterior)
    if not (
        model.plan.from_laplace and model.subjects.have_own_search and can_be_tested(posterior)
    ):
        return posterior
    if model.own_sites.keys() - model.population.separate.keys():  # the mixture does not draw them
        return posterior
    mixture, unknowns = Mixture(posterior), count_unknowns(posterior)
    with suppress(torch.linalg.LinAlgError):  # a few draws have all the weight
        for _ in range(WIDE_ROUNDS):
            mixture.add(_wide(mixture), WIDE_DRAWS)
            # With fewer draws than unknowns, their moments would make the next round no better.
            if not unknowns < mixture.found.effective_draws < KEPT_DRAWS:
                break
        for _ in range(LOCAL_ROUNDS if unknowns <= MOST_UNKNOWNS_FOR_LOCAL else 0):
            if mixture.found.log_weights.softmax(0).max() < HEAVIEST_SHARE:
                break
            mixture.add(_local(mixture), LOCAL_DRAWS)
    found = mixture.found
    if not mixture.components or found.effective_draws < LEAST_EFFECTIVE_DRAWS:
        return posterior
    with seeded(model.plan.seed, Stream.DIAGNOSTICS):
        chains = Chains(found.resampled(KEPT_DRAWS), None, pareto_k=found.pareto_k)
    return replace(posterior, chains=chains)


class Mixture:
    """The draws of all rounds, each weighted as if it had come from the mixture of them all."""

    def __init__(self, posterior: Posterior) -> None:
        self.posterior, self.population = posterior, posterior.model.population
        self.components: list[tuple[dist.MultivariateStudentT, int]] = []
        # The guide's own draws only start it, since their weights look best if it misses the tails.
        self.found = weighed(posterior, TESTING_DRAWS)
        self.free = self._free(self.found)
        """`(draw, unknown)`: the unconstrained values."""
        self._log_joint = self._log_proposed = self.free.new_zeros(0)

    def add(self, component: dist.MultivariateStudentT, count: int) -> None:
        def guide(batch: Batch) -> None:
            self._give(pyro.sample("all_free", component, infer={"is_auxiliary": True}), batch)

        new = weighed(self.posterior, count, guide, len(self.components) + 1)
        free = self._free(new)
        log_joint = new.log_weights + component.log_prob(free)
        if self.components:
            added = component.log_prob(self.free) + math.log(count)
            self._log_proposed = self._log_proposed.logaddexp(added)
            self.free, new = torch.cat([self.free, free]), joined([self.found, new])
        else:
            self.free = free
        self.components.append((component, count))
        proposed = torch.stack([one.log_prob(free) + math.log(n) for one, n in self.components])
        self._log_joint = torch.cat([self._log_joint, log_joint])
        self._log_proposed = torch.cat([self._log_proposed, proposed.logsumexp(0)])
        log_weights = self._log_joint - self._log_proposed + math.log(len(self.free))
        self.found = Weighed(log_weights, new.draws)

    def _free(self, found: Weighed) -> Tensor:
        groups = self.population.shared, self.population.separate
        parts = [free_of(sites, found.draws).flatten(1) for sites in groups if sites]
        # A draw that overflows has no weight, so any finite value serves for it.
        return torch.cat(parts, 1).double().nan_to_num(0, 0, 0)

    def _give(self, free: Tensor, batch: Batch) -> None:
        shared, separate = self.population.shared, self.population.separate
        like = self.posterior.model.process.like
        give_values(shared, free[..., : size_of(shared)], 0.0, like)
        own = free[..., size_of(shared) :].reshape(*free.shape[:-2], len(batch), size_of(separate))
        with batch.plate():
            give_values(separate, own, 0.0, like)


def _wide(mixture: Mixture) -> dist.MultivariateStudentT:
    weights = mixture.found.weights
    centre = weights @ mixture.free
    return dist.MultivariateStudentT(TAIL_FREEDOM, centre, _root(mixture.free - centre, weights))


def _local(mixture: Mixture) -> dist.MultivariateStudentT:
    """At the heaviest draw. Its neighbours are draws of the posterior, so they lie on the ridge."""
    weights, free = mixture.found.weights, mixture.free
    centre = free[mixture.found.log_weights.argmax()]
    root = _root(free - weights @ free, weights)
    distances = torch.linalg.solve_triangular(root, (free - centre).T, upper=False).norm(dim=0)
    # A heavy draw counts as one draw of the posterior, however heavy, and a light one as a part.
    counts = (weights * mixture.found.effective_draws).clamp(max=1)
    order = distances.argsort()
    near = order[counts[order].cumsum(0) <= min(NEIGHBOURS, float(counts.sum()) / 4)]
    return dist.MultivariateStudentT(TAIL_FREEDOM, centre, _root(free[near] - centre, counts[near]))


def _root(offsets: Tensor, weights: Tensor) -> Tensor:
    """Of the weighted mean of their outer products."""
    return torch.linalg.cholesky((offsets.T * weights) @ offsets / weights.sum())
