"""Repeated doses and infusions, written out as rows."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd

from pyro_gpode.data.labels import Labels, infusion_of
from pyro_gpode.errors import MAX_SOLVER_STEPS, UsageError, check_size

REPEATS, INTERVAL, RATE, DURATIONS = "ADDL", "II", "RATE", ("DUR", "TINF")
REGIMEN = (REPEATS, INTERVAL, RATE, *DURATIONS)


def written_out(
    rows: pd.DataFrame, regimen: pd.DataFrame, labels: Labels
) -> tuple[pd.DataFrame, Labels]:
    """With a row for each further dose, and an input for the rate of each dose's infusion.

    `rows` has the levels `owner` and `t` as its index, and a column for each channel and input.
    `regimen` has the same rows, by their line, and the table's columns among `REGIMEN`.
    """
    if not labels.doses or regimen.columns.empty:
        return rows, labels
    amounts = rows[labels.doses].to_numpy()
    flags = _checked(regimen, amounts, labels)
    repeated = np.arange(len(rows)).repeat(flags[REPEATS].astype(int) + 1)
    number = pd.Series(repeated).groupby(repeated).cumcount().to_numpy()
    owner, t = (rows.index.get_level_values(level).to_numpy()[repeated] for level in (0, 1))
    t = _as_listed(t + number * flags[INTERVAL].to_numpy()[repeated], rows)
    # A sample at the time of a further dose is a trough, so that dose comes after it.
    order = np.argsort(number > 0, kind="stable")
    owner, t, repeated, is_added = owner[order], t[order], repeated[order], number[order] > 0
    rows = rows.iloc[repeated].set_axis(pd.MultiIndex.from_arrays([owner, t]))
    rows.loc[is_added, rows.columns.difference(labels.doses)] = np.nan
    if not regimen.columns.isin([RATE, *DURATIONS]).any():
        return rows, labels
    rates = [infusion_of(dose) for dose in labels.doses]
    rows = _with_infusions(rows, flags.duration.to_numpy()[repeated], labels.doses)
    return rows, replace(labels, inputs=[*labels.held, *rates, *labels.doses])


def _checked(regimen: pd.DataFrame, amounts: np.ndarray, labels: Labels) -> pd.DataFrame:
    """With every column of `REGIMEN`, and each infusion's `duration`."""
    flags = regimen.reindex(columns=REGIMEN, fill_value=0.0)
    total, is_dose = abs(amounts).sum(1), np.asarray(amounts.any(1))
    stated = flags[list(DURATIONS)].max(axis=1)
    implied = (total / flags[RATE].where(flags[RATE] > 0)).fillna(0)
    faults = {
        "holds no number": flags.isna(),
        "is below 0. A rate or duration that the model is to estimate is not supported": flags < 0,
        "has no amount. A rate that holds until the next row goes in --inputs": (
            flags[[REPEATS, RATE]].ne(0) & ~is_dose[:, None]
        ),
        "is no whole number": flags[[REPEATS]] % 1 != 0,
        f"needs an interval in {INTERVAL}": flags[[REPEATS]].gt(0) & flags[[INTERVAL]].eq(0).values,
        "disagrees with the amount and the duration": flags[[RATE]].gt(0)
        & ((stated > 0) & ~np.isclose(stated, implied, 0.01)).to_numpy()[:, None],
        "has no unit of time, since the times are dates. Give the times as numbers": (
            flags.gt(0) & labels.dates
        ),
    }
    for why, cells in faults.items():
        for name in cells.columns[cells.any()]:
            raise UsageError(
                f"Column {name} cannot be honoured: line {cells[name].idxmax()} {why}."
            )
    remedy = f"Check the column {REPEATS}."
    check_size(flags[REPEATS].sum(), "The number of further doses", remedy, MAX_SOLVER_STEPS)
    return flags.assign(duration=stated.where(stated > 0, implied) * is_dose)


def _with_infusions(rows: pd.DataFrame, durations: np.ndarray, doses: list[str]) -> pd.DataFrame:
    """Each row holds the rates from its time on. Infusions that overlap add up."""
    is_infused, names = durations > 0, [infusion_of(dose) for dose in doses]
    steps = rows.loc[is_infused, doses].set_axis(names, axis=1) / durations[is_infused, None]
    owner, t = (steps.index.get_level_values(level) for level in (0, 1))
    ends = pd.MultiIndex.from_arrays([owner, _as_listed(t + durations[is_infused], rows)])
    rows.loc[is_infused, doses] = 0.0
    rows = pd.concat([rows, pd.DataFrame(0.0, ends.difference(rows.index), doses)])
    changes = pd.concat([steps, -steps.set_axis(ends)]).groupby(level=[0, 1]).sum()
    levels = changes.reindex(rows.index.unique().sort_values(), fill_value=0.0)
    levels = levels.groupby(level=0).cumsum()
    levels = levels.where(levels.abs() > 1e-9 * steps.abs().max(), 0.0)  # what rounding leaves
    return rows.assign(**{name: levels[name].reindex(rows.index).to_numpy() for name in names})


def _as_listed(t: np.ndarray, rows: pd.DataFrame) -> np.ndarray:
    """Times that only rounding keeps from being among the table's own become those."""
    listed = pd.Index(np.unique(rows.index.get_level_values(1)))
    nearest = listed.to_numpy()[listed.get_indexer(pd.Index(t), "nearest")]
    return np.where(np.isclose(t, nearest, 1e-12, 0), nearest, t)
