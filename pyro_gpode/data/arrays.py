"""What users hold their numbers in, as plain NumPy arrays."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pyro_gpode.data.dates import seconds
from pyro_gpode.data.labels import Labels
from pyro_gpode.data.zones import zone_of
from pyro_gpode.errors import UsageError


def unmasked(values: Any) -> np.ndarray:
    """A plain array, with NaN where a value is masked or None, and after short sequences."""
    if hasattr(values, "detach"):  # a tensor, which may need a gradient or be on a GPU
        tensor = values.detach().cpu()
        is_half = tensor.is_floating_point() and tensor.element_size() < 4  # NumPy has no bfloat16
        return (tensor.float() if is_half else tensor).numpy()
    if isinstance(values, list | tuple) and values and np.ndim(values[0]):
        return _stacked([unmasked(part) for part in values])
    if isinstance(values, list | tuple):
        values = [np.nan if item is None or item is np.ma.masked else item for item in values]
    if not isinstance(values, np.ma.MaskedArray) or not np.ma.is_masked(values):
        return np.asarray(values)
    pixels = values.dtype == np.uint8 and values.ndim > 3
    return (values / (255.0 if pixels else 1.0)).filled(np.nan)


def as_times(t: Any, labels: Labels) -> tuple[np.ndarray, Labels]:
    """Times as numbers, and the labels with what it takes to show them as they came."""
    if isinstance(t, list | tuple) and t and np.ndim(t[0]):
        parts = [as_times(part, labels) for part in t]
        return _stacked([times for times, _ in parts]), parts[0][1]
    values = unmasked(t)
    if values.dtype.kind not in "mMO" or not values.size:
        return values, labels
    flat = pd.Series(values.ravel())
    kind = pd.api.types.infer_dtype(flat)
    if kind in ("timedelta", "timedelta64"):
        return seconds(flat).reshape(values.shape), replace(labels, time_type="timedelta")
    if kind not in ("datetime", "datetime64", "date", "period"):
        return values, labels
    time_type = {"date": "date", "period": str(flat.dtype)}.get(kind)
    zone = zone_of(flat.dropna().iloc[-1]) if flat.notna().any() else None
    labels = replace(labels, dates=True, timezone=zone or labels.timezone, time_type=time_type)
    return seconds(flat).reshape(values.shape), labels


def _stacked(parts: list[np.ndarray]) -> np.ndarray:
    if len({part.shape for part in parts}) == 1:
        return np.stack(parts)
    if len({part.shape[1:] for part in parts}) > 1 or not all(part.ndim for part in parts):
        raise UsageError("Sequences may differ in length, but these differ in the shape of a row.")
    padded = np.full((len(parts), max(map(len, parts)), *parts[0].shape[1:]), np.nan)
    for row, part in zip(padded, parts, strict=True):
        row[: len(part)] = part / 255 if part.dtype == np.uint8 and part.ndim > 2 else part
    return padded
