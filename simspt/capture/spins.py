"""A spin on shared memory is a wait, and a store by another thread ends it.

Each spin becomes a call named `spin`, with an edge from the call at which its waker is taken to
have stored. Where the waker made none at that moment, its burst is split by a call named `store`.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simspt.capture.naming import Namer
from simspt.capture.records import OpFlag
from simspt.capture.sightings import find_spins, spin_loops
from simspt.capture.splitting import BurstClock, UnseenCalls
from simspt.capture.trace import Trace
from simspt.graph.draft import Pairs
from simspt.graph.tables import OpKind
from simspt.support.arrays import NONE, Array, group_ids, lookup, offsets, starts_run

_FEWEST_POLLS = 16
_MOST_WORK_NS = 100  # Between two yields, on average.
_AT_ONCE_NS = 3000  # A call that comes this soon after a store is as good as the store.
# In the choice of a waker, a call or a change of function outweighs this share of idle time.
_WORTH_OF_A_SIGN = 0.25
_LOOK_BACK = 4  # In lengths of the stretch in which the spin may have ended.


class _Endings(NamedTuple):
    thread: Array
    start: Array
    earliest_end: Array
    end: Array
    latest_end: Array


def add_spins(trace: Trace, namer: Namer) -> tuple[Trace, Pairs]:
    """The trace with its spins as calls, and the operations that wake and are woken."""
    trace, polled = _polled_spins(trace)
    loops = spin_loops(trace, namer)
    if trace.processes[0].cpu_bursts or not (loops.any() or len(polled)):
        return trace, (polled[:0], polled[:0])
    found, spin, store = find_spins(trace, loops), len(trace.names), len(trace.names) + 1
    trace = replace(trace, names=[*trace.names, "spin", "store"])
    calls, clock = trace.calls, BurstClock(trace)
    start, low, high = (clock.time(found.op, work) for work in found[2:])
    calls.kind[polled], calls.name[polled] = OpKind.SYNC, spin
    calls.outcome[polled], calls.visits[polled] = OpFlag.PLAIN, 1
    clock = BurstClock(trace)

    def with_spins(end: Array) -> tuple[Trace, Array]:
        kind, name = np.full((2, len(end)), [[OpKind.SYNC], [spin]])
        new = UnseenCalls(found.op, kind, name, found.address + 1, start, end)  # As if it returned.
        parts, moved, added = clock.split(new)
        return parts.with_samples(loops == 0), np.append(added, moved[polled])

    guess, ops = with_spins((low + high) // 2)
    times = guess.calls.thread[ops], guess.calls.start[ops]
    low, high = np.append(low, calls.end[polled]), np.append(high, calls.end[polled])
    waker, end = _wakers(guess, namer, _Endings(*times, low, guess.calls.end[ops], high))
    trace, ops = with_spins(end[: len(start)])
    return _with_stores(trace, ops[waker != NONE], waker[waker != NONE], store)


def _polled_spins(trace: Trace) -> tuple[Trace, Array]:
    """Loops that call something while they watch memory, each as its last failed poll.

    Work between yields is work, but nothing calls MPI_Win_sync so often unless it waits.
    """
    calls = trace.calls
    failed = calls.outcome == OpFlag.POLL_FAILED
    ops = np.flatnonzero(failed & (calls.visits >= _FEWEST_POLLS))
    name = np.array(trace.names)[calls.name[ops]]
    only_yields = (name == "sched_yield") & (calls.work[ops] < _MOST_WORK_NS * calls.visits[ops])
    ops = ops[only_yields | (name == "MPI_Win_sync")]
    if not len(ops) or trace.processes[0].cpu_bursts:
        return trace, ops[:0]
    # Other polls of the same loop were merged too, and lie beside it.
    merged = failed & (calls.visits > 1)
    run = np.cumsum(starts_run(merged) | starts_run(calls.thread))
    inside = np.isin(run, run[ops])
    first, last = (np.searchsorted(run, np.unique(run[ops]), side) for side in ("left", "right"))
    began = BurstClock(trace).began[first]
    calls.work[inside] = 0
    calls.start[inside] = np.repeat(began, last - first)
    calls.end[np.setdiff1d(np.flatnonzero(inside), last - 1)] = np.repeat(began, last - first - 1)
    return trace.with_samples(~inside[trace.sample_op]), last - 1


def _may_wake(trace: Trace, waker: int, threads: Array) -> Array:
    rank, own = trace.thread_rank[threads], trace.thread_rank[waker]
    places = [(process.host, process.clock) for process in trace.processes]
    return np.asarray(np.array([place == places[own] for place in places])[rank] & (rank != own))


def _wakers(trace: Trace, namer: Namer, waits: _Endings) -> tuple[Array, Array]:
    """The thread that most plausibly ended each spin, or NONE, and the moment at which it did."""
    calls, clock, threads = trace.calls, BurstClock(trace), len(trace.thread_rank)
    function = namer.functions(trace.op_rank[trace.sample_op], trace.samples["address"])
    changes = np.flatnonzero((np.diff(function) != 0) & (np.diff(trace.sample_op) == 0))
    changer, bounds = calls.thread[trace.sample_op[changes]], offsets(calls.thread, threads)
    waker, end, best = (
        np.full(len(waits.end), NONE),
        waits.end.copy(),
        np.full(len(waits.end), np.inf),
    )
    for thread in np.unique(calls.thread).tolist():
        ops, own = slice(bounds[thread], bounds[thread + 1]), changes[changer == thread]
        is_alive = (clock.began[ops][0] <= waits.earliest_end) & (
            waits.latest_end <= calls.end[ops][-1]
        )
        rows = np.flatnonzero(_may_wake(trace, thread, waits.thread) & is_alive)
        some, spans = _Endings(*(each[rows] for each in waits)), (calls.start[ops], calls.end[ops])
        moment, has_sign = _moments(some, spans, (clock.until[own], clock.since[own + 1]))
        doubt = _idle_share(some, spans) - _WORTH_OF_A_SIGN * has_sign
        is_better = doubt < best[rows]
        rows = rows[is_better]
        waker[rows], end[rows], best[rows] = thread, moment[is_better], doubt[is_better]
    return waker, end


def _idle_share(waits: _Endings, calls: Pairs) -> Array:
    """How much of the time before each spin ended a thread spent in its `calls`."""
    stretch = _LOOK_BACK * (waits.latest_end - waits.earliest_end + _AT_ONCE_NS)
    since, total = np.maximum(waits.end - stretch, waits.start), np.cumsum(calls[1] - calls[0])
    times, idle = np.column_stack(calls), np.column_stack([total - calls[1] + calls[0], total])
    before, after = np.interp([since, waits.end], times.ravel(), idle.ravel())
    return np.asarray((after - before) / np.maximum(waits.end - since, 1))


def _moments(waits: _Endings, calls: Pairs, changes: Pairs) -> tuple[Array, Array]:
    """When a thread would have ended each spin, and whether anything marks that moment.

    A store mostly comes just before a call, just after one, or between two functions.
    """
    low, high = waits.earliest_end, waits.latest_end
    since, until = _nearest(changes, waits.end)
    since, until = np.maximum(since, low), np.minimum(until, high)
    at_change = since <= until
    moment = waits.end.copy()
    moment[at_change] = (since[at_change] + until[at_change]) // 2
    entered, returned = _nearest(calls, waits.end)
    at_return = (entered < low) & (waits.end <= returned) & (returned < high)
    at_entry = (low - _AT_ONCE_NS <= entered) & (entered <= high + _AT_ONCE_NS)
    moment = np.select([at_entry, at_return], [np.clip(entered, low, high), returned + 1], moment)
    return moment, at_change | at_entry | at_return


def _nearest(spans: Pairs, time: Array) -> Pairs:
    """Of some spans in order, the one nearest to each time."""
    begin, end = (np.concatenate([[-np.inf], each, [np.inf]]) for each in spans)
    later = np.searchsorted(begin, time, "right")
    row = later - (time - end[later - 1] <= begin[later] - time)
    return begin[row], end[row]


def _with_stores(trace: Trace, spins: Array, waker: Array, name: int) -> tuple[Trace, Pairs]:
    calls, time = trace.calls, trace.calls.end[spins]
    source, bounds = np.empty(len(spins), np.int64), offsets(calls.thread, len(trace.thread_rank))
    for thread in np.unique(waker):
        ends = calls.end[bounds[thread] : bounds[thread + 1]]
        source[waker == thread] = bounds[thread] + np.searchsorted(ends, time[waker == thread])
    # A thread that was in one call all along stored nothing.
    is_likely = calls.start[source] >= calls.start[spins]
    spins, source, time = spins[is_likely], source[is_likely], time[is_likely]

    cuts = np.flatnonzero(calls.start[source] > time)
    store, first = group_ids(source[cuts], time[cuts])
    op, at = source[cuts[first]], time[cuts[first]]
    # Just before a call, the burst stays that call's.
    caller = np.where(calls.start[op] - at > _AT_ONCE_NS, calls.caller[op], 0)
    kind = np.where(caller, OpKind.SYNC, OpKind.COMPUTE)
    new = UnseenCalls(op, kind, np.where(caller, name, 0), caller, at, at)
    trace, moved, added = BurstClock(trace).split(new)
    source = moved[source]
    source[cuts] = lookup(added, store)
    return trace, (source, moved[spins])
