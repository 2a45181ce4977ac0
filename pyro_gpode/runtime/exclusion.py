"""Pyro's handlers and parameter store, and torch's random state, are one for the whole process.

So threads take turns with them, a training step or a few draws at a time.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

_lock = threading.RLock()


@contextmanager
def exclusively() -> Iterator[None]:
    """In here no other thread of this library runs Pyro or draws random numbers."""
    _prepare_for_forks()
    with _lock:
        yield


@cache
def _prepare_for_forks() -> None:
    if hasattr(os, "register_at_fork"):
        # Holding the lock across a fork keeps another thread's handlers out of the child.
        os.register_at_fork(
            before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_start_afresh
        )


def _start_afresh() -> None:
    _lock.release()
    # OpenMP's threads do not survive a fork, and torch would wait for them for ever.
    torch.set_num_threads(1)
