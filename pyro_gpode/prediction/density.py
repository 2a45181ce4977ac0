"""The predictive density where a mixture over the draws is too spiky to estimate it."""

import numpy as np
from scipy import special, stats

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
    centre, spread = samples.mean(0), samples.std(0, ddof=1)
    shrunk = centre + (samples - centre) * np.sqrt(1 - share**2)  # the variance stays as it is
    kernels = special.logsumexp(stats.norm.logpdf(values, shrunk, share * spread), 0, 1 / count)
    scale = spread * np.sqrt(1 - 2 / TAIL_FREEDOM)
    tails = stats.t.logpdf(values, TAIL_FREEDOM, centre, scale)
    weight = count / (count + KERNEL_SAMPLES)
    return np.logaddexp(np.log(weight) + kernels, np.log1p(-weight) + tails)
