"""Observation models. Each turns the decoder's output, `(..., *event)`, into a distribution."""

from __future__ import annotations

import copy
import math
from dataclasses import replace

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_gpode.data.scaling import COUNT_SHIFT, Scaling
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.data.units import Logarithm, SignedPower, Units
from pyro_gpode.errors import UsageError
from pyro_gpode.fields.drawn import LEAST_STATE
from pyro_gpode.fields.process import FieldProcess, Sites
from pyro_gpode.models.censoring import Censored, before_reading
from pyro_gpode.models.drawn_sites import drawn_sites
from pyro_gpode.models.noise_sites import GROWING, STEADY, noise_prior
from pyro_gpode.solvers.updates import FREEDOM, Limits

NOISE_FLOOR = 1e-3
"""The least noise, relative to a channel's spread. Noise-free data would drive it to 0."""

USUAL_LEAST_NOISE = 0.01
"""For a likelihood that has no scale of its own."""

QUADRATURE_NODES = 5

SHARPEST = 4.0
"""Times one over the variance. The peak of a density with a kink is rounded off to this."""


class Likelihood(nn.Module):
    """Independent values around a decoded location. By default they are in the model's units."""

    def __init__(self, scaling: Scaling, shared: bool = False) -> None:
        super().__init__()
        self.scaling = scaling

    def forward(self, decoded: Tensor) -> Distribution:
        """The distribution of each value, with no event axes."""
        raise NotImplementedError

    def information(self, decoded: Tensor, y: Tensor) -> Tensor:
        """A positive stand-in for the curvature of `-log p(y)` in `decoded`.

        It is the slope over the residual, as in iteratively reweighted least squares. A Gaussian
        with that precision has the right slope in the scale too, so heavy tails keep their noise
        level.
        """
        with torch.enable_grad():
            location = decoded.detach().expand(torch.broadcast_shapes(decoded.shape, y.shape))
            values = before_reading(self(location := location.clone().requires_grad_()))
            (slope,) = torch.autograd.grad(-values.log_prob(y).sum(), location)
        usual, secant = values.variance.detach().reciprocal(), slope / (values.mean.detach() - y)
        return torch.where(secant > 0, secant.minimum(SHARPEST * usual), usual)

    @property
    def least_noise(self) -> float:
        """Of any channel, relative to its spread."""
        return USUAL_LEAST_NOISE

    def declare(self, process: FieldProcess, may_grow: bool) -> None:
        """Make the noise uncertain, by global sites."""

    def withdraw(self, process: FieldProcess) -> None:
        """Take those sites back, for a noise that is known."""
        for site in (STEADY, GROWING):
            process.hyperpriors.pop(site, None)

    def given(self, sites: Sites | None) -> Likelihood:
        """At these draws of the sites that it declared."""
        return self

    def start_at(self, noise: Tensor) -> None:
        """Take a first guess of each channel's noise."""

    def targets(self, data: Sequences) -> np.ndarray:
        """The values to score."""
        return self.scaling.values(data)

    def standardized(self, y: Tensor) -> Tensor:
        """Scored values as an encoder should see them."""
        return y

    def location_of(self, values: Tensor) -> Tensor:
        """The input that centres it on these values of all channels, in the user's units."""
        return self.location_units.to_model(values[..., torch.tensor(self.scaling.keep)])

    @property
    def location_units(self) -> Units:
        """Between its input and the value that it is centred on."""
        units = self.scaling.channel_units
        if not isinstance(units.curve, Logarithm):
            return units
        return replace(units, curve=replace(units.curve, floor=LEAST_STATE))

    @property
    def is_curved(self) -> bool:
        """Whether the targets are a nonlinear function of the user's values."""
        return self.scaling.curve is not None

    def restore(self, targets: Tensor) -> np.ndarray:
        """Scored values in the user's units."""
        return self.scaling.restore(targets.cpu().numpy())

    def mean(self, decoded: Tensor) -> np.ndarray:
        """The expected observation, in the user's units."""
        return self.restore(self(decoded).mean)

    def draw(self, decoded: Tensor) -> np.ndarray:
        """One observation, in the user's units."""
        return self.restore(self(decoded).sample())

    def log_jacobian(self, y: np.ndarray) -> np.ndarray | float:
        """What turns a log-density of the targets `y` into one in the user's units."""
        return self.scaling.log_jacobian(y)


