"""What it cost to hand a hot lock from thread to thread, and how often threads met at it.

A thread that finds a mutex held goes to sleep, and the holder pays for waking it. Meanwhile the
holder may take the lock many times more, which a line of waiters cannot show. So these costs follow
the chance of such a meeting, and not the order of a replay.
"""

from typing import NamedTuple

import numpy as np

from simspt.engine.anchor.cores import recorded_cores
from simspt.engine.anchor.readings import Doubt, Judge
from simspt.graph.calls import Trait, sites_that
from simspt.graph.gil import gil_holds
from simspt.graph.graph import Graph
from simspt.graph.tables import Holds, OpKind
from simspt.support.arrays import NONE, Array, among, lookup, ranges, starts_run

_FEWEST_HOLDS, _MOST_LOCKS = 1000, 32
_NOTABLE = 0.05  # Of the busiest thread's computation.
_FALLING_ASLEEP_NS = 400.0  # A shorter hold is over before its rival sleeps, and so is cheap.
_CHEAP = 0.1
# To take and to release a lock that a rival wants, where the run does not show it.
_SLEEPING_NS, _SPINNING_NS = np.array([500.0, 2500.0]), np.array([150.0, 50.0])
_FEWEST_MEETINGS, _LEAST_CHANCE = 20, 0.05


class HotLock(NamedTuple):
    calls: Array  # Two rows: those that take it, and those that release it.
    visits: Array  # By hold, as quick ones were merged.
    held: Array  # The operations whose work holds it.
    around: Array  # Those of each thread from its first hold to its last.
    elsewhere: float  # The time of the other calls among them.
    threads: float  # That use it at once.
    cores: float
    is_in_pool: bool
    alone: Array  # What each of the two calls costs without a rival,
    meeting: Array  # and how much more at a chance of 1.
    response: float = 1.0  # By how much more than the chance these costs move.

    def chance(self, held: Array, around: Array, threads: Array | float) -> Array:
        """That a thread which asks finds it held, from the work of `held` and of `around`."""
        exposed = np.maximum(held - _FALLING_ASLEEP_NS * self.visits.sum(), _CHEAP * held)
        by_one = np.minimum(exposed / np.maximum(around + self.elsewhere, 1), 1 - 1e-9)
        return np.asarray(1 - (1 - by_one) ** np.maximum(threads - 1, 0))

    def recorded_chance(self, graph: Graph) -> float:
        held, around = (graph.ops.work[ops].sum() for ops in (self.held, self.around))
        return float(self.chance(held, around, min(self.threads, self.cores)))


def hot_locks(graph: Graph, own: Array, judge: Judge) -> list[HotLock]:
    """Those that threads take so often that handing them over matters, or could."""
    ops, holds = graph.ops, graph.holds
    if not len(holds) or len(graph.threads) == graph.ranks:
        return []
    # The wait on a condition is no part of this, nor is a lock between ranks.
    waits = among(len(ops), graph.edges.target, np.intersect1d(holds.acquire, holds.release))
    is_plain = (ops.kind == OpKind.SYNC) & ~waits & ~among(len(ops), gil_holds(graph).acquire)
    holds = holds.take(is_plain[holds.acquire] & is_plain[holds.release] & ~holds.shared)
    count = np.bincount(holds.lock, np.maximum(ops.visits[holds.release], 1))
    busiest = np.argsort(-count, kind="stable")[: min(_MOST_LOCKS, (count >= _FEWEST_HOLDS).sum())]
    least = _NOTABLE * np.bincount(ops.thread, ops.work).max()
    found = (_described(graph, holds.take(holds.lock == lock), own) for lock in busiest)
    hot = [h for h in found if h.threads > 1 and h.visits.sum() * h.meeting.sum() > least]
    follows, doubles = judge.decide(Doubt.HANDOVERS, np.array([True, False]), np.full(2, bool(hot)))
    return [each._replace(response=2.0 if doubles else float(follows)) for each in hot]


def _described(graph: Graph, holds: Holds, own: Array) -> HotLock:
    ops, holds = graph.ops, holds.take(np.argsort(holds.acquire))
    opens = starts_run(ops.thread[holds.acquire])
    first, last = holds.acquire[opens], holds.release[np.roll(opens, -1)]
    calls, around = np.stack([holds.acquire, holds.release]), ranges(first + 1, last - first)
    others = around[~among(len(ops), *calls)[around]]
    began, ended, cores = ops.start[first], ops.end[last], recorded_cores(graph)
    sleeps = lookup(sites_that(Trait.SLEEPS, graph.sites), ops.site[first], False).any()
    lock = HotLock(
        calls=calls,
        visits=np.maximum(ops.visits[holds.release], 1),
        held=ranges(holds.acquire + 1, holds.release - holds.acquire),
        around=around,
        elsewhere=float((ops.end - ops.start)[others].sum()),
        threads=float((ended - began).sum() / max(ended.max() - began.min(), 1)),
        cores=np.inf if cores is None else float(lookup(cores, ops.thread[first[:1]])[0]),
        is_in_pool=bool((ops.job[holds.acquire] != NONE).mean() > 0.5),
        alone=np.percentile(own[calls], 10, axis=1),
        meeting=_SLEEPING_NS if sleeps else _SPINNING_NS,
    )
    by_time = np.argsort(ops.start[holds.release])
    met = ops.start[holds.acquire[by_time[1:]]] < ops.start[holds.release[by_time[:-1]]]
    if met.sum() < _FEWEST_MEETINGS or (chance := lock.recorded_chance(graph)) < _LEAST_CHANCE:
        return lock
    extra = np.maximum(own[calls] - lock.alone[:, None], 0).sum(axis=1)
    return lock._replace(meeting=extra / (lock.visits.sum() * chance))
