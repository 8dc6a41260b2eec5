"""Cutting the kept pieces out of a run, each as a window, and joining them end to end.

Whatever ended a wait between two pieces is gone. So a thread that waits as a piece ends goes on
once the thread with the longest burst at that moment gets there. The others go straight on.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from simspt.capture.excerpts.intervals import Pieces
from simspt.graph.draft import renumber, with_inserted
from simspt.graph.graph import Graph
from simspt.graph.parts import joined
from simspt.graph.pools import without_pools
from simspt.graph.profile_tables import Samples
from simspt.graph.tables import Edges, OpKind, Ops, Stretches
from simspt.graph.window import between_times
from simspt.support.arrays import NONE, Array, among, group_ids, lookup, starts_run

_APART_NS = 2  # So that no call of a piece seems to have caused one of the piece before.


def spliced(graph: Graph, pieces: Pieces) -> Graph:
    whole = graph.with_op_columns(stored=np.arange(len(graph.ops), dtype=np.int32))
    numbers = np.flatnonzero(pieces.until > pieces.since)
    parts: list[Graph] = []
    closes, clock = [], None
    for number, part in _windows(replace(whole, samples=Samples.empty()), pieces, numbers):
        since, until = max(pieces.since[number], graph.began), pieces.until[number]
        until, clock = min(until, graph.ops.end.max()), since if clock is None else clock
        part = _as_stretches(_settled(part, graph, since, until), graph, pieces, number)
        ops, rows, by = part.ops, part.stretches, clock - since
        ops = replace(ops, start=ops.start + by, end=ops.end + by, echoed=np.array(len(parts)))
        if pieces.stretches[number, 0] == NONE:
            rows = replace(rows, since=np.array([clock]), until=np.array([until + by]))
        parts.append(replace(part, ops=ops, stretches=rows))
        closes.append((until, until + by))
        clock = until + by + _APART_NS
    run = joined(parts, replace(graph.notes, span_ns=None))
    run = _linked(replace(run, samples=_shared_out(graph, run.ops)), graph, np.array(closes))
    none = np.array(NONE)
    return replace(run, ops=replace(run.ops, stored=none, echoed=none))


def _windows(graph: Graph, pieces: Pieces, numbers: Array) -> Iterator[tuple[int, Graph]]:
    """By halves, so that the whole run is not gone through for each."""
    part = between_times(graph, pieces.since[numbers[0]], pieces.until[numbers[-1]])
    if part is not None and len(numbers) == 1:
        yield int(numbers[0]), part
    elif part is not None:
        for half in np.array_split(numbers, 2):
            yield from _windows(part, pieces, half)


def _settled(part: Graph, whole: Graph, since: float, until: float) -> Graph:
    """A call counts where it was entered, and a burst that is cut still leads to its own call."""
    ops, was = part.ops, whole.ops.take(part.ops.stored)
    is_uncalled = (was.start >= until) & (ops.kind != was.kind) & whole.is_call[ops.stored]
    is_again = (was.kind == OpKind.INIT) & (was.start < since)
    is_again |= (was.kind == OpKind.FINALIZE) & (was.end > until)
    # If all wait as it ends, one call keeps its time, unless one of them lacks a core.
    times, is_cut = whole.cpu_times, (was.start < until) & (was.end > until)
    times = times.take(times.in_call & np.isin(times.op, ops.stored[is_cut]))
    is_held_up = (2 * times.runnable > whole.ops.end[times.op] - whole.ops.start[times.op]).any()
    end = np.where(is_cut & is_held_up, ops.start, ops.end)
    ops = replace(
        ops,
        kind=np.where(is_uncalled | is_again, OpKind.LOCAL, ops.kind),
        site=np.where(is_uncalled, was.site, ops.site),
        end=np.where((was.kind == OpKind.INIT) & ~is_again, np.minimum(was.end, until), end),
        visits=ops.visits * (since <= was.start) * (was.start <= until),
    )
    part, workers = _without_open_messages(replace(part, ops=ops)), part.workers
    pool = np.append(workers.pool, part.jobs.pool)
    pair, _ = group_ids(pool, np.append(workers.thread, ops.thread[part.job_ops[0]]))
    has_job = np.isin(pair[: len(workers)], pair[len(workers) :])
    part = replace(part, workers=workers.take(has_job | (workers.resumes != NONE)))
    return without_pools(part, ~among(len(part.pools), part.jobs.pool))


def _without_open_messages(part: Graph) -> Graph:
    """Their senders might wait for a call that is in the next piece, which waits for them."""
    receives = part.receives.take((part.receives.done != NONE) & (part.receives.send != NONE))
    is_received = among(len(part.sends), receives.send)
    receives = renumber(receives, np.cumsum(is_received) - 1, "sends")
    return replace(part, sends=part.sends.take(is_received), receives=receives)


def _as_stretches(part: Graph, whole: Graph, pieces: Pieces, number: int) -> Graph:
    first, last = pieces.stretches[number]
    if first != NONE:
        stretch = whole.ops.stretch[part.ops.stored].clip(first, last) - first
        rows = whole.stretches.take(np.arange(first, last + 1))
        return replace(part, ops=replace(part.ops, stretch=stretch), stretches=rows)
    # Counts are whole, so each piece takes over what the rounding of the earlier ones has left.
    weight, earlier = pieces.weight[number], pieces.weight[:number].sum()
    count = np.array([max(np.rint(earlier + weight) - np.rint(earlier), 1)])
    rows = Stretches(count, weight / count, weight / count, weight / count)
    return replace(part, ops=replace(part.ops, stretch=np.array(0)), stretches=rows)


def _shared_out(whole: Graph, ops: Ops) -> Samples:
    """The samples of a burst in several pieces go to those in turn, which is by time if known."""
    rows = np.flatnonzero(ops.work > 0)
    rows = rows[np.argsort(ops.stored[rows], kind="stable")]
    samples = whole.samples.take(np.isin(whole.samples.op, ops.stored[rows]))
    first, end = (np.searchsorted(ops.stored[rows], samples.op, side) for side in ("left", "right"))
    lot = np.random.default_rng(0).random(len(samples))
    place = np.where(np.isnan(samples.place), lot, samples.place)
    op = rows[np.minimum(first + (place * (end - first)).astype(int), end - 1)]
    is_cut = ops.work[op] < whole.ops.work[samples.op]
    samples = replace(samples, op=op, place=np.where(is_cut, np.nan, samples.place))
    return samples.take(np.argsort(op, kind="stable"))


def _linked(run: Graph, whole: Graph, closes: Array) -> Graph:
    """Each thread begins each piece with a mark. `closes` are by the old clock and the new."""
    ops, piece, pieces = run.ops, run.ops.echoed, len(closes)
    first = np.flatnonzero(starts_run(ops.thread) | starts_run(piece))
    last, thread, piece = np.append(first[1:], len(ops)) - 1, ops.thread[first], piece[first]
    was, holds = ops.stored[last], whole.holds
    is_cut = (whole.ops.start[was] < closes[piece, 0]) & (whole.ops.end[was] > closes[piece, 0])
    is_busy = ops.end[last] >= closes[piece, 1] - 1
    is_free = among(len(whole.ops), holds.acquire) & ~among(len(whole.ops), whole.edges.target)
    is_free &= ~among(len(whole.ops), holds.release)  # It only waits for a lock, as it still will.
    is_free |= whole.ops.kind == OpKind.FINALIZE
    is_born = starts_run(thread)
    waited = np.roll(is_cut & ~is_busy & ~is_free[was], 1) & ~is_born
    order = np.lexsort((whole.ops.work[was], ops.end[last], is_busy, piece))
    leader = np.full(pieces + 1, NONE)
    leader[piece[order] + 1] = last[order]
    follows = (waited | (is_born & ~among(len(ops), run.edges.target)[first])) & (piece > 0)
    source, target = leader[piece[follows]], np.flatnonzero(follows)
    # A rank's first thread may be waiting for those that end.
    ends = np.flatnonzero(np.roll(is_born, -1))
    main = np.flatnonzero(starts_run(run.threads.rank))[run.threads.rank[thread[ends]]]
    keys, wanted = thread * (pieces + 1) + piece, main * (pieces + 1) + piece[ends] + 1
    joins = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
    is_joined = (keys[joins] == wanted) & waited[joins]
    source, target = np.append(source, last[ends[is_joined]]), np.append(target, joins[is_joined])

    is_marked = ~is_born | follows
    opens = np.where(is_born, ops.start[first] - ops.work[first], np.append(0, closes[:, 1])[piece])
    opens, zero = np.minimum(opens, ops.start[first])[is_marked], np.array(0)
    marks = Ops(
        thread[is_marked], np.array(OpKind.COMPUTE), work=zero, start=opens, end=opens, visits=zero
    )
    next_mark = np.where(np.roll(is_born, -1), NONE, np.arange(len(first)) + 1)
    workers, job = run.workers, run.job_ops[0]
    of_pool = np.zeros(len(run.pools), int)
    of_pool[run.jobs.pool] = ops.echoed[job]
    resumed = next_mark[
        np.searchsorted(keys, workers.thread * (pieces + 1) + of_pool[workers.pool])
    ]
    run, index = with_inserted(run, first[is_marked], marks)
    mark = index[first] - 1
    resumes = np.where(workers.resumes == NONE, lookup(mark, resumed), run.workers.resumes)
    edges = Edges.concatenate([run.edges, Edges(index[source], mark[target])])
    return replace(run, edges=edges, workers=replace(run.workers, resumes=resumes))
