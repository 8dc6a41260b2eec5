"""Who waited for whom at pipes, FIFOs, eventfds, local sockets and shared semaphores.

A channel carries a stream of bytes. A read follows the writes of its bytes, and a write follows the
reads that made room for it.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from simspt.capture.threads.events import Details
from simspt.capture.trees.events import (
    SOCKET,
    TCP,
    ChannelUse,
    Deed,
    TreeEvents,
    as_pairs,
    joined,
    rows_of,
)
from simspt.graph.draft import Pairs
from simspt.support.arrays import NONE, Array, lookup, position_in_group, ranges, starts_run

_SOCKET_OVERHEAD = 768  # The least that a message takes of a socket's buffer.
_LOOK_AHEAD = 16  # The dependencies after a poll, among which it is taken to have awaited one.
_PROMPT_NS = 5e6  # A poll returns so soon after its cause.


class Stream(NamedTuple):
    """One direction of a channel. Each table is in the order of time."""

    writes: Details
    reads: Details
    closes: Details
    pieces: Details
    is_socket: bool

    @property
    def written(self) -> Array:
        return np.cumsum(self.writes.second)

    @property
    def taken(self) -> Array:
        return np.cumsum(self.reads.second)


def _split_by(details: Details, key: Array, time: Array) -> Iterator[Details]:
    order = np.lexsort((time, key))
    if len(order):
        parts = np.split(order, np.flatnonzero(starts_run(key[order]))[1:])
        yield from (rows_of(details, rows) for rows in parts)


def streams_of(events: TreeEvents) -> list[Stream]:
    calls, uses = (
        events.calls,
        events.uses(ChannelUse.WRITE, ChannelUse.READ, ChannelUse.CLOSE, ChannelUse.PIECE),
    )
    peers = _peers(events)
    sends = np.isin(uses.kind, (ChannelUse.WRITE, ChannelUse.CLOSE))
    # What is written to a socket belongs to the stream that its peer reads.
    key, crosses = uses.key.copy(), sends & (uses.key & SOCKET != 0)
    sockets, which = np.unique(key[crosses], return_inverse=True)
    others = [own ^ 1 if own & TCP else peers.get(own, -own) for own in sockets.tolist()]
    key[crosses] = np.array(others, np.int64)[which]
    time = np.where(sends, calls.start[uses.op], calls.end[uses.op])
    return [_stream(part) for part in _split_by(uses, key, time)]


def _stream(uses: Details) -> Stream:
    kinds = ChannelUse.WRITE, ChannelUse.READ, ChannelUse.CLOSE, ChannelUse.PIECE
    writes, reads, closes, pieces = (rows_of(uses, uses.kind == kind) for kind in kinds)
    return Stream(writes, reads, closes, pieces, bool(uses.key[0] & SOCKET))


def _connections(events: TreeEvents) -> Iterator[tuple[Details, Details]]:
    """At each address, the clients and the sockets that were accepted for them."""
    uses = events.uses(ChannelUse.CONNECT, ChannelUse.ACCEPT)
    for part in _split_by(uses, uses.second, events.calls.end[uses.op]):
        clients, served = (
            np.flatnonzero(part.kind == kind) for kind in (ChannelUse.CONNECT, ChannelUse.ACCEPT)
        )
        clients = clients[np.argsort(events.calls.start[part.op[clients]], kind="stable")]
        count = min(len(clients), len(served))
        yield rows_of(part, clients[:count]), rows_of(part, served[:count])


def _peers(events: TreeEvents) -> dict[int, int]:
    pairs = events.uses(ChannelUse.PAIR)
    ends = [(pairs.key, pairs.second), *((a.key, b.key) for a, b in _connections(events))]
    one, other = (side.tolist() for side in joined(*ends))
    return dict(zip(one + other, other + one, strict=True))


def channel_links(events: TreeEvents, streams: list[Stream]) -> Pairs:
    rules = (_supplies, _room, _ends)
    return joined(
        *(rule(events, stream) for stream in streams if len(stream.reads.op) for rule in rules),
        *((clients.op, served.op) for clients, served in _connections(events)),
        _openings(events),
    )


def _supplies(events: TreeEvents, stream: Stream) -> Pairs:
    writes, pieces = stream.writes, stream.pieces
    reads = rows_of(stream.reads, stream.reads.second > 0)
    if not len(writes.op) or not len(reads.op):
        return joined()
    needed = np.append(np.cumsum(reads.second) - reads.third, pieces.second)
    order = np.argsort(needed, kind="stable")
    op, needed = np.append(reads.op, pieces.op)[order], needed[order]
    begun = np.searchsorted(events.calls.start[writes.op], events.calls.end[op], "right")
    last = np.minimum(np.searchsorted(stream.written, needed), begun - 1)
    first = np.searchsorted(stream.written, np.append(0, needed[:-1]), "right").clip(max=last)
    count = np.where(last < 0, 0, last + 1 - first)
    return writes.op[ranges(first, count)], np.repeat(op, count)


def _room(events: TreeEvents, stream: Stream) -> Pairs:
    """A channel may be full at half its capacity, which shows if a write outlasts a read."""
    calls, writes, reads = events.calls, stream.writes, stream.reads
    written, taken = stream.written, stream.taken
    if not len(writes.op) or not taken[-1]:
        return joined()
    entered = np.maximum.accumulate(calls.start[reads.op])
    latest = np.searchsorted(entered, calls.end[writes.op], "right") - 1
    needed = np.where(written > writes.third, np.searchsorted(taken, written - writes.third), NONE)
    gone = np.append(0, taken)[latest.clip(0)]
    messages = np.arange(len(written)) + 1 - np.searchsorted(written, gone, "right")
    backlog = written - gone + stream.is_socket * _SOCKET_OVERHEAD * messages
    was_full = (2 * backlog > writes.third) & (entered[latest] > calls.start[writes.op])
    needed = np.where(was_full, latest, np.minimum(needed, latest))
    return reads.op[needed[needed >= 0]], writes.op[needed >= 0]


def _ends(events: TreeEvents, stream: Stream) -> Pairs:
    """The end of a stream follows every close, as do bytes that no recorded call wrote."""
    calls, reads, closes = events.calls, stream.reads, stream.closes.op
    ends = reads.op[(reads.second == 0) | (stream.taken > stream.writes.second.sum())]
    if not len(ends) or not len(closes):
        return joined()
    following = np.searchsorted(calls.end[ends], calls.start[closes])
    latest = np.searchsorted(calls.start[closes], calls.end[ends], "right") - 1
    is_seen = following < len(ends)
    return joined((closes[is_seen], ends[following[is_seen]]), (lookup(closes, latest), ends))


def _openings(events: TreeEvents) -> Pairs:
    """Each end of a FIFO is opened together with the other."""
    calls, uses, links = events.calls, events.uses(ChannelUse.OPEN), []
    for part in _split_by(uses, uses.key, calls.start[uses.op]):
        one, other, differ = part.op[:-1], part.op[1:], np.diff(part.third) != 0
        meet = differ & (calls.start[other] <= calls.end[one])
        links += [(one[meet], other[meet]), (other[meet], one[meet])]
    return joined(*links)


class SharedSemaphores:
    """One that each thread draws and then gives back is a lock with some `room`, and has holds."""

    def __init__(self, events: TreeEvents) -> None:
        calls, uses = events.calls, events.uses(ChannelUse.GIVE, ChannelUse.DRAW)
        time = np.where(uses.kind == ChannelUse.GIVE, calls.start[uses.op], calls.end[uses.op])
        links, holds = [], [np.zeros((5, 0), np.int64)]
        for lock, part in enumerate(_split_by(uses, uses.key, time)):
            gives = part.kind == ChannelUse.GIVE
            needed = np.cumsum(gives)[~gives] - 1 - part.second[~gives]
            links.append((lookup(part.op[gives], needed), part.op[~gives]))
            # A thread's last give may be missing, as it can be killed before that call returns.
            order = np.argsort(part.op)
            op, gives = part.op[order], gives[order]
            takes_turns = np.array_equal(gives, position_in_group(calls.thread[op]) % 2 == 1)
            if takes_turns:
                taken = np.flatnonzero(~gives)
                is_whole = np.append(gives, False)[taken + 1]
                last = np.searchsorted(calls.thread, calls.thread[op[taken]], "right") - 1
                given = np.where(is_whole, np.roll(op, -1)[taken], last)
                room = np.full(len(taken), part.second.max() + 1)
                holds.append(
                    np.array([np.full(len(taken), lock), op[taken], given, is_whole, room])
                )
        self.links = joined(*links)
        self.lock, self.acquire, self.release, whole, self.room = np.concatenate(holds, axis=1)
        self.is_whole = whole != 0  # Any other hold lasts until its thread's last call.


def poll_links(events: TreeEvents, links: Pairs, streams: list[Stream]) -> Pairs:
    """A poll waited for whatever the calls after it needed. `links` lead to those."""
    calls, polls = events.calls, events.deeds(Deed.READY).op
    order = np.lexsort((calls.start[links[0]], links[1]))
    order = order[(links[0] != NONE)[order]]
    order = order[calls.thread[links[0][order]] != calls.thread[links[1][order]]]
    source, target = links[0][order], links[1][order]
    if not len(source):
        return joined()
    first, found = np.searchsorted(target, polls, "right"), np.full(len(polls), NONE)
    # What came early in a poll that went on for long is unlikely to have ended it.
    began, ended = calls.start[polls], calls.end[polls]
    recent = np.maximum(began, np.minimum((began + ended) / 2, ended - _PROMPT_NS))
    for step in range(_LOOK_AHEAD):
        row = np.minimum(first + step, len(source) - 1)
        time = calls.start[source[row]]
        fits = (target[row] > polls) & (calls.thread[target[row]] == calls.thread[polls])
        fits &= time <= ended
        # One that came earlier will do, as a process takes a while to end.
        so_far = lookup(calls.start, found, -np.inf)
        is_better = (so_far < recent) & (time > so_far)
        found = np.where(fits & is_better, source[row], found)
    # A thread may also watch a channel that another reads.
    arrival = _last_arrivals(events, polls, streams)
    so_far, time = (lookup(calls.start, each, -np.inf) for each in (found, arrival))
    found = np.where((so_far < recent) & (time >= began) & (time > so_far), arrival, found)
    return found[found != NONE], polls[found != NONE]


def _last_arrivals(events: TreeEvents, polls: Array, streams: list[Stream]) -> Array:
    """By poll: the last write before its end to any channel that its process reads."""
    reader, write = joined(
        *(
            (np.full(len(stream.writes.op), reader), stream.writes.op)
            for stream in streams
            for reader in np.unique(stream.reads.rank)
        )
    )
    keys, process = reader + 1j * events.calls.start[write], events.rank[polls]
    order = np.argsort(keys)
    latest = np.searchsorted(keys[order], process + 1j * events.calls.end[polls], "right") - 1
    row = lookup(order, latest)
    return np.where(lookup(reader, row) == process, lookup(write, row), NONE)


def signal_links(events: TreeEvents) -> Pairs:
    """A call that a signal ended followed the kill that sent it."""
    calls, kills, ready = events.calls, events.deeds(Deed.KILL), events.deeds(Deed.READY)
    sent: defaultdict[int, list[int]] = defaultdict(list)
    for pid, op in zip(kills.key.tolist(), kills.op.tolist(), strict=True):
        sent[pid].append(op)
    ended = rows_of(ready, ready.kind != 0)
    return as_pairs(
        [
            (kill, op)
            for op, program in zip(ended.op.tolist(), ended.rank.tolist(), strict=True)
            for kill in sent[events.trace.processes[program].pid]
            if calls.start[op] <= calls.start[kill] <= calls.end[op]
        ]
    )
