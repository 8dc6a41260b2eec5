"""Loops that may have gone on only until another thread had done something."""

from dataclasses import replace

import numpy as np

from simspt.engine.anchor.readings import Doubt, Judge, is_notable
from simspt.graph.calls import LIKELY_WAIT_LOOP, POSSIBLE_WAIT_LOOP
from simspt.graph.graph import Graph
from simspt.support.arrays import among, lookup


def with_settled_wait_loops(graph: Graph, judge: Judge) -> Graph:
    """Each is a wait, or keeps its time. If its waker is a guess, it may also wait for nothing."""
    ops, edges, times = graph.ops, graph.edges, graph.cpu_times
    likely, possible = (
        lookup(np.array([site.call == name for site in graph.sites], bool), ops.site, False)
        for name in (LIKELY_WAIT_LOOP, POSSIBLE_WAIT_LOOP)
    )
    loops = likely | possible
    if not graph.timed or not loops.any():
        return graph
    time = np.bincount(ops.thread, (ops.end - graph.work_start) * loops)
    is_open = loops & is_notable(graph, time)[ops.thread]
    waits = judge.decide(Doubt.WAIT_LOOPS, likely, is_open)
    is_free = judge.decide(Doubt.LOOP_ENDS, np.zeros_like(waits), is_open & likely)
    waits &= among(len(ops), edges.target)  # A window may have cut its waker off.
    start = np.select([is_free, waits], [ops.end, graph.work_start], ops.start)
    return replace(
        graph,
        ops=replace(ops, work=ops.work * ~waits, start=start, under_gil=ops.under_gil & ~loops),
        edges=edges.take(~(loops & ~waits | is_free)[edges.target]),
        samples=graph.samples.take(~waits[graph.samples.op]),
        cpu_times=times.take(~waits[times.op] | times.in_call),
    )
