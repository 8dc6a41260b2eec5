"""What gives way in a pool whose jobs blocked each other in an earlier replay."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from simspt.graph.graph import Graph
from simspt.graph.pools import pool_names, without_pools
from simspt.graph.tables import EdgeKind
from simspt.support.arrays import NONE, among, lookup


def with_remedy(graph: Graph, loosened: Sequence[str] = (), pinned: Sequence[str] = ()) -> Graph:
    if not (loosened or pinned) or not len(graph.pools):
        return graph
    ops, edges, names = graph.ops, graph.edges, np.array(pool_names(graph))
    pool = lookup(graph.jobs.pool, ops.job)
    # A job that waits for a later one keeps the worker which that one needs.
    backward = (pool[edges.source] == pool[edges.target]) & (pool[edges.target] != NONE)
    backward &= (ops.job[edges.source] > ops.job[edges.target]) & (edges.kind == EdgeKind.WAKES)
    backward &= ~among(len(ops), graph.job_ops[0])[edges.target]
    backward &= lookup(np.isin(names, loosened), pool[edges.target], False)
    start = ops.start.copy()
    np.maximum.at(start, edges.target[backward], ops.start[edges.source[backward]])
    graph = replace(graph, ops=replace(ops, start=start), edges=edges.take(~backward))
    return without_pools(graph, np.isin(names, pinned))
