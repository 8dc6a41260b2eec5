"""A sleep until a deadline is waiting. It follows the reading of the clock that it counts from."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simspt.capture.deadlines.pacing import DeadlineSign, SleepSeries, joined_naps, skipped_sleeps
from simspt.capture.deadlines.timers import SET, ClockReads, TimerKind, Timers, read_timers
from simspt.capture.naming import Namer
from simspt.capture.records import OpFlag
from simspt.capture.splitting import BurstClock, UnseenCalls
from simspt.capture.trace import Trace, is_timed, search_by_thread
from simspt.capture.wait_loops.exits import LoopExits
from simspt.capture.wait_loops.repeats import LoopExit
from simspt.graph.calls import DEADLINE, POSSIBLE_DEADLINE, WAIT_LOOP
from simspt.graph.draft import Pairs
from simspt.graph.tables import EdgeKind, Edges, OpKind
from simspt.support.arrays import NONE, Array, group_ids, lookup, starts_run

_READS = 32  # As in probe/deadlines.h.
_AROUND_NS = 200_000  # What a call may take beyond its wait.


class _Deadlines(NamedTuple):
    """By thread, and then by time."""

    thread: Array
    caller: Array
    since: Array
    until: Array
    due: Array  # NaN if it only has to follow its origin.
    setter: Array
    origin: Array  # NaN for a wait that is only part of a later one.
    sign: Array

    def take(self, rows: Array) -> "_Deadlines":
        return _Deadlines(*(column[rows] for column in self))


def add_deadlines(trace: Trace, namer: Namer, links: Pairs) -> tuple[Trace, Pairs, Edges]:
    """`links` name operations of `trace`, and come back as they then are."""
    if not (trace.detail_type == SET).any() or not len((timers := read_timers(trace)).thread):
        return trace, links, Edges.empty()
    found = _find(trace, timers, _are_tickers(trace, namer, timers))
    op, in_call, is_intact = _places(trace, found)
    if not is_intact.any():
        return trace, links, Edges.empty()
    trace, moved, edges = _spliced(trace, found.take(is_intact), op[is_intact], in_call[is_intact])
    return trace, (lookup(moved, links[0]), lookup(moved, links[1])), edges


def _are_tickers(trace: Trace, namer: Namer, timers: Timers) -> Array:
    """A task that ticks for as long as others run holds nothing up."""
    of_loop = np.flatnonzero(timers.kind == TimerKind.OF_LOOP)
    is_ticker = timers.is_endless & (timers.kind == TimerKind.OF_LOOP)
    if len(of_loop):
        rank = trace.thread_rank[timers.setter[of_loop]]
        _, exits = LoopExits(trace, namer).at(rank, timers.caller[of_loop], naps=True)
        is_ticker[of_loop] |= exits == LoopExit.WATCHES
    return np.asarray(is_ticker)


def _find(trace: Trace, timers: Timers, is_ticker: Array) -> _Deadlines:
    due, is_set = timers.set_at + timers.asked, timers.kind >= TimerKind.OF_LOOP
    plain = _Deadlines(
        *(timers.thread, timers.caller, timers.since, timers.until, due, timers.setter),
        *(timers.set_at, np.full(len(due), DeadlineSign.SURE)),
    )
    found, clock, is_plain = [], ClockReads(trace), is_set & ~is_ticker
    rows = np.flatnonzero((timers.kind != TimerKind.PERIODIC) & ~is_ticker)
    rows = rows[np.argsort(timers.series[rows], kind="stable")]
    for own in np.split(rows, np.flatnonzero(starts_run(timers.series[rows])))[1:]:
        series, nap, waits = timers.take(own), 0.0, plain.take(own)
        if joined := joined_naps(series):
            first, series, nap = joined
            waits = waits.take(first)._replace(until=series.until, due=series.until)
        if series.caller[0] < 0 and np.ptp(series.asked) < 2 and not series.asked[0] % 1e5:
            continue  # There may be one for each of very many tasks.
        reads = clock.before(series.setter, series.set_at, _READS)
        pace = SleepSeries(series, reads, nap).pace()
        paced = waits._replace(origin=pace.origin, sign=pace.sign)
        found.append(paced.take(pace.sign > DeadlineSign.FIXED))
        if nap:
            continue
        is_plain[own[pace.sign >= DeadlineSign.LIKELY]] = False
        if not np.isnan(pace.period):
            row, began, ended = skipped_sleeps(series, reads, pace)
            times = {"since": ended, "until": ended, "due": began + pace.period, "origin": began}
            found.append(paced.take(row)._replace(**times))
    # Whatever it counts from, a loop's timer comes after it was set.
    is_timer = (timers.kind == TimerKind.OF_LOOP) & ~is_ticker
    found.append(plain._replace(due=np.full(len(due), np.nan)).take(is_timer))
    found += [plain.take(is_plain), _within_later_waits(plain, is_ticker, is_set & ~is_ticker)]
    every = _Deadlines(*map(np.concatenate, zip(*found, strict=True)))
    return every.take(np.lexsort((every.until, every.since, every.thread)))


def _within_later_waits(plain: _Deadlines, is_ticker: Array, counts: Array) -> _Deadlines:
    """The waits for tickers, while a timer that counts was running."""
    every = np.arange(len(counts))
    later = np.minimum.accumulate(np.where(counts, every, len(counts))[::-1])[::-1]
    later = np.where(later < len(counts), later, NONE)
    is_within = is_ticker & (lookup(plain.thread, later) == plain.thread)
    is_within &= (plain.origin[later] <= plain.since) & (plain.until > plain.since)
    return plain._replace(origin=np.full(len(counts), np.nan)).take(is_within)


def _places(trace: Trace, found: _Deadlines) -> tuple[Array, Array, Array]:
    """Each one's operation, whether it is its call, and whether no wait loop has taken it."""
    calls, middle = trace.calls, (found.since + found.until) / 2
    op = search_by_thread(calls.thread, calls.end, found.thread, middle).clip(
        max=len(calls.end) - 1
    )
    start, end, length = calls.start[op], calls.end[op], found.until - found.since
    in_call, began = start < middle, BurstClock(trace).began[op]
    is_call = (calls.outcome[op] == OpFlag.POLL_FAILED) | (end - start < length + _AROUND_NS)
    is_call &= (calls.kind[op] == OpKind.SYNC) & (calls.visits[op] == 1) & (length > 0)
    is_work = (found.until < start + _AROUND_NS) & (found.since > began - _AROUND_NS)
    is_work &= calls.work[op] >= length / 2
    is_loop = np.char.endswith(trace.names, WAIT_LOOP)[calls.name[op]]
    is_intact = np.where(in_call, is_call, is_work) & ~is_loop & (calls.thread[op] == found.thread)
    return op, in_call, is_intact


