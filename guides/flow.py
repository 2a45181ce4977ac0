"""A normalizing flow over each term's inducing values, for posteriors that are not Gaussian."""

import math

import pyro.distributions as dist
import torch
from pyro.distributions.transforms import AffineAutoregressive, Spline
from pyro.nn import AutoRegressiveNN
from torch import Tensor, nn
from torch.distributions import AffineTransform, Distribution, ReshapeTransform

import pyro_gpode as pg
from pyro_gpode.models import LatentModel


class Flow(pg.guides.InducingGuide):
    """Noise through a spline and an inverse autoregressive flow, then scaled and shifted."""

    def __init__(self, start: Tensor) -> None:
        super().__init__(start)
        self.network = AutoRegressiveNN(start.numel(), [2 * start.numel()])
        # The affine step alone would leave the first value Gaussian. The spline can skew each.
        self.spline = Spline(start.numel(), count_bins=4, bound=4.0)
        for parameter in (*self.network.layers[-1].parameters(), *self.spline.parameters()):
            nn.init.zeros_(parameter)  # the flow starts as the identity
        nn.init.constant_(self.spline.unnormalized_derivatives, math.log(math.e - 1))  # slopes of 1

    def forward(self) -> Distribution:
        noise = dist.Normal(torch.zeros_like(self.loc).flatten(), 1.0).to_event(1)
        # Each step remembers its last input, so scoring a draw needs no inverse.
        steps = [
            self.spline,
            AffineAutoregressive(self.network),
            ReshapeTransform(noise.event_shape, self.loc.shape, cache_size=1),
            AffineTransform(self.loc, self.log_scale.exp(), event_dim=2, cache_size=1),
        ]
        return dist.TransformedDistribution(noise, steps)


def build_guide(model: LatentModel, data: pg.Sequences) -> nn.Module:
    return pg.guides.Guide(model, data, inducing=Flow)
