"""Point-to-point records as sends and receives."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from simspt.formats.otf2.calls import Calls
from simspt.formats.otf2.definitions import Communicator
from simspt.formats.otf2.records import GarbledError, Selection, refuse
from simspt.formats.otf2.requests import infer_completions, next_with_key
from simspt.graph.tables import ANY, NONE, Receives, SendMode, Sends
from simspt.support.arrays import Array, lookup, starts_run

_PEER, _COMM, _TAG, _SIZE, _REQUEST = range(5)
_NO_MESSAGE = -1  # OTF2_UNDEFINED_UINT64, of a probe that leaves the message where it is.
# EZTrace writes MPI_PROC_NULL and MPI_ANY_SOURCE as they are, which is slightly negative.
_NO_RANK = 2**32 - 4


@dataclass(frozen=True)
class Messages:
    sends: Sends
    receives: Receives
    latest: Array  # By receive: the last call that may have completed it, or NONE.
    cancelled: int
    inferred: bool  # Whether the tracer leaves out which calls complete requests.


def by_communicator(
    calls: Calls, event: Array, reference: Array
) -> Iterator[tuple[Communicator, Array]]:
    """Each communicator that is referred to, with the rows that do."""
    order = np.argsort(reference, kind="stable")
    for rows in np.split(order, np.flatnonzero(starts_run(reference[order])))[1:]:
        communicator = calls.archive.definitions.communicators.get(int(reference[rows[0]]))
        if communicator is None:
            raise GarbledError(int(event[rows[0]]), "its communicator is not defined")
        yield communicator, rows


def find_messages(calls: Calls) -> Messages:
    requests = _Requests(calls)
    sends = _sends(calls, requests)
    receives, latest = _receives(calls, requests)
    return Messages(sends, receives, latest, int(requests.cancelled.sum()), requests.inferred)


class _Requests:
    """Non-blocking sends and receives, each with the record and the call that complete it."""

    def __init__(self, calls: Calls) -> None:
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
            guesses = infer_completions(calls, calls.op[self.posted.event], request[opens])
            self.done, self.latest = np.where(self.closing == NONE, guesses, self.done)

    def of(self, event: Array) -> Array:
        """The request that each event posts, or NONE."""
        return _row_of(self.posted.event, event)


def _row_of(events: Array, wanted: Array) -> Array:
    row = np.searchsorted(events, wanted)
    return np.where(lookup(np.append(events, NONE - 1), row) == wanted, row, NONE)


def _peers(calls: Calls, found: Selection) -> Array:
    """The ranks in the whole run that the records name, or NONE for no real rank."""
    peer = np.full(len(found), NONE)
    for communicator, rows in by_communicator(calls, found.event, found.fields[_COMM]):
        own = calls.rank[found.event[rows]]
        peer[rows] = communicator.world_rank(found.fields[_PEER, rows], own)
    named = found.fields[_PEER] < _NO_RANK
    outside = (peer == NONE) | (peer > calls.archive.definitions.threads.rank[-1])
    refuse(named & outside, found.event, "its peer is not in its communicator")
    return np.where(named, peer, NONE)


def _sends(calls: Calls, requests: _Requests) -> Sends:
    found = calls.records.select("MpiSend", "MpiIsend")
    refuse(found.fields[_SIZE].view(np.uint64) >= 2**48, found.event, "its size is absurd")
    post, request, dest = calls.op[found.event], requests.of(found.event), _peers(calls, found)
    done = np.where(request == NONE, post, lookup(requests.done, request))
    freed = lookup(calls.named("mpi_request_free_?"), done, False)
    mode = np.select(
        [calls.named("mpi_i?ssend_?")[post], calls.named("mpi_i?bsend_?")[post]],
        [SendMode.SYNCHRONOUS, SendMode.BUFFERED],
    )
    comm, tag = found.fields[[_COMM, _TAG]].astype(np.int32)
    sends = Sends(post, np.where(freed, NONE, done), dest, found.fields[_SIZE], tag, comm, mode)
    return sends.take((dest != NONE) & ~lookup(requests.cancelled, request, False))


def _receives(calls: Calls, requests: _Requests) -> tuple[Receives, Array]:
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


def _matched_probes(calls: Calls, requests: _Requests) -> tuple[Selection, Array]:
    """MPI_Mprobe takes a message as a receive would. Returns those, and the calls that end them."""
    found = calls.records.select("MpiProbe", "MpiMrecv", "MpiImrecvRequest")
    is_probe = found.are("MpiProbe")
    message = np.where(is_probe, found.fields[3], found.fields[0])
    taker = lookup(found.event, next_with_key(calls, found.event, message, is_probe))
    request = requests.of(taker)
    done = np.where(request == NONE, lookup(calls.op, taker), lookup(requests.done, request))
    takes = is_probe & (message != _NO_MESSAGE)
    return found.take(takes), done[takes]
