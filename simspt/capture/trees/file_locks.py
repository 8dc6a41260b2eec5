"""Who held which part of a file, from the calls that lock, unlock and close it.

probe/file_locks.c writes them: change the two together.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from simspt.capture.naming import Namer
from simspt.capture.trace import Trace
from simspt.capture.trees.events import Deed, TreeEvents, as_pairs
from simspt.capture.trees.lives import Lives
from simspt.graph.draft import Draft, wake_edges
from simspt.graph.tables import Holds, Ops
from simspt.support.arrays import NONE, Array, among, group_ids, offsets

_BY_FLOCK, _BY_DESCRIPTION, _FROM_PARENT = 1, 2, 4
_END_OF_FILE = 2**63 - 1
_MOST_PARTS = 64  # Of one hold. A lock on a file of many records takes only the busiest.
_CALLS = ("flock", "lockf", "fcntl")


class _FileUse(IntEnum):
    UNLOCKED = 0
    SHARED = 1
    EXCLUSIVE = 2
    CLOSED = 3


class _FileRequest(NamedTuple):
    time: float
    op: int
    use: int
    flags: int
    descriptor: int
    description: int  # Or for a lock that belongs to a process, that process.
    pid: int  # Of the holder.
    start: int
    end: int


@dataclass
class _FileHold:
    acquire: int
    is_shared: bool
    freed: int = NONE  # The call that gave it up, which may be another thread's.


def lock_calls(trace: Trace) -> tuple[Array, Array]:
    """By operation: whether it is there for a file's lock, and whether that may have had rivals."""
    calls, rows = trace.calls, np.flatnonzero(trace.detail_type == Deed.LOCK.value)
    found, op = trace.details[rows], trace.detail_op[rows]
    file, _ = group_ids(found["request"])
    takes = np.isin(found["kind"], (_FileUse.SHARED, _FileUse.EXCLUSIVE))
    users = file[takes][group_ids(file[takes], calls.thread[op[takes]])[1]]
    has_rivals = np.bincount(users, minlength=len(file))[file] > 1
    is_noted = among(len(calls.kind), op)
    failed = np.isin(trace.names, _CALLS)[calls.name] & ~is_noted
    return is_noted | failed, among(len(calls.kind), op[has_rivals]) | (failed & has_rivals.any())


def add_file_locks(trace: Trace, namer: Namer, ops: Ops, draft: Draft) -> Ops:
    """Returns `ops`, in which a child that locked for its parent no longer waits."""
    if not (trace.detail_type == Deed.LOCK.value).any():
        return ops
    locks = _FileLocks(TreeEvents(trace))
    rows, handovers = [], []
    for lock, holds in enumerate(locks.by_part()):
        for hold, waiters in locks.with_waiters(holds):
            if (release := locks.release_of(hold, waiters)) > hold.acquire:
                rows.append((lock, hold.acquire, release, hold.is_shared))
            if trace.calls.thread[hold.freed] != trace.calls.thread[hold.acquire]:
                handovers += [(hold.freed, waiter) for waiter in waiters]
    if not rows:
        return ops
    number, acquire, released, shared = np.array(rows).T
    rank, caller = trace.op_rank[acquire], trace.calls.caller[acquire]
    site = namer.callers("lock", rank, caller, ["file"], 0 * acquire)
    table = Holds(draft.locks + group_ids(number)[0], acquire, released, site, shared != 0)
    draft.add(table.take(np.argsort(ops.end[acquire], kind="stable")))
    draft.add(wake_edges(ops, [as_pairs(handovers)]))
    for_parent = among(len(ops), np.array(locks.for_parent, int))
    return replace(ops, start=np.where(for_parent, ops.end, ops.start))


