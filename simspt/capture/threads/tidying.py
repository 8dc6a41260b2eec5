"""Corrections to the operations of threads, before anything refers to them."""

import numpy as np

from simspt.capture.threads.events import Act, Detail, Events
from simspt.capture.trace import Trace
from simspt.support.arrays import starts_run


def tidy(trace: Trace) -> Trace:
    if len(trace.thread_rank) == len(trace.processes) and not len(trace.details):
        return trace
    events = Events(trace)
    trace.calls.visits[events.details(Detail.RESUME).op] = 0
    _take_out_probe_cost(events)
    return _with_one_wait_a_loop(events)


def _take_out_probe_cost(events: Events) -> None:
    """Where holds were merged, all but one of their calls lie within the work."""
    calls, ops = events.calls, events.doing(Act.TAKE, Act.SHARE, Act.RELEASE)
    cost = np.array([p.cost_inside_ns + p.cost_between_ns for p in events.trace.processes])
    surplus = (calls.visits[ops] - 1) * cost[events.rank[ops]]
    calls.work[ops] = np.maximum(calls.work[ops] - surplus, 0)


def _with_one_wait_a_loop(events: Events) -> Trace:
    """A thread that wakes and at once waits again was woken for nothing that it needed."""
    calls, waits = events.calls, events.details(Detail.CONDITION)
    again = (np.diff(waits.op) == 1) & (np.diff(waits.key) == 0)
    again &= np.diff(calls.caller[waits.op]) == 0
    again &= np.diff(calls.thread[waits.op]) == 0
    if not again.any():
        return events.trace
    loop = np.cumsum(np.append(True, ~again))
    first, last = waits.op[starts_run(loop)], waits.op[np.append(~again, True)]
    calls.start[last] = calls.start[first]
    dropped = np.zeros(len(calls.kind), bool)
    dropped[waits.op[:-1][again]] = True
    return events.trace.without(dropped)
