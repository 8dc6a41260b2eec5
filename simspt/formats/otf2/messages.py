"""Point-to-point records as sends and receives, each with the call that completes it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from simspt.formats.otf2.archive import GarbledError, Selection, refuse
from simspt.formats.otf2.calls import Otf2Calls
from simspt.formats.otf2.definitions import Communicator
from simspt.graph.draft import closed_pairs
from simspt.graph.graph import Graph
from simspt.graph.tables import ANY, OpKind, Receives, Sends
from simspt.support.arrays import NONE, Array, group_ids, lookup, starts_run

_PEER, _COMM, _TAG, _SIZE, _REQUEST = range(5)
_NO_MESSAGE = -1  # OTF2_UNDEFINED_UINT64, of a probe that leaves the message where it is.
# EZTrace writes MPI_PROC_NULL and MPI_ANY_SOURCE as they are, which is slightly negative.
_NO_RANK = 2**32 - 4

_POLL, _ONE, _ALL = 1, 2, 3
_NO_WORK_NS = 20e3  # Waits with less between them act as one.
_STARTS_COLLECTIVE = "mpi_i(all|barrier|bcast|exscan|gather|neighbor|reduce|sca).*"


@dataclass(frozen=True)
class Messages:
    sends: Sends
    receives: Receives
    latest: Array  # By receive: the last call that may have completed it, or NONE.
    cancelled: int
    inferred: bool  # Whether the tracer leaves out which calls complete requests.


def by_communicator(
    calls: Otf2Calls, event: Array, reference: Array
) -> Iterator[tuple[Communicator, Array]]:
    """Each communicator that is referred to, with the rows that do."""
    order = np.argsort(reference, kind="stable")
    for rows in np.split(order, np.flatnonzero(starts_run(reference[order])))[1:]:
        communicator = calls.archive.definitions.communicators.get(int(reference[rows[0]]))
        if communicator is None:
            raise GarbledError(int(event[rows[0]]), "its communicator is not defined")
        yield communicator, rows


def find_messages(calls: Otf2Calls) -> Messages:
    requests = _Requests(calls)
    sends = _sends(calls, requests)
    receives, latest = _receives(calls, requests)
    return Messages(sends, receives, latest, int(requests.cancelled.sum()), requests.inferred)


class _Requests:
    """Non-blocking sends and receives, each with the record and the call that complete it."""

    def __init__(self, calls: Otf2Calls) -> None:
        found = calls.records.select(
            "MpiIsend", "MpiIrecvRequest", "MpiImrecvRequest",
            "MpiIsendComplete", "MpiIrecv", "MpiImrecv", "MpiRequestCancelled",
        )  # fmt: skip
        opens = found.are("MpiIsend") | found.are("MpiIrecvRequest") | found.are("MpiImrecvRequest")
        request = np.select(
            [found.are("MpiIsend") | found.are("MpiIrecv"), found.are("MpiImrecvRequest")],
            [found.fields[_REQUEST], found.fields[1]],
            found.fields[0],
        )
        closer = next_with_key(calls, found.event, request, opens)[opens]
        self.posted = found.take(opens)
        self.closing = lookup(found.event, closer)
        self.cancelled = lookup(found.are("MpiRequestCancelled"), closer, False)
        self.done = self.latest = lookup(calls.op, self.closing)
        # EZTrace records the completion of persistent receives, and of nothing else.
        self.inferred = bool(len(found) and (opens.all() or calls.archive.definitions.from_eztrace))
        if self.inferred:
            guesses = _infer_completions(calls, calls.op[self.posted.event], request[opens])
            self.done, self.latest = np.where(self.closing == NONE, guesses, self.done)

    def of(self, event: Array) -> Array:
        """The request that each event posts, or NONE."""
        return _row_of(self.posted.event, event)


def _row_of(events: Array, wanted: Array) -> Array:
    row = np.searchsorted(events, wanted)
    return np.where(lookup(np.append(events, NONE - 1), row) == wanted, row, NONE)


def _peers(calls: Otf2Calls, found: Selection) -> Array:
    """The ranks in the whole run that the records name, or NONE for no real rank."""
    peer = np.full(len(found), NONE)
    for communicator, rows in by_communicator(calls, found.event, found.fields[_COMM]):
        own = calls.rank[found.event[rows]]
        peer[rows] = communicator.world_rank(found.fields[_PEER, rows], own)
    named = found.fields[_PEER] < _NO_RANK
    outside = (peer == NONE) | (peer > calls.archive.definitions.threads.rank[-1])
    refuse(named & outside, found.event, "its peer is not in its communicator")
    return np.where(named, peer, NONE)


def _sends(calls: Otf2Calls, requests: _Requests) -> Sends:
    found = calls.records.select("MpiSend", "MpiIsend")
    refuse(found.fields[_SIZE].view(np.uint64) >= 2**48, found.event, "its size is absurd")
    post, request, dest = calls.op[found.event], requests.of(found.event), _peers(calls, found)
    done = np.where(request == NONE, post, lookup(requests.done, request))
    freed = lookup(calls.named("request_free"), done, False)
    comm, tag = found.fields[[_COMM, _TAG]].astype(np.int32)
    sends = Sends(
        post=post,
        done=np.where(freed, NONE, done),
        dest=dest,
        size=found.fields[_SIZE],
        tag=tag,
        comm=comm,
        mode=calls.send_modes(post),
    )
    return sends.take((dest != NONE) & ~lookup(requests.cancelled, request, False))


def _receives(calls: Otf2Calls, requests: _Requests) -> tuple[Receives, Array]:
    """In the order of posting, which is the order of matching."""
    arrived = calls.records.select("MpiRecv", "MpiIrecv")
    is_receive = requests.posted.are("MpiIrecvRequest") & ~requests.cancelled
    arrival = _row_of(arrived.event, requests.closing)
    posted = arrived.event.copy()
    known = is_receive & (arrival != NONE)
    posted[arrival[known]] = requests.posted.event[known]
    blind = is_receive & ~known
    probes, probed_done = _matched_probes(calls, requests)
    event = np.concatenate([posted, probes.event, requests.posted.event[blind]])
    done = np.concatenate([calls.op[arrived.event], probed_done, requests.done[blind]])
    latest = np.concatenate([done[: len(done) - blind.sum()], requests.latest[blind]])

    def column(of_arrived: Array, of_probes: Array) -> Array:
        return np.concatenate([of_arrived, of_probes, np.full(blind.sum(), ANY)]).astype(np.int32)

    receives = Receives(
        post=calls.op[event],
        done=done,
        source=column(_peers(calls, arrived), _peers(calls, probes)),
        tag=column(arrived.fields[_TAG], probes.fields[_TAG]),
        comm=column(arrived.fields[_COMM], probes.fields[_COMM]),
        probe=column(np.full(len(arrived), NONE), calls.op[probes.event]),
    )
    order = np.argsort(event, kind="stable")
    # A record that names no sender is of a receive from MPI_PROC_NULL.
    order = order[(receives.source[order] != NONE) | (order >= len(event) - blind.sum())]
    return receives.take(order), latest[order]


def _matched_probes(calls: Otf2Calls, requests: _Requests) -> tuple[Selection, Array]:
    """MPI_Mprobe takes a message as a receive would. Returns those, and the calls that end them."""
    found = calls.records.select("MpiProbe", "MpiMrecv", "MpiImrecvRequest")
    is_probe = found.are("MpiProbe")
    message = np.where(is_probe, found.fields[3], found.fields[0])
    taker = lookup(found.event, next_with_key(calls, found.event, message, is_probe))
    request = requests.of(taker)
    done = np.where(request == NONE, lookup(calls.op, taker), lookup(requests.done, request))
    takes = is_probe & (message != _NO_MESSAGE)
    return found.take(takes), done[takes]


def next_with_key(calls: Otf2Calls, event: Array, key: Array, opens: Array) -> Array:
    """For each row that `opens`, the row that closes it: the next on its rank with its key."""
    group, _ = group_ids(calls.rank[event], key)
    order = np.lexsort((event, calls.records.time[event], group))
    opener, following = closed_pairs(order, opens, group)
    closer = np.full(len(event), NONE)
    closer[opener] = following
    return closer


@dataclass
class _Pending:
    """One thread's open requests, where the trace does not say which a wait completes."""

    done: Array
    latest: Array
    follows_a_wait: Array  # By operation.
    rows: dict[int, int] = field(default_factory=dict)  # By request.
    fresh: list[int] = field(default_factory=list)  # Posted since the last wait or test.
    waits: list[tuple[int, int]] = field(default_factory=list)  # Since the last post.
    last_wait: int = NONE

    def post(self, request: int, row: int) -> None:
        self.settle()
        if request in self.rows:  # Its variable is free again, so it was completed.
            self.latest[self.rows[request]] = self.last_wait
        self.rows[request] = row
        self.fresh.append(row)

    def settle(self) -> None:
        if not self.waits:
            return
        kinds, self.last_wait = [kind for _, kind in self.waits], self.waits[-1][0]
        if _ALL in kinds or kinds.count(_ONE) >= len(self.rows):
            if all(self.follows_a_wait[call] for call, _ in self.waits[1:]):
                self.done[self.fresh] = self.last_wait
            self.latest[list(self.rows.values())] = self.last_wait
            self.rows.clear()
        self.fresh.clear()
        self.waits.clear()


