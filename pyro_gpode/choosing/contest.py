"""The choice itself. Cheap linear models go first, and a GP has to earn its place."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pyro_gpode.building.linear_defaults import Groundwork
from pyro_gpode.choosing.candidate import Candidate, needs_gp
from pyro_gpode.choosing.validation import Validation
from pyro_gpode.choosing.variants import LIKELIER, may_ramp, variants
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import NumericalError
from pyro_gpode.runs.record import Choice

CLEAR, SURE = 0.5, 2.0
"""Standard errors by which a candidate must beat a simpler or likelier one, and a safer one."""

LEAST_GAIN = 0.02
"""Of the CRPS. A smaller one may come from the samples alone."""

FROM_ODE = {"model": "sde", "start": "slopes", "steps": 400, "batch_size": 8, "particles": 1}

MANY_CHANNELS = {
    "model": "sde",
    "start": "slopes",
    "prior": "rbf",  # among so many states, some draws of a linear term would run away
    "forecast_share": 1.0,
    "num_inducing": 32,
    "steps": 500,
    "batch_size": 5,
    "particles": 1,
    "learning_rate": 0.04,
}

ROUND = 0.35
"""Of a candidate's usual steps. Only the leader of the first round has a second."""

HOPELESS = 1.5
"""After the first round, a CRPS of so many times the linear model's ends a candidate."""

MOST_HIDDEN_WITH_GP = 4
"""A GP learns little in more dimensions, and its filter slows with their square."""

BASELINE_WINS = 1.15


