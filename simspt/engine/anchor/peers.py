"""The other ranks that an MPI call deals with, any of whose later calls it may need."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from simspt.engine.anchor.messages import SLOWEST_COPY_NS_PER_BYTE
from simspt.graph.calls import Trait, sites_that
from simspt.graph.graph import Graph
from simspt.graph.tables import OpKind
from simspt.support.arrays import NONE, Array, among, lookup, offsets, ranges

_MOST_MEMBERS = 16  # Among more, some member always enters a call just in time.


class CallPeers(NamedTuple):
    """A row for each message, access or other member that a call completes."""

    call: Array
    beside: Array  # An operation of the peer's thread.
    since: Array  # From when on a call of the peer could do what is needed.
    role: Array
    size: Array

    def take(self, rows: Array) -> "CallPeers":
        return CallPeers(*(column[rows] for column in self))

    def in_all(self, time: Array) -> Array:
        """By row, the sum over the rows of its call."""
        return np.asarray(np.bincount(self.call, time)[self.call])

    @property
    def copying(self) -> Array:
        """The longest that its call's own data could keep the processor busy."""
        return self.in_all(SLOWEST_COPY_NS_PER_BYTE * self.size)


def peers_of(graph: Graph, is_chosen: Array) -> CallPeers:
    """For the chosen operations. Whom a job deals with, or a wildcard, can change in replay."""
    ops = graph.ops
    found = [
        (call, beside, since, np.full(len(call), role), size)
        for role, (call, beside, since, size) in enumerate(_dealings(graph, is_chosen))
    ]
    peers = CallPeers(*map(np.concatenate, zip(*found, strict=True)))
    is_fixed = (ops.job[peers.call] == NONE) & (ops.job[peers.beside] == NONE)
    is_fixed &= graph.op_rank[peers.call] != graph.op_rank[peers.beside]
    uses_storage = lookup(sites_that(Trait.USES_STORAGE, graph.sites), ops.site[peers.call], False)
    return peers.take(is_fixed & (ops.kind[peers.call] == OpKind.MPI) & ~uses_storage)


def _dealings(graph: Graph, is_chosen: Array) -> Iterator[tuple[Array, Array, Array, Array]]:
    start, receives = graph.ops.start, graph.receives
    is_settled = (receives.send != NONE) & ~(receives.any_source & (graph.ranks > 2))
    some = receives.take(is_settled & lookup(is_chosen, receives.done, False))
    sends = graph.sends.take(some.send)
    yield some.done, sends.post, start[sends.post], sends.size

    sent_in = lookup(graph.sends.done, receives.send)
    some = receives.take(is_settled & lookup(is_chosen, sent_in, False))
    sends = graph.sends.take(some.send)
    yield sends.done, some.post, start[sends.post], sends.size

    yield _accesses(graph, is_chosen)
    yield _other_members(graph, is_chosen)


def is_one_sided(graph: Graph) -> Array:
    """By operation, whether it may have to be served by the target of an access."""
    asks = sites_that(Trait.FLUSHES, graph.sites) | sites_that(Trait.LOCKS_WINDOW, graph.sites)
    done = graph.accesses.done[graph.accesses.target != NONE]
    return np.asarray(lookup(asks, graph.ops.site, False) | among(len(graph.ops), done))


def _accesses(graph: Graph, is_chosen: Array) -> tuple[Array, Array, Array, Array]:
    """A lock asks the target of the next access, and a flush of nothing that of the last."""
    ops, rows = graph.ops, graph.accesses.take(graph.accesses.target != NONE)
    if not len(rows):
        return rows.post, rows.post, ops.start[:0], rows.size
    rows = rows.take(np.argsort(rows.post, kind="stable"))
    idle = np.flatnonzero(is_chosen & is_one_sided(graph) & ~among(len(ops), rows.done))
    locks = lookup(sites_that(Trait.LOCKS_WINDOW, graph.sites), ops.site[idle], False)
    nearest = (np.searchsorted(rows.post, idle) - ~locks).clip(0, len(rows) - 1)
    is_own = ops.thread[rows.post[nearest]] == ops.thread[idle]
    completed = rows.take(lookup(is_chosen, rows.done, False))
    call = np.append(completed.done, idle[is_own])
    target = np.append(completed.target, rows.target[nearest[is_own]])
    opening, first = np.zeros(graph.ranks, int), graph.thread_starts[::-1]
    opening[graph.op_rank[first]] = first
    return call, opening[target], ops.start[call], np.append(completed.size, 0 * idle[is_own])


def _other_members(graph: Graph, is_chosen: Array) -> tuple[Array, Array, Array, Array]:
    members = graph.members
    row = np.flatnonzero(lookup(is_chosen, members.done, False) & ~members.only_waits)
    bounds = offsets(members.collective, members.collective.max(initial=NONE) + 1)
    first, count = bounds[members.collective[row]], np.diff(bounds)[members.collective[row]]
    count = count * (count <= _MOST_MEMBERS)
    own, other = members.take(row.repeat(count)), members.take(ranges(first, count))
    return own.done, other.post, graph.ops.start[own.post], np.maximum(own.size, other.size)
