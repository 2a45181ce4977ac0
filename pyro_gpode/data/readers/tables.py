"""Decide what each column of a table is: time, sequence, channel, input, or none of them."""

from __future__ import annotations

import re
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd

from pyro_gpode.data.labels import Labels
from pyro_gpode.data.readers import cells
from pyro_gpode.data.readers.text import TIME_NAME, Table
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import MissingColumn, UsageError, check_size
from pyro_gpode.settings import Reading

_IDENTIFIER = re.compile(
    r"(?i:index|idx|row ?(names?)?|unnamed.*|id|.*[ _.]id|no\.|nr\.?|#|"
    r"(subject|patient|trial|run|sequence|seq|series|replicate|experiment|sample|frame|step|"
    r"group|batch|trajectory|episode)([ _.]?(no|number|nr))?)|.*[a-z]I[dD]"
)


def sequences(table: Table, reading: Reading) -> Sequences:
    frame = table.frame
    if frame.empty:
        raise UsageError("The table has no rows.")
    reading = _resolved(frame, reading)
    time = reading.time or (None if reading.dt else _time_column(frame, reading))
    if time:  # a row of dashes or NaNs, without even a time, is an empty row
        kept = frame.index[:0]
        for name in [time, *frame]:
            if len(kept) < len(frame):
                kept = kept.union(cells.present(frame[name]).index)
        frame = frame.loc[kept] if len(kept) else frame
    inputs = [name for name in reading.inputs or [] if name != time]
    others = [name for name in frame if name not in (time, reading.sequence, *inputs)]
    numeric = reading.columns or [name for name in others if cells.is_numeric(frame[name])]
    timed = [time] if time and not cells.is_dates(frame[time]) else []
    mark = reading.decimal or cells.decimal_mark(
        [frame[name] for name in numeric + inputs + timed], table.separator
    )
    owner, ids = _owners(frame, reading.sequence)
    place = pd.Series(owner).groupby(owner).cumcount().to_numpy()
    labels = Labels(inputs=inputs, time=time or "t", sequence=reading.sequence, ids=ids)
    if time:
        t, labels, reading = _times(frame[time], mark, labels, reading)
        _check_repeats(frame[others], owner, t, reading)
    elif table.holes:
        raise UsageError(
            f"Line {table.holes[0]} is empty, and with no time column it may be a missing row. "
            "Write NaN in it, or delete it."
        )
    else:
        t = place * (reading.dt or 1.0)
    values = {name: cells.numbers(frame[name], mark) for name in numeric + inputs}
    left_out = {
        name: "not in --columns" if reading.columns else "not numbers"
        for name in others
        if name not in numeric
    }
    if not reading.columns:
        left_out |= {
            name: why
            for name in numeric
            if (why := _not_a_channel(name, values[name], owner, t, name == frame.columns[0]))
        }
    channels = [name for name in numeric if name not in left_out]
    if not channels:
        reasons = ", ".join(f"{name} ({why})" for name, why in left_out.items()) or "none"
        raise UsageError(
            f"No column is left to model. Left out: {reasons}. Name the channels with --columns."
        )
    shape = len(ids), int(place.max()) + 1
    check_size(shape[0] * shape[1] * (1 + len(values)), "The number of values", "Check --sequence.")
    block = np.full((*shape, 1 + len(channels) + len(inputs)), np.nan)
    block[owner, place] = np.column_stack([t, *(values[name] for name in channels + inputs)])
    reading = replace(reading, time=time, columns=channels, dt=None if time else reading.dt or 1.0)
    labels = replace(labels, channels=channels, left_out=left_out, reading=reading.chosen())
    return Sequences(
        block[..., 1 : 1 + len(channels)], block[..., 0], block[..., 1 + len(channels) :], labels
    )


def _resolved(frame: pd.DataFrame, reading: Reading) -> Reading:
    """The options, with each column under the name that the table gives it."""

    def find(name: object, option: str) -> str:
        exact = str(name).strip()
        matches = (
            [exact] if exact in frame else [c for c in frame if c.casefold() == exact.casefold()]
        )
        if len(matches) != 1:
            raise MissingColumn(
                f"--{option} names {exact!r}, but the columns are: {', '.join(map(repr, frame))}."
            )
        return matches[0]

    found: dict[str, object] = {}
    for option in ("time", "sequence"):
        if (name := getattr(reading, option)) is not None:
            found[option] = find(name, option)
    for option in ("columns", "inputs"):
        if names := getattr(reading, option):
            if isinstance(names, str):
                names = (
                    [names]
                    if names in frame
                    else pd.Series(names).str.split(r",(?![^(\[]*[)\]])")[0]
                )
            found[option] = [find(name, option) for name in names]
    reading = reading.given(**found)
    roles = [
        reading.time,
        reading.sequence,
        *(reading.columns or []),
        *(n for n in reading.inputs or [] if n != reading.time),
    ]
    for name in filter(None, roles):
        if roles.count(name) > 1:
            raise UsageError(
                f"Column {name} is named twice among --time, --sequence, --columns and --inputs."
            )
    if reading.time and reading.dt:
        raise UsageError("--dt is for tables with no time column. Give either --time or --dt.")
    return reading


