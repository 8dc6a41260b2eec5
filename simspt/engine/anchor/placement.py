"""Which threads shared which core, and whether the kernel would have moved them.

The kernel moves a thread to a core that falls idle, but not at once. A wait that spins or yields
keeps its core looking busy, so that two threads with work may share one while the other does none.
"""

from typing import NamedTuple

import numpy as np

from simspt.engine.anchor import demand
from simspt.engine.anchor.cores import recorded_cores, was_crowded
from simspt.engine.anchor.readings import Doubt, Judge, is_notable
from simspt.engine.anchor.stacking import core_losses
from simspt.graph.graph import Graph
from simspt.support.arrays import NONE, Array, group_ids

_BUSY_HOST = 0.15  # With more of the cores' time gone to others, they decided who ran where.
# The other readings: threads move if they likely stay or the reverse, and lose nothing or more.
_OTHER_WAY, _NO_LOSS, _MORE_LOSS = 1, 2, 3


class CorePlacement(NamedTuple):
    """By operation."""

    core: Array | None = None  # Among all of the run's. With None, it shares the whole node.
    # As in `CoreLosses`.
    idle: Array | None = None
    spun: Array | None = None


def recorded_placement(graph: Graph, spinning: Array, judge: Judge) -> CorePlacement | None:
    """None where cores are shared evenly, and nothing is lost."""
    cores = recorded_cores(graph)
    if cores is None or (core := _core_of_ops(graph, cores)) is None:
        return None
    stays, losses = _stays(graph, cores), core_losses(graph, core, cores, spinning)
    times = int(losses.foreign < _BUSY_HOST)
    matters = is_notable(graph, graph.ops.work @ (losses.idle + losses.spun))
    others = [_OTHER_WAY, *([_NO_LOSS] * times + [_MORE_LOSS]) * bool(matters)]
    case = judge.choose(Doubt.BALANCING, others)
    if case == _NO_LOSS:
        return None
    times += case == _MORE_LOSS
    if stays != (case == _OTHER_WAY):
        return CorePlacement(core, spun=times * losses.spun)
    return CorePlacement(idle=times * losses.idle, spun=times * losses.spun) if times else None


def _core_of_ops(graph: Graph, cores: Array) -> Array | None:
    """None unless it matters, and the recording shows it."""
    ops = graph.ops
    if not graph.timed or not was_crowded(graph) or cores.min() < 2:
        return None
    known = np.maximum.accumulate(np.where(ops.core == NONE, 0, np.arange(len(ops))))
    known = np.maximum(known, (ops.core != NONE).argmax())
    node = graph.threads.node[ops.thread]
    core, first = group_ids(node, ops.core[known])
    used = np.bincount(node[first], minlength=graph.threads.node.max() + 1)[graph.threads.node]
    # Under a quota, threads run on more cores than they have.
    if (used != cores).any() or not is_notable(graph, graph.cpu_times.runnable.sum()):
        return None
    return core


def _stays(graph: Graph, cores: Array) -> bool:
    """Whether more threads than cores hardly ever slept, unless they are a master and its workers.

    A master waits for a worker's burst to end, which an even share of that core would hide.
    """
    ops, node = graph.ops, graph.threads.node
    busy = np.bincount(node, demand.busy_threads(graph, demand.awake(graph)))
    has_master = graph.ranks > 1 and 2 * ops.work @ (ops.job != NONE) > ops.work.sum()
    return bool((busy[node] > cores).any() and not has_master)
