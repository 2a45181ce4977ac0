"""The guide's filter gives the path through a context of frames, and a forecast goes on from it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from pyro_gpode.data.batch import Batch
from pyro_gpode.fields.drawn import DrawnField
from pyro_gpode.fields.process import Sites, count_draws
from pyro_gpode.forecasting.contexts.base import Estimator, Key, Pieces
from pyro_gpode.forecasting.contexts.windows import TrainingRows
from pyro_gpode.guides import Guide
from pyro_gpode.guides.codes import FilteredCodes
from pyro_gpode.models import LatentModel
from pyro_gpode.models.images.learned import LearnedCoding
from pyro_gpode.models.sketch import CONTENT
from pyro_gpode.runtime.randomness import seeded
from pyro_gpode.solvers.belief import Belief
from pyro_gpode.solvers.runaways import has_run_away
from pyro_gpode.solvers.smoother import sample_smoothed

TRAINING_ROWS = 3
"""A scene's codes are right already, and a longer window would only blur the decoder."""

WINDOW_ROWS, GIVEN_ROWS, DECODED_ROWS = 20, 5, 2
"""Where an encoder is trained too."""

RECENT_ROWS = 3
"""A filter that has lost the path begins again with so many of the last frames."""


class Codes(Estimator):
    needs = "images that are read as codes"

    @classmethod
    def suits(cls, model: LatentModel, guide: Callable[..., Any]) -> bool:
        return isinstance(guide, Guide) and isinstance(guide.states, FilteredCodes)

    @cached_property
    def rows(self) -> TrainingRows:
        return self._rows_with_values()

    def training_batch(self, progress: float) -> Batch:
        if self.model.plan.encoder != "codes":
            return self._forecast_windows()
        # A field of several objects runs in torch, where a step through a window is slow.
        length = 1 if self.model.has_objects else TRAINING_ROWS
        return self.rows.windows(length, self.model.plan.batch_size)

    def _forecast_windows(self) -> Batch:
        """The guide reads the first frames alone, so the networks learn codes that go on well."""
        rows, plan = self.rows, self.model.plan
        batch = rows.windows(WINDOW_ROWS, plan.batch_size)
        given = max(GIVEN_ROWS, 2 * (plan.segment or 0))  # so that shooting has a second segment
        batch = replace(batch, context=batch.context & (batch.context.cumsum(1) <= given))
        if isinstance(self.model.coding, LearnedCoding):
            elsewhere = (torch.rand(len(batch)).to(batch.t) * rows.counts[batch.indices]).long()
            index = batch.indices, rows.places[batch.indices, elsewhere]
            picture = rows.all.y[index].masked_fill(~rows.all.mask[index], torch.nan)
            batch = replace(batch, picture=picture)
        return batch.decoding(DECODED_ROWS)

    def initial_states(self, sites: Sites, batch: Batch, key: Key) -> list[Pieces]:
        """Each row among the frames given is a piece, at the smoother's state. The first also runs
        back to the rows before it, and the last to the very end."""
        first, last = batch.start, batch.last_context_row
        path, own = self._drawn(sites, batch, key)
        rows = torch.arange(batch.t.shape[1], device=first.device)
        owner, row = ((first[:, None] <= rows) & (rows <= last[:, None])).nonzero().T
        begin = torch.where(row == first[owner], 0, row)
        end = torch.where(row == last[owner], batch.lengths[owner], row + 1)
        states = path[:, owner, row - first[owner]]
        parameters = {name: values[:, owner] for name, values in own.items()}
        belief = Belief(states, time=batch.t[owner, row], parameters=parameters)
        pieces = []
        for number, group in enumerate([end - begin == 1, end - begin > 1]):
            if group.any():
                cut = batch.cut(owner[group], begin[group], end[group]).blind()
                places = owner[group], begin[group]
                pieces.append(Pieces(cut, belief.select(group), *places, (*key, 1, number)))
        return pieces

    def present(self, sites: Sites, rows: Batch, key: Key) -> Belief:
        path, own = self._drawn(sites, rows, key)
        last, sequences = rows.last_context_row, torch.arange(len(rows))
        row = self.model.forcing.schedule(rows.t, rows.u).at_row(last)
        return Belief(path[:, sequences, last - rows.start], None, row.t[:, 0], own, row)

    def _drawn(self, sites: Sites, batch: Batch, key: Key) -> tuple[Tensor, Sites]:
        """The path from each sequence's first frame given to its last, and the content."""
        assert isinstance(self.guide, Guide) and isinstance(self.guide.states, FilteredCodes)
        guide, draws = self.guide.states, count_draws(sites)
        rows = batch.between(batch.start, batch.last_context_row + 1)
        read, field = guide.reader(rows), guide.field(sites, rows)
        with seeded(*key, 0):
            path = sample_smoothed(guide.filtered(field, rows, read), draws)
            is_lost = has_run_away(path)[..., -1]
            if (lost := is_lost.any(0)).any():
                again = self._row_by_row(guide, field, rows.select(lost))
                path[:, lost] = torch.where(is_lost[:, lost, None, None], again, path[:, lost])
            own = {}
            if guide.coding.content_size:
                content = guide.reader.content(rows, read)
                own[CONTENT] = content.sample((1 if isinstance(content, dist.Delta) else draws,))
        return path, own

    def _row_by_row(self, guide: FilteredCodes, field: DrawnField, rows: Batch) -> Tensor:
        """Each row's state from its last few frames alone, so that no sequence ends a forecast."""
        sequences, count = rows.t.shape
        owner = torch.arange(sequences).to(rows.lengths).repeat_interleave(count)
        stop = torch.minimum(
            torch.arange(count).to(owner).repeat(sequences) + 1, rows.lengths[owner]
        )
        short = rows.cut(owner, (stop - RECENT_ROWS).clamp(min=0), stop)
        sweep = guide.filtered(field, short, guide.reader(replace(short, scored=False)))
        return sweep.mean[:, :, -1].nan_to_num(0, 0, 0).unflatten(1, (sequences, count))
