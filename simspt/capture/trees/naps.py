"""A thread that naps until another has some workers' last result only waits, as joblib's does.

Its naps take no time, except that the last becomes a call which follows the read of that result.
"""

from collections.abc import Iterator

import numpy as np

from simspt.capture.records import SAMPLE_SLEEP
from simspt.capture.splitting import BurstClock, UnseenCalls
from simspt.capture.trace import Trace
from simspt.capture.trees.channels import Stream, streams_of
from simspt.capture.trees.events import ChannelUse, TreeEvents
from simspt.capture.trees.pieces import with_uses
from simspt.graph.tables import OpKind
from simspt.support.arrays import NONE, Array, among, starts_run

_FEWEST_NAPS = 3
_ALIKE = 2.0  # The lengths of the naps of one loop.
_MOST_APART = 4.0  # In naps, as a busy host wakes a thread late.
_SOON = 2.0  # In naps.
_STRAY_SAMPLES = 2


def with_naps_as_waits(trace: Trace) -> Trace:
    calls, samples = trace.calls, trace.samples
    sleeps = np.flatnonzero(samples["kind"] == SAMPLE_SLEEP)
    if len(sleeps) < _FEWEST_NAPS or len(trace.processes) == 1:
        return trace
    results = [s for s in streams_of(TreeEvents(trace)) if len(s.reads.op) and len(s.writes.op)]
    found = [
        (loop, *result)
        for loop in _loops(trace, sleeps)
        for result in list(_last_results(trace, loop, results))[:1]
    ]
    if not found:
        return trace
    loops, key, needed = zip(*found, strict=True)
    naps = np.concatenate(loops)
    is_last = among(len(naps), np.cumsum([*map(len, loops)]) - 1)
    op, woke = trace.sample_op[naps], samples["time"][naps].astype(float)
    clock, name = BurstClock(trace), len(trace.names)
    began = np.maximum(woke - samples["weight"][naps], clock.began[op])
    kind = np.where(is_last, OpKind.SYNC, OpKind.COMPUTE)
    caller = np.where(is_last, samples["address"][naps] + (samples["address"][naps] > 0), 0)
    woke = np.minimum(woke, calls.start[op])
    looks = np.array([_look_after(trace, loop) for loop in loops])
    trace, moved, added = clock.split(UnseenCalls(op, kind, name * is_last, caller, began, woke))
    trace.names = [*trace.names, "sleep"]
    trace.calls.start[added[~is_last]] = trace.calls.end[added[~is_last]]
    trace = trace.with_samples(~among(len(samples), naps))
    waits = np.where(looks == NONE, added[is_last], moved[looks])
    return with_uses(trace, waits, ChannelUse.NAP, np.array(key), np.array(needed))


def _look_after(trace: Trace, loop: Array) -> int:
    """The wait for Python's global lock that came between the last nap and its look, or NONE."""
    op = int(trace.sample_op[loop[-1]])
    return op if trace.names[trace.calls.name[op]] == "take_gil" else NONE


def _loops(trace: Trace, sleeps: Array) -> Iterator[Array]:
    """Sleeps of like length at one place, which follow each other closely."""
    woke, length, address = (trace.samples[key][sleeps] for key in ("time", "weight", "address"))
    begins = starts_run(trace.calls.thread[trace.sample_op[sleeps]]) | starts_run(address)
    begins |= woke - np.roll(woke, 1) > _MOST_APART * length
    for rows in np.split(np.arange(len(sleeps)), np.flatnonzero(begins)[1:]):
        if len(rows) >= _FEWEST_NAPS and length[rows].mean() < _ALIKE * np.median(length[rows]):
            yield sleeps[rows]


def _last_results(trace: Trace, loop: Array, streams: list[Stream]) -> Iterator[tuple[int, int]]:
    """The channel and its bytes so far, if its writers fell silent just before the loop ended."""
    calls, thread = trace.calls, trace.calls.thread[trace.sample_op[loop[0]]]
    began, woke = trace.samples["time"][loop[[0, -1]]]
    if (look := _look_after(trace, loop)) != NONE:
        woke = calls.end[look]
    nap = np.median(trace.samples["weight"][loop])
    for stream in streams:
        reads, own = stream.reads, trace.thread_rank[thread]
        read_at, writers = calls.end[reads.op], np.setdiff1d(stream.writes.rank, own)
        row = np.searchsorted(read_at, woke) - 1
        if len(writers) < 2 or row < 0 or reads.rank[row] != own:
            continue
        # None of them goes on computing, for a result that is still to come.
        op, time = trace.sample_op, trace.samples["time"]
        goes_on = np.isin(trace.op_rank[op], writers) & (time > woke)
        goes_on &= (calls.start - calls.work)[op] < read_at[row]
        # The reader has passed the result on once it waits for another.
        later = np.arange(reads.op[row] + 1, reads.op[row + 1] + 1 if row + 1 < len(read_at) else 0)
        handled = calls.start[later[calls.start[later] < woke]].max(initial=read_at[row])
        if (
            goes_on.sum() <= _STRAY_SAMPLES
            and began < read_at[row]
            and handled > woke - _SOON * nap
        ):
            yield int(reads.key[row]), int(stream.taken[row])


def nap_links(events: TreeEvents, streams: list[Stream]) -> Iterator[tuple[int, int]]:
    naps = events.uses(ChannelUse.NAP)
    by_key = {int(stream.reads.key[0]): stream for stream in streams if len(stream.reads.op)}
    for op, key, needed in np.column_stack([naps.op, naps.key, naps.second]).tolist():
        stream = by_key[key]
        read = stream.reads.op[np.searchsorted(stream.taken, needed)]
        yield int(read) + 1, op  # Only a call's entry wakes another.
