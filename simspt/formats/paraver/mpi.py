"""The calls that post and complete each message and collective, which only times betray.

A cut may have removed some of a collective's calls.
"""

from itertools import pairwise

import numpy as np

from simspt.formats.paraver import vocabulary as words
from simspt.formats.paraver.calls import ParaverCalls, in_order
from simspt.formats.paraver.records import Communications, Records
from simspt.formats.paraver.vocabulary import Type
from simspt.graph.calls import FROM_ROOT, TO_ROOT
from simspt.graph.draft import Pairs, any_in, of_mixed_kinds, probes_before, whole_collectives
from simspt.graph.tables import CollectiveKind as Kind
from simspt.graph.tables import Members, OpKind, Receives, Sends
from simspt.support.arrays import NONE, Array, group_ids, offsets, position_in_group, starts_run

_NONBLOCKING_SEND = r"i[bsr]?send|isendrecv(_replace)?|start(all)?"

_UNNAMED = -1  # The communicator of calls that name none: taken to hold every rank.
_MAKERS = -2  # Likewise, but numbered apart, for the calls that make communicators.
_SHIFTS_TRIED = 3


def find_ends(calls: ParaverCalls, links: Communications) -> Pairs:
    """By message, the operations in which it was sent and received, or NONE."""
    sender = _call_at(calls, words.SENDS, links.thread, links.sent, latest=True)
    return sender, _call_at(calls, words.COMPLETES, links.receiver, links.received, latest=False)


def _call_at(calls: ParaverCalls, role: str, thread: Array, time: Array, *, latest: bool) -> Array:
    """Calls that touch share a moment, so one that can play the `role` is preferred."""
    op = calls.around(calls.named(role), thread, time, latest=latest)
    if len(lost := np.flatnonzero(op == NONE)):
        any_call = ~np.isin(calls.ops.kind, (OpKind.COMPUTE, OpKind.ENTER))
        op[lost] = calls.around(any_call, thread[lost], time[lost], latest=latest)
    return op


def message_tables(
    calls: ParaverCalls, links: Communications, sender: Array, receiver: Array
) -> tuple[Sends, Receives]:
    """Nonblocking sends are left without a completion."""
    order = np.argsort(sender, kind="stable")
    links, sender, done = links.take(order), sender[order], receiver[order]
    send_done = np.where(calls.named(_NONBLOCKING_SEND)[sender], NONE, sender)
    sends = Sends(
        post=sender,
        done=send_done,
        dest=calls.rank[done],
        size=links.size,
        tag=links.tag,
        mode=calls.send_modes(sender),
    )
    post = calls.around(calls.named(words.POSTS), links.receiver, links.posted, latest=False)
    post = np.where(calls.named(words.WAITS)[done] & (post != NONE) & (post < done), post, done)
    communicating = np.flatnonzero(calls.ops.kind == OpKind.MPI)
    probe = probes_before(calls.ops, communicating, calls.named("m?probe"), post, links.sent)
    receives = Receives(
        post=post,
        done=done,
        source=calls.rank[sender],
        tag=links.tag,
        probe=probe,
        send=np.arange(len(sends)),
    )
    return sends, receives.take(np.argsort(post, kind="stable"))


def likely_waits(calls: ParaverCalls, posts: Array, receiving: Array) -> Array:
    """The wait that most likely completed each request, which the trace does not record.

    Requests posted with no wait between them form a batch. The waits before the next batch that
    completed no receive are theirs: one each, or the first if it takes many. Without such a wait,
    the next that takes many requests or completed no receive is taken.
    """
    requests, of_post = np.unique(posts, return_inverse=True)
    is_wait, takes_many = calls.named("wait(all|any|some)?"), calls.named("waitall")
    is_spare = is_wait.copy()
    is_spare[receiving] = False
    spare, able = np.flatnonzero(is_spare), np.flatnonzero(is_spare | takes_many)
    opens_batch = starts_run(np.cumsum(is_wait)[requests])
    opens_batch |= starts_run(calls.ops.thread[requests])
    batch = np.cumsum(opens_batch) - 1
    next_batch = np.append(requests[opens_batch][1:], len(calls.ops))[batch]
    first, stop = np.searchsorted(spare, requests), np.searchsorted(spare, next_batch)
    spare, able = np.append(spare, NONE), np.append(able, NONE)
    turn = np.where(takes_many[spare[first]], 0, position_in_group(batch))
    own = spare[np.minimum(first + turn, stop - 1)]
    wait = np.where(first < stop, own, able[np.searchsorted(able[:-1], requests)])
    same_thread = calls.ops.thread[wait] == calls.ops.thread[requests]
    return np.asarray(np.where(same_thread, wait, NONE)[of_post])


