"""A population's sequences are trained on and forecast whole, each from its first row."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pyro_gpode.data.batch import Batch
from pyro_gpode.fields.process import Sites
from pyro_gpode.inference.base import Inference, Key, Pieces
from pyro_gpode.models import LatentModel


class Subjects(Inference):
    """All that a sequence has of its own is a site in the plate, so no state is left to infer."""

    needs = "named states, doses or effects"

    @classmethod
    def suits(cls, model: LatentModel, guide: Callable[..., Any]) -> bool:
        return model.population is not None

    def training_batch(self, progress: float) -> Batch:
        return self.rows.growing_prefixes(self.model.plan, 1.0)

    def condition(self, sites: Sites, batch: Batch, key: Key, refit_rows: int) -> list[Pieces]:
        return [Pieces.whole(batch, None, (*key, 0))]
