"""How far off the solver is, at draws of the posterior and not only at its mode."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from pyro_gpode.data.batch import Batch
from pyro_gpode.errors import NumericalError
from pyro_gpode.fields.process import Sites
from pyro_gpode.forecasting.contexts.base import Pieces
from pyro_gpode.forecasting.posterior import Posterior
from pyro_gpode.models.replay import replay
from pyro_gpode.runtime.randomness import Stream, seeded

DRAWS, WINDOWS, SUBJECTS = 8, 4, 32

LARGEST_ERROR = 100.0
"""What a value counts for if the solver lost it, and the finer one did not."""


@torch.inference_mode(False)
@torch.no_grad()
def solver_error(posterior: Posterior) -> float | None:
    """What a far more accurate solution changes in forecasts of the training rows.

    It is a root mean square, in units of the forecast's own spread: the noise, with whatever the
    draws differ by. It is None if these forecasts cannot be made.
    """
    seed = posterior.model.plan.seed
    try:
        with seeded(seed, Stream.DIAGNOSTICS):
            batch, sites = _rows(posterior), posterior.sites(min(DRAWS, posterior.draws_at_once))
        groups = posterior.condition(sites, batch.unobserved(), (seed, Stream.DIAGNOSTICS))
        errors = torch.cat([_errors(posterior, sites, batch, pieces) for pieces in groups])
    except (NumericalError, torch.linalg.LinAlgError):
        return None
    return math.sqrt(errors.square().mean()) if len(errors) else None


def _rows(posterior: Posterior) -> Batch:
    """Whole subjects, or windows of which the first rows are given."""
    plan, rows = posterior.model.plan, posterior.estimator.rows
    if posterior.model.starts_at_first_row:
        return rows.all.select(slice(None, None, math.ceil(len(rows.all) / SUBJECTS)))
    batch = rows.windows(plan.context + plan.horizon, WINDOWS)
    given = batch.context & (batch.context.cumsum(1) <= plan.context)
    return replace(batch, context=given, source="")


def _from_first_state(posterior: Posterior, sites: Sites, pieces: Pieces) -> Pieces:
    """Given a context, a filter would draw each solver a path of its own, with other shocks."""
    model, batch = posterior.model.unchecked(), pieces.batch
    with seeded(*pieces.key), posterior.fitted.scope():
        states = replay(model, batch, model.global_sites(sites), pieces.belief).states
    start = replace(pieces.belief, mean=states[:, :, 0], time=batch.t[:, 0])
    return replace(pieces, batch=batch.blind(), belief=start)


def _errors(posterior: Posterior, sites: Sites, batch: Batch, pieces: Pieces) -> Tensor:
    """Of each measured value under each draw, where the finer solution is finite."""
    model = posterior.model.unchecked()
    if model.filters:
        pieces = _from_first_state(posterior, sites, pieces)
    emissions = []
    for variant, drift_only in ((model, True), (model.finer(), True), (model.finer(), False)):
        with seeded(*pieces.key), posterior.fitted.scope():
            run = replay(
                variant, pieces.batch, model.global_sites(sites), pieces.belief, drift_only
            )
        emissions.append(run.emission)
    (inside, outside), (usual, finer, with_noise) = pieces.places(), emissions
    information = finer.slope_and_information(pieces.batch.y)[1]
    deviations = with_noise.location - with_noise.location.nanmedian(0).values
    spread = (1 / information + deviations.square().nanmedian(0).values).sqrt()
    errors = ((usual.location - finer.location) / spread).abs().nan_to_num(LARGEST_ERROR)
    counts = batch.mask[outside] & (finer.location + spread).isfinite()[:, *inside]
    return errors[:, *inside][counts].clamp(max=LARGEST_ERROR)
