"""The rules that fill open options, as far as vectors and images share them."""

from __future__ import annotations

import math

import numpy as np

from pyro_gpode import kernels
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.fitting.defaults.features import Features
from pyro_gpode.fitting.defaults.survey import Survey
from pyro_gpode.models.plan import Draft, Plan, lengths_in

ODE_STEP, SDE_STEP = 0.35, 0.6
"""The longest solver step, in radians of the data's motion."""

STEPS_PER_PERIOD = 24
"""The clock is held during a step, so a season needs this many to be seen as smooth."""

ROWS_KEPT_PER_RADIAN = 8
"""Training thins data that is denser than this, but leaves `LEAST_ROWS_KEPT` of a sequence."""
LEAST_ROWS_KEPT = 32

CONTEXT_RADIANS, CONTEXT_ROWS = 1.5, (5, 16)
"""The encoder reads a quarter of a cycle, which shows a slope, within these numbers of rows."""

WINDOW_RADIANS, WINDOW_ROWS = 14, (16, 128)
"""Windows of about two cycles pin the period down without many local optima."""

SEGMENT_RADIANS = 4
"""A shooting segment is shorter than a cycle, so it cannot slip by a whole one."""


class Defaults:
    """Each method fills some options of the draft. `settle` calls them in order."""

    likelihood: str
    spare_spread: float
    spare_decay: float
    """How a spare coordinate of the state starts out."""

    def __init__(self, data: Sequences, draft: Draft) -> None:
        self.data, self.draft = data, draft

    @property
    def positions(self) -> int | None:
        """How many coordinates the decoder sees, if the user has fixed that."""
        settings = self.draft.settings
        return settings.latent_dim // (settings.order or 1) if settings.latent_dim else None

    @property
    def terms(self) -> tuple[kernels.Kernel, ...]:
        prior = self.draft.settings.prior
        return () if prior is None else kernels.parse(prior).terms

    def choose_decoder(self, event: tuple[int, ...]) -> None:
        raise NotImplementedError

    def features(self, values: np.ndarray) -> Features:
        """What stands in for the state before training."""
        raise NotImplementedError

    def choose_state(self, survey: Survey, hidden: int) -> None:
        """The order, size and prior of the state, and its encoder."""
        raise NotImplementedError

    def choose_effort(self) -> None:
        """Sizes and training lengths that take from half a minute to a few minutes."""
        raise NotImplementedError

    def step_limit(self, survey: Survey) -> float:
        """The longest solver step, in rows."""
        radians = SDE_STEP if self.draft.settings.model == "sde" else ODE_STEP
        return radians * survey.rows_per_radian

    def choose_times(self, survey: Survey, spacing: float) -> None:
        """The solver's step, and the lengths of contexts, windows and segments."""
        draft, rows_per_radian = self.draft, survey.rows_per_radian
        reason = f"the data turns a radian in {rows_per_radian:g} rows"
        typical = int(np.median(self.data.observed.sum(1)))
        limit = self.step_limit(survey)
        for period in lengths_in(draft.filled.period):
            limit = min(limit, period / spacing / STEPS_PER_PERIOD)
        if limit < 1:
            limit = 1 / math.ceil(1 / limit)  # a whole number of steps to a row
        stride = min(int(rows_per_radian / ROWS_KEPT_PER_RADIAN), typical // LEAST_ROWS_KEPT)
        draft.default(reason, max_step=spacing * limit, stride=max(1, stride))
        stride = draft.filled.stride
        context = int(np.clip(round(CONTEXT_RADIANS * rows_per_radian / stride), *CONTEXT_ROWS))
        context = min(context, max(typical // stride // 4, 1))  # leave most rows to forecast
        window = int(np.clip(round(WINDOW_RADIANS * rows_per_radian / stride), *WINDOW_ROWS))
        draft.default(reason, context=(context - 1) * stride + 1, window=window * stride)
        self.choose_segment(survey)

    def choose_segment(self, survey: Survey) -> None:
        if self.draft.settings.guide == "shooting":
            half = math.ceil(np.median(self.data.observed.sum(1)) / 2)
            segment = max(2, min(round(SEGMENT_RADIANS * survey.rows_per_radian), half))
            self.draft.default("a segment is shorter than a cycle", segment=segment)

    @classmethod
    def starting_values(
        cls, term: kernels.Kernel, terms: tuple[kernels.Kernel, ...], plan: Plan
    ) -> dict[str, float]:
        """Where one term of a sum starts. The term that starts strongest tends to keep the load."""
        # Points lie further apart in more dimensions. Too long a start leaves the field linear.
        if isinstance(term, kernels.Polynomial):
            return {"variance": 0.01}  # stronger cubic terms would throw the first paths off
        pairs = plan.latent_dim / 2
        return {
            "variance": 0.03 if is_mixed(terms) and isinstance(term, kernels.Linear) else 1.0,
            "lengthscale": min(max(pairs, 1.0), 1.5 * pairs**0.5),
        }

    @staticmethod
    def spare_coordinates(lift: np.ndarray, plan: Plan) -> np.ndarray:
        """Which of the state's the data suggests nothing for."""
        return np.asarray(~lift.any(0))

    @staticmethod
    def first_emission(survey: Survey) -> tuple[np.ndarray | None, np.ndarray | None]:
        """The decoder's loadings and each channel's noise, as far as the features suggest them."""
        return None, None

    def _size_from_features(self, visible: int, hidden: int, least: int) -> None:
        size = max(visible + hidden, least, *(term.min_states for term in self.terms))
        if size % 2 and any(isinstance(term, kernels.Hamiltonian) for term in self.terms):
            size += 1
        if self.draft.settings.order == 2:
            size = 2 * visible
        reason = f"the data shows {visible} coordinate(s), and their slopes {hidden} more"
        self.draft.default(reason, latent_dim=size)


def is_mixed(terms: tuple[kernels.Kernel, ...]) -> bool:
    """Whether a sum has both linear and curved terms."""
    return len({isinstance(term, kernels.WeightKernel) for term in terms}) > 1
