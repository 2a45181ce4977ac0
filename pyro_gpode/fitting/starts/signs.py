"""Condition Laplace's Gaussian on the stated signs, by expectation propagation (Minka, 2001)."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import log_ndtr
from torch import Tensor

from pyro_gpode.data.sequences import Sequences
from pyro_gpode.fields.free_values import OwnSite, at
from pyro_gpode.fields.signs import POINTS
from pyro_gpode.models import LatentModel

Array = np.ndarray

AROUND = 0.25
"""How far the points scatter from the data's own, in standard deviations."""

SOFTNESS = 0.02
"""A probit's width, as a share of the posterior spread that its slope has without it."""

ALIKE = 0.8
"""A correlation of two slopes."""

LINEARIZATIONS, SWEEPS, DAMPING, NUDGE = 3, 12, 0.7, 0.1


class Conditioned(NamedTuple):
    mean: Array
    covariance: Array
    log_probability: float
    """Of the factors, under the Gaussian that they met."""


def place_signs(model: LatentModel, x: Tensor) -> None:
    """In and around the field's arguments `(row, argument)`. None goes below a 0 that the data
    stays above, where a slope may well have the other sign."""
    assert model.process.signs is not None
    signs, generator = model.process.signs, torch.Generator().manual_seed(0)
    x = x.double().cpu()
    edges = torch.cat([x.argmin(0), x.argmax(0)])
    rows = torch.cat([edges, torch.randint(len(x), (POINTS,), generator=generator)])[:POINTS]
    points = x[rows] + AROUND * x.std(0) * torch.randn(x[rows].shape, generator=generator)
    units = signs.units, model.process.units.inputs
    zeros = torch.cat([one.to_model(0 * one.scale) for one in units])
    own, least = points[:, : len(zeros)], x.amin(0)[: len(zeros)]
    is_positive = least > zeros - AROUND
    own.copy_(torch.where(is_positive, own.maximum(zeros + AROUND / 4), own))
    signs.points.copy_(points)
    signs.softness.fill_(SOFTNESS)


@torch.no_grad()
def given_signs(
    model: LatentModel, described: dict[str, OwnSite], centre: Tensor, root: Tensor
) -> tuple[Tensor, Tensor]:
    """The mean and the root of a Gaussian over the free values of these sites, after conditioning.
    The slopes are linear in the weights, and nearly so in all else."""
    signs = model.process.signs
    assert signs is not None

    def linearized(free: Tensor, directions: Tensor) -> tuple[Array, Array]:
        """The margins, and their slopes along each column of `directions`."""
        moved = torch.cat([free[None], free + NUDGE * directions.T])
        sites = model.process.flatten(at(described, moved))
        margins = signs.margins(model.process.field(sites)).flatten(1).double().cpu().numpy()
        return margins[0], (margins[1:] - margins[0]).T / NUDGE

    whitened = np.zeros(len(centre))
    for done in range(LINEARIZATIONS):
        margins, slopes = linearized(centre + root @ torch.tensor(whitened), root)
        if not done:
            spreads = np.linalg.norm(slopes, axis=1).reshape(POINTS, -1)
            softness = SOFTNESS * np.median(spreads, 0).clip(1e-4)
        widths = np.tile(softness, POINTS)
        found = conditioned((margins - slopes @ whitened) / widths, slopes / widths[:, None])
        whitened, before = found.mean, (margins - slopes @ whitened, slopes)
    mean = centre + root @ torch.tensor(whitened)
    margins, slopes = linearized(mean, torch.eye(len(mean)).to(mean))
    prior = margins - slopes @ mean.numpy(), slopes
    signs.softness.copy_(torch.tensor(softness))
    signs.log_odds.fill_(log_probability(*before, widths) - log_probability(*prior, widths))
    return mean, root @ torch.tensor(np.linalg.cholesky(found.covariance))


