"""Importance weights: they test a guide, and give the evidence."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyro
import torch
from pyro.poutine.util import prune_subsample_sites
from scipy import stats
from torch import Tensor

from pyro_gpode.data.batch import Batch
from pyro_gpode.fields.process import Sites
from pyro_gpode.forecasting.posterior import Posterior
from pyro_gpode.runtime.randomness import Stream, seeded

FEW_UNKNOWNS = 60
"""In more dimensions even a good guide has wild weights, so they say nothing."""

TESTING_DRAWS = 1000

VALUES_AT_ONCE = 2_000_000


@dataclass(frozen=True)
class Weighed:
    log_weights: Tensor
    """`(draw,)`: the model's log density over the guide's. A path that blows up has no weight."""
    draws: Sites

    @property
    def log_evidence(self) -> float:
        """In the model's units. It errs on the low side, the more so the worse `k` is."""
        return float(self.log_weights.logsumexp(0)) - math.log(len(self.log_weights))

    @cached_property
    def pareto_k(self) -> float:
        ordered = (self.log_weights - self.log_weights.max()).exp().sort().values.cpu().numpy()
        count = int(min(len(ordered) / 5, 3 * math.sqrt(len(ordered))))
        excess = ordered[-count:] - ordered[-count - 1]
        if not excess.min() > 0:  # a few draws have all the weight, or none has any
            return math.inf
        return float(stats.genpareto.fit(excess / np.median(excess), floc=0)[0])

    @property
    def effective_draws(self) -> float:
        """How many draws of the posterior itself these are worth."""
        return float(self.log_weights.softmax(0).square().sum().reciprocal().nan_to_num(0))

    @property
    def weights(self) -> Tensor:
        """They add up to 1, with the largest cut as by Ionides (2008)."""
        weights = self.log_weights.softmax(0).clamp(max=len(self.log_weights) ** -0.5)
        return weights / weights.sum()

    def resampled(self, count: int) -> Sites:
        marks = ((torch.randperm(count) + 0.5) / count).to(self.log_weights)
        chosen = torch.searchsorted(self.weights.cumsum(0), marks)
        return {name: values[chosen] for name, values in self.draws.items()}


def can_be_tested(posterior: Posterior) -> bool:
    """Whether the unknowns are few, and none of them is a sampled path or its start."""
    model = posterior.model
    if model.state_sites or not (model.filters or model.draws_functions):
        return False
    return count_unknowns(posterior) <= FEW_UNKNOWNS


def log_jacobian(posterior: Posterior) -> float:
    """What turns a log density of the training values in the model's units into the user's."""
    likelihood = posterior.model.likelihood
    targets = likelihood.targets(posterior.estimator.data)
    slopes = np.broadcast_to(likelihood.log_jacobian(targets), targets.shape)
    return float(slopes[np.isfinite(targets)].sum())


def count_unknowns(posterior: Posterior) -> int:
    model = posterior.model
    shared = sum(math.prod(shape) for shape in model.process.event_shapes.values())
    own = sum(site.size for site in model.own_sites.values()) * len(posterior.estimator.data)
    return shared + own


@torch.inference_mode(False)
@torch.no_grad()
def weighed(
    posterior: Posterior, count: int, guide: Callable[[Batch], Any] | None = None, number: int = 0
) -> Weighed:
    """Over all the training data, by default of the posterior's own guide. `number` seeds it."""
    size, guide = posterior.estimator.rows.all.y.numel(), guide or posterior.fitted.guide
    at_once = max(1, VALUES_AT_ONCE // size) if posterior.model.takes_draws_together else 1
    with seeded(posterior.model.plan.seed, Stream.DIAGNOSTICS, number), posterior.fitted.scope():
        parts = [
            _weighed(posterior, guide, min(at_once, count - k)) for k in range(0, count, at_once)
        ]
    return joined(parts)


def joined(parts: list[Weighed]) -> Weighed:
    draws = {name: torch.cat([part.draws[name] for part in parts]) for name in parts[0].draws}
    return Weighed(torch.cat([part.log_weights for part in parts]), draws)


def _weighed(posterior: Posterior, guide: Callable[[Batch], Any], count: int) -> Weighed:
    model, batch = posterior.model.unchecked(), posterior.estimator.rows.all
    draws = partial(pyro.plate, "draws", count, dim=-2) if count > 1 else nullcontext
    with pyro.poutine.trace() as guided, draws():
        guide(batch)
    with pyro.poutine.trace() as modelled, pyro.poutine.replay(trace=guided.trace), draws():
        model(batch)
    total = batch.t.new_zeros(count)
    for sign, trace in ((1, modelled.trace), (-1, guided.trace)):
        trace = prune_subsample_sites(trace)
        trace.compute_log_prob()
        for site in trace.nodes.values():
            if site["type"] == "sample":
                total += sign * site["log_prob"].double().reshape(count, -1).sum(1)
    drawn = {name: site["value"] for name, site in guided.trace.nodes.items() if "value" in site}
    own = {
        name: drawn[name].reshape(count, len(batch), *site.centre.shape)
        for name, site in model.sequence_sites.items()
    }
    for name, site in model.global_own_sites.items():
        own[name] = drawn[name].reshape(count, *site.typical.shape[2:])
    return Weighed(
        total.nan_to_num(-math.inf, -math.inf, -math.inf), model.process.flatten(drawn) | own
    )
