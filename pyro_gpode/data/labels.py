"""The user's names for things, and the user's way of writing times."""

import datetime
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from pyro_gpode.data import calendar
from pyro_gpode.data.dates import parse_one
from pyro_gpode.data.units import Angle
from pyro_gpode.errors import UsageError

LAST_DATE = 2e11
"""In seconds: about the year 8300. The calendar is not followed past it."""


def infusion_of(dose: str) -> str:
    """The name of the input that holds the rate at which this dose column is infused."""
    return f"{dose} rate"


def indicators_of(name: str, levels: list[str]) -> list[str]:
    """The names of the inputs that stand for a group's levels. All are 0 at the first level."""
    return [f"{name}_{level}" for level in levels[1:]]


def coded(name: str, cells: Any, levels: list[str]) -> dict[str, np.ndarray]:
    """A group's indicators, in the shape of its cells. They are NaN where a cell is missing."""
    cells = np.asarray(cells, object)
    is_missing, text = np.asarray(pd.isna(cells)), np.asarray(np.char.strip(cells.astype(str)))
    for level in np.setdiff1d(text[~is_missing], levels):
        raise UsageError(
            f"The run knows no {name} {str(level)!r}, only: {', '.join(levels)}. For a new level, "
            "fit again."
        )
    ones = (np.where(is_missing, np.nan, text == level) for level in levels[1:])
    return dict(zip(indicators_of(name, levels), ones, strict=True))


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
    time_type: str | None = None
    """What the times came as: `integer`, `date`, `timedelta`, or a pandas period's type."""
    key_types: dict[str, str] = field(default_factory=dict)
    """The columns that name a sequence, with their pandas types."""
    keys: dict[str, list[str]] = field(default_factory=dict)
    """For each id, its cells in those columns."""
    frame_size: list[int] | None = None
    """The width and height of a film's frames in its file."""
    frame_interval: float | None = None
    """The seconds between a film's frames, if its file says."""
    levels: dict[str, list[float]] = field(default_factory=dict)
    """For each type of pixel in the files, the values that became black and white."""
    ground: float = 1.0
    """The brightness that shows through transparent pixels."""
    doses: list[str] = field(default_factory=list)
    """The last of the `inputs`, if they are amounts that are added just after their row."""
    groups: dict[str, list[str]] = field(default_factory=dict)
    """For each input that holds text, its levels. Each but the first is an input of 0 or 1."""
    angles: tuple[Angle, ...] = ()
    """The channels that are angles, in data where they have been unwrapped."""
    guards: list[str] = field(default_factory=list, compare=False, repr=False)
    """The files and folders that keep other users from this data. They are never stored."""

    def to_dict(self) -> dict[str, Any]:
        """Of the user's own data, whose angles are as they were written."""
        return {k: value for k, value in asdict(self).items() if k not in ("guards", "angles")}

    def guarded_by(self, guards: Iterable[str]) -> Self:
        return replace(self, guards=sorted({*self.guards, *guards}))

    @property
    def held(self) -> list[str]:
        """The inputs that are not doses."""
        return self.inputs[: len(self.inputs) - len(self.doses)]

    @property
    def infusions(self) -> list[str]:
        """The inputs that hold the rates at which doses are infused: the last of `held`."""
        return [infusion_of(dose) for dose in self.doses if infusion_of(dose) in self.inputs]

    def coded(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Inputs by name, with the indicators in the place of each group that is named."""
        numbers = {name: value for name, value in inputs.items() if name not in self.groups}
        for name in self.groups.keys() & inputs.keys():
            numbers |= coded(name, inputs[name], self.groups[name])
        return numbers

    def shown(self, t: np.ndarray) -> Any:
        """A vector of times as numbers or dates."""
        if not self.dates:
            return t
        dates = pd.to_datetime(np.round(t * 1e6), unit="us")
        return dates.tz_localize("UTC").tz_convert(self.timezone) if self.timezone else dates

    def as_given(self, t: np.ndarray) -> Any:
        """As `shown`, in the type that the times came in, where that can hold them."""
        times, kind = self.shown(t), self.time_type or ""
        if kind == "integer" and not (t % 1).any():
            return t.astype(np.int64)
        if kind == "timedelta":
            return pd.to_timedelta(np.round(t * 1e6), unit="us")
        if kind == "date" and times.is_normalized:
            return times.date
        return times.to_period(pd.PeriodDtype(kind).freq) if kind.startswith("period") else times

    def key_columns(self, owners: np.ndarray) -> list[pd.Series]:
        """The cells that name these sequences, with the types that they came in."""
        if not self.key_types or not self.keys.keys() >= set(self.ids):
            return [pd.Series(np.array(self.ids)[owners], name=self.sequence or "sequence")]
        cells = pd.DataFrame([self.keys[name] for name in self.ids], columns=list(self.key_types))
        typed = (
            cells[name] == "True" if kind == "bool" else cells[name].astype(kind)
            for name, kind in self.key_types.items()
        )
        return [column.iloc[owners].reset_index(drop=True) for column in typed]

    def instant(self, value: Any, option: str) -> float:
        """One time given by the user, as a number. Text is read as the data's dates were."""
        try:
            if not self.dates:
                lasts = isinstance(value, datetime.timedelta | np.timedelta64) or ":" in str(value)
                return pd.Timedelta(value).total_seconds() if lasts else float(value)
            if isinstance(value, pd.Period):
                date = value.end_time.floor("s")
            elif isinstance(value, datetime.date | np.datetime64):
                date = pd.Timestamp(value)
            else:
                date = parse_one(str(value), self.reading.get("date_format"))
            if date.tz is None:
                date = date.tz_localize(self.timezone or "UTC", True, "shift_forward")
            return float(date.timestamp())
        except UsageError as error:
            raise UsageError(f"{option}: {error}") from None
        except (ValueError, TypeError):
            expected = "a date such as 2031-05-17" if self.dates else "a number"
            raise UsageError(f"{option} is {value!r}; expected {expected}.") from None

    def duration(self, value: Any, option: str) -> float:
        """A length of time given by the user, as a number. Dates need a unit, as in `24h`."""
        try:
            length = float(value)
        except (ValueError, TypeError):
            length = _in_seconds(value) if self.dates or self.time_type == "timedelta" else math.nan
        else:
            length = math.nan if self.dates and length else length
        if not 0 <= length < math.inf:
            expected = "a duration such as 24h or 365.25D" if self.dates else "a number from 0 up"
            raise UsageError(f"{option} is {value!r}; expected {expected}.")
        return length

    def following(self, t: np.ndarray, spacing: float, count: int, until: float) -> np.ndarray:
        """`count` times after `t` or, for dates, those of their calendar up to `until`."""
        if not self.dates or until > LAST_DATE:
            return calendar.following_numbers(t, spacing, count)
        later = calendar.following_dates(self.shown(t), spacing, self.shown(np.array([until]))[0])
        return later.as_unit("us").asi8 / 1e6


def _in_seconds(value: Any) -> float:
    # pandas would take the months of an ISO 8601 duration for minutes.
    if months := re.fullmatch(r"P(?:(\d+)Y)?(?:(\d+)M)?", str(value)):
        return calendar.MONTH * (12 * int(months[1] or 0) + int(months[2] or 0))
    try:
        return (
            math.nan if re.match("P[^T]*[YM]", str(value)) else pd.Timedelta(value).total_seconds()
        )
    except ValueError:
        return math.nan
