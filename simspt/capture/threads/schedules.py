"""Where a task runtime does not simply give an available task to the first free thread."""

from dataclasses import replace

import numpy as np

from simspt.graph.graph import Graph
from simspt.support.arrays import NONE, Array, among, lookup

_NOTABLE_IDLING = 0.03  # Of a pool's computation.


def with_habits_of_the_runtime(graph: Graph, starts: Array) -> Graph:
    """`starts` are the operations with which tasks begin."""
    ops, edges = graph.ops, graph.edges
    starts = starts[ops.job[starts] != NONE]
    if not len(starts):
        return graph
    available = np.full(len(ops), -np.inf)
    np.maximum.at(available, edges.target, ops.start[edges.source])
    starts = starts[np.isfinite(available[starts])]
    in_doubt = graph.pools.in_doubt | _leaves_threads_idle(graph, starts, available[starts])
    return replace(graph, pools=replace(graph.pools, in_doubt=in_doubt))


def _leaves_threads_idle(graph: Graph, starts: Array, available: Array) -> Array:
    """By pool: threads waited for their own children while other tasks were there to be run.

    libgomp lets them run no others, and a replay does.
    """
    ops, first = graph.ops, graph.job_ops[0]
    pool_of_op = lookup(graph.jobs.pool, ops.job)
    waits = first[~among(len(ops), starts)[first]]
    pool = pool_of_op[np.concatenate([starts, starts, waits, waits])]
    time = np.concatenate([available, ops.end[starts], ops.start[waits], ops.end[waits]])
    order, counts = np.lexsort((time, pool)), np.repeat([len(starts), len(waits)], 2)
    tasks, idle = (
        np.cumsum(np.repeat(steps, counts)[order]) for steps in ([1, -1, 0, 0], [0, 0, 1, -1])
    )
    lost = np.minimum(tasks, idle).clip(0) * np.diff(time[order], append=0)
    work = np.bincount(pool_of_op + 1, ops.work, len(graph.pools) + 1)[1:]
    return np.asarray(np.bincount(pool[order], lost, len(work)) > _NOTABLE_IDLING * work)
