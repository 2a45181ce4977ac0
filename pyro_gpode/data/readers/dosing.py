"""The usual pharmacometric table: `ID`, `TIME`, `AMT` and `DV`, with its flags."""

from __future__ import annotations

import warnings
from typing import Any

import pandas as pd
from natsort import natsorted

from pyro_gpode.data.readers import cells
from pyro_gpode.errors import UsageError
from pyro_gpode.settings import Reading

UNHONOURED = {
    "SS": "a steady state. Write out the doses that lead to it",
    "ADDL": "further doses. Write a row for each",
    "II": "an interval between doses. Write a row for each dose",
    "RATE": "an infusion. Give its rate in --inputs, with a row where it ends, and no amount",
    "DUR": "an infusion. Give its rate in --inputs, with a row where it ends, and no amount",
    "TINF": "an infusion. Give its rate in --inputs, with a row where it ends, and no amount",
    "CENS": "a censored value. Remove those rows",
    "BLQ": "a censored value. Remove those rows",
}
FLAGS = ("MDV", "EVID", "CMT", "DVID", *UNHONOURED)
EVENTS, DOSE = (0, 1, 2), 1


def interpreted(frame: pd.DataFrame, reading: Reading) -> tuple[pd.DataFrame, Reading]:
    """If the table has doses: with its flags applied and taken out, and its roles named."""
    known = {name.upper(): name for name in frame}
    declared = {*_names(reading.columns), *_names(reading.inputs), *_names(reading.doses)}
    if reading.doses is None:
        if not known.keys() >= {"ID", "TIME", "AMT", "DV"} or "AMT" in declared:
            return frame, reading
        if reading.columns is not None:
            warnings.warn(f"{known['AMT']} is left out. --doses makes it doses.", stacklevel=1)
            return frame, reading
        reading = reading.given(doses=known["AMT"])
    flags = {name: frame[known[name]] for name in FLAGS if name in known.keys() - declared}
    doses = [_is_set(frame[known[name]]) for name in _names(reading.doses) if name in known]
    _refuse_unhonoured(flags, doses)
    if "DV" in known:
        # By custom a dose's row has a 0 where it has no measurement.
        value = frame[known["DV"]]
        unmeasured = [dosed & ~_is_set(value) for dosed in doses]
        unmeasured += [_is_set(flags[name]) for name in ("MDV", "EVID") if name in flags]
        for rows in unmeasured:
            value = _blanked(value, rows)
        reading = reading.otherwise(sequence=known.get("ID"))
        frame, reading = _by_output(frame.assign(**{known["DV"]: value}), reading, known)
    return frame.drop(columns=[known[name] for name in flags]), reading


def _refuse_unhonoured(flags: dict[str, pd.Series], doses: list[pd.Series]) -> None:
    """`doses` marks the rows in which each dose column has an amount."""
    for name, column in flags.items():
        if name in UNHONOURED and (rows := _is_set(column)).any():
            why = f"line {rows.idxmax()} has {UNHONOURED[name]}"
        elif name == "EVID" and (rows := ~_numbers(column).isin(EVENTS)).any():
            why = f"line {rows.idxmax()} is not 0, 1 or 2. After a reset, give the subject a new ID"
        elif name == "EVID" and any((_numbers(column)[rows] != DOSE).any() for rows in doses):
            why = "it is not 1 in every row with an amount"
        elif name == "CMT" and any(column[rows].nunique() > 1 for rows in doses):
            why = "it sends doses to several compartments. Give each its own column in --doses"
        else:
            continue
        raise UsageError(f"Column {column.name} cannot be honoured: {why}.")


def _names(option: Any) -> list[str]:
    """The columns that an option names, in capitals."""
    if option is None:
        return []
    names = option if pd.api.types.is_list_like(option) else str(option).split(",")
    return [str(name).strip().upper() for name in names]


def _numbers(column: pd.Series) -> pd.Series:
    """0 where a cell is empty, and NaN where it is no number."""
    filled = cells.present(column).replace(",", ".", regex=True)
    return pd.to_numeric(filled, errors="coerce").astype(float).reindex(column.index, fill_value=0)


def _is_set(column: pd.Series) -> pd.Series:
    return _numbers(column) != 0


def _by_output(
    frame: pd.DataFrame, reading: Reading, known: dict[str, str]
) -> tuple[pd.DataFrame, Reading]:
    """`DVID` or `CMT` may name several outputs, each of which becomes a channel."""
    value, kind = known["DV"], known.get("DVID", known.get("CMT"))
    asked = reading.columns.split(",") if isinstance(reading.columns, str) else reading.columns
    if _names(asked) == ["DV"]:
        asked = None
    if kind is None:
        return frame, reading.otherwise(columns=[value])
    names = frame[kind].astype(str).str.replace(r"^(\d+)(\.0)?$", rf"{value}\1", regex=True)
    outputs = natsorted(names[cells.present(frame[value]).index].unique())
    if asked is None and len(outputs) < 2:
        return frame, reading.given(columns=[value])
    channels = {
        name: _blanked(frame[value], names != name)
        for name in asked or outputs
        if name not in frame
    }
    return frame.drop(columns=value).assign(**channels), reading.given(columns=asked or outputs)


def _blanked(column: pd.Series, where: pd.Series) -> pd.Series:
    return column.mask(where, "") if column.dtype == object else column.mask(where)
