"""What the writers are given: a graph, and when each of its operations ran."""

from dataclasses import dataclass
from typing import Self

from simspt.arrays import Array
from simspt.graph.graph import Graph


@dataclass(frozen=True)
class Times:
    """By operation, from the run's beginning. A delay lies between `work_end` and `call_start`."""

    work_start: Array
    work_end: Array
    call_start: Array
    ready: Array  # Until then, the call waits for others. Only a replay can tell.
    call_end: Array

    @classmethod
    def measured(cls, graph: Graph) -> Self:
        origin = graph.work_start.min()
        start = graph.ops.start - origin
        return cls(graph.work_start - origin, start, start, start, graph.ops.end - origin)


@dataclass(frozen=True)
class Execution:
    graph: Graph
    times: Times | None = None
