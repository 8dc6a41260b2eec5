"""Sleeps that may have lasted until a set time, and would then be longer after less work."""

from dataclasses import replace

import numpy as np

from simspt.engine.anchor.readings import Doubt, Judge, is_notable
from simspt.graph.calls import POSSIBLE_DEADLINE
from simspt.graph.graph import Graph
from simspt.graph.tables import OpKind
from simspt.support.arrays import among, lookup


def with_settled_deadlines(graph: Graph, judge: Judge) -> Graph:
    """One that is no deadline keeps its time. An unlikely one is work until it is read as one."""
    ops, edges, times = graph.ops, graph.edges, graph.cpu_times
    if not edges.is_deadline.any():
        return graph
    if not graph.timed:
        return replace(graph, edges=edges.take(~edges.is_deadline | edges.is_likely))
    named = np.array([site.call == POSSIBLE_DEADLINE for site in graph.sites], bool)
    is_work, doubted = lookup(named, ops.site, False), edges.is_deadline & edges.in_doubt
    asleep = ops.end - np.where(is_work, graph.work_start, ops.start)
    time = np.bincount(ops.thread, asleep * among(len(ops), edges.target[doubted]))
    is_open = doubted & is_notable(graph, time)[ops.thread[edges.target]]
    holds = judge.decide(Doubt.DEADLINES, edges.is_likely | ~edges.is_deadline, is_open)
    # Its thread may have had to wait for a core, which is no longer part of the call.
    took = np.maximum(ops.end[edges.target] - ops.start[edges.source], 0)
    lag = np.where(edges.is_deadline, np.minimum(edges.lag, took), edges.lag)
    edges = replace(edges, lag=lag, in_doubt=edges.in_doubt & ~doubted).take(holds)
    waits = is_work & among(len(ops), edges.target[edges.is_deadline])
    if not waits.any():
        return replace(graph, edges=edges)
    return replace(
        graph,
        ops=replace(
            ops,
            kind=np.where(waits, OpKind.SYNC, ops.kind),
            work=ops.work * ~waits,
            start=np.where(waits, graph.work_start, ops.start),
        ),
        edges=edges,
        samples=graph.samples.take(~waits[graph.samples.op]),
        cpu_times=times.take(~waits[times.op]),
    )
