"""How a candidate for images is fitted to its codes, and scored on the frames kept back."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, Self

import numpy as np
import torch

from pyro_gpode.data.scaling import Scaling
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import NumericalError
from pyro_gpode.fitting.assembly import build_guide
from pyro_gpode.fitting.choice.contest import Contest, Options
from pyro_gpode.fitting.choice.images.validation import FrameValidation
from pyro_gpode.fitting.defaults.refusals import (
    asks_networks,
)
from pyro_gpode.fitting.images.codes_fit import Coded
from pyro_gpode.fitting.images.codes_model import FittedCodes
from pyro_gpode.fitting.images.first_codes import (
    FirstGuess,
    first_guesses,
    learned_guesses,
    long_trained_guess,
)
from pyro_gpode.fitting.laplace.newton import Mode
from pyro_gpode.forecasting.posterior import prepared
from pyro_gpode.models import LatentModel
from pyro_gpode.runtime import parallel
from pyro_gpode.settings import Settings, is_portable

MOST_MEMBERS = 3


@dataclass(eq=False)
class Trial:
    guess: FirstGuess
    fitted: FittedCodes
    kind: str
    level: float = 1.0
    """The process noise, as a multiple of the fitted one."""
    score: float = math.inf
    held: float = 0.0
    """The share of the codes between their least and their greatest sample, which should be 90%."""
    log_evidence = -math.inf  # that of different codes cannot be compared
    looks_right = is_linear = False

    @property
    def family(self) -> Trial:
        """A pool takes only one form of each way to read the frames, so none has relatives."""
        return self

    @property
    def states(self) -> float:
        """For each code. More codes mostly redraw more, so doubling them counts as one state. An
        angle stands for the two codes of a circle."""
        scene = self.fitted.coded.coding.scene
        codes = self.fitted.coded.codes.shape[-1] + (scene.is_phase or scene.is_loop)
        form = self.fitted.form
        return form.order + form.momenta + form.effects + math.log2(codes)

    @property
    def name(self) -> str:
        parts = [self.fitted.coded.coding.scene.description]
        parts += ["trained long"] * self.guess.is_trained_long + [str(self.fitted.form)]
        parts += ["a GP"] * bool(self.fitted.mode.point.prior.gp) + [self.kind.upper()]
        return ", ".join(parts + [f"{self.level:g} times the fitted noise"] * (self.level != 1))

    def proposed(self, is_final: bool = False, **change: Any) -> Options:
        """The same codes again, with this change of form."""
        form = replace(self.fitted.form, **change)
        return {"guess": self.guess, "coded": self.fitted.coded, "form": form, "is_final": is_final}


@dataclass
class ImageContest(Contest[Trial]):
    validation: FrameValidation
    settings: Settings = field(default_factory=Settings)
    has_tried_scenes: bool = False
    _coded: dict[FirstGuess, Coded] = field(default_factory=dict)
    _long_trained: dict[int, FirstGuess] = field(default_factory=dict)
    _ahead: list[tuple[Options, Mode | NumericalError]] = field(default_factory=list)
    """The outcomes of the proposals that have been fitted, some before their turn."""
    _seconds: float = 1.0
    """The time of the last fit. It decides who does the work, and never what is done."""

    @cached_property
    def scaling(self) -> Scaling:
        return Scaling.from_data(self.data, False, False, False)

    @cached_property
    def unseen(self) -> Sequences:
        rows = self.data.observed & ~self.validation.fitted_rows
        return self.data[rows.any(1)].packed(rows[rows.any(1)])

    @cached_property
    def scenes(self) -> list[FirstGuess]:
        if asks_networks(self.settings):
            return []
        return first_guesses(self.validation.training, self.unseen, self.settings)

    @cached_property
    def networks(self) -> list[FirstGuess]:
        return learned_guesses(self.validation.training, self.unseen, self.settings)

    def long_trained(self, size: int) -> FirstGuess:
        if size not in self._long_trained:
            training = self.validation.training
            self._long_trained[size] = long_trained_guess(
                training, self.unseen, size, self.settings
            )
        return self._long_trained[size]

    @property
    def kinds(self) -> tuple[str, ...]:
        """Of `sde` and `ode`, those that the options allow."""
        settings = self.settings
        if settings.model != "auto":
            return (settings.model,)
        if settings.solver not in (None, "rk4") or self.asked.get("guide") == "shooting":
            return ("ode",)
        return ("sde",) if settings.diffusion or settings.moments != "cubature" else ("sde", "ode")

    @property
    def is_film(self) -> bool:
        """Whether it is the ends of sequences that are kept back, and not whole ones."""
        return len(self.validation.training) == len(self.data)

    def members(self) -> list[tuple[float, Trial]]:
        """The best form of each way to read the frames. Networks are slow to train, so they are a
        member only if they lead."""
        best = [self.best_of(guess) for guess in {one.guess: None for one in self.candidates}]
        first, *others = self.weighed(best)
        others = [pair for pair in others if self.is_film and pair[1].guess in self.scenes]
        return [first, *others][:MOST_MEMBERS]

    def coded(self, guess: FirstGuess) -> Coded:
        if guess not in self._coded:
            self._coded[guess] = Coded.from_frames(
                guess.coding, self.validation.training, self.scaling
            )
        return self._coded[guess]

    def expect(
        self, options: Options, recipes: Iterable[Callable[[Self], Iterable[Options]]]
    ) -> None:
        """Idle workers fit what the present recipe would propose next if the leaders stayed."""
        known = [tried for tried, _ in self._ahead]
        if options in known:
            return
        count = parallel.workers(self._seconds, is_portable(self.asked))
        upcoming = (one for one in next(iter(recipes))(self) if one not in [*known, options])
        batch = [options, *islice(upcoming, count - 1)]
        fits = [{name: value for name, value in one.items() if name != "guess"} for one in batch]
        found = parallel.side_by_side(partial(_timed_fit, self.settings), fits, count)
        for tried, (outcome, self._seconds) in zip(batch, found, strict=True):
            self._ahead.append((tried, outcome))

    def entered(self, options: Options) -> Trial:
        outcome = next(outcome for tried, outcome in self._ahead if tried == options)
        if isinstance(outcome, NumericalError):
            raise outcome
        fitted = FittedCodes(options["coded"], options["form"], outcome)
        return self.scored(Trial(options["guess"], fitted, self.kinds[0]))

    def scored(self, trial: Trial) -> Trial:
        model, validation = self.model(trial), self.validation
        few, coding = validation.origins.windows[:1], model.coding
        found = validation.forecast(prepared(model, build_guide(model, few), few))
        if found is None:
            return replace(trial, score=math.inf, held=0.0)
        assert coding is not None and coding.motion is not None
        paths = torch.tensor(found.latent[:, found.data.observed])
        drawn = (
            coding.in_state(paths, model.process.outputs).numpy() - coding.centre
        ) / coding.scale
        drawn += coding.motion.noise * np.random.default_rng(0).normal(size=drawn.shape)
        truth = coding.read(validation.origins.windows).codes[validation.scored_frames]
        missed = (truth < drawn.min(0)) | (truth > drawn.max(0))
        score = validation.score(found, trial.guess.misfit * coding.variance)
        return replace(trial, score=score, held=1 - missed.sum() / max(np.isfinite(truth).sum(), 1))

    def model(self, trial: Trial) -> LatentModel:
        process_noise = trial.level * trial.fitted.process_noise
        return trial.fitted.model(self.asked, self.settings, trial.kind, process_noise, self.data)

    def best_of(self, guess: FirstGuess) -> Trial:
        return self.best([one for one in self.candidates if one.guess is guess])

    def leaders(self, most: int, reach: float) -> list[Trial]:
        """The best form of each of the best scenes."""
        best = map(self.best_of, {one.guess: None for one in self.candidates})
        ranked = sorted(best, key=lambda trial: trial.score)[:most]
        near = [trial for trial in ranked if trial.score <= reach * ranked[0].score]
        return [trial for trial in near if trial.guess in self.scenes]


def _timed_fit(settings: Settings, options: Options) -> tuple[Mode | NumericalError, float]:
    started = time.monotonic()
    try:
        return FittedCodes.searched(settings=settings, **options).mode, time.monotonic() - started
    except NumericalError as error:
        return error, time.monotonic() - started
