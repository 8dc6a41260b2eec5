"""The times at which an operating system takes a processor away, as a cycle that repeats."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from simspt.arrays import Array
from simspt.errors import InputError
from simspt.text import printable
from simspt.units import format_time, parse_time

_TIME = r"(\d+\.?\d*(?:e[-+]?\d+)?) ?([a-zµμ]+)?"
_ROW = re.compile(rf"{_TIME}(?:\s*[,;]\s*|\s+){_TIME}", re.IGNORECASE | re.ASCII)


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
    if (early := gap < -1e-9 * start[1:]).any():
        raise InputError(
            f"{path}, line {lines[early.argmax() + 1]}: This detour starts before the last one "
            "ends. Give starts that rise, counted from the beginning of the trace."
        )
    position = np.concatenate([[0], np.cumsum(np.maximum(gap, 0))])
    if not position[-1]:
        raise InputError(f"{path} leaves no time between its detours, so nothing could run.")
    return Detours(position, length, float(position[-1] + gap.mean()))


def _rows(path: Path) -> tuple[list[int], Array, Array]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the noise trace {path}: {error.strerror}.") from error
    encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    lines, times = [], []
    for number, line in enumerate(data.decode(encoding, "replace").splitlines(), 1):
        if not (text := line.partition("#")[0].strip()):
            continue
        try:
            if not (row := _ROW.fullmatch(text)):
                raise InputError(
                    f"Cannot read '{printable(text[:40])}'. Write a start and a length, "
                    "as in 1000000 25000 (ns) or 1ms 25us, and # before a comment."
                )
            times.append([parse_time(row[i] + (row[i + 1] or "ns")) for i in (1, 3)])
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from None
        lines.append(number)
    start, length = np.array(times).reshape(-1, 2).T
    return lines, start, length
