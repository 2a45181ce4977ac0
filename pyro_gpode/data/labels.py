"""The user's names for things, and the user's way of writing times."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.offsets import DateOffset, MonthEnd

from pyro_gpode.errors import UsageError

_MONTH = 365.25 * 86400 / 12


@dataclass(frozen=True)
class Labels:
    """The user's names for things. With `dates`, times are seconds since 1970 in UTC."""

    channels: list[str] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    time: str = "t"
    sequence: str | None = None
    ids: list[str] = field(default_factory=list)
    dates: bool = False
    timezone: str | None = None
    left_out: dict[str, str] = field(default_factory=dict)
    reading: dict[str, Any] = field(default_factory=dict)
    """The options of `read` that make another file come out the same way."""

    def shown(self, t: np.ndarray) -> Any:
        """A vector of times as the user wrote them: numbers or dates."""
        if not self.dates:
            return t
        dates = pd.to_datetime(np.round(t * 1e6), unit="us")
        return dates.tz_localize("UTC").tz_convert(self.timezone) if self.timezone else dates

    def instant(self, value: Any, option: str) -> float:
        """One time given by the user, as a number."""
        try:
            if not self.dates:
                return float(value)
            date = pd.Timestamp(str(value))
            return float(
                (date if date.tz else date.tz_localize(self.timezone or "UTC")).timestamp()
            )
        except ValueError:
            expected = "a date such as 2031-05-17" if self.dates else "a number"
            raise UsageError(f"{option} is {value!r}; expected {expected}.") from None

    def duration(self, value: float | str, option: str) -> float:
        """A length of time given by the user, as a number. Dates need a unit, as in `24h`."""
        try:
            length = float(value)
        except ValueError:
            try:
                length = pd.Timedelta(value).total_seconds() if self.dates else math.nan
            except ValueError:
                length = math.nan
        else:
            length = math.nan if self.dates and length else length
        if not 0 <= length < math.inf:
            expected = "a duration such as 24h or 365.25D" if self.dates else "a number from 0 up"
            raise UsageError(f"{option} is {value!r}; expected {expected}.")
        return length

    def following(self, t: np.ndarray, spacing: float, count: int, until: float) -> np.ndarray:
        """`count` times after `t` or, for monthly and yearly dates, those up to `until`."""
        months = spacing / _MONTH
        if self.dates and round(months) and abs(months - round(months)) < 0.1 and until < 2e11:
            dates = self.shown(t)
            ends = dates.is_month_end.all()
            if ends or dates.day.nunique() == 1:
                steps = (round(months) * np.arange(1, 1.1 * count + 3).astype(int)).tolist()
                offsets = (MonthEnd(k) if ends else DateOffset(months=k) for k in steps)
                times = np.array([(dates[-1] + offset).timestamp() for offset in offsets])
                return times[times <= until]
        return t[-1] + spacing * np.arange(1, count + 1)
