"""How the threads of a rank wait for each other: forks, joins, barriers, signals and locks."""

from dataclasses import replace

import numpy as np

from simspt.formats.paraver import vocabulary as words
from simspt.formats.paraver.calls import ParaverCalls, find_moments, in_order
from simspt.formats.paraver.records import Events
from simspt.formats.paraver.vocabulary import CHANNEL_OF, Type
from simspt.graph.draft import (
    Pairs,
    any_in,
    closed_pairs,
    last_entries,
    thread_barriers,
    wake_edges,
    without_collectives,
)
from simspt.graph.tables import Edges, Holds, Members, OpKind
from simspt.support.arrays import NONE, Array, group_ids, lookup, position_in_group, starts_run

# The trace names no partner for these, so the last fitting call during the wait is taken.
_WOKEN_BY = {
    "omp_ordered": "omp_ordered_end",
    "pthread_cond_wait": "pthread_cond_(signal|broadcast)",
    "pthread_mutex_lock": "pthread_mutex_unlock|pthread_cond_wait",
    "pthread_rwlock_(rd|wr)lock": "pthread_rwlock_unlock",
}


def find_wakes(calls: ParaverCalls) -> Edges:
    forks = _forks(calls)
    pairs = [forks, _joins(calls)]
    thread_ends = np.roll(starts_run(calls.ops.thread), -1) & ~calls.of(words.IDLE)
    thread_ends |= _leaving(calls, Type.THREAD_FUNCTION) | calls.named("pthread_exit")
    pairs.append(_woken(calls, calls.named("pthread_join"), thread_ends))
    pairs.append(_woken(calls, calls.of(words.TASKWAIT), _leaving(calls, Type.TASK_FUNCTION)))
    pairs += [_woken(calls, calls.named(a), calls.named(b)) for a, b in _WOKEN_BY.items()]
    # Left alone, an idle worker would pin the run to its recorded length.
    is_main = starts_run(calls.threads.rank)[calls.ops.thread]
    idle = calls.of(words.IDLE) & ~is_main
    idle[wake_edges(calls.ops, [forks]).target] = False
    pairs.append(_woken(calls, idle, is_main, during=False))
    return wake_edges(calls.ops, pairs)


def _leaving(calls: ParaverCalls, kind: Type) -> Array:
    return np.asarray((calls.channel == CHANNEL_OF[kind]) & (calls.ops.kind == OpKind.COMPUTE))


def _last_in_rank(calls: ParaverCalls, among: Array, op: Array, time: Array) -> Array:
    """The last operation `among` a mask that each operation's rank had begun by then."""
    chosen = np.flatnonzero(among)
    chosen = chosen[in_order(calls.rank[chosen], calls.ops.start[chosen])]
    rank, start = calls.rank[chosen], calls.ops.start[chosen]
    return lookup(chosen, find_moments(rank, start, calls.rank[op], time, after=False))


def _woken(calls: ParaverCalls, waits: Array, wakers: Array, during: bool = True) -> Pairs:
    target = np.flatnonzero(waits)
    if not len(target):
        return target, target
    # Strictly earlier, so that two threads can never wake each other.
    source = _last_in_rank(calls, wakers, target, calls.ops.end[target] - 1)
    too_early = during & (calls.ops.start[source] < calls.ops.start[target])
    return np.where(too_early, NONE, source), target


def _forks(calls: ParaverCalls) -> Pairs:
    """A fork ends the idling before each worker's share of the parallel region."""
    ops = calls.ops
    begins = (calls.channel == CHANNEL_OF[Type.PARALLEL_FUNCTION]) & (ops.kind == OpKind.ENTER)
    precedes = np.roll(begins & ~starts_run(ops.thread), -1)
    waited = np.flatnonzero(precedes & (ops.kind == OpKind.SYNC))
    return _last_in_rank(calls, calls.of(words.FORK), waited, ops.end[waited]), waited


def _joins(calls: ParaverCalls) -> Pairs:
    """The forking thread goes on once every worker has left the parallel region."""
    ops, done = calls.ops, np.flatnonzero(_leaving(calls, Type.PARALLEL_FUNCTION))
    fork = _last_in_rank(calls, calls.of(words.FORK), done, ops.start[done] - 1)
    done, fork, joins = done[fork != NONE], fork[fork != NONE], np.flatnonzero(calls.of(words.JOIN))
    join = lookup(np.append(joins, NONE), np.searchsorted(joins, fork))
    fits = (join != NONE) & (ops.thread[join] == ops.thread[fork])
    # A worker may leave after the join, if the region's last barrier came before its exit.
    fits &= ops.end[join] >= ops.start[done]
    done, join = done[fits], join[fits]
    waited = (ops.kind[join - 1] == OpKind.SYNC) & (ops.end[join - 1] > ops.start[done])
    return done, join - waited


def find_barriers(calls: ParaverCalls) -> Members:
    """Each thread's n-th barrier since a fork is the same one, if the times allow it."""
    ops, found = calls.ops, calls.of(words.BARRIER) | calls.named("pthread_barrier_wait")
    # Tasks split a barrier into pieces. The last piece is the one that waits.
    pieces = np.flatnonzero(found)
    op = pieces[np.roll(ops.visits[pieces] > 0, -1) | np.roll(starts_run(ops.thread[pieces]), -1)]
    fork = _last_in_rank(calls, calls.of(words.FORK), op, ops.start[op])
    turn = position_in_group(group_ids(fork, ops.thread[op])[0])
    members = thread_barriers(group_ids(calls.rank[op], fork, turn)[0], op)
    return without_collectives(members, ops.end[members.done] < last_entries(members, ops))


def find_holds(calls: ParaverCalls, events: Events) -> tuple[Holds, int]:
    """The holds, without sites, and how many acquisitions belong to none."""
    ops, takes = calls.ops, calls.of(words.LOCK) & (calls.ops.visits > 0)
    is_lock_call = takes | calls.of(words.UNLOCK) & (ops.visits > 0)
    op = np.flatnonzero(is_lock_call)
    if not len(op):
        return Holds.empty(), 0
    address = calls.detail(events, Type.LOCK_ADDRESS, is_lock_call)
    # Most releases name no lock. They then end the thread's latest hold.
    named_releases = op[~takes[op] & (calls.channel[op] == CHANNEL_OF[Type.NAMED_LOCK])]
    named_throughout = address[named_releases].all()
    stack = group_ids(ops.thread[op], calls.channel[op], address[op] * named_throughout)[0]
    op, stack = op[np.argsort(stack, kind="stable")], np.sort(stack)
    depth = np.cumsum(np.where(takes[op], 1, -1)) + ~takes[op]
    level = group_ids(stack, depth)[0]
    taken, released = closed_pairs(np.argsort(level, kind="stable"), takes[op], level)
    acquire, release = op[taken], op[released]
    lock = group_ids(calls.rank[acquire], calls.channel[acquire], address[acquire])[0]
    holds = Holds(lock, acquire, release).take(in_order(lock, ops.end[acquire]))
    early = ops.end[holds.acquire] < np.roll(ops.start[holds.release], 1)
    holds = holds.take(~any_in(holds.lock, early & ~starts_run(holds.lock)))
    return replace(holds, lock=group_ids(holds.lock)[0]), int(takes.sum()) - len(holds)
