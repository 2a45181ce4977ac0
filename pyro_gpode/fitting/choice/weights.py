"""The rule of the choice: how much of the posterior each candidate gets."""

from collections.abc import Hashable
from typing import Protocol, TypeVar

import numpy as np

from pyro_gpode.errors import NumericalError

POWER = 4
"""A weight falls with this power of the score. So few rows are kept back that a sharper rule would
follow their luck."""

PER_STATE = 0.75
"""A factor for each coordinate of the state, so that among equals the smallest comes first."""

TEMPERATURE, TEMPERATURE_ALONE = 10.0, 3.0
"""The log evidence is divided by these, beside scores and without any. It takes the candidate to
be right, and none quite is."""

CLEAR_LEAD = 10.0
"""Beside scores, only a lead in log evidence past this counts. It judges single steps, and a wide
prior makes it shun states that longer forecasts need."""

OVERWHELMING = 4.0
"""Evidence lowers a log weight by this at most, so that far better forecasts can outweigh it."""

MOST_MEMBERS, LEAST_SHARE = 6, 0.05
"""A member has at least this share of the heaviest one's weight."""

MOST_OF_A_FAMILY = 2
"""Otherwise a family would outvote a better one by the mere number of its variants."""


class Entrant(Protocol):
    score: float
    """Of its forecasts; less is better. It is infinite if its paths run away."""

    @property
    def name(self) -> str: ...
    @property
    def family(self) -> Hashable: ...
    @property
    def states(self) -> float: ...
    @property
    def log_evidence(self) -> float: ...
    @property
    def looks_right(self) -> bool: ...
    @property
    def is_linear(self) -> bool: ...


One = TypeVar("One", bound=Entrant)


def weighed(candidates: list[One], are_scored: bool = True) -> list[tuple[float, One]]:
    """Those that deserve a place, heaviest first, with weights that add up to 1."""
    if not candidates:
        raise NumericalError("No candidate could be fitted.")
    bounded = [one for one in candidates if np.isfinite(one.score)]
    candidates, are_scored = bounded or candidates, are_scored and bool(bounded)
    # A curve that no forecast has tried counts as one more state.
    sizes = [one.states + (not (are_scored or one.is_linear)) for one in candidates]
    log_weights = np.log(PER_STATE) * np.array(sizes)
    if are_scored:
        log_weights -= POWER * np.log([max(one.score, np.finfo(float).tiny) for one in candidates])
    likeliest = max(candidates, key=lambda one: one.log_evidence)
    if np.isfinite(likeliest.log_evidence) and (likeliest.looks_right or not are_scored):
        behind = np.array([likeliest.log_evidence - one.log_evidence for one in candidates])
        losses = (behind - CLEAR_LEAD) / TEMPERATURE if are_scored else behind / TEMPERATURE_ALONE
        log_weights -= losses.clip(0, OVERWHELMING)
    shares = np.exp(log_weights - log_weights.max())
    kept: list[int] = []
    for k in np.argsort(-shares, stable=True):
        relatives = sum(candidates[other].family == candidates[k].family for other in kept)
        if shares[k] >= LEAST_SHARE and relatives < MOST_OF_A_FAMILY and len(kept) < MOST_MEMBERS:
            kept.append(k)
    return [(float(shares[k] / shares[kept].sum()), candidates[k]) for k in kept]