class Bernoulli(Likelihood):
    """Pixels in [0, 1], from logits."""

    def forward(self, decoded: Tensor) -> Distribution:
        # Validation would refuse grey values. Their range is checked when they are read.
        return dist.Bernoulli(logits=decoded, validate_args=False)

    def information(self, decoded: Tensor, y: Tensor) -> Tensor:
        return self(decoded).variance

    def draw(self, decoded: Tensor) -> np.ndarray:
        return self.mean(decoded)


class Gaussian(Likelihood):
    """Normal noise with a learned scale for each channel, or one for all."""

    floor = NOISE_FLOOR
    drawn: Tensor | None = None
    growth: Tensor | None = None
    """In a copy from `given`: the draws of the steady noise, and of the share of the level."""

    def __init__(self, scaling: Scaling, shared: bool = False) -> None:
        super().__init__(scaling)
        shape = () if shared else scaling.noise_shape
        self.log_noise = nn.Parameter(torch.full(shape, math.log(0.2)))

    def declare(self, process: FieldProcess, may_grow: bool) -> None:
        process.add_site(STEADY, noise_prior(self.log_noise.numel()))
        if may_grow:
            process.add_site(GROWING, noise_prior(self.log_noise.numel()))
            self.grows = nn.Buffer(torch.zeros_like(self.log_noise))

    def given(self, sites: Sites | None) -> Gaussian:
        if not sites or STEADY not in sites:
            return self

        def by_draw(values: Tensor) -> Tensor:
            return values[:, None, None] if len(values) > 1 else values[0]

        other = copy.copy(self)
        other.drawn = by_draw(sites[STEADY])
        if GROWING in sites and self.grows.any():
            other.growth = by_draw(sites[GROWING] * self.grows)
        return other

    def spread(self, sites: Sites) -> Tensor:
        """`(draw or 1, channel)`: a measurement's, of vectors and in the user's units.

        Under `log` it is that of the logarithm. If it grows, it is its root mean square.
        """
        scaling, drawn = self.scaling, self.given(sites)
        noise = drawn.noise.detach().double().cpu()
        if drawn.growth is not None:  # the values have unit variance
            noise = noise.hypot((drawn.growth * (1 + self.zero**2).sqrt()).to(noise))
        slope = torch.tensor(scaling.scale)
        if not scaling.log:
            slope = scaling.channel_units.log_slope(0 * slope).exp()
        modelled = (noise * slope).reshape(-1, len(slope))
        return torch.tensor(scaling.with_constants(modelled.numpy(), 0))

    def steady(self) -> Gaussian:
        """Without the part of the noise that grows."""
        other = copy.copy(self)
        other.growth = None
        return other

    @property
    def noise(self) -> Tensor:
        """The part that does not grow. Outside a draw, it is the estimate."""
        drawn = self._as_drawn.drawn
        return self.log_noise.exp() + self.floor if drawn is None else drawn

    @property
    def _as_drawn(self) -> Gaussian:
        return self.given(drawn_sites()) if self.drawn is None else self

    @property
    def least_noise(self) -> float:
        return float(self.log_noise.detach().exp().min()) + self.floor

    @property
    def zero(self) -> Tensor:
        """Where the user's 0 lies."""
        return self.log_noise.new_tensor(-self.scaling.offset / self.scaling.scale)

    def scale_at(self, decoded: Tensor) -> Tensor:
        if (growth := self._as_drawn.growth) is None:
            return self.noise
        return torch.hypot(self.noise, growth * (decoded - self.zero))

    def start_at(self, noise: Tensor) -> None:
        self.log_noise.data.copy_((noise if self.log_noise.dim() else noise.mean()).log())

    def forward(self, decoded: Tensor) -> Distribution:
        return self.as_read(dist.Normal(decoded, self.scale_at(decoded), validate_args=False))

    def as_read(self, values: dist.Normal | dist.StudentT) -> Distribution:
        if (detection := self.scaling.detection) is None:
            return values
        return Censored(values, Limits(*torch.tensor(detection, device=values.loc.device)))

    def information(self, decoded: Tensor, y: Tensor) -> Tensor:
        read, usual = self(decoded), self.information_of_value(decoded, y)
        return read.information(y, usual) if isinstance(read, Censored) else usual

    def information_of_value(self, decoded: Tensor, y: Tensor) -> Tensor:
        values = before_reading(self(decoded))
        if isinstance(values, torch.distributions.Normal):
            return values.variance.reciprocal()
        return super().information(decoded, y)

    def mean(self, decoded: Tensor) -> np.ndarray:
        if isinstance(self.scaling.curve, SignedPower):
            nodes, weights = np.polynomial.hermite_e.hermegauss(QUADRATURE_NODES)
            values = (self.restore(decoded + node * self.noise) for node in nodes.tolist())
            return np.average(list(values), 0, weights)
        if not self.scaling.log:
            return super().mean(decoded)
        lift = self.noise.cpu().numpy() ** 2 * self.scaling.scale / 2
        return self.scaling.restore(decoded.cpu().numpy() + lift)