@torch.no_grad()
def condition_population(model: LatentModel, data: Sequences, paths: Tensor) -> None:
    """The signs are those of the typical subject's field, around `(sequence, time, state)`."""
    if model.process.signs is None:
        return
    assert model.mode is not None
    batch, mode = model.batch(data), model.mode
    inputs = model.forcing.schedule(batch.t, batch.u).seen
    place_signs(model, torch.cat([paths.to(inputs), inputs], -1)[torch.tensor(np.isfinite(data.t))])
    before = mode.point.shared
    found = given_signs(model, model.population.shared, before.cpu(), mode.shared_root.cpu())
    shared, root = (part.to(before) for part in found)
    slope = mode.own_slope + mode.cross_information @ (shared - before)
    point = replace(mode.point, shared=shared)
    model.mode = replace(mode, point=point, shared_root=root, own_slope=slope)


def log_probability(offsets: Array, slopes: Array, widths: Array) -> float:
    """That all of `offsets + slopes w` are positive. Expectation propagation would count each of
    many alike factors again, so only the most demanding of those is kept."""
    offsets, slopes = offsets / widths, slopes / widths[:, None]
    spreads = np.sqrt(1 + np.square(slopes).sum(1))
    correlations = slopes @ slopes.T / np.outer(spreads, spreads)
    kept: list[int] = []
    for k in np.argsort(offsets / spreads):
        if correlations[k, kept].max(initial=0) < ALIKE:
            kept.append(k)
    return conditioned(offsets[kept], slopes[kept]).log_probability


def conditioned(offsets: Array, slopes: Array) -> Conditioned:
    """A standard normal `w`, times the factors `Phi(offsets + slopes w)`.

    Each factor is replaced by `exp(shift * s - precision * s^2 / 2)` in its own `s = slopes w`,
    which gives `s` the moments that the factor would beside all the other replacements.
    """
    precisions, shifts, logs = np.zeros((3, len(offsets)))
    mean, covariance = np.zeros(slopes.shape[1]), np.eye(slopes.shape[1])
    for _ in range(SWEEPS):
        for k, row in enumerate(slopes):
            shared = covariance @ row
            now, variance = row @ mean, row @ shared
            without = 1 - precisions[k] * variance
            if without < 1e-9:
                continue
            location, location_variance = (now - shifts[k] * variance) / without, variance / without
            spread = math.sqrt(1 + location_variance)
            z = (offsets[k] + location) / spread
            gradient = math.exp(-z * z / 2 - log_ndtr(z)) / math.sqrt(2 * math.pi) / spread
            curvature = min(max(gradient * (gradient + z / spread), 0), 1 / spread**2)
            precision = curvature / (1 - curvature * location_variance)
            shift = gradient + precision * (location + location_variance * gradient)
            more, further = DAMPING * (precision - precisions[k]), DAMPING * (shift - shifts[k])
            precisions[k], shifts[k] = precisions[k] + more, shifts[k] + further
            logs[k] = log_ndtr(z) - _log_mean(precisions[k], shifts[k], location, location_variance)
            if abs(more) * variance + abs(further) * math.sqrt(variance) > 1e-9:
                mean = mean + shared * (further - more * now) / (1 + more * variance)
                covariance -= np.outer(shared, shared * (more / (1 + more * variance)))
    information = np.eye(len(mean)) + slopes.T @ (precisions[:, None] * slopes)
    covariance = np.linalg.inv(information)
    mean = covariance @ (shifts @ slopes)
    log_probability = logs.sum() + (shifts @ slopes @ mean - np.linalg.slogdet(information)[1]) / 2
    return Conditioned(mean, (covariance + covariance.T) / 2, float(log_probability))


def _log_mean(precision: float, shift: float, location: float, variance: float) -> float:
    """Of a replacement, under a normal `s`."""
    scale = 1 + precision * variance
    exponent = shift**2 * variance + 2 * shift * location - precision * location**2
    return (exponent / scale - math.log(scale)) / 2
