"""Telling a pool from a fixed partition that makes the same calls."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from simspt.engine.anchor.asks import Asks, at_counters, at_mutexes, at_semaphores, of_a_master
from simspt.engine.anchor.dealing import with_loose_ends
from simspt.engine.anchor.event_loops import with_event_loops
from simspt.engine.anchor.handlers import with_result_handlers
from simspt.engine.anchor.masters import with_working_masters
from simspt.engine.anchor.readings import Doubt, Judge
from simspt.graph.graph import Graph
from simspt.graph.pools import Takes, with_pools, without_pools
from simspt.graph.tables import Edges, PoolKind, Pools
from simspt.support.arrays import (
    NONE,
    Array,
    among,
    distinct,
    group_ids,
    median_by,
    ranges,
    stable_order,
    starts_run,
)

_NO_JOB_NS, _NO_JOB = 20_000.0, 0.02  # Work below this time, and this share of the job before.
_SOME_WORK = 0.3  # Of a worker's median job.
_FEW = 0.1  # Of the jobs.
_ALIKE = 2.0  # Times a worker's median job, either way.
_FINDERS = at_semaphores, at_mutexes, of_a_master, at_counters  # The surest come first.


class PoolSigns(NamedTuple):
    """By crew. docs/model.md says what each means."""

    late: Array  # The jobs that began after a worker had left.
    is_even: Array
    works_outside: Array
    is_an_item: Array

    @classmethod
    def of(cls, crew: Array, late: Array, jobs: Array, outside: Array) -> "PoolSigns":
        """By spell: `outside` is the work before and after, in usual jobs, and NaN with none."""
        is_idle = np.isnan(outside[0])
        is_alike = ((outside > 1 / _ALIKE) & (outside < _ALIKE)).any(axis=0)
        works = (outside > _SOME_WORK).any(axis=0)
        return cls(
            late=np.bincount(crew, late),
            is_even=-_least(crew, -jobs) - _least(crew, jobs) <= 1,
            works_outside=_least(crew, works | is_idle) > 0,
            is_an_item=_least(crew, is_alike | is_idle) > 0,
        )

    def allow_a_pool(self, size: Array) -> Array:
        leaves = (self.late == 0) | ((self.late < size) & ~self.is_even)
        return np.asarray((size > 1) & leaves & ~(self.is_even & self.is_an_item))


def with_inferred_pools(
    graph: Graph, signs: Callable[["Spells"], PoolSigns] | None = None
) -> Graph:
    """`graph` with the pools that no runtime stated, also those that are only possible.

    A part of a long run does not show how its crews begin and end, so it is told their `signs`.
    """
    if not graph.ordered:
        return graph
    graph = with_working_masters(graph)
    for finder in range(len(_FINDERS)):
        if spells := _spells(graph, finder):
            graph = with_pools(graph, *spells.pools((signs or Spells.signs)(spells)))
    return with_result_handlers(with_event_loops(graph))


def all_spells(graph: Graph) -> Iterator["Spells"]:
    return filter(None, (_spells(graph, finder) for finder in range(len(_FINDERS))))


def _spells(graph: Graph, finder: int) -> "Spells | None":
    if not (asks := _FINDERS[finder](graph)) or not len(asks.op):
        return None
    asks = _without_reports(graph, _without_producers(graph, asks))
    return Spells(graph, asks, finder) if len(asks.op) else None


def _least(crew: Array, values: Array) -> Array:
    least = np.full(crew.max() + 1, np.inf)
    np.minimum.at(least, crew, values)
    return least


def with_settled_pools(graph: Graph, judge: Judge) -> Graph:
    pools = graph.pools
    if not len(pools):
        return graph
    is_pool = judge.decide(Doubt.POOLS, pools.is_likely, pools.in_doubt)
    return with_loose_ends(without_pools(graph, ~is_pool))


def _items(graph: Graph, op: Array, spell: Array) -> Array:
    """The work from each ask to the next of its spell, in their order; NaN after the last."""
    worked = np.cumsum(graph.ops.work)[op]
    return np.where(np.diff(spell, append=NONE) == 0, np.diff(worked, append=0), np.nan)


def _by_spell(asks: Asks) -> tuple[Asks, Array]:
    spell, _ = group_ids(asks.queue, asks.phase[asks.op])
    order = stable_order(spell)
    return asks.take(order), spell[order]


def _without_producers(graph: Graph, asks: Asks) -> Asks:
    """A thread that fills the queue may lock at the same call. It wakes others, and not they it."""
    thread, queue = graph.ops.thread, np.full(len(graph.ops), NONE)
    queue[asks.op] = asks.queue
    edges = graph.edges.take(queue[graph.edges.target] != NONE)
    queue = np.concatenate([asks.queue, *[queue[edges.target]] * 2])
    user, first = group_ids(queue, thread[np.concatenate([asks.op, edges.source, edges.target])])
    parts = np.split(user, [len(asks.op), len(asks.op) + len(edges)])
    asked, wakes, woken = (np.bincount(part, minlength=len(first)) for part in parts)
    produces = (wakes > 2 * woken) & (2 * wakes >= asked)
    # Where workers need a signal at most turns, one that never does has only looked at the queue.
    is_signalled = np.bincount(queue[first], (2 * woken - asked) * ~produces)[queue[first]] > 0
    return asks.take(~(produces | (is_signalled & (woken == 0)))[parts[0]])


def _without_reports(graph: Graph, asks: Asks) -> Asks:
    """A job may end by locking at the same call, as through a wrapper, to say that it is done."""
    asks, spell = _by_spell(asks)
    item = _items(graph, asks.op, spell)
    reports = item < np.minimum(_NO_JOB_NS, _NO_JOB * np.roll(item, 1))
    kept = ~reports | among(len(graph.ops), graph.edges.target)[asks.op]
    return asks.take(kept)


class Spells:
    """A spell is one thread's asks of one queue in one phase. Those that overlap are a crew."""

    def __init__(self, graph: Graph, asks: Asks, finder: int) -> None:
        self.graph, self.finder = graph, finder
        self.asks, self.spell = asks, spell = _by_spell(asks)
        self.first = np.flatnonzero(starts_run(spell))
        self.last = np.append(self.first[1:], len(spell)) - 1
        self.item = _items(graph, asks.op, spell)
        self.is_job = ~np.isnan(self.item)
        self.jobs = np.bincount(spell, graph.ops.visits[asks.op].clip(1)) - 1

        ends = np.append(self.first, self.last)
        opens, closes = np.split(group_ids(asks.queue[ends], asks.turn[ends])[0], 2)
        order = np.argsort(opens, kind="stable")
        open_until = np.maximum.accumulate(closes[order])
        self.crew = np.empty(len(order), int)
        self.crew[order] = np.cumsum(opens[order] > np.append(-1, open_until[:-1])) - 1
        self.size = np.bincount(self.crew)

    def signs(self) -> PoolSigns:
        """A pool lets nobody go while it has a job."""
        turn = self.asks.turn
        is_late = self.is_job & (turn > _least(self.crew, turn[self.last])[self.crew[self.spell]])
        *outside, usual = self.work_around()
        late = np.bincount(self.spell, is_late)
        return PoolSigns.of(self.crew, late, self.jobs, np.array(outside) / np.maximum(usual, 1))

    def pools(self, signs: PoolSigns) -> tuple[Pools, Takes]:
        late, is_even, works_outside, is_an_item = signs
        possible = signs.allow_a_pool(self.size) & self._are_well_formed()
        possible &= ~(is_even & self._wake_each_other())
        is_likely = ~(is_even & works_outside) & ~((late > 0) & is_an_item)
        in_doubt = is_even | works_outside | (late > 0) | self.asks.in_doubt
        chosen = self._without_rivals(possible, in_doubt + 2 * ~is_likely)

        asks, crew = self.asks, self.crew[self.spell]
        rows = np.flatnonzero(chosen[crew])
        rows = rows[np.lexsort((asks.turn[rows], crew[rows]))]
        site = self.graph.ops.site[asks.op[rows[starts_run(crew[rows])]]]
        pools = Pools(np.array(PoolKind.QUEUE), site, in_doubt[chosen], is_likely[chosen])
        return pools, Takes((np.cumsum(chosen) - 1)[crew[rows]], asks.op[rows])

    def _are_well_formed(self) -> Array:
        """There is a job, and no thread comes twice."""
        threads = group_ids(self.crew, self.graph.ops.thread[self.asks.op[self.first]])[1]
        has_jobs = np.bincount(self.crew, self.last - self.first) > 0
        return np.asarray(has_jobs & (np.bincount(self.crew[threads]) == self.size))

    def work_around(self) -> tuple[Array, Array, Array]:
        """By spell, the work before its first ask, that after its last, and its usual job's.

        A pool's worker asks once more than it works. A fixed loop locks once for each item.
        """
        op, phase, worked = (
            self.asks.op,
            self.asks.phase,
            np.append(0, np.cumsum(self.graph.ops.work)),
        )
        first, last = op[self.first], op[self.last]
        before = worked[first + 1] - worked[np.searchsorted(phase, phase[first])]
        after = worked[np.searchsorted(phase, phase[last], "right")] - worked[last + 1]
        return before, after, median_by(self.spell, self.item, self.is_job)[self.first]

    def _wake_each_other(self) -> Array:
        """As at a barrier that is made of a mutex and a condition."""
        graph, op, crew = self.graph, self.asks.op, self.crew[self.spell]
        crew_of = np.full(len(graph.ops), NONE)
        crew_of[op], spells = crew, len(self.crew)
        edges = graph.edges.take(crew_of[graph.edges.target] != NONE)
        pair, first = group_ids(
            np.append(self.crew, crew_of[edges.target]),
            np.append(graph.ops.thread[op[self.first]], graph.ops.thread[edges.source]),
        )
        among_peers = distinct(edges.target[first[pair[spells:]] < spells])
        woken = np.bincount(crew_of[among_peers], minlength=len(self.size))
        return np.asarray(4 * woken > np.bincount(self.crew, self.jobs))

    def _are_stages(self, spells: Array, edges: Edges) -> bool:
        """Threads of a pipeline may share a lock too, but their turns wait for later ones.

        `edges` are sorted by target.
        """
        op, first, last = self.asks.op, self.first[spells], self.last[spells]
        low, high = (np.searchsorted(edges.target, op[each]) for each in (first, last))
        if not (high > low).any():
            return False
        rows, asked = ranges(low, high - low), ranges(first, last + 1 - first)
        source, target = edges.source[rows], edges.target[rows]
        waker, woken = (asked[np.searchsorted(op[asked], e, "right") - 1] for e in (source, target))
        thread, turn = self.graph.ops.thread, self.asks.turn
        is_later = (thread[op[waker]] == thread[source]) & (op[waker] <= source)
        is_later &= turn[waker] > turn[woken]
        return bool(is_later.sum() > _FEW * (len(asked) - len(spells)))

    def _without_rivals(self, possible: Array, weakness: Array) -> Array:
        """Of crews that claim the same operations, the surest stays, and then the earliest."""
        first, last = self.asks.op[self.first], self.asks.op[self.last]
        claimed, chosen = self.graph.ops.job != NONE, np.zeros(len(possible), bool)
        claimed[self.graph.workers.resumes[self.graph.workers.resumes != NONE]] = True
        spells = np.split(np.argsort(self.crew, kind="stable"), np.cumsum(self.size)[:-1])
        edges = self.graph.edges.take(np.argsort(self.graph.edges.target, kind="stable"))
        for crew in np.lexsort((_least(self.crew, first), weakness)):
            if possible[crew]:
                ops = ranges(first[spells[crew]], (last + 1 - first)[spells[crew]])
                if not claimed[ops].any() and not self._are_stages(spells[crew], edges):
                    chosen[crew] = claimed[ops] = True
        return chosen