class StudentT(Gaussian):
    """Heavy-tailed noise, with four degrees of freedom, for data with outliers."""

    freedom = FREEDOM

    def forward(self, decoded: Tensor) -> Distribution:
        scale = self.scale_at(decoded)
        return self.as_read(dist.StudentT(self.freedom, decoded, scale, validate_args=False))

    def information_of_value(self, decoded: Tensor, y: Tensor) -> Tensor:
        return (self.freedom + 1) / (
            self.freedom * self.scale_at(decoded) ** 2 + (y - decoded) ** 2
        )

    def mean(self, decoded: Tensor) -> np.ndarray:
        # On a logarithmic scale no mean exists, and this is the median.
        return self.scaling.restore(decoded.cpu().numpy())


class Poisson(Likelihood):
    """Counts. The decoder gives the standardized logarithm of the rate."""

    def __init__(self, scaling: Scaling, shared: bool = False) -> None:
        super().__init__(scaling)
        self.offset = nn.Buffer(torch.tensor(scaling.offset.tolist()))
        self.scale = nn.Buffer(torch.tensor(scaling.scale.tolist()))

    def forward(self, decoded: Tensor) -> Distribution:
        return dist.Poisson(self.log_rate(decoded).exp(), validate_args=False)

    @property
    def location_units(self) -> Units:
        no_shift = torch.zeros(self.scaling.modelled)  # a rate, unlike a count, needs none
        return replace(self.scaling.channel_units, curve=Logarithm(no_shift, LEAST_STATE))

    def log_rate(self, decoded: Tensor) -> Tensor:
        return (decoded * self.scale + self.offset).clamp(-30, 30)

    def information(self, decoded: Tensor, y: Tensor) -> Tensor:
        return self(decoded).mean * self.scale**2

    def targets(self, data: Sequences) -> np.ndarray:
        bad = (data.y < 0) | (data.y % 1 > 0)
        if bad.any():
            name = data.labels.channels[np.argwhere(bad)[0, 2]]
            raise UsageError(
                f"This --likelihood needs counts, but channel {name} holds {data.y[bad][0]:g}. "
                "For other positive quantities use --log with a Gaussian likelihood."
            )
        return self.scaling.select(data.y)

    def standardized(self, y: Tensor) -> Tensor:
        return ((y + COUNT_SHIFT).log() - self.offset) / self.scale

    @property
    def is_curved(self) -> bool:
        return False

    def restore(self, targets: Tensor) -> np.ndarray:
        return targets.double().cpu().numpy()

    def log_jacobian(self, y: np.ndarray) -> float:
        return 0.0


class NegativeBinomial(Poisson):
    """Counts with the variance `rate + (noise * rate)^2`, where the noise is learned."""

    floor = 0.01
    """Below this it is a Poisson, and its density loses its digits."""

    def __init__(self, scaling: Scaling, shared: bool = False) -> None:
        super().__init__(scaling)
        self.log_noise = nn.Parameter(torch.full(() if shared else scaling.modelled, math.log(0.3)))

    @property
    def noise(self) -> Tensor:
        return self.log_noise.exp() + self.floor

    def forward(self, decoded: Tensor) -> Distribution:
        logits = self.log_rate(decoded) + 2 * self.noise.log()
        return dist.NegativeBinomial(self.noise**-2, logits=logits, validate_args=False)

    def information(self, decoded: Tensor, y: Tensor) -> Tensor:
        rate = self.log_rate(decoded).exp()
        return rate / (1 + self.noise**2 * rate) * self.scale**2
