"""A thread that hands out a job whenever any other ends, as under a semaphore.

Its turns stay in order, and each follows whichever result is next.
"""

from dataclasses import replace

import numpy as np

from simspt.engine.anchor.handlers import states_a_window, stays_full
from simspt.engine.anchor.readings import Doubt, Judge
from simspt.engine.anchor.results import (
    AT_ONCE_NS,
    LOOP_POLLS,
    Results,
    calls_named,
    find_results,
    may_collect,
    without_edges,
)
from simspt.graph.graph import Graph
from simspt.graph.tables import EdgeKind, Edges
from simspt.support.arrays import NONE, Array, among, lookup

_FEWEST = 3


def with_settled_collectors(graph: Graph, judge: Judge) -> Graph:
    """The edges of each thread that takes results as they come get a mailbox."""
    if not may_collect(graph):
        return graph
    gone, added = [], list[Edges]()
    for results in find_results(graph):
        if len(rows := _counted_rows(graph, results)) and _takes_any(graph, results, rows, judge):
            gone.append(results.edge[_replaced(graph, results, rows)])
            added.append(_turns(graph, results, rows, mailbox=len(added)))
    if not added:
        return graph
    # A call that gets a turn's edge still waits as long as it did.
    cut, more = without_edges(graph, np.concatenate(gone)), Edges.concatenate(added)
    start = np.where(among(len(graph.ops), more.target), graph.ops.start, cut.ops.start)
    edges = Edges.concatenate([cut.edges, more])
    return replace(cut, ops=replace(cut.ops, start=start), edges=edges)


def _counted_rows(graph: Graph, results: Results) -> Array:
    """For each result that could have come in any turn, the row by which it first came.

    Those that were still to come after the last turn could have, too.
    """
    ops, first = graph.ops, results.first_rows(results.is_final)
    is_taken = among(len(first), results.unit[results.takes_any])
    if not is_taken.any():
        return first[:0]
    last, came = first[is_taken].max(), ops.start[results.source]
    was_open = results.began < ops.end[results.target[last]] + AT_ONCE_NS
    return np.sort(first[is_taken | (was_open & (came[first] > came[last]))])


def _takes_any(graph: Graph, results: Results, rows: Array, judge: Judge) -> bool:
    target = results.target[rows]
    is_race = calls_named(graph, "wait for first", "as_completed")[results.target].any()
    if (len(rows) < _FEWEST and not is_race) or not results.came_in_turn(graph, rows):
        return False
    refills = ((target[0] < results.submits) & (results.submits < target[-1])).any()
    if results.in_event_loop:
        return not refills or states_a_window(graph, results) or stays_full(graph, results)
    if not results.is_polled:
        return True
    # A loop may as well poll for one in particular. Then it mostly takes them as they were begun.
    ended, began = graph.ops.end[target], results.began[results.unit[rows]]
    running = np.searchsorted(np.sort(began), ended) - np.arange(len(rows))
    overlap = running.max() + len(results.unclaimed) > 1
    is_open = np.array(refills and overlap and results.takes_any.sum() >= _FEWEST)
    is_likely = is_open & ((np.diff(began) < 0).any() or len(results.unclaimed) > 0)
    return bool(judge.decide(Doubt.POOLS, is_likely, is_open))


def _replaced(graph: Graph, results: Results, rows: Array) -> Array:
    """True for the edges that would tie a turn to one result, such as a child's early output."""
    target, polls = results.target, np.cumsum(calls_named(graph, *LOOP_POLLS))
    submit = lookup(results.submits, np.searchsorted(results.submits, target) - 1, 0)
    counts = np.isin(results.unit, results.unit[rows]) & (target <= target[rows[-1]])
    # The last turn has calls of its own after the first.
    counts |= (results.unit == results.unit[rows[-1]]) & (
        graph.ops.start[target] < graph.ops.end[target[rows[-1]]] + AT_ONCE_NS
    )
    return np.asarray(counts & (results.is_final | (polls[target] > polls[submit])))


def _turns(graph: Graph, results: Results, rows: Array, mailbox: int) -> Edges:
    """Where results came together, each submission still needs only one more."""
    ops, edges, submits = graph.ops, graph.edges.take(results.edge[rows]), results.submits
    target, used = edges.target.copy(), NONE
    for row, first in enumerate(np.searchsorted(submits, target, "right").tolist()):
        later, soon = max(first, used + 1), ops.end[target[row]] + AT_ONCE_NS
        used = later if later < len(submits) and ops.start[submits[later]] < soon else first
        if used > first and submits[used] - 1 > submits[used - 1]:
            target[row] = submits[used] - 1
    # Jobs that the thread never asked about are over before it ends.
    end = np.searchsorted(ops.thread, results.thread, "right") - 1
    rest, came = results.unclaimed, ops.start[results.unclaimed]
    rest = rest[
        (came > ops.start[results.source[results.takes_any]].max()) & (came < ops.start[end])
    ]
    return Edges(
        source=np.append(edges.source, rest),
        target=np.append(target, np.full(len(rest), end)),
        kind=np.array(EdgeKind.WAKES),
        lag=np.append(edges.lag, np.full(len(rest), np.nan)),
        mailbox=np.array(mailbox),
    )
