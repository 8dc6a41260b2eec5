"""Jobs that go to whichever worker is free, in place of the order that their threads had."""

from dataclasses import replace

import numpy as np

from simspt.engine.anchor.messages import MatchedMessages
from simspt.engine.anchor.teams import rescaled_pools
from simspt.engine.lower.builder import Crew, PoolLayout
from simspt.engine.lower.links import MpiLayout
from simspt.graph.graph import Graph
from simspt.graph.pools import in_masters_job
from simspt.graph.tables import EdgeKind, PoolKind
from simspt.kernels.dag import FIXED
from simspt.support.arrays import NONE, Array, group_ids, lookup, position_in_group, ranges


def leaves_thread(graph: Graph) -> Array:
    """True for the operations that do not simply follow the one before them."""
    found = graph.opens_thread.copy()
    found[graph.job_ops[0]] = True
    found[graph.workers.resumes[graph.workers.resumes != NONE]] = True
    return found


def within_jobs(graph: Graph, messages: MatchedMessages) -> MatchedMessages:
    """A transfer cannot rely on a call in another job, which may now run at any time."""
    job, sent = graph.ops.job, messages.sends.post
    post, done = messages.receives.post, messages.receives.done

    def or_else(call: Array, own: Array, instead: Array | int) -> Array:
        if not len(call):
            return call
        is_other = (lookup(job, call) != NONE) & (lookup(job, call) != lookup(job, own))
        return np.where(is_other & (own != NONE), instead, call)

    return replace(
        messages,
        receiver_call=or_else(messages.receiver_call, done, or_else(post, done, done)),
        sender_call=or_else(messages.sender_call, sent, NONE),
        draining_call=or_else(messages.draining_call, done, NONE),
    )


def past_masters(layout: MpiLayout, messages: MatchedMessages) -> tuple[MpiLayout, MatchedMessages]:
    """A pool settles when its working master answers, so no message waits for that one's calls.

    An answer leaves as its job starts.
    """
    graph, sends, receives = layout.graph, messages.sends, messages.receives
    if not graph.workers.polls.any():
        return layout, messages
    serves = in_masters_job(graph)
    work, call = layout.work.copy(), layout.call.copy()
    work[np.flatnonzero(serves)] = call[np.flatnonzero(serves)] = NONE
    answers = serves[sends.post]
    job = lookup(graph.ops.job, receives.done[answers])
    work[sends.post[answers]] = lookup(layout.work[graph.job_ops[0]], job)
    # No wildcard may take a request that the pool has answered.
    is_answered = lookup(serves, receives.done, False)
    private = max(sends.comm.max(), receives.comm.max()) + 1
    sends = replace(sends, comm=np.where(is_answered, private, sends.comm))
    receives = replace(
        receives,
        comm=np.where(is_answered, private, receives.comm),
        any_source=receives.any_source & ~is_answered,
    )
    return replace(layout, work=work, call=call), replace(messages, sends=sends, receives=receives)


def lay_pools(layout: MpiLayout) -> Crew:
    graph, builder, work, call = layout.graph, layout.builder, layout.work, layout.call
    first, last = graph.job_ops
    like, thread = _workers(graph, layout.machine.threads)
    crew = Crew(like, thread, graph.threads.rank[graph.workers.thread[like]])
    start, done = builder.tasks(len(first)), builder.tasks(len(first))
    builder.after_end(start, work[first])
    builder.after_end(call[last], done)
    _lay_availability(layout, start)

    joins, resumes = lookup(call, _joins(graph)), lookup(work, graph.workers.resumes)
    enlist, dismissal = builder.tasks(len(like)), builder.tasks(len(like))
    builder.after_end(joins[like], enlist)
    builder.after_end(dismissal, resumes[like])
    builder.after_end(joins, resumes)  # All that holds back a thread which `threads` leaves out.
    ends = resumes[like] == NONE  # The window closes on it.
    builder.finishing(dismissal[ends], crew.rank[ends])
    pool, polls = graph.workers.pool[like], graph.workers.polls[like]
    builder.add_pools(PoolLayout(pool, enlist, dismissal, graph.jobs.pool, start, done, polls))
    return crew


def _lay_availability(layout: MpiLayout, start: Array) -> None:
    """A queue's jobs start in their order. Any other is available once its first call could end."""
    graph, builder = layout.graph, layout.builder
    pool, edges = graph.jobs.pool, graph.edges
    queued = graph.pools.kind[pool] == PoolKind.QUEUE
    in_turn = np.flatnonzero(queued)[np.argsort(pool[queued], kind="stable")]
    follows = np.diff(pool[in_turn]) == 0
    builder.after_start(start[in_turn[:-1][follows]], start[in_turn[1:][follows]])

    starts = np.full(len(graph.ops), NONE)
    starts[graph.job_ops[0][~queued]] = start[~queued]
    source = np.where(
        edges.kind == EdgeKind.AFTER_END, *(t[edges.source] for t in (layout.call, layout.work))
    )
    rows = np.flatnonzero((starts[edges.target] != NONE) & (edges.lag > 0))  # Such as a timer's.
    lags = builder.tasks(len(rows), edges.lag[rows], FIXED)
    builder.after_end(source[rows], lags)
    source[rows] = lags
    builder.after_end(source, starts[edges.target])
    sent = lookup(layout.work[graph.sends.post], graph.receives.send)
    builder.after_end(sent, lookup(starts, graph.receives.done))


def _joins(graph: Graph) -> Array:
    """By worker: the operation after which it is free, or NONE if it is from the start."""
    workers, first = graph.workers, graph.job_ops[0]
    pair, _ = group_ids(
        np.append(workers.pool, graph.jobs.pool), np.append(workers.thread, graph.ops.thread[first])
    )
    begins = np.full(len(workers), len(graph.ops))
    np.minimum.at(
        begins,
        pair,
        np.append(np.where(workers.resumes == NONE, len(graph.ops), workers.resumes), first),
    )
    begins = begins[pair[: len(workers)]]
    return np.where(np.append(graph.opens_thread, True)[begins], NONE, begins - 1)


def can_grow(graph: Graph) -> Array:
    """By pool: whether `threads` sets its size. Ranks are no threads."""
    workers = graph.workers
    ranks = group_ids(workers.pool, graph.threads.rank[workers.thread])[1]
    is_on_one_rank = np.bincount(workers.pool[ranks], minlength=len(graph.pools)) == 1
    return np.asarray(
        is_on_one_rank & (graph.pools.kind != PoolKind.EVENTS) & ~rescaled_pools(graph)
    )


def _workers(graph: Graph, size: int | None) -> tuple[Array, Array]:
    """For each worker of the replay: the recorded one that it is or comes with, and its thread."""
    workers = graph.workers
    rows = np.lexsort((workers.thread, workers.pool))
    if size is None:
        return rows, workers.thread[rows]
    pool, place = workers.pool[rows], position_in_group(workers.pool[rows])
    grows = can_grow(graph)[pool]
    kept = rows[~grows | (place < size)]
    is_last = np.diff(pool, append=NONE) != 0
    missing = np.maximum(size - 1 - place, 0) * (grows & is_last)
    like, number = np.repeat(rows, missing), ranges(np.zeros_like(missing), missing)
    # Pools that follow each other on one thread share their stand-ins.
    added = len(graph.threads) + group_ids(workers.thread[like], number)[0]
    return np.append(kept, like), np.append(workers.thread[kept], added)
