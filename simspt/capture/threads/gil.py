"""Which bursts ran under Python's global lock.

They are cut where it was taken or dropped, and wherever the interpreter would have passed it on
had another thread asked.
"""

from dataclasses import replace

import numpy as np

from simspt.capture.naming import Namer
from simspt.capture.splitting import BurstClock, UnseenCalls
from simspt.capture.threads.events import Detail, Details, ThreadEvents
from simspt.capture.trace import Trace, is_timed
from simspt.graph.draft import Draft
from simspt.graph.tables import SLICES_A_TURN, OpKind, Ops
from simspt.support.arrays import Array, lookup, ranges, starts_run

_WAIT, _CUT = "take_gil", "switch"
_LONGEST_TURN = 2  # In switch intervals. A longer one was in a call that never yields.
_SHORTEST_SLICE_NS = 100_000
_AT_ONCE_NS = 10_000


def with_gil_switches(trace: Trace) -> Trace:
    """Afterwards each record of the lock belongs to the operation with which it changed hands."""
    changes = ThreadEvents(trace).details(Detail.GIL)
    if not len(changes.op):
        return trace
    trace = replace(trace, names=[*trace.names, _CUT])
    calls, thread = trace.calls, trace.calls.thread[changes.op]
    time, asked = (at + trace.thread_shift[thread] for at in (changes.key, changes.second))
    late = changes.op[changes.second != 0]  # Their waits began within the call before.
    calls.end[late - 1] = np.clip(
        asked[changes.second != 0], calls.start[late - 1], calls.end[late - 1]
    )
    calls.start[late], calls.work[late] = calls.end[late - 1], 0
    trace = _cut(trace, thread, time)
    detail_op = trace.detail_op.copy()
    detail_op[trace.details["type"] == Detail.GIL] = _first_ending_after(trace, thread, time)
    trace = _sliced(replace(trace, detail_op=detail_op), _interval(changes))
    waits = _named(trace, _WAIT)
    caller = trace.calls.caller
    ends_call = (trace.calls.work[waits] < _AT_ONCE_NS) & (caller[waits - 1] < 0)  # In Python.
    caller[waits] = np.where(ends_call, caller[waits - 1], _nearest_functions(trace, waits))
    return trace


def add_gil(events: ThreadEvents, namer: Namer, ops: Ops, draft: Draft) -> Ops:
    """A piece of a burst goes under the function that was sampled in it, which tells its kind."""
    changes = events.details(Detail.GIL)
    if not len(changes.op):
        return ops
    draft.provenance["switch_interval_s"] = _interval(changes) / 1e9
    cuts, site, visits = _named(events.trace, _CUT), ops.site.copy(), ops.visits.copy()
    function = _nearest_functions(events.trace, cuts)
    known = cuts[function != 0]
    site[known], visits[cuts] = namer.functions(events.rank[known], function[function != 0]), 0
    return replace(ops, site=site, visits=visits, under_gil=_held(events))


def returned_at(trace: Trace, op: Array) -> Array:
    """When each call was really over. It may get what it asked for only with the global lock."""
    calls, after = trace.calls, np.minimum(op + 1, len(trace.calls.end) - 1)
    goes_on = np.isin(after, _named(trace, _WAIT)) & (calls.start[after] == calls.end[op])
    return np.where(goes_on, calls.end[after], calls.end[op])


def _interval(changes: Details) -> float:
    return float(np.median(changes.third))


def _named(trace: Trace, name: str) -> Array:
    return np.flatnonzero(np.array([each == name for each in trace.names])[trace.calls.name])


def _first_ending_after(trace: Trace, thread: Array, time: Array) -> Array:
    """Complex numbers sort by thread, and then by time."""
    calls = trace.calls
    op = np.searchsorted(calls.thread + 1j * calls.end, thread + 1j * time, "right")
    return np.minimum(op, np.searchsorted(calls.thread, thread, "right") - 1)


