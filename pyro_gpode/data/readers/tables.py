"""From a table to sequences. Each column gets a role, or a reason why it is left out."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pyro_gpode.data.labels import Labels
from pyro_gpode.data.readers import (
    cells,
    dosing,
    groups,
    regimens,
    roles,
    series,
    time_parts,
    times,
)
from pyro_gpode.data.readers.table import UNNAMED_FIRST, Table
from pyro_gpode.data.sequences import FlatRows, Sequences
from pyro_gpode.data.uneven import of_rows
from pyro_gpode.errors import MissingColumn, UsageError
from pyro_gpode.settings import Reading, names_in

OCCASION = "occasion"
"""Under `--repeats split`, the added part of a sequence's name."""

CHANNELS_CHECKED = 4
"""So many channels are searched for signs that a sequence is really several."""


def sequences(table: Table, reading: Reading, known_groups: list[str]) -> Sequences:
    if table.frame.empty:
        raise UsageError("The table has no rows.")
    frame, left_out = _without_ignored(table.frame, reading)
    totals = roles.labelled_total(frame)  # its flags are sums too
    events = dosing.apply_flags(frame.drop(totals), reading)
    reading = _resolved(events.frame, events.reading)
    frame, reading, summaries = _with_time(replace(table, frame=events.frame), reading)
    left_out |= events.left_out | {
        f"line {line}": "a row of totals" for line in summaries.union(totals)
    }
    time, keys, doses = (reading.time or [None])[0], reading.sequence or [], reading.doses or []
    inputs = [name for name in reading.inputs or [] if name != time] + doses
    others = [name for name in frame if name not in (time, *keys, *inputs)]
    indicators, levels = groups.as_indicators(
        frame, inputs[: len(inputs) - len(doses)], known_groups
    )
    inputs = [name for name in inputs if name not in levels]
    numeric = reading.columns or [name for name in others if cells.is_numeric(frame[name])]
    timed = [time] if time and not cells.is_dates(frame[time]) else []
    written = [frame[name] for name in numeric + inputs + timed]
    reading = reading.given(decimal=cells.proven_mark(written))  # a run keeps it for cases of doubt
    mark = reading.decimal or cells.likely_mark(written, table.separator)
    for name in keys:  # systems differ in how they store a letter with an accent
        if frame[name].dtype == object:
            frame[name] = frame[name].str.normalize("NFC").astype(object)
    owner, labels = (
        _owners(frame, keys),
        Labels(inputs=[*indicators, *inputs], doses=doses, time=time or "t", groups=levels),
    )
    if time:
        t, labels, reading = times.read_times(frame[time], mark, owner, labels, reading)
        labels = replace(labels, time_type=table.time_types.get(time, labels.time_type))
    else:
        t = _row_times(replace(table, frame=frame), owner, reading)
    for name in keys:
        series.refuse_spellings(frame[name], t)
    naming = frame[keys]
    if reading.repeats == "split":
        naming = naming.assign(
            **{OCCASION: series.occasions(owner, t, frame.index.isin(events.resets))}
        )
        owner = _owners(naming, list(naming))
    elif len(events.resets):
        raise UsageError(
            f"Column EVID resets its subject at line {events.resets[0]}. Give --repeats split to "
            "make each occasion a sequence."
        )

    rows = pd.DataFrame({"owner": owner, "t": t}, frame.index)
    if not reading.columns:
        numeric = [name for name in numeric if not series.holds_names(frame[name], rows)]
    values = indicators | {name: cells.numbers(frame[name], mark) for name in numeric + inputs}
    values |= {name: np.nan_to_num(values[name]) for name in doses}
    why = "not in --columns" if reading.columns else "not numbers"
    left_out |= {name: why for name in others if name not in numeric}
    if not reading.columns:
        left_out |= _bookkeeping({name: values[name] for name in numeric}, owner, t, labels)
    channels = [name for name in numeric if name not in left_out]
    if not channels:
        reasons = ", ".join(f"{name} ({why})" for name, why in left_out.items()) or "none"
        raise UsageError(
            f"No column is left to model. Left out: {reasons}. Name the channels with --columns."
        )
    unassigned = frame[[name for name in others if name not in (reading.columns or [])]]
    _check_sequences(unassigned, rows, {name: values[name] for name in channels}, labels, reading)
    for name in doses if not reading.repeats else []:
        series.refuse_repeated_doses(rows, values[name] != 0)

    reading = replace(
        reading,
        time=_stored(reading.time),
        sequence=_stored(keys),
        columns=channels,
        dt=None if time else reading.dt or 1.0,
    )
    labels = replace(
        labels,
        channels=channels,
        left_out=left_out,
        reading=reading.chosen(),
        **_sequence_names(naming, from_text=bool(table.separator)),
    )
    index = pd.MultiIndex.from_arrays([owner, np.asarray(t, float)])
    block = pd.DataFrame({name: values[name] for name in channels + labels.inputs}, index)
    block, labels = regimens.written_out(block, events.regimen.reindex(frame.index), labels)
    owner, t = (block.index.get_level_values(level).to_numpy() for level in (0, 1))
    order = np.lexsort([t, owner])
    y, u = (block[names].to_numpy(float)[order] for names in (channels, labels.inputs))
    return of_rows(FlatRows(y, t[order], u, np.bincount(owner)), labels)


