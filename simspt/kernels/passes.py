"""One pass forwards and one backwards over a plain network: its times and its slack."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from simspt.arrays import Array, flat
from simspt.graph.tables import NONE
from simspt.kernels.dag import TaskDag
from simspt.kernels.jit import kernel


@dataclass(frozen=True, eq=False)
class TaskTimes:
    """One scenario on a plain network, by task."""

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
    return _forward(dag.successor_start, dag.successors, order, cost)


def latest_times(dag: TaskDag, order: Array, cost: Array, run_time: float) -> tuple[Array, Array]:
    """How late each task may start, and end, without lengthening the run."""
    latest_end = np.where(dag.finishes != NONE, run_time, np.inf)
    start = _backward(dag.successor_start, dag.successors, order, cost, latest_end)
    return start, latest_end


@kernel
def _forward(bounds: Array, successors: Array, order: Array, cost: Array) -> tuple[Array, Array]:
    start, bound_by = np.zeros(len(cost)), np.full(len(cost), NONE, np.int32)
    for task in order:
        for edge in range(bounds[task], bounds[task + 1]):
            successor = successors[edge] >> 1
            time = start[task] if successors[edge] & 1 else start[task] + cost[task]
            if time > start[successor] or bound_by[successor] == NONE:
                start[successor], bound_by[successor] = time, task
    return start, bound_by


@kernel
def _backward(bounds: Array, successors: Array, order: Array, cost: Array, end: Array) -> Array:
    start = np.full(len(cost), np.inf)
    for task in order[::-1]:
        for edge in range(bounds[task], bounds[task + 1]):
            limit = start if successors[edge] & 1 else end
            limit[task] = min(limit[task], start[successors[edge] >> 1])
        start[task] = min(start[task], end[task] - cost[task])
    return start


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
