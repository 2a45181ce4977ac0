"""The compiled twin of the filter's update where the state may have jumped, and its reverse pass.

Moments are one matrix: the mean above the covariance.
"""

import math
from typing import Any

from pyro_gpode.solvers.fused.gaussian import Array, copy_into, update
from pyro_gpode.solvers.fused.runtime import inner


@inner
def begin_both(predicted: Array, count: float, jump: Array, calm: Array, jumped: Array) -> None:
    """The predicted moments without a jump, and with so many of this covariance."""
    copy_into(predicted, calm)
    copy_into(predicted, jumped)
    for i in range(len(jump)):
        for j in range(len(jump)):
            jumped[1 + i, j] += count * jump[i, j]


@inner
def update_either(
    predicted: Array,
    seen: Any,
    chance: float,
    count: float,
    jump: Array,
    calm: Array,
    jumped: Array,
    notes: Array,
) -> tuple[float, float]:
    """Writes both updates. Returns the log-likelihood, and the posterior chance of the jump."""
    begin_both(predicted, count, jump, calm, jumped)
    without = update(calm, seen, notes[0])
    if chance == 0:
        return without, 0.0
    without += math.log1p(-chance)
    with_jump = math.log(chance) + update(jumped, seen, notes[1])
    score = max(without, with_jump) + math.log1p(math.exp(-abs(without - with_jump)))
    return score, math.exp(with_jump - score)


@inner
def merge(calm: Array, jumped: Array, share: float) -> None:
    """`calm` becomes the moments of the mixture."""
    size = calm.shape[1]
    for i in range(size):
        for j in range(size):
            apart = (jumped[0, i] - calm[0, i]) * (jumped[0, j] - calm[0, j])
            calm[1 + i, j] += share * (jumped[1 + i, j] - calm[1 + i, j] + (1 - share) * apart)
    for i in range(size):
        calm[0, i] += share * (jumped[0, i] - calm[0, i])


@inner
def merge_back(
    calm: Array, jumped: Array, share: float, seed: float, by: Array, by_jumped: Array
) -> float:
    """Splits the gradient `by` the mixture: it keeps that by `calm`, and `by_jumped` gets the rest.
    Returns the part of `seed` that goes to the log-likelihood with the jump."""
    size, by_share = calm.shape[1], 0.0
    for i in range(size):
        turned = 0.0
        for j in range(size):
            turned += by[1 + i, j] * (jumped[0, j] - calm[0, j])
            by_share += by[1 + i, j] * (jumped[1 + i, j] - calm[1 + i, j])
            by_jumped[1 + i, j] = share * by[1 + i, j]
        by_share += (jumped[0, i] - calm[0, i]) * (by[0, i] + (1 - 2 * share) * turned)
        by_jumped[0, i] = share * (by[0, i] + 2 * (1 - share) * turned)
    for i in range(size + 1):
        for j in range(size):
            by[i, j] -= by_jumped[i, j]
    return share * (seed + (1 - share) * by_share)
