"""A thread that takes whichever result comes first, as with `as_completed` or under a semaphore.

If it only works on each, that work moves with its result. If it also hands out more, its turns stay
in order, and each follows whichever result is next.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from simspt.engine.anchor.readings import Doubt, Judge, is_notable
from simspt.engine.anchor.results import (
    AT_ONCE_NS,
    Results,
    calls_that_do,
    find_results,
    without_edges,
    without_relays,
)
from simspt.graph.calls import Trait, sites_that
from simspt.graph.graph import Graph
from simspt.graph.pools import Takes, with_pools
from simspt.graph.tables import EdgeKind, Edges, PoolKind, Pools
from simspt.support.arrays import NONE, Array, among, lookup

_FEWEST = 3
_HAND_OUT_TO_ANY = ("Semaphore.release", "Queue.get_nowait", "asyncio.wait")  # Those of asyncio.
_HANDLER_NS = 1e6  # A library takes less for each result.


def _may_collect(graph: Graph) -> bool:
    has_calls = graph.timed and sites_that(Trait.TAKES_ANY, graph.sites).any()
    return bool(has_calls and graph.ops.under_gil.any())


def _named(graph: Graph, *calls: str) -> Array:
    return lookup(np.array([site.call in calls for site in graph.sites]), graph.ops.site, False)


def with_result_handlers(graph: Graph) -> Graph:
    """`graph` with a pool of one for each loop that works on results and hands out nothing."""
    if not _may_collect(graph):
        return graph
    graph = without_relays(graph)
    loops, claimed = [], graph.ops.job != NONE
    for takes, idle in (loop for each in find_results(graph) for loop in _loops(graph, each)):
        if not claimed[takes[0] : takes[-1] + 1].any():
            claimed[takes[0] : takes[-1] + 1] = True
            loops.append((takes, idle))
    if not loops:
        return graph
    takes, idle = zip(*loops, strict=True)
    pools = Pools(np.array(PoolKind.EVENTS), graph.ops.site[[each[0] for each in takes]])
    pool = np.repeat(np.arange(len(takes)), [*map(len, takes)])
    graph = without_edges(graph, np.concatenate(idle))
    return with_pools(graph, pools, Takes(pool, np.concatenate(takes)))


def _first_rows(results: Results, chosen: Array) -> Array:
    """By unit, the first of its `chosen` rows, or NONE."""
    first = np.full(len(results.began), NONE)
    first[results.unit[chosen][::-1]] = np.flatnonzero(chosen)[::-1]
    return first


def _loops(graph: Graph, results: Results) -> Iterator[tuple[Array, Array]]:
    """The calls that begin each handler and end the last, and the edges that it can do without."""
    ops, target = graph.ops, graph.edges.target[results.edge]
    is_any = calls_that_do(graph, Trait.TAKES_ANY) & ~_named(graph, "Semaphore.acquire")
    noticed = _first_rows(results, results.is_final & is_any[target])
    opened = _first_rows(results, _named(graph, "Future.result", "Future.exception")[target])
    units = np.flatnonzero(noticed != NONE)
    units = units[np.argsort(noticed[units])]
    earliest = np.minimum.accumulate(results.began[units][::-1])[::-1]
    rounds = np.flatnonzero(earliest[1:] > ops.end[target[noticed[units[:-1]]]]) + 1
    for own in (each for each in np.split(units, rounds) if len(each) >= _FEWEST):
        opens_each = (opened[own] != NONE).all() and opened[own].min() < noticed[own].max()
        opens_each |= (opened[own] != NONE).all() and not np.ptp(target[noticed[own]])
        rows = np.sort((opened if opens_each else noticed)[own])
        takes = target[rows]
        hands_out = (takes[0] < results.submits) & (results.submits < takes[-1])
        if hands_out.any() or not np.diff(takes).all():
            continue
        end = _end_of_last(graph, takes)
        work = ops.work[takes[0] + 1 : end + 1].sum()
        if end > takes[-1] and work > _HANDLER_NS * len(takes) and is_notable(graph, work):
            is_idle = np.isin(results.unit, own) & results.is_final & (target <= end)
            is_idle &= (
                target
                != lookup(target, _first_rows(results, among(len(target), rows)))[results.unit]
            )
            yield np.append(takes, end), results.edge[is_idle]


def _end_of_last(graph: Graph, takes: Array) -> int:
    """The last handler goes on for as long as it runs the same code as the others."""
    ops = graph.ops
    last = int(np.searchsorted(ops.thread, ops.thread[takes[0]], "right")) - 1
    rest = np.arange(takes[-1] + 1, last + 1)
    is_known = np.isin(ops.site[rest], ops.site[takes[0] + 1 : takes[-1]])
    is_known |= (ops.site[rest] == NONE) | _named(graph, "take_gil")[rest]
    is_known &= (ops.job[rest] == NONE) & ~among(len(ops), graph.edges.source)[rest]
    end = int(np.append(rest[~is_known], last)[0])
    return end - int(ops.job[end] != NONE)


def with_settled_collectors(graph: Graph, judge: Judge) -> Graph:
    """The edges of each thread that takes results as they come get a mailbox."""
    if not _may_collect(graph):
        return graph
    gone, added = [], list[Edges]()
    for results in find_results(graph):
        rows = _counted_rows(graph, results)
        if len(rows) >= _FEWEST and _takes_any(graph, results, rows, judge):
            gone.append(results.edge[_replaced(graph, results, rows)])
            added.append(_turns(graph, results, rows, mailbox=len(added)))
    if not added:
        return graph
    # A call that gets a turn's edge still waits as long as it did.
    cut, more = without_edges(graph, np.concatenate(gone)), Edges.concatenate(added)
    start = np.where(among(len(graph.ops), more.target), graph.ops.start, cut.ops.start)
    return replace(
        cut, ops=replace(cut.ops, start=start), edges=Edges.concatenate([cut.edges, more])
    )


def _counted_rows(graph: Graph, results: Results) -> Array:
    """For each result that could have come in any turn, the row by which it first came.

    Those that were still to come after the last turn could have, too.
    """
    edges, first = graph.edges.take(results.edge), _first_rows(results, results.is_final)
    is_any = calls_that_do(graph, Trait.TAKES_ANY)[edges.target] & results.is_final
    is_taken = among(len(first), results.unit[is_any])
    if not is_taken.any():
        return first[:0]
    last = first[is_taken].max()
    was_open = results.began < graph.ops.end[edges.target[last]] + AT_ONCE_NS
    was_open &= graph.ops.start[edges.source[first]] > graph.ops.start[edges.source[last]]
    return np.sort(first[is_taken | was_open])


def _takes_any(graph: Graph, results: Results, rows: Array, judge: Judge) -> bool:
    """An event loop may as well run fixed chains of jobs. Then one ends while others go on."""
    ops, target, submits = graph.ops, graph.edges.target[results.edge[rows]], results.submits
    own = ops.thread == results.thread
    is_loop = _named(graph, "epoll_wait", "epoll_pwait")[graph.edges.target[results.edge]].any()
    is_stated = 2 * (_named(graph, *_HAND_OUT_TO_ANY) & own).sum() > len(rows)
    refills = submits[submits > target[0]][: len(target)]
    if not is_loop or is_stated or not len(refills):
        return True
    asleep = np.cumsum((ops.end - ops.start) * calls_that_do(graph, Trait.TAKES_ANY))
    is_full = (asleep[refills] - asleep[target[: len(refills)]] < AT_ONCE_NS).all()
    running = np.searchsorted(np.sort(results.began), ops.end[target]) - np.arange(len(target))
    return bool(judge.decide(Doubt.POOLS, np.array(is_full), np.array(running.max() > 1)))


def _replaced(graph: Graph, results: Results, rows: Array) -> Array:
    """True for the edges that would tie a turn to one result, such as a child's early output."""
    target = graph.edges.target[results.edge]
    polls = np.cumsum(_named(graph, "epoll_wait", "epoll_pwait"))
    submit = (
        results.submits[np.searchsorted(results.submits, target) - 1] if len(results.submits) else 0
    )
    is_polled = polls[target] > polls[submit]
    counts = np.isin(results.unit, results.unit[rows])
    return np.asarray(counts & (results.is_final | is_polled) & (target <= target[rows[-1]]))


