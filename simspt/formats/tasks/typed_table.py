"""Tables as people type them and spreadsheets save them."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from simspt.formats.streams import line_error, quoted, whole_text

_SEPARATORS = ",;\t|"
_MOST_TITLE_ROWS = 100
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\x1a"))
_NUMBER = re.compile(r"\+?(\d[\d.,' \u2019]*|[.,]\d+)([eE][-+]?\d{1,3})?", re.ASCII)
_WHOLE_PART = re.compile(r"\d*|[1-9]\d{0,2}([.,' \u2019])(?:\d{2,3}\1)*\d{3}")
_EITHER_WAY = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]

    def __getitem__(self, column: int | None) -> str:
        return self.cells[column] if column is not None and column < len(self.cells) else ""


@dataclass(frozen=True)
class TypedTable:
    separator: str
    header: Row
    rows: list[Row]


def read_table(path: Path, score: Callable[[list[str]], int]) -> TypedTable:
    """Split the file in the way, and from the row, that gives the header of highest `score`."""
    text = whole_text(path).translate(_INVISIBLE)
    candidates = [
        (separator, row)
        for separator in _SEPARATORS
        for row in islice(_rows(path, text, separator, strict=False), _MOST_TITLE_ROWS)
    ]
    if not candidates:
        raise line_error(path, 1, "The table is empty.")
    separator, header = max(candidates, key=lambda found: (score(found[1].cells), -found[1].line))
    rows = [row for row in _rows(path, text, separator, strict=True) if row.line > header.line]
    return TypedTable(separator, header, [row for row in rows if row.cells != header.cells])


def _rows(path: Path, text: str, separator: str, *, strict: bool) -> Iterator[Row]:
    """The rows that hold anything, without the spaces around cells or the empty cells after."""
    # Python's strict mode would refuse the spaces that people leave after a closing quote.
    text = re.sub(rf'" +(?=[{re.escape(separator)}\r\n]|$)', '"', text) if strict else text
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for raw in reader:
            cells = [
                unicodedata.normalize("NFC", cell.replace("\xa0", " ")).strip() for cell in raw
            ]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(line, cells)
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
