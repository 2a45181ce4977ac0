"""The one container for data. It checks its arrays once, so nothing downstream has to."""

from __future__ import annotations

import copy
import hashlib
import math
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pyro_gpode.data.arrays import as_times, unmasked
from pyro_gpode.data.labels import Labels
from pyro_gpode.data.observation import Observation, observation_of
from pyro_gpode.errors import MAX_SOLVER_STEPS, UsageError, check_size


class FlatRows(NamedTuple):
    """The rows of all sequences, one after another, with no padding."""

    y: np.ndarray
    t: np.ndarray
    u: np.ndarray
    lengths: np.ndarray

    @property
    def owners(self) -> np.ndarray:
        """Each row's sequence."""
        return np.arange(len(self.lengths)).repeat(self.lengths)

    @property
    def places(self) -> np.ndarray:
        """Each row's place in its sequence."""
        return np.arange(len(self.t)) - (self.lengths.cumsum() - self.lengths).repeat(self.lengths)

    @property
    def observed(self) -> np.ndarray:
        return ~np.isnan(self.y.reshape(len(self.t), -1)).all(-1)

    def padded(self, values: np.ndarray) -> np.ndarray:
        """`(row, ...)` as `(sequence, time, ...)`."""
        shape = len(self.lengths), int(self.lengths.max()), *values.shape[1:]
        check_size(math.prod(shape), "The number of values", "Use fewer or shorter sequences.")
        block = np.full(shape, np.nan, values.dtype)
        block[self.owners, self.places] = values
        return block


