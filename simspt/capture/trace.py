"""All threads' records as columns, on one clock: the stage between the files and the graph."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np

from simspt.capture.records import (
    ADDRESS_SYSTEM,
    MESSAGE,
    OP_FLAG_SHIFT,
    OPERATION,
    SAMPLE,
    SAMPLE_SLEEP,
    OpFlag,
    Process,
    RecordType,
    chained,
    read_records,
    selected,
    why_stopped,
)
from simspt.graph.tables import OpKind
from simspt.support.arrays import Array, starts_run
from simspt.support.errors import InputError

# Interruptions of a spin look like work, and take less than this share of it.
_INTERRUPTED = 0.1
# A loop only dozes if it sleeps this often, or once in MPI, and for this share of its time.
_FEWEST_NAPS = 2
_MOSTLY = 0.8
_NEXT_SPIN_NS = 5000  # As in probe/calls.c.
_DEAREST_SAMPLE_NS = 200_000  # The rest of a longer one was a wait for a core.
_TIMED_OUT_NS = 500_000
_TAKES_LOCK = re.compile(r"_(rd|wr)?lock$|lock\.acquire")


@dataclass
class Calls:
    """One row for each operation, sorted by thread. The steps of a conversion may change them."""

    thread: Array
    kind: Array
    name: Array  # An index into Trace.names.
    outcome: Array  # An OpFlag.
    caller: Array  # An address in the process.
    object: Array  # A lock or the like.
    visits: Array
    work: Array
    start: Array
    end: Array
    path: Array = field(default_factory=lambda: np.zeros(0, np.int64))  # Its id, or 0.

    def __post_init__(self) -> None:
        self.path = self.path if len(self.path) else np.zeros(len(self.kind), np.int64)


@dataclass
class Trace:
    processes: Sequence[Process]  # By rank.
    thread_rank: Array
    names: list[str]
    calls: Calls
    details: Array  # Records other than operations and samples.
    detail_op: Array
    samples: Array
    sample_op: Array
    sample_at: Array  # How much of its operation's work came before it. NaN among merged polls.
    sampling_ns: float  # What the samples cost, which is no part of `work`.
    thread_shift: Array  # What takes the times in a thread's details to the common clock.
    path_records: Array = field(default_factory=lambda: np.zeros(0, MESSAGE))
    path_rank: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    # Where this is a slice of a run: by thread, what `kernel_evidence` found before it.
    earlier_kernel: Array | None = None
    has_gaps: bool = False  # Calls were left out. One with no visits then ends each gap.
    _types: Any = field(default=(None, None), repr=False)

    @property
    def op_rank(self) -> Array:
        bounds = np.searchsorted(
            self.calls.thread, np.arange(len(self.thread_rank) + 1, dtype="i4")
        )
        return self.thread_rank.repeat(np.diff(bounds))

    @property
    def burst_start(self) -> Array:
        calls, began = self.calls, np.roll(self.calls.end, 1)
        first = np.flatnonzero(starts_run(calls.thread))
        began[first] = calls.start[first] - calls.work[first]
        return began

    @property
    def detail_type(self) -> Array:
        """Kept, as gathering it reads all details."""
        if self._types[0] is not self.details:
            self._types = self.details, self.details["type"].copy()
        return np.asarray(self._types[1])

    def in_bursts(self, kind: int, layout: np.dtype[np.void], moment: str) -> tuple[Array, Array]:
        """The details whose field `moment` lies in a burst, on the common clock, and their ops."""
        calls, rows = self.calls, np.flatnonzero(self.detail_type == kind)
        found, thread = self.details[rows].view(layout), calls.thread[self.detail_op[rows]]
        for name in {moment, "since"}.intersection(layout.names or ()):
            found[name] += self.thread_shift[thread]
        op = search_by_thread(calls.thread, calls.start, thread, found[moment])
        op = op.clip(max=len(calls.thread) - 1)
        is_inside = (calls.thread[op] == thread) & (found[moment] <= calls.start[op])
        is_inside &= (found[moment] > self.burst_start[op]) & (calls.work[op] > 0)
        return found[is_inside], op[is_inside]

    def without(self, dropped: Array) -> Self:
        """Leave operations out. Their work, details and samples pass to the next that is kept."""
        kept = ~dropped | np.roll(starts_run(self.calls.thread), -1)  # A thread's last one stays.
        heir: Array = np.cumsum(kept, dtype=np.int64) - kept
        calls = Calls(**{name: column[kept] for name, column in vars(self.calls).items()})
        gone = np.flatnonzero(~kept)
        changed = np.union1d(gone, gone + 1)
        work, inherited = self.calls.work[changed], np.zeros(len(kept))
        inherited[changed] = _earlier_in_run(work, heir[changed])
        calls.work[heir[changed]] = inherited[changed] + work
        return replace(
            self,
            calls=calls,
            detail_op=heir[self.detail_op],
            sample_op=heir[self.sample_op],
            sample_at=self.sample_at + inherited[self.sample_op],
        )

    def with_samples(self, kept: Array) -> Self:
        return replace(
            self,
            samples=self.samples[kept],
            sample_op=self.sample_op[kept],
            sample_at=self.sample_at[kept],
        )


def is_timed(samples: Array) -> Array:
    """Whether each stands for a stretch that was measured, and not for a timer's period."""
    return np.asarray((samples["kind"] == SAMPLE_SLEEP) | (samples["address"] == ADDRESS_SYSTEM))


