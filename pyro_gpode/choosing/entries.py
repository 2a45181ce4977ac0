"""The candidates that have entered a contest so far, each fitted and scored."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pyro_gpode.building.linear_defaults import Groundwork
from pyro_gpode.choosing import rule
from pyro_gpode.choosing.candidate import Candidate, needs_gp
from pyro_gpode.choosing.stability import runs_away
from pyro_gpode.choosing.validation import Validation
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import NumericalError


@dataclass
class Entries:
    data: Sequences
    asked: dict[str, Any]
    """The user's options, which no candidate changes."""
    common: dict[str, Any]
    """The options that all candidates have besides."""
    validation: Validation | None
    """None if the data is too short to keep rows back."""
    tell: Callable[[str], None]
    groundwork: Groundwork
    """What the candidates' searches share."""
    may_start_from_guess: bool = True
    """False if another guide is to follow, which could not take over what SVI has trained."""
    candidates: list[Candidate] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.baseline = self.validation.autoregression_crps() if self.validation else math.inf
        self._attempted: list[dict[str, Any]] = []

    @property
    def curved(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if not candidate.is_linear]

    @property
    def eligible(self) -> list[Candidate]:
        """If the user asks for a GP, the linear models only serve as its starts."""
        return self.curved if needs_gp(self.asked) else self.candidates

    @property
    def scores(self) -> dict[str, float]:
        return {one.name: one.crps for one in self.candidates if math.isfinite(one.crps)}

    def best(self, candidates: list[Candidate]) -> Candidate:
        return rule.best(candidates, self.validation)

    def best_linear(self) -> Candidate:
        """The linear model that other recipes build on."""
        linear = [one for one in self.candidates if one.is_linear]
        return self.best([one for one in linear if "wander" not in one.options])

    def build(self, options: dict[str, Any], asked: dict[str, Any]) -> Candidate:
        """Fitted to the rows that are not kept back."""
        training = self.validation.training if self.validation else self.data
        return Candidate.of(self.data, asked, options, self.groundwork, training)

    def add(self, options: dict[str, Any], field_of: Candidate | None = None) -> None:
        """Fit and score a candidate, unless it was tried before or its numbers fail."""
        options = self.common | options
        if options in self._attempted or any(one.options == options for one in self.candidates):
            return
        self._attempted.append(options)
        try:
            candidate = self.build(options, self.asked)
            if field_of:
                candidate.take_field(field_of)
            if self.validation:
                candidate.validate(self.validation)
            elif not candidate.is_linear and runs_away(candidate.posterior):
                return
        except NumericalError:
            return
        except (RuntimeError, ValueError, IndexError):
            if not (self.candidates and isinstance(self.asked.get("model"), type)):
                raise
            return  # the user's program does not take this size or order
        crps = f"CRPS {candidate.crps:<9.4g} " if self.validation else ""
        self.tell(f"  log evidence {candidate.log_evidence:<9.1f} {crps}{candidate.name}")
        self.candidates.append(candidate)
