"""The cost of handing over a hot lock, which goes with its contention and comes with it."""

from collections.abc import Sequence

import numpy as np

from simspt.engine.cost.work import WorkCosts
from simspt.engine.lower.builder import Handovers
from simspt.engine.lower.cores import seating
from simspt.graph.graph import Graph
from simspt.kernels.dag import Costs
from simspt.machine.machine import Machine
from simspt.support.arrays import Array


class HandoverCosts:
    def __init__(self, graph: Graph, source: Machine, laid: Handovers, work: WorkCosts) -> None:
        self._graph, self._source, self._laid, lock = graph, source, laid, laid.lock
        self._before = lock.recorded_chance(graph)
        # Of the holds and of all around them: by class of work, its time and its operations.
        self._sums = [
            [np.bincount(work.of_op[ops], x, work.classes) for x in (graph.ops.work[ops], None)]
            for ops in (lock.held, lock.around)
        ]

    def fill(self, table: Costs, work: Costs, machines: Sequence[Machine]) -> None:
        """Write this lock's rows of `table`, which like `work` has a column for each machine."""
        lock, classes, visits = self._laid
        held, around = (time @ work.scale + count @ work.offset for time, count in self._sums)
        change = lock.response * (lock.chance(held, around, self._threads(machines)) - self._before)
        change[np.abs(change) < 1e-9] = 0
        kept = np.clip(1 + change / self._before, 0, 1) if self._before else np.ones(len(change))
        added = lock.meeting[:, None, None] * visits[:, None] * np.maximum(change, 0)
        table.scale[classes] = kept
        table.offset[classes] = lock.alone[:, None, None] * (1 - kept) + added

    def _threads(self, machines: Sequence[Machine]) -> Array:
        """How many can be at the lock at once."""
        lock, graph = self._laid.lock, self._graph
        rank, found = graph.op_rank[lock.calls[0, 0]], {}
        for key, machine in {id(machine): machine for machine in machines}.items():
            seats = seating(graph, self._source, machine)
            threads = (lock.is_in_pool and machine.threads) or lock.threads
            found[key] = min(threads, seats.cores[seats.node[rank]]) if seats else threads
        return np.array([found[id(machine)] for machine in machines])
