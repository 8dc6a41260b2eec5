"""The logs that recorded processes leave."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from simspt.capture.records import VERSION
from simspt.support.errors import InputError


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


@dataclass
class Process:
    log: Path
    thread_files: list[Path]  # The main thread first.
    host: str = ""
    pid: int = 0
    parent_pid: int = 0
    rank: int | None = None
    world_size: int = 1
    launch: str = ""  # The launcher's name for the job.
    launch_size: int = 0  # How many processes the launcher started, where it says.
    arguments: str = ""  # A hash.
    mpi: str | None = None
    serial: bool = False  # Its MPI is a stub.
    misfit: str | None = None  # The MPI library for which there was no adapter.
    unwrapped: bool = False  # Its MPI has functions of MPI 4 that the probe was built without.
    spawned: bool = False
    exited: bool = False
    stopped: bool = False  # It could write no more.
    clock: str = ""  # Equal where processes read the same monotonic clock.
    to_calendar_ns: int = 0
    began_ns: int = 0  # By the calendar, as is the end.
    ended_ns: int | None = None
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

    @property
    def program(self) -> str:
        return Path(self.modules[0].path).name if self.modules else "a program"


def read_processes(folders: Iterable[Path]) -> list[Process]:
    """Every process that logged a call, in the folders and those below them."""
    files: defaultdict[str, dict[str, Path]] = defaultdict(dict)
    logs: dict[str, Path] = {}
    for folder in folders:
        logs |= {path.stem: path for path in folder.rglob("*.log")}
        for path in folder.rglob("*.records"):
            files[path.name.rsplit(".", 2)[0]][path.name] = path
    found = (
        _read_log(log, [path for _, path in sorted(files[stem].items())])
        for stem, log in sorted(logs.items())
    )
    return [process for process in found if process.calls or process.stopped]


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
        case ["spawned" | "serial" | "unwrapped" | "exited" | "stopped" as state, *_]:
            setattr(process, state, True)
        case _:
            process.other.append(fact)
