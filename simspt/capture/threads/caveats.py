"""Where a recording of threads shows that a replay may be wrong."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from simspt.capture.elf import imports
from simspt.capture.records import ADDRESS_SYSTEM, OpFlag, Process
from simspt.capture.threads.events import Act, Detail, ThreadEvents
from simspt.graph.calls import WAIT_LOOP
from simspt.graph.tables import Edges, OpKind
from simspt.support.arrays import Array
from simspt.support.units import format_time

_NOTABLE = 0.1
_MANY_THREADS = 100
_OTHER_RUNTIMES = ("libomp.", "libomp-", "libiomp5", "libnvomp")


class ThreadFigures(NamedTuple):
    """What the caveats go by. Those of a run are the sums over its slices."""

    signals: int
    failed_ns: Array  # By thread, in waits that timed out or failed.
    starts: int  # Of threads of the first rank.
    starting_ns: float
    blocked_ns: float
    work_ns: float


def thread_figures(events: ThreadEvents, edges: Edges, deadlines: Edges) -> ThreadFigures:
    calls, samples = events.calls, events.trace.samples
    starts = edges.take((events.act[edges.target] == Act.BEGIN) & (events.rank[edges.target] == 0))
    return ThreadFigures(
        signals=len(events.doing(Act.SIGNAL)),
        failed_ns=_in_failed_waits(events, deadlines),
        starts=len(starts),
        starting_ns=(calls.start[starts.target] - calls.start[starts.source]).sum(),
        blocked_ns=samples["weight"][samples["address"] == ADDRESS_SYSTEM].sum(),
        work_ns=calls.work.sum(),
    )


def thread_caveats(
    processes: Sequence[Process], names: Sequence[str], figures: ThreadFigures, end: float
) -> list[str]:
    """`names` are those of the run's calls, of which the last was over by `end`."""
    logged = {line[0] for process in processes for line in process.other}
    caveats = list(_unseen_runtimes(processes[0], names, "ompt" in logged))
    if "sleeps" in logged:
        caveats.append("The program sleeps, and --clock cpu leaves that time out of the run.")
    if len(figures.failed_ns) > len(processes):
        caveats += [*_conditions(figures), *_own_waits(names), *_timeouts(figures, end)]
        caveats += [*_blocking(figures), *_short_lives(figures, end)]
    return caveats


def _unseen_runtimes(process: Process, names: Sequence[str], has_ompt: bool) -> Iterator[str]:
    paths = [Path(module.path) for module in process.modules]
    other = next((path.name for path in paths if path.name.startswith(_OTHER_RUNTIMES)), None)
    # Those runtimes also serve code from GCC, whose regions are recorded without OMPT.
    if (
        other
        and not has_ompt
        and (
            "GOMP_parallel_end" not in names
            or any(imports(path, ["__kmpc_fork_call"]) for path in paths)
        )
    ):
        yield (
            f"The threads of {other} are not recorded, so a parallel region counts as computation "
            "of the thread that starts it. The gain predicted for code in a region can be wholly "
            "wrong, as other threads may hold the region up. Recording them needs OMPT, which "
            "this runtime lacks, OMP_TOOL has disabled, or a tool within the program has taken."
        )


def _conditions(figures: ThreadFigures) -> Iterator[str]:
    if figures.signals:
        yield (
            "Who needed whom at a condition variable is inferred. Check large changes with "
            "simspt verify."
        )


def _own_waits(names: Sequence[str]) -> Iterator[str]:
    if "futex_wait" in names:
        yield (
            "A latch, atomic flag or other futex shows only where a thread slept on it. A change "
            "that makes other threads wait may be misjudged; check it with simspt verify."
        )


def _in_failed_waits(events: ThreadEvents, deadlines: Edges) -> Array:
    calls, waits = events.calls, events.details(Detail.CONDITION)
    is_last = np.diff(waits.op, append=-1) != 0
    kept = (calls.outcome == OpFlag.POLL_FAILED.value) & (calls.kind == OpKind.SYNC.value)
    kept[waits.op[is_last & (waits.kind != 0)]] = True
    kept[deadlines.target] = False
    op = np.flatnonzero(kept)
    op = op[~np.char.endswith(events.trace.names, WAIT_LOOP)[calls.name[op]]]
    threads = len(events.trace.thread_rank)
    return np.bincount(calls.thread[op], calls.end[op] - calls.start[op], threads)


def _timeouts(figures: ThreadFigures, end: float) -> Iterator[str]:
    if (longest := figures.failed_ns.max()) > _NOTABLE * end:
        yield (
            f"A thread spent {format_time(longest)} in waits that timed out or failed. They keep "
            "their length in a replay, which may hide the gain of a speedup."
        )


def _short_lives(figures: ThreadFigures, end: float) -> Iterator[str]:
    if figures.starts > _MANY_THREADS and figures.starting_ns > _NOTABLE * end:
        yield (
            f"Starting {figures.starts:,} threads took {format_time(figures.starting_ns)}. "
            "Much of that is the probe opening their files, and it stays in the run time."
        )


def _blocking(figures: ThreadFigures) -> Iterator[str]:
    if (blocked := figures.blocked_ns) > _NOTABLE * figures.work_ns:
        yield (
            f"Threads spent {format_time(blocked)} in system calls, which counts as computation. "
            "If they waited for each other there, no delay passes through."
        )
