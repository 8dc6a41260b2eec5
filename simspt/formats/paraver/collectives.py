"""Joining the ranks' collective calls, even where a cut has removed some of them."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from simspt.formats.paraver import vocabulary as words
from simspt.formats.paraver.calls import Calls
from simspt.formats.paraver.clock import in_order
from simspt.formats.paraver.records import Records
from simspt.formats.paraver.vocabulary import Type
from simspt.graph.calls import FROM_ROOT, TO_ROOT
from simspt.graph.tables import NONE, CollectiveKind, Members
from simspt.support.arrays import Array, group_ids, offsets, position_in_group, starts_run

_UNNAMED = -1  # The communicator of calls that name none: taken to hold every rank.
_MAKERS = -2  # Likewise, but numbered apart, for the calls that make communicators.
_SHIFTS_TRIED = 3


def find_collectives(calls: Calls, records: Records) -> tuple[Members, Array]:
    """The members of whole collectives, and the calls that belong to none.

    Nonblocking ones are left without a completion.
    """
    kinds = [
        words.collective_kind(r.name) if r.kind == words.SEND.kind else None for r in calls.regions
    ]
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
    members = Members(collective, kind_of[op], op, done, size, is_root)
    odd_one_out = members.kind != members.kind[group_ids(collective)[1]][collective]
    whole = (np.bincount(collective)[collective] == ranks) & ~any_in(collective, odd_one_out)
    order = np.lexsort((place, collective))
    return renumbered(members.take(order[whole[order]])), op[~whole]


def any_in(group: Array, flag: Array) -> Array:
    """True for every row of a group in which some row is flagged."""
    return np.asarray((np.bincount(group, flag) > 0)[group])


def renumbered(members: Members) -> Members:
    return replace(members, collective=np.cumsum(starts_run(members.collective)) - 1)


def _number(
    calls: Calls, records: Records, op: Array, comm: Array, kind: Array
) -> tuple[Array, Array, Array]:
    """By call: its collective, how many ranks that should have, and the caller's place in it."""
    participant, first = group_ids(comm, calls.rank[op])
    group, _ = group_ids(comm[first])
    turn = position_in_group(participant)
    ranks = np.where(comm[first] < 0, calls.threads.rank[-1] + 1, np.bincount(group)[group])
    rows_of = np.split(
        np.argsort(participant, kind="stable"), offsets(participant, len(first))[1:-1]
    )
    place = calls.rank[op[first]].copy()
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
                turn[own] += _shift(
                    calls.ops.end[op[own]], kind[own], calls.ops.end[op[longest]], kind[longest]
                )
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
    summed = (kind == CollectiveKind.REDUCE_SCATTER) | (kind == CollectiveKind.ALLTOALL) & is_vector
    gathers = np.isin(
        kind, (CollectiveKind.GATHER, CollectiveKind.ALLGATHER, CollectiveKind.ALLTOALL)
    )
    return np.select(
        [summed, gathers, kind == CollectiveKind.SCATTER],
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
