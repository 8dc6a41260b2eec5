"""What it costs to wake a thread that sleeps at a lock or until a signal.

Only a thread that really has to wait goes to sleep, so these costs come and go with the waiting.
They are taken out of the calls that paid them. A call that woke nobody borrows from its like.
"""

from typing import NamedTuple

import numpy as np

from simspt.engine.anchor.readings import Doubt, Judge
from simspt.graph.calls import Trait, sites_that
from simspt.graph.graph import Graph
from simspt.graph.tables import EdgeKind, OpKind, PoolKind
from simspt.kernels.searching import search_by_group
from simspt.support.arrays import NONE, Array, among, group_ids, lookup, median_by, offsets

_FEWEST_CALLS = 200  # With fewer, each keeps the time that it took.
_FEWEST_WAKEUPS = 10
_NOTABLE = 0.02  # Of the run.
_PLAIN_NS = 1_000.0  # At most, for a call that does not enter the kernel.
_LEAST_NS = 500.0  # One that does takes so much longer.
_USUAL_NS = 5_000.0, 2_500.0  # The latency and the cost, where a run shows neither.
_DOUBT = 1.5  # The bounds multiply and divide the latency by this.


class Wakeups(NamedTuple):
    """By hold or by edge. Both are 0 where waiting is not replayed as sleep."""

    latency: Array  # From the waker's entry into its call to the sleeper's return.
    cost: Array  # To the waker.


class Sleepers(NamedTuple):
    at_locks: Wakeups
    for_signals: Wakeups
    own: Array  # By operation: the call's own time, without any waking.


class _Seen(NamedTuple):
    """The recorded wake-ups. `row` is that of the hold or the edge whose call woke somebody."""

    row: Array
    waker: Array
    sleeper: Array
    latency: Array


def find_sleepers(graph: Graph, own: Array, waking: Array) -> Sleepers | None:
    """`waking` goes by edge. None where all wake-ups together could not matter."""
    ops, holds, edges = graph.ops, graph.holds, graph.edges
    if max(len(holds), len(edges)) < _FEWEST_CALLS or len(graph.threads) == graph.ranks:
        return None
    sleeps = np.any([sites_that(t, graph.sites) for t in (Trait.SLEEPS, Trait.OF_SYSTEM)], axis=0)
    sleeps = lookup(sleeps, ops.site, False) & (ops.kind == OpKind.SYNC)
    is_mutex, is_signal = _mutex_holds(graph, sleeps), _signals(graph, sleeps)
    seen = _at_locks(graph, own, is_mutex), _by_signals(graph, waking * is_signal)
    wakers, sleepers = (
        among(len(ops), *(getattr(each, part) for each in seen)) for part in ("waker", "sleeper")
    )
    plain = _without_waking(ops.site, own, wakers | sleepers | _resuming(graph))
    shown = [
        Wakeups(each.latency - lookup(plain, each.sleeper, 0.0), (own - plain)[each.waker])
        for each in seen
    ]
    anywhere = Wakeups(*map(np.concatenate, zip(*shown, strict=True)))
    if len(anywhere.latency) < _FEWEST_WAKEUPS:
        anywhere = Wakeups(*np.array(_USUAL_NS)[:, None])

    places = holds.lock, group_ids(ops.site[edges.source], ops.site[edges.target])[0]
    least = _NOTABLE * (ops.end.max() - graph.began)
    found, replayed = [], []
    for place, may, each, known in zip(places, (is_mutex, is_signal), seen, shown, strict=True):
        latency, cost = _lent(place, each.row, known, anywhere)
        matters = np.bincount(place, may * (latency + cost), 1)[place] > least
        matters &= may & (np.bincount(place, may, 1)[place] >= _FEWEST_CALLS)
        found.append(Wakeups(latency * matters, cost * matters))
        replayed += [each.waker[matters[each.row]], each.sleeper[matters[each.row]]]
    if not any(each.latency.any() for each in found):
        return None
    at_locks, for_signals = found
    return Sleepers(at_locks, for_signals, np.where(among(len(ops), *replayed), plain, own))


def wake_factor(judge: Judge) -> float:
    """All that the readings of WAKING change. A long run applies it to the DAGs that it has."""
    return float(_DOUBT ** judge.lean(Doubt.WAKING))


def with_settled_latency(sleepers: Sleepers, judge: Judge) -> Sleepers:
    factor = wake_factor(judge)
    at_locks, for_signals = (each._replace(latency=each.latency * factor) for each in sleepers[:2])
    return Sleepers(at_locks, for_signals, sleepers.own)


def _mutex_holds(graph: Graph, sleeps: Array) -> Array:
    """Those of locks that several threads sleep at, and that none shares."""
    holds = graph.holds
    lock, first = group_ids(holds.lock)
    thread = graph.ops.thread[holds.acquire]
    has_rivals = np.bincount(lock, thread != thread[first][lock]) > 0
    is_echo = graph.ops.echo[holds.acquire] != NONE  # It has no site that could tell.
    is_other = np.bincount(lock, holds.shared | ~(sleeps[holds.acquire] | is_echo)) > 0
    return np.asarray((has_rivals & ~is_other)[lock])


