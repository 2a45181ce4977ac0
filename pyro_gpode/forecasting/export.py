"""Forecasts as tables and files."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np
import pandas as pd

from pyro_gpode.data.labels import Labels
from pyro_gpode.data.observation import Observation
from pyro_gpode.data.outputs import output_file
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError
from pyro_gpode.forecasting.quantiles import quantiles

QUANTILES = (5, 25, 50, 75, 95)


def check_format(path: Path, observation: Observation) -> None:
    if path.suffix.lower() not in observation.formats:
        formats = " or ".join(observation.formats)
        raise UsageError(
            f"{path} must end in {formats}, since the forecast is of {observation.name}."
        )


def summary_table(
    data: Sequences, names: list[str], mean: np.ndarray, samples: np.ndarray
) -> pd.DataFrame:
    """The data's ids and times, then the mean and quantiles of each named quantity."""
    labels, real = data.labels, np.isfinite(data.t)
    keys = labels.key_columns(real.nonzero()[0]) if labels.sequence or len(real) > 1 else []
    columns = [(labels.time, labels.as_given(data.t[real]))]
    levels = quantiles(samples[:, real], np.divide(QUANTILES, 100))
    for c, name in enumerate(names):
        columns.append((f"{name}_mean", mean[real][:, c]))
        columns += [
            (f"{name}_q{q:02}", level[:, c]) for q, level in zip(QUANTILES, levels, strict=True)
        ]
    return pd.concat([*keys, *(pd.Series(values, name=name) for name, values in columns)], axis=1)


def save_table(table: pd.DataFrame, path: Path, *sources: Labels) -> None:
    table = table.rename(columns=_as_text)
    for place, kind in enumerate(table.dtypes):
        if kind.kind == "O":
            table.isetitem(place, table.iloc[:, place].astype(str).map(_as_text))
    with output_file(path, *sources) as file:
        table.to_csv(file, index=False)


def _as_text(cell: str) -> str:
    """A spreadsheet would run `=1+1` as a formula, and shows it as text after an apostrophe."""
    return (
        "'" + cell
        if re.match(r"\s*[-=+@]", cell) and not re.fullmatch(r"[-+][\d.]+", cell)
        else cell
    )
