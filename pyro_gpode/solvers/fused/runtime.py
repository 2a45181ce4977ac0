"""How the compiled loops are compiled, cached and spread over the cores.

The loops are serial and release the GIL, and Python's threads run them side by side. Numba's own
threads would be OpenMP's, which end a forked process, and clash with torch's copy on macOS.
"""

import hashlib
import os
import pickle
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, wraps
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
import torch
from numba.core import codegen, compiler, event

from pyro_gpode.runtime import progress
from pyro_gpode.runtime.threads import exact_threads

# Nothing here lets the compiler assume that numbers are finite, so a blow-up stays visible.
_OPTIONS = {"fastmath": {"contract", "reassoc", "nsz"}, "error_model": "numpy", "nogil": True}

_WORK_PER_THREAD = 40_000
"""Vector blocks below which waking another thread costs more than it saves."""


class _Unfinished(codegen.JITCodeLibrary):
    """Code that is only linked into its callers. Numba would optimize it and turn it into machine
    code, and then again inside each caller, so the work grew with the depth of the calls."""

    _final_module: Any

    def _optimize_final_module(self) -> None:
        """The loop that Python calls is optimized as a whole."""

    def _finalize_final_module(self) -> None:
        """Numba still looks up the function's environment, so a module holds that name alone."""
        whole, common = self._final_module, llvmlite.binding.Linkage.common
        names = (one.name for one in whole.global_variables if one.linkage == common)
        lines = (f'@"{name}" = common global i64 0' for name in names)
        self._final_module = llvmlite.binding.parse_assembly("\n".join(lines))
        self._final_module.triple = whole.triple
        super()._finalize_final_module()
        self._final_module = whole


class _ForCallers(compiler.Compiler):
    def __init__(self, typing: Any, target: Any, _: Any, *others: Any) -> None:
        super().__init__(typing, target, _Unfinished(target.codegen(), "inner"), *others)


_INNER = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "pipeline_class": _ForCallers}


def inner(function: Callable[..., Any]) -> Any:
    """Compile a function that only other compiled functions call, and that makes no array.
    Counting references to its arguments would take half of its time, so that is left out."""
    return numba.njit(_nrt=False, **_INNER, **_OPTIONS)(function)


def allocating(function: Callable[..., Any]) -> Any:
    """As `inner`, for one that makes or returns arrays."""
    return numba.njit(_nrt=True, **_INNER, **_OPTIONS)(function)


def entry(function: Callable[..., Any]) -> Any:
    """Compile a loop that Python calls, and cache it on disk.

    Numba keeps the cache beside the source, or in the user's cache folder if that is read-only.
    It watches only the file of the function itself, so the name carries a digest of its helpers.
    """
    function.__qualname__ += "_" + _source_digest()
    try:
        compiled = numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # there is no writable folder at all
        return numba.njit(**_OPTIONS)(function)

    @wraps(function)
    def call(*arguments: Any) -> Any:
        try:
            return compiled(*arguments)
        except (EOFError, pickle.UnpicklingError):  # a crash left a cache file cut short
            compiled.recompile()  # which empties the cache
            return compiled(*arguments)
        except OSError:  # the cache's disk is full, but the loop is compiled and in memory by now
            return compiled(*arguments)

    return call


@contextmanager
def announcing_compilation() -> Iterator[None]:
    """In here, a loop that is not yet cached says why it takes so long."""
    with event.install_listener("numba:compile", _Announcer()):
        yield


class _Announcer(event.Listener):
    has_told = False

    def on_start(self, started: Any) -> None:
        name = started.data["dispatcher"].py_func.__qualname__
        if name.endswith(_source_digest()) and not self.has_told:
            progress.tell("Compiling the solver and the filter. This happens once, and is kept.")
            self.has_told = True

    def on_end(self, ended: Any) -> None:
        """Numba asks for this method."""


def threads(rows: int, work: int, *, is_summed: bool = False) -> int:
    """How many threads should share so many rows. If their work `is_summed`, its rounding depends
    on their number, which then never exceeds torch's own."""
    most = torch.get_num_threads() if is_summed else exact_threads()
    return max(1, min(most, rows, work // _WORK_PER_THREAD))


def share_out(loop: Callable[..., None], workers: int, *arguments: Any) -> None:
    """Call `loop(*arguments, worker, workers)` for each worker, side by side."""
    others = [_pool().submit(loop, *arguments, worker, workers) for worker in range(1, workers)]
    try:
        loop(*arguments, 0, workers)
    finally:
        for other in others:
            other.result()


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count())


if hasattr(os, "register_at_fork"):  # a forked process has none of its parent's threads
    os.register_at_fork(after_in_child=_pool.cache_clear)


@cache
def _source_digest() -> str:
    here = Path(__file__).parent
    paths = sorted(here.glob("*.py"))
    paths += [here.parent / name for name in ("moments.py", "updates.py")]  # for their constants
    paths += [here.parent / "adaptive" / name for name in ("rules.py", "tableaux.py")]
    sources = b"".join(path.read_bytes() for path in paths)
    return hashlib.sha256(sources).hexdigest()[:8]
