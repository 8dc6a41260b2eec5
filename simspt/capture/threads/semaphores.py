"""A semaphore that each thread draws and then gives back is a lock with room for several."""

import numpy as np

from simspt.capture.threads.events import Act, ThreadEvents
from simspt.graph.tables import Holds, Ops
from simspt.support.arrays import group_ids, position_in_group


def take_semaphore_holds(events: ThreadEvents, ops: Ops, first_lock: int) -> Holds:
    """Their calls then no longer count as signals."""
    calls, op = events.calls, events.doing(Act.DRAW, Act.GIVE)
    op = op[~np.char.startswith(events.trace.names, "futex")[calls.name[op]]]
    semaphore, gives = events.objects(op), events.act[op] == Act.GIVE
    user, _ = group_ids(semaphore, calls.thread[op])
    order = np.argsort(user, kind="stable")
    op, semaphore, gives, user = op[order], semaphore[order], gives[order], user[order]
    out_of_turn = gives != (position_in_group(user) % 2 == 1)
    # One that a thread keeps for good has less room from then on.
    is_kept = np.bincount(user)[user] % 2 == 1
    is_lock = np.bincount(semaphore, out_of_turn | is_kept)[semaphore] == 0
    acquire, release = op[is_lock].reshape(-1, 2).T
    lock, _ = group_ids(semaphore[is_lock][::2])

    time = np.append(calls.start[release], calls.end[acquire])
    order = np.lexsort((time, np.tile(lock, 2)))
    holders = np.cumsum(np.repeat([-1, 1], len(lock))[order])
    room = np.ones(len(lock), np.int64)
    np.maximum.at(room, np.tile(lock, 2)[order], holders)
    np.maximum.at(room, lock, events.extra(acquire) + 1)
    events.change(op[is_lock], np.zeros(is_lock.sum(), np.int64))
    is_shared = room[lock] > 1
    holds = Holds(
        lock=first_lock + lock,
        acquire=acquire,
        release=release,
        site=ops.site[acquire],
        shared=is_shared,
        room=room[lock] * is_shared,
    )
    return holds.take(np.argsort(calls.end[acquire], kind="stable"))
