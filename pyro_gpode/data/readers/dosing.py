"""The usual pharmacometric table: `ID`, `TIME`, `AMT` and `DV`, with its flags."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from natsort import natsorted

from pyro_gpode.data.readers import cells, codes
from pyro_gpode.data.readers.regimens import REGIMEN
from pyro_gpode.errors import UsageError
from pyro_gpode.settings import Reading, names_in

STEADY_STATE = "SS"
CENSORED = ("CENS", "CENSORING", "BLQ", "BQL", "BLOQ", "ALQ")
ROUTES = ("CMT", "ADM", "ADMID", "ROUTE")
OUTPUTS = ("DVID", "YTYPE", "OBSID", "CMT")
"""The first of these that the table has says which output a row measures."""
COMMENTS = ("C", "IGNORE", "EXCLUDE", "EXCL")
UNSET = ("0", "0.0", "FALSE", "F", "NO", "N")
FLAGS = {"MDV", "EVID", STEADY_STATE, *REGIMEN, *CENSORED, *ROUTES, *OUTPUTS}

MEASUREMENT, DOSE, OTHER, RESET, RESET_AND_DOSE = range(5)
"""The values of `EVID`."""
CLASSIC_BOLUS = [100 * compartment + 1 for compartment in range(1, 100)]
"""nlmixr's older data sets put the compartment into `EVID`."""


@dataclass(frozen=True)
class Events:
    """A table with its flags applied and taken out, and the options that name its columns."""

    frame: pd.DataFrame
    reading: Reading
    resets: pd.Index = field(default_factory=lambda: pd.Index([]))
    """The lines at which a subject starts afresh, after earlier rows."""
    left_out: dict[str, str] = field(default_factory=dict)
    regimen: pd.DataFrame = field(default_factory=pd.DataFrame)
    """The table's columns among `REGIMEN`, as numbers."""


def apply_flags(frame: pd.DataFrame, reading: Reading) -> Events:
    """A table that is no dosing table comes back as it is."""
    known = {name.upper(): name for name in frame}
    roles = (reading.columns, reading.inputs, reading.doses, reading.sequence, reading.time)
    declared = {name for option in roles for name in _capitals(option)}
    if (
        reading.doses is None
        and known.keys() >= {"ID", "TIME", "AMT", "DV"}
        and "AMT" not in declared
    ):
        reading = reading.given(doses=known["AMT"])
    if reading.doses is None and not known.keys() & {"MDV", "EVID"}:
        return Events(frame, reading)
    free = {name: column for name, column in known.items() if name not in declared}
    frame, left_out = _without_comments(frame, free)
    flags = {name: frame[column] for name, column in free.items() if name in FLAGS}
    amounts = [known[name] for name in _capitals(reading.doses) if name in known]
    frame = frame.assign(**{name: _without_codes(frame[name], reading) for name in amounts})
    doses = [_is_set(frame[name]) for name in amounts]
    if "DV" in known:
        reading = reading.otherwise(sequence=known.get("ID"))
        # Doses are often listed before the samples, so the order of the rows says nothing.
        if not reading.dt and not any(cells.is_dates(frame[name]) for name in frame):
            reading = reading.otherwise(time=free.get("TIME"))
    unmeasured = pd.Series(False, frame.index)
    for name in flags.keys() & {"MDV", "EVID"}:
        unmeasured |= _is_set(flags[name])
    _refuse_unhonoured(flags, doses, unmeasured)
    keys = [known[name] for name in _capitals(reading.sequence) if name in known]
    resets = _resets(frame, flags, doses, keys)
    frame = frame.drop(columns=[column.name for column in flags.values()])
    measured = _measured_columns(frame, reading, known, free)
    for name in measured:
        # By custom a dose's row has a 0 where it has no measurement.
        is_zero = ~_is_set(frame[name])
        frame[name] = cells.blanked(
            frame[name], unmeasured | (is_zero & sum(doses, 0 * is_zero).astype(bool))
        )
    kinds = next((flags[name] for name in OUTPUTS if name in flags), None)
    if kinds is not None and measured:
        frame, reading = _by_output(frame, reading, measured, kinds)
    elif "DV" in known:
        reading = reading.otherwise(columns=measured)
    regimen = pd.DataFrame({name: _numbers(flags[name]) for name in REGIMEN if name in flags})
    return Events(frame, reading, resets, left_out, regimen)


def _without_comments(
    frame: pd.DataFrame, free: dict[str, str]
) -> tuple[pd.DataFrame, dict[str, str]]:
    """NONMEM passes over the rows that have a `C` in the column `C`."""
    left_out = {}
    for name in (free[word] for word in COMMENTS if word in free):
        marks = cells.present(frame[name]).astype(str).str.upper()
        marks = marks[~marks.isin(UNSET)]
        # A `C` of zeros and ones is more likely a covariate.
        is_flag = (
            name.upper() != "C" and marks.isin(["1", "1.0", "TRUE"]).all()
        ) or not cells.is_numeric(frame[name])
        if is_flag and len(marks) < len(frame):
            frame = frame.drop(index=marks.index, columns=name)
            left_out[name] = f"a flag, with the {len(marks)} row(s) that it marks"
    return frame, left_out


