"""Making a graph: the draft that a reader fills, and the steps that all readers share."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np

from simspt.graph.columns import Table
from simspt.graph.graph import Graph
from simspt.graph.recording import TABLES, Notes
from simspt.graph.sites import SiteTable
from simspt.graph.tables import (
    ANY,
    CollectiveKind,
    EdgeKind,
    Edges,
    Holds,
    Members,
    OpKind,
    Ops,
    Receives,
    RunKind,
    Sends,
    Threads,
)
from simspt.support.arrays import (
    NONE,
    Array,
    among,
    group_ids,
    lookup,
    position_in_group,
    starts_run,
)

Pairs = tuple[Array, Array]  # Two columns of operations or rows. The first comes first.

_CYCLE_SHOWN = 6
_FEW_EDGES = 50_000  # Python goes through these sooner than scipy is imported.


class Draft:
    """A graph in the making. Each step of a reader adds its tables and says what it did."""

    def __init__(self, /, **provenance: Any) -> None:
        self.sites = SiteTable()
        self.provenance = provenance
        self.repairs: list[str] = []
        self.warnings: list[str] = []
        self.ignored: Counter[str] = Counter()
        self._parts: defaultdict[type[Table], list[Any]] = defaultdict(list)

    def add(self, *tables: Table) -> None:
        """Append rows. Each table of members numbers its own collectives from 0."""
        for table in tables:
            parts = self._parts[type(table)]
            if isinstance(table, Members):
                table = _numbered_after(table, parts)
            parts.append(table)

    @property
    def locks(self) -> int:
        """How many its holds have numbered so far."""
        return max((int(part.lock.max(initial=NONE)) + 1 for part in self._parts[Holds]), default=0)

    def finish(
        self,
        threads: Threads,
        ops: Ops,
        *,
        match: bool = True,
        kind: RunKind = RunKind.PROGRAM,
        **measures: Any,
    ) -> Graph:
        """The graph, as `assemble` makes it. `measures` are the other fields of its Notes."""
        tables: dict[str, Any] = {
            name: parts[0] if len(parts) == 1 else table.concatenate(parts)
            for name, table in TABLES.items()
            if (parts := self._parts[table])
        }
        notes = Notes(
            provenance=self.provenance,
            repairs=tuple(self.repairs),
            warnings=tuple(self.warnings),
            ignored=+self.ignored,
            **measures,
        )
        sites = self.sites.freeze()
        return assemble(threads, ops, match=match, sites=sites, kind=kind, notes=notes, **tables)


def assemble(threads: Threads, ops: Ops, *, match: bool = True, **parts: Any) -> Graph:
    """A graph from operations whose threads may be interleaved; `parts` are Graph's fields.

    Work given as NaN becomes the time since the previous call. MPI_Init and MPI_Finalize become
    barriers, unless they already belong to collectives. With `match`, receives are paired with
    sends by MPI's rules.
    """
    if (np.diff(ops.thread) < 0).any():
        order = np.argsort(ops.thread, kind="stable")
        new_index = np.empty(len(ops), np.int32)
        new_index[order] = np.arange(len(ops))
        ops = ops.take(order)
        for name, part in parts.items():
            if isinstance(part, Table) and len(part):
                parts[name] = part.take(order) if name == "origins" else renumber(part, new_index)
    if np.isnan(ops.work).any():
        gap = np.where(starts_run(ops.thread), 0.0, ops.start - np.roll(ops.end, 1))
        ops = replace(ops, work=np.where(np.isnan(ops.work), np.maximum(gap, 0), ops.work))
    if match and "sends" in parts and "receives" in parts:
        send = match_messages(threads, ops, parts["sends"], parts["receives"])
        parts["receives"] = replace(parts["receives"], send=send)
    parts["members"] = _with_startup_barriers(ops, parts.get("members") or Members.empty())
    return Graph(threads, ops, **parts)


def renumber(table: Any, new_index: Array, target: str = "ops") -> Any:
    """`table` with its references into `target` sent through `new_index`."""
    names = [name for name, refers_to in table.references().items() if refers_to == target]
    return replace(table, **{name: lookup(new_index, getattr(table, name)) for name in names})


def with_inserted(graph: Graph, before: Array, added: Ops) -> tuple[Graph, Array]:
    """Each goes `before` one of those rising operations. Also returns where the old ones went."""
    count = len(graph.ops)
    index = np.arange(count) + np.cumsum(np.bincount(before, minlength=count))
    tables = {name: renumber(table, index) for name, table in graph.filled().items()}
    order = np.insert(np.arange(count), before, count + np.arange(len(before)))
    tables["ops"] = Ops.concatenate([graph.ops, added]).take(order)
    return replace(graph, **tables), index


def noting(graph: Graph, *, repairs: Iterable[str] = (), warnings: Iterable[str] = ()) -> Graph:
    """`graph` with more to tell, after a repair of the whole."""
    notes = graph.notes
    repairs, warnings = (*notes.repairs, *repairs), (*notes.warnings, *warnings)
    return replace(graph, notes=replace(notes, repairs=repairs, warnings=warnings))


def number_channels(rank: Array, sends: Sends, receives: Receives) -> Array:
    """A number for the sender, receiver, communicator and tag of each send, and then each receive.

    `rank` is by operation.
    """
    return group_ids(
        np.concatenate([sends.comm, receives.comm]),
        np.concatenate([rank[sends.post], receives.source]),
        np.concatenate([sends.dest, rank[receives.post]]),
        np.concatenate([sends.tag, receives.tag]),
    )[0]


def match_messages(threads: Threads, ops: Ops, sends: Sends, receives: Receives) -> Array:
    """For each receive, the send that it took: messages of one channel never overtake."""
    channel = number_channels(threads.rank[ops.thread], sends, receives)
    post = np.concatenate([sends.post, receives.post])
    is_receive = np.arange(len(post)) >= len(sends)
    turn = _turns(threads, ops, post, 2 * channel + is_receive)
    message, first_row = group_ids(channel, turn)
    send = first_row[message[len(sends) :]]
    return np.where((send < len(sends)) & (receives.source != ANY), send, NONE)


def probes_before(ops: Ops, calls: Array, is_probe: Array, post: Array, sent: Array) -> Array:
    """The blocking probe, if any, that waited for the message of each receive posted in `post`.

    It is the one of `calls` just before the receive, if the message had been `sent` by its end.
    """
    before = lookup(calls, np.searchsorted(calls, post) - 1)
    waited = lookup(is_probe, before, False) & (sent <= ops.end[before])
    return np.where(waited & (ops.thread[before] == ops.thread[post]), before, NONE)


def number_collectives(
    threads: Threads, ops: Ops, post: Array, comm: Array, comm_rank: Array
) -> Array:
    """By call in `post`: each rank's n-th collective on a communicator is the same one."""
    return group_ids(comm, _turns(threads, ops, post, group_ids(comm, comm_rank)[0]))[0]


