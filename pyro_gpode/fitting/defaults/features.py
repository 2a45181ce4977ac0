"""A few linear features of each observation, which stand in for the state before training."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from scipy.ndimage import gaussian_filter

from pyro_gpode.data.smoothing import unexplained

_MOST_ROWS = 1500

EXACT_CHANNELS = 200
"""The leading axes of more are found by a randomized method."""

MOST_FACTORS, FACTOR_ROUNDS = 8, 6

LEAST_NOISE = 1e-4


@dataclass(frozen=True)
class Features:
    """`values = (observation - centre) @ projection`, each of unit variance."""

    values: np.ndarray
    """`(sequence, time, feature)`, NaN where missing."""
    centre: np.ndarray
    projection: np.ndarray | None = None
    loadings: np.ndarray | None = None
    """`(feature, channel)`: the way back to vectors."""
    noise: np.ndarray | None = None
    """`(channel,)`: what they leave of each."""
    complete: bool = True
    """Whether the features say most of what there is to say about an observation."""
    examples: tuple[np.ndarray, np.ndarray] | None = None
    """Some rows' features and their channels, if the way between them is curved. The `projection`
    and the `loadings` are then only the nearest linear maps."""

    @property
    def count(self) -> int:
        return self.values.shape[-1]


def of_vectors(y: np.ndarray, count: int | None) -> Features:
    """`count` principal components; by default enough for 95% of the variance, from 3 to 8."""
    channels = y.shape[-1]
    if count is not None and count >= channels:
        return Features(y, np.zeros(channels))
    observed = np.isfinite(y).any(-1)
    filled = interpolated(y)
    _, singular, axes = np.linalg.svd(
        _thinned(filled[observed], 20 * _MOST_ROWS), full_matrices=False
    )
    shares = np.cumsum(singular**2) / np.sum(singular**2)
    count = count or int(np.clip(np.searchsorted(shares, 0.95) + 1, 3, min(8, channels - 1)))
    axes = signed(np.pad(axes[:count], [(0, max(0, count - len(axes))), (0, 0)]))
    spread = (filled[observed] @ axes.T).std(0).clip(1e-3)
    values = np.where(observed[..., None], filled @ axes.T / spread, np.nan)
    return Features(values, np.zeros(channels), axes.T / spread, axes * spread[:, None])


def factors_of(y: np.ndarray, most: int | None) -> Features:
    """By factor analysis, in which each channel has noise of its own. Schwarz's criterion says how
    many factors there are, up to `most`."""
    observed, filled = np.isfinite(y).any(-1), interpolated(y)
    rows, channels = _thinned(filled[observed], _MOST_ROWS), y.shape[-1]
    best = None
    for count in range(1, min(most or MOST_FACTORS, channels - 1, max(1, len(rows) - 2)) + 1):
        noise = np.ones(channels)
        for _ in range(FACTOR_ROUNDS):
            axes = leading_axes(rows / noise, count)
            left = rows - (rows / noise @ axes.T) @ axes * noise
            share = (1 - np.square(axes).sum(0)).clip(1e-9)  # of its noise, which the axes leave
            noise = np.sqrt(np.square(left).mean(0) / share).clip(LEAST_NOISE)
        axes = leading_axes(rows / noise, count)
        sizes = np.square(rows / noise @ axes.T).mean(0).clip(1)
        misfit = np.square(rows / noise).mean(0).sum() + (np.log(sizes) + 1 - sizes).sum()
        cost = len(rows) * (misfit + 2 * np.log(noise).sum()) + count * channels * np.log(len(rows))
        if best is not None and cost > best[0]:
            break
        best = cost, axes, noise
    assert best is not None
    _, axes, noise = best
    spread = (filled[observed] / noise @ axes.T).std(0).clip(1e-3)
    projection, loadings = (axes / noise).T / spread, axes * noise * spread[:, None]
    values = np.where(observed[..., None], filled @ projection, np.nan)
    return Features(values, np.zeros(channels), projection, loadings, noise)


def of_images(y: np.ndarray, count: int | None) -> Features:
    """Principal components of blurred frames, leaving out those that earlier ones determine.

    A small moving object spreads over many components, most of them harmonics of its position.
    Blurring puts the position itself first.
    """
    observed = ~np.isnan(y.reshape(*y.shape[:2], -1)).all(-1)
    event, frames = y.shape[2:], y[observed].reshape(observed.sum(), -1)
    seen = np.isfinite(frames)
    centre = np.nansum(frames, 0) / seen.sum(0).clip(1).astype(np.float32)
    frames = np.nan_to_num(frames - centre, copy=False)

    sample = _thinned(frames, _MOST_ROWS)
    detail = _blurred(sample, event, 0.03)
    detail = detail @ leading_axes(detail, 20).T
    projection, complete = _components(sample, event, detail, 0.15, "constant")
    if complete:
        # Over a wide range of motion, the first component folds back unless the blur is wider.
        wider, enough = _components(sample, event, detail, 0.35, "reflect")
        projection = wider if enough and wider.shape[1] <= projection.shape[1] else projection
    projection = projection[:, :count]
    values = np.full((*observed.shape, projection.shape[1]), np.nan)
    values[observed] = frames @ projection
    return Features(values, centre, projection, complete=complete)


def _components(
    sample: np.ndarray, event: tuple[int, ...], detail: np.ndarray, share: float, edge: str
) -> tuple[np.ndarray, bool]:
    """Up to three axes, `(pixel, feature)`, and whether they determine the frames' `detail`."""
    # The blur is symmetric, so blurring an axis is the same as blurring every frame.
    axes = _blurred(leading_axes(_blurred(sample, event, share, edge), 8), event, share, edge).T
    scores = sample @ axes
    spread, place = scores.std(0).clip(1e-9), np.arange(len(sample))
    scores, chosen = scores / spread, [0]
    for candidate in np.flatnonzero(spread > 0.2 * spread[0])[1:]:
        if len(chosen) == 3:
            break
        if unexplained(scores[:, chosen], scores[:, [candidate]], place, 1).var() > 0.3:
            chosen.append(int(candidate))
    left = unexplained(scores[:, chosen], detail, place, 1)
    return axes[:, chosen] / spread[chosen], bool(left.var(0).sum() < 0.2 * detail.var(0).sum())


