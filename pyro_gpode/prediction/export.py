"""Forecasts as tables and files."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from pyro_gpode.errors import UsageError
from pyro_gpode.files import replacing

if TYPE_CHECKING:
    from pyro_gpode.prediction.forecast import Forecast

QUANTILES = (5, 25, 50, 75, 95)


def check_format(path: Path, images: bool) -> None:
    if path.suffix.lower() not in (".npz", ".csv")[: 1 if images else 2]:
        raise UsageError(
            f"{path} must end in .npz"
            + (", since the forecast is of images." if images else " or .csv.")
        )


def to_frame(forecast: Forecast) -> pd.DataFrame:
    labels, real = forecast.data.labels, np.isfinite(forecast.t)
    if forecast.data.is_images:
        raise UsageError("A forecast of images has no table. Use its arrays.")
    names = labels.key_columns(real.nonzero()[0]) if labels.sequence or len(real) > 1 else []
    columns = [(labels.time, labels.as_given(forecast.t[real]))]
    levels = np.percentile(forecast.samples[:, real], QUANTILES, axis=0)
    for c, name in enumerate(labels.channels):
        columns.append((f"{name}_mean", forecast.mean[real][:, c]))
        columns += [
            (f"{name}_q{q:02}", level[:, c]) for q, level in zip(QUANTILES, levels, strict=True)
        ]
    return pd.concat([*names, *(pd.Series(values, name=name) for name, values in columns)], axis=1)


def save(forecast: Forecast, path: Path) -> None:
    check_format(path, forecast.data.is_images)
    with replacing(path) as file:
        if path.suffix.lower() == ".npz":
            np.savez(
                file,
                t=forecast.t,
                mean=forecast.mean,
                samples=forecast.samples,
                latent=forecast.latent,
            )
            return
        frame = to_frame(forecast).rename(columns=_as_text)
        for place, kind in enumerate(frame.dtypes):
            if kind.kind == "O":
                frame.isetitem(place, frame.iloc[:, place].astype(str).map(_as_text))
        frame.to_csv(file, index=False)


def _as_text(cell: str) -> str:
    """A spreadsheet would run `=1+1` as a formula, and shows it as text after an apostrophe."""
    return (
        "'" + cell
        if re.match(r"\s*[-=+@]", cell) and not re.fullmatch(r"[-+][\d.]+", cell)
        else cell
    )
