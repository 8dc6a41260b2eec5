"""The compiled part of the Paraver reader: lines become rows of integers."""

import numpy as np

from simspt.kernels.jit import hot_kernel, step
from simspt.support.arrays import Array

STATE, EVENT, MESSAGE, GLOBAL_OP, TEXT = range(1, 6)
MALFORMED, NO_SUCH_THREAD, BAD_TIME = range(1, 4)

# Rows, by their first column:
#   STATE      thread, begin, end, state
#   EVENT      thread, time, channel, value        one for each pair of a type that is kept
#   MESSAGE    thread, logical, physical, size     the sender; the next row has the receiver and tag
#   GLOBAL_OP  thread, time, communicator, sent    the next row has the size received instead
#   TEXT       offset of the line, its number
ROW_WIDTH = 5

# A hash table of event types. Types that find it crowded share the last row.
TYPE, CHANNEL, SEEN = range(3)
TYPE_SLOTS = 2**14
_PROBES = 32

_NEWLINE, _COLON, _MINUS, _ZERO, _NINE, _HASH, _C, _I, _SPACE = b"\n:-09#ci "


@step
def _byte(text: Array, at: int) -> int:
    """An unsigned index spares the test for a negative one."""
    return int(text[np.uint64(at)])


@step
def _type_slot(types: Array, event_type: int) -> int:
    for probe in range(_PROBES):
        slot = (event_type + probe * probe) & (TYPE_SLOTS - 1)
        if types[slot, TYPE] == event_type or types[slot, TYPE] == -1:
            types[slot, TYPE] = event_type
            return slot
    return TYPE_SLOTS


@step
def _thread(fields: Array, at: int, first_task: Array, first_thread: Array) -> int:
    """The index of the thread that three fields name, or -1."""
    application, task, thread = fields[at], fields[at + 1], fields[at + 2]
    if not 0 < application < len(first_task):
        return -1
    if not 0 < task <= first_task[application] - first_task[application - 1]:
        return -1
    task += first_task[application - 1]
    if not 0 < thread <= first_thread[task] - first_thread[task - 1]:
        return -1
    return int(first_thread[task - 1] + thread - 1)


@hot_kernel
def scan(
    text: Array,
    first_task: Array,
    first_thread: Array,
    latest: int,
    types: Array,
    fields: Array,
    rows: Array,
) -> tuple[int, int, int]:
    """Fill `rows`. Returns their count, the first fault or 0, and the lines before that fault."""
    at = row = line = 0
    while at < len(text):
        byte = _byte(text, at)
        if byte == _HASH or byte == _C or byte == _I:  # noqa: SIM109
            rows[row, 0], rows[row, 1], rows[row, 2] = TEXT, at, line
            row += 1
            while _byte(text, at) != _NEWLINE:
                at += 1
        count, more = 0, byte > _SPACE and _byte(text, at) != _NEWLINE
        while more:
            negative = _byte(text, at) == _MINUS
            at += negative
            first, value = at, 0
            while _ZERO <= _byte(text, at) <= _NINE:
                value, at = value * 10 + (_byte(text, at) - _ZERO), at + 1
            # Counters and addresses fill 64 bits; wrapping keeps them distinct.
            if not 0 < at - first <= 20:
                return row, MALFORMED, line
            fields[count], count = -value if negative else value, count + 1
            more = _byte(text, at) == _COLON
            at += more
        while _byte(text, at) != _NEWLINE:
            if _byte(text, at) > _SPACE or _byte(text, at) == 0:
                return row, MALFORMED, line
            at += 1
        at += 1
        if count:
            kind, time = fields[0], fields[5]
            if not (
                (kind == STATE and count == 8)
                or (kind == EVENT and count >= 6 and count % 2 == 0)
                or (kind == MESSAGE and count == 15 and fields[13] >= 0)
                or (kind == GLOBAL_OP and count >= 10)
            ):
                return row, MALFORMED, line
            thread = _thread(fields, 2, first_task, first_thread)
            peer = _thread(fields, 8, first_task, first_thread) if kind == MESSAGE else thread
            if thread < 0 or peer < 0:
                return row, NO_SUCH_THREAD, line
            if kind == MESSAGE:
                if min(time, fields[6], fields[11], fields[12]) < 0:
                    return row, BAD_TIME, line
            elif not 0 <= time <= latest or (kind == STATE and fields[6] < time):
                return row, BAD_TIME, line
            row = _store(fields, count, thread, peer, types, rows, row)
        line += 1
    return row, 0, line


@step
def _store(
    fields: Array, count: int, thread: int, peer: int, types: Array, rows: Array, row: int
) -> int:
    kind, time = fields[0], fields[5]
    if kind == EVENT:
        for pair in range(6, count, 2):
            slot = _type_slot(types, fields[pair])
            types[slot, SEEN] += 1
            if types[slot, CHANNEL] >= 0:
                rows[row, 0], rows[row, 1], rows[row, 2] = kind, thread, time
                rows[row, 3], rows[row, 4] = types[slot, CHANNEL], fields[pair + 1]
                row += 1
        return row
    rows[row, 0], rows[row, 1], rows[row, 2] = kind, thread, time
    rows[row, 3], rows[row, 4] = fields[6], fields[13 if kind == MESSAGE else 7]
    if kind == STATE:
        return row + 1
    rows[row + 1, 0], rows[row + 1, 1] = kind, peer
    rows[row + 1, 2], rows[row + 1, 3] = fields[11], fields[12]
    rows[row + 1, 4] = fields[14 if kind == MESSAGE else 8]
    return row + 2


@step
def _precedes(moment: float, time: float, strictly: bool) -> bool:
    return moment < time or (moment == time and not strictly)


@hot_kernel
def bisect_moments(
    bounds: Array,
    moments: Array,
    hint: Array,
    thread: Array,
    time: Array,
    after: bool,
    found: Array,
) -> None:
    """Most answers lie just past the thread's previous one, which `hint` keeps."""
    for query in range(len(thread)):
        own, now = thread[query], time[query]
        if own + 1 >= len(bounds):
            continue
        low, high, near = bounds[own], bounds[own + 1], hint[own]
        if near > low and _precedes(moments[near - 1], now, after):
            low = near
        if near + 4 < high and not _precedes(moments[near + 4], now, after):
            high = near + 4
        while low < high:
            middle = (low + high) // 2
            if _precedes(moments[middle], now, after):
                low = middle + 1
            else:
                high = middle
        hint[own], answer = low, low - (not after)
        if bounds[own] <= answer < bounds[own + 1]:
            found[query] = answer
