"""A loop that polls until it succeeds, and does nothing else, is one wait."""

import numpy as np

from simspt.arrays import starts_run
from simspt.capture.records import OpFlag
from simspt.capture.trace import Trace

# A spin has fewer interruptions than this for each poll.
_RARELY = 0.1


def fold_spins(trace: Trace) -> Trace:
    """Give the time of spinning polls to the call that ends them, where replay can shorten it."""
    calls = trace.calls
    failed = calls.outcome == OpFlag.POLL_FAILED
    if not failed.any():
        return trace
    # A run is some failed polls and the operation after them.
    begins = starts_run(calls.thread) | ~np.roll(failed, 1)
    run, first = np.cumsum(begins) - 1, np.flatnonzero(begins)
    ending = (np.append(first[1:], len(run)) - 1)[run]
    spun = calls.outcome[ending] == OpFlag.ENDS_SPIN
    folded = failed & spun
    length = np.where(folded, calls.end - calls.start, 0)
    before = np.cumsum(length) - length
    calls.start -= np.where(spun, before - before[first][run], 0)
    calls.end[folded] = calls.start[folded]

    only_waits = folded & (calls.object <= _RARELY * calls.visits)
    absorbed = only_waits & (calls.caller == calls.caller[ending])
    np.add.at(calls.visits, ending[absorbed], calls.visits[absorbed])
    calls.visits[only_waits] = 1  # How often they ran depends on the wait, not on the program.
    return trace.without(absorbed)
