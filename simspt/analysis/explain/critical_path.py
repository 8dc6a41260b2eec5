"""The critical path, and how run time answers a small change of each site.

Run time is the longest of all paths. Where several tie, a slowdown acts through the one that holds
the most of the site, and a speedup through the one that holds the least.
"""

import numpy as np
import pandas as pd

from simspt.analysis.explain.execution import ROUNDING, Execution
from simspt.analysis.explain.processors import op_of_tasks
from simspt.analysis.pooling import by_falling
from simspt.engine.cost.bursts import Bursts
from simspt.graph.sites import SiteKind
from simspt.kernels.critical_paths import (
    CERTAIN,
    CONTESTED,
    PathWalk,
    PathWeights,
    TimedTasks,
    assign_slots,
    collect_weights,
    critical_chain,
    find_unavoidable,
    mark_critical,
)
from simspt.support.arrays import NONE, Array, group_ids, lookup, offsets, starts_run
from simspt.support.units import NS_PER_S

_MOST_CELLS = 2**24


class CriticalPath:
    """One such chain, in pieces. A transfer counts as time in the call that it holds up."""

    def __init__(self, run: Execution) -> None:
        timeline, self._run = run.timeline, run
        chain = critical_chain(timeline.schedule)
        start = timeline.schedule.start[chain]
        length = np.diff(start, append=timeline.run_time)
        op = op_of_tasks(timeline)[chain]
        is_work = (op != NONE) & (timeline.lowered.work[op] == chain)
        owned = np.flatnonzero(op != NONE)
        op = op[owned[np.searchsorted(owned, np.arange(len(op))).clip(max=len(owned) - 1)]]
        kept = length > 0
        self.op, self.is_work = op[kept], is_work[kept]
        self.start, self.length = start[kept], length[kept]

    def by_site(self) -> pd.DataFrame:
        """`time_s` adds up to the run time. `imbalance_s` is computation beyond the mean's."""
        run, ledger, steps = self._run, self._run.ledger, self._run.steps
        stores = run.graph.uses_storage[self.op] & ~self.is_work
        storage = ledger.charge_calls(self.op, self.length * stores)
        work = ledger.charge_work(self.op, self.length * self.is_work)
        calls = ledger.charge_calls(self.op, self.length * ~self.is_work)
        mean = ledger.charge_work(steps.op, steps.called - steps.begin) / run.processors
        site = np.flatnonzero(work + calls > 0)
        site = site[np.argsort(-(work + calls)[site], kind="stable")]
        return ledger.table(
            site,
            time_s=(work + calls)[site] / NS_PER_S,
            computation_s=work[site] / NS_PER_S,
            communication_s=(calls - storage)[site] / NS_PER_S,
            imbalance_s=np.maximum(work - mean, 0)[site] / NS_PER_S,
            storage_s=storage[site] / NS_PER_S,
        )

    def by_rank(self) -> Array:
        return np.bincount(self._run.graph.op_rank[self.op], self.length, self._run.graph.ranks)

    def longest_stretches(self, count: int) -> pd.DataFrame:
        """The longest visits that the path pays to one site on one rank, in order of time."""
        graph, ledger = self._run.graph, self._run.ledger
        rank, group = graph.op_rank[self.op], ledger.group[self.op]
        opens = starts_run(group_ids(rank, group, self.is_work)[0])
        stretch, first = np.cumsum(opens) - 1, np.flatnonzero(opens)
        length = np.bincount(stretch, self.length)
        chosen = np.sort(np.argsort(-length, kind="stable")[:count])
        op, is_work = self.op[first[chosen]], self.is_work[first[chosen]]
        largest = ledger.largest(np.arange(len(op)), op, np.ones(len(op)))
        return ledger.table(
            np.where(is_work, largest, ledger.site_of_call(op)),
            rank=graph.op_rank[op],
            activity=np.where(is_work, "computation", "call"),
            start_s=self.start[first[chosen]] / NS_PER_S,
            time_s=length[chosen] / NS_PER_S,
        )


def sensitivities(run: Execution) -> pd.DataFrame:
    """One row for each site in the window, by falling `least_s`."""
    bursts, sites, weights = run.bursts, len(run.graph.sites), _weights(run.bursts, run.kinds)
    tolerance, paths = _least_slack(run, weights), _TiedPaths(run)
    work = run.timeline.work_end - run.timeline.work_start

    def by_column(chosen: Array) -> Array:
        time, count = (np.bincount(bursts.group, x)[weights.group] for x in (work * chosen, chosen))
        added = weights.per_work * time + weights.fixed * count
        return np.bincount(weights.column, added, 3 * sites).astype(float)

    certain, contested = by_column(paths.certain), by_column(paths.contested)
    heaviest = certain + np.maximum(contested, 0)
    # That is right where one path has a site's one contested operation, and another has not.
    count = np.bincount(bursts.group, paths.contested)[weights.group]
    unsettled = (np.bincount(weights.column, count, 3 * sites) > 1) & (contested != 0)
    if unsettled.any():
        open_ = PathWeights(*(column[unsettled[weights.column]] for column in weights))
        open_ = open_._replace(column=(np.cumsum(unsettled) - 1)[open_.column])
        heaviest[unsettled] = paths.heaviest(open_, work, int(unsettled.sum()))
    most, minus_least, visits = heaviest.reshape(3, sites)

    time = by_column(np.ones(len(work), bool))[:sites]
    table = run.ledger.table(
        np.arange(sites),
        time_s=time / NS_PER_S,
        least_s=np.abs(minus_least) / NS_PER_S,
        most_s=most / NS_PER_S,
        visits=np.rint(visits).astype(np.int64),
        tolerance_s=tolerance / NS_PER_S,
    )[(time > 0) | (bursts.site_visits > 0)]
    return by_falling(table, "least_s", "most_s", "time_s")


