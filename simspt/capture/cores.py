"""When threads were off their cores, and how many cores they had. probe/cores.c writes this."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simspt.capture.records import Process
from simspt.capture.trace import Trace, search_by_thread
from simspt.graph.profile_tables import CpuTimes
from simspt.support.arrays import NONE, Array, ranges, starts_run

_SPELL, _WOKEN, _BORN, _MOVED = 45, 46, 47, 58
_SWITCHED, _SAMPLED = 0, 2
_WORDS = "since", "until", "runnable", "blocked", "reads"
_HEAD = ("type", "u1"), ("kind", "u1"), ("flags", "V2"), ("resuming", "u4")
_RECORD = np.dtype([*_HEAD, *((name, "i8") for name in _WORDS)])
# Work that reads the clock this often runs until a deadline.
_MANY_READS, _MOST_NS_A_READ = 6, 5_000.0
_AT_ONCE_NS = 20_000.0
_PROBES_SHARE = 0.03  # Of a burst, at most.
_IDLE = 0.05  # Of the work that the busiest set of cores does.


class _Allowance(NamedTuple):
    cores: frozenset[int]
    quota: float
    group: str  # The control group that sets the quota.


class _OffCore(NamedTuple):
    """Stretches in which a thread was off its core for some of the time, or all."""

    thread: Array
    since: Array
    until: Array
    runnable: Array
    blocked: Array
    sampling: Array
    reads: Array  # Of the clock, in the burst that it lay in.

    def take(self, rows: Array) -> "_OffCore":
        return _OffCore(*(column[rows] for column in self))


def cores_by_node(processes: Sequence[Process], work: Array) -> list[float]:
    """The cores that the recorded threads could use, by sorted host. A quota may leave a fraction.

    Those of a process that only starts others, as a script that calls taskset does, do not count.
    """
    on_host: defaultdict[str, Counter[_Allowance]] = defaultdict(Counter)
    for process, time in zip(processes, work.tolist(), strict=True):
        on_host[process.host][_allowance(process)] += time
    found = []
    for _, used in sorted(on_host.items()):
        busy = [each for each, time in used.items() if time >= _IDLE * max(used.values())]
        taken = frozenset().union(*(each.cores for each in busy))
        counted = [*busy, *(each for each in used if not each.cores & taken)]  # An idle rank's own.
        quotas = {each.group: each.quota for each in counted}
        cores = frozenset().union(*(each.cores for each in counted))
        found.append(min(len(cores), sum(quotas.values())))
    return found


def _allowance(process: Process) -> _Allowance:
    latest = {line[1]: line[2] for line in process.other if line[0] == "affinity"}
    cores = process.cores if len(latest) < len(process.thread_files) else frozenset()
    cores |= {n for digits in latest.values() for n, on in enumerate(digits) if on == "1"}
    own = [(int(q[1]) / int(q[2]), "\t".join(q[3:])) for q in process.other if q[0] == "quota"]
    return _Allowance(cores, *min(own, default=(np.inf, "")))


def cpu_times(trace: Trace) -> CpuTimes:
    """A row for each burst that did not run throughout, and for each spell within a call."""
    calls, began = trace.calls, trace.burst_start
    spells = off_core(trace, of_any_kind=True)
    bursts = _of_bursts(trace, began, *_cut_at(spells, calls.thread, began, calls.start))
    inside = _of_calls(trace, *_cut_at(spells, calls.thread, calls.start, calls.end))
    times = CpuTimes.concatenate([bursts, inside])
    return times.take(np.lexsort((times.in_call, times.op)))


def blocked_in_bursts(trace: Trace) -> Array:
    """By operation."""
    calls = trace.calls
    op, spells = _cut_at(off_core(trace), calls.thread, trace.burst_start, calls.start)
    return np.asarray(np.minimum(np.bincount(op, spells.blocked, len(calls.work)), calls.work))


def core_of_bursts(trace: Trace) -> Array:
    """By operation: the core on which its work ended, or NONE."""
    calls, (moves, _, thread) = trace.calls, _records(trace, _MOVED)
    when = moves["until"] + trace.thread_shift[thread]
    opens = np.flatnonzero(starts_run(calls.thread))
    first = np.append(opens, search_by_thread(calls.thread, calls.start, thread, when))
    order = np.lexsort((np.append(calls.thread[opens], thread), first))
    core = np.append(np.full(len(opens), NONE), moves["since"]).astype(np.int32)
    return core[order].repeat(np.diff(first[order], append=len(calls.thread)))


def _records(trace: Trace, *types: int) -> tuple[Array, Array, Array]:
    """With the type and the thread of each."""
    rows = np.flatnonzero(np.logical_or.reduce([trace.detail_type == each for each in types]))
    details = trace.details[rows]
    return details.view(_RECORD), details["type"], trace.calls.thread[trace.detail_op[rows]]


def off_core(trace: Trace, *, of_any_kind: bool = False) -> _OffCore:
    """Blocked spells end in a wait for a core, of which the probe gives the sum over a few.

    Besides switches there are samples within calls, and the time that a hypervisor stole, of which
    only the burst or the call is known.
    """
    records, kind, thread = _records(trace, _SPELL, _WOKEN)
    is_spell = kind == _SPELL
    window = np.cumsum(starts_run(thread) | np.roll(~is_spell, 1))
    blocked = records["blocked"] * is_spell
    late = np.bincount(window, records["since"] * ~is_spell)
    woken = blocked * np.minimum(late / np.maximum(np.bincount(window, blocked), 1), 1)[window]
    shift = trace.thread_shift[thread]
    in_sample = (records["until"] - records["since"]) * (records["kind"] == _SAMPLED)
    # Before a woken thread goes on, its timer is started again and the probe notes the switch.
    resuming = np.minimum(records["resuming"], blocked - woken)
    spells = _OffCore(
        thread=thread,
        since=(records["since"] + shift).astype(float),
        until=(records["until"] + shift).astype(float),
        runnable=records["runnable"] + woken,
        blocked=blocked - woken,
        sampling=in_sample + resuming,
        reads=records["reads"],
    )
    return spells.take(is_spell & (of_any_kind | (records["kind"] == _SWITCHED)))


def _cut_at(spells: _OffCore, thread: Array, start: Array, end: Array) -> tuple[Array, _OffCore]:
    """The pieces of the spells that lie in each of some sorted stretches, and which that is."""
    first = search_by_thread(thread, end, spells.thread, spells.since, "right")
    count = np.maximum(search_by_thread(thread, start, spells.thread, spells.until) - first, 0)
    part, whole = ranges(first, count), _OffCore(*(np.repeat(column, count) for column in spells))
    since, until = np.maximum(whole.since, start[part]), np.minimum(whole.until, end[part])
    share = (until - since) / np.maximum(whole.until - whole.since, 1)
    amounts = {name: getattr(whole, name) * share for name in ("runnable", "blocked", "sampling")}
    pieces = whole._replace(since=since, until=until, **amounts)
    kept = (share > 0) & (thread[part] == whole.thread)
    return part[kept], pieces.take(kept)


def _of_bursts(trace: Trace, began: Array, op: Array, spells: _OffCore) -> CpuTimes:
    calls = trace.calls
    born, _, thread = _records(trace, _BORN)
    first = np.searchsorted(calls.thread, thread)
    ops, row = np.unique(np.append(op, first), return_inverse=True)
    row, first_row = row[: len(op)], row[len(op) :]

    def total(values: Array) -> Array:
        return np.bincount(row, values, len(ops)).astype(float)

    work, gap = calls.work[ops], (calls.start - began)[ops]
    runnable, blocked = total(spells.runnable), total(spells.blocked)
    # What struck the probe, or a spin between two polls, is no part of the work as it is.
    runnable -= np.maximum(gap - work - _PROBES_SHARE * (gap - runnable), 0)
    runnable = np.clip(runnable, 0, work)
    blocked = np.minimum(blocked, work - runnable)
    running = work - runnable - blocked

    reads = np.zeros(len(ops))
    np.maximum.at(reads, row, spells.reads)
    has_deadline = (reads >= _MANY_READS) & (running < _MOST_NS_A_READ * reads)
    # Such work is lengthened only by the spell in which its deadline passes. That may be anywhere.
    needed = np.minimum(spells.runnable / 2, spells.since - began[op])
    ends_burst = calls.start[op] - spells.until < _AT_ONCE_NS
    chance = ends_burst * spells.runnable / np.maximum(spells.until - spells.since, 1)
    overdue = total((spells.runnable - needed) * chance)
    absorbed = has_deadline * np.maximum(runnable - overdue, 0)
    runnable, blocked = runnable - absorbed, blocked + absorbed
    runnable[first_row] += born["since"]
    times = CpuTimes(op=ops, running=running.clip(0), runnable=runnable, blocked=blocked.clip(0))
    return times.take(runnable + blocked > 0)


def _of_calls(trace: Trace, op: Array, spells: _OffCore) -> CpuTimes:
    """A call's running time is in its last row."""
    calls = trace.calls
    off = np.bincount(op, spells.runnable + spells.blocked)[op]
    running = np.maximum(calls.end[op] - calls.start[op] - off, 0) * np.roll(starts_run(op), -1)
    return CpuTimes(
        op=op,
        in_call=np.ones(len(op), bool),
        running=running,
        runnable=spells.runnable,
        blocked=spells.blocked,
        sampling=spells.sampling,
        before_end=calls.end[op] - spells.until,
    )
