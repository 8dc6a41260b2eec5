"""One-way times from the output of osu_latency, IMB's PingPong and Netgauge's loggp pattern."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from simspt.lab.calibrate.benchmark import Measurements
from simspt.support.errors import InputError
from simspt.support.files import PathLike
from simspt.support.rows import read_lines
from simspt.support.text import counted
from simspt.support.units import format_size

_NS_PER_US = 1e3
_LEAST_LARGEST_SIZE = 64 * 1024
_FEWEST_SIZES = 5
_MOST_SIZES = 2500  # The fit tries every pair of them.
_LARGEST_FILE = 2**24
_MOST_LINES = 250_000
_KNOWN = "osu_latency, IMB's PingPong or Netgauge's loggp pattern"
_HEADINGS = {
    "osu_latency": re.compile(r"#\s*OSU MPI(-\S+)? (Multi )?Latency Test"),
    "osu_bw": re.compile(r"#\s*OSU MPI(-\S+)? Bandwidth Test"),
    "IMB PingPong": re.compile(r"#\s*Benchmarking PingPong\s*$"),
    "Netgauge": re.compile(r"#\s*size\s+n\s+PRTT"),
    "other": re.compile(r"#\s*(OSU |Benchmarking )"),
}
_COLUMNS = {"osu_latency": 2, "osu_bw": 2, "IMB PingPong": 4, "Netgauge": 8}
_FIGURE = {"osu_latency": 1, "osu_bw": 1, "IMB PingPong": 2, "Netgauge": 2}
_ROW = re.compile(r"\s*[-+]?\d[\d.,]*(\s|$)", re.ASCII)
# What srun --label, Open MPI's --tag-output and MPICH's -prepend-rank put before each line.
_RANK_LABEL = re.compile(r"^(?: *\d+: |\[\d+,\d+\]<stdout>:|\[\d+\] )", re.MULTILINE)
_IMB_LARGEST = re.compile(r"Maximum message length in bytes:\s*(\d{1,18})")


@dataclass
class _BenchmarkTable:
    kind: str
    path: Path
    rows: list[list[float]] = field(default_factory=list)
    stray_lines: int = 0


def read_benchmarks(paths: Sequence[PathLike]) -> Measurements:
    """What these files, or the files in these folders, measured on one machine."""
    found = Measurements()
    tables = [table for path in _files(paths) for table in _tables(path)]
    for table in tables:
        _enter(table, found)
    names = ", ".join(map(str, paths))
    if not found.one_way:
        raise InputError(
            f"{names}: osu_bw overlaps its messages, so it does not show the latency. "
            "Add the output of osu_latency with another --from."
        )
    _check_sizes(names, found)
    timed = [table for table in tables if table.kind != "osu_bw"]
    if len(timed) > 1:
        found.warnings.append(
            f"{len(timed)} tables of one-way times were taken as repeats on one machine."
        )
    found.source = ", ".join(dict.fromkeys(f"{t.kind} in {t.path.name}" for t in tables))
    return found


def _files(paths: Sequence[PathLike]) -> Iterator[Path]:
    for path in map(Path, paths):
        if not path.is_dir():
            yield path
        elif inside := sorted(file for file in path.glob("[!.]*") if file.is_file()):
            yield from inside
        else:
            raise InputError(f"{path} holds no files. Name the output of {_KNOWN}.")


def _tables(path: Path) -> list[_BenchmarkTable]:
    lines = read_lines(path, "a benchmark's output", _LARGEST_FILE, _MOST_LINES)
    text = _RANK_LABEL.sub("", "\n".join(lines))
    lines, tables = text.splitlines(), [_BenchmarkTable("other", path)]
    for number, line in enumerate(lines, 1):
        table = tables[-1]
        if kind := next((k for k, heading in _HEADINGS.items() if heading.search(line)), None):
            tables.append(_BenchmarkTable(kind, path))
        elif table.kind != "other" and _ROW.match(line) and not _is_aside(table, line):
            table.rows.append(_row(table, line, number))
        elif table.rows and line.strip() and not line.lstrip().startswith("#"):
            table.stray_lines += 1
    if tables[-1].rows and not text.endswith("\n") and _is_cut(*lines[-2:]):
        raise InputError(f"{path} is cut short in line {len(lines)}. Run the benchmark again.")
    if not (tables := [table for table in tables if table.kind != "other"]):
        raise InputError(f"{path} is not the output of {_KNOWN}.")
    promised = "entering MPI_Finalize" not in text and _IMB_LARGEST.search(text)
    for table in tables:
        _check_complete(table, int(promised[1]) if promised else 0)
    return tables


def _is_aside(table: _BenchmarkTable, line: str) -> bool:
    """IMB's note of a size that it gave up on, or numbers that break the order of sizes."""
    size, sizes = line.split()[0], [row[0] for row in table.rows[:1] + table.rows[-1:]]
    return "time-out" in line or bool(
        sizes and size.isdecimal() and sizes[0] < float(size) < sizes[-1]
    )


