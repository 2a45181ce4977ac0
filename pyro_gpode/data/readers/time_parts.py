"""A time that is spread over several columns: a date and a clock, or a year, a month and so on."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
import pandas as pd

from pyro_gpode.data import dates
from pyro_gpode.data.readers import cells
from pyro_gpode.data.readers.header import TIME_NAME
from pyro_gpode.errors import UsageError

SPELLINGS = {
    "year": ("yr", "yyyy"),
    "month": ("mo", "mon", "mm"),
    "day": ("dy", "dd"),
    "hour": ("hr", "hh"),
    "minute": ("min", "mn", "mi"),
    "second": ("sec", "ss"),
    "doy": ("dayofyear", "day_of_year", "yday"),
    "week": ("wk",),
    "quarter": ("qtr",),
}
DATE_PARTS = ("year", "month", "day", "hour", "minute", "second")
CLOCK_SECONDS = {"hour": 3600, "minute": 60, "second": 1}
CLOCK_PARTS = tuple(CLOCK_SECONDS)
WITHIN_A_YEAR = {
    "doy": ("{}-{}", "%Y-%j"),
    "week": ("{}-W{}", None),
    "quarter": ("{}Q{}", None),
}
"""How each is written after its year, and the format that reads it."""

CLOCK = r"\d+:\d\d(?::\d\d(?:[.,]\d+)?)?"
MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905


def part_named(name: str) -> str | None:
    word = name.casefold()
    return next((part for part, others in SPELLINGS.items() if word in (part, *others)), None)


def is_clock(column: pd.Series, ending: str = "") -> bool:
    return column.dtype == object and bool(
        cells.present(column).str.fullmatch(CLOCK + ending).all()
    )


def find(frame: pd.DataFrame, free: list[str], keys: list[str]) -> list[str]:
    """Those of the `free` columns that are one time together, if any are."""
    by_part = {part_named(name): name for name in free if _is_part(frame[name])}

    def leading(parts: tuple[str, ...]) -> list[str]:
        count = [part in by_part for part in (*parts, "")].index(False)
        return [by_part[part] for part in parts[:count]]

    dated = [name for name in free if cells.is_dates(frame[name])]
    if not dated:
        orders = (DATE_PARTS, *(("year", part, *CLOCK_PARTS) for part in WITHIN_A_YEAR))
        longest = max((leading(order) for order in (*orders, DATE_PARTS[2:])), key=len)
        return longest if len(longest) > 1 else []
    clocks = [name for name in dated if is_clock(frame[name], r"( ?[AaPp][Mm])?")]
    days = [name for name in dated if not frame[name].astype(str).str.contains(r"\d:\d\d").any()]
    if len(days) != 1 or len(clocks) != len(dated) - 1 or len(clocks) > 1:
        return []
    days_repeat = frame.duplicated([*days, *keys]).any()
    if clocks:  # beside one row a day, a clock may be a measurement, as of the sunrise
        return [*days, *clocks] if days_repeat or TIME_NAME.fullmatch(clocks[0]) else []
    hours = leading(CLOCK_PARTS)
    return [*days, *hours] if days_repeat and hours else []


def joined(frame: pd.DataFrame, names: list[str], form: str | None) -> pd.Series:
    """One column of times from several. A day that is only counted gives a number of days."""
    first, parts = frame[names[0]], _parts(frame, names)
    if not parts:
        return first.astype(str).str.cat(frame[names[1:]].astype(str), " ").astype(object)
    seconds = sum(parts.pop(part, 0) * length for part, length in CLOCK_SECONDS.items())
    clock = pd.to_timedelta(pd.Series(seconds, frame.index), unit="s")
    if parts.keys() == {"day"}:
        return (parts["day"] + clock / pd.Timedelta(days=1)).rename(names[0])
    if not parts and part_named(names[0]):
        return clock.rename(names[0])
    days = _days(first, parts, form)
    wrong = days.isna() | ~clock.between(pd.Timedelta(0), pd.Timedelta(days=1))
    dates.refuse(first, wrong, f"with {', '.join(names[1:])} is not a date")
    return (days + clock).rename(names[0])


def _is_part(column: pd.Series) -> bool:
    return part_named(str(column.name)) is not None and _numbers(column) is not None


def _numbers(column: pd.Series) -> pd.Series | None:
    if cells.is_numeric(column):
        return cells.rough_numbers(column)
    months = column.astype(str).str[:3].str.lower()
    return months.map(MONTHS.index) + 1 if months.isin(MONTHS).all() else None


def _parts(frame: pd.DataFrame, names: list[str]) -> dict[str, pd.Series]:
    """The columns that are numbers, by their part. One with no known name is the next part."""
    parts: dict[str, pd.Series] = {}
    first = frame[names[0]]
    has_date = _numbers(first) is None or dates.compact_format(first.astype(str)) is not None
    following = "hour" if has_date else "year"
    for name in names[has_date:]:
        if (values := _numbers(frame[name])) is None:
            return {}
        part = part_named(name) or following
        if part == "hour" and values.max() > 24:  # as in 0930
            parts["hour"], parts["minute"] = values // 100, values % 100
        elif part in parts or not part:
            raise UsageError(
                f"--time cannot tell which part of a date {name} is. Call the columns "
                f"{', '.join(SPELLINGS)}, or join them into one."
            )
        else:
            parts[part] = values
        following = dict(pairwise(DATE_PARTS)).get(part, "")
    return parts


def _days(first: pd.Series, parts: dict[str, pd.Series], form: str | None) -> pd.Series:
    if not parts and first.dtype.kind == "M":
        return first
    text = first.astype(str).astype(object)
    if "year" in parts and (within := parts.keys() & WITHIN_A_YEAR.keys()):
        pattern, form = WITHIN_A_YEAR[part := within.pop()]
        pairs = np.nan_to_num([parts["year"], parts[part]]).astype(int).T
        text = pd.Series([pattern.format(*pair) for pair in pairs], first.index, object, first.name)
    elif parts:
        known = pd.DataFrame({"year": np.nan, "month": 1, "day": 1} | parts, first.index)
        return pd.to_datetime(known.filter(DATE_PARTS), errors="coerce")
    return dates.parse(text, form or dates.compact_format(text))[0].dt.tz_localize(None)
