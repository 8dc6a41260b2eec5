"""Extrae's newer OpenMP events, 60000 to 60019, restated as the older ones.

The numbers are those of `new_openmp_events.h` in Extrae 4.1 to 5.1. Types that are not kept here
repeat what the kept ones and the states say, or give lines and ids.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from simspt.formats.nesting import latest_marked
from simspt.formats.paraver import vocabulary as words
from simspt.formats.paraver.calls import in_order
from simspt.formats.paraver.records import Events, Records
from simspt.formats.paraver.vocabulary import CHANNEL_OF, NEWER_OPENMP, Labels, Type
from simspt.support.arrays import Array, group_ids, lookup

_PARALLEL, _SYNC, _LOCK, _LOCK_ADDRESS, _ORDERED, _TASKGROUP = 60002, *range(60004, 60009)
# Values of _SYNC.
_BARRIER, _JOIN_WAIT, _JOIN_NOWAIT, _ATOMIC, _TASKWAIT = 26, 27, 28, 29, 34
# The first value of each of these types' three. Before Extrae 4.2.10 they were lower by one.
_FIRST_PHASE = {_LOCK: 38, _ORDERED: 41, _TASKGROUP: 44}
_OUTLINED_TO_TASK = 6  # From the type of an outlined function to that of an executed task.


def with_older_events(records: Records, labels: Labels) -> tuple[Records, Labels]:
    is_newer = records.events.channel >= CHANNEL_OF[NEWER_OPENMP[0]]
    if not is_newer.any():
        return records, labels
    rows = np.flatnonzero(is_newer)
    rows = rows[in_order(records.events.thread[rows], records.events.time[rows])]
    newer = records.events.take(rows)
    kind = newer.channel.astype(int) - CHANNEL_OF[NEWER_OPENMP[0]] + NEWER_OPENMP[0]
    # A program may use the same numbers for events of its own.
    own = [n for n in NEWER_OPENMP if "OpenMP" not in labels.types.get(n, "OpenMP")]
    usable = np.where(np.isin(kind, own), 0, kind)
    outlined = _outlined_type(usable, labels)
    functions = {outlined: Type.PARALLEL_FUNCTION, outlined + _OUTLINED_TO_TASK: Type.TASK_FUNCTION}

    channel, value = records.events.channel.copy(), records.events.value.copy()
    for chosen, older, values in _restated(newer, usable, functions):
        channel[rows[chosen]] = CHANNEL_OF[older]
        value[rows[chosen]] = np.broadcast_to(values, len(rows))[chosen]
    kept = channel < CHANNEL_OF[NEWER_OPENMP[0]]
    events = replace(records.events, channel=channel, value=value).take(kept)
    unread = Counter(kind[~np.isin(kind, kind[kept[rows]])].tolist())
    names = {
        (functions[t].value, v): name for (t, v), name in labels.values.items() if t in functions
    }
    return (
        replace(records, events=events, other_types={**records.other_types, **unread}),
        replace(labels, values={**names, **labels.values}),
    )


def _outlined_type(kind: Array, labels: Labels) -> int:
    """It is 60010 in Extrae 4.1, 60011 in 4.2, and 60012 since `target` took 60010."""
    for number in (60010, 60011, 60012):
        if labels.types.get(number) == "OpenMP Outlined function":
            return number
    # The function's line always follows it as the next type, and today 60011 is never written.
    return 60012 if 60011 not in kind else 60010 if 60010 in kind else 60011


def _restated(
    events: Events, kind: Array, functions: dict[int, Type]
) -> Iterator[tuple[Array, Type, Array | int]]:
    """Which events become each older type, and with what values."""
    value, begins = events.value, events.value != 0
    for newer, older in functions.items():
        yield kind == newer, older, value
    # Odd values last from the fork to the join. Even ones only repeat the outlined function.
    is_odd = _construct(events, kind == _PARALLEL) % 2 == 1
    yield (kind == _PARALLEL) & is_odd, Type.PARALLEL, value

    construct = _construct(events, kind == _SYNC)
    sync = np.where(kind == _SYNC, construct, 0)
    yield sync == _BARRIER, Type.BARRIER, begins
    yield sync == _JOIN_WAIT, Type.LOOP_END, begins * words.WAITS_AT_LOOP_END
    yield sync == _JOIN_NOWAIT, Type.LOOP_END, begins * words.NOWAIT
    yield sync == _TASKWAIT, Type.TASKWAIT, begins

    phase = _phases(kind, value)
    status = np.array([0, words.ASKS, words.GOT, words.GIVES_BACK])[phase]
    yield kind == _ORDERED, Type.ORDERED, status
    yield (kind == _TASKGROUP) & (phase == 3), Type.TASKGROUP, words.WAITS_FOR_GROUP
    yield (kind == _TASKGROUP) & (phase == 0), Type.TASKGROUP, 0

    is_lock, is_address = kind == _LOCK, kind == _LOCK_ADDRESS
    has_returned = (status == words.GOT) | (status == 0)
    named, atomic = np.roll(is_address, -1), construct == _ATOMIC
    yield is_lock & ~named & ~atomic, Type.CRITICAL, status
    yield is_lock & named, Type.NAMED_LOCK, status
    yield is_lock & atomic, Type.ATOMIC, status
    yield is_address & np.roll(is_lock & has_returned, 1), Type.LOCK_ADDRESS, value


def _phases(kind: Array, value: Array) -> Array:
    """1, 2 or 3 for the values of locks, ordered sections and task groups; otherwise 0."""
    phase = np.zeros(len(kind), int)
    is_early = any((value[kind == t] == first - 1).any() for t, first in _FIRST_PHASE.items())
    for event_type, first in _FIRST_PHASE.items():
        for step in range(3):
            phase[(kind == event_type) & (value == first - is_early + step)] = step + 1
    return phase


def _construct(events: Events, among: Array) -> Array:
    """For each event, the value with which its thread's innermost open construct began, or 0.

    The events `among` a mask nest: any value begins a construct, and 0 ends the innermost.
    """
    begins, ends = among & (events.value != 0), among & (events.value == 0)
    depth = np.cumsum(begins.astype(int) - ends) + ends
    level = group_ids(events.thread, depth)[0]
    return lookup(events.value, latest_marked(begins, level, np.argsort(level, kind="stable")), 0)
