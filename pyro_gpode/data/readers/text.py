"""Find the table in a file. pandas decodes and splits it; the separator is chosen here."""

from __future__ import annotations

import csv
import io
import lzma
import re
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pandas as pd

from pyro_gpode.data.readers.cells import is_value, is_word
from pyro_gpode.data.readers.header import COMMENT, Layout, Rows, is_comment
from pyro_gpode.data.readers.table import Table, as_text, column_names, named, table_from_frame
from pyro_gpode.errors import MAX_VALUES, UsageError, check_size
from pyro_gpode.settings import Reading

TABLES = (".csv", ".tsv", ".txt", ".dat", ".xlsx", ".parquet", ".gz", ".bz2", ".xz")
_OTHER_FORMATS = {
    ".mat": "a MATLAB file. Load it with scipy.io.loadmat(path, simplify_cells=True), or for "
    "version 7.3 with h5py",
    ".rda": "a file of R. Load it with pyreadr.read_r",
    ".rdata": "a file of R. Load it with pyreadr.read_r",
    ".rds": "a file of R. Load it with pyreadr.read_r",
    ".trc": "a file of markers with a layout of its own. Load it with "
    r"pandas.read_csv(path, sep='\t', skiprows=[0, 1, 2, 4], index_col=False)",
    ".h5": "an HDF5 file. Load it with h5py",
    ".hdf5": "an HDF5 file. Load it with h5py",
    ".nc": "a NetCDF file. Load it with xarray.open_dataset",
    ".xls": "an old Excel workbook. Save it as .xlsx, or load it with pandas.read_excel",
    ".ods": "an OpenDocument workbook. Save it as .xlsx, or load it with pandas.read_excel",
    ".feather": "an Arrow file. Load it with pandas.read_feather",
    ".pkl": "a pickle, which could run code. Load it yourself",
}
SAMPLE = 300
"""The rows from which the separator and the header are told."""

_AS_TEXT = {"header": None, "dtype": object, "na_filter": False, "skip_blank_lines": False}
_NO_SEPARATOR = "\x1f"
_OWN_LAYOUT = "If the file has a layout of its own, load it with pandas and give the DataFrame."


def table_from_file(path: Path, reading: Reading) -> Table:
    check_size(path.stat().st_size, "The file's size in bytes", "Save it as .npz.")
    suffix, skipped = path.suffix.lower(), reading.skip_rows or 0
    if what := _OTHER_FORMATS.get(suffix):
        raise UsageError(
            f"It is {what}. Then give pg.read a pandas DataFrame with a "
            "column for the time and one for each channel, or save that as CSV."
        )
    if suffix == ".parquet":
        return table_from_frame(_parquet(path), reading)
    if suffix == ".xlsx":
        grid = _sheet(path, reading).iloc[skipped:]
        return _table(grid, grid.shape[1], "", grid.index, reading)
    lines = _lines(path, reading.encoding or "utf-8").iloc[skipped:]
    if not lines.str.strip().any():
        raise UsageError("It holds no data.")
    separator = _separator(lines, reading.separator)
    width = _usual_width(lines, separator)
    # A wholly empty line only spaces the rows out, unless there is a single column.
    rows = lines.index if width == 1 else lines.index[lines.str.strip(" ") != ""]
    return _table(_split(lines, separator), width, separator, rows, reading)


