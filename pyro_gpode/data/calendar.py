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
    local = dates.tz_localize(None).unique()
    months, days = round(spacing / MONTH), round(spacing / DAY)
    end = until.tz_localize(None)
    if months and abs(spacing / MONTH - months) < 0.15:
        later = _months(local, months, end)
    elif 12 < days < 18 and (
        set(local.day) in ({1, 15}, {1, 16}) or _is_on(local, offsets.SemiMonthEnd())
    ):
        later = _regular(local, _half_months(local), end)
    elif days and abs(spacing / DAY - days) < 0.05 and len(set(local.time)) == 1:
        later = _regular(local, offsets.Day(days), end)
    else:
        later = None
    if later is None:
        step = pd.Timedelta(seconds=spacing).round("us")
        later = pd.date_range(dates[-1], until, freq=max(step, pd.Timedelta(microseconds=1)))[1:]
    elif dates.tz is not None:
        summer = np.ones(len(later), bool)
        later = later.tz_localize(dates.tz, ambiguous=summer, nonexistent="shift_forward")
    return later[_is_working_time(later.tz_localize(None), local, spacing)]


def _months(local: pd.DatetimeIndex, months: int, end: pd.Timestamp) -> pd.DatetimeIndex:
    last, day = local[-1], int(local.day.max())
    if not (local.day == np.minimum(day, local.days_in_month)).all() or local.is_month_end.all():
        for anchored in (
            offsets.MonthEnd(months),
            offsets.BusinessMonthEnd(months),
            offsets.BusinessMonthBegin(months),
            offsets.LastWeekOfMonth(months, weekday=last.weekday()),
            offsets.WeekOfMonth(months, week=min((last.day - 1) // 7, 3), weekday=last.weekday()),
        ):
            if _is_on(local, anchored):
                return _regular(local, anchored, end)
        if len(set(np.diff(local))) == 1:  # such as every 28 or 30 days
            return _regular(local, local[-1] - local[-2], end)
        day = int(np.median(local.day))
    count = (end.year - last.year) * 12 + end.month - last.month
    later = [last + pd.DateOffset(months=k, day=day) for k in range(months, count + 1, months)]
    return pd.DatetimeIndex([date for date in later if date <= end])


def _half_months(local: pd.DatetimeIndex) -> offsets.BaseOffset:
    if 1 in local.day:
        return offsets.SemiMonthBegin(day_of_month=int(local.day.max()))
    return offsets.SemiMonthEnd()


def _is_on(local: pd.DatetimeIndex, offset: offsets.BaseOffset) -> bool:
    return all(map(offset.is_on_offset, local))


def _regular(
    local: pd.DatetimeIndex, step: offsets.BaseOffset, end: pd.Timestamp
) -> pd.DatetimeIndex:
    return pd.date_range(local[-1], end, freq=step)[1:]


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
