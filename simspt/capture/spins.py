"""A spin on shared memory is a wait, and a store by another thread ends it.

Each spin becomes a call named `spin`, with an edge from the call at which its waker is taken to
have stored. Where the waker made none at that moment, its burst is split by a call named `store`.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simspt.capture.cores import off_core
from simspt.capture.naming import Namer
from simspt.capture.postponing import are_blurred, postponed
from simspt.capture.records import OpFlag
from simspt.capture.sightings import Spins, find_spins, idle_loops_at, spin_loops
from simspt.capture.splitting import BurstClock, UnseenCalls
from simspt.capture.trace import Trace, is_timed
from simspt.graph.draft import Pairs
from simspt.graph.tables import OpKind
from simspt.support.arrays import NONE, Array, group_ids, lookup, offsets, starts_run

_FEWEST_POLLS = 16
_LONG_YIELD_NS = 50_000  # Another thread had the core.
_MOSTLY = 0.75
_MOST_WORK_NS = 100  # Between two yields, on average.
_AT_ONCE_NS = 3000  # A call that comes this soon after a store is as good as the store.
# In the choice of a waker, a call or a change of function outweighs this share of idle time.
_WORTH_OF_A_SIGN = 0.25
_WORTH_OF_KINSHIP = 0.75  # Likewise, being a thread of the same process.
_LOOK_BACK = 4  # In lengths of the stretch in which the spin may have ended.


class _Endings(NamedTuple):
    thread: Array
    start: Array
    earliest_end: Array
    end: Array
    latest_end: Array


def add_spins(trace: Trace, namer: Namer) -> tuple[Trace, Pairs]:
    """The trace with its spins as calls, and the operations that wake and are woken."""
    if trace.processes[0].cpu_bursts:
        return trace, (np.zeros(0, int), np.zeros(0, int))
    trace, loops, polled = _polled_spins(trace, namer, spin_loops(trace, namer))
    if not (loops.any() or len(polled)):
        return trace, (polled[:0], polled[:0])
    found, spin, store = find_spins(trace, loops), len(trace.names), len(trace.names) + 1
    trace = replace(trace, names=[*trace.names, "spin", "store"])
    calls, clock = trace.calls, BurstClock(trace)
    op, address, start, low, high = _in_time(trace, found, clock, loops)
    calls.kind[polled], calls.name[polled] = OpKind.SYNC, spin
    calls.outcome[polled], calls.visits[polled] = OpFlag.PLAIN, 1
    clock = BurstClock(trace)

    def with_spins(end: Array) -> tuple[Trace, Array]:
        kind, name = np.full((2, len(end)), [[OpKind.SYNC], [spin]])
        new = UnseenCalls(op, kind, name, address + 1, start, end)  # As if it returned.
        parts, moved, added = clock.split(new)
        return parts.with_samples(loops == 0), np.append(added, moved[polled])

    guess, ops = with_spins((low + high) // 2)
    times = guess.calls.thread[ops], guess.calls.start[ops]
    low, high = np.append(low, calls.end[polled]), np.append(high, calls.end[polled])
    waker, end = _wakers(guess, namer, _Endings(*times, low, guess.calls.end[ops], high))
    trace, ops = with_spins(end[: len(start)])
    return _with_stores(trace, ops[waker != NONE], waker[waker != NONE], store)


def _in_time(trace: Trace, found: Spins, clock: BurstClock, loops: Array) -> Spins:
    """With times in place of amounts of work."""
    start, low, high = (clock.time(found.op, work) for work in found[2:])
    # The cost of a sample is an estimate, so one can seem to come before the last.
    limit = np.where(np.roll(starts_run(found.op), -1), np.inf, np.roll(start, -1))
    low = np.clip(low, start := np.minimum(start, limit), limit)
    high = np.clip(high, low, limit)
    back = np.minimum(_back_on_a_core(trace, found.op, low, high), limit)
    timed = Spins(found.op, found.address, start, np.fmax(low, back), np.fmax(high, back))
    end = (timed.earliest_end + timed.latest_end) // 2
    blurred = are_blurred(trace, timed.op, timed.begin, end)
    blurred &= ~np.isin(timed.address, loops[is_timed(trace.samples)])  # Sleeps are exact.
    if not blurred.any():
        return timed
    op, start, end = postponed(
        trace, _places(trace), timed.op[blurred], timed.begin[blurred], end[blurred]
    ).T
    nearest = np.searchsorted(timed.op + 1j * timed.begin, op + 1j * start, "right") - 1
    nearest += lookup(timed.op, nearest) != op
    moved = op.astype(int), timed.address[nearest], start, end, end
    both = Spins(*(np.append(old[~blurred], new) for old, new in zip(timed, moved, strict=True)))
    order = np.lexsort((both.begin, both.op))
    return Spins(*(column[order] for column in both))


def _back_on_a_core(trace: Trace, op: Array, low: Array, high: Array) -> Array:
    """For a spin that lost its core between two times: when it could look again. Otherwise NaN."""
    spells, thread = off_core(trace), trace.calls.thread[op]
    spells = spells.take(spells.runnable > trace.processes[0].sample_period_ns)
    row = np.searchsorted(spells.thread + 1j * spells.until, thread + 1j * low)
    row[row == len(spells.thread)] = NONE
    was_off = (lookup(spells.thread, row) == thread) & (lookup(spells.since, row) <= high)
    return np.minimum(np.where(was_off, lookup(spells.until, row), np.nan), trace.calls.start[op])


def _polled_spins(trace: Trace, namer: Namer, loops: Array) -> tuple[Trace, Array, Array]:
    """Loops that call something while they watch memory, each as its last failed poll.

    Work between yields is work, but nothing calls MPI_Win_sync so often unless it waits.
    The samples of those loops go, from the trace and from `loops`.
    """
    calls = trace.calls
    failed, is_long = calls.outcome == OpFlag.POLL_FAILED, calls.visits >= _FEWEST_POLLS
    if not failed.any():
        return trace, loops, np.zeros(0, int)
    yields, syncs = (
        failed & (np.array(trace.names) == name)[calls.name]
        for name in ("sched_yield", "MPI_Win_sync")
    )
    waits = is_long & (syncs | (yields & (calls.work < _MOST_WORK_NS * calls.visits)))
    yields &= (calls.visits > 1) | (calls.end - calls.start > _LONG_YIELD_NS)
    waits[_in_idle_loops(trace, namer, loops, yields)] = True
    ops, alone = (np.flatnonzero(waits & each) for each in (calls.visits > 1, calls.visits <= 1))
    if not len(ops):
        return trace, loops, alone
    # Other polls of the same loop were merged too, and lie beside it.
    merged = failed & (calls.visits > 1)
    run = np.cumsum(starts_run(merged) | starts_run(calls.thread))
    inside = np.isin(run, run[ops])
    first, last = (np.searchsorted(run, np.unique(run[ops]), side) for side in ("left", "right"))
    began = BurstClock(trace).began[first]
    calls.work[inside] = 0
    calls.start[inside] = np.repeat(began, last - first)
    calls.end[np.setdiff1d(np.flatnonzero(inside), last - 1)] = np.repeat(began, last - first - 1)
    kept = ~inside[trace.sample_op]
    return trace.with_samples(kept), loops[kept], np.append(last - 1, alone)


def _in_idle_loops(trace: Trace, namer: Namer, loops: Array, yields: Array) -> Array:
    """Those of the `yields` whose loop only waits, unless samples find work between its spins."""
    calls, ops = trace.calls, np.flatnonzero(yields)
    ops = ops[idle_loops_at(namer, trace.op_rank[ops], calls.caller[ops]) != 0]
    place, _ = group_ids(trace.op_rank[ops], calls.caller[ops])
    merged = calls.visits[ops] > 1
    samples, spinning = (
        np.bincount(place, merged * np.bincount(trace.sample_op, each, len(yields))[ops])[place]
        for each in (None, loops != 0)
    )
    return np.asarray(ops[~merged | (spinning >= _MOSTLY * samples)])


def _places(trace: Trace) -> Array:
    """By thread, a number that is equal for those that could share memory."""
    places = [f"{process.host} {process.clock}" for process in trace.processes]
    return np.asarray(np.unique(places, return_inverse=True)[1][trace.thread_rank])


def _may_wake(trace: Trace, waker: int, threads: Array) -> Array:
    place = _places(trace)
    return np.asarray((place[threads] == place[waker]) & (threads != waker))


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
        is_alive = clock.began[ops][0] <= waits.earliest_end
        is_alive &= waits.earliest_end - _AT_ONCE_NS <= calls.end[ops][-1]
        rows = np.flatnonzero(_may_wake(trace, thread, waits.thread) & is_alive)
        some, spans = _Endings(*(each[rows] for each in waits)), _pauses(clock, ops)
        moment, has_sign = _moments(some, spans, (clock.until[own], clock.since[own + 1]))
        doubt = _idle_share(some, spans) - _WORTH_OF_A_SIGN * has_sign
        doubt += _WORTH_OF_KINSHIP * (trace.thread_rank[some.thread] != trace.thread_rank[thread])
        is_better = doubt < best[rows]
        rows = rows[is_better]
        waker[rows], end[rows], best[rows] = thread, moment[is_better], doubt[is_better]
    return waker, end


def _pauses(clock: BurstClock, ops: slice) -> Pairs:
    """When a thread was in its calls, or asleep."""
    calls, op = clock.trace.calls, clock.trace.sample_op
    rows = slice(*np.searchsorted(op, [ops.start, ops.stop]))
    asleep = rows.start + np.flatnonzero(is_timed(clock.trace.samples[rows]))
    starts = np.append(calls.start[ops], clock.since[asleep])
    return np.sort(starts), np.sort(np.append(calls.end[ops], clock.until[asleep]))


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
        ends = calls.end[bounds[thread] : bounds[thread + 1] - 1]  # Any later is the last's.
        source[waker == thread] = bounds[thread] + np.searchsorted(ends, time[waker == thread])
    # A thread that was in one call all along stored nothing.
    is_likely = calls.start[source] >= calls.start[spins] - _AT_ONCE_NS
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
