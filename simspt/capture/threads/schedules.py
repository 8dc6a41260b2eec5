"""Where a task runtime does not simply give the oldest available task to the first free thread."""

from dataclasses import replace

import numpy as np

from simspt.graph.graph import Graph
from simspt.graph.tables import EdgeKind, Edges
from simspt.support.arrays import NONE, Array, among, lookup

_NOTABLE_IDLING = 0.03  # Of a pool's computation.
_AT_ONCE = 0.02  # Of a pool's length.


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
    overtakings = _overtakings(graph, starts, available[starts])
    return replace(
        graph,
        pools=replace(graph.pools, in_doubt=in_doubt),
        edges=Edges.concatenate([edges, overtakings]),
    )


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


def _overtakings(graph: Graph, starts: Array, available: Array) -> Edges:
    """Tasks that were made in one go start in their recorded order, such as the newest first."""
    ops, edges = graph.ops, graph.edges
    is_plain = np.bincount(edges.target, minlength=len(ops))[starts] == 1
    creator = np.zeros(len(ops), int)
    creator[edges.target] = edges.source
    starts, available = starts[is_plain], available[is_plain]
    pool, creator = graph.jobs.pool[ops.job[starts]], creator[starts]
    began, ended = np.full((2, len(graph.pools)), [[np.inf], [-np.inf]])
    np.minimum.at(began, pool, available)
    np.maximum.at(ended, graph.jobs.pool, ops.end[graph.job_ops[1]])
    parent = np.where(ops.job[creator] != NONE, ops.job[creator], -1 - ops.thread[creator])
    order = np.lexsort((ops.job[starts], parent, pool))
    starts, available, pool, parent = (c[order] for c in (starts, available, pool, parent))
    follows = (np.diff(pool) == 0) & (np.diff(parent) == 0)
    follows &= np.abs(np.diff(available)) <= _AT_ONCE * (ended - began)[pool[1:]]
    batch = np.cumsum(np.append(True, ~follows))
    is_reordered = np.bincount(batch[1:], follows & (np.diff(available) < 0), batch.max() + 1) > 0
    follows &= is_reordered[batch[1:]]
    return Edges(starts[:-1][follows], starts[1:][follows], np.array(EdgeKind.AFTER_START))
