"""Laying a replay out on processors: threads, a schedule's CPUs, or the workers of tasks."""

import numpy as np

from simspt.analysis.explain.chains import op_of_tasks, trace_back, uses_resource
from simspt.analysis.explain.packing import pack, seat_threads
from simspt.analysis.explain.steps import Busy, Idle, Queueing, idle_rows
from simspt.engine.timeline import Timeline
from simspt.graph.calls import ALL_TO_ALL, BARRIERS
from simspt.graph.graph import Graph
from simspt.graph.tables import NONE, EdgeKind, OpKind
from simspt.kernels.dag import FIRST
from simspt.kernels.excess import Pattern
from simspt.support.arrays import Array, group_ids, lookup

_BETWEEN_THREADS = (OpKind.SYNC, OpKind.BEGIN)


def lay_out(
    graph: Graph, timeline: Timeline, workers: int | None
) -> tuple[Busy, Idle, Queueing, Array, float]:
    """The arguments of `fill`."""
    parts = _threads(graph, timeline) if graph.ordered else _dependencies(graph, timeline, workers)
    return *parts, graph.ops.kind == OpKind.FINALIZE, timeline.run_time


def _threads(graph: Graph, timeline: Timeline) -> tuple[Busy, Idle, Queueing]:
    ops, members = graph.ops, graph.members
    # A pool's thread may idle beyond the end of the run.
    begin, called, end = (
        np.minimum(times, timeline.run_time) if times.max() > timeline.run_time else times
        for times in (timeline.work_start, timeline.call_start, timeline.call_end)
    )
    blocking = members.take(np.isin(members.kind, ALL_TO_ALL) & (members.post == members.done))
    meeting = np.full(len(ops), NONE, np.int32)
    meeting[blocking.done] = blocking.collective
    synchronises = np.isin(ops.kind, _BETWEEN_THREADS)
    synchronises[blocking.done[np.isin(blocking.kind, BARRIERS)]] = True
    # Once the partner has entered its call, the rest is transfer and no longer waiting.
    ready = lookup(called, timeline.cause, 0.0)
    busy = Busy(
        *(graph.threads.rank, ops.thread, np.arange(len(ops), dtype=np.int32)),
        *(begin, called, ready, end, timeline.cause, _patterns(graph, timeline)),
        *(meeting, synchronises),
    )
    row = np.flatnonzero(timeline.queued)
    arrived = timeline.ready[row] if len(row) else np.zeros(0)
    queueing = Queueing(row, arrived - timeline.queued[row], arrived)
    starter, resumes = _starters(graph, busy), np.zeros(0, np.int32)
    if seating := seat_threads(busy):
        resumes = seating.resumes
        starter[resumes] = timeline.cause[resumes - 1]
        busy, starter = seating.busy, lookup(seating.row, starter[seating.busy.op])
        queueing = queueing._replace(row=seating.row[row])
    return busy, _late_starts(busy, starter, resumes - 1), queueing


def _patterns(graph: Graph, timeline: Timeline) -> Array:
    sends, receives, holds, cause = graph.sends, graph.receives, graph.holds, timeline.cause
    pattern = np.full(len(graph.ops) + 1, Pattern.LATE_SENDER, np.uint8)
    pattern[:-1][np.isin(graph.ops.kind, _BETWEEN_THREADS)] = Pattern.THREAD
    pattern[sends.done] = Pattern.LATE_RECEIVER
    pattern[graph.members.done] = Pattern.COLLECTIVE
    # A call that completes several requests is named for the last.
    sender = lookup(sends.post, timeline.matches)
    pattern[receives.done[cause[receives.done] == sender]] = Pattern.LATE_SENDER
    wakes = graph.edges.take(graph.edges.kind == EdgeKind.WAKES)
    pattern[holds.acquire] = Pattern.LOCK
    pattern[wakes.target[cause[wakes.target] == wakes.source]] = Pattern.THREAD
    return pattern[:-1]


def _starters(graph: Graph, busy: Busy) -> Array:
    """By operation: the last source of the edges that hold back its start, or NONE."""
    edges, starter = graph.edges, np.full(len(graph.ops), NONE, np.int32)
    edges = edges.take(busy.called[edges.source] <= busy.begin[edges.target])
    in_time = np.argsort(busy.called[edges.source], kind="stable")
    starter[edges.target[in_time]] = edges.source[in_time]
    return starter


