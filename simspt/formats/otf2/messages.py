"""Point-to-point records as sends and receives, each with the call that completes it."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

import numpy as np

from simspt.formats.otf2.archive import GarbledError, Selection, refuse
from simspt.formats.otf2.calls import Otf2Calls
from simspt.formats.otf2.definitions import Communicator, find
from simspt.graph.draft import closed_pairs
from simspt.graph.graph import Graph
from simspt.graph.tables import ANY, OpKind, Receives, Sends
from simspt.support.arrays import NONE, Array, group_ids, lookup, starts_run

_PEER, _COMM, _TAG, _SIZE, _REQUEST = range(5)
_NO_MESSAGE = -1  # OTF2_UNDEFINED_UINT64, of a probe that leaves the message where it is.
# EZTrace writes MPI_PROC_NULL and MPI_ANY_SOURCE as they are, which is slightly negative.
_NO_RANK = 2**32 - 4
_POSTS = ("MpiIsend", "MpiIrecvRequest", "MpiImrecvRequest")
_COMPLETIONS = ("MpiIsendComplete", "MpiIrecv", "MpiImrecv", "MpiRequestCancelled")

_POLL, _ONE, _ALL = 1, 2, 3
_POLLS = "test(all|any|some)?|waitsome|cancel|request_free"
_NO_WORK_NS = 20e3  # Waits with less between them act as one.
_STARTS_COLLECTIVE = "mpi_i(all|barrier|bcast|exscan|gather|neighbor|reduce|sca).*"
_Step = tuple[int, int, int]  # A row, its call, and the request posted or the kind of wait.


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


class Requests:
    """Non-blocking sends and receives, each with the record and the call that complete it."""

    def __init__(self, calls: Otf2Calls) -> None:
        found = calls.archive.select(*_POSTS, *_COMPLETIONS)
        opens = found.are(*_POSTS)
        request = np.where(found.are("MpiImrecvRequest"), found.fields[1], found.fields[0])
        request = np.where(found.are("MpiIsend", "MpiIrecv"), found.fields[_REQUEST], request)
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


def find_sends(calls: Otf2Calls, requests: Requests) -> Sends:
    found = calls.archive.select("MpiSend", "MpiIsend")
    refuse(found.fields[_SIZE].view(np.uint64) >= 2**48, found.event, "its size is absurd")
    post, dest = calls.op[found.event], _peers(calls, found)
    request = find(requests.posted.event, found.event)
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


def find_receives(calls: Otf2Calls, requests: Requests) -> tuple[Receives, Array]:
    """In the order of posting and matching, and the last call that may have completed each."""
    arrived = calls.archive.select("MpiRecv", "MpiIrecv")
    is_receive = requests.posted.are("MpiIrecvRequest") & ~requests.cancelled
    arrival = find(arrived.event, requests.closing)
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


def _matched_probes(calls: Otf2Calls, requests: Requests) -> tuple[Selection, Array]:
    """MPI_Mprobe takes a message as a receive would. Returns those, and the calls that end them."""
    found = calls.archive.select("MpiProbe", "MpiMrecv", "MpiImrecvRequest")
    is_probe = found.are("MpiProbe")
    message = np.where(is_probe, found.fields[3], found.fields[0])
    taker = lookup(found.event, next_with_key(calls, found.event, message, is_probe))
    request = find(requests.posted.event, taker)
    done = np.where(request == NONE, lookup(calls.op, taker), lookup(requests.done, request))
    takes = is_probe & (message != _NO_MESSAGE)
    return found.take(takes), done[takes]


def next_with_key(calls: Otf2Calls, event: Array, key: Array, opens: Array) -> Array:
    """For each row that `opens`, the row that closes it: the next on its rank with its key."""
    group, _ = group_ids(calls.rank[event], key)
    order = np.lexsort((event, calls.archive.time[event], group))
    opener, following = closed_pairs(order, opens, group)
    closer = np.full(len(event), NONE)
    closer[opener] = following
    return closer


def _follows_a_wait(calls: Otf2Calls) -> Array:
    """By operation, whether it is a wait that comes straight after another."""
    ops, is_wait = calls.ops, calls.named("wait(all|any)?")
    close = (ops.start[1:] - ops.end[:-1] < _NO_WORK_NS) & (np.diff(ops.thread) == 0)
    return np.append(False, is_wait[1:] & is_wait[:-1] & close)


def _infer_completions(calls: Otf2Calls, post: Array, request: Array) -> tuple[Array, Array]:
    """For each request, the call that must have completed it, and the last one that may have.

    The last of several waits in a row stands for them all, until `spread_over_waits`.
    """
    fits = [calls.named(names) for names in ("waitall", "wait(any)?", _POLLS)]
    kind = np.select(fits, [_ALL, _ONE, _POLL])
    waits = np.flatnonzero(kind)
    # Non-blocking collectives leave no record of their requests, but waits are spent on them.
    hidden = np.flatnonzero(calls.named(_STARTS_COLLECTIVE))
    recorded = len(post)
    post, request = np.append(post, hidden), np.append(request, -1 - hidden)
    op, value = np.concatenate([post, waits]), np.concatenate([request, kind[waits]])
    done, latest = np.full((2, len(post)), NONE)
    thread, follows = calls.ops.thread[op], _follows_a_wait(calls)
    order = np.lexsort((op, thread))
    for own in np.split(order, np.flatnonzero(starts_run(thread[order])))[1:]:
        steps = zip(own.tolist(), op[own].tolist(), value[own].tolist(), strict=True)
        _settle_requests(steps, follows, done, latest)
    return done[:recorded], latest[:recorded]


def _settle_requests(steps: Iterator[_Step], follows: Array, done: Array, latest: Array) -> None:
    """Fill in `done` and `latest` for one thread, where runs of posts and of waits alternate."""
    pending: dict[int, int] = {}  # The row of each open request.
    fresh, last_wait = [], NONE
    for are_posts, run in groupby(steps, key=lambda step: step[0] < len(done)):
        rows, ops, values = zip(*run, strict=True)
        if are_posts:
            fresh = list(rows)
            for row, request in zip(rows, values, strict=True):
                if request in pending:  # Its variable is free again, so it was completed.
                    latest[pending[request]] = last_wait
                pending[request] = row
            continue
        last_wait = ops[-1]
        if _ALL in values or values.count(_ONE) >= len(pending):
            if all(follows[call] for call in ops[1:]):
                done[fresh] = last_wait
            latest[list(pending.values())] = last_wait
            pending.clear()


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
