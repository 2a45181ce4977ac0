"""The usual pharmacometric table: `ID`, `TIME`, `AMT` and `DV`, with its flags."""

from __future__ import annotations

import warnings

import pandas as pd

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
OBSERVATION, DOSE, OTHER_EVENT = 0, 1, 2


def interpreted(frame: pd.DataFrame, reading: Reading) -> tuple[pd.DataFrame, Reading]:
    """If the table has doses: with its flags applied and taken out, and its roles named."""
    known = {name.upper(): name for name in frame}
    if reading.doses is None:
        named = f"{reading.columns} {reading.inputs}".upper()
        if not known.keys() >= {"ID", "TIME", "AMT", "DV"} or "AMT" in named:
            return frame, reading
        if reading.columns is not None:
            warnings.warn(f"{known['AMT']} is left out. --doses makes it doses.", stacklevel=1)
            return frame, reading
        reading = reading.given(doses=known["AMT"])
    if "DV" in known:
        reading = reading.otherwise(sequence=known.get("ID"))

    def is_set(name: str, usual: tuple[int, ...] = (0,)) -> pd.Series:
        if name not in known:
            return pd.Series(False, frame.index)
        text = cells.present(frame[known[name]]).replace(",", ".", regex=True)
        unusual = ~pd.to_numeric(text, errors="coerce").isin(usual)
        return unusual.reindex(frame.index, fill_value=False)

    declared = f"{reading.columns} {reading.inputs} {reading.doses}"
    for name, meaning in UNHONOURED.items():
        if is_set(name).any() and known[name] not in declared:
            line = is_set(name).idxmax()
            raise UsageError(f"Column {known[name]} cannot be honoured: line {line} has {meaning}.")
    if (odd := is_set("EVID", (OBSERVATION, DOSE, OTHER_EVENT))).any():
        raise UsageError(
            f"Column {known['EVID']} cannot be honoured in line {odd.idxmax()}: only 0, 1 and 2 "
            "are. After a reset, give the subject a new ID."
        )
    dosed = is_set("AMT")
    if "EVID" in known and (odd := dosed & is_set("EVID", (DOSE,))).any():
        raise UsageError(f"Line {odd.idxmax()} has an amount, but its {known['EVID']} is not 1.")
    if "CMT" in known and frame[known["CMT"]][dosed].nunique() > 1:
        raise UsageError(
            f"Column {known['CMT']} cannot be honoured: it sends doses to several compartments. "
            "Give each its own column, and name them all in --doses."
        )
    if "DV" in known:
        # By custom a dose's row has a 0 where it has no measurement.
        unmeasured = is_set("MDV") | is_set("EVID") | (dosed & ~is_set("DV"))
        frame = frame.assign(**{known["DV"]: _blanked(frame[known["DV"]], unmeasured)})
        frame, reading = _by_output(frame, reading, known)
    flags = [known[name] for name in ("MDV", "EVID", "CMT", "DVID", *UNHONOURED) if name in known]
    return frame.drop(columns=[name for name in flags if name not in declared]), reading


def _by_output(
    frame: pd.DataFrame, reading: Reading, known: dict[str, str]
) -> tuple[pd.DataFrame, Reading]:
    """`DVID` or `CMT` may name several outputs, each of which becomes a channel."""
    value, kind = known["DV"], known.get("DVID", known.get("CMT"))
    asked = reading.columns.split(",") if isinstance(reading.columns, str) else reading.columns
    if asked is not None and [str(name).upper() for name in asked] == ["DV"]:
        asked = None
    if kind is None:
        return frame, reading.otherwise(columns=[value])
    names = frame[kind].astype(str).str.replace(r"^(\d+)(\.0)?$", rf"{value}\1", regex=True)
    outputs = list(names[cells.present(frame[value]).index].unique())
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