def _row(table: _BenchmarkTable, line: str, number: int) -> list[float]:
    place, columns = f"{table.path}, line {number}", _COLUMNS[table.kind]
    if len(cells := line.split()) < columns:
        raise InputError(f"{place} is cut short: {table.kind} prints {columns} columns or more.")
    try:
        row = [float(cell) for cell in cells[:columns]]
    except ValueError:
        raise InputError(f"{place} is not a row of numbers, as {table.kind} prints.") from None
    if not (0 <= row[0] < 2**50 and 1e-6 <= row[_FIGURE[table.kind]] < 1e12):
        raise InputError(f"{place} has an impossible size or result. Run the benchmark again.")
    return row


def _is_cut(previous: str, last: str) -> bool:
    """Whether a last line with no end stops before its row, or amid its last number."""
    if not last.strip():
        return bool(last)
    decimals = [
        len(line.split()[-1].partition(".")[2]) for line in (previous, last) if line.strip()
    ]
    return bool(_ROW.match(last)) and decimals[-1] < decimals[0] <= 6


def _check_complete(table: _BenchmarkTable, promised: int) -> None:
    if not table.rows:
        raise InputError(
            f"{table.path} is cut short: its {table.kind} table has no rows that start with a size."
        )
    largest = max(row[0] for row in table.rows)
    if largest < promised:
        raise InputError(
            f"{table.path} is cut short: it stops at {format_size(largest)} of "
            f"{format_size(promised)}. Run the benchmark again."
        )


def _enter(table: _BenchmarkTable, found: Measurements) -> None:
    if table.stray_lines:
        found.warnings.append(
            f"{table.path}: left out {counted(table.stray_lines, 'line')} of other text."
        )
    small = [row for row in table.rows if 0 < row[0] <= 64]
    if table.kind == "osu_bw":  # In MB/s, which is bytes a microsecond.
        found.gap += [_NS_PER_US * size / rate for size, rate in small]
        return
    legs = 2 if table.kind == "Netgauge" else 1
    for row in table.rows:
        found.one_way[int(row[0])].append(row[_FIGURE[table.kind]] * _NS_PER_US / legs)
    if table.kind == "Netgauge":
        for _, count, single, train, _, _, send, receive in small:
            if count >= 2 and all(abs(us) < 1e12 for us in (train, send, receive)):
                found.gap.append((train - single) / (count - 1) * _NS_PER_US)
                found.send_overhead[0].append(send * _NS_PER_US)
                found.receive_overhead[0].append(receive * _NS_PER_US)


def _check_sizes(names: str, found: Measurements) -> None:
    smallest, largest = min(found.one_way), max(found.one_way)
    if len(found.one_way) > _MOST_SIZES:
        raise InputError(
            f"{names} holds {len(found.one_way):,} sizes, and the limit is {_MOST_SIZES:,}. "
            "Run the benchmark with larger steps."
        )
    if smallest == largest:
        raise InputError(
            f"{names} holds one size only, which cannot part latency from bandwidth. "
            "Run the benchmark over sizes from 1 B to 1 MiB or more."
        )
    if largest < _LEAST_LARGEST_SIZE:
        raise InputError(
            f"{names} is cut short: it stops at {format_size(largest)}, too small to show the "
            "bandwidth. Run the benchmark up to 1 MiB or more."
        )
    growth = np.median(found.one_way[largest]) / np.median(found.one_way[smallest])
    if growth <= 1:
        raise InputError(f"{names}: the times do not rise with size, so they show no bandwidth.")
    if largest < 2**20 or growth < 5:
        found.warnings.append(
            f"The sizes stop at {format_size(largest)}, so the bandwidth of larger messages is "
            "uncertain. Is the output complete?"
        )
    if len(found.one_way) < _FEWEST_SIZES:
        found.warnings.append(
            f"With only {len(found.one_way)} sizes, the standard errors are too small to trust."
        )
    if smallest > 1024:
        found.warnings.append(
            f"The sizes start at {format_size(smallest)}, so the latency is extrapolated."
        )
