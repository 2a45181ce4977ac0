"""From users' files to `Sequences`."""

from __future__ import annotations

import numbers
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pyro_gpode.data.arrays import unmasked
from pyro_gpode.data.readers import arrays, containers, frames, layouts, tables, text
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError, check_size
from pyro_gpode.settings import Reading, flag


def read(source: Any, **options: Any) -> Sequences:
    """Read a file, a folder of frames, a table or an array, or a list of them.

    Tables take `time`, `sequence`, `columns`, `inputs`, `doses` and `dt`; if a file is ambiguous,
    `separator`, `decimal`, `date_format`, `skip_rows`, `sheet` and `encoding`. Frames take `size`,
    `colour` and `dt`. An array is laid out as for `Sequences`, or is one sequence.
    """
    data = _read(source, Reading().given(**options))
    if data is not source:
        layouts.warn_of_codes(data)
    return data


def _read(source: Any, reading: Reading) -> Sequences:
    if not isinstance(source, list | tuple) or (source and _is_number(source[0])):
        return _read_one(source, reading)
    if not source:
        raise UsageError("The list of data is empty.")
    first = _read_one(source[0], reading)
    if len(source) > 1 and first.is_images and first.t.size == 1:
        raise UsageError("Each file is a sequence, but these are single frames. Give their folder.")
    as_first = Reading().given(**first.labels.reading)
    parts = [first, *(_read_one(item, as_first) for item in source[1:])]
    names = [
        Path(s).stem if isinstance(s, str | os.PathLike) else str(i) for i, s in enumerate(source)
    ]
    return (
        first
        if len(parts) == 1
        else _joined(parts, names if len(set(names)) == len(names) else list(map(str, source)))
    )


def kind_of(source: Any) -> str:
    """`table`, `array` or `frames`. Of several sources, that of the first."""
    if isinstance(source, list | tuple):
        return kind_of(source[0]) if source else "array"
    if not isinstance(source, str | os.PathLike):
        return "table" if containers.is_table(source) else "array"
    path = Path(source)
    if path.is_dir():
        return "frames" if frames.listed(path) else kind_of(frames.entries(path))
    if path.suffix.lower() in (".npz", ".npy"):
        return "array"
    return "frames" if path.suffix.lower() in (*frames.VIDEOS, *frames.IMAGES) else "table"


def _read_one(source: Any, reading: Reading) -> Sequences:
    if isinstance(source, Sequences):
        return source
    if containers.is_table(source):
        frame, reading = containers.as_frame(source, reading)
        return tables.sequences(text.Table.of_frame(frame), reading)
    if containers.library_of(source) == "xarray" and containers.image_axes(source):
        return arrays.of_arrays(containers.as_images(source, reading), reading)
    if not isinstance(source, str | os.PathLike):
        _only(reading, "an array", "dt")
        return arrays.of_arrays({"y": unmasked(source)}, reading)
    path = Path(source)
    if not path.exists():
        raise UsageError(f"There is no file or folder {path}.")
    try:
        if path.is_dir() and (inside := _sequences_in(path)):
            return _read(inside, reading)
        if kind_of(path) == "frames":
            _only(reading, "frames", "dt", "size", "colour")
            return frames.sequences(path, reading)
        if kind_of(path) == "array":
            _only(reading, "arrays", "dt")
            return arrays.of_arrays(arrays.load(path, ("y", "t", "u")), reading)
        return tables.sequences(text.Table.of_file(path, reading), reading)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror or error}") from None
    except UsageError as error:
        error.args = (f"{path}: {error}",)
        raise


def _is_number(item: Any) -> bool:
    return item is None or isinstance(item, numbers.Real) or getattr(item, "shape", None) == ()


def _sequences_in(folder: Path) -> list[Path]:
    """The folder's tables, videos and folders, or nothing if it is itself a sequence of frames."""
    kinds, images = (*frames.VIDEOS, *text.TABLES), frames.listed(folder)
    others = [p for p in frames.entries(folder) if p.is_dir() or p.suffix.lower() in kinds]
    if not images and not others:
        raise UsageError("The folder holds no images, videos or tables.")
    if 0 < len(images) <= len(others):
        raise UsageError(
            f"The folder holds both {images[0].name} and {others[0].name}. Name the files to read."
        )
    return [] if images else others


def _only(reading: Reading, what: str, *allowed: str) -> None:
    for name in sorted(reading.chosen().keys() - set(allowed)):
        raise UsageError(f"{flag(name)} does not apply to {what}. Leave it out.")


def _joined(parts: list[Sequences], names: list[str]) -> Sequences:
    first, longest = parts[0], max(part.t.shape[1] for part in parts)
    for name, part in zip(names, parts, strict=True):
        if (part.y.shape[2:], part.u.shape[2], part.labels.dates) != (
            first.y.shape[2:],
            first.u.shape[2],
            first.labels.dates,
        ):
            raise UsageError(
                f"{name} differs from {names[0]} in its channels, image size, inputs or kind of "
                "time."
            )
    check_size(
        sum(map(len, parts)) * longest * first.y[0, 0].size,
        "The number of values",
        "Read fewer files.",
    )
    y, t, u = (
        np.concatenate([getattr(part.padded(longest), name) for part in parts]) for name in "ytu"
    )
    ids = [
        name if len(p) == 1 else f"{name}/{own}"
        for name, p in zip(names, parts, strict=True)
        for own in p.labels.ids
    ]
    left_out = {name: why for part in parts for name, why in part.labels.left_out.items()}
    return Sequences(y, t, u, replace(first.labels, ids=ids, left_out=left_out))
