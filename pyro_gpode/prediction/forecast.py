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
from torch import Tensor

from pyro_gpode.data.batch import Batch
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import DivergenceError, check_size
from pyro_gpode.fields.process import Sites
from pyro_gpode.models import LatentModel
from pyro_gpode.prediction import export
from pyro_gpode.prediction.posterior import Posterior
from pyro_gpode.randomness import seeded

_DRAWS_AT_ONCE = 32
_SEQUENCES_AT_ONCE = 64
_VALUES_AT_ONCE = 4_000_000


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
    """Of each value in `data`, under the mixture over samples; NaN where there is none."""

    @property
    def t(self) -> np.ndarray:
        """`(sequence, time)`. Dates are seconds since 1970."""
        return self.data.t

    def quantile(self, levels: float | list[float]) -> np.ndarray:
        return np.quantile(self.samples, levels, axis=0)

    def to_frame(self) -> pd.DataFrame:
        """A row for each time, with each channel's mean and quantiles under the user's names."""
        return export.to_frame(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the arrays to `.npz`, or the table to `.csv`."""
        export.save(self, Path(path))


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
    model = posterior.pair.model
    scaling, size = model.scaling, model.settings.latent_dim
    values = data.y.size * keep_samples + data.t.size * size
    check_size(
        count * values,
        "The number of predicted values",
        "Ask for fewer --samples, sequences or times.",
    )
    whole = model.batch(data, context=context)
    totals = _Totals(model, whole, count * keep_samples)
    latent = np.empty((count, *data.t.shape, size), np.float32 if data.is_images else np.float64)
    for draws, sites in site_chunks(posterior, count, seed, prior):
        for top in range(0, len(data), _SEQUENCES_AT_ONCE):
            which, key = slice(top, top + _SEQUENCES_AT_ONCE), (seed, 11, draws.start, top)
            batch = whole.select(which).unobserved()
            try:
                if prior:
                    with seeded(*key):
                        path = model.prior_paths(sites, batch, moments)
                else:
                    path = posterior.paths(sites, batch, key, moments)
                with seeded(*key, 2):
                    totals.add(path, draws, which)
            except DivergenceError as error:
                raise located(error, data, top) from None
            latent[draws, which] = model.process.units.to_user(path.double()).cpu().numpy()
    mean = totals.means / count
    spread = np.sqrt((totals.squares / count - (totals.sums / count) ** 2).clip(0))
    density = totals.density.cpu().numpy() - math.log(count)
    density = density + model.likelihood.log_jacobian(whole.y.cpu().numpy())
    density[~whole.mask.expand_as(whole.y).cpu().numpy()] = np.nan
    mean, samples = scaling.with_constants(mean), scaling.with_constants(totals.samples)
    spread, density = scaling.with_constants(spread, 0), scaling.with_constants(density, np.nan)
    padding = np.isnan(data.t)
    for array in (mean[None], spread[None], samples, latent):
        array[:, padding] = np.nan
    return Forecast(
        data, data.context_rows(context) & (not prior), mean, spread, samples, latent, density
    )


def site_chunks(
    posterior: Posterior, count: int, seed: int, prior: bool
) -> Iterator[tuple[slice, Sites]]:
    """The draws of the sites, a few at a time. One seed gives the same ones to every question."""
    for first in range(0, count, _DRAWS_AT_ONCE):
        draws = slice(first, min(first + _DRAWS_AT_ONCE, count))
        with seeded(seed, 10, first):
            sites = posterior.sites(draws.stop - first, prior, first)
        yield draws, sites


class _Totals:
    """Decodes paths in pieces, and keeps the running sums of what comes out."""

    def __init__(self, model: LatentModel, batch: Batch, kept: int) -> None:
        self.model, self.batch = model, batch
        dtype = np.float32 if model.scaling.is_images else np.float64
        self.means, self.sums, self.squares = np.zeros((3, *batch.y.shape), dtype)
        self.samples = np.empty((kept, *batch.y.shape), dtype)
        self.density = torch.full_like(batch.y, -torch.inf)
        # Sums of squares are taken around the channel's centre, where they do not cancel.
        self.centre = model.scaling.restore(np.zeros(model.scaling.modelled, dtype))

    def add(self, path: Tensor, draws: slice, which: slice) -> None:
        likelihood = self.model.likelihood
        step = max(1, _VALUES_AT_ONCE // (len(path) * self.batch.y[which, 0].numel()))
        for first in range(0, path.shape[2], step):
            index = which, slice(first, first + step)
            decoded = self.model.decode(path[:, :, index[1]])
            mean, drawn = likelihood.mean(decoded), likelihood.draw(decoded)
            if self.model.scaling.is_images:
                drawn = drawn.clip(0, 1)
            elif (wild := ~(np.abs(mean) + np.abs(drawn) < 1e150)).any():
                column, row = np.argwhere(wild.any((0, 3)).T)[0]
                raise DivergenceError("The values overflow.", int(row), first + int(column))
            self.means[index] += mean.sum(0)
            self.sums[index] += (away := drawn - self.centre).sum(0)
            self.squares[index] += np.einsum("s...,s...->...", away, away)
            if len(self.samples):
                self.samples[draws, which, index[1]] = drawn
            if self.batch.mask[index].any():
                each = likelihood(decoded).log_prob(self.batch.y[index]).logsumexp(0)
                self.density[index] = torch.logaddexp(self.density[index], each)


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
