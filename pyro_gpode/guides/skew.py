"""A skew for the guide of each level of noise, whose free value is a logarithm.

Data rules out a large variance as sharply as a Gaussian in that variance does. Of a small one it
says little, so below there is the prior's long tail. A Gaussian in the logarithm has neither. So
the variance is a softplus of the Gaussian value: linear above its knee, and log-normal below.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus

from pyro_gpode.models.noise_sites import PRIOR_SPREAD

STEEPNESS = 2 * PRIOR_SPREAD
"""Far below the knee, the variance's logarithm spreads as under the prior."""

NO_SKEW = -1e3
"""So far below the knee, the softplus is an exponential, and nothing changes."""

EXPONENTIAL = -30.0
"""Below this, the softplus and its logarithm are not computed, since they would underflow."""


def heights_for(spreads: Tensor) -> Tensor:
    """How far above the knee the centre lies, for free values that have these spreads around it."""
    heights = torch.linspace(-4, 12, 2000, dtype=torch.float64).sinh().flip(0)
    found = np.interp(spreads.cpu(), _log_slope(heights).exp(), heights, right=NO_SKEW)
    return torch.tensor(found).to(spreads)


def skewed(changes: Tensor, spreads: Tensor, heights: Tensor) -> tuple[Tensor, Tensor]:
    """Changes from the centre after the skew, and the logarithm of the volume that it stretches by.
    Small changes stay as they are."""
    steepness, slope = STEEPNESS / spreads, _log_slope(heights)
    moved = heights + steepness * changes
    after = (_log_softplus(moved) - _log_softplus(heights)) / (steepness * slope.exp())
    return after, (_log_slope(moved) - slope).sum(-1)


def _log_softplus(x: Tensor) -> Tensor:
    return torch.where(x < EXPONENTIAL, x, softplus(x.clamp(min=EXPONENTIAL)).log())


def _log_slope(x: Tensor) -> Tensor:
    """Of `_log_softplus`."""
    return logsigmoid(x) - _log_softplus(x)
