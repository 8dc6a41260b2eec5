"""Writing an execution graph by hand, one operation at a time."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from simspt.graph.calls import ROOTED
from simspt.graph.draft import assemble, match_messages
from simspt.graph.graph import Graph
from simspt.graph.program_log import (
    LARGEST_SIZE,
    Request,
    collective_kind,
    fully_matched,
    whole_bytes,
)
from simspt.graph.recording import TABLES, Notes
from simspt.graph.sites import SiteTable
from simspt.graph.tables import ANY, CollectiveKind, EdgeKind, OpKind, SendMode, Threads
from simspt.support.arrays import NONE
from simspt.support.errors import InputError
from simspt.support.units import parse_time

Row = dict[str, Any]


@dataclass(eq=False)
class Thread:
    """A thread of a rank. It can stand wherever the builder asks who acts."""

    rank: int
    number: int
    context: int = NONE


Actor = int | Thread


class GraphBuilder:
    """Describe what each rank does, in its own order, and then call `build`.

    Times carry units, as in `"10ms"`. Sizes are bytes, or text such as `"64KiB"`. The `name` of
    a call is the name of its site, which is otherwise like `solve:MPI_Send`.
    """

    def __init__(self, ranks: int) -> None:
        if not isinstance(ranks, int | np.integer) or ranks < 1:
            raise InputError(f"A graph needs a whole number of ranks, at least 1, not {ranks!r}.")
        self._ranks = ranks
        self._threads = [Thread(rank=rank, number=rank) for rank in range(ranks)]
        self._sites = SiteTable()
        self._contexts: dict[tuple[int, int], int] = {}
        self._region_names: dict[int, str] = {}
        self._locks: dict[tuple[int, str], int] = {}
        self._rows: dict[str, list[Row]] = defaultdict(list, ops=[])

    def compute(self, rank: Actor, time: str, name: str | None = None) -> None:
        """Compute for `time`. With a `name`, this is one visit to the region of that name."""
        thread, work = self._thread(rank), parse_time(time)
        if work < 0:
            raise InputError(f"A computation cannot take {time}. Give a time of 0 or more.")
        if name is None:
            self._append(thread, OpKind.COMPUTE, work=work)
        else:
            site, context = self._open(thread, name)
            self._append(thread, OpKind.COMPUTE, site, work=work, context=context)

    @contextmanager
    def region(self, rank: Actor, name: str) -> Iterator[None]:
        """What `rank` does inside the block happens in the region `name`."""
        thread = self._thread(rank)
        outer = thread.context
        site, inner = self._open(thread, name)
        self._append(thread, OpKind.ENTER, site)
        thread.context = inner
        try:
            yield
        finally:
            thread.context = outer

    def send(
        self,
        rank: Actor,
        dest: int,
        size: int | str = 0,
        tag: int = 0,
        comm: int = 0,
        name: str | None = None,
        synchronous: bool = False,
    ) -> None:
        row = self._send(rank, dest, size, synchronous, tag=tag, comm=comm)
        call = "MPI_Ssend" if synchronous else "MPI_Send"
        row["post"] = row["done"] = self._call(rank, call, name)

    def isend(
        self,
        rank: Actor,
        dest: int,
        size: int | str = 0,
        tag: int = 0,
        comm: int = 0,
        name: str | None = None,
        synchronous: bool = False,
    ) -> Request:
        row = self._send(rank, dest, size, synchronous, tag=tag, comm=comm)
        row["post"] = self._call(rank, "MPI_Issend" if synchronous else "MPI_Isend", name)
        return Request(rank=row["source"], batch=row)

    def recv(
        self,
        rank: Actor,
        source: int | None,
        tag: int | None = 0,
        comm: int = 0,
        name: str | None = None,
    ) -> None:
        """Receive a message. None for `source` or `tag` is a wildcard."""
        row = self._receive(rank, source, tag, comm)
        row["post"] = row["done"] = self._call(rank, "MPI_Recv", name)

    def irecv(
        self,
        rank: Actor,
        source: int | None,
        tag: int | None = 0,
        comm: int = 0,
        name: str | None = None,
    ) -> Request:
        row = self._receive(rank, source, tag, comm)
        row["post"] = self._call(rank, "MPI_Irecv", name)
        return Request(rank=row["dest"], batch=row)

    def wait(self, rank: Actor, *requests: Request, name: str | None = None) -> None:
        if any(request.batch["done"] != NONE for request in requests):
            raise InputError("A request is awaited twice. Wait for each one once.")
        op = self._call(rank, "MPI_Wait" if len(requests) == 1 else "MPI_Waitall", name)
        for request in requests:
            request.batch["done"] = op

    def collective(
        self,
        kind: str,
        ranks: Iterable[Actor] | None = None,
        size: int | str = 0,
        root: int | None = None,
        name: str | None = None,
    ) -> None:
        """A blocking collective of `ranks` (default: all). The default root is their first."""
        known = collective_kind(kind)
        threads = [self._thread(rank) for rank in (range(self._ranks) if ranks is None else ranks)]
        members = [thread.rank for thread in threads]
        if not members or len(set(members)) < len(members):
            raise InputError(f"A collective needs distinct ranks, not {members}.")
        if root is not None and root not in members:
            raise InputError(f"The root of this {kind}, rank {root}, is not among its ranks.")
        root = members[0] if root is None else root
        shared = {"kind": known, "size": _bytes(size)}
        ops = [self._call(thread, f"MPI_{kind.capitalize()}", name) for thread in threads]
        self._meet(ops, [shared | {"is_root": known in ROOTED and r == root} for r in members])

    def thread(self, rank: Actor) -> Thread:
        """Start a thread from this point of `rank`."""
        parent = self._thread(rank)
        child = Thread(rank=parent.rank, number=len(self._threads))
        self._threads.append(child)
        self._wake(self._call(parent, "fork", None, OpKind.SYNC), self._append(child, OpKind.BEGIN))
        return child

    def join(self, rank: Actor, *threads: Thread, name: str | None = None) -> None:
        """Wait until `threads` have done all that they have been given so far."""
        ends = [self._append(self._thread(thread), OpKind.COMPUTE) for thread in threads]
        join = self._call(rank, "join", name, OpKind.SYNC)
        for end in ends:
            self._wake(end, join)

    def barrier(self, *threads: Actor, name: str | None = None) -> None:
        """A barrier between threads, which uses no network."""
        ops = [self._call(thread, "barrier", name, OpKind.SYNC) for thread in threads]
        self._meet(ops, [{"kind": CollectiveKind.THREAD_BARRIER}] * len(ops))

    @contextmanager
    def lock(self, rank: Actor, name: str, shared: bool = False) -> Iterator[None]:
        """Hold the lock `name` inside the block. Each rank has its own locks."""
        thread, site = self._thread(rank), self._sites.add("lock", name)
        lock = self._locks.setdefault((thread.rank, name), len(self._locks))
        acquire = self._append(thread, OpKind.SYNC, site)
        yield
        release = self._append(thread, OpKind.SYNC)
        self._add("holds", lock=lock, acquire=acquire, release=release, site=site, shared=shared)

    def build(self) -> Graph:
        """The graph so far. It has no timestamps: a machine gives its messages their times."""
        receives = _without_wildcards(self._rows["sends"], self._rows["receives"])
        rows = self._rows | {"receives": receives}
        parts: dict[str, Any] = {name: TABLES[name].from_rows(each) for name, each in rows.items()}
        rank = np.array([thread.rank for thread in self._threads])
        by_rank = np.argsort(rank, kind="stable")
        threads, ops = Threads(rank=rank[by_rank]), parts.pop("ops")
        ops = replace(ops, thread=np.argsort(by_rank)[ops.thread])
        # Matched before they are sorted, the threads of a rank take turns as they were written.
        send = match_messages(threads, ops, parts["sends"], parts["receives"])
        parts["receives"] = replace(parts["receives"], send=send)
        sites, notes = self._sites.freeze(), Notes(provenance={"format": "builder"})
        return fully_matched(assemble(threads, ops, match=False, sites=sites, notes=notes, **parts))

    def _thread(self, actor: Actor) -> Thread:
        return actor if isinstance(actor, Thread) else self._threads[self._rank(actor)]

    def _rank(self, rank: int) -> int:
        if not isinstance(rank, int | np.integer) or not 0 <= rank < self._ranks:
            raise InputError(f"There is no rank {rank!r}. Ranks run from 0 to {self._ranks - 1}.")
        return rank

    def _add(self, table: str, **row: Any) -> Row:
        self._rows[table].append(row)
        return row

    def _append(self, thread: Thread, kind: OpKind, site: int = NONE, **columns: Any) -> int:
        columns = {"work": 0.0, "context": thread.context} | columns
        self._add("ops", thread=thread.number, kind=kind, site=site, **columns)
        return len(self._rows["ops"]) - 1

    def _open(self, thread: Thread, name: str) -> tuple[int, int]:
        """The site of the region `name`, and its context if `thread` enters it now."""
        site = self._sites.add("region", name)
        if (site, thread.context) not in self._contexts:
            self._region_names[len(self._contexts)] = name
            self._contexts[site, thread.context] = len(self._contexts)
            self._add("contexts", site=site, parent=thread.context)
        return site, self._contexts[site, thread.context]

    def _call(self, actor: Actor, call: str, name: str | None, kind: OpKind = OpKind.MPI) -> int:
        thread = self._thread(actor)
        if name is None:
            site = self._sites.call(call, self._region_names.get(thread.context))
        else:
            site = self._sites.add("call", name, call=call)
        return self._append(thread, kind, site)

    def _send(self, actor: Actor, dest: int, size: int | str, synchronous: bool, **row: int) -> Row:
        ends = {"source": self._thread(actor).rank, "dest": self._rank(dest)}
        mode = SendMode.SYNCHRONOUS if synchronous else SendMode.STANDARD
        return self._add("sends", size=_bytes(size), mode=mode, done=NONE, **ends, **row)

    def _receive(self, actor: Actor, source: int | None, tag: int | None, comm: int) -> Row:
        return self._add(
            "receives",
            source=ANY if source is None else self._rank(source),
            dest=self._thread(actor).rank,
            tag=ANY if tag is None else tag,
            comm=comm,
            any_source=source is None,
            any_tag=tag is None,
            done=NONE,
        )

    def _meet(self, ops: list[int], details: list[Row]) -> None:
        earlier = self._rows["members"]
        number = earlier[-1]["collective"] + 1 if earlier else 0
        for op, detail in zip(ops, details, strict=True):
            self._add("members", collective=number, post=op, done=op, **detail)

    def _wake(self, source: int, target: int) -> None:
        self._add("edges", source=source, target=target, kind=EdgeKind.WAKES)


@lru_cache
def _bytes(size: int | str) -> int:
    """NumPy is slow on one number, and this runs for each message."""
    return size if isinstance(size, int) and 0 <= size < LARGEST_SIZE else int(whole_bytes(size))


def _channel(row: Row) -> tuple[int, ...]:
    return row["dest"], row["comm"], row["source"], row["tag"]


def _without_wildcards(sends: list[Row], receives: list[Row]) -> list[Row]:
    """Each wildcard takes the source and tag of the first send written that nobody else needs."""
    if not any(row["any_source"] or row["any_tag"] for row in receives):
        return receives
    pending: dict[tuple[int, ...], deque[int]] = defaultdict(deque)
    for number, send in enumerate(sends):
        pending[_channel(send)].append(number)
    needed = Counter(map(_channel, receives))
    resolved = []
    for receive in receives:
        taken = wanted = _channel(receive)
        needed[wanted] -= 1
        if receive["any_source"] or receive["any_tag"]:
            fitting = [
                channel
                for channel, queue in pending.items()
                if len(queue) > needed[channel]
                and all(want in (ANY, have) for want, have in zip(wanted, channel, strict=True))
            ]
            taken = min(fitting, key=lambda channel: pending[channel][0], default=wanted)
        if pending[taken]:
            pending[taken].popleft()
        resolved.append(receive | {"source": taken[2], "tag": taken[3]})
    return resolved
