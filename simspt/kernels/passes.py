"""Passes over a DAG: linking it, freezing its order, and finding its times and its slack."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from simspt.kernels.dag import FIRST, ROW, SECOND, Costs, Outcome, Role, TaskDag
from simspt.kernels.jit import hot_kernel, kernel, unchecked
from simspt.support.arrays import NONE, Array, flat, lookup


@dataclass(frozen=True, eq=False)
class TaskTimes:
    """One scenario on a plain DAG, by task."""

    dag: TaskDag
    order: Array  # Predecessors first.
    cost: Array
    start: Array
    bound_by: Array  # The predecessor that set the start, or NONE.

    @classmethod
    def of(cls, dag: TaskDag, order: Array, cost: Array) -> "TaskTimes":
        return cls(dag, order, cost, *forward(dag, order, cost))

    @cached_property
    def end(self) -> Array:
        return np.asarray(self.start + self.cost)

    @cached_property
    def rank_finish(self) -> Array:
        finishing = np.flatnonzero(self.dag.finishes != NONE)
        finish = np.zeros(self.dag.ranks)
        end = self.start[finishing] + self.cost[finishing]
        np.maximum.at(finish, self.dag.finishes[finishing], end)
        return finish

    @cached_property
    def slack(self) -> Array:
        """How much longer each task could last without lengthening the run."""
        _, latest_end = latest_times(self.dag, self.order, self.cost, self.rank_finish.max())
        latest_end -= self.start
        latest_end -= self.cost
        return np.maximum(latest_end, 0, out=latest_end)


def forward(dag: TaskDag, order: Array, cost: Array) -> tuple[Array, Array]:
    """Each task's earliest start, and the predecessor that bound it."""
    start, bound_by = np.zeros(len(cost)), np.full(len(cost), NONE, np.int32)
    _forward((dag.successor_start, dag.successors, cost, start, bound_by), order)
    return start, bound_by


def latest_times(dag: TaskDag, order: Array, cost: Array, run_time: float) -> tuple[Array, Array]:
    """How late each task may start, and end, without lengthening the run."""
    latest_end = np.where(dag.finishes != NONE, run_time, np.inf)
    start = np.full(len(cost), np.inf)
    _backward((dag.successor_start, dag.successors, cost, start, latest_end), order)
    return start, latest_end


@hot_kernel
def _forward(columns: tuple[Array, ...], order: Array) -> None:
    bounds, successors, cost, start, bound_by = unchecked(columns)
    for task in order:
        for edge in range(bounds[task], bounds[task + 1]):
            successor = successors[edge] >> 1
            time = start[task] if successors[edge] & 1 else start[task] + cost[task]
            if time > start[successor] or bound_by[successor] == NONE:
                start[successor], bound_by[successor] = time, task


@hot_kernel
def _backward(columns: tuple[Array, ...], order: Array) -> None:
    bounds, successors, cost, start, end = unchecked(columns)
    for place in range(len(order) - 1, -1, -1):
        task = order[place]
        for edge in range(bounds[task], bounds[task + 1]):
            limit = start if successors[edge] & 1 else end
            limit[task] = min(limit[task], start[successors[edge] >> 1])
        start[task] = min(start[task], end[task] - cost[task])


EdgeBlock = tuple[Array, Array, Array | int]  # Sources, targets, and whether each hangs on a start.


def link_edges(tasks: int, edges: list[EdgeBlock]) -> tuple[Array, Array]:
    """Successor lists from blocks of edges, which are used up."""
    bounds = np.zeros(tasks + 1, np.int32)
    for source, target, _ in edges:
        _count_edges(flat(source, np.int32), flat(target, np.int32), bounds)
    np.cumsum(bounds, dtype=np.int32, out=bounds)
    successors = np.empty(bounds[-1], np.int32)
    while edges:
        source, target, on_start = edges.pop()
        flags = flat(np.broadcast_to(on_start, len(source)), np.bool_)
        _place_edges(flat(source, np.int32), flat(target, np.int32), flags, bounds, successors)
    return bounds, successors


@kernel
def _count_edges(source: Array, target: Array, count: Array) -> None:
    for edge in range(len(source)):
        if source[edge] != NONE and target[edge] != NONE:
            count[source[edge]] += 1


@kernel
def _place_edges(
    source: Array, target: Array, on_start: Array, bounds: Array, successors: Array
) -> None:
    """Fill each list from its end, which leaves `bounds` at the beginnings."""
    for edge in range(len(source) - 1, -1, -1):
        if source[edge] != NONE and target[edge] != NONE:
            bounds[source[edge]] -= 1
            successors[bounds[source[edge]]] = 2 * target[edge] + on_start[edge]


