"""What orders the threads of a run besides messages: their starts, recorded edges and locks."""

import numpy as np

from simspt.arrays import Array, lookup, starts_run
from simspt.engine.lowering.layout import Layout
from simspt.engine.lowering.message_anchors import raise_to
from simspt.engine.network import FIXED, Locks, Role
from simspt.graph.graph import Graph
from simspt.graph.tables import NONE, EdgeKind, OpKind

_ALL_OF_A_LOCK = 2**30


def anchor_threads(graph: Graph, ready: Array) -> Array:
    """Raise `ready` to when each call was woken, or found its lock free.

    Returns, by edge, how long waking took. A call that no longer waits does not pay that.
    """
    ops, edges, holds = graph.ops, graph.edges, graph.holds
    wakes = (edges.kind == EdgeKind.WAKES) & ~_starts_thread(graph)
    raise_to(ready, edges.target[wakes], ops.start[edges.source[wakes]])
    signalled = ready[edges.target]
    ahead, behind = _recorded_grants(graph)
    raise_to(ready, holds.acquire[behind], ops.start[holds.release[ahead]])

    awake, unlocked = ops.end[edges.target] - graph.notes.probe_ns, ready[edges.target]
    slept = wakes & (signalled > ops.start[edges.target]) & (ops.kind[edges.target] == OpKind.SYNC)
    slept &= unlocked - signalled < awake - unlocked  # Otherwise it mostly waited for the mutex.
    slept &= ~np.isin(edges.target, graph.members.done)
    ready[edges.target[slept]] = awake[slept]
    return np.where(slept, awake - signalled, 0.0)


def lay_threads(layout: Layout, waking: Array | None = None) -> None:
    graph, draft, work, call = layout.graph, layout.draft, layout.work, layout.call
    edges, holds = graph.edges, graph.holds
    woken = call
    if layout.free_order and len(holds):
        woken = call.copy()  # A condition wait asks for its mutex only once it is signalled.
        woken[holds.acquire] = _lay_free_locks(layout)
    else:
        ahead, behind = _recorded_grants(graph)
        draft.after_end(work[holds.release[ahead]], call[holds.acquire[behind]])

    starts = _starts_thread(graph)
    target = np.where(edges.kind == EdgeKind.WAKES, woken[edges.target], work[edges.target])
    target[starts] = draft.tasks(int(starts.sum()), _lags(graph, starts), FIXED)
    draft.after_end(target[starts], work[edges.target[starts]])
    if waking is not None and (slow := waking > 0).any():
        wakeups = draft.tasks(int(slow.sum()), waking[slow], FIXED)
        draft.after_end(wakeups, target[slow])
        target[slow] = wakeups
    source = np.where(edges.kind == EdgeKind.AFTER_END, call[edges.source], work[edges.source])
    on_start = edges.kind == EdgeKind.AFTER_START
    draft.after_start(source[on_start], target[on_start])
    draft.after_end(source[~on_start], target[~on_start])

    if graph.timed:
        first = np.setdiff1d(np.flatnonzero(graph.opens_thread), edges.target[starts])
        began = graph.work_start
        draft.after_end(draft.tasks(len(first), began[first] - began.min(), FIXED), work[first])
    _lay_finishes(layout)


def _lay_finishes(layout: Layout) -> None:
    """A pool's thread that idles until the program ends does not make the program last."""
    graph = layout.graph
    last = np.flatnonzero(np.roll(graph.opens_thread, -1))
    is_main = starts_run(graph.threads.rank)[graph.ops.thread[last]]
    idles = (graph.ops.kind[last] == OpKind.SYNC) & ~is_main
    counts = ~np.isin(graph.ops.thread[last], graph.notes.provenance.get("abandoned_threads", ()))
    tasks = np.where(idles, layout.work[last], layout.call[last])
    layout.draft.finishing(tasks[counts], graph.op_rank[last[counts]])


def _source_times(graph: Graph) -> Array:
    ops, edges = graph.ops, graph.edges
    return np.choose(edges.kind, [t[edges.source] for t in (ops.end, graph.work_start, ops.start)])


def _starts_thread(graph: Graph) -> Array:
    """The edges that say when a thread begins."""
    edges = graph.edges
    opens = graph.opens_thread[edges.target]
    if graph.timed and opens.any():
        return np.asarray(opens & (_source_times(graph) <= graph.work_start[edges.target]))
    begins = (edges.kind != EdgeKind.WAKES) | (graph.ops.kind[edges.target] == OpKind.BEGIN)
    return np.asarray(opens & begins)


def _lags(graph: Graph, starts: Array) -> Array | float:
    """How long after the last of its causes each thread began."""
    if not graph.timed or not starts.any():
        return 0.0
    target, caused = graph.edges.target[starts], np.full(len(graph.ops), -np.inf)
    raise_to(caused, target, _source_times(graph)[starts])
    return np.asarray((graph.work_start - caused)[target])


def _recorded_grants(graph: Graph) -> tuple[Array, Array]:
    """Pairs of holds in which the first had to be released before the second was granted."""
    holds, ops = graph.holds, graph.ops
    written = np.arange(len(holds))
    when = (ops.start[holds.release], ops.end[holds.acquire]) if graph.timed else ()
    order = np.lexsort((written, *when, holds.lock))
    lock, exclusive = holds.lock[order], ~holds.shared[order]
    writer_so_far = np.maximum.accumulate(np.where(exclusive, written, NONE))
    writer_before = np.append(NONE, writer_so_far)[:-1]
    writer_after = np.minimum.accumulate(np.where(exclusive, written, len(holds))[::-1])[::-1]
    reader = np.flatnonzero(~exclusive & (writer_after < len(holds)))
    ahead = np.concatenate([writer_before, reader])
    behind = np.concatenate([written, writer_after[reader]])
    same_lock = lookup(lock, ahead) == lock[behind]
    ahead, behind = order[ahead[same_lock]], order[behind[same_lock]]
    between_threads = ops.thread[holds.acquire[ahead]] != ops.thread[holds.acquire[behind]]
    return ahead[between_threads], behind[between_threads]


def _lay_free_locks(layout: Layout) -> Array:
    draft, holds = layout.draft, layout.graph.holds
    releases, acquires = draft.tasks(len(holds)), draft.tasks(len(holds))
    draft.after_end(layout.work[holds.release], releases)
    draft.after_end(layout.work[holds.acquire], acquires)
    draft.after_end(acquires, layout.call[holds.acquire])
    row = np.arange(len(holds))
    draft.claim(acquires, Role.ACQUIRE, row=row)
    draft.claim(releases, Role.RELEASE, row=row)
    draft.parts["locks"] = Locks(
        holds.lock.copy(),
        np.where(holds.shared, 1, _ALL_OF_A_LOCK).astype(np.int32),
        np.full(holds.lock.max() + 1, _ALL_OF_A_LOCK, np.int32),
    )
    return acquires
