"""A long run as a sequence of parts, of which only one need be in memory.

Each part is a valid graph with the run's whole `SHARED` tables and sites, and the run's own
timestamps. A thread's operations go on from part to part, and a part may hold none of a thread.
Every other row is in exactly one part. Where it refers to a call of an earlier part, as a receive
may that was posted long ago, the part begins with an *echo* of that call: an operation with no
work, no visits and no length, whose `echo` is the call's place in its thread.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, repeat
from typing import Any

import numpy as np

from simspt.graph.columns import Table
from simspt.graph.cuts import find_cuts, last_call, pool_homes, stretch_homes
from simspt.graph.graph import Graph
from simspt.graph.recording import TABLES, Notes
from simspt.graph.sites import Site
from simspt.graph.tables import Ops, RunKind, Stretches, Threads
from simspt.support.arrays import NONE, Array, lookup, offsets, ranges, starts_run
from simspt.support.memory import SHORTER_RUN, reserve
from simspt.support.text import counted

PART_OPERATIONS = 500_000
LONG_OPERATIONS = 2_000_000  # A shorter run is one part.
SHARED = ("threads", "contexts", "paths", "communicators", "axes")
_BYTES_AN_OPERATION = 200  # Of the parts and of their join, with the rows that go with it.
_SORTED_BY = {"sends": "post", "receives": "post", "accesses": "post"}
_SORTED_BY |= dict.fromkeys(("samples", "cpu_times", "counters"), "op")


@dataclass(frozen=True, eq=False, repr=False)
class LongRun:
    """A run whose parts are read when they are asked for."""

    threads: Threads
    sites: tuple[Site, ...]
    notes: Notes
    sizes: Sequence[int]  # The operations of each part.
    read: Callable[[int], Graph]
    kind: RunKind = RunKind.PROGRAM
    stated_weights: Sequence[float] = ()  # How many like it, one after another, each stands for.
    # What has been worked out from all the parts, so that no second analysis reads them for it.
    findings: dict[type, Any] = field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        return f"<LongRun: {self.ranks} ranks, {self.operations} operations, {len(self)} parts>"

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[Graph]:
        return map(self.part, range(len(self)))

    @property
    def ranks(self) -> int:
        return int(self.threads.rank[-1]) + 1

    @cached_property
    def weights(self) -> tuple[float, ...]:
        return tuple(self.stated_weights) or (1,) * len(self)

    @property
    def operations(self) -> int:
        """With each part counted as often as its weight says."""
        return round(float(np.dot(self.sizes, self.weights)))

    def part(self, number: int) -> Graph:
        return self.read(number)

    def whole(self) -> Graph:
        """One graph, if that fits. Timestamps cannot repeat, so weights then become stretches."""
        first = self.part(0)
        size = sum(self.sizes) if first.timed else self.operations
        work = f"Holding all {counted(size, 'operation')} of this run at once"
        reserve(_BYTES_AN_OPERATION * size, work, SHORTER_RUN)
        parts: Iterable[Graph] = chain([first], map(self.part, range(1, len(self))))
        if first.timed:
            parts = map(_as_stretch, parts, self.weights)
        else:
            parts = chain.from_iterable(map(repeat, parts, map(round, self.weights)))
        return joined(parts, self.notes)


def in_parts(graph: Graph, size: int | None = None) -> LongRun:
    """The first recording of `graph`, in parts of about `size` operations where it can be cut."""
    if size is None:
        is_long = len(graph.ops) > LONG_OPERATIONS and not len(graph.stretches)
        is_long &= not (len(graph.device_work) or len(graph.group_transfers))
        size = PART_OPERATIONS if is_long else len(graph.ops)
    bounds = offsets(graph.ops.thread, len(graph.threads))
    cuts = [bounds[:-1], *find_cuts(graph, size), bounds[1:]]
    sizes = np.diff(np.sum(cuts, axis=1)).tolist()

    def read(number: int) -> Graph:
        if len(sizes) == 1:
            return graph.recordings[0]
        return between(graph, cuts[number], cuts[number + 1])

    return LongRun(graph.threads, graph.sites, graph.notes, sizes, read, graph.kind)


def between(graph: Graph, start: Array, end: Array, earlier: Array | int = 0) -> Graph:
    """The part of `graph` from one cut to another.

    `graph` may itself be the rest of a run, whose threads have so many `earlier` operations.
    """
    ops = graph.ops
    inside = np.zeros(len(ops), bool)
    inside[ranges(start, end - start)] = True
    kept = {name: inside[home] for name, home in _homes(graph).items()}
    tables: dict[str, Any] = {name: getattr(graph, name).take(rows) for name, rows in kept.items()}
    sends = tables["sends"]
    if (is_late := sends.done >= end[ops.thread[sends.done]]).any():
        later = np.where(is_late, _places(graph, sends.done, earlier), sends.done_later)
        tables["sends"] = replace(sends, done=np.where(is_late, NONE, sends.done), done_later=later)
    kept["ops"] = inside & (ops.echo == NONE)
    for table in tables.values():
        for name, target in table.references().items():
            if target == "ops":
                kept["ops"][(op := getattr(table, name))[op != NONE]] = True
    tables["ops"] = ops.take(op := np.flatnonzero(kept["ops"]))
    if not inside[op].all():
        place = np.where(inside[op], ops.echo[op], _places(graph, op, earlier))
        tables["ops"] = as_echoes(tables["ops"], place)
    members = tables["members"]
    tables["members"] = replace(members, collective=np.cumsum(starts_run(members.collective)) - 1)
    targets = {target for table in tables.values() for target in table.references().values()}
    index = {name: np.cumsum(kept[name], dtype=np.int32) - 1 for name in targets & kept.keys()}
    tables = {name: _renumbered(table, index) for name, table in tables.items()}
    return replace(graph, notes=replace(graph.notes, span_ns=None), repeats=(), **tables)


def as_echoes(ops: Ops, place: Array) -> Ops:
    """Those with a `place` only say when a call was entered."""
    is_echo = place != NONE
    return replace(
        ops,
        echo=place,
        end=np.where(is_echo, ops.start, ops.end),
        work=ops.work * ~is_echo,
        visits=ops.visits * ~is_echo,
        in_call=ops.in_call * ~is_echo,
        job=np.where(is_echo, NONE, ops.job),
    )


def own_operations(part: Graph) -> Array:
    """By thread, how many of its operations are no echoes."""
    thread, first, count = part.ops.thread, part.thread_starts, np.zeros(len(part.threads), int)
    count[thread[first]] = np.diff(first, append=len(thread))
    return count - np.bincount(thread[part.ops.echo != NONE], minlength=len(count))


def joined(parts: Iterable[Graph], notes: Notes | None = None) -> Graph:
    """Consecutive parts, from the run's first on, as one graph."""
    parts = list(parts)
    first = parts[0]
    if len(parts) == 1:
        return first if notes is None or notes is first.notes else replace(first, notes=notes)
    counts = np.array([own_operations(part) for part in parts])
    earlier, opens = np.cumsum(counts, axis=0) - counts, np.cumsum(counts.sum(0)) - counts.sum(0)
    names = [name for name in TABLES if name not in SHARED and name != "origins"]
    pieces: dict[str, list[Any]] = {name: [] for name in names}
    rows, collectives, places = dict.fromkeys(names, 0), 0, []
    for before in earlier:
        part = parts.pop(0)  # Its memory goes as that of the pieces comes.
        place = opens[part.ops.thread] + _places(part, np.arange(len(part.ops)), before)
        index = {name: rows[name] + np.arange(len(getattr(part, name))) for name in names}
        tables = {name: _renumbered(getattr(part, name), index | {"ops": place}) for name in names}
        tables["ops"] = tables["ops"].take(is_own := part.ops.echo == NONE)
        if (later := part.sends.done_later).max(initial=NONE) != NONE:
            thread = part.ops.thread[part.sends.post]
            is_here = (later != NONE) & (later < counts.sum(0)[thread])
            done = np.where(is_here, opens[thread] + later, tables["sends"].done)
            later = np.where(is_here, NONE, later)
            tables["sends"] = replace(tables["sends"], done=done, done_later=later)
        members = tables["members"]
        tables["members"] = replace(members, collective=members.collective + collectives)
        collectives += int(members.collective.max(initial=NONE)) + 1
        places.append(place[is_own])
        for name, table in tables.items():
            pieces[name].append(table)
            rows[name] += len(table)
    tables = {name: TABLES[name].concatenate(pieces.pop(name)) for name in names}
    order: Array = np.empty(rows["ops"], np.int32)
    order[np.concatenate(places)] = np.arange(len(order))
    tables["ops"] = tables["ops"].take(order)
    for name, key in _SORTED_BY.items():
        order = np.argsort(getattr(tables[name], key), kind="stable")
        tables[name] = tables[name].take(order)
        if name == "sends":
            tables["receives"] = _renumbered(tables["receives"], {name: np.argsort(order)})
    return replace(first, notes=notes or first.notes, **tables)


