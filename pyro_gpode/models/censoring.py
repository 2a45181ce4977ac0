"""Tobin's (1958) likelihood: a reading of 0 says only that the value lay under a limit."""

from __future__ import annotations

from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Normal, StudentT, constraints

from pyro_gpode.solvers.updates import Limits, under_limit

LEAST_SHARE = 0.05
"""Of a reading's information. Far under the limit there is none, and a step would be endless."""


class Censored(dist.TorchDistribution):
    """Its draws and moments are those of the `values` before they are read. In the user's units,
    one under the limit becomes 0."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012 (as torch declares it)
    support = constraints.real
    has_rsample = True

    def __init__(self, values: Normal | StudentT, limits: Limits) -> None:
        self.values, self.limits = values, limits
        super().__init__(values.batch_shape, validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self.values.mean

    @property
    def variance(self) -> Tensor:
        return self.values.variance

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.values.rsample(sample_shape)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Censored:
        return Censored(self.values.expand(batch_shape), self.limits)

    def log_prob(self, value: Tensor) -> Tensor:
        is_zero, usual = self.limits.is_zero(value), self.values.log_prob(value)
        return torch.where(is_zero, self._under_limit()[0], usual) if is_zero.any() else usual

    def information(self, y: Tensor, usual: Tensor) -> Tensor:
        """The `usual` one of the readings `y`, except at the zeros."""
        least = LEAST_SHARE * usual
        return torch.where(self.limits.is_zero(y), self._under_limit()[2].maximum(least), usual)

    def _under_limit(self) -> tuple[Tensor, ...]:
        values = self.values
        family = "student-t" if isinstance(values, StudentT) else "gaussian"
        limit, known = self.limits.limit.to(values.loc), torch.zeros_like(values.loc)
        return under_limit(family, limit, values.loc, known, values.scale.square())


def before_reading(distribution: Any) -> Any:
    return distribution.values if isinstance(distribution, Censored) else distribution
