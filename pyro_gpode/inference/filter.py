"""The model's own filter integrates the path out, so there is no state left to infer."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

from pyro_gpode.data.batch import Batch
from pyro_gpode.fields.process import Sites
from pyro_gpode.guides import Guide
from pyro_gpode.inference.base import Inference, Key, Pieces
from pyro_gpode.inference.windows import Rows, with_short_contexts
from pyro_gpode.models import LatentModel


class Filter(Inference):
    needs = "the SDE, with Gaussian noise on a linear decoder of vectors"

    @classmethod
    def suits(cls, model: LatentModel, guide: Callable[..., Any]) -> bool:
        return not model.state_sites

    @cached_property
    def rows(self) -> Rows:
        return self._rows_with_values() if self._takes_windows else super().rows

    def training_batch(self, progress: float) -> Batch:
        plan = self.model.plan
        if not self._takes_windows:
            return self.rows.growing_prefixes(plan, 1.0)
        batch = self.rows.growing_windows(plan, 1.0)  # the filter cannot slip, so none is short
        return batch if plan.decoder == "identity" else with_short_contexts(batch, plan)

    def condition(self, sites: Sites, batch: Batch, key: Key, refit_rows: int) -> list[Pieces]:
        return [Pieces.whole(batch, None, (*key, 0))]

    @property
    def _takes_windows(self) -> bool:
        return isinstance(self.guide, Guide) and not self.model.sequence_sites
