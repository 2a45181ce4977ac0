"""The columns and rows of a table that are bookkeeping, each with the reason that the user sees."""

from __future__ import annotations

import re

import numpy as np
import pandas as pd

from pyro_gpode.data.dates import DATE
from pyro_gpode.data.readers import cells
from pyro_gpode.data.readers.table import UNNAMED_FIRST
from pyro_gpode.data.readers.time_parts import DATE_PARTS
from pyro_gpode.data.readers.times import COUNTER_NAME, is_time_name, runs_one_way
from pyro_gpode.errors import UsageError

IDENTIFIER = re.compile(
    r"(?i:row ?(names?)?|unnamed.*|id|.*[ _.]id|no\.|nr\.?|#|"
    r"(subject|patient|trial|run|sequence|seq|series|replicate|experiment|"
    r"group|batch|trajectory|episode)([ _.]?(no|number|nr))?)|.*[a-z]I[dD]"
)
_ERROR = (
    r"(?:std[ _.]?(?:err(?:or)?|dev)?|err(?:or)?|sd|sem?|sigma|unc(?:ertainty)?|noiseParameters)"
)
SUMMARY = re.compile(r"(?i)((grand |sub)?totals?|sum|average|mean|median):?")

MOSTLY_DISTINCT = 0.9

JITTER = 0.4
"""Of a tick: how far a counter's times may be from even."""


def labelled_total(frame: pd.DataFrame) -> pd.Index:
    """The last line, if it alone begins with a word such as `Total`."""
    first = frame.iloc[:, 0]
    is_total = SUMMARY.fullmatch(str(first.iloc[-1])) and (first == first.iloc[-1]).sum() == 1
    return frame.index[-1:] if is_total else frame.index[:0]


def summary_rows(frame: pd.DataFrame, time: str | None, keys: list[str]) -> pd.Index:
    """The lines that sum up others: they say so in place of a time or a name, or they add up."""
    text = [name for name in frame if frame[name].dtype == object]
    timeless = frame.index.difference(cells.present(frame[time]).index) if time else frame.index
    lines = frame.index[:0]
    for name in text:
        if name in keys:
            labels = frame[name].drop_duplicates(keep=False)
        else:
            labels = frame[name] if name == time else frame.loc[timeless, name]
        lines = lines.union(labels.index[labels.str.fullmatch(SUMMARY).astype(bool)])
    # A row with a time of its own is data, also if its values happen to be the sum of the others.
    is_dated = time and DATE.fullmatch(str(frame[time].iloc[-1]))
    summed = sorted(frame.columns.drop(keys), key=lambda name: name != time)
    if len(frame) > 4 and not is_dated and _last_row_adds_up(frame[summed]):
        lines = lines.union(frame.index[-1:])
    return lines


def _last_row_adds_up(frame: pd.DataFrame) -> bool:
    for _, column in frame.items():
        last = cells.rough_numbers(column.tail(1)).iloc[0]
        if np.isnan(last):
            continue
        above = cells.rough_numbers(column.iloc[:-1])
        if not np.isclose(last, above.sum(), rtol=1e-4):
            return False
        # In a series that doubles, the last value is near the sum of the others too.
        if abs(last) > 2.5 * above.abs().max():
            return True
    return False


def why_not_a_channel(
    name: str,
    columns: dict[str, np.ndarray],
    owner: np.ndarray,
    t: np.ndarray,
    dates: pd.DatetimeIndex | None,
) -> str | None:
    """`columns` are all the numeric ones that could be channels, in the table's order."""
    values = columns[name]
    seen = values[~np.isnan(values)]
    if len(seen) < 2:
        return "almost empty"
    if _is_part_of(dates, name, values):
        return "a part of the date"
    if (seen % 1 == 0).all() and _is_index(name, columns, owner):
        return "an index or identifier"
    if (seen % 1 == 0).all() and len(columns) > 1 and _counts_time(values, owner, t):
        return "a counter that follows the time"
    if owner.any() and np.ptp(seen) and pd.Series(values).groupby(owner).nunique().max() == 1:
        return "constant in each sequence; --inputs makes it a covariate"
    if is_time_name(name) and runs_one_way(values, owner):
        return "another time column"
    if len(columns) > 1 and (seen >= 0).all():
        return _stated_error(name, list(columns))
    return None


def _is_index(name: str, columns: dict[str, np.ndarray], owner: np.ndarray) -> bool:
    values = pd.Series(columns[name])
    steps, distinct = values.groupby(owner).diff().dropna(), values.nunique()
    is_first = name == next(iter(columns))
    is_shuffled_count = is_first and distinct == len(values) == np.ptp(values) + 1
    if len(steps) > 2 and ((steps == 1).all() or is_shuffled_count):
        return True
    # pandas and R save their row numbers without a name.
    if name == UNNAMED_FIRST and not all(other.startswith("column") for other in columns):
        return True
    is_called_so = IDENTIFIER.fullmatch(name) or COUNTER_NAME.fullmatch(name)
    counts = distinct >= MOSTLY_DISTINCT * values.count() or (steps > 0).mean() > MOSTLY_DISTINCT
    return bool(is_called_so and (counts or distinct == 1))


def _counts_time(values: np.ndarray, owner: np.ndarray, t: np.ndarray) -> bool:
    """Whether it goes up by one for each tick of some clock, also where rows are missing."""
    rows = pd.DataFrame({"owner": owner, "t": t, "count": values}).dropna().drop_duplicates()
    changes = rows.sort_values("t", kind="stable").groupby("owner").diff().dropna()
    if len(changes) <= 2 or not (changes > 0).all(axis=None):
        return False
    tick = changes.t.sum() / changes["count"].sum()
    return bool((abs(changes.t / tick - changes["count"]) < JITTER).all())


def _is_part_of(dates: pd.DatetimeIndex | None, name: str, values: np.ndarray) -> bool:
    part = name.casefold()
    return dates is not None and part in DATE_PARTS and np.array_equal(getattr(dates, part), values)


def _stated_error(name: str, names: list[str]) -> str | None:
    if marked := re.fullmatch(rf"(.+?)(?:[ _.]{_ERROR}|err|error)|{_ERROR}[ _.](.+)", name, re.I):
        for other in names:
            measured = re.sub(r"(?i)[ _.](mean|avg)$", "", other)
            if measured.casefold() == (marked[1] or marked[2]).casefold():
                return f"the stated error of {other}; the noise is learned"
    if re.fullmatch(_ERROR, name, re.I):
        raise UsageError(
            f"Column {name} may state the error of the others, and the noise is learned. Give "
            f"--ignore {name}, or name it in --columns if it is a channel."
        )
    return None
