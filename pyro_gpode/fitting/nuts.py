"""NUTS over the sites of a fitted model, with its point estimates held fixed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import pyro
import torch
from pyro.infer import MCMC, NUTS
from pyro.infer.autoguide import init_to_value
from pyro.infer.mcmc.util import initialize_model
from torch import Tensor

from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError
from pyro_gpode.fields.free_values import places_of
from pyro_gpode.fields.process import Sites
from pyro_gpode.forecasting import importance
from pyro_gpode.forecasting.chains import Chains
from pyro_gpode.forecasting.posterior import Posterior
from pyro_gpode.guides.fitted import ModelAndGuide
from pyro_gpode.guides.whitened import WhitenedGuide
from pyro_gpode.models import GPSDE, LatentModel
from pyro_gpode.models.own_modules import copied
from pyro_gpode.runtime import parallel
from pyro_gpode.runtime.randomness import Stream, seeded

MOST_WHITENED = 1500
"""Values, past which the Hessian costs more than it saves."""

MOST_FROM_DRAWS, DRAWS_FOR_SHAPE = 100, 2000
"""The covariance of up to so many values is taken from so many draws of the guide."""

SECONDS_PER_DRAW = 0.02

DIFFERENCE = 1e-5
WARMUP_FOR_MASSES = 150
"""A shorter warm-up would leave too few steps to tune the step size to new masses."""

TARGET_ACCEPTANCE = 0.9
"""Above Pyro's 0.8, since a long rollout makes the posterior sharply curved."""


@dataclass(frozen=True)
class NutsOptions:
    chains: int
    samples: int
    warmup: int
    depth: int
    seed: int
    progress: bool


def run_nuts(posterior: Posterior, data: Sequences, options: NutsOptions) -> Chains:
    """Chains over the whole data set in float64, each from its own draw of the guide."""
    fitted = posterior.fitted
    _refuse_inexact(fitted.model)
    drawn = None
    if not fitted.model.state_sites and importance.count_unknowns(posterior) <= MOST_FROM_DRAWS:
        drawn = importance.weighed(posterior, DRAWS_FOR_SHAPE).draws
    work = SECONDS_PER_DRAW * options.chains * (options.samples + options.warmup)
    count = parallel.workers(work, fitted.model.is_portable, fitted)
    task = partial(_chain, fitted, data, options, drawn)
    chains = parallel.side_by_side(task, range(options.chains), min(count, options.chains))
    like, names = fitted.model.process.like, chains[0][0]
    draws = {name: torch.cat([sites[name] for sites, _ in chains]).to(like) for name in names}
    with seeded(options.seed, Stream.NUTS, options.chains):
        for name, shape in fitted.model.process.other_noise.items():
            draws[name] = torch.randn(options.chains * options.samples, *shape).to(like)
    return Chains(draws, torch.stack([divergent for _, divergent in chains]))


def _chain(
    fitted: ModelAndGuide, data: Sequences, options: NutsOptions, drawn: Sites | None, chain: int
) -> tuple[Sites, Tensor]:
    model = copied(fitted.model)[0].double().requires_grad_(False).unchecked()
    model.process.other_noise = {}  # the likelihood does not depend on it
    names = [*model.process.event_shapes, *model.state_sites, *model.own_sites]
    field = getattr(fitted.guide, "field", None)
    field = field if isinstance(field, WhitenedGuide) and field.sites.keys() == set(names) else None
    with seeded(options.seed, Stream.NUTS, chain), fitted.scope():
        with torch.no_grad():
            trace = pyro.poutine.trace(fitted.guide).get_trace(fitted.model.batch(data))
        start = {name: trace.nodes[name]["value"].double() for name in names}
        store = pyro.get_param_store()
        in_float64 = {name: value.detach().double() for name, value in store.items()}
        # The scope is for a subclass's own `pyro.param`s.
        with store.scope(), pyro.validation_enabled(False):
            for name, value in in_float64.items():
                store[name] = value
            options = replace(options, progress=options.progress and not chain)
            return _run_chain(model, data, start, options, field, drawn)


