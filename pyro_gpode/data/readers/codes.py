"""Numbers such as -999 that stand for a missing value."""

from __future__ import annotations

import re

import numpy as np

from pyro_gpode.data.readers import cells
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.data.uneven import of_rows
from pyro_gpode.errors import UsageError
from pyro_gpode.settings import names_in

CODE = re.compile(r"-?9{2,}(\.9+|\.25)?|-[5-8]9{3,}|-?(7{4,}|8{3,})|-9\.99+|-?3276[78]|65535")
"""Nines, other runs of one digit, and the ends of a 16-bit range."""

HUGE = 1e20
"""The fill values of NetCDF and of many instruments are at least so large."""

MANY_VALUES = 10
"""With fewer distinct values, a column may just switch between levels."""

NO_CODES = "none"
EXTREMES = 4
"""How many of a column's lowest and highest values could be codes."""


def without_codes(
    data: Sequences, missing: object, trained: Sequences | None, recent: np.ndarray | None = None
) -> Sequences:
    """With the codes in `missing` emptied. Any other number that looks like a code is refused.

    `recent` holds the rows just before these, with their channels and then their inputs.
    """
    words = names_in(missing)
    if NO_CODES in words or not data.labels.channels:
        return data
    if words:
        flat = data.flat
        y, u = (np.where(is_listed(part, words), np.nan, part) for part in (flat.y, flat.u))
        u[:, len(data.labels.held) :] = np.nan_to_num(u[:, len(data.labels.held) :])  # no dose
        data = of_rows(flat._replace(y=y, u=u), data.labels)
    known = {} if trained is None else _columns(trained)
    for place, (name, column) in enumerate(_columns(data).items()):
        before = np.zeros(0) if recent is None else recent[:, place]
        code = _code_in(column, np.append(known.get(name, []), before))
        if code is not None:
            raise UsageError(
                f"{name} holds {code:g} in {np.sum(column == code)} row(s), far from its other "
                f"values. Give --missing={','.join([*words, f'{code:.10g}'])} if that stands for "
                f"no value, or --missing={','.join([*words, NO_CODES])} if it was measured."
            )
    return data


def is_listed(values: np.ndarray, missing: object) -> np.ndarray:
    """Within the rounding of single precision, in which the values may have been stored."""
    codes = np.array([float(w) for w in names_in(missing) if cells.NUMBER["."].fullmatch(w)])
    return np.isclose(values[..., None], codes, rtol=1e-6, atol=0).any(-1)


def _columns(data: Sequences) -> dict[str, np.ndarray]:
    names, flat = [*data.labels.channels, *data.labels.inputs], data.flat
    return dict(zip(names, [*data.observation.channels(flat.y).T, *flat.u.T], strict=False))


def _code_in(column: np.ndarray, known: np.ndarray) -> float | None:
    """A code lies further from all the other values than they do from each other."""
    values = np.unique(column[~np.isnan(column)])
    extremes = np.union1d(values[:EXTREMES], values[-EXTREMES:])
    suspects = [v for v in extremes if abs(v) >= HUGE or CODE.fullmatch(f"{v:.7g}")]
    if not (suspects or (values <= -99).any()):
        return None
    usual = np.union1d(values, known[~np.isnan(known)])
    if (
        len(usual) > MANY_VALUES
        and usual[0] in values
        and _is_repeated_far_below(np.append(column, known), usual)
    ):
        return float(usual[0])
    if not suspects:
        return None
    others = np.union1d(np.setdiff1d(values, suspects), known[~np.isnan(known)])
    if suspects[0] <= -99 and not (others < 0).any():
        return float(suspects[0])  # nothing else is negative
    for code in suspects if len(others) > 1 else []:
        # A lone 99 may well be a measurement, so it has to lie further out than a -999.
        reach = np.ptp(others) / (1 if np.sum(column == code) == 1 and abs(code) < 100 else 2)
        if abs(others - code).min() > reach:
            return float(code)
    return None


def _is_repeated_far_below(column: np.ndarray, values: np.ndarray) -> bool:
    """Makers have codes of their own, such as -127. A wild measurement does not come twice."""
    lowest, others = values[0], values[1:]
    is_far = others[0] - lowest > 2 * np.ptp(others)
    return bool(lowest <= -99 and is_far and np.sum(column == lowest) > 1)
