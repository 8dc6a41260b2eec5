"""A graph's tables as pandas frames, and the whole of it as a networkx graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, fields
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from simspt.graph.graph import Graph
from simspt.graph.sites import Site
from simspt.graph.tables import NONE, CollectiveKind, EdgeKind, OpKind
from simspt.support.arrays import Array, lookup, offsets
from simspt.support.errors import InputError, suggestion
from simspt.support.units import NS_PER_S

if TYPE_CHECKING:
    import networkx as nx


def frame(graph: Graph, table: str) -> pd.DataFrame:
    """Times are seconds from the run's beginning, and -1 marks a missing reference."""
    if table not in _FRAMES:
        raise InputError(f"A graph has no table {table!r}. {suggestion(table, _FRAMES)}")
    return _FRAMES[table](graph)


def site_frame(sites: Sequence[Site]) -> pd.DataFrame:
    names = [spec.name for spec in fields(Site) if spec.name != "addresses"]
    return pd.DataFrame([asdict(site) for site in sites], columns=names).astype({"line": "Int64"})


def _operations(graph: Graph) -> pd.DataFrame:
    ops, names = graph.ops, [site.name for site in graph.sites]
    first_thread = offsets(graph.threads.rank, graph.ranks)
    return pd.DataFrame(
        {
            "op": np.arange(len(ops)),
            "rank": graph.op_rank,
            "thread": ops.thread - first_thread[graph.op_rank],
            "kind": _words(ops.kind, OpKind),
            "site": _labels(ops.site, names),
            "site_id": _labels(ops.site, [site.id for site in graph.sites]),
            "region": _labels(lookup(graph.contexts.site, ops.context), names),
            "work_s": ops.work / NS_PER_S,
            "start_s": _seconds(graph, ops.start),
            "end_s": _seconds(graph, ops.end),
            "visits": ops.visits,
        }
    )


def _messages(graph: Graph) -> pd.DataFrame:
    sends, receives = graph.sends, graph.receives
    matched = np.flatnonzero(receives.send != NONE)
    receive = np.full(len(sends), NONE)
    receive[receives.send[matched]] = matched
    received_by = lookup(receives.done, receive)
    return pd.DataFrame(
        {
            "source": graph.op_rank[sends.post],
            "dest": sends.dest,
            "bytes": sends.size,
            "tag": sends.tag,
            "comm": sends.comm,
            "send_op": sends.post,
            "receive_op": received_by,
            "sent_s": _seconds(graph, graph.ops.start[sends.post]),
            "received_s": _seconds(graph, lookup(graph.ops.end, received_by, np.nan)),
        }
    )


def _collectives(graph: Graph) -> pd.DataFrame:
    members = graph.members
    return pd.DataFrame(
        {
            "collective": members.collective,
            "kind": _words(members.kind, CollectiveKind),
            "rank": graph.op_rank[members.post],
            "bytes": members.size,
            "is_root": members.is_root,
            "op": members.post,
            "start_s": _seconds(graph, graph.ops.start[members.post]),
            "end_s": _seconds(graph, lookup(graph.ops.end, members.done, np.nan)),
        }
    )


_FRAMES: dict[str, Callable[[Graph], pd.DataFrame]] = {
    "operations": _operations,
    "messages": _messages,
    "collectives": _collectives,
    "sites": lambda graph: site_frame(graph.sites),
}


def _seconds(graph: Graph, times: Array) -> Array:
    return np.asarray((times - graph.work_start.min()) / NS_PER_S)


def _words(codes: Array, kinds: type[IntEnum]) -> pd.Categorical:
    return pd.Categorical.from_codes(codes, [kind.name.lower() for kind in kinds])


def _labels(index: Array, labels: list[str]) -> pd.Categorical:
    codes, distinct = pd.factorize(np.array(labels, object))
    return pd.Categorical.from_codes(lookup(codes, index), distinct)


def digraph(graph: Graph) -> nx.DiGraph:
    """Nodes carry the columns of `operations`. Edges carry a `kind`, and maybe `bytes`.

    Each collective is one further node, `("collective", n)`, from its members' posting operations
    to the operations after their completion; a blocking one would otherwise make a cycle.
    """
    import networkx as nx

    result = nx.DiGraph()
    result.add_nodes_from(_operations(graph).set_index("op").to_dict("index").items())
    for kind, sources, targets, sizes in _dependencies(graph):
        for source, target, size in zip(sources, targets, sizes.tolist(), strict=True):
            if NONE not in (source, target):
                earlier = result.get_edge_data(source, target, {}).get("bytes", 0)
                result.add_edge(source, target, kind=kind, bytes=earlier + size)
    return result


def _dependencies(graph: Graph) -> Iterator[tuple[str, list[Any], list[Any], Array]]:
    following = np.arange(1, len(graph.ops) + 1)
    following[np.roll(graph.opens_thread, -1)] = NONE
    if graph.ordered:
        yield "order", list(range(len(following))), following.tolist(), np.zeros_like(following)
    for kind in EdgeKind:
        edges = graph.edges.take(graph.edges.kind == kind)
        yield kind.name.lower(), edges.source.tolist(), edges.target.tolist(), edges.size
    taken = graph.receives.take(graph.receives.send != NONE)
    sends = graph.sends.take(taken.send)
    yield "message", sends.post.tolist(), taken.done.tolist(), sends.size
    members = graph.members
    meetings: list[Any] = [("collective", number) for number in members.collective.tolist()]
    yield "collective", members.post.tolist(), meetings, members.size
    yield "collective", meetings, lookup(following, members.done).tolist(), members.size
