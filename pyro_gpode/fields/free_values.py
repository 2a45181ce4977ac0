"""Sites as guides and searches hold them: unconstrained, and standardized by their priors."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform, biject_to

from pyro_gpode.fields.priors import standard_normal
from pyro_gpode.fields.process import FieldProcess, Sites
from pyro_gpode.runtime.randomness import Stream, seeded

TANGENT_STEP = 1e-6

PRIOR_DRAWS = 201
QUARTILE_RANGE = 1.349
"""Of a standard normal. Unlike a standard deviation, it exists for every prior."""


@dataclass(frozen=True)
class OwnSite:
    """Guides work on its free values: unconstrained, and standardized by its prior."""

    per_sequence: bool
    transform: Transform
    """From unconstrained values to the site's own."""
    centre: Tensor
    spread: Tensor
    event_dim: int
    plate: tuple[str, int] | None
    """The name and size of a plate of the user's own that it lies in."""

    @classmethod
    def from_prior(
        cls, prior: Distribution, per_sequence: bool, plate: tuple[str, int] | None = None
    ) -> OwnSite:
        """From draws of the prior, whose batch axis, if it is per sequence, is passed over."""
        transform = biject_to(prior.support)
        draws = transform.inv(prior.sample((PRIOR_DRAWS,)))
        draws = draws[:, 0] if per_sequence and prior.batch_shape else draws
        low, centre, high = draws.quantile(draws.new_tensor([0.25, 0.5, 0.75]), 0)
        # Most draws of a vague gamma underflow to the same number, and so have no quartiles.
        spread = torch.where(high > low, (high - low) / QUARTILE_RANGE, draws.std(0))
        return cls(per_sequence, transform, centre, spread, len(prior.event_shape), plate)

    @property
    def size(self) -> int:
        return self.centre.numel()

    @property
    def typical(self) -> Tensor:
        """Its prior's median, for any number of draws and sequences."""
        return self.transform(self.centre)[None, None]

    def at(self, free: Tensor) -> tuple[Tensor, Tensor]:
        """The value at `(..., size)`, and the map's log-Jacobian for each of its events."""
        centre, spread = self.centre.to(free), self.spread.to(free)
        leading = free.shape[:-2] if self.plate else free.shape[:-1]  # the plate takes that axis
        unconstrained = centre + spread * free.reshape((*leading, *centre.shape))
        value = self.transform(unconstrained)
        events = value.shape[: value.dim() - self.event_dim]
        curving = self.transform.log_abs_det_jacobian(unconstrained, value).reshape((*events, -1))
        stretching = spread.log().expand_as(unconstrained).reshape((*events, -1))
        return value, curving.sum(-1) + stretching.sum(-1)


def size_of(sites: dict[str, OwnSite]) -> int:
    return sum(site.size for site in sites.values())


def places_of(sites: dict[str, OwnSite]) -> dict[str, slice]:
    """Where each site lies in the vector of their free values."""
    places, start = {}, 0
    for name, site in sites.items():
        places[name], start = slice(start, start + site.size), start + site.size
    return places


def at(sites: dict[str, OwnSite], free: Tensor) -> Sites:
    """At `(..., value)`. A site in a plate of the user's own gets that axis after those."""
    return {
        name: site.at(free[..., None, place] if site.plate else free[..., place])[0]
        for (name, site), place in zip(sites.items(), places_of(sites).values(), strict=True)
    }


def bending(sites: dict[str, OwnSite], centre: Tensor, free: Tensor) -> Tensor:
    """How far the values at `free` lie off their tangents at `centre`, in free units."""
    points = [at(sites, where) for where in (free, centre, centre + TANGENT_STEP)]
    parts = []
    for name, place in places_of(sites).items():
        change = free[..., place] - centre[place]
        value, middle, nudged = (values[name] for values in points)
        if middle.numel() == sites[name].size:  # unlike a simplex, each value has its own
            slope = (nudged - middle).flatten() / TANGENT_STEP
            along = (value - middle).reshape(change.shape) / slope
            parts.append((along - change).nan_to_num(0, 0, 0))
        else:
            parts.append(0 * change)
    return torch.cat(parts, -1)


def free_of(sites: dict[str, OwnSite], values: Sites) -> Tensor:
    """The inverse of `at`."""
    parts = []
    for name, site in sites.items():
        value = values[name]
        free = (site.transform.inv(value) - site.centre.to(value)) / site.spread.to(value)
        parts.append(free.reshape(*free.shape[: free.dim() - site.centre.dim()], -1))
    return torch.cat(parts, -1)


def shared_sites(process: FieldProcess) -> dict[str, OwnSite]:
    """The global sites as one vector, whose order must not follow that of the user's dicts."""
    priors = dict(sorted(process.hyperpriors.items())) | {
        term.site: standard_normal(term.shape, process.like) for term in process.terms
    }
    return {name: described(prior, False) for name, prior in priors.items()}


def described(prior: Distribution, per_sequence: bool) -> OwnSite:
    """Exactly, for the priors that are normal on their unconstrained scale."""
    with seeded(0, Stream.FIRST_CALL):
        site = OwnSite.from_prior(prior, per_sequence)
    while isinstance(prior, torch.distributions.Independent):
        prior = prior.base_dist
    if isinstance(prior, torch.distributions.Normal | torch.distributions.LogNormal):
        return replace(site, centre=prior.loc.clone(), spread=prior.scale.clone())
    return site
