"""The global sites of the `forward` that is running, for the parts that depend on them.

So `self.likelihood.noise` and `self.decode` follow the draws in a user's program too.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

from pyro_gpode.data.batch import Batch

_DRAWN: ContextVar[dict[str, Tensor] | None] = ContextVar("drawn", default=None)
_BATCH: ContextVar[Batch | None] = ContextVar("batch", default=None)


@contextmanager
def running(batch: Batch) -> Iterator[None]:
    token, outer = _DRAWN.set({}), _BATCH.set(batch)
    try:
        yield
    finally:
        _DRAWN.reset(token)
        _BATCH.reset(outer)


def running_batch() -> Batch | None:
    return _BATCH.get()


def drawn_sites() -> dict[str, Tensor]:
    """Outside a run it is empty, and what is added to it is lost."""
    sites = _DRAWN.get()
    return {} if sites is None else sites
