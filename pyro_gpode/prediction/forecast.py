"""Predictive samples in the user's units, made a few draws and sequences at a time."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from pyro_gpode.data.batch import Batch
from pyro_gpode.data.scaling import Scaling
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import DivergenceError, check_memory, check_size
from pyro_gpode.fields.process import Sites
from pyro_gpode.inference.base import Pieces
from pyro_gpode.models import LatentModel
from pyro_gpode.models.replay import Replay
from pyro_gpode.prediction import export
from pyro_gpode.prediction.calibration import Calibration
from pyro_gpode.prediction.density import is_spiky, smooth_log_density
from pyro_gpode.prediction.posterior import Posterior
from pyro_gpode.randomness import Stream, seeded

_SEQUENCES_AT_ONCE = 64

COPIES = 3
"""Of the samples, while they are corrected, put in the user's units and sorted for quantiles."""


@dataclass(frozen=True)
class Forecast:
    """Predictions at the times of `data`, context included. Padding is NaN."""

    data: Sequences
    given: np.ndarray
    """`(sequence, time)`: the rows that the prediction was given."""
    mean: np.ndarray
    """`(sequence, time, *event)`."""
    std: np.ndarray
    """The spread of `samples`."""
    samples: np.ndarray
    """`(sample, sequence, time, *event)`, with observation noise; for Bernoulli, probabilities."""
    latent: np.ndarray
    """`(sample, sequence, time, state)`. Coordinates that are channels have their units."""
    log_density: np.ndarray
    """Of each value in `data`, under the mixture over samples, which is smoothed where the noise
    is too narrow to fill it; NaN where there is no value."""
    state_names: tuple[str, ...] = ()
    """Of `latent`'s coordinates, if the physics names them."""
    leaves_data: np.ndarray | None = None
    """`(sequence,)`: when most samples first leave the region of the training data, or NaN."""

    @property
    def t(self) -> np.ndarray:
        """`(sequence, time)`. Dates are seconds since 1970."""
        return self.data.t

    def quantile(self, levels: float | list[float]) -> np.ndarray:
        return np.quantile(self.samples, levels, axis=0)

    def to_frame(self) -> pd.DataFrame:
        """A row for each time, with the mean and quantiles of each channel and named state."""
        return export.to_frame(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the arrays to `.npz`, or the table to `.csv`."""
        export.save(self, Path(path))


@torch.inference_mode(False)  # under it, refits could not take their gradients
@torch.no_grad()
def forecast(
    posterior: Posterior,
    data: Sequences,
    context: int | np.ndarray | None,
    count: int,
    seed: int,
    moments: str | None = None,
    prior: bool = False,
    keep_samples: bool = True,
) -> Forecast:
    """Without `keep_samples`, `samples` comes back empty and only its summaries are kept."""
    model = posterior.model
    scaling, size = model.scaling, model.plan.latent_dim
    values = data.y.size * keep_samples + data.t.size * size
    check_size(
        count * values,
        "The number of predicted values",
        "Ask for fewer --samples, sequences or times.",
    )
    check_memory(
        COPIES * count * values * np.dtype(model.observation.dtype).itemsize,
        "The forecast",
        "Ask for fewer --samples, sequences or times.",
    )
    whole = model.batch(data, context=context)
    totals = _Totals(model, whole, count, keep_samples)
    for draws, sites in site_chunks(posterior, count, seed, prior):
        for top in range(0, len(data), _SEQUENCES_AT_ONCE):
            key = seed, Stream.FORECAST, draws.start, top
            batch = whole.select(slice(top, top + _SEQUENCES_AT_ONCE)).unobserved()
            try:
                for some, pieces, run in posterior.replays(sites, batch, key, moments, prior):
                    with seeded(*pieces.key, Stream.OBSERVATION_NOISE):
                        totals.add(run, pieces, draws.start + some.start, top)
            except DivergenceError as error:
                raise located(error, data, top) from None
    given = data.context_rows(context) & (not prior)
    mean, samples, latent = totals.means / count, totals.samples, totals.latent
    spread = np.sqrt((totals.squares / count - (totals.sums / count) ** 2).clip(0))
    density = totals.density.cpu().numpy() - math.log(count)
    density = density + model.likelihood.log_jacobian(whole.y.cpu().numpy())
    if not scaling.is_images and count > 1:
        unreliable = totals.spiky()
        if posterior.calibration.corrects and not prior:
            ahead = _rows_ahead(data, given, scaling.spacing)
            samples = _stretched(model, posterior.calibration, samples, ahead)
            latent = posterior.calibration.stretched(latent, ahead)
            if model.likelihood.is_curved:
                mean = mean + (samples - totals.samples).mean(0)
            spread, unreliable = samples.std(0), unreliable | (ahead > 0)[..., None]
        _smooth(density, unreliable, samples, scaling, scaling.select(data.y))
    latent = model.process.units.state.to_user(torch.from_numpy(latent)).numpy()
    density[~whole.mask.expand_as(whole.y).cpu().numpy()] = np.nan
    mean, samples = scaling.with_constants(mean), scaling.with_constants(samples)
    spread, density = scaling.with_constants(spread, 0), scaling.with_constants(density, np.nan)
    padding = np.isnan(data.t)
    for array in (mean[None], spread[None], samples, latent):
        array[:, padding] = np.nan
    names = tuple(model.plan.physics.states) if model.plan.physics else ()
    return Forecast(data, given, mean, spread, samples, latent, density, names)


def site_chunks(
    posterior: Posterior, count: int, seed: int, prior: bool
) -> Iterator[tuple[slice, Sites]]:
    """The draws of the sites, a few at a time. One seed gives the same ones to every question."""
    for first in range(0, count, posterior.draws_at_once):
        draws = slice(first, min(first + posterior.draws_at_once, count))
        with seeded(seed, Stream.GLOBAL_SITES, first):
            sites = posterior.sites(draws.stop - first, prior, first)
        yield draws, sites


class _Totals:
    """Keeps the running sums of what the replays emit."""

    def __init__(self, model: LatentModel, batch: Batch, count: int, keep_samples: bool) -> None:
        self.model, self.batch = model, batch
        dtype = model.observation.dtype
        self.means, self.sums, self.squares = np.zeros((3, *batch.y.shape), dtype)
        self.samples = np.zeros((count if keep_samples else 0, *batch.y.shape), dtype)
        self.latent = np.zeros((count, *batch.t.shape, model.plan.latent_dim), dtype)
        self.squares_of_means, self.noise_squares = np.zeros((2, *batch.y.shape), dtype)
        self.density = torch.full_like(batch.y, -torch.inf)
        # Sums of squares are taken around the channel's centre, where they do not cancel.
        self.centre = model.scaling.restore(np.zeros(model.scaling.modelled, dtype))

    def add(self, run: Replay, pieces: Pieces, first_draw: int, first_sequence: int) -> None:
        (piece, row), (sequence, time) = pieces.places()
        sequence = sequence + first_sequence
        if self.batch.mask[sequence, time].any():
            truth = torch.zeros_like(pieces.batch.y)
            truth[piece, row] = self.batch.y[sequence, time]
            each = run.emission.distribution.log_prob(truth).logsumexp(0)[piece, row]
            self.density[sequence, time] = torch.logaddexp(self.density[sequence, time], each)
        mean, drawn = run.emission.mean_and_draw()
        try:
            drawn = self.model.observation.checked(mean, drawn)
        except DivergenceError as error:
            raise pieces.located(error) from None
        inside = piece.cpu().numpy(), row.cpu().numpy()
        outside = sequence.cpu().numpy(), time.cpu().numpy()
        draws, away = slice(first_draw, first_draw + len(drawn)), drawn - self.centre
        self.means[outside] += mean.sum(0)[inside]
        self.sums[outside] += away.sum(0)[inside]
        self.squares[outside] += np.einsum("s...,s...->...", away, away)[inside]
        if len(self.samples):
            self.squares_of_means[outside] += np.square(mean - self.centre).sum(0)[inside]
            self.noise_squares[outside] += np.square(drawn - mean).sum(0)[inside]
            self.samples[draws, *outside] = drawn[:, *inside]
        self.latent[draws, *outside] = run.path.cpu().numpy()[:, *inside]

    def spiky(self) -> np.ndarray:
        """Where the mixture over the draws has gaps."""
        count = len(self.samples)
        between = self.squares_of_means / count - (self.means / count - self.centre) ** 2
        return is_spiky(self.noise_squares / count, between, count)


def _rows_ahead(data: Sequences, given: np.ndarray, spacing: float) -> np.ndarray:
    """In typical gaps of the training data, so that the other times asked for play no part."""
    last = np.where(given, data.t, -np.inf).max(1, keepdims=True)
    return np.nan_to_num((data.t - last) / spacing)


def _stretched(
    model: LatentModel, calibration: Calibration, samples: np.ndarray, ahead: np.ndarray
) -> np.ndarray:
    with np.errstate(all="ignore"):  # padding holds no values yet
        values = calibration.stretched(model.scaling.channel_units.to_model(samples), ahead)
    return np.where((ahead > 0)[..., None], model.scaling.restore(values), samples)


def _smooth(
    density: np.ndarray, where: np.ndarray, samples: np.ndarray, scaling: Scaling, y: np.ndarray
) -> None:
    rows = (where & ~np.isnan(y)).any(-1)
    if not rows.any():
        return
    values = scaling.channel_units.to_model(y[rows])
    smooth = smooth_log_density(scaling.channel_units.to_model(samples[:, rows]), values)
    usable = where[rows] & np.isfinite(smooth)  # equal samples have no smooth density
    density[rows] = np.where(
        usable, smooth - scaling.channel_units.log_slope(values), density[rows]
    )


def located(error: DivergenceError, data: Sequences, top: int) -> DivergenceError:
    if error.row is None or error.column is None:
        return error
    row = top + error.row
    times = data.t[row, : error.column + 1]
    time = data.labels.shown(times[np.isfinite(times)][-1:])[0]
    return DivergenceError(
        f"The forecast of sequence {data.labels.ids[row]} diverges at time {time}: a drawn field "
        "carries the state off to infinity. Forecast to an earlier time, train for longer, or "
        "use a prior without a linear part, such as rbf.",
        row,
        error.column,
    )
