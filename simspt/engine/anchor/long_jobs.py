"""A long stretch that samples take for one job may have been many."""

from dataclasses import replace

import numpy as np

from simspt.engine.anchor.readings import Doubt, Judge
from simspt.graph.draft import renumber
from simspt.graph.graph import Graph
from simspt.graph.tables import OpKind
from simspt.support.arrays import lookup


def with_settled_jobs(graph: Graph, judge: Judge) -> Graph:
    """A job that begins with neither a call nor a visit is likely the rest of the one before."""
    if not len(graph.jobs):
        return graph
    ops, first = graph.ops, graph.job_ops[0]
    goes_on = (
        (ops.kind[first] == OpKind.COMPUTE) & (ops.visits[first] == 0) & (ops.work[first] == 0)
    )
    # A window may have cut off the one before.
    goes_on &= lookup(graph.jobs.pool, lookup(ops.job, first - 1)) == graph.jobs.pool
    goes_on &= ~graph.opens_thread[first]
    if not judge.decide(Doubt.JOBS, np.array(True), goes_on.any()) or not goes_on.any():
        return graph
    order, whole = np.argsort(first), np.empty(len(first), int)
    whole[order] = order[np.maximum.accumulate(np.where(goes_on[order], 0, np.arange(len(first))))]
    job = (np.cumsum(~goes_on) - 1)[whole]
    return replace(graph, ops=renumber(ops, job, "jobs"), jobs=graph.jobs.take(~goes_on))
