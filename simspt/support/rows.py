"""Side files with a record on each line, as people type them and spreadsheets save them."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import NamedTuple

from simspt.support.errors import InputError
from simspt.support.reading import read_text
from simspt.support.text import printable

_LARGEST_FILE = 2**26
_MOST_LINES = 2**23
_LONGEST_ROW = 2**18
_MOST_TITLE_ROWS = 100
_SEPARATORS = ";|,\t"
_SPACES = re.compile(r"\s++(?![(\[])")  # A unit in brackets stays with its heading.
_CONTENT = re.compile(r"[^\s\-=:\"';|,`]")  # Empty cells and ruled lines have none.
_ERROR_CELL = re.compile(r"#(N/A\b|NAME\?|[A-Z/0]{3,6}!)")
_PASTED = {"\xa0": " "} | dict.fromkeys("\ufeff\u200b\u200e\u200f\x1a", "")


class Row(NamedTuple):
    path: Path
    line: int
    text: str
    is_comment: bool = False

    @property
    def separator(self) -> str:
        return next((mark for mark in _SEPARATORS if mark in self.text.strip()), " ")

    def cells(self, separator: str | None = None) -> list[str]:
        separator = separator or self.separator
        if separator == " ":
            return [cell.strip('"') for cell in _SPACES.split(self.text.strip())]
        try:
            cells = next(csv.reader([self.text], delimiter=separator, skipinitialspace=True))
        except csv.Error:
            raise self.error("A cell is over the limit of 128 KiB.") from None
        return [cell.strip() for cell in cells]

    def error(self, problem: object) -> InputError:
        return InputError(f"{self.path}, line {self.line}: {problem}")

    def unreadable(self, remedy: str) -> InputError:
        return self.error(f"Cannot read '{printable(self.text.strip()[:40])}'. {remedy}")


class Header(NamedTuple):
    """The column and the heading of each role."""

    row: Row
    columns: dict[str, int]
    headings: dict[str, str]

    def pick(self, row: Row) -> dict[str, str]:
        """The cells of `row` by role."""
        # Below a comment, each row may part its cells in its own way.
        separator = row.separator if self.row.is_comment else self.row.separator
        cells = row.cells(separator)
        if self.row.is_comment:
            cells = list(filter(None, cells))
        may_be_shifted = (separator == " " or self.row.is_comment) and len(cells) != len(
            self.row.cells()
        )
        if may_be_shifted or not all(c < len(cells) and cells[c] for c in self.columns.values()):
            raise row.unreadable(f"Fill the columns that line {self.row.line} names.")
        return {role: cells[column] for role, column in self.columns.items()}


def read_lines(
    path: Path, what: str, limit: int = _LARGEST_FILE, most_lines: int = _MOST_LINES
) -> list[str]:
    """The lines of a file. The last is empty unless the file stops amid a line."""
    text = read_text(path, what, limit).replace("\r\n", "\n").replace("\r", "\n")
    if text.count("\n") > most_lines:
        raise InputError(f"{path} is over the limit of {most_lines:,} lines for {what}.")
    for pasted, plain in _PASTED.items():
        text = text.replace(pasted, plain)
    return text.split("\n")


def read_rows(path: Path, what: str) -> Iterator[Row]:
    """The lines that hold anything, each without a `#` comment or empty cells at its end."""
    for number, line in enumerate(read_lines(path, what), 1):
        if len(line) > _LONGEST_ROW:
            raise Row(path, number, line).error(
                f"It is over the limit of {_LONGEST_ROW:,} characters."
            )
        text, _, comment = line.partition("#")
        if comment and (error := _ERROR_CELL.match(line, len(text))):
            raise Row(path, number, line).error(f"{error[0]} is a spreadsheet's error. Mend it.")
        if _CONTENT.search(text):
            yield Row(path, number, text.rstrip(_SEPARATORS + " ").lstrip(" "))
        elif comment:
            yield Row(path, number, comment.strip(), is_comment=True)


def find_header(
    rows: Iterable[Row],
    role_of: Callable[[str], str | None],
    is_data: Callable[[Row], bool],
) -> tuple[Header | None, Iterator[Row]]:
    """The row that names two roles, if one stands above the data, and the rows that follow it.

    A comment counts as a header only if it has just the columns of the row below it.
    """
    rows = iter(rows)
    top = list(islice(rows, _MOST_TITLE_ROWS))
    headers = (_header(row, role_of) for row in _above_data(top, is_data))
    header = next(filter(None, headers), None)
    rest = (row for row in chain(top, rows) if not row.is_comment)
    if header is None:
        return None, rest
    return header, (r for r in rest if r.line > header.row.line and r.text != header.row.text)


def _above_data(rows: list[Row], is_data: Callable[[Row], bool]) -> Iterator[Row]:
    """The rows that may be a header. A single row like data may be a title, such as `Job 17`."""
    like_data = 0
    for row, below in pairwise([*rows, rows[-1]] if rows else []):
        if row.is_comment:
            is_above_data = not (like_data or below.is_comment) and is_data(below)
            if is_above_data and len(row.cells()) == len(below.cells()):
                yield row
        elif not is_data(row):
            yield row
        elif (like_data := like_data + 1) > 1:
            return


def _header(row: Row, role_of: Callable[[str], str | None]) -> Header | None:
    cells = row.cells()
    named = [(role, column) for column, cell in enumerate(cells) if (role := role_of(cell))]
    columns = dict(named)
    if len(columns) < (max(len(cells), 2) if row.is_comment else 2):
        return None
    if len(columns) < len(named):
        raise row.error("Two columns have the same meaning. Keep one of them.")
    return Header(row, columns, {role: cells[column] for role, column in columns.items()})
