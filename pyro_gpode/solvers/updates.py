"""What one value says about a Gaussian state.

The value `y` depends on the state through a location with this predicted `mean` and `variance`.
Each update returns `log p(y)`, its derivative by the mean, and minus its second derivative. The
filter goes on with the Gaussian that has the moments which follow from those.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

FAMILIES = ("gaussian", "student-t", "poisson")

FREEDOM = 4.0
"""Of the Student-t."""

PRECISIONS = np.exp(1.6 - 0.8 * np.arange(28))
"""A Student-t is a Gaussian whose precision has a gamma distribution. This grid of it reaches
values 100,000 scales away, and the trapezoid rule on it is exact to about 0.1%."""

_DENSITY = (PRECISIONS * np.exp(-PRECISIONS)) ** (FREEDOM / 2)
WEIGHTS = _DENSITY / _DENSITY.sum()

NEWTON_STEPS = 20

SURE = 12.0
"""In spreads. Further under a limit, the hazard would underflow in single precision."""


class Limits(NamedTuple):
    """Both are `(channel,)`, and NaN for a channel that is not censored."""

    zero: Tensor
    """The value that stands for a reading of 0."""
    limit: Tensor
    """Of detection."""

    def is_zero(self, y: Tensor) -> Tensor:
        """A clearly negative reading is an ordinary one."""
        return (y - self.zero.to(y)).abs() <= (self.limit - self.zero).to(y)


def gaussian(y: Tensor, mean: Tensor, variance: Tensor, noise: Tensor) -> tuple[Tensor, ...]:
    total = variance + noise
    return (
        -((2 * math.pi * total).log() + (y - mean) ** 2 / total) / 2,
        (y - mean) / total,
        1 / total,
    )


def student_t(y: Tensor, mean: Tensor, variance: Tensor, noise: Tensor) -> tuple[Tensor, ...]:
    """Exact moments, of a mixture of Kalman updates. `noise` is the squared scale."""
    totals = variance[..., None] + noise[..., None] / y.new_tensor(PRECISIONS)
    innovation = (y - mean)[..., None]
    scores = (
        y.new_tensor(WEIGHTS).log() - ((2 * math.pi * totals).log() + innovation**2 / totals) / 2
    )
    shares, gradients = scores.softmax(-1), innovation / totals
    gradient = (shares * gradients).sum(-1)
    return (
        scores.logsumexp(-1),
        gradient,
        (shares * (1 / totals - gradients**2)).sum(-1) + gradient**2,
    )


def poisson(y: Tensor, mean: Tensor, variance: Tensor, noise: Tensor) -> tuple[Tensor, ...]:
    """Laplace's method. The location is the logarithm of the rate, and `noise` is not used."""
    # From above the mode, Newton's method comes down to it without overshooting.
    mode = torch.maximum(mean, (y + 0.5).log())
    for _ in range(NEWTON_STEPS):
        rate = mode.exp()
        mode = mode - (mode - mean - variance * (y - rate)) / (1 + variance * rate)
    rate = mode.exp()
    gain = 1 + variance * rate
    score = y * mode - rate - (y + 1).lgamma() - (variance * (y - rate) ** 2 + gain.log()) / 2
    return score, y - rate - variance * rate / (2 * gain**2), rate / gain


def under_limit(
    family: str, limit: Tensor, mean: Tensor, variance: Tensor, noise: Tensor
) -> tuple[Tensor, ...]:
    """For a value of which it is only known that it lies under the limit: a mixture of probits."""
    grid = (PRECISIONS, WEIGHTS) if family == "student-t" else ([1.0], [1.0])
    precisions, weights = map(mean.new_tensor, grid)
    spreads = (variance[..., None] + noise[..., None] / precisions).sqrt()
    z = (limit.nan_to_num() - mean)[..., None] / spreads
    chances = torch.special.log_ndtr(z)
    # The inverse of Mills's ratio, by a form that holds far into the tail.
    hazards = math.sqrt(2 / math.pi) / torch.special.erfcx(-z.clamp(max=SURE) / math.sqrt(2))
    scores = weights.log() + chances
    shares = scores.softmax(-1)
    gradient = -(shares * hazards / spreads).sum(-1)
    return scores.logsumexp(-1), gradient, (shares * hazards * z / spreads**2).sum(-1) + gradient**2


UPDATES = {"gaussian": gaussian, "student-t": student_t, "poisson": poisson}