def _spliced(
    trace: Trace, found: _Deadlines, op: Array, in_call: Array
) -> tuple[Trace, Array, Edges]:
    """With an operation for each origin and each sleep. Also where the old ones are now."""
    trace = replace(trace, names=[*trace.names, DEADLINE, POSSIBLE_DEADLINE])
    clock, calls = BurstClock(trace), trace.calls
    wait, first = group_ids(op, found.since, found.until)
    is_work = np.bincount(wait, found.sign > DeadlineSign.POSSIBLE)[wait] == 0
    since, until = (
        np.clip(t, clock.began[op], calls.start[op]) for t in (found.since, found.until)
    )
    sleeps = first[~in_call[first]]
    kept = sleeps[is_work[sleeps]]  # They stay work, between two operations with no call.
    counts = np.flatnonzero(~np.isnan(found.origin))
    burst, origin = _in_bursts(clock, found.setter[counts], found.origin[counts])
    same, each = group_ids(burst, origin)
    marks = np.append(burst[each], op[kept]), np.append(origin[each], since[kept])
    none = np.zeros(len(marks[0]), np.int64)
    parts = (
        UnseenCalls(marks[0], none + OpKind.COMPUTE, none, none, marks[1], marks[1]),
        UnseenCalls(
            op=op[sleeps],
            kind=np.where(is_work[sleeps], OpKind.COMPUTE, OpKind.SYNC),
            name=len(trace.names) - 2 + is_work[sleeps],
            caller=found.caller[sleeps],
            start=np.where(is_work[sleeps], until[sleeps], since[sleeps]),
            end=until[sleeps],
        ),
    )
    new = UnseenCalls(*map(np.concatenate, zip(*parts, strict=True)))
    is_origin = np.arange(len(new.op)) < len(each)  # A turn begins as the one before it ends.
    order = np.lexsort((is_origin, new.end, new.start, new.op))
    clock = BurstClock(
        trace.with_samples(~_are_asleep(trace, found.take(sleeps[~is_work[sleeps]])))
    )
    trace, moved, added = clock.split(_apart(UnseenCalls(*(column[order] for column in new))))
    added, calls = added[np.argsort(order)], trace.calls
    target = moved[op]
    target[sleeps] = added[len(none) :]
    target = target[first][wait]
    vanishes = target[np.isnan(found.origin)]
    calls.start[vanishes] = calls.end[vanishes]
    source, target, found = added[same], target[counts], found.take(counts)
    woke = np.where(found.since < found.due, calls.end[target], found.due)
    edges = Edges(
        source=source,
        target=target,
        kind=np.array(EdgeKind.WAKES),
        lag=np.fmax(woke - calls.start[source], 0),
        in_doubt=found.sign < DeadlineSign.SURE,
        is_likely=found.sign > DeadlineSign.POSSIBLE,
        is_deadline=np.array(True),
    )
    is_ordered = (source < target) | (calls.thread[source] != calls.thread[target])
    return trace, moved, edges.take(is_ordered)


def _in_bursts(clock: BurstClock, thread: Array, time: Array) -> tuple[Array, Array]:
    """The earliest moments of work from those times on, and their operations."""
    calls = clock.trace.calls
    works = np.flatnonzero((calls.work > 0) | np.roll(starts_run(calls.thread), -1))
    row = search_by_thread(calls.thread[works], calls.start[works], thread, time)
    op = works[np.minimum(row, np.searchsorted(calls.thread[works], thread, "right") - 1)]
    return op, np.clip(time, clock.began[op], calls.start[op])


def _apart(new: UnseenCalls) -> UnseenCalls:
    """What would begin inside a sleep follows it instead."""
    reached = np.maximum.accumulate(new.op + 1j * new.end).imag
    earliest = np.where(starts_run(new.op), -np.inf, np.roll(reached, 1))
    return new._replace(start=np.maximum(new.start, earliest), end=reached)


def _are_asleep(trace: Trace, sleeps: _Deadlines) -> Array:
    """By sample, whether it stands for one of these."""
    samples, thread = trace.samples, trace.calls.thread[trace.sample_op]
    sleeps = sleeps.take(sleeps.until > sleeps.since)
    middle = samples["time"] - samples["weight"] / 2 * is_timed(samples)
    row = search_by_thread(sleeps.thread, sleeps.since, thread, middle) - 1
    # Those that stand for a call in which nobody was awaited lie at its end.
    is_made = (samples["handling"] == 0) & ~is_timed(samples)
    until = lookup(sleeps.until, row, -np.inf) + _AROUND_NS * is_made
    return np.asarray((lookup(sleeps.thread, row) == thread) & (middle < until))
