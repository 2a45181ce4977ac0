"""What a user gives to `read`, taken apart into tables, arrays and films."""

from __future__ import annotations

import numbers
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from natsort import natsorted, ns
from PIL import Image

from pyro_gpode.data.arrays import unmasked
from pyro_gpode.data.readers import archives, arrays, containers, frame_times, frames, tables, text
from pyro_gpode.data.readers.arrays import Arrays
from pyro_gpode.data.readers.axes import COLOURS, LEAST_SIDE
from pyro_gpode.data.readers.pixels import Clips, Model
from pyro_gpode.data.readers.table import table_from_frame
from pyro_gpode.data.readers.video import VIDEOS
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError, check_size
from pyro_gpode.settings import Reading, flag

Part = Sequences | Clips

_PICTURE_OPTIONS = {"size", "colour", "levels", "frames"}
OPTIONS = {
    "tables": set(Reading.__dataclass_fields__) - _PICTURE_OPTIONS - {"axes", "plane"},
    "arrays": {"dt", "axes", "time", "columns", "inputs", "ignore", "missing", "timezone"}
    | _PICTURE_OPTIONS,
    "frames": {"dt", "plane"} | _PICTURE_OPTIONS,
}
"""Those that apply to each kind of source."""


@dataclass
class Reader:
    """Reads the sources of one data set. Each is read as the run's data was, or as the first."""

    given: Reading
    """What the user says now."""
    trained: Sequences | None = None
    parts: list[Part] = field(default_factory=list)
    names: list[Path] = field(default_factory=list)
    """For each part, its file or folder, or its place in a list."""
    files: list[Path] = field(default_factory=list)

    def add(self, source: Any, name: Path) -> None:
        if isinstance(source, Sequences):
            self._keep(source, name)
        elif isinstance(source, str | os.PathLike):
            self._add_path(Path(source))
        elif isinstance(source, list | tuple):
            self._add_list(source, name)
        elif containers.is_table(source):
            frame, reading = containers.as_frame(source, self.options("tables"))
            self._keep(
                tables.sequences(table_from_frame(frame, reading), reading, self._groups), name
            )
        elif containers.library_of(source) == "xarray" and containers.image_axes(source):
            y, t, axes = containers.as_images(source, self.given)
            self._add_arrays(Arrays(y, t), name, axes)
        elif isinstance(source, Mapping):
            self._add_arrays(arrays.named_arrays(source, self._naming(source)), name)
        else:
            for option in self.given.chosen().keys() & {"time", "columns", "inputs"}:
                raise UsageError(f"{flag(option)} does not apply to an array. Leave it out.")
            self._add_arrays(Arrays(unmasked(source)), name)

    def options(self, kind: str) -> Reading:
        """The user's, on top of those that the run's data or the first part was read with."""
        given = self.given.chosen()
        for name in sorted(given.keys() - OPTIONS[kind]):
            raise UsageError(f"{flag(name)} does not apply to {kind}. Leave it out.")
        like = self.parts[0] if self.parts else self.trained
        stored = {} if like is None else like.labels.reading
        if kind == "tables":
            inherited = {name: value for name, value in stored.items() if name in OPTIONS[kind]}
            if given.keys() & {"time", "dt"}:
                inherited = {k: v for k, v in inherited.items() if k not in ("time", "dt")}
            if like is not None and like.labels.timezone:
                inherited["timezone"] = like.labels.timezone
        else:
            inherited = {
                name: stored[name] for name in ("dt", "missing", "plane") if name in stored
            }
            if self.trained is not None and self.trained.spacing not in (1, inherited.get("dt")):
                inherited.setdefault("dt", self.trained.spacing)
        return Reading().given(**inherited | given)

    @property
    def _like(self) -> Model | None:
        if self.trained is not None:
            return self.trained
        return next((part for part in self.parts if isinstance(part, Clips)), None)

    @property
    def _groups(self) -> list[str]:
        """The inputs that are known to be groups, also where their levels look like numbers."""
        known = [*self.parts, *([] if self.trained is None else [self.trained])]
        return [name for part in known for name in part.labels.groups]

    def _keep(self, part: Part, name: Path) -> None:
        self.parts.append(part)
        self.names.append(name)

    def _naming(self, content: Mapping[Any, Any]) -> Reading:
        """With the run's names of arrays, where this mapping has them too."""
        stored = self.trained.labels.reading if self.trained is not None else {}
        names = {
            option: stored[option]
            for option in ("time", "columns", "inputs")
            if isinstance(stored.get(option), str) and stored[option] in content
        }
        return self.given.otherwise(ignore=stored.get("ignore"), **names)

    def _add_arrays(self, content: Arrays, name: Path, axes: str | None = None) -> None:
        if content.t is not None and self.given.dt:
            raise UsageError("--dt is for data with no times, but this has them. Leave it out.")
        reading = self._array_options(content.y)
        axes = axes or arrays.axes_of(content, reading, self._like)
        self._keep(arrays.read_arrays(content, axes, reading, self._like), name)

    def _array_options(self, y: np.ndarray) -> Reading:
        reading = self.options("arrays")
        known = self.trained.labels.reading.get("axes", "") if self.trained is not None else ""
        return reading.otherwise(axes=known) if len(known) == y.ndim else reading

    def _add_list(self, items: list[Any] | tuple[Any, ...], name: Path) -> None:
        if not items:
            raise UsageError("The list of data is empty.")
        if all(map(_is_number, items)):
            self._add_arrays(Arrays(unmasked(items)), name)
            return
        if all(map(_is_record, items)):
            self.add(pd.DataFrame(items), name)
            return
        if all(isinstance(item, str | os.PathLike) for item in items):
            if len(items) > 1 and all(
                Path(item).is_file() and frames.is_still(Path(item)) for item in items[:2]
            ):
                raise UsageError(
                    "Each file is a sequence, but these are single frames. Give their folder."
                )
        elif all(item is None or _is_array(item) for item in items):
            values = [None if item is None else _as_array(item) for item in items]
            if isinstance(items, tuple) and _are_times_and_values(values):
                raise UsageError(
                    'This pair may be times and values. Give {"t": t, "y": y} if it is, or a list '
                    "if these are two sequences."
                )
            stack = _stacked(values)
            if stack is not None and (axes := self._axes_of_rows(stack, items)):
                self._add_arrays(Arrays(stack), name, axes)
                return
            if any(item is None for item in items):
                raise UsageError("The list holds None, but its items are not rows of one shape.")
        for place, item in enumerate(items):
            self.add(item, name / str(place))

    def _axes_of_rows(self, stack: np.ndarray, items: Any) -> str | None:
        """The axes of a list's stacked items, if they are rows or frames and not sequences."""
        reading = self._array_options(stack)
        if reading.axes:
            return reading.axes.upper() if len(reading.axes) == stack.ndim else None
        event = self.trained.y.shape[2:] if self.trained is not None else None
        if stack.ndim == 2:
            count, length = stack.shape
            if event is not None:
                return "TC" if (length,) == event else None
            if any(item is None for item in items) or (length <= max(COLOURS) < count):
                return "TC"
            if count <= length:
                return None
            raise UsageError(
                f"The list could hold {count} rows of {length} channels, or {count} sequences of "
                f'{length} rows. Give axes="TC" for the first, or axes="NT".'
            )
        if event is None and stack.ndim == 5 and stack.shape[1:3] in ((1, 1), (1, 3)):
            return "TNCHW"  # each frame comes as a batch of one, as networks give them
        is_one_vector_sequence = stack.ndim == 4 and stack.shape[-1] < LEAST_SIDE
        if stack.ndim > 5 or (stack.shape[1] == 1 and (stack.ndim == 5 or is_one_vector_sequence)):
            return None  # each item has an axis of sequences of its own
        axes = arrays.axes_of(Arrays(stack), reading, self._like)
        return axes if axes[0] == "T" or axes in ("NTC", "NTHW", "NTCHW", "NTHWC") else None

    def _add_path(self, path: Path) -> None:
        if not path.exists():
            raise UsageError(f"There is no file or folder {path}.")
        suffix = path.suffix.lower()
        try:
            if path.is_dir():
                self._add_folder(path)
                return
            self.files.append(path)
            if suffix in archives.ARCHIVES:
                self.add(archives.load(path), path)
            elif suffix in (*VIDEOS, *frames.PICTURES):
                self._keep(frames.read_film(path, self.options("frames"), self._like_frames), path)
            else:
                reading = self.options("tables")
                table = text.table_from_file(path, reading)
                self._keep(tables.sequences(table, reading, self._groups), path)
        except OSError as error:
            raise UsageError(f"{path}: {error.strerror or error}") from None
        except UsageError as error:
            if not str(error).startswith(str(path)):
                error.args = (f"{path}: {error}",)
            raise

    @property
    def _like_frames(self) -> Model | None:
        if self.trained is not None:
            self.trained.observation.require_frames()
        return self._like

    def _add_folder(self, folder: Path) -> None:
        """Its pictures or arrays are the frames of one film, or else each entry is a source."""
        entries = _entries(folder)
        pictures = [path for path in entries if path.suffix.lower() in frames.PICTURES]
        kinds = (*VIDEOS, *text.TABLES, *archives.ARCHIVES)
        others = [path for path in entries if path.is_dir() or path.suffix.lower() in kinds]
        if not pictures and not others:
            raise UsageError("The folder holds no images, videos, arrays or tables.")
        if pictures and frames.is_still(pictures[0]):
            if len(pictures) <= len(others):
                raise UsageError(
                    f"The folder holds both {pictures[0].name} and {others[0].name}. Name the "
                    "files to read."
                )
            self.files += pictures
            self._keep(
                frames.read_stills(pictures, self.options("frames"), self._like_frames), folder
            )
        elif pictures or not self._add_frames_in_arrays(others, folder):
            for path in entries:
                if path in pictures or path in others:
                    self._add_path(path)

    def _add_frames_in_arrays(self, files: list[Path], folder: Path) -> bool:
        """False, with nothing added, unless each of the files holds one frame."""
        if len(files) < 2 or not all(path.suffix.lower() in archives.ARCHIVES for path in files):
            return False
        loaded = {}
        for path in files:
            content = archives.load(path)
            if isinstance(content, Mapping) and len(content) == 1:
                (content,) = content.values()
            if not hasattr(content, "shape") or not _may_be_frame(content.shape):
                return False
            loaded[path] = unmasked(content)
            check_size(len(loaded) * loaded[path].size, "The number of values", "Use fewer files.")
        stack = _stacked(list(loaded.values()))
        axes = None if stack is None else self._axes_of_rows(stack, files)
        if not axes or axes[0] != "T":
            return False
        files, ticks, _ = frame_times.by_name(files, evenly=bool(self.given.dt))
        self.files += files
        self._add_arrays(Arrays(np.stack([loaded[path] for path in files])), folder, axes)
        if isinstance(part := self.parts[-1], Clips):
            self.parts[-1] = replace(part, ticks=ticks[: self.given.frames])
        return True


