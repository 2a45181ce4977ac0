"""Data that training does not see, to score the forecasts on."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError

ENOUGH_SEQUENCES = 5
"""From this many on, whole sequences are held out unless a tail is asked for."""


@dataclass(frozen=True)
class Holdout:
    data: Sequences
    context: np.ndarray | None = None
    """For a held-out tail, how many observed rows of each sequence come before it."""


def split(data: Sequences, holdout: float | str | None) -> tuple[Sequences, Holdout | None]:
    """`holdout` is a share or a count, optionally after `tail:` or `sequences:`."""
    if holdout is None:
        return data, None
    kind, _, amount = str(holdout).rpartition(":")
    try:
        size = float(amount)
    except ValueError:
        size = -1
    if kind not in ("", "tail", "sequences") or not (
        0 <= size < 1 or (size >= 1 and size.is_integer())
    ):
        raise UsageError(
            f"--holdout is {holdout!r}; expected a share such as 0.2 or a count, or tail:0.2 or "
            "sequences:3."
        )
    if size == 0:
        return data, None
    data.require_values()
    if kind == "sequences" or (not kind and len(data) >= ENOUGH_SEQUENCES):
        count = int(size) if size >= 1 else max(1, round(size * len(data)))
        if count >= len(data):
            raise UsageError(
                f"--holdout {holdout} leaves none of the {len(data)} sequence(s) to train on. Hold "
                "out fewer, or a tail."
            )
        return data[:-count], Holdout(data[-count:])
    rows = data.observed.sum(1)
    kept = rows - (int(size) if size >= 1 else np.maximum(1, np.round(size * rows).astype(int)))
    if kept.max() < 2:
        raise UsageError(f"--holdout {holdout} leaves under two rows to train on. Hold out fewer.")
    kept = kept.clip(1)
    before = (data.observed.cumsum(1) - data.observed < kept[:, None]) & np.isfinite(data.t)
    return data.packed(before), Holdout(data, kept)
