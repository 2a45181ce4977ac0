"""The rule of the choice: the likeliest candidate wins, unless another clearly forecasts better."""

import math

from pyro_gpode.choosing.candidate import Candidate
from pyro_gpode.choosing.validation import Validation
from pyro_gpode.errors import NumericalError
from pyro_gpode.laplace.trials import WORTHWHILE

CLEAR = 0.6
"""How sure it must be that a candidate forecasts better, for it to beat a likelier one."""

SURE = 0.975
"""The same, against one that is likelier by 20 to 1 and whose misses look like its own noise, or
that is both likelier and safer."""

LEAST_GAIN = 0.02
"""As a share of the CRPS. A smaller gain may come from the samples alone."""


def best(candidates: list[Candidate], validation: Validation | None) -> Candidate:
    """Without rows kept back, the evidence decides alone."""
    if not candidates:
        raise NumericalError("No candidate could be fitted.")
    if validation is None:
        return max(candidates, key=lambda one: one.log_odds)
    unbeaten = [
        one for one in candidates if not any(beats(other, one, validation) for other in candidates)
    ]
    return max(unbeaten, key=standing)


def standing(candidate: Candidate) -> tuple[bool, bool, float]:
    """The order among those that forecast about as well.

    The evidence assumes that the model is right. If its misses say otherwise, curved terms gain
    evidence by imitating noise, and a linear model is safer. A model that is trained on forecasts
    only enters if all others look wrong, and then it alone aims at what the user wants.
    """
    is_trusted = candidate.is_linear or candidate.looks_right
    return candidate.is_trained_on_forecasts, is_trusted, candidate.log_odds


def beats(first: Candidate, second: Candidate, validation: Validation) -> bool:
    """Whether the first clearly forecasts the rows kept back better than the second."""
    if first.by_origin is None:
        return False
    if second.by_origin is None:
        return True
    if first.crps >= (1 - LEAST_GAIN) * second.crps:
        return False
    if first.is_linear and not second.is_linear:
        return True  # it is the safer one beyond the data
    is_favourite = second.looks_right and second.log_odds > first.log_odds + WORTHWHILE
    is_favourite |= _is_safer(second, first) and second.log_odds > first.log_odds
    confidence = validation.confidence(second.by_origin - first.by_origin)
    return confidence > (SURE if is_favourite else CLEAR)


def _is_safer(one: Candidate, other: Candidate) -> bool:
    """Beyond the data. A curve that SVI fitted has no evidence, so it is not the less likely."""
    is_curved = not other.is_linear and math.isfinite(other.log_odds)
    return one.is_for_new_ground or (one.is_linear and is_curved)