class Sequences:
    """Sequences of vectors or images.

    `y` is `(sequence, time, channel)`, `(sequence, time, height, width)` or
    `(sequence, time, channel, height, width)`, and NaN means missing. `t` is `(time,)` or
    `(sequence, time)`: numbers, dates or durations. NaN at its end pads a short sequence. `u` is
    `(sequence, time, input)`; an input holds until the next value. Each may also be a list of
    sequences of unequal lengths. Rows are sorted by time.
    """

    def __init__(
        self,
        y: ArrayLike,
        t: ArrayLike | None = None,
        u: ArrayLike | None = None,
        labels: Labels | None = None,
    ) -> None:
        self.y = _checked_values(y)
        if labels is None:
            _refuse_colour_last(self.y.shape)
        labels = labels or Labels()
        shape = self.y.shape[:2]
        times, labels = as_times(np.arange(shape[1]) if t is None else t, labels)
        if isinstance(y, list | tuple) and times.shape == shape[1:]:
            # Sequences of unequal lengths share the first of these times.
            lengths = np.array([len(part) for part in y])
            times = np.where(np.arange(shape[1]) < lengths[:, None], times, np.nan)
        self.t = _checked_times(times, shape)
        self.u = np.zeros((*shape, 0)) if u is None else _numbers(u, "u")
        if self.u.ndim != 3 or self.u.shape[:2] != shape:
            raise UsageError(
                f"u has shape {self.u.shape}; expected ({shape[0]}, {shape[1]}, inputs)."
            )
        if (np.diff(self.t) < 0).any():
            order = np.arange(shape[0])[:, None], np.argsort(self.t, kind="stable")
            self.y, self.t, self.u = self.y[order], self.t[order], self.u[order]
        self.y[np.isnan(self.t)] = np.nan
        if labels.doses:
            np.nan_to_num(self.u[..., -len(labels.doses) :], copy=False)
        channels = [f"y{i}" for i in range(self.observation.channels(self.y, 2).shape[2])]
        self.labels = replace(
            labels,
            channels=labels.channels or channels,
            inputs=labels.inputs or [f"u{i}" for i in range(self.u.shape[2])],
            ids=labels.ids or [str(i) for i in range(len(self))],
        )

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, which: Any) -> Sequences:
        """Some of the sequences."""
        rows = np.atleast_1d(np.arange(len(self))[which])
        labels = replace(self.labels, ids=[self.labels.ids[i] for i in rows])
        return Sequences(self.y[rows], self.t[rows], self.u[rows], labels)

    def __repr__(self) -> str:
        return f"<Sequences: {self.describe()}>"

    @property
    def are_counts(self) -> bool:
        """Whether all values are whole numbers, and none is negative."""
        values = self.y[np.isfinite(self.y)]
        return bool((values >= 0).all() and not (values % 1).any())

    @property
    def is_images(self) -> bool:
        return self.observation.is_images

    @property
    def observation(self) -> Observation:
        return observation_of(self.y.shape[2:])

    @property
    def flat(self) -> FlatRows:
        real = np.isfinite(self.t)
        return FlatRows(self.y[real], self.t[real], self.u[real], real.sum(1))

    @cached_property
    def observed(self) -> np.ndarray:
        """`(sequence, time)`: the rows that hold a value."""
        return ~np.isnan(self.y.reshape(*self.t.shape, -1)).all(-1)

    @cached_property
    def spacing(self) -> float:
        """The median gap between distinct times, or NaN where there is none."""
        gaps = np.diff(self.t)
        return float(np.median(gaps[gaps > 0])) if (gaps > 0).any() else math.nan

    @cached_property
    def fingerprint(self) -> str:
        """A digest of what was observed. Rows that only ask for a prediction do not change it."""
        rows = self.flat
        observed = rows.observed
        counts = np.bincount(rows.owners[observed], minlength=len(self))
        digest = hashlib.sha256(counts.astype("<i8").tobytes())
        for array in rows[:3]:
            digest.update(np.nan_to_num(array[observed], nan=-1e30).tobytes())
        # Inputs and doses count in every row that a later value follows from.
        later = pd.Series(observed[::-1]).groupby(rows.owners[::-1]).cummax().to_numpy()[::-1]
        acting = later & ~observed & ~np.isnan(rows.u).all(1)
        digest.update(np.nan_to_num(np.column_stack([rows.t, rows.u])[acting], nan=-1e30).tobytes())
        return digest.hexdigest()

    def with_labels(self, labels: Labels) -> Self:
        """The same arrays under other labels."""
        relabelled = copy.copy(self)
        relabelled.labels = labels
        return relabelled

    def context_rows(self, context: int | np.ndarray | None) -> np.ndarray:
        """`(sequence, time)`: the first `context` rows that hold a value."""
        if context is None:
            return self.observed
        counts = np.asarray(context)
        if counts.dtype.kind not in "iu" or counts.size not in (1, len(self)) or counts.min() < 0:
            raise UsageError(f"--context is {context}; expected a whole number from 1 up.")
        return self.observed & (self.observed.cumsum(1) <= counts.reshape(-1, 1))

    def in_rows(self, length: Any, option: str) -> Any:
        """A number of rows, which for dates may also be given as a duration such as `30D`."""
        if not isinstance(length, str):
            return length
        if length.isdigit():
            return int(length)
        return max(1, round(self.labels.duration(length, option) / self.spacing))

    def first(self, context: int | np.ndarray | None) -> Sequences:
        """The same times and inputs, with values in the context only."""
        y = self.y.copy()
        y[~self.context_rows(context)] = np.nan
        return Sequences(y, self.t, self.u, self.labels)

    def given_channels(self, context: int | np.ndarray | None) -> np.ndarray:
        """`(sequence, time, channel)`: the values in the context, and NaN after it."""
        is_given = self.context_rows(context)[..., None]
        return np.where(is_given, self.observation.channels(self.y, 2), np.nan)

    def packed(self, keep: np.ndarray) -> Sequences:
        """Only the rows that `keep`, of shape `(sequence, time)`, marks."""
        order = np.argsort(~keep, kind="stable")[:, : keep.sum(1).max()]
        index = np.arange(len(self))[:, None], order
        t = np.where(keep[index], self.t[index], np.nan)
        return Sequences(self.y[index], t, self.u[index], self.labels)

    def padded(self, length: int) -> Sequences:
        """With padding up to `length` rows."""
        y, t, u = (
            np.pad(
                a,
                [(0, 0), (0, length - a.shape[1]), *[(0, 0)] * (a.ndim - 2)],
                constant_values=np.nan,
            )
            for a in (self.y, self.t, self.u)
        )
        return Sequences(y, t, u, self.labels)

    def extended(self, until: float, spacing: float) -> Sequences:
        """With empty rows added to each sequence, `spacing` apart, up to the time `until`."""
        last = np.nanmax(self.t, axis=1)
        extra = np.floor((until - last) / spacing + 1e-4).clip(min=0)  # the slack is for rounding
        remedy = "Give an earlier --until."
        check_size(extra.max(), "The number of added times", remedy, MAX_SOLVER_STEPS)
        check_size(extra.max() * self.y[:, 0].size, "The number of values", remedy)
        added = [
            self.labels.following(t[np.isfinite(t)], spacing, int(count), until)
            for t, count in zip(self.t, extra, strict=True)
        ]
        lengths = np.isfinite(self.t).sum(1)
        longer = self.padded(max(self.t.shape[1], *(lengths + [len(times) for times in added])))
        for row, (length, times) in enumerate(zip(lengths, added, strict=True)):
            longer.t[row, length : length + len(times)] = times
        return longer

    @property
    def changing_channels(self) -> int:
        """How many channels of vectors take more than one value. The others are not modelled."""
        return int((np.fmax.reduce(self.y, (0, 1)) > np.fmin.reduce(self.y, (0, 1))).sum())

    def require_values(self) -> None:
        """Refuse a sequence with nothing to start from."""
        empty = np.flatnonzero(~self.observed.any(1))
        if len(empty):
            name = self.labels.ids[empty[0]]
            raise UsageError(
                f"Sequence {name} is empty: it holds no value. A forecast needs its past rows "
                "too; otherwise remove it."
            )

    def describe(self) -> str:
        """What was read, in a sentence or two."""
        labels, flat = self.labels, self.flat
        shortest, longest = flat.lengths.min(), flat.lengths.max()
        rows = str(longest) if shortest == longest else f"{shortest} to {longest}"
        what = self.observation.described(flat.y.shape[1:], labels.channels)
        start, end = labels.shown(np.array([flat.t.min(), flat.t.max()]))
        span = f"{start} to {end}" if labels.dates else f"{start:.10g} to {end:.10g}"
        measured = flat.observed | ~flat.u[:, len(labels.held) :].any(1)
        text = (
            f"{len(self)} sequence(s) of {rows} rows; {what}; {labels.time} from {span}; "
            f"{np.isnan(flat.y[measured]).mean():.1%} missing"
        )
        if labels.held:
            text += "; inputs: " + ", ".join(labels.held)
        for name, levels in labels.groups.items():
            text += f"; {name} is a group of {', '.join(levels)}"
        if labels.doses:
            given = np.count_nonzero(flat.u[:, len(labels.held) :])
            text += f"; {given} doses: " + ", ".join(labels.doses)
        if labels.left_out:
            text += "; left out: " + ", ".join(f"{k} ({v})" for k, v in labels.left_out.items())
        return text


