"""Which lines of a file name its columns, which give their units, and where the data begins."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import cached_property

from pyro_gpode.data.dates import DATE
from pyro_gpode.data.readers.cells import MISSING, is_value, is_word
from pyro_gpode.errors import UsageError
from pyro_gpode.settings import Reading, names_in

TIME_NAME = re.compile(
    r"(t|times?|date|datetime|timestamp|epoch|(year|month|week|day|hour|minute|second)s?)"
    r"([ _.]?[(\[].*|[ _.](s|ms|us|ns|sec|min|h|d|days?|hours?|seconds|utc|time|stamp))?",
    re.I,
)
TIME_UNIT = re.compile(r"[(\[]?([mun\u00b5]?s|(sec|second|min|minute|h|hr|hour|day)s?)[)\]]?")
_UNIT = re.compile(
    rf"[(\[].*[)\]]|.*[/%\u00b0^].*|{TIME_UNIT.pattern}|"
    r"[kMcm\u00b5un]?(m|g|V|A|W|N|J|K|Pa|Hz|L|l|mol|bar)|(?i:deg.*|volts?|amps?|rad|rpm|ppm)"
)
COMMENT = ("#", "%", "//")

Rows = dict[int, list[str]]
"""Cells by line number. A row ends with its last filled cell."""


@dataclass(frozen=True)
class Header:
    names: list[str]
    first_line: int
    """The data begins at this line or after it."""
    units: list[str] = field(default_factory=list)


def is_comment(cells: list[str], width: int) -> bool:
    """A full row of data may start with `#` too, as in `#12` or `#N/A`."""
    if not cells[0].startswith(COMMENT) or cells[0].lower() in MISSING:
        return False
    holds_values = 1 < len(cells) <= width and not any(map(is_word, cells[1:]))
    return not holds_values or is_value(cells[0].lstrip("#%/ "))


@dataclass(frozen=True)
class Layout:
    """What the search for the header sees of a file."""

    top: Rows
    """The first rows that are neither empty nor comments."""
    comments: Rows
    lower: list[list[str]]
    """Some rows of the lower half, which are taken to be data."""
    width: int
    separator: str

    def header(self, reading: Reading) -> Header:
        first_line, first = next(iter(self.top.items()))
        if self._is_numbered_header(first):
            return self._headed_by(first_line)
        lines = self._candidates()
        wanted = {*names_in(reading.time), *names_in(reading.columns)}
        ranks = {line: self._rank(self.top[line], wanted) for line in lines}
        best = [line for line in lines if ranks[line] == max(ranks.values())]
        if len(best) > 1:
            raise UsageError(
                f"Lines {best[0]} and {best[1]} could both be the header. Name a column with "
                "--time or --columns, or give --skip-rows."
            )
        return self._headed_by(best[0]) if best else self._without_names(reading)

    @cached_property
    def _numeric(self) -> list[int]:
        """The places of the columns that hold values."""
        return [
            place
            for place in range(self.width)
            if any(len(cells) > place and is_value(cells[place]) for cells in self.lower)
        ]

    def _words(self, cells: list[str]) -> int:
        """How many words stand above values."""
        return sum(place < len(cells) and is_word(cells[place]) for place in self._numeric)

    def _is_data(self, cells: list[str]) -> bool:
        values = sum(map(is_value, cells))
        return not self._words(cells) and values >= min(2, len(self._numeric)) and values > 0

    def _candidates(self) -> list[int]:
        """The lines above the data that could name its columns."""
        lines, least = [], max(len(self._numeric) - (self.width > 2), 1)
        for line, cells in self.top.items():
            if self._is_data(cells):
                break
            if self._words(cells) and sum(map(bool, cells)) >= least:
                lines.append(line)
        return lines

    def _rank(self, cells: list[str], wanted: set[str]) -> tuple[float, ...]:
        """How much a row looks like the header. Earlier signs outweigh later ones."""
        filled = [cell for cell in cells if cell]
        units = sum(bool(_UNIT.fullmatch(cell)) for cell in filled) / len(filled)
        return (
            bool(wanted & set(cells)),
            len(cells) <= self.width,
            units < 1,
            self._words(cells),
            len(set(filled)) == len(filled),
            any(TIME_NAME.fullmatch(cell) for cell in cells),
            -units,
        )

    def _headed_by(self, header_line: int) -> Header:
        names = self.top[header_line]
        below = {line: cells for line, cells in self.top.items() if line > header_line}
        units: list[str] = []
        first_line = header_line + 1
        for line, cells in list(below.items())[:-1]:  # rows of units, and the like
            if any(map(is_value, cells)) or not self._words(cells):
                break
            units, first_line = units or cells, line + 1
        # R leaves the column of row names out of its header.
        counted = all(cells[0].isdigit() and len(cells) == self.width for cells in self.lower)
        if counted and len(names) == self.width - 1 and self.separator != ",":
            names = ["", *names]
        return Header(names, first_line, units)

    def _without_names(self, reading: Reading) -> Header:
        first_line, first = next(iter(self.top.items()))
        whole = all(cell.lstrip("-").isdigit() for cells in self.lower for cell in cells)
        is_two_columns = self.separator == "," and self.width == 2 and reading.separator is None
        if is_two_columns and whole and not self._is_data(first):
            raise UsageError(
                "It could be one column with decimal commas, or two without names. Give "
                "--separator ';' or --separator ,"
            )
        counting = [str(place) for place in range(self.width)]
        if first == ["", *counting[:-1]] or (self.width > 2 and first == counting):
            return Header(first, first_line + 1)  # pandas numbers the columns that have no names
        data = (line for line, row in self.top.items() if is_value(row[0]) or self._is_data(row))
        start = next(data, first_line)
        if comment := self.comments.get(start - 1):  # NumPy writes the header as a comment
            names = [comment[0].lstrip("#%/ "), *comment[1:]]
            names = [name for name in names if name or self.separator != " "]
            if len(names) == self.width:
                return Header(names, start)
        return Header([""] * self.width, start)

    def _is_numbered_header(self, first: list[str]) -> bool:
        """Whether the first row names its columns by numbers, such as subjects or years."""
        if self._is_timeline(first):
            return not any(map(self._is_timeline, self.lower))
        is_numbering = len(first) == len(set(first)) == self.width > 2 and all(
            map(str.isdigit, first[1:])
        )
        below = [cells[0] for cells in self.lower]
        labelled = first[0].lower() not in MISSING or all(map(DATE.fullmatch, below))
        return is_numbering and labelled and all(map(is_value, below)) and not is_value(first[0])

    def _is_timeline(self, cells: list[str]) -> bool:
        times = [c for c in cells[1:] if re.fullmatch(r"(1[6-9]|20)\d\d", c) or DATE.fullmatch(c)]
        return len(times) > max(2, self.width // 2) and len(set(times)) == len(times)