def _without_ignored(frame: pd.DataFrame, reading: Reading) -> tuple[pd.DataFrame, dict[str, str]]:
    """Without the columns of `--ignore`, and with the cells of `--missing` emptied."""
    unwanted = {name.casefold() for name in names_in(reading.ignore, frame)}
    ignored = [name for name in frame if name.casefold() in unwanted]
    frame = frame.drop(columns=ignored)
    # Codes that are numbers are looked for among the values alone, since 99 may also be a time.
    words = [word for word in names_in(reading.missing) if not cells.is_value(word)]
    for name in frame if words else []:
        if frame[name].dtype == object:
            frame[name] = cells.blanked(frame[name], frame[name].isin(words))
    return frame, dict.fromkeys(ignored, "ignored")


def _resolved(frame: pd.DataFrame, reading: Reading) -> Reading:
    """The options, with each column under the name that the table gives it."""

    def find(name: str, option: str) -> str:
        matches = [name] if name in frame else [c for c in frame if c.casefold() == name.casefold()]
        if len(matches) != 1:
            raise MissingColumn(
                f"--{option} names {name!r}, but the columns are: {', '.join(map(repr, frame))}.",
                option,
                name,
            )
        return matches[0]

    resolved: dict[str, Any] = {
        option: [find(name, option) for name in names_in(getattr(reading, option), frame)] or None
        for option in ("time", "sequence", "columns", "inputs", "doses")
    }
    reading = replace(reading, **resolved)
    timed = reading.time or []
    named = [
        *timed,
        *(reading.sequence or []),
        *(reading.columns or []),
        *(reading.doses or []),
        *(name for name in reading.inputs or [] if name not in timed),
    ]
    for name in named:
        if named.count(name) > 1:
            raise UsageError(
                f"Column {name} is named twice among --time, --sequence, --columns, --inputs "
                "and --doses."
            )
    if reading.time and reading.dt:
        raise UsageError("--dt is for tables with no time column. Give either --time or --dt.")
    return reading


def _stored(names: list[str] | None) -> str | list[str] | None:
    return names[0] if names and len(names) == 1 else names or None


def _with_time(table: Table, reading: Reading) -> tuple[pd.DataFrame, Reading, pd.Index]:
    """The rows of data with their time in one column, the options, and the lines of totals."""
    frame, keys = table.frame, reading.sequence or []
    owner = frame.groupby(keys, sort=False, dropna=False).ngroup() if keys else 0 * frame.index
    names = times.time_columns(table, np.asarray(owner), reading)
    if table.index in frame and table.index not in names:
        frame = frame.drop(columns=table.index)
    summaries = roles.summary_rows(frame, names[0] if names else None, keys)
    frame = frame.drop(summaries)
    if names:  # a row of dashes or NaNs, without even a time, is an empty row
        timeless = frame.drop(cells.present(frame[names[0]]).index)
        empty = timeless.index
        for name in timeless:
            empty = empty.difference(cells.present(timeless[name]).index)
        frame = frame.drop(empty)
    if frame.empty:
        raise UsageError("The table has no rows.")
    if len(names) > 1:
        frame = frame.assign(
            **{names[0]: time_parts.joined(frame, names, reading.date_format)}
        ).drop(columns=names[1:])
    return frame, replace(reading, time=names or None), summaries


