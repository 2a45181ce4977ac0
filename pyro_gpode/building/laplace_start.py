"""Put the second-order fit's mode into a model, and leave its Gaussian there for the guide."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from pyro_gpode.building.start import for_guides, lift_of
from pyro_gpode.building.survey import Survey
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.fields.free_values import places_of, shared_sites, size_of
from pyro_gpode.fields.process import FieldProcess
from pyro_gpode.fields.terms import Term
from pyro_gpode.kernels import Polynomial
from pyro_gpode.kernels.of_codes import CodesKernel
from pyro_gpode.laplace import prior
from pyro_gpode.laplace.bases import Bumps
from pyro_gpode.laplace.checks import is_law
from pyro_gpode.laplace.newton import Mode
from pyro_gpode.laplace.point import Point
from pyro_gpode.models import GPSDE, LatentModel
from pyro_gpode.models.likelihoods import Gaussian
from pyro_gpode.noise_sites import GROWING, PRIOR_SPREAD, PROCESS, STEADY, USUAL

NEGLIGIBLE = 1e-6
"""The spread of a term that was asked for, and that the evidence does not want."""

HELD = 1e-12
"""That of a weight that the fit holds at 0."""

REACH = 1.5
"""A polynomial that only imitates a curve levels off at this multiple of the data's extent.
Further out it would be wrong, and would throw paths off to infinity."""

CEILING = 2.0
"""And at this multiple of its largest value along the path. Its terms may cancel only there."""

UNSEEN_REACH = 2.33
"""Process noise that the data neither shows nor rules out keeps its prior's shape. The level that
would just have shown lies so many of that prior's spreads up, and 1% of the draws stop there."""

RESIDUAL_SHARE = 0.2
"""Along the data, the GP's doubt between inducing points adds at most this to process noise."""


@torch.no_grad()
def start_from_mode(model: LatentModel, data: Sequences, survey: Survey, mode: Mode) -> None:
    point, noise, process = mode.point, mode.point.noise, model.process
    start_field(model, mode, levels_off=not is_law(point))
    if isinstance(likelihood := model.likelihood, Gaussian):
        likelihood.start_at(torch.tensor(noise.values[noise.places[0]]).exp())
        if GROWING in process.hyperpriors:
            likelihood.grows.copy_(torch.tensor(noise.free[noise.places[1]]))
    if isinstance(model, GPSDE):
        _start_diffusion(model, mode)
    lift = lift_of(model, survey, hidden=np.zeros((model.features, 0)))
    model.start = for_guides(model, data, survey, lift, {})


def start_field(model: LatentModel, mode: Mode, levels_off: bool) -> None:
    """`levels_off` stops a polynomial from growing beyond the data."""
    point, process = mode.point, model.process
    for term in process.terms:
        is_gp = _is_gp(term)
        found = point.prior.gp if is_gp else point.prior.terms[isinstance(term.kernel, CodesKernel)]
        _start_term(term, found)
        if isinstance(term.kernel, Polynomial) and levels_off:
            _limit(term, point)
    if process.linear_mean is not None:
        process.linear_mean.copy_(torch.tensor(point.prior.centre).T)
    process.requires_grad_(False)  # a change would move the field off its guide's ridges
    model.gaussian = _gaussian(process, mode)


def _gaussian(process: FieldProcess, mode: Mode) -> tuple[Tensor, Tensor]:
    """The mean of the global sites' free values, and a root. What the fit lacks keeps its prior."""
    point, noise, sites = mode.point, mode.point.noise, shared_sites(process)
    size = size_of(sites)
    places = {name: np.arange(size)[place] for name, place in places_of(sites).items()}
    centre, root = np.zeros(size), np.eye(size)

    # The fit holds the weights output by output, and the model function by function.
    terms = sorted(process.terms, key=_is_gp)[: len(point.prior.terms)]
    weights = np.hstack([places[term.site].reshape(term.shape).T for term in terms])
    weights = weights[point.prior.free]
    centre[weights] = point.weights / point.prior.spreads
    root[np.ix_(weights, weights)] = mode.weights_root

    levels = np.full(len(noise.values), -1)
    for site, place in zip((STEADY, GROWING, PROCESS), noise.places, strict=False):
        levels[place] = places.get(site, -1)
    is_site = noise.free & (levels >= 0)
    levels, rows = levels[is_site], mode.noise_root[is_site[noise.free]] / PRIOR_SPREAD
    centre[levels] = (noise.values[is_site] - math.log(USUAL)) / PRIOR_SPREAD
    root[np.ix_(levels, levels)] = lower = np.linalg.cholesky(rows @ rows.T)
    # Under process noise, the channels' damping trades off with their measurement noise.
    if noise.drives and len(levels) and point.steps.path.shape[1] == point.course.series.channels:
        changes = PRIOR_SPREAD * lower.T @ np.eye(len(is_site))[is_site]
        root[np.ix_(weights, levels)] = np.transpose([mode.response(change) for change in changes])
    return torch.tensor(centre), torch.tensor(root)


def _is_gp(term: Term) -> bool:
    return term.noise_shape is not None


def _start_term(term: Term, found: prior.Term | None) -> None:
    term.logs["variance"].zero_()
    if found is None:
        term.logs["relevance"].fill_(math.log(NEGLIGIBLE))
        return
    log_spreads = torch.tensor(found.variances.T).clamp(min=HELD**2).log() / 2
    if isinstance(found.basis, Bumps):
        term.points.copy_(torch.tensor(found.basis.points[:, : term.inputs]))
        term.logs["lengthscale"].copy_(torch.tensor(found.basis.lengthscale[: term.inputs]).log())
        log_spreads = log_spreads[0]
    term.logs["relevance"].copy_(log_spreads)


def _limit(term: Term, point: Point) -> None:
    polynomial, values = point.prior.terms[0], point.steps.locals[0][0].values
    weights = point.prior.shaped(point.weights)[:, : polynomial.basis.size]
    largest = np.maximum(abs(values @ weights.T).max(0), np.sqrt(polynomial.usual.max(1)))
    extent = abs(point.steps.arguments[:, : term.inputs]).max(0)
    term.reach.copy_(REACH * torch.tensor(extent).clamp(min=1))
    term.ceiling.copy_(CEILING * torch.tensor(largest))


def _start_diffusion(model: GPSDE, mode: Mode) -> None:
    point, noise = mode.point, mode.point.noise
    root, rates = noise.mixing, noise.shocks**2
    if mode.unseen_shocks is not None:
        assert model.shocks is not None
        ceiling = USUAL * math.exp(UNSEEN_REACH * PRIOR_SPREAD)
        model.shocks.ceiling.fill_(ceiling)
        root, rates = np.diag(mode.unseen_shocks) / ceiling, mode.unseen_shocks**2
    # Far from the data, the GP's doubt acts as noise that lasts for up to a radian.
    time_scale = 1.0
    for term, local in zip(point.prior.terms, point.steps.locals[0], strict=True):
        if isinstance(term.basis, Bumps):
            left = term.variances[:, 0] * (1 - np.square(local.values).sum(1).mean())
            time_scale = min(time_scale, RESIDUAL_SHARE * float((rates / left.clip(1e-30)).min()))
    model.hold_noise(torch.tensor(root), time_scale)
