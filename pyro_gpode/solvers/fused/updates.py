"""The compiled twins of `solvers.updates`, with their derivatives.

`family` indexes `FAMILIES`, plus `CENSORED` where `y` is a limit that the value lies under.
"""

import math

from pyro_gpode.solvers.fused.runtime import inner
from pyro_gpode.solvers.updates import NEWTON_STEPS, PRECISIONS, WEIGHTS

GAUSSIAN, STUDENT_T, POISSON, CENSORED = range(4)
Triple = tuple[float, float, float]

_TAIL = 30.0
"""In spreads."""

_STEP = 1e-4
"""Of the central differences, relative to each argument's scale."""


@inner
def tilt(family: int, y: float, mean: float, variance: float, noise: float) -> Triple:
    """`log p(y)`, its derivative by the mean, and minus its second derivative."""
    if family >= CENSORED:
        return _under_limit(family == CENSORED + STUDENT_T, y - mean, variance, noise)
    if family == STUDENT_T:
        return _student_t(y - mean, variance, noise)
    if family == POISSON:
        return _poisson(y, mean, variance)
    total = variance + noise
    gradient = (y - mean) / total
    return -0.5 * (math.log(2 * math.pi * total) + (y - mean) * gradient), gradient, 1 / total


@inner
def tilt_back(
    family: int, y: float, mean: float, variance: float, noise: float, seeds: Triple
) -> Triple:
    """From the gradients by the three results to those by the mean, variance and noise."""
    if family == GAUSSIAN:
        precision = 1 / (variance + noise)
        gradient = (y - mean) * precision
        by_total = seeds[0] * (gradient * gradient - precision) / 2
        by_total -= (seeds[1] * gradient + seeds[2] * precision) * precision
        return seeds[0] * gradient - seeds[1] * precision, by_total, by_total
    # These are smooth functions of three numbers in float64, so differences are exact enough.
    a, b, c = _STEP * math.sqrt(variance + noise), _STEP * abs(variance) + 1e-14, _STEP * noise
    return (
        _change(
            tilt(family, y, mean + a, variance, noise),
            tilt(family, y, mean - a, variance, noise),
            seeds,
        )
        / a,
        _change(
            tilt(family, y, mean, variance + b, noise),
            tilt(family, y, mean, variance - b, noise),
            seeds,
        )
        / b,
        _change(
            tilt(family, y, mean, variance, noise + c),
            tilt(family, y, mean, variance, noise - c),
            seeds,
        )
        / c,
    )


@inner
def _change(above: Triple, below: Triple, seeds: Triple) -> float:
    change = 0.0
    for i in range(3):
        change += seeds[i] * (above[i] - below[i]) / 2
    return change


@inner
def _student_t(innovation: float, variance: float, noise: float) -> Triple:
    mass, first, second = 1e-300, 0.0, 0.0
    for j in range(len(WEIGHTS)):
        precision = 1 / (variance + noise / PRECISIONS[j])
        gradient = innovation * precision
        share = (
            WEIGHTS[j] * math.sqrt(precision / (2 * math.pi)) * math.exp(-innovation * gradient / 2)
        )
        mass += share
        first += share * gradient
        second += share * (precision - gradient * gradient)
    return math.log(mass), first / mass, second / mass + (first / mass) ** 2


@inner
def _under_limit(has_tails: bool, room: float, variance: float, noise: float) -> Triple:
    if not has_tails and room < -_TAIL * math.sqrt(variance + noise):
        # The chance would underflow. It is about the density over the slope of its logarithm.
        total = variance + noise
        gradient = room / total + 1 / room
        score = -0.5 * (math.log(2 * math.pi * total) + room * room / total) - math.log(-gradient)
        return score, gradient, 1 / total - 1 / room**2
    mass, first, second = 1e-300, 0.0, 0.0
    for j in range(len(WEIGHTS) if has_tails else 1):
        spread = math.sqrt(variance + noise / (PRECISIONS[j] if has_tails else 1.0))
        z, weight = room / spread, WEIGHTS[j] if has_tails else 1.0
        density = weight * math.exp(-z * z / 2) / (math.sqrt(2 * math.pi) * spread)
        mass += weight * math.erfc(-z / math.sqrt(2)) / 2
        first -= density
        second += density * z / spread
    return math.log(mass), first / mass, second / mass + (first / mass) ** 2


@inner
def _poisson(y: float, mean: float, variance: float) -> Triple:
    mode = max(mean, math.log(y + 0.5))
    for _ in range(NEWTON_STEPS):
        rate = math.exp(mode)
        step = (mode - mean - variance * (y - rate)) / (1 + variance * rate)
        mode -= step
        if abs(step) < 1e-12:
            break
    rate = math.exp(mode)
    gain = 1 + variance * rate
    score = y * mode - rate - math.lgamma(y + 1) - (variance * (y - rate) ** 2 + math.log(gain)) / 2
    return score, y - rate - variance * rate / (2 * gain**2), rate / gain