def whole_collectives(members: Members, comm_rank: Array, ranks: Array) -> tuple[Members, Array]:
    """The collectives that have all their `ranks`, in order, and a mask of the other members."""
    partial = np.bincount(members.collective)[members.collective] != ranks
    order = np.lexsort((comm_rank, members.collective))
    return without_collectives(members.take(order), partial[order]), partial


def without_collectives(members: Members, flagged: Array) -> Members:
    """Sorted `members`, less each collective that has a `flagged` one, and numbered anew."""
    kept = members.take(~any_in(members.collective, flagged))
    return replace(kept, collective=np.cumsum(starts_run(kept.collective)) - 1)


def dropping_collectives(graph: Graph, flagged: Array) -> Graph:
    """`graph` without each collective that has a `flagged` member."""
    kept, sizes = ~any_in(graph.members.collective, flagged), graph.member_sizes
    sizes = renumber(sizes.take(kept[sizes.member]), np.cumsum(kept) - 1, "members")
    return replace(graph, members=without_collectives(graph.members, flagged), member_sizes=sizes)


def of_mixed_kinds(members: Members) -> Array:
    """True for a member whose kind differs from that of the first in its collective."""
    collective, first = group_ids(members.collective)
    return np.asarray(members.kind != members.kind[first][collective])


def last_entries(members: Members, ops: Ops) -> Array:
    """By member, when the last of its collective made the call."""
    last = np.full(members.collective.max(initial=-1) + 1, -np.inf)
    np.maximum.at(last, members.collective, ops.start[members.post])
    return np.asarray(last[members.collective])


