"""Tables and lists as people type them and spreadsheets save them."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import NamedTuple

from simspt.support.errors import InputError
from simspt.support.reading import line_error, quoted, read_text
from simspt.support.text import printable

_LARGEST_FILE = 2**26
_MOST_LINES = 2**23
_LONGEST_ROW = 2**18
_MOST_TITLE_ROWS = 100
_LONGEST_HEADING = 100
_SEPARATORS = ";|,\t"  # In a line by itself, the first of these that it holds.
_SPACES = re.compile(r"\s++(?![(\[])")  # A unit in brackets stays with its heading.
_CONTENT = re.compile(r"[^\s\-=:\"';|,`]")  # Empty cells and ruled lines have none.
_ERROR_CELL = re.compile(r"#(N/A\b|NAME\?|[A-Z/0]{3,6}!)")
_PASTED = {"\r\n": "\n", "\r": "\n", "\xa0": " "}
_PASTED |= dict.fromkeys("\ufeff\u200b\u200e\u200f\x1a", "")

_NUMBER = re.compile(r"\+?(\d[\d.,' \u2019]*|[.,]\d+)([eE][-+]?\d{1,3})?", re.ASCII)
_WHOLE_PART = re.compile(r"\d*|[1-9]\d{0,2}([.,' \u2019])(?:\d{2,3}\1)*\d{3}")
_EITHER_WAY = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")

RoleOf = Callable[[str], str | None]  # What a heading means, if anything.


class Row(NamedTuple):
    path: Path
    line: int
    text: str
    is_comment: bool = False
    parsed: tuple[str, ...] = ()  # Its cells, in a table with one separator throughout.

    @property
    def separator(self) -> str:
        return next((mark for mark in _SEPARATORS if mark in self.text.strip()), " ")

    def cells(self, separator: str | None = None) -> list[str]:
        if self.parsed:
            return list(self.parsed)
        separator = separator or self.separator
        if separator == " ":
            return [cell.strip('"') for cell in _SPACES.split(self.text.strip())]
        try:
            cells = next(csv.reader([self.text], delimiter=separator, skipinitialspace=True))
        except csv.Error:
            raise self.error("A cell is over the limit of 128 KiB.") from None
        return [cell.strip() for cell in cells]

    def cell(self, column: int | None) -> str:
        """Empty where the row or its table has no such column."""
        cells = self.parsed or self.cells()
        return cells[column] if column is not None and column < len(cells) else ""

    def error(self, problem: object) -> InputError:
        return line_error(self.path, self.line, str(problem))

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
        is_loose = separator == " " or self.row.is_comment
        may_be_shifted = is_loose and len(cells) != len(self.row.cells())
        if may_be_shifted or not all(c < len(cells) and cells[c] for c in self.columns.values()):
            raise row.unreadable(f"Fill the columns that line {self.row.line} names.")
        return {role: cells[column] for role, column in self.columns.items()}


def read_lines(
    path: Path, what: str, limit: int = _LARGEST_FILE, most_lines: int = _MOST_LINES
) -> list[str]:
    """The lines of a file. The last is empty unless the file stops amid a line."""
    text = _plain(read_text(path, what, limit))
    if text.count("\n") > most_lines:
        raise InputError(f"{path} is over the limit of {most_lines:,} lines for {what}.")
    return text.split("\n")


def _plain(text: str) -> str:
    for pasted, plain in _PASTED.items():
        text = text.replace(pasted, plain)
    return text


def read_rows(path: Path, what: str) -> Iterator[Row]:
    """The lines that hold anything, each without a `#` comment or empty cells at its end."""
    for number, line in enumerate(read_lines(path, what), 1):
        if len(line) > _LONGEST_ROW:
            raise line_error(path, number, f"It is over the limit of {_LONGEST_ROW:,} characters.")
        text, _, comment = line.partition("#")
        if comment and (error := _ERROR_CELL.match(line, len(text))):
            raise line_error(path, number, f"{error[0]} is a spreadsheet's error. Mend it.")
        if _CONTENT.search(text):
            yield Row(path, number, text.rstrip(_SEPARATORS + " ").lstrip(" "))
        elif comment:
            yield Row(path, number, comment.strip(), is_comment=True)


def find_header(
    rows: Iterable[Row], role_of: RoleOf, is_data: Callable[[Row], bool]
) -> tuple[Header | None, Iterator[Row]]:
    """The row that names two roles, if one stands above the data, and the rows that follow it.

    A comment counts as a header only if it has just the columns of the row below it.
    """
    rows = iter(rows)
    top = list(islice(rows, _MOST_TITLE_ROWS))
    found = next((row for row in _above_data(top, is_data) if _names_roles(row, role_of)), None)
    rest = (row for row in chain(top, rows) if not row.is_comment)
    if found is None:
        return None, rest
    below = (row for row in rest if row.line > found.line and row.text != found.text)
    return _header(found, role_of), below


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


def _names_roles(row: Row, role_of: RoleOf) -> bool:
    return len(_roles(row, role_of)) >= (max(len(row.cells()), 2) if row.is_comment else 2)


def _roles(row: Row, role_of: RoleOf) -> dict[str, list[int]]:
    """The columns that have each role, if `row` is their header."""
    roles: dict[str, list[int]] = {}
    for column, cell in enumerate(row.cells()):
        if len(cell) < _LONGEST_HEADING and (role := role_of(cell)):
            roles.setdefault(role, []).append(column)
    return roles


def _header(row: Row, role_of: RoleOf) -> Header:
    roles = _roles(row, role_of)
    for role, columns in roles.items():
        if len(columns) > 1:
            both = " and ".join(quoted(row.cell(column)) for column in columns[:2])
            raise row.error(
                f"Two columns have the same meaning: {both} could each be the {role} column. "
                "Rename one."
            )
    first = {role: columns[0] for role, columns in roles.items()}
    return Header(row, first, {role: row.cell(column) for role, column in first.items()})


def parse_table(path: Path, text: str, role_of: RoleOf) -> tuple[str, Header, list[Row]]:
    """The separator, header and rows of a table whose cells may hold any text, even `#`.

    It is split in the way, and from the row, that gives the header with the most roles.
    """
    text = unicodedata.normalize("NFC", _plain(text))
    candidates = [
        (separator, row)
        for separator in sorted(_SEPARATORS, key=lambda mark: mark != ",")
        for row in islice(_records(path, text, separator, strict=False), _MOST_TITLE_ROWS)
    ]
    if not candidates:
        raise line_error(path, 1, "The table is empty.")
    separator, top = max(candidates, key=lambda c: (len(_roles(c[1], role_of)), -c[1].line))
    rows = _records(path, text, separator, strict=True)
    below = [row for row in rows if row.line > top.line and row.text != top.text]
    return separator, _header(top, role_of), below


def _records(path: Path, text: str, separator: str, *, strict: bool) -> Iterator[Row]:
    """The rows that hold anything, without the spaces around cells or the empty cells after."""
    # Python's strict mode would refuse the spaces that people leave after a closing quote.
    text = re.sub(rf'" +(?=[{re.escape(separator)}\n]|$)', '"', text) if strict else text
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(path, line, separator.join(cells), parsed=tuple(cells))
            line = reader.line_num + 1
    except csv.Error:
        if strict:
            problem = 'A quoted cell is not closed where it ends, or is over 128 KiB. Check its ".'
            raise line_error(path, line, problem) from None


def split_number(cell: str) -> tuple[str, str, str] | None:
    """The digits with their marks, the exponent and whatever follows them."""
    cell = " ".join(cell.split())
    match = _NUMBER.match(cell)
    return match and (match[1].strip(), match[2] or "", cell[match.end() :].strip())


def decimal_mark(path: Path, separator: str, numbers: dict[int, str]) -> str:
    """Whether a column, given as digits by line, writes 1.5 or 1,5. Some cell has to show it."""
    shown: dict[str, int] = {}
    doubtful = None
    for line, digits in numbers.items():
        marks = re.findall(r"[.,]", digits)
        if _EITHER_WAY.fullmatch(digits):
            # A point is taken on trust, except where semicolons suggest a comma country.
            doubtful = doubtful or (line if "," in marks or separator == ";" else None)
        elif marks:
            repeated = marks.count(marks[-1]) > 1
            shown.setdefault({".": ",", ",": "."}[marks[-1]] if repeated else marks[-1], line)
    if len(shown) > 1:
        first, second = sorted(shown.values())
        problem = f"{quoted(numbers[second])} and {quoted(numbers[first])} on line {first} differ "
        raise line_error(path, second, f"{problem}in their decimal mark. Use one throughout.")
    if doubtful and not shown:
        digits = numbers[doubtful]
        whole = re.sub(r"\D", "", digits)
        problem = f"{digits} is ambiguous: its mark may be a decimal mark or group thousands."
        raise line_error(path, doubtful, f"{problem} Write {digits}0 or {whole}.")
    return next(iter(shown), ".")


def to_float(digits: str, exponent: str, mark: str) -> float | None:
    whole, _, fraction = digits.partition(mark)
    if not _WHOLE_PART.fullmatch(whole) or not re.fullmatch(r"\d*", fraction):
        return None
    return float(re.sub(r"\D", "", whole) + f".{fraction}0{exponent}")
