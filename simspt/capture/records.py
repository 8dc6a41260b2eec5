"""The files in a recording's folder: each thread's records, each process's log, and provenance.

probe/records.h defines the records: change the two together.
"""

import json
import mmap
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import IntEnum, IntFlag
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from simspt import __version__
from simspt.support.arrays import Array
from simspt.support.errors import InputError
from simspt.support.files import replacing
from simspt.support.masking import masked

VERSION = 3
OP_FLAG_SHIFT = 14
ADDRESS_SYSTEM = 1
SAMPLE_SLEEP, SAMPLE_FAULT, SAMPLE_MAPPING, SAMPLE_CALL = 1, 2, 3, 4
PYTHON_ADDRESS = 1 << 63
PYTHON_LINE_SHIFT = 16
PATH_WHOLE, PATH_HAS_LEAF = 1, 1 << 48  # As in probe/paths.h.
EVERY_PEER, OWN_ROOT, IDLE_ROOT = -2, -3, -4  # As in probe/mpi/adapter.h.

_BUFFER_RECORDS = 4095
_NO_DESCRIPTOR = ".emfile"  # Beside a log, as making a file needs none.
_PROCESSOR = re.compile(r"^(model.*?|cpu family|CPU part|cpu(?=\t))\s*: (.*)", re.MULTILINE)
_PROVENANCE = "simspt.json"


class RecordType(IntEnum):
    OP = 1
    SAMPLE = 2
    SEND = 3
    RECEIVE = 4
    COLLECTIVE = 5
    START = 6
    CANCEL = 7
    COMPLETE = 8
    PROBE = 9
    COLLECT = 10
    COMM = 11
    GROUP = 12
    BLOCKS = 13
    ACCESS = 14
    FLUSH = 15
    LOCK = 16
    PARTITION = 17
    THREADS = 32
    PATH = 62
    CALL_PATH = 63


class OpFlag(IntEnum):
    PLAIN = 0
    POLL_FAILED = 1
    POLL_SUCCEEDED = 2
    ENDS_SPIN = 3


class Flag(IntFlag):
    NONBLOCKING = 1
    PERSISTENT = 2
    ANY_SOURCE = 4
    ANY_TAG = 8
    CANCELLED = 16
    FREED = 32
    NEIGHBOURLY = 64
    REMOTE = 128
    MATCHED = 256
    PARTITIONED = 512
    LOCAL = 1024
    KEPT = 2048
    EPOCH = 4096
    OF_FILE = 8192
    FORESEEN = 32768  # Set by the merge on an open receive, with the envelope that it will get.


def _layout(*words: str) -> np.dtype[np.void]:
    head = [("type", "u1"), ("kind", "u1"), ("flags", "u2"), ("count", "u4")]
    return np.dtype(head + [(word, "i8") for word in words])


# Three views of the same bytes.
MESSAGE: np.dtype = _layout("request", "comm", "peer", "tag", "size")
OPERATION = _layout("caller", "start", "end", "cpu_work", "object")
SAMPLE = np.dtype(
    [*_layout("address", "time", "weight", "path").descr, ("late", "i4"), ("handling", "i4")]
)


class LazyRecords:
    """Some records, of which a field is fetched only once it is asked for."""

    def __init__(self, source: "Array | LazyRecords", rows: Array) -> None:
        self._source, self._rows, self._fields = source, rows, dict[str, Array]()

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, field: str) -> Array:
        if field not in self._fields:
            values = self._source[field]  # `take` is quicker, but would copy a whole field first.
            is_plain = values.flags.c_contiguous
            self._fields[field] = values.take(self._rows) if is_plain else values[self._rows]
        return self._fields[field]

    def take(self, rows: Array) -> "LazyRecords":
        return LazyRecords(self, rows)


def has(records: Array | LazyRecords, flag: Flag) -> Array:
    return np.asarray(records["flags"] & int(flag) != 0)


