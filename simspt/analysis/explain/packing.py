"""Fitting tasks, and threads that come and go, onto as few processors as they need."""

import heapq
from typing import NamedTuple

import numpy as np

from simspt.analysis.explain.steps import Busy
from simspt.kernels.excess import Pattern
from simspt.support.arrays import Array, group_ids, lookup, starts_run

# A thread may start just before its creator begins to wait: by this share of that wait.
_HANDOVER = 0.01


class Seating(NamedTuple):
    busy: Busy
    row: Array  # By operation.
    resumes: Array  # The operations after a join, which find a processor anew.


def seat_threads(busy: Busy) -> Seating | None:
    """A thread needs a processor only while it exists and does not wait for another to end.

    `busy` has a lane for each thread and a row for each operation. None if every thread needs a
    processor of its own.
    """
    if starts_run(busy.rank).all():
        return None
    opens = starts_run(busy.lane)
    awaits_an_end = lookup(np.roll(opens, -1), busy.cause, False) & (busy.ready > busy.called)
    joins = np.flatnonzero(awaits_an_end & (busy.pattern == Pattern.THREAD))
    end = busy.end.copy()
    resumes = joins[~np.roll(opens, -1)[joins]] + 1
    opens[resumes], end[joins] = True, busy.called[joins]
    needed_until = end.copy()
    needed_until[joins] -= _HANDOVER * (busy.ready - busy.called)[joins]

    spell, first = np.cumsum(opens) - 1, np.flatnonzero(opens)
    start, rank = busy.begin[first], busy.rank[busy.lane[first]]
    stop = np.maximum(needed_until[np.roll(opens, -1)], start)
    lane, example = group_ids(rank, _lowest_seats(rank, start, stop))
    if len(example) >= len(busy.rank) or len(np.unique(rank)) < len(np.unique(busy.rank)):
        return None

    in_turn = np.lexsort((stop, start, lane))
    vacated = np.full(len(first), np.inf)
    vacated[in_turn[:-1]] = np.where(np.diff(lane[in_turn]) == 0, start[in_turn[1:]], np.inf)
    end = np.minimum(end, vacated[spell])
    order = np.argsort(np.argsort(in_turn)[spell], kind="stable")
    row = np.argsort(order).astype(np.int32)
    begin, called, ready = (np.minimum(t, end) for t in (busy.begin, busy.called, busy.ready))
    seated = Busy(
        *(rank[example], lane[spell[order]].astype(np.int32), busy.op[order]),
        *(begin[order], called[order], ready[order], end[order]),
        lookup(row, busy.cause[order]),
        *(busy.pattern[order], busy.meeting[order], busy.synchronises[order]),
    )
    return Seating(seated, row, resumes)


def _lowest_seats(rank: Array, start: Array, end: Array) -> Array:
    """Each takes its rank's first free seat, so that rounds of threads sit alike."""
    order, seat = np.lexsort((end > start, start, rank)), np.zeros(len(rank), np.int32)
    for own in np.split(order, np.flatnonzero(np.diff(rank[order])) + 1):
        free: list[int] = []
        taken: list[tuple[float, int]] = []
        for spell in own:
            while taken and taken[0][0] <= start[spell]:
                heapq.heappush(free, heapq.heappop(taken)[1])
            seat[spell] = heapq.heappop(free) if free else len(taken)
            heapq.heappush(taken, (end[spell], int(seat[spell])))
    return seat


def pack(start: Array, end: Array, follows: Array) -> Array:
    """The fewest workers that can run these tasks. Each follows its predecessor where it can."""
    worker: list[int] = []
    free_at: list[float] = []
    queue: list[tuple[float, int]] = []
    for begins, ends, ahead in zip(start.tolist(), end.tolist(), follows.tolist(), strict=True):
        while queue and queue[0][0] != free_at[queue[0][1]]:
            heapq.heappop(queue)
        if 0 <= ahead < len(worker) and free_at[worker[ahead]] <= begins:
            chosen = worker[ahead]
        elif queue and queue[0][0] <= begins:
            chosen = queue[0][1]
        else:
            chosen = len(free_at)
            free_at.append(ends)
        worker.append(chosen)
        free_at[chosen] = ends
        heapq.heappush(queue, (ends, chosen))
    return np.array(worker, np.int32)
