"""Dates in text, periods and zones, by pandas. What could mean two things is refused."""

from __future__ import annotations

import datetime
import re
import warnings
import zoneinfo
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
    rf"\d{{4}}[- ]?[QW]\d|Q[1-4][- ]?\d{{4}}|"
    rf"(?:\w+,? )?(?:\d\d?[- ])?{_MONTH}\.?[- ]\d).*",
    re.I,
)
_OFFSET = re.compile(r":\d\d(\.\d+)? ?(Z|UTC|[-+]\d\d(:?\d\d)?)$")


def seconds(times: pd.Series) -> np.ndarray:
    """Dates since 1970 in UTC, periods by their start, and durations; NaN where missing."""
    if isinstance(times.dtype, pd.PeriodDtype):
        times = times.dt.start_time
    if times.dtype.kind != "m":
        times = pd.to_datetime(times, utc=True) - pd.Timestamp(0, unit="s", tz="UTC")
    return (times / pd.Timedelta(seconds=1)).to_numpy(float, na_value=np.nan)


def zone_of(last: Any) -> str | None:
    """A name for the zone of the last date, or text of one, that pandas reads back."""
    if isinstance(last, str):
        last = pd.to_datetime(last, errors="coerce") if _OFFSET.search(last) else None
    if (zone := getattr(last, "tzinfo", None)) is None:
        return None
    # zoneinfo and pytz print their key, and dateutil the path of its file.
    for name in (str(zone), str(zone).rpartition("zoneinfo/")[2].rstrip("')"), str(zone)[8:-2]):
        if not isinstance(zone, datetime.timezone) and name in zoneinfo.available_timezones():
            return name
    return str(datetime.timezone(last.utcoffset()))


def parse(cells: pd.Series, given: str | None) -> tuple[pd.Series, str | None]:
    """Text as dates in UTC, and the format that it took if that is not ISO 8601."""
    if cells.str.fullmatch(QUARTER).all():
        parts = cells.str.extract(QUARTER)
        text = parts["year"].fillna(parts["last"]) + "Q" + parts["quarter"].fillna(parts["first"])
        return pd.to_datetime(text.astype("period[Q]").dt.start_time, utc=True), None
    if not given and cells.str.fullmatch(WEEK).all():
        cells = cells.str.upper().str.replace(WEEK.pattern, r"\1-W\2", regex=True)
        return parse(cells, "%G-W%V")[0], None
    cells = cells.str.replace(
        r"^(\d{4}-\d\d-\d\d)/\d{4}-\d\d-\d\d$", r"\1", regex=True
    )  # a week's span
    readings = {}
    for form in [given, "ISO8601"] if given else ["ISO8601", *_guesses(cells), "%b-%Y", "%b %Y"]:
        readings[form] = _by_format(cells, form)
        if form in (given, "ISO8601") and readings[form].notna().all():
            return _in_one_span(readings[form], form), given
    best = min(readings, key=lambda form: readings[form].isna().sum())
    refuse(
        cells,
        readings[best].isna(),
        "is not a date like the others. Correct it, or give --date-format",
    )
    for form, other in readings.items():
        if other.notna().all():
            why = f"could have the day or the month first. Give --date-format '{best}' or '{form}'"
            refuse(cells, other != readings[best], why)
    return _in_one_span(readings[best], best), best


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


def _guesses(cells: pd.Series) -> list[str]:
    with warnings.catch_warnings(action="ignore"):
        ends = cells.iloc[[0, -1]]
        guesses = {
            guess_datetime_format(c, dayfirst=first) for c in ends for first in (False, True)
        }
    # pandas does not guess two-digit years.
    if short := re.fullmatch(r"\d\d?([-/.])\d\d?\1\d\d( \d\d?:\d\d(:\d\d)?)?", cells.iloc[0]):
        clock = " %H:%M:%S" if short[3] else " %H:%M" if short[2] else ""
        guesses |= {
            short[1].join(order) + clock for order in (("%d", "%m", "%y"), ("%m", "%d", "%y"))
        }
    return sorted(guess for guess in guesses if guess and not re.match(r"%Y.?%d", guess))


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
    if dates.min().year > datetime.date.today().year:
        warnings.warn(
            f"The two-digit years are read as {dates.min().year} and later. If they are a century "
            "earlier, write them in full.",
            stacklevel=1,
        )
    return dates
