"""An encoder gives a first guess of the state, and Laplace's method refits it for each field."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

from pyro_gpode.data.batch import Batch
from pyro_gpode.fields.process import Sites
from pyro_gpode.forecasting.contexts.segmented import Segmented
from pyro_gpode.forecasting.contexts.windows import TrainingRows
from pyro_gpode.guides import Guide, StateGuide
from pyro_gpode.models import LatentModel
from pyro_gpode.solvers.belief import Belief

BANK_WINDOWS = 64


class Laplace(Segmented):
    """It may train on windows that start anywhere, since the encoder serves any of them."""

    needs = "the amortized guide"

    @classmethod
    def suits(cls, model: LatentModel, guide: Callable[..., Any]) -> bool:
        if not isinstance(guide, Guide) or guide.states is None or model.sequence_sites:
            return False
        return guide.states.amortized

    @cached_property
    def rows(self) -> TrainingRows:
        return self._rows_with_values()

    @property
    def encoder(self) -> StateGuide:
        assert isinstance(self.guide, Guide) and self.guide.states is not None
        return self.guide.states

    def training_batch(self, progress: float) -> Batch:
        plan = self.model.plan
        if self.takes_whole_sequences:
            return self.rows.growing_prefixes(plan, 1.0)
        return self.rows.growing_windows(plan, 1.0 if plan.from_laplace else progress)

    def states(self, sites: Sites, segments: Batch) -> Belief:
        too_short = segments.context.sum(1) < self.model.plan.context
        return self.refitted(sites, segments, self.encoder(segments)[0], too_short)

    def bank_batch(self) -> Batch:
        plan = self.model.plan
        return self.rows.windows(plan.window // 2 + 1, BANK_WINDOWS, plan.stride)
