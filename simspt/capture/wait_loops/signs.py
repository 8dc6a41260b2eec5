"""Who ended a loop. A thread mostly sets a flag as it finishes something."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from simspt.capture.naming import Namer
from simspt.capture.trace import is_timed
from simspt.capture.wait_loops.finding import IdleCalls, families
from simspt.capture.wait_loops.repeats import Repeat
from simspt.graph.tables import OpKind
from simspt.support.arrays import NONE, Array, among, ranges, starts_run

_LASTING = 3  # Samples on either side of a change of function.
_LITTLE_WORK_NS = 300_000


class Sign(IntEnum):
    """What a thread did during the last turn of a loop, from the weakest evidence."""

    COMPUTED = 0
    CALLED = 1
    CHANGED_FUNCTION = 2
    RESTED = 3  # It ended, or began a wait that outlasted the loop.
    SAME_LOCK = 4


class Cause(NamedTuple):
    sign: Sign
    time: float
    thread: int
    op: int  # NONE inside a burst.


class Signs:
    def __init__(self, idle: IdleCalls, namer: Namer, repeats: Sequence[Repeat]) -> None:
        trace, calls, samples = idle.trace, idle.trace.calls, idle.trace.samples
        self._idle, self._calls = idle, calls
        self._period = trace.processes[0].sample_period_ns
        self._is_alone = (np.bincount(trace.thread_rank) == 1)[trace.thread_rank]
        self._family = families(trace)
        self._threads_at = {(each.place, each.thread) for each in repeats}
        looping = [each for each in repeats if each.turns > 1]
        ends = np.array([(each.thread, each.last_turn, idle.look(each)) for each in looping])
        self._loop_threads, self._last_turns, self._loop_ends = ends.reshape(-1, 3).T
        first, last = np.array([(r.first, r.last) for r in looping], int).reshape(-1, 2).T
        is_inner = among(len(calls.kind), ranges(first, last - first))
        is_call = ((calls.kind != OpKind.COMPUTE) & ~idle.for_gil & ~is_inner) | idle.ends_thread
        self._ops = np.flatnonzero(is_call)
        self._ops = self._ops[np.argsort(calls.start[self._ops], kind="stable")]
        self._entries = calls.start[self._ops]

        thread, timed = calls.thread[trace.sample_op], is_timed(samples)
        function = namer.functions(trace.op_rank[trace.sample_op], samples["address"])
        steps = range(1, _LASTING + 1)
        stays = np.all([function == np.roll(function, step - 1) for step in steps], axis=0)
        leaves = np.all([function != np.roll(function, -step) for step in steps], axis=0)
        is_last = np.roll(starts_run(thread), -1)
        changes = np.where(timed, function != np.roll(function, -1), stays & leaves) | is_last
        gap = np.clip(np.roll(samples["time"], -1) - samples["time"], 0, self._period)
        time = np.minimum(samples["time"] + gap / 2 * ~timed, calls.start[trace.sample_op])
        op = trace.sample_op  # Python code goes on after a sleep only with the global lock.
        time = np.where(idle.for_gil[op] & timed, calls.end[op] + 1, time)
        rows = np.flatnonzero(changes | ~timed)
        rows = rows[np.argsort(time[rows], kind="stable")]
        self._seen, self._thread, self._changes = time[rows], thread[rows], changes[rows]

    def causes(self, loop: Repeat, looked: float, locks: Array) -> list[Cause]:
        """The best of each thread that may have ended it, the best of all first."""
        calls, found = self._calls, list[Cause]()
        slack = self._period * (2 if loop.computes else 1)
        # A thread takes a moment from its store to its next call.
        first, end = np.searchsorted(self._entries, [loop.last_turn, looked + _LITTLE_WORK_NS])
        for op in self._ops[first:end].tolist():
            sign = Sign.RESTED if self._rests(op, looked) else Sign.CALLED
            if self._idle.lock[op] in locks and calls.start[op] <= looked:
                sign = Sign.SAME_LOCK
            found.append(Cause(sign, calls.start[op], calls.thread[op], op))
        first, end = np.searchsorted(self._seen, [loop.last_turn - slack, looked + slack])
        for row in range(first, end):
            sign = Sign.CHANGED_FUNCTION if self._changes[row] else Sign.COMPUTED
            time = self._seen[row] if sign else (loop.last_turn + looked) / 2
            found.append(Cause(sign, time, self._thread[row], NONE))
        # The end of another loop is more likely a second effect of the same store.
        woken = self._loop_threads[
            (self._loop_ends >= loop.last_turn - slack) & (self._last_turns <= looked)
        ]
        found = [
            c._replace(sign=min(c.sign, Sign.CALLED)) if c.thread in woken else c for c in found
        ]
        best = {each.thread: each for each in sorted(found) if self._may_end(loop, each.thread)}
        timely = (
            each._replace(time=looked, op=NONE) if each.time > looked else each
            for each in best.values()
        )
        return sorted(timely, reverse=True)

    def finished_during(self, loop: Repeat, looked: float) -> list[Cause]:
        """The threads that came to rest earlier, which a loop that waits for all needs too."""
        calls = self._calls
        ops = self._ops[slice(*np.searchsorted(self._entries, [loop.began, loop.last_turn]))]
        return [
            Cause(Sign.RESTED, calls.start[op], calls.thread[op], op)
            for op in ops[self._rests(ops, looked)].tolist()
            if self._may_end(loop, calls.thread[op])
        ]

    def _rests(self, op: Array, until: float) -> Array:
        return np.asarray(self._idle.ends_thread[op] | (self._calls.end[op] > until + self._period))

    def _may_end(self, loop: Repeat, thread: int) -> bool:
        """Ranks share no memory, so only one without threads is taken to await another.

        Threads in the same loop wait for the same.
        """
        trace = self._idle.trace
        is_kin = trace.thread_rank[thread] == trace.thread_rank[loop.thread]
        looks_outside = trace.processes[0].rank is None or self._is_alone[loop.thread]
        shares_memory = self._family[thread] == self._family[loop.thread]
        is_near = is_kin or (looks_outside and (shares_memory or not loop.computes))
        return is_near and (loop.place, thread) not in self._threads_at
