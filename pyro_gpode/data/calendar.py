"""The times that would come next, by the data's own calendar."""

from __future__ import annotations

import numpy as np
import pandas as pd
from pandas.tseries import offsets

DAY = 86_400.0
MONTH = 365.25 * DAY / 12

MOST_DECIMALS = 12

WEEKS_TO_TELL, DAYS_TO_TELL = 2, 3
"""A weekday, or a time of day, that so long a record never has is taken to be left out."""


def following_numbers(t: np.ndarray, spacing: float, count: int) -> np.ndarray:
    """Rounded as the data is, or made as it was, so that they equal the user's own next times."""
    steps = np.arange(1, count + 1)
    for decimals in range(MOST_DECIMALS):
        if (t.round(decimals) == t).all() and np.isclose(
            round(spacing, decimals), spacing, 1e-6, 0
        ):
            return (t[-1] + round(spacing, decimals) * steps).round(decimals)
    if len(t) > 1 and (t[0] + (t[1] - t[0]) * np.arange(len(t)) == t).all():
        return t[0] + (t[1] - t[0]) * (len(t) - 1 + steps)
    return t[-1] + spacing * steps


def following_dates(
    dates: pd.DatetimeIndex, spacing: float, until: pd.Timestamp
) -> pd.DatetimeIndex:
    """`spacing` is in seconds. Whole days and months go by the local clock."""
    local, end = dates.tz_localize(None).unique(), until.tz_localize(None)
    months = round(spacing / MONTH) if abs(spacing / MONTH - round(spacing / MONTH)) < 0.15 else 0
    if (frequency := _frequency(local, spacing, months)) is not None:
        later = pd.date_range(local[-1], end, freq=frequency)[1:]
    elif months:  # pandas has no frequency for the 15th of each month, or the 30th
        day = int(np.median(local.day[~local.is_month_end]))
        steps = range(months, (end - local[-1]).days // 28 + months + 1, months)
        later = pd.DatetimeIndex([local[-1] + pd.DateOffset(months=k, day=day) for k in steps])
        later = later[later <= end]
    else:
        step = max(pd.Timedelta(seconds=spacing).round("us"), pd.Timedelta(microseconds=1))
        later = pd.date_range(dates[-1], until, freq=step)[1:]
    if later.tz is None and dates.tz is not None:
        summer = np.ones(len(later), bool)
        later = later.tz_localize(dates.tz, ambiguous=summer, nonexistent="shift_forward")
    return later[_is_working_time(later.tz_localize(None), local, spacing)]


def _frequency(local: pd.DatetimeIndex, spacing: float, months: int) -> offsets.BaseOffset | None:
    """The first of pandas' frequencies near this spacing that all the dates lie on.

    `pd.infer_freq` would give up at the first missing row, and knows no half months.
    """
    last, days, candidates = local[-1], round(spacing / DAY), []
    if months and local.day.nunique() == 1 and not local.is_month_end.all():
        return None
    if months:
        candidates += [
            offsets.MonthEnd(months),
            offsets.BusinessMonthEnd(months),
            offsets.BusinessMonthBegin(months),
            offsets.LastWeekOfMonth(months, weekday=last.weekday()),
            offsets.WeekOfMonth(months, week=min((last.day - 1) // 7, 3), weekday=last.weekday()),
        ]
    elif 12 < days < 18:
        candidates += [
            offsets.SemiMonthEnd(),
            *(offsets.SemiMonthBegin(day_of_month=day) for day in (15, 16)),
        ]
    for frequency in candidates:
        if all(map(frequency.is_on_offset, local)):
            return frequency
    are_whole_days = days and abs(spacing / DAY - days) < 0.05 and len(set(local.time)) == 1
    return (
        offsets.Day(days)
        if are_whole_days and (not months or len(set(np.diff(local))) == 1)
        else None
    )


def _is_working_time(
    later: pd.DatetimeIndex, local: pd.DatetimeIndex, spacing: float
) -> np.ndarray:
    """False on the weekdays, and at the hours of night, that the data always leaves out."""
    span, kept = (local[-1] - local[0]).total_seconds(), np.ones(len(later), bool)
    if spacing < 1.05 * DAY and span >= WEEKS_TO_TELL * 7 * DAY - 3 * DAY:
        kept &= later.day_of_week.isin(local.day_of_week)
    if spacing < DAY / 2 and span >= DAYS_TO_TELL * DAY:
        known, asked = ((part - part.normalize()).total_seconds() for part in (local, later))
        if DAY - (known.max() - known.min()) > 2.5 * spacing:
            kept &= (known.min() <= asked) & (asked <= known.max())
    return kept