def search_by_thread(
    thread: Array, time: Array, asker: Array, asked: Array, side: Literal["left", "right"] = "left"
) -> Array:
    """Where each asked thread and time would go among rows that are sorted by thread and time."""
    found, order = np.empty(len(asker), np.int64), np.argsort(asker, kind="stable")
    opens = np.flatnonzero(starts_run(asker[order]))
    each = asker[order[opens]].astype(thread.dtype)
    bounds = thread.searchsorted(each).tolist(), thread.searchsorted(each, "right").tolist()
    for rows, first, end in zip(np.split(order, opens)[1:], *bounds, strict=True):
        found[rows] = first + time[first:end].searchsorted(asked[rows], side)
    return found


def _earlier_in_run(values: Array, key: Array) -> Array:
    """For each value, the sum of those before it that have the same sorted key."""
    before, begins = np.cumsum(values) - values, starts_run(key)
    return np.asarray(before - before[begins][np.cumsum(begins) - 1])


def read_trace(processes: Sequence[Process]) -> Trace:
    files = ((rank, path) for rank, each in enumerate(processes) for path in each.thread_files)
    return trace_of(processes, ((rank, *read_records(path)) for rank, path in files))


def trace_of(processes: Sequence[Process], files: Iterable[tuple[int, int, Array]]) -> Trace:
    """From each thread's rank, beginning and records."""
    names = {"": 0}
    threads = [thread for file in files if (thread := _ThreadFile.of(*file))]
    if len({thread.rank for thread in threads}) < len(processes):
        raise InputError(f"A process could record nothing. {why_stopped(processes)}")
    # A first alignment, by the calendar. Processes that share a clock move together.
    to_calendar = {process.clock: process.to_calendar_ns for process in processes}
    shifts = [to_calendar[process.clock] for process in processes]
    origin = min(thread.began + shifts[thread.rank] for thread in threads)
    calls = [
        thread.calls(index, processes[thread.rank], names, shifts[thread.rank] - origin)
        for index, thread in enumerate(threads)
    ]
    columns = zip(*(vars(part).values() for part in calls), strict=True)
    sample_at = np.concatenate([thread.sample_at() for thread in threads])
    for thread in threads:
        thread.samples["time"] += shifts[thread.rank] - origin
    first_op = np.cumsum([0, *(len(thread.ops) for thread in threads)])
    trace = Trace(
        processes=processes,
        thread_rank=np.array([thread.rank for thread in threads], np.int32),
        names=list(names),
        calls=Calls(*map(np.concatenate, columns)),
        details=chained([thread.details for thread in threads]),
        detail_op=np.concatenate([t.detail_op + first_op[i] for i, t in enumerate(threads)]),
        samples=chained([thread.samples for thread in threads]),
        sample_op=np.concatenate([t.sample_op + first_op[i] for i, t in enumerate(threads)]),
        sample_at=sample_at,
        sampling_ns=float(sum(t.sample_cost.clip(max=_DEAREST_SAMPLE_NS).sum() for t in threads)),
        thread_shift=np.array([shifts[thread.rank] - origin for thread in threads]),
        path_records=chained([thread.paths for thread in threads]),
        path_rank=np.concatenate([np.full(len(thread.paths), thread.rank) for thread in threads]),
    )
    return trace.without(trace.calls.kind == OpKind.PAUSE.value)  # The probe's flushes and set-up.


