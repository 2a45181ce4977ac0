"""One answer from the several models of a pool. Each sample is a whole path of one of them."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from scipy.special import logsumexp

from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import DivergenceError, NumericalError, UsageError
from pyro_gpode.forecasting.forecast import Forecast
from pyro_gpode.solvers.runaways import MOST_LOST

Member = TypeVar("Member")
Answer = TypeVar("Answer")
Moments = tuple[np.ndarray, np.ndarray]

STAND_INS, RECENT_VALUES = 64, 24

GOLDEN = (5**0.5 - 1) / 2


def answers(
    members: Sequence[tuple[float, Member]], ask: Callable[[Member], Answer]
) -> list[tuple[float, Answer]]:
    """Of the members that can answer, with weights that add up to 1 again.

    One that the new rows rule out has lost its claim to them. Paths that run away count as they do
    for one model: if they have too much of the weight, there is no answer.
    """
    found, refusals, ran_away = [], [], 0.0
    for weight, member in members:
        try:
            found.append((weight, ask(member)))
        except (NumericalError, UsageError) as error:
            refusals.append(error)
            if isinstance(error, DivergenceError):
                ran_away += error.ran_away * weight / sum(weight for weight, _ in members)
            if ran_away > MOST_LOST:
                raise
    if not found:
        raise refusals[0]
    total = sum(weight for weight, _ in found)
    if refusals:
        lost = 1 - total / sum(weight for weight, _ in members)
        warnings.warn(
            f"Models with {lost:.0%} of the pool's weight cannot answer this, and are left out. "
            f"{refusals[0]}",
            stacklevel=1,
        )
    return [(weight / total, answer) for weight, answer in found]


def still_on_scale(
    members: Sequence[tuple[float, Member]], fallen: Callable[[Member], list[str]]
) -> list[tuple[float, Member]]:
    """Without those whose curved scale some channel has `fallen` off, unless no other is left."""
    kept = [(weight, member) for weight, member in members if not fallen(member)]
    if not kept:
        warnings.warn(
            f"{fallen(members[0][1])[0]} falls so near 0 that on the model's curved scale it is "
            "far below all its training data. Fit with --scale plain, or leave --scale out.",
            stacklevel=1,
        )
    total = sum(weight for weight, _ in kept or members)
    return [(weight / total, member) for weight, member in kept or members]


def without_states(forecast: Forecast, states: int) -> Forecast:
    """`latent` is the heaviest member's, and that took no part."""
    return replace(forecast, latent=np.full((*forecast.latent.shape[:3], states), np.nan))


def pooled_forecast(
    members: Sequence[tuple[float, Member]],
    count: int,
    draw: Callable[[Member, int], Forecast],
    states: int,
) -> Forecast:
    """`draw` gives so many samples of a member. All of `latent` is the first member's, which has
    so many `states`."""
    if len(members) == 1:
        return draw(members[0][1], count)
    weights = np.array([weight for weight, _ in members])
    counts = np.bincount(_owners(weights, count), minlength=len(members))
    asked = [(weights[k], k) for k in range(len(members)) if counts[k] or k == 0]
    found = answers(asked, lambda k: (k, draw(members[k][1], int(counts[k]) if k else count)))
    places = [k for _, (k, _) in found]
    if len(found) < len(asked):
        left = [members[k] for k in places]
        others = pooled_forecast(left, count, draw, states)
        return others if places[0] == 0 else without_states(others, states)
    owners = np.searchsorted(places, _owners(weights, count))
    return _mixed([forecast for _, (_, forecast) in found], owners)


def on_new_ground(
    found: Forecast,
    given: np.ndarray,
    trained: Sequences,
    draw_wandering: Callable[[int], Forecast],
) -> Forecast:
    """The weights were earned within the training data's range, and a learned field leads back to
    it. So the member whose level wanders takes over the share of each sequence's samples that its
    last values `given` have outside that range."""
    rows, is_known = trained.y[trained.observed], np.isfinite(given)
    is_recent = is_known & (is_known[:, ::-1].cumsum(1)[:, ::-1] <= RECENT_VALUES)
    is_new = is_recent & ((given < np.nanmin(rows, 0)) | (given > np.nanmax(rows, 0)))
    shares = (is_new.sum(1) / is_recent.sum(1).clip(1)).max(1)
    if found.angles or not shares.any():
        return found
    count = len(found.samples)
    other, is_taken = draw_wandering(count), np.arange(count)[:, None] * 2**0.5 % 1 < shares
    assert found.noise_free is not None and other.noise_free is not None
    found.samples[is_taken], found.noise_free[is_taken] = (
        other.samples[is_taken],
        other.noise_free[is_taken],
    )
    both = np.stack([1 - shares, shares], -1)[:, None, None]
    mean = (np.stack([found.mean, other.mean], -1) * both).sum(-1)
    density = logsumexp(np.stack([found.log_density, other.log_density], -1), -1, b=both)
    return replace(found, mean=mean, std=found.samples.std(0), log_density=density)


