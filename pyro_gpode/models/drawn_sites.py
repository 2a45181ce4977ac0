"""The global sites of the `forward` that is running, for the parts that depend on them.

So `self.likelihood.noise` and `self.decode` follow the draws in a user's program too.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

_DRAWN: ContextVar[dict[str, Tensor] | None] = ContextVar("drawn", default=None)


@contextmanager
def running() -> Iterator[None]:
    token = _DRAWN.set({})
    try:
        yield
    finally:
        _DRAWN.reset(token)


def drawn_sites() -> dict[str, Tensor]:
    """Outside a run it is empty, and what is added to it is lost."""
    sites = _DRAWN.get()
    return {} if sites is None else sites