@dataclass
class _ThreadFile:
    rank: int
    began: int
    ops: Array
    details: Array
    detail_op: Array
    samples: Array
    sample_op: Array
    paths: Array
    call_path: Array

    @classmethod
    def of(cls, rank: int, began: int, records: Array) -> Self | None:
        kind = records["type"].copy()
        is_op, is_sample = kind == RecordType.OP.value, kind == RecordType.SAMPLE.value
        if not is_op.any():
            return None
        ops, samples = (
            selected(records, is_op).view(OPERATION),
            selected(records, is_sample).view(SAMPLE),
        )
        is_path, has_path = kind == RecordType.PATH.value, kind == RecordType.CALL_PATH.value
        others = np.flatnonzero(~is_op)
        op = others - np.arange(len(others))
        is_inside = op < len(ops)
        if len(samples) and (last := samples["time"][-1]) > ops["end"][-1]:  # It was killed.
            last_work = (RecordType.OP, OpKind.COMPUTE, 0, 1, 0, last, last, 0, 0)
            ops = np.append(ops, np.array(last_work, OPERATION))
        sample_op = np.searchsorted(ops["end"], samples["time"])
        call_path = np.where(ops["kind"] == OpKind.MPI.value, ops["object"], 0)
        ops["object"] -= call_path
        rows = np.flatnonzero(is_inside & has_path[others])
        call_path[op[rows]] = records["request"][others[rows]]
        is_detail = is_inside & ~(is_sample | is_path | has_path)[others]
        details, paths = records.take(others[is_detail]), selected(records, is_path)
        return cls(rank, began, ops, details, op[is_detail], samples, sample_op, paths, call_path)

    @property
    def sample_cost(self) -> Array:
        return np.asarray(self.samples["late"].astype(np.int64) + self.samples["handling"])

    def sample_at(self) -> Array:
        samples, op = self.samples, self.sample_op
        before = np.where(is_timed(samples), samples["weight"] / 2, -samples["handling"])
        before += _earlier_in_run(self.sample_cost, op) + self.sample_cost
        at = samples["time"] - np.append(self.began, self.ops["end"])[op] - before
        return np.where(self.ops["count"][op] > 1, np.nan, at)

    def calls(self, index: int, process: Process, names: dict[str, int], shift: int) -> Calls:
        ops = self.ops
        name = np.zeros(1 << OP_FLAG_SHIFT, np.int32)
        for number, text in process.calls.items():
            name[number] = names.setdefault(text, len(names))
        flags, start, end = (ops[word].copy() for word in ("flags", "start", "end"))
        outcome = (flags >> OP_FLAG_SHIFT).astype(np.uint8)
        gap = start - np.append(self.began, end[:-1])
        work = (ops["cpu_work"] if process.cpu_bursts else gap) - float(process.cost_between_ns)
        failed = np.flatnonzero(outcome == OpFlag.POLL_FAILED.value)
        work[failed] = ops["cpu_work"][failed]
        np.subtract.at(work, self.sample_op, self.sample_cost.astype(float))
        return Calls(
            thread=np.full(len(ops), index, np.int32),
            kind=ops["kind"].copy(),
            name=name.take(flags & (1 << OP_FLAG_SHIFT) - 1),
            outcome=outcome,
            caller=ops["caller"].copy(),
            object=ops["object"].copy(),
            visits=ops["count"].astype(np.int32),
            work=np.clip(work, 0, gap, out=work),
            start=(start + shift).astype(float),
            end=(end + shift).astype(float),
            path=self.call_path,
        )


def fold_polls(trace: Trace) -> Trace:
    """A loop that polls until it succeeds, and does nothing else but sleep, is one wait.

    Its time goes to the call that ends it, where replay can shorten it.
    """
    if not (trace.calls.outcome == OpFlag.POLL_FAILED.value).any():
        return trace
    return _fold_spins(_fold_naps(trace))


def _loops(trace: Trace) -> tuple[Array, Array]:
    """By operation, the first and last of its loop: some failed polls and what follows them."""
    calls = trace.calls
    begins = starts_run(calls.thread) | ~np.roll(calls.outcome == OpFlag.POLL_FAILED, 1)
    if "sched_yield" in trace.names:  # No success ends a loop of these, but work does.
        yields = (calls.name == trace.names.index("sched_yield")) & (calls.visits == 1)
        begins |= yields & (calls.work > _NEXT_SPIN_NS)
    begins |= _follow_time_outs(trace)
    loop, first = np.cumsum(begins) - 1, np.flatnonzero(begins)
    return first[loop], (np.append(first[1:], len(loop)) - 1)[loop]


def _follow_time_outs(trace: Trace) -> Array:
    """A lock that is taken just after another wait has timed out is not what that was for."""
    calls = trace.calls
    locks = np.array([bool(_TAKES_LOCK.search(name)) for name in trace.names])
    if not locks.any():
        return np.zeros(len(calls.kind), bool)
    slept = (calls.end - calls.start > _TIMED_OUT_NS * calls.visits) & (calls.kind == OpKind.SYNC)
    return np.asarray(locks[calls.name] & np.roll(slept, 1) & starts_run(calls.caller))


