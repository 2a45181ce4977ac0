"""Forecasts and figures may replace earlier ones, but never data.

A file is judged by what it holds and not by its path. That also protects data which was moved,
extended, or loaded by the user's own code, and a run has no need to remember where it came from.
"""

from __future__ import annotations

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import pandas as pd
from PIL import Image

from pyro_gpode.data.files import replacing, writing
from pyro_gpode.data.labels import Labels
from pyro_gpode.errors import UsageError

FORECAST_ARRAYS = {"t.npy", "mean.npy", "samples.npy", "latent.npy"}
FORECAST_COLUMNS = ("_mean", "_q05", "_q95")


@contextmanager
def output_file(path: Path, *sources: Labels) -> Iterator[BinaryIO]:
    """The file for something that was made from the data with these labels."""
    check_output(path, *sources)
    with replacing(path, [guard for labels in sources for guard in labels.guards]) as file:
        yield file


def check_output(path: Path, *sources: Labels) -> None:
    judges = {".csv": _is_data_table, ".npz": _is_data_archive}
    holds_data = judges.get(path.suffix.lower(), _is_source_frame)
    with writing(path):
        if path.is_file() and holds_data(path, sources):
            raise UsageError(
                f"{path} holds data and not an earlier forecast, so it is not replaced. Write to "
                "another file, or delete this one first."
            )


def _is_data_table(path: Path, sources: tuple[Labels, ...]) -> bool:
    """Any text, unless it is a forecast that was not itself used as data."""
    try:
        top = pd.read_csv(path, nrows=1, encoding_errors="replace")
    except pd.errors.EmptyDataError:
        return False
    except pd.errors.ParserError:
        return True
    is_forecast = all(top.columns.str.endswith(ending).any() for ending in FORECAST_COLUMNS)
    was_read = any(labels.channels and set(labels.channels) <= set(top) for labels in sources)
    return was_read or not is_forecast


def _is_data_archive(path: Path, sources: tuple[Labels, ...]) -> bool:
    if not zipfile.is_zipfile(path):
        return path.stat().st_size > 0
    with zipfile.ZipFile(path) as archive:
        names = set(archive.namelist())
    was_read = any(
        "columns" in labels.reading and f"{labels.reading['columns']}.npy" in names
        for labels in sources
    )
    return was_read or "y.npy" in names or not names >= FORECAST_ARRAYS


def _is_source_frame(path: Path, sources: tuple[Labels, ...]) -> bool:
    """A picture or a film of the size that the data's frames have in their files."""
    sizes = [sorted(labels.frame_size) for labels in sources if labels.frame_size]
    if not sizes:
        return False
    try:
        with Image.open(path) as image:
            return sorted(image.size) in sizes  # a photograph may be stored on its side
    except Image.UnidentifiedImageError:
        return False
