"""Sorting the processes that a command left into jobs, each of which becomes a run."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np

from simspt.capture.obstacles import SESSIONS, obstacle, obstacles_met
from simspt.capture.processes import Process, read_processes
from simspt.capture.records import ADDRESS_SYSTEM, SAMPLE, SAMPLE_SLEEP, RecordType, read_records
from simspt.support.errors import InputError
from simspt.support.text import counted

# A program with threads but no OpenMP or markers is a script's helper, unless it computes for this
# share of what the busiest job does. The threshold is kept within these bounds.
_NOTABLE_SHARE = 0.1
_NOTABLE_NS = (50e6, 1e9)
_ELSEWHERE = "If it did on another host or in a container, see --local-folder and --prepare."
_NO_SPACE = "The probe could not write the files of some process. Is the disk full?"


class NothingRecordedError(InputError):
    """The records hold no job, and no further files would make them one."""


@dataclass
class Job:
    """The ranks of one MPI job in their order, or one program without MPI."""

    processes: list[Process]
    fault: str | None = None  # Why it cannot become a run.
    warnings: list[str] = field(default_factory=list)
    ignored: dict[str, int] = field(default_factory=dict)

    @property
    def began_ns(self) -> int:
        return min(process.began_ns for process in self.processes)


def find_jobs(folders: Sequence[Path]) -> list[Job]:
    """MPI jobs as they began, and then programs without MPI. With no MPI, the busiest is first."""
    everyone = read_processes(folders)
    if not everyone:
        raise NothingRecordedError(
            "As far as the probe saw, the command never started MPI, a thread or a marker, so "
            f"there is no run. {' '.join(obstacles_met(folders)[:3]) or _ELSEWHERE}"
        )
    own = sorted((p for p in everyone if not p.spawned), key=lambda process: process.began_ns)
    jobs = sorted(_mpi_jobs([p for p in own if p.rank is not None]), key=lambda job: job.began_ns)
    failed: defaultdict[str | None, list[Process]] = defaultdict(list)
    for process in own:
        if process.rank is None:
            failed[_fault(process)].append(process)
    plain = failed.pop(None, [])
    programs = _programs(plain, jobs)
    ignored = {
        "spawned processes": len(everyone) - len(own),
        "other processes": len(plain) - len(programs),
    }
    jobs += programs
    if jobs and failed.pop(_NO_SPACE, []):  # Most likely the helper of a script.
        jobs[0].warnings.append(_NO_SPACE)
    jobs += [Job(processes, fault) for fault, processes in failed.items()]
    if not jobs:
        raise NothingRecordedError("Only processes that MPI spawned were recorded.")
    jobs[0].ignored = {kind: count for kind, count in ignored.items() if count}
    if len(programs) < len(plain) and jobs[0].processes[0].rank is None:
        jobs[0].warnings.append(_left_out(len(plain) - len(programs)))
    missed = obstacles_met(folders, only_ranks=True)
    jobs[0].warnings += [f"A job ran unrecorded: {cause}" for cause in missed]
    return jobs


def _left_out(count: int) -> str:
    return (
        f"The command also ran {counted(count, 'program')} with threads that computed too little "
        "to be kept as a run. Record such a program by itself."
    )


def _fault(process: Process) -> str | None:
    """What kept a process that has no rank from being a run of its own."""
    names = set(process.calls.values())
    if process.misfit:
        return (
            f"The program runs on {process.misfit}, which no mpicc found here fits, so it ran "
            "unrecorded. Name that MPI's compiler with --mpicc."
        )
    if not names:
        return _NO_SPACE
    if process.serial or not any(name.startswith("MPI_") for name in names):
        return None
    if names & {"MPI_Init", "MPI_Init_thread"}:
        return f"MPI_Init never returned in {process.program}, so there is no run of it."
    if "MPI_Session_init" in names:
        return f"{process.program} {SESSIONS}"
    return (
        f"{process.program} started MPI in a way that the probe cannot see, such as by a session, "
        "or in the constructor of a library opened with RTLD_DEEPBIND. Call MPI_Init elsewhere."
    )


def _mpi_jobs(ranked: Sequence[Process]) -> Iterator[Job]:
    """Where launches have no names, or the same, each rank's first process is the first job's."""
    named = Counter((process.launch, process.world_size) for process in ranked)
    launches: defaultdict[tuple[str, int], list[Process]] = defaultdict(list)
    for process in ranked:
        # A name that only some ranks have is that of a launcher within the launch.
        is_whole = named[process.launch, process.world_size] >= process.world_size
        launches[process.launch if is_whole else "", process.world_size].append(process)
    for (_, size), launch in launches.items():
        seen: Counter[int | None] = Counter()
        turns: defaultdict[int, list[Process]] = defaultdict(list)
        for process in launch:
            turns[seen[process.rank]].append(process)
            seen[process.rank] += 1
        worlds = [sorted(turn, key=lambda process: process.rank or 0) for turn in turns.values()]
        if len(worlds) > 1 and len(worlds[-1]) < size:  # Any of them may be the one that is short.
            yield Job(launch, _missing(worlds[-1]))
        elif size > 1 and not _follow_each_other(worlds):
            yield Job(
                launch,
                f"{len(worlds)} jobs of {size} ranks ran at once, and their launcher did not tell "
                "them apart. Give each launch its own value of SIMSPT_JOB.",
            )
        else:
            yield from (Job(world, _missing(world), _alone(world[0])) for world in worlds)


def _follow_each_other(worlds: Sequence[Sequence[Process]]) -> bool:
    """Each rank is compared with itself, as hosts' calendars differ."""
    return all(
        (first.ended_ns or 0) <= second.began_ns
        for earlier, later in pairwise(worlds)
        for first, second in zip(earlier, later, strict=True)
    )


