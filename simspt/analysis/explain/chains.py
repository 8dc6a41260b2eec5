"""Following each task back to what held it up."""

import numpy as np

from simspt.engine.timeline import Timeline
from simspt.graph.graph import Graph
from simspt.graph.tables import NONE
from simspt.kernels.critical_paths import chain_to, trace_to_stops
from simspt.kernels.dag import Role
from simspt.support.arrays import Array, lookup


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
    return trace_to_stops(tasks, timeline.schedule.bound_by, stops, op)


def critical_chain(timeline: Timeline) -> Array:
    """The tasks of one critical path, from the start of the run to its end."""
    schedule = timeline.schedule
    finishing = np.flatnonzero(timeline.dag.finishes != NONE)
    return chain_to(
        finishing[np.argmax(schedule.start[finishing] + schedule.cost[finishing])],
        schedule.bound_by,
    )
