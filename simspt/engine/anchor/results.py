"""The results of jobs and children that a thread takes, and which it takes as they come."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simspt.graph.calls import WAIT_LOOP, Trait, sites_that
from simspt.graph.graph import Graph
from simspt.graph.tables import EdgeKind, OpKind
from simspt.support.arrays import NONE, Array, among, group_ids, largest_in_group, lookup

AT_ONCE_NS = 3e6
LOOP_POLLS = ("epoll_wait", "epoll_pwait")
_STRAYS = 0.2  # Of the waits, as a busy host can hold up any.


class Results(NamedTuple):
    """Those of one pool, or of all children, for one thread. Each row is an edge into it."""

    thread: int
    edge: Array  # In the order of their targets.
    source: Array
    target: Array
    unit: Array  # The job or child, from 0.
    is_final: Array  # Its source lies at the end of that.
    takes_any: Array  # Its target would have been content with another.
    began: Array  # By unit.
    submits: Array  # The thread's calls that hand out more.
    unclaimed: Array  # The last operations of the pool's other jobs.
    is_polled: bool  # The calls do not say that any would do.
    in_event_loop: bool

    def first_rows(self, chosen: Array) -> Array:
        """By unit, the first of its `chosen` rows, or NONE."""
        first = np.full(len(self.began), NONE)
        first[self.unit[chosen][::-1]] = np.flatnonzero(chosen)[::-1]
        return first

    def came_in_turn(self, graph: Graph, rows: Array) -> bool:
        """Whether the thread never slept on while a result that it took later was there."""
        ops, came = graph.ops, graph.ops.start[self.source[rows]]
        entered, woke = graph.work_start[self.target[rows]], ops.end[self.target[rows]]
        entered = entered if self.is_polled else ops.start[self.target[rows]]
        other = np.append(np.minimum.accumulate(came[::-1])[::-1][1:], np.inf)
        overslept = came - np.maximum(other, entered) > AT_ONCE_NS + 2 * (woke - came).clip(0)
        return bool(overslept.sum() <= _STRAYS * (came > entered).sum())


def calls_that_do(graph: Graph, trait: Trait) -> Array:
    """By operation."""
    return lookup(sites_that(trait, graph.sites), graph.ops.site, False)


def calls_named(graph: Graph, *calls: str) -> Array:
    return lookup(np.array([s.call in calls for s in graph.sites], bool), graph.ops.site, False)


def may_collect(graph: Graph) -> bool:
    has_waits = graph.timed and len(graph.edges) > 1 and len(graph.threads) > graph.ranks
    return bool(has_waits and not (graph.ops.echo != NONE).any())


def without_relays(graph: Graph) -> Graph:
    """Python's own threads pass results on in any order, so each comes straight from its job."""
    ops, edges = graph.ops, graph.edges
    if not len(graph.jobs) or not ops.under_gil.any():
        return graph
    into = np.flatnonzero((ops.job[edges.source] != NONE) & (ops.job[edges.target] == NONE))
    rows = np.flatnonzero(_are_relayed(graph))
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
    edges = replace(edges, source=source, lag=lag)
    return replace(graph, ops=replace(ops, start=start), edges=edges)


def _are_relayed(graph: Graph) -> Array:
    """By edge. A pool's thread also runs callbacks, and a worker's queue has a writer."""
    ops, edges, process = graph.ops, graph.edges, graph.threads.process
    applies = np.array([site.function == "ApplyResult._set" for site in graph.sites], bool)
    passes = calls_that_do(graph, Trait.RELAYS) | lookup(applies, ops.site, False)
    marks = np.flatnonzero(passes | calls_that_do(graph, Trait.TAKES_ANY) | graph.opens_thread)
    relays = passes[marks].repeat(np.diff(marks, append=len(ops)))[edges.source]
    sender, receiver = ops.thread[edges.source], ops.thread[edges.target]
    feeds = np.isin(process, process[graph.workers.thread]) & _are_idle(graph)
    feeds &= ~among(len(process), graph.workers.thread)
    writes = calls_named(graph, "write")[edges.source] & (ops.job[edges.target] == NONE)
    relays |= feeds[sender] & writes & (process[sender] != process[receiver])
    return np.asarray(relays & (ops.job[edges.source] == NONE))


def _are_idle(graph: Graph) -> Array:
    """By thread."""
    work = np.bincount(graph.ops.thread, graph.ops.work, len(graph.threads))
    return np.asarray(work < max(AT_ONCE_NS, work.max() / 20))


