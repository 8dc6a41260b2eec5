"""Following MPI's handles, which are reused, and giving each communicator one number.

The ranks never agree on that number. But they make their communicators in the same order, so the
n-th one with the same parent and the same members is the same one everywhere.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cache

import numpy as np

from simspt.capture.records import Flag, RecordType, has
from simspt.capture.trace import Trace
from simspt.support.arrays import NONE, Array, group_ids, lookup

_Runs = tuple[tuple[int, int, int], ...]  # The first world rank, the step and the count.
_LAST_USES = (RecordType.COMPLETE, RecordType.FLUSH, RecordType.PARTITION)


class History:
    """The MPI details of a trace. Each rank's rows are in the order in which they took effect."""

    def __init__(self, trace: Trace) -> None:
        rows = np.flatnonzero(trace.details["type"] < RecordType.THREADS)
        if len(trace.thread_rank) > len(trace.processes):
            rows = rows[_order_across_threads(trace, rows)]
        self.records, self.op = trace.details[rows], trace.detail_op[rows]
        self.rank = trace.op_rank[self.op]
        self._type = self.records["type"].copy()

    def rows(self, *types: RecordType, flag: Flag | None = None) -> Array:
        found = np.flatnonzero(np.logical_or.reduce([self._type == int(each) for each in types]))
        return found if flag is None else found[has(self.records[found], flag)]

    def latest(self, among: Array, keys: Array, asking: Array, asked: Array) -> Array:
        """For each row of `asking`, the last earlier row `among` those with its rank and key."""
        return self._nearest(among, keys, asking, asked, -1)

    def earliest(self, among: Array, keys: Array, asking: Array, asked: Array) -> Array:
        """For each row of `asking`, the first later row `among` those with its rank and key."""
        return self._nearest(among, keys, asking, asked, 1)

    def next_naming(self, kind: RecordType, rows: Array, word: str = "request") -> Array:
        """For each of `rows`, the first later row of this `kind` whose `word` is its request."""
        among = self.rows(kind)
        return self.earliest(among, self.records[word][among], rows, self.records["request"][rows])

    def _nearest(self, among: Array, keys: Array, asking: Array, asked: Array, way: int) -> Array:
        if not len(among) or not len(asking):
            return np.full(len(asking), NONE)
        rows = np.concatenate([among, asking])
        group, _ = group_ids(self.rank[rows], np.concatenate([keys, asked]))
        place = group * len(self.records) + rows
        offered, wanted = np.sort(place[: len(among)]), place[len(among) :]
        at = np.searchsorted(offered, wanted, "right" if way > 0 else "left") - (way < 0)
        found = lookup(offered, np.where(at < len(offered), at, NONE))
        found_group, row = np.divmod(found, len(self.records))
        return np.where(found_group == group[len(among) :], row, NONE)


def _order_across_threads(trace: Trace, rows: Array) -> Array:
    """A handle exists from the end of the call that makes it to the start of its last use."""
    records, op = trace.details[rows], trace.detail_op[rows]
    ends_life = np.isin(records["type"], _LAST_USES) | has(records, Flag.FREED)
    time = np.where(ends_life, trace.calls.start[op], trace.calls.end[op])
    return np.lexsort((time, trace.op_rank[op]))


@dataclass(frozen=True)
class Communicators:
    """Columns by the rows of a History. They are NONE where the communicator is unknown."""

    number: Array
    own_rank: Array
    size: Array  # Of both groups, in an intercommunicator.
    is_inter: Array
    _first_peer: Array
    _peers: Array

    def world_rank(self, rows: Array, peer: Array) -> Array:
        """The world rank of each row's `peer`, or NONE if that is negative."""
        return lookup(self._peers, np.where(peer < 0, NONE, self._first_peer[rows] + peer))


def resolve_communicators(history: History) -> Communicators:
    definitions = history.rows(RecordType.COMM)
    table, peers = _number(history)
    everything = np.arange(len(history.records))
    handle = history.records["comm"]
    row = history.latest(definitions, handle[definitions], everything, handle)
    index = np.where(row == NONE, NONE, np.searchsorted(definitions, row))
    number, own_rank, size, is_inter, first_peer = (lookup(column, index) for column in table.T)
    return Communicators(number, own_rank, size, is_inter == 1, first_peer, peers)


def _number(history: History) -> tuple[Array, Array]:
    """For each definition: the number, own rank, size, whether inter, and where its peers are.

    That is in the second array, which holds each distinct group's world ranks once.
    """
    peers: list[int] = []
    first_peer: dict[_Runs, int] = {}

    @cache
    def positions(runs: _Runs) -> dict[int, int]:
        first_peer[runs] = len(peers)
        peers.extend(first + step * i for first, step, count in runs for i in range(count))
        return {rank: position for position, rank in enumerate(peers[first_peer[runs] :])}

    numbers: dict[object, int] = {}
    made: Counter[object] = Counter()
    known: dict[tuple[int, int], int] = {}
    table = []
    for rank, handle, parent, local, remote in _definitions(history):
        own, others = positions(local), positions(remote)
        if rank not in own or NONE in own or NONE in others:  # Freed, or reaching outside the job.
            known.pop((rank, handle), None)
            table.append((NONE,) * 5)
            continue
        origin = (known.get((rank, parent)), frozenset((local, remote)))
        made[rank, origin] += 1
        number = numbers.setdefault((origin, made[rank, origin]), len(numbers))
        known[rank, handle] = number
        place = rank if remote else own[rank]
        size = len(own) + len(others)
        table.append((number, place, size, int(bool(remote)), first_peer[remote or local]))
    return np.array(table, np.int64).reshape(-1, 5), np.array(peers, np.int64)


def _definitions(history: History) -> list[tuple[int, int, int, _Runs, _Runs]]:
    """The rank, the handle, its parent's handle, and the local and remote groups."""
    rows = history.rows(RecordType.COMM, RecordType.GROUP)
    columns = history.records[rows][["type", "flags", "request", "comm", "peer", "tag", "size"]]
    found: list[tuple[int, int, int, list[tuple[int, int, int]], list[tuple[int, int, int]]]] = []
    for rank, record in zip(history.rank[rows].tolist(), columns.tolist(), strict=True):
        kind, flags, parent, handle, first, step, count = record
        if kind == RecordType.COMM:
            found.append((rank, handle, parent, [], []))
        else:
            local, remote = found[-1][3:]
            (remote if flags & Flag.REMOTE else local).append((first, step, count))
    return [(*owner, tuple(local), tuple(remote)) for *owner, local, remote in found]  # type: ignore[misc]
