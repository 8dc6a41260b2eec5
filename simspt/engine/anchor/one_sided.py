"""The transfers that one-sided calls stand for, by the meaning of the calls."""

from dataclasses import dataclass, replace

import numpy as np

from simspt.graph.calls import Trait, sites_that
from simspt.graph.columns import Table, column
from simspt.graph.graph import Graph
from simspt.graph.tables import Accesses, AccessKind
from simspt.machine.fabric import Fabric
from simspt.machine.machine import Machine
from simspt.machine.parameters import ONE_SIDED
from simspt.support.arrays import (
    NONE,
    Array,
    among,
    distinct,
    group_ids,
    lookup,
    offsets,
    ranges,
    starts_run,
)

_PACKET_BYTES, _HEADER_BYTES = 8192, 32  # Libraries send small puts together.
_MOST_IDLE_FLUSHES = 2_000_000


@dataclass(frozen=True, eq=False)
class RemoteAccesses(Table):
    """Each moves its data one way, and an empty message the other: a request, or else a reply."""

    post: Array = column(np.int32)
    done: Array = column(np.int32)  # The origin's call that waits for it, or NONE.
    exposed: Array = column(np.int32)  # The target's call that does, such as a fence, or NONE.
    origin: Array = column(np.int32)
    target: Array = column(np.int32)
    size: Array = column(np.int64)
    handle: Array = column(np.int32)
    fetches: Array = column(np.bool_)  # The data comes from the target.
    is_idle: Array = column(np.bool_)  # A flush of nothing, which is sent only if `by_target`.
    by_target: Array = column(np.bool_, False)  # It needs an MPI call of its target.
    # As measured: that call, the legs of the data without and with queueing, and the other times.
    served_in: Array = column(np.int32, NONE)
    head: Array = column(np.float64, 0.0)
    out: Array = column(np.float64, 0.0)
    into: Array = column(np.float64, 0.0)
    crossing: Array = column(np.float64, 0.0)
    landing: Array = column(np.float64, 0.0)
    empty_message: Array = column(np.float64, 0.0)
    rounds: Array = column(np.int32, 0)  # Earlier calls of the target that it needed too,
    pause: Array = column(np.float64, 0.0)  # and how long after each it asked again.

    @property
    def data_ends(self) -> tuple[Array, Array]:
        """The rank that the data leaves, and the one that it reaches."""
        ends = self.origin, self.target
        return np.where(self.fetches, *ends[::-1]), np.where(self.fetches, *ends)

    @property
    def leaves_in(self) -> Array:
        """Without help from the hardware, nothing moves before the call that completes it."""
        return np.where(self.by_target, self.done, self.post)

    def stated_by(self, fabric: Fabric) -> tuple[Array, Array]:
        """Whether the machine says that each needs its target, and whether it denies that."""
        way = fabric.one_sided(self.origin, self.target)
        needs = way >= np.where(self.is_idle, *map(ONE_SIDED.index, ("every-flush", "by-target")))
        return needs & (self.done != NONE), ~needs & (way != NONE)


def remote_accesses(graph: Graph, machine: Machine) -> RemoteAccesses:
    rows = graph.accesses.take(graph.accesses.target != NONE)
    if not len(rows):
        return RemoteAccesses.empty()
    rows = rows.take(np.argsort(rows.post, kind="stable"))
    asked = Accesses.concatenate([_in_two_stages(graph, rows), _locks(graph, rows)])
    asked = _packed(graph, asked.take(asked.target != graph.op_rank[asked.post]))
    rows = Accesses.concatenate([asked, _idle_flushes(graph, rows, asked)])
    origin, fabric = graph.op_rank[rows.post], Fabric(machine, graph.ranks)
    fetches = _fetches(graph, rows)
    is_buffered = _calls_that(Trait.COMPLETES_LOCALLY, graph, rows.done) & ~fetches
    is_buffered &= rows.size <= fabric.eager_limit(origin, rows.target)
    found = RemoteAccesses(
        post=rows.post,
        done=np.where(is_buffered, NONE, rows.done),
        exposed=_ends_of_exposure(graph, rows),
        origin=origin,
        target=rows.target,
        size=rows.size,
        handle=rows.handle,
        fetches=fetches,
        is_idle=np.arange(len(rows)) >= len(asked),
    )
    return replace(found, by_target=found.stated_by(fabric)[0])


def _calls_that(trait: Trait, graph: Graph, op: Array) -> Array:
    return lookup(sites_that(trait, graph.sites), lookup(graph.ops.site, op), False)


def _next_on_thread(graph: Graph, candidates: Array, op: Array) -> Array:
    """For each operation, the place of the next among the sorted `candidates`, or NONE."""
    place, thread = np.searchsorted(candidates, op, side="right"), graph.ops.thread
    return np.where(np.append(thread[candidates], NONE)[place] == thread[op], place, NONE)


