"""A part as strands, whose steps are in a temporary file that all parts share."""

from typing import NamedTuple

import numpy as np

from simspt.engine.cost.dag import CostedDag
from simspt.engine.streaming.part_replay import PartReplay
from simspt.engine.streaming.shelf import Shelf
from simspt.kernels.dag import ROW, Role, TaskDag
from simspt.kernels.strands import Strands, write_strands
from simspt.support.arrays import NONE, Array

_MOST_STRANDS = 3_000_000  # Of a run. Each takes some 130 bytes in every replay that is under way.


class NoStrandsError(Exception):
    """The threads compete for more than locks, or wait for each other too often."""


class PartStrands(NamedTuple):
    strands: Strands  # Without steps. Its `first` counts the words of the file.
    gates: Array  # By echo: the strand that begins with its gate.
    shared_locks: int  # The first so many have their numbers in the run.


class StepFile(NamedTuple):
    shelf: Shelf
    operations: int  # Of the run.

    def add(self, part: PartReplay, costed: CostedDag) -> PartStrands:
        holds, ops, dag = part.graph.holds, part.graph.ops, costed.dag
        shared = int(holds.lock.max(initial=NONE)) + 1
        # Other locks, such as signals, are known only to their part, so none may be taken twice.
        if len(dag.locks.lock) - len(holds) != len(dag.locks.capacity) - shared:
            raise NoStrandsError
        strands = write_strands(
            _without_holds(dag, np.flatnonzero(ops.echo[holds.release] != NONE))
        )
        if strands is None or len(strands.first) * self.operations > _MOST_STRANDS * len(ops):
            raise NoStrandsError
        if (start := self.shelf.put(strands.steps)) is None:
            raise NoStrandsError
        gates = np.empty(len(part.seams.echoes), int)
        first_gate = len(costed.lowered.dag.second_class) - dag.resources - len(gates)
        gate = dag.cost_class[strands.head] - first_gate
        is_gate = (gate >= 0) & (gate < len(gates))
        gates[gate[is_gate]] = np.flatnonzero(is_gate)
        none = np.zeros(0, np.int64)
        placed = strands._replace(steps=none, head=none, first=strands.first + start)
        return PartStrands(placed, gates, shared)


def _without_holds(dag: TaskDag, rows: Array) -> TaskDag:
    """Those that echo an earlier part's, which now holds the lock itself."""
    role, task = dag.role.copy(), np.flatnonzero(dag.needs[:, ROW] <= rows.max(initial=NONE))
    task = task[(role[task] == Role.ACQUIRE) | (role[task] == Role.RELEASE)]
    role[task[np.isin(dag.needs[task, ROW], rows)]] = Role.PLAIN
    return dag._replace(role=role)
