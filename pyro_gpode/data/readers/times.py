"""Find a table's time: one column, or a date and a time in several."""

from __future__ import annotations

import re
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd

from pyro_gpode.data import dates
from pyro_gpode.data.arrays import as_times
from pyro_gpode.data.calendar import DAY
from pyro_gpode.data.labels import Labels
from pyro_gpode.data.readers import cells
from pyro_gpode.data.readers.header import TIME_NAME
from pyro_gpode.errors import UsageError
from pyro_gpode.settings import Reading

CLOCK = r"\d+:\d\d(?::\d\d(?:[.,]\d+)?)?"
DATE_PARTS = ("year", "month", "day", "hour", "minute", "second")


def is_time_name(name: str) -> bool:
    """A capital T alone is as often a temperature."""
    return bool(TIME_NAME.fullmatch(name)) and not re.match(r"T\b", name)


def time_parts(frame: pd.DataFrame, free: list[str]) -> list[str]:
    """Columns that are one time together: a date and a clock, or a year, a month and so on."""
    dated = [name for name in free if cells.is_dates(frame[name])]
    clocks = [name for name in dated if _is_clock(frame[name])]
    if len(dated) == 2 and len(clocks) == 1:
        days = next(name for name in dated if name not in clocks)
        if not frame[days].astype(str).str.contains(r"\d:\d\d").any():
            return [days, *clocks]
    by_word, parts = {name.casefold(): name for name in free}, []
    for word in DATE_PARTS:
        if word not in by_word or not cells.is_numeric(frame[by_word[word]]):
            break
        parts.append(by_word[word])
    return parts if len(parts) > 1 else []


def joined(frame: pd.DataFrame, names: list[str]) -> pd.Series:
    words = [name.casefold() for name in names]
    if not set(words) <= set(DATE_PARTS):
        text = frame[names[0]].astype(str).str.cat(frame[names[1:]].astype(str), " ")
        return text.astype(object).rename(names[0])
    parts = {word: cells.numbers(frame[name], ".") for word, name in zip(words, names, strict=True)}
    times = pd.to_datetime(
        pd.DataFrame({"month": 1, "day": 1} | parts, frame.index), errors="coerce"
    )
    dates.refuse(frame[names[0]], times.isna(), f"with {', '.join(names[1:])} is not a date")
    return times.rename(names[0])


def time_column(frame: pd.DataFrame, free: list[str], reading: Reading) -> str | None:
    named = [name for name in free if cells.is_dates(frame[name]) or is_time_name(name)]
    if len(named) > 1:
        raise UsageError(
            f"Any of {', '.join(named)} could be the time. Name one with --time, or give --dt for "
            "evenly spaced rows."
        )
    if named:
        return named[0]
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
    return None


def refuse_rising_columns(frame: pd.DataFrame, free: list[str], reading: Reading) -> None:
    """For a table that seems to have no time."""
    for name in free[:2] if frame.shape[1] > 1 else []:
        if name not in (reading.inputs or []) and cells.is_numeric(frame[name]):
            values = cells.numbers(
                frame[name], reading.decimal or cells.decimal_mark([frame[name]], ";")
            )
            counts_rows = len(values) > 2 and values[0] in (0, 1) and (np.diff(values) == 1).all()
            if np.mean(np.diff(values) > 0) > 0.85 and not counts_rows:
                raise UsageError(
                    f"Column {name} keeps rising, so it may be the time. Give --time {name}, or "
                    "--dt if the rows are evenly spaced."
                )
    warnings.warn(
        "No time column was found, so rows are taken to be 1 apart. --time or --dt says otherwise.",
        stacklevel=1,
    )


def read_times(
    column: pd.Series, mark: str, labels: Labels, reading: Reading
) -> tuple[np.ndarray, Labels, Reading]:
    filled = cells.present(column)
    if len(filled) < len(column):
        line = column.index.difference(filled.index)[0]
        raise UsageError(f"Line {line} has no {column.name}. Give it a time, or delete the row.")
    if column.dtype != object and column.dtype.kind not in "iuf":
        return *as_times(column, labels), reading
    text = column.astype(str).astype(object)
    reading = reading.otherwise(date_format=_compact_format(text))
    compact = text.str.fullmatch(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])").all()
    if cells.is_numeric(column) and not compact and not reading.date_format:
        whole = text.str.fullmatch(r"-?\d+").all()
        labels = replace(labels, time_type="integer" if whole else None)
        return cells.numbers(column, mark), labels, reading
    if not reading.date_format and _is_clock(text):
        why = "could be hours or minutes. Give --date-format %H:%M or %M:%S"
        dates.refuse(text, text.str.count(":") < 2, why)
        lengths = pd.to_timedelta(text.str.replace(",", "."), errors="coerce")
        dates.refuse(text, lengths.isna(), "is not a time")
        return dates.seconds(lengths), labels, reading
    parsed, form = dates.parse(text, reading.date_format)
    labels = replace(labels, dates=True, timezone=dates.zone_of(text.iloc[-1]))
    return dates.seconds(parsed), labels, replace(reading, date_format=form)


def past_midnight(
    column: pd.Series, t: np.ndarray, owner: np.ndarray, form: str | None
) -> np.ndarray:
    """Clock times in file order that fall back by most of a day have gone on to the next."""
    has_no_date = "%" in form and not re.search("%[djbmVUWYy]", form) if form else _is_clock(column)
    changes = pd.Series(t).groupby(owner).diff()
    falls = changes[changes < 0]
    if not has_no_date or np.ptp(t) >= DAY or (falls > -DAY / 2).any():
        return t
    return t + DAY * (changes < 0).groupby(owner).cumsum().to_numpy()


def _is_clock(column: pd.Series) -> bool:
    return column.dtype == object and bool(cells.present(column).str.fullmatch(CLOCK).all())


def _compact_format(text: pd.Series) -> str | None:
    """Six digits that jump at New Year are a year with its month or its week."""
    parts = text.str.extract(r"^((?:19|20)\d\d)(0[1-9]|[1-4]\d|5[0-3])$")
    if parts.isna().any(axis=None) or parts[0].nunique() < 2:
        return None
    return "%Y%m" if parts[1].astype(int).max() <= 12 else "%G%V"
