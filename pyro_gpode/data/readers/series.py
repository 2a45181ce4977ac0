"""Signs that the rows taken for one sequence belong to several."""

from __future__ import annotations

import re
import warnings
from itertools import pairwise

import numpy as np
import pandas as pd

from pyro_gpode.data import zones
from pyro_gpode.data.calendar import DAY
from pyro_gpode.data.readers import cells
from pyro_gpode.data.readers.roles import IDENTIFIER
from pyro_gpode.data.readers.time_parts import part_named
from pyro_gpode.errors import UsageError

SERIES_NAME = re.compile(
    r"(sensor|device|station|site|location|country|city|store|item|symbol|ticker|species|"
    r"variable|observable|metric|parameter|analyte|channel|name)([ _.]?(name|code|no))?",
    re.I,
)
JUMP, LONE_JUMP, MANY_CHANGES = 2.0, 4.0, 10
"""Values come from several series if they change `JUMP` times more where a label changes than
under one label. With few such places, chance is ruled out only by the larger factor."""

COMPLETE = 0.9
"""A design holds in this share of the rows, though some are missing."""

BEYOND_CHANCE = 3.0
"""In standard deviations."""

LEAST_RUN = 4
"""Shorter runs of rising times come about by shuffling."""


def holds_names(column: pd.Series, rows: pd.DataFrame) -> bool:
    """Whether a column of words and numbers names things, and is no measurement with a mistake."""
    if column.dtype != object or not any(map(cells.is_word, column.unique())):
        return False
    labelled = rows.assign(label=pd.factorize(column)[0])
    is_label = rows.duplicated().any() and _times_start_again(labelled, False)
    return bool(IDENTIFIER.fullmatch(str(column.name)) or is_label)


def refuse_labels_of_series(
    candidates: pd.DataFrame, rows: pd.DataFrame, keys: list[str], are_dates: bool
) -> None:
    """Refuse to leave out, or to model, a column that says which series a row is of.

    `rows` has the `owner`, `t` and `value` of one channel's measurements, in the file's order.
    """
    for name, column in candidates.loc[rows.index].items():
        labelled = rows.assign(label=pd.factorize(column)[0])
        groups = len(labelled[["owner", "label"]].drop_duplicates())
        if not rows.owner.nunique() < groups <= len(rows) / 2 or cells.is_dates(column):
            continue
        is_text = not cells.is_numeric(column) or holds_names(column, rows[["owner", "t"]])
        is_code = is_text or (
            groups <= len(rows) / 4 and not (cells.rough_numbers(column) % 1).any()
        )
        is_called_so = bool(IDENTIFIER.fullmatch(name) or (is_code and SERIES_NAME.fullmatch(name)))
        is_polled = is_code and not part_named(str(name)) and _takes_turns(labelled)
        if _times_start_again(labelled, is_text or is_called_so):
            why = f"The times start again for each {name}, so the table holds several sequences"
        elif is_called_so and (is_code or groups < len(rows) / 2):
            why = f"Column {name} seems to name several series"
        elif (
            (is_text or is_polled)
            and _values_jump(labelled)
            and not (are_dates and _is_weekday(labelled))
        ):
            why = f"The values jump where {name} changes, so it may name several series"
        else:
            continue
        as_channel = "" if is_text else ", or --columns if it is measured"
        raise UsageError(
            f"{why}. Give --sequence {','.join([*keys, name])} to keep them apart, or --ignore "
            f"{name} if they are one{as_channel}. Different quantities need a column each."
        )


def refuse_crossed_labels(candidates: pd.DataFrame, rows: pd.DataFrame, keys: list[str]) -> None:
    """Refuse columns with the same few values at every time, as treatments and replicates have."""
    times = rows.groupby(["owner", "t"]).ngroup()
    if times.duplicated().mean() < 1 / 3 or times.nunique() < LEAST_RUN:
        return
    labels = []
    for name, column in candidates.loc[rows.index].items():
        values = pd.Series(pd.factorize(column)[0], rows.index)
        in_sequence = values.groupby(rows.owner).transform("nunique")
        is_complete = values.groupby(times).transform("nunique") == in_sequence
        if (is_complete & (in_sequence > 1)).mean() > COMPLETE:
            labels.append(str(name))
    if labels:
        raise UsageError(
            f"The times repeat for each {' and '.join(labels)}, so the table holds several "
            f"sequences. Give --sequence {','.join([*keys, *labels])} to keep them apart, or "
            f"--ignore {','.join(labels)} if they are one."
        )


def _takes_turns(rows: pd.DataFrame) -> bool:
    """Whether the labels come round in a fixed order, as the nodes that one logger polls do."""
    earlier = rows.groupby("owner").label.shift(rows.label.nunique())
    return bool((earlier == rows.label)[earlier.notna()].mean() > COMPLETE)


def _times_start_again(rows: pd.DataFrame, is_label: bool) -> bool:
    repeats = rows.duplicated(["owner", "t"]).sum()
    if rows.duplicated(["owner", "t", "label"]).sum() > repeats / 10:
        return False
    by_owner, labels = rows.groupby("owner"), rows.label.nunique()
    if repeats > 1 and is_label:
        return True
    if repeats > len(rows) / 5 and labels <= rows.groupby(["owner", "t"]).size().max():
        return True
    changes, restarts = by_owner.label.diff().fillna(0) != 0, by_owner.t.diff() < 0
    return bool(changes.equals(restarts) and changes.sum() <= rows.owner.nunique() * (labels - 1))


def _values_jump(rows: pd.DataFrame) -> bool:
    rows = rows.sort_values(["owner", "t"], kind="stable")
    changes = rows.groupby("owner")[["label", "value"]].diff().abs()
    across = changes.value[changes.label > 0]
    within = rows.groupby(["owner", "label"]).value.diff().abs().mean()
    return bool(across.mean() > (JUMP if len(across) >= MANY_CHANGES else LONE_JUMP) * within)


