"""Guides for one term's whitened inducing values, of shape `(inducing, output)`."""

import math

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_gpode.errors import check_size

START_SCALE = 0.01
"""Guides start narrow: early rollouts through a noisy field would teach nothing."""


class InducingGuide(nn.Module):
    """A subclass gives the distribution, with both axes as its event. `start` is a first mean."""

    def __init__(self, start: Tensor) -> None:
        super().__init__()
        self.loc = nn.Parameter(start.clone())
        self.log_scale = nn.Parameter(torch.full_like(start, math.log(START_SCALE)))

    def forward(self) -> Distribution:
        raise NotImplementedError

    def spread(self) -> Tensor | None:
        """A factor of the flattened values' covariance, if they are Gaussian with mean `loc`."""
        return None


class Diagonal(InducingGuide):
    """Every value on its own."""

    def forward(self) -> Distribution:
        return dist.Normal(self.loc, self.log_scale.exp()).to_event(2)

    def spread(self) -> Tensor:
        return self.log_scale.exp().flatten().diag()


class MeanField(InducingGuide):
    """The paper's guide: outputs are independent, with a full covariance within each."""

    def __init__(self, start: Tensor) -> None:
        super().__init__(start)
        blocks, size = self._blocks(start).shape
        check_size(blocks * size**2, "The guide's covariance", "Lower --num-inducing.", 10**8)
        self.lower = nn.Parameter(start.new_zeros(blocks, size, size))

    def forward(self) -> Distribution:
        return _BlockNormal(self.loc, self._factor())

    def spread(self) -> Tensor:
        factor = self._factor()
        identity = torch.eye(len(factor)).to(factor)
        return torch.einsum("omn,op->monp", factor, identity).reshape(self.loc.numel(), -1)

    def _blocks(self, values: Tensor) -> Tensor:
        return values.T

    def _factor(self) -> Tensor:
        # A unit triangle times row scales keeps Adam's steps in proportion to each row.
        unit = self.lower.tril(-1) + torch.eye(self.lower.shape[-1]).to(self.lower)
        return self._blocks(self.log_scale).exp()[..., None] * unit


class Full(MeanField):
    """One covariance over all values of the term."""

    def _blocks(self, values: Tensor) -> Tensor:
        return values.reshape(1, -1)


class _BlockNormal(dist.TorchDistribution):
    """A Gaussian matrix whose flat values fall into interleaved independent blocks."""

    support = dist.constraints.independent(dist.constraints.real, 2)
    has_rsample = True

    def __init__(self, loc: Tensor, factor: Tensor, batch_shape: tuple[int, ...] = ()) -> None:
        self.loc, self.factor = loc, factor
        self._last: tuple[Tensor, Tensor] | None = None
        """The last draw with its noise, which spares solving for that again."""
        super().__init__(
            torch.Size(batch_shape or loc.shape[:-2]), loc.shape[-2:], validate_args=False
        )

    def shifted(self, shift: Tensor) -> Distribution:
        return _BlockNormal(self.loc + shift, self.factor)

    def expand(self, batch_shape: tuple[int, ...], _instance: None = None) -> Distribution:
        return _BlockNormal(self.loc, self.factor, batch_shape)

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        shape = self.shape(torch.Size(sample_shape))
        noise = self.loc.new_empty(*self.factor.shape[:2], shape[:-2].numel()).normal_()
        value = self.loc + (self.factor @ noise).permute(2, 1, 0).reshape(shape)
        self._last = (value, noise) if value.requires_grad else None
        return value

    def log_prob(self, value: Tensor) -> Tensor:
        blocks, size = self.factor.shape[:2]
        if self._last is not None and self._last[0] is value:
            noise = self._last[1]
        else:
            residual = (value - self.loc).reshape(-1, size, blocks).permute(2, 1, 0)
            noise = torch.linalg.solve_triangular(self.factor, residual, upper=False)
        volume = (
            self.factor.diagonal(dim1=-2, dim2=-1).log().sum()
            + blocks * size * math.log(2 * math.pi) / 2
        )
        return (-0.5 * noise.square().sum((0, 1)) - volume).reshape(value.shape[:-2])
