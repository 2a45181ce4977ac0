"""NumPy files. Nothing in them is unpickled."""

import math
import warnings
import zipfile
import zlib
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from pyro_gpode.data.labels import Labels
from pyro_gpode.data.readers.layouts import warn_of_array
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError, check_size
from pyro_gpode.settings import Reading


def load(path: Path, names: tuple[str, ...]) -> dict[str, np.ndarray]:
    """Those of the named arrays that the file holds. The first name has to be there."""
    try:
        if path.suffix.lower() == ".npy":
            return {names[0]: np.load(path, mmap_mode="r")}
        with np.load(path) as archive:
            if names[0] not in archive:
                raise UsageError(
                    f"There is no array {names[0]!r}, only {', '.join(archive)}. Save it as "
                    "np.savez(path, y=..., t=...)."
                )
            for name in set(names) & set(archive):
                with archive.zip.open(f"{name}.npy") as file:
                    header = (
                        npy.read_array_header_1_0
                        if npy.read_magic(file) == (1, 0)
                        else npy.read_array_header_2_0
                    )
                    shape, _, dtype = header(file)
                check_size(
                    math.prod(shape) * max(1, dtype.itemsize // 8),
                    f"The number of values in {name}",
                    "Use fewer or shorter sequences.",
                )
            if unused := sorted(set(archive) - set(names)):
                warnings.warn(
                    f"{path.name}: only {', '.join(names)} are read, not {', '.join(unused)}.",
                    stacklevel=1,
                )
            return {name: archive[name] for name in names if name in archive}
    except UsageError:
        raise
    except (ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile, zlib.error):
        raise UsageError(
            "It is cut short, is no NumPy file, or holds Python objects. Save plain arrays of "
            "numbers, with NaN to pad short sequences."
        ) from None


def of_arrays(arrays: dict[str, np.ndarray], reading: Reading) -> Sequences:
    y, t, u = arrays["y"], arrays.get("t"), arrays.get("u")
    warn_of_array(y)
    if y.ndim in (1, 2) and y.size:
        if t is not None and t.shape != y.shape[:1]:
            raise UsageError(
                f"y has shape {y.shape}; expected (sequences, times, channels). For one channel, "
                "use y[..., None]."
            )
        y, u = (
            y.reshape(1, len(y), -1),
            u if u is None or u.ndim not in (1, 2) else u.reshape(1, len(u), -1),
        )
    if t is None and reading.dt and y.ndim > 1:
        t = reading.dt * np.arange(y.shape[1])
    return Sequences(y, t, u, Labels(reading=reading.chosen()))