def selected(records: Array, mask: Array) -> Array:
    """As `records[mask]`, which goes field by field and is several times slower."""
    return records.take(np.flatnonzero(mask))


def chained(parts: Sequence[Array]) -> Array:
    """As np.concatenate, likewise."""
    return np.concatenate([part.view(f"V{part.itemsize}") for part in parts]).view(parts[0].dtype)


class RecordFile:
    """A thread's records, in the order in which it wrote them. The newest lie first in the file."""

    HEAD_BYTES = (1 + _BUFFER_RECORDS) * MESSAGE.itemsize

    def __init__(self, path: Path) -> None:
        self.path, size = path, MESSAGE.itemsize
        with path.open("rb") as file:
            head, stored = file.read(size), os.fstat(file.fileno()).st_size // size - 1
        words = np.frombuffer(head.ljust(size, b"\0"), "i8").tolist()
        _, flushed, total, self.began, room, sifted = words
        self._body = min(max(room, 0), _BUFFER_RECORDS) if sifted else _BUFFER_RECORDS
        if sifted:  # Less one, it counts those that were written of the flushed.
            flushed, total = sifted - 1, sifted - 1 + total - flushed
        self._flushed = self.length = int(np.clip(stored - self._body, 0, max(flushed, 0)))
        if self._flushed == flushed:  # Or else the host died before its writes reached the disk.
            self.length += max(min(total - flushed, self._body, stored), 0)

    def mapped(self, first: int, end: int) -> list[Array]:
        """Those records, in pieces that take memory only while they are held."""
        flushed, end = self._flushed, min(end, self.length)
        pieces = (self._body + first, min(end, flushed) - first)
        buffered = (max(first - flushed, 0), end - max(first, flushed))
        return [self._map(*piece) for piece in (pieces, buffered) if piece[1] > 0]

    def read(self, first: int, end: int) -> Array:
        """As far as they are whole."""
        records = chained([np.zeros(0, MESSAGE), *self.mapped(first, end)])
        holes = np.flatnonzero(records["type"] == 0)
        return records[: holes[0]] if len(holes) else records

    def _map(self, row: int, count: int) -> Array:
        pages, offset = divmod((1 + row) * MESSAGE.itemsize, mmap.PAGESIZE)
        with self.path.open("rb", buffering=0) as file:
            size, start = offset + count * MESSAGE.itemsize, pages * mmap.PAGESIZE
            if size <= 2 * mmap.PAGESIZE:  # Mapping so little takes longer than copying it.
                return np.frombuffer(os.pread(file.fileno(), size, start), MESSAGE, count, offset)
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE  # One call in place of many faults.
            content = mmap.mmap(file.fileno(), size, flags, mmap.PROT_READ, offset=start)
        return np.frombuffer(content, MESSAGE, count, offset)


def read_records(path: Path) -> tuple[int, Array]:
    """When a thread began, and its records as far as they are whole."""
    file = RecordFile(path)
    return file.began, file.read(0, file.length)


class Module(NamedTuple):
    """A binary or library, mapped from `start` to `end`. Its own addresses count from `base`."""

    start: int
    end: int
    base: int
    build_id: str
    path: str


class PythonPlace(NamedTuple):
    line: int
    function: str
    file: str


@dataclass(kw_only=True, eq=False)
class JobMember:
    """What tells the job of a process from the other jobs of a command."""

    rank: int | None = None
    world_size: int = 1
    launch: str = ""  # The launcher's name for the job.
    arguments: str = ""  # A hash.
    began_ns: int = 0  # By the calendar, as is the end.
    ended_ns: int | None = None


