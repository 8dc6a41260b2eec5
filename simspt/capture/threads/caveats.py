"""Where a recording of threads shows that a replay may be wrong."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from simspt.capture.elf import dynamic_names, imports
from simspt.capture.records import ADDRESS_SYSTEM, OpFlag
from simspt.capture.threads.events import Act, Detail, ThreadEvents
from simspt.graph.calls import WAIT_LOOP
from simspt.graph.tables import Edges, OpKind
from simspt.support.units import format_time

_NOTABLE = 0.1
_MANY_THREADS = 100
_OTHER_RUNTIMES = ("libomp.", "libomp-", "libiomp5", "libnvomp")


def thread_caveats(events: ThreadEvents, edges: Edges) -> list[str]:
    caveats = list(_unseen_runtimes(events))
    if events.logged("sleeps"):
        caveats.append("The program sleeps, and --clock cpu leaves that time out of the run.")
    if len(events.trace.thread_rank) > len(events.trace.processes):
        caveats += [*_conditions(events), *_own_waits(events), *_timeouts(events)]
        caveats += _blocking(events)
        caveats += _short_lives(events, edges)
    return caveats


def _unseen_runtimes(events: ThreadEvents) -> Iterator[str]:
    paths = [Path(module.path) for module in events.trace.processes[0].modules]
    other = next((path.name for path in paths if path.name.startswith(_OTHER_RUNTIMES)), None)
    # Those runtimes also serve code from GCC, whose regions are recorded without OMPT.
    if (
        other
        and not events.logged("ompt")
        and (
            "GOMP_parallel_end" not in events.trace.names
            or any(imports(path, ["__kmpc_fork_call"]) for path in paths)
        )
    ):
        yield (
            f"The threads of {other} are not recorded, so a parallel region counts as computation "
            "of the thread that starts it. The gain predicted for code in a region can be wholly "
            "wrong, as other threads may hold the region up. Recording them needs OMPT, which "
            "this runtime lacks, OMP_TOOL has disabled, or a tool within the program has taken."
        )
    if paths and b"\0thrd_create\0" in dynamic_names(paths[0]):
        yield "The threads of C11's thrd_create are not recorded; a wait for one is computation."


def _conditions(events: ThreadEvents) -> Iterator[str]:
    if len(events.doing(Act.SIGNAL)):
        yield (
            "Who needed whom at a condition variable is inferred. Check large changes with "
            "simspt verify."
        )


def _own_waits(events: ThreadEvents) -> Iterator[str]:
    if "futex_wait" in events.trace.names:
        yield (
            "A future, latch or other futex shows only where a thread slept on it, and who woke "
            "it. A change that makes other threads wait is misjudged; check it with simspt verify."
        )


def _timeouts(events: ThreadEvents) -> Iterator[str]:
    calls, waits = events.calls, events.details(Detail.CONDITION)
    is_last = np.diff(waits.op, append=-1) != 0
    kept = (calls.outcome == OpFlag.POLL_FAILED) & (calls.kind == OpKind.SYNC)
    kept[waits.op[is_last & (waits.kind != 0)]] = True
    kept &= ~np.char.endswith(events.trace.names, WAIT_LOOP)[calls.name]
    longest = np.bincount(calls.thread[kept], (calls.end - calls.start)[kept]).max(initial=0)
    if longest > _NOTABLE * calls.end.max():
        yield (
            f"A thread spent {format_time(longest)} in waits that timed out or failed. They keep "
            "their length in a replay, which may hide the gain of a speedup."
        )


def _short_lives(events: ThreadEvents, edges: Edges) -> Iterator[str]:
    calls, starts = events.calls, edges.take(events.act[edges.target] == Act.BEGIN)
    lag = calls.start[starts.target] - calls.start[starts.source]
    on_first_rank = lag[events.rank[starts.target] == 0]
    if len(on_first_rank) > _MANY_THREADS and on_first_rank.sum() > _NOTABLE * calls.end.max():
        yield (
            f"Starting {len(on_first_rank):,} threads took {format_time(on_first_rank.sum())}. "
            "Much of that is the probe opening their files, and it stays in the run time."
        )


def _blocking(events: ThreadEvents) -> Iterator[str]:
    samples = events.trace.samples
    blocked = samples["weight"][samples["address"] == ADDRESS_SYSTEM].sum()
    if blocked > _NOTABLE * events.calls.work.sum():
        yield (
            f"Threads spent {format_time(blocked)} in system calls, which counts as computation. "
            "If they waited for each other there, as on a TCP socket, no delay passes through."
        )
