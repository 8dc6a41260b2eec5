"""Marking the pools of a run: which operations make up each job, and who could have taken it."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from simspt.graph.draft import renumber
from simspt.graph.graph import Graph
from simspt.graph.tables import EdgeKind, Jobs, OpKind, Ops, Pools, Threads, Workers
from simspt.support.arrays import NONE, Array, Column, among, group_ids, lookup, ranges


class Takes(NamedTuple):
    """The calls with which workers ask for a job, in the order in which jobs were handed out.

    A job lasts from the entry into one such call to the entry into its worker's next. Each worker's
    last call in a pool gets no job: with it, the thread goes on with its own program.
    """

    pool: Array
    op: Array
    share: Column = 1.0  # Of the work before the call, what belongs to the job before.


def with_pools(graph: Graph, pools: Pools, takes: Takes, staying: Array | None = None) -> Graph:
    """`graph` with more pools, which must not overlap each other or those that it has.

    Where a burst is shared, the samples that are `staying` describe the part after the job.
    """
    if not len(takes.op):
        return graph
    pool, op, share = takes
    thread = graph.ops.thread[op]
    # The work before such a call belongs to the job before.
    split = np.flatnonzero((graph.ops.work[op] > 0) | graph.opens_thread[op])
    split = split[np.argsort(op[split])]
    share = np.broadcast_to(share, len(op))[split]
    graph, moved = _with_split_bursts(graph, op[split], share, staying)
    op, pool = moved[op], pool + len(graph.pools)
    worker, _ = group_ids(pool, thread)
    by_worker = np.lexsort((op, worker))
    following = np.full(len(op), NONE)
    following[by_worker[:-1]] = np.where(np.diff(worker[by_worker]) == 0, op[by_worker[1:]], NONE)
    taken, last = np.flatnonzero(following != NONE), by_worker[following[by_worker] == NONE]
    job, length = graph.ops.job.copy(), (following - op)[taken]
    job[ranges(op[taken], length)] = np.repeat(len(graph.jobs) + np.arange(len(taken)), length)
    # A condition's wait gives up its mutex as the job before ends.
    holds = graph.holds
    release = holds.release - among(len(job), op)[holds.release]
    holds = replace(holds, release=release).take(release > holds.acquire)
    return replace(
        graph,
        ops=replace(graph.ops, job=job),
        holds=holds,
        pools=Pools.concatenate([graph.pools, pools]),
        workers=Workers.concatenate([graph.workers, Workers(pool[last], thread[last], op[last])]),
        jobs=Jobs.concatenate([graph.jobs, Jobs(pool[taken])]),
    )


def in_masters_job(graph: Graph) -> Array:
    """By operation: whether it lies in a job that its pool's master ran."""
    masters, thread = graph.workers.take(graph.workers.polls > 0), np.full(len(graph.pools), NONE)
    thread[masters.pool] = masters.thread
    return np.asarray(lookup(thread[graph.jobs.pool], graph.ops.job) == graph.ops.thread)


def without_masters_messages(graph: Graph) -> Graph:
    """Once a working master's jobs have moved, its calls no longer say whom it served."""
    if not graph.workers.polls.any():
        return graph
    sends, receives, serves = graph.sends, graph.receives, in_masters_job(graph)
    gone = serves[sends.post]
    gone[receives.send[lookup(serves, receives.done, False) & (receives.send != NONE)]] = True
    receives = receives.take(~lookup(gone, receives.send, False))
    receives = renumber(receives, np.cumsum(~gone) - 1, "sends")
    return replace(graph, sends=sends.take(~gone), receives=receives)


def pool_names(graph: Graph) -> list[str]:
    """They are the same in every recording of a program."""
    sites = graph.pools.site.tolist()
    return ["a pool with no call" if site == NONE else graph.sites[site].name for site in sites]


def without_pools(graph: Graph, dropped: Array) -> Graph:
    """The work of the `dropped` pools stays on the threads that ran it."""
    if not dropped.any():
        return graph
    kept = ~dropped[graph.jobs.pool]
    new_pool = np.cumsum(~dropped) - 1
    return replace(
        graph,
        ops=renumber(graph.ops, np.where(kept, np.cumsum(kept) - 1, NONE), "jobs"),
        pools=graph.pools.take(~dropped),
        workers=renumber(graph.workers.take(~dropped[graph.workers.pool]), new_pool, "pools"),
        jobs=renumber(graph.jobs.take(kept), new_pool, "pools"),
    )


