"""New rows joined to the data that a fit has seen, by the sequences' names and the times."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pyro_gpode.data.identity import (
    Match,
    joined_rows,
    known_name,
    match_rows,
    split_rows,
    tolerances,
)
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
    renamed = {known_name(name, sequences): rows for name, rows in added.items()}
    added = renamed if len(renamed) == len(added) else added
    tolerance = tolerances(old, new)
    for name, rows in added.items():
        if name in sequences:
            match = match_rows(sequences[name], rows, tolerance, len(old.labels.doses))
            if not revised and not _continues(
                sequences[name], rows, match, bool(new.labels.sequence)
            ):
                raise UsageError(
                    f"Sequence {name} has other values at times that training saw. Give "
                    "revised=True if they are corrections. Otherwise give later rows their times, "
                    "or a new sequence its own name."
                )
            rows = _joined(sequences[name], rows, match)
        sequences[name] = rows
    keys = new.labels.keys | old.labels.keys
    labels = replace(
        old.labels,
        ids=list(sequences),
        keys={name: keys[name] for name in sequences if name in keys},
    )
    return of_rows(joined_rows(sequences.values()), labels.guarded_by(new.labels.guards))


def _by_name(data: Sequences) -> dict[str, FlatRows]:
    if len(set(data.labels.ids)) < len(data):
        raise UsageError("Two sequences have the same name, so new rows cannot be matched to them.")
    return dict(zip(data.labels.ids, split_rows(data), strict=True))


def _continues(old: FlatRows, new: FlatRows, match: Match, is_named: bool) -> bool:
    """Whether the new rows plainly belong to the old sequence."""
    if not match.measured.any():
        # Without names, rows that fall among the old ones more likely belong to another sequence.
        are_late = new.t[new.observed] >= old.t[old.observed].max(initial=-np.inf)
        fill_gaps = (~are_late).sum() <= old.observed.sum() / 4 and new.t[0] >= old.t[0]
        return is_named or are_late.all() or fill_gaps
    changed = match.measured & ~match.agrees
    # Rows that come without times start at the first time, whichever rows they are.
    start_again = old.observed.argmax() in match.old[changed] and not (is_named or match.is_copy)
    if changed.sum() <= old.observed.sum() / 2 and not start_again:
        return True
    before, after = (np.ma.masked_invalid(y) for y in (old.y[match.old], new.y[match.new]))
    return bool(((after - before) ** 2).mean(0).sum() < SMALL_REVISION**2 * before.var(0).sum())


def _joined(old: FlatRows, new: FlatRows, match: Match) -> FlatRows:
    """A known row keeps its time, which its copy may have rounded, and the values that it lacks."""
    y, u = old.y.copy(), old.u.copy()
    for kept, revision in ((y, new.y[match.new]), (u, new.u[match.new])):
        kept[match.old] = np.where(np.isnan(revision), kept[match.old], revision)
    fresh = np.setdiff1d(np.arange(len(new.t)), match.new)
    t = np.concatenate([old.t, new.t[fresh]])
    order = np.argsort(t, kind="stable")
    y, u = (np.concatenate(parts)[order] for parts in ((y, new.y[fresh]), (u, new.u[fresh])))
    return FlatRows(y, t[order], u, np.array([len(t)]))