def _weights(bursts: Bursts, kinds: tuple[SiteKind, ...]) -> PathWeights:
    """Three blocks of a column for each site: its time, minus its time, and its visits."""
    graph, sites = bursts.graph, len(bursts.graph.sites)
    shares = zip(*map(bursts.group_shares, kinds), strict=True)
    group, site, share = map(np.concatenate, shares)
    # A lock is delayed at its release, and any other site at the operation that visits it.
    visited = graph.ops.site[bursts.example]
    is_visited = np.array([*(each.kind != "lock" for each in graph.sites), False])
    visiting = np.flatnonzero(is_visited[visited])
    holds = bursts.unlocks.take(bursts.unlocks.site != NONE)
    releasing, hold = np.unique(bursts.group[holds.release], return_index=True)
    count = bursts.delay_count[bursts.example[np.append(visiting, releasing)]]
    return PathWeights(
        np.concatenate([group, group, visiting, releasing]),
        np.concatenate(
            [site, sites + site, 2 * sites + np.append(visited[visiting], holds.site[hold])]
        ),
        np.concatenate([share, -share, np.zeros(len(count))]),
        np.append(np.zeros(2 * len(group)), count),
    )


def _least_slack(run: Execution, weights: PathWeights) -> Array:
    """By site: the longest delay that any one visit, or any one burst of a function, absorbs."""
    bursts, sites = run.bursts, len(run.graph.sites)
    least, by_group = np.full(sites, np.inf), np.full(len(bursts.example), np.inf)
    np.minimum.at(by_group, bursts.group, run.slack)
    visits = weights.fixed > 0
    sampled = np.pad(bursts.is_sampled, (0, 2 * sites))[weights.column]
    np.minimum.at(least, weights.column[visits] - 2 * sites, by_group[weights.group[visits]])
    np.minimum.at(least, weights.column[sampled], by_group[weights.group[sampled]])
    return least


class _TiedPaths:
    """All critical paths at once. `certain` marks the operations on all, `contested` on some."""

    def __init__(self, run: Execution) -> None:
        timeline, self._group, self._lowered = run.timeline, run.bursts.group, run.timeline.lowered
        dag, schedule = timeline.dag, timeline.schedule
        margin = ROUNDING * timeline.run_time
        ends_run = dag.finishes != NONE
        ends_run[ends_run] = (
            schedule.start[ends_run] + schedule.cost[ends_run] >= timeline.run_time - margin
        )
        work, entry = timeline.lowered.work, timeline.lowered.entry
        self._work_task, is_call = np.where(work == NONE, entry, work), np.zeros_like(ends_run)
        is_call[entry[work == NONE]] = True
        self._tasks = TimedTasks(
            bounds=dag.successor_start,
            successors=dag.successors,
            start=schedule.start,
            cost=schedule.cost,
            ends_run=ends_run,
            is_call=is_call,
            margin=margin,
        )
        self._starts_on, standing = mark_critical(self._tasks, schedule.order)
        self._order = schedule.order[self._starts_on[schedule.order]]
        find_unavoidable(self._tasks, self._order, self._starts_on, standing)
        standing[is_call & self._starts_on] = CONTESTED
        self.certain = standing[self._work_task] == CERTAIN
        self.contested = standing[self._work_task] == CONTESTED

    def heaviest(self, weights: PathWeights, work: Array, columns: int) -> Array:
        """For each column, the most that any critical path collects. One pass serves many."""
        slot, slots = assign_slots(self._tasks, self._order, self._starts_on)
        op = self._lowered.op_of_task(len(slot))
        op[lookup(self._work_task, op) != np.arange(len(op))] = NONE  # So each op counts once.
        walk = PathWalk(self._order, self._starts_on, slot, op, self._group, work)
        width, best = max(_MOST_CELLS // slots, 1), np.full(columns, -np.inf)
        for first in range(0, columns, width):
            part = best[first : first + width]
            rows = np.flatnonzero((weights.column >= first) & (weights.column < first + width))
            rows = rows[np.argsort(weights.group[rows], kind="stable")]
            chosen = PathWeights(*(column[rows] for column in weights))
            chosen = chosen._replace(column=chosen.column - first)
            bounds = offsets(chosen.group, int(self._group.max()) + 1)
            sums = np.full((slots + 1, len(part)), -np.inf)
            collect_weights(self._tasks, walk, chosen, bounds, sums, part)
        return best
