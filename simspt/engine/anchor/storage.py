"""When a run read and wrote its files, and what that shows of its file system."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from simspt.engine.anchor.messages import raise_to
from simspt.engine.anchor.readings import Doubt, Judge, is_notable
from simspt.graph.calls import Trait, sites_that
from simspt.graph.columns import Table, column
from simspt.graph.draft import last_entries
from simspt.graph.graph import Graph
from simspt.graph.tables import Accesses, AccessKind
from simspt.machine.machine import Machine
from simspt.machine.storage import Storage, fair_shares, fit_storage
from simspt.support.arrays import NONE, Array, among, group_ids, lookup, median_by
from simspt.support.units import format_rate, format_time

_NOMINAL = Storage(1e9)
_FEWEST_WAITS = 6  # For a scatter that means something.
_COMPLETING_NS = 50_000.0  # A call may take this long although it moves nothing.
_SLOWEST_NS_PER_BYTE, _FASTEST_NS_PER_BYTE = 10.0, 0.02
_ALONE, _CROWDED, _ENOUGH = 1.15, 1.7, 3  # Transfers under way, and how many show a rate.
_ALIKE = 0.25  # Between the logarithms of two rates.


@dataclass(frozen=True, eq=False)
class FileTransfers(Table):
    """One runs beside computation from its `post`, or else inside the call `done`."""

    done: Array = column(np.int32, refers_to="ops", or_none=True)
    size: Array = column(np.int64)
    post: Array = column(np.int32, NONE, "ops")
    begin: Array = column(np.float64, 0.0)
    time: Array = column(np.float64, 0.0)
    is_seen: Array = column(np.bool_, True)  # Otherwise it was over by the time it was awaited.
    is_free: Array = column(np.bool_, False)  # Then, on the recorded storage, it may take no time.


class StorageLimits(NamedTuple):
    """What set the pace of the recorded transfers."""

    is_shared: bool = True  # They slowed each other.
    by_rank: bool = False  # No faster file system would have made them quicker.
    is_cached: Array = np.zeros((), bool)  # By transfer: it need not wait for the file system.


def with_storage(machine: Machine, graph: Graph) -> Machine:
    """`machine` with the file system that the run shows, that came with it, or a nominal one."""
    if not (graph.accesses.target == NONE).any():
        return machine
    known = Storage.of(machine) if machine.storage_bytes_per_s else _stored(graph)
    storage = (_measured(graph) if graph.timed else known) or _NOMINAL
    figures = f"{format_rate(storage.bytes_per_s)}, latency {format_time(storage.latency_ns)}"
    doubt = (
        f"The run does not show its file system, so a nominal one is assumed ({figures})."
        if storage == _NOMINAL
        else f"The recorded file system was estimated from the run ({figures})."
    )
    return machine.changed(
        storage_bytes_per_s=storage.bytes_per_s,
        storage_latency_ns=storage.latency_ns,
        storage_doubt=doubt,
    )


def _stored(graph: Graph) -> Storage | None:
    """A recording by the CPU clock keeps the estimate that its timestamps gave."""
    match graph.notes.provenance.get("storage"):
        case {"bytes_per_s": float(rate), "latency_ns": float(latency)}:
            return Storage(rate, latency) if rate > 0 and 0 <= latency < math.inf else None
    return None


def _measured(graph: Graph) -> Storage | None:
    """Before anything else is anchored, so a wait that also got a message shows nothing."""
    ops, members, ready = graph.ops, graph.members, graph.ops.start.copy()
    last = last_entries(members, ops)
    raise_to(ready, np.where(last <= ops.end[members.done], members.done, NONE), last)
    mixed = among(len(ops), graph.sends.done, graph.receives.done)
    ready[mixed] = ops.end[mixed]
    found = _recorded(graph, ready, Judge())
    found = found.take(found.is_seen) if found.size[found.is_seen].any() else found
    return fit_storage(found.begin, found.time, found.size)


def _file_accesses(graph: Graph) -> Accesses:
    """MPI_File_sync moves what earlier writes left in a cache, and so counts as one of no size."""
    rows = graph.accesses.take(graph.accesses.target == NONE)
    if not len(rows):
        return rows
    syncs = np.flatnonzero(_syncs(graph) & ~among(len(graph.ops), rows.post))
    return Accesses.concatenate(
        [rows, Accesses(syncs, syncs, np.array(AccessKind.WRITE), 0 * syncs)]
    )


def _syncs(graph: Graph) -> Array:
    return lookup(sites_that(Trait.SYNCS_FILE, graph.sites), graph.ops.site, False)


def _joined(op: Array, size: Array) -> FileTransfers:
    """All that one call moves is one transfer."""
    calls, which = np.unique(op, return_inverse=True)
    return FileTransfers(done=calls, size=np.bincount(which, size, len(calls)))


def untimed_transfers(graph: Graph, judge: Judge) -> FileTransfers:
    rows = _file_accesses(graph)
    later = rows.done != rows.post
    beside = judge.decide(Doubt.STORAGE, later, later & (rows.done != NONE))
    background = FileTransfers(done=rows.done, size=rows.size, post=rows.post).take(beside)
    return FileTransfers.concatenate([_joined(rows.done[~beside], rows.size[~beside]), background])


def anchor_storage(graph: Graph, source: Machine, ready: Array, judge: Judge) -> FileTransfers:
    """Measure the reads and writes, and raise `ready` to the ends of those in the background."""
    found, storage = _recorded(graph, ready, judge), Storage.of(source)
    # One that nobody saw the end of took no longer than its bytes explain.
    crowding = found.time / np.maximum(fair_shares(found.begin, found.time), 1)
    explained = storage.latency_ns + found.size * storage.ns_per_byte * crowding
    time = np.where(found.is_seen, found.time, np.minimum(found.time, explained))
    return replace(found, time=time)


def _recorded(graph: Graph, ready: Array, judge: Judge) -> FileTransfers:
    ops, rows = graph.ops, _file_accesses(graph)
    if not len(rows):
        return FileTransfers.empty()
    left = ops.end - graph.notes.probe_ns
    # Many libraries do all of a non-blocking transfer in the call that posts it.
    posting, waiting = ((left - ready)[op] * (op != NONE) for op in (rows.post, rows.done))
    at_once = posting > np.maximum(waiting, _COMPLETING_NS + rows.size * _FASTEST_NS_PER_BYTE)
    rows = replace(rows, done=np.where(at_once, rows.post, rows.done))
    rows = rows.take(rows.done != NONE)
    later = np.flatnonzero(rows.done != rows.post)
    background, beside = _non_blocking(graph, rows.take(later), ready, judge)
    background, rows = background.take(beside), rows.take(~among(len(rows), later[beside]))
    raise_to(ready, background.done, background.begin + background.time)
    inside = _joined(rows.done, rows.size)
    op, is_work = inside.done, graph.is_file_work[inside.done]
    time = np.maximum(left - ready, 0)[op] + ops.work[op] * is_work
    begin = np.where(is_work, graph.work_start[op], ready[op])
    return FileTransfers.concatenate([replace(inside, begin=begin, time=time), background])


def _non_blocking(
    graph: Graph, rows: Accesses, ready: Array, judge: Judge
) -> tuple[FileTransfers, Array]:
    """Each as it would have run beside computation, and whether it did."""
    ops, posted, awaited = graph.ops, ready[rows.post], graph.ops.start[rows.done]
    gap, wait = awaited - posted, np.maximum(ops.end[rows.done] - graph.notes.probe_ns - awaited, 0)
    # A wait that something else ended, such as a message, hides the I/O as a quick one does.
    blocked = ops.end[rows.done] - ready[rows.done] > _COMPLETING_NS + gap / 20
    group, _ = group_ids(rows.handle, rows.kind, rows.size)
    votes = np.bincount(group, blocked)[group]
    # I/O in the background ends a steady time after its post, and other I/O after its wait begins.
    in_wait, since_post = (_scatter(group, time, blocked) for time in (wait, gap + wait))
    settled = (votes >= _FEWEST_WAITS) & (
        np.minimum(in_wait, since_post) < np.maximum(in_wait, since_post) / 2
    )
    # A quick wait shows only that its I/O was over. It was like the rest, if most of those blocked.
    is_usual = 2 * votes > np.bincount(group)[group]
    shows = blocked | is_usual
    likely = shows & (~settled | (since_post < in_wait))
    beside = judge.decide(Doubt.STORAGE, likely, ~(settled & shows))
    longest = _COMPLETING_NS + rows.size * _SLOWEST_NS_PER_BYTE
    typical = np.where(is_usual, median_by(group, gap + wait, blocked), longest)
    time = np.where(blocked, gap + wait, np.minimum(typical, gap)).clip(min=0)
    found = FileTransfers(rows.done, rows.size, rows.post, posted, time, shows, is_free=~beside)
    return found, beside | ~shows


def _scatter(group: Array, value: Array, counts: Array) -> Array:
    return median_by(group, np.abs(value - median_by(group, value, counts)), counts)


def judge_limits(
    graph: Graph, source: Machine, found: FileTransfers, judge: Judge
) -> StorageLimits:
    """Only transfers that ran both alone and among others show whether they slow each other."""
    if not len(found):
        return StorageLimits()
    if not graph.timed:
        is_estimate = np.array(bool(source.storage_doubt) and Storage.of(source) != _NOMINAL)
        by_rank = judge.decide(Doubt.STORAGE_LIMIT, np.array(False), is_estimate)
        return StorageLimits(by_rank=bool(by_rank))
    share = fair_shares(found.begin, found.time)
    crowding = found.time / np.maximum(share, 1)
    shares, keeps_pace = (_is_steady(found.size, each, crowding) for each in (share, found.time))
    matters = is_notable(graph, (found.time - share).sum() / len(graph.threads))
    is_shared = judge.decide(Doubt.SHARED_STORAGE, shares, matters & ~shares & ~keeps_pace)
    may_be_cached = _may_be_cached(graph, found)
    return StorageLimits(
        is_shared=bool(is_shared & matters),
        by_rank=bool(judge.decide(Doubt.STORAGE_LIMIT, np.array(False), ~shares)),
        is_cached=judge.decide(Doubt.PAGE_CACHE, np.zeros(len(found), bool), may_be_cached),
    )


def _is_steady(size: Array, time: Array, crowding: Array) -> Array:
    """Whether a byte of the largest transfers takes as much `time` among others as alone."""
    large = (size > size.max() / 2) & (time > 0)
    groups = large & (crowding <= _ALONE), large & (crowding >= _CROWDED)
    if min(rows.sum() for rows in groups) < _ENOUGH:
        return np.array(False)
    alone, crowded = (np.median(time[rows] / size[rows]) for rows in groups)
    return np.asarray(abs(math.log(crowded / alone)) < _ALIKE)


def _may_be_cached(graph: Graph, found: FileTransfers) -> Array:
    """Those that hardly slept, except for writes that their rank later forces out to the disk."""
    times, rows, op = graph.cpu_times, graph.accesses, found.done
    times = times.take(times.in_call | graph.is_file_work[times.op])
    blocked = np.bincount(times.op, times.blocked, len(graph.ops))[op]
    syncs, last_sync = np.flatnonzero(_syncs(graph)), np.full(graph.ranks, -np.inf)
    np.maximum.at(last_sync, graph.op_rank[syncs], graph.ops.end[syncs])
    writes = rows.take(rows.kind == AccessKind.WRITE)
    is_written = among(len(graph.ops), writes.post, writes.done, syncs)[op]
    is_forced = is_written & (found.begin <= last_sync[graph.op_rank[op]])
    return np.asarray((blocked <= found.time / 2) & ~is_forced)
