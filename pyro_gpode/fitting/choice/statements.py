"""What the data says to the user's statements: their log Bayes factor against none."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import LaplaceObstacle, NumericalError, UsageError
from pyro_gpode.fitting.choice.candidate import Candidate
from pyro_gpode.fitting.choice.mechanisms import log_evidence, with_likeliest_noise
from pyro_gpode.fitting.choice.tables import TableContest
from pyro_gpode.fitting.choice.variants import whole_states
from pyro_gpode.fitting.defaults.linear import TrialSetup
from pyro_gpode.models import LatentModel
from pyro_gpode.statements import stated_in

CONTRADICTED = -3.0
"""Odds of 20 to 1 against, which Kass and Raftery (1995) call strong."""


def of_contest(contest: TableContest, winner: Candidate) -> float | None:
    """A false statement may do the winner no harm, so the plainest counts too."""
    curved = [one for one in contest.curved if one.plan.from_laplace]
    others = [one for one in curved[:1] if one.options != winner.options]
    return of_candidates([winner] * winner.plan.from_laplace + others, contest.data, contest.asked)


def of_candidates(
    candidates: list[Candidate], data: Sequences, asked: dict[str, Any]
) -> float | None:
    """The best evidence of these on all rows, less their best without the statements. The last is
    the plainest. None if nothing is stated, or if either side has no evidence."""

    def evidence(candidate: Candidate, given: dict[str, Any]) -> float:
        model = candidate.posterior.model
        if model.fitted_to is not None and model.fitted_to.log_evidence is not None:
            if given is asked:
                return candidate.log_evidence
            if model.process.signs is not None and model.process.stated is None:
                return candidate.log_evidence - float(model.process.signs.log_odds)
        options = _without(candidate.options) | {"decoder": "identity"}
        with suppress(NumericalError):
            return Candidate.built(data, given, options, TrialSetup(), data).log_evidence
        return -math.inf

    if not (stated_in(asked) and candidates):
        return None
    free = [evidence(one, _without(asked)) for one in candidates]
    if free[-1] > max(free) + CONTRADICTED:  # the data does not need the others' hidden states
        candidates, free = candidates[-1:], free[-1:]
    factor = max(evidence(one, asked) for one in candidates) - max(free)
    return factor if math.isfinite(factor) else None


def of_channels_as_state(data: Sequences, asked: dict[str, Any]) -> float | None:
    """Where no candidate could be kept, as when false statements make all of them run away."""
    common = {"guide_start": "laplace", "model": "sde"}
    for options in whole_states(data, asked | common)[:1] if stated_in(asked) else ():
        with suppress(NumericalError, LaplaceObstacle, UsageError):
            candidate = Candidate.built(data, asked, common | options, TrialSetup(), data)
            return of_candidates([candidate], data, asked)
    return None


def of_population(model: LatentModel, data: Sequences, asked: dict[str, Any]) -> float | None:
    if not stated_in(asked):
        return None
    with suppress(NumericalError):
        common = {"guide_start": "laplace", "model": "ode", "effects": 0}
        if (signs := model.process.signs) is not None:  # they were imposed on a fit without them
            rest = {name: value for name, value in asked.items() if name != "signs"}
            if not stated_in(rest):
                return float(signs.log_odds)
            free = with_likeliest_noise(data, rest, common, model.plan.model == "sde")
            factor = of_population(free, data, rest)
            return None if factor is None else factor + float(signs.log_odds)
        other = with_likeliest_noise(data, _without(asked), common, model.plan.model == "sde")
        return log_evidence(model, data) - log_evidence(other, data)
    return None


def _without(asked: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in asked.items() if name not in stated_in(asked)}
