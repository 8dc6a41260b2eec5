"""The results of jobs and children that a Python thread takes, and which it takes as they come."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simspt.graph.calls import Trait, sites_that
from simspt.graph.graph import Graph
from simspt.graph.tables import EdgeKind
from simspt.support.arrays import NONE, Array, among, group_ids, largest_in_group, lookup

AT_ONCE_NS = 3e6
_FEWEST = 3


class Results(NamedTuple):
    """Those of one pool, or of all children, for one thread. Each row is an edge into it."""

    thread: int
    edge: Array  # In the order of their targets.
    unit: Array  # The job or child, from 0.
    is_final: Array  # Its source lies at the end of that.
    began: Array  # By unit.
    submits: Array  # The thread's calls that hand out more.
    unclaimed: Array  # The last operations of the pool's other jobs.


def calls_that_do(graph: Graph, trait: Trait) -> Array:
    """By operation."""
    return lookup(sites_that(trait, graph.sites), graph.ops.site, False)


def without_relays(graph: Graph) -> Graph:
    """A library's thread passes results on in any order, so each comes straight from its job."""
    ops, edges = graph.ops, graph.edges
    # Callbacks run there too, until it asks for the next.
    passes = calls_that_do(graph, Trait.RELAYS) & (ops.job == NONE)
    marks = np.flatnonzero(passes | calls_that_do(graph, Trait.TAKES_ANY) | graph.opens_thread)
    relays = passes[marks].repeat(np.diff(marks, append=len(ops))) & (ops.job == NONE)
    into = np.flatnonzero((ops.job[edges.source] != NONE) & (ops.job[edges.target] == NONE))
    rows = np.flatnonzero(relays[edges.source])
    if not len(into) or not len(rows):
        return graph
    into = into[np.lexsort((ops.start[edges.source[into]], edges.target[into]))]
    passed = edges.source[rows]
    heard = into[np.searchsorted(edges.target[into], passed, "right") - 1]
    given, got = edges.source[heard], edges.target[heard]
    fits = (ops.thread[got] == ops.thread[passed]) & (got < passed)
    source, lag = edges.source.copy(), edges.lag.copy()
    source[rows[fits]] = given[fits]
    lag[rows[fits]] = (ops.start[passed] - ops.start[given]).clip(0, AT_ONCE_NS)[fits]
    # Beyond that the relay was behind, as it waited for an earlier result or for the global lock.
    start, target = ops.start.copy(), edges.target[rows]
    is_late = fits & (ops.start[passed] > ops.start[given] + AT_ONCE_NS)
    np.maximum.at(start, target[is_late], np.minimum(ops.start[passed], ops.end[target])[is_late])
    return replace(
        graph, ops=replace(ops, start=start), edges=replace(edges, source=source, lag=lag)
    )


def find_results(graph: Graph) -> Iterator[Results]:
    ops, edges = graph.ops, graph.edges
    takes_any = calls_that_do(graph, Trait.TAKES_ANY) & (ops.job == NONE)
    is_wake = (edges.kind == EdgeKind.WAKES) & ~edges.is_deadline & (ops.job[edges.target] == NONE)
    taker, count = np.unique(
        ops.thread[edges.target[is_wake & takes_any[edges.target]]], return_counts=True
    )
    in_python = among(len(graph.threads), ops.thread[ops.under_gil])
    pool = np.append(graph.jobs.pool, np.full(len(graph.threads), NONE))
    for thread in taker[(count >= _FEWEST) & in_python[taker]].tolist():
        child = lookup(len(graph.jobs) + np.arange(len(graph.threads)), _children(graph, thread))
        unit = np.where(ops.job != NONE, ops.job, child[ops.thread])
        rows = np.flatnonzero(is_wake & (ops.thread[edges.target] == thread))
        rows = rows[unit[edges.source[rows]] != NONE]
        rows = rows[np.lexsort((ops.start[edges.source[rows]], edges.target[rows]))]
        of_pool = pool[unit[edges.source[rows]]]
        for each in np.unique(of_pool[takes_any[edges.target[rows]]]).tolist():
            is_member = lookup(pool == each, unit, False)
            found = _results(graph, thread, rows[of_pool == each], np.where(is_member, unit, NONE))
            if len(found.began) >= _FEWEST:
                yield found


def _results(graph: Graph, thread: int, rows: Array, unit_of_op: Array) -> Results:
    ops, edges = graph.ops, graph.edges
    source = edges.source[rows]
    unit, example = group_ids(unit_of_op[source])
    is_final = ops.start[source] > largest_in_group(unit, ops.start[source]) - AT_ONCE_NS
    known, first = np.unique(unit_of_op, return_index=True)
    began = ops.end[first[np.searchsorted(known, unit_of_op[source[example]])]]
    out = edges.take((ops.thread[edges.source] == thread) & (ops.thread[edges.target] != thread))
    submits = out.source[among(len(ops), first[known != NONE])[out.target]]
    process = graph.threads.process[ops.thread]
    if not len(submits) and process[source[0]] != graph.threads.process[thread]:
        # They go through other threads, and each may take several calls.
        submits = out.source[process[out.target] == graph.threads.process[thread]]
        submits = np.unique(submits[submits > edges.target[rows[0]]])
        sites, uses = np.unique(ops.site[submits], return_counts=True)
        often = submits[np.isin(ops.site[submits], sites[2 * uses > uses.max(initial=0)])]
        submits = out.source[np.isin(ops.site[out.source], ops.site[often[:1]])]
    others = np.setdiff1d(known[(known != NONE) & (known < len(graph.jobs))], unit_of_op[source])
    unclaimed = graph.job_ops[1][others] if len(others) else others
    return Results(thread, rows, unit, is_final, began, np.unique(submits), unclaimed)


def _children(graph: Graph, thread: int) -> Array:
    """By thread, the child of `thread` that it is, descends from or only waits for, or NONE."""
    ops, edges, count = graph.ops, graph.edges, len(graph.threads)
    starts = edges.take(graph.opens_thread[edges.target])
    parent = np.full(count, NONE)
    parent[ops.thread[starts.target]] = ops.thread[starts.source]
    child = np.where(
        (parent == thread) & ~among(count, graph.workers.thread), np.arange(count), NONE
    )
    while (heirs := (child == NONE) & (lookup(child, parent) != NONE)).any():
        child[heirs] = child[parent[heirs]]
    watcher, watched = ops.thread[edges.target], ops.thread[edges.source]
    process, is_idle = graph.threads.process, np.bincount(ops.thread, ops.work, count) < AT_ONCE_NS
    watches = (parent[watcher] == thread) & is_idle[watcher] & (child[watched] != NONE)
    watches &= (process[watcher] == process[thread]) & (process[watched] != process[thread])
    child[watcher[watches]] = child[watched[watches]]
    return child


def without_edges(graph: Graph, rows: Array) -> Graph:
    """Nor do their targets keep the time for which they waited for them."""
    ops, gone, start = graph.ops, graph.edges.take(rows), graph.ops.start.copy()
    came = np.minimum(ops.start[gone.source] + np.nan_to_num(gone.lag), ops.end[gone.target])
    np.maximum.at(start, gone.target, came)
    kept = ~among(len(graph.edges), rows)
    return replace(graph, ops=replace(ops, start=start), edges=graph.edges.take(kept))
