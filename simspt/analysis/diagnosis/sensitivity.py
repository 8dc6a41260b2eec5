"""How run time answers a small change of each site, from the critical paths alone.

Run time is the longest of all paths. Where several tie, a slowdown acts through the one that holds
the most of the site, and a speedup through the one that holds the least.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from simspt.analysis.diagnosis.execution import ROUNDING, Execution
from simspt.arrays import Array
from simspt.compiled import inlined, kernel
from simspt.engine.bursts import Bursts
from simspt.graph.sites import SITE_KINDS
from simspt.graph.tables import NONE
from simspt.units import NS_PER_S

_OFF, _CONTESTED, _CERTAIN = range(3)  # A task ends on no critical path, on some, or on all.


class _Tasks(NamedTuple):
    bounds: Array
    successors: Array
    start: Array
    cost: Array
    ends_run: Array
    # A schedule's sends and receives have no work: a delay comes before they start.
    is_call: Array
    margin: float


def sensitivities(run: Execution) -> pd.DataFrame:
    """One row for each site in the window, by falling `least_s`."""
    bursts, timeline = run.bursts, run.timeline
    op, site_of_visit = _visits(bursts)
    tolerance, paths = _least_slack(run, op, site_of_visit), _CriticalPaths(run)
    work = timeline.work_end - timeline.work_start
    kinds = np.array([site.kind for site in run.graph.sites], str)

    least = _by_site(bursts, work * paths.certain)
    most = least + _by_site(bursts, work * paths.contested)
    # One contested operation adds all of its time to one path, and none to another.
    shares = _by_site(bursts, paths.contested & (work > 0))
    for site in np.flatnonzero(shares > np.where(kinds == "function", 0, 1)):
        least[site], most[site] = paths.extremes(work * bursts.share_of(site))

    count = bursts.delay_count[op]
    visits = np.bincount(site_of_visit, count * (paths.certain | paths.contested)[op], len(kinds))
    for site in np.flatnonzero(np.bincount(site_of_visit, paths.contested[op]) > 1):
        here = site_of_visit == site
        visits[site] = paths.extremes(np.bincount(op[here], count[here], len(work)))[1]

    time = _by_site(bursts, work)
    table = pd.DataFrame(
        run.ledger.columns(np.arange(len(kinds)))
        | {
            "time_s": time / NS_PER_S,
            "least_s": least / NS_PER_S,
            "most_s": most / NS_PER_S,
            "visits": np.rint(visits).astype(np.int64),
            "tolerance_s": tolerance / NS_PER_S,
        }
    )[(time > 0) | (bursts.site_visits > 0)]
    order = ["least_s", "most_s", "time_s"]
    return table.sort_values(order, ascending=False, kind="stable", ignore_index=True)


def _by_site(bursts: Bursts, time: Array) -> Array:
    by_group, sites = np.bincount(bursts.group, time), len(bursts.graph.sites)
    owner, site, share = map(
        np.concatenate, zip(*map(bursts.group_shares, SITE_KINDS), strict=True)
    )
    return np.bincount(site, by_group[owner] * share, sites).astype(float)


def _visits(bursts: Bursts) -> tuple[Array, Array]:
    """The operations at which a delay of some site lands, and those sites."""
    graph = bursts.graph
    is_visited = np.array([*(site.kind != "lock" for site in graph.sites), False])
    op = np.flatnonzero(is_visited[graph.ops.site] & (bursts.delay_count > 0)).astype(np.int32)
    holds = graph.holds.take(graph.holds.site != NONE)
    return np.append(op, holds.release), np.append(graph.ops.site[op], holds.site)


def _least_slack(run: Execution, op: Array, site: Array) -> Array:
    """By site: the longest delay that any one visit, or any one burst of a function, absorbs."""
    bursts, slack = run.bursts, run.slack
    least, by_group = np.full(len(run.graph.sites), np.inf), np.full(len(bursts.example), np.inf)
    np.minimum.at(least, site, slack[op])
    np.minimum.at(by_group, bursts.group, slack)
    sampled = bursts.group_shares("function")
    np.minimum.at(least, sampled.site, by_group[sampled.owner])
    return least


class _CriticalPaths:
    def __init__(self, run: Execution) -> None:
        timeline = run.timeline
        network, schedule = timeline.network, timeline.schedule
        margin = ROUNDING * timeline.run_time
        ends_run = network.finishes != NONE
        ends_run[ends_run] = (
            schedule.start[ends_run] + schedule.cost[ends_run] >= timeline.run_time - margin
        )
        work, entry = timeline.lowered.work, timeline.lowered.entry
        self._work_task, is_call = np.where(work == NONE, entry, work), np.zeros_like(ends_run)
        is_call[entry[work == NONE]] = True
        self._tasks = _Tasks(
            *(network.successor_start, network.successors, schedule.start, schedule.cost),
            *(ends_run, is_call, margin),
        )
        self._starts_on, standing = _mark(self._tasks, schedule.order)
        self._order = schedule.order[self._starts_on[schedule.order]]
        _find_unavoidable(self._tasks, self._order, self._starts_on, standing)
        standing[is_call & self._starts_on] = _CONTESTED
        self.certain = standing[self._work_task] == _CERTAIN
        self.contested = standing[self._work_task] == _CONTESTED

    def extremes(self, by_op: Array) -> tuple[float, float]:
        """The least and the most of `by_op` that any critical path collects."""
        op, weight = np.flatnonzero(by_op), np.zeros(len(self._starts_on))
        np.add.at(weight, self._work_task[op], by_op[op])
        most = _heaviest(self._tasks, self._order, self._starts_on, weight)
        np.negative(weight, out=weight)
        return -_heaviest(self._tasks, self._order, self._starts_on, weight), most


@inlined
def _critical_successor(tasks: _Tasks, starts_on: Array, task: int, edge: int) -> int:
    successor = tasks.successors[edge] >> 1
    time = tasks.start[task] + (0.0 if tasks.successors[edge] & 1 else tasks.cost[task])
    is_tight = starts_on[successor] and time >= tasks.start[successor] - tasks.margin
    return int(successor) if is_tight else NONE


@kernel
def _mark(tasks: _Tasks, order: Array) -> tuple[Array, Array]:
    """Whether each task starts on a critical path, and whether it ends on one."""
    starts_on, standing = tasks.ends_run.copy(), tasks.ends_run.astype(np.uint8)
    for task in order[::-1]:
        for edge in range(tasks.bounds[task], tasks.bounds[task + 1]):
            if _critical_successor(tasks, starts_on, task, edge) != NONE:
                starts_on[task] = True
                if not tasks.successors[edge] & 1:
                    standing[task] = _CONTESTED
    return starts_on, standing


@kernel
def _find_unavoidable(tasks: _Tasks, order: Array, starts_on: Array, standing: Array) -> None:
    """A task is on every critical path if nothing leaps over it in topological order."""
    position, reach = np.empty(len(starts_on), np.int32), 0
    position[order] = np.arange(len(order), dtype=np.int32)
    entered = np.zeros(len(starts_on), np.bool_)
    for task in order:
        for edge in range(tasks.bounds[task], tasks.bounds[task + 1]):
            successor = _critical_successor(tasks, starts_on, task, edge)
            if successor != NONE:
                entered[successor] = True
    for place, task in enumerate(order):
        if not entered[task]:
            reach = place
    for place, task in enumerate(order):
        from_end = len(order) if tasks.ends_run[task] else 0
        for edge in range(tasks.bounds[task], tasks.bounds[task + 1]):
            successor = _critical_successor(tasks, starts_on, task, edge)
            if successor == NONE:
                continue
            if tasks.successors[edge] & 1:
                reach = max(reach, position[successor])
            else:
                from_end = max(from_end, position[successor])
        if reach <= place and standing[task]:
            standing[task] = _CERTAIN
        reach = max(reach, from_end)


@kernel
def _heaviest(tasks: _Tasks, order: Array, starts_on: Array, weight: Array) -> float:
    collected, best = np.full(len(weight), -np.inf), -np.inf
    for task in order:
        at_start = collected[task] if collected[task] > -np.inf else 0.0
        if tasks.ends_run[task]:
            best = max(best, at_start + weight[task])
        for edge in range(tasks.bounds[task], tasks.bounds[task + 1]):
            successor = _critical_successor(tasks, starts_on, task, edge)
            if successor != NONE:
                bypasses = tasks.successors[edge] & 1 and not tasks.is_call[task]
                passed = at_start if bypasses else at_start + weight[task]
                collected[successor] = max(collected[successor], passed)
    return best
