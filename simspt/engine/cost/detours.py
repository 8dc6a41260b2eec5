"""The times at which an operating system takes a processor away, as a cycle that repeats."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from simspt.arrays import Array
from simspt.errors import InputError
from simspt.rows import Header, Row, find_header, read_rows
from simspt.units import SHORTEST_NS, format_time, parse_time, time_unit

_HOW = "Write a start and a length, as in 1000000 25000 (ns) or 1ms 25us, and # before a comment."
_NUMBER = re.compile(r"[0-9]+(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)?")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}\.[0-9]{3}")
_BEFORE_UNIT = re.compile(r"(?<=[0-9.]) (?=[^\W\d])")
# The first of these words that a heading holds gives its role.
_ROLES = dict.fromkeys(("start", "starttime", "begin", "timestamp"), "start")
_ROLES |= {"length": "length", "duration": "length", "detour": "length", "time": "start"}
_LATEST_NS = 1e19  # Beyond the limit of other times, since a trace's clock may count from 1970.


@dataclass(frozen=True, eq=False)
class Detours:
    """Positions are on the program's own clock, which stands still during a detour."""

    position: Array
    length: Array
    cycle: float

    def stolen_by(self, time: Array) -> Array:
        """The length of all detours before `time`."""
        total = np.concatenate([[0], np.cumsum(self.length)])
        cycles, rest = np.divmod(time, self.cycle)
        return np.asarray(cycles * total[-1] + total[np.searchsorted(self.position, rest, "right")])


def periodic_detours(period: float, length: float) -> Detours:
    if not 0 <= length < period:
        raise InputError(
            f"Noise of length {format_time(length)} every {format_time(period)} is impossible. "
            "The length must be 0 or more, and shorter than the period."
        )
    return Detours(np.zeros(1), np.array([length]), period - length)


def read_detours(path: Path) -> Detours:
    """A line for each detour: its start and its length, in nanoseconds or with units."""
    lines, start, length = _rows(path)
    if len(start) < 2:
        raise InputError(f"{path} needs at least two detours, a line each: start and length.")
    gap = start[1:] - (start + length)[:-1]
    rounding = 1e-9 * np.abs(start[1:] - start[0]) + 2 * np.spacing(start[1:])
    if (early := gap < -rounding).any():
        raise InputError(
            f"{path}, line {lines[early.argmax() + 1]}: This detour starts before the last one "
            "ends. Give starts that rise, counted from the beginning of the trace."
        )
    position = np.concatenate([[0], np.cumsum(np.maximum(gap, 0))])
    if min(position[-1], position[-1] + gap.mean()) < SHORTEST_NS:
        raise InputError(f"{path} leaves no time between its detours, so nothing could run.")
    return Detours(position, length, float(position[-1] + gap.mean()))


def _rows(path: Path) -> tuple[list[int], Array, Array]:
    header, rows = find_header(map(_joined, read_rows(path, "a noise trace")), _role, _is_data)
    units = [_unit(header, role) if header else 1.0 for role in ("start", "length")]
    lines, times = [], []
    doubtful, has_decimal_point = None, False
    for row in rows:
        if header:
            picked = header.pick(row)
            cells = [picked["start"], picked["length"]]
        elif len(cells := list(filter(None, row.cells()))) != 2:
            raise row.unreadable(_HOW)
        times.append([_time(row, *pair) for pair in zip(cells, units, strict=True)])
        lines.append(row.line)
        if row.separator == ";":  # As saved where a point groups thousands.
            grouped = [cell for cell in cells if _THOUSANDS.fullmatch(cell)]
            has_decimal_point |= any("." in cell for cell in cells if cell not in grouped)
            doubtful = doubtful or (grouped and (row, grouped[0]))
    if doubtful and not has_decimal_point:
        row, cell = doubtful
        raise row.error(f"{cell} is ambiguous. Write {cell}0 or {cell.replace('.', '')}.")
    start, length = np.array(times).reshape(-1, 2).T
    return lines, start, length


def _joined(row: Row) -> Row:
    """`row` with no space between a number and its unit."""
    return row._replace(text=_BEFORE_UNIT.sub("", row.text))


def _is_data(row: Row) -> bool:
    return len(cells := row.cells()) > 1 and all(cell[:1].isdecimal() for cell in cells)


def _words(heading: str) -> list[str]:
    return re.findall(r"[^\W_]+", heading.lower())


def _role(heading: str) -> str | None:
    words = _words(heading)
    return next((role for word, role in _ROLES.items() if word in words), None)


def _unit(header: Header, role: str) -> float:
    """Nanoseconds, unless the heading names a unit, as `Start (us)` and `length_ms` do."""
    words = _words(heading := header.headings[role])
    if unit := next(filter(None, map(time_unit, words)), None):
        return unit
    if {"cycles", "ticks"} & {*words} or re.search(r"[(\[]", heading):
        raise header.row.error(f"{heading!r} has no unit of time. Write it as in {role} (us).")
    return 1.0


def _time(row: Row, cell: str, unit: float) -> float:
    if _NUMBER.fullmatch(cell):
        if (ns := float(cell) * unit) > _LATEST_NS:
            raise row.error(f"A time is over the limit of {_LATEST_NS:g} ns. Check its unit.")
        return ns
    if re.fullmatch(r"[0-9][0-9.,' ]*", cell):
        raise row.unreadable("Write numbers with a decimal point, and no mark between thousands.")
    if not re.match(r"[0-9.]|PT?[0-9]", cell):
        raise row.unreadable(_HOW)
    try:
        return parse_time(cell)
    except InputError as error:
        raise row.error(error) from None
