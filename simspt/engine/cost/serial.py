"""Running serial code in parallel, on the processors that are idle while it runs."""

from typing import NamedTuple

import numpy as np

from simspt.engine.anchor import demand
from simspt.engine.lower.cores import seating
from simspt.graph.graph import Graph
from simspt.machine.machine import Machine
from simspt.support.arrays import Array, starts_run

_FORK_AND_JOIN_NS = 5_000.0
_ONE_RANK = 0.95  # Of the code's time.
_SUSTAINED = 0.01  # Of the run. Threads that overlap for less are no team.


class Activity(NamedTuple):
    """By operation, in the replay of the run as it was."""

    work_start: Array
    work_end: Array
    ready: Array
    call_end: Array

    @classmethod
    def of(cls, timeline: object) -> "Activity":
        return cls(*(getattr(timeline, name) for name in cls._fields))


class Occupation:
    """How many processors of each rank are busy at each moment."""

    def __init__(self, graph: Graph, times: Activity) -> None:
        self.graph, self.times = graph, times
        self.awake = demand.of_work(graph)
        self._span = 2 * float(times.call_end.max()) + 1  # Each rank gets a stretch of one axis.
        shift = np.tile(graph.op_rank * self._span, 4)
        ones = np.ones(len(self.awake))
        moments, step = (
            np.concatenate(times),
            np.concatenate([self.awake, -self.awake, ones, -ones]),
        )
        self._of_all = _integral(moments, step)
        self.threads = np.ones(graph.ranks)  # That work side by side.
        self._by_rank: tuple[Array, Array] | None = None
        if len(graph.threads) == graph.ranks and not len(graph.jobs):
            return
        self._by_rank = moments, busy = _integral(moments + shift, step)
        length = np.diff(moments)
        level = np.rint(np.diff(busy) / length).astype(int)
        rank = (moments[:-1] // self._span).astype(int)
        order = np.lexsort((-level, rank))
        rank, level, length = rank[order], level[order], length[order]
        through = np.cumsum(length)
        through -= np.maximum.accumulate((through - length) * starts_run(rank))
        np.maximum.at(self.threads, rank, level * (through > _SUSTAINED * self._span / 2))

    def beside(self, op: Array, *, of_all_ranks: bool) -> Array:
        """How many others are busy, on average, during the work of each of `op`."""
        shift = 0 if of_all_ranks else self.graph.op_rank[op] * self._span
        curve = self._of_all if of_all_ranks else self._by_rank
        if curve is None:  # Each rank is one thread.
            return np.zeros(len(op))
        start, end = self.times.work_start[op], self.times.work_end[op]
        busy = np.interp(end + shift, *curve) - np.interp(start + shift, *curve)
        return np.asarray((busy / np.maximum(end - start, 1e-3) - self.awake[op]).clip(0))


def _integral(moments: Array, step: Array) -> tuple[Array, Array]:
    moments, place = np.unique(moments, return_inverse=True)
    level = np.cumsum(np.bincount(place, step))
    return moments, np.append(0, np.cumsum(level[:-1] * np.diff(moments)))


class Parallelising:
    """Code on one rank goes to all ranks. Any other goes to the threads of its own.

    It stays on its thread in the replay, and lasts as if it and all that ran beside it were
    shared out evenly. `time` is the code's in each operation, where that can move.
    """

    def __init__(self, occupation: Occupation, source: Machine, time: Array) -> None:
        self._occupation, self._source = occupation, source
        self.op = np.flatnonzero(time > 0)
        by_rank = np.bincount(occupation.graph.op_rank, time)
        self.to_ranks = occupation.graph.ranks > 1 and by_rank.max() >= _ONE_RANK * by_rank.sum()
        self.beside = occupation.beside(self.op, of_all_ranks=self.to_ranks)

    def processors(self, machine: Machine) -> Array:
        """For each of `op`."""
        graph, threads = self._occupation.graph, self._occupation.threads
        if machine.threads and threads.max() > 1:
            threads = np.full(graph.ranks, machine.threads)
        if seats := seating(graph, self._source, machine):
            threads = np.minimum(threads, (seats.cores / np.bincount(seats.node))[seats.node])
        rank = graph.op_rank[self.op]
        return np.maximum(np.full(len(rank), threads.sum()) if self.to_ranks else threads[rank], 1)

    def shared_out(self, time: Array, machine: Machine) -> Array:
        """From the code's time in each of `op`. The part in which it sleeps stays."""
        awake = self._occupation.awake[self.op]
        share = 1 - awake + awake * (1 + self.beside) / self.processors(machine)
        return np.asarray(np.minimum(time, time * share + _FORK_AND_JOIN_NS))
