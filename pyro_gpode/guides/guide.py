"""A whole guide: a global part for the field, composed with a local part for the states."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import init_to_median, init_to_value
from torch import Tensor, nn
from torch.distributions import biject_to

from pyro_gpode import tables
from pyro_gpode.data.batch import Batch
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError
from pyro_gpode.fields.free_values import OwnSite
from pyro_gpode.guides.fitted_states import FittedStates
from pyro_gpode.guides.inducing import Full, InducingGuide
from pyro_gpode.guides.own import OwnGuide
from pyro_gpode.guides.states import StateGuide
from pyro_gpode.guides.swapped_codes import guide_of_codes
from pyro_gpode.guides.whitened import Whitened, WhitenedAutoguide, WhitenedGuide
from pyro_gpode.models.base import Gaussians, LatentModel, register

SHORT_SEQUENCE = 60
"""In frames. A window of images knows too little of a longer one's field to move it."""


class FieldGuide(nn.Module):
    """One inducing guide for each term, and a transformed Gaussian for each hyperparameter."""

    def __init__(self, model: LatentModel, family: Callable[[Tensor], InducingGuide]) -> None:
        super().__init__()
        starts = model.start.inducing if model.start else {}
        self.inducing = nn.ModuleDict(
            {t.site: family(starts.get(t.site, torch.zeros(t.shape))) for t in model.process.terms}
        )
        # Terms can stand in for each other, so a full covariance also runs across them.
        self.couplings = nn.ParameterDict()
        if family is Full and model.plan.diffusion != "marginal":
            sizes = [math.prod(term.shape) for term in model.process.terms]
            for k, term in enumerate(model.process.terms[1:], 1):
                self.couplings[term.site] = nn.Parameter(torch.zeros(sum(sizes[:k]), sizes[k]))
        priors = model.process.hyperpriors
        self.transforms = {site: biject_to(prior.support) for site, prior in priors.items()}
        centres = [
            self.transforms[site].inv(value[0]) for site, value in model.process.typical().items()
        ]
        self.locs = nn.ParameterList(centres)
        self.log_scales = nn.ParameterList(torch.full_like(c, math.log(0.02)) for c in centres)

    def forward(self, batch: Batch | None = None) -> None:
        for (site, transform), loc, log_scale in zip(
            self.transforms.items(), self.locs, self.log_scales, strict=True
        ):
            normal = dist.Normal(loc, log_scale.exp()).to_event(loc.dim())
            pyro.sample(site, dist.TransformedDistribution(normal, [transform]))
        earlier: list[Tensor] = []
        for site, guide in self.inducing.items():
            family = guide()
            if site in self.couplings:
                shift = torch.cat(earlier, -1) @ self.couplings[site]
                family = family.shifted(shift.unflatten(-1, guide.loc.shape))
            drawn = pyro.sample(site, family)
            earlier += [(drawn - guide.loc).flatten(-2)] if self.couplings else []

    def gaussians(self) -> Gaussians | None:
        """Each inducing site's mean and covariance factor, if all are Gaussian."""
        moments: Gaussians = {}
        for site, guide in self.inducing.items():
            assert isinstance(guide, InducingGuide)
            if (spread := guide.spread()) is None:
                return None
            moments[site] = guide.loc, spread
        return moments


