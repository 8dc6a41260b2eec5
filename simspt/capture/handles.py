"""Following MPI's handles, which are reused, through the records of each rank."""

import numpy as np

from simspt.capture.records import Flag, RecordType, has
from simspt.capture.trace import Trace
from simspt.graph.tables import NONE
from simspt.support.arrays import Array, group_ids, lookup


class History:
    """The MPI details of a trace. Each rank's rows are in the order in which they took effect."""

    def __init__(self, trace: Trace) -> None:
        rows = np.flatnonzero(trace.details["type"] < RecordType.THREADS)
        if len(trace.thread_rank) > len(trace.processes):
            rows = rows[_order_across_threads(trace, rows)]
        self.records, self.op = trace.details[rows], trace.detail_op[rows]
        self.rank = trace.op_rank[self.op]
        self._type = self.records["type"].copy()

    def rows(self, *types: RecordType, flag: Flag | None = None) -> Array:
        found = np.flatnonzero(np.isin(self._type, types))
        return found if flag is None else found[has(self.records[found], flag)]

    def latest(self, among: Array, keys: Array, asking: Array, asked: Array) -> Array:
        """For each row of `asking`, the last earlier row `among` those with its rank and key."""
        return self._nearest(among, keys, asking, asked, -1)

    def earliest(self, among: Array, keys: Array, asking: Array, asked: Array) -> Array:
        """For each row of `asking`, the first later row `among` those with its rank and key."""
        return self._nearest(among, keys, asking, asked, 1)

    def _nearest(self, among: Array, keys: Array, asking: Array, asked: Array, way: int) -> Array:
        if not len(among) or not len(asking):
            return np.full(len(asking), NONE)
        rows = np.concatenate([among, asking])
        group, _ = group_ids(self.rank[rows], np.concatenate([keys, asked]))
        place = group * len(self.records) + rows
        offered, wanted = np.sort(place[: len(among)]), place[len(among) :]
        at = np.searchsorted(offered, wanted, "right" if way > 0 else "left") - (way < 0)
        found = lookup(offered, np.where(at < len(offered), at, NONE))
        found_group, row = np.divmod(found, len(self.records))
        return np.where(found_group == group[len(among) :], row, NONE)


def _order_across_threads(trace: Trace, rows: Array) -> Array:
    """A handle exists from the end of the call that makes it to the start of its last use."""
    records, op = trace.details[rows], trace.detail_op[rows]
    ends_life = (records["type"] == RecordType.COMPLETE) | has(records, Flag.FREED)
    time = np.where(ends_life, trace.calls.start[op], trace.calls.end[op])
    return np.lexsort((time, trace.op_rank[op]))
