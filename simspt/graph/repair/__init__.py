"""Matching the messages of a trace whose records are incomplete."""

from dataclasses import replace

import numpy as np

from simspt.graph.draft import match_messages, noting, number_channels, probes_before
from simspt.graph.graph import Graph
from simspt.graph.repair.clocks import clocks_are_tied, repair_clocks
from simspt.graph.tables import ANY, OpKind
from simspt.support.arrays import NONE, Array, group_ids, lookup, position_in_group, starts_run
from simspt.support.text import counted


def pair_messages(graph: Graph, latest: Array) -> Graph:
    """`graph` with its messages matched and its clocks repaired, each by way of the other.

    A blind receive is one whose source is ANY. `latest` gives, for every receive, the last call
    that may have completed it.
    """
    channels = _Channels(graph)
    send = match_messages(graph.threads, graph.ops, graph.sends, graph.receives)
    blind = graph.receives.source == ANY
    if not blind.any() and not channels.short.any():
        return _with_probes(repair_clocks(_matched(graph, send)))
    # Blind receives take some sends of a channel with too many, and nobody knows which.
    has_blind = np.bincount(graph.op_rank[graph.receives.post[blind]], minlength=graph.ranks) > 0
    shared = channels.spare & has_blind[graph.op_rank[graph.receives.post]]
    shared &= (latest[blind] != NONE).any()
    send[channels.short | shared] = NONE
    send = _by_order(graph, channels, send, blind | shared)
    graph = repair_clocks(_matched(graph, send))
    send = _after_lost_sends(graph, channels, send)
    if clocks_are_tied(graph):
        send = _by_time(graph, channels, send, latest, (blind | shared) & (send == NONE))
    graph = _with_probes(repair_clocks(_matched(graph, send)))
    if not blind.any():
        return graph
    paired = int(np.count_nonzero(send[blind] != NONE))
    repair = (
        f"Paired {paired:,} of {counted(int(blind.sum()), 'receive')} with no completion record, "
        "where the order left one choice."
    ) + (" The rest keep their recorded times." if paired < blind.sum() else "")
    return noting(graph, repairs=[repair])


class _Channels:
    """Messages with one sender, receiver, communicator and tag, which keep their order."""

    def __init__(self, graph: Graph) -> None:
        sends, receives = graph.sends, graph.receives
        channel = number_channels(graph.op_rank, sends, receives)
        count = channel.max(initial=-1) + 1
        self.of_send, self.of_receive = channel[: len(sends)], channel[len(sends) :]
        sent = np.bincount(self.of_send, minlength=count)
        surplus = (sent - np.bincount(self.of_receive, minlength=count))[self.of_receive]
        # By receive: whether its channel has too few sends, or too many.
        self.short, self.spare = (surplus < 0) & (receives.source != ANY), surplus > 0


def _matched(graph: Graph, send: Array) -> Graph:
    sends, receives, paired = graph.sends, graph.receives, send != NONE
    receives = replace(
        receives,
        send=send,
        source=np.where(paired, lookup(graph.op_rank[sends.post], send), receives.source),
        tag=np.where(paired, lookup(sends.tag, send), receives.tag),
        comm=np.where(paired, lookup(sends.comm, send), receives.comm),
    )
    return replace(graph, receives=receives)


def _free_sends(graph: Graph, send: Array) -> Array:
    """The sends that no receive has taken, in the order of time."""
    free = np.setdiff1d(np.arange(len(graph.sends)), send)
    return np.asarray(free[np.argsort(graph.ops.start[graph.sends.post[free]], kind="stable")])


def _after_lost_sends(graph: Graph, channels: _Channels, send: Array) -> Array:
    """Where sends are lost, a receive takes the next send only if that was posted in time."""
    send, free, ops = send.copy(), _free_sends(graph, send), graph.ops
    free = free[np.argsort(channels.of_send[free], kind="stable")]
    free_channel, short = channels.of_send[free], np.flatnonzero(channels.short)
    short = short[np.lexsort((ops.start[graph.receives.post[short]], channels.of_receive[short]))]
    for rows in np.split(short, np.flatnonzero(starts_run(channels.of_receive[short])))[1:]:
        channel = channels.of_receive[rows[0]]
        own = free[slice(*np.searchsorted(free_channel, [channel, channel + 1]))]
        ends = lookup(ops.end, graph.receives.done[rows], np.inf)
        ends = np.minimum.accumulate(ends[::-1])[::-1]
        available = np.searchsorted(ops.start[graph.sends.post[own]], ends, side="right")
        turn = np.arange(1, len(rows) + 1)
        taken = turn + np.minimum.accumulate(np.minimum(available - turn, 0))
        takes = np.diff(taken, prepend=0) > 0
        send[rows[takes]] = own[taken[takes] - 1]
    return send


def _by_order(graph: Graph, channels: _Channels, send: Array, open_: Array) -> Array:
    """Pair on the ranks where one channel is left, which needs no clock."""
    free, rows = _free_sends(graph, send), np.flatnonzero(open_)
    rank = graph.op_rank[graph.receives.post[rows]]
    return _within_blocks(graph, channels, send, free, graph.sends.dest[free], rows, rank)


