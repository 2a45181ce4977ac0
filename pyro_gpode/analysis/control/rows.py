"""The rows of one running sequence, and what was expected of them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pyro_gpode.data.labels import Labels
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError

Array = np.ndarray


class Rows(NamedTuple):
    """In the user's units. A value may be missing, and an input may not."""

    t: Array
    y: Array
    u: Array

    @classmethod
    def empty(cls, t: Array, u: Array, event: tuple[int, ...]) -> Rows:
        return cls(t, np.full((len(t), *event), np.nan), u)

    def part(self, rows: slice | Array) -> Rows:
        return Rows(self.t[rows], self.y[rows], self.u[rows])

    def then(self, later: Rows) -> Rows:
        return Rows(*(np.concatenate(parts) for parts in zip(self, later, strict=True)))

    def sequence(self, labels: Labels) -> Sequences:
        # It has a name that no training sequence has, and so is taken for a new one.
        labels = replace(labels, ids=["live"], sequence=None, keys={}, key_types={})
        return Sequences(self.y[None], self.t, self.u[None], labels)


class Expected(NamedTuple):
    """Of each row, from the rows before it alone. All are `(row, *event)`."""

    mean: Array
    std: Array
    z: Array


def by_name(given: Any, names: list[str], kind: str, otherwise: Array) -> Array:
    """One row from a dict. What it leaves out, or gives as None or NaN, is as `otherwise`."""
    row = otherwise.copy()
    if given is None:
        return row
    if not isinstance(given, Mapping | pd.Series):
        raise UsageError(f"Give the {kind}s as a dict by name, of: {', '.join(names) or 'none'}.")
    for name, value in given.items():
        if name not in names:
            raise UsageError(f"The run has no {kind} {name!r}, only: {', '.join(names) or 'none'}.")
        try:
            number = math.nan if value is None or value is pd.NA else float(value)
        except (TypeError, ValueError):
            number = math.inf
        if math.isinf(number):
            raise UsageError(f"{name} is {value!r}; expected a number, or None if it is missing.")
        if not math.isnan(number):
            row[names.index(name)] = number
    return row
