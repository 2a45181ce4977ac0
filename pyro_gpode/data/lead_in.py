"""For models that say how a sequence begins: a known sequence begins where it did in training."""

from __future__ import annotations

import numpy as np

from pyro_gpode.data.identity import joined_rows, known_name, match_rows, split_rows, tolerances
from pyro_gpode.data.sequences import FlatRows, Sequences
from pyro_gpode.data.uneven import of_rows
from pyro_gpode.errors import UsageError


def with_lead_in(data: Sequences, trained: Sequences) -> tuple[Sequences, np.ndarray]:
    """The data with the times, inputs and doses that training had before it, and how many rows
    that adds to each sequence. A sequence whose values disagree with training's is a new one."""
    added = np.zeros(len(data), int)
    began = dict(zip(trained.labels.ids, trained.t[:, 0], strict=True))
    names = [known_name(name, began) for name in data.labels.ids]
    is_late = data.t[:, 0] > [began.get(name, np.inf) for name in names]
    layouts = [(rows.y.shape[2:], rows.u.shape[2]) for rows in (data, trained)]
    if not is_late.any() or layouts[0] != layouts[1]:
        return data, added
    known = dict(zip(trained.labels.ids, split_rows(trained), strict=True))
    sequences, tolerance = split_rows(data), tolerances(trained, data)
    for place in np.flatnonzero(is_late):
        old, new = known[names[place]], sequences[place]
        match = match_rows(old, new, tolerance)
        if match.measured.any() and not match.is_copy:
            continue
        is_named = data.labels.sequence or not data.labels.ids[place].isdigit()
        if not is_named and new.observed.any() and not match.measured.any():
            raise UsageError(
                "These rows begin later than the training data, and have no name. If they go on "
                "from it, give the earlier rows too. If they are a new sequence, count their time "
                "from the same start as in training, or name it with --sequence."
            )
        count = added[place] = min([np.sum(old.t < new.t[0]), *match.old[match.agrees]])
        earlier = np.full_like(old.y[:count], np.nan), old.t[:count], old.u[:count]
        y, t, u = (np.concatenate(parts) for parts in zip(earlier, new, strict=False))
        sequences[place] = FlatRows(y, t, u, new.lengths + count)
    return of_rows(joined_rows(sequences), data.labels), added
