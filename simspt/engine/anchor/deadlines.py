"""Sleeps that may have lasted until a set time, and would then be longer after less work."""

from dataclasses import replace

import numpy as np

from simspt.engine.anchor.readings import Doubt, Judge, is_notable
from simspt.graph.calls import POSSIBLE_DEADLINE
from simspt.graph.graph import Graph
from simspt.graph.tables import Edges, OpKind
from simspt.graph.weights import has_weights, time_factors, weighed
from simspt.support.arrays import NONE, among, lookup, starts_run


def with_settled_deadlines(graph: Graph, judge: Judge) -> Graph:
    """One that is no deadline keeps its time. An unlikely one is work until it is read as one."""
    ops, edges, times = graph.ops, graph.edges, graph.cpu_times
    if not edges.is_deadline.any():
        return graph
    if not graph.timed:
        return replace(graph, edges=edges.take(~edges.is_deadline | edges.is_likely))
    if has_weights(graph):
        return _with_one_deadline(graph, judge)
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


def _with_one_deadline(graph: Graph, judge: Judge) -> Graph:
    """Under a budget, most turns are missing. So each thread's last deadline stands for all."""
    ops, edges = graph.ops, graph.edges
    found, others = edges.take(edges.is_deadline & edges.is_likely), edges.take(~edges.is_deadline)
    if not len(found) or not judge.decide(Doubt.DEADLINES, np.array(True), np.array(True)):
        return replace(graph, edges=others)
    found = found.take(np.argsort(found.target, kind="stable"))
    first = np.flatnonzero(starts_run(ops.thread[found.target]))
    last, factor = found.take(np.append(first[1:], len(found)) - 1), time_factors(graph)[1]
    # Its lag is multiplied as its source's call is, so a call that stands only for itself is best.
    plain = np.where((factor == 1) | graph.opens_thread, np.arange(len(ops)), NONE)
    source = np.maximum.accumulate(plain)[np.minimum.reduceat(found.source, first)]
    whole = weighed(graph).ops
    lag = (whole.end[last.target] - whole.start[source]) / factor[source].clip(1)
    last = replace(last, source=source, lag=lag, in_doubt=np.array(False))
    start = np.where(among(len(ops), found.target), ops.end, ops.start)
    return replace(graph, ops=replace(ops, start=start), edges=Edges.concatenate([others, last]))
