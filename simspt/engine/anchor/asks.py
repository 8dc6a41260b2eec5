"""Calls that may have asked for a job. engine/anchor/pools.py judges whether they did."""

from typing import NamedTuple

import numpy as np

from simspt.engine.anchor.loops import spins_on_word
from simspt.graph.calls import WAIT_LOOP, Trait, sites_that
from simspt.graph.graph import Graph
from simspt.graph.tables import AccessKind, CollectiveKind, OpKind, Receives
from simspt.support.arrays import NONE, Array, among, group_ids, lookup, starts_run

_OWN_JOBS = 0.25  # Of the busiest thread's work.
_IN_VAIN = 0.02  # Of the last job: the most that others do after they have last asked.
_LARGEST_COUNTER = 8  # Bytes.


class Asks(NamedTuple):
    """Sorted by `op`. Those with one `queue` may have drawn on the same supply of jobs."""

    op: Array
    queue: Array
    turn: Array  # Orders the answers of one queue.
    phase: Array  # By operation. No pool of these goes on from one phase to the next.
    name: Array  # Of the queue. It is the same in every part of a long run.
    in_doubt: bool = False  # Even if they are a pool's, it may not work as replay has it.

    def take(self, rows: Array) -> "Asks":
        op, queue, turn, name = (each[rows] for each in (self.op, self.queue, self.turn, self.name))
        return self._replace(op=op, queue=queue, turn=turn, name=name)

    @classmethod
    def of(cls, op: Array, keys: tuple[Array, Array], turn: Array, phase: Array) -> "Asks":
        order = np.argsort(op, kind="stable")
        order = order[starts_run(op[order])]
        name = (keys[0][order].astype(np.int64) << 32) + keys[1][order]
        return cls(op[order], group_ids(*keys)[0][order], turn[order].astype(float), phase, name)


def _phases(graph: Graph, ending: Array) -> Array:
    return np.cumsum(graph.opens_thread | np.roll(ending, 1), dtype=np.int32) - 1


def _thread_phases(graph: Graph) -> Array:
    forks = lookup(sites_that(Trait.ENDS_PHASE, graph.sites), graph.ops.site, False)
    return _phases(graph, forks | among(len(graph.ops), graph.members.done))


def _rank_phases(graph: Graph) -> Array:
    meets = graph.members.done[graph.members.kind != CollectiveKind.THREAD_BARRIER]
    return _phases(graph, among(len(graph.ops), meets))


def at_counters(graph: Graph) -> Asks | None:
    """Ranks that add to one word of a window, and fetch what it was."""
    ops, rows = graph.ops, graph.accesses
    adds = (rows.kind == AccessKind.ACCUMULATE) & (rows.size <= _LARGEST_COUNTER)
    if not graph.timed or not adds.any():
        return None
    rows = rows.take(adds & ~spins_on_word(graph))
    counts, locks = (sites_that(each, graph.sites) for each in (Trait.COUNTS, Trait.LOCKS_WINDOW))
    rows = rows.take(lookup(counts, ops.site[rows.post], False) & (rows.done != NONE))
    if not len(rows):
        return None
    op = rows.post - lookup(locks, ops.site[rows.post - 1], False)
    keys = rows.handle * graph.ranks + rows.target, ops.site[rows.post]
    return Asks.of(op, keys, ops.end[rows.done], _rank_phases(graph))


def at_semaphores(graph: Graph) -> Asks | None:
    if len(graph.threads) == graph.ranks or not graph.timed:
        return None
    ops = graph.ops
    op = np.flatnonzero(lookup(sites_that(Trait.DRAWS, graph.sites), ops.site, False))
    return Asks.of(op, (graph.op_rank[op], ops.site[op]), ops.end[op], _thread_phases(graph))


def at_mutexes(graph: Graph) -> Asks | None:
    """A critical section that waits on a condition gets its job in its last hold."""
    if len(graph.threads) == graph.ranks or not len(graph.holds):
        return None
    ops, holds, phase = graph.ops, graph.holds, _thread_phases(graph)
    is_last = ~among(len(ops), holds.acquire)[holds.release]
    is_last &= ~lookup(
        sites_that(Trait.SPINS_FOR_LOCK, graph.sites), ops.site[holds.acquire], False
    )
    row = np.flatnonzero(is_last & ~holds.shared & (ops.kind[holds.acquire] == OpKind.SYNC))
    row = row[np.lexsort((holds.acquire[row], holds.lock[row]))]
    op, lock, site = holds.acquire[row], holds.lock[row], holds.site[row].copy()
    # A loop that keeps the mutex from one turn to the next first locks it before the loop.
    spell, first = group_ids(lock, phase[op])
    at_site, _ = group_ids(spell, site)
    leads = first[(np.bincount(at_site)[at_site[first]] == 1) & (np.bincount(spell) > 1)]
    site[leads] = site[leads + 1]
    turn = ops.end[op] if graph.timed else row

    idle, like = _last_locks(graph)
    keys = np.append(lock, holds.lock[like]), np.append(site, holds.site[like])
    if graph.timed and len(op):
        last = np.append(first[1:], len(op)) - 1
        before = np.where(last > first, ops.end[op[last - 1]], -np.inf)
        queue, _ = group_ids(lock[last], site[last])
        left, which = _leavers(graph, phase, op[last], before, queue)
        idle = np.append(idle, left)
        keys = np.append(keys[0], lock[last][which]), np.append(keys[1], site[last][which])
    return Asks.of(np.append(op, idle), keys, np.append(turn, np.full(len(idle), np.inf)), phase)


