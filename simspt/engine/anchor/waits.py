"""Waiting that a recording shows as something else: as work, or as the cost of a call."""

from dataclasses import replace

import numpy as np

from simspt.engine.anchor.absent_ranks import with_settled_absences
from simspt.engine.anchor.blocking import with_settled_blocking
from simspt.engine.anchor.children import with_settled_children
from simspt.engine.anchor.collectors import with_settled_collectors
from simspt.engine.anchor.deadlines import with_settled_deadlines
from simspt.engine.anchor.futexes import with_settled_futexes
from simspt.engine.anchor.leeway import with_settled_growth
from simspt.engine.anchor.loaders import with_settled_loaders
from simspt.engine.anchor.long_jobs import with_settled_jobs
from simspt.engine.anchor.loops import FetchingLoops
from simspt.engine.anchor.masters import with_settled_masters
from simspt.engine.anchor.polling import with_settled_polls
from simspt.engine.anchor.pools import with_settled_pools
from simspt.engine.anchor.readings import Doubt, Judge, is_notable
from simspt.engine.anchor.spin_locks import with_settled_spin_locks
from simspt.engine.anchor.spins import with_settled_spins
from simspt.engine.anchor.task_order import with_settled_task_order
from simspt.engine.anchor.wait_loops import with_settled_wait_loops
from simspt.graph.calls import READY_FLAG, Trait, sites_that
from simspt.graph.graph import Graph
from simspt.graph.tables import AccessKind, EdgeKind, Edges, OpKind
from simspt.support.arrays import NONE, Array, among, group_ids, is_one_of, lookup, ranges


def with_waits_as_waits(graph: Graph, judge: Judge) -> Graph:
    """`graph` with the same operations, where all that is waiting lies inside some call."""
    return judge.once(_with_all_settled, graph)


def _with_all_settled(graph: Graph, judge: Judge) -> Graph:
    for rule in (
        with_settled_growth,
        with_settled_loaders,
        with_settled_deadlines,
        _with_settled_edges,
        with_settled_absences,
        with_settled_masters,
        with_settled_polls,
        _with_settled_fetches,
        _with_settled_syncs,
        with_settled_spins,
        with_settled_spin_locks,
        with_settled_wait_loops,
        with_settled_children,
        _without_unmodelled_time,
        with_settled_blocking,
        with_settled_jobs,
        with_settled_pools,
        with_settled_task_order,
        with_settled_collectors,
        with_settled_futexes,
    ):
        graph = rule(graph, judge)
    return graph


def _with_settled_edges(graph: Graph, judge: Judge) -> Graph:
    """A wait that loses an inferred cause keeps its time."""
    if not (edges := graph.edges).in_doubt.any():
        return graph
    flags = np.array([site.call == READY_FLAG for site in graph.sites], bool)
    is_flag = lookup(flags, graph.ops.site[edges.target], False)
    is_look = among(len(graph.ops), graph.holds.acquire)[edges.target]
    holds = judge.decide(Doubt.STREAM_WAITS, edges.is_likely, edges.in_doubt & ~is_look & ~is_flag)
    holds = judge.decide(Doubt.FUTEXES, holds, edges.in_doubt & is_flag)
    holds = judge.decide(Doubt.LOOKS, holds, edges.in_doubt & is_look)
    return replace(graph, edges=edges.take(holds))


def _with_settled_fetches(graph: Graph, judge: Judge) -> Graph:
    """A loop that reads a window until just after another thread writes to it waited for that."""
    if not (graph.timed and len(graph.accesses)) or not len((loops := FetchingLoops(graph)).last):
        return graph
    ops, holds, reads = graph.ops, graph.holds, loops.reads
    write, ending = _last_writes(graph, loops), reads.done[loops.last]
    site, _ = group_ids(ops.site[ending])
    share = (np.bincount(site, write != NONE) / np.bincount(site))[site]
    time = np.bincount(site, ops.end[ending] - ops.start[reads.post[loops.first]])[site]
    is_open = (write != NONE) & (share < 0.9) & is_notable(graph, time)
    waits = judge.decide(Doubt.POLLS, (write != NONE) & (share > 0.5), is_open)
    if not waits.any():
        return graph
    # The first turn and the last one's calls stay.
    begin = reads.done[loops.first[waits]] + 1
    idle = among(len(ops), ranges(begin, reads.post[loops.last[waits]] + 1 - begin))
    gone = among(len(ops), ranges(begin, reads.done[loops.last[waits] - 1] + 1 - begin))
    wakes = Edges(write[waits], ending[waits], np.array(EdgeKind.WAKES))
    return replace(
        graph,
        ops=replace(
            ops,
            kind=np.where(gone, OpKind.COMPUTE, ops.kind),
            site=np.where(gone, NONE, ops.site),
            work=np.where(idle, 0, ops.work),
            start=np.where(gone, ops.end, ops.start),
        ),
        accesses=graph.accesses.take(~gone[graph.accesses.post]),
        holds=holds.take(~gone[holds.acquire] & ~gone[holds.release]),
        edges=Edges.concatenate([graph.edges.take(~gone[graph.edges.target]), wakes]),
        samples=graph.samples.take(~idle[graph.samples.op]),
    )


