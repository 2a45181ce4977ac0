"""A guide for the sites that a user's model adds."""

from __future__ import annotations

import math
from contextlib import nullcontext

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyro_gpode.fields.free_values import OwnSite

START_SCALE = 0.05
"""Relative to each prior's spread."""


class OwnGuide(nn.Module):
    """One Gaussian, with a full covariance, over the free values of several sites.

    With `sequences`, each of so many sequences has its own.
    """

    def __init__(self, sites: dict[str, OwnSite], sequences: int | None = None) -> None:
        super().__init__()
        self.sites, size = sites, sum(site.size for site in sites.values())
        self.joint_site = "own_global" if sequences is None else "own_per_sequence"
        self.loc = nn.Parameter(torch.zeros(sequences or 1, size))
        self.log_scale = nn.Parameter(torch.full_like(self.loc, math.log(START_SCALE)))
        self.lower = nn.Parameter(torch.zeros(sequences or 1, size, size))

    def forward(self, which: Tensor | int = 0) -> None:
        """`which` holds the indices of the batch's sequences, inside their plate."""
        unit = self.lower[which].tril(-1) + torch.eye(self.loc.shape[1]).to(self.loc)
        factor = self.log_scale[which].exp()[..., None] * unit
        joint = dist.MultivariateNormal(self.loc[which], scale_tril=factor)
        free = pyro.sample(self.joint_site, joint, infer={"is_auxiliary": True})
        parts = free.split([site.size for site in self.sites.values()], -1)
        plates = {site.plate for site in self.sites.values() if site.plate}
        contexts = {plate: pyro.plate(*plate, dim=-1) for plate in plates}
        for (name, site), part in zip(self.sites.items(), parts, strict=True):
            value, log_jacobian = site.at(part)
            with contexts[site.plate] if site.plate else nullcontext():
                pyro.sample(name, dist.Delta(value, -log_jacobian, site.event_dim))
