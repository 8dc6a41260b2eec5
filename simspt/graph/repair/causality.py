"""What must have happened before what, whatever the clocks say."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from simspt.graph.calls import BARRIERS, FROM_ROOT, TO_ROOT, Trait, sites_that
from simspt.graph.draft import any_in
from simspt.graph.graph import Graph
from simspt.graph.tables import CollectiveKind, EdgeKind, OpKind
from simspt.kernels.traces import push_later
from simspt.support.arrays import NONE, Array, lookup, offsets, starts_run
from simspt.support.errors import InputError


@dataclass(frozen=True)
class Meetings:
    """No `leaver` of a meeting returns before all its `enterer`s have made their calls."""

    enterer: Array
    entered: Array  # The meeting of each enterer, in rising order.
    leaver: Array
    left: Array
    count: int

    @classmethod
    def of(cls, graph: Graph) -> Self:
        members = graph.members
        binding = binds(graph)
        enters = binding & (members.is_root | ~np.isin(members.kind, FROM_ROOT))
        leaves = binding & (members.is_root | ~np.isin(members.kind, TO_ROOT))
        leaves &= members.done != NONE
        count = int(members.collective.max(initial=-1)) + 1
        entered, left = members.collective[enters], members.collective[leaves]
        return cls(members.post[enters], entered, members.done[leaves], left, count)

    def tightest(self, start: Array, end: Array) -> tuple[Array, Array]:
        """Pairs: the last in with each leaver, and each enterer with the first out."""
        last_in = _least(self.enterer, self.entered, -start[self.enterer], self.count)
        first_out = _least(self.leaver, self.left, end[self.leaver], self.count)
        before = np.concatenate([last_in[self.left], self.enterer])
        after = np.concatenate([self.leaver, first_out[self.entered]])
        both = (before != NONE) & (after != NONE)
        return before[both], after[both]


def _least(op: Array, group: Array, value: Array, groups: int) -> Array:
    least, chosen = np.full(groups, np.inf), np.full(groups, NONE)
    np.minimum.at(least, group, value)
    wins = value == least[group]
    chosen[group[wins]] = op[wins]
    return chosen


def binds(graph: Graph) -> Array:
    """For each member, whether its collective cannot end without the ranks that it depends on."""
    members = graph.members
    loose_site = sites_that(Trait.MAY_NOT_WAIT, graph.sites)
    loose = lookup(loose_site, graph.ops.site[members.post], False)
    loose |= np.isin(graph.ops.kind[members.post], (OpKind.INIT, OpKind.FINALIZE))
    loose |= members.kind == CollectiveKind.SCAN
    carries = (members.size > 0) | np.isin(members.kind, BARRIERS)
    return np.asarray(any_in(members.collective, carries) & ~any_in(members.collective, loose))


def precedences(graph: Graph) -> tuple[Array, Array]:
    """Pairs of operations outside collectives: the second returns after the first is called."""
    sends, receives = graph.sends, graph.receives.take(graph.receives.send != NONE)
    wakes = graph.edges.take(graph.edges.kind == EdgeKind.WAKES)
    sent = sends.post[receives.send]
    scan = graph.members.take(
        (graph.members.kind == CollectiveKind.SCAN) & (graph.members.size > 0)
    )
    follows = np.flatnonzero(~starts_run(scan.collective))
    before = np.concatenate([sent, sent, wakes.source, scan.post[follows - 1]])
    after = np.concatenate([receives.done, receives.probe, wakes.target, scan.done[follows]])
    return before[after != NONE], after[after != NONE]


def postponed(graph: Graph, start: Array, end: Array) -> tuple[Array, Array]:
    """The earliest times, none before those given, at which nothing precedes its cause.

    Computation keeps its length, so a delay travels on until time in calls absorbs it.
    """
    # The nodes are each call's start, then each call's end, then the meetings.
    count, meetings = len(start), Meetings.of(graph)
    before, after = precedences(graph)
    meets = np.full(meetings.count, start.min())
    time = np.concatenate([start, end, meets])
    op, follower = np.arange(count), np.flatnonzero(~graph.opens_thread)
    links = (
        (count + follower - 1, follower),
        (op, count + op),
        (before, count + after),
        (meetings.enterer, 2 * count + meetings.entered),
        (2 * count + meetings.left, count + meetings.leaver),
    )
    source, target = (np.concatenate(side) for side in zip(*links, strict=True))
    length = np.zeros(len(source))
    length[: len(follower)] = start[follower] - end[follower - 1]
    order = np.argsort(source, kind="stable")
    awaited = np.bincount(target, minlength=len(time))
    push_later(time, offsets(source, len(time)), target[order], length[order], awaited)
    if awaited.any():
        raise InputError(
            f"{graph.describe_op(int(awaited[count : 2 * count].astype(bool).argmax()))} waits on "
            "calls that wait for each other, so records are missing or garbled. Trace it again."
        )
    return time[:count], time[count : 2 * count]
