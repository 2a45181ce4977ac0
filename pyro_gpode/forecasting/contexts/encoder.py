"""An encoder that gives the state on its own, from a context of any length."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from pyro_gpode.data.batch import Batch
from pyro_gpode.fields.process import Sites
from pyro_gpode.forecasting.contexts.refit import Refit, encoder_of
from pyro_gpode.forecasting.contexts.windows import with_short_contexts
from pyro_gpode.models import LatentModel
from pyro_gpode.models.decoders import Identity
from pyro_gpode.solvers.belief import Belief


class Encoder(Refit):
    """With `refit_rows` of 0 nothing is refitted, and a segment is as long as the context."""

    needs = "the amortized guide, in front of a learned decoder"

    @classmethod
    def suits(cls, model: LatentModel, guide: Callable[..., Any]) -> bool:
        return encoder_of(model, guide) is not None

    @classmethod
    def is_usual(cls, model: LatentModel) -> bool:
        # A learned decoder may be unsure of the state where the encoder has learned to tell it.
        return not (isinstance(model.decoder, Identity) or model.plan.from_laplace)

    def training_batch(self, progress: float) -> Batch:
        batch = super().training_batch(progress)
        if self.model.plan.from_laplace or not self.model.observation.is_small:
            return batch  # one frame shows the position, and a fitted state needs no practice
        return with_short_contexts(batch, self.model.plan)

    def states(self, sites: Sites, segments: Batch) -> Belief:
        assert self.encoder is not None
        loc, scale = self.encoder(segments)
        if not self.refit_rows:
            return Belief(loc[None], scale[None].square().diag_embed())
        return self.refitted(sites, segments, loc, torch.zeros_like(segments.lengths).bool())

    def refit_rows_to_try(self) -> list[int]:
        if self.model.observation.is_small:
            return [0, *super().refit_rows_to_try()]
        return super().refit_rows_to_try() if self.model.plan.encoder == "projection" else [0]
