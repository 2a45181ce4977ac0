"""The user's guide of the global sites, in coordinates in which Laplace's Gaussian is standard.

The data ties the values of all terms and outputs together, some combinations thousands of times
more tightly than others. In these coordinates even a diagonal guide starts with all those ties.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoLowRankMultivariateNormal, init_to_mean
from torch import Tensor, nn

from pyro_gpode.data.batch import Batch
from pyro_gpode.fields.free_values import OwnSite, at, bending, places_of, size_of
from pyro_gpode.fields.process import Sites
from pyro_gpode.guides.hyperparameters import Conditional
from pyro_gpode.guides.inducing import InducingGuide
from pyro_gpode.guides.skew import NO_SKEW, heights_for, skewed
from pyro_gpode.models.base import Gaussians, LatentModel
from pyro_gpode.models.noise_sites import GROWING, PROCESS, STEADY

AUXILIARY = {"is_auxiliary": True}

FIRST_FACTOR = 0.01
"""Of the random low-rank part that Pyro starts with."""


class Whitened(nn.Module):
    """A subclass gives `whitened`. The terms' weights come last, after all other free values."""

    def __init__(self, model: LatentModel) -> None:
        super().__init__()
        self.sites, size = model.global_sites_described, size_of(model.global_sites_described)
        self.others = size - sum(math.prod(term.shape) for term in model.process.terms)
        self.centre, self.root = (
            nn.Buffer(torch.zeros(size).double()),
            nn.Buffer(torch.eye(size).double()),
        )
        self.bends = nn.Buffer(torch.tensor(False))
        """Whether the weights follow the values of the `bent` sites, and not their free values."""
        self.heights = nn.Buffer(torch.full((size,), NO_SKEW).double())
        """Of each value, as `skewed` takes them."""
        places, noises = places_of(self.sites), self.sites.keys() & {STEADY, GROWING, PROCESS}
        self.noises = sorted(k for name in noises for k in range(size)[places[name]])
        self.bent = {
            *model.global_own_sites,
            *(model.plan.physics.priors if model.plan.physics else ()),
        }
        self.conditional = (
            Conditional.from_process(model.process, self.sites) if model.plan.from_laplace else None
        )
        self.start_at(model)

    def start_at(self, model: LatentModel) -> None:
        if model.gaussian is not None:
            self.centre.copy_(model.gaussian[0])
            self.root.copy_(model.gaussian[1])
            self.bends.fill_(model.bends)
            self.heights[self.noises] = heights_for(self.root[self.noises].norm(dim=1))

    def whitened(self, batch: Batch | None) -> Tensor:
        """Sample `(..., value)`."""
        raise NotImplementedError

    def forward(self, batch: Batch | None = None) -> Sites:
        whitened = self.whitened(batch)
        return give_values(self.sites, *self.free(whitened), whitened)

    def free(self, whitened: Tensor) -> tuple[Tensor, Tensor]:
        """The sites' free values, and the logarithm of the volume that the map stretches by."""
        free, volume = self._before_skew(whitened)
        centre, spreads = self.centre[self.noises], self.root[self.noises].norm(dim=1)
        changes, more = skewed(free[..., self.noises] - centre, spreads, self.heights[self.noises])
        places = torch.tensor(self.noises, dtype=torch.long, device=free.device)
        return free.index_copy(-1, places, centre + changes), volume + more

    def _before_skew(self, whitened: Tensor) -> tuple[Tensor, Tensor]:
        count = self.others
        others, weights = whitened.double().tensor_split([count], -1)
        centre, root = self.centre, self.root
        if not (self.bends or self.conditional):
            return centre + whitened.double() @ root.T, root.diagonal().log().sum()
        first = centre[:count] + others @ root[:count, :count].T
        if self.bends:
            sites = {k: v for k, v in self.sites.items() if places_of(self.sites)[k].stop <= count}
            is_bent = torch.cat([torch.full((v.size,), k in self.bent) for k, v in sites.items()])
            bent = bending(sites, centre[:count], first) * is_bent.to(first)
            others = others + bent @ torch.linalg.inv(root[:count, :count]).T
        mean, lower = centre[count:] + others @ root[count:, :count].T, root[count:, count:]
        if self.conditional:
            mean, lower, _ = self.conditional(first, centre[:count], mean, lower)
        free = torch.cat([first, mean + (lower @ weights[..., None])[..., 0]], -1)
        volume = root.diagonal()[:count].log().sum() + lower.diagonal(0, -2, -1).log().sum(-1)
        return free, volume


