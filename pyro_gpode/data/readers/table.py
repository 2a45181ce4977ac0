"""A table whose columns have names, but no roles yet."""

from __future__ import annotations

import datetime
from collections import Counter
from dataclasses import dataclass, field

import pandas as pd

from pyro_gpode.data.dates import DATE
from pyro_gpode.data.readers.dosing import FLAGS
from pyro_gpode.data.readers.header import TIME_NAME
from pyro_gpode.errors import UsageError
from pyro_gpode.settings import Reading, names_in

UNNAMED_FIRST = "column1"


@dataclass(frozen=True)
class Table:
    """Named columns, indexed by line number. A column of type `object` holds stripped text."""

    frame: pd.DataFrame
    separator: str = ""
    holes: tuple[int, ...] = ()
    """Lines inside the table that could be rows with every value missing."""
    index: str | None = None
    """The column made from an unnamed index that is the time if no other column is."""
    time_types: dict[str, str] = field(default_factory=dict)
    """For the columns that were turned into text, what `Labels.time_type` would call them."""
    units: dict[str, str] = field(default_factory=dict)
    """From the row under the header, if there is one."""
    row_numbers: pd.Series | None = None
    """A DataFrame's index, if it is not the time."""


def table_from_frame(frame: pd.DataFrame, reading: Reading) -> Table:
    index, fallback = frame.index, None
    if any(index.names):
        # An index that is a column too is read once.
        twice = [
            name
            for name in index.names
            if name in frame and (index.get_level_values(name) == frame[name]).all()
        ]
        frame = frame.drop(columns=twice).reset_index(allow_duplicates=True)
    elif _may_be_time(index):
        is_float_or_date = index.dtype.kind in "fmM" and "time" not in frame
        name = "time" if "time" not in frame else "index time"
        frame = frame.rename_axis(name).reset_index(allow_duplicates=True)
        fallback = None if is_float_or_date else name
    frame = named(frame, [str(name).strip() for name in frame.columns], reading)
    frame, time_types = frame.set_axis(range(1, len(frame) + 1)).infer_objects(), {}
    for name, column in frame.items():
        if isinstance(column.dtype, pd.CategoricalDtype) and column.notna().all():
            frame[name] = column = column.astype(column.dtype.categories.dtype)
        if column.dtype.kind == "O" and not isinstance(column.dtype, pd.PeriodDtype):
            if pd.api.types.infer_dtype(column) == "date":
                time_types[name] = "date"
            frame[name] = pd.Series([as_text(cell) for cell in column], frame.index, object)
    numbers = pd.Series(index, frame.index) if index.dtype.kind in "iu" else None
    return Table(frame, index=fallback, time_types=time_types, row_numbers=numbers)


def as_text(cell: object) -> str:
    if isinstance(cell, datetime.timedelta) and cell >= datetime.timedelta(0):
        minutes, seconds = divmod(cell.total_seconds(), 60)  # Excel's durations pass 24 hours
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"
    return "" if pd.isna(cell) is True else str(cell).strip()


def column_names(header: list[str]) -> list[str]:
    return [name or f"column{place}" for place, name in enumerate(header, 1)]


def named(frame: pd.DataFrame, header: list[str], reading: Reading) -> pd.DataFrame:
    """Columns may share a name if the options leave them out. The first then stands for all."""
    names = column_names(header)
    roles = reading.time, reading.sequence, reading.columns, reading.inputs, reading.doses
    asked = {name.casefold() for option in roles for name in names_in(option, names)}
    ignored = {name.casefold() for name in names_in(reading.ignore, names)}
    for name, count in Counter(names).items():
        has_role = name.casefold() in asked or name.upper() in {"ID", "AMT", *FLAGS}
        may_be_needed = (
            has_role or not reading.columns or (TIME_NAME.fullmatch(name) and not reading.time)
        )
        if count > 1 and may_be_needed and name.casefold() not in ignored:
            raise UsageError(
                f"{count} columns are called {name!r}. Give each its own name, or leave them out "
                f"with --ignore {name}."
            )
    frame = frame.set_axis(names, axis=1)
    return frame.loc[:, ~frame.columns.duplicated()]


def _may_be_time(index: pd.Index) -> bool:
    if index.dtype.kind in "iu":  # not the row numbers, nor what is left of them after a shuffle
        rising = index.is_monotonic_increasing and index.is_unique
        return rising and not index.equals(pd.RangeIndex(len(index)))
    if index.nlevels > 1 or not len(index):
        return False
    return (
        index.dtype.kind in "fmM"
        or isinstance(index, pd.PeriodIndex)
        or bool(DATE.fullmatch(str(index[0])))
    )
