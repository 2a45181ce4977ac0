"""One bar for a whole fit, and its time limit. Any step of the fit can reach them from here."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from tqdm import tqdm

PROPOSING, REFITTING, SEARCHING = 0.5, 0.7, 0.9
"""Shares of a time limit. After them no candidate begins, no member is fitted again, and every
search ends where it is."""

BAR = "{percentage:3.0f}%|{bar:20}| {elapsed}, about {remaining} left{desc}"

DELAY = 1.0
"""Seconds before the bar shows, so that a refusal or a quick fit has none."""


@dataclass
class Deadline:
    """By the wall clock, which workers share."""

    seconds: float = math.inf
    started: float = field(default_factory=time.time)
    has_cut: bool = False
    """Whether anything was left out for its sake."""

    @property
    def used(self) -> float:
        return (time.time() - self.started) / self.seconds


_deadline: ContextVar[Deadline | None] = ContextVar("deadline", default=None)
_bar: ContextVar[tqdm | None] = ContextVar("bar", default=None)
_span: ContextVar[tuple[float, float]] = ContextVar("span", default=(0.0, 1.0))
"""The part of the bar that the present step fills."""


@contextmanager
def tracking(shows: bool, limit: Deadline | None = None) -> Iterator[None]:
    pause = 0.3 if sys.stderr.isatty() else 5
    pace = {"mininterval": pause, "miniters": 0, "smoothing": 0, "delay": DELAY}
    bar = tqdm(total=1, bar_format=BAR, **pace) if shows else None
    before = _bar.set(bar), _deadline.set(limit), _span.set((0.0, 1.0))
    try:
        yield
        reach(1)
    finally:
        _bar.reset(before[0])
        _deadline.reset(before[1])
        _span.reset(before[2])
        if bar is not None:
            bar.close()


@contextmanager
def step(start: float, stop: float) -> Iterator[None]:
    """In here, `reach` moves between these shares of the step around it."""
    before = _span.set((_overall(start), _overall(stop)))
    try:
        yield
        reach(1)
    finally:
        _span.reset(before)


def reach(share: float, doing: str | None = None) -> None:
    """So much of the present step is done. The bar never goes back."""
    if (bar := _bar.get()) is not None:
        if doing is not None:
            bar.set_description_str(f": {doing}", refresh=False)
        bar.update(max(0, min(1, max(_overall(share), deadline().used)) - bar.n))


def tell(line: str) -> None:
    if (bar := _bar.get()) is None:
        return
    if bar.format_dict["elapsed"] < DELAY:
        print(line, file=sys.stderr)
    else:
        tqdm.write(line, file=sys.stderr)
        bar.delay = 0  # that has drawn the bar, so closing it has to end its line


def deadline() -> Deadline:
    return _deadline.get() or Deadline()


def is_late(share: float = 1.0) -> bool:
    """Whether this share of the time limit has passed. Ask only where that cuts something."""
    limit = deadline()
    limit.has_cut |= (is_past := limit.used > share)
    return is_past


def _overall(share: float) -> float:
    start, stop = _span.get()
    return start + share * (stop - start)
