"""The choice itself: the likeliest candidate, unless another clearly forecasts better."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from pyro_gpode.building.linear_defaults import Groundwork
from pyro_gpode.building.refusals import structure_obstacle
from pyro_gpode.choosing.candidate import Candidate, needs_gp
from pyro_gpode.choosing.stability import runs_away
from pyro_gpode.choosing.validation import Validation
from pyro_gpode.choosing.variants import likelihoods_to_try, may_ramp, variants, whole_states
from pyro_gpode.data.outliers import without_wild_values
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import NumericalError
from pyro_gpode.laplace.trials import WORTHWHILE
from pyro_gpode.runs.record import Choice

CLEAR, SURE = 0.75, 0.975
"""How sure it must be that a candidate forecasts better, for it to beat a likelier one. The second
holds against one that is likelier by odds of 20 to 1, and whose misses look like its own noise."""

LEAST_GAIN = 0.02
"""Of the CRPS. A smaller one may come from the samples alone."""

FROM_ODE = {"steps": 400, "batch_size": 8, "particles": 1, "learning_rate": 0.01}
SDE_ONLY = ("model", "diffusion", "moments", "inference", "forecast_share")

MANY_CHANNELS = {
    "start": "slopes",
    "prior": "rbf",  # among so many states, some draws of a linear term would run away
    "forecast_share": 1.0,
    "num_inducing": 32,
    "steps": 500,
    "batch_size": 5,
    "particles": 1,
    "learning_rate": 0.04,
}

MOST_HIDDEN_WITH_GP = 3
"""A GP learns little in more dimensions, and its filter slows with their square."""

LOST_GROUND = 1.2
"""Times the winner's CRPS on trial: the most that it may have once it is fitted to all rows."""

BASELINE_WINS, FAR_WORSE = 1.15, 2.0
"""Times the autoregression's CRPS: past the first the user is told, and past the second even one
path through all the rows does not end the contest."""


