"""The dependencies of a tree while they are being decided, and the threads that stand in for
what the probe did not record."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from simspt.capture.trees.events import as_pairs, joined
from simspt.graph.draft import Pairs, renumber, wake_edges
from simspt.graph.graph import Graph
from simspt.graph.pools import rearranged
from simspt.graph.profile_tables import CpuTimes
from simspt.graph.tables import Edges, OpKind, Ops, Threads
from simspt.support.arrays import NONE, Array, among, group_ids, lookup, ranges


class ProcessCrew(NamedTuple):
    """A pool of processes."""

    takes: list[int]  # The calls with which its workers ask, in the order of the answers.
    site: int
    in_doubt: bool


class Wiring:
    """Operations keep the numbers that they have in `graph`, and new ones come after those."""

    def __init__(self, graph: Graph, links: Pairs) -> None:
        self.graph, ops = graph, graph.ops
        self.source, self.target = joined()
        self.start, self.kind, self.site = ops.start.copy(), ops.kind.copy(), ops.site.copy()
        self._added: list[dict[str, Any]] = []
        self._moves: list[tuple[int, int, int]] = []
        self._stand_ins: list[tuple[int, int]] = []
        self._links: list[tuple[int, int]] = []
        self._processes: list[int] = []
        self.add(links)

    def add(self, links: Pairs) -> None:
        edges = wake_edges(self.graph.ops, [links])
        self.source, self.target = joined((self.source, self.target), (edges.source, edges.target))

    def link(self, source: int, target: int) -> None:
        """Either may be a new operation. Only `unlink` takes it away again."""
        self._links.append((source, target))

    def into(self, ops: Array) -> Array:
        return np.asarray(among(len(self.start), ops)[self.target])

    def ready(self) -> Array:
        """When each call had been entered, and so had all that it follows."""
        ready = self.start.copy()
        np.maximum.at(ready, self.target, self.graph.ops.start[self.source])
        return ready

    def drop(self, links: Array) -> None:
        self.source, self.target = self.source[~links], self.target[~links]

    def cut(self, links: Array) -> None:
        """Drop these links, and the time that their targets waited for them."""
        np.maximum.at(self.start, self.target[links], self.graph.ops.start[self.source[links]])
        self.drop(links)

    def unlink(self, targets: Sequence[int]) -> None:
        self.drop(np.isin(self.target, targets))
        gone = set(targets)
        self._links = [link for link in self._links if link[1] not in gone]

    def add_thread(self, process: int, cause: int) -> tuple[int, int]:
        """One that begins as `cause` is entered, and its first operation."""
        self._processes.append(process)
        thread, time = (
            len(self.graph.threads) + len(self._processes) - 1,
            self.graph.ops.start[cause],
        )
        self.link(cause, first := self.add_op(thread, OpKind.BEGIN, time, time))
        return thread, first

    def add_op(self, thread: int, kind: OpKind, start: float, end: float, site: int = NONE) -> int:
        """A call with no work before it, at the end of a thread that was added."""
        row = {"thread": thread, "kind": kind, "site": site, "work": 0, "start": start, "end": end}
        self._added.append(row | {"visits": int(kind != OpKind.SYNC)})
        return len(self.start) + len(self._added) - 1

    def wait_like(self, op: int, recorded: Iterable[int]) -> None:
        """The new `op` was off its core whenever these calls were."""
        self._stand_ins += [(call, op) for call in recorded]

    def move(self, first: int, last: int) -> None:
        """To just after the operation that was last added."""
        self._moves.append((first, last, len(self._added) - 1))

    def finish(self, graph: Graph, index: Array) -> tuple[Graph, Array]:
        """All this in `graph`, where `index` finds the operations. Also their new numbers."""
        count, old = len(graph.ops), self.graph.ops
        columns = {name: getattr(graph.ops, name).copy() for name in ("start", "kind", "site")}
        for name, values in columns.items():
            changed = (getattr(self, name) != getattr(old, name)) & (index != NONE)
            values[index[changed]] = getattr(self, name)[changed]
        thread, turn = graph.ops.thread.copy(), np.arange(count + len(self._added), dtype=float)
        for first, last, after in self._moves:
            moved = np.arange(index[first], index[last] + 1)
            thread[moved] = self._added[after]["thread"]
            turn[moved] = count + after + np.linspace(0.1, 0.9, len(moved))
        ops = replace(graph.ops, thread=thread, **columns)
        index = np.append(index, np.arange(count, len(turn)))
        if self._added:
            ops = Ops.concatenate([ops, Ops.from_rows(self._added)])
            added = Threads(np.array(0), graph.threads.node[0], process=np.array(self._processes))
            threads, order = (
                Threads.concatenate([graph.threads, added]),
                np.lexsort((turn, ops.thread)),
            )
            times = self._times_of_stand_ins(graph.cpu_times, ops, index)
            graph = rearranged(graph, threads, ops, order, graph.workers)
            times = CpuTimes.concatenate([graph.cpu_times, renumber(times, np.argsort(order))])
            graph = replace(graph, cpu_times=times.take(np.argsort(times.op, kind="stable")))
            index = lookup(np.argsort(order), index)
        else:
            graph = replace(graph, ops=ops)
        source, target = joined((self.source, self.target), as_pairs(self._links))
        edges = wake_edges(graph.ops, [(index[source], index[target])])
        edges = edges.take(group_ids(edges.target, edges.source)[1])
        return replace(graph, edges=Edges.concatenate([graph.edges, edges])), index

    def _times_of_stand_ins(self, times: CpuTimes, ops: Ops, index: Array) -> CpuTimes:
        call, op = (index[side] for side in as_pairs(self._stand_ins))
        times = times.take(times.in_call)
        first, end = (np.searchsorted(times.op, call, side) for side in ("left", "right"))
        times, op = times.take(ranges(first, end - first)), np.repeat(op, end - first)
        return replace(times, op=op, before_end=times.before_end + ops.end[op] - ops.end[times.op])
