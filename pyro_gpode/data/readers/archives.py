"""Arrays in files of NumPy and of torch. No object in them is unpickled."""

from __future__ import annotations

import math
import pickle
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from pyro_gpode.errors import MAX_VALUES, UsageError, check_size

ARCHIVES = (".npz", ".npy", ".pt", ".pth")
_FEWER = "Use fewer or shorter sequences."


def load(path: Path) -> Any:
    """An array, a list of them, or a mapping from names to them."""
    if path.suffix.lower() in (".pt", ".pth"):
        return _load_tensors(path)
    try:
        return np.load(path, mmap_mode="r") if path.suffix.lower() == ".npy" else _load_npz(path)
    except UsageError:
        raise
    except (ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile, zlib.error):
        raise UsageError(
            "It is cut short, is no NumPy file, or holds Python objects. Save plain arrays of "
            "numbers, with NaN to pad short sequences."
        ) from None


def _load_npz(path: Path) -> dict[str, np.ndarray]:
    """An array of objects beside the data is passed over, as an empty one."""
    with np.load(path) as archive:
        total, arrays = 0, {}
        for name in archive:
            with archive.zip.open(f"{name}.npy") as file:
                is_first_version = npy.read_magic(file) == (1, 0)
                header = (
                    npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
                )
                shape, _, dtype = header(file)
            total += math.prod(shape) * max(1, dtype.itemsize // 8)
            check_size(total, f"The number of values up to {name}", _FEWER)
            is_aside = dtype.hasobject and "y" in archive and name not in ("y", "t", "u")
            arrays[name] = np.zeros(0) if is_aside else archive[name]
        return arrays


def _load_tensors(path: Path) -> Any:
    import torch  # it takes seconds, which a table should not have to wait for

    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(item.file_size for item in archive.infolist())
        check_size(size, "Its size in bytes", _FEWER, 8 * MAX_VALUES)
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError):
        content = None
    items = content if isinstance(content, list | tuple) else [content]
    # A text among the items would be taken for the name of another file.
    if not isinstance(content, Mapping) and not all(map(torch.is_tensor, items)):
        raise UsageError(
            "It is cut short, or holds other objects than tensors, which could run code. Save a "
            "tensor, or a dict of them, with torch.save."
        )
    return content
