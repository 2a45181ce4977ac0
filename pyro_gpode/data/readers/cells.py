"""Cells of text as numbers. What could mean two things is refused, not guessed."""

import re

import numpy as np
import pandas as pd

from pyro_gpode.data.dates import DATE, refuse
from pyro_gpode.errors import UsageError

MISSING = frozenset(
    {"", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "nat", "null", "none"}
    | {"-", "--", "?", ".", "..", "...", ":", "\u2013", "\u2014", "\u2026"}
)
_SPACES = " '\u00a0\u202f"
NUMBER = {
    mark: re.compile(
        rf"[-+\u2212]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{group}{_SPACES}]\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+\u2212]?\d+)?(?:[{_SPACES}]?%)?",
        re.I,
    )
    for mark, group in (".,", ",.")
}
"""By the decimal mark. pandas would take the thousands mark anywhere, and read `1,5` as 15."""

ANNOTATED = re.compile(
    r"-?[<>\u2264\u2265~$\u20ac\u00a3]=? ?-?[\d.,]+|"
    r"-?\d+[.,]\d+ ?[^\d\s.,:/-]\S*|-?\d+ [^\d\s]{1,4}"
)
"""A number with something attached, as in `<0.1`, `$12` or `3.5 kg`."""

_TRUTH = {"true": "1", "false": "0"}
MOST_SAMPLED = 500


def is_value(cell: str) -> bool:
    patterns = (*NUMBER.values(), DATE)
    return any(pattern.fullmatch(cell) for pattern in patterns) or cell.lower() in _TRUTH


def is_word(cell: str) -> bool:
    return not (is_value(cell) or cell.lower() in MISSING or ANNOTATED.fullmatch(cell))


def present(column: pd.Series) -> pd.Series:
    """The cells that hold something."""
    return column[~column.str.lower().isin(MISSING)] if column.dtype == object else column.dropna()


def blanked(column: pd.Series, where: pd.Series) -> pd.Series:
    return column.mask(where, "") if column.dtype == object else column.mask(where)


def is_numeric(column: pd.Series) -> bool:
    """Distinct cells count, so that a column of measurements stays one among many `ND`."""
    if column.dtype != object:
        return column.dtype.kind in "biuf"
    return _share_matching(column.drop_duplicates(), *NUMBER.values(), ANNOTATED) >= 0.5


def is_dates(column: pd.Series) -> bool:
    if column.dtype != object:
        return column.dtype.kind in "mM" or isinstance(column.dtype, pd.PeriodDtype)
    return _share_matching(column, DATE) >= 0.5


def _share_matching(column: pd.Series, *patterns: re.Pattern[str]) -> float:
    cells = present(column)
    sample = [_TRUTH.get(cell.lower(), cell) for cell in cells[:: len(cells) // MOST_SAMPLED + 1]]
    matches = [any(pattern.fullmatch(cell) for pattern in patterns) for cell in sample]
    return float(np.mean(matches)) if matches else 0.0


def proven_mark(columns: list[pd.Series]) -> str | None:
    """The decimal mark that the cells prove. `1,234` proves nothing; `0,5` and `1,234.5` do."""
    proofs: dict[str, str] = {}
    for column in columns:
        for line, cell in _marked(column).items():
            fits = [mark for mark, pattern in NUMBER.items() if pattern.fullmatch(cell)]
            if len(fits) == 1:
                proofs.setdefault(fits[0], f"{cell!r} in line {line}")
    if len(proofs) > 1:
        raise UsageError(
            f"{proofs['.']} has a decimal point, but {proofs[',']} has a decimal comma. Use one of "
            "them throughout."
        )
    return next(iter(proofs), None)


def likely_mark(columns: list[pd.Series], separator: str) -> str:
    """For cells that prove none."""
    marks = []
    for column in columns:
        marked = _marked(column)
        has_whole_numbers = len(marked) and not present(column).str.contains("[.,]").all()
        for line, cell in marked[[bool(NUMBER["."].fullmatch(cell)) for cell in marked]].items():
            marks.append(mark := "," if "," in cell else ".")
            # Among whole numbers, or against custom, the mark may group thousands.
            may_group = mark == "," or separator == ";"
            if may_group and (has_whole_numbers or (mark == "," and separator != ";")):
                raise UsageError(
                    f"{cell!r} in line {line} could hold decimals or thousands. Name the decimal "
                    "mark: --decimal . or --decimal ,"
                )
    return marks[0] if marks else "."


def _marked(column: pd.Series) -> pd.Series:
    """A sample of the cells that have a point or a comma."""
    if column.dtype != object:
        return pd.Series(dtype=object)
    marked = column[[("," in cell or "." in cell) for cell in column]]
    return marked.iloc[:: len(marked) // (10 * MOST_SAMPLED) + 1]


def numbers(column: pd.Series, mark: str) -> np.ndarray:
    """The column's values, NaN where they are missing."""
    cells = present(column)
    if column.dtype == object:
        if (percent := cells.str.endswith("%")).any():
            refuse(column, ~percent & (cells != "0"), "has no % sign, though other cells have")
    elif column.dtype.kind not in "biuf":
        raise UsageError(f"Column {column.name} holds {column.dtype}, not real numbers.")
    values = _converted(cells, mark)
    refuse(
        column,
        ~np.isfinite(values),
        "is not a finite number. Correct it, name it in --missing if it stands for no value, or "
        "leave the column out with --ignore",
    )
    return values.reindex(column.index).to_numpy()


def rough_numbers(column: pd.Series) -> pd.Series:
    """To tell a column's role, before the decimal mark is known. NaN where there is no number."""
    if column.dtype != object:
        return column.astype(float) if is_numeric(column) else pd.Series(np.nan, column.index)
    mark = max(NUMBER, key=lambda mark: _share_matching(column, NUMBER[mark]))
    return _converted(column, mark)


def _converted(cells: pd.Series, mark: str) -> pd.Series:
    if cells.dtype != object:
        return cells.astype(float)
    plain = str.maketrans(f"{mark}\u2212", ".-", "%" + _SPACES + ".,".replace(mark, ""))
    cells = cells.str.lower().replace(_TRUTH).astype(object)
    return cells.where(cells.str.fullmatch(NUMBER[mark]), "nan").str.translate(plain).astype(float)
