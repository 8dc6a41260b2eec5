"""What samples leave open about a hand-made lock: whether it is one, and how it was held."""

from dataclasses import replace

import numpy as np

from simspt.engine.anchor.readings import Doubt, Judge
from simspt.graph.calls import POSSIBLE_SPIN_LOCK, SPIN_LOCK, Trait, sites_that
from simspt.graph.graph import Graph
from simspt.graph.tables import Holds
from simspt.support.arrays import Array, among, group_ids, lookup

_ERRORS = 2
_MOST_ERROR = 0.5
_SHOWN = 2.5  # With so many samples to a hold, and between two, only their ends are unsure.
_FAR_LONGER = 8
_UNEVEN = 3.0  # The shape of a gamma distribution, by which cycles are made less alike.


def with_settled_spin_locks(graph: Graph, judge: Judge) -> Graph:
    """The moments of its holds are made up, so all of the time to take it is waiting."""
    ops, holds = graph.ops, graph.holds
    site = ops.site[holds.acquire]
    is_spun = lookup(sites_that(Trait.SPINS_FOR_LOCK, graph.sites), site, False)
    if not graph.timed or not is_spun.any():
        return graph
    is_sure, is_unlikely = (
        lookup(np.array([each.call == name for each in graph.sites], bool), site, False)
        for name in (SPIN_LOCK, POSSIBLE_SPIN_LOCK)
    )
    is_lock = judge.decide(Doubt.SPIN_LOCKS, ~is_unlikely, is_spun & ~is_sure)
    spun = holds.take(is_spun & is_lock)
    start = np.where(among(len(ops), spun.acquire), ops.end, ops.start)
    holds = holds.take(is_lock)
    graph = replace(
        graph, ops=replace(ops, start=start), holds=replace(holds, lock=group_ids(holds.lock)[0])
    )
    if not len(spun):
        return graph
    longer, evener = judge.lean(Doubt.SPIN_HOLDS), judge.lean(Doubt.SPIN_CYCLES)
    return _with_other_holds(graph, spun, longer, evener) if longer or evener else graph


def _with_other_holds(graph: Graph, holds: Holds, longer: int, evener: int) -> Graph:
    work, samples = graph.ops.work.copy(), graph.samples
    taken = np.bincount(samples.op, samples.independent, len(work))
    for lock in np.unique(holds.lock):
        own = holds.take(holds.lock == lock)
        inside, outside = (max(taken[op].sum(), 1) for op in (own.release, own.acquire))
        are_shown = min(inside, outside) > _SHOWN * len(own)
        variance = len(own) / 6 if are_shown else inside * outside / (inside + outside)
        for op, count, sign in ((own.release, inside, longer), (own.acquire, outside, -longer)):
            if evener and not are_shown:
                work[op] = _reshaped(work[op], group_ids(graph.ops.thread[op])[0], evener, op[0])
            work[op] *= 1 + sign * min(_ERRORS * np.sqrt(variance) / count, _MOST_ERROR)
    return replace(graph, ops=replace(graph.ops, work=work))


def _reshaped(work: Array, thread: Array, lean: int, seed: int) -> Array:
    """Each thread keeps its sum, and work that is far longer than usual keeps its place."""
    is_cycle = work < _FAR_LONGER * np.median(work)
    shape = work * np.random.default_rng(seed).gamma(_UNEVEN, size=len(work)) if lean < 0 else 1
    before, after = (np.bincount(thread, each * is_cycle) for each in (work, shape))
    return np.where(is_cycle, shape * (before / after.clip(1))[thread], work)