def _cut(trace: Trace, thread: Array, time: Array) -> Trace:
    """At those of the times that lie in a burst, each half a step late so as to follow any call."""
    op = _first_ending_after(trace, thread, time)
    inside = np.flatnonzero(time < trace.calls.start[op])
    inside = inside[np.lexsort((time[inside], op[inside]))]
    kind, name, caller = (
        np.full(len(inside), x) for x in (OpKind.COMPUTE, len(trace.names) - 1, 0)
    )
    at = time[inside] + 0.5
    return BurstClock(trace).split(UnseenCalls(op[inside], kind, name, caller, at, at))[0]


def _held(events: ThreadEvents) -> Array:
    """By operation. Records begin when a second thread comes, and the first may hold it by then."""
    calls, changes = events.calls, events.details(Detail.GIL)
    every, thread = np.arange(len(calls.thread)), calls.thread[changes.op]
    before = np.searchsorted(changes.op, every) - 1
    has_before, after = (
        lookup(thread, before) == calls.thread,
        np.minimum(before + 1, len(thread) - 1),
    )
    shared_since = np.full(events.rank.max() + 1, np.inf)
    np.minimum.at(shared_since, changes.rank, calls.start[changes.op])
    from_start = (thread[after] == calls.thread) & (changes.kind[after] == 0)
    from_start &= calls.start >= shared_since[events.rank]
    held = np.where(has_before, changes.kind[before] != 0, from_start)
    return np.asarray(held & ~starts_run(calls.thread))


def _sliced(trace: Trace, interval: float) -> Trace:
    calls, piece = trace.calls, max(interval / SLICES_A_TURN, _SHORTEST_SLICE_NS)
    began = np.roll(calls.end, 1)
    op = np.flatnonzero(_held(ThreadEvents(trace)) & (calls.start - began > 1.5 * piece))
    op = op[~_keeps_others_waiting(trace, began[op], calls.start[op], trace.op_rank[op], interval)]
    length = calls.start[op] - began[op]
    cuts = np.rint(length / piece).astype(int) - 1
    number = ranges(np.ones_like(cuts), cuts)
    time = np.repeat(began[op], cuts) + np.rint(number * np.repeat(length / (cuts + 1), cuts))
    return _cut(trace, np.repeat(calls.thread[op], cuts), time)


def _keeps_others_waiting(
    trace: Trace, since: Array, until: Array, rank: Array, interval: float
) -> Array:
    """By hold: whether a thread that was waiting for it in vain got the lock only after its end."""
    calls, waits = trace.calls, _named(trace, _WAIT)
    if not len(waits):
        return np.zeros(len(since), bool)
    ends = trace.op_rank[waits] + 1j * calls.end[waits]
    waits = waits[np.argsort(ends)]
    heir = waits[np.searchsorted(np.sort(ends), rank + 1j * until).clip(max=len(waits) - 1)]
    waited = until - np.maximum(calls.start[heir], since)
    follows = (trace.op_rank[heir] == rank) & (calls.end[heir] >= until)
    return np.asarray(follows & (waited > _LONGEST_TURN * interval))


def _nearest_functions(trace: Trace, op: Array) -> Array:
    """The address in the sample that is nearest to the middle of each burst, or 0."""
    calls, samples = trace.calls, trace.samples
    if not len(samples):
        return np.zeros(len(op), np.int64)
    at = samples["time"] - samples["weight"] / 2 * is_timed(samples)
    middle, thread = calls.start[op] - calls.work[op] / 2, calls.thread[trace.sample_op]
    order = np.lexsort((at, thread))
    later = np.searchsorted((thread + 1j * at)[order], calls.thread[op] + 1j * middle)
    both = order[np.clip([later - 1, later], 0, len(order) - 1)]
    distance = np.where(thread[both] == calls.thread[op], np.abs(at[both] - middle), np.inf)
    nearest = np.where(distance[0] <= distance[1], *both)
    return np.where(np.isfinite(distance.min(axis=0)), samples["address"][nearest], 0)
