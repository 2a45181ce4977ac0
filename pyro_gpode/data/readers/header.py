"""Which lines of a file name its columns, which hold data, and which are neither."""

from __future__ import annotations

import re
from collections import Counter

from pyro_gpode.data.dates import DATE
from pyro_gpode.data.readers.cells import MISSING, is_value
from pyro_gpode.errors import UsageError
from pyro_gpode.settings import Reading

TIME_NAME = re.compile(
    r"(t|times?|date|datetime|timestamp|epoch|(year|month|week|day|hour|minute|second)s?)"
    r"([ _.]?[(\[].*|[ _.](s|ms|us|ns|sec|min|h|d|days?|hours?|seconds|utc|time|stamp))?",
    re.I,
)
COMMENT = ("#", "%", "//")

Rows = list[tuple[int, list[str]]]
"""Line numbers with their cells."""


def usual_width(rows: Rows) -> int:
    return Counter(len(cells) for _, cells in rows[len(rows) // 2 :][:1000]).most_common(1)[0][0]


def is_comment(cells: list[str], width: int) -> bool:
    """A full row of data may start with `#` too, as in `#12` or `#N/A`."""
    full = (
        len(cells) == width > 1
        and all(is_value(c) or c.lower() in MISSING for c in cells[1:])
        and any(cells[1:])
    )
    return (
        cells[0].startswith(COMMENT)
        and cells[0].lower() not in MISSING
        and not (full and not is_value(cells[0].lstrip("#%/ ")))
    )


def find_header(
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

    if body and _has_numbered_columns(body[0][1], lower, width):
        return body[0][1], body[1:]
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


def _has_numbered_columns(first: list[str], lower: list[list[str]], width: int) -> bool:
    """Whether the first row names its columns by numbers, such as subjects or years."""

    def is_numbering(cells: list[str]) -> bool:
        return (
            len(cells) == width > 2
            and all(map(str.isdigit, cells[1:]))
            and len(set(cells)) == width
        )

    def is_timeline(cells: list[str]) -> bool:
        times = [c for c in cells[1:] if re.fullmatch(r"(1[6-9]|20)\d\d", c) or DATE.fullmatch(c)]
        return len(times) > max(2, width // 2) and len(set(times)) == len(times)

    if is_timeline(first):
        return not any(map(is_timeline, lower))
    below_are_values = all(is_value(cells[0]) for cells in lower)
    labelled = first[0].lower() not in MISSING or all(DATE.fullmatch(cells[0]) for cells in lower)
    return is_numbering(first) and below_are_values and labelled and not is_value(first[0])
