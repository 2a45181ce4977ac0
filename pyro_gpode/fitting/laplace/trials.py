"""A change to a model is searched, and kept only if it raises the evidence."""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from pyro_gpode.fitting.laplace.newton import Mode
from pyro_gpode.runtime import progress

WORTHWHILE = 3.0
"""What a GP or growing noise has to add to the log evidence: odds of 20 to 1."""

SHORT_SEARCH, LONG_SEARCH = 12, 40
"""The most steps of a search on trial, and of one that is to converge."""


def unless_failed(search: Callable[[], Mode]) -> Mode | None:
    with suppress(np.linalg.LinAlgError):
        if math.isfinite((mode := search()).log_evidence):
            return mode
    return None


def better_of(mode: Mode, search: Callable[[], Mode], least_gain: float = 0.0) -> Mode:
    """Where the search ends, if its log evidence exceeds the mode's by more than `least_gain`."""
    other = None if progress.is_late(progress.SEARCHING) else unless_failed(search)
    return other if other and other.log_evidence > mode.log_evidence + least_gain else mode
