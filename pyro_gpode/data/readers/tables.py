"""Decide what each column of a table is: time, sequence, channel, input, or none of them."""

from __future__ import annotations

import re
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pyro_gpode.data.labels import Labels
from pyro_gpode.data.readers import cells, dosing, times
from pyro_gpode.data.readers.text import Table
from pyro_gpode.data.sequences import FlatRows, Sequences
from pyro_gpode.data.uneven import of_rows
from pyro_gpode.errors import MissingColumn, UsageError
from pyro_gpode.settings import Reading

IDENTIFIER = re.compile(
    r"(?i:index|idx|row ?(names?)?|unnamed.*|id|.*[ _.]id|no\.|nr\.?|#|"
    r"(subject|patient|trial|run|sequence|seq|series|replicate|experiment|sample|frame|step|"
    r"group|batch|trajectory|episode)([ _.]?(no|number|nr))?)|.*[a-z]I[dD]"
)
SUMMARY = re.compile(r"(?i)((grand |sub)?totals?|sum|average|mean|median):?")


def sequences(table: Table, reading: Reading) -> Sequences:
    frame = table.frame
    if frame.empty:
        raise UsageError("The table has no rows.")
    frame, reading = dosing.interpreted(frame, reading)
    reading = _resolved(frame, reading)
    frame, time, reading = _with_time(replace(table, frame=frame), reading)
    keys = reading.sequence or []
    if time:  # a row of dashes or NaNs, without even a time, is an empty row
        kept = frame.index[:0]
        for name in [time, *frame]:
            if len(kept) < len(frame):
                kept = kept.union(cells.present(frame[name]).index)
        frame = frame.loc[kept] if len(kept) else frame
    doses = reading.doses or []
    inputs = [name for name in reading.inputs or [] if name != time] + doses
    others = [name for name in frame if name not in (time, *keys, *inputs)]
    numeric = reading.columns or [name for name in others if cells.is_numeric(frame[name])]
    timed = [time] if time and not cells.is_dates(frame[time]) else []
    mark = reading.decimal or cells.decimal_mark(
        [frame[name] for name in numeric + inputs + timed], table.separator
    )
    owner, naming = _owners(frame, keys, from_text=bool(table.separator))
    place = pd.Series(owner).groupby(owner).cumcount().to_numpy()
    labels = Labels(inputs=inputs, doses=doses, time=time or "t", **naming)
    if time:
        t, labels, reading = times.read_times(frame[time], mark, labels, reading)
        labels = replace(labels, time_type=table.time_types.get(time, labels.time_type))
        _refuse_restarts(frame[others], owner, t, reading)
        t = times.past_midnight(frame[time], t, owner, reading.date_format)
        if not doses:  # a dose often shares its time with a sample
            _warn_of_repeats(frame.index, owner, t)
    elif table.holes:
        raise UsageError(
            f"Line {table.holes[0]} is empty, and with no time column it may be a missing row. "
            "Write NaN in it, or delete it."
        )
    else:
        t = place * (reading.dt or 1.0)
    values = {name: cells.numbers(frame[name], mark) for name in numeric + inputs}
    values |= {name: np.nan_to_num(values[name]) for name in doses}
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
    reading = replace(
        reading,
        time=_stored(reading.time),
        sequence=_stored(keys),
        columns=channels,
        dt=None if time else reading.dt or 1.0,
    )
    labels = replace(labels, channels=channels, left_out=left_out, reading=reading.chosen())
    order = np.lexsort([t, owner])
    block = np.column_stack([values[name] for name in channels + inputs])[order]
    y, u = np.split(block, [len(channels)], 1)
    return of_rows(FlatRows(y, np.asarray(t, float)[order], u, np.bincount(owner)), labels)


def _resolved(frame: pd.DataFrame, reading: Reading) -> Reading:
    """The options, with each column under the name that the table gives it."""

    def find(name: object, option: str) -> str:
        exact = str(name).strip()
        matches = (
            [exact] if exact in frame else [c for c in frame if c.casefold() == exact.casefold()]
        )
        if len(matches) != 1:
            raise MissingColumn(
                f"--{option} names {exact!r}, but the columns are: {', '.join(map(repr, frame))}.",
                option,
                exact,
            )
        return matches[0]

    resolved: dict[str, object] = {}
    for option in ("time", "sequence", "columns", "inputs", "doses"):
        names = getattr(reading, option)
        if isinstance(names, str) and names not in frame:
            names = re.split(r",(?![^(\[]*[)\]])", names) if names else None
        elif names is not None and not pd.api.types.is_list_like(names):
            names = [names]
        if names is not None and len(names):
            resolved[option] = [find(name, option) for name in names]
    reading = reading.given(**resolved)
    timed = reading.time or []
    roles = [
        *timed,
        *(reading.sequence or []),
        *(reading.columns or []),
        *(reading.doses or []),
        *(name for name in reading.inputs or [] if name not in timed),
    ]
    for name in filter(None, roles):
        if roles.count(name) > 1:
            raise UsageError(
                f"Column {name} is named twice among --time, --sequence, --columns, --inputs "
                "and --doses."
            )
    if reading.time and reading.dt:
        raise UsageError("--dt is for tables with no time column. Give either --time or --dt.")
    return reading