class WhitenedGuide(Whitened):
    """An inducing guide for each term, and independent normals for all else."""

    def __init__(self, model: LatentModel, family: Callable[[Tensor], InducingGuide]) -> None:
        super().__init__(model)
        guides = {term.site: family(torch.zeros(term.shape)) for term in model.process.terms}
        for guide in guides.values():
            nn.init.zeros_(guide.log_scale)
        self.inducing = nn.ModuleDict(guides)
        self.loc = nn.Parameter(torch.zeros(self.others))
        self.log_scale = nn.Parameter(torch.zeros(self.others))

    def whitened(self, batch: Batch | None) -> Tensor:
        normal = dist.Normal(self.loc, self.log_scale.exp()).to_event(1)
        parts = [pyro.sample("whitened_noise", normal, infer=dict(AUXILIARY))]
        for site, guide in self.inducing.items():
            parts.append(
                pyro.sample(f"whitened_{site}", guide(), infer=dict(AUXILIARY)).flatten(-2)
            )
        return torch.cat(parts, -1)

    @torch.no_grad()
    def central(self) -> Sites:
        """The sites at the guide's own centre, as one draw."""
        locs = [
            self.loc,
            *(guide.get_parameter("loc").flatten() for guide in self.inducing.values()),
        ]
        return at(self.sites, self.free(torch.cat(locs)[None])[0])

    def gaussians(self) -> Gaussians | None:
        """Each inducing site's mean and covariance factor, if all guides are Gaussian."""
        locs: list[Tensor] = [self.loc]
        spreads, guides = [self.log_scale.exp().diag()], {}
        for site, guide in self.inducing.items():
            assert isinstance(guide, InducingGuide)
            if (spread := guide.spread()) is None:
                return None
            locs.append(guide.loc.flatten())
            spreads.append(spread)
            guides[site] = guide
        mean = self.centre + self.root @ torch.cat(locs).double()
        root, places = self.root @ torch.block_diag(*spreads).double(), places_of(self.sites)
        return {
            site: (
                mean[places[site]].view_as(guide.loc).to(guide.loc),
                torch.linalg.qr(root[places[site]].T).R.T.to(guide.loc),
            )
            for site, guide in guides.items()
        }


class WhitenedAutoguide(Whitened):
    """One of Pyro's autoguides, over a single standard normal site."""

    def __init__(
        self, model: LatentModel, family: Callable[..., nn.Module], **options: Any
    ) -> None:
        super().__init__(model)
        usual = {"init_loc_fn": init_to_mean, "init_scale": 1.0}
        taken = inspect.signature(family).parameters
        options = {name: value for name, value in usual.items() if name in taken} | options
        self.guide = family(partial(_standard, len(self.centre), model.process), **options)

    def whitened(self, batch: Batch | None) -> Tensor:
        guide: Any = self.guide
        if isinstance(guide, AutoLowRankMultivariateNormal) and guide.prototype_trace is None:
            with pyro.poutine.block():
                guide()
            guide.scale, guide.cov_factor.data = (
                torch.ones_like(guide.loc),
                FIRST_FACTOR * guide.cov_factor,
            )
        with pyro.poutine.infer_config(config_fn=lambda _: AUXILIARY):
            return guide()["whitened"]


def _standard(size: int, process: Any) -> None:
    pyro.sample("whitened", dist.Normal(process.like.new_zeros(size), 1.0).to_event(1))


def give_values(
    sites: dict[str, OwnSite], free: Tensor, volume: Tensor | float, like: Tensor
) -> Sites:
    """Give each site its value. The first also accounts for the log `volume` of a linear map."""
    values = {}
    plates = {site.plate for site in sites.values() if site.plate}
    contexts = {plate: pyro.plate(*plate, dim=-1) for plate in plates}
    for name, place in places_of(sites).items():
        site = sites[name]
        value, log_jacobian = site.at(free[..., place])
        density = (-log_jacobian - volume / (site.plate[1] if site.plate else 1)).to(like)
        with contexts[site.plate] if site.plate else nullcontext():
            values[name] = pyro.sample(name, dist.Delta(value.to(like), density, site.event_dim))
        volume = 0.0
    return values
