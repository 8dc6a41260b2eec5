"""Instructions and cycles of a run's computation, where a recording or a trace counted them."""

import numpy as np

from simspt.graph.graph import Graph
from simspt.support.arrays import NONE, Array, group_ids

_LEAST_COUNTED = 0.5  # Of the computation.


def counted_by_op(graph: Graph) -> Array:
    """A row of instructions and one of cycles. NaN where no burst of that site was counted."""
    ops, rows = graph.ops, graph.counters
    if not len(rows):
        return np.broadcast_to(np.nan, (2, len(ops)))
    rows = rows.take((rows.site == NONE) & (ops.work[rows.op] > 0))
    kind, first = group_ids(ops.site, ops.context)
    found = []
    for values in (rows.instructions, rows.cycles):
        op, values = rows.op[~np.isnan(values)], values[~np.isnan(values)]
        total, time = (np.bincount(kind[op], each, len(first)) for each in (values, ops.work[op]))
        counts = ops.work * (total / np.where(time > 0, time, np.nan))[kind]
        counts[op] = values
        found.append(counts)
    return np.array(found)


def counted_totals(graph: Graph) -> Array:
    """Instructions, cycles and the time that they took, or NaN where too little was counted."""
    if not len(graph.counters):
        return np.full(3, np.nan)
    counts, work = counted_by_op(graph), graph.ops.work
    covered = ~np.isnan(counts) @ work
    covered = np.where(covered > _LEAST_COUNTED * work.sum(), covered, np.nan)
    return np.append(np.nansum(counts, axis=1) * work.sum() / covered, work.sum())