def _locks(graph: Graph, rows: Accesses) -> Accesses:
    """A lock asks the target of the access that follows it."""
    locks = np.flatnonzero(_calls_that(Trait.LOCKS_WINDOW, graph, np.arange(len(graph.ops))))
    locks = distinct(locks[~among(len(graph.ops), rows.post)[locks]])
    following = _next_on_thread(graph, rows.post, locks)
    locks, rows = locks[following != NONE], rows.take(following[following != NONE])
    return Accesses(locks, locks, np.array(AccessKind.GET), 0 * locks, rows.target, rows.handle)


def _in_two_stages(graph: Graph, rows: Accesses) -> Accesses:
    """A put may first be completed at its origin. An empty one then stands for the later flush."""
    ops = np.arange(len(graph.ops))
    local, flushes = (
        np.flatnonzero(_calls_that(trait, graph, ops))
        for trait in (Trait.FLUSHES_LOCALLY, Trait.FLUSHES)
    )
    is_flushed = _calls_that(Trait.FLUSHES, graph, rows.done)
    early = lookup(local, _next_on_thread(graph, local, rows.post))
    is_put = ~_fetches(graph, rows)
    is_early = is_put & is_flushed & (early != NONE) & (early < rows.done)
    flush = np.where(
        is_flushed, rows.done, lookup(flushes, _next_on_thread(graph, flushes, rows.done))
    )
    is_request = is_put & _calls_that(Trait.COMPLETES_LOCALLY, graph, rows.done)
    later = np.flatnonzero((is_early | is_request) & (flush != NONE))
    later = later[group_ids(flush[later], rows.target[later])[1]]
    empty = replace(rows.take(later), post=flush[later], done=flush[later], size=np.array(0))
    return Accesses.concatenate([replace(rows, done=np.where(is_early, early, rows.done)), empty])


def _fetches(graph: Graph, rows: Accesses) -> Array:
    return np.asarray((rows.kind == AccessKind.GET) | _calls_that(Trait.FETCHES, graph, rows.post))


def _packed(graph: Graph, rows: Accesses) -> Accesses:
    """Puts that one call completes at one target travel in packets, each with its last put."""
    alone = _fetches(graph, rows) | (rows.size >= _PACKET_BYTES) | (rows.done == NONE)
    small = rows.take(~alone)
    small = small.take(np.lexsort((-small.post, small.target, small.done)))
    group, first = group_ids(small.done, small.target)
    before = np.cumsum(small.size + _HEADER_BYTES) - small.size - _HEADER_BYTES
    opens = starts_run(group) | starts_run((before - before[first][group]) // _PACKET_BYTES)
    size = np.bincount(np.cumsum(opens) - 1, small.size)
    return Accesses.concatenate([rows.take(alone), replace(small.take(opens), size=size)])


def _idle_flushes(graph: Graph, rows: Accesses, asked: Accesses) -> Accesses:
    """What a flush may ask besides: all ranks that its rank ever accesses, or the latest one."""
    flush = np.flatnonzero(_calls_that(Trait.FLUSHES, graph, np.arange(len(graph.ops))))
    asks_all = _calls_that(Trait.ASKS_EVERY_TARGET, graph, flush)
    single, flush = (
        distinct(flush[~asks_all & ~among(len(graph.ops), rows.done)[flush]]),
        flush[asks_all],
    )
    latest = rows.take(np.maximum(np.searchsorted(rows.post, single) - 1, 0))
    origin = graph.op_rank[asked.post]
    _, pairs = group_ids(origin, (asked.target - origin) % graph.ranks)
    first = offsets(origin[pairs], graph.ranks)
    count = np.minimum(np.diff(first), max(_MOST_IDLE_FLUSHES // max(len(flush), 1), 1))
    rank = graph.op_rank[flush]
    is_own = graph.op_rank[latest.post] == graph.op_rank[single]
    post = np.append(single[is_own], np.repeat(flush, count[rank]))
    target = np.append(latest.target[is_own], asked.target[pairs[ranges(first[rank], count[rank])]])
    known = asked.done.astype(np.int64) * graph.ranks + asked.target
    new = ~np.isin(post * graph.ranks + target, known) & (target != graph.op_rank[post])
    return Accesses(post[new], post[new], np.array(AccessKind.PUT), 0 * post[new], target[new])


def _ends_of_exposure(graph: Graph, rows: Accesses) -> Array:
    """The target's call that meets `done`: its fence, or the wait for this MPI_Win_complete."""
    members, receives = graph.members, graph.receives.take(graph.receives.send != NONE)
    meeting = np.full(len(graph.ops) + 1, NONE)  # A collective, or else the sending operation.
    senders = graph.sends.post[receives.send]
    meeting[senders] = len(members) + senders
    meeting[members.post] = members.collective
    number = np.concatenate([members.collective, len(members) + senders])
    post = np.concatenate([members.post, receives.post])
    pair, first = group_ids(
        np.append(number, meeting[rows.done]), np.append(graph.op_rank[post], rows.target)
    )
    found = first[pair[len(number) :]]
    return lookup(
        np.append(members.done, receives.done), np.where(found < len(number), found, NONE)
    )
