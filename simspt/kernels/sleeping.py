"""A lock at which threads sleep, as they do at a futex. Whoever is awake may overtake them."""

from typing import NamedTuple

import numpy as np

from simspt.kernels.dag import Locks
from simspt.kernels.jit import step
from simspt.kernels.queues import Lines, join, leave
from simspt.support.arrays import NONE, Array


class Dormitory(NamedTuple):
    woken: Array  # By lock: the hold that is about to try again, or NONE.
    released: Array  # By lock: when it last was.
    since: Array  # By hold: when it went to sleep.
    spent: Array  # By hold: on waking up, and on waking the next.

    @classmethod
    def of(cls, locks: Locks) -> "Dormitory":
        count, holds = len(locks.capacity), len(locks.lock)
        woken = np.full(count, NONE, np.int32)
        return cls(woken, np.zeros(count), np.zeros(holds), np.zeros((holds, 2)))


@step
def take_or_sleep(
    beds: Dormitory, lines: Lines, room: Array, locks: Locks, row: int, now: float
) -> float:
    """Since when the lock that `row` takes has been free for it, or infinity if it sleeps."""
    lock, since = locks.lock[row], now
    if beds.woken[lock] == row:
        beds.woken[lock], since = NONE, beds.released[lock]
    if room[lock] < locks.amount[row]:
        beds.since[row] = now
        join(lines, lock, row)
        return np.inf
    room[lock] -= locks.amount[row]
    beds.spent[row, 0] = now - since
    return since


@step
def wake_next(
    beds: Dormitory, lines: Lines, room: Array, locks: Locks, row: int, now: float
) -> float:
    """At the release of `row`: when the hold that it wakes tries again, or infinity."""
    lock = locks.lock[row]
    room[lock] += locks.amount[row]
    beds.released[lock], sleeper = now, lines.head[lock]
    if sleeper == NONE or beds.woken[lock] != NONE:
        return np.inf
    leave(lines, lock)
    beds.woken[lock] = sleeper
    if now - beds.since[sleeper] < locks.patience[row]:
        return now
    beds.spent[row, 1] = locks.waking[row]
    return float(now + locks.latency[row])
