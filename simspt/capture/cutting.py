"""Cutting a run that ended early at a point where nothing waits for what is missing."""

from dataclasses import replace

import numpy as np

from simspt.graph.draft import renumber
from simspt.graph.graph import Graph
from simspt.graph.tables import NONE, OpKind
from simspt.support.arrays import Array, lookup, offsets, starts_run


def cut(graph: Graph, stranded: Array) -> Graph:
    """The longest beginning of each thread whose causes are all recorded.

    `stranded` are operations that completed a collective which not every rank is known to reach.
    """
    kept = _consistent(graph, stranded)
    index = np.where(kept, np.cumsum(kept) - 1, NONE)
    receives = graph.receives
    receives = receives.take(kept[receives.post] & _sent(graph, kept))
    has_receiver = np.zeros(len(graph.sends), bool)
    has_receiver[receives.send] = True
    receives = renumber(receives, np.cumsum(has_receiver) - 1, "sends")
    members = graph.members.take(_all_arrived(graph, kept))
    members = replace(members, collective=np.cumsum(starts_run(members.collective)) - 1)
    edges, holds, samples = graph.edges, graph.holds, graph.samples
    return replace(
        graph,
        ops=graph.ops.take(kept),
        sends=renumber(graph.sends.take(has_receiver), index),
        receives=renumber(receives, index),
        members=renumber(members, index),
        edges=renumber(edges.take(kept[edges.source] & kept[edges.target]), index),
        holds=renumber(holds.take(kept[holds.release]), index),
        samples=renumber(samples.take(kept[samples.op]), index),
    )


def _consistent(graph: Graph, stranded: Array) -> Array:
    ops, receives, members, edges = graph.ops, graph.receives, graph.members, graph.edges
    limit = offsets(ops.thread, len(graph.threads))[1:]
    lost = np.concatenate([stranded, np.flatnonzero(ops.kind == OpKind.FINALIZE)])
    while True:
        lost = lost[lost != NONE]
        np.minimum.at(limit, ops.thread[lost], lost)
        kept = np.arange(len(ops)) < limit[ops.thread]
        unsent = ~_sent(graph, kept)
        lost = np.concatenate(
            [
                receives.done[unsent],
                receives.probe[unsent],
                members.done[~_all_arrived(graph, kept)],
                edges.target[~kept[edges.source]],
            ]
        )
        if not lookup(kept, lost, False).any():
            return np.asarray(kept)


def _sent(graph: Graph, kept: Array) -> Array:
    return lookup(kept[graph.sends.post], graph.receives.send, False)


def _all_arrived(graph: Graph, kept: Array) -> Array:
    members = graph.members
    absent = np.bincount(members.collective, ~kept[members.post])
    return np.asarray(absent[members.collective] == 0)
