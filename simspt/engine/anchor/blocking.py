"""A thread that was long blocked in the system may have waited for another, in a way not seen."""

from dataclasses import replace

import numpy as np

from simspt.engine.anchor.readings import Doubt, Judge, is_notable
from simspt.graph.calls import Trait, sites_that
from simspt.graph.grants import recorded_grants
from simspt.graph.graph import Graph
from simspt.graph.sites import SYSTEM
from simspt.graph.tables import EdgeKind
from simspt.support.arrays import Array, lookup

_LONG_NS = 5e6  # More than it takes to wake a thread.


def with_settled_blocking(graph: Graph, judge: Judge) -> Graph:
    """Such time is kept. In another reading, all of it was waiting."""
    if not graph.timed or graph.ranks > 1 or len(graph.threads) == 1:
        return graph
    ops, samples = graph.ops, graph.samples
    is_blocked = np.array([site.name == SYSTEM for site in graph.sites], bool)[samples.site]
    is_blocked &= ~graph.is_file_work[samples.op]
    blocked, taken = (
        np.bincount(samples.op, count, len(ops))
        for count in (samples.count * is_blocked, samples.count)
    )
    in_work, in_call = (
        np.where(time > _LONG_NS, time, 0)
        for time in (ops.work * (blocked / taken.clip(1)), _unexplained(graph))
    )
    is_open = np.array(is_notable(graph, np.bincount(ops.thread, in_work + in_call)).any())
    if not judge.decide(Doubt.BLOCKING, np.array(False), is_open):
        return graph
    start = np.where(in_call > 0, ops.end, ops.start)
    return replace(
        graph,
        ops=replace(ops, work=ops.work - in_work, start=start),
        samples=samples.take(~is_blocked | (in_work[samples.op] == 0)),
    )


def _unexplained(graph: Graph) -> Array:
    """By operation, how long a call on a channel or a process outlasted all its known wakers."""
    ops, wakes = graph.ops, graph.edges.take(graph.edges.kind == EdgeKind.WAKES)
    ready = ops.start.copy()
    np.maximum.at(ready, wakes.target, ops.start[wakes.source])
    ahead, behind = recorded_grants(graph, holds := graph.holds)
    np.maximum.at(ready, holds.acquire[behind], ops.start[holds.release[ahead]])
    may_block = lookup(sites_that(Trait.OF_SYSTEM, graph.sites), ops.site, False)
    return np.where(may_block, ops.end - ready, 0)