def _time_column(frame: pd.DataFrame, reading: Reading) -> str | None:
    free = [
        name for name in frame if name != reading.sequence and name not in (reading.columns or [])
    ]
    # A capital T alone is as often a temperature.
    named = [
        n
        for n in free
        if cells.is_dates(frame[n]) or (TIME_NAME.fullmatch(n) and not re.match(r"T\b", n))
    ]
    if len(named) == 1:
        return named[0]
    if named:
        raise UsageError(
            f"Any of {', '.join(named)} could be the time. Name one with --time, or give --dt for "
            "evenly spaced rows."
        )
    for name in free[:2]:
        if (
            name not in (reading.inputs or [])
            and cells.is_numeric(frame[name])
            and frame.shape[1] > 1
        ):
            values = cells.numbers(
                frame[name], reading.decimal or cells.decimal_mark([frame[name]], ";")
            )
            if np.mean(np.diff(values) > 0) > 0.85 and not _counts_rows(values):
                raise UsageError(
                    f"Column {name} keeps rising, so it may be the time. Give --time {name}, or "
                    "--dt if the rows are evenly spaced."
                )
    warnings.warn(
        "No time column was found, so rows are taken to be 1 apart. --time or --dt says otherwise.",
        stacklevel=1,
    )
    return None


def _owners(frame: pd.DataFrame, name: str | None) -> tuple[np.ndarray, list[str]]:
    if name is None:
        return np.zeros(len(frame), int), ["0"]
    column = frame[name]
    blank = column.eq("") if column.dtype == object else column.isna()
    if blank.any():
        raise UsageError(f"Line {blank.idxmax()} has no {name}. Every row needs its sequence.")
    owner, labels = pd.factorize(column)
    ids = pd.Series([str(label) for label in labels], dtype=object)
    plain = ids.str.normalize("NFKC").str.casefold().str.rstrip(".")
    if (alike := plain.duplicated()).any():
        first, second = ids[plain == plain[alike.idxmax()]].iloc[:2]
        warnings.warn(
            f"{name} has both {first!r} and {second!r}, which are read as two sequences. "
            "If they are one, spell them alike.",
            stacklevel=1,
        )
    return owner, ids.tolist()


def _times(
    column: pd.Series, mark: str, labels: Labels, reading: Reading
) -> tuple[np.ndarray, Labels, Reading]:
    filled = cells.present(column)
    if len(filled) < len(column):
        line = column.index.difference(filled.index)[0]
        raise UsageError(f"Line {line} has no {column.name}. Give it a time, or delete the row.")
    compact = (
        filled.astype(str).str.fullmatch(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])").all()
    )
    months = filled.astype(str).str.extract(r"^((?:19|20)\d\d)(?:0[1-9]|1[0-2])$")[0]
    if months.notna().all() and months.nunique() > 1:
        reading = reading.otherwise(date_format="%Y%m")
    if cells.is_numeric(column) and not compact and not reading.date_format:
        return cells.numbers(column, mark), labels, reading
    if column.dtype.kind in "iuf":
        column = column.astype(str).astype(object)
    t, dates, zone, form = cells.instants(column, reading.date_format)
    return t, replace(labels, dates=dates, timezone=zone), replace(reading, date_format=form)


def _check_repeats(
    others: pd.DataFrame, owner: np.ndarray, t: np.ndarray, reading: Reading
) -> None:
    """Rows that share a time are repeated measurements, unless they belong to several sequences."""
    keys = pd.DataFrame({"owner": owner, "t": t})
    repeats, restarts = int(keys.duplicated().sum()), int((np.diff(t) < 0).sum())
    for name in others if reading.sequence is None and (repeats or restarts) else ():
        codes, groups = pd.factorize(others[name])
        if name in (reading.columns or []) or not 1 < len(groups) <= len(t) / 2:
            continue
        parted = keys.assign(owner=codes).duplicated().sum() <= repeats / 10
        in_blocks = (np.diff(codes) != 0).sum() + 1 == len(groups)
        labelled = _IDENTIFIER.fullmatch(name) or not cells.is_numeric(others[name])
        if parted and (
            (repeats > len(t) / 5 and (labelled or len(groups) <= keys.t.value_counts().max()))
            or (in_blocks and restarts == len(groups) - 1)
        ):
            raise UsageError(
                f"The times start again for each {name}, so the table holds several sequences. "
                f"Give --sequence {name}."
            )
    if repeats:
        line = others.index[keys.duplicated().argmax()]
        warnings.warn(
            f"{repeats} row(s) have a duplicate time, first in line {line}. They count as repeated "
            "measurements. If they are separate series, give --sequence.",
            stacklevel=1,
        )


def _counts_rows(values: np.ndarray) -> bool:
    return len(values) > 2 and values[0] in (0, 1) and bool((np.diff(values) == 1).all())


def _not_a_channel(
    name: str, values: np.ndarray, owner: np.ndarray, t: np.ndarray, leads: bool
) -> str | None:
    column, seen = pd.Series(values), values[~np.isnan(values)]
    if len(seen) < 2:
        return "almost empty"
    whole, steps = bool((seen % 1 == 0).all()), column.groupby(owner).diff().dropna()
    counter = len(steps) > 2 and (
        (steps == 1).all()
        or (leads and np.array_equal(np.sort(seen), seen.min() + np.arange(len(values))))
    )
    if whole and (counter or _IDENTIFIER.fullmatch(name)):
        return "an index or identifier"
    if owner.any() and np.ptp(seen) and column.groupby(owner).nunique().max() == 1:
        return "constant in each sequence; --inputs makes it a covariate"
    if TIME_NAME.fullmatch(name) and not re.match(r"T\b", name):
        return "another time column"
    return None
