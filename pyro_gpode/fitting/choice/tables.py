"""The contest of vectors: how a candidate is fitted, and how the best become a pool."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from pyro_gpode.data.outliers import without_wild_values
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import LaplaceObstacle, NumericalError
from pyro_gpode.fitting.assembly import build_as_asked
from pyro_gpode.fitting.choice.candidate import Candidate, needs_gp
from pyro_gpode.fitting.choice.contest import Contest, Options
from pyro_gpode.fitting.choice.outcome import Choice
from pyro_gpode.fitting.choice.trials import Trials
from pyro_gpode.fitting.choice.validation import Validation
from pyro_gpode.fitting.choice.variants import whole_states
from pyro_gpode.fitting.defaults.linear import Systems, TrialSetup
from pyro_gpode.fitting.defaults.refusals import linear_obstacle
from pyro_gpode.fitting.defaults.settling import settle
from pyro_gpode.fitting.laplace.probing import program_of
from pyro_gpode.models.plan import Draft
from pyro_gpode.runtime import parallel, progress
from pyro_gpode.settings import Settings, is_portable

LEAST_KEPT_BACK, ENOUGH_KEPT_BACK = 6, 20
"""Fewer rows than the second must hold half a cycle. Otherwise the rest may not hold a whole one,
and a model that has to see the whole cycle would lose for that alone."""

PLENTY_KEPT_BACK = 400
"""With fewer values, the members are scored on a second stretch too."""

VALUES_PER_CHANNEL = 12
"""With fewer left for training, no rows are kept back."""

FAR_WORSE, MOSTLY_NOISE = 2.0, 0.7
"""One path through all rows explains nothing if its score is past the first times the
autoregression's, or if its residuals are past the second times the channels' spread."""

BASELINE_WINS = 1.15
"""Times the autoregression's score."""

RESERVE = 0.01
"""The weight of a linear model on the plain scale, if it has earned none. It answers where later
rows fall off a curved scale, or a curved field runs away."""

TRIALS, SECOND_TRIALS = 0.55, 0.75
"""About the shares of a contest's time that have passed after these."""

LOOK_AHEAD = 2
"""Proposals for each worker."""


