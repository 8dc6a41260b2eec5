"""Following each task back to what held it up."""

import numpy as np

from simspt.arrays import Array, lookup
from simspt.engine.timeline import Timeline
from simspt.graph.graph import Graph
from simspt.graph.tables import NONE
from simspt.kernels.dag import Role
from simspt.kernels.jit import kernel


def op_of_tasks(graph: Graph, timeline: Timeline) -> Array:
    """The operation that each task is a part of. A message is absorbed for its receive."""
    lowered = timeline.lowered
    op = lowered.op_of_task(timeline.dag.tasks + 1)
    if not graph.ordered and len(graph.receives):
        op[lookup(lowered.dag.offers.task, timeline.matches)] = graph.receives.post
    return op[:-1]


def uses_resource(timeline: Timeline) -> Array:
    role = timeline.lowered.dag.role
    uses = np.zeros(timeline.dag.tasks, bool)
    uses[: len(role)] = (role == Role.USE) | (role == Role.OFFER)
    return uses


def trace_back(timeline: Timeline, tasks: Array, stops: Array, op: Array) -> tuple[Array, Array]:
    """Go back from each of `tasks`, by what set each start, to a task that `stops` marks.

    Returns that task, and the first operation that was met on the way.
    """
    return _trace(tasks, timeline.schedule.bound_by, stops, op)


def critical_chain(timeline: Timeline) -> Array:
    """The tasks of one critical path, from the start of the run to its end."""
    schedule = timeline.schedule
    finishing = np.flatnonzero(timeline.dag.finishes != NONE)
    return _chain(
        finishing[np.argmax(schedule.start[finishing] + schedule.cost[finishing])],
        schedule.bound_by,
    )


@kernel
def _trace(tasks: Array, bound_by: Array, stops: Array, op: Array) -> tuple[Array, Array]:
    stop, via = np.full(len(tasks), NONE, np.int32), np.full(len(tasks), NONE, np.int32)
    for row, task in enumerate(tasks):
        while stop[row] == NONE and bound_by[task] != NONE:
            task = bound_by[task]
            if via[row] == NONE:
                via[row] = op[task]
            if stops[task]:
                stop[row] = task
    return stop, via


@kernel
def _chain(last: int, bound_by: Array) -> Array:
    length, task = 0, last
    while task != NONE:
        length, task = length + 1, bound_by[task]
    chain, task = np.empty(length, np.int32), last
    for place in range(length - 1, -1, -1):
        chain[place], task = task, bound_by[task]
    return chain
