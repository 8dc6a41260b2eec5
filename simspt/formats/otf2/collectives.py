"""Collective records as members, with the sizes that the graph expects."""

from dataclasses import replace

import numpy as np

from simspt.formats.otf2.archive import Selection, refuse
from simspt.formats.otf2.calls import Otf2Calls
from simspt.formats.otf2.definitions import find
from simspt.formats.otf2.messages import by_communicator, next_with_key
from simspt.graph.calls import ROOTED, TO_ROOT
from simspt.graph.draft import number_collectives, of_mixed_kinds, whole_collectives
from simspt.graph.tables import CollectiveKind as Kind
from simspt.graph.tables import Members, OpKind
from simspt.support.arrays import NONE, Array, group_ids, lookup

_OPERATION, _COMM, _ROOT, _SENT, _RECEIVED, _REQUEST = range(6)
_EXSCAN = 15
_SUMMED_BY_EZTRACE = (7, 9, 10, 13)  # Allgatherv, Alltoallv, Alltoallw and Reduce_scatter.
# By OTF2_CollectiveOp. Freeing a handle waits for nobody.
_KINDS = np.array(
    [
        Kind.BARRIER, Kind.BCAST, Kind.GATHER, Kind.GATHER, Kind.SCATTER, Kind.SCATTER,
        Kind.ALLGATHER, Kind.ALLGATHER, Kind.ALLTOALL, Kind.ALLTOALL, Kind.ALLTOALL,
        Kind.ALLREDUCE, Kind.REDUCE, Kind.REDUCE_SCATTER, Kind.SCAN, Kind.SCAN,
        Kind.REDUCE_SCATTER, Kind.BARRIER, NONE, Kind.BARRIER, NONE, Kind.BARRIER, NONE,
    ]
)  # fmt: skip


def find_collectives(calls: Otf2Calls) -> tuple[Members, Array]:
    """The whole collectives, and the calls of those that lack members or join two groups."""
    found, post = _completed(calls)
    refuse(found.fields[_OPERATION] >= len(_KINDS), found.event, "its operation is unknown")
    # `assemble` makes barriers of the first and last calls, whichever tracer wrote them.
    startup = np.isin(calls.ops.kind[post], (OpKind.INIT, OpKind.FINALIZE))
    wanted = (_KINDS[found.fields[_OPERATION]] != NONE) & ~startup
    found, post = found.take(wanted), post[wanted]
    kind, own = _KINDS[found.fields[_OPERATION]], calls.rank[found.event]
    inside, ranks, is_root = _places(calls, found.event, found.fields[_COMM], found.fields[_ROOT])
    comm, _ = group_ids(found.fields[_COMM], np.where(ranks == 1, own, NONE))
    definitions = calls.archive.definitions
    members = Members(
        collective=number_collectives(definitions.threads, calls.ops, post, comm, inside),
        kind=kind,
        post=post,
        done=calls.op[found.event],
        size=_sizes(found, kind, np.maximum(ranks, 1), definitions.from_eztrace),
        is_root=is_root & np.isin(kind, ROOTED),
    )
    whole, partial = whole_collectives(members, inside, ranks)
    differs = of_mixed_kinds(members) & ~partial
    refuse(differs, found.event, "the other ranks are in another kind of collective")
    return _with_root_sizes(whole), members.done[partial]


def barriers_on(
    calls: Otf2Calls, event: Array, comm: Array, handle: Array, post: Array, done: Array
) -> Members:
    """The whole barriers that records make on some `handle` that belongs to their communicator."""
    inside, ranks, _ = _places(calls, event, comm, np.zeros_like(comm))
    channel, _ = group_ids(comm, handle, np.where(ranks == 1, calls.rank[event], NONE))
    number = number_collectives(calls.archive.definitions.threads, calls.ops, post, channel, inside)
    return whole_collectives(Members(number, np.array(Kind.BARRIER), post, done), inside, ranks)[0]


def _completed(calls: Otf2Calls) -> tuple[Selection, Array]:
    """The records that end collectives, and the call that began each."""
    found = calls.archive.select("MpiCollectiveEnd", "NonBlockingCollectiveComplete")
    began = found.event.copy()
    pairs = calls.archive.select("NonBlockingCollectiveRequest", "NonBlockingCollectiveComplete")
    opens = pairs.are("NonBlockingCollectiveRequest")
    request = np.where(opens, pairs.fields[0], pairs.fields[_REQUEST])
    ended = lookup(pairs.event, next_with_key(calls, pairs.event, request, opens))
    began[np.searchsorted(found.event, ended[ended != NONE])] = pairs.event[ended != NONE]
    order = np.argsort(began, kind="stable")
    return found.take(order), calls.op[began[order]]


def _places(calls: Otf2Calls, event: Array, comm: Array, root: Array) -> tuple[Array, Array, Array]:
    """Each caller's place in its communicator, its size (0 for two groups), and who is root."""
    inside, ranks = np.zeros((2, len(event)), np.int64)
    is_root = np.zeros(len(event), bool)
    for communicator, rows in by_communicator(calls, event, comm):
        own = calls.rank[event[rows]]
        if communicator.remote is None:
            inside[rows] = find(communicator.members, own) if len(communicator.members) else 0
            ranks[rows] = max(len(communicator.members), 1)
            is_root[rows] = communicator.world_rank(root[rows], own) == own
    refuse((inside == NONE) & (ranks > 0), event, "its rank is not in its communicator")
    return inside, ranks, is_root


def _sizes(found: Selection, kind: Array, ranks: Array, from_eztrace: bool) -> Array:
    """Score-P counts the bytes to and from every member, and EZTrace mostly those for one."""
    sent, received = found.fields[_SENT], found.fields[_RECEIVED]
    refuse((sent | received).view(np.uint64) >= 2**48, found.event, "its size is absurd")
    inward = np.isin(kind, TO_ROOT)
    total = np.where(inward, sent, np.where(received > 0, received, sent))
    if from_eztrace:
        summed = np.isin(found.fields[_OPERATION], _SUMMED_BY_EZTRACE)
        return np.select([kind == Kind.BARRIER, summed], [0, -(-total // ranks)], total)
    # With MPI_IN_PLACE a rank leaves itself out of the count.
    others = np.maximum(ranks - 1, 1)
    in_place = (kind == Kind.ALLREDUCE) & (total % (4 * ranks) != 0) & (total % (4 * others) == 0)
    in_place |= (kind == Kind.ALLREDUCE) & (total % ranks != 0)
    scan_parts = np.where(found.fields[_OPERATION] == _EXSCAN, others, ranks + 1)
    return np.select(
        [kind == Kind.BARRIER, np.isin(kind, ROOTED), kind == Kind.SCAN, in_place],
        [0, total, (sent + received) // scan_parts, total // others],
        -(-total // ranks),
    )


def _with_root_sizes(members: Members) -> Members:
    """A root's own counts depend on the tracer and on MPI_IN_PLACE, so take the others' mean."""
    others = np.bincount(members.collective, ~members.is_root)[members.collective]
    total = np.bincount(members.collective, members.size * ~members.is_root)[members.collective]
    mean = np.ceil(total / np.maximum(others, 1))
    return replace(members, size=np.where(members.is_root & (others > 0), mean, members.size))
