"""The running sums of what a forecast's replays emit, for frames and for channels."""

from __future__ import annotations

import math

import numpy as np
import torch

from pyro_gpode.forecasting.contexts.base import Pieces
from pyro_gpode.forecasting.density import is_spiky, smooth_log_density
from pyro_gpode.forecasting.forecast import Forecast
from pyro_gpode.forecasting.frame_forecast import FrameForecast
from pyro_gpode.forecasting.questions import Question
from pyro_gpode.models import LatentModel
from pyro_gpode.models.replay import Replay
from pyro_gpode.solvers.runaways import INFINITY

Array = np.ndarray
Places = tuple[Array, Array]
"""Of rows, by their sequences and their times."""

LARGEST_VALUE = 1e150
"""Past this, the square of a value is no longer finite."""


def totals_for(model: LatentModel, question: Question, count: int, pixels: Array | None) -> Totals:
    kind = Totals if model.observation.is_images else ChannelTotals
    return kind(model, question, count, pixels)


class Totals:
    """What every forecast keeps. Frames are too large to keep more."""

    forecast: type[Forecast] = FrameForecast
    noise_free: Array | None = None

    def __init__(
        self, model: LatentModel, question: Question, count: int, pixels: Array | None
    ) -> None:
        batch, dtype = question.batch, model.observation.dtype
        self.model, self.question, self.count, self.pixels = model, question, count, pixels
        self.paths = self.runaways = 0
        self.escaped = np.zeros((count, *batch.t.shape), bool)
        self.overflows = np.zeros(batch.t.shape, bool)
        self.means: Array = np.zeros(batch.y.shape, dtype)
        self.sums, self.squares = np.zeros_like(self.means), np.zeros_like(self.means)
        kept = batch.y.shape[2:] if pixels is None else pixels.shape
        self.samples: Array = np.zeros((count, *batch.t.shape, *kept), dtype)
        self.latent: Array = np.zeros((count, *batch.t.shape, model.plan.latent_dim), dtype)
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
        if self.question.batch.mask[sequence, time].any():
            truth = torch.zeros_like(pieces.batch.y)
            truth[piece, row] = self.question.batch.y[sequence, time]
            each = run.emission.distribution.log_prob(truth).logsumexp(0)[piece, row]
            self.density[sequence, time] = torch.logaddexp(
                self.density[sequence, time], each.to(self.density)
            )
        expected, drawn = self._values(*run.emission.mean_and_draw(), draws, inside, outside)
        away = drawn - self.centre
        self.means[outside] += expected.sum(0)[inside]
        self.sums[outside] += away.sum(0)[inside]
        self.squares[outside] += np.einsum("s...,s...->...", away, away)[inside]
        if self.pixels is not None:
            drawn = drawn.reshape(*drawn.shape[:3], -1)[..., self.pixels]
        self.samples[draws, *outside] = drawn[:, *inside]
        self.latent[draws, *outside] = run.path.cpu().numpy()[:, *inside]

    def finish(self) -> tuple[Array, Array, Array, Array]:
        """The mean, the spread, the log density and the states, all in the user's units. Films are
        large, so the sums turn into them in place."""
        for total in (self.means, self.sums, self.squares):
            total /= self.count
        self.squares -= np.square(self.sums, out=self.sums)
        spread = np.sqrt(self.squares.clip(0, out=self.squares), out=self.squares)
        density, y = self.density.cpu().numpy(), self.question.batch.y.cpu().numpy()
        density += self.model.likelihood.log_jacobian(y) - math.log(self.count)
        latent = self.model.process.units.state.to_user(torch.from_numpy(self.latent)).numpy()
        return self.means, spread, density, latent

    def _values(
        self, mean: Array, drawn: Array, draws: slice, inside: Places, outside: Places
    ) -> tuple[Array, Array]:
        """What the forecast's mean is the mean of, and the samples, as the user gets them."""
        return mean, drawn.clip(0, 1)


class ChannelTotals(Totals):
    """Channels also have paths without noise, and may be bounded at 0 or run off to infinity."""

    forecast = Forecast
    noise_free: Array

    def __init__(
        self, model: LatentModel, question: Question, count: int, pixels: Array | None
    ) -> None:
        super().__init__(model, question, count, pixels)
        self.noise_free = np.zeros_like(self.samples)
        self.squares_of_means, self.noise_squares = np.zeros((2, *self.means.shape))
        self.positive, self.conserved = model.scaling.positive, self._conserved()
        if self.positive is not None and question.told is not None:
            # A channel that a forecast is told to be negative can be so after all.
            is_negative = np.any(model.scaling.select(question.told) < 0, axis=0)
            self.positive = self.positive.unless(is_negative)

    def finish(self) -> tuple[Array, Array, Array, Array]:
        is_infinite = abs(self.latent) >= INFINITY / 2
        mean, spread, density, latent = super().finish()
        if self.count > 1:
            self._smooth(density, mean)
        if self.escaped.any():
            latent[is_infinite & self.escaped[..., None]] *= np.inf
            self._show_infinities(mean, spread)
        self.noise_free = self.model.scaling.with_constants(self.noise_free)
        return mean, spread, density, latent

    def _values(
        self, mean: Array, drawn: Array, draws: slice, inside: Places, outside: Places
    ) -> tuple[Array, Array]:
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
        self.noise_free[draws, *outside] = mean[:, *inside]
        self.squares_of_means[outside] += np.square(mean - self.centre).sum(0)[inside]
        self.noise_squares[outside] += np.square(drawn - mean).sum(0)[inside]
        return expected, drawn

    def _conserved(self) -> Array:
        """`(sum, modelled channel)`: the weights of the stated sums that hold channels alone."""
        channels = self.question.data.labels.channels
        sums = [one for one in self.model.plan.conserved or () if one.keys() <= set(channels)]
        weights = np.array([[one.get(name, 0.0) for name in channels] for one in sums])
        return self.model.scaling.select(weights) if sums else weights

    def _smooth(self, density: Array, mean: Array) -> None:
        """Where the mixture over the draws has gaps, the samples give the density."""
        scaling, count = self.model.scaling, self.count
        between = self.squares_of_means / count - (mean - self.centre) ** 2
        where = is_spiky(self.noise_squares / count, between, count)
        where &= scaling.margins(self.question.batch.y.cpu().numpy()) == 0
        y, units = scaling.select(self.question.data.y), scaling.channel_units
        rows = (where & ~np.isnan(y)).any(-1)
        if not rows.any():
            return
        values = units.to_model(y[rows])
        smooth = smooth_log_density(units.to_model(self.samples[:, rows]), values)
        usable = where[rows] & np.isfinite(smooth)  # equal samples have no smooth density
        density[rows] = np.where(usable, smooth - units.log_slope(values), density[rows])

    def _show_infinities(self, mean: Array, spread: Array) -> None:
        """Put the real infinity wherever the model's own has reached a channel."""
        scaling = self.model.scaling
        usual = abs(scaling.restore(np.array([[-1.0], [1.0]]) * np.ones(scaling.modelled))).max(0)
        is_infinite = self.escaped[..., None] & (abs(self.noise_free) > math.sqrt(INFINITY) * usual)
        self.noise_free[is_infinite] *= np.inf
        self.samples[is_infinite] = self.noise_free[is_infinite]
        with np.errstate(invalid="ignore"):  # paths that leave both ways have no mean
            mean[is_infinite.any(0)] = self.noise_free.mean(0)[is_infinite.any(0)]
        spread[is_infinite.any(0)] = np.inf