def _numbers(values: ArrayLike, name: str, dtype: type = np.float64) -> np.ndarray:
    array = unmasked(values)
    if array.dtype.kind not in "biuf":
        raise UsageError(f"{name} has type {array.dtype}; expected real numbers.")
    check_size(array.size, f"The number of values in {name}", "Use fewer or shorter sequences.")
    array = array.astype(dtype, order="C")
    if np.isinf(array).any():
        where = tuple(np.argwhere(np.isinf(array))[0].tolist())
        raise UsageError(f"{name} is infinite at index {where}. Use NaN for a missing value.")
    return array


def _checked_values(values: ArrayLike) -> np.ndarray:
    y = unmasked(values)
    if not 3 <= y.ndim <= 5 or y.size == 0:
        raise UsageError(
            f"y has shape {y.shape}; expected (sequences, times, channels) for vectors or "
            "(sequences, times, [channels,] height, width) for images, with no empty axis. "
            "For one sequence, add a first axis: y[None]."
        )
    if y.ndim == 3:
        return _numbers(y, "y")
    images = _numbers(y, "y", np.float32)
    if y.dtype == np.uint8 and y.max() > 1:  # otherwise it is a mask
        images /= 255
    if ((images < -1e-5) | (images > 1 + 1e-5)).any():
        raise UsageError(
            f"The images range from {np.nanmin(images):g} to {np.nanmax(images):g}; expected "
            "[0, 1], or uint8. Rescale them, for example by dividing by 255."
        )
    return images.clip(0, 1, out=images)


def _refuse_colour_last(shape: tuple[int, ...]) -> None:
    least_side = {4: 16, 5: 5}.get(len(shape), math.inf)
    if shape[-1] in (1, 3, 4) and min(shape[-3:-1]) >= least_side:
        raise UsageError(
            f"y has shape {shape}, which looks like colour last, but Sequences takes (sequences, "
            "times, channels, height, width). Give the array to pg.read, which finds its axes."
        )


def _checked_times(times: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    t = _numbers(times, "t")
    if t.shape not in (shape, shape[1:]):
        raise UsageError(f"t has shape {t.shape}; expected {shape[1:]} or {shape}, to match y.")
    t = np.broadcast_to(t, shape).copy()
    missing = np.isnan(t)
    if missing.all(1).any():
        raise UsageError(f"Sequence {missing.all(1).argmax()} is empty: all its times are NaN.")
    holes = (missing[:, :-1] & ~missing[:, 1:]).any(1)
    if holes.any():
        raise UsageError(
            f"t has NaN before a later time in sequence {holes.argmax()}. "
            "NaN in t may only pad the end of a sequence."
        )
    return t