def _run_chain(
    model: LatentModel,
    data: Sequences,
    start: Sites,
    options: NutsOptions,
    laplace: WhitenedGuide | None,
    drawn: Sites | None,
) -> tuple[Sites, Tensor]:
    """In the coordinates of Laplace's approximation, if that covers all sites. Otherwise in those
    that make the guide's draws round, or else the curvature at the start."""
    free, potential, transforms, _ = initialize_model(
        model, (model.batch(data),), max_plate_nesting=1, init_strategy=init_to_value(values=start)
    )

    def by_site(flat: Tensor) -> Sites:
        parts = flat.split([value.numel() for value in free.values()], -1)
        shapes = [(*flat.shape[:-1], *value.shape) for value in free.values()]
        return {k: part.reshape(shape) for k, part, shape in zip(free, parts, shapes, strict=True)}

    centre = torch.cat([value.detach().flatten() for value in free.values()])
    if laplace is None and drawn is not None:
        columns = [transforms[k](drawn[k].double()).reshape(DRAWS_FOR_SHAPE, -1) for k in free]
        root = torch.linalg.cholesky(torch.cat(columns, 1).T.cov().reshape(len(centre), -1))
    elif laplace is None:
        root = _root_by_differences(lambda flat: potential(by_site(flat)), centre)
    else:
        places, sites = places_of(laplace.sites), laplace.sites
        rows = (
            sites[name].spread.reshape(-1, 1).to(centre) * laplace.root[places[name]]
            for name in free
        )
        root = torch.cat(list(rows))

    def unwhiten(whitened: Tensor) -> Tensor:
        return centre + (whitened if root is None else whitened @ root.T)

    kernel = NUTS(
        potential_fn=lambda point: potential(by_site(unwhiten(point["whitened"]))),
        max_tree_depth=options.depth,
        step_size=0.1,
        # A few warm-up draws know the posterior's scales less well than the guide does.
        adapt_mass_matrix=options.warmup >= WARMUP_FOR_MASSES and laplace is None and drawn is None,
        target_accept_prob=TARGET_ACCEPTANCE,
    )
    first = {"whitened": torch.zeros_like(centre)}
    mcmc = MCMC(
        kernel, options.samples, options.warmup, first, disable_progbar=not options.progress
    )
    mcmc.run()
    draws = by_site(unwhiten(mcmc.get_samples()["whitened"]))
    divergent = torch.zeros(options.samples, dtype=torch.bool)
    divergent[mcmc._diagnostics[0]["divergences"]] = True  # `diagnostics()` fails on one draw
    return {name: transforms[name].inv(values) for name, values in draws.items()}, divergent


def _root_by_differences(potential: Callable[[Tensor], Tensor], centre: Tensor) -> Tensor | None:
    """A map from coordinates in which the posterior is about round near `centre`.

    The data pins a few combinations of the inducing values hundreds of times more tightly than
    the rest. A diagonal mass matrix cannot follow that, and warm-up is too short for a full one.
    """

    def gradient(point: Tensor) -> Tensor:
        return torch.autograd.grad(potential(point.requires_grad_()), point)[0]

    if len(centre) > MOST_WHITENED:
        return None
    slope, nudges = gradient(centre.clone()), DIFFERENCE * torch.eye(len(centre)).to(centre)
    hessian = torch.stack([gradient(centre + nudge) - slope for nudge in nudges]) / DIFFERENCE
    curvatures, axes = torch.linalg.eigh(((hessian + hessian.T) / 2).nan_to_num(0, 0, 0))
    return axes * curvatures.abs().clamp(min=1).rsqrt()  # 1 is the curvature of the GP's prior


def _refuse_inexact(model: LatentModel) -> None:
    if model.plan.segment:
        raise UsageError("NUTS needs a path in one piece. Fit with a guide other than shooting.")
    if isinstance(model, GPSDE) and (not model.filters or model.plan.diffusion == "marginal"):
        raise UsageError(
            "NUTS needs a likelihood without sampling noise: the ODE, or the conditional SDE "
            "under its filter."
        )
