"""What a posterior says besides forecasts: moments, the field, and parameters."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import DivergenceError, UsageError, check_size
from pyro_gpode.fields.process import Sites
from pyro_gpode.forecasting.contexts.base import Pieces
from pyro_gpode.forecasting.points import Points
from pyro_gpode.forecasting.posterior import Posterior
from pyro_gpode.forecasting.questions import located
from pyro_gpode.guides.codes import FilteredCodes
from pyro_gpode.guides.guide import FieldGuide
from pyro_gpode.guides.whitened import WhitenedGuide
from pyro_gpode.models import GPSDE
from pyro_gpode.models.filtering import state_space
from pyro_gpode.models.replay import replay
from pyro_gpode.runtime.randomness import Stream, seeded
from pyro_gpode.solvers.belief import Belief
from pyro_gpode.solvers.engine import solve
from pyro_gpode.solvers.smoother import smooth
from pyro_gpode.solvers.system import System

START_DRAWS = 32


@torch.inference_mode(False)
@torch.no_grad()
def moments(
    posterior: Posterior, data: Sequences, context: int | np.ndarray | None, method: str | None
) -> tuple[np.ndarray, np.ndarray]:
    model = posterior.model
    assert isinstance(model, GPSDE)
    check_size(
        data.t.size * model.plan.latent_dim**2,
        "The number of covariances",
        "Ask for fewer times.",
    )
    batch = model.batch(data, context=context).unobserved()
    if model.starts_at_first_row and model.sequence_sites:
        raise UsageError("Where subjects differ, take the moments of a forecast's `latent`.")
    size = model.plan.latent_dim
    both = torch.zeros(*data.t.shape, 1 + size, size, dtype=torch.float64)
    sites = _central_sites(posterior)
    key, moments_of = (0, Stream.FORECAST), _moments_of
    if model.coding is None:
        groups = posterior.condition(sites, batch, key)
    else:  # its filter begins at the first frame given
        both[:], moments_of = torch.nan, _moments_of_codes
        onward = Pieces.whole(batch.between(batch.start, batch.lengths), Belief(), key)
        groups = [replace(onward, first_rows=batch.start)]
    for pieces in groups:
        try:
            mean, covariance = moments_of(posterior, model.drawing_by(method), sites, pieces)
        except DivergenceError as error:
            raise located(pieces.located(error), data, model.plan) from None
        inside, outside = pieces.places()
        both[outside[0].cpu(), outside[1].cpu()] = torch.cat(
            [mean[0, ..., None, :], covariance[0]], -2
        )[inside].to(both)
    both[np.isnan(data.t)] = torch.nan
    mean, covariance = model.process.units.state.moments(both[..., 0, :], both[..., 1:, :])
    return mean.numpy(), covariance.numpy()


@torch.inference_mode(False)
@torch.no_grad()
def field(
    posterior: Posterior,
    states: ArrayLike,
    inputs: ArrayLike | None,
    time: float | None,
    term: str | None,
    count: int,
    seed: int,
    prior: bool,
) -> np.ndarray:
    model = posterior.model
    remedy = "Ask for fewer samples or states."
    check_size(count * np.size(states), "The number of field values", remedy)
    units, points = model.process.units, Points.from_states(posterior, states, inputs, time)
    z, u, leading = points.states, points.inputs, points.shape[-1]
    rates = []
    for _, sites in posterior.site_chunks(count, seed, prior):
        # Whatever the diffusion, this shows the uncertainty about the drift.
        system = posterior.dynamics(sites, model.under_prior()).system
        if term is not None:
            if term.replace("-", "_") not in (terms := system.field.terms):
                raise UsageError(f"The field has no term {term!r}, only {', '.join(terms)}.")
            system = System(system.field.only(term.replace("-", "_")))
        pieces = zip(z.split(1024), u.split(1024), strict=True)
        rates.append(torch.cat([system.drift_in(units.state, *piece) for piece in pieces], 1))
    return (torch.cat(rates) / units.time)[..., :leading].reshape(count, *points.shape).numpy()


@torch.inference_mode(False)
@torch.no_grad()
def diffusion(
    posterior: Posterior, states: ArrayLike, inputs: ArrayLike | None, time: float | None
) -> np.ndarray:
    model = posterior.model
    assert isinstance(model, GPSDE)
    units, points = model.process.units, Points.from_states(posterior, states, inputs, time)
    z, u, leading = points.states, points.inputs, points.shape[-1]
    spread = posterior.dynamics(_central_sites(posterior), model).system.diffusion
    assert spread is not None
    rate = spread.covariance(z[None], u)[0].expand(len(z), -1, -1).cpu()
    slope = units.state.log_slope(z.double().cpu()).exp()
    rate = rate * slope[..., None] * slope[..., None, :] / units.time
    return rate[:, :leading, :leading].reshape(*points.shape, -1).numpy()


@torch.inference_mode(False)
@torch.no_grad()
def parameters(
    posterior: Posterior, count: int, seed: int, prior: bool = False
) -> dict[str, np.ndarray]:
    hidden = (*posterior.model.process.noise_shapes, *posterior.model.state_sites)
    chunks = [
        {site: values for site, values in sites.items() if site not in hidden}
        for _, sites in posterior.site_chunks(count, seed, prior)
    ]
    draws = {site: torch.cat([chunk[site] for chunk in chunks]) for site in chunks[0]}
    return {site: values.cpu().numpy() for site, values in posterior.model.reported(draws).items()}


def _moments_of(
    posterior: Posterior, model: GPSDE, sites: Sites, pieces: Pieces
) -> tuple[Tensor, Tensor]:
    """Given the context: by the smoother, or else from the belief about the initial state."""
    sites, batch, belief = model.global_sites(sites), pieces.batch, pieces.belief
    with posterior.fitted.scope(), seeded(*pieces.key):
        if model.filters:
            return smooth(state_space(model, batch, sites | belief.parameters).filter(batch))
        run = replay(model, batch, sites, replace(belief, covariance=None), drift_only=True)
        assert run.dynamics is not None
        start, dynamics = replace(run.start, covariance=belief.covariance), run.dynamics
        path = solve(dynamics.system, start, dynamics.schedule(batch), dynamics.stepper)
    assert path.covariance is not None
    return path.states, path.covariance


def _moments_of_codes(
    posterior: Posterior, model: GPSDE, sites: Sites, pieces: Pieces
) -> tuple[Tensor, Tensor]:
    """By the guide's filter. From one frame it starts at random states, whose spread is added."""
    guide = getattr(posterior.fitted.guide, "states", None)
    assert isinstance(guide, FilteredCodes)
    sites = {site: values.expand(START_DRAWS, *values.shape[1:]) for site, values in sites.items()}
    with posterior.fitted.scope(), seeded(*pieces.key):
        read = guide.reader(pieces.batch)
        means, covariances = smooth(
            guide.filtered(guide.field(sites, pieces.batch), pieces.batch, read, model.path_method)
        )
    apart = means - means.mean(0)
    covariances = covariances + apart[..., None] * apart[..., None, :]
    return means.mean(0, keepdim=True), covariances.mean(0, keepdim=True)


def _central_sites(posterior: Posterior) -> Sites:
    """The posterior mean of every site, as one draw."""
    with seeded(0, Stream.GLOBAL_SITES):
        sites = {site: values.mean(0, keepdim=True) for site, values in posterior.sites(64).items()}
    guide = getattr(posterior.fitted.guide, "field", None)
    if isinstance(guide, WhitenedGuide) and posterior.chains is None:
        sites |= {name: value.to(sites[name]) for name, value in guide.central().items()}
    if isinstance(guide, FieldGuide) and posterior.chains is None:
        sites |= {site: loc[None] for site, (loc, _) in (guide.gaussians() or {}).items()}
    return sites
