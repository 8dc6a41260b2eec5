"""What the samples leave open about spins: who ended each, and what went on between two."""

from dataclasses import replace

import numpy as np

from simspt.engine.anchor.readings import Doubt, Judge, is_notable
from simspt.graph.calls import Trait, sites_that
from simspt.graph.graph import Graph
from simspt.graph.tables import OpKind
from simspt.support.arrays import Array, among, group_ids, lookup

_BUSY = 0.02  # Of the busiest thread's computation.
_BLURRED_PERIODS = 4


def with_settled_spins(graph: Graph, judge: Judge) -> Graph:
    spins = lookup(sites_that(Trait.SPINS, graph.sites), graph.ops.site, False)
    if not graph.timed or not spins.any():
        return graph
    return _with_settled_turns(_with_settled_wakers(graph, spins, judge), spins, judge)


def _with_settled_wakers(graph: Graph, spins: Array, judge: Judge) -> Graph:
    """Among several, the waker is a guess. A spin may wait for nothing, or keep its time."""
    ops, edges, threads = graph.ops, graph.edges, graph.threads
    node, _ = group_ids(threads.node)
    work = np.bincount(ops.thread, ops.work, len(threads))
    ranks = np.bincount(node[group_ids(node, threads.rank)[1]])
    company = np.maximum(ranks, np.bincount(node, work > _BUSY * work.max()))
    doubtful = spins & ((company > 2)[node[ops.thread]] | ~among(len(ops), edges.target))
    time = np.bincount(ops.thread[doubtful], (ops.end - ops.start)[doubtful])
    # One reading takes the edges away, and the other the time as well.
    is_open = np.full(2, is_notable(graph, time).any())
    is_tied, is_free = judge.decide(Doubt.SPINS, np.array([True, False]), is_open)
    if is_tied and not is_free:
        return graph
    ops = replace(ops, start=np.where(doubtful & is_free, ops.end, ops.start))
    return replace(graph, ops=ops, edges=edges.take(~doubtful[edges.target]))


def _with_settled_turns(graph: Graph, spins: Array, judge: Judge) -> Graph:
    """Where threads wait for each other in quick turns, samples show only how much each spins.

    Of two that compute at once, either may be the one that holds the run up. In one reading some
    spins keep their time, and in the other some wait for all that their waker does before it
    spins itself. Neither changes more time than there is of spinning, or of computing at once.
    """
    ops, edges = graph.ops, graph.edges
    stores = lookup(sites_that(Trait.STORES, graph.sites), ops.site, False)
    goes_on = (stores | (ops.kind == OpKind.COMPUTE)) & ~np.roll(graph.opens_thread, -1)
    stops = np.flatnonzero(~goes_on)
    stop = stops[np.searchsorted(stops, np.arange(len(ops)))]  # Each thread's next real call.
    length, gap = ops.end - ops.start, np.roll(ops.start[stop], -1) - ops.end
    blurred = spins & np.roll(spins[stop] & ~graph.opens_thread, -1)
    blurred &= np.minimum(length, gap) < _BLURRED_PERIODS * graph.notes.sample_period_ns
    rows = np.flatnonzero(blurred[edges.target] & blurred[stop[edges.source]])
    rows = rows[np.argsort(ops.end[edges.target[rows]], kind="stable")]
    source, target = edges.source[rows], edges.target[rows]
    at_once = np.minimum(ops.start[stop[source]] - ops.start[source], gap[target])
    spun, shared = length[target].sum(), at_once.sum()
    is_open = np.full(2, is_notable(graph, min(spun, shared)))
    is_tied, is_chain = judge.decide(Doubt.SHORT_SPINS, np.array([True, False]), is_open)
    if not is_tied:
        loose = rows[_evenly(len(rows), shared / spun)]
        return replace(graph, edges=edges.take(~among(len(edges), loose)))
    if is_chain:
        later = among(len(edges), rows[_evenly(len(rows), spun / shared)])
        moved = np.where(later, stop[edges.source], edges.source)
        return replace(graph, edges=replace(edges, source=moved))
    return graph


def _evenly(count: int, share: float) -> Array:
    """A mask with at least that share of its rows, spread over all."""
    return np.asarray(np.diff(np.ceil(np.arange(count + 1) * min(share, 1))) > 0)
