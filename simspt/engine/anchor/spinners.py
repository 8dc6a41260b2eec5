"""When waits that spin were on a core."""

from typing import NamedTuple

import numpy as np

from simspt.engine.anchor import demand
from simspt.graph.graph import Graph
from simspt.graph.tables import OpKind
from simspt.support.arrays import Array, distinct

# A team's workers wait for its next region also after the last. LLVM's spin for so long.
_BLOCK_TIME_NS = 200e6


class Spinners(NamedTuple):
    """Each row is a spin that comes onto a core or leaves it."""

    thread: Array
    time: Array
    # What it adds to three counts: the running spins that keep their cores in replay, the running
    # ones that give way, and all that give way and are awake.
    steps: Array


def running_spinners(graph: Graph, spinning: Array) -> Spinners:
    """A wait that the process's exit cut short has no length. It may have spun throughout."""
    ops, spins = graph.ops, demand.spins(graph) > 0
    end = ops.start + np.sum(demand.call_times(graph), axis=0)
    spells = graph.cpu_times.take(graph.cpu_times.in_call & spins[graph.cpu_times.op])
    back = end[spells.op] - spells.before_end
    left = np.maximum(back - spells.runnable - spells.blocked, ops.start[spells.op])
    is_last = np.roll(graph.opens_thread, -1) & (ops.kind == OpKind.SYNC)
    lingers = np.flatnonzero(is_last & np.isin(ops.site, distinct(ops.site[spins])))
    whole = np.flatnonzero(spins)
    op = np.concatenate([whole, spells.op, lingers])
    comes = ops.start[whole], back, end[lingers]
    goes = end[whole], left, end[lingers] + _BLOCK_TIME_NS
    keeps_core = np.append(spinning[op[: len(op) - len(lingers)]] > 0, np.zeros(len(lingers), bool))
    wakes = np.concatenate([np.ones(len(whole)), spells.blocked > 0, np.ones(len(lingers))])
    counts = np.array([keeps_core, ~keeps_core, ~keeps_core * wakes], np.int32)
    return Spinners(
        np.tile(ops.thread[op], 2), np.concatenate([*comes, *goes]), np.hstack([counts, -counts])
    )
