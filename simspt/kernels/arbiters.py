"""The event loop's turns at locks and pools."""

from typing import NamedTuple

import numpy as np

from simspt.kernels.dag import ROW, Locks, Role, TaskDag, WorkerPools
from simspt.kernels.jit import step
from simspt.kernels.loop_state import TASK_BITS, LoopState, hear, need, start
from simspt.kernels.pools import Dealer, can_deal, come_free, next_task
from simspt.kernels.queues import Lines, join, leave, meld, push
from simspt.kernels.sleeping import Dormitory, take_or_sleep, wake_next
from simspt.kernels.switching import go_on_or_switch
from simspt.support.arrays import NONE, Array


class Arbiters(NamedTuple):
    locks: Locks
    room: Array
    lock_lines: Lines
    asker: Array  # By hold: the key of its acquire.
    asked: Array  # By hold.
    switched: Array  # By lock.
    beds: Dormitory
    pools: WorkerPools
    dealer: Dealer

    @classmethod
    def of(cls, dag: TaskDag) -> "Arbiters":
        locks, holds = dag.locks, len(dag.locks.lock)
        return cls(
            locks=locks,
            room=locks.capacity.copy(),
            lock_lines=Lines.empty(len(locks.capacity), holds),
            asker=np.empty(holds, np.int64),
            asked=np.empty(holds),
            switched=np.zeros(len(locks.capacity)),
            beds=Dormitory.of(locks),
            pools=dag.pools,
            dealer=Dealer.of(dag.pools),
        )

    def stretched(self, dag: TaskDag) -> tuple[Array, Array]:
        """The tasks that spent time on waking, and how long they lasted."""
        roles = dag.role[: dag.tasks * self.beds.spent.any()]
        waking = np.flatnonzero((roles == Role.ACQUIRE) | (roles == Role.RELEASE))
        cell = 2 * dag.needs.take(3 * waking + ROW) + (roles.take(waking) == Role.RELEASE)
        spent = self.beds.spent.take(cell)
        return waking[spent > 0], spent[spent > 0]


@step
def waking_time(state: LoopState, arbiters: Arbiters, task: int) -> float:
    """What an acquire or a release lasts beyond its cost."""
    column = state.role[task] - Role.ACQUIRE.value
    return arbiters.beds.spent[need(state, task, ROW), column]  # type: ignore[no-any-return]


@step
def arbitrate(state: LoopState, arbiters: Arbiters, key: int) -> None:
    """The turn of a task at a lock or a pool."""
    task = key & TASK_BITS
    role, row = state.role[task], need(state, task, ROW)
    if role >= Role.ENLIST:
        _deal(state, arbiters, task, row)
    else:
        if role == Role.ACQUIRE:
            arbiters.asker[row] = key
        if arbiters.locks.latency[row] > 0:
            _sleep_or_wake(state, arbiters, task, row)
        else:
            _ask_or_give_back(state, arbiters, task, row)


@step
def _ask_or_give_back(state: LoopState, arbiters: Arbiters, task: int, row: int) -> None:
    locks, lines, room, now = arbiters.locks, arbiters.lock_lines, arbiters.room, state.now[0]
    lock = locks.lock[row]
    if state.role[task] == Role.ACQUIRE:
        arbiters.asked[row] = now
        join(lines, lock, row)
    else:
        start(state, task, now)
        room[lock] += locks.amount[row]
        if locks.turn[lock] > 0:
            go_on_or_switch(lines, lock, arbiters.asked, arbiters.switched, locks.turn[lock], now)
    while lines.head[lock] != NONE and locks.amount[lines.head[lock]] <= room[lock]:
        granted = lines.head[lock]
        leave(lines, lock)
        room[lock] -= locks.amount[granted]
        start(state, arbiters.asker[granted] & TASK_BITS, now)


@step
def _sleep_or_wake(state: LoopState, arbiters: Arbiters, task: int, row: int) -> None:
    beds, locks, time = arbiters.beds, arbiters.locks, state.now[0]
    if state.role[task] == Role.RELEASE:
        awake = wake_next(beds, arbiters.lock_lines, arbiters.room, locks, row, time)
        if awake < np.inf:
            push(state.agenda, awake, arbiters.asker[beds.woken[locks.lock[row]]])
    else:
        time = take_or_sleep(beds, arbiters.lock_lines, arbiters.room, locks, row, time)
    if time < np.inf:
        start(state, task, time)


@step
def _deal(state: LoopState, arbiters: Arbiters, task: int, row: int) -> None:
    """`task` brings a job or a worker to a pool."""
    pools, dealer, now, role = arbiters.pools, arbiters.dealer, state.now[0], state.role[task]
    if role == Role.JOB:
        pool = pools.job_pool[row]
        dealer.waiting[pool] = meld(dealer.nodes, dealer.waiting[pool], row)
    else:
        worker = row if role == Role.ENLIST else dealer.worker[row]
        pool = pools.worker_pool[worker]
        come_free(dealer, pools, pool, worker)
    while can_deal(dealer, pool):
        chosen = next_task(dealer, pools, state.cost_class, pool)
        if state.role[chosen] == Role.JOB:
            start(state, chosen, now)
        else:
            hear(state, chosen, now)
    if role != Role.JOB:  # Started last, it is passed on before the job that it lets start.
        start(state, task, now)
