"""All of the critical paths at once, however many tie."""

import numpy as np

from simspt.analysis.explain.execution import ROUNDING, Execution
from simspt.graph.tables import NONE
from simspt.kernels.critical_paths import (
    CERTAIN,
    CONTESTED,
    PathWalk,
    PathWeights,
    TimedTasks,
    assign_slots,
    collect_weights,
    find_unavoidable,
    mark_critical,
)
from simspt.support.arrays import Array, offsets

_MOST_CELLS = 2**24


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
        self._tasks = TimedTasks(
            *(dag.successor_start, dag.successors, schedule.start, schedule.cost),
            *(ends_run, is_call, margin),
        )
        self._starts_on, standing = mark_critical(self._tasks, schedule.order)
        self._order = schedule.order[self._starts_on[schedule.order]]
        find_unavoidable(self._tasks, self._order, self._starts_on, standing)
        standing[is_call & self._starts_on] = CONTESTED
        self.certain = standing[self._work_task] == CERTAIN
        self.contested = standing[self._work_task] == CONTESTED

    def heaviest(self, weights: PathWeights, work: Array, columns: int) -> Array:
        """For each column, the most that any critical path collects. One pass serves many."""
        slot, slots = assign_slots(self._tasks, self._order, self._starts_on)
        op = np.full(len(slot), NONE, np.int32)
        op[self._work_task] = np.arange(len(work), dtype=np.int32)
        walk = PathWalk(self._order, self._starts_on, slot, op, self._group, work)
        width, best = max(_MOST_CELLS // slots, 1), np.full(columns, -np.inf)
        for first in range(0, columns, width):
            part = best[first : first + width]
            rows = np.flatnonzero((weights.column >= first) & (weights.column < first + width))
            rows = rows[np.argsort(weights.group[rows], kind="stable")]
            chosen = PathWeights(*(column[rows] for column in weights))
            collect_weights(
                *(self._tasks, walk, chosen._replace(column=chosen.column - first)),
                offsets(chosen.group, int(self._group.max()) + 1),
                *(np.full((slots + 1, len(part)), -np.inf), part),
            )
        return best
