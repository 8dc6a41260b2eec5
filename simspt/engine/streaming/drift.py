"""Threads that compete, with nothing to keep them together.

In a replay, one may get parts ahead of another. They then meet in other operations than those that
share a part. own_pace.py shows that for locks, and for anything else only the whole run can.
"""

import numpy as np

from simspt.engine.streaming.errors import WholeRunError
from simspt.graph.graph import Graph
from simspt.graph.parts import LongRun
from simspt.kernels.dag import TaskDag
from simspt.support.arrays import Array, among
from simspt.support.memory import available

NOTABLE_DRIFT = 0.01  # Of the run time.
_BUSY_LOCK = 0.05  # Of the time, for which it is held.
_BYTES_AN_OPERATION = 700  # Of any analysis of a whole run.


def fits_whole(run: LongRun) -> bool:
    return max(run.weights) == 1 and _BYTES_AN_OPERATION * run.operations < available()[0]


def prefer_whole(run: LongRun) -> None:
    """Where that does not fit, the parts go on, and the bounds cover the drift."""
    if fits_whole(run):
        raise WholeRunError("A race between threads that drift far apart")


def without_rivals(dag: TaskDag) -> TaskDag:
    """With a lock for each hold. Those who meet in a part need not meet in the whole run."""
    locks, own = dag.locks, np.arange(len(dag.locks.lock), dtype=dag.locks.lock.dtype)
    by_hold = {"capacity": locks.capacity[locks.lock], "turn": locks.turn[locks.lock]}
    return dag._replace(locks=locks._replace(lock=own, **by_hold))


def unbound_work(part: Graph, competes: Array) -> Array:
    """By thread, its work if it `competes` for a busy lock and hardly waits for anything else."""
    ops, threads = part.ops, len(part.threads)
    if not competes.any():
        return np.zeros(threads)
    waits = np.concatenate([part.edges.target, part.receives.post, part.members.post])
    is_unbound = np.bincount(ops.thread[waits], minlength=threads) <= threads
    bursts = part.cpu_times.take(~part.cpu_times.in_call)
    off_core = np.bincount(ops.thread[bursts.op], bursts.runnable, threads)
    return np.asarray(
        (np.bincount(ops.thread, ops.work, threads) - off_core) * competes * is_unbound
    )


def at_busy_locks(graph: Graph) -> Array:
    """By thread, whether it takes a lock that is often held."""
    holds, ops, threads = graph.holds, graph.ops, len(graph.threads)
    if not len(holds):
        return np.zeros(threads, bool)
    worked = np.cumsum(ops.work)
    held = np.bincount(holds.lock, (worked[holds.release] - worked[holds.acquire]) * ~holds.shared)
    is_busy = held > _BUSY_LOCK * np.bincount(ops.thread, ops.work).max()
    return among(threads, ops.thread[holds.acquire[is_busy[holds.lock]]])
