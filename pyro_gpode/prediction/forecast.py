"""Predictive samples in the user's units, made a few draws and sequences at a time."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from pyro_gpode.data.angles import Turns, whole_turns
from pyro_gpode.data.batch import Batch
from pyro_gpode.data.outputs import output_file
from pyro_gpode.data.scaling import Scaling
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import DivergenceError, UsageError, check_memory, check_size
from pyro_gpode.inference.base import Pieces
from pyro_gpode.models import LatentModel
from pyro_gpode.models.replay import Replay
from pyro_gpode.prediction import export
from pyro_gpode.prediction.crossing import Crossing
from pyro_gpode.prediction.density import is_spiky, smooth_log_density
from pyro_gpode.prediction.pixels import PixelErrors
from pyro_gpode.prediction.posterior import Posterior
from pyro_gpode.prediction.questions import Question, located, replays
from pyro_gpode.randomness import Stream, seeded

COPIES = 4
"""Of the samples: one without noise, and others while they are converted and sorted."""

PIXELS_AT_ONCE = 200_000

SUMMARIES = 6
"""Arrays of the size of the data that a forecast holds besides its samples."""


@dataclass(frozen=True)
class Forecast:
    """Predictions at the times of `data`, context included. Padding is NaN."""

    data: Sequences
    given: np.ndarray
    """`(sequence, time)`: the rows that the prediction was given."""
    mean: np.ndarray
    """`(sequence, time, *event)`."""
    std: np.ndarray
    """The spread of `samples`. For images, this and `quantile` include the decoder's error."""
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
    ran_away: float = 0.0
    """The share of the drawn paths that blew up. Other draws stand in for them."""
    surprise: np.ndarray | None = None
    """`(sequence,)`: for images, how unlike the model the frames given are, in standard units."""
    pixel_errors: PixelErrors | None = None
    noise_free: np.ndarray | None = None
    """For tables, `samples` without the measurement noise."""

    @property
    def t(self) -> np.ndarray:
        """`(sequence, time)`. Dates are seconds since 1970."""
        return self.data.t

    def quantile(self, levels: float | list[float]) -> np.ndarray:
        """Quantiles of the samples, in the user's units.

        Args:
            levels: One or several numbers between 0 and 1.

        Returns:
            `(level, sequence, time, *event)`, or without the first axis for a single level.
        """
        if self.pixel_errors is None:
            return np.quantile(self.samples, levels, axis=0)
        rows = self.samples.reshape(len(self.samples), self.t.size, -1)
        parts = np.array_split(rows, min(self.t.size, self.mean.size // PIXELS_AT_ONCE + 1), 1)
        found = [np.quantile(self.pixel_errors.added_to(part), levels, axis=0) for part in parts]
        return np.concatenate(found, -2).reshape(*np.shape(levels), *self.mean.shape)

    def first_crossing(
        self, name: str, below: float | None = None, above: float | None = None
    ) -> Crossing:
        """When each noise-free path first passes a threshold, after the rows given.

        Args:
            name: A channel, or a state that the physics names.
            below, above: The threshold, in the user's units. Give one of the two.

        Returns:
            The `times`, with `probability(by)`, `quantile(levels)` and the share that `never` do.
        """
        channels = self.data.labels.channels
        if self.noise_free is None:
            raise UsageError("A forecast of images has no channel to cross a threshold.")
        if name not in (names := [*channels, *self.state_names]):
            raise UsageError(f"There is no {name!r}, only: {', '.join(dict.fromkeys(names))}.")
        threshold = above if below is None else below
        if (
            (below is None) == (above is None)
            or not isinstance(threshold, Real)
            or math.isnan(threshold)
        ):
            raise UsageError("Give one number, as either below= or above=.")
        if name in channels:
            paths = self.noise_free[..., channels.index(name)]
        else:
            paths = self.latent[..., self.state_names.index(name)]
        excess = (paths - float(threshold)) * (1 if below is None else -1)
        return Crossing.of(excess, self.t, self.given, self.data.labels)

    def to_frame(self) -> pd.DataFrame:
        """A row for each time, with the mean and quantiles of each channel and named state."""
        if self.data.is_images:
            raise UsageError("A forecast of images has no table. Use its arrays, or result.track.")
        channels = self.data.labels.channels
        hidden = [k for k, name in enumerate(self.state_names) if name not in channels]
        states, names = self.latent[..., hidden], channels + [self.state_names[k] for k in hidden]
        mean = np.concatenate([self.mean, states.mean(0)], -1)
        return export.summary_table(
            self.data, names, mean, np.concatenate([self.samples, states], -1)
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the arrays to `.npz`, or the table to `.csv`. A file of data is never replaced.

        Args:
            path: Its suffix says which. An earlier forecast there is replaced.
        """
        path = Path(path)
        export.check_format(path, self.data.is_images)
        if path.suffix.lower() == ".csv":
            export.save_table(self.to_frame(), path, self.data.labels)
            return
        arrays = {name: getattr(self, name) for name in ("t", "mean", "samples", "latent")}
        if self.state_names:
            arrays["state_names"] = np.array(self.state_names)
        with output_file(path, self.data.labels) as file:
            np.savez(file, **arrays)

    def _wrapped(self, turns: Turns) -> Forecast:
        """With each angle's samples moved together by whole turns, so that their spread stays: next
        to the measured value if there is one, and else with their median in its range."""
        if not turns:
            return self
        data, median = self.data, np.median(self.samples, 0)
        y = data.y - whole_turns(data.y, turns)
        nearest = tuple((channel, -turn / 2, turn) for channel, _, turn in turns)
        shift = np.where(np.isnan(y), whole_turns(median, turns), whole_turns(median - y, nearest))
        wrapped = Sequences(y, data.t, data.u, data.labels)
        return replace(self._mapped(lambda values: values - shift), data=wrapped)

    def _shifted(self, scaling: Scaling, offsets: np.ndarray) -> Forecast:
        """By `(time, modelled channel)`, in the model's units."""
        units = scaling.channel_units
        return self._mapped(
            lambda y: scaling.with_constants(
                scaling.restore(units.to_model(scaling.select(y)) + offsets)
            )
        )

    def _mapped(self, change: Callable[[np.ndarray], np.ndarray]) -> Forecast:
        assert self.noise_free is not None
        mean, samples, noise_free = map(change, (self.mean, self.samples, self.noise_free))
        return replace(self, mean=mean, samples=samples, noise_free=noise_free)

    def _only(self, rows: np.ndarray) -> Forecast:
        """At the rows that this `(sequence, time)` mask marks."""
        data = self.data.packed(rows)
        order = np.argsort(~rows, kind="stable")[:, : data.t.shape[1]]
        index, padding = (np.arange(len(rows))[:, None], order), np.isnan(data.t)
        mean, std, density = (array[index] for array in (self.mean, self.std, self.log_density))
        samples, latent = self.samples[:, *index], self.latent[:, *index]
        noise_free = None if self.noise_free is None else self.noise_free[:, *index]
        for array in (mean[None], std[None], density[None], samples, latent, noise_free):
            if array is not None:
                array[:, padding] = np.nan
        given = self.given[index] & ~padding
        found = Forecast(data, given, mean, std, samples, latent, density, self.state_names)
        return replace(found, ran_away=self.ran_away, noise_free=noise_free)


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
    totals = _Totals(model, batch, count, pixels)
    try:
        for draws, pieces, run in replays(posterior, question, count, seed, moments):
            with seeded(*pieces.key, Stream.OBSERVATION_NOISE):
                totals.add(run, pieces, draws)
    except DivergenceError as error:
        raise located(error, data, model.plan) from None
    mean, spread = totals.finish(count)
    samples, latent, density = totals.samples, totals.latent, totals.density.cpu().numpy()
    density += model.likelihood.log_jacobian(batch.y.cpu().numpy()) - math.log(count)
    if not scaling.is_images and count > 1:
        _smooth(density, totals.spiky(mean), samples, scaling, scaling.select(data.y))
    latent = model.process.units.state.to_user(torch.from_numpy(latent)).numpy()
    density[~batch.mask.expand_as(batch.y).cpu().numpy()] = np.nan
    mean, samples = scaling.with_constants(mean), scaling.with_constants(samples)
    spread, density = scaling.with_constants(spread, 0), scaling.with_constants(density, np.nan)
    padding = np.isnan(data.t)
    noise_free = None if scaling.is_images else scaling.with_constants(totals.noise_free)
    for array in (mean[None], spread[None], samples, latent, noise_free):
        if array is not None:
            array[:, padding] = np.nan
    names = tuple(model.plan.physics.states) if model.plan.physics else ()
    return Forecast(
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


@torch.inference_mode(False)
@torch.no_grad()
def pointwise_log_likelihood(
    posterior: Posterior, question: Question, count: int, seed: int
) -> np.ndarray:
    """`(draw, measurement)`: of each given value, along the paths that `forecast` draws."""
    batch, likelihood = question.batch, posterior.model.likelihood
    scores = batch.y.new_zeros(count, *batch.y.shape)
    for draws, pieces, run in replays(posterior, question, count, seed):
        inside, outside = pieces.places()
        truth = torch.zeros_like(pieces.batch.y)
        truth[inside] = batch.y[outside]
        scores[draws, *outside] = run.emission.distribution.log_prob(truth)[:, *inside]
    in_user_units = scores.double().cpu().numpy() + likelihood.log_jacobian(batch.y.cpu().numpy())
    return in_user_units[:, batch.unobserved().mask.cpu().numpy()]


def _check_room(model: LatentModel, data: Sequences, count: int, pixels: np.ndarray | None) -> None:
    remedy = "Ask for fewer --samples, sequences or times."
    kept = data.y[0, 0].size if pixels is None else len(pixels)
    values = count * data.t.size * (kept + model.plan.latent_dim)
    check_size(values, "The number of predicted values", remedy)
    held = COPIES * values + SUMMARIES * data.y.size
    check_memory(held * np.dtype(model.observation.dtype).itemsize, "The forecast", remedy)


class _Totals:
    """Keeps the running sums of what the replays emit."""

    def __init__(
        self, model: LatentModel, batch: Batch, count: int, pixels: np.ndarray | None
    ) -> None:
        self.model, self.batch, self.pixels = model, batch, pixels
        self.paths = self.runaways = 0
        dtype = model.observation.dtype
        self.means: np.ndarray = np.zeros(batch.y.shape, dtype)
        self.sums, self.squares = np.zeros_like(self.means), np.zeros_like(self.means)
        kept = batch.y.shape[2:] if pixels is None else pixels.shape
        self.samples = np.zeros((count, *batch.t.shape, *kept), dtype)
        self.noise_free: np.ndarray = np.zeros(
            0 if model.scaling.is_images else self.samples.shape, dtype
        )
        self.latent = np.zeros((count, *batch.t.shape, model.plan.latent_dim), dtype)
        self.squares_of_means, self.noise_squares = np.zeros((2, *batch.y.shape), dtype)
        self.density = torch.full_like(
            batch.y, -torch.inf, dtype=torch.from_numpy(self.means).dtype
        )
        # Sums of squares are taken around the channel's centre, where they do not cancel.
        self.centre = model.scaling.restore(np.zeros(model.scaling.modelled, dtype))

    def add(self, run: Replay, pieces: Pieces, draws: slice) -> None:
        (piece, row), (sequence, time) = pieces.places()
        self.paths, self.runaways = (
            self.paths + run.path.shape[:2].numel(),
            self.runaways + run.runaways,
        )
        if self.batch.mask[sequence, time].any():
            truth = torch.zeros_like(pieces.batch.y)
            truth[piece, row] = self.batch.y[sequence, time]
            each = run.emission.distribution.log_prob(truth).logsumexp(0)[piece, row]
            self.density[sequence, time] = torch.logaddexp(
                self.density[sequence, time], each.to(self.density)
            )
        mean, drawn = run.emission.mean_and_draw()
        try:
            drawn = self.model.observation.checked(mean, drawn)
        except DivergenceError as error:
            raise pieces.located(error) from None
        inside = piece.cpu().numpy(), row.cpu().numpy()
        outside = sequence.cpu().numpy(), time.cpu().numpy()
        away = drawn - self.centre
        self.means[outside] += mean.sum(0)[inside]
        self.sums[outside] += away.sum(0)[inside]
        self.squares[outside] += np.einsum("s...,s...->...", away, away)[inside]
        if not self.model.scaling.is_images:
            self.noise_free[draws, *outside] = mean[:, *inside]
            self.squares_of_means[outside] += np.square(mean - self.centre).sum(0)[inside]
            self.noise_squares[outside] += np.square(drawn - mean).sum(0)[inside]
        if self.pixels is not None:
            drawn = drawn.reshape(*drawn.shape[:3], -1)[..., self.pixels]
        self.samples[draws, *outside] = drawn[:, *inside]
        self.latent[draws, *outside] = run.path.cpu().numpy()[:, *inside]

    def finish(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the spread. Films are large, so the sums turn into them in place."""
        for total in (self.means, self.sums, self.squares):
            total /= count
        self.squares -= np.square(self.sums, out=self.sums)
        return self.means, np.sqrt(self.squares.clip(0, out=self.squares), out=self.squares)

    def spiky(self, mean: np.ndarray) -> np.ndarray:
        """Where the mixture over the draws has gaps."""
        count = len(self.latent)
        between = self.squares_of_means / count - (mean - self.centre) ** 2
        return is_spiky(self.noise_squares / count, between, count)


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