def _row_times(table: Table, owner: np.ndarray, reading: Reading) -> np.ndarray:
    if table.holes:
        raise UsageError(
            f"Line {table.holes[0]} is empty, and with no time column it may be a missing row. "
            "Write NaN in it, or delete it."
        )
    frame = table.frame
    if table.row_numbers is not None:
        series.refuse_recounts(table.row_numbers[frame.index], owner)
    for name in frame:
        if name == UNNAMED_FIRST or times.COUNTER_NAME.fullmatch(name):
            series.refuse_recounts(cells.rough_numbers(frame[name]), owner)
    return pd.Series(owner).groupby(owner).cumcount().to_numpy() * (reading.dt or 1.0)


def _owners(frame: pd.DataFrame, keys: list[str]) -> np.ndarray:
    """Each row's sequence."""
    for name, column in frame[keys].items():
        blank = column.eq("") if column.dtype == object else column.isna()
        if blank.any():
            raise UsageError(f"Line {blank.idxmax()} has no {name}. Every row needs its sequence.")
    if not keys:
        return np.zeros(len(frame), int)
    return frame.groupby(keys, sort=False).ngroup().to_numpy()


def _sequence_names(naming: pd.DataFrame, from_text: bool) -> dict[str, Any]:
    """The fields of `Labels` that name the sequences, from the columns that do."""
    if naming.columns.empty:
        return {"ids": ["0"]}
    types = {}
    for name, column in naming.items():
        types[name] = "str" if column.dtype == object else str(column.dtype)
        if from_text and types[name] == "str" and column.str.fullmatch(r"0|-?[1-9]\d{0,17}").all():
            types[name] = "int64"  # as pandas would read the same file
    rows = [list(map(str, row)) for row in naming.drop_duplicates().astype(object).to_numpy()]
    keys = {"/".join(row): row for row in rows}
    if len(keys) < len(rows):
        keys = {repr(row): row for row in rows}  # the cells hold slashes of their own
    return {"sequence": "/".join(naming), "ids": list(keys), "keys": keys, "key_types": types}


def _bookkeeping(
    columns: dict[str, np.ndarray], owner: np.ndarray, t: np.ndarray, labels: Labels
) -> dict[str, str]:
    dates = labels.shown(t) if labels.dates else None
    reasons = {name: roles.why_not_a_channel(name, columns, owner, t, dates) for name in columns}
    return {name: why for name, why in reasons.items() if why}


def _check_sequences(
    unassigned: pd.DataFrame,
    rows: pd.DataFrame,
    channels: dict[str, np.ndarray],
    labels: Labels,
    reading: Reading,
) -> None:
    """Refuse rows that may belong to other sequences than they were given."""
    # A column with nearly a value for each row names no series, and is not worth the checks.
    is_detailed = unassigned.nunique() > len(rows) / 4
    unassigned = unassigned.drop(
        columns=[k for k in channels if is_detailed.get(k) and (channels[k] % 1 > 0).any()]
    )
    by_detail = sorted(channels, key=lambda name: -len(np.unique(channels[name])))
    measured = {
        name: rows.assign(value=channels[name]).dropna() for name in by_detail[:CHANNELS_CHECKED]
    }
    for name, some in measured.items():
        candidates = unassigned.drop(columns=name, errors="ignore")
        series.refuse_labels_of_series(candidates, some, reading.sequence or [], labels.dates)
        series.refuse_crossed_labels(candidates, some, reading.sequence or [])
    if reading.repeats:
        return
    for some in measured.values():
        series.refuse_restarts(some, labels.dates and not labels.timezone)
    if labels.doses:  # a sample before a dose and one after it may share their time
        return
    if labels.dates and not labels.timezone:
        series.refuse_repeated_hour(measured[by_detail[0]])
    counters = {
        name: cells.rough_numbers(column).to_numpy()
        for name, column in unassigned.items()
        if times.COUNTER_NAME.fullmatch(name) or times.is_time_name(name)
    }
    moving = counters | {name: channels[name] for name in measured}
    series.refuse_coarse_times(rows, moving, labels.time)
    series.warn_of_repeats(measured[by_detail[0]])