def _by_time(graph: Graph, channels: _Channels, send: Array, latest: Array, open_: Array) -> Array:
    """Whenever a rank has completed as many receives as it was sent messages, those are they."""
    free = _free_sends(graph, send)
    rows = np.flatnonzero(open_ & ~_outnumbered(graph, free, open_))
    rank = np.concatenate([graph.sends.dest[free], graph.op_rank[graph.receives.post[rows]]])
    time = np.concatenate(
        [graph.ops.start[graph.sends.post[free]], lookup(graph.ops.end, latest[rows], np.inf)]
    )
    change = np.repeat([1, -1], [len(free), len(rows)])
    order = np.lexsort((-change, time, rank))
    block = np.empty(len(order), np.int64)
    number, balance, before = 0, 0, None
    for row, step, *moment in zip(
        *(a.tolist() for a in (order, change[order], rank[order], time[order])), strict=True
    ):
        if before is None or moment[0] != before[0] or (balance <= 0 and moment != before):
            number, balance = number + 1, 0
        block[row], balance, before = number, balance + step, moment
    return _within_blocks(graph, channels, send, free, block[: len(free)], rows, block[len(free) :])


def _outnumbered(graph: Graph, free: Array, open_: Array) -> Array:
    """By receive, whether its rank completes more than it is sent, so that counting proves nothing.

    Some of its receives are then from MPI_PROC_NULL, or from a send that has no record.
    """
    rank = graph.op_rank[graph.receives.post]
    completed = np.bincount(rank, open_ & (graph.receives.done != NONE), graph.ranks)
    return np.asarray(completed > np.bincount(graph.sends.dest[free], minlength=graph.ranks))[rank]


def _within_blocks(
    graph: Graph,
    channels: _Channels,
    send: Array,
    free: Array,
    free_block: Array,
    rows: Array,
    block: Array,
) -> Array:
    """Pair the `free` sends with the receives `rows` in each block that leaves one choice."""
    send, receives = send.copy(), graph.receives
    order = np.argsort(graph.ops.start[receives.post[rows]], kind="stable")
    rows, block = rows[order], block[order]
    # Receives that know their channel, and are as many as its sends, come first.
    key, _ = group_ids(
        np.concatenate([free_block, block]),
        np.concatenate([channels.of_send[free], channels.of_receive[rows]]),
    )
    found = _in_turn(key[: len(free)], key[len(free) :])
    send[rows] = lookup(free, found)
    left = np.setdiff1d(np.arange(len(free)), found)
    free, free_block = free[left], free_block[left]
    rows, block = rows[found == NONE], block[found == NONE]

    blocks = max(free_block.max(initial=0), block.max(initial=0)) + 1
    one_channel = _distinct(free_block, channels.of_send[free], blocks) == 1
    # Receives that one call completes are alike: it waits for all their messages.
    one_wait = _distinct(block, receives.done[rows], blocks) == 1
    found = lookup(free, _in_turn(free_block, block))
    known = receives.source[rows] != ANY
    astray = known & (lookup(channels.of_send, found) != channels.of_receive[rows])
    certain = (one_channel | one_wait) & (np.bincount(block, astray, blocks) == 0)
    send[rows] = np.where(certain[block] & (receives.done[rows] != NONE), found, NONE)
    return send


def _in_turn(offered: Array, wanted: Array) -> Array:
    """For the n-th row of each `wanted` key, the n-th offered, if they are as many; else NONE."""
    keys = max(offered.max(initial=0), wanted.max(initial=0)) + 1
    count = np.bincount(offered, minlength=keys)
    even = (count == np.bincount(wanted, minlength=keys))[wanted]
    place = (np.cumsum(count) - count)[wanted] + position_in_group(wanted)
    return lookup(np.argsort(offered, kind="stable"), np.where(even, place, NONE))


def _distinct(group: Array, value: Array, groups: int) -> Array:
    return np.bincount(group[group_ids(group, value)[1]], minlength=groups)


def _with_probes(graph: Graph) -> Graph:
    """An MPI_Probe just before a receive waited for its message, if that had been sent by then."""
    ops, receives = graph.ops, graph.receives
    is_probe = np.array(
        [(site.call or "").lower().rstrip("_") == "mpi_probe" for site in graph.sites], bool
    )
    if not is_probe.any():
        return graph
    calls = np.flatnonzero(np.isin(ops.kind, (OpKind.MPI, OpKind.UNMODELLED)))
    sent = lookup(ops.start[graph.sends.post], receives.send, np.inf)
    before = probes_before(ops, calls, lookup(is_probe, ops.site, False), receives.post, sent)
    saw = (before != NONE) & (receives.probe == NONE)
    kind = ops.kind.copy()
    kind[before[saw]] = OpKind.MPI
    receives = replace(receives, probe=np.where(saw, before, receives.probe))
    return replace(graph, ops=replace(ops, kind=kind), receives=receives)
