"""The predictive density where a mixture over the draws is too spiky to estimate it."""

import math

import numpy as np
import torch
from torch.distributions import Normal, StudentT

TAIL_FREEDOM = 4

KERNEL_SAMPLES = 50
"""With this many samples, their own shape counts as much as a curve with their two moments."""


def bandwidth(count: int) -> float:
    """Silverman's rule: the width of a kernel, as a share of the samples' spread."""
    return min(1.06 * count**-0.2, 1.0)


def is_spiky(noise_variance: np.ndarray, draws_variance: np.ndarray, count: int) -> np.ndarray:
    """Where observation noise is too narrow to fill the gaps between the draws."""
    return noise_variance < bandwidth(count) ** 2 * draws_variance


def smooth_log_density(samples: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Of `(value,)` under `(sample, value)`: a kernel estimate, with heavy tails behind it.

    The tails keep a value beyond all the samples from getting an arbitrarily low score.
    """
    count, share = len(samples), bandwidth(len(samples))
    drawn, at = torch.from_numpy(samples), torch.from_numpy(values)
    centre, spread = drawn.mean(0), drawn.std(0)
    shrunk = centre + (drawn - centre) * math.sqrt(1 - share**2)  # the variance stays as it is
    kernels = Normal(shrunk, share * spread, validate_args=False).log_prob(at).logsumexp(0)
    scale = spread * math.sqrt(1 - 2 / TAIL_FREEDOM)
    tails = StudentT(TAIL_FREEDOM, centre, scale, validate_args=False).log_prob(at)
    # The tails count as so many more samples.
    total = torch.logaddexp(kernels, tails + math.log(KERNEL_SAMPLES))
    return (total - math.log(count + KERNEL_SAMPLES)).numpy()
