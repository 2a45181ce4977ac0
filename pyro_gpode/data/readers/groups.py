"""Inputs that hold text, such as a trial's arm. The model sees an indicator for each level."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd
from natsort import natsorted

from pyro_gpode.data.labels import coded, indicators_of
from pyro_gpode.data.readers import cells
from pyro_gpode.data.readers.table import as_text
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.data.uneven import of_rows
from pyro_gpode.errors import UsageError

Groups = dict[str, list[str]]

MOST_LEVELS = 30


def as_indicators(
    frame: pd.DataFrame, inputs: list[str], known: Iterable[str]
) -> tuple[dict[str, np.ndarray], Groups]:
    """Of the inputs that hold text, or are `known` to be groups."""
    columns: dict[str, np.ndarray] = {}
    groups = {}
    for name in inputs:
        text = cells.present(frame[name].map(as_text).astype(object))
        is_text = len(text) and not (cells.is_numeric(frame[name]) or cells.is_dates(frame[name]))
        if is_text or name in known:
            text = text.str.normalize("NFC")
            groups[name] = _levels(name, text)
            columns |= coded(name, text.reindex(frame.index), groups[name])
    for name in sorted(columns.keys() & set(frame)):
        raise UsageError(f"The name {name!r} is needed for a level of a group. Rename that column.")
    return columns, groups


def joint_levels(parts: list[Sequences]) -> Groups:
    """Each file of a study may hold only some of them."""
    names = dict.fromkeys(name for part in parts for name in part.labels.groups)
    return {
        name: _levels(name, (level for part in parts for level in part.labels.groups.get(name, [])))
        for name in names
    }


def regrouped(data: Sequences, groups: Groups) -> Sequences:
    """With its groups coded by these levels in place of its own."""
    labels, flat = data.labels, data.flat
    if labels.groups == groups or labels.groups.keys() != groups.keys():
        return data
    columns = dict(zip(labels.inputs, flat.u.T, strict=True))
    indicators: dict[str, np.ndarray] = {}
    for name, levels in groups.items():
        own = labels.groups[name]
        places = sum(k * columns.pop(one) for k, one in enumerate(indicators_of(name, own), 1))
        level_of_row = pd.Series(places, range(len(flat.t))).map(dict(enumerate(own)))
        indicators |= coded(name, level_of_row, levels)
    columns = indicators | columns
    u = np.reshape(list(columns.values()), (len(columns), len(flat.t))).T
    return of_rows(flat._replace(u=u), replace(labels, inputs=list(columns), groups=groups))


def _levels(name: str, text: Iterable[str]) -> list[str]:
    levels = natsorted(set(text))
    if len(levels) > MOST_LEVELS:
        raise UsageError(
            f"Input {name} holds {len(levels)} different texts, and a group has at most "
            f"{MOST_LEVELS} levels. If it names the sequences, give it as --sequence."
        )
    spellings = pd.Series(levels, dtype=object).groupby([level.casefold() for level in levels])
    for _, alike in spellings:
        if len(alike) > 1:
            raise UsageError(
                f"{name} has both {alike.iloc[0]!r} and {alike.iloc[1]!r}. Spell them alike if "
                "they are one group, and further apart if they are two."
            )
    return levels