def _entries(folder: Path) -> list[Path]:
    """What is neither hidden nor Office's lock, in natural order: clip2 before clip10."""
    visible = (path for path in folder.iterdir() if not path.name.startswith((".", "~$")))
    return natsorted(visible, key=lambda path: path.stem, alg=ns.IGNORECASE)


def _is_number(item: Any) -> bool:
    return item is None or isinstance(item, numbers.Real) or getattr(item, "shape", None) == ()


def _are_times_and_values(arrays: list[Any]) -> bool:
    if len(arrays) != 2 or any(array is None for array in arrays):
        return False
    is_rising = [a.ndim == 1 and len(a) > 2 and bool((a[1:] > a[:-1]).all()) for a in arrays]
    return sum(is_rising) == 1 and len(arrays[0]) == len(arrays[1])


def _is_record(item: Any) -> bool:
    """One row of a table, as a dict."""
    return isinstance(item, Mapping) and all(map(pd.api.types.is_scalar, item.values()))


def _is_array(item: Any) -> bool:
    """A bare array or picture, or a list of numbers or of such lists."""
    if isinstance(item, list | tuple):
        return bool(item) and (
            _is_number(item[0]) or (isinstance(item[0], list | tuple) and _is_array(item[0]))
        )
    return isinstance(item, np.ndarray | Image.Image) or hasattr(item, "detach")


def _as_array(item: Any) -> np.ndarray:
    if isinstance(item, Image.Image):
        frame = frames.as_array(item)
        return frame[..., 0] if frame.shape[-1] == 1 else frame
    return unmasked(item)


def _may_be_frame(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 or (len(shape) == 3 and (shape[0] in COLOURS or shape[-1] in COLOURS))


def _stacked(items: list[Any]) -> np.ndarray | None:
    """Items of one shape as an array, with NaN for those that are None."""
    shapes = {item.shape for item in items if item is not None}
    if len(shapes) != 1:
        return None
    lost = np.full(shapes.pop(), np.nan, np.float32)
    return np.stack([lost if item is None else item for item in items])
