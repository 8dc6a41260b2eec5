"""All of the critical paths at once, however many tie."""

from typing import NamedTuple

import numpy as np

from simspt.analysis.diagnosis.execution import ROUNDING, Execution
from simspt.arrays import Array, offsets
from simspt.graph.tables import NONE
from simspt.kernels.jit import hot_kernel, kernel, step

_MOST_CELLS = 2**24
_OFF, _CONTESTED, _CERTAIN = range(3)  # A task ends on no critical path, on some, or on all.


class _Tasks(NamedTuple):
    bounds: Array
    successors: Array
    start: Array
    cost: Array
    ends_run: Array
    # A schedule's sends and receives have no work: a delay comes before they start.
    is_call: Array
    margin: float


class Weights(NamedTuple):
    """Sparse rows: each operation of `group` adds `per_work * work + fixed` to `column`."""

    group: Array
    column: Array
    per_work: Array
    fixed: Array


class _Walk(NamedTuple):
    order: Array
    starts_on: Array
    slot: Array  # By task: where its sums are kept.
    op: Array  # By task.
    group: Array
    work: Array


class TiedPaths:
    """`certain` marks the operations on all critical paths, and `contested` those on some."""

    def __init__(self, run: Execution) -> None:
        timeline, self._group = run.timeline, run.bursts.group
        dag, schedule = timeline.dag, timeline.schedule
        margin = ROUNDING * timeline.run_time
        ends_run = dag.finishes != NONE
        ends_run[ends_run] = (
            schedule.start[ends_run] + schedule.cost[ends_run] >= timeline.run_time - margin
        )
        work, entry = timeline.lowered.work, timeline.lowered.entry
        self._work_task, is_call = np.where(work == NONE, entry, work), np.zeros_like(ends_run)
        is_call[entry[work == NONE]] = True
        self._tasks = _Tasks(
            *(dag.successor_start, dag.successors, schedule.start, schedule.cost),
            *(ends_run, is_call, margin),
        )
        self._starts_on, standing = _mark(self._tasks, schedule.order)
        self._order = schedule.order[self._starts_on[schedule.order]]
        _find_unavoidable(self._tasks, self._order, self._starts_on, standing)
        standing[is_call & self._starts_on] = _CONTESTED
        self.certain = standing[self._work_task] == _CERTAIN
        self.contested = standing[self._work_task] == _CONTESTED

    def heaviest(self, weights: Weights, work: Array, columns: int) -> Array:
        """For each column, the most that any critical path collects. One pass serves many."""
        slot, slots = _assign_slots(self._tasks, self._order, self._starts_on)
        op = np.full(len(slot), NONE, np.int32)
        op[self._work_task] = np.arange(len(work), dtype=np.int32)
        walk = _Walk(self._order, self._starts_on, slot, op, self._group, work)
        width, best = max(_MOST_CELLS // slots, 1), np.full(columns, -np.inf)
        for first in range(0, columns, width):
            part = best[first : first + width]
            rows = np.flatnonzero((weights.column >= first) & (weights.column < first + width))
            rows = rows[np.argsort(weights.group[rows], kind="stable")]
            chosen = Weights(*(column[rows] for column in weights))
            _collect(
                *(self._tasks, walk, chosen._replace(column=chosen.column - first)),
                offsets(chosen.group, int(self._group.max()) + 1),
                *(np.full((slots + 1, len(part)), -np.inf), part),
            )
        return best


@step
def _critical_successor(tasks: _Tasks, starts_on: Array, task: int, edge: int) -> int:
    successor = tasks.successors[edge] >> 1
    time = tasks.start[task] + (0.0 if tasks.successors[edge] & 1 else tasks.cost[task])
    is_tight = starts_on[successor] and time >= tasks.start[successor] - tasks.margin
    return int(successor) if is_tight else NONE


@kernel
def _mark(tasks: _Tasks, order: Array) -> tuple[Array, Array]:
    """Whether each task starts on a critical path, and whether it ends on one."""
    starts_on, standing = tasks.ends_run.copy(), tasks.ends_run.astype(np.uint8)
    for task in order[::-1]:
        for edge in range(tasks.bounds[task], tasks.bounds[task + 1]):
            if _critical_successor(tasks, starts_on, task, edge) != NONE:
                starts_on[task] = True
                if not tasks.successors[edge] & 1:
                    standing[task] = _CONTESTED
    return starts_on, standing


@kernel
def _find_unavoidable(tasks: _Tasks, order: Array, starts_on: Array, standing: Array) -> None:
    """A task is on every critical path if nothing leaps over it in topological order."""
    position, reach = np.empty(len(starts_on), np.int32), 0
    position[order] = np.arange(len(order), dtype=np.int32)
    entered = np.zeros(len(starts_on), np.bool_)
    for task in order:
        for edge in range(tasks.bounds[task], tasks.bounds[task + 1]):
            successor = _critical_successor(tasks, starts_on, task, edge)
            if successor != NONE:
                entered[successor] = True
    for place, task in enumerate(order):
        if not entered[task]:
            reach = place
    for place, task in enumerate(order):
        from_end = len(order) if tasks.ends_run[task] else 0
        for edge in range(tasks.bounds[task], tasks.bounds[task + 1]):
            successor = _critical_successor(tasks, starts_on, task, edge)
            if successor == NONE:
                continue
            if tasks.successors[edge] & 1:
                reach = max(reach, position[successor])
            else:
                from_end = max(from_end, position[successor])
        if reach <= place and standing[task]:
            standing[task] = _CERTAIN
        reach = max(reach, from_end)


@kernel
def _assign_slots(tasks: _Tasks, order: Array, starts_on: Array) -> tuple[Array, int]:
    """A task needs room from its first predecessor's turn to its own, so room is soon reused."""
    slot, free = np.full(len(starts_on), NONE, np.int32), np.empty(len(order), np.int32)
    slots = spare = 0
    for task in order:
        for edge in range(tasks.bounds[task] - 1, tasks.bounds[task + 1]):
            is_own = edge < tasks.bounds[task]
            needy = task if is_own else _critical_successor(tasks, starts_on, task, edge)
            if needy == NONE or slot[needy] != NONE:
                continue
            if spare:
                spare -= 1
                slot[needy] = free[spare]
            else:
                slot[needy] = slots
                slots += 1
        free[spare] = slot[task]
        spare += 1
    return slot, slots


@hot_kernel
def _collect(
    tasks: _Tasks, walk: _Walk, weights: Weights, bounds: Array, sums: Array, best: Array
) -> None:
    for task in walk.order:
        at_start, at_end, op = sums[walk.slot[task]], sums[-1], walk.op[task]
        for column in range(len(best)):
            if at_start[column] == -np.inf:  # A path begins here.
                at_start[column] = 0.0
            at_end[column] = at_start[column]
        if op != NONE:
            for row in range(bounds[walk.group[op]], bounds[walk.group[op] + 1]):
                added = weights.per_work[row] * walk.work[op] + weights.fixed[row]
                at_end[weights.column[row]] += added
        if tasks.ends_run[task]:
            _raise(best, at_end)
        for edge in range(tasks.bounds[task], tasks.bounds[task + 1]):
            successor = _critical_successor(tasks, walk.starts_on, task, edge)
            if successor != NONE:
                bypasses = tasks.successors[edge] & 1 and not tasks.is_call[task]
                _raise(sums[walk.slot[successor]], at_start if bypasses else at_end)
        for column in range(len(best)):
            at_start[column] = -np.inf


@step
def _raise(sums: Array, to: Array) -> None:
    for column in range(len(sums)):
        sums[column] = max(sums[column], to[column])