def _stored(names: list[str] | None) -> str | list[str] | None:
    return names[0] if names and len(names) == 1 else names or None


def _with_time(table: Table, reading: Reading) -> tuple[pd.DataFrame, str | None, Reading]:
    """The frame with its time in one column, that column, and the options that name its parts."""
    frame, names = table.frame, reading.time
    taken = [
        table.index,
        *(reading.sequence or []),
        *(reading.columns or []),
        *(reading.doses or []),
    ]
    free = [name for name in frame if name not in taken]
    parts = times.time_parts(frame, [name for name in free if name not in (reading.inputs or [])])
    if parts and names == parts[:1] and frame.duplicated([*names, *(reading.sequence or [])]).any():
        names = parts  # the date alone does not tell the rows apart
    if not names and not reading.dt:
        single = None if parts else times.time_column(frame, free, reading) or table.index
        names = parts or ([single] if single else None)
        if not names:
            times.refuse_rising_columns(frame, free, reading)
    if table.index and table.index not in (names or []):
        frame = frame.drop(columns=table.index)
    if names and len(names) > 1:
        frame = frame.assign(**{names[0]: times.joined(frame, names)}).drop(columns=names[1:])
    return frame, names[0] if names else None, replace(reading, time=names)


def _owners(
    frame: pd.DataFrame, names: list[str], from_text: bool
) -> tuple[np.ndarray, dict[str, Any]]:
    """Each row's sequence, and the fields of `Labels` that name the sequences."""
    if not names:
        return np.zeros(len(frame), int), {"ids": ["0"]}
    types = {}
    for name in names:
        column = frame[name]
        blank = column.eq("") if column.dtype == object else column.isna()
        if blank.any():
            raise UsageError(f"Line {blank.idxmax()} has no {name}. Every row needs its sequence.")
        _warn_of_spellings(column)
        _warn_of_summaries(column)
        types[name] = "str" if column.dtype == object else str(column.dtype)
        if (
            from_text
            and column.dtype == object
            and column.str.fullmatch(r"0|-?[1-9]\d{0,17}").all()
        ):
            types[name] = "int64"  # as pandas would read the same file
    owner = frame.groupby(names, sort=False).ngroup().to_numpy()
    rows = [list(map(str, row)) for row in frame[names].drop_duplicates().astype(object).to_numpy()]
    keys = {"/".join(row): row for row in rows}
    if len(keys) < len(rows):
        keys = {repr(row): row for row in rows}  # the cells hold slashes of their own
    return owner, {"sequence": "/".join(names), "ids": list(keys), "keys": keys, "key_types": types}


def _warn_of_spellings(column: pd.Series) -> None:
    ids = pd.Series([str(label) for label in column.unique()], dtype=object)
    plain = ids.str.normalize("NFKC").str.casefold().str.rstrip(".")
    if (repeated := plain.duplicated()).any():
        first, second = ids[plain == plain[repeated.idxmax()]].iloc[:2]
        warnings.warn(
            f"{column.name} has both {first!r} and {second!r}, which are read as two sequences. "
            "If they are one, spell them alike.",
            stacklevel=1,
        )


def _warn_of_summaries(column: pd.Series) -> None:
    for line, label in column.drop_duplicates(keep=False).items():
        if SUMMARY.fullmatch(str(label)):
            warnings.warn(
                f"Line {line} has the {column.name} {label!r}, and is read as a sequence of its "
                "own. If it sums up the others, delete it.",
                stacklevel=1,
            )


def _refuse_restarts(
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
        labelled = IDENTIFIER.fullmatch(name) or not cells.is_numeric(others[name])
        if parted and (
            (repeats > len(t) / 5 and (labelled or len(groups) <= keys.t.value_counts().max()))
            or (in_blocks and restarts == len(groups) - 1)
        ):
            raise UsageError(
                f"The times start again for each {name}, so the table holds several sequences. "
                f"Give --sequence {name}."
            )


def _warn_of_repeats(lines: pd.Index, owner: np.ndarray, t: np.ndarray) -> None:
    repeated = pd.DataFrame({"owner": owner, "t": t}).duplicated()
    if repeats := int(repeated.sum()):
        line = lines[repeated.argmax()]
        warnings.warn(
            f"{repeats} row(s) have a duplicate time, first in line {line}. They count as repeated "
            "measurements. If they are separate series, name all their columns in --sequence.",
            stacklevel=1,
        )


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
    if whole and (counter or IDENTIFIER.fullmatch(name)):
        return "an index or identifier"
    if owner.any() and np.ptp(seen) and column.groupby(owner).nunique().max() == 1:
        return "constant in each sequence; --inputs makes it a covariate"
    if times.is_time_name(name):
        return "another time column"
    return None