def _late_starts(busy: Busy, starter: Array, joins: Array) -> Idle:
    """A processor that is idle until a thread starts, or returns from one of `joins`."""
    row = idle_rows(busy.lane, busy.begin, busy.end)
    cause, before = starter[row], busy.op[row] - 1
    until = np.where(cause == NONE, busy.begin[row], busy.called[cause])
    pattern = np.where(cause == NONE, Pattern.START, Pattern.THREAD)
    return Idle(row, np.where(np.isin(before, joins), before, NONE), cause, until, pattern)


def _dependencies(
    graph: Graph, timeline: Timeline, workers: int | None
) -> tuple[Busy, Idle, Queueing]:
    """Here the rows are tasks: computations, and the overheads of sending and absorbing."""
    schedule, op = timeline.schedule, op_of_tasks(graph, timeline)
    is_work = lookup(timeline.lowered.work, op) == np.arange(len(op))
    is_busy = (is_work | uses_resource(timeline)) & (op != NONE)
    task = schedule.order[is_busy[schedule.order]]
    task = task[np.lexsort((schedule.end[task], schedule.start[task]))]
    row_of_task = np.full(len(op), NONE, np.int32)
    row_of_task[task] = np.arange(len(task))
    bound_by = lookup(row_of_task, trace_back(timeline, task, is_busy, op)[0])
    lane, rank = _lanes(graph, timeline, task, op[task], bound_by, workers)

    by_lane = np.argsort(lane, kind="stable")
    task, lane = task[by_lane], lane[by_lane]
    row_of_task[task] = np.arange(len(task))
    end = np.minimum(schedule.end[task], timeline.run_time)
    begin = np.minimum(schedule.start[task], end)
    for inner in np.flatnonzero((np.diff(lane) == 0) & (begin[1:] < end[:-1])) + 1:
        stretch = slice(inner, np.searchsorted(lane, lane[inner], "right"))
        within = inner + np.searchsorted(begin[stretch], end[inner - 1])
        begin[inner:within] = end[inner - 1]  # Tasks of no length need no free processor.
        end[inner:within] = np.maximum(end[inner:within], end[inner - 1])
    called, none = np.where(is_work[task], end, begin), np.full(len(task), NONE, np.int32)
    busy = Busy(
        *(rank, lane, op[task], begin, called, called, end),
        *(none, np.zeros(len(task), np.uint8), none, np.zeros(len(task), bool)),
    )

    row = idle_rows(lane, begin, end)
    stop, via = trace_back(timeline, task[row], is_busy, op)
    cause = lookup(row_of_task, stop)
    is_awaited = (cause != NONE) & (lane[cause] != lane[row])
    absorbs = np.isin(task[row], timeline.lowered.dag.offers.task)
    sent = np.isin(via, graph.sends.post) & ~absorbs
    pattern = np.select(
        [absorbs, sent], [Pattern.LATE_SENDER, Pattern.LATE_RECEIVER], Pattern.DEPENDENCY
    )
    waiter = np.where(sent, via, op[task[row]])
    idle = Idle(row, waiter, cause, np.where(is_awaited, called[cause], 0.0), pattern)
    return busy, idle, Queueing(row, timeline.task_ready[task[row]], begin[row])


def _lanes(
    graph: Graph, timeline: Timeline, task: Array, op: Array, bound_by: Array, workers: int | None
) -> tuple[Array, Array]:
    """Each task's lane, and each lane's rank. Tasks that name no processor share a pool."""
    is_placed, schedule = uses_resource(timeline)[task], timeline.schedule
    free = np.flatnonzero(~is_placed)
    unit = np.where(is_placed, timeline.lowered.dag.needs[task, FIRST], NONE)
    among_free = np.where(is_placed, NONE, np.cumsum(~is_placed) - 1)
    times = schedule.start[task[free]], schedule.end[task[free]]
    unit[free] = -1 - pack(*times, lookup(among_free, bound_by[free]))
    # Ranks with nothing to do, and workers that are never needed, are processors too.
    spare = -1 - np.arange(min(workers or 0, len(task)) if len(free) else 0)
    silent = np.setdiff1d(np.arange(graph.ranks), graph.op_rank[op])
    rank = np.concatenate([graph.op_rank[op], np.zeros_like(spare), silent])
    lane, example = group_ids(rank, np.concatenate([unit, spare, np.zeros_like(silent)]))
    return lane[: len(task)].astype(np.int32), rank[example].astype(np.int32)
