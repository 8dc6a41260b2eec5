"""From a trace's readings of hardware counters to the counts of each computation."""

from typing import NamedTuple

import numpy as np

from simspt.graph.profile_tables import Counters
from simspt.graph.tables import Ops
from simspt.support.arrays import Array, starts_run

_LINE_BYTES = 64
_MOSTLY = 0.9  # Of the time between two readings must be computation, as waits spin and count too.


class Counts(NamedTuple):
    """What one counter added between two readings. Sorted by thread, and then by time."""

    thread: Array
    since: Array
    until: Array
    value: Array


def counters_of(ops: Ops, instructions: Counts, cycles: Counts, misses: Counts) -> Counters:
    """A computation that was counted in part is taken to have gone on at that rate.

    `misses` are of the last level of cache, so each moves one line from the memory.
    """
    if not len(instructions.value) + len(cycles.value) + len(misses.value):
        return Counters.empty()
    began = np.where(
        starts_run(ops.thread), ops.start - np.nan_to_num(ops.work), np.roll(ops.end, 1)
    )
    gap = np.maximum(ops.start - began, 0)
    work = np.where(np.isnan(ops.work), gap, ops.work)
    found = [_rates(ops, gap, counts) * work for counts in (instructions, cycles, misses)]
    table = Counters(np.arange(len(ops)), found[0], found[1], memory_bytes=_LINE_BYTES * found[2])
    return table.take(np.flatnonzero(~np.isnan(found).all(axis=0)))


def _rates(ops: Ops, gap: Array, counts: Counts) -> Array:
    """By operation, or NaN. All computations are laid end to end, and the counts along them."""
    edges, moments = np.append(0, np.cumsum(gap)), ops.thread + 1j * ops.start

    def laid(time: Array) -> Array:
        op = np.searchsorted(moments, counts.thread + 1j * time)
        last = op.clip(max=len(ops) - 1)
        left = np.clip(ops.start[last] - time, 0, gap[last])
        return np.where(
            (op == last) & (ops.thread[last] == counts.thread), edges[last + 1] - left, edges[op]
        )

    since, until = laid(counts.since), laid(counts.until)
    is_usable = (until > since) & (until - since >= _MOSTLY * (counts.until - counts.since))
    is_usable &= np.isfinite(counts.value) & (counts.value >= 0)
    if not is_usable.any():
        return np.full(len(ops), np.nan)
    knots = np.column_stack([since, until])[is_usable].ravel()

    def by_op(amount: Array) -> Array:
        total = np.cumsum(amount[is_usable], dtype=float)
        steps = np.column_stack([np.append(0, total[:-1]), total]).ravel()
        return np.asarray(np.diff(np.interp(edges, knots, steps)).clip(0))

    covered = by_op(until - since)
    return np.where(covered >= 0.5, by_op(counts.value) / covered.clip(0.5), np.nan)
