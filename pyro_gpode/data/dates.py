"""Dates in text, and periods, by pandas. What could mean two things is refused."""

from __future__ import annotations

import datetime
import re
import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from pyro_gpode.errors import UsageError

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
QUARTER = re.compile(
    r"(?P<year>\d{4})[- ]?Q(?P<quarter>[1-4])|Q(?P<first>[1-4])[- ]?(?P<last>\d{4})", re.I
)
WEEK = re.compile(r"(\d{4})-?W(\d\d?)", re.I)
DATE = re.compile(
    rf"(?:\d{{1,4}}([-/.])\d\d?\1\d{{1,4}}|\d{{4}}[-/]\d\d?$|\d+:\d\d|"
    rf"\d\d?[-/]\d{{4}}$|\d{{4}}[- ]{_MONTH}|\d{{4}}[- ]?[QWM]\d|Q[1-4][- ]?\d{{4}}|"
    rf"(?:\w+,? )?(?:\d\d?[- ])?{_MONTH}\.?[- ]\d)"
    r"(?:[^,;|\t]|, |,\d+(?![.,\d]))*",  # the rest, unless it runs on into other cells
    re.I,
)
_SHORT_DAYS = [
    mark.join(order)
    for mark in "/.-"
    for order in (("%d", "%m", "%y"), ("%m", "%d", "%y"), ("%y", "%m", "%d"))
]
_DAYS = [
    *_SHORT_DAYS,
    *(day.replace("%y", "%Y") for day in _SHORT_DAYS),
    *("%d-%b-%y", "%d %b %y", "%d-%b-%Y", "%d %b %Y", "%b %d, %Y", "%B %d, %Y", "%d %B %Y"),
]
_CLOCKS = ["%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%H:%M:%S,%f", "%I:%M %p", "%I:%M:%S %p", "%I %p"]
SPREADSHEET_FORMATS = [
    *("%m/%Y", "%m-%Y", "%YM%m", "%b-%y", "%b %y", "%b-%Y", "%b %Y", "%B %Y", "%Y %b", "%Y-%b"),
    *("%b-%d", "%b %d", "%I:%M %p", "%I:%M:%S %p"),
    *_DAYS,
    *(
        f"{day} {clock}{offset}"
        for day in _DAYS
        for clock in _CLOCKS
        for offset in ("", "%z", " %z")
    ),
]
"""Those that pandas does not guess: months alone, two-digit years, and 12-hour clocks."""

COMPACT_FORMATS = {
    6: ("%Y%m", "%G%V", "%y%m%d", "%H%M%S"),
    7: ("%Y%j",),
    8: ("%Y%m%d",),
    10: ("%Y%m%d%H",),
    12: ("%Y%m%d%H%M",),
    14: ("%Y%m%d%H%M%S",),
}
"""By their number of digits."""


def seconds(times: pd.Series) -> np.ndarray:
    """Dates since 1970 in UTC, periods by their start, and durations; NaN where missing."""
    if isinstance(times.dtype, pd.PeriodDtype):
        times = times.dt.start_time
    if times.dtype.kind != "m":
        times = pd.to_datetime(times, utc=True) - pd.Timestamp(0, unit="s", tz="UTC")
    return (times / pd.Timedelta(seconds=1)).to_numpy(float, na_value=np.nan)


def parse(cells: pd.Series, given: str | None) -> tuple[pd.Series, str | None]:
    """Text as dates in UTC, and the format that it took if that is not ISO 8601."""
    if cells.str.fullmatch(QUARTER).all():
        parts = cells.str.extract(QUARTER)
        text = parts["year"].fillna(parts["last"]) + "Q" + parts["quarter"].fillna(parts["first"])
        return pd.to_datetime(text.astype("period[Q]").dt.start_time, utc=True), None
    if not given and cells.str.fullmatch(WEEK).all():
        cells = cells.str.upper().str.replace(WEEK.pattern, r"\1-W\2", regex=True)
        return parse(cells, "%G-W%V")[0], None
    week_span = r"^(\d{4}-\d\d-\d\d)/\d{4}-\d\d-\d\d$"
    cells = cells.str.replace(week_span, r"\1", regex=True)
    for form in [given, "ISO8601"] if given else ["ISO8601"]:
        if (dates := _by_format(cells, form)).notna().all():
            return _in_one_span(dates, form), given
    forms = [given, "ISO8601"] if given else ["ISO8601", *_possible_formats(cells)]
    readings = {form: _by_format(cells, form) for form in forms}
    fullest = min(readings.values(), key=lambda dates: dates.isna().sum())
    refuse(
        cells, fullest.isna(), "is not a date like the others. Correct it, or give --date-format"
    )
    whole = {form: _in_one_span(d, form) for form, d in readings.items() if d.notna().all()}
    (best, dates), *rivals = _plausible(whole).items()
    options = " or ".join(f"'{form}'" for form in (best, *dict(rivals)))
    for _, other in rivals:
        refuse(
            cells, other != dates, f"could be read in several ways. Give --date-format {options}"
        )
    if "%y" in best and dates.min().year > datetime.date.today().year:
        raise UsageError(
            f"Column {cells.name} has two-digit years that would all lie in the future. Give "
            f"--date-format '{best}' if they do, or write them in full."
        )
    return dates, best