def find_results(graph: Graph) -> Iterator[Results]:
    ops, edges = graph.ops, graph.edges
    in_python = among(len(graph.threads), ops.thread[ops.under_gil])[ops.thread]
    loops = np.array([site.name.endswith(WAIT_LOOP) for site in graph.sites], bool)
    says_so = calls_that_do(graph, Trait.TAKES_ANY) & in_python
    polls = lookup(loops, ops.site, False) | (
        (ops.visits > 1) & (ops.kind == OpKind.SYNC) & in_python
    )
    is_wake = (edges.kind == EdgeKind.WAKES) & ~edges.is_deadline & (ops.job[edges.target] == NONE)
    pool = np.append(graph.jobs.pool, np.full(len(graph.threads), NONE))
    for thread in np.unique(ops.thread[edges.target[is_wake & (says_so | polls)[edges.target]]]):
        child = lookup(len(graph.jobs) + np.arange(len(graph.threads)), _children(graph, thread))
        unit = np.where(ops.job != NONE, ops.job, child[ops.thread])
        rows = np.flatnonzero(is_wake & (ops.thread[edges.target] == thread))
        rows = rows[unit[edges.source[rows]] != NONE]
        rows = rows[np.lexsort((ops.start[edges.source[rows]], edges.target[rows]))]
        of_pool = pool[unit[edges.source[rows]]]
        for each in np.unique(of_pool[(says_so | polls)[edges.target[rows]]]).tolist():
            members = np.where(lookup(pool == each, unit, False), unit, NONE)
            found = _results(graph, rows[of_pool == each], members)
            # Each child has a pipe of its own.
            is_own = calls_named(graph, "read", "poll")[found.target] & (each == NONE)
            takes_any = (says_so[found.target] & ~is_own) | found.in_event_loop
            is_polled = not takes_any.any()
            takes_any = polls[found.target] & ~is_own if is_polled else takes_any
            yield found._replace(takes_any=takes_any & found.is_final, is_polled=is_polled)


def _results(graph: Graph, rows: Array, unit_of_op: Array) -> Results:
    ops, edges = graph.ops, graph.edges
    source, target = edges.source[rows], edges.target[rows]
    thread, (unit, example) = int(ops.thread[target[0]]), group_ids(unit_of_op[source])
    known, first = np.unique(unit_of_op, return_index=True)
    out = edges.take((ops.thread[edges.source] == thread) & (ops.thread[edges.target] != thread))
    submits = out.source[among(len(ops), first[known != NONE])[out.target]]
    process = graph.threads.process[ops.thread]
    if not len(submits) and process[source[0]] != graph.threads.process[thread]:
        # They go through other threads, and each may take several calls.
        submits = out.source[process[out.target] == graph.threads.process[thread]]
        submits = np.unique(submits[submits > target[0]])
        sites, uses = np.unique(ops.site[submits], return_counts=True)
        often = submits[np.isin(ops.site[submits], sites[2 * uses > uses.max(initial=0)])]
        submits = out.source[np.isin(ops.site[out.source], ops.site[often[:1]])]
    others = np.setdiff1d(known[(known != NONE) & (known < len(graph.jobs))], unit_of_op[source])
    return Results(
        thread=thread,
        edge=rows,
        source=source,
        target=target,
        unit=unit,
        is_final=ops.start[source] > largest_in_group(unit, ops.start[source]) - AT_ONCE_NS,
        takes_any=np.zeros(len(rows), bool),
        began=ops.end[first[np.searchsorted(known, unit_of_op[source[example]])]],
        submits=np.unique(submits),
        unclaimed=graph.job_ops[1][others] if len(others) else others,
        is_polled=False,
        in_event_loop=bool(calls_named(graph, *LOOP_POLLS)[target].any() & ops.under_gil.any()),
    )


def _children(graph: Graph, thread: int) -> Array:
    """By thread, the child of `thread` that it is, descends from or only waits for, or NONE."""
    ops, edges, count = graph.ops, graph.edges, len(graph.threads)
    starts = edges.take(graph.opens_thread[edges.target])
    parent = np.full(count, NONE)
    parent[ops.thread[starts.target]] = ops.thread[starts.source]
    is_child = (parent == thread) & ~among(count, graph.workers.thread)
    child = np.where(is_child, np.arange(count), NONE)
    while (heirs := (child == NONE) & (lookup(child, parent) != NONE)).any():
        child[heirs] = child[parent[heirs]]
    watcher, watched = ops.thread[edges.target], ops.thread[edges.source]
    process = graph.threads.process
    watches = (parent[watcher] == thread) & _are_idle(graph)[watcher] & (child[watched] != NONE)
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
