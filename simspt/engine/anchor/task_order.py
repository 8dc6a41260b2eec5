"""Which of several available tasks starts first. The recorded order holds only for recorded times.

LLVM's runtime lets a thread go on with the task that its last one released, however long others
have waited. GCC's puts that task behind them.
"""

from dataclasses import replace

import numpy as np

from simspt.engine.anchor.readings import Doubt, Judge, is_notable
from simspt.graph.draft import renumber
from simspt.graph.graph import Graph
from simspt.graph.tables import PoolKind
from simspt.support.arrays import NONE, Array, lookup, starts_run

_TAIL = 0.2  # Of a task's work: the most that follows what it does on ending.
_MIXED = 0.25  # Of the choices. With so many of each kind, or with none, the habit is in doubt.


def with_settled_task_order(graph: Graph, judge: Judge) -> Graph:
    """Where threads follow chains, each link gets the place of its chain's first task."""
    if not graph.timed or not (graph.pools.kind == PoolKind.TASKS).any():
        return graph
    ops, (first, last), pool = graph.ops, graph.job_ops, graph.jobs.pool
    available, releaser = _releases(graph)
    is_released = (releaser != NONE) & (graph.pools.kind[pool] == PoolKind.TASKS)
    # The choice shows where a task that had waited longer was still there.
    waiting_since = _oldest_waiting(pool, available, ops.end[first])
    follower = lookup(ops.job, np.where(last + 1 < len(ops), last + 1, NONE))
    before = np.flatnonzero(follower != NONE)
    before = before[pool[follower[before]] == pool[before]]
    goes_on = releaser[follower[before]] == before
    released_at = np.full(len(pool), -np.inf)
    released_at[releaser[is_released]] = available[is_released]
    had_choice = waiting_since[follower[before]] < released_at[before]
    link = follower[before[goes_on & is_released[follower[before]]]]

    head = np.arange(len(pool))
    head[link] = releaser[link]
    while (head[head] != head).any():
        head = head[head]
    order = np.lexsort((np.arange(len(pool)), head))
    moves = order != np.arange(len(pool))
    if not moves.any():
        return graph
    follows, turns_away = (np.count_nonzero(had_choice & each) for each in (goes_on, ~goes_on))
    is_mixed = min(follows, turns_away) >= _MIXED * (follows + turns_away)
    is_open = is_mixed & is_notable(graph, _work(graph)[moves].sum())
    if not judge.decide(Doubt.TASK_ORDER, np.array(follows > turns_away), np.array(is_open)):
        return graph
    ops = renumber(ops, np.argsort(order), "jobs")
    return replace(graph, ops=ops, jobs=graph.jobs.take(order))


def _work(graph: Graph) -> Array:
    return np.bincount(graph.ops.job + 1, graph.ops.work, len(graph.jobs) + 1)[1:]


def _releases(graph: Graph) -> tuple[Array, Array]:
    """By job: when it became available, and the earlier job of its pool whose end did that."""
    ops, (first, last), pool = graph.ops, graph.job_ops, graph.jobs.pool
    edges = graph.edges.take(lookup(first, ops.job[graph.edges.target]) == graph.edges.target)
    edges = edges.take(np.lexsort((-ops.start[edges.source], edges.target)))
    edges = edges.take(starts_run(edges.target))
    job, source = ops.job[edges.target], ops.job[edges.source]
    available, releaser = np.full(len(pool), ops.start.min()), np.full(len(pool), NONE)
    available[job] = ops.start[edges.source]
    worked = np.cumsum(ops.work)
    at_end = worked[last[source]] - worked[edges.source] < _TAIL * _work(graph)[source]
    ends = at_end & (lookup(pool, source) == pool[job]) & (source < job)
    releaser[job[ends]] = source[ends]
    return available, releaser


def _oldest_waiting(pool: Array, available: Array, began: Array) -> Array:
    """By job: the earliest time at which it, or one that its pool began later, was available."""
    order = np.lexsort((began, pool))[::-1]
    oldest = np.empty(len(pool))
    oldest[order] = np.minimum.accumulate(pool[order] + 1j * available[order]).imag
    return oldest
