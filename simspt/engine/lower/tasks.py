"""The lowering of a task graph: tasks, their dependencies and their workers."""

from collections.abc import Hashable

import numpy as np

from simspt.engine.lower.builder import DagBuilder, LoweredRun, Variant
from simspt.graph.graph import Graph
from simspt.graph.tables import NONE, EdgeKind
from simspt.kernels.dag import Locks


class TaskLowering:
    """A task on thread 0 takes any free worker; each other thread is a worker with a name."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def shape(self, variant: Variant) -> Hashable:
        return variant.machine.workers

    def lower(self, variant: Variant) -> LoweredRun:
        graph, builder = self._graph, DagBuilder(self._graph.ranks)
        ops, edges, workers = graph.ops, graph.edges, variant.machine.workers
        work = builder.tasks(len(ops), ops.work)
        builder.finishing(work, graph.op_rank)
        named = ops.thread > 0
        builder.use(work[named], builder.resources(len(graph.threads)) + ops.thread[named])
        first = work.copy()
        if workers and not named.all():
            jobs = int(np.count_nonzero(~named))
            releases, first[~named] = builder.tasks(jobs), builder.tasks(jobs)
            builder.after_end(first[~named], work[~named])
            builder.after_end(work[~named], releases)
            pool = Locks(np.zeros(jobs), np.ones(jobs), np.array([min(workers, jobs)]))
            builder.add_locks(first[~named], releases, pool)
        on_start = edges.kind == EdgeKind.AFTER_START
        builder.after_start(work[edges.source[on_start]], first[edges.target[on_start]])
        builder.after_end(work[edges.source[~on_start]], first[edges.target[~on_start]])
        return builder.lowered(work=work, entry=work, call=np.full(len(ops), NONE, np.int32))
