"""Sequences of very unequal lengths, and ways to cut them into parts that are cheap to work on."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pyro_gpode.data.labels import Labels
from pyro_gpode.data.observation import Observation, Vectors
from pyro_gpode.data.sequences import FlatRows, Sequences
from pyro_gpode.errors import MAX_SOLVER_STEPS, UsageError

MOST_PADDING, FEW_CELLS = 8, 1_000_000
"""Padding is put off if it would multiply the rows by more than the first, to over the second."""

LEAST_PIECE = 256
"""Rows. Twice the longest default window."""

LONG_GAP, LEAST_RUN = 100, 16
"""A gap of so many spacings is cut, if the runs of rows between such gaps are usually so long.
Shorter runs show too little motion by themselves."""


class Uneven(Sequences):
    """Vectors whose padded `y`, `t` and `u` are made only when they are asked for."""

    def __init__(self, rows: FlatRows, labels: Labels) -> None:
        self._rows, self.labels = rows, labels

    def __len__(self) -> int:
        return len(self._rows.lengths)

    def __getitem__(self, which: Any) -> Sequences:
        chosen, lengths = np.atleast_1d(np.arange(len(self))[which]), self._rows.lengths
        return stretches(self, chosen, np.zeros_like(chosen), lengths[chosen])

    def __getattr__(self, name: str) -> np.ndarray:
        if name not in ("y", "t", "u"):
            raise AttributeError(name)
        return vars(self).setdefault(name, self._rows.padded(getattr(self._rows, name)))

    @property
    def observation(self) -> Observation:
        return Vectors()

    @property
    def flat(self) -> FlatRows:
        return self._rows

    @cached_property
    def spacing(self) -> float:
        gaps = np.diff(self._rows.t)[self._rows.places[1:] > 0]
        return float(np.median(gaps[gaps > 0])) if (gaps > 0).any() else math.nan

    def require_values(self) -> None:
        rows = self._rows
        if len(empty := np.setdiff1d(np.arange(len(self)), rows.owners[rows.observed])):
            raise UsageError(f"Sequence {self.labels.ids[empty[0]]} is empty: it holds no value.")


def of_rows(rows: FlatRows, labels: Labels) -> Sequences:
    """From checked rows, each sequence's in order of time."""
    cells = len(rows.lengths) * int(rows.lengths.max())
    if rows.y.ndim == 2 and cells > max(FEW_CELLS, MOST_PADDING * len(rows.t)):
        return Uneven(rows, labels)
    return Sequences(rows.padded(rows.y), rows.padded(rows.t), rows.padded(rows.u), labels)


def stretches(
    data: Sequences, owners: np.ndarray, start: np.ndarray, stop: np.ndarray
) -> Sequences:
    """The rows `start:stop` of these sequences, each as a sequence."""
    rows, lengths = data.flat, stop - start
    first = (rows.lengths.cumsum() - rows.lengths)[owners] + start
    index = np.arange(lengths.sum()) + (first - (lengths.cumsum() - lengths)).repeat(lengths)
    labels = replace(data.labels, ids=[data.labels.ids[owner] for owner in owners])
    return of_rows(FlatRows(rows.y[index], rows.t[index], rows.u[index], lengths), labels)


@dataclass(frozen=True)
class Cuts:
    """Where training on windows cuts the sequences, so that its cost follows the number of rows."""

    rows: int | None = None
    gap: float | None = None

    @classmethod
    def from_data(cls, data: Sequences) -> Cuts:
        data.require_values()
        flat, most = data.flat, None
        if isinstance(data, Uneven):
            most = max(LEAST_PIECE, int(np.median(flat.lengths)))
        gaps = np.diff(flat.t)[flat.places[1:] > 0] / data.spacing
        runs = np.diff(np.flatnonzero(cls(None, LONG_GAP * data.spacing)._opens(flat)))
        # A gap that no forecast could cross is more likely a stray time, and is left to be refused.
        has_gaps = len(gaps) and LONG_GAP < gaps.max() < MAX_SOLVER_STEPS / 2
        if has_gaps and np.median([*runs, len(flat.t) - runs.sum()]) >= LEAST_RUN:
            return cls(most, LONG_GAP * data.spacing)
        return cls(most)

    def applied(self, data: Sequences) -> Sequences:
        if self == Cuts():
            return data
        flat = data.flat
        first = np.flatnonzero(self._opens(flat))
        lengths = np.diff(first, append=len(flat.t))
        kept = np.add.reduceat(flat.observed, first) > 0
        start = flat.places[first]
        return stretches(
            _held(data), flat.owners[first][kept], start[kept], (start + lengths)[kept]
        )

    def _opens(self, flat: FlatRows) -> np.ndarray:
        opens = flat.places % (self.rows or len(flat.t)) == 0
        opens[1:] |= np.diff(flat.t) > (self.gap or math.inf)
        return opens


def _held(data: Sequences) -> Sequences:
    """With inputs written in every row, since a piece may hold none of its own."""
    flat = data.flat
    by_sequence = pd.DataFrame(flat.u).groupby(flat.owners).ffill()
    u = by_sequence.groupby(flat.owners).bfill().to_numpy() if flat.u.size else flat.u
    return Uneven(flat._replace(u=u), data.labels)
