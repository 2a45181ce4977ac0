"""Find a table's time, and read it as numbers."""

from __future__ import annotations

import re
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd

from pyro_gpode.data import dates, zones
from pyro_gpode.data.arrays import as_times
from pyro_gpode.data.calendar import DAY
from pyro_gpode.data.labels import Labels
from pyro_gpode.data.readers import cells, time_parts
from pyro_gpode.data.readers.header import TIME_NAME, TIME_UNIT
from pyro_gpode.data.readers.table import UNNAMED_FIRST, Table
from pyro_gpode.data.readers.time_parts import is_clock
from pyro_gpode.errors import UsageError
from pyro_gpode.settings import Reading

COUNTER_NAME = re.compile(
    r"(index|idx|frame|step|sample|record|cycle)([ _.]?(no|number|nr))?", re.I
)
YEARS = (1500, 2200)

MOSTLY = 0.85
"""A column runs one way if this share of its changes do."""


def is_time_name(name: str) -> bool:
    """A capital T alone is as often a temperature."""
    return bool(TIME_NAME.fullmatch(name)) and not re.match(r"T\b", name)


def runs_one_way(values: np.ndarray, owner: np.ndarray) -> bool:
    """Whether the values rise, or fall, within each sequence."""
    changes = pd.Series(values).groupby(owner).diff().dropna()
    rising = changes[changes != 0] > 0
    return bool(len(rising) and max(rising.mean(), 1 - rising.mean()) >= MOSTLY)


def time_columns(table: Table, owner: np.ndarray, reading: Reading) -> list[str]:
    """The column of times, the columns that are one time together, or none."""
    frame, names = table.frame, reading.time
    keys, inputs = reading.sequence or [], reading.inputs or []
    taken = [table.index, *keys, *(reading.columns or []), *(reading.doses or [])]
    free = [name for name in frame if name not in taken]
    parts = time_parts.find(frame, [name for name in free if name not in inputs], keys)
    if parts and names == parts[:1] and frame.duplicated([*names, *keys]).any():
        return parts  # the date alone does not tell the rows apart
    if names:
        return names
    found = parts or _likely_times(table, free, owner)
    if reading.dt:
        if unused := [name for name in found if name not in inputs]:
            raise UsageError(
                f"--dt is for tables with no time, but this one has {', '.join(unused)}. Leave "
                f"--dt out, or give --ignore {','.join(unused)}."
            )
        return []
    if len(found) > 1 and not parts:
        raise UsageError(f"Any of {', '.join(found)} could be the time. Name one with --time.")
    if found:
        return found
    _refuse_possible_times(table, [name for name in free if name not in inputs], owner)
    if table.index:
        return [table.index]
    warnings.warn(
        "No time column was found, so rows are taken to be 1 apart. --time or --dt says otherwise.",
        stacklevel=1,
    )
    return []


def _likely_times(table: Table, free: list[str], owner: np.ndarray) -> list[str]:
    """Dates, and the columns that both are called a time and behave like one."""
    frame = table.frame
    dated = [name for name in free if cells.is_dates(frame[name])]
    named = [name for name in free if name not in dated and _is_called_time(table, name)]
    if dated:  # a year or a week beside a date only repeats a part of it
        named = [name for name in named if not time_parts.part_named(name)]
    return dated + [name for name in named if _behaves_like_time(frame, name, owner)]


def _is_called_time(table: Table, name: str) -> bool:
    return is_time_name(name) or bool(TIME_UNIT.fullmatch(table.units.get(name, "")))


def _behaves_like_time(frame: pd.DataFrame, name: str, owner: np.ndarray) -> bool:
    values = cells.rough_numbers(frame[name])
    if not cells.is_numeric(frame[name]):
        return name.casefold() in ("t", "time", "date", "datetime", "timestamp")
    if values.nunique() <= 1:
        return len(frame) == len(set(owner)) or frame.shape[1] == 2
    if len(frame) == len(set(owner)) or runs_one_way(values.to_numpy(), owner):
        return True
    counts = values.value_counts().sort_index()
    gaps = np.diff(counts.index)
    if counts.nunique() == 1 and (counts.iloc[0] > 1 or np.allclose(gaps, gaps[0], rtol=0.05)):
        return True  # a shuffled grid, or the same times for several series
    changes = values.diff()
    if (changes < 0).mean() < 0.5 and (values[changes < 0] == values.min()).mean() >= MOSTLY:
        return True  # several series, each from the same start
    return _smooths(frame.drop(columns=name), values.to_numpy(), owner)


def _smooths(others: pd.DataFrame, values: np.ndarray, owner: np.ndarray) -> bool:
    """Whether the rows are shuffled: in the order of these values, the other columns jump less."""
    numbers = others.apply(cells.rough_numbers)
    before = numbers.groupby(owner).diff().abs().mean()
    order = np.lexsort([values, owner])
    after = numbers.iloc[order].groupby(owner[order]).diff().abs().mean()
    is_noise = before > 0.8 * numbers.std()  # for independent values the factor is 1.13
    return bool((is_noise & (after < 0.7 * before)).any())