def _table(
    grid: pd.DataFrame, width: int, separator: str, rows: pd.Index, reading: Reading
) -> Table:
    """`grid` holds all cells by line number, and `rows` are the lines that could be rows."""
    filled = grid[(grid != "").any(axis=1)]
    if filled.empty:
        raise UsageError("It holds no data.")
    marked = _trimmed(filled[filled[0].str.startswith(COMMENT)])
    comments = {line: cells for line, cells in marked.items() if is_comment(cells, width)}
    body = filled.drop(list(comments))
    if body.empty:
        raise UsageError("It holds no rows of numbers.")
    lower = list(_trimmed(body.iloc[len(body) // 2 :].head(SAMPLE)).values())
    top = _trimmed(body.head(len(body) // 2 + 2).head(10 * SAMPLE))
    header = Layout(top, comments, lower, width, separator).header(reading)
    body, count = body.loc[header.first_line :], len(header.names)
    if body.empty:
        raise UsageError("It holds no rows of numbers.")
    lengths = ((body != "") * np.arange(1, body.shape[1] + 1)).max(axis=1)
    # In aligned text, a short row does not say which of its values are missing.
    wrong = lengths != count if separator == " " else lengths > count
    if wrong.any():
        raise UsageError(
            f"Line {wrong.idxmax()} has {lengths[wrong.idxmax()]} cells, but there are {count} "
            f"columns. Correct it, or give --separator or --skip-rows. {_OWN_LAYOUT}"
        )
    names = column_names(header.names)
    frame = named(body.iloc[:, :count], header.names, reading)
    frame = frame.loc[:, frame.columns.isin(header.names) | (frame != "").any()]
    empty = rows.intersection(grid.index).difference(filled.index)
    holes = empty[(empty > body.index[0]) & (empty < body.index[-1])]
    return Table(frame, separator, tuple(holes), units=dict(zip(names, header.units, strict=False)))


def _trimmed(grid: pd.DataFrame) -> Rows:
    return {
        line: list(cells[: np.flatnonzero(cells != "")[-1] + 1])
        for line, cells in zip(grid.index, grid.to_numpy(), strict=True)
    }


def _parquet(path: Path) -> pd.DataFrame:
    try:
        return pd.read_parquet(path)
    except ImportError:
        raise UsageError(
            'Parquet needs the parquet extra: in the checkout, run pip install ".[parquet]".'
        ) from None
    except ValueError as error:
        raise UsageError(f"It is cut short, or is no Parquet file: {error}") from None


def _sheet(path: Path, reading: Reading) -> pd.DataFrame:
    """The sheet that is asked for, or else the only one with numbers in several rows."""
    wanted = None if reading.sheet is None else [reading.sheet]
    try:
        book = pd.read_excel(
            path, wanted, engine="openpyxl", header=None, dtype=object, keep_default_na=False
        )
    except (ValueError, KeyError, SyntaxError, zipfile.BadZipFile) as error:
        raise UsageError(f"It cannot be read as a workbook: {error}.") from None
    sheets = {name: sheet.map(as_text).astype(object) for name, sheet in book.items()}
    tables = [
        name
        for name, sheet in sheets.items()
        if sheet.head(SAMPLE).map(is_value).any(axis=1).sum() > 1
    ]
    if len(tables) > 1:
        raise UsageError(f"The sheets {', '.join(tables)} all hold numbers. Name one with --sheet.")
    grid = sheets[tables[0] if tables else next(iter(sheets))]
    return grid.set_axis(grid.index + 1)


def _lines(path: Path, encoding: str) -> pd.Series:
    """By their numbers. pandas undoes the compression that the file's name says it has."""
    parts, length = [pd.Series(dtype=object)], 0
    whole_lines = {"sep": _NO_SEPARATOR, "names": [0], "quoting": csv.QUOTE_NONE, **_AS_TEXT}
    not_text = UsageError(
        f"It is not {encoding.upper()} text. For text, name its encoding, as in --encoding cp1252 "
        "for Excel's CSV or --encoding utf-16 for its Unicode text. Save arrays as .npz, and "
        f"convert a video to MP4. {_OWN_LAYOUT}"
    )
    try:
        # The C parser would end a line at a zero byte without a word.
        with pd.read_csv(
            path, encoding=encoding, engine="python", chunksize=10**5, **whole_lines
        ) as chunks:
            for chunk in chunks:
                parts.append(chunk[0].fillna(""))
                length += parts[-1].str.len().sum()
                if length > MAX_VALUES:
                    break
    except UnicodeError:
        raise not_text from None
    except LookupError:
        raise UsageError(f"--encoding is {encoding!r}, which Python does not know.") from None
    except (
        EOFError,
        ValueError,
        csv.Error,
        zlib.error,
        lzma.LZMAError,
        zipfile.BadZipFile,
    ) as error:
        raise UsageError(f"It is cut short, or is not one table: {error}. {_OWN_LAYOUT}") from None
    check_size(length, "The text's length", "Save it as .npz.")
    lines = pd.concat(parts, ignore_index=True).astype(object)
    if lines.str.contains("\0").any():
        raise not_text
    # A stray quote in a comment must not swallow the lines after it.
    stray = lines.str.startswith(COMMENT) & (lines.str.count('"') % 2 == 1)
    lines = lines.mask(stray, lines[stray].str.replace('"', "")).str.rstrip("\x1a")
    return lines.set_axis(lines.index + 1).astype(object)


def _separator(lines: pd.Series, given: str | None) -> str:
    if given is not None:
        given = {"tab": "\t", "\\t": "\t", "space": " "}.get(given, given)
        if len(given) != 1:
            raise UsageError(f"--separator is {given!r}; expected one character, tab or space.")
        return given
    rows = _content(lines)
    sample = rows.iloc[len(rows) // 2 :].head(SAMPLE)

    def merit(separator: str) -> tuple[bool, float]:
        """Whether it splits the lines into values, and the share of the cells that are such."""
        try:
            cells = [cell for cell in _split(sample, separator).to_numpy().ravel() if cell]
        except UsageError:
            return False, 0.0
        share = 1 - sum(map(is_word, cells)) / max(1, len(cells))
        return share > 0 and _usual_width(sample, separator) > 1, round(share, 2)

    return max("\t;,| ", key=merit)


def _content(lines: pd.Series) -> pd.Series:
    """Without empty lines, and without comments unless there is nothing else."""
    filled = lines[lines.str.strip() != ""]
    plain = filled[~filled.str.startswith(COMMENT)]
    return plain if len(plain) > 1 else filled


def _usual_width(lines: pd.Series, separator: str) -> int:
    rows = _content(lines)
    unquoted = rows.iloc[len(rows) // 2 :].head(SAMPLE).str.replace('"[^"]*"', "x", regex=True)
    return (
        int(
            unquoted.str.strip(" " if separator != " " else None)
            .str.count(_pattern(separator))
            .mode()
            .max()
        )
        + 1
    )


def _pattern(separator: str) -> str:
    return r"\s+" if separator == " " else re.escape(separator)


def _split(lines: pd.Series, separator: str) -> pd.DataFrame:
    """Stripped cells by line number, with empty ones after the end of a short line."""
    most = int(lines.str.count(_pattern(separator)).max()) + 1
    check_size(most * len(lines), "The number of cells", "Save it as .npz.")
    try:
        grid = pd.read_csv(
            io.StringIO("\n".join(lines) + "\n"),
            sep=r"\s+" if separator == " " else separator,
            names=range(most),
            index_col=False,
            skipinitialspace=True,
            **_AS_TEXT,
        )
    except pd.errors.ParserError as error:
        raise UsageError(f"It cannot be split into cells: {error}. {_OWN_LAYOUT}") from None
    stripped = grid.apply(lambda column: column.str.strip()).astype(object)
    return stripped.set_axis(grid.index + lines.index[0])
