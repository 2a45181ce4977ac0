"""New rows joined to the data that a fit has seen, by the sequences' names and the times."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pyro_gpode.data.sequences import FlatRows, Sequences
from pyro_gpode.data.uneven import of_rows
from pyro_gpode.errors import UsageError

Rows = tuple[np.ndarray, ...]
"""One sequence's `y`, `t` and `u`."""


def merged(old: Sequences, new: Sequences) -> Sequences:
    """`new` may hold the old rows too. Where both have a row, the new one stands."""
    if (new.flat.y.shape[1:], new.flat.u.shape[1]) != (old.flat.y.shape[1:], old.flat.u.shape[1]):
        raise UsageError("The new rows need the same channels and inputs as the training data.")
    sequences, added = _by_name(old), _by_name(new)
    if len(old) == len(new) == 1 and not (old.labels.sequence and new.labels.sequence):
        added = dict(zip(sequences, added.values(), strict=True))  # a lone sequence needs no name
    for name, rows in added.items():
        if name in sequences:
            rows = _joined(
                sequences[name], rows, name, len(old.labels.doses), bool(new.labels.sequence)
            )
        sequences[name] = rows
    y, t, u = (np.concatenate(parts) for parts in zip(*sequences.values(), strict=True))
    lengths = np.array([len(rows[1]) for rows in sequences.values()])
    labels = replace(old.labels, ids=list(sequences), keys=old.labels.keys | new.labels.keys)
    return of_rows(FlatRows(y, t, u, lengths), labels)


def _by_name(data: Sequences) -> dict[str, Rows]:
    if len(set(data.labels.ids)) < len(data):
        raise UsageError("Two sequences have the same name, so new rows cannot be matched to them.")
    flat = data.flat
    parts = (np.split(array, flat.lengths.cumsum()[:-1]) for array in flat[:3])
    return dict(zip(data.labels.ids, zip(*parts, strict=True), strict=True))


def _joined(old: Rows, new: Rows, name: str, doses: int, named: bool) -> Rows:
    def contents(rows: Rows) -> list[tuple[float, bytes]]:
        return [(t, np.nan_to_num(y).tobytes()) for y, t, _ in zip(*rows, strict=True)]

    def kinds(rows: Rows) -> list[tuple[float, bytes]]:
        """A sample, and a dose of each kind, are different rows even at one time."""
        dosed = rows[2][:, rows[2].shape[1] - doses :] != 0
        return [(t, marks.tobytes()) for t, marks in zip(rows[1], dosed, strict=True)]

    renewed = set(kinds(new))
    replaced = np.array([row in renewed for row in kinds(old)])
    known, measured = set(contents(new)), np.isfinite(old[0].reshape(len(old[0]), -1)).any(1)
    agrees = np.array([row in known for row in contents(old)])[replaced & measured]
    # Without names, rows that fall among the old ones more likely belong to another sequence.
    interleaved = not named and not len(agrees) and new[1][0] < old[1][measured][-1]
    if interleaved or (len(agrees) and agrees.mean() < 0.5):
        raise UsageError(
            f"Sequence {name} has other values at times that training saw. Give new rows their "
            "own times, and a new sequence its own name; or give all the data at once."
        )
    rows = [
        np.concatenate([before[~replaced], after]) for before, after in zip(old, new, strict=True)
    ]
    return tuple(array[np.argsort(rows[1], kind="stable")] for array in rows)
