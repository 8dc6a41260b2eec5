"""Telling a pool from a fixed partition that makes the same calls."""

import numpy as np

from simspt.engine.anchor.asks import Asks, at_mutexes, at_semaphores, of_a_master
from simspt.engine.anchor.dealing import with_loose_ends
from simspt.engine.anchor.event_loops import with_event_loops
from simspt.engine.anchor.readings import Doubt, Judge
from simspt.graph.graph import Graph
from simspt.graph.pools import Takes, with_pools, without_pools
from simspt.graph.tables import Edges, PoolKind, Pools
from simspt.support.arrays import NONE, Array, among, group_ids, median_by, ranges, starts_run

_NO_JOB_NS, _NO_JOB = 20_000.0, 0.02  # Work below this time, and this share of the job before.
_SOME_WORK = 0.3  # Of a worker's median job.
_FEW = 0.1  # Of the jobs.
_ALIKE = 2.0  # Times a worker's median job, either way.


def with_inferred_pools(graph: Graph) -> Graph:
    """`graph` with the pools that no runtime stated, also those that are only possible."""
    if not graph.ordered:
        return graph
    for find in (at_semaphores, at_mutexes, of_a_master):  # The surest come first.
        if (asks := find(graph)) and len(asks.op):
            asks = _without_reports(graph, _without_producers(graph, asks))
            graph = with_pools(graph, *_Spells(graph, asks).pools()) if len(asks.op) else graph
    return with_event_loops(graph)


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
    order = np.argsort(spell, kind="stable")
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


class _Spells:
    """A spell is one thread's asks of one queue in one phase. Those that overlap are a crew."""

    def __init__(self, graph: Graph, asks: Asks) -> None:
        self.graph = graph
        self.asks, self.spell = asks, spell = _by_spell(asks)
        self.first = np.flatnonzero(starts_run(spell))
        self.last = np.append(self.first[1:], len(spell)) - 1
        self.item = _items(graph, asks.op, spell)
        self.is_job = ~np.isnan(self.item)
        self.jobs = np.bincount(spell, graph.ops.visits[asks.op].clip(1)) - 1

        turn, _ = group_ids(asks.queue, asks.turn)
        order = np.argsort(turn[self.first], kind="stable")
        open_until = np.maximum.accumulate(turn[self.last][order])
        self.crew = np.empty(len(order), int)
        self.crew[order] = np.cumsum(turn[self.first][order] > np.append(-1, open_until[:-1])) - 1
        self.size = np.bincount(self.crew)

    def pools(self) -> tuple[Pools, Takes]:
        late, is_even = self._jobs_after_a_worker_left(), self._have_equal_counts()
        works_outside, is_an_item = self._work_outside()
        possible = (self.size > 1) & self._are_well_formed()
        possible &= (late == 0) | ((late < self.size) & ~is_even)
        possible &= ~(is_even & (is_an_item | self._wake_each_other()))
        is_likely = ~(is_even & works_outside) & ~((late > 0) & is_an_item)
        in_doubt = is_even | works_outside | (late > 0) | self.asks.in_doubt
        chosen = self._without_rivals(possible, in_doubt + 2 * ~is_likely)

        asks, crew = self.asks, self.crew[self.spell]
        rows = np.flatnonzero(chosen[crew])
        rows = rows[np.lexsort((asks.turn[rows], crew[rows]))]
        site = self.graph.ops.site[asks.op[rows[starts_run(crew[rows])]]]
        pools = Pools(np.array(PoolKind.QUEUE), site, in_doubt[chosen], is_likely[chosen])
        return pools, Takes((np.cumsum(chosen) - 1)[crew[rows]], asks.op[rows])

    def _least(self, values: Array) -> Array:
        least = np.full(len(self.size), np.inf)
        np.minimum.at(least, self.crew, values)
        return least

    def _are_well_formed(self) -> Array:
        """There is a job, and no thread comes twice."""
        threads = group_ids(self.crew, self.graph.ops.thread[self.asks.op[self.first]])[1]
        has_jobs = np.bincount(self.crew, self.last - self.first) > 0
        return np.asarray(has_jobs & (np.bincount(self.crew[threads]) == self.size))

    def _jobs_after_a_worker_left(self) -> Array:
        """A pool lets nobody go while it has a job."""
        crew, turn = self.crew[self.spell], self.asks.turn
        return np.bincount(crew, self.is_job & (turn > self._least(turn[self.last])[crew]))

    def _have_equal_counts(self) -> Array:
        return np.asarray(-self._least(-self.jobs) - self._least(self.jobs) <= 1)

    def _work_outside(self) -> tuple[Array, Array]:
        """Whether each worker computes before its first ask or after its last, and one job's worth.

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
        usual = median_by(self.spell, self.item, self.is_job)[self.first]
        outside = np.array([before, after]) / np.maximum(usual, 1)
        is_alike = ((outside > 1 / _ALIKE) & (outside < _ALIKE)).any(axis=0)
        is_idle = np.isnan(usual)
        works = (outside > _SOME_WORK).any(axis=0)
        return self._least(works | is_idle) > 0, self._least(is_alike | is_idle) > 0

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
        among_peers = np.unique(edges.target[first[pair[spells:]] < spells])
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
        for crew in np.lexsort((self._least(first), weakness)):
            if possible[crew]:
                ops = ranges(first[spells[crew]], (last + 1 - first)[spells[crew]])
                if not claimed[ops].any() and not self._are_stages(spells[crew], edges):
                    chosen[crew] = claimed[ops] = True
        return chosen
