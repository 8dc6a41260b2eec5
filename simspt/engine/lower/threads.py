"""What orders the threads of a run besides messages: their starts, recorded edges and locks."""

from functools import partial

import numpy as np

from simspt.engine.anchor.threads import first_starts, start_lags, starts_thread
from simspt.engine.anchor.wakeups import Sleepers, Wakeups
from simspt.engine.lower.collectors import lay_collectors
from simspt.engine.lower.links import MpiLayout
from simspt.graph.gil import gil_holds, switch_interval
from simspt.graph.grants import recorded_grants
from simspt.graph.tables import SLICES_A_TURN, EdgeKind, Holds, OpKind
from simspt.kernels.dag import FIXED, LINGER, Locks
from simspt.support.arrays import Array, starts_run

_ALL_OF_A_LOCK = 2**30
_FALLING_ASLEEP_NS = 1_000.0  # A wait that is over sooner needs no waking.


def lay_threads(
    layout: MpiLayout, waking: Array | None = None, sleepers: Sleepers | None = None
) -> None:
    graph, builder, work, call = layout.graph, layout.builder, layout.work, layout.call
    edges, holds = graph.edges, graph.holds
    woken = call
    for held, lay in ((gil_holds(graph), _lay_gil), (holds, partial(_lay_free_locks, sleepers))):
        if layout.free_order and len(held):
            # A call waits for its signal, then for its mutex, and last for the global lock.
            acquires, woken = lay(layout, held), woken.copy()
            builder.after_end(work[held.acquire], acquires)
            builder.after_end(acquires, woken[held.acquire])
            woken[held.acquire] = acquires
        else:
            ahead, behind = recorded_grants(graph, held)
            builder.after_end(work[held.release[ahead]], call[held.acquire[behind]])

    starts = starts_thread(graph)
    target = np.where(edges.kind == EdgeKind.WAKES, woken[edges.target], work[edges.target])
    target[starts] = builder.tasks(int(starts.sum()), start_lags(graph, starts), FIXED)
    builder.after_end(target[starts], work[edges.target[starts]])
    target = lay_collectors(layout, target)
    sleeps = _lay_signals(layout, sleepers.for_signals, target) if sleepers else np.False_
    if waking is not None and (slow := (waking > 0) & ~sleeps).any():
        wakeups = builder.tasks(int(slow.sum()), waking[slow], FIXED)
        builder.after_end(wakeups, target[slow])
        target[slow] = wakeups
    source = np.where(edges.kind == EdgeKind.AFTER_END, call[edges.source], work[edges.source])
    on_start = edges.kind == EdgeKind.AFTER_START
    builder.after_start(source[on_start], target[on_start])
    builder.after_end(source[~on_start], target[~on_start])

    if graph.timed and not layout.is_part:
        first = np.setdiff1d(graph.thread_starts, edges.target[starts])
        began = first_starts(graph, first)
        lag = began - began.min(initial=graph.began)
        builder.after_end(builder.tasks(len(first), lag, FIXED), work[first])
    _lay_finishes(layout)


def _lay_finishes(layout: MpiLayout) -> None:
    """A pool's thread that idles until the program ends does not make the program last."""
    graph = layout.graph
    last = np.flatnonzero(np.roll(graph.opens_thread, -1))
    is_main = starts_run(graph.threads.rank)[graph.ops.thread[last]]
    idles = (graph.ops.kind[last] == OpKind.SYNC) & ~is_main
    counts = ~np.isin(graph.ops.thread[last], graph.notes.provenance.get("abandoned_threads", ()))
    tasks = np.where(idles, layout.work[last], layout.call[last])
    layout.builder.finishing(tasks[counts], graph.op_rank[last[counts]])


def _lay_free_locks(sleepers: Sleepers | None, layout: MpiLayout, holds: Holds) -> Array:
    builder = layout.builder
    releases, acquires = (builder.tasks(len(holds), 0.0, FIXED) for _ in range(2))
    builder.after_end(layout.work[holds.release], releases)
    capacity = np.full(holds.lock.max() + 1, _ALL_OF_A_LOCK)
    np.minimum.at(capacity, holds.lock[holds.room > 0], holds.room[holds.room > 0].astype(int))
    locks = Locks(holds.lock, np.where(holds.shared, 1, capacity[holds.lock]), capacity)
    if sleepers:
        latency, cost = sleepers.at_locks
        builder.after_end(releases[cost > 0], layout.call[holds.release[cost > 0]])
        # Quick holds were merged, and each of them is over sooner than their sum.
        patience = _FALLING_ASLEEP_NS * layout.graph.ops.visits[holds.release].clip(1)
        locks = locks._replace(latency=latency, waking=cost, patience=patience)
    builder.add_locks(acquires, releases, locks)
    return acquires


def _lay_signals(layout: MpiLayout, wakeups: Wakeups, woken: Array) -> Array:
    """Each is a lock with no room until it is sent. Returns which edges these are."""
    builder, edges, sleeps = layout.builder, layout.graph.edges, wakeups.latency > 0
    count, source = int(sleeps.sum()), edges.source[sleeps]
    sends, waits = (builder.tasks(count, 0.0, FIXED) for _ in range(2))
    builder.after_end(layout.work[source], sends)
    builder.after_end(sends, layout.call[source])
    builder.after_end(layout.work[edges.target[sleeps]], waits)
    builder.after_end(waits, woken[sleeps])
    latency, cost = (each[sleeps] for each in wakeups)
    locks = Locks(np.arange(count), np.ones(count), np.zeros(count), latency=latency, waking=cost)
    builder.add_locks(waits, sends, locks._replace(patience=np.full(count, _FALLING_ASLEEP_NS)))
    return np.asarray(sleeps)


def _lay_gil(layout: MpiLayout, holds: Holds) -> Array:
    """A turn can end only with a burst, so it ends with the one nearest to the switch interval."""
    builder, ones = layout.builder, np.ones(holds.lock.max() + 1)
    lingers = builder.tasks(len(holds), LINGER, FIXED)
    releases, acquires = builder.tasks(len(holds)), builder.tasks(len(holds))
    builder.after_end(layout.work[holds.release], lingers)
    builder.after_end(lingers, releases)
    turn = switch_interval(layout.graph) * (1 - 0.5 / SLICES_A_TURN)
    builder.add_locks(acquires, releases, Locks(holds.lock, ones[holds.lock], ones, turn * ones))
    return acquires