def _last_writes(graph: Graph, loops: FetchingLoops) -> Array:
    """By loop: the call that wrote to its window during its last turns, or NONE.

    A rank writes to its own window with no call but its lock.
    """
    ops, holds, reads = graph.ops, graph.holds, loops.reads
    writes = is_one_of(graph.accesses.kind, (AccessKind.PUT, AccessKind.ACCUMULATE))
    tries = reads.post[ranges(loops.first, loops.last + 1 - loops.first)]
    puts = graph.accesses.take(writes & ~among(len(ops), tries)[graph.accesses.post])
    locks = holds.take(~holds.shared & (ops.kind[holds.acquire] == OpKind.MPI))
    post, done = np.append(puts.post, locks.acquire), np.append(puts.done, locks.release)
    if not len(post):
        return np.full(len(loops.last), NONE)
    target = np.append(puts.target, graph.op_rank[locks.acquire])
    keyed = target + 1j * ops.start[post]
    order, ending = np.argsort(keyed), reads.done[loops.last]
    asked = reads.target[loops.last] + 1j * ops.end[ending]
    row = order[np.searchsorted(keyed[order], asked, side="right") - 1]
    fits = (target[row] == asked.real) & (ops.thread[post[row]] != ops.thread[ending])
    fits &= (ops.start[reads.post[loops.first]] < keyed[row].imag) & (keyed[row].imag <= asked.imag)
    fits &= lookup(ops.end, done[row], np.inf) >= ops.start[reads.post[loops.last - 2]]
    return np.where(fits, post[row], NONE)


def _with_settled_syncs(graph: Graph, judge: Judge) -> Graph:
    """Work between two looks at shared memory may fill a wait, or follow a flag that was set."""
    ops = graph.ops
    looks = lookup(sites_that(Trait.LOOKS_AT_MEMORY, graph.sites), ops.site, False)
    if not looks.any():
        return graph
    between = looks & (ops.site == np.roll(ops.site, 1)) & ~graph.opens_thread
    is_open = is_notable(graph, np.array(ops.work[between].sum()))
    if not judge.decide(Doubt.POLLS, np.array(False), is_open):
        return graph
    return replace(graph, ops=replace(ops, work=np.where(between, 0, ops.work)))


def _without_unmodelled_time(graph: Graph, judge: Judge) -> Graph:
    """A call with no known partner keeps its time. In another reading, all of that was waiting."""
    ops, receives = graph.ops, graph.receives
    if not graph.timed or not (graph.unmatched or (ops.kind == OpKind.UNMODELLED).any()):
        return graph
    unreceived = ~among(len(graph.sends), receives.send)
    alone = among(len(ops), graph.sends.done[unreceived], receives.done[receives.send == NONE])
    alone |= ops.kind == OpKind.UNMODELLED
    if (graph.ranks == 1 and not graph.threads.process.any()) or not alone.any():
        return graph
    time = np.bincount(ops.thread[alone], (ops.end - ops.start)[alone])
    is_open = np.array(is_notable(graph, time).any())
    if not judge.decide(Doubt.UNMODELLED, np.array(False), is_open):
        return graph
    # Their ends stay, as do the calls that also await a known partner.
    known = graph.sends.done[~unreceived], receives.done[receives.send != NONE], graph.members.done
    alone &= ~among(len(ops), *known, graph.sends.post[~unreceived], graph.members.post)
    return replace(graph, ops=replace(ops, start=np.where(alone, ops.end, ops.start)))
