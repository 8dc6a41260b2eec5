"""The primitives that the evaluators know. Nothing here or in them is about MPI.

A task is ready once its predecessors have ended (or started, for an edge on their start). It lasts
`max(0, weight * scale + offset)`, where a scenario gives a scale and an offset for each cost
class. A PLAIN task starts when it is ready. Every other takes a ticket, and of those able to start
at an instant the lowest ticket goes first. engine/run/simpy_model.py states the rules in full.
"""

from typing import NamedTuple

import numpy as np

from simspt.support.arrays import NONE, Array, ColumnCode

FREE = 0  # The cost class of tasks that take no time.
FIXED = 1  # The cost class of tasks that last their weight in every scenario.

# The columns of TaskDag.needs: a resource held for the task's cost, a resource held for the cost
# of its second class, and the task's row in the table of its role.
FIRST, SECOND, ROW = range(3)

LAST = 2**32 - 1  # The highest TaskDag.precedence.

_TASKS_AT_ONCE = 1 << 14  # What is worked out for so many stays in the cache.


class Role(ColumnCode):
    PLAIN = 0
    USE = 1  # Starts once its resources are free.
    OFFER = 2  # Likewise, and then puts a message in a mailbox.
    TAKE = 3  # Asks a mailbox. An early ticket first lets its resource work off what is booked.
    # Starts once its lock has room and no earlier request is waiting. Or else, where threads sleep,
    # starts when the lock that it gets was last released, and lasts until it is awake.
    ACQUIRE = 4
    RELEASE = 5
    FLOW = 6  # Lasts longer than its cost while other flows crowd its route.
    OCCUPY = 7  # Begins a flow that only takes room on its route, and goes on after this task.
    VACATE = 8  # Ends that flow.
    ENLIST = 9  # Brings a worker to its pool.
    JOB = 10  # Starts once it has a worker, and no job of a lower row is waiting for one.
    DONE = 11  # Frees that worker.


def _none(*shape: int, dtype: type = np.int32) -> Array:
    return np.zeros(shape or 0, dtype)


LINGER = 1.0  # How long a holder keeps a lock with turns, in order to ask again first.


class Locks(NamedTuple):
    """A row for each hold: a mutex's holder takes all of the capacity, a reader or a job one."""

    lock: Array = _none()
    amount: Array = _none()
    capacity: Array = _none()  # By lock.
    # By lock. The first who asked just before a release, as a holder may, goes ahead of the line.
    # That ends once the first in line has waited this long since the lock changed hands.
    turn: Array = _none(dtype=np.float64)
    # By hold. With a latency, whoever finds the lock free takes it, and others sleep. A release
    # then spends `waking` on the first sleeper, who tries again after `latency`.
    latency: Array = _none(dtype=np.float64)
    waking: Array = _none(dtype=np.float64)
    patience: Array = _none(dtype=np.float64)  # One that waited less for it is still awake.


class MatchSide(NamedTuple):
    """One side of the mailboxes: a row for each offer, or for each take."""

    task: Array = _none()
    # A task that waits for the match, or NONE. A take's relay also waits for the offer to end.
    relay: Array = _none()
    # A take waits in one queue. An offer lists every queue whose takes fit it, and else NONE.
    queues: Array = _none(0, 1)


class Flows(NamedTuple):
    """A flow's speed alone is its size over its cost. A node's cores are one link."""

    size: Array = _none(dtype=np.float64)  # By flow. For OCCUPY it is the speed alone.
    route_start: Array = _none(1, dtype=np.int64)  # By route.
    route: Array = _none()
    capacity: Array = _none(dtype=np.float64)  # By link, in bytes a nanosecond.
    domain: Array = _none()  # By route. SimPy shares each domain apart, so no link is in two.
    # By flow: its route, or if it names a job, the `worker_route` of whoever gets that.
    route_of: Array = _none()
    job: Array = _none()
    worker_route: Array = _none()
    # By flow: its size is its cost, but of `weight * scale` only the share `size`.
    follows_cost: Array = _none(dtype=np.uint8)

    @property
    def domains(self) -> int:
        return int(self.domain.max(initial=NONE)) + 1