def rearranged(graph: Graph, threads: Threads, ops: Ops, order: Array, workers: Workers) -> Graph:
    """`graph` with `ops` in place of its own, now on other threads and to be put in `order`."""
    rank, place = threads.rank[ops.thread], np.argsort(order)
    sends, receives = graph.sends, graph.receives
    matched, dest = receives.send != NONE, sends.dest.copy()

    def is_torn(requests: Any) -> Array:
        """A request that one job leaves to the next cannot follow that to another rank."""
        post, done = requests.post, requests.done
        return np.asarray(
            (done != NONE) & ((rank[done] != rank[post]) | (place[done] < place[post]))
        )

    post = np.where(is_torn(receives), receives.done, receives.post)
    dest[receives.send[matched]] = rank[post[matched]]
    source = np.where(matched, lookup(rank[sends.post], receives.send), receives.source)

    accesses = graph.accesses
    parts: dict[str, Any] = graph.filled() | {
        "sends": replace(sends, dest=dest, done=np.where(is_torn(sends), NONE, sends.done)),
        "receives": replace(receives, post=post, source=source),
        "accesses": replace(accesses, done=np.where(is_torn(accesses), NONE, accesses.done)),
        "workers": workers,
    }
    parts = {name: renumber(part, place) for name, part in parts.items()}
    for name in ("samples", "cpu_times", "counters"):
        if name in parts:
            parts[name] = parts[name].take(np.argsort(parts[name].op, kind="stable"))
    parts.update(threads=threads, ops=ops.take(order))
    return replace(graph, **parts)


def _with_split_bursts(
    graph: Graph, op: Array, share: Array, staying: Array | None
) -> tuple[Graph, Array]:
    """Before each of the sorted `op`, a new operation that has the first `share` of its work.

    Also returns where the old operations are now.
    """
    ops, count = graph.ops, len(graph.ops)
    is_split = among(count, op)
    moved = np.arange(count) + np.cumsum(is_split)
    if not len(op):
        return graph, moved
    new, whole = moved[op] - 1, np.repeat(np.arange(count), 1 + is_split)
    columns = {name: values[whole] for name, values in ops.columns().items()}
    columns["kind"][new], columns["site"][new], columns["visits"][new] = OpKind.COMPUTE, NONE, 1
    columns["work"][new] *= share
    columns["work"][new + 1] *= 1 - share
    cut = ops.start[op] - (1 - share) * (ops.start - graph.work_start)[op]
    columns["start"][new] = columns["end"][new] = np.maximum(cut, graph.work_start[op])

    parts: dict[str, Any] = {
        name: renumber(part, moved) for name, part in graph.filled().items() if name != "ops"
    }
    first = moved - is_split
    if len(samples := graph.samples):
        goes = True if staying is None else ~staying
        parts["samples"] = replace(samples, op=np.where(goes, first[samples.op], moved[samples.op]))
        parts["samples"] = parts["samples"].take(np.argsort(parts["samples"].op, kind="stable"))
    if len(edges := graph.edges):
        source = np.where(
            edges.kind == EdgeKind.AFTER_START, *(at[edges.source] for at in (first, moved))
        )
        target = np.where(
            edges.kind == EdgeKind.WAKES, *(at[edges.target] for at in (moved, first))
        )
        parts["edges"] = replace(edges, source=source, target=target)
    if len(graph.workers):
        parts["workers"] = replace(graph.workers, resumes=lookup(first, graph.workers.resumes))
    part = np.zeros(count)
    part[op] = share
    for name in {"cpu_times", "counters"} & parts.keys():
        parts[name] = _divided(getattr(graph, name), part, first, moved)
    return replace(graph, ops=type(ops)(**columns), **parts), moved


def _divided(table: Any, share: Array, first: Array, moved: Array) -> Any:
    """Times and counts follow the computation that they describe."""
    share = share[table.op] * ~getattr(table, "in_call", np.False_)
    amounts = {name: each for name, each in table.columns().items() if each.dtype == float}
    pieces = (
        replace(
            table, op=at[table.op], **{name: each * part for name, each in amounts.items()}
        ).take(part > 0)
        for at, part in ((first, share), (moved, 1 - share))
    )
    both = type(table).concatenate(list(pieces))
    return both.take(np.argsort(both.op, kind="stable"))
