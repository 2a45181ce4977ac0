"""Find the table in a file: its format, its separator and its cells."""

from __future__ import annotations

import csv
import datetime
import io
import lzma
import re
import warnings
import zipfile
import zlib
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
from pandas.io.common import get_handle

from pyro_gpode.data.dates import DATE
from pyro_gpode.data.readers.cells import MISSING, is_value
from pyro_gpode.data.readers.header import COMMENT, Rows, find_header, is_comment, usual_width
from pyro_gpode.errors import MAX_VALUES, UsageError, check_size
from pyro_gpode.settings import Reading

TABLES = (".csv", ".tsv", ".txt", ".dat", ".xlsx", ".parquet", ".gz", ".bz2", ".xz")
_OTHER_FORMATS = {
    ".mat": "a MATLAB file. Load it with scipy.io.loadmat",
    ".h5": "an HDF5 file. Load it with h5py",
    ".hdf5": "an HDF5 file. Load it with h5py",
    ".nc": "a NetCDF file. Load it with xarray.open_dataset",
    ".xls": "an old Excel workbook. Save it as .xlsx, or load it with pandas.read_excel",
    ".ods": "an OpenDocument workbook. Save it as .xlsx, or load it with pandas.read_excel",
    ".feather": "an Arrow file. Load it with pandas.read_feather",
    ".pkl": "a pickle, which could run code. Load it yourself",
}


@dataclass(frozen=True)
class Table:
    """Named columns, indexed by line number. A column of type `object` holds stripped text."""

    frame: pd.DataFrame
    separator: str = ""
    holes: tuple[int, ...] = ()
    """Lines inside the table that could be rows with every value missing."""
    index: str | None = None
    """The column made from an unnamed index that is the time if no other column is."""
    time_types: dict[str, str] = field(default_factory=dict)
    """For the columns that were turned into text, what `Labels.time_type` would call them."""

    @classmethod
    def of_frame(cls, frame: pd.DataFrame) -> Table:
        index, fallback = frame.index, None
        if any(index.names):
            # An index that is a column too is read once.
            twice = [
                name
                for name in index.names
                if name in frame and (index.get_level_values(name) == frame[name]).all()
            ]
            frame = frame.drop(columns=twice).reset_index(allow_duplicates=True)
        elif _may_be_time(index):
            is_float_or_date = index.dtype.kind in "fmM" and "time" not in frame
            name = "time" if "time" not in frame else "index time"
            frame = frame.rename_axis(name).reset_index(allow_duplicates=True)
            fallback = None if is_float_or_date else name
        frame = frame.set_axis(_names([str(name).strip() for name in frame.columns]), axis=1)
        frame, time_types = frame.set_axis(range(1, len(frame) + 1)).infer_objects(), {}
        for name, column in frame.items():
            if isinstance(column.dtype, pd.CategoricalDtype) and column.notna().all():
                frame[name] = column = column.astype(column.dtype.categories.dtype)
            if column.dtype.kind == "O" and not isinstance(column.dtype, pd.PeriodDtype):
                if pd.api.types.infer_dtype(column) == "date":
                    time_types[name] = "date"
                frame[name] = pd.Series([_text(cell) for cell in column], frame.index, object)
        return cls(frame, index=fallback, time_types=time_types)

    @classmethod
    def of_file(cls, path: Path, reading: Reading) -> Table:
        check_size(path.stat().st_size, "The file's size in bytes", "Save it as .npz.", MAX_VALUES)
        if what := _OTHER_FORMATS.get(path.suffix.lower()):
            raise UsageError(f"It is {what}, and give what it holds to pg.read.")
        if path.suffix.lower() == ".parquet":
            return cls.of_frame(_parquet(path))
        rows, separator = (
            (_sheet(path, reading), "") if path.suffix.lower() == ".xlsx" else _split(path, reading)
        )
        rows = [row for row in rows if row[0] > (reading.skip_rows or 0)]
        filled = [row for row in rows if any(row[1])]
        if not filled:
            raise UsageError("It holds no data.")
        width = usual_width(filled)
        remarks = {line for line, cells in filled if is_comment(cells, width)}
        body = [row for row in filled if row[0] not in remarks]
        names, body = find_header(
            body, [row for row in filled if row[0] in remarks], width, separator, reading
        )
        if not body:
            raise UsageError("It holds no rows of numbers.")
        for line, cells in body:
            # In aligned text, a short row does not say which of its values are missing.
            if any(cells[len(names) :]) or (separator == " " and len(cells) < len(names)):
                raise UsageError(
                    f"Line {line} has {len(cells)} cells, but there are {len(names)} columns. "
                    "Correct it, or give --separator or --skip-rows."
                )
        values = [(cells + [""] * len(names))[: len(names)] for _, cells in body]
        frame = pd.DataFrame(values, [line for line, _ in body], _names(names), dtype=object)
        frame = frame.loc[:, [bool(name) or any(frame.iloc[:, i]) for i, name in enumerate(names)]]
        inside = (row for row in rows if body[0][0] < row[0] < body[-1][0] and not any(row[1]))
        return cls(
            frame, separator, tuple(line for line, cells in inside if len(cells) > 1 or width == 1)
        )


