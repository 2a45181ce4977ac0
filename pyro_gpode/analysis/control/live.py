"""A filter that follows a running system, one row at a time."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from pyro_gpode.analysis.control import planning
from pyro_gpode.analysis.control.goal import Goal
from pyro_gpode.analysis.control.pool import Memories
from pyro_gpode.analysis.control.rows import Rows, by_name
from pyro_gpode.analysis.control.sensors import sensors_of
from pyro_gpode.analysis.simulation import input_columns, instants
from pyro_gpode.data.observation import Vectors
from pyro_gpode.data.readers.codes import without_codes
from pyro_gpode.data.scaling import held_inputs
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError
from pyro_gpode.forecasting.forecast import Forecast
from pyro_gpode.forecasting.sampling import check_gaps
from pyro_gpode.runs.forecaster import Forecaster


@dataclass(frozen=True)
class Seen:
    """What was expected of a row before it came, by channel. A frame is under `"frame"`."""

    mean: dict[str, Any]
    std: dict[str, Any]
    z: dict[str, Any]
    """The innovation in standard deviations, on the model's own scale; NaN for a missing value."""


@dataclass(frozen=True)
class Best:
    """A plan, and what it would bring."""

    inputs: pd.DataFrame
    """Indexed by the times. Each row holds until the next."""
    shortfall: dict[str, float]
    """For each channel that cannot reach its target by the end, the target less its forecast."""
    keeps_limits: bool
    """Whether `probability` is as high as was asked."""
    probability: float
    """Each limit holds at each time with at least this, as samples show with 95% confidence."""
    converged: bool
    """Whether the search ended by itself."""
    forecast: Forecast = field(repr=False)
    """Under these inputs, from the belief that they were planned for."""