@dataclass
class Contest:
    data: Sequences
    asked: dict[str, Any]
    validation: Validation
    with_ode: bool
    tell: Callable[[str], None]
    scores: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.groundwork = Groundwork(self.validation.fitted_rows)

    def run(self) -> tuple[Candidate, Choice]:
        """The winner, ready to be trained on all rows."""
        winner = linear = self._best_linear()
        if self.asked.get("start") != "linear-only":
            curved = self._best_curved(linear)
            if curved and (needs_gp(self.asked) or self._clearly_better(curved, linear)):
                winner = curved
            elif needs_gp(self.asked):
                raise NumericalError("No candidate with a GP could be trained.")
        baseline = self.scores["autoregression"] = self.validation.autoregression_crps()
        reason = (
            f"{winner.name}: its CRPS up to {self.validation.horizon} row(s) ahead, on the rows "
            f"kept back, is {winner.crps:.3g}, against {linear.crps:.3g} for the best linear SDE "
            f"and {baseline:.3g} for an autoregression"
        )
        if winner.crps > BASELINE_WINS * baseline:
            warnings.warn(
                f"An autoregression forecast the rows kept back better than any candidate, with a "
                f"CRPS of {baseline:.3g} against {winner.crps:.3g}.",
                stacklevel=1,
            )
        choice = (
            Choice(self.scores, winner.score.calibration) if winner.score else Choice(self.scores)
        )
        if winner is linear:
            # Its estimates are not left to training, so they are made again from all the rows.
            everything = Groundwork(systems=self.groundwork.systems)
            winner = Candidate.of(self.data, self.asked, linear.options, everything, self.data)
        else:
            winner.lengthen(int(self.data.observed.sum()))
        winner.explained(reason, self.validation.horizon)
        return winner, choice

    def _best_linear(self) -> Candidate:
        best = self._tried({"model": "sde", "start": "linear-only"})
        for variant in variants(self.data, self.asked, best.plan):
            try:
                other = self._tried(best.options | {"latent_dim": best.plan.latent_dim} | variant)
            except NumericalError:
                continue
            if other.criterion < best.criterion - LIKELIER:
                best = best if self._clearly_better(best, other) else other
            elif other.criterion < best.criterion + LIKELIER or "scale" in variant:
                best = other if self._clearly_better(other, best) else best
        return best

    def _best_curved(self, linear: Candidate) -> Candidate | None:
        model = linear.posterior.model
        if model.features < model.scaling.modelled[0] and not self.asked.get("start"):
            return self._for_many_channels(model.features)
        # A linear model may take a curved scale in place of the curve that a GP learns.
        shared = linear.options | {"start": "linear", "scale": "plain"}
        entries = [shared | {"latent_dim": size} for size in self._sizes(linear)]
        # A trend leads out of the data, where an ODE has no process noise to carry its misfit.
        if self.with_ode and not self.validation.trends:
            entries.append({"model": "ode", "latent_dim": self._least_size(linear)})
        candidates = [candidate for options in entries if (candidate := self._trained(options))]
        if not candidates:
            return None
        leader = min(candidates, key=lambda candidate: candidate.crps)
        if linear.plan.scale != leader.plan.scale:
            leader = self._better(leader, {"scale": linear.plan.scale})
        if leader.crps > HOPELESS * linear.crps and not needs_gp(self.asked):
            return None
        if leader.plan.model == "ode":
            leader = self._with_process_noise(leader)
        ramps = leader.plan.starts_linear and may_ramp(self.data, self.asked, leader.plan)
        if ramps and self._clearly_better(leader, linear):
            # A linear model can make up for the wrong one with more states. A small GP cannot.
            other = "hold" if leader.plan.between_rows == "linear" else "linear"
            leader = self._better(leader, {"between_rows": other})
        leader.slow_down()
        return leader if self._advance(leader) else None

    def _for_many_channels(self, components: int) -> Candidate | None:
        """One candidate only, since each is slow."""
        candidate = self._trained(MANY_CHANNELS | {"latent_dim": components + 2})
        if candidate:
            candidate.slow_down()
        return candidate

    def _better(self, leader: Candidate, change: dict[str, Any]) -> Candidate:
        rival = self._trained(leader.options | change)
        return rival if rival and self._clearly_better(rival, leader) else leader

    def _with_process_noise(self, ode: Candidate) -> Candidate:
        """The ODE takes its misfit for white noise, so it is too sure of itself where it errs.

        An SDE from its field carries the misfit forward, and is kept unless it is surely worse.
        """
        sizes = {"latent_dim": ode.plan.latent_dim, "num_inducing": ode.plan.num_inducing}
        sde = self._built(ode.options | sizes | FROM_ODE)
        sde.take_field(ode)
        sde.slow_down()
        return sde if self._advance(sde) and not self._clearly_better(ode, sde, SURE) else ode

    def _sizes(self, linear: Candidate) -> list[int]:
        """A GP may do with fewer states than a linear model needs to imitate it."""
        if "latent_dim" in self.asked:
            return [linear.plan.latent_dim]
        visible, size = linear.posterior.model.features, linear.plan.latent_dim
        # Several channels may well be the whole state, but one channel alone cannot swing.
        third = visible + 2 if visible == 1 and size > 2 else visible
        sizes = {visible + 1, third, min(size, visible + MOST_HIDDEN_WITH_GP)}
        return sorted({max(count, self._least_size(linear) or 0) for count in sizes})

    def _least_size(self, linear: Candidate) -> int | None:
        """A trend needs a state for its slope. Without one, a GP would take the slope for a
        function of the level, which the data cannot check, since no level comes twice."""
        return linear.posterior.model.features + 1 if self.validation.trends else None

    def _tried(self, options: dict[str, Any]) -> Candidate:
        candidate = self._built(options)
        self._judge(candidate)
        return candidate

    def _trained(self, options: dict[str, Any]) -> Candidate | None:
        try:
            candidate = self._built(options)
        except NumericalError:
            return None
        return candidate if self._advance(candidate) else None

    def _built(self, options: dict[str, Any]) -> Candidate:
        return Candidate.of(
            self.data, self.asked, options, self.groundwork, self.validation.training
        )

    def _advance(self, candidate: Candidate) -> bool:
        if not candidate.train(ROUND):
            return False
        self._judge(candidate)
        return candidate.score is not None

    def _judge(self, candidate: Candidate) -> None:
        candidate.validate(self.validation)
        if math.isfinite(candidate.crps):
            self.scores[candidate.name] = candidate.crps
        self.tell(f"  CRPS {candidate.crps:<9.4g} {candidate.name}")

    def _clearly_better(self, first: Candidate, second: Candidate, errors: float = CLEAR) -> bool:
        if first.score is None or second.score is None:
            return first.score is not None
        gains = second.score.by_origin - first.score.by_origin
        error = gains.std() / math.sqrt(self.validation.independent_forecasts)
        return bool(gains.mean() > max(errors * error, LEAST_GAIN * second.crps))
