"""What Python's queues, futures and events waited for, and the pools of threads at a queue."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simspt.capture.records import OpFlag
from simspt.capture.threads.events import Act, Detail, PythonCall, ThreadEvents
from simspt.capture.threads.gil import returned_at
from simspt.graph.draft import Pairs
from simspt.graph.graph import Graph
from simspt.graph.pools import Takes, with_pools
from simspt.graph.tables import OpKind, PoolKind, Pools
from simspt.support.arrays import NONE, Array, group_ids, starts_run

_NONE = 0  # As an item.
_EXECUTORS = (("thread.py", "_worker"), ("pool.py", "worker"))  # The library's own workers.


class _Use(NamedTuple):
    op: int
    role: int
    thread: int
    start: float
    end: float
    item: int
    third: int  # For a put the queue's capacity, and for a get whether nothing came.


class _Worker(NamedTuple):
    jobs: list[_Use]
    last_ask: int
    left: float
    was_dismissed: bool  # Otherwise it may have been made for just so many jobs.


class PythonQueues:
    def __init__(self, events: ThreadEvents) -> None:
        self._events, calls, found = events, events.calls, events.details(Detail.PYTHON_CALL)
        op, self._uses = found.op, defaultdict[int, list[_Use]](list)
        times = calls.start[op], returned_at(events.trace, op)
        columns = op, found.kind, calls.thread[op], *times, found.second, found.third
        uses = map(_Use, *(column.tolist() for column in columns))
        # Of polls that became one wait, the last counts.
        latest = {
            (key, use.op): use
            for key, use in zip(group_ids(found.rank, found.key)[0].tolist(), uses, strict=True)
        }
        for (key, _), use in sorted(latest.items(), key=lambda each: _moment(each[1])):
            self._uses[key].append(use)
        self._links = [link for each in self._uses.values() for link in _links(each)]
        # A call may have got what came while it waited for the global lock again.
        source, target = self.links()
        late = (calls.start[source] > calls.end[target]) & (source != NONE)
        np.maximum.at(calls.end, target[late], calls.start[source[late]])
        calls.start[target[late] + 1] = calls.end[target[late]]

    def links(self) -> Pairs:
        source, target = np.array(self._links, np.int64).reshape(-1, 2).T
        return source, target

    def marked_in(self, graph: Graph) -> Graph:
        """`graph` with the pools. It may have gained computation and lost its threads' ends."""
        calls, is_sync = self._events.calls, graph.ops.kind == OpKind.SYNC
        if not self._uses or is_sync.sum() != (calls.kind == OpKind.SYNC).sum():
            return graph
        place = np.searchsorted(graph.ops.thread, calls.thread, "right") - 1
        place[calls.kind == OpKind.SYNC] = np.flatnonzero(is_sync)
        takes: list[Array] = []
        pools: list[tuple[int, bool]] = []
        for crew in self._crews():
            jobs = sorted((job for worker in crew for job in worker.jobs), key=_moment)
            op = place[[*(job.op for job in jobs), *(worker.last_ask for worker in crew)]]
            site = graph.ops.site[op[0]]
            code = site != NONE and (graph.sites[site].module, graph.sites[site].function)
            if (len(crew) > 1 or code in _EXECUTORS) and _is_free(graph, op):
                is_even = len({len(worker.jobs) for worker in crew}) == 1
                takes.append(np.array([np.full(len(op), len(pools)), op]))
                pools.append((site, is_even and not any(worker.was_dismissed for worker in crew)))
        if not pools:
            return graph
        pool, op = np.concatenate(takes, axis=1)
        asks, holds = np.sort(op), graph.holds
        # A lock around the call that takes a job only guards the queue.
        within = np.searchsorted(asks, holds.acquire) == np.searchsorted(asks, holds.release)
        holds = holds.take(within)
        graph = replace(graph, holds=replace(holds, lock=group_ids(holds.lock)[0]))
        return with_pools(
            graph, Pools(np.array(PoolKind.TASKS), *np.array(pools).T), Takes(pool, op)
        )

    def _crews(self) -> Iterator[list[_Worker]]:
        """Threads that run the same code at one queue together, the first that each asks."""
        gets = defaultdict[int, dict[int, list[_Use]]](dict)
        for key, uses in self._uses.items():
            for use in uses:
                if use.role == PythonCall.GET:
                    gets[use.thread].setdefault(key, []).append(use)
        alike = defaultdict[tuple[int, int], list[tuple[float, _Worker]]](list)
        for by_queue in gets.values():
            key, own = min(by_queue.items(), key=lambda each: each[1][0].op)
            if worker := self._worker(own):
                alike[key, self._events.calls.caller.item(own[0].op)].append((own[0].start, worker))
        put_at = {get: self._events.calls.start[put] for put, get in self._links}
        for (key, _), workers in alike.items():
            for crew in _overlapping(workers):
                jobs, first_left = [j for w in crew for j in w.jobs], min(w.left for w in crew)
                is_open = all(put_at.get(job.op, 0) <= first_left for job in jobs)
                if jobs and is_open and not _are_lent(jobs, self._uses[key]):
                    yield crew

    def _worker(self, gets: list[_Use]) -> _Worker | None:
        events, last = self._events, gets[-1]
        jobs = [get for get in gets if not get.third]
        end = int(np.searchsorted(events.calls.thread, last.thread, "right")) - 1
        if last.third or last.item == _NONE:
            polls = events.calls.outcome[last.op : end] == OpFlag.POLL_FAILED
            left = events.calls.end[last.op + np.append(polls, False).argmin()]
            return _Worker(
                [job for job in jobs if job is not last], last.op, max(left, last.end), True
            )
        if end == last.op or starts_run(events.trace.thread_rank)[last.thread]:
            return None  # What a main thread does after its last job is no part of that.
        still_asks = events.act[end] != Act.END
        return _Worker(jobs, end, np.inf if still_asks else events.calls.end[end], still_asks)


