"""From the details of MPI calls to sends, receives and the members of collectives."""

from dataclasses import dataclass, replace

import numpy as np

from simspt.capture.communicators import Communicators, History, resolve_communicators
from simspt.capture.records import Flag, RecordType, has
from simspt.capture.trace import Trace
from simspt.graph.draft import Draft, number_collectives, whole_collectives
from simspt.graph.tables import CollectiveKind, Members, Ops, Receives, Sends, Threads
from simspt.support.arrays import NONE, Array, group_ids, lookup


@dataclass(frozen=True)
class _Postings:
    """Everything that was posted, in rows of a History."""

    described: Array  # The row that says what it is: an earlier one, if it is persistent.
    posted: Array
    completed: Array  # NONE if it never was.

    def take(self, which: Array) -> "_Postings":
        return _Postings(self.described[which], self.posted[which], self.completed[which])


def add_traffic(trace: Trace, threads: Threads, ops: Ops, draft: Draft) -> tuple[Array, Array]:
    """Returns the calls whose partners are unknown, and those that end a partial collective."""
    history = History(trace)
    comms = resolve_communicators(history)
    posts = _posts(history)
    record = history.records[posts.described]
    kind = record["type"]
    is_collective = kind == RecordType.COLLECTIVE
    unknown = (posts.described == NONE) | (comms.number[posts.described] == NONE)
    unknown |= (
        is_collective & comms.is_inter[posts.described] & (record["kind"] != CollectiveKind.BARRIER)
    )
    to_nobody = ~is_collective & (record["peer"] < 0) & ~has(record, Flag.ANY_SOURCE)
    real = ~unknown & ~to_nobody & ~_cancelled(history, posts)
    members, stranded = _collectives(history, comms, posts.take(real & is_collective), threads, ops)
    draft.add(
        _sends(history, comms, posts.take(real & (kind == RecordType.SEND))),
        _receives(history, comms, posts.take(real & (kind == RecordType.RECEIVE))),
        members,
    )
    return history.op[posts.posted[unknown]], stranded


def _posts(history: History) -> _Postings:
    records = history.records
    rows = history.rows(RecordType.SEND, RecordType.RECEIVE, RecordType.COLLECTIVE)
    direct = rows[~has(records[rows], Flag.PERSISTENT)]
    starts = history.rows(RecordType.START)
    posted = np.concatenate([direct, starts])
    described = np.concatenate([direct, _started(history, starts)])

    # A matched message is received by a later call, which may in turn be non-blocking.
    receiving = posted.copy()
    matched = np.flatnonzero(has(records[posted], Flag.MATCHED))
    receiving[matched] = history.next_naming(RecordType.COLLECT, posted[matched], "size")
    requested = has(records[receiving], Flag.NONBLOCKING) & (receiving != NONE)
    requested[len(direct) :] = True
    completed = receiving.copy()
    completed[requested] = history.next_naming(RecordType.COMPLETE, receiving[requested])
    return _Postings(described, posted, completed).take(np.argsort(posted, kind="stable"))


def _started(history: History, starts: Array) -> Array:
    """The row that describes each started request, or NONE for a kind that is not modelled."""
    records = history.records
    renamed = starts[records["request"][starts] != records["size"][starts]]
    meanings = np.concatenate(
        [
            history.rows(RecordType.SEND, RecordType.RECEIVE, flag=Flag.PERSISTENT),
            history.rows(RecordType.COMPLETE, flag=Flag.FREED),
            renamed,
        ]
    )
    found = history.latest(meanings, records["request"][meanings], starts, records["size"][starts])
    while (indirect := np.isin(found, renamed)).any():
        found[indirect] = found[np.searchsorted(starts, found[indirect])]
    return np.where((found != NONE) & has(records[found], Flag.PERSISTENT), found, NONE)


def _cancelled(history: History, posts: _Postings) -> Array:
    """Known to be, or asked to be and then never looked at again."""
    asked = history.next_naming(RecordType.CANCEL, posts.posted)
    never, ending = posts.completed == NONE, history.records[posts.completed]
    abandoned = never | (has(ending, Flag.FREED) & (asked < posts.completed))
    return np.asarray((~never & has(ending, Flag.CANCELLED)) | ((asked != NONE) & abandoned))


def _done(history: History, posts: _Postings) -> Array:
    freed = has(history.records[posts.completed], Flag.FREED)
    return np.where(freed, NONE, lookup(history.op, posts.completed))


def _channel(comms: Communicators, rows: Array, records: Array) -> Array:
    """Neighbourhood collectives get a communicator of their own, as they have inside MPI."""
    return np.asarray(2 * comms.number[rows] + has(records, Flag.NEIGHBOURLY))


def _sends(history: History, comms: Communicators, posts: _Postings) -> Sends:
    record = history.records[posts.described]
    return Sends(
        post=history.op[posts.posted],
        done=_done(history, posts),
        dest=comms.world_rank(posts.described, record["peer"]),
        size=record["size"],
        tag=record["tag"],
        comm=_channel(comms, posts.described, record),
        mode=record["kind"],
    )


def _receives(history: History, comms: Communicators, posts: _Postings) -> Receives:
    record, status = history.records[posts.described], history.records[posts.completed]
    any_source, any_tag = has(record, Flag.ANY_SOURCE), has(record, Flag.ANY_TAG)
    post, done, matched = history.op[posts.posted], _done(history, posts), has(record, Flag.MATCHED)
    told_later = (done != NONE) & ~matched
    peer = np.where(any_source & told_later, status["peer"], record["peer"])
    receives = Receives(
        post=post,
        done=done,
        source=comms.world_rank(posts.described, peer),
        tag=np.where(any_tag & told_later, status["tag"], record["tag"]),
        comm=_channel(comms, posts.described, record),
        any_source=any_source,
        any_tag=any_tag,
    )
    return replace(
        receives, probe=np.where(matched, post, _probes(history, comms, posts, receives))
    )


def _probes(history: History, comms: Communicators, posts: _Postings, receives: Receives) -> Array:
    """A probe sees the message that the next receive on its channel will take."""
    probes = history.rows(RecordType.PROBE)
    probes = probes[comms.number[probes] != NONE]
    record = history.records[probes]
    channel, _ = group_ids(
        np.concatenate([receives.comm, _channel(comms, probes, record)]),
        np.concatenate([receives.source, comms.world_rank(probes, record["peer"])]),
        np.concatenate([receives.tag, record["tag"]]),
    )
    taker = history.earliest(
        posts.posted, channel[: len(receives)], probes, channel[len(receives) :]
    )
    taken, first = np.unique(taker, return_index=True)
    probe = np.full(len(receives), NONE)
    found = taken != NONE
    probe[np.searchsorted(posts.posted, taken[found])] = history.op[probes[first[found]]]
    return probe


def _collectives(
    history: History, comms: Communicators, posts: _Postings, threads: Threads, ops: Ops
) -> tuple[Members, Array]:
    record, post = history.records[posts.described], history.op[posts.posted]
    comm, own_rank = comms.number[posts.described], comms.own_rank[posts.described]
    members = Members(
        collective=number_collectives(threads, ops, post, comm, own_rank),
        kind=record["kind"],
        post=post,
        done=_done(history, posts),
        size=record["size"],
        is_root=record["peer"] == own_rank,
    )
    whole, partial = whole_collectives(members, own_rank, comms.size[posts.described])
    return whole, members.done[partial]
