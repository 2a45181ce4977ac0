"""The user's inducing guide, in coordinates in which Laplace's approximation is standard normal.

The data ties the values of all terms and outputs together, some combinations thousands of times
more tightly than others. In these coordinates even a diagonal guide starts with all those ties.
"""

from __future__ import annotations

from collections.abc import Callable

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyro_gpode.data.batch import Batch
from pyro_gpode.fields.free_values import OwnSite, at, places_of, shared_sites, size_of
from pyro_gpode.fields.process import Sites
from pyro_gpode.guides.inducing import InducingGuide
from pyro_gpode.models.base import LatentModel

AUXILIARY = {"is_auxiliary": True}


class WhitenedGuide(nn.Module):
    def __init__(self, model: LatentModel, family: Callable[[Tensor], InducingGuide]) -> None:
        super().__init__()
        self.sites, terms = shared_sites(model.process), model.process.terms
        size = size_of(self.sites)
        standard = torch.zeros(size).double(), torch.eye(size).double()
        centre, root = model.gaussian or standard
        self.centre, self.root = nn.Buffer(centre.clone()), nn.Buffer(root.clone())
        guides = {term.site: family(torch.zeros(term.shape)) for term in terms}
        for guide in guides.values():
            nn.init.zeros_(guide.log_scale)
        self.inducing = nn.ModuleDict(guides)
        others = size - sum(self.sites[site].size for site in guides)
        self.loc = nn.Parameter(torch.zeros(others))
        self.log_scale = nn.Parameter(torch.zeros(others))

    def forward(self, batch: Batch | None = None) -> Sites:
        normal = dist.Normal(self.loc, self.log_scale.exp()).to_event(1)
        parts = [pyro.sample("whitened_noise", normal, infer=dict(AUXILIARY))]
        for site, guide in self.inducing.items():
            parts.append(
                pyro.sample(f"whitened_{site}", guide(), infer=dict(AUXILIARY)).flatten(-2)
            )
        free = self.centre + torch.cat(parts, -1).double() @ self.root.T
        return give_values(self.sites, free, self.root.diagonal().log().sum(), self.loc)

    @torch.no_grad()
    def central(self) -> Sites:
        """The sites at the guide's own centre, as one draw."""
        locs = [
            self.loc,
            *(guide.get_parameter("loc").flatten() for guide in self.inducing.values()),
        ]
        return at(self.sites, (self.centre + self.root @ torch.cat(locs).double())[None])


def give_values(
    sites: dict[str, OwnSite], free: Tensor, volume: Tensor | float, like: Tensor
) -> Sites:
    """Give each site its value. The first also accounts for the log `volume` of a linear map."""
    values = {}
    for name, place in places_of(sites).items():
        value, log_jacobian = sites[name].at(free[..., place])
        density, volume = (-log_jacobian - volume).to(like), 0.0
        values[name] = pyro.sample(name, dist.Delta(value.to(like), density, sites[name].event_dim))
    return values
