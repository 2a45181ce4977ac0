"""The mean-field inducing guide, written out: each output of the field has its own Gaussian."""

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Transform, constraints

import pyro_gpode as pg
from pyro_gpode.models import LatentModel


class Transpose(Transform):
    """The site is `(inducing, output)`, and each Gaussian runs along the inducing points."""

    domain = codomain = constraints.independent(constraints.real, 2)
    bijective = True

    def _call(self, x: Tensor) -> Tensor:
        return x.mT

    _inverse = _call

    def forward_shape(self, shape: torch.Size) -> torch.Size:
        return torch.Size([*shape[:-2], shape[-1], shape[-2]])

    inverse_shape = forward_shape

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x.new_zeros(x.shape[:-2])


class MeanField(pg.guides.InducingGuide):
    """`q(v) = prod_output N(v[:, output] | loc[:, output], L L^T)`, over whitened values."""

    def __init__(self, start: Tensor) -> None:
        super().__init__(start)  # makes `loc` at the first guess, and a small `log_scale`
        inducing, outputs = start.shape
        self.lower = nn.Parameter(torch.zeros(outputs, inducing, inducing))

    def forward(self) -> Distribution:
        unit = self.lower.tril(-1) + torch.eye(len(self.loc)).to(self.loc)
        factor = self.log_scale.T.exp()[..., None] * unit
        by_output = dist.MultivariateNormal(self.loc.T, scale_tril=factor).to_event(1)
        return dist.TransformedDistribution(by_output, [Transpose()])


def build_guide(model: LatentModel, data: pg.Sequences) -> nn.Module:
    return pg.guides.Guide(model, data, inducing=MeanField)