def _leavers(
    graph: Graph, phase: Array, last: Array, before: Array, queue: Array
) -> tuple[Array, Array]:
    """Whoever does the last job may see that all is done, and leave without asking again.

    That shows if others meanwhile got a job, and then nothing. `last` is each thread's last ask in
    a phase, and `before` the time of the one before. Returns the calls at which such threads leave,
    and which of `last` are theirs.
    """
    ops = graph.ops
    ends = np.searchsorted(phase, phase[last], "right") - 1
    is_loop = np.array([site.name.endswith(WAIT_LOOP) for site in graph.sites], bool)
    worked = np.cumsum(ops.work * ~lookup(is_loop, ops.site, False))
    after, asked = worked[ends] - worked[last], queue + 1j * ops.end[last]
    order = np.argsort(asked)
    since, until = (
        np.searchsorted(asked[order], time, "right")
        for time in (asked, queue + 1j * ops.start[ends])
    )
    later = np.append(0, np.cumsum(after[order]))
    leaves = (until > since) & (later[until] - later[since] < _IN_VAIN * after)
    # Only a call that follows at once is taken for the end of that job.
    leaves &= (ends == last + 2) & ~lookup(is_loop, ops.site[ends], False)
    rows = np.flatnonzero(leaves)
    served = np.array([before[order[since[row] : until[row]]].max() for row in rows])
    rows = rows[served > ops.end[last[rows]]]
    return ends[rows], rows


def _last_locks(graph: Graph) -> tuple[Array, Array]:
    """Threads that end in a lock, as they wait for a job until the exit, and an earlier hold."""
    ops, acquire = graph.ops, graph.holds.acquire
    last = np.flatnonzero(np.roll(graph.opens_thread, -1) & (ops.kind == OpKind.SYNC))
    both = np.append(acquire, last)
    call, first = group_ids(ops.thread[both], ops.site[both])
    like = first[call[len(acquire) :]]
    return last[like < len(acquire)], like[like < len(acquire)]


def of_a_master(graph: Graph) -> Asks | None:
    """A rank that takes whichever request comes first, and answers its sender."""
    if len(graph.threads) < 3 or not (is_request := first_come(graph, graph.receives)).any():
        return None
    asks = answered_asks(graph, is_request)
    masters = graph.ops.thread[asks.turn.astype(int)]
    return asks._replace(in_doubt=_works_between_polls(graph, masters))


def answered_asks(graph: Graph, is_request: Array) -> Asks:
    """`is_request` goes by receive. An ask's `turn` is the operation that sent its answer."""
    ops, sends = graph.ops, graph.sends
    is_whole = (graph.receives.send != NONE) & (graph.receives.done != NONE)
    receives, requests = (graph.receives.take(is_whole & each) for each in (True, is_request))
    asking = np.where(receives.probe == NONE, receives.done, receives.probe)
    sent = sends.post[receives.send]
    answered = among(len(sends), _replies(graph, requests))[receives.send]
    # The first jobs come unasked, and so may the word to stop, but at the same call.
    queue, _ = group_ids(ops.thread[sent], sends.comm[receives.send])
    opens = _opens_reply(graph, asking, queue)
    place, _ = group_ids(queue, ops.site[asking])
    chosen = (np.bincount(place, answered & opens) > 0)[place] & opens
    keys = ops.thread[sent[chosen]], sends.comm[receives.send[chosen]]
    return Asks.of(asking[chosen], keys, sent[chosen], _rank_phases(graph))


def _works_between_polls(graph: Graph, masters: Array) -> bool:
    """Such a master may take jobs itself, and then answers only between them."""
    ops = graph.ops
    polls = lookup(sites_that(Trait.POLLS, graph.sites), ops.site, False)
    work = np.bincount(ops.thread, ops.work)
    between = np.bincount(ops.thread, ops.work * polls)
    return bool((between[masters] > _OWN_JOBS * work.max()).any())


def _replies(graph: Graph, requests: Receives) -> Array:
    """The sends that go to the sender of the last request that their thread took."""
    ops, sends = graph.ops, graph.sends
    if not len(requests):
        return np.zeros(0, int)
    heard = np.sort(requests.done)
    latest = heard[np.searchsorted(heard, sends.post) - 1]
    asked = requests.done + 1j * graph.op_rank[sends.post[requests.send]]
    follows = np.isin(latest + 1j * sends.dest, asked) & (latest < sends.post)
    return np.flatnonzero(follows & (ops.thread[latest] == ops.thread[sends.post]))


def first_come(graph: Graph, receives: Receives) -> Array:
    takes_first = sites_that(Trait.TAKES_FIRST, graph.sites)
    picked = lookup(takes_first, lookup(graph.ops.site, receives.done), False)
    return np.asarray(receives.any_source | picked)


def _opens_reply(graph: Graph, asking: Array, queue: Array) -> Array:
    """A job may come in several messages, with no send or collective of its worker between."""
    posts = np.append(graph.sends.post, graph.members.post)
    sends_before = np.cumsum(np.bincount(posts, minlength=len(graph.ops)))
    order = np.argsort(asking, kind="stable")
    op = asking[order]
    _, first = group_ids(graph.ops.thread[op], queue[order], sends_before[op])
    return among(len(asking), order[first])
