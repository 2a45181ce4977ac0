"""Proper scoring rules, and the coverage of intervals (Gneiting and Raftery, 2007)."""

import math

import numpy as np
from scipy.special import ndtr

from pyro_gpode.forecasting.quantiles import quantiles


def crps(samples: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """`E|X - y| - E|X - X'| / 2` for each value, unbiased for a finite number of samples."""
    count, errors = len(samples), np.sort(samples, 0) - truth
    if count == 1:
        return abs(errors[0])
    # Summed sample by sample, no term is negative, so a huge sample cancels nothing.
    below = np.arange(count, dtype=errors.dtype).reshape(-1, *[1] * (errors.ndim - 1))
    further_out = np.where(errors > 0, count - 1 - below, below)
    return (
        (np.where(further_out > 0, abs(errors), 0) * further_out).sum(0) * 2 / (count * (count - 1))
    )


def energy_score(errors: np.ndarray, added_variance: float) -> float:
    """`E|X - y| - E|X - X'| / 2`, from the errors `X - y`, `(sample, frame, *event)`.

    It is least when the samples are sharp, and differ among each other as much as from the truth.
    Each of their values also gets the `added_variance`, of an error that they do not show.
    """
    errors = errors.reshape(*errors.shape[:2], -1).swapaxes(0, 1)
    products, added = (errors @ errors.mT).astype(float), added_variance * errors.shape[-1]
    squares, (first, second) = (
        products.diagonal(axis1=1, axis2=2),
        np.triu_indices(errors.shape[1], 1),
    )
    apart = (squares[:, first] + squares[:, second] - 2 * products[:, first, second]).clip(0)
    return float(np.sqrt(squares + added).mean() - np.sqrt(apart + 2 * added).mean() / 2)


def gaussian_crps(mean: np.ndarray, variance: np.ndarray, truth: np.ndarray) -> np.ndarray:
    z = (truth - mean) / np.sqrt(variance)
    density = np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    return np.sqrt(variance) * (z * (2 * ndtr(z) - 1) + 2 * density - 1 / math.sqrt(math.pi))


def covered(samples: np.ndarray, truth: np.ndarray, slack: float = 0.0) -> np.ndarray:
    """Whether each value lies in the samples' central 90% interval."""
    low, high = quantiles(samples, [0.05, 0.95], "weibull")
    return (low - slack <= truth) & (truth <= high + slack)