def _homes(graph: Graph) -> dict[str, Array]:
    """By table and row, the operation whose part it belongs to."""
    sends, receives, members = graph.sends, graph.receives, graph.members
    received, sent = last_call(receives.post, receives.done), sends.post.copy()
    sent[receives.send[receives.send != NONE]] = received[receives.send != NONE]
    met, pool = last_call(members.post, members.done), pool_homes(graph).clip(0)
    return {
        "sends": sent,
        "receives": received,
        "members": met,
        "member_sizes": met[graph.member_sizes.member],
        "edges": graph.edges.target,
        "holds": graph.holds.release,
        "accesses": graph.accesses.post,
        "pools": pool,
        "workers": pool[graph.workers.pool],
        "jobs": pool[graph.jobs.pool],
        "stretches": stretch_homes(graph),
        **{name: getattr(graph, name).op for name in ("samples", "cpu_times", "counters")},
        **{name: getattr(graph, name).op for name in ("device_work", "group_transfers")},
    }


def _places(graph: Graph, op: Array, earlier: Array | int) -> Array:
    """Where these operations are in their threads, counted from the run's beginning."""
    ops, threads = graph.ops, len(graph.threads)
    first_own = offsets(ops.thread, threads)[1:] - own_operations(graph)
    return np.where(ops.echo[op] == NONE, op + (earlier - first_own)[ops.thread[op]], ops.echo[op])


def _renumbered(table: Table, index: dict[str, Array]) -> Any:
    used = table.columns()
    names = {name: to for name, to in table.references().items() if to in index and name in used}
    return replace(table, **{name: lookup(index[to], used[name]) for name, to in names.items()})


def _as_stretch(part: Graph, weight: float) -> Graph:
    if weight == 1:
        return part
    ops = replace(part.ops, stretch=np.array(0))
    return replace(part, ops=ops, stretches=Stretches(np.array([weight])))
