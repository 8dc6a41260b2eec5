"""Making spins that are too short for the samples agree with each other.

Each sample stands for the time around it. Where threads take turns faster than they are sampled,
that has them all spinning at once, which cannot be, and then all working.
"""

from collections import defaultdict

import numpy as np

from simspt.capture.trace import Trace, is_timed
from simspt.graph.tables import OpKind
from simspt.support.arrays import NONE, Array, group_ids, starts_run

_FEWEST_SPINS = 3
_BLURRED_PERIODS = 3  # A spin or a gap that is shorter may be several.


def are_blurred(trace: Trace, op: Array, start: Array, end: Array) -> Array:
    """By spin, in order: whether its burst has several that mostly last, or lie, a few samples."""
    gap = np.where(starts_run(op), np.inf, start - np.roll(end, 1))
    period = np.median(trace.samples["weight"]) if len(op) else 0
    is_short = np.minimum(end - start, gap) < _BLURRED_PERIODS * period
    burst, _ = group_ids(op)
    count = np.bincount(burst)
    blurred = (count >= _FEWEST_SPINS) & (2 * np.bincount(burst, is_short) > count)
    return np.asarray(blurred[burst])


def postponed(trace: Trace, group: Array, op: Array, start: Array, end: Array) -> Array:
    """Rows of operation, start and end: the same spins, with some thread of each group running.

    One that would leave its `group` idle works on, and spins later in its burst, when another
    works. So each burst keeps its share of spinning.
    """
    calls, found = trace.calls, []
    for each in np.unique(group[calls.thread[op]]).tolist():
        own, ops = group[calls.thread[op]] == each, np.flatnonzero(group[calls.thread] == each)
        found += _swept(trace, ops, op[own], start[own], end[own])
    return np.array(sorted(found), float).reshape(-1, 3)


def _swept(trace: Trace, ops: Array, op: Array, start: Array, end: Array) -> list[list[float]]:
    calls = trace.calls
    began = np.where(starts_run(calls.thread), calls.start - calls.work, np.roll(calls.end, 1))[ops]
    stops = np.where(calls.kind[ops] == OpKind.SYNC, calls.start[ops], calls.end[ops])
    sleeps = trace.samples[is_timed(trace.samples) & np.isin(trace.sample_op, ops)]
    began = np.append(began, sleeps["time"])
    stops = np.append(stops, sleeps["time"] - sleeps["weight"])
    bursts = np.unique(op)
    closes = calls.start[bursts]
    # Each event changes how many threads run, or opens or closes a spin, or ends a burst.
    time = np.concatenate([began, stops, start, end, closes])
    change = np.repeat([1, -1, -1, 1, 0], [len(began), len(stops), len(op), len(op), len(bursts)])
    burst = np.concatenate([np.full(2 * len(began), NONE), op, op, bursts])
    order = np.argsort(time, kind="stable")
    lengths, running = np.diff(time[order], append=time.max()), np.cumsum(change[order])
    columns = (time[order], lengths, running, change[order], burst[order])

    sampled: set[int] = set()
    owed: defaultdict[int, float] = defaultdict(float)
    spins: defaultdict[int, list[list[float]]] = defaultdict(list)
    for now, length, others, step, which in zip(*(c.tolist() for c in columns), strict=True):
        if which != NONE and step < 0:
            sampled.add(which)
        elif which != NONE:
            sampled.discard(which)
            if not step:
                owed.pop(which, None)
        if length <= 0:
            continue
        spinning = dict.fromkeys(sampled, length)
        if not others and len(sampled) > 1:
            least = min(sampled, key=owed.__getitem__)
            owed[least] += spinning.pop(least)
        debtors = sorted(
            (-debt, each) for each, debt in owed.items() if debt and each not in sampled
        )
        for _, each in debtors[: max(others - 1, 0)]:
            spinning[each] = min(length, owed[each])
            owed[each] -= spinning[each]
        for each, spun in spinning.items():
            if spins[each] and spins[each][-1][2] >= now:
                spins[each][-1][2] = round(now + spun)
            else:
                spins[each].append([each, now, round(now + spun)])
    return [row for rows in spins.values() for row in rows if row[1] < row[2]]
