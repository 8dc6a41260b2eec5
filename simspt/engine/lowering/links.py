"""A message's way over the network: overhead, then its links in turn, then latency."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from simspt.arrays import Array, group_ids
from simspt.compiled import kernel
from simspt.engine.draft import Column, Draft
from simspt.engine.lowering.retiming import retimed
from simspt.engine.network import Role
from simspt.graph.tables import NONE
from simspt.machine.costs import message_costs
from simspt.machine.machine import Machine


class Legs(NamedTuple):
    """The measured parts of each transfer, without any queueing."""

    head: Column = 0.0
    out: Column = 0.0
    into: Column = 0.0


def link_ends(machine: Machine, ranks: int, source: Array, dest: Array) -> tuple[Array, Array]:
    """The link by which each message leaves and the one by which it comes in, or NONE."""
    if machine.ranks_per_node:
        source, dest = source // machine.ranks_per_node, dest // machine.ranks_per_node
    crosses = (source != dest) & (machine.links != "unlimited" and not machine.is_ideal)
    if machine.links == "shared":
        return np.where(crosses, np.int32(0), NONE), np.full(len(source), NONE, np.int32)
    return np.where(crosses, source, NONE), np.where(crosses, dest + ranks, NONE)


def measure_legs(
    machine: Machine, ends: tuple[Array, Array], size: Array, begin: Array, deadline: Array
) -> tuple[Legs, Array]:
    """The model's legs, cut to meet the recorded deadlines, and when each message cleared them."""
    costs = message_costs(machine, size)
    deadline = np.maximum(deadline, begin)
    head = np.minimum(costs.send, deadline - begin)
    left_at, out = _queue(ends[0], begin + head, costs.wire, deadline)
    came_at, into = _queue(ends[1], left_at, out, deadline)
    return Legs(head, out, into), np.maximum(left_at + out, came_at + into)


def _queue(link: Array, ready: Array, wire: Array, deadline: Array) -> tuple[Array, Array]:
    order = np.lexsort((ready, link))
    return _serve(order, link.astype(np.int32), ready, wire, deadline.copy())


@kernel
def _serve(
    order: Array, link: Array, ready: Array, wire: Array, deadline: Array
) -> tuple[Array, Array]:
    """First come, first served: when each message got its link, and for how long."""
    start, held = ready.copy(), np.empty(len(order))
    for place in range(len(order) - 1, 0, -1):
        ahead, behind = order[place - 1], order[place]
        if link[ahead] == link[behind] != NONE:
            deadline[ahead] = min(deadline[ahead], deadline[behind])
    for place in range(len(order)):
        ahead, message = order[place - 1], order[place]
        if place and link[ahead] == link[message] != NONE:
            start[message] = max(ready[message], start[ahead] + held[ahead])
        held[message] = max(min(wire[message], deadline[message] - start[message]), 0.0)
    return start, held


@dataclass(frozen=True)
class Route:
    """The tasks of some messages, up to the point where their last byte has crossed."""

    head: Array
    out: Array
    into: Array
    sizes: Array
    size_class: Array


class Wires:
    """Lays messages on one machine's links, which all of a network's messages share."""

    def __init__(self, draft: Draft, machine: Machine) -> None:
        self._draft, self._machine = draft, machine
        self._first_link = draft.resources(2 * draft.ranks)

    def lay(
        self, measured_on: Machine | None, source: Array, dest: Array, size: Array, legs: Legs
    ) -> Route:
        draft, count = self._draft, len(size)
        size_class, first = group_ids(size)
        sizes, size_class = size[first].astype(float), size_class.astype(np.int32)

        def wire(machine: Machine) -> Array:
            return message_costs(machine, sizes).wire

        def busy(machine: Machine) -> tuple[Column, Column]:
            scale, offset = crossing(machine)
            idle = np.maximum(machine.gap_ns - wire(machine), 0)
            if measured_on:
                idle = np.maximum(idle - np.maximum(measured_on.gap_ns - wire(measured_on), 0), 0)
            return scale, offset + idle

        crossing = retimed(measured_on, wire)
        sending = retimed(measured_on, lambda machine: message_costs(machine, sizes).send)
        head = draft.tasks(count, legs.head, draft.prices(len(sizes), sending) + size_class)
        price = draft.prices(len(sizes), crossing, second=busy) + size_class
        out = draft.tasks(count, legs.out, price)
        draft.after_end(head, out)
        leaves_by, comes_by = link_ends(self._machine, draft.ranks, source, dest)
        leaves, comes = leaves_by != NONE, comes_by != NONE
        draft.claim(out[leaves], Role.USE, second=self._first_link + leaves_by[leaves])
        into = np.full(count, NONE, np.int32)
        into[comes] = draft.tasks(int(comes.sum()), rows_of(legs.into, comes), price[comes])
        draft.claim(into[comes], Role.USE, first=self._first_link + comes_by[comes])
        draft.after_start(out, into)
        return Route(head, out, into, sizes, size_class)

    def follow(
        self,
        measured_on: Machine | None,
        route: Route,
        rows: Array | slice,
        weight: Column,
        *,
        receiving: bool = False,
    ) -> Array:
        """Tasks that end a latency after the chosen messages have crossed."""

        def model(machine: Machine) -> Array:
            costs = message_costs(machine, route.sizes)
            return np.asarray(costs.latency + receiving * costs.receive)

        draft, size_class = self._draft, route.size_class[rows]
        price = draft.prices(len(route.sizes), retimed(measured_on, model)) + size_class
        tasks = draft.tasks(len(size_class), rows_of(weight, rows), price)
        draft.after_end(route.out[rows], tasks)
        draft.after_end(route.into[rows], tasks)
        return tasks


def rows_of(column: Column, rows: Array | slice) -> Column:
    return column[rows] if isinstance(column, np.ndarray) else column