@kernel
def inherit(op: Array, order: Array, set_off_by: Array) -> None:
    for task in order:
        if op[task] == NONE and set_off_by[task] != NONE:
            op[task] = op[set_off_by[task]]


@kernel
def accumulate(time: Array, order: Array, set_off_by: Array, is_op: Array) -> None:
    for task in order:
        if set_off_by[task] != NONE and not is_op[set_off_by[task]]:
            time[task] += time[set_off_by[task]]


@kernel
def hear_all(
    bounds: Array, successors: Array, start: Array, cost: Array, ready: Array, by: Array
) -> None:
    for task in range(len(bounds) - 1):
        for entry in successors[bounds[task] : bounds[task + 1]]:
            time = start[task] if entry & 1 else start[task] + cost[task]
            if time > ready[entry >> 1] or by[entry >> 1] == NONE:
                ready[entry >> 1], by[entry >> 1] = time, task


@kernel
def hand_down(owner: Array, bounds: Array, successors: Array) -> None:
    """Give each task without an owner that of the nearest task before it."""
    queue, queued = np.empty(len(owner), np.int32), 0
    for task in range(len(owner)):
        if owner[task] != NONE:
            queue[queued] = task
            queued += 1
    done = 0
    while done < queued:
        for entry in successors[bounds[queue[done]] : bounds[queue[done] + 1]]:
            if owner[entry >> 1] == NONE:
                owner[entry >> 1], queue[queued] = owner[queue[done]], entry >> 1
                queued += 1
        done += 1


def freeze(dag: TaskDag, costs: Costs, outcome: Outcome) -> tuple[TaskDag, Array]:
    """A plain DAG that gives the same times under `costs`, and an order to evaluate it in.

    Its first tasks are those of `dag`; the rest stand for holds on second resources.
    """
    if dag.is_plain:
        return dag, outcome.order
    dag = dag.as_dealt(outcome.worker)
    order, role = outcome.order, dag.role[outcome.order]
    users = order[(role >= Role.USE) & (role <= Role.TAKE)]
    holders = users[(dag.role[users] != Role.TAKE) & (dag.needs[users, SECOND] != NONE)]
    weight = np.concatenate([dag.weight, dag.weight[holders]])
    cost_class = np.concatenate([dag.cost_class, dag.second_class[dag.cost_class[holders]]])
    stand_ins = np.arange(dag.tasks, len(weight), dtype=np.int32)
    cost = costs.cost(weight, cost_class)
    behind = _holders_ahead(dag, users, outcome.start, cost)
    edges: list[EdgeBlock] = [
        dag.edges(),
        (holders, stand_ins, 1),
        (behind[FIRST], users, 0),
        (behind[SECOND], users, 0),
        *_match_edges(dag, outcome.partner),
        *_pool_edges(dag, order, order[role >= Role.ENLIST], outcome.worker),
    ]
    if len(dag.locks.lock):
        lockers = order[(role == Role.ACQUIRE) | (role == Role.RELEASE)]
        edges.append((*_lock_edges(dag, lockers, outcome.start), 1))
    successor_start, successors = link_edges(len(weight), edges)
    frozen = TaskDag(
        weight=weight,
        cost_class=cost_class,
        finishes=np.concatenate([dag.finishes, np.full(len(holders), NONE, np.int32)]),
        successor_start=successor_start,
        successors=successors,
        role=np.zeros(len(weight), np.uint8),
        needs=np.zeros((len(weight), 3), np.int32),
        second_class=dag.second_class,
        ranks=dag.ranks,
    )
    return frozen, topological_order(frozen)


def _match_edges(dag: TaskDag, partner: Array) -> list[EdgeBlock]:
    offers, takes = dag.offers, dag.takes
    offer, sender = lookup(offers.task, partner), lookup(offers.relay, partner)
    return [
        (offer, takes.relay, 0),
        (takes.task, takes.relay, 1),
        (offer, sender, 1),
        (takes.task, sender, 1),
    ]


def _pool_edges(dag: TaskDag, order: Array, steps: Array, worker_of_job: Array) -> list[EdgeBlock]:
    """Each worker's `steps` follow each other, and its dismissal also the last job's start."""
    pools, role, row = dag.pools, dag.role[steps], dag.needs[steps, ROW]
    worker, of_job = row.copy(), role != Role.ENLIST
    worker[of_job] = worker_of_job[row[of_job]]
    last_start = np.full(pools.pools, NONE)
    last_start[pools.job_pool[row[role == Role.JOB]]] = steps[role == Role.JOB]
    answers = _answer_edges(dag, steps, worker, order) if pools.polls.any() else []
    by_worker = np.argsort(worker, kind="stable")
    steps, worker = steps[by_worker], worker[by_worker]
    is_last = np.diff(worker, append=NONE) != 0
    following = np.where(is_last, pools.dismissal[worker], np.roll(steps, -1))
    return [(steps, following, 1), (last_start[pools.worker_pool], pools.dismissal, 1), *answers]