def _fold_spins(trace: Trace) -> Trace:
    calls, (first, ending) = trace.calls, _loops(trace)
    failed = calls.outcome == OpFlag.POLL_FAILED
    only_waits = _only_waits(trace, first, ending)
    spun = only_waits | (calls.outcome[ending] == OpFlag.ENDS_SPIN)
    folded, began = failed & spun, calls.start[first]
    length = np.where(folded, calls.end - calls.start, 0)
    calls.start -= np.where(spun, _earlier_in_run(length, first), 0)
    calls.start[only_waits] = began[only_waits]
    calls.end[folded] = calls.start[folded]

    inside = only_waits & (np.arange(len(first)) != first)
    calls.work[inside] = 0
    absorbed = failed & only_waits & (calls.caller == calls.caller[ending])
    np.add.at(calls.visits, ending[absorbed], calls.visits[absorbed])
    # How often they ran depends on the wait, not on the program.
    calls.visits[failed & only_waits] = 1
    return trace.with_samples(~inside[trace.sample_op]).without(absorbed)


def _only_waits(trace: Trace, first: Array, ending: Array) -> Array:
    """By operation, whether its loop did nothing between its polls until one succeeded."""
    calls, inside = trace.calls, np.arange(len(first)) != first
    work = np.bincount(ending, calls.work * inside, len(ending))
    is_sampled = np.bincount(ending[trace.sample_op], inside[trace.sample_op], len(ending)) > 0
    computes = is_sampled & (work > trace.processes[0].sample_period_ns)
    computes |= work > _INTERRUPTED * (calls.end - calls.start[first])
    succeeds = np.isin(calls.outcome, (OpFlag.POLL_SUCCEEDED, OpFlag.ENDS_SPIN))
    return np.asarray((succeeds & inside & ~computes)[ending])


def _fold_naps(trace: Trace) -> Trace:
    calls, (first, ending) = trace.calls, _loops(trace)
    naps = _naps(trace, ending)
    loop = ending[trace.sample_op[naps]]
    asleep = np.bincount(loop, trace.samples["weight"][naps], len(ending))
    work = np.maximum(np.bincount(ending, calls.work, len(ending)) - asleep, 0)
    dozes = asleep > 0
    calls.start[dozes] = (calls.start[first] - calls.work[first] + work)[dozes]
    calls.visits[dozes] = np.bincount(ending, calls.visits, len(ending))[dozes]
    calls.outcome[dozes] = OpFlag.PLAIN
    absorbed = dozes[ending] & ~dozes
    calls.work[absorbed], calls.work[dozes] = 0, work[dozes]
    trace.sample_at[dozes[ending[trace.sample_op]]] = np.nan
    return trace.with_samples(np.delete(np.arange(len(trace.samples)), naps)).without(absorbed)


def _naps(trace: Trace, ending: Array) -> Array:
    """The samples of loops that sleep at one place after each failed poll, until one succeeds."""
    calls, sleeps = trace.calls, np.flatnonzero(trace.samples["kind"] == SAMPLE_SLEEP)
    loop = ending[trace.sample_op[sleeps]]
    address, woke, length = (trace.samples[key][sleeps] for key in ("address", "time", "weight"))

    def total(values: Array) -> Array:
        """By sleep: the sum over its loop."""
        return np.bincount(loop, values)[loop]

    retried = (calls.outcome == OpFlag.POLL_FAILED) & (calls.caller == calls.caller[ending])
    retries = np.bincount(ending, calls.visits * retried)[loop]
    last = np.searchsorted(loop, loop, side="right") - 1
    is_nap = (last - np.arange(len(loop)) < retries) & (address == address[last])
    earliest = np.maximum(last - retries.astype(int) + 1, 0).clip(max=last)
    polling = np.bincount(ending, calls.end - calls.start)[loop]
    stretch = woke[last] - woke[earliest] + length[earliest] - polling
    dozes = (calls.outcome[loop] == OpFlag.POLL_SUCCEEDED) & (total(is_nap) == retries)
    fewest = np.where(calls.kind[loop] == OpKind.MPI, 1, _FEWEST_NAPS)
    dozes &= (retries >= fewest) & (total(length * is_nap) > _MOSTLY * stretch)
    # Sleep that goes on after the success stands for work, and polls only let it overlap.
    later = np.minimum(last + 2, len(loop) - 1)
    goes_on = (later == last + 2) & (loop[later] == ending[np.minimum(loop + 1, len(ending) - 1)])
    goes_on &= address[later] == address[last]
    return np.asarray(sleeps[is_nap & dozes & ~goes_on])
