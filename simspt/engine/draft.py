"""Putting a network together from whole arrays of tasks and edges."""

from collections.abc import Callable
from typing import Any

import numpy as np

from simspt.arrays import Array, flat
from simspt.compiled import kernel
from simspt.engine.footprint import reserve_pass
from simspt.engine.network import FIRST, FREE, ROW, SECOND, Network, Role
from simspt.errors import InputError
from simspt.graph.tables import NONE
from simspt.machine.machine import Machine

Column = Array | float
Edges = tuple[Array, Array, Array | int]  # Sources, targets, and whether each hangs on a start.
# The scale and the offset of a block of prices, on a given machine.
Tariff = Callable[[Machine], tuple[Column, Column]]

_MOST_TASKS = 2**30 - 1


class Draft:
    def __init__(self, ranks: int) -> None:
        self.ranks = ranks
        self.tariffs: list[tuple[int, Tariff]] = [(1, lambda _: (0, 0)), (1, lambda _: (1, 0))]
        self.parts: dict[str, Any] = {}  # Further fields of the network.
        self._tasks = self._resources = 0
        self._blocks: list[tuple[slice, Column, Column]] = []
        self._edges: list[Edges] = []
        self._claims: list[tuple[Array, Role, Column, Column, Column]] = []
        self._finishes: list[tuple[Array, Column]] = []
        self._second_prices: list[tuple[int, int, int]] = []

    def prices(self, count: int, tariff: Tariff, second: Tariff | None = None) -> int:
        """The first of `count` new prices. `second` prices the hold on a second resource."""
        first = sum(size for size, _ in self.tariffs)
        self.tariffs.append((count, tariff))
        if second:
            self._second_prices.append((first, self.prices(count, second), count))
        return first

    def tasks(self, count: int, weight: Column = 0.0, price: Column = FREE) -> Array:
        """The numbers of `count` new tasks. Where tickets tie, lower numbers go first."""
        block = slice(self._tasks, self._tasks + count)
        if block.stop > _MOST_TASKS:
            raise InputError(
                f"The replay needs over {_MOST_TASKS:,} steps. Choose a part with --window."
            )
        self._blocks.append((block, weight, price))
        self._tasks = block.stop
        return np.arange(block.start, block.stop, dtype=np.int32)

    def resources(self, count: int) -> int:
        """The first of `count` new resources."""
        self._resources += count
        return self._resources - count

    def after_end(self, source: Array, target: Array) -> None:
        """Each target waits for its source to end. Pairs that hold a NONE are left out."""
        self._add_edges(source, target, 0)

    def after_start(self, source: Array, target: Array) -> None:
        self._add_edges(source, target, 1)

    def claim(
        self, tasks: Array, role: Role, first: Column = NONE, second: Column = NONE, row: Column = 0
    ) -> None:
        self._claims.append((tasks, role, first, second, row))

    def finishing(self, tasks: Array, rank: Column) -> None:
        """The ends of `tasks` count towards their ranks' finish times."""
        self._finishes.append((tasks, rank))

    def network(self) -> Network:
        """The finished network. The draft gives up its arrays on the way, to spare memory."""
        reserve_pass(self._tasks)
        successor_start, successors = link(self._tasks, self._edges)
        weight, price = np.zeros(self._tasks), np.zeros(self._tasks, np.int32)
        while self._blocks:
            block, weights, prices = self._blocks.pop()
            price[block] = prices
            if np.any(weights):
                weight[block] = weights
        role, needs = np.zeros(self._tasks, np.uint8), np.zeros((self._tasks, 3), np.int32)
        while self._claims:
            tasks, claimed, first, second, row = self._claims.pop()
            role[tasks] = claimed
            needs[tasks, FIRST], needs[tasks, SECOND], needs[tasks, ROW] = first, second, row
        finishes = np.full(self._tasks, NONE, np.int32)
        while self._finishes:
            tasks, rank = self._finishes.pop()
            finishes[tasks] = rank
        second_price = np.zeros(sum(size for size, _ in self.tariffs), np.int32)
        for first, second, count in self._second_prices:
            second_price[first : first + count] = np.arange(second, second + count)
        return Network(
            *(weight, price, finishes, successor_start, successors, role, needs, second_price),
            *(self.ranks, self._resources),
            **self.parts,
        )

    def _add_edges(self, source: Array, target: Array, on_start: int) -> None:
        source, target = (flat(tasks, np.int32) for tasks in (source, target))
        if source.shape != target.shape:
            raise ValueError("Each edge needs a source and a target.")
        self._edges.append((source, target, on_start))


def link(tasks: int, edges: list[Edges]) -> tuple[Array, Array]:
    """Successor lists from blocks of edges, which are used up."""
    bounds = np.zeros(tasks + 1, np.int32)
    for source, target, _ in edges:
        _count(flat(source, np.int32), flat(target, np.int32), bounds)
    np.cumsum(bounds, dtype=np.int32, out=bounds)
    successors = np.empty(bounds[-1], np.int32)
    while edges:
        source, target, on_start = edges.pop()
        flags = flat(np.broadcast_to(on_start, len(source)), np.bool_)
        _place(flat(source, np.int32), flat(target, np.int32), flags, bounds, successors)
    return bounds, successors


@kernel
def _count(source: Array, target: Array, count: Array) -> None:
    for edge in range(len(source)):
        if source[edge] != NONE and target[edge] != NONE:
            count[source[edge]] += 1


@kernel
def _place(source: Array, target: Array, on_start: Array, bounds: Array, successors: Array) -> None:
    """Fill each list from its end, which leaves `bounds` at the beginnings."""
    for edge in range(len(source) - 1, -1, -1):
        if source[edge] != NONE and target[edge] != NONE:
            bounds[source[edge]] -= 1
            successors[bounds[source[edge]]] = 2 * target[edge] + on_start[edge]
