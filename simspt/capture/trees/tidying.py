"""Corrections to the calls between processes, before anything refers to them."""

from dataclasses import replace

import numpy as np

from simspt.capture.records import ADDRESS_SYSTEM, PATH_HAS_LEAF, SAMPLE, SAMPLE_CALL, RecordType
from simspt.capture.trace import Trace
from simspt.capture.trees.channels import streams_of
from simspt.capture.trees.events import ChannelUse, Deed, TreeEvents
from simspt.capture.trees.file_locks import lock_calls
from simspt.capture.trees.naps import with_naps_as_waits
from simspt.capture.trees.pieces import with_pieces
from simspt.graph.calls import Trait, names_that
from simspt.graph.tables import OpKind
from simspt.support.arrays import Array, among, starts_run

_LONG_GAP_PERIODS = 16  # As in probe/sampler.c.


def tidy_tree(trace: Trace) -> Trace:
    if not (trace.detail_type == Deed.CHANNEL.value).any():
        return trace
    return with_naps_as_waits(with_pieces(_with_whole_openings(trace)))


def without_lone_calls(trace: Trace) -> Trace:
    """A call that has nobody in the run to wait for is computation, like any other system call."""
    calls = trace.calls
    is_common = names_that(Trait.OF_SYSTEM, trace.names)[calls.name]
    dropped = is_common & ~_may_wait(trace) if is_common.any() else is_common
    if is_common.any():
        is_lock, has_rivals = lock_calls(trace)
        dropped = np.where(is_lock, ~has_rivals, dropped)
    dropped[0] |= calls.kind[0] == OpKind.BEGIN and len(trace.processes) == 1
    if trace.processes[0].rank is not None:
        dropped |= starts_run(trace.op_rank) & (calls.kind == OpKind.BEGIN)
    return _as_computation(trace, dropped) if dropped.any() else trace


def _may_wait(trace: Trace) -> Array:
    calls, processes, count = trace.calls, trace.processes, len(trace.calls.kind)
    if processes[0].rank is not None:
        return np.zeros(count, bool)
    if any(process.unfollowed for process in processes):
        return np.ones(count, bool)
    events = TreeEvents(trace)
    shared: list[Array] = []
    lonely: list[Array] = []
    for stream in streams_of(events):
        senders = np.append(stream.writes.op, stream.closes.op)
        ops = np.append(senders, stream.reads.op)
        has_both = len(senders) and len(stream.reads.op) and np.ptp(calls.thread[ops])
        (shared if has_both else lonely).append(ops)
    if len(processes) > 1:
        shared.append(events.deeds(Deed.SPAWN, Deed.REAP, Deed.EXEC).op)
    needed = among(count, *shared)
    is_linked = np.bincount(calls.thread, needed) > 0
    if len(processes) > 1:  # A thread may only ever watch the channels that others read.
        is_linked[calls.thread[events.deeds(Deed.READY).op]] |= needed.any()
    needed[events.uses(ChannelUse.PAIR).op] = is_linked.any()
    return np.asarray(needed | (is_linked[calls.thread] & ~among(count, *lonely)))


def _as_computation(trace: Trace, dropped: Array) -> Trace:
    """No sample falls in a call. A long one gets its own, and short ones their callers' share."""
    calls, period = trace.calls, trace.processes[0].sample_period_ns
    length = np.where(dropped, calls.end - calls.start, 0) * (not trace.processes[0].cpu_bursts)
    is_long = length > _LONG_GAP_PERIODS * period
    periods = np.diff(np.cumsum(length * ~is_long) // max(period, 1), prepend=0)
    weight = np.where(is_long, length, periods * period) * (period > 0)
    op = np.flatnonzero(weight)
    added, has_caller = np.zeros(len(op), SAMPLE), ~is_long[op] & (calls.caller[op] > 0)
    added["type"], added["kind"] = RecordType.SAMPLE, SAMPLE_CALL * has_caller
    added["address"] = np.where(has_caller, calls.caller[op] - 1, ADDRESS_SYSTEM)
    added["time"], added["weight"] = calls.end[op], weight[op]
    added["path"] = calls.path[op] | PATH_HAS_LEAF * (has_caller & (calls.path[op] != 0))
    place = np.searchsorted(trace.sample_op, op, "right")
    is_own = dropped[trace.detail_op] & np.isin(trace.details["type"], list(Deed))
    is_own &= trace.details["type"] != Deed.FILE
    trace = replace(
        trace,
        details=trace.details[~is_own],
        detail_op=trace.detail_op[~is_own],
        samples=np.insert(trace.samples, place, added),
        sample_op=np.insert(trace.sample_op, place, op),
        sample_at=np.insert(trace.sample_at, place, (calls.work + length / 2)[op]),
    )
    calls.work += length
    calls.start[dropped] = calls.end[dropped]
    return trace.without(dropped)


def _with_whole_openings(trace: Trace) -> Trace:
    """The opening of a FIFO is recorded once it is over, with how long it took."""
    calls, opened = trace.calls, TreeEvents(trace).uses(ChannelUse.OPEN)
    before = np.where(starts_run(calls.thread), calls.start, np.roll(calls.end, 1))[opened.op]
    took = np.minimum(opened.second, calls.start[opened.op] - before)
    calls.start[opened.op] -= took
    if not trace.processes[0].cpu_bursts:
        calls.work[opened.op] = np.maximum(calls.work[opened.op] - took, 0)
    inside = among(len(calls.kind), opened.op)[trace.sample_op]
    return trace.with_samples(~inside | (trace.samples["time"] < calls.start[trace.sample_op]))
