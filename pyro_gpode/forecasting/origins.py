"""Rolling origins: the windows of a data set that a backtest forecasts."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace

import numpy as np

from pyro_gpode.data.identity import rows_seen
from pyro_gpode.data.scaling import held_inputs
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError, check_size
from pyro_gpode.models import LatentModel
from pyro_gpode.settings import number

USUAL_COUNT = 20
ALL_SEEN = (
    "Training saw all these rows, so the scores flatter the model. Give new data, or fit with "
    "--holdout."
)


@dataclass(frozen=True)
class Origins:
    """Each window is a sequence: its `context` rows that hold a value, then those to forecast."""

    windows: Sequences
    context: np.ndarray
    distinct: int
    """How many different values are forecast. Windows may overlap."""

    @classmethod
    def spread_over(
        cls, data: Sequences, first: np.ndarray, horizon: int, count: int, past: int | None
    ) -> Origins:
        """Up to `count` origins, evenly spread over all that have `first` or more rows behind them.

        All count rows that hold a value. A window keeps at most `past` of them before its origin;
        without that limit, it begins at its sequence's very first row.
        """
        rows, first = data.observed.sum(1), np.maximum(first, 1)
        # A sequence with less than a whole horizon left still gives its earliest origin.
        choices = np.where(rows > first, np.maximum(rows - horizon - first, 0) + 1, 0)
        if not choices.any():
            raise UsageError("No sequence has a row left to forecast. Give longer data.")
        picks = np.unique(np.linspace(0, choices.sum() - 1, min(count, choices.sum())).round())
        owner = np.searchsorted(choices.cumsum(), picks, side="right")
        origin = (first[owner] + picks - (choices.cumsum() - choices)[owner]).astype(int)
        begin, end = (
            np.maximum(origin - (past or origin), 0),
            np.minimum(origin + horizon, rows[owner]),
        )

        places = np.argsort(~data.observed, kind="stable")
        top, bottom = places[owner, begin], places[owner, end - 1]
        top = top if past else np.zeros_like(top)
        steps = np.arange((bottom - top).max() + 1)
        size = len(owner) * len(steps) * data.y[0, 0].size
        check_size(size, "The number of values in the windows", "Ask for fewer --origins.")
        index = owner[:, None], np.minimum(top[:, None] + steps, bottom[:, None])
        t = np.where(steps <= (bottom - top)[:, None], data.t[index], np.nan)
        labels = replace(data.labels, ids=[data.labels.ids[sequence] for sequence in owner])
        forecast = np.zeros(data.t.shape, bool)
        for sequence, start, stop in zip(owner, origin, end, strict=True):
            forecast[sequence, places[sequence, start:stop]] = True
        distinct = int(np.isfinite(data.y[forecast]).sum())
        return cls(
            Sequences(data.y[index], t, held_inputs(data)[index], labels), origin - begin, distinct
        )

    @classmethod
    def unseen(
        cls,
        data: Sequences,
        trained: Sequences,
        model: LatentModel,
        horizon: int | str | None,
        count: int | None,
        quiet: bool = False,
    ) -> Origins:
        """After the rows that training saw or, with a warning, in the later half if it saw all."""
        plan, rows, first = model.plan, data.observed.sum(1), rows_seen(data, trained)
        if (first == rows).all():
            if not quiet:
                warnings.warn(ALL_SEEN, stacklevel=3)
            first = rows // 2
        first = np.maximum(first, np.minimum(plan.context, rows - 1))
        if horizon is None:
            horizon = max(1, min(plan.horizon, int((rows - first).max()) // 2))
        ahead = number("horizon", trained.in_rows(horizon, "--horizon"), int, 1, 10**7)
        count = number("origins", USUAL_COUNT if count is None else count, int, 1, 10**6)
        if model.starts_at_first_row:
            return cls.spread_over(data, first, ahead, count, past=None)
        return cls.spread_over(data, first, ahead, count, past=max(plan.window, plan.context))

    def by_rows_ahead(self, values: np.ndarray) -> np.ndarray:
        """`(window, time, channel)` as `(window, rows ahead, channel)`, padded with NaN."""
        scored = self.windows.observed & ~self.windows.context_rows(self.context)
        aligned = np.full((len(scored), scored.sum(1).max(), values.shape[2]), np.nan)
        aligned[scored.nonzero()[0], (scored.cumsum(1) - 1)[scored]] = values[scored]
        return aligned
