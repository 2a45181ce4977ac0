"""A low-rank Gaussian over each term's inducing values, which ties the outputs together cheaply."""

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, ReshapeTransform

import pyro_gpode as pg
from pyro_gpode.models import LatentModel

RANK = 8
START_FACTOR = 0.1
"""Not zero, where the factor's expected gradient vanishes."""


class LowRank(pg.guides.InducingGuide):
    """`q(v) = N(v | loc, S (I + W W^T) S)` over the flat whitened values, with a diagonal `S`."""

    def __init__(self, start: Tensor) -> None:
        super().__init__(start)  # makes `loc` at the first guess, and a small `log_scale`
        self.factor = nn.Parameter(START_FACTOR * torch.randn(start.numel(), RANK))

    def forward(self) -> Distribution:
        scale = self.log_scale.exp().flatten()
        flat = dist.LowRankMultivariateNormal(
            self.loc.flatten(), scale[:, None] * self.factor, scale.square()
        )
        as_matrix = ReshapeTransform(flat.event_shape, self.loc.shape)
        return dist.TransformedDistribution(flat, [as_matrix])


def build_guide(model: LatentModel, data: pg.Sequences) -> nn.Module:
    return pg.guides.Guide(model, data, inducing=LowRank)