def _may_be_time(index: pd.Index) -> bool:
    if index.dtype.kind in "iu":  # not the row numbers, nor what is left of them after a shuffle
        rising = index.is_monotonic_increasing and index.is_unique
        return rising and not index.equals(pd.RangeIndex(len(index)))
    if index.nlevels > 1 or not len(index):
        return False
    return (
        index.dtype.kind in "fmM"
        or isinstance(index, pd.PeriodIndex)
        or bool(DATE.fullmatch(str(index[0])))
    )


def _parquet(path: Path) -> pd.DataFrame:
    try:
        return pd.read_parquet(path)
    except ImportError:
        raise UsageError(
            'Parquet needs the parquet extra: in the checkout, run pip install ".[parquet]".'
        ) from None
    except ValueError as error:
        raise UsageError(f"It is cut short, or is no Parquet file: {error}") from None


def _text(cell: object) -> str:
    if isinstance(cell, datetime.timedelta) and cell >= datetime.timedelta(0):
        minutes, seconds = divmod(cell.total_seconds(), 60)  # Excel's durations pass 24 hours
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"
    return "" if pd.isna(cell) is True else str(cell).strip()


def _names(names: list[str]) -> list[str]:
    names = [name or f"column{i}" for i, name in enumerate(names, 1)]
    for name, count in Counter(names).items():
        if count > 1:
            raise UsageError(f"{count} columns are called {name!r}. Give each its own name.")
    return names


def _sheet(path: Path, reading: Reading) -> Rows:
    try:
        with pd.ExcelFile(path, engine="openpyxl") as book:
            if len(book.sheet_names) > 1 and reading.sheet is None:
                warnings.warn(
                    f"Reading the first sheet of {', '.join(map(str, book.sheet_names))}. --sheet "
                    "picks another.",
                    stacklevel=1,
                )
            frame = pd.read_excel(
                book, reading.sheet or 0, header=None, dtype=object, keep_default_na=False
            )
    except (ValueError, KeyError, SyntaxError, zipfile.BadZipFile) as error:
        raise UsageError(f"It cannot be read as a workbook: {error}.") from None
    return [
        (line, [_text(cell) for cell in cells]) for line, cells in enumerate(frame.to_numpy(), 1)
    ]


def _split(path: Path, reading: Reading) -> tuple[Rows, str]:
    content = _decoded(path, reading.encoding or "utf-8")
    given = {"tab": "\t", "\\t": "\t", "space": " "}.get(reading.separator, reading.separator)
    if given is not None and len(given) != 1:
        raise UsageError(f"--separator is {given!r}; expected one character, tab or space.")
    sample = (
        "\n".join(
            content.split("\n", (reading.skip_rows or 0) + 300)[:-1][reading.skip_rows or 0 :]
        )
        or content
    )

    def merit(separator: str) -> tuple[bool, float]:
        rows = [
            cells
            for _, cells in _rows(sample, separator, False)
            if any(cells) and not cells[0].startswith(COMMENT)
        ]
        cells = [cell for row in rows[len(rows) // 2 :] for cell in row if cell]
        share = sum(is_value(cell) or cell.lower() in MISSING for cell in cells) / max(
            1, len(cells)
        )
        return share > 0 and sum(len(row) > 1 for row in rows) >= len(rows) / 2, round(share, 2)

    separator = given or max("\t;,| ", key=merit)
    return _rows(content, separator, True), separator


def _decoded(path: Path, encoding: str) -> str:
    """pandas opens the file, and undoes the compression that its name says it has."""
    remedy = (
        "For text, name its encoding, as in --encoding cp1252 for Excel's CSV or --encoding utf-16 "
        "for its Unicode text. Save arrays as .npz, and images in a folder."
    )
    try:
        with get_handle(path, "r", encoding=encoding, compression="infer") as opened:
            content = opened.handle.read(MAX_VALUES + 1)
    except UnicodeError:
        content = "\0"
    except LookupError:
        raise UsageError(f"--encoding is {encoding!r}, which Python does not know.") from None
    except (EOFError, ValueError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise UsageError(f"It is cut short, or is not one compressed table: {error}") from None
    if "\0" in content:
        raise UsageError(f"It is not {encoding.upper()} text. {remedy}")
    check_size(len(content), "The text's length", "Save it as .npz.")
    return re.sub(r"\r\n?", "\n", content).removeprefix("\ufeff").rstrip("\x1a")


def _rows(content: str, separator: str, strict: bool) -> Rows:
    if separator == " ":
        content = re.sub(r"(?m)^[ \t]+|[ \t]+$", "", content).replace("\t", " ")
    # A stray quote in a comment must not swallow the lines after it.
    content = re.sub(
        r"(?m)^[#%].*", lambda m: m[0].replace('"', "") if m[0].count('"') % 2 else m[0], content
    )
    reader = csv.reader(io.StringIO(content), delimiter=separator, skipinitialspace=True)
    try:
        return [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        if not strict:
            return []
        raise UsageError(f"Line {reader.line_num} cannot be split into cells: {error}.") from None
