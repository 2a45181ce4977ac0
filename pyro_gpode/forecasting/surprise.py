"""Raise a sequence's process noise if its last rows surprise the model.

Its band then widens and its filter follows a shift, while its paths still solve the SDE.
"""

from __future__ import annotations

import torch
from torch import Tensor

from pyro_gpode.data.batch import Batch
from pyro_gpode.fields.process import Sites
from pyro_gpode.forecasting.posterior import Posterior
from pyro_gpode.models.likelihoods import Poisson
from pyro_gpode.models.noise_sites import PROCESS
from pyro_gpode.runtime.randomness import Stream, seeded
from pyro_gpode.solvers.belief import Belief

FACTORS = 0.0, 2.0, 4.0, 8.0, 16.0, 64.0, 256.0
"""The floors that are tried, as multiples of the usual noise. A factor on each draw would instead
blow up the tail of a noise that the training data left open."""

FIRST_FLOORS, INDIFFERENT = 2, 0.5
"""Higher floors are tried unless the last of so many loses that much log-likelihood."""

AGAINST = 4.0
"""The log odds against any floor, beforehand."""

RECENT_ROWS, DRAWS, SEQUENCES_AT_ONCE = 32, 4, 256


@torch.no_grad()
def noise_floors(posterior: Posterior, batch: Batch) -> Tensor | None:
    """`(sequence, output)`: the likeliest least process noise, by the last rows of the context.
    None if the model has no such noise."""
    model = posterior.model
    has_noise = PROCESS in model.process.hyperpriors and model.filters
    if not has_noise or model.sequence_sites or not batch.context.any(1).all():
        return None
    # A run of zero counts fits any low rate, and so would ask for ever more noise.
    if isinstance(model.likelihood, Poisson) or not model.takes_draws_together:
        return None
    with seeded(model.plan.seed, Stream.DIAGNOSTICS):
        drawn = posterior.sites(posterior.draws_at_once)
    factors = batch.y.new_tensor(FACTORS)[:, None]
    floors = factors * drawn[PROCESS].log().mean(0).exp()
    to_come = batch.context.flip(1).cumsum(1).flip(1)
    first = (to_come > RECENT_ROWS).sum(1).maximum(batch.start)
    recent = batch.between(first, batch.last_context_row + 1).unobserved()

    # Most sequences gain nothing from the first floors, and are spared the higher ones.
    scores = batch.y.new_full((len(FACTORS), len(recent)), -torch.inf)
    scores[:FIRST_FLOORS] = _log_likelihoods(posterior, drawn, floors[:FIRST_FLOORS], recent)
    wants_more = ~(scores[0] > scores[FIRST_FLOORS - 1] + INDIFFERENT)
    if wants_more.any():
        higher = floors[FIRST_FLOORS:], recent.select(wants_more)
        scores[FIRST_FLOORS:, wants_more] = _log_likelihoods(posterior, drawn, *higher)
    return floors[(scores - AGAINST * (factors > 0)).argmax(0)]


def _log_likelihoods(posterior: Posterior, drawn: Sites, floors: Tensor, batch: Batch) -> Tensor:
    """`(floor, sequence)`."""
    sites = {k: v[:DRAWS].repeat(len(floors), *[1] * (v.dim() - 1)) for k, v in drawn.items()}
    sites, scores = noisier(sites, floors.repeat_interleave(DRAWS, 0)), []
    with posterior.fitted.scope():
        for top in range(0, len(batch), SEQUENCES_AT_ONCE):
            rows = batch.select(slice(top, top + SEQUENCES_AT_ONCE))
            scores.append(posterior.estimator.assimilate(sites, Belief(), rows, (0, top))[1])
    return torch.cat(scores, 1).nan_to_num(-torch.inf).unflatten(0, (-1, DRAWS)).logsumexp(1)


def noisier(sites: Sites, floor: Tensor | None) -> Sites:
    return sites if floor is None else sites | {PROCESS: sites[PROCESS].maximum(floor)}
