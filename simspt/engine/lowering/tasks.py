"""The lowering of a task graph: tasks, their dependencies and their workers."""

from collections.abc import Hashable

import numpy as np

from simspt.engine.draft import Draft
from simspt.engine.lowering.lowered import Lowered, Setting
from simspt.engine.network import Locks, Role
from simspt.graph.graph import Graph
from simspt.graph.tables import NONE, EdgeKind


class TaskLowering:
    """A task on thread 0 takes any free worker; each other thread is a worker with a name."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def shape(self, setting: Setting) -> Hashable:
        return setting.machine.workers

    def lower(self, setting: Setting) -> Lowered:
        graph, draft = self._graph, Draft(self._graph.ranks)
        ops, edges, workers = graph.ops, graph.edges, setting.machine.workers
        work = draft.tasks(len(ops), ops.work)
        draft.finishing(work, graph.op_rank)
        named = ops.thread > 0
        draft.claim(work[named], Role.USE, draft.resources(len(graph.threads)) + ops.thread[named])
        first = work.copy()
        if workers and not named.all():
            row = np.arange(np.count_nonzero(~named))
            releases, first[~named] = draft.tasks(len(row)), draft.tasks(len(row))
            draft.after_end(first[~named], work[~named])
            draft.after_end(work[~named], releases)
            draft.claim(first[~named], Role.ACQUIRE, row=row)
            draft.claim(releases, Role.RELEASE, row=row)
            one_each = np.ones(len(row), np.int32)
            pool = np.array([min(workers, len(row))], np.int32)
            draft.parts["locks"] = Locks(0 * one_each, one_each, pool)
        on_start = edges.kind == EdgeKind.AFTER_START
        draft.after_start(work[edges.source[on_start]], first[edges.target[on_start]])
        draft.after_end(work[edges.source[~on_start]], first[edges.target[~on_start]])
        return Lowered(
            draft.network(), draft.tariffs, work, work, np.full(len(ops), NONE, np.int32)
        )