def _moment(use: _Use) -> float:
    """A call supplies from its start, and has got what it needs by its end."""
    return use.end if use.role in (PythonCall.GET, PythonCall.WAIT, PythonCall.JOIN) else use.start


def _links(uses: list[_Use]) -> Iterator[tuple[int, int]]:
    """Between the uses of one address, which may be that of several objects in turn."""
    queued = defaultdict[int, deque[_Use]](deque)
    done: list[int] = []
    joined: dict[int, int] = {}
    last_set = NONE
    for use in uses:
        if use.role == PythonCall.SET:
            last_set = use.op
        elif use.role == PythonCall.WAIT:
            yield last_set, use.op
        elif use.role == PythonCall.PUT:
            queued[use.item].append(use)
        elif use.role == PythonCall.GET and not use.third and (puts := queued[use.item]):
            # A get that waited for None did not take one that an earlier queue left here.
            fresh = (put for put in puts if put.start > use.start) if use.item == _NONE else ()
            puts.remove(put := next(iter(fresh), puts[0]))
            yield put.op, use.op
        elif use.role == PythonCall.TASK_DONE:
            done.append(use.op)
        elif use.role == PythonCall.JOIN:
            yield from ((op, use.op) for op in done[joined.get(use.thread, 0) :])
            joined[use.thread] = len(done)
    yield from _room(uses)


def _room(uses: list[_Use]) -> Iterator[tuple[int, int]]:
    """A put on a bounded queue needs the get that made room for it."""
    puts = sorted(
        (u for u in uses if u.role == PythonCall.PUT and u.third > 0), key=lambda u: u.end
    )
    gets = [use for use in uses if use.role == PythonCall.GET and not use.third]
    unseen = max(len(gets) - len(puts), 0)  # Put before there were threads.
    for number, put in enumerate(puts, unseen):
        if 0 <= number - put.third < len(gets) and gets[number - put.third].start <= put.end:
            yield gets[number - put.third].op, put.op


def _overlapping(workers: list[tuple[float, _Worker]]) -> list[list[_Worker]]:
    crews: list[list[_Worker]] = []
    for came, worker in sorted(workers, key=lambda each: each[0]):
        if not crews or came > max(earlier.left for earlier in crews[-1]):
            crews.append([])
        crews[-1].append(worker)
    return crews


def _are_lent(jobs: list[_Use], uses: list[_Use]) -> bool:
    """Items that are put back, such as connections, are no jobs."""
    put = {(use.thread, use.item) for use in uses if use.role == PythonCall.PUT}
    return 2 * sum((job.thread, job.item) in put for job in jobs) > len(jobs)


def _is_free(graph: Graph, op: Array) -> bool:
    """Pools do not nest."""
    return not np.isin(graph.workers.thread, graph.ops.thread[op]).any()
