"""Instructions and cycles of bursts and of functions. probe/counters.c writes this."""

import numpy as np

from simspt.capture.call_paths import PathBuilder
from simspt.capture.trace import Trace, is_timed
from simspt.graph.profile_tables import Counters, CpuTimes
from simspt.support.arrays import NONE, Array, group_ids, lookup

_COUNTS = 67
_COUNT = np.dtype(
    [
        ("head", "u8"),
        *((name, "i8") for name in ("since", "until", "counted", "instructions", "cycles")),
    ]
)
_SHORTEST_NS = 20_000  # A shorter count is much affected by its own readings.
_STEADY = 0.7  # Of a function's counts, so many must also begin in it.


def counters(trace: Trace, paths: PathBuilder, times: CpuTimes) -> Counters:
    """Counts give rates, which hold for all the time that their burst was on a core.

    They cover only a part of it, and less where the kernel shares the counters among several users.
    """
    counts, op = trace.in_bursts(_COUNTS, _COUNT, "until")
    began = trace.burst_start[op]
    # A part of the burst may since have become a wait.
    is_usable = (counts["counted"] >= _SHORTEST_NS) & (counts["since"] >= began - _SHORTEST_NS)
    counts, op = counts[is_usable], op[is_usable]
    if not len(op):
        return Counters.empty()
    function, _ = paths.of_samples(trace)
    site, running = _functions(trace, function, counts, op), trace.calls.work.copy()
    running[times.op[~times.in_call]] = times.running[~times.in_call]
    whole = _summed(counts, op, np.full(len(op), NONE), running[op])
    inside = site != NONE
    parts = _summed(counts[inside], op[inside], site[inside], None)
    table = Counters.concatenate([whole, parts])
    return table.take(np.argsort(table.op, kind="stable"))


def _summed(counts: Array, op: Array, site: Array, time: Array | None) -> Counters:
    group, first = group_ids(op, site)
    scale = 1 if time is None else time[first] / np.bincount(group, counts["counted"])
    return Counters(
        op=op[first],
        site=site[first],
        instructions=np.bincount(group, counts["instructions"]) * scale,
        cycles=np.bincount(group, counts["cycles"]) * scale,
    )


def _functions(trace: Trace, function: Array, counts: Array, op: Array) -> Array:
    """By count, the function that the samples at both of its ends found, or NONE.

    Functions that take turns faster than they are sampled get none, as each count mixes them.
    """
    rows = np.flatnonzero(~is_timed(trace.samples))
    sample_op, time = trace.sample_op[rows], trace.samples["time"][rows]
    last = np.searchsorted(sample_op + 1j * time, op + 1j * counts["until"], "right") - 1
    is_between = (lookup(time, last) == counts["until"]) & (lookup(sample_op, last - 1) == op)
    ending, opening = (
        np.where(is_between, lookup(function[rows], at), NONE) for at in (last, last - 1)
    )
    stays = is_between & (ending == opening)
    steadiness = np.bincount(ending + 1, stays) / np.bincount(ending + 1).clip(1)
    return np.where(stays & (steadiness[ending + 1] >= _STEADY), ending, NONE)