def _follows_a_wait(calls: Otf2Calls) -> Array:
    """By operation, whether it is a wait that comes straight after another."""
    ops, is_wait = calls.ops, calls.named("wait(all|any)?")
    close = (ops.start[1:] - ops.end[:-1] < _NO_WORK_NS) & (np.diff(ops.thread) == 0)
    return np.append(False, is_wait[1:] & is_wait[:-1] & close)


def _infer_completions(calls: Otf2Calls, post: Array, request: Array) -> tuple[Array, Array]:
    """For each request, the call that must have completed it, and the last one that may have.

    The last of several waits in a row stands for them all, until `spread_over_waits`.
    """
    kind = np.select(
        [
            calls.named("waitall"),
            calls.named("wait(any)?"),
            calls.named("test(all|any|some)?|waitsome|cancel|request_free"),
        ],
        [_ALL, _ONE, _POLL],
    )
    waits = np.flatnonzero(kind)
    # Non-blocking collectives leave no record of their requests, but waits are spent on them.
    hidden = np.flatnonzero(calls.named(_STARTS_COLLECTIVE))
    recorded = len(post)
    post, request = np.append(post, hidden), np.append(request, -1 - hidden)
    op = np.concatenate([post, waits])
    done, latest = np.full(len(post), NONE), np.full(len(post), NONE)
    order = np.argsort(op, kind="stable")
    pending: dict[int, _Pending] = {}
    follows = _follows_a_wait(calls)
    value = np.concatenate([request, kind[waits]])
    columns = (order, op[order], calls.ops.thread[op[order]], value[order])
    for row, call, thread, what in zip(*(column.tolist() for column in columns), strict=True):
        own = pending.get(thread) or pending.setdefault(thread, _Pending(done, latest, follows))
        if row < len(post):
            own.post(what, row)
        else:
            own.waits.append((call, what))
    for own in pending.values():
        own.settle()
    return done[:recorded], latest[:recorded]