@dataclass(eq=False)
class Process(JobMember):
    """What the log of a recorded process says."""

    log: Path
    thread_files: list[Path]  # The main thread first.
    host: str = ""
    pid: int = 0
    parent_pid: int = 0
    forked_from: str = ""  # The stem of that process's log.
    runs: dict[int, str] = field(default_factory=dict)  # What it started or became, by pid.
    unfollowed: dict[int, str] = field(default_factory=dict)  # Those of them that left no log.
    parent: "Process | None" = field(default=None, repr=False)
    wrapper: bool = False  # A shell, or the like of env.
    launch_size: int = 0  # How many processes the launcher started, where it says.
    mpi: str | None = None
    serial: bool = False  # Its MPI is a stub.
    misfit: str | None = None  # The MPI library for which there was no adapter.
    unwrapped: bool = False  # Its MPI has functions of MPI 4 that the probe was built without.
    parallel: bool = False  # It used MPI, a thread or a marker.
    spawned: bool = False
    exited: bool = False
    stopped: bool = False  # It could write no more.
    lacked_descriptor: bool = False  # That was why.
    clock: str = ""  # Equal where processes read the same monotonic clock.
    to_calendar_ns: int = 0
    cpu_ns: int | None = None
    cpu_bursts: bool = False
    sample_period_ns: int = 0
    cost_inside_ns: int = 0
    cost_between_ns: int = 0
    cores: frozenset[int] = frozenset()
    modules: list[Module] = field(default_factory=list)  # The executable first.
    calls: dict[int, str] = field(default_factory=dict)
    python: dict[int, PythonPlace] = field(default_factory=dict)
    other: list[list[str]] = field(default_factory=list)  # Lines that this file does not know.

    @cached_property
    def module_bounds(self) -> Array:
        """A row of starts and one of ends, signed as in the records. Ask once all are read."""
        return np.array([each[:2] for each in self.modules], np.uint64).reshape(-1, 2).T.view("i8")

    @property
    def program(self) -> str:
        return Path(self.modules[0].path).name if self.modules else "a program"


def why_stopped(processes: Sequence[Process]) -> str:
    if any(["over_budget"] in process.other for process in processes):
        return (
            "The budget was spent on what cannot be left out, such as new threads and processes. "
            "Give a larger --budget, or a --window instead."
        )
    if any(process.lacked_descriptor for process in processes):
        return "The program used up its file descriptors. Raise their limit with ulimit -n."
    return "Is the disk full?"


def read_processes(folders: Iterable[Path]) -> list[Process]:
    """Every process that left records, in the folders and those below them."""
    files: defaultdict[str, dict[str, Path]] = defaultdict(dict)
    logs: dict[str, Path] = {}
    for folder in folders:
        logs |= {path.stem: path for path in folder.rglob("*.log")}
        for path in folder.rglob("*.records"):
            files[path.name.rsplit(".", 2)[0]][path.name] = path
    found = {
        stem: _read_log(log, [path for _, path in sorted(files[stem].items())])
        for stem, log in sorted(logs.items())
    }
    real = cache(lambda path: os.path.realpath(path) if path.startswith("/") else path)
    for process in sorted(found.values(), key=lambda process: process.began_ns):
        process.modules = [each._replace(path=real(each.path)) for each in process.modules]
        if process.log.with_suffix(_NO_DESCRIPTOR).exists():
            process.stopped = process.lacked_descriptor = True
        if parent := found.get(process.forked_from):
            _inherit(process, parent)
    return [p for p in found.values() if p.calls or p.stopped or (p.thread_files and p.modules)]


def _inherit(child: Process, parent: Process) -> None:
    """What the parent had logged before the fork, the child does not log again."""
    child.modules = parent.modules + child.modules
    child.calls, child.python = parent.calls | child.calls, parent.python | child.python
    child.other += [fact for fact in parent.other if fact[0] in ("region", "quota")]
    child.arguments = parent.arguments
    if not child.cost_between_ns:
        child.cost_inside_ns, child.cost_between_ns = parent.cost_inside_ns, parent.cost_between_ns