def _signals(graph: Graph, sleeps: Array) -> Array:
    """A task starts only once it is available, so it never sleeps."""
    ops, edges = graph.ops, graph.edges
    in_task = lookup(graph.pools.kind[graph.jobs.pool] != PoolKind.QUEUE, ops.job, False)
    may_sleep = sleeps & ~in_task & ~among(len(ops), graph.members.done) & ~graph.opens_thread
    is_signal = (edges.kind == EdgeKind.WAKES) & ~edges.is_deadline & (edges.mailbox == NONE)
    return np.asarray(is_signal & may_sleep[edges.target])


def _at_locks(graph: Graph, own: Array, is_mutex: Array) -> _Seen:
    """A thread that waited was woken by the last slow release before it got the lock."""
    ops, holds, rows = graph.ops, graph.holds, np.flatnonzero(is_mutex)
    is_plain = ~among(len(ops), graph.edges.target)
    is_plain &= ~(among(len(ops), holds.acquire) & among(len(ops), holds.release))
    releases = rows[is_plain[holds.release[rows]]]
    takes = rows[is_plain[holds.acquire[rows]]]
    time = own[holds.release[releases]]
    slow = (
        releases[time > min(np.percentile(time, 5), _PLAIN_NS) + _LEAST_NS]
        if len(time)
        else releases
    )
    ordered, sleeper = (
        slow[np.lexsort((ops.start[holds.release[slow]], holds.lock[slow]))],
        holds.acquire[takes],
    )
    entries = (
        offsets(holds.lock[slow], holds.lock.max(initial=0) + 1),
        ops.start[holds.release[ordered]],
    )
    row = lookup(
        ordered, search_by_group(*entries, holds.lock[takes], ops.end[sleeper], "left") - 1
    )
    waker = lookup(holds.release, row)
    slept = (lookup(holds.lock, row) == holds.lock[takes]) & (ops.start[waker] > ops.start[sleeper])
    latency = ops.end[sleeper] - ops.start[waker] - graph.notes.probe_ns
    seen = _Seen(*(column[slept] for column in (row, waker, sleeper, latency)))
    # A slow release whose sleeper found the lock taken again paid all the same.
    in_vain = slow[~among(len(holds), seen.row)[slow]] if slept.any() else slow[:0]
    borrowed = np.resize(_usual(seen.latency), len(in_vain))
    more = _Seen(in_vain, holds.release[in_vain], np.full(len(in_vain), NONE), borrowed)
    return _Seen(*map(np.concatenate, zip(seen, more, strict=True)))


def _by_signals(graph: Graph, waking: Array) -> _Seen:
    """Of the signals that a sleeper needed, the last woke it."""
    edges, sent = graph.edges, graph.ops.start[graph.edges.source]
    rows = np.flatnonzero(waking > 0)
    rows = rows[np.argsort(-sent[rows], kind="stable")]
    rows = rows[np.unique(edges.target[rows], return_index=True)[1]]
    return _Seen(rows, edges.source[rows], edges.target[rows], waking[rows])


def _resuming(graph: Graph) -> Array:
    """Each thread's first call in a part. Whoever woke it may be in an earlier one."""
    if not (is_echo := graph.ops.echo != NONE).any():
        return np.asarray(is_echo)
    calls = np.flatnonzero(graph.is_call | is_echo)
    return among(len(is_echo), calls[1:][is_echo[calls[:-1]]])


def _without_waking(site: Array, own: Array, has_waking: Array) -> Array:
    """Such a call costs what the others from its site do."""
    is_shown = np.bincount(site + 1, ~has_waking)[site + 1] > 0
    usual = np.where(is_shown, median_by(site + 1, own, ~has_waking), _PLAIN_NS)
    return np.where(has_waking, np.minimum(own, usual), own)


def _lent(place: Array, row: Array, known: Wakeups, anywhere: Wakeups) -> Wakeups:
    """Each `row` keeps its own. The others draw from those of their place, or of the run."""
    draw = np.random.default_rng(0).integers(2**31, size=len(place))
    bounds = offsets(np.sort(place[row]), place.max(initial=0) + 1)
    count = np.diff(bounds)[place]
    drawn = np.where(count < _FEWEST_WAKEUPS, NONE, bounds[place] + draw % count.clip(1))
    lender = lookup(np.argsort(place[row], kind="stable"), drawn)

    def lent(own: Array, others: Array) -> Array:
        fallback = _usual(others)[draw % len(others)]
        times = np.where(lender == NONE, fallback, lookup(_usual(own), lender, 0.0))
        times[row] = own
        return np.asarray(times.clip(1))

    return Wakeups(*map(lent, known, anywhere))


def _usual(times: Array) -> Array:
    """A stall of the host is not lent to others."""
    return np.minimum(times, np.percentile(times, 90)) if len(times) else times
