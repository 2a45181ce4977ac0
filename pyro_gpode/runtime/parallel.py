"""Independent tasks side by side: on the cores, on joblib's cluster, or on torchrun's ranks.

Each task runs on one thread wherever it runs, and seeds itself. So its numbers are the same at any
number of jobs, and no two pools of threads fight for the cores.
"""

from __future__ import annotations

import gc
import multiprocessing
import pickle
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import joblib
import torch
from joblib.parallel import LokyBackend, get_active_backend
from torch import distributed

from pyro_gpode.runtime import progress
from pyro_gpode.runtime.ranks import ranks
from pyro_gpode.runtime.threads import one_blas_thread, one_torch_thread

Item = TypeVar("Item")
Answer = TypeVar("Answer")

WORTH_A_FORK, WORTH_A_NEW_PROCESS = 0.4, 6.0
"""Seconds of work. A new process has to import torch, but stays for the next tasks."""

_jobs: ContextVar[int | None] = ContextVar("jobs", default=None)


class _Setting(NamedTuple):
    """What a worker has to share with the process that asks."""

    dtype: torch.dtype
    deadline: progress.Deadline
    is_fork: bool


@contextmanager
def using(jobs: int | None) -> Iterator[None]:
    """So many processes at most. By default, one for each of torch's threads."""
    before = _jobs.set(jobs or _jobs.get())
    try:
        yield
    finally:
        _jobs.reset(before)


def workers(seconds: float, is_portable: bool = True, work: Any = None) -> int:
    """How many would share so much work. It `is_portable` if a copy of it does the same: the user's
    own functions and objects may read things that another process lacks. Forks lack nothing, so
    they take any `work` that can be sent to them."""
    count = _available(seconds)
    return count if count == 1 or is_portable or (work is not None and _can_fork(work)) else 1


def _available(seconds: float) -> int:
    if ranks()[1] > 1:
        return ranks()[1]
    if _has_own_backend():
        return max(1, joblib.effective_n_jobs(_jobs.get() or -1))
    is_worker = multiprocessing.parent_process() is not None
    if is_worker or seconds < (WORTH_A_FORK if _may_fork() else WORTH_A_NEW_PROCESS):
        return 1
    return _jobs.get() or torch.get_num_threads()


def side_by_side(task: Callable[[Item], Answer], items: Sequence[Item], count: int) -> list[Answer]:
    """On so many `workers`. Put the longest items first."""
    if count == 1 or (len(items) == 1 and ranks()[1] == 1):
        with one_torch_thread(_jobs.get() or torch.get_num_threads()):
            return [task(item) for item in items]
    setting = _Setting(torch.get_default_dtype(), progress.deadline(), forks())
    if ranks()[1] > 1:
        rank, shares = ranks()[0], [None] * count
        distributed.all_gather_object(shares, [_run(task, x, setting) for x in items[rank::count]])
        by_rank: Any = shares
        found = [by_rank[k % count][k // count] for k in range(len(items))]
    else:
        task = joblib.wrap_non_picklable_objects(task, keep_wrapper=False)
        with _workers(count) as run:
            found = run(joblib.delayed(_run)(task, item, setting) for item in items)
    for _, said, has_cut in found:
        setting.deadline.has_cut |= has_cut
        for message in said:
            warnings.warn(message, stacklevel=1)
    return [answer for answer, _, _ in found]


@contextmanager
def _workers(count: int) -> Iterator[joblib.Parallel]:
    backend = multiprocessing.get_context("fork") if forks() else None
    with ExitStack() as stack:
        with _as_forks_need() if backend else nullcontext():
            run = stack.enter_context(
                joblib.Parallel(count, backend, batch_size=1, max_nbytes=None)
            )
        yield run


@contextmanager
def _as_forks_need() -> Iterator[None]:
    """They inherit the signals' handlers. Ctrl-C is the parent's to handle, and SIGTERM is how it
    ends them."""
    handlers = {signal.SIGINT: signal.SIG_IGN, signal.SIGTERM: signal.SIG_DFL}
    before = {kind: signal.signal(kind, handler) for kind, handler in handlers.items()}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
            yield
    finally:
        for kind, handler in before.items():
            signal.signal(kind, signal.SIG_DFL if handler is None else handler)


def _run(task: Callable[[Item], Answer], item: Item, setting: _Setting) -> tuple[Answer, Any, bool]:
    """The answer, the warnings, and whether the time limit cut anything."""
    torch.set_default_dtype(setting.dtype)
    if setting.is_fork:
        gc.freeze()  # a collection would touch every object, and so copy the parent's memory
    with (
        one_blas_thread(),
        one_torch_thread(1),
        using(1),
        progress.tracking(False, setting.deadline),
        warnings.catch_warnings(record=True) as said,
    ):
        return task(item), [one.message for one in said], setting.deadline.has_cut


def forks() -> bool:
    """Whether workers are copies of this process, and so have all that it has."""
    return _may_fork() and not _has_own_backend() and ranks()[1] == 1


def _can_fork(work: Any) -> bool:
    if not forks():
        return False
    try:
        pickle.loads(pickle.dumps(joblib.wrap_non_picklable_objects(work)))
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError):
        return False
    return True


def _has_own_backend() -> bool:
    """Whether the user has chosen one, as by `joblib.parallel_config(backend="dask")`."""
    backend = get_active_backend()[0]
    return type(backend) is not LokyBackend and not getattr(backend, "supports_sharedmem", False)


def _may_fork() -> bool:
    """A forked worker has torch and the compiled loops at once, as torch's own data loaders do.
    Beside a GPU, autograd's threads do not survive it, and on macOS system libraries may not."""
    is_main = threading.current_thread() is threading.main_thread()
    return sys.platform == "linux" and is_main and not torch.cuda.is_available()
