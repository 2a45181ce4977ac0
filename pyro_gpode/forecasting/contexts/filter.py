"""The model's own filter integrates the path out, so there is no state left to infer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pyro_gpode.data.batch import Batch
from pyro_gpode.fields.process import Sites
from pyro_gpode.forecasting.contexts.base import Estimator, Key
from pyro_gpode.forecasting.contexts.windows import TrainingRows, with_short_contexts
from pyro_gpode.guides import Guide
from pyro_gpode.models import LatentModel
from pyro_gpode.models.filtering import state_space
from pyro_gpode.runtime.randomness import seeded
from pyro_gpode.solvers.belief import Belief
from pyro_gpode.solvers.engine import belief_at
from pyro_gpode.solvers.steppers import Path

RECENT_ROWS = 500
"""For the belief at the end of a record, so many rows are filtered under every draw."""


class Filter(Estimator):
    needs = "the SDE, with a built-in likelihood on a linear decoder of vectors"

    @classmethod
    def suits(cls, model: LatentModel, guide: Callable[..., Any]) -> bool:
        return model.filters

    @cached_property
    def rows(self) -> TrainingRows:
        return self._rows_with_values() if self._takes_windows else super().rows

    def training_batch(self, progress: float) -> Batch:
        plan = self.model.plan
        # A filter cannot slip by a cycle, but a forecast can. With nothing else to learn from, a
        # rough field would rather decay to the mean, so such windows begin short.
        if self._takes_windows and not self.takes_whole_sequences:
            batch = self.rows.growing_windows(plan, progress if plan.forecast_share == 1 else 1.0)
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

    def assimilate(
        self, sites: Sites, belief: Belief, rows: Batch, key: Key
    ) -> tuple[Belief, Tensor]:
        """The belief is a Gaussian under each draw, and the likelihood has the path summed out."""
        earlier, own = belief if belief.time is not None else None, belief.parameters
        if earlier is None:
            own = self.condition(sites, rows, key)[0].belief.parameters
        with seeded(*key):
            found = state_space(self.model.unchecked(), rows, self.model.global_sites(sites) | own)
        sweep = found.filter(rows, earlier)
        path, schedule = Path(sweep.mean, sweep.covariance), found.dynamics.schedule(rows)
        return belief_at(path, schedule, rows.lengths - 1, own), sweep.log_likelihood

    def present(self, sites: Sites, rows: Batch, key: Key) -> Belief:
        """A filter forgets, so one draw of the field serves all of them on the earlier rows."""
        is_long = rows.lengths.max() > RECENT_ROWS + 1 and rows.lengths.min() > 1
        if self.model.sequence_sites or not is_long:
            return super().present(sites, rows, key)
        split = (rows.lengths - RECENT_ROWS).clamp(min=1)
        one = {site: values[:1] for site, values in sites.items()}
        belief = super().present(one, rows.up_to(split - 1), key)
        return self.assimilate(sites, belief, rows.between(split, rows.lengths), key)[0]

    @property
    def _takes_windows(self) -> bool:
        is_whole = self.model.sequence_sites or self.model.starts_at_first_row
        return isinstance(self.guide, Guide) and not is_whole