def within_reach(
    found: Forecast, trained: Sequences, draw_linear: Callable[[int], Forecast]
) -> Forecast:
    """Far from all data, a curved field or scale rests on nothing. A path that goes further than
    the data's own extent beyond both that data and the linear member's paths has run away, and one
    of those stands in for it."""
    rows = trained.y[trained.observed]
    given = np.where(found.given[..., None], found.data.y, np.nan)
    low = np.fmin(np.nanmin(rows, 0), np.fmin.reduce(given, 1, keepdims=True))
    high = np.fmax(np.nanmax(rows, 0), np.fmax.reduce(given, 1, keepdims=True))

    def astray(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """`(sample, sequence)`."""
        is_far = abs(found.noise_free - (low + high) / 2) > 1.5 * (high - low)
        return np.asarray(is_far.any((2, 3)))

    if found.angles or not astray(low, high).any():
        return found
    try:
        linear = draw_linear(STAND_INS)
    except (NumericalError, UsageError):
        return found
    assert found.noise_free is not None and linear.noise_free is not None
    low = np.fmin(low, np.fmin.reduce(linear.noise_free, (0, 2))[:, None])
    high = np.fmax(high, np.fmax.reduce(linear.noise_free, (0, 2))[:, None])
    is_astray, samples, noise_free = astray(low, high), found.samples, found.noise_free
    others = (is_astray.cumsum(0) % STAND_INS)[is_astray], is_astray.nonzero()[1]
    samples[is_astray], noise_free[is_astray] = linear.samples[others], linear.noise_free[others]
    mean = np.where(
        np.any(is_astray, 0, keepdims=True).T[..., None], noise_free.mean(0), found.mean
    )
    ran_away = max(found.ran_away, float(is_astray.mean()))
    return replace(found, mean=mean, std=samples.std(0), ran_away=ran_away)


def _owners(weights: np.ndarray, count: int) -> np.ndarray:
    """The member of each sample. They take turns, so that any run of samples is a fair one."""
    turns = np.argsort(np.argsort(np.arange(count) * GOLDEN % 1))
    return np.searchsorted(weights.cumsum() / weights.sum(), (turns + 0.5) / count)


def _mixed(forecasts: list[Forecast], owners: np.ndarray) -> Forecast:
    """The first forecast has all the samples. Each other takes over those that it owns."""
    first = forecasts[0]
    shares = np.bincount(owners, minlength=len(forecasts)) / len(owners)
    samples, mean = first.samples, float(shares[0]) * first.mean
    for place, other in enumerate(forecasts[1:], 1):
        if other.whole_turns is not None:
            turns = other.whole_turns - first.whole_turns
            other = other._mapped(lambda values, turns=turns: values + turns)  # type: ignore[misc]
        samples[owners == place] = other.samples
        if first.noise_free is not None:
            first.noise_free[owners == place] = other.noise_free
        mean += shares[place] * other.mean
    densities = np.stack([one.log_density for one in forecasts], -1)
    return replace(
        first,
        mean=mean,
        std=first._spread_of_mixture(forecasts, shares, mean),
        log_density=logsumexp(densities, -1, b=shares),
        ran_away=float(shares @ [one.ran_away for one in forecasts]),
    )


def pooled_moments(found: list[tuple[float, Moments]], channels: int) -> Moments:
    """Of the mixture, in the first one's coordinates. Only the leading `channels` mean the same to
    all members, so under the others the rest keep the first's moments, and are independent."""
    shown, (first_mean, first_covariance) = slice(channels), found[0][1]
    parts = [found[0]]
    for weight, (own_mean, own_covariance) in found[1:]:
        mean, covariance = first_mean.copy(), first_covariance.copy()
        covariance[..., shown, :] = covariance[..., shown] = 0
        mean[..., shown] = own_mean[..., shown]
        covariance[..., shown, shown] = own_covariance[..., shown, shown]
        parts.append((weight, (mean, covariance)))
    centre = np.sum([weight * mean for weight, (mean, _) in parts], 0)
    spreads = [
        weight * (covariance + (mean - centre)[..., None] * (mean - centre)[..., None, :])
        for weight, (mean, covariance) in parts
    ]
    return centre, np.sum(spreads, 0)
