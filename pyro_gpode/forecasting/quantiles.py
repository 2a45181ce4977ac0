"""Quantiles of samples, some of which may have run off to infinity."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

HUGE = 1e300
"""It stands in for infinity, between which and any number NumPy would interpolate a NaN."""


def quantiles(samples: np.ndarray, levels: ArrayLike, method: Any = "linear") -> np.ndarray:
    """Over the first axis."""
    if not np.isinf(samples).any():
        return np.quantile(samples, np.asarray(levels), axis=0, method=method)
    found = np.quantile(samples.clip(-HUGE, HUGE), np.asarray(levels), axis=0, method=method)
    return np.where(abs(found) > HUGE**0.9, np.copysign(np.inf, found), found)