def _read_log(log: Path, thread_files: list[Path]) -> Process:
    process = Process(log, thread_files)
    *lines, _unfinished = os.fsdecode(log.read_bytes()).split("\n")
    for number, line in enumerate(lines if lines and lines[0].startswith("simspt\t") else (), 1):
        try:
            _read_fact(process, line.split("\t"))
        except InputError:
            raise
        except (ValueError, IndexError) as error:
            raise InputError(f"{log}, line {number}, is damaged. Copy it again.") from error
    return process


def _read_fact(process: Process, fact: list[str]) -> None:
    match fact:
        case ["simspt", version, *_] if int(version) != VERSION:
            raise InputError(f"{process.log} is from another version of simspt. Merge with that.")
        case ["simspt", _, host, pid, parent]:
            process.host, process.pid, process.parent_pid = host, int(pid), int(parent)
        case ["forked", stem]:
            process.forked_from = stem
        case ["runs", pid, *path]:
            process.runs[int(pid)] = "\t".join(path)
        case ["clock", boot, namespace, to_calendar]:
            process.clock = f"{boot or process.host} {namespace}"
            process.to_calendar_ns = int(to_calendar)
            process.began_ns = int(process.log.stem.rpartition("-")[2], 16) + int(to_calendar)
        case ["job", size, *name]:
            process.launch_size, process.launch = int(size), "\t".join(name)
        case ["arguments", digest]:
            process.arguments = digest
        case ["exited", time, cpu]:
            process.exited, process.cpu_ns = True, int(cpu)
            process.ended_ns = int(time) + process.to_calendar_ns
        case ["bursts", clock, period]:
            process.cpu_bursts, process.sample_period_ns = clock == "cpu", int(period)
        case ["cores", digits]:
            process.cores = frozenset(core for core, digit in enumerate(digits) if digit == "1")
        case ["module", start, end, base, build_id, *path]:
            addresses = int(start, 16), int(end, 16), int(base, 16)
            process.modules.append(Module(*addresses, build_id, "\t".join(path)))
        case ["call", number, name]:
            process.calls[int(number)] = name
        case ["python", number, line, function, file]:
            process.python[int(number)] = PythonPlace(int(line), function, file)
        case ["cost", inside, between]:
            process.cost_inside_ns, process.cost_between_ns = int(inside), int(between)
        case ["rank", rank, size, *mpi]:
            process.rank, process.world_size = int(rank), int(size)
            process.mpi = " ".join(" ".join(mpi).split())
        case ["misfit", *path]:
            process.misfit = "\t".join(path)
        case [
            "wrapper"
            | "parallel"
            | "spawned"
            | "serial"
            | "unwrapped"
            | "exited"
            | "stopped" as state,
            *_,
        ]:
            setattr(process, state, True)
        case _:
            process.other.append(fact)


def leave_provenance(
    folder: Path, command: Sequence[str], parameters: Mapping[str, float], **more: Any
) -> None:
    """Written now, so that the records can be merged even if this process is killed."""
    facts: dict[str, Any] = {
        "simspt": __version__,  # First, as it is how the folder is recognised.
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "parameters": dict(parameters),
        "launched_on": os.uname().nodename,
        "processor": processor_name(),
        **more,
    }
    if command:
        facts |= {"command": masked(command)}
    try:
        with replacing(folder / _PROVENANCE) as scratch:
            scratch.write_text(json.dumps(facts))
    except OSError as error:
        raise InputError(f"Cannot write in {folder.parent}: {error.strerror}.") from error


def processor_name() -> str:
    """In the words that calibrate's benchmark picks from the same file."""
    with suppress(OSError):
        first, _, _ = Path("/proc/cpuinfo").read_text(errors="replace").partition("\n\n")
        return ", ".join(" ".join(pair) for pair in _PROCESSOR.findall(first))
    return ""


def read_provenance(folders: Sequence[Path]) -> dict[str, Any]:
    for path in (folder / _PROVENANCE for folder in folders):
        try:
            return dict(json.loads(path.read_text()))
        except FileNotFoundError:
            continue
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} is damaged. Delete it to merge without it.") from error
    return {}
