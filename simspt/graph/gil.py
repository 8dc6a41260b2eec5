"""Python's global lock: one for each process, held for each burst that is `under_gil`."""

import numpy as np

from simspt.graph.graph import Graph
from simspt.graph.tables import Holds
from simspt.support.arrays import NONE, group_ids

_DEFAULT_INTERVAL_S = 0.005


def gil_holds(graph: Graph) -> Holds:
    """The call before a burst takes the lock, so one that begins a thread or a job has none."""
    ops, threads = graph.ops, graph.threads
    op = np.flatnonzero(ops.under_gil)
    op = op[(op > 0) & (ops.thread[op] == ops.thread[op - 1]) & (ops.job[op] == ops.job[op - 1])]
    lock, _ = group_ids(threads.rank[ops.thread[op]], threads.process[ops.thread[op]])
    return Holds(lock=lock, acquire=op - 1, release=op, site=np.array(NONE))


def switch_interval(graph: Graph) -> float:
    return float(graph.notes.provenance.get("switch_interval_s", _DEFAULT_INTERVAL_S)) * 1e9