class _FileLocks:
    def __init__(self, events: TreeEvents) -> None:
        self._events, self._calls = events, events.calls
        self._bounds = offsets(events.calls.thread, len(events.trace.thread_rank))
        self.for_parent: list[int] = []

    @cached_property
    def _lives(self) -> Lives:
        return Lives(self._events)

    def by_part(self) -> Iterator[list[_FileHold]]:
        """Locks of `flock` and of `fcntl` do not see each other."""
        for requests in self._by_file().values():
            for by_flock in (0, _BY_FLOCK):
                closes = (r for r in requests if r.use == _FileUse.CLOSED)
                own = [r for r in requests if r.use != _FileUse.CLOSED]
                own = [r for r in own if r.flags & _BY_FLOCK == by_flock]
                if len({request.description for request in own}) > 1:
                    yield from self._holds(sorted([*own, *closes])).values()

    def _by_file(self) -> dict[Hashable, list[_FileRequest]]:
        trace, calls = self._events.trace, self._calls
        rows = np.flatnonzero(trace.detail_type == Deed.LOCK.value)
        ops = trace.detail_op[rows]
        programs = self._events.rank[ops].tolist()
        files = defaultdict[Hashable, list[_FileRequest]](list)
        for op, program, record in zip(
            ops.tolist(), programs, trace.details[rows].tolist(), strict=True
        ):
            _, use, flags, descriptor, file, description, start, length, _ = record
            process = trace.processes[program]
            takes, pid = use in (_FileUse.SHARED, _FileUse.EXCLUSIVE), process.pid
            time = calls.end[op] if takes else calls.start[op]
            if flags & _FROM_PARENT and process.program == "flock" and process.rank is None:
                life = self._lives.of_program[program]
                if life.parent and life.reap != NONE:
                    self.for_parent += [op] * takes
                    op, pid = life.reap if takes else life.spawn, life.parent.pid
            span = sorted((start, start + length if length else _END_OF_FILE))
            request = _FileRequest(time, op, use, flags, descriptor, description, pid, *span)
            files[process.host, file].append(request)
        return files

    def _holds(self, requests: list[_FileRequest]) -> dict[Hashable, list[_FileHold]]:
        """A part is a stretch of bytes inside which no request begins or ends."""
        takes = [r for r in requests if r.use in (_FileUse.SHARED, _FileUse.EXCLUSIVE)]
        edges = sorted({edge for r in requests for edge in (r.start, r.end)})
        asked = Counter(bisect_left(edges, request.start) for request in takes)
        busiest = [part for part, _ in asked.most_common(_MOST_PARTS)]
        held = defaultdict[tuple[int, int], dict[int, _FileHold]](dict)
        found = defaultdict[Hashable, list[_FileHold]](list)
        for request in requests:
            parts = range(bisect_left(edges, request.start), bisect_left(edges, request.end))
            of_process, of_descriptor = (request.pid, NONE), (request.pid, request.descriptor)
            own = held[of_descriptor if request.flags & _BY_DESCRIPTION else of_process]
            if request.use == _FileUse.CLOSED:
                _free(held[of_descriptor], parts, request.op)
            if request.use in (_FileUse.CLOSED, _FileUse.UNLOCKED):
                _free(own, parts, request.op)
                continue
            is_shared = request.use == _FileUse.SHARED
            # Two ranges that overlap share the part at which the later begins.
            wanted = {parts.start, *(p for p in busiest if p in parts)}
            for part in wanted if len(parts) > _MOST_PARTS else filter(asked.get, parts):
                if part not in own or own[part].is_shared != is_shared:
                    _free(own, range(part, part + 1), request.op)
                    own[part] = _FileHold(request.op, is_shared)
                    found[part].append(own[part])
        for hold in (hold for own in held.values() for hold in own.values()):
            hold.freed = self._exit_after(hold.acquire)
        return found

    def _exit_after(self, op: int) -> int:
        program = int(self._events.rank[op])
        if self._events.trace.processes[program].rank is None:
            return self._lives.of_program[program].last
        return int(self._bounds[self._calls.thread[op] + 1] - 1)

    def with_waiters(self, holds: list[_FileHold]) -> Iterator[tuple[_FileHold, list[int]]]:
        """Each with the calls that got the lock next, and could not have shared it."""
        writer: list[int] = []
        readers: list[int] = []
        for hold in reversed(holds):
            yield hold, writer if hold.is_shared or not readers else readers[::-1]
            if hold.is_shared:
                readers.append(hold.acquire)
            else:
                writer, readers = [hold.acquire], []

    def release_of(self, hold: _FileHold, waiters: list[int]) -> int:
        """A call of the thread that locked. An unseen release came before the next grant."""
        calls, thread = self._calls, self._calls.thread[hold.acquire]
        granted = calls.end[waiters[0]] if waiters else np.inf
        if calls.thread[hold.freed] == thread and calls.start[hold.freed] <= granted:
            return hold.freed
        first, end = self._bounds[thread : thread + 2]
        time = min(calls.start[hold.freed], granted)
        return int(first + np.searchsorted(calls.start[first:end], time, "right") - 1)


def _free(own: dict[int, _FileHold], parts: range, op: int) -> None:
    for part in [part for part in own if part in parts]:
        own.pop(part).freed = op
