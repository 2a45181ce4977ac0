"""Time zones: their names, and clock times that state none."""

from __future__ import annotations

import datetime
import re
import zoneinfo
from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd

from pyro_gpode.data.dates import refuse, seconds
from pyro_gpode.errors import UsageError

_OFFSET = re.compile(
    r":\d\d(?:[.,]\d+)?(?: ?[AP]M)? ?(?:(?:UTC|GMT)(?=[-+]))?(Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)$"
)
DAYS_COMPARED = 730
"""Zones that agree with the data are compared for so long after it."""


def zone_of(date: Any) -> str | None:
    """A name for the zone of a date, that pandas reads back."""
    if (zone := getattr(date, "tzinfo", None)) is None:
        return None
    # zoneinfo and pytz print their key, and dateutil the path of its file.
    for name in (str(zone), str(zone).rpartition("zoneinfo/")[2].rstrip("')"), str(zone)[8:-2]):
        if not isinstance(zone, datetime.timezone) and name in zoneinfo.available_timezones():
            return name
    return str(datetime.timezone(date.utcoffset()))


def zone_of_text(text: pd.Series, instants: pd.Series) -> str | None:
    """The zone whose clocks show these dates. Offsets that no zone explains give the last one."""
    if not any(_OFFSET.search(cell) for cell in text.iloc[:: len(text) // 100 + 1]):
        return None
    written = text.str.extract(_OFFSET)[0].replace({"UTC": "Z", "GMT": "Z"})
    refuse(text, written.isna(), "states no offset, though other dates do. Give it one")
    lengths = {mark: pd.Timestamp(f"2000-01-01 00:00{mark}").utcoffset() for mark in set(written)}
    offsets = pd.Series(
        [lengths[mark] for mark in written], pd.DatetimeIndex(instants)
    ).sort_index()
    fixed = str(datetime.timezone(offsets.iloc[-1]))
    return fixed if offsets.nunique() == 1 else _zone_with(offsets) or fixed


def _zone_with(offsets: pd.Series) -> str | None:
    """Of the zones with these offsets at these instants, one that goes on as most of them do."""
    changes = offsets.ne(offsets.shift()) | offsets.ne(offsets.shift(-1))
    telling = offsets[changes]
    later = pd.date_range(offsets.index[-1], periods=DAYS_COMPARED)
    by_future = defaultdict(list)
    for name in sorted(zoneinfo.available_timezones()):
        zone = zoneinfo.ZoneInfo(name)
        if "/" in name and all(
            instant.to_pydatetime(warn=False).astimezone(zone).utcoffset() == offset
            for instant, offset in telling.items()
        ):
            by_future[later.tz_convert(zone).tz_localize(None).asi8.tobytes()].append(name)
    return max(by_future.values(), key=len)[0] if by_future else None


def localized(t: np.ndarray, owner: np.ndarray, zone: str) -> np.ndarray:
    """Clock times in `zone`, as seconds in UTC. The rows' order tells the repeated hour apart."""
    clock, instants = _as_dates(t), np.empty(len(t))
    _check_zone(zone)
    for rows in pd.Series(t).groupby(owner).indices.values():
        rows = rows if t[rows[0]] <= t[rows[-1]] else rows[::-1]
        try:
            instants[rows] = seconds(pd.Series(clock[rows].tz_localize(zone, ambiguous="infer")))
        except Exception as error:  # pandas 2 raises pytz's errors, and pandas 3 a ValueError
            which = str(error).split(". ")[0]
            raise UsageError(
                f"A time falls where the clocks of {zone} change: {which}. Write the dates "
                "with their offsets, or give the fixed --timezone that the clock kept, as "
                "UTC+01:00."
            ) from None
    return instants


def may_be_repeated_hours(t: np.ndarray) -> bool:
    """Whether there is a zone whose clocks show each of these times twice."""
    clocks = _as_dates(t).to_pydatetime()
    return any(
        all(zone.utcoffset(clock) > zone.utcoffset(clock.replace(fold=1)) for clock in clocks)  # type: ignore[operator]
        for zone in map(zoneinfo.ZoneInfo, zoneinfo.available_timezones())
    )


def on_the_clock(t: np.ndarray, zone: str) -> np.ndarray:
    """The inverse of `localized`."""
    _check_zone(zone)
    return seconds(pd.Series(_as_dates(t).tz_localize("UTC").tz_convert(zone).tz_localize(None)))


def _as_dates(t: np.ndarray) -> pd.DatetimeIndex:
    return pd.to_datetime(np.round(t * 1e6), unit="us")


def _check_zone(zone: str) -> None:
    try:
        pd.Timestamp(0, tz=zone)
    except (LookupError, ValueError, TypeError):
        raise UsageError(
            f"--timezone is {zone!r}; expected a name such as Europe/Berlin, or UTC+01:00."
        ) from None
