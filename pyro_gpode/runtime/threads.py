"""NumPy's and SciPy's linear algebra runs on one thread while a model is fitted, and so does torch
while a candidate is.

The fit's matrices are small, so more threads only spin beside torch's. They also add up in another
order, and a search can then end elsewhere on a machine with more cores.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

import torch
from threadpoolctl import threadpool_limits

_lock, _limit, _users = threading.Lock(), ExitStack(), 0

_exact_threads: ContextVar[int | None] = ContextVar("exact threads", default=None)


@contextmanager
def one_torch_thread(cores: int) -> Iterator[None]:
    """Loops whose numbers do not depend on their threads may still use so many `cores`."""
    before, token = torch.get_num_threads(), _exact_threads.set(_exact_threads.get() or cores)
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
        _exact_threads.reset(token)


def exact_threads() -> int:
    return _exact_threads.get() or torch.get_num_threads()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The limit is the whole process's, so the last fit to end lifts it."""
    global _users
    with _lock:
        if not _users:
            _limit.enter_context(threadpool_limits(1, "blas"))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _limit.close()
