"""Putting calls that the probe did not see into the bursts of a trace."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simspt.capture.trace import Calls, Trace, is_timed
from simspt.support.arrays import Array, lookup, starts_run


class UnseenCalls(NamedTuple):
    """Sorted by `op`, whose burst each lies in, and then by time."""

    op: Array
    kind: Array
    name: Array
    caller: Array
    start: Array
    end: Array


class BurstClock:
    """Converts between times and amounts of a burst's work, which leave the probe's cost out."""

    def __init__(self, trace: Trace) -> None:
        calls, samples = trace.calls, trace.samples
        self.trace = trace
        self.began = trace.burst_start
        # A thread's first burst is known only by its work, which leaves the samples' cost out.
        is_first = starts_run(calls.thread)[trace.sample_op]
        cost = (samples["late"] + samples["handling"])[is_first]
        np.subtract.at(self.began, trace.sample_op[is_first], cost.astype(float))
        # The stretch of time that each sample fills.
        self.since = samples["time"] - samples["late"] - samples["weight"] * is_timed(samples)
        self.until = samples["time"] + samples["handling"]
        # All bursts are laid end to end, once by their times and once by their work.
        self._gaps = np.append(0, np.cumsum(calls.start - self.began))
        self._works = np.append(0, np.cumsum(calls.work))
        placed = ~np.isnan(trace.sample_at)
        op, at = trace.sample_op[placed], trace.sample_at[placed]
        gaps = self._laid(op, ((self.since + self.until) / 2)[placed])
        works = self._works[op] + np.clip(at, 0, calls.work[op])
        self._knots = np.sort(np.append(self._gaps, gaps)), np.sort(np.append(self._works, works))

    def _laid(self, op: Array, time: Array) -> Array:
        since = np.clip(time, self.began[op], self.trace.calls.start[op]) - self.began[op]
        return np.asarray(self._gaps[op] + since)

    def time(self, op: Array, work: Array) -> Array:
        since = np.interp(self._works[op] + work, *self._knots[::-1]) - self._gaps[op]
        time = np.rint(self.began[op] + since)
        return np.asarray(np.clip(time, self.began[op], self.trace.calls.start[op]))

    def work(self, op: Array, time: Array) -> Array:
        done = np.interp(self._laid(op, time), *self._knots) - self._works[op]
        return np.asarray(np.clip(done, 0, self.trace.calls.work[op]))

    def samples_between(self, thread: int, start: float, end: float) -> Array:
        ops = np.searchsorted(self.trace.calls.thread, [thread, thread + 1])
        first, last = np.searchsorted(self.trace.sample_op, ops)
        return np.arange(*first + np.searchsorted(self.until[first:last], [start, end]))

    def split(self, new: UnseenCalls) -> tuple[Trace, Array, Array]:
        """The trace with `new` in place of the work that they cover, its old ops, and the new."""
        trace, count = self.trace, len(self.trace.calls.work)
        added = new.op + np.arange(len(new.op))
        moved = np.arange(count) + np.searchsorted(new.op, np.arange(count), "right")
        given = {**new._asdict(), "thread": trace.calls.thread[new.op], "visits": 1}
        columns = vars(trace.calls).items()
        calls = Calls(**{key: np.insert(old, new.op, given.get(key, 0)) for key, old in columns})
        skipped = np.zeros(len(calls.work))  # What came before each part, in its burst.
        skipped[added + 1] = self.work(new.op, new.end)
        calls.work[added] = self.work(new.op, new.start)
        calls.work = np.maximum(calls.work - skipped, 0)

        op = trace.sample_op
        earlier = np.searchsorted(
            self._laid(new.op, new.start), self._laid(op, (self.since + self.until) / 2)
        )
        part = op + np.clip(earlier, lookup(moved, op - 1) + 1 - op, moved[op] - op)
        at = trace.sample_at - skipped[part]
        detail_op = moved[trace.detail_op]
        parts = replace(trace, calls=calls, detail_op=detail_op, sample_op=part, sample_at=at)
        return parts, moved, added
