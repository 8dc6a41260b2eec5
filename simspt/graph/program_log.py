"""The rows that a described program emits, a step for each call, and the graph made of them.

Requests, sizes, kinds of collective and unmatched messages are the same for `GraphBuilder`.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from simspt.graph.columns import Table
from simspt.graph.draft import assemble
from simspt.graph.graph import Graph
from simspt.graph.profile_tables import Counters
from simspt.graph.recording import TABLES, Notes
from simspt.graph.sites import Site
from simspt.graph.tables import ANY, CollectiveKind, Contexts, OpKind, Ops, Threads
from simspt.support.arrays import NONE, Array, lookup
from simspt.support.errors import InputError, suggestion
from simspt.support.memory import reserve
from simspt.support.units import parse_size

# A call counts once, and once more for each of its partners.
LIMITS = {"calls": 100_000, "operations": 2**25, "sends": 2**24, "receives": 2**24}
LIMITS["accesses"] = 2**24
_BYTES_TO_BUILD = {"operations": 90, "sends": 80, "receives": 80, "accesses": 80}
LARGEST_SIZE = 2**53
_COLLECTIVES = {k.name.lower(): k for k in CollectiveKind if k != CollectiveKind.THREAD_BARRIER}

Batch = dict[str, Any]  # Columns by name; a scalar stands for a whole column.


@dataclass(frozen=True, eq=False)
class Request:
    """Non-blocking sends, receives, reads or writes, to hand to `wait`."""

    rank: Array | int
    batch: Batch


def collective_kind(name: str) -> CollectiveKind:
    if name not in _COLLECTIVES:
        raise InputError(f"There is no collective {name!r}. {suggestion(name, _COLLECTIVES)}")
    return _COLLECTIVES[name]


def whole_bytes(size: ArrayLike) -> Array:
    """Numbers of bytes, or text such as "64KiB", rounded up."""
    # As a float, "4.03kB" is a hair over 4030.
    sizes = np.asarray(round(parse_size(size), 6) if isinstance(size, str) else size, np.float64)
    if not np.all((sizes >= 0) & (sizes < LARGEST_SIZE)):
        raise InputError("A size is negative, not a number or beyond 8 PiB.")
    return np.asarray(np.ceil(sizes), np.int64)


def fully_matched(graph: Graph) -> Graph:
    """`graph`, unless one of its messages has no partner."""
    if not graph.unmatched:
        return graph
    sends, receives = graph.sends, graph.receives
    if (receives.send == NONE).any():
        row = np.argmax(receives.send == NONE)
        post, tag = receives.post[row], receives.tag[row]
        problem = f"awaits rank {receives.source[row]}, which sends nothing"
        problem = "awaits any rank, but none sends" if receives.source[row] == ANY else problem
    else:
        row = np.bincount(receives.send, minlength=len(sends)).argmin()
        post, tag = sends.post[row], sends.tag[row]
        problem = f"sends to rank {sends.dest[row]}, which never receives it"
    problem += f" with tag {tag}" if tag > 0 else ""
    raise InputError(f"{graph.describe_op(post)} {problem}. Check the partners and the tags.")


@dataclass(eq=False)
class Step:
    """What one call of a model adds, however often it is made. Its operations count from 0."""

    rank: Array = field(default_factory=lambda: np.zeros(0, np.int32))
    turn: Array | None = None  # A rank's operations run by their turn, and then as they came.
    kind: OpKind = OpKind.MPI
    site: int = NONE
    work: Array | float = 0.0
    memory_bytes: Array | None = None
    rows: list[tuple[str, Batch]] = field(default_factory=list)  # With the name of their table.
    awaited: tuple[int, ...] = ()  # How many calls earlier each request was posted.
    turns_ended: int = 0

    def post(self, op: Array, blocking: bool, **columns: Any) -> None:
        table = "sends" if "dest" in columns else "receives" if "source" in columns else "accesses"
        self.rows.append((table, {"post": op, "done": op if blocking else NONE, **columns}))

    def meet(self, kind: CollectiveKind, group: Array, size: Array, is_root: Array | bool) -> None:
        op = np.arange(len(self.rank), dtype=np.int32)
        columns = {"kind": kind, "post": op, "done": op, "size": size, "is_root": is_root}
        self.rows.append(("members", {"collective": group, **columns}))

    @property
    def counts(self) -> list[int]:
        """Of each of LIMITS."""
        rows = Counter[str]()
        for table, batch in self.rows:
            rows.update({table: len(batch["post"]), "calls": table != "members"})
        rows.update(calls=self.site != NONE, operations=len(self.rank))
        return [rows[what] for what in LIMITS]


def check_size(counts: Iterable[float], limits: Mapping[str, int] = LIMITS) -> None:
    for what, count in zip(LIMITS, counts, strict=True):
        if count > limits.get(what, np.inf):
            raise InputError(
                f"The model is too large: it has more than {limits[what]:,} {what}. "
                "Use fewer iterations or ranks."
            )


def graph_of(steps: Sequence[Step], ranks: int, sites: tuple[Site, ...], notes: Notes) -> Graph:
    """Operations are numbered as they come, and then sorted into program order."""
    if not any(len(step.rank) for step in steps):
        raise InputError("The model does nothing. Let it compute or communicate.")
    counts = sum(np.multiply(step.counts, times) for step, times in Counter(steps).items())
    check_size(counts := np.asarray(counts).tolist())
    size = sum(_BYTES_TO_BUILD.get(what, 0) * n for what, n in zip(LIMITS, counts, strict=True))
    reserve(size, "Building the model", "Use fewer iterations or ranks")
    firsts = np.cumsum([0, *(len(step.rank) for step in steps)]).tolist()
    ops, new_index, contexts = _in_program_order(steps, sites)
    parts: dict[str, Any] = {
        name: _table(name, batches, new_index)
        for name, batches in _batches(steps, firsts, ranks).items()
    }
    traffic = [
        {"op": first + np.arange(len(step.rank)), "memory_bytes": step.memory_bytes}
        for step, first in zip(steps, firsts, strict=False)
        if step.memory_bytes is not None
    ]
    if traffic:
        columns = _joined(traffic, "op")
        counters = Counters(op=new_index[columns["op"]], memory_bytes=columns["memory_bytes"])
        parts["counters"] = counters.take(np.argsort(counters.op))
    threads = Threads(rank=np.arange(ranks))
    return fully_matched(
        assemble(threads, ops, sites=sites, contexts=contexts, notes=notes, **parts)
    )


def _batches(steps: Sequence[Step], firsts: Sequence[int], ranks: int) -> dict[str, list[Batch]]:
    tables: dict[str, list[Batch]] = {n: [] for n in ("sends", "receives", "members", "accesses")}
    requests: dict[int, tuple[Array, Array]] = {}  # By call: their ranks, and their `done`.
    collectives = 0
    for number, (step, first) in enumerate(zip(steps, firsts, strict=False)):
        for table, own in step.rows:
            batch = own | {"post": (post := own["post"] + first), "done": post}
            if own["done"] is not own["post"]:
                batch["done"] = np.full(len(post), NONE, np.int32)
                requests[number] = step.rank[own["post"]], batch["done"]
            if table == "members":
                batch["collective"] = own["collective"] + collectives
                collectives += int(own["collective"].max(initial=NONE)) + 1
            tables[table].append(batch)
        if step.awaited:
            wait = np.full(ranks, NONE, np.int32)
            wait[step.rank] = first + np.arange(len(step.rank))
            for rank, done in (requests[number - back] for back in step.awaited):
                np.copyto(done, wait[rank], where=done == NONE)
    return tables


def _in_program_order(steps: Sequence[Step], sites: Sequence[Site]) -> tuple[Ops, Array, Contexts]:
    batches, now = [], 0
    for step in steps:
        moment, now = now if step.turn is None else now + step.turn, now + step.turns_ended
        columns = {"kind": step.kind, "site": step.site, "work": step.work, "moment": moment}
        batches.append({"thread": step.rank, **columns})
    joined = _joined(batches, "thread")
    key = joined["thread"].astype(np.int64) * (now + 1) + joined.pop("moment")
    order = np.argsort(key, kind="stable")
    new_index = np.empty(len(order), np.int32)
    new_index[order] = np.arange(len(order))
    joined = {name: values[order] for name, values in joined.items()}
    is_region = np.array([site.kind == "region" for site in sites])
    context = np.where(is_region, np.cumsum(is_region) - 1, NONE)[joined["site"]]
    return Ops(**joined, context=context), new_index, Contexts(site=np.flatnonzero(is_region))


def _joined(batches: list[Batch], longest: str) -> dict[str, Array]:
    lengths = [len(batch[longest]) for batch in batches]
    return {name: _column([batch[name] for batch in batches], lengths) for name in batches[0]}


def _column(values: list[Any], lengths: list[int]) -> Array:
    if not any(isinstance(each, np.ndarray) for each in values):
        return np.repeat(values, lengths)
    return np.concatenate([*map(np.broadcast_to, values, lengths)])


def _table(table: str, batches: list[Batch], new_index: Array) -> Table:
    if not batches:
        return TABLES[table].empty()
    columns = _joined(batches, "post")
    for name in ("post", "done"):
        columns[name] = lookup(new_index, columns[name])
    order = slice(None) if table == "members" else np.argsort(columns["post"], kind="stable")
    return TABLES[table](**{name: values[order] for name, values in columns.items()})