@dataclass
class TableContest(Contest[Candidate]):
    common: Options = field(default_factory=dict)
    """The options that all candidates have besides the user's."""
    has_linear: bool = True
    """Whether linear models can stand beside the others. If not, there is one member."""
    may_train: bool = True
    """False if another guide is to follow, which could not take over what SVI has trained."""
    may_shoot: bool = False
    """Whether physics that fixed steps cannot follow may take the ODE's own solver."""
    is_pool: bool = True
    """False if only the heaviest member will be asked for."""
    is_looking_ahead: bool = False
    _ahead: list[tuple[Options, Candidate | NumericalError, Systems]] = field(default_factory=list)
    """The outcomes of proposals that were tried before their turn."""
    _seconds: float = 0.0
    """The time of the last trial. It decides who does the work, and never what is done."""

    @classmethod
    def opened(cls, data: Sequences, asked: Options, common: Options) -> TableContest:
        """As it begins: with its rows kept back, and no candidate yet."""
        if not _allows_linear(data, asked, common):
            return cls(data, asked, None, common=common, has_linear=False)
        # This also refuses bad data and options, before any candidate is built.
        usual = common | {"start": "slopes", "guide_start": "guess", "wander": False}
        settled = settle(data, Draft(Settings().given(**asked | usual), asked))
        assert settled.survey is not None
        plan, half_cycle = settled.plan, math.pi * settled.survey.rows_per_radian
        least = max(LEAST_KEPT_BACK, min(ENOUGH_KEPT_BACK, half_cycle))
        validation = Validation.kept_back(data, plan.horizon, least)
        if validation and not _can_show_all(validation.training, data):
            validation = None
        contest = cls(data, asked, validation, common=common)
        if plan.likelihood == "student-t":
            contest.score_without_wild_values()
        if validation and "horizon" in asked and validation.horizon < plan.horizon:
            warnings.warn(
                f"The data leaves room to compare models {validation.horizon} row(s) ahead, not "
                f"{plan.horizon}.",
                stacklevel=1,
            )
        if validation:
            progress.tell(
                f"Comparing models by their CRPS up to {validation.horizon} row(s) ahead:"
            )
        return contest

    def score_without_wild_values(self) -> None:
        """They would decide the scores, and are no candidate's fault."""
        if self.validation:
            self.data_scored = without_wild_values(self.data)
            self.validation = Validation.kept_back(self.data_scored, self.validation.horizon, 1)

    @cached_property
    def data_scored(self) -> Sequences:
        return self.data

    @cached_property
    def setup(self) -> TrialSetup:
        return TrialSetup(self.validation.fitted_rows if self.validation else None)

    @property
    def curved(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if not candidate.is_linear]

    @property
    def eligible(self) -> list[Candidate]:
        """If the user asks for a GP or the ODE, the linear SDEs only serve as starts."""
        return self.curved if needs_gp(self.asked | self.common) else self.candidates

    @property
    def best_linear(self) -> Candidate:
        """The linear model that other recipes build on."""
        linear = [one for one in self.candidates if one.is_linear]
        return self.best([one for one in linear if "wander" not in one.options])

    @property
    def is_beaten(self) -> bool:
        """By the autoregression, and clearly."""
        least = min((one.score for one in self.candidates), default=math.inf)
        return self.validation is not None and least > BASELINE_WINS * self.validation.baseline

    @property
    def has_answer(self) -> bool:
        return any(math.isfinite(one.score) for one in self.eligible)

    @property
    def is_over(self) -> bool:
        return super().is_over or self.is_explained

    def expect(
        self, options: Options, recipes: Iterable[Callable[[Self], Iterable[Options]]]
    ) -> None:
        """Idle workers try what the recipes would propose next if the leaders stayed. A trial
        depends on its options alone, so a wrong guess costs time and changes nothing."""
        if self._is_ahead(options) or self._is_repeated(options):
            return
        count, batch = self._workers(LOOK_AHEAD), [options]
        frozen = copy.copy(self)
        frozen.is_looking_ahead = True
        for recipe in recipes if count > 1 else ():
            with suppress(NumericalError):
                for more in recipe(frozen) if len(batch) < count else ():
                    is_known = more in batch or more in self._proposed or self._is_ahead(more)
                    # These are slow, and stop early by the scores of all that came before them.
                    is_slow = more.get("guide_start") == "guess"
                    if not (is_known or is_slow or self._is_repeated(more)):
                        batch.append(more)
        batch = batch[: LOOK_AHEAD * count]
        found = parallel.side_by_side(self._trials.timed, batch, count)
        for tried, (outcome, systems, self._seconds) in zip(batch, found, strict=True):
            self._ahead.append((self.common | tried, outcome, systems))

    def entered(self, options: Options) -> Candidate:
        if self._is_repeated(options):
            raise NumericalError("It has been tried already.")
        _, outcome, systems = next(one for one in self._ahead if one[0] == self.common | options)
        self.setup.systems |= systems
        if isinstance(outcome, NumericalError):
            raise outcome
        return outcome

    def _is_ahead(self, options: Options) -> bool:
        return any(tried == self.common | options for tried, _, _ in self._ahead)

    def _is_repeated(self, options: Options) -> bool:
        """A candidate that found no jumps is the same when they are ruled out."""
        given = (self.common | options).items()
        chosen = {k: v for k, v in given if v is not None and v != self.asked.get(k)}
        with_jumps = {k: v for k, v in chosen.items() if k != "jumps"}
        return any(
            one.options == chosen or (one.options == with_jumps and not one.has_jumps)
            for one in self.candidates
        )

    @property
    def _trials(self) -> Trials:
        setup = replace(self.setup, systems=dict(self.setup.systems))
        given = self.data, self.asked, self.common, self.validation, setup
        leading = min((one.score for one in self.eligible), default=math.inf)
        return Trials(*given, self.may_shoot, bool(self.candidates), leading)

    def _workers(self, tasks: int) -> int:
        return parallel.workers(tasks * self._seconds, is_portable(self.asked))

    @property
    def is_explained(self) -> bool:
        """Whether one path of the channels fits all rows, up to white noise. Hidden states and
        other scales then have nothing to add."""
        if not self.candidates:
            return False
        best, validation = self.best(self.candidates), self.validation
        if best.plan.physics or best.plan.start != "slopes" or not best.is_deterministic:
            return bool(best.plan.physics and (best.is_deterministic or not best.settled.found))
        if validation is None:  # few rows prove nothing against a linear model
            return not self.has_linear and best.looks_right and math.isfinite(best.score)
        if best.plan.period:  # any path that repeats with the calendar fits a few of its turns
            return False
        assert best.settled.found is not None
        noise = np.sqrt(np.median(best.settled.found.mode.point.measured.variances))
        is_good = best.score < FAR_WORSE * validation.baseline and noise < MOSTLY_NOISE
        return is_good and self._on_all_rows(best).is_deterministic

    def members(self) -> Iterator[tuple[Candidate, Choice]]:
        """Heaviest first. Each is fitted to all rows as it is asked for."""
        if self.is_explained or not self.has_linear:
            members = [(1.0, self.best(self.eligible))]
        else:
            members = self._with_reserve(self._weighed_again(self.weighed(self.eligible)))
        if (
            not self.validation
            and math.isinf(members[0][1].score)
            and "guide_start" not in self.asked
        ):
            raise LaplaceObstacle("draws of Laplace's Gaussian would run away")
        with progress.step(SECOND_TRIALS, 1):
            self._put_on_all_rows([one for _, one in members[: None if self.is_pool else 1]])
        if self.is_explained:
            progress.tell("One path explains the data, so no more candidates are tried.")
        return (self._finished(candidate, weight) for weight, candidate in members)

    def _weighed_again(self, first: list[tuple[float, Candidate]]) -> list[tuple[float, Candidate]]:
        """By their mean score on the stretch kept back and, fitted anew, on the one before it."""
        validation = self.validation
        if not validation or len(first) == 1 or validation.origins.distinct >= PLENTY_KEPT_BACK:
            return first
        earlier = Validation.kept_back(
            self.data_scored, validation.horizon, ENOUGH_KEPT_BACK, part=1
        )
        if earlier is None or not _can_show_all(earlier.training, self.data):
            return first
        if progress.is_late(progress.PROPOSING):
            return first
        members = [one for _, one in first]
        again = sorted((one for one in members if one.plan.from_laplace), key=_is_quick)
        progress.reach(TRIALS, "scoring the members on a second stretch")
        task = partial(self._trials.score_on, earlier)
        scores = zip(
            again, parallel.side_by_side(task, again, self._workers(len(again))), strict=True
        )
        ratios = {one: score / one.score for one, score in scores if score is not None}
        # One that SVI trained would take too long, and is taken to fare as the others do.
        usual = float(
            np.median([ratio for ratio in ratios.values() if math.isfinite(ratio)] or [1])
        )
        both = [replace(one, score=one.score * (1 + ratios.get(one, usual)) / 2) for one in members]
        return [(weight, members[both.index(one)]) for weight, one in self.weighed(both)]

    def _with_reserve(
        self, members: list[tuple[float, Candidate]]
    ) -> list[tuple[float, Candidate]]:
        bounded = [one for one in self.eligible if math.isfinite(one.score)]
        plain = [one for one in bounded if one.plan.scale == "plain"]
        plain, first = [one for one in plain if one.is_linear] or plain, members[0][1]
        is_settled = len(members) == 1 and first.looks_right and first.plan.scale == "plain"
        if not plain or is_settled or any(one in plain for _, one in members):
            return members
        reserve = self.best(plain)
        return [((1 - RESERVE) * weight, one) for weight, one in members] + [(RESERVE, reserve)]

    def _finished(self, candidate: Candidate, weight: float) -> tuple[Candidate, Choice]:
        final, validation, scores = self._on_all_rows(candidate), self.validation, self.scores
        why = "alone" if weight == 1 else f"with {weight:.0%} of the weight"
        if validation is None:
            why += ", by its evidence" + ", since too few rows can be kept back" * self.has_linear
        else:
            if final.plan.from_laplace and final.settled.found is candidate.settled.found:
                why += ". It leaves out the rows kept back, since with them it forecast worse"
                why += " or the time ran out" * progress.deadline().has_cut
            why += (
                f". Its CRPS up to {validation.horizon} row(s) ahead, on the rows kept back, is "
                f"{candidate.score:.3g}, against {validation.baseline:.3g} for an autoregression"
            )
            scores |= {"autoregression": validation.baseline}
        final.explained(f"{final.name}: {why}", validation.horizon if validation else None)
        progress.tell(f"Chose {final.name}: {why}.")
        return final, replace(final.choice(scores), weight=weight)

    def _on_all_rows(self, member: Candidate) -> Candidate:
        self._put_on_all_rows([member])
        return member.on_all_rows or member

    def _put_on_all_rows(self, members: list[Candidate]) -> None:
        members = [one for one in members if one.on_all_rows is None and self.validation]
        members.sort(key=_is_quick)
        progress.reach(0, "fitting the members to all rows" if members else None)
        count = self._workers(len(members))
        found = parallel.side_by_side(self._trials.on_all_rows, members, count) if members else []
        for member, again in zip(members, found, strict=True):
            member.on_all_rows = again or member.going_on(self.data)


def _is_quick(candidate: Candidate) -> bool:
    return candidate.is_linear


def _allows_linear(data: Sequences, asked: Options, common: Options) -> bool:
    """Whether linear models can stand beside the candidates, and the state may take any shape."""
    settings = Settings().given(**{k: v for k, v in asked.items() if k != "prior"} | common)
    if settings.start == "slopes" or linear_obstacle(data, settings):
        return False
    if not isinstance(asked.get("model"), type):
        return True
    first = next(iter(whole_states(data, asked | common)), {}) | {"guide_start": "guess"}
    model = build_as_asked(data, {k: v for k, v in asked.items() if k != "guide_start"}, **first)
    program = program_of(model, data)
    has_own = program and (program.has_rest or program.begins or program.others)
    return (model.filters or settings.model == "ode") and not has_own


def _can_show_all(training: Sequences, data: Sequences) -> bool:
    """Whether the rows left for training hold enough of every channel that the data has."""
    counts, everything = (np.isfinite(part.y).sum((0, 1)) for part in (training, data))
    return bool(counts.mean() >= VALUES_PER_CHANNEL and (counts >= everything.clip(max=2)).all())