class Guide(nn.Module):
    """`q(field) q(initial states)`. Parts that are not given follow the model's plan.

    `states` is a name or a `StateGuide` class, and `inducing` a name or an `InducingGuide` class.
    `field` is any Pyro guide over `model.sample_field`, in place of the inducing guides.
    """

    def __init__(
        self,
        model: LatentModel,
        data: Sequences,
        states: str | Callable[[LatentModel, Sequences], StateGuide] | None = None,
        inducing: str | Callable[[Tensor], InducingGuide] | None = None,
        field: Callable[[Batch], Any] | None = None,
    ) -> None:
        super().__init__()
        plan = model.plan
        if states is None:
            named = isinstance(plan.guide, str) and plan.guide in tables.STATE_GUIDES
            states = str(plan.guide) if named else "amortized"
        if (states == "shooting") != bool(plan.segment) and not model.filters:
            raise UsageError(
                "The shooting guide and --segment go together. Build the model with "
                "guide='shooting'."
            )
        self.sample_noise = model.process.sample_noise
        self.field = field or (WhitenedGuide if plan.from_laplace else FieldGuide)(
            model, tables.member(tables.INDUCING_GUIDES, inducing or plan.inducing_guide)
        )
        self.states: StateGuide | None = None
        if model.coding is not None:
            self.states = guide_of_codes(states, model, data)
        elif model.state_sites:
            self.states = tables.member(tables.STATE_GUIDES, states)(model, data)
        is_whole = plan.window >= data.observed.sum(1).max() and model.coding is None
        if isinstance(self.field, Whitened) and not (
            is_whole or model.sequence_sites or model.starts_at_first_row
        ):
            # Windows know less than the whole sequences that gave Laplace's approximation.
            self.field.requires_grad_(False)
            is_short = data.observed.sum(1).max() <= SHORT_SEQUENCE
            if model.coding is not None and plan.encoder != "codes" and is_short:
                # Its mean follows the codes, as the encoder changes them.
                for name, parameter in self.field.named_parameters():
                    parameter.requires_grad |= name.endswith("loc")
        self.fits: FittedStates | None = None
        has_own = model.state_sites or model.sequence_sites
        if model.has_laplace_fit and has_own and not model.coding:
            self.fits = FittedStates(model, bool(is_whole or model.sequence_sites))
        if isinstance(self.field, FieldGuide | WhitenedGuide):
            model.use_posterior(self.field.gaussians)
        self.own_global: OwnGuide | None = None
        self.own_per_sequence: OwnGuide | None = None

    def forward(self, batch: Batch) -> None:
        if self.fits is not None:
            nodes = pyro.poutine.trace(self.sample_field).get_trace(batch).nodes
            self.fits.sample(nodes, batch, self.states)
            return
        sites = self.sample_field(batch)
        if self.states is None and self.own_per_sequence is None:
            return  # `Predictive` would overlook an empty plate, and then collide with it
        if self.states is not None:
            register(self.states)
            sample_states = self.states.sampler_under(sites, batch)
        with batch.plate():
            if self.states is not None:
                sample_states(batch)
            self.sample_own(batch)

    def sample_own(self, batch: Batch) -> None:
        """The user's own sites in the plate."""
        if self.own_per_sequence is not None:
            register(self.own_per_sequence)
            self.own_per_sequence(batch.indices)

    def cover(self, sites: dict[str, OwnSite], sequences: int) -> None:
        """Take on these sites of the user's own."""
        if shared := {name: site for name, site in sites.items() if not site.per_sequence}:
            self.own_global = OwnGuide(shared)
        if separate := {name: site for name, site in sites.items() if site.per_sequence}:
            self.own_per_sequence = OwnGuide(separate, sequences)

    def sample_field(self, batch: Batch) -> Any:
        """The global sites alone. It returns what the field's guide does."""
        if isinstance(self.field, FieldGuide | WhitenedGuide):
            register(self.field)
        drawn = self.field(batch)
        noise = self.sample_noise()
        if isinstance(self.field, Whitened):
            drawn |= noise
        if self.own_global is not None:
            register(self.own_global)
            self.own_global()
        return drawn


def autoguide(
    family: Callable[..., nn.Module],
    model: LatentModel,
    data: Sequences,
    states: str | None = None,
    **options: Any,
) -> nn.Module:
    """One of Pyro's autoguides, started at the first guess and kept off the prior draws' noise.

    It covers all latent sites and trains on all sequences at once. With `states`, it covers the
    field alone, and that guide covers the initial states. After a Laplace fit it always
    covers the global sites alone, in the coordinates that Laplace's Gaussian whitens.
    """
    if model.has_laplace_fit:
        usual = "shooting" if model.plan.segment else "per-sequence"
        return Guide(
            model, data, states or usual, field=WhitenedAutoguide(model, family, **options)
        )
    values: dict[str, Tensor] = {}
    if model.start and model.state_sites:
        first = model.start.states[torch.arange(len(data)), model.batch(data).start.cpu()]
        values = dict(zip(model.state_sites, first.chunk(len(model.state_sites), -1), strict=True))
    values |= model.start.inducing if model.start else {}
    values = {site: value.to(model.process.like) for site, value in values.items()}
    hidden = partial(pyro.poutine.block, hide=list(model.process.noise_shapes))
    options = {"init_loc_fn": init_to_value(values=values, fallback=init_to_median)} | options
    if states is not None:
        return Guide(model, data, states, field=family(hidden(model.sample_field), **options))
    return WithNoise(family(hidden(model), **options), model.process.sample_noise)


class WithNoise(nn.Module):
    """An autoguide over all latent sites, and the prior draws' noise that it is kept off."""

    def __init__(self, guide: nn.Module, sample_noise: Callable[[], Any]) -> None:
        super().__init__()
        self.guide, self.sample_noise = guide, sample_noise

    def forward(self, batch: Batch) -> None:
        if len(batch) != batch.size or not torch.equal(
            batch.indices.cpu(), torch.arange(batch.size)
        ):
            raise UsageError(
                "This autoguide holds all the sequences at once, and cannot take a minibatch. Give "
                "it the whole batch, or build it with states='amortized' or 'per-sequence'."
            )
        self.sample_noise()
        self.guide(batch)