def spread_over_waits(calls: Otf2Calls, graph: Graph, blind: Array) -> Graph:
    """Of several waits in a row, give each request the first that its partner could have ended.

    Otherwise the waiting in the earlier ones would pass for their own cost.
    """
    ops, sends, receives = graph.ops, graph.sends, graph.receives
    follows, paired = _follows_a_wait(calls), receives.send != NONE

    def earliest(done: Array, partner_posts: Array) -> Array:
        done, rows = done.copy(), np.flatnonzero(done != NONE)
        while len(rows):
            rows = rows[follows[done[rows]] & (ops.end[done[rows] - 1] >= partner_posts[rows])]
            done[rows] -= 1
        return done

    sent = lookup(ops.start[sends.post], np.where(blind, receives.send, NONE), np.inf)
    awaited = np.full(len(sends), np.inf)
    awaited[receives.send[paired]] = ops.start[receives.post[paired]]
    row = np.cumsum(~follows)
    explained = np.isin(row, lookup(row, np.append(sends.done, receives.done)))
    return replace(
        graph,
        ops=replace(ops, kind=np.where(explained & np.roll(follows, -1), OpKind.MPI, ops.kind)),
        sends=replace(sends, done=earliest(sends.done, awaited)),
        receives=replace(receives, done=earliest(receives.done, sent)),
    )
