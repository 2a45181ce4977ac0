"""Arrays of vectors or of images, alone or by name with their times and inputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pyro_gpode.data.arrays import unmasked
from pyro_gpode.data.labels import Labels
from pyro_gpode.data.readers import pixels
from pyro_gpode.data.readers.axes import arranged, infer_axes
from pyro_gpode.data.readers.frames import pixel_type
from pyro_gpode.data.readers.pixels import Clips, Model
from pyro_gpode.data.readers.times import is_time_name
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError, check_size
from pyro_gpode.settings import Reading, names_in


@dataclass(frozen=True)
class Arrays:
    y: np.ndarray
    t: Any = None
    u: np.ndarray | None = None
    left_out: dict[str, str] = field(default_factory=dict)


def named_arrays(content: Mapping[Any, Any], reading: Reading) -> Arrays:
    """`y`, `t` and `u`, or the arrays that `columns`, `time` and `inputs` name in their place."""
    # scipy.io.loadmat adds entries of its own.
    entries = {
        str(name): value for name, value in content.items() if not str(name).startswith("__")
    }
    unwanted = names_in(reading.ignore)
    free = [name for name in entries if name not in unwanted]

    def take(option: str, usual: list[str]) -> Any:
        names = names_in(getattr(reading, option)) or usual
        if len(names) > 1 or (names and names[0] not in free):
            raise UsageError(f"--{option} has to name one of the arrays {', '.join(entries)}.")
        return entries[free.pop(free.index(names[0]))] if names else None

    timed = [name for name in free if is_time_name(name) and name not in names_in(reading.columns)]
    timed = [
        name for name in timed if isinstance(entries[name], list) or np.ndim(entries[name])
    ]  # not a note of the day or the epoch
    t = take("time", ["t"] if "t" in free else timed)
    if t is not None and not (isinstance(t, list) or np.ndim(t)):
        raise UsageError("The times are one value. Give one for each row, or give --dt instead.")
    u = take("inputs", ["u"] if "u" in free and len(free) > 1 and reading.columns != "u" else [])
    y = take("columns", ["y"] if "y" in free else list(free) if len(free) == 1 else [])
    if y is None:
        raise UsageError(
            f"No array is called 'y' among the keys {', '.join(entries)}. Name the one to model "
            "with --columns, and any others with --time and --inputs."
        )
    y = unmasked(y)
    for name in free if t is None and not reading.dt else []:
        other = (
            np.ravel(entries[name])
            if hasattr(entries[name], "shape") and np.ndim(entries[name]) < 3
            else np.zeros(0)
        )
        if (
            other.dtype.kind in "iufM"
            and len(other) > 2
            and len(other) in y.shape[:2]
            and (other[1:] > other[:-1]).all()
        ):
            raise UsageError(
                f"The array {name} keeps rising, so it may be the time. Give --time {name}, or "
                f"--ignore {name}."
            )
    left_out = dict.fromkeys(free, "not y, t or u") | {
        name: "ignored" for name in unwanted if name in entries
    }
    return Arrays(y, t, None if u is None else unmasked(u), left_out)


def read_arrays(
    arrays: Arrays, axes: str, reading: Reading, like: Model | None
) -> Sequences | Clips:
    y, t, u = arrays.y, arrays.t, arrays.u
    if y.dtype.kind not in "biuf":
        raise UsageError(f"The array has type {y.dtype}; expected real numbers.")
    if getattr(t, "ndim", 1) == 2 and 1 in t.shape and max(t.shape) > 1 and t.shape != y.shape[:2]:
        t = t.reshape(-1)  # MATLAB has no vectors, only rows and columns
    y = arranged(y, axes)
    if u is not None and u.ndim in (1, 2) and len(y) == 1:
        u = u.reshape(1, -1, 1) if u.size == y.shape[1] else u[None]
    if axes.startswith("TN"):  # the times and inputs are laid out alike
        t, u = (
            np.swapaxes(np.asarray(a), 0, 1) if getattr(a, "ndim", 0) > 1 else a for a in (t, u)
        )
    labels = Labels(left_out=arrays.left_out, reading=reading.chosen())
    if "H" in axes:
        return _clips(y, axes, replace(arrays, t=t, u=u), labels, reading, like)
    for name in ("size", "colour", "levels", "frames"):
        if getattr(reading, name):
            raise UsageError(
                f"--{name} is for images, but the array's axes are {axes}. Give --axes."
            )
    return Sequences(y, np.arange(y.shape[1]) * (reading.dt or 1) if t is None else t, u, labels)


def axes_of(arrays: Arrays, reading: Reading, like: Model | None) -> str:
    if reading.axes:
        return str(reading.axes).upper()
    event = like.y.shape[2:] if isinstance(like, Sequences) else None
    shape = getattr(arrays.t, "shape", (len(arrays.t),) if arrays.t is not None else ())
    if len(shape) == 2 and tuple(shape) == arrays.y.shape[:2]:
        time_axes = [1]
    else:
        time_axes = [
            axis for axis, length in enumerate(arrays.y.shape) if shape and length == max(shape)
        ]
    return infer_axes(arrays.y, event, time_axes)


def _clips(
    y: np.ndarray, axes: str, arrays: Arrays, labels: Labels, reading: Reading, like: Model | None
) -> Clips:
    height, width = y.shape[-2:]
    size, kind = pixels.target_size(width, height, reading, like), pixel_type(y)
    if reading.frames and (arrays.t is not None or arrays.u is not None):
        raise UsageError("--frames does not go with arrays of times or inputs. Cut them all alike.")
    y = y[:, : reading.frames]
    check_size(y[..., 0, 0].size * size[0] * size[1], "The number of pixels", "Lower --size.")
    if kind == "float" and _holds_bytes(y):
        kind = "uint8"
    if size != (height, width):
        y = np.stack([[pixels.shrunk(frame, size) for frame in film] for film in y])
    # A microscope's four channels have more than 8 bits.
    has_alpha = axes.endswith("C") and y.shape[2] == 4 and kind != "integer"
    if has_alpha and not y[:, :, 3].any():  # it only pads each pixel to four bytes
        y, has_alpha = y[:, :, :3], False
    channels = (y.shape[2] - has_alpha,) if "C" in axes else ()
    labels = replace(labels, frame_size=[width, height])
    return Clips(y, labels, kind, arrays.t, arrays.u, has_alpha=has_alpha, channels=channels)


def _holds_bytes(y: np.ndarray) -> bool:
    """Whether floats are whole numbers up to 255, as they are after `astype(float)`."""
    some = np.nan_to_num(y[:16, :16])
    return bool(1 < np.nanmax(y) <= 255 and some.min() >= 0 and not (some % 1).any())