def _blurred(
    flat: np.ndarray, event: tuple[int, ...], share: float, edge: str = "constant"
) -> np.ndarray:
    frames, sigma = flat.reshape(-1, *event), share * max(event[-2:])
    return gaussian_filter(frames, sigma, mode=edge, axes=(-2, -1)).reshape(flat.shape)


def leading_axes(rows: np.ndarray, count: int) -> np.ndarray:
    if rows.dtype == np.float64 and rows.shape[1] <= EXACT_CHANNELS:
        return signed(np.linalg.eigh(rows.T @ rows)[1].T[::-1][:count])
    axes = torch.svd_lowrank(torch.from_numpy(rows), min(count + 6, *rows.shape), niter=4)[2]
    return signed(axes.T[:count].numpy())


def signed(axes: np.ndarray) -> np.ndarray:
    """Fix each axis's arbitrary sign, so that rounding cannot flip it."""
    return axes * np.where((axes**3).sum(1, keepdims=True) < 0, -1, 1).astype(axes.dtype)


def _thinned(rows: np.ndarray, most: int) -> np.ndarray:
    return rows[np.sort(np.random.default_rng(0).permutation(len(rows))[:most])]


def interpolated(y: np.ndarray) -> np.ndarray:
    filled, rows = y.copy(), np.arange(y.shape[1])
    for sequence, channel in np.argwhere(np.isnan(y).any(1)):
        series = filled[sequence, :, channel]
        seen = np.isfinite(series)
        series[:] = np.interp(rows, rows[seen], series[seen]) if seen.any() else 0
    return filled
