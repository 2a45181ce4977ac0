"""Draw a forecast from a posterior, a few draws and sequences at a time."""

from __future__ import annotations

import math

import numpy as np
import torch

from pyro_gpode.data.batch import Batch
from pyro_gpode.data.positive import Positive
from pyro_gpode.data.scaling import Scaling
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import (
    MAX_SOLVER_STEPS,
    DivergenceError,
    check_memory,
    check_size,
)
from pyro_gpode.forecasting.contexts.base import Pieces
from pyro_gpode.forecasting.density import is_spiky, smooth_log_density
from pyro_gpode.forecasting.forecast import Forecast
from pyro_gpode.forecasting.posterior import Posterior
from pyro_gpode.forecasting.questions import Question, located, replays
from pyro_gpode.models import LatentModel
from pyro_gpode.models.replay import Replay
from pyro_gpode.runtime.randomness import Stream, seeded
from pyro_gpode.solvers.runaways import INFINITY

COPIES = 4
"""Of the samples: one without noise, and others while they are converted and sorted."""

SUMMARIES = 6
"""Arrays of the size of the data that a forecast holds besides its samples."""

LONG_GAP = 1000
"""In solver steps."""

LARGEST_VALUE = 1e150
"""Past this, the square of a value is no longer finite."""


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
    positive = _positive(scaling, question.told)
    totals = _Totals(model, batch, count, pixels, positive, _conserved(model, data))
    for draws, pieces, run in replays(posterior, question, count, seed, moments):
        with seeded(*pieces.key, Stream.OBSERVATION_NOISE):
            totals.add(run, pieces, draws)
    if len(overflows := totals.overflows.T.nonzero()[0]):
        row = int(totals.overflows[:, overflows[0]].argmax())
        raise located(DivergenceError("", row, int(overflows[0])), data, model.plan)
    mean, spread = totals.finish(count)
    samples, latent, density = totals.samples, totals.latent, totals.density.cpu().numpy()
    density += model.likelihood.log_jacobian(batch.y.cpu().numpy()) - math.log(count)
    if not scaling.is_images and count > 1:
        is_spiked = totals.spiky(mean) & (scaling.margins(batch.y.cpu().numpy()) == 0)
        _smooth(density, is_spiked, samples, scaling, scaling.select(data.y))
    is_infinite = abs(latent) >= INFINITY / 2
    latent = model.process.units.state.to_user(torch.from_numpy(latent)).numpy()
    if totals.escaped.any() and not scaling.is_images:
        latent[is_infinite & totals.escaped[..., None]] *= np.inf
        totals.show_infinities(mean, spread)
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


def _positive(scaling: Scaling, told: np.ndarray | None) -> Positive | None:
    """A channel that a forecast is told to be negative can be so after all."""
    if scaling.positive is None or told is None:
        return scaling.positive
    return scaling.positive.unless(np.any(scaling.select(told) < 0, axis=0))


def _conserved(model: LatentModel, data: Sequences) -> np.ndarray:
    """`(sum, modelled channel)`: the weights of the stated sums that hold channels alone."""
    channels = [] if data.is_images else data.labels.channels
    sums = [one for one in model.plan.conserved or () if one.keys() <= set(channels)]
    weights = np.array([[one.get(name, 0.0) for name in channels] for one in sums])
    return model.scaling.select(weights) if sums else weights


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


class _Totals:
    """Keeps the running sums of what the replays emit."""

    def __init__(
        self,
        model: LatentModel,
        batch: Batch,
        count: int,
        pixels: np.ndarray | None,
        positive: Positive | None,
        conserved: np.ndarray,
    ) -> None:
        self.positive, self.conserved = positive, conserved
        self.model, self.batch, self.pixels = model, batch, pixels
        self.paths = self.runaways = 0
        self.escaped = np.zeros((count, *batch.t.shape), bool)
        self.overflows = np.zeros(batch.t.shape, bool)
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
        inside = piece.cpu().numpy(), row.cpu().numpy()
        outside = sequence.cpu().numpy(), time.cpu().numpy()
        self.paths += run.path.shape[:2].numel()
        if run.runaways is not None:
            here = int((run.runaways.lost | run.runaways.escaped)[..., -1].sum())
            self.runaways += max(here, run.lost_before)
            self.escaped[draws, *outside] = run.runaways.escaped.cpu().numpy()[:, *inside]
        if self.batch.mask[sequence, time].any():
            truth = torch.zeros_like(pieces.batch.y)
            truth[piece, row] = self.batch.y[sequence, time]
            each = run.emission.distribution.log_prob(truth).logsumexp(0)[piece, row]
            self.density[sequence, time] = torch.logaddexp(
                self.density[sequence, time], each.to(self.density)
            )
        mean, drawn = run.emission.mean_and_draw()
        drawn = self.model.observation.in_range(drawn)
        if not self.model.scaling.is_images:
            sizes = (abs(mean) + abs(drawn)).max(-1)[:, *inside]
            is_wild = np.isnan(sizes) | ((sizes > LARGEST_VALUE) & ~self.escaped[draws, *outside])
            self.overflows[outside] |= is_wild.any(0)
            mean, drawn = (part.clip(-LARGEST_VALUE, LARGEST_VALUE) for part in (mean, drawn))
        expected = mean
        if self.positive is not None:
            noise, exact = drawn - mean, self.positive.without_noise
            lifted = exact.to_user(mean)
            kept = exact.keeping_sums(mean, self.conserved) if len(self.conserved) else lifted
            centre, mean = mean + (kept - lifted), kept
            mirrored, drawn = map(self.positive.to_user, (centre - noise, drawn + (kept - lifted)))
            # Symmetric noise is as likely to go the other way, which steadies the mean.
            is_bent = (self.positive.knees > 0) & ~np.bool_(self.model.likelihood.is_curved)
            expected = np.where(is_bent, (drawn + mirrored) / 2, mean)
        away = drawn - self.centre
        self.means[outside] += expected.sum(0)[inside]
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

    def show_infinities(self, mean: np.ndarray, spread: np.ndarray) -> None:
        """Put the real infinity wherever the model's own has reached a channel."""
        scaling = self.model.scaling
        usual = abs(scaling.restore(np.array([[-1.0], [1.0]]) * np.ones(scaling.modelled))).max(0)
        is_infinite = self.escaped[..., None] & (abs(self.noise_free) > math.sqrt(INFINITY) * usual)
        self.noise_free[is_infinite] *= np.inf
        self.samples[is_infinite] = self.noise_free[is_infinite]
        with np.errstate(invalid="ignore"):  # paths that leave both ways have no mean
            mean[is_infinite.any(0)] = self.noise_free.mean(0)[is_infinite.any(0)]
        spread[is_infinite.any(0)] = np.inf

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