@dataclass
class Contest:
    data: Sequences
    asked: dict[str, Any]
    common: dict[str, Any]
    """The options that all candidates have, besides the user's."""
    validation: Validation | None
    """None if the data is too short to keep rows back. The evidence then decides alone."""
    tell: Callable[[str], None]
    scores: dict[str, float] = field(default_factory=dict)
    known: dict[str, Candidate] = field(default_factory=dict)
    """Those that have been tried, by their options."""

    def __post_init__(self) -> None:
        self.groundwork = Groundwork(self.validation.fitted_rows if self.validation else None)
        self.baseline = self.validation.autoregression_crps() if self.validation else math.inf

    def run(self) -> tuple[Candidate, Choice]:
        """The winner, ready to be trained on all rows."""
        self._choose_likelihood()
        curved: list[Candidate] = []
        for options in whole_states(self.data, self.asked | self.common):
            curved += self._tried(options)
            # Hidden states and other scales have nothing to add to one path through all the rows.
            best = self._best(curved) if curved else None
            if best and best.is_deterministic and not self._baseline_beats(best):
                return self._finished(best, "the rows follow one path, with white noise")
        linear = self._best_linear()
        is_linear = self.asked.get("start") == "linear-only" or self.asked.get("wander")
        if not is_linear:
            curved += self._curved(linear, curved)
        rivals = curved if needs_gp(self.asked) else [linear, *self._wandering(linear), *curved]
        winner = self._best(rivals)
        is_wrong = winner.plan.from_laplace and not any(rival.looks_right for rival in rivals)
        if is_wrong and not (winner.plan.seasons or winner.plan.wander):  # which it would lack
            winner = self._best([winner, *self._trained_on_forecasts()])
        return self._finished(winner, "no likelier candidate forecasts about as well")

    def _finished(self, winner: Candidate, why: str) -> tuple[Candidate, Choice]:
        if self.validation is None:
            why = "the data is too short to keep rows back, and this model has the most evidence"
            winner.explained(f"{winner.name}: {why}")
            return winner, winner.choice({})
        if winner.crps > BASELINE_WINS * self.baseline:
            warnings.warn(
                f"An autoregression forecast the rows kept back better than the chosen model, with "
                f"a CRPS of {self.baseline:.3g} against {winner.crps:.3g}.",
                stacklevel=1,
            )
        horizon, crps, tried = self.validation.horizon, winner.crps, winner.settled.found
        winner = self._on_all_rows(winner)
        if winner.plan.from_laplace and winner.settled.found is tried:
            why += ". Fitted to the rows kept back too, it forecast worse, so it leaves them out"
        winner.explained(
            f"{winner.name}: {why}. Its CRPS up to {horizon} row(s) ahead, on the rows kept back, "
            f"is {crps:.3g}, against {self.baseline:.3g} for an autoregression",
            horizon,
        )
        return winner, winner.choice(self.scores | {"autoregression": self.baseline})

    def _on_all_rows(self, winner: Candidate) -> Candidate:
        """A search that goes on may end at another field. If that forecasts the rows kept back
        clearly worse, though it has seen them, the winner stays as it was tried."""
        assert self.validation is not None
        if winner.plan.from_laplace or winner.plan.start == "linear-only":
            with suppress(NumericalError):
                again = winner.fitted_again(self.data, self.asked, self.groundwork)
                if again.is_deterministic:
                    return again
                again.validate(self.validation)
                if again.crps <= LOST_GROUND * winner.crps:
                    return again
        return winner.going_on(self.data)

    def _choose_likelihood(self) -> None:
        """By linear models, which are quick. All later candidates take the winner's."""
        others = likelihoods_to_try(self.data, self.asked)
        if not others or "likelihood" in self.common:
            return
        found = self._tried({"start": "linear-only"})
        for name in others:
            found += self._tried({"start": "linear-only", "likelihood": name})
        if found and (best := self._best(found).options.get("likelihood")):
            self.common, self.scores = self.common | {"likelihood": best}, {}
            if self.validation and best == "student-t":
                # Wild values would decide the scores, and they are no candidate's fault.
                self.validation = self.validation.on(without_wild_values(self.data))
                self.baseline, self.known = self.validation.autoregression_crps(), {}

    def _wandering(self, linear: Candidate) -> list[Candidate]:
        """On the same scale as the best linear model, and with its seasons."""
        settings = replace(linear.plan.settings, latent_dim=self.asked.get("latent_dim"))
        is_named = self.asked.keys() & {"wander", "start"}
        if is_named or structure_obstacle(self.data, settings, "wander"):
            return []
        return self._tried(linear.options | {"wander": True, "latent_dim": None})

    def _best_linear(self) -> Candidate:
        best = self._best(self._tried({"start": "linear-only"}))
        for variant in variants(self.data, self.asked, best.plan):
            options = best.options | {"latent_dim": best.plan.latent_dim} | variant
            best = self._best([best, *self._tried(options)])
        return best

    def _curved(self, linear: Candidate, earlier: list[Candidate]) -> list[Candidate]:
        model, shared = linear.posterior.model, linear.options | {"start": "linear"}
        if not linear.plan.from_laplace:  # one candidate only, since SVI has to train each
            if self.validation is None and not needs_gp(self.asked):
                return []
            if model.features < model.scaling.modelled[0] and "start" not in self.asked:
                return self._tried(MANY_CHANNELS | {"latent_dim": model.features + 2})
            return self._tried(shared | {"latent_dim": linear.plan.latent_dim})
        # A linear model may take a curved scale in place of the curve that a GP learns.
        found = []
        for size in self._sizes(linear):
            found += self._tried(shared | {"scale": "plain", "latent_dim": size})
        if not (found or earlier):
            return []
        leader = self._best(found + earlier)
        if linear.plan.scale != leader.plan.scale:
            found += self._tried(leader.options | {"scale": linear.plan.scale})
        likeliest = max(found + earlier, key=lambda candidate: candidate.log_odds)
        # A linear model makes up for the wrong kind of inputs with more states. A GP may not.
        for one in dict.fromkeys([self._best(found + earlier), likeliest]):
            if may_ramp(self.data, self.asked, one.plan):
                other = "hold" if one.plan.between_rows == "linear" else "linear"
                found += self._tried(one.options | {"between_rows": other})
        return found

    def _trained_on_forecasts(self) -> list[Candidate]:
        """Under a model that is wrong, the field that best predicts each next row may be poor
        further ahead. So SVI also trains an ODE on windows, and then an SDE from its field."""
        if self.validation is None or self.asked.keys() & {"start", "guide_start"}:
            return []
        options = {"guide_start": "guess", "start": "slopes"}
        asked = {name: value for name, value in self.asked.items() if name not in SDE_ONLY}
        try:
            ode = Candidate.of(
                self.data,
                asked,
                options | {"model": "ode"},
                self.groundwork,
                self.validation.training,
            )
            ode.train()
        except NumericalError:
            return []
        sizes = {"latent_dim": ode.plan.latent_dim, "num_inducing": ode.plan.num_inducing}
        return self._tried(options | sizes | FROM_ODE, ode)

    def _sizes(self, linear: Candidate) -> list[int]:
        """A GP may do with fewer states than a linear model needs to imitate it."""
        if "latent_dim" in self.asked:
            return [linear.plan.latent_dim]
        visible, size = linear.posterior.model.features, linear.plan.latent_dim
        # Several channels may well be the whole state, but one channel alone cannot swing.
        third = visible + 2 if visible == 1 and size > 2 else visible
        return sorted({visible + 1, third, min(size, visible + MOST_HIDDEN_WITH_GP)})

    def _tried(self, options: dict[str, Any], earlier: Candidate | None = None) -> list[Candidate]:
        """The candidate, fitted and scored, unless that fails. It may go on from an `earlier`."""
        training = self.validation.training if self.validation else self.data
        if (key := repr(sorted((self.common | options).items()))) in self.known:
            return [self.known[key]]
        try:
            candidate = Candidate.of(
                self.data, self.asked, self.common | options, self.groundwork, training
            )
            if earlier:
                candidate.take_field(earlier)
            if self.validation:
                candidate.validate(self.validation)
            elif candidate.plan.start != "linear-only" and runs_away(candidate.posterior):
                return []
        except NumericalError:
            return []
        if math.isfinite(candidate.crps):
            self.scores[candidate.name] = candidate.crps
        evidence = f"log evidence {candidate.log_evidence:<9.1f} "
        crps = f"CRPS {candidate.crps:<9.4g} " if self.validation else ""
        self.tell(f"  {evidence}{crps}{candidate.name}")
        self.known[key] = candidate
        return [candidate]

    def _best(self, candidates: list[Candidate]) -> Candidate:
        if not candidates:
            raise NumericalError("No candidate could be fitted.")
        unbeaten = [
            candidate
            for candidate in candidates
            if not any(self._clearly_better(other, candidate) for other in candidates)
        ]
        return max(unbeaten, key=lambda candidate: candidate.log_odds)

    def _clearly_better(self, first: Candidate, second: Candidate) -> bool:
        if self.validation is None or first.by_origin is None:
            return False
        if second.by_origin is None:
            return True
        if first.crps >= (1 - LEAST_GAIN) * second.crps:
            return False
        if first.plan.start == "linear-only" != second.plan.start:
            return True  # it is the safer one beyond the data
        is_favourite = second.looks_right and second.log_odds > first.log_odds + WORTHWHILE
        is_favourite |= second.is_for_new_ground and second.log_odds > first.log_odds
        confidence = self.validation.confidence(second.by_origin - first.by_origin)
        return confidence > (SURE if is_favourite else CLEAR)

    def _baseline_beats(self, candidate: Candidate) -> bool:
        return self.validation is not None and candidate.crps > FAR_WORSE * self.baseline
