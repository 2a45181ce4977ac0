"""How the compiled loops are compiled, cached and spread over the cores."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import torch

# Nothing here lets the compiler assume that numbers are finite, so a blow-up stays visible.
_OPTIONS = {"fastmath": {"contract", "reassoc", "nsz"}, "error_model": "numpy", "nogil": True}

_WORK_PER_THREAD = 20_000
"""Vector blocks below which waking another thread costs more than it saves."""


def inner(function: Callable[..., Any]) -> Any:
    """Compile a function that only other compiled functions call."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


def entry(function: Callable[..., Any], parallel: bool = True) -> Any:
    """Compile a loop that Python calls, and cache it on disk.

    Numba keeps the cache beside the source, or in the user's cache folder if that is read-only.
    It watches only the file of the function itself, so the name carries a digest of its helpers.
    """
    function.__qualname__ += "_" + _source_digest()
    try:
        return numba.njit(parallel=parallel, cache=True, **_OPTIONS)(function)
    except RuntimeError:  # there is no writable folder at all
        return numba.njit(parallel=parallel, **_OPTIONS)(function)


def serial_entry(function: Callable[..., Any]) -> Any:
    return entry(function, parallel=False)


def threads(rows: int, work: int) -> int:
    """Choose the thread count for the next call. It never exceeds torch's own."""
    allowed = torch.get_num_threads()
    count = max(1, min(allowed, numba.config.NUMBA_NUM_THREADS, rows, work // _WORK_PER_THREAD))
    numba.set_num_threads(count)
    if torch.get_num_threads() != allowed:  # starting Numba's OpenMP pool resets it
        torch.set_num_threads(allowed)
    return count


@cache
def _source_digest() -> str:
    # The torch twins in the folder above hold constants that are compiled in.
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    sources = b"".join(path.read_bytes() for path in paths)
    return hashlib.sha256(sources).hexdigest()[:8]