def _is_weekday(rows: pd.DataFrame) -> bool:
    """Whether the label only repeats with the week, as `Mon` or `weekend` do."""
    in_week = rows.t % (7 * DAY)
    return bool(
        in_week.duplicated().mean() > 0.4 and rows.label.groupby(in_week).nunique().max() == 1
    )


def refuse_restarts(rows: pd.DataFrame, are_dates: bool) -> None:
    """Refuse measurements that go over a stretch of time twice, with no column to say why."""
    goes_back = (rows.groupby("owner").t.diff() < 0).groupby(rows.owner).transform("any")
    for _, sequence in rows[goes_back].groupby("owner"):
        t = sequence.t if (sequence.t.diff() < 0).mean() <= 0.5 else -sequence.t
        starts = np.flatnonzero(t.diff() < 0)
        runs = np.split(t.to_numpy(), starts)
        are_long = len(t) >= LEAST_RUN * len(runs)
        for start, (before, after) in zip(starts, pairwise(runs), strict=True):
            shared = len(set(before) & set(after))
            inside = min(_count_within(before, after), _count_within(after, before))
            if shared > 1 or (are_long and inside >= LEAST_RUN - 1):
                raise restart_error(t.index[start], are_dates)


def _count_within(times: np.ndarray, rising: np.ndarray) -> int:
    return int(((times >= rising[0]) & (times <= rising[-1])).sum())


def refuse_repeated_doses(rows: pd.DataFrame, dosed: np.ndarray) -> None:
    """A dose at the time of an earlier one, after later rows, begins another occasion."""
    is_late = rows.t < rows.groupby("owner").t.cummax()
    again = rows[dosed].duplicated(["owner", "t"]) & is_late[dosed]
    if again.any():
        raise restart_error(again.idxmax(), False)


def restart_error(line: int, are_dates: bool) -> UsageError:
    clocks = " If the clocks were put back, give --timezone." if are_dates else ""
    return UsageError(
        f"The time goes back at line {line}, and starts again. Give --repeats split if a new "
        f"sequence or occasion begins there, or --repeats pool for repeated measurements.{clocks}"
    )


def occasions(owner: np.ndarray, t: np.ndarray, resets: np.ndarray) -> np.ndarray:
    """For each row, 1 more than how often its sequence has started again."""
    begins = (pd.Series(t).groupby(owner).diff() < 0) | resets
    return 1 + begins.groupby(owner).cumsum().to_numpy()


def refuse_coarse_times(rows: pd.DataFrame, columns: dict[str, np.ndarray], time: str) -> None:
    """Refuse rows that share a time, and yet move on as they do from one time to the next.

    Repeated measurements go up or down by chance, and a logger's rows go the series' own way.
    """
    if not rows.duplicated(["owner", "t"]).any():
        return
    for name, values in columns.items():
        seen = rows.assign(value=values).dropna()
        at_one_time = seen.groupby(["owner", "t"]).value
        means = at_one_time.mean().groupby("owner")
        course = (means.shift(-1) - means.shift(1)).rename("course")
        agreement = np.sign(at_one_time.diff() * seen.join(course, on=["owner", "t"]).course)
        if agreement.sum() > BEYOND_CHANCE * np.sqrt(agreement.abs().sum()):
            raise UsageError(
                f"Rows with the same {time} seem to follow each other, since {name} moves on "
                f"among them. Name a finer time with --time, give --ignore {time} and --dt if the "
                "rows are evenly spaced, or --repeats pool for repeated measurements."
            )


def refuse_repeated_hour(rows: pd.DataFrame) -> None:
    """Refuse dates with no zone that repeat just where some zone puts its clocks back."""
    repeated = rows.t[rows.duplicated(["owner", "t"])]
    if len(repeated) and zones.may_be_repeated_hours(repeated.unique()):
        raise UsageError(
            f"Line {repeated.index[0]} repeats a time at which some clocks are put back. Give "
            "--timezone if these were, or --repeats pool for repeated measurements."
        )


def refuse_recounts(counts: pd.Series, owner: np.ndarray) -> None:
    """With no time, row numbers that start again are the only sign that tables were joined."""
    steps = counts.groupby(owner).diff().dropna()
    is_repeated = pd.DataFrame({"owner": owner, "count": counts}).duplicated()
    if is_repeated.any() and (steps == 1).mean() > 1 / 2:
        raise UsageError(
            f"The row numbers start again at line {is_repeated.idxmax()}, as if tables were "
            "joined. Give them as a list if they are several sequences, or number the rows "
            "through if they are one."
        )


def warn_of_repeats(rows: pd.DataFrame) -> None:
    repeated = rows.duplicated(["owner", "t"])
    if repeated.any():
        warnings.warn(
            f"{repeated.sum()} row(s) have a duplicate time, first in line {repeated.idxmax()}. "
            "They count as repeated measurements.",
            stacklevel=1,
        )


def refuse_spellings(column: pd.Series, t: np.ndarray) -> None:
    """Names that differ in case alone are two sequences only if they share a time."""
    names = column.astype(str)
    plain = names.str.normalize("NFKC").str.casefold().str.rstrip(".")
    if plain.nunique() == names.nunique():
        return
    rows = pd.DataFrame({"name": names, "t": t}).drop_duplicates()
    for _, alike in rows.groupby(plain):
        if alike.name.nunique() > 1 and not alike.t.duplicated().any():
            first, second = alike.name.unique()[:2]
            raise UsageError(
                f"{column.name} has both {first!r} and {second!r}. Spell them alike if they are "
                "one sequence, and further apart if they are two."
            )
