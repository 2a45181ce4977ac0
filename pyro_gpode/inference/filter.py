"""The model's own filter integrates the path out, so there is no state left to infer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from pyro_gpode.data.batch import Batch
from pyro_gpode.fields.process import Sites
from pyro_gpode.guides import Guide
from pyro_gpode.inference.base import Inference, Key, Pieces
from pyro_gpode.inference.windows import Rows, with_short_contexts
from pyro_gpode.models import LatentModel


class Filter(Inference):
    needs = "the SDE, with a built-in likelihood on a linear decoder of vectors"

    @classmethod
    def suits(cls, model: LatentModel, guide: Callable[..., Any]) -> bool:
        return not model.state_sites and model.population is None

    @cached_property
    def rows(self) -> Rows:
        return self._rows_with_values() if self._takes_windows else super().rows

    def training_batch(self, progress: float) -> Batch:
        plan = self.model.plan
        # The filter cannot slip by a cycle, so it needs no short windows to begin with.
        if self._takes_windows:
            batch = self.rows.growing_windows(plan, 1.0)
        else:
            batch = self.rows.growing_prefixes(plan, 1.0)
        if not self._takes_windows or not plan.forecast_share:
            return batch
        if plan.forecast_share == 1:
            return with_short_contexts(batch, plan)
        # Evenly spread among the windows, from a random start.
        marks = plan.forecast_share * torch.arange(len(batch) + 1) + torch.rand(())
        forecast = (marks.floor().diff() > 0).to(batch.t.device)
        short = with_short_contexts(batch, plan).context
        return replace(batch, context=torch.where(forecast[:, None], short, batch.context))

    def condition(self, sites: Sites, batch: Batch, key: Key, refit_rows: int) -> list[Pieces]:
        return [Pieces.whole(batch, None, (*key, 0))]

    @property
    def _takes_windows(self) -> bool:
        return isinstance(self.guide, Guide) and not self.model.sequence_sites
