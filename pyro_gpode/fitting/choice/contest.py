"""A contest: recipes propose options, and each proposal is fitted, scored and weighed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Generic, Self

from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import NumericalError
from pyro_gpode.fitting.choice.validation import Validation
from pyro_gpode.fitting.choice.weights import One, weighed
from pyro_gpode.runtime import progress

Options = dict[str, Any]


@dataclass
class Contest(Generic[One]):
    data: Sequences
    asked: Options
    """The user's options, which no candidate changes."""
    validation: Validation | None
    """None if no rows are kept back. The evidence then decides alone."""
    candidates: list[One] = field(default_factory=list)
    _proposed: list[Options] = field(default_factory=list)

    def entered(self, options: Options) -> One:
        """A candidate that is fitted to the rows not kept back, and scored on the others."""
        raise NotImplementedError

    def expect(
        self, options: Options, recipes: Iterable[Callable[[Self], Iterable[Options]]]
    ) -> None:
        """These options are about to be entered, and more may come from these recipes."""

    @property
    def is_over(self) -> bool:
        return self._is_late

    @property
    def has_answer(self) -> bool:
        return any(math.isfinite(one.score) for one in self.candidates)

    def follow(self, *recipes: Callable[[Self], Iterable[Options]]) -> None:
        """Each proposal is tried before its recipe makes the next, which may build on the best."""
        for done, (recipe, following) in enumerate(pairwise([*recipes, recipes[-1]])):
            if self.is_over:
                break
            # A recipe fails if what it builds on could not be fitted.
            with (
                progress.step(done / len(recipes), (done + 1) / len(recipes)),
                suppress(NumericalError),
            ):
                for options in recipe(self):
                    if options not in self._proposed and not self._is_late:
                        self._proposed.append(options)
                        self._try(options, (recipe, following))

    @property
    def _is_late(self) -> bool:
        return self.has_answer and progress.is_late(progress.PROPOSING)

    def _try(
        self, options: Options, recipes: Iterable[Callable[[Self], Iterable[Options]]]
    ) -> None:
        progress.reach(0, "trying candidates")
        with suppress(NumericalError):
            self.expect(options, recipes)
            self.candidates.append(self.entered(options))
            self._tell_of(self.candidates[-1])

    def weighed(self, candidates: list[One]) -> list[tuple[float, One]]:
        return weighed(candidates, self.validation is not None)

    def best(self, candidates: list[One]) -> One:
        return self.weighed(candidates)[0][1]

    @property
    def scores(self) -> dict[str, float]:
        scored = self.candidates if self.validation else []
        return {one.name: one.score for one in scored if math.isfinite(one.score)}

    def _tell_of(self, one: One) -> None:
        evidence = f"log evidence {one.log_evidence:.1f}" if math.isfinite(one.log_evidence) else ""
        score = f"score {one.score:.4g}" if self.validation else ""
        progress.tell(
            f"  {score if math.isfinite(one.score) else 'runs away':16}{evidence:23}{one.name}"
        )
