"""Pools of workers: the lowest waiting job goes to the worker that has been free longest."""

from typing import NamedTuple

import numpy as np

from simspt.kernels.dag import WorkerPools
from simspt.kernels.jit import step
from simspt.kernels.queues import LEFT, RIGHT, Lines, join, leave, meld
from simspt.support.arrays import NONE, Array


class Dealer(NamedTuple):
    free: Lines
    asking: Lines  # By pool: workers that wait for its master.
    is_noticed: Array  # By worker: its request has been there for one poll.
    master_is_busy: Array  # By pool.
    waiting: Array  # By pool: the root of a heap of `nodes`, whose tickets are the jobs' rows.
    nodes: Array
    undealt: Array  # By pool.
    worker: Array  # By job.
    workers_differ: bool

    @classmethod
    def of(cls, pools: WorkerPools) -> "Dealer":
        workers, jobs = len(pools.worker_pool), len(pools.job_pool)
        return cls(
            free=Lines.empty(pools.pools, workers),
            asking=Lines.empty(pools.pools, workers),
            is_noticed=np.zeros(workers, bool),
            master_is_busy=np.bincount(pools.worker_pool, pools.polls, pools.pools) > 0,
            waiting=np.full(pools.pools, NONE),
            nodes=np.column_stack([np.arange(jobs), *np.full((2, jobs), NONE)]),
            undealt=np.bincount(pools.job_pool, minlength=pools.pools),
            worker=np.full(jobs, NONE, np.int32),
            workers_differ=bool(len(pools.shift)),
        )


@step
def come_free(dealer: Dealer, pools: WorkerPools, pool: int, worker: int) -> None:
    """A master first answers the requests that it sees."""
    polls, asking = pools.polls[worker], dealer.asking
    if not polls:
        if dealer.master_is_busy[pool]:
            dealer.is_noticed[worker] = False
            join(asking, pool, worker)
        else:
            join(dealer.free, pool, worker)
        return
    dealer.master_is_busy[pool] = False
    _answer(dealer, pool, polls)
    join(dealer.free, pool, worker)
    asker = asking.head[pool]
    while asker != NONE:
        dealer.is_noticed[asker] = True
        asker = asking.behind[asker]


@step
def _answer(dealer: Dealer, pool: int, polls: int) -> None:
    asker = dealer.asking.head[pool]
    while asker != NONE and (polls == 1 or dealer.is_noticed[asker]):
        leave(dealer.asking, pool)
        join(dealer.free, pool, asker)
        asker = dealer.asking.head[pool]


@step
def can_deal(dealer: Dealer, pool: int) -> bool:
    has_answer = (dealer.waiting[pool] != NONE) | (dealer.undealt[pool] == 0)
    return (dealer.free.head[pool] != NONE) & has_answer  # type: ignore[no-any-return]


@step
def next_task(dealer: Dealer, pools: WorkerPools, cost_class: Array, pool: int) -> int:
    """For the first free worker: the start of a job, or else its dismissal."""
    worker, job = dealer.free.head[pool], dealer.waiting[pool]
    leave(dealer.free, pool)
    if pools.polls[worker]:
        dealer.master_is_busy[pool] = job != NONE
        if job == NONE:
            _answer(dealer, pool, 1)
    if job == NONE:
        return pools.dismissal[worker]  # type: ignore[no-any-return]
    dealer.waiting[pool] = meld(dealer.nodes, dealer.nodes[job, LEFT], dealer.nodes[job, RIGHT])
    dealer.undealt[pool] -= 1
    dealer.worker[job] = worker
    if dealer.workers_differ:
        for row in range(pools.work_start[job], pools.work_start[job + 1]):
            cost_class[pools.work[row]] += pools.shift[worker]
    return pools.start[job]  # type: ignore[no-any-return]