class Live:
    """What `Result.filter` returns. It can be pickled, with the result and its training data."""

    def __init__(self, result: Forecaster, history: Sequences | None, seed: int) -> None:
        if result._record.view.scene is not None:
            raise UsageError(
                "This run models a film's track as a table, and finds a track only in a whole "
                "film. Use predict, or fit with options under which frames are read as codes."
            )
        self._result, self._labels = result, result.data.labels
        self._event = tuple(result.model.scaling.event)
        self._memory = Memories.blank(result, seed)
        self._planned: Rows | None = None
        self._sensors = sensors_of(result)
        if history is not None:
            if len(history) > 1:
                raise UsageError(f"A filter follows one sequence, and this has {len(history)}.")
            self._memory = self._memory.knowing(rows_of(history))

    @property
    def time(self) -> Any:
        """Of the last row, or None before the first."""
        t = self._memory.rows.t
        return self._labels.shown(t[-1:])[0] if len(t) else None

    def update(self, t: Any, values: Any = None, inputs: Any = None) -> Seen:
        """Take in one row. If it is refused, the filter stays as it was.

        Args:
            t: A number in the data's unit, or a date. It may not lie before the last row's.
            values: The measurements by name, of which any may be left out. For images, one frame.
            inputs: By name. They hold from `t` on, and those left out keep their values. A dose is
                given once. A second call at the same `t` may set them.

        Returns:
            The row's `mean`, `std` and `z`, as they were expected before it came.
        """
        memory, time = self._memory, self._labels.instant(t, "t")
        self._refuse_past(time, "t")
        row = self._row(time, values, inputs)
        y, is_given = row.y[0], np.isfinite(row.u[0])
        is_again = len(memory.rows.t) and time == memory.rows.t[-1]
        if is_again and np.isnan(y).all():
            u = np.where(is_given, row.u[0], memory.rows.u[-1])
            self._memory = memory.with_last_inputs(u)
            return self._seen(y, y, y)
        u = np.where(is_given, row.u[0], self._held(time))
        later, expected = memory.after(row._replace(u=u[None]))
        mean, std, z = (part[0] for part in expected)
        self._sensors.refuse_impossible(y, z)
        self._memory = later
        return self._seen(mean, std, z)

    def predict(self, times: Any, inputs: Any = None, num_samples: int = 200) -> Forecast:
        """A forecast from the present belief, which stays as it is.

        Args:
            times: Numbers or dates, from the last row's on.
            inputs: Each input or dose by name, as one number or one for each time. Those left out
                keep their values.
            num_samples: How many paths to draw.
        """
        count = self._result._draws(num_samples, 0, None)[0]
        memory, future = self._future(times, inputs, count)
        known = memory.rows.then(future).sequence(self._labels)
        return self._result._completed(memory.forecast(future, count), known, None)

    def optimize_inputs(
        self,
        times: Any,
        target: Mapping[str, Any] | None = None,
        bounds: Mapping[str, tuple[Any, Any]] | None = None,
        limits: Mapping[str, tuple[Any, Any]] | None = None,
        probability: float = 0.95,
        *,
        prices: Mapping[str, Any] | None = None,
        inputs: Any = None,
        weights: Mapping[str, float] | None = None,
        smoothness: float = planning.SMOOTHNESS,
    ) -> Best:
        """The inputs or doses that cost least, by their prices and by squared errors from a target.

        It starts from its last plan, so calling it at each row gives a model-predictive controller.
        It warns if the target is out of reach, or if no inputs keep the limits.

        Args:
            times: The first is now. Targets and limits apply at the others.
            target: By channel, a number or one for each time; NaN where there is none.
            bounds: For each input to choose, its least and its most, as numbers or for each time.
            limits: By channel, the least and the most of its noise-free value; None for no limit.
            probability: With which each limit holds at each time.
            prices: By input, the cost of one unit for one unit of time, or of a dose's unit. A
                number, or one for each time. With prices, no target is needed.
            inputs: The course of other inputs, as for `predict`.
            weights: On each channel's squared error. By default, one over its training variance.
            smoothness: The cost of a change of an input by its training spread, as an error.

        Returns:
            The `inputs`, a table with a row for each time, and the `forecast` under them.
        """
        memory, future = self._future(times, inputs, Vectors.samples)
        goal = Goal.from_arguments(
            self._result, future.t, target, bounds, limits, probability, weights, prices
        )
        found = planning.planned(memory, future, goal, smoothness, self._planned)
        self._planned = future = future._replace(u=found.inputs)
        index = pd.Index(self._labels.as_given(future.t), name=self._labels.time)
        table = pd.DataFrame(future.u, index, self._labels.inputs, copy=True)
        outcome = found.shortfall, found.keeps_limits, found.probability, found.converged
        return Best(table, *outcome, found.forecast)

    def _future(self, times: Any, inputs: Any, count: int) -> tuple[Memories, Rows]:
        """The rows to come. If they begin now, their first takes over the last row's doses."""
        memory, labels, t = self._memory, self._labels, instants(times, self._labels)
        self._refuse_past(t[0], "The first of the times")
        if not memory.can_forecast:
            raise UsageError("The filter has seen no value yet. Give it a history, or a row.")
        check_gaps(self._result.model, np.diff(np.append(memory.rows.t[-1:], t)), count)
        u = np.tile(self._held(t[0]), (len(t), 1))
        if len(memory.rows.t) and t[0] == memory.rows.t[-1]:
            u[0] = memory.rows.u[-1]
            memory = memory.with_last_inputs(self._held(t[0]))
        for name, column in input_columns(inputs, labels, len(t)).items():
            u[:, labels.inputs.index(name)] = column
        return memory, Rows.empty(
            t, held_inputs(Rows.empty(t, u, (1,)).sequence(labels))[0], self._event
        )

    def _held(self, time: float) -> np.ndarray:
        """The inputs at a new row, if none is given. At first they are at their training means."""
        rows, labels = self._memory.rows, self._labels
        u = (rows.u[-1] if len(rows.t) else self._result.model.scaling.input_offset).copy()
        u[len(labels.held) - (0 if len(rows.t) else len(labels.infusions)) :] = 0
        return u

    def _row(self, time: float, values: Any, inputs: Any) -> Rows:
        """After the checks that `predict` gives its rows. An input that is left out is NaN."""
        result, labels, past = self._result, self._labels, self._memory.rows
        y = np.full(self._event, np.nan) if values is None else self._sensors.row(values)
        if isinstance(inputs, Mapping | pd.Series):
            inputs = labels.coded({name: v for name, v in inputs.items() if name != labels.time})
        u = by_name(inputs, labels.inputs, "input", np.full(len(labels.inputs), np.nan))
        data = Rows(np.array([time]), y[None], u[None]).sequence(labels)
        try:
            recent = np.hstack([data.observation.channels(past.y), past.u])
            data = without_codes(data, labels.reading.get("missing"), result.data, recent)
        except UsageError as error:
            raise UsageError(f"{error} In a single row, None stands for no value.") from None
        result._refuse_moved_constants(data)
        if len(result.members) == 1:  # in a pool, a member that cannot take the row leaves
            result.model.likelihood.targets(data)  # which refuses what it has no likelihood for
        return Rows(data.t[0], data.y[0], np.where(np.isnan(u), np.nan, data.u[0]))

    def _refuse_past(self, time: float, what: str) -> None:
        t = self._memory.rows.t
        if not math.isfinite(time):
            raise UsageError(f"{what} is {time}; expected a time.")
        if len(t) and time < t[-1]:
            raise UsageError(f"{what} lies before the filter's last row, which is at {self.time}.")

    def _seen(self, *parts: np.ndarray) -> Seen:
        return Seen(*map(self._sensors.named, parts))


def rows_of(one: Sequences) -> Rows:
    real = np.isfinite(one.t[0])
    return Rows(one.t[0, real], one.y[0, real], held_inputs(one)[0, real])


def residuals(result: Forecaster, data: Sequences, seed: int) -> pd.DataFrame:
    labels, blank, tables = data.labels, Memories.blank(result, seed), []
    sensors = sensors_of(result)
    for sequence in range(len(data)):
        rows = rows_of(data[sequence])
        z = sensors.columns(blank.after(rows)[1].z)
        tables.append(pd.DataFrame(z, columns=[f"{name}_z" for name in sensors.names]))
    table = pd.concat(tables, ignore_index=True)
    table.insert(0, labels.time, labels.as_given(data.flat.t))
    keys = labels.key_columns(data.flat.owners) if len(data) > 1 or labels.sequence else []
    return pd.concat([*keys, table], axis=1)