def compact_format(digits: pd.Series) -> str | None:
    """The format of whole numbers that are dates, such as 202101310030, or None for numbers."""
    length = len(digits.iloc[0])
    if length not in COMPACT_FORMATS or not digits.str.fullmatch(rf"\d{{{length}}}").all():
        return None
    digits = digits.drop_duplicates()
    for form in COMPACT_FORMATS[length]:
        dates = _by_format(digits, form)
        if dates.isna().any() or not dates.dt.year.between(1800, 2099).all():
            continue
        # Short numbers are dates by chance too. True dates jump as numbers, where a unit is full.
        as_dates, as_numbers = (_unevenness(v) for v in (seconds(dates), digits.astype(float)))
        if length >= 8 or as_dates < as_numbers / 1.5:
            return form
    return None


def parse_one(text: str, form: str | None) -> pd.Timestamp:
    """One date, with its day and month in the order of the format `form` if they are in doubt."""
    if WEEK.fullmatch(text) or QUARTER.fullmatch(text):
        return parse(pd.Series([text], dtype=object), None)[0].iloc[0].tz_localize(None)
    if form and pd.notna(date := _by_format(pd.Series([text], dtype=object), form).iloc[0]):
        return pd.to_datetime(text, format=form) if "%z" in form else date.tz_localize(None)
    with warnings.catch_warnings(action="ignore"):
        month_first, day_first = (pd.to_datetime(text, dayfirst=first) for first in (False, True))
    if month_first == day_first or re.match(r"\d{4}", text):
        return month_first
    if form and re.search("%d.*%m|%m.*%d", form) and not form.startswith("%Y"):
        return day_first if form.index("%d") < form.index("%m") else month_first
    raise UsageError(f"{text!r} could have the day or the month first. Write it as 2031-05-17.")


def refuse(column: pd.Series, bad: pd.Series, why: str) -> None:
    if bad.any():
        line = bad.idxmax()
        raise UsageError(f"Line {line}, column {column.name}: {str(column[line])!r} {why}.")


def _possible_formats(cells: pd.Series) -> list[str]:
    """Those that fit the first or the last cell."""
    forms = set()
    with warnings.catch_warnings(action="ignore"):
        for cell in cells.iloc[[0, -1]]:
            forms |= {guess_datetime_format(cell, dayfirst=first) for first in (False, True)}
            for form in SPREADSHEET_FORMATS:
                if form.count(":") <= cell.count(":") <= form.count(":") + form.count("%z"):
                    with suppress(ValueError):
                        datetime.datetime.strptime(cell, form)
                        forms.add(form)
    return sorted(form for form in forms if form and not re.match(r"%Y.?%d", form))


def _plausible(readings: dict[str, pd.Series]) -> dict[str, pd.Series]:
    """A rare format counts beside a usual one only where the dates speak for it."""
    spans = {form: dates.max() - dates.min() for form, dates in readings.items()}
    kept = {}
    for form, dates in readings.items():
        if form.startswith("%y"):  # read the wrong way round, days turn into years
            is_plausible = spans[form] == min(spans.values())
        elif form in ("%b-%d", "%b %d"):
            is_plausible = dates.is_monotonic_increasing or dates.is_monotonic_decreasing
        else:
            is_plausible = True
        if is_plausible:
            kept[form] = dates
    return kept or readings


def _unevenness(times: Any) -> float:
    gaps = np.diff(np.unique(times))
    return float(gaps.max() / gaps.min()) if len(gaps) else 1.0


def _by_format(cells: pd.Series, form: str) -> pd.Series:
    if re.search("%[VUW]", form) and not re.search("%[uwaA]", form):
        cells, form = cells + " 1", form + " %u"  # a week stands for its Monday
    try:
        return pd.to_datetime(cells, format=form, errors="coerce", utc=True)
    except (ValueError, re.error) as error:
        raise UsageError(f"--date-format is {form!r}: {error}.") from None


def _in_one_span(dates: pd.Series, form: str) -> pd.Series:
    """Two-digit years are read as 1969 to 2068, which tears a record that holds 68 and 69."""
    if "%y" not in form:
        return dates
    years = np.unique(dates.dt.year)
    gaps = np.diff(years, append=years[0] + 100)
    if gaps[-1] < gaps.max():  # the record begins after its widest gap, a century earlier
        early = dates.dt.year > years[gaps.argmax()]
        dates = dates.where(~early, dates - pd.DateOffset(years=100))
    return dates
