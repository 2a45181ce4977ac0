"""After training, choose the length of the context's segments by trial forecasts."""

from __future__ import annotations

from dataclasses import replace

import torch

from pyro_gpode.data.batch import Batch
from pyro_gpode.fields.process import Sites, count_draws
from pyro_gpode.forecasting.posterior import Posterior
from pyro_gpode.runtime.randomness import Stream, seeded

TRIAL_WINDOWS, TRIAL_DRAWS = 24, 4

LARGEST_ERROR = 3.0
"""In standard deviations of the data. One lost forecast should not decide the trial."""

NEAR_TIE = 1.1
"""Noise in the trial should not cost the long segments that a well-described system deserves."""


@torch.no_grad()
def tune_refit_rows(posterior: Posterior) -> Posterior:
    """With the length of segment that forecasts the training data best."""
    lengths, rows = posterior.estimator.refit_rows_to_try(), posterior.estimator.rows
    if posterior.model.sequence_sites:
        return posterior  # such a context is never cut
    if len(lengths) == 1:
        return posterior.with_refit_rows(lengths[0])
    longest = max(lengths)
    ahead = max(1, min(longest // 2, rows.longest // 3))
    given = min(longest, rows.longest - ahead)
    with seeded(posterior.model.plan.seed, Stream.TRIAL_WINDOWS):
        long_enough = (rows.counts >= given + ahead) * rows.counts.double()
        owner = torch.multinomial(long_enough, TRIAL_WINDOWS, replacement=True)
        room = rows.counts[owner] - given - ahead + 1
        first = (torch.rand(TRIAL_WINDOWS).to(room.device) * room).long()
        last = first + given + ahead - 1
        batch = rows.all.cut(owner, rows.places[owner, first], rows.places[owner, last] + 1)
        sites = posterior.sites(min(TRIAL_DRAWS, posterior.draws_at_once))
    batch = replace(batch, context=batch.context & (batch.context.cumsum(1) <= given), source="")
    errors = {
        length: _error(posterior.with_refit_rows(length), sites, batch)
        for length in {min(length, given) for length in lengths}
    }
    best = max(k for k, error in errors.items() if error <= NEAR_TIE * min(errors.values()))
    return posterior.with_refit_rows(longest if best == given else best)


def _error(posterior: Posterior, sites: Sites, batch: Batch) -> float:
    model, mean = posterior.model, torch.zeros_like(batch.y)
    key = model.plan.seed, Stream.TRIAL_FORECASTS
    groups = posterior.condition(sites, batch.unobserved(), key)
    for _, pieces, run in posterior.replays(model, sites, groups):
        if run.runaways and not run.runaways.has_stand_ins:
            return torch.inf
        inside, outside = pieces.places()
        mean[outside] += run.emission.standardized().sum(0)[inside] / count_draws(sites)
    error = (mean - model.likelihood.standardized(batch.y)).clamp(-LARGEST_ERROR, LARGEST_ERROR)
    return float((error.square() * (batch.mask & ~batch.context[..., None])).sum())
