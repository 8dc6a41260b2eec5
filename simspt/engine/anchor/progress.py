"""MPI moves data only inside calls. Which calls those are, and how a recording shows the need."""

from functools import cached_property

import numpy as np

from simspt.graph.calls import Trait, sites_that
from simspt.graph.graph import Graph
from simspt.graph.tables import OpKind
from simspt.kernels.searching import search_by_group
from simspt.support.arrays import NONE, Array, among, group_ids, lookup

_LOOKING = (Trait.POLLS, Trait.FLUSHES, Trait.FLUSHES_LOCALLY, Trait.LOCKS_WINDOW)


class ProgressCalls:
    """With `waiting`, only those that wait or poll: a call that just posts moves nothing else."""

    def __init__(
        self, graph: Graph, *, waiting: bool = False, besides: Array | None = None
    ) -> None:
        ops = self.ops = graph.ops
        counts = ops.kind == OpKind.MPI
        if besides is not None:
            counts[besides] = False
        if waiting:
            looks = np.any([sites_that(trait, graph.sites) for trait in _LOOKING], axis=0)
            tables = graph.sends, graph.receives, graph.members, graph.accesses
            waits = *(each.done for each in tables), graph.receives.probe, graph.holds.acquire
            counts &= among(len(ops), *waits) | lookup(looks, ops.site, False)
        self._counts, self.calls = counts, np.flatnonzero(counts)
        threads = np.arange(len(graph.threads) + 1, dtype=np.int32)
        self._bounds = np.searchsorted(self.calls, np.searchsorted(ops.thread, threads))

    def first_after(self, beside: Array, time: Array) -> Array:
        """The first call that ends after `time` on the thread of each operation, or NONE."""
        thread = self.ops.thread[beside]
        place = search_by_group(self._bounds, self._ends, thread, time, "right")
        return self._at(place, place == self._bounds[1:].take(thread))

    def last_entered(self, beside: Array, time: Array) -> Array:
        """The last call that is entered by `time` on the thread of each operation, or NONE."""
        thread, starts = self.ops.thread[beside], self.ops.start[self.calls]
        place = search_by_group(self._bounds, starts, thread, time, "right")
        return self._at(place - 1, place == self._bounds.take(thread))

    def first_in_row(self, call: Array, gap: float) -> tuple[Array, Array]:
        """Of calls less than `gap` apart, the first, and how long its thread was away before."""
        ops, calls = self.ops, self.calls
        away = ops.start[calls] - np.roll(self._ends, 1)
        away[self._bounds[:-1][np.diff(self._bounds) > 0]] = np.inf
        opens = np.flatnonzero(away >= gap)
        place = lookup(opens, np.searchsorted(calls[opens], call, "right") - 1)
        return lookup(calls, place), lookup(away, place, 0.0)

    def last_end_before(self, op: Array) -> Array:
        """When the call before each operation ended, on its thread."""
        call, thread = op - 1, self.ops.thread
        further = np.flatnonzero(~self._counts[call])
        place = np.searchsorted(self.calls, op[further])
        call[further] = self._at(place - 1, place == 0)
        return np.where((call >= 0) & (thread[call] == thread[op]), self.ops.end[call], -np.inf)

    @cached_property
    def _ends(self) -> Array:
        return np.asarray(self.ops.end[self.calls])

    def _at(self, place: Array, is_none: Array) -> Array:
        call = self.calls.take(place, mode="clip") if len(self.calls) else place.copy()
        call[is_none] = NONE
        return call


def vote(witness: Array, says: Array, *keys: Array) -> tuple[Array, Array]:
    """For each row: what the witnesses with its `keys` say, and whether there are enough of them.

    A rank that loses its core says yes by accident, but none says no by accident.
    """
    if not witness.any():
        return witness, witness
    group, first = group_ids(*keys)
    yes, no = (np.bincount(group[witness & each], minlength=len(first)) for each in (says, ~says))
    is_known = (no > 0) | (yes >= np.minimum(3, np.bincount(group) / 4))
    return (is_known & (yes > 3 * no))[group], is_known[group]
