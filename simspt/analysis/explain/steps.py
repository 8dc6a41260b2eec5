"""An execution as each processor sees it: steps that fill its time from 0 to the end of the run."""

from typing import NamedTuple

import numpy as np

from simspt.kernels.excess import Pattern, Steps
from simspt.support.arrays import NONE, Array, lookup, offsets, starts_run


class Busy(NamedTuple):
    """What occupies the processors, sorted by lane and time. `cause` counts these rows."""

    rank: Array  # By lane.
    lane: Array
    op: Array
    begin: Array
    called: Array
    ready: Array
    end: Array
    cause: Array
    pattern: Array
    meeting: Array
    synchronises: Array


class Idle(NamedTuple):
    """Why a lane is idle before some of its busy rows: it waits for the row `cause` until then."""

    row: Array
    op: Array
    cause: Array
    until: Array
    pattern: Array


class Queueing(NamedTuple):
    """Spells of queueing, each in the call of a busy row or else in the idle time before it."""

    row: Array
    since: Array
    until: Array


def idle_rows(lane: Array, begin: Array, end: Array) -> Array:
    """The busy rows that have an idle step before them: each lane's first, and any after a gap."""
    return np.flatnonzero(starts_run(lane) | (begin > np.roll(end, 1)))


class Occupancy(NamedTuple):
    """All that steps are made from, so that the far larger timeline can be freed first."""

    busy: Busy
    idle: Idle
    queueing: Queueing
    finalizes: Array  # By operation.
    run_time: float


def fill(occupancy: Occupancy) -> Steps:
    """Add the idle steps, and one to close each lane."""
    busy, idle, queueing, finalizes, run_time = occupancy
    lanes, rows = len(busy.rank), len(busy.lane)
    bounds = offsets(busy.lane, lanes)
    is_used, last = np.diff(bounds) > 0, bounds[1:] - 1
    idle_since = np.where(starts_run(busy.lane)[idle.row], 0.0, busy.end[idle.row - 1])
    finished = np.where(is_used, busy.end[last], 0.0)
    # Where a lane's closing step and the next lane's opening one meet, the former goes first.
    places = np.append(bounds[1:], idle.row)
    step_of_row = np.arange(rows, dtype=np.int32)
    step_of_row += np.cumsum(np.bincount(places, minlength=rows + 1))[:rows].astype(np.int32)

    def merged(column: Array, closing: Array | float, waiting: Array | float) -> Array:
        added = np.append(np.broadcast_to(closing, lanes), np.broadcast_to(waiting, len(idle.row)))
        return np.insert(column, places, added)

    lane = merged(busy.lane, np.arange(lanes), busy.lane[idle.row])
    closing_op = np.where(is_used & finalizes[busy.op[last]], busy.op[last], NONE)
    cause = lookup(
        step_of_row, merged(busy.cause, last[is_used][finished[is_used].argmax()], idle.cause)
    )
    called, end = (
        merged(busy.called, finished, idle_since),
        merged(busy.end, run_time, busy.begin[idle.row]),
    )
    ready = merged(busy.ready, run_time, idle.until).clip(called, end)
    step = step_of_row[queueing.row]
    step -= queueing.until <= busy.begin[queueing.row]
    queued = np.minimum(queueing.until, end[step]) - np.maximum(queueing.since, ready[step])
    return Steps(
        first=offsets(lane, lanes),
        rank=busy.rank,
        lane=lane,
        op=merged(busy.op, closing_op, idle.op),
        is_idle=merged(np.zeros(rows, bool), True, True),
        begin=merged(busy.begin, finished, idle_since),
        called=called,
        ready=ready,
        end=end,
        cause=np.where(lane[cause] == lane, np.int32(NONE), cause),
        pattern=merged(busy.pattern, Pattern.FINISH, idle.pattern),
        meeting=merged(busy.meeting, NONE, NONE),
        synchronises=merged(busy.synchronises, False, idle.pattern == Pattern.THREAD),
        queued_step=step[queued > 0],
        queued_time=queued[queued > 0],
    )
