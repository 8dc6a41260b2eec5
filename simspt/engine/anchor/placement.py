"""Which threads shared which core, and whether the kernel would have moved them.

The kernel moves a thread to a core that falls idle. A wait that spins or yields keeps its core
looking busy, so that two threads with work may share one while the other does none.
"""

import numpy as np

from simspt.engine.anchor import demand
from simspt.engine.anchor.cores import recorded_cores, was_crowded
from simspt.engine.anchor.readings import Doubt, Judge, is_notable
from simspt.graph.graph import Graph
from simspt.support.arrays import NONE, Array, group_ids


def kept_cores(graph: Graph, judge: Judge) -> Array | None:
    """By operation, its core among all of the run's. None where cores are shared evenly."""
    ops, cores = graph.ops, recorded_cores(graph)
    if cores is None or not was_crowded(graph) or cores.min() < 2:
        return None
    known = np.maximum.accumulate(np.where(ops.core == NONE, 0, np.arange(len(ops))))
    known = np.maximum(known, (ops.core != NONE).argmax())
    node = graph.threads.node[ops.thread]
    core, first = group_ids(node, ops.core[known])
    used = np.bincount(node[first], minlength=graph.threads.node.max() + 1)[graph.threads.node]
    # Under a quota, threads run on more cores than they have.
    if (used != cores).any() or not is_notable(graph, graph.cpu_times.runnable.sum()):
        return None
    busy = np.bincount(graph.threads.node, demand.busy_threads(graph, demand.awake(graph)))
    never_idle = (busy[graph.threads.node] > cores).any()
    return core if judge.decide(Doubt.BALANCING, np.array(never_idle), np.array(True)) else None
