"""The guide holds a state for each training sequence. Other sequences are refitted."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from pyro_gpode.data.batch import Batch
from pyro_gpode.fields.process import Sites
from pyro_gpode.forecasting.contexts.laplace import Laplace
from pyro_gpode.forecasting.contexts.segmented import Segmented
from pyro_gpode.guides import MAP
from pyro_gpode.models import LatentModel
from pyro_gpode.solvers.belief import Belief


class Stored(Segmented):
    """It trains on the beginnings of the sequences, which grow to their whole length."""

    needs = "a guide that holds each sequence's own state"

    @classmethod
    def suits(cls, model: LatentModel, guide: Callable[..., Any]) -> bool:
        return bool(model.state_sites) and not Laplace.suits(model, guide)

    @property
    def stored_sites(self) -> tuple[str, ...]:
        # Under shooting, or where no path follows all rows, the first state does not carry them.
        plan = self.model.plan
        if plan.segment or (plan.from_laplace and not self.takes_whole_sequences):
            return ()
        return (*self.model.state_sites, *super().stored_sites)

    def training_batch(self, progress: float) -> Batch:
        plan = self.model.plan
        return self.rows.growing_prefixes(
            plan, 1 if plan.segment or plan.from_laplace else progress
        )

    def states(self, sites: Sites, segments: Batch) -> Belief:
        everyone = torch.ones_like(segments.lengths).bool()
        # After a Laplace fit, only the states that the guide holds are points.
        points = (
            isinstance(getattr(self.guide, "states", None), MAP)
            and not self.model.plan.from_laplace
        )
        return self.refitted(sites, segments, segments.y.new_zeros(()), everyone, not points)

    def bank_batch(self) -> Batch:
        return self.training_batch(1.0)
