"""What a running filter remembers of its rows. It never changes, so a bad row cannot spoil it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from pyro_gpode.analysis.control.rows import Expected, Rows
from pyro_gpode.data.angles import nearest
from pyro_gpode.data.labels import Labels
from pyro_gpode.fields.process import Sites
from pyro_gpode.forecasting.forecast import Forecast
from pyro_gpode.runs.answers import answers_of
from pyro_gpode.runs.forecaster import Forecaster
from pyro_gpode.runtime.randomness import Stream, seeded
from pyro_gpode.solvers.belief import Belief

PLANNING_DRAWS = 128

LEAST_WINDOW = 16


@dataclass(frozen=True, eq=False)
class Memory:
    """The last rows, from which the run's own estimator infers the state anew for each question.

    That serves any model. A subject keeps all of its rows, since its parameters depend on them.
    """

    result: Forecaster
    seed: int
    rows: Rows

    @property
    def labels(self) -> Labels:
        return self.result.data.labels

    def after(self, rows: Rows) -> tuple[Self, Expected]:
        memory, found = self, []
        for k in range(len(rows.t)):
            row = rows.part(slice(k, k + 1))
            found.append(memory._expected(row))
            memory = memory.knowing(row)
        return memory, Expected(*(np.concatenate(parts) for parts in zip(*found, strict=True)))

    def knowing(self, rows: Rows) -> Self:
        """As `after`, where nobody asks what was expected."""
        kept = self.rows.then(rows)
        if not self.result.model.starts_at_first_row:
            measured = np.flatnonzero(np.isfinite(kept.y).reshape(len(kept.t), -1).any(1))
            window = measured[-max(LEAST_WINDOW, self.result.plan.context) :]
            kept = kept.part(slice(window[0] if len(window) else -1, None))
        return replace(self, rows=kept)

    @property
    def can_forecast(self) -> bool:
        return self.result.model.starts_at_first_row or bool(np.isfinite(self.rows.y).any())

    def forecast(self, future: Rows, count: int) -> Forecast:
        data = self.rows.then(future).sequence(self.labels)
        is_future = np.arange(data.t.shape[1])[None] >= len(self.rows.t)
        return self.result._forecast(data, None, count, self.seed, None)._only(is_future)

    @torch.no_grad()
    def present(self) -> tuple[Sites, Belief]:
        """Draws of the global sites, and under each the belief at the last row."""
        posterior, key = self.result._posterior, (self.seed, Stream.FORECAST)
        batch = posterior.model.batch(self.rows.sequence(self.labels)).unobserved()
        with seeded(self.seed, Stream.GLOBAL_SITES):
            sites = posterior.sites(PLANNING_DRAWS)
        with posterior.fitted.scope():
            belief = posterior.estimator.present(sites, batch, key)
        return posterior.model.global_sites(sites), replace(belief, last_row=None)

    def offsets(self, t: np.ndarray) -> np.ndarray | None:
        """`(time, modelled channel)`, in the model's units: what a disturbance will add by then."""
        return None

    def _expected(self, row: Rows) -> Expected:
        trained, likelihood = self.result.data, self.result.model.likelihood
        if self.can_forecast:
            count = trained.observation.row_samples
            found = self.forecast(Rows.empty(row.t, row.u, row.y.shape[1:]), count)
            samples, mean = found.samples[:, 0], found.mean[0]
            std = answers_of(self.result).spread(found)[0]
        else:
            samples = trained.flat.y[:, None]
            mean, std = np.nanmean(samples, 0), np.nanstd(samples, 0)
        scaling = likelihood.scaling
        innovation = nearest(row.y, mean, scaling.angles) - mean
        z = np.divide(innovation, std, out=0 * innovation, where=std > 0)
        if likelihood.is_curved:
            y, drawn = (scaling.channel_units.to_model(scaling.select(v)) for v in (row.y, samples))
            drawn = np.ma.masked_invalid(drawn)
            z = scaling.with_constants(((y - drawn.mean(0)) / drawn.std(0)).filled(np.nan), np.nan)
        return Expected(mean, std, z)
