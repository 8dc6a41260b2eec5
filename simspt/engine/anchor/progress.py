"""MPI moves data only inside calls. Which calls those are, and how a recording shows the need."""

import numpy as np

from simspt.graph.calls import Trait, sites_that
from simspt.graph.graph import Graph
from simspt.graph.tables import OpKind
from simspt.support.arrays import NONE, Array, group_ids, lookup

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
            waits = np.append(lookup(looks, ops.site, False), False)
            for table in (graph.sends, graph.receives, graph.members, graph.accesses):
                waits[table.done] = True
            waits[graph.receives.probe] = waits[graph.holds.acquire] = True
            counts &= waits[:-1]
        self.calls = np.flatnonzero(counts)
        # Complex numbers sort by their real part first, here by thread and then by time.
        self._ends = ops.thread[self.calls] + 1j * ops.end[self.calls]

    def first_after(self, beside: Array, time: Array) -> Array:
        """The first call that ends after `time` on the thread of each operation, or NONE."""
        thread = self.ops.thread[beside]
        place = np.searchsorted(self._ends, thread + 1j * time, side="right")
        call = np.append(self.calls, NONE)[place]
        return np.where(self.ops.thread[call] == thread, call, NONE)

    def last_entered(self, beside: Array, time: Array) -> Array:
        """The last call that is entered by `time` on the thread of each operation, or NONE."""
        thread, starts = self.ops.thread[beside], self._ends.real + 1j * self.ops.start[self.calls]
        place = np.searchsorted(starts, thread + 1j * np.nan_to_num(time), side="right")
        call = np.append(self.calls, NONE)[place - 1]
        return np.where(self.ops.thread[call] == thread, call, NONE)

    def last_end_before(self, op: Array) -> Array:
        """When the call before each operation ended, on its thread."""
        call = np.append(self.calls, NONE)[np.searchsorted(self.calls, op) - 1]
        same_thread = (call != NONE) & (self.ops.thread[call] == self.ops.thread[op])
        return np.where(same_thread, self.ops.end[call], -np.inf)


def vote(witness: Array, says: Array, *keys: Array) -> tuple[Array, Array]:
    """For each row: what the witnesses with its `keys` say, and whether there are enough of them.

    A rank that loses its core says yes by accident, but none says no by accident.
    """
    if not witness.any():
        return witness, witness
    group, _ = group_ids(*keys)
    yes, no = (np.bincount(group, witness & each)[group] for each in (says, ~says))
    is_known = (no > 0) | (yes >= np.minimum(3, np.bincount(group)[group] / 4))
    return is_known & (yes > 3 * no), is_known