def _turns(graph: Graph, results: Results, rows: Array, mailbox: int) -> Edges:
    """Where results came together, each submission still needs only one more."""
    ops, edges, submits = graph.ops, graph.edges.take(results.edge[rows]), results.submits
    target, used = edges.target.copy(), NONE
    for row, first in enumerate(np.searchsorted(submits, target, "right").tolist()):
        later = max(first, used + 1)
        is_soon = (
            later < len(submits) and ops.start[submits[later]] < ops.end[target[row]] + AT_ONCE_NS
        )
        used = later if is_soon else first
        if used > first and submits[used] - 1 > submits[used - 1]:
            target[row] = submits[used] - 1
    # Jobs that the thread never asked about are over before it ends.
    end = np.searchsorted(ops.thread, results.thread, "right") - 1
    last = edges.source[calls_that_do(graph, Trait.TAKES_ANY)[edges.target]]
    rest, came = results.unclaimed, ops.start[results.unclaimed]
    rest = rest[(came > ops.start[last].max(initial=-np.inf)) & (came < ops.start[end])]
    return Edges(
        source=np.append(edges.source, rest),
        target=np.append(target, np.full(len(rest), end)),
        kind=np.array(EdgeKind.WAKES),
        lag=np.append(edges.lag, np.full(len(rest), np.nan)),
        mailbox=np.array(mailbox),
    )
