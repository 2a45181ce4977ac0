"""Cells of text as numbers. What could mean two things is refused, not guessed."""

import re

import numpy as np
import pandas as pd

from pyro_gpode.data.dates import DATE, refuse
from pyro_gpode.errors import UsageError

MISSING = frozenset(
    ["", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "nat", "null", "none", "-", "--", "?", "."]
)
_SPACES = " '\u00a0\u202f"
NUMBER = {
    mark: re.compile(
        rf"[-+\u2212]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{group}{_SPACES}]\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+\u2212]?\d+)?(?:[{_SPACES}]?%)?",
        re.I,
    )
    for mark, group in (".,", ",.")
}
_TRUTH = {"true": "1", "false": "0"}


def is_value(cell: str) -> bool:
    return (
        any(pattern.fullmatch(cell) for pattern in (*NUMBER.values(), DATE))
        or cell.lower() in _TRUTH
    )


def present(column: pd.Series) -> pd.Series:
    """The cells that hold something."""
    return column[~column.str.lower().isin(MISSING)] if column.dtype == object else column.dropna()


def share_matching(column: pd.Series, *patterns: re.Pattern[str]) -> float:
    cells = present(column)
    cells = cells.iloc[:: len(cells) // 500 + 1]
    return float(
        np.mean(
            [any(p.fullmatch(_TRUTH.get(c.lower(), c)) for p in patterns) for c in cells] or [False]
        )
    )


def is_numeric(column: pd.Series) -> bool:
    return (
        share_matching(column, *NUMBER.values()) >= 0.5
        if column.dtype == object
        else column.dtype.kind in "biuf"
    )


def is_dates(column: pd.Series) -> bool:
    return (
        share_matching(column, DATE) >= 0.5
        if column.dtype == object
        else column.dtype.kind in "mM" or isinstance(column.dtype, pd.PeriodDtype)
    )


def decimal_mark(columns: list[pd.Series], separator: str) -> str:
    """The mark that the cells prove. `1,234` proves nothing; `0,5` and `1,234.5` do."""
    proofs: dict[str, str] = {}
    doubtful = None
    for column in (present(c) for c in columns if c.dtype == object):
        marked = column[[("," in c or "." in c) for c in column]]
        for line, cell in marked.iloc[:: len(marked) // 5000 + 1].items():
            fits = [mark for mark, pattern in NUMBER.items() if pattern.fullmatch(cell)]
            where = f"{cell!r} in line {line}"
            if len(fits) == 1:
                proofs.setdefault(fits[0], where)
            elif fits:
                # Among whole numbers, or against custom, the mark may group thousands.
                usual = ("," in cell) == (separator == ";")
                if ("," in cell or separator == ";") and (
                    len(marked) < len(column) or ("," in cell and not usual)
                ):
                    doubtful = where
                proofs.setdefault("likely", "," if "," in cell else ".")
    if "." in proofs and "," in proofs:
        raise UsageError(
            f"{proofs['.']} has a decimal point, but {proofs[',']} has a decimal comma. Use one of "
            "them throughout."
        )
    if proven := proofs.keys() & {".", ","}:
        return proven.pop()
    if doubtful:
        raise UsageError(
            f"{doubtful} could hold decimals or thousands. Name the decimal mark: --decimal . or "
            "--decimal ,"
        )
    return proofs.get("likely", ".")


def numbers(column: pd.Series, mark: str) -> np.ndarray:
    """The column's values, NaN where they are missing."""
    cells = present(column)
    if column.dtype == object:
        if (percent := cells.str.endswith("%")).any():
            refuse(column, ~percent & (cells != "0"), "has no % sign, though other cells have")
        table = str.maketrans(f"{mark}\u2212", ".-", "%" + _SPACES + ".,".replace(mark, ""))
        plain = [_TRUTH.get(cell.lower(), cell) for cell in cells]
        cells = pd.Series(
            [float(c.translate(table)) if NUMBER[mark].fullmatch(c) else np.nan for c in plain],
            cells.index,
            float,
        )
    elif column.dtype.kind not in "biuf":
        raise UsageError(f"Column {column.name} holds {column.dtype}, not real numbers.")
    refuse(
        column,
        ~np.isfinite(cells.astype(float)),
        "is not a finite number. Correct it, empty the cell if it is missing, or choose others "
        "with --columns",
    )
    return cells.astype(float).reindex(column.index).to_numpy()
