"""Cells of text as numbers and dates. What could mean two things is refused, not guessed."""

import re
import warnings

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from pyro_gpode.errors import UsageError

MISSING = frozenset(
    ["", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "nat", "null", "none", "-", "--", "?", "."]
)
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE = re.compile(
    rf"(?:\d{{1,4}}([-/.])\d\d?\1\d{{1,4}}|\d{{4}}[-/]\d\d?$|\d+:\d\d|"
    rf"(?:\w+,? )?(?:\d\d?[- ])?{_MONTH}\.?[- ]\d).*",
    re.I,
)
_SPACES = " '\u00a0\u202f"
NUMBER = {
    mark: re.compile(
        rf"[-+\u2212]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{group}{_SPACES}]\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+\u2212]?\d+)?",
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
        share_matching(column, DATE) >= 0.5 if column.dtype == object else column.dtype.kind in "mM"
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
        table = str.maketrans(f"{mark}\u2212", ".-", _SPACES + ".,".replace(mark, ""))
        plain = [_TRUTH.get(cell.lower(), cell) for cell in cells]
        cells = pd.Series(
            [float(c.translate(table)) if NUMBER[mark].fullmatch(c) else np.nan for c in plain],
            cells.index,
            float,
        )
    elif column.dtype.kind not in "biuf":
        raise UsageError(f"Column {column.name} holds {column.dtype}, not real numbers.")
    _refuse(
        column,
        ~np.isfinite(cells.astype(float)),
        "is not a finite number. Correct it, empty the cell if it is missing, or choose others "
        "with --columns",
    )
    return cells.astype(float).reindex(column.index).to_numpy()


def instants(
    column: pd.Series, date_format: str | None
) -> tuple[np.ndarray, bool, str | None, str | None]:
    """Seconds; whether they are dates and not durations; their time zone; and the format read."""
    cells = present(column)
    if (
        column.dtype == object
        and not date_format
        and cells.str.fullmatch(r"\d+:\d\d(:\d\d([.,]\d+)?)?").all()
    ):
        _refuse(
            column,
            cells.str.count(":") < 2,
            "could be hours or minutes. Give --date-format %H:%M or %M:%S",
        )
        cells = pd.to_timedelta(cells.str.replace(",", "."), errors="coerce")
        _refuse(column, cells.isna(), "is not a time")
    zone = getattr(cells.dtype, "tz", None)
    if cells.dtype == object:
        if re.search(r":\d\d(\.\d+)? ?(Z|UTC|[-+]\d\d:?\d\d)$", cells.iloc[-1]):
            zone = getattr(pd.to_datetime(cells.iloc[-1], errors="coerce"), "tz", None)
        cells, date_format = _parsed(cells, date_format)
    dates = cells.dtype.kind == "M"
    if dates:
        cells = pd.to_datetime(cells, utc=True) - pd.Timestamp(0, unit="s", tz="UTC")
    return (
        (cells / pd.Timedelta(seconds=1)).reindex(column.index).to_numpy(float),
        dates,
        zone and str(zone),
        date_format,
    )


def _parsed(cells: pd.Series, given: str | None) -> tuple[pd.Series, str | None]:
    with warnings.catch_warnings(action="ignore"):
        guesses = {
            guess_datetime_format(c, dayfirst=first)
            for c in cells.iloc[[0, -1]]
            for first in (False, True)
        }
    if short := re.fullmatch(r"\d\d?([-/.])\d\d?\1\d\d", cells.iloc[0]):
        guesses |= {short[1].join(order) for order in (("%d", "%m", "%y"), ("%m", "%d", "%y"))}
    guesses = {g for g in guesses if g and not re.match(r"%Y.?%d", g)}
    readings = {}
    for form in [given, "ISO8601"] if given else ["ISO8601", *sorted(guesses), "%b-%Y", "%b %Y"]:
        try:
            readings[form] = pd.to_datetime(cells, format=form, errors="coerce", utc=True)
        except (ValueError, re.error) as error:
            raise UsageError(f"--date-format is {given!r}: {error}.") from None
        if form in (given, "ISO8601") and readings[form].notna().all():
            return readings[form], given
    best = min(readings, key=lambda form: readings[form].isna().sum())
    _refuse(
        cells,
        readings[best].isna(),
        "is not a date like the others. Correct it, or give --date-format",
    )
    for form, other in readings.items():
        if other.notna().all():
            _refuse(
                cells,
                other != readings[best],
                f"could have the day or the month first. Give --date-format '{best}' or '{form}'",
            )
    return readings[best], best


def _refuse(column: pd.Series, bad: pd.Series, why: str) -> None:
    if bad.any():
        line = bad.idxmax()
        raise UsageError(f"Line {line}, column {column.name}: {str(column[line])!r} {why}.")
