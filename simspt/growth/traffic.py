"""Who moves data to whom in a run, whether by message, one-sided call or sparse all-to-all."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np

from simspt.graph.columns import Table, column
from simspt.graph.graph import Graph
from simspt.graph.tables import ANY, CollectiveKind
from simspt.support.arrays import NONE, Array, among, group_ids, starts_run

_SPARSE = 0.5  # An all-to-all with fewer of its blocks filled is an exchange among neighbours.


class Carrier(IntEnum):
    """The table that a row comes from."""

    SEND = 0
    RECEIVE = 1
    ACCESS = 2
    BLOCK = 3  # Of `member_sizes`.
    MEMBER = 4


@dataclass(frozen=True, eq=False)
class RunTraffic(Table):
    """An access to a file goes to its own rank."""

    carrier: Array = column(Carrier)
    row: Array = column(np.int32)
    post: Array = column(np.int32)
    site: Array = column(np.int32)
    tag: Array = column(np.int32)
    source: Array = column(np.int32)
    dest: Array = column(np.int32)
    size: Array = column(np.int64)

    @classmethod
    def of(cls, graph: Graph) -> Self:
        sends, accesses, blocks = graph.sends, graph.accesses, graph.member_sizes
        target = np.where(accesses.target == NONE, graph.op_rank[accesses.post], accesses.target)
        return cls.concatenate(
            [
                cls(
                    carrier=np.array(carrier),
                    row=np.arange(len(post)),
                    post=post,
                    site=graph.ops.site[post],
                    tag=sends.tag if carrier is Carrier.SEND else np.array(0),
                    source=graph.op_rank[post],
                    dest=dest,
                    size=size,
                ).take(kept)
                for carrier, post, dest, size, kept in (
                    (Carrier.SEND, sends.post, sends.dest, sends.size, _is_received(graph)),
                    (Carrier.ACCESS, accesses.post, target, accesses.size, target >= 0),
                    (
                        Carrier.BLOCK,
                        graph.members.post[blocks.member],
                        blocks.dest,
                        blocks.size,
                        _is_sparse(graph),
                    ),
                )
            ]
        )


def _is_received(graph: Graph) -> Array:
    return among(len(graph.sends), graph.receives.send)


def _is_sparse(graph: Graph) -> Array:
    """By row of `member_sizes`, judged by all the calls at its site."""
    members, blocks = graph.members, graph.member_sizes
    site, sites = graph.ops.site[members.post] + 1, len(graph.sites) + 1
    others = np.bincount(members.collective)[members.collective] - 1
    filled = np.where(blocks.dest == ANY, others[blocks.member], 1)
    share = np.bincount(site[blocks.member], filled, sites) / np.bincount(site, others, sites).clip(
        1
    )
    is_alltoall = members.kind[blocks.member] == CollectiveKind.ALLTOALL
    return np.asarray(is_alltoall & (blocks.dest != ANY) & (share[site[blocks.member]] < _SPARSE))


class RankPairs(NamedTuple):
    """Distinct pairs of different ranks, with what went from one to the other."""

    source: Array
    dest: Array
    messages: Array
    size: Array

    @classmethod
    def of(cls, traffic: RunTraffic) -> Self:
        traffic = traffic.take(traffic.source != traffic.dest)
        pair, first = group_ids(traffic.source, traffic.dest)
        sums = np.bincount(pair), np.bincount(pair, traffic.size)
        return cls(traffic.source[first], traffic.dest[first], *sums)


def function_of_sites(graph: Graph) -> Array:
    """A number for the MPI function that each calls."""
    return np.unique([site.call or "" for site in graph.sites], return_inverse=True)[1]


def find_teams(graph: Graph) -> tuple[Array, list[Array]]:
    """By member, a number for its set of ranks, or NONE among threads. And those sets."""
    members, rank = graph.members, graph.op_rank[graph.members.post]
    if not len(members):
        return np.zeros(0, int), []
    first = np.flatnonzero(starts_run(members.collective))
    size = np.diff(first, append=len(members))
    digest = np.add.reduceat(
        np.random.default_rng(0).integers(2**63, size=graph.ranks)[rank], first
    )
    between = np.flatnonzero(members.kind[first] != CollectiveKind.THREAD_BARRIER)
    team = np.full(len(first), NONE)
    team[between], examples = group_ids(digest[between])
    teams = [np.sort(rank[first[each] :][: size[each]]) for each in between[examples]]
    return team[members.collective], teams