class WorkerPools(NamedTuple):
    """A free worker is dismissed once all the jobs of its pool have started.

    One of a pool's workers may be its master. While that is busy, another is free only once
    the master has come free `polls` times since, or has been dismissed.
    """

    worker_pool: Array = _none()
    dismissal: Array = _none()  # By worker: a task that waits for that.
    job_pool: Array = _none()
    start: Array = _none()  # By job: its JOB task.
    polls: Array = _none()  # By worker: 1 or 2 for a master, and otherwise 0.
    # Where workers differ, each adds its `shift` to the cost classes of its jobs' `work`.
    shift: Array = _none()
    work_start: Array = _none(1, dtype=np.int64)
    work: Array = _none()

    @property
    def pools(self) -> int:
        return int(self.worker_pool.max(initial=NONE)) + 1


class TaskDag(NamedTuple):
    weight: Array
    cost_class: Array
    finishes: Array  # The rank whose finish time is no earlier than the task's end, or NONE.
    successor_start: Array
    successors: Array  # Twice the task, plus one where it hangs on the start.
    role: Array
    needs: Array  # Meaningless for PLAIN tasks.
    second_class: Array  # By cost class.
    ranks: int
    resources: int = 0
    queues: int = 0
    # Whether a ticket is taken as soon as the predecessors have started, rather than when ready.
    early_tickets: bool = False
    locks: Locks = Locks()
    offers: MatchSide = MatchSide()
    takes: MatchSide = MatchSide()
    flows: Flows = Flows()
    pools: WorkerPools = WorkerPools()
    # Tasks that take early tickets at once do so by this, and then by number. It may be shorter
    # than the DAG, or empty, and the tasks beyond its end come LAST.
    precedence: Array = _none(dtype=np.uint32)

    @property
    def tasks(self) -> int:
        return len(self.weight)

    @property
    def is_plain(self) -> bool:
        """Whether nothing competes, so that one order serves every scenario."""
        return not self.role.any()

    def relays(self) -> list[int]:
        """The tasks that wait for a match or a dismissal."""
        relays = np.concatenate([self.offers.relay, self.takes.relay, self.pools.dismissal])
        return list(relays[relays != NONE].tolist())

    def as_dealt(self, worker: Array) -> "TaskDag":
        """With the cost classes that each job has on its `worker`."""
        pools = self.pools
        if not len(pools.shift):
            return self
        cost_class = self.cost_class.copy()
        cost_class[pools.work] += np.repeat(pools.shift[worker], np.diff(pools.work_start))
        return self._replace(cost_class=cost_class, pools=pools._replace(shift=_none()))

    def edges(self) -> tuple[Array, Array, Array]:
        """Each edge's source and target, and whether it hangs on the source's start."""
        source = np.repeat(np.arange(self.tasks, dtype=np.int32), np.diff(self.successor_start))
        return source, self.successors >> 1, (self.successors & 1).astype(bool)


class Costs(NamedTuple):
    """A scenario: a row for each cost class and, in a batch, a column for each scenario."""

    scale: Array
    offset: Array

    def cost(self, weight: Array, cost_class: Array) -> Array:
        cost = np.empty(len(weight))
        for first in range(0, len(weight), _TASKS_AT_ONCE):
            rows = slice(first, first + _TASKS_AT_ONCE)
            classes = cost_class[rows].astype(np.intp)
            np.maximum(weight[rows] * self.scale[classes] + self.offset[classes], 0, out=cost[rows])
        return cost


class Outcome(NamedTuple):
    """What an event loop found for one scenario."""

    start: Array
    order: Array  # The tasks as they started. Shorter than the DAG after a stall.
    partner: Array  # For each take, the row of its offer or NONE.
    worker: Array  # For each job, or NONE.
    rank_finish: Array
    stretched: Array  # The tasks that lasted longer than their cost, and how long.
    duration: Array

    def cost(self, dag: TaskDag, costs: Costs) -> Array:
        cost = costs.cost(dag.weight, dag.as_dealt(self.worker).cost_class)
        cost[self.stretched] = self.duration
        return cost