def _answer_edges(dag: TaskDag, steps: Array, worker: Array, order: Array) -> list[EdgeBlock]:
    """In a pool with a master, jobs and dismissals follow the step that last freed the master."""
    pools = dag.pools
    by_pool = np.argsort(pools.worker_pool[worker], kind="stable")
    steps, worker = steps[by_pool], worker[by_pool]
    pool, is_job = pools.worker_pool[worker], dag.role[steps] == Role.JOB
    frees = (pools.polls[worker] > 0) & ~is_job
    latest = np.maximum.accumulate(np.where(frees, np.arange(len(steps)), NONE))
    is_answered = is_job & (lookup(pool, latest) == pool)
    last = np.full(pools.pools, NONE)
    last[pool[frees]] = steps[frees]
    last, place = last[pools.worker_pool], np.zeros(dag.tasks, np.int32)
    place[order] = np.arange(len(order))
    asked = place[last] < place[pools.dismissal]
    return [
        (steps[latest[is_answered]], steps[is_answered], 1),
        (last[asked], pools.dismissal[asked], 1),
    ]


@kernel
def _holders_ahead(dag: TaskDag, users: Array, start: Array, cost: Array) -> Array:
    """For each user and each of its resources, the hold that had to end first."""
    behind = np.full((2, len(users)), NONE, np.int32)
    latest = np.full(dag.resources, NONE, np.int32)
    earlier, free_at = latest.copy(), np.zeros(dag.resources)
    stand_in = len(start)
    for index, task in enumerate(users):
        for column in (FIRST, SECOND):
            resource = dag.needs[task, column]
            if resource == NONE:
                continue
            behind[column, index] = latest[resource]
            if dag.role[task] == Role.TAKE:  # It holds nothing, and may pass a new holder.
                if free_at[resource] > start[task]:
                    behind[column, index] = earlier[resource]
                continue
            hold = task if column == FIRST else stand_in
            stand_in += column == SECOND
            if cost[hold] > 0:  # A hold that takes no time keeps nobody waiting.
                earlier[resource], latest[resource] = latest[resource], hold
                free_at[resource] = start[task] + cost[hold]
    return behind


def _lock_edges(dag: TaskDag, lockers: Array, start: Array) -> tuple[Array, Array]:
    """Each grant uses the capacity that has been free for longest; it follows those releases."""
    locks, row = dag.locks, dag.needs[lockers, ROW]
    lock, acquires = locks.lock[row], dag.role[lockers] == Role.ACQUIRE
    by_lock = np.lexsort((start[lockers], lock))
    return _pair_capacity(
        lockers[by_lock],
        lock[by_lock],
        acquires[by_lock],
        locks.amount[row][by_lock],
        locks.capacity,
    )


@kernel
def _pair_capacity(
    task: Array, lock: Array, acquires: Array, amount: Array, capacity: Array
) -> tuple[Array, Array]:
    source, target = np.empty(len(task), np.int32), np.empty(len(task), np.int32)
    edges = giver = left = 0
    for index in range(len(task)):
        if index == 0 or lock[index] != lock[index - 1]:
            first, giver, left = index, index - 1, capacity[lock[index]]
        wanted = amount[index] if acquires[index] else 0
        while wanted:
            while not left:
                giver += 1
                left = 0 if acquires[giver] else amount[giver]
            used = min(wanted, left)
            wanted, left = wanted - used, left - used
            if giver >= first:
                source[edges], target[edges] = task[giver], task[index]
                edges += 1
    return source[:edges], target[:edges]


def topological_order(dag: TaskDag, *, depth_first: bool = False) -> Array:
    """Of a plain DAG. It is shorter than the DAG if that has a cycle."""
    order, pending = np.empty(dag.tasks + 1, np.int32), np.zeros(dag.tasks, np.int32)
    columns = dag.successor_start, dag.successors, pending, order, np.empty_like(order)
    return order[: _sort_tasks(columns, dag.tasks, depth_first)]


@hot_kernel
def _sort_tasks(columns: tuple[Array, ...], tasks: int, depth_first: bool) -> int:
    bounds, successors, pending, order, ready = unchecked(columns)
    for edge in range(bounds[tasks]):
        pending[successors[edge] >> 1] += 1
    first = end = done = 0
    for task in range(tasks):
        ready[end] = task
        end += pending[task] == 0
    while first < end:
        order[done] = task = ready[end - 1 if depth_first else first]
        first, end, done = first + (not depth_first), end - depth_first, done + 1
        for edge in range(bounds[task], bounds[task + 1]):
            ready[end] = successor = successors[edge] >> 1
            pending[successor] -= 1
            end += pending[successor] == 0
    return done
