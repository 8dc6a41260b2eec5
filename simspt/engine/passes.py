"""One pass forwards and one backwards over a plain network: its times and its slack."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from simspt.arrays import Array
from simspt.compiled import kernel
from simspt.engine.network import Network
from simspt.graph.tables import NONE


@dataclass(frozen=True, eq=False)
class Schedule:
    """One scenario on a plain network, by task."""

    network: Network
    order: Array  # Predecessors first.
    cost: Array
    start: Array
    bound_by: Array  # The predecessor that set the start, or NONE.

    @classmethod
    def of(cls, network: Network, order: Array, cost: Array) -> "Schedule":
        return cls(network, order, cost, *forward(network, order, cost))

    @cached_property
    def end(self) -> Array:
        return np.asarray(self.start + self.cost)

    @cached_property
    def rank_finish(self) -> Array:
        finishing = np.flatnonzero(self.network.finishes != NONE)
        finish = np.zeros(self.network.ranks)
        end = self.start[finishing] + self.cost[finishing]
        np.maximum.at(finish, self.network.finishes[finishing], end)
        return finish

    @cached_property
    def slack(self) -> Array:
        """How much longer each task could last without lengthening the run."""
        _, latest_end = latest_times(self.network, self.order, self.cost, self.rank_finish.max())
        latest_end -= self.start
        latest_end -= self.cost
        return np.maximum(latest_end, 0, out=latest_end)


def forward(network: Network, order: Array, cost: Array) -> tuple[Array, Array]:
    """Each task's earliest start, and the predecessor that bound it."""
    return _forward(network.successor_start, network.successors, order, cost)


def latest_times(
    network: Network, order: Array, cost: Array, run_time: float
) -> tuple[Array, Array]:
    """How late each task may start, and end, without lengthening the run."""
    latest_end = np.where(network.finishes != NONE, run_time, np.inf)
    start = _backward(network.successor_start, network.successors, order, cost, latest_end)
    return start, latest_end


@kernel
def _forward(bounds: Array, successors: Array, order: Array, cost: Array) -> tuple[Array, Array]:
    start, bound_by = np.zeros(len(cost)), np.full(len(cost), NONE, np.int32)
    for task in order:
        for edge in range(bounds[task], bounds[task + 1]):
            successor = successors[edge] >> 1
            time = start[task] if successors[edge] & 1 else start[task] + cost[task]
            if time > start[successor] or bound_by[successor] == NONE:
                start[successor], bound_by[successor] = time, task
    return start, bound_by


@kernel
def _backward(bounds: Array, successors: Array, order: Array, cost: Array, end: Array) -> Array:
    start = np.full(len(cost), np.inf)
    for task in order[::-1]:
        for edge in range(bounds[task], bounds[task + 1]):
            limit = start if successors[edge] & 1 else end
            limit[task] = min(limit[task], start[successors[edge] >> 1])
        start[task] = min(start[task], end[task] - cost[task])
    return start
