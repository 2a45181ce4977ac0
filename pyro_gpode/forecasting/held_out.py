"""Importance weights whose mean is the likelihood of new sequences under the posterior.

A weight is `p(y, own | shared) / q(own)`, where `shared` is a draw of the global sites, and `own`
one of what the sequence has of its own. Their mean logarithm is an ELBO.
"""

from __future__ import annotations

import numpy as np
import pyro
import torch
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor

from pyro_gpode.data.batch import Batch
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.fields.process import Sites
from pyro_gpode.forecasting.contexts.base import Key
from pyro_gpode.forecasting.posterior import Posterior
from pyro_gpode.runtime.randomness import Stream, seeded
from pyro_gpode.solvers.belief import Belief

VALUES_AT_ONCE = 200_000

MOST_PAST = 50
"""Of the rows that training saw, so many lead up to a sequence's new ones."""


@torch.inference_mode(False)
@torch.no_grad()
def log_weights(posterior: Posterior, data: Sequences, seen: np.ndarray, seed: int) -> np.ndarray:
    """`(draw, sequence)`, in the user's units, of the rows after each sequence's first `seen`."""
    if not posterior.model.starts_at_first_row:
        dropped = (seen - MOST_PAST).clip(0)
        is_kept = (data.observed.cumsum(1) > dropped[:, None]) & np.isfinite(data.t)
        data, seen = data.packed(is_kept), seen - dropped
    weights = _of_whole(posterior, data, seed)
    if seen.any():
        past = data[seen > 0].first(seen[seen > 0])
        given = _of_whole(posterior, past, seed)
        # A draw that cannot explain the past does not explain the future either.
        weights[:, seen > 0] -= np.where(np.isfinite(given), given, np.inf)
    return weights


def _of_whole(posterior: Posterior, data: Sequences, seed: int) -> np.ndarray:
    model, count = posterior.model, posterior.model.observation.held_out_draws
    states = getattr(posterior.fitted.guide, "states", None)
    # A refit under each draw would cost too much on frames.
    is_encoded = getattr(states, "amortized", False) and not model.observation.is_small
    at_once, columns = max(1, VALUES_AT_ONCE // data.y[0].size), []
    for top in range(0, len(data), at_once):
        batch = model.batch(data[top : top + at_once])
        if is_encoded:
            parts = [
                _by_guide(posterior, batch, (seed, Stream.DIAGNOSTICS, top, k))
                for k in range(count)
            ]
        else:
            parts = [
                _given_sites(posterior, sites, batch, (seed, Stream.DIAGNOSTICS, top, draws.start))
                for draws, sites in posterior.site_chunks(count, seed)
            ]
        columns.append(torch.cat(parts).double().nan_to_num(-np.inf, -np.inf, -np.inf))
    targets = model.likelihood.targets(data)
    slopes = np.where(np.isfinite(targets), model.likelihood.log_jacobian(targets), 0)
    return torch.cat(columns, 1).cpu().numpy() + slopes.reshape(len(data), -1).sum(1)


def _given_sites(posterior: Posterior, sites: Sites, batch: Batch, key: Key) -> Tensor:
    """A filter needs no draw of the path. Else Laplace's method is `q`, whichever the guide."""
    model, estimator, rows = posterior.model, posterior.estimator, batch.unobserved()
    sites = model.global_sites(sites)
    with posterior.fitted.scope():
        if model.state_sites or model.sequence_sites:
            return estimator.weighted_draws(sites, rows, key)[1]
        return estimator.assimilate(sites, Belief(), rows, key)[1]


def _by_guide(posterior: Posterior, batch: Batch, key: Key) -> Tensor:
    """`(1, sequence)`, with the amortized guide as `q`."""
    with posterior.fitted.scope(), seeded(*key):
        guided = pyro.poutine.trace(posterior.fitted.guide).get_trace(batch)
        replayed = pyro.poutine.replay(posterior.model.unchecked(), trace=guided)
        modelled = pyro.poutine.trace(replayed).get_trace(batch)
    total = batch.t.new_zeros(1, len(batch))
    for sign, trace in ((1, modelled), (-1, guided)):
        for site in prune_subsample_sites(trace).nodes.values():
            plates = [frame.name for frame in site.get("cond_indep_stack", ())]
            if site["type"] == "sample" and "sequences" in plates:
                total += sign * site["fn"].log_prob(site["value"])
    return total
