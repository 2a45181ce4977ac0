"""Tables of other libraries, and xarray's labelled arrays, as pandas frames."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pyro_gpode.data.readers.roles import IDENTIFIER
from pyro_gpode.data.readers.times import is_time_name
from pyro_gpode.errors import UsageError
from pyro_gpode.settings import Reading

IMAGE_AXES = (("y", "x"), ("height", "width"))


def library_of(source: Any) -> str:
    return type(source).__module__.partition(".")[0]


def is_table(source: Any) -> bool:
    if isinstance(source, dict):
        return _holds_columns(source)
    if library_of(source) == "xarray":
        return hasattr(source, "data_vars") or not (is_positional(source) or image_axes(source))
    is_arrow = library_of(source) == "pyarrow" and hasattr(source, "column_names")
    return (
        isinstance(source, pd.DataFrame | pd.Series) or library_of(source) == "polars" or is_arrow
    )


def _holds_columns(source: dict[Any, Any]) -> bool:
    """Whether a dict has vectors of one length, and not just the `y`, `t` and `u` of an array."""
    columns = list(source.values())
    are_vectors = all(
        isinstance(column, list | range | pd.Series | pd.Index | np.ndarray)
        and getattr(column, "ndim", 1) == 1
        and len(column) == len(columns[0]) > 0
        and np.ndim(next(iter(column))) == 0
        for column in columns
    )
    return are_vectors and len(columns) > 1 and not ("y" in source and source.keys() <= set("ytu"))


def is_positional(array: Any) -> bool:
    """Whether an xarray has no names of its own for its dimensions."""
    return all(str(name).startswith("dim_") for name in array.dims)


def image_axes(array: Any) -> tuple[str, str] | None:
    return next((axes for axes in IMAGE_AXES if set(axes) <= set(array.dims)), None)


def as_frame(source: Any, reading: Reading) -> tuple[pd.DataFrame, Reading]:
    if library_of(source) == "xarray":
        return _from_xarray(source, reading)
    if library_of(source) == "polars":
        table = source.lazy().collect() if hasattr(source, "lazy") else source.to_frame()
        return pd.DataFrame(table.to_dict(as_series=False)), reading  # it needs no pyarrow
    return (
        source.to_pandas() if library_of(source) == "pyarrow" else pd.DataFrame(source)
    ), reading


def as_images(array: Any, reading: Reading) -> tuple[np.ndarray, Any, str]:
    """The values, the times and the axes of an xarray that has the axes of an image."""
    time, pixels = _time_axis(array, reading), image_axes(array) or ()
    colours = [name for name in array.dims if name in ("channel", "band", "colour", "color", "rgb")]
    others = [name for name in array.dims if name not in (time, *pixels, *colours)]
    y = array.transpose(*others, time, *colours, *pixels).to_numpy()
    axes = "NTCHW" if colours else "NTHW"
    return y.reshape(-1, *y.shape[len(others) :]), array.indexes.get(time), axes


def _from_xarray(source: Any, reading: Reading) -> tuple[pd.DataFrame, Reading]:
    """A Dataset's variables are the channels. A DataArray has them along one dimension."""
    time = _time_axis(source, reading)
    others = [str(name) for name in source.dims if name != time]
    if not hasattr(source, "data_vars"):
        named = reading.sequence or [name for name in others if IDENTIFIER.fullmatch(name)]
        named = named.split(",") if isinstance(named, str) else named
        channels = [name for name in others if name not in named]
        if not named and len(channels) == 2 and source.dims[1] == time:
            channels = channels[1:]  # the order of a plain array
        if len(channels) > 1:
            raise UsageError(
                f"Any of the dimensions {', '.join(channels)} could hold the channels. Name the "
                "others with sequence=."
            )
        others = [name for name in others if name not in channels]
        source = (
            source.to_dataset(channels[0])
            if channels
            else source.to_dataset(name=source.name or "y0")
        )
    frame = source.reset_coords(drop=True).to_dataframe([*others, time]).reset_index()
    return frame, replace(reading, time=time, dt=None, sequence=reading.sequence or others or None)


def _time_axis(source: Any, reading: Reading) -> str:
    if reading.time in source.dims:
        return reading.time
    dated = [name for name in source.dims if source[name].dtype.kind in "mM"]
    named = dated or [name for name in source.dims if is_time_name(str(name)) or name == "frame"]
    if len(source.dims) == 1:
        named = list(source.dims)
    if len(named) != 1 or reading.time:
        names = ", ".join(map(str, source.dims))
        raise UsageError(f"Which of the dimensions {names} is the time? Name it with time=.")
    return str(named[0])
