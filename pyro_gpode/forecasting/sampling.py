"""Draw a forecast from a posterior, a few draws and sequences at a time."""

from __future__ import annotations

import numpy as np
import torch

from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import MAX_SOLVER_STEPS, DivergenceError, check_memory, check_size
from pyro_gpode.forecasting.forecast import Forecast
from pyro_gpode.forecasting.posterior import Posterior
from pyro_gpode.forecasting.questions import Question, located, replays
from pyro_gpode.forecasting.totals import totals_for
from pyro_gpode.models import LatentModel
from pyro_gpode.runtime.randomness import Stream, seeded

COPIES = 4
"""Of the samples: one without noise, and others while they are converted and sorted."""

SUMMARIES = 6
"""Arrays of the size of the data that a forecast holds besides its samples."""

LONG_GAP = 1000
"""In solver steps."""


@torch.inference_mode(False)  # under it, refits could not take their gradients
@torch.no_grad()
def forecast(
    posterior: Posterior,
    question: Question,
    count: int,
    seed: int,
    moments: str | None = None,
    pixels: np.ndarray | None = None,
) -> Forecast:
    """With `pixels`, the samples hold only those of a flat frame. The summaries are of all."""
    model, data, batch = posterior.model, question.data, question.batch
    scaling = model.scaling
    _check_room(model, data, count, pixels)
    totals = totals_for(model, question, count, pixels)
    for draws, pieces, run in replays(posterior, question, count, seed, moments):
        with seeded(*pieces.key, Stream.OBSERVATION_NOISE):
            totals.add(run, pieces, draws)
    if len(overflows := totals.overflows.T.nonzero()[0]):
        row = int(totals.overflows[:, overflows[0]].argmax())
        raise located(DivergenceError("", row, int(overflows[0])), data, model.plan)
    mean, spread, density, latent = totals.finish()
    samples, noise_free = totals.samples, totals.noise_free
    density[~batch.mask.expand_as(batch.y).cpu().numpy()] = np.nan
    mean, samples = scaling.with_constants(mean), scaling.with_constants(samples)
    spread, density = scaling.with_constants(spread, 0), scaling.with_constants(density, np.nan)
    padding = np.isnan(data.t)
    for array in (mean[None], spread[None], samples, latent, noise_free):
        if array is not None:
            array[:, padding] = np.nan
    names = tuple(model.plan.physics.states) if model.plan.physics else ()
    return totals.forecast(
        data,
        question.given,
        mean,
        spread,
        samples,
        latent,
        density,
        names,
        ran_away=totals.runaways / totals.paths,
        noise_free=noise_free,
    )


def check_gaps(model: LatentModel, gaps: np.ndarray, count: int) -> None:
    """Refuse a row so far after the one before that an SDE's steps to it would dwarf the answer."""
    steps = float(np.nanmax(gaps, initial=0)) / model.plan.max_step
    if model.plan.model == "sde" and steps > LONG_GAP:
        what = "The solver steps of all samples, between two of the times asked for,"
        remedy = "Check the times' unit, or ask for a nearer time or for fewer samples."
        check_size(count * steps, what, remedy, MAX_SOLVER_STEPS)


def _check_room(model: LatentModel, data: Sequences, count: int, pixels: np.ndarray | None) -> None:
    remedy = "Ask for fewer --samples, sequences or times."
    kept = data.y[0, 0].size if pixels is None else len(pixels)
    values = count * data.t.size * (kept + model.plan.latent_dim)
    check_size(values, "The number of predicted values", remedy)
    held = COPIES * values + SUMMARIES * data.y.size
    check_memory(held * np.dtype(model.observation.dtype).itemsize, "The forecast", remedy)
