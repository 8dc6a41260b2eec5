"""A reader that lags gets many writes at once. Were it faster, it would take each as it came.

So where its work grows with what it reads, the work after such a read is cut into pieces, and each
needs only its own part of the bytes.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from simspt.capture.splitting import BurstClock, UnseenCalls
from simspt.capture.trace import Trace
from simspt.capture.trees.channels import Stream, streams_of
from simspt.capture.trees.events import ChannelUse, Deed, TreeEvents
from simspt.graph.tables import OpKind
from simspt.support.arrays import Array

_MOST_PIECES = 16
_NOTABLE = 0.01  # Of the run's length.
_ALIKE = 3.0  # Rates of work for a byte, either way.


def with_pieces(trace: Trace) -> Trace:
    events, calls = TreeEvents(trace), trace.calls
    worked = np.cumsum(calls.work)
    batches = [each for stream in streams_of(events) for each in _batches(trace, stream, worked)]
    if not batches:
        return trace
    details = trace.details.copy()
    is_read = (details["type"] == Deed.CHANNEL) & (details["kind"] == ChannelUse.READ)
    reads = dict(zip(trace.detail_op[is_read].tolist(), np.flatnonzero(is_read), strict=True))
    for read, _, needed, _ in batches:
        details["peer"][reads[read]] = (
            needed[-1] - needed[0]
        )  # What the read itself can do without.
    at, needed, key = (
        np.concatenate(column)
        for column in zip(*((a, n[1:], np.full(len(a), k)) for _, a, n, k in batches), strict=True)
    )
    order = np.argsort(at, kind="stable")
    at, clock = at[order], BurstClock(replace(trace, details=details))
    op = np.searchsorted(worked, at)
    time, zero = clock.time(op, at - (worked - calls.work)[op]), np.zeros(len(op), int)
    trace, _, added = clock.split(UnseenCalls(op, zero + OpKind.COMPUTE, zero, zero, time, time))
    return with_uses(trace, added, ChannelUse.PIECE, key[order], needed[order])


def with_uses(trace: Trace, op: Array, use: ChannelUse, key: Array, second: Array) -> Trace:
    new = np.zeros(len(op), trace.details.dtype)
    new["type"], new["kind"], new["request"], new["comm"] = Deed.CHANNEL, use, key, second
    place = np.searchsorted(trace.detail_op, op)
    details, detail_op = np.insert(trace.details, place, new), np.insert(trace.detail_op, place, op)
    return replace(trace, details=details, detail_op=detail_op)


def _batches(
    trace: Trace, stream: Stream, worked: Array
) -> Iterator[tuple[int, Array, Array, int]]:
    """A read, where in `worked` to cut, the bytes that each piece needs, and the channel."""
    calls, reads, written, taken = trace.calls, stream.reads, stream.written, stream.taken
    if len(reads.op) < 2 or not len(written) or np.ptp(calls.thread[reads.op]):
        return
    last = np.searchsorted(calls.thread, calls.thread[reads.op[0]], "right") - 1
    size, after = reads.second, np.diff(worked[np.append(reads.op, last)])
    rate = after / np.maximum(size, 1)
    first, end = np.searchsorted(written, taken - size, "right"), np.searchsorted(written, taken)
    for row in np.flatnonzero((end > first) & (after > _NOTABLE * calls.end.max())).tolist():
        smaller = rate[(size > 0) & (2 * size <= size[row])]
        if ((smaller < _ALIKE * rate[row]) & (rate[row] < _ALIKE * smaller)).any():
            some = np.linspace(first[row], end[row] - 1, _MOST_PIECES - 1).astype(int)
            done = np.unique(written[some])
            at = worked[reads.op[row]] + rate[row] * (done - (taken - size)[row])
            yield int(reads.op[row]), at, np.append(done, taken[row]), int(reads.key[row])