def _without_codes(amounts: pd.Series, reading: Reading) -> pd.Series:
    return cells.blanked(amounts, codes.is_listed(_numbers(amounts).to_numpy(), reading.missing))


def _refuse_unhonoured(
    flags: dict[str, pd.Series], doses: list[pd.Series], unmeasured: pd.Series
) -> None:
    """`doses` marks the rows in which each dose column has an amount."""
    for name, column in flags.items():
        if name == STEADY_STATE and (rows := _is_set(column)).any():
            why = (
                f"line {rows.idxmax()} has a steady state. Give the doses before it by ADDL and II"
            )
        elif name in REGIMEN and not doses and (rows := _is_set(column)).any():
            why = f"line {rows.idxmax()} has no dose. Name the column of amounts in --doses"
        elif name in CENSORED and (rows := _is_set(column) & ~unmeasured).any():
            why = (
                f"line {rows.idxmax()} has a censored value. Mark such rows with an MDV of 1, or "
                f"give --ignore {column.name} to take them as measured"
            )
        elif name in ROUTES and any(column[rows].nunique() > 1 for rows in doses):
            why = "its doses go by several routes. Give each route its own column in --doses"
        else:
            continue
        raise UsageError(f"Column {column.name} cannot be honoured: {why}.")


def _resets(
    frame: pd.DataFrame, flags: dict[str, pd.Series], doses: list[pd.Series], keys: list[str]
) -> pd.Index:
    """Check `EVID`, and find its resets. One in a subject's first row has nothing to reset."""
    if "EVID" not in flags:
        return pd.Index([])
    written = _numbers(flags["EVID"])
    events = written.mask(written.isin(CLASSIC_BOLUS), DOSE)
    if (unknown := ~events.isin(range(RESET_AND_DOSE + 1))).any():
        why = f"line {unknown.idxmax()} is neither 0 to 4, nor a bolus such as 101"
    elif any(not events[rows].isin([DOSE, RESET_AND_DOSE]).all() for rows in doses):
        why = "it is not a dose in every row with an amount"
    elif any(written[rows & (written != events)].nunique() > 1 for rows in doses):
        why = "its doses go by several routes. Give each route its own column in --doses"
    elif not doses and (dosed := events.isin([DOSE, RESET_AND_DOSE])).any():
        why = f"line {dosed.idxmax()} is a dose. Name the column of amounts in --doses"
    else:
        is_later = frame.duplicated(keys) if keys else frame.index != frame.index[0]
        return frame.index[events.isin([RESET, RESET_AND_DOSE]) & is_later]
    raise UsageError(f"Column {flags['EVID'].name} cannot be honoured: {why}.")


def _measured_columns(
    frame: pd.DataFrame, reading: Reading, known: dict[str, str], free: dict[str, str]
) -> list[str]:
    """Those that the flags speak of."""
    asked = [known[name] for name in _capitals(reading.columns) if name in known]
    if asked or "DV" in known:
        return asked or [known["DV"]]
    others = [column for name, column in free.items() if name != "TIME" and column in frame]
    subjects = [known[name] for name in _capitals(reading.sequence) or ["ID"] if name in known]
    numeric = [name for name in others if cells.is_numeric(frame[name])]
    if not subjects:
        return numeric
    return [name for name in numeric if frame.groupby(subjects)[name].nunique().max() > 1]


def _by_output(
    frame: pd.DataFrame, reading: Reading, measured: list[str], kinds: pd.Series
) -> tuple[pd.DataFrame, Reading]:
    """A flag may name several outputs, each of which becomes a channel."""
    value, asked = measured[0], [name for name in names_in(reading.columns) if name not in frame]
    names = kinds.astype(str).str.replace(r"^(\d+)(\.0)?$", rf"{value}\1", regex=True)
    outputs = natsorted(names[cells.present(frame[value]).index].unique())
    if _capitals(asked) == _capitals(measured):  # they differ in the case of letters alone
        asked = []
    if not asked and len(outputs) < 2:
        return frame, reading.given(columns=measured)
    if len(measured) > 1:
        raise UsageError(
            f"Column {kinds.name} names several outputs, but any of {', '.join(measured)} could "
            "hold their values. Leave the others out with --ignore."
        )
    channels = {name: cells.blanked(frame[value], names != name) for name in asked or outputs}
    return frame.drop(columns=value).assign(**channels), reading.given(columns=list(channels))


def _capitals(option: Any) -> list[str]:
    return [name.upper() for name in names_in(option)]


def _numbers(column: pd.Series) -> pd.Series:
    """0 where a cell is empty or says no, and NaN where it is no number."""
    filled = cells.present(column)
    filled = filled[~filled.astype(str).str.upper().isin(UNSET)]
    return cells.rough_numbers(filled).reindex(column.index, fill_value=0)


def _is_set(column: pd.Series) -> pd.Series:
    return _numbers(column) != 0