def _missing(world: Sequence[Process]) -> str | None:
    size = world[0].world_size
    missing = sorted(set(range(size)) - {process.rank for process in world})
    if not missing:
        return None
    listed = ", ".join(map(str, missing[:6])) + ", ..." * (len(missing) > 6)
    return (
        f"{counted(len(missing), 'rank')} of {size} left no records ({listed}). "
        "If the hosts share no file system, record with --local-folder."
    )


def _alone(process: Process) -> list[str]:
    """For a process that its launcher took for one rank of several."""
    if process.launch_size <= 1 or process.world_size > 1:
        return []
    start = f"The launcher started {process.launch_size} copies of {process.program}, and each"
    if process.rank is not None:
        return [f"{start} ran as a job of one rank. Use the launcher of the program's own MPI."]
    if process.serial:
        return [f"{start} ran alone, as its MPI is a serial stub."]
    return [f"{start} is a run of its own, as the probe saw no MPI_Init in it."]


def _programs(plain: Sequence[Process], mpi_jobs: Sequence[Job]) -> list[Job]:
    cpu = [_cpu_ns(process) for process in plain]
    of_jobs = [sum(process.cpu_ns or 0 for process in job.processes) for job in mpi_jobs]
    least = np.clip(_NOTABLE_SHARE * max([*cpu, *of_jobs], default=0), *_NOTABLE_NS)
    busiest = plain[cpu.index(max(cpu))] if plain and not mpi_jobs else None
    kept = [
        p for p, own in zip(plain, cpu, strict=True) if p is busiest or own >= least or _is_meant(p)
    ]
    return [
        Job([process], _hidden_mpi(process), _alone(process))
        for process in sorted(kept, key=lambda process: process is not busiest)
    ]


def _hidden_mpi(process: Process) -> str | None:
    return obstacle(Path(process.modules[0].path), surely=True) if process.modules else None


def _is_meant(process: Process) -> bool:
    has_markers = any(fact[0] == "region" for fact in process.other)
    return has_markers or process.serial or "GOMP_parallel_end" in process.calls.values()


def _cpu_ns(process: Process) -> int:
    """From its samples, if it was killed."""
    if process.cpu_ns is not None:
        return process.cpu_ns
    total = 0
    for path in process.thread_files:
        records = read_records(path)[1]
        samples = records[records["type"] == RecordType.SAMPLE].view(SAMPLE)
        running = (samples["kind"] != SAMPLE_SLEEP) & (samples["address"] != ADDRESS_SYSTEM)
        total += int(samples["weight"][running].sum())
    return total