def thread_barriers(barrier: Array, op: Array) -> Members:
    """The operations with the same number in `barrier` meet there."""
    kind = np.array(CollectiveKind.THREAD_BARRIER)
    members = Members(collective=group_ids(barrier)[0], kind=kind, post=op, done=op)
    return members.take(np.lexsort((op, barrier)))


def wake_edges(ops: Ops, found: Iterable[Pairs]) -> Edges:
    """Edges from the calls that wake to those that they wake, where both are known.

    One that goes back in time is left out, as it could close a cycle. Some OpenMP runtimes report
    the end of a worker's part only when they next wake it.
    """
    source, target = map(np.concatenate, zip(*found, strict=True))
    edges = Edges(source=source, target=target, kind=np.array(EdgeKind.WAKES))
    edges = edges.take((source != NONE) & (target != NONE))
    in_time = ops.start[edges.source] <= ops.end[edges.target]
    return edges.take(in_time & (ops.thread[edges.source] != ops.thread[edges.target]))


def closed_pairs(order: Array, opens: Array, group: Array) -> Pairs:
    """Each row that `opens` something, such as a hold or a request, and the row that closes it.

    That is the next in `order`, if it is in the same group and opens nothing itself.
    """
    this, following = order[:-1], order[1:]
    closed = opens[this] & ~opens[following] & (group[this] == group[following])
    return this[closed], following[closed]


def any_in(group: Array, flag: Array) -> Array:
    """True for every row of a group in which some row is flagged."""
    return np.asarray(among(int(group.max(initial=NONE)) + 1, group[np.flatnonzero(flag)])[group])


def find_cycle(edges: Edges, count: int) -> list[int]:
    """The operations of one dependency cycle, each needing the next. Empty if there is none."""
    if (edges.source < edges.target).all():
        return []
    if len(edges) > _FEW_EDGES:
        cycle_of = cycles_of(edges, count)
        edges = edges.take(cycle_of[edges.source] == cycle_of[edges.target])
    sorter: TopologicalSorter[int] = TopologicalSorter()
    for source, target in zip(edges.source.tolist(), edges.target.tolist(), strict=True):
        sorter.add(target, source)
    try:
        sorter.prepare()
    except CycleError as error:
        cycle: list[int] = error.args[1][:0:-1]
        first = cycle.index(min(cycle))
        return cycle[first:] + cycle[:first]
    return []


def cycles_of(edges: Edges, count: int) -> Array:
    """For each of so many operations, a number that only those on a cycle with it share."""
    from scipy.sparse import csgraph, csr_matrix

    links = csr_matrix((np.ones(len(edges), bool), (edges.source, edges.target)), (count, count))
    return np.asarray(csgraph.connected_components(links, connection="strong")[1])


def describe_cycle(names: list[str]) -> str:
    """`a needs b needs a`, shortened if long."""
    shown = names if len(names) <= _CYCLE_SHOWN else [*names[: _CYCLE_SHOWN - 1], "…"]
    return " needs ".join([*shown, names[0]])


def _turns(threads: Threads, ops: Ops, post: Array, group: Array) -> Array:
    """How many of its group were posted earlier. Only the clock can order a rank's threads."""
    if len(threads) > threads.rank[-1] + 1 and not np.isnan(ops.start[0]):
        order = np.lexsort((post, ops.start[post]))
    else:
        order = np.argsort(post, kind="stable")
    turn = np.empty(len(post), np.int64)
    turn[order] = position_in_group(group[order])
    return turn


def _numbered_after(members: Members, earlier: Iterable[Members]) -> Members:
    first = max((int(part.collective.max(initial=-1)) + 1 for part in earlier), default=0)
    return replace(members, collective=members.collective + first) if first else members


def _with_startup_barriers(ops: Ops, members: Members) -> Members:
    for kind in (OpKind.INIT, OpKind.FINALIZE):
        calls = np.flatnonzero(ops.kind == kind)
        if len(calls) > 1 and not (ops.kind[members.post] == kind).any():
            barrier = Members(np.array(0), np.array(CollectiveKind.BARRIER), calls, calls)
            members = Members.concatenate([members, _numbered_after(barrier, [members])])
    return members
