"""A loop that polls until it succeeds, and does nothing else but sleep, is one wait."""

from dataclasses import replace

import numpy as np

from simspt.capture.records import SAMPLE_SLEEP, OpFlag
from simspt.capture.trace import Trace
from simspt.support.arrays import Array, starts_run

# A spin has fewer interruptions than this for each poll.
_RARELY = 0.1
# A loop only dozes if it sleeps this often, and for this share of its time.
_FEWEST_NAPS = 2
_MOSTLY = 0.8


def fold_polls(trace: Trace) -> Trace:
    """Give the time of idle polling to the call that ends it, where replay can shorten it."""
    if not (trace.calls.outcome == OpFlag.POLL_FAILED).any():
        return trace
    return _fold_spins(_fold_naps(trace))


def _loops(trace: Trace) -> tuple[Array, Array]:
    """By operation, the first and last of its loop: some failed polls and what follows them."""
    calls = trace.calls
    begins = starts_run(calls.thread) | ~np.roll(calls.outcome == OpFlag.POLL_FAILED, 1)
    loop, first = np.cumsum(begins) - 1, np.flatnonzero(begins)
    return first[loop], (np.append(first[1:], len(loop)) - 1)[loop]


def _fold_spins(trace: Trace) -> Trace:
    calls, (first, ending) = trace.calls, _loops(trace)
    failed = calls.outcome == OpFlag.POLL_FAILED
    spun = calls.outcome[ending] == OpFlag.ENDS_SPIN
    folded = failed & spun
    length = np.where(folded, calls.end - calls.start, 0)
    before = np.cumsum(length) - length
    calls.start -= np.where(spun, before - before[first], 0)
    calls.end[folded] = calls.start[folded]

    only_waits = folded & (calls.object <= _RARELY * calls.visits)
    absorbed = only_waits & (calls.caller == calls.caller[ending])
    np.add.at(calls.visits, ending[absorbed], calls.visits[absorbed])
    calls.visits[only_waits] = 1  # How often they ran depends on the wait, not on the program.
    return trace.without(absorbed)


def _fold_naps(trace: Trace) -> Trace:
    calls, (first, ending) = trace.calls, _loops(trace)
    naps = _naps(trace, ending)
    loop = ending[trace.sample_op[naps]]
    asleep = np.bincount(loop, trace.samples["weight"][naps], len(ending))
    work = np.bincount(ending, calls.work, len(ending))
    dozes = asleep > 0
    calls.start[dozes] = (calls.start[first] - calls.work[first] + work - asleep)[dozes]
    calls.visits[dozes] = np.bincount(ending, calls.visits, len(ending))[dozes]
    calls.outcome[dozes] = OpFlag.PLAIN
    absorbed = dozes[ending] & ~dozes
    calls.work[absorbed], calls.work[dozes] = 0, np.maximum(work - asleep, 0)[dozes]
    samples, sample_op = np.delete(trace.samples, naps), np.delete(trace.sample_op, naps)
    return replace(trace, samples=samples, sample_op=sample_op).without(absorbed)


def _naps(trace: Trace, ending: Array) -> Array:
    """The samples of loops that sleep at one place after each failed poll, until one succeeds."""
    calls, sleeps = trace.calls, np.flatnonzero(trace.samples["kind"] == SAMPLE_SLEEP)
    loop = ending[trace.sample_op[sleeps]]
    address, woke, length = (trace.samples[key][sleeps] for key in ("address", "time", "weight"))

    def total(values: Array) -> Array:
        """By sleep: the sum over its loop."""
        return np.bincount(loop, values)[loop]

    retried = (calls.outcome == OpFlag.POLL_FAILED) & (calls.caller == calls.caller[ending])
    retries = np.bincount(ending, calls.visits * retried)[loop]
    last = np.searchsorted(loop, loop, side="right") - 1
    is_nap = (last - np.arange(len(loop)) < retries) & (address == address[last])
    earliest = np.maximum(last - retries.astype(int) + 1, 0).clip(max=last)
    polling = np.bincount(ending, calls.end - calls.start)[loop]
    stretch = woke[last] - woke[earliest] + length[earliest] - polling
    dozes = (calls.outcome[loop] == OpFlag.POLL_SUCCEEDED) & (total(is_nap) == retries)
    dozes &= (retries >= _FEWEST_NAPS) & (total(length * is_nap) > _MOSTLY * stretch)
    # Sleep that goes on after the success stands for work, and polls only let it overlap.
    later = np.minimum(last + 2, len(loop) - 1)
    goes_on = (later == last + 2) & (loop[later] == ending[np.minimum(loop + 1, len(ending) - 1)])
    goes_on &= address[later] == address[last]
    return np.asarray(sleeps[is_nap & dozes & ~goes_on])
