"""The communication that a program could plausibly do beside the computation after it.

A halo exchange, a send or a reduction may be. The input of a pipeline's stage, a broadcast or the
answer to a question is not, since the computation that follows is there to use it.
"""

import networkx as nx
import numpy as np

from simspt.analysis.explain.execution import Execution
from simspt.engine.anchor.exchanges import find_exchanges
from simspt.graph.calls import FROM_ROOT
from simspt.graph.graph import Graph
from simspt.support.arrays import NONE, Array, among, group_ids, lookup

_FEW = 0.1  # Of a rank's exchanges.
_TAKING_TURNS = 0.5  # Of its computation: so long even the busiest rank waits for late senders.


def hideable_groups(run: Execution, awaits: Array) -> list[Array]:
    """Sites that are overlapped together. `awaits` is true for the calls that could be."""
    graph, site = run.graph, run.graph.ops.site
    members = graph.members.take(lookup(awaits, graph.members.done, False))
    collectives = np.unique(site[members.done[~np.isin(members.kind, FROM_ROOT)]])
    calls = awaits & ~among(len(awaits), members.done) & (site != NONE)
    exchange = find_exchanges(graph, calls).number
    groups = [np.array([each]) for each in collectives.tolist() if each != NONE]
    for sites in _neighbouring_sites(graph, calls, exchange):
        if _is_hideable(run, calls & np.isin(site, sites), exchange):
            groups.append(sites)
    return groups


def _neighbouring_sites(graph: Graph, calls: Array, exchange: Array) -> list[Array]:
    """Those that share an exchange, or whose exchanges send both ways and meet."""
    op, site, receives = np.flatnonzero(calls), graph.ops.site, graph.receives
    follows = exchange[op[1:]] == exchange[op[:-1]]
    receives = receives.take((receives.send != NONE) & lookup(calls, receives.done, False))
    sent, count = graph.sends.done[receives.send], int(exchange[-1]) + 1
    meet = lookup(calls, sent, False) & among(count, exchange[receives.done])[exchange[sent]]
    a = site[np.append(op[:-1][follows], sent[meet])]
    b = site[np.append(op[1:][follows], receives.done[meet])]
    pairs, links = group_ids(a, b)[1], nx.Graph()
    links.add_nodes_from(np.unique(site[op]).tolist())
    links.add_edges_from(zip(a[pairs].tolist(), b[pairs].tolist(), strict=True))
    return [np.array(sorted(sites)) for sites in nx.connected_components(links)]


def _is_hideable(run: Execution, calls: Array, exchange: Array) -> bool:
    graph, timeline = run.graph, run.timeline
    receives = graph.receives.take(lookup(calls, graph.receives.done, False))
    receives = receives.take(receives.send != NONE)
    if not len(receives):
        return True
    rank, sends = graph.op_rank[receives.done], graph.sends
    # A send belongs to the exchange that posts it and to the one that awaits it.
    sending = among(int(exchange[-1]) + 1, exchange[sends.post], lookup(exchange, sends.done))
    if (np.bincount(rank, ~sending[exchange[receives.done]]) > _FEW * np.bincount(rank)).any():
        return False
    if _are_answers(graph, receives.send, receives.done, exchange).mean() > 0.5:
        return False
    late = np.zeros(len(calls))
    entered = timeline.call_start
    np.maximum.at(late, receives.done, entered[sends.post[receives.send]] - entered[receives.done])
    waiting, working = (
        np.bincount(graph.op_rank, time)[np.unique(rank)]
        for time in (late, timeline.work_end - timeline.work_start)
    )
    return bool((waiting < _TAKING_TURNS * working).any())


def _are_answers(graph: Graph, send: Array, done: Array, exchange: Array) -> Array:
    """For some messages: whether the sender first took what this exchange sent it, and computed."""
    sends, receives = graph.sends, graph.receives.take(graph.receives.send != NONE)
    asked, source = receives.send, graph.op_rank[sends.post[send]]
    pair, first = group_ids(
        np.append(exchange[done], exchange[sends.post[asked]]), np.append(source, sends.dest[asked])
    )
    taken_in = np.full(len(first), np.inf)
    np.minimum.at(taken_in, pair[len(done) :], lookup(exchange * 1.0, receives.done, np.inf))
    return np.asarray(taken_in[pair[: len(done)]] < exchange[sends.post[send]])