def find_collectives(calls: ParaverCalls, records: Records) -> tuple[Members, Array]:
    """The members of whole collectives, and the calls that belong to none.

    Nonblocking ones are left without a completion.
    """
    kinds = [words.collective_kind(r.name) if r.kind == OpKind.MPI else None for r in calls.regions]
    kind_of = calls.where([NONE if kind is None else kind for kind in kinds], NONE)
    is_member = kind_of != NONE
    op = np.flatnonzero(is_member)
    op = op[in_order(calls.rank[op], calls.ops.start[op])]

    def detail(kind: Type, missing: int = 0) -> Array:
        return np.asarray(calls.detail(records.events, kind, is_member, missing)[op])

    comm = detail(Type.COMMUNICATOR, _UNNAMED)
    comm[calls.named(words.MAKES_COMMUNICATOR)[op]] = _MAKERS
    collective, ranks, place = _number(calls, records, op, comm, kind_of[op])
    sent, received = np.maximum(detail(Type.SENT), 0), np.maximum(detail(Type.RECEIVED), 0)
    size = _sizes(kind_of[op], calls.named(".*[vw]")[op], sent, received, ranks)
    done = np.where(calls.named("i.*")[op], NONE, op)
    is_root = _roots(collective, kind_of[op], detail(Type.IS_ROOT), sent, received)
    members = Members(
        collective=collective, kind=kind_of[op], post=op, done=done, size=size, is_root=is_root
    )
    is_mixed = any_in(collective, of_mixed_kinds(members))
    whole, partial = whole_collectives(members, place, np.where(is_mixed, 0, ranks))
    return whole, op[partial]


def _number(
    calls: ParaverCalls, records: Records, op: Array, comm: Array, kind: Array
) -> tuple[Array, Array, Array]:
    """By call: its collective, how many ranks that should have, and the caller's place in it."""
    participant, first = group_ids(comm, calls.rank[op])
    group, _ = group_ids(comm[first])
    turn = position_in_group(participant)
    ranks = np.where(comm[first] < 0, calls.threads.rank[-1] + 1, np.bincount(group)[group])
    order = np.argsort(participant, kind="stable")
    rows_of = np.split(order, offsets(participant, len(first))[1:-1])
    place, end = calls.rank[op[first]], calls.ops.end[op]
    is_cut = not calls.named("init(_thread)?").any()
    begins_inside = calls.of(words.GROUP_COMMUNICATION, words.SYNCHRONISATION).any()
    bounds = offsets(group, int(group.max(initial=-1)) + 1)
    for low, high in pairwise(bounds):
        number, rows = int(comm[first[low]]), rows_of[low:high]
        listed = {rank: n for n, rank in enumerate(records.communicators.get(number, []))}
        if all(rank in listed for rank in place[low:high].tolist()):
            place[low:high] = [listed[rank] for rank in place[low:high].tolist()]
        if all(np.array_equal(kind[own], kind[rows[0]]) for own in rows):
            if not (is_cut and begins_inside):
                continue
        elif number == _MAKERS or (not is_cut and number == _UNNAMED):
            ranks[low:high] = 0  # They cannot all be on one communicator.
            continue
        if is_cut:
            longest = max(rows, key=len)
            for own in rows:
                turn[own] += _shift(end[own], kind[own], end[longest], kind[longest])
    return group_ids(comm, turn)[0], ranks[participant], place[participant]


def _shift(end: Array, kind: Array, model_end: Array, model_kind: Array) -> int:
    """How many of the model rank's collectives come before this rank's first."""

    def misfit(shift: int) -> tuple[bool, float]:
        own = np.arange(max(-shift, 0), min(len(end), len(model_end) - shift))
        if not len(own):
            return True, np.inf
        clash = bool((kind[own] != model_kind[own + shift]).any())
        return clash, float(np.median(abs(end[own] - model_end[own + shift])))

    guess = int(np.searchsorted(model_end, end[0]) - np.searchsorted(end, model_end[0]))
    return min([0, *range(guess - _SHIFTS_TRIED, guess + _SHIFTS_TRIED + 1)], key=misfit)


def _sizes(kind: Array, is_vector: Array, sent: Array, received: Array, ranks: Array) -> Array:
    """Extrae gives a block where all blocks are equal, and otherwise their sum."""
    ranks = np.maximum(ranks, 1)
    summed = (kind == Kind.REDUCE_SCATTER) | (kind == Kind.ALLTOALL) & is_vector
    gathers = np.isin(kind, (Kind.GATHER, Kind.ALLGATHER, Kind.ALLTOALL))
    return np.select(
        [summed, gathers, kind == Kind.SCATTER],
        [
            sent // ranks,
            np.where(sent > 0, sent, received // ranks),  # Nothing is sent under MPI_IN_PLACE.
            np.where(received > 0, received, sent // ranks),
        ],
        np.maximum(sent, received),
    )


def _roots(collective: Array, kind: Array, flag: Array, sent: Array, received: Array) -> Array:
    """The flagged member or, in old traces, the one that sends or receives the most."""
    spreads = np.isin(kind, FROM_ROOT)
    rooted = np.flatnonzero(spreads | np.isin(kind, TO_ROOT))
    keys = (-np.where(spreads, sent, received), flag == 0, collective)
    order = rooted[np.lexsort([key[rooted] for key in keys])]
    is_root = np.zeros(len(kind), bool)
    is_root[order[starts_run(collective[order])]] = True
    return is_root
