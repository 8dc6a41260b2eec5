"""The waits that a clock ended. probe/deadlines.h defines the records: change the two together."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from simspt.capture.threads.events import ThreadEvents
from simspt.capture.trace import Trace, search_by_thread
from simspt.support.arrays import NONE, Array, group_ids, lookup

SET, _DUE, _READS = 90, 91, 92


class TimerKind(IntEnum):
    RELATIVE = 0
    POLL = 1
    ABSOLUTE = 2
    OF_LOOP = 3  # The thread goes on after it has set one.
    PERIODIC = 4  # Likewise.


class Timers(NamedTuple):
    """Those that ran out, by thread and in the order in which they did."""

    thread: Array
    kind: Array
    caller: Array
    series: Array  # Equal where one thread or task set them at one place.
    is_endless: Array  # The last of its series was cancelled.
    setter: Array  # A thread.
    set_at: Array
    asked: Array  # From then until it was due.
    since: Array  # The thread's wait for it.
    until: Array

    def take(self, rows: Array) -> "Timers":
        return Timers(*(column[rows] for column in self))


def read_timers(trace: Trace) -> Timers:
    events, shift = ThreadEvents(trace), trace.thread_shift
    both = events.details(SET, _DUE)  # type: ignore[arg-type]
    thread, is_set = trace.calls.thread[both.op], both.type == SET
    time = both.third + shift[thread]  # When it was set, or when the wait ended.
    timer, _ = group_ids(both.rank, both.key)
    order = np.lexsort((~is_set, time, timer))
    latest = np.maximum.accumulate(np.where(is_set[order], np.arange(len(order)), NONE))
    its_set, ticks = np.empty_like(order), np.empty_like(order)
    its_set[order] = lookup(order, latest)
    so_far = np.cumsum((both.fourth * ~is_set)[order])
    ticks[order] = so_far - lookup(so_far, latest, 0)
    due = np.flatnonzero(~is_set & (lookup(timer, its_set) == timer))
    row = its_set[due]

    series, _ = group_ids(np.where(is_set, thread, NONE), both.second * is_set, both.fifth * is_set)
    last_set, last_due = np.full((2, len(series)), NONE)
    np.maximum.at(last_set, series[is_set], np.flatnonzero(is_set))
    np.maximum.at(last_due, series[row], row)
    interval = both.fifth[row] * (both.kind[row] == TimerKind.PERIODIC)
    return Timers(
        thread=thread[due],
        kind=both.kind[row],
        caller=both.second[row],
        series=series[row],
        is_endless=(last_set > last_due)[series[row]],
        setter=thread[row],
        set_at=time[row].astype(float),
        asked=(both.fourth[row] + (ticks[due] - 1) * interval).astype(float),
        since=(both.second[due] + shift[thread[due]]).astype(float),
        until=time[due].astype(float),
    )


class ClockReads:
    """When each thread asked the time. Only the last few before each timer are known."""

    def __init__(self, trace: Trace) -> None:
        found = ThreadEvents(trace).details(_READS)  # type: ignore[arg-type]
        time = np.column_stack(found[-5:]).ravel()
        thread = trace.calls.thread[found.op].repeat(5)[time != 0]
        time = time[time != 0] + trace.thread_shift[thread]
        order = np.lexsort((time, thread))
        self._thread, self._time = thread[order], time[order].astype(float)

    def before(self, thread: Array, time: Array, count: int) -> Array:
        """For each, a row of that many, the latest first. NaN where there are no more."""
        end = search_by_thread(self._thread, self._time, thread, time + 1, "right")
        row = end[:, None] - 1 - np.arange(count)
        is_own = lookup(self._thread, row.ravel()).reshape(row.shape) == thread[:, None]
        return np.where(is_own, lookup(self._time, row.ravel(), np.nan).reshape(row.shape), np.nan)
