"""How one candidate for a table is fitted and scored. Any worker can do that."""

from __future__ import annotations

import math
import time
from contextlib import suppress
from dataclasses import dataclass, replace

from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import NumericalError
from pyro_gpode.fitting.choice.candidate import Candidate
from pyro_gpode.fitting.choice.contest import Options
from pyro_gpode.fitting.choice.validation import Validation
from pyro_gpode.fitting.defaults.linear import Systems, TrialSetup
from pyro_gpode.fitting.starts.laplace_fit import tamed
from pyro_gpode.runtime import progress

FAR_BEHIND = 4 / 3
"""Times the leading score, after the first round of a candidate that SVI trains. Later rounds gain
little, and such a score would earn it a third of the leader's weight."""

LOST_GROUND = 1.2
"""Times a member's score on trial: the most that it may have once it is fitted to all rows."""


@dataclass(frozen=True)
class Trials:
    """What a `TableContest` knows, without its candidates."""

    data: Sequences
    asked: Options
    common: Options
    validation: Validation | None
    setup: TrialSetup
    may_shoot: bool
    has_candidates: bool
    leading_score: float

    def timed(self, options: Options) -> tuple[Candidate | NumericalError, Systems, float]:
        started = time.monotonic()
        try:
            outcome: Candidate | NumericalError = self._trial(options)
        except NumericalError as error:
            outcome = NumericalError(str(error))
        return outcome, self.setup.systems, time.monotonic() - started

    def score_on(self, stretch: Validation, member: Candidate) -> float | None:
        with suppress(NumericalError):
            setup = replace(self.setup, fitted_rows=stretch.fitted_rows)
            again = member.fitted_again(self.data, self.asked, setup, stretch.training)
            return stretch.score(stretch.forecast(again.posterior))
        return None

    def on_all_rows(self, member: Candidate) -> Candidate | None:
        """A search that goes on may end at another field. If that forecasts the rows kept back
        clearly worse, though it has seen them, the member stays as it was tried."""
        assert self.validation is not None
        can_search_on = member.plan.from_laplace or member.is_linear
        if not can_search_on or progress.is_late(progress.REFITTING):
            return None
        with suppress(NumericalError):
            everything = replace(self.setup, fitted_rows=None)
            again = member.fitted_again(self.data, self.asked, everything, self.data)
            if not (again.is_deterministic or again.is_linear):
                again.validate(self.validation)
            return again if again.score <= LOST_GROUND * member.score else None
        return None

    def _trial(self, options: Options) -> Candidate:
        options, validation = self.common | options, self.validation
        training = validation.training if validation else self.data
        try:
            if self.may_shoot and self.asked["physics"].rates_need_time:
                return self._shot(options)
            candidate = Candidate.trained(
                self.data, self.asked, options, self.setup, training, self._stop_if_far_behind
            )
        except NumericalError:
            if self.has_candidates or not self.may_shoot:
                raise
            return self._shot(options)
        except (RuntimeError, ValueError, IndexError) as error:
            if not (self.has_candidates and isinstance(self.asked.get("model"), type)):
                raise
            raise NumericalError("The user's program does not take this size or order.") from error
        if validation is not None:
            candidate.validate(validation)
            return candidate
        if candidate.is_linear or candidate.plan.physics:
            return candidate
        candidate.check_on_fitted_rows(self.data)
        found = candidate.settled.found
        if math.isinf(candidate.score) and found and found.may_be_law:
            # A learned field's prior is that the system stays bounded. A Gaussian does not know it.
            setup = TrialSetup(systems=self.setup.systems, found=tamed(found))
            candidate = Candidate.built(self.data, self.asked, options, setup, training)
            candidate.check_on_fitted_rows(self.data)
        return candidate

    def _stop_if_far_behind(self, candidate: Candidate) -> None:
        if self.validation is None or math.isinf(self.leading_score):
            return
        score = self.validation.score(self.validation.forecast(candidate.posterior))
        if FAR_BEHIND * self.leading_score < score < math.inf:
            progress.tell(f"  {candidate.name} is stopped early, with the score {score:.4g}")
            raise NumericalError("It is far behind.")

    def _shot(self, options: Options) -> Candidate:
        options = self.common | options | {"model": "ode"}
        return Candidate.built(self.data, self.asked, options, TrialSetup(shoots=True), self.data)
