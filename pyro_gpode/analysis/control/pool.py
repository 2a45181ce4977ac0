"""The memories of all the members of a pool, which take in the same rows."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import log_ndtr, logsumexp, ndtri_exp

from pyro_gpode.analysis.control.carried import Carried, Draws
from pyro_gpode.analysis.control.memory import Memory
from pyro_gpode.analysis.control.rows import Expected, Rows
from pyro_gpode.data.angles import nearest
from pyro_gpode.forecasting.forecast import Forecast
from pyro_gpode.forecasting.pooling import answers, still_on_scale
from pyro_gpode.runs.forecaster import Forecaster


@dataclass(frozen=True, eq=False)
class Memories:
    members: list[tuple[float, Memory]]
    """With their weights, heaviest first. One that a row rules out leaves for good."""
    result: Forecaster

    @classmethod
    def blank(cls, result: Forecaster, seed: int) -> Memories:
        members = [(weight, _blank(member, seed)) for weight, member in result.members]
        return cls(members, result)

    @property
    def rows(self) -> Rows:
        return self.members[0][1].rows

    @property
    def can_forecast(self) -> bool:
        return self.members[0][1].can_forecast

    def with_last_inputs(self, u: np.ndarray) -> Memories:
        members = [
            (weight, replace(one, rows=one.rows._replace(u=np.vstack([one.rows.u[:-1], u]))))
            for weight, one in self.members
        ]
        return replace(self, members=members)

    def knowing(self, rows: Rows) -> Memories:
        return replace(self, members=answers(self._on_scale(rows), lambda one: one.knowing(rows)))

    def after(self, rows: Rows) -> tuple[Memories, Expected]:
        found = answers(self._on_scale(rows), lambda one: one.after(rows))
        later = replace(self, members=[(weight, memory) for weight, (memory, _) in found])
        return later, later._mixed([expected for _, (_, expected) in found])

    def forecast(self, future: Rows, count: int) -> Forecast:
        memories = {one.result: one for _, one in self.members}
        members = [(weight, one.result) for weight, one in self.members]
        return self.result._pooled(
            members, count, lambda one, n: memories[one].forecast(future, n), self.rows.y[None]
        )

    def _on_scale(self, rows: Rows) -> list[tuple[float, Memory]]:
        y = np.concatenate([self.rows.y[-1:], rows.y])[None]
        return still_on_scale(self.members, lambda one: one.result._fallen(y))

    def _mixed(self, parts: list[Expected]) -> Expected:
        """`z` is the standard normal value with the mixture's probability below it."""
        if len(parts) == 1:
            return parts[0]
        weights = np.array([weight for weight, _ in self.members])
        angles = self.members[0][1].result.model.scaling.angles
        means = np.stack([nearest(part.mean, parts[0].mean, angles) for part in parts], -1)
        stds, z = (np.stack([part[k] for part in parts], -1) for k in (1, 2))
        mean = means @ weights
        std = np.sqrt((stds**2 + (means - mean[..., None]) ** 2) @ weights)
        below, above = (logsumexp(log_ndtr(sign * z), -1, b=weights) for sign in (1, -1))
        return Expected(mean, std, np.where(below < above, ndtri_exp(below), -ndtri_exp(above)))


def _blank(result: Forecaster, seed: int) -> Memory:
    scaling = result.model.scaling
    rows = Rows.empty(np.zeros(0), np.zeros((0, len(scaling.input_scale))), tuple(scaling.event))
    if Carried.suits(result):
        return Carried(result, seed, rows, Draws(result, seed))
    return Memory(result, seed, rows)
