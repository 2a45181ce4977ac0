"""New rows joined to the data that a fit has seen, by the sequences' names and the times."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pyro_gpode.data.identity import Match, match_rows, split_rows, tolerances
from pyro_gpode.data.sequences import FlatRows, Sequences
from pyro_gpode.data.uneven import of_rows
from pyro_gpode.errors import UsageError

SMALL_REVISION = 0.3
"""Of the old values' spread. Values that moved less than this are plainly the same series."""


def merged(old: Sequences, new: Sequences, revised: bool = False) -> Sequences:
    """`new` may hold old rows too, and then its values stand.

    Rows that could also be another sequence under the same name are taken only if `revised`.
    """
    if (new.flat.y.shape[1:], new.flat.u.shape[1]) != (old.flat.y.shape[1:], old.flat.u.shape[1]):
        raise UsageError("The new rows need the same channels and inputs as the training data.")
    sequences, added = _by_name(old), _by_name(new)
    if len(old) == len(new) == 1 and not (old.labels.sequence and new.labels.sequence):
        added = dict(zip(sequences, added.values(), strict=True))  # a lone sequence needs no name
    tolerance = tolerances(old, new)
    for name, rows in added.items():
        if name in sequences:
            match = match_rows(sequences[name], rows, tolerance, len(old.labels.doses))
            if not revised and not _continues(
                sequences[name], rows, match, bool(new.labels.sequence)
            ):
                raise UsageError(
                    f"Sequence {name} has other values at times that training saw. Give "
                    "revised=True if they are corrections, or give a new sequence its own name."
                )
            rows = _joined(sequences[name], rows, match)
        sequences[name] = rows
    y, t, u, lengths = (np.concatenate(parts) for parts in zip(*sequences.values(), strict=True))
    labels = replace(old.labels, ids=list(sequences), keys=old.labels.keys | new.labels.keys)
    return of_rows(FlatRows(y, t, u, lengths), labels.guarded_by(new.labels.guards))


def _by_name(data: Sequences) -> dict[str, FlatRows]:
    if len(set(data.labels.ids)) < len(data):
        raise UsageError("Two sequences have the same name, so new rows cannot be matched to them.")
    return dict(zip(data.labels.ids, split_rows(data), strict=True))


def _continues(old: FlatRows, new: FlatRows, match: Match, is_named: bool) -> bool:
    """Whether the new rows plainly belong to the old sequence."""
    if not match.measured.any():
        # Without names, rows that fall among the old ones more likely belong to another sequence.
        are_late = new.t[new.observed] >= old.t[old.observed].max(initial=-np.inf)
        return is_named or are_late.all() or (~are_late).sum() <= old.observed.sum() / 4
    changed = match.measured & ~match.agrees
    if changed.sum() <= old.observed.sum() / 2:
        return True
    before, after = (np.ma.masked_invalid(y) for y in (old.y[match.old], new.y[match.new]))
    return bool(((after - before) ** 2).mean(0).sum() < SMALL_REVISION**2 * before.var(0).sum())


def _joined(old: FlatRows, new: FlatRows, match: Match) -> FlatRows:
    """A known row keeps its time, which its copy may have rounded."""
    y, u = old.y.copy(), old.u.copy()
    y[match.old], u[match.old] = new.y[match.new], new.u[match.new]
    fresh = np.setdiff1d(np.arange(len(new.t)), match.new)
    t = np.concatenate([old.t, new.t[fresh]])
    order = np.argsort(t, kind="stable")
    y, u = (np.concatenate(parts)[order] for parts in ((y, new.y[fresh]), (u, new.u[fresh])))
    return FlatRows(y, t[order], u, np.array([len(t)]))
