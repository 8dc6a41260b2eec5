"""Making one operation of all the turns of a loop."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simspt.capture.splitting import BurstClock, UnseenCalls
from simspt.capture.trace import Trace
from simspt.capture.wait_loops.repeats import Repeat
from simspt.capture.wait_loops.signs import Cause
from simspt.graph.calls import LIKELY_WAIT_LOOP, POSSIBLE_WAIT_LOOP
from simspt.graph.draft import Pairs
from simspt.graph.tables import OpKind
from simspt.support.arrays import NONE, Array, among, ranges, starts_run


class WaitLoop(NamedTuple):
    repeat: Repeat
    op: int  # The call that stands for it, or NONE if it ends inside a burst.
    caller: int
    name: str  # Empty if that call keeps its own.
    causes: Sequence[Cause] = ()

    @property
    def keeps_work(self) -> bool:
        """For the reading in which it is no wait. A call that times out just keeps its time."""
        return self.name in (LIKELY_WAIT_LOOP, POSSIBLE_WAIT_LOOP) and not self.repeat.in_calls


def collapsed(trace: Trace, loops: Sequence[WaitLoop], links: Pairs) -> tuple[Trace, Pairs]:
    """`loops` must not overlap. Returns `links` as they are now, with those that end the loops."""
    trace = replace(trace, names=[*trace.names, *sorted({each.name for each in loops} - {""})])
    calls, clock = trace.calls, BurstClock(trace)
    causes = [(row, cause) for row, each in enumerate(loops) for cause in each.causes]
    marks = [(each.repeat.first, each.repeat.began) for each in loops]
    marks += [(each.repeat.last, each.repeat.ended) for each in loops]
    keys = calls.thread + 1j * calls.end
    for _, cause in causes:
        final = int(np.searchsorted(calls.thread, cause.thread, "right")) - 1
        during = int(np.searchsorted(keys, cause.thread + 1j * cause.time))
        marks.append((min(during, final), cause.time))
    op, time = np.array([op for op, _ in marks]), np.array([time for _, time in marks])
    time = np.clip(time, clock.began[op], calls.start[op])
    given = np.array([NONE] * len(loops) + [e.op for e in loops] + [c.op for _, c in causes])
    rows = np.flatnonzero(given == NONE)
    rows = rows[np.lexsort((time[rows], op[rows]))]
    zeros = np.zeros(len(rows), int)
    new = UnseenCalls(op[rows], zeros + OpKind.COMPUTE, zeros, zeros, time[rows], time[rows])
    trace, moved, added = clock.split(new)
    at = moved[given]
    at[rows] = added
    first, last, source = np.split(at, [len(loops), 2 * len(loops)])
    target = last[[row for row, _ in causes]]

    trace, dropped = _emptied(trace, loops, first, last)
    heir = np.cumsum(~dropped) - ~dropped
    # A thread that was itself in such a loop is known to have done something only at its end.
    source, target = (
        heir[np.append(moved[a], b)] for a, b in zip(links, (source, target), strict=True)
    )
    return trace.without(dropped), (source, target)


def _emptied(
    trace: Trace, loops: Sequence[WaitLoop], first: Array, last: Array
) -> tuple[Trace, Array]:
    """With each loop's time in its last operation. Also which operations are to go."""
    calls, count = trace.calls, len(trace.calls.kind)
    keeps = np.array([each.keeps_work for each in loops])
    inner = ranges(first + 1, last - first - 1)
    for_gil = (np.array(trace.names) == "take_gil")[calls.name] & ~among(count, inner, last)
    waits = np.flatnonzero(for_gil & ~np.roll(starts_run(calls.thread), -1))
    for row in np.flatnonzero([each.repeat.computes and len(waits) for each in loops]):
        _charge_for_gil(trace, waits, first[row], last[row])
    waiting = among(count, ranges(first[~keeps] + 1, (last - first)[~keeps]))
    calls.work[inner] += (calls.end - calls.start)[inner]
    calls.work[waiting] = 0
    calls.start[last[~keeps]] = calls.end[first[~keeps]]
    for op, each in zip(last, loops, strict=True):
        if each.name:
            calls.kind[op], calls.visits[op] = OpKind.SYNC, 1
            calls.name[op], calls.caller[op] = trace.names.index(each.name), each.caller
        else:
            calls.visits[op] = max(calls.visits[op], 2)  # It stands for polls that failed, too.
    return trace.with_samples(~waiting[trace.sample_op]), among(count, inner, first[~keeps])


def _charge_for_gil(trace: Trace, waits: Array, first: int, last: int) -> None:
    """A busy loop takes turns at Python's global lock for as long as the others compute.

    So the time for which it kept them waiting becomes part of their work.
    """
    calls, rank = trace.calls, trace.op_rank
    waits = waits[rank[waits] == rank[last]]
    times = np.column_stack([calls.end[first:last], calls.start[first + 1 : last + 1]])
    held = np.cumsum(np.column_stack([np.zeros(last - first), np.diff(times)[:, 0]]))
    lost = np.subtract(
        *(np.interp(t[waits], times.ravel(), held) for t in (calls.end, calls.start))
    )
    lost *= min(1, held[-1] / max(lost.sum(), 1))
    calls.end[waits] -= lost
    calls.work[waits + 1] += lost
    trace.sample_at += np.bincount(waits + 1, lost, len(rank))[trace.sample_op]