def _refuse_possible_times(table: Table, free: list[str], owner: np.ndarray) -> None:
    """For a table in which no column is clearly the time."""
    frame = table.frame
    across = [
        name
        for name in free
        if re.fullmatch(r"[Xx]?(1[6-9]|20)\d\d", name) or dates.DATE.fullmatch(name)
    ]
    if len(across) > 2:
        raise UsageError(
            f"The header holds times, from {across[0]} to {across[-1]}, but time has to run down "
            "the rows. Transpose the table, or melt it and give --sequence."
        )
    otherwise = "--dt if the rows are evenly spaced"
    if table.index:
        otherwise = f"--time '{table.index}' for the index"
    numeric = [name for name in free if cells.is_numeric(frame[name])]
    rising = [name for name in numeric if frame.shape[1] > 1 and _may_be_time(table, name, numeric)]
    # An unnamed first column is more often what is left of the row numbers.
    for name in sorted(rising, key=lambda name: name == UNNAMED_FIRST):
        raise UsageError(
            f"Column {name} keeps rising, so it may be the time. Give --time {name}, or "
            f"{otherwise}."
        )
    for name in numeric:
        if is_time_name(name) and frame[name].nunique() > 1:
            raise UsageError(
                f"Column {name} is called a time, but does not rise. Give --time {name} to sort "
                f"the rows by it, or {otherwise}."
            )


def _may_be_time(table: Table, name: str, numeric: list[str]) -> bool:
    """A column that keeps rising, and does not merely count the rows."""
    values = cells.rough_numbers(table.frame[name]).to_numpy()
    steps = np.diff(values)
    if len(steps) < 2 or not np.mean(steps > 0) > MOSTLY:
        return False
    if table.index:
        index = cells.rough_numbers(table.frame[table.index])
        if index.isna().any():
            return False  # the index holds dates
        if index.between(*YEARS).all():  # and not row numbers, if the column is no clock
            return bool(np.allclose(steps / np.diff(index), steps[0] / np.diff(index)[0]))
        return True
    if values[0] in (0, 1) and (steps == 1).all():
        return False
    return name in numeric[:2] or bool((steps > 0).all() or COUNTER_NAME.fullmatch(name))


def read_times(
    column: pd.Series, mark: str, owner: np.ndarray, labels: Labels, reading: Reading
) -> tuple[np.ndarray, Labels, Reading]:
    """The times as numbers, with the labels and options that record how they were written."""
    filled = cells.present(column)
    if len(filled) < len(column):
        line = column.index.difference(filled.index)[0]
        raise UsageError(f"Line {line} has no {column.name}. Give it a time, or delete the row.")
    if column.dtype != object and column.dtype.kind not in "iuf":
        t, labels = as_times(column, labels)
    else:
        t, labels, reading = _parsed(column, mark, labels, reading)
        t = _unwrapped(column, t, owner, reading)
    if labels.dates and reading.timezone and not labels.timezone:
        t, labels = (
            zones.localized(t, owner, reading.timezone),
            replace(labels, timezone=reading.timezone),
        )
    return t, labels, reading


def _parsed(
    column: pd.Series, mark: str, labels: Labels, reading: Reading
) -> tuple[np.ndarray, Labels, Reading]:
    text = column.astype(str).astype(object)
    digits = text.str.removesuffix(".0").astype(object)
    if not reading.date_format and (compact := dates.compact_format(digits)):
        reading = reading.given(date_format=compact)
    if cells.is_numeric(column) and not cells.is_dates(text):
        if not reading.date_format:
            whole = text.str.fullmatch(r"-?\d+").all()
            labels = replace(labels, time_type="integer" if whole else None)
            return cells.numbers(column, mark), labels, reading
        text = digits
    if not reading.date_format and is_clock(text):
        why = "could be hours or minutes. Give --date-format %H:%M or %M:%S"
        dates.refuse(text, text.str.count(":") < 2, why)
        lengths = pd.to_timedelta(text.str.replace(",", "."), errors="coerce")
        dates.refuse(text, lengths.isna(), "is not a time")
        return dates.seconds(lengths), labels, reading
    parsed, form = dates.parse(text, reading.date_format)
    zone = zones.zone_of_text(text, parsed)
    labels = replace(labels, dates=True, timezone=zone and (reading.timezone or zone))
    return dates.seconds(parsed), labels, replace(reading, date_format=form)


def _unwrapped(column: pd.Series, t: np.ndarray, owner: np.ndarray, reading: Reading) -> np.ndarray:
    """Clock times with no date go round at midnight, and on a 12-hour clock at one o'clock."""
    form = reading.date_format
    has_no_date = "%" in form and not re.search("%[djbBmVUWYy]", form) if form else is_clock(column)
    if not has_no_date or np.ptp(t) >= DAY or reading.repeats:
        return t
    changes = pd.Series(t).groupby(owner).diff()
    forward = 1 if (changes > 0).sum() >= (changes < 0).sum() else -1
    changes *= forward
    falls = changes < 0
    if not falls.any() or (falls.sum() > 1 and falls.mean() > 1 / 3):  # in order, or shuffled
        return t
    hours = t % DAY / 3600
    on_twelve_hour_clock = ((hours >= 1) & (hours < 13)).all()
    if on_twelve_hour_clock and (changes[falls] + DAY / 2).max() <= 2 * changes.max():
        period = DAY / 2
    elif (changes[falls] <= -DAY / 2).all():
        period = DAY
    else:
        why = (
            "is earlier than the clock time before it. Add the dates, or give --repeats pool to "
            "sort the rows, or --repeats split to start a new sequence there"
        )
        dates.refuse(column, falls.set_axis(column.index), why)
    turns = forward * falls.groupby(owner).cumsum()
    return t + period * (turns - turns.groupby(owner).transform("min")).to_numpy()
