"""Find the table in a file: its separator, its header, and the lines that are neither."""

from __future__ import annotations

import csv
import io
import re
import warnings
import zipfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from pyro_gpode.data.readers.cells import MISSING, is_value
from pyro_gpode.errors import MAX_VALUES, UsageError, check_size
from pyro_gpode.settings import Reading

TABLES = (".csv", ".tsv", ".txt", ".dat", ".xlsx")
TIME_NAME = re.compile(
    r"(t|times?|date|datetime|timestamp|epoch|(year|month|week|day|hour|minute|second)s?)"
    r"([ _.]?[(\[].*|[ _.](s|ms|us|ns|sec|min|h|d|days?|hours?|seconds|utc|time|stamp))?",
    re.I,
)
_COMMENT = ("#", "%", "//")

Rows = list[tuple[int, list[str]]]
"""Line numbers with their cells."""


@dataclass(frozen=True)
class Table:
    """Named columns, indexed by line number. A column of type `object` holds stripped text."""

    frame: pd.DataFrame
    separator: str = ""
    holes: tuple[int, ...] = ()
    """Lines inside the table that could be rows with every value missing."""

    @classmethod
    def of_frame(cls, frame: pd.DataFrame) -> Table:
        if any(frame.index.names) or frame.index.dtype.kind in "fmM":
            unnamed = not any(frame.index.names)
            frame = (frame.rename_axis("time") if unnamed else frame).reset_index(
                allow_duplicates=True
            )
        frame = frame.set_axis(_names([str(name).strip() for name in frame.columns]), axis=1)
        frame = frame.set_axis(range(1, len(frame) + 1)).infer_objects()
        for name, column in frame.items():
            if column.dtype.kind == "O":
                frame[name] = pd.Series([_text(cell) for cell in column], frame.index, object)
        return cls(frame)

    @classmethod
    def of_file(cls, path: Path, reading: Reading) -> Table:
        check_size(path.stat().st_size, "The file's size in bytes", "Save it as .npz.", MAX_VALUES)
        rows, separator = (
            (_sheet(path, reading), "") if path.suffix.lower() == ".xlsx" else _split(path, reading)
        )
        rows = [row for row in rows if row[0] > (reading.skip_rows or 0)]
        filled = [row for row in rows if any(row[1])]
        if not filled:
            raise UsageError("It holds no data.")
        width = _usual_width(filled)
        remarks = {line for line, cells in filled if _is_comment(cells, width)}
        body = [row for row in filled if row[0] not in remarks]
        names, body = _header(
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


def _text(cell: object) -> str:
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
    try:
        content = path.read_text(encoding="utf-8-sig").rstrip("\x1a")
    except UnicodeDecodeError:
        content = "\0"
    if "\0" in content:
        raise UsageError(
            "It is not UTF-8 text. Save a table as CSV UTF-8 or .xlsx, arrays as .npz, and images "
            "in a folder."
        )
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
            if any(cells) and not cells[0].startswith(_COMMENT)
        ]
        cells = [cell for row in rows[len(rows) // 2 :] for cell in row if cell]
        share = sum(is_value(cell) or cell.lower() in MISSING for cell in cells) / max(
            1, len(cells)
        )
        return share > 0 and sum(len(row) > 1 for row in rows) >= len(rows) / 2, round(share, 2)

    separator = given or max("\t;,| ", key=merit)
    return _rows(content, separator, True), separator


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


def _usual_width(rows: Rows) -> int:
    return Counter(len(cells) for _, cells in rows[len(rows) // 2 :][:1000]).most_common(1)[0][0]


def _is_comment(cells: list[str], width: int) -> bool:
    """A full row of data may start with `#` too, as in `#12` or `#N/A`."""
    full = (
        len(cells) == width > 1
        and all(is_value(c) or c.lower() in MISSING for c in cells[1:])
        and any(cells[1:])
    )
    return (
        cells[0].startswith(_COMMENT)
        and cells[0].lower() not in MISSING
        and not (full and not is_value(cells[0].lstrip("#%/ ")))
    )


def _header(
    body: Rows, remarks: Rows, width: int, separator: str, reading: Reading
) -> tuple[list[str], Rows]:
    """The column names, and the rows below them."""
    lower = [cells for _, cells in body[len(body) // 2 :][:200]]
    numeric = [
        i for i in range(width) if any(len(cells) > i and is_value(cells[i]) for cells in lower)
    ]

    def words(cells: list[str]) -> int:
        return sum(
            i < len(cells) and not is_value(cells[i]) and cells[i].lower() not in MISSING
            for i in numeric
        )

    def is_data(cells: list[str]) -> bool:
        return (
            not words(cells)
            and len(cells) > width // 2
            and sum(map(is_value, cells)) >= min(2, len(numeric))
        )

    start = next((k for k, (_, cells) in enumerate(body) if is_data(cells)), len(body))
    above = [
        k
        for k in range(start)
        if words(body[k][1]) and sum(map(bool, body[k][1])) >= max(len(numeric) - (width > 2), 1)
    ]
    if len(above) > 1:
        wanted = {reading.time, *(reading.columns or ())}

        def rank(k: int) -> tuple[bool, bool, bool, int, bool]:
            cells = body[k][1]
            units = all(re.fullmatch(r"[(\[].*[)\]]|", cell) for cell in cells)
            return (
                bool(wanted & set(cells)),
                not any(cells[width:]),
                not units,
                words(cells),
                any(TIME_NAME.fullmatch(c) for c in cells),
            )

        above = [k for k in above if rank(k) == max(map(rank, above))]
    if len(above) > 1:
        first, second = (body[k][0] for k in above[:2])
        raise UsageError(
            f"Lines {first} and {second} could both be the header. Name a column with --time, or "
            "give --skip-rows."
        )
    if above:
        names, rest = body[above[0]][1], body[above[0] + 1 :]
        if len(rest) > 1 and not any(map(is_value, rest[0][1])) and words(rest[0][1]):
            rest = rest[1:]  # a row of units
        # R leaves the column of row names out of its header.
        counted = len(names) == width - 1 and all(
            cells[0].isdigit() and any(cells[width - 1 :]) for _, cells in rest[:20]
        )
        names = ["", *names] if counted and separator != "," else names
        return names, rest
    if (
        start
        and separator == ","
        and width == 2
        and reading.separator is None
        and all(c.lstrip("-").isdigit() for row in lower for c in row)
    ):
        raise UsageError(
            "It could be one column with decimal commas, or two without names. Give --separator "
            "';' or --separator ,"
        )
    first_row = body[0][1] if body else []
    if (first_row[1:] == [str(i) for i in range(width - 1)] and first_row[:1] == [""]) or (
        width > 2 and first_row == [str(i) for i in range(width)]
    ):
        return first_row, body[1:]  # pandas numbers the columns that have no names
    rest = body[
        next((k for k, (_, cells) in enumerate(body) if is_value(cells[0]) or is_data(cells)), 0) :
    ]
    for line, cells in reversed(remarks):  # NumPy writes the header as a comment
        names = [name for name in [cells[0].lstrip("#%/ "), *cells[1:]] if name or separator != " "]
        if rest and line == rest[0][0] - 1 and len(names) == width:
            return names, rest
    return [""] * width, rest
