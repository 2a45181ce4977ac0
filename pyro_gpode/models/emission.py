"""What the site `obs` was drawn from, in the terms that forecasts and refits need."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, Laplace, Normal, StudentT

from pyro_gpode.errors import UsageError
from pyro_gpode.models.censoring import before_reading
from pyro_gpode.models.drawn_sites import drawn_sites
from pyro_gpode.models.likelihoods import Bernoulli, Gaussian, Likelihood


@dataclass(frozen=True)
class Decoded:
    """The model's likelihood around the decoder's output, `(..., sequence, time, *event)`."""

    likelihood: Likelihood
    location: Tensor

    @cached_property
    @pyro.validation_enabled(False)  # a search may try a path that is not finite
    def distribution(self) -> Distribution:
        return self.likelihood(self.location)

    def expanded(self, shape: tuple[int, ...]) -> Decoded:
        return Decoded(self.likelihood, self.location.expand(shape))

    def standardized(self) -> Tensor:
        """The location, on the scale of `Likelihood.standardized`."""
        return self.location

    def mean_and_draw(self) -> tuple[np.ndarray, np.ndarray]:
        """In the user's units."""
        return self.likelihood.mean(self.location), self.likelihood.draw(self.location)

    @pyro.validation_enabled(False)
    def slope_and_information(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """The first derivative of `-log p(y)` by the location, and a positive second one."""
        with torch.enable_grad():
            location = self.location.detach().requires_grad_()
            (slope,) = torch.autograd.grad(self.likelihood(location).log_prob(y).sum(), location)
        return -slope, self.likelihood.information(self.location, y)


@dataclass(frozen=True)
class Written:
    """A distribution that the user's own program gave to `obs`, over the likelihood's targets."""

    likelihood: Likelihood
    distribution: Distribution

    @cached_property
    def location(self) -> Tensor:
        return self.distribution.mean

    def expanded(self, shape: tuple[int, ...]) -> Written:
        return Written(self.likelihood, self.distribution.expand(torch.Size(shape)))

    def standardized(self) -> Tensor:
        return self.likelihood.standardized(self.location)

    def mean_and_draw(self) -> tuple[np.ndarray, np.ndarray]:
        mean = self.likelihood.restore(self.location)
        if isinstance(self.likelihood, Bernoulli):
            return mean, mean
        drawn = self.likelihood.restore(self.distribution.sample())
        # A mean does not survive a curved scale, so there the draws are averaged instead.
        return (drawn if self.likelihood.is_curved else mean), drawn

    def slope_and_information(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Heavy tails count a far value for less. For any other distribution it is the variance
        that counts, which is exact in an exponential family."""
        residual, written = self.location - y, self.distribution
        if isinstance(written, StudentT):
            variance = (written.df * written.scale**2 + residual**2) / (written.df + 1)
        elif isinstance(written, Laplace):  # its peak is rounded off
            variance = written.scale * torch.maximum(residual.abs(), written.scale / 2)
        else:
            variance = written.variance.clamp(min=torch.finfo(y.dtype).eps)
        return residual / variance, variance.reciprocal()


Emission = Decoded | Written


def emission_at(site: dict[str, Any], likelihood: Likelihood) -> Emission:
    """From Pyro's message at the site `obs`."""
    if "emission" in site["infer"]:
        return site["infer"]["emission"]
    distribution = site["fn"]
    while isinstance(distribution, Independent | dist.MaskedDistribution):
        distribution = distribution.base_dist
    if distribution.event_shape:
        raise UsageError(
            f"The site 'obs' is a {type(distribution).__name__}, whose values are not independent "
            "given the path. Put what they share in the state or in a site of its own."
        )
    return _as_decoded(distribution, likelihood.given(drawn_sites())) or Written(
        likelihood, distribution
    )


def _as_decoded(written: Any, likelihood: Likelihood) -> Decoded | None:
    """If it only writes the likelihood out, with or without the noise that grows."""
    written = before_reading(written)
    if not (isinstance(likelihood, Gaussian) and isinstance(written, Normal | StudentT)):
        return None
    for same in (likelihood, likelihood.steady()):
        usual = before_reading(same(written.loc))
        names = ("scale", "df")[: 1 + isinstance(written, StudentT)]
        if isinstance(usual, StudentT) == isinstance(written, StudentT) and all(
            not (getattr(usual, name) - getattr(written, name)).nan_to_num(0).any()
            for name in names
        ):
            return Decoded(same, written.loc)
    return None
