"""Making spins that are too short for the samples agree with each other.

Each sample stands for the time around it. Where threads take turns faster than they are sampled,
that has them all spinning at once, which cannot be, and then all working.
"""

from collections import Counter, defaultdict
from enum import IntEnum

import numpy as np

from simspt.capture.cores import off_core
from simspt.capture.trace import Trace, is_timed
from simspt.graph.tables import OpKind
from simspt.support.arrays import NONE, Array, group_ids, starts_run

_FEWEST_SPINS = 3
_BLURRED_PERIODS = 3  # A spin or a gap that is shorter may be several.


class _State(IntEnum):
    AWAKE = 0  # Neither asleep nor in a call between threads.
    OPEN = 1  # A burst with such spins has begun, and not ended.
    SAMPLED = 2  # In a spin, by the samples.
    OFF_CORE = 3


def are_blurred(trace: Trace, op: Array, start: Array, end: Array) -> Array:
    """By spin, in order: whether its burst has several that mostly last, or lie, a few samples."""
    gap = np.where(starts_run(op), np.inf, start - np.roll(end, 1))
    weights = trace.samples["weight"][~is_timed(trace.samples)]
    period = np.median(weights) if len(weights) else 0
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
    thread, found = trace.calls.thread, []
    for each in np.unique(group[thread[op]]).tolist():
        own, ops = group[thread[op]] == each, np.flatnonzero(group[thread] == each)
        found += _swept(_changes(trace, ops, op[own], start[own], end[own]))
    return np.array(sorted(found), float).reshape(-1, 3)


def _changes(trace: Trace, ops: Array, op: Array, start: Array, end: Array) -> Array:
    """Rows of a time, a state, the burst that enters or leaves it then, and 1 or -1 for that."""
    calls, bursts, spells = trace.calls, np.unique(op), off_core(trace)
    began = np.where(starts_run(calls.thread), calls.start - calls.work, np.roll(calls.end, 1))
    stops = np.where(calls.kind == OpKind.SYNC, calls.start, calls.end)
    sleeps = trace.samples[is_timed(trace.samples) & np.isin(trace.sample_op, ops)]
    spell_op = np.searchsorted(calls.thread + 1j * calls.start, spells.thread + 1j * spells.until)
    spans = (
        (_State.AWAKE, NONE, began[ops], stops[ops]),
        (_State.AWAKE, NONE, sleeps["time"], sleeps["time"] - sleeps["weight"]),
        (_State.OPEN, bursts, began[bursts], calls.start[bursts]),
        (_State.SAMPLED, op, start, end),
        (_State.OFF_CORE, spell_op, spells.since, spells.until),
    )
    rows = np.concatenate(
        [
            np.column_stack(np.broadcast_arrays(time, state, burst, step))
            for state, burst, since, until in spans
            for time, step in ((since, 1), (until, -1))
        ]
    )
    return rows[np.argsort(rows[:, 0], kind="stable")]


def _swept(changes: Array) -> list[list[float]]:
    states: defaultdict[float, Counter[float]] = defaultdict(Counter)
    owed: defaultdict[float, float] = defaultdict(float)
    spins: defaultdict[float, list[list[float]]] = defaultdict(list)
    lengths = np.diff(changes[:, 0], append=changes[-1, 0]).tolist()
    for (now, state, burst, step), length in zip(changes.tolist(), lengths, strict=True):
        states[state][burst] += int(step)
        if not states[state][burst]:
            del states[state][burst]
        if not length:
            continue
        sampled, off = states[_State.SAMPLED].keys(), states[_State.OFF_CORE].keys()
        working = states[_State.AWAKE][NONE] - len(sampled)
        spinning = dict.fromkeys(sampled, length)
        # A thread without a core cannot notice that its wait is over.
        if working <= 0 and len(sampled) > 1 and off.isdisjoint(sampled):
            least = min(sampled, key=owed.__getitem__)
            owed[least] += spinning.pop(least)
        debtors = [each for each in states[_State.OPEN].keys() - sampled - off if owed[each]]
        for each in sorted(debtors, key=lambda each: -owed[each])[: max(working - 1, 0)]:
            spinning[each] = min(length, owed[each])
            owed[each] -= spinning[each]
        for each, spun in spinning.items():
            if spins[each] and spins[each][-1][2] >= now:
                spins[each][-1][2] = round(now + spun)
            else:
                spins[each].append([each, now, round(now + spun)])
    return [row for rows in spins.values() for row in rows if row[1] < row[2]]
