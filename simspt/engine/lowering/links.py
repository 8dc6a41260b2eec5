"""A message's way over the network: overhead, then its links in turn, then latency."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from simspt.arrays import Array, group_ids
from simspt.compiled import kernel
from simspt.engine.draft import Column, Draft
from simspt.engine.lowering.retiming import retimed
from simspt.engine.network import Flows, Role
from simspt.graph.tables import NONE
from simspt.machine.costs import MessageCosts
from simspt.machine.fabric import LINKS_PER_RANK, Fabric
from simspt.machine.machine import Machine


class Legs(NamedTuple):
    """The measured parts of each transfer, without any queueing."""

    head: Column = 0.0
    out: Column = 0.0
    into: Column = 0.0


class MessageClasses:
    """Messages grouped so that those of a class cost the same, on the source and on the target."""

    def __init__(self, fabrics: Sequence[Fabric], source: Array, dest: Array, size: Array) -> None:
        distances = (fabric.distance(source, dest) for fabric in fabrics if not fabric.is_flat)
        of_message, first = group_ids(size, source == dest, *distances)
        self.of_message, self.count = of_message.astype(np.int32), len(first)
        self._ranks = len(fabrics[0].node)
        self._ends, self._size = (source[first], dest[first]), size[first].astype(float)

    def costs(self, machine: Machine) -> MessageCosts:
        return Fabric(machine, self._ranks).costs(*self._ends, self._size)

    def idle(self, machine: Machine) -> Array:
        """How long the gap keeps a link unused after the message."""
        gap = Fabric(machine, self._ranks).gap(*self._ends)
        return np.asarray(np.maximum(gap - self.costs(machine).wire, 0))


def measure_legs(
    costs: MessageCosts, ends: tuple[Array, Array], begin: Array, deadline: Array
) -> tuple[Legs, Array]:
    """The model's legs, cut to meet the recorded deadlines, and when each message cleared them."""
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
    classes: MessageClasses


class Wires:
    """Lays messages on the target's links, which all of a network's messages share.

    In a node and on one switch, a link is a queue. Longer routes are flows, which share fairly.
    """

    def __init__(self, draft: Draft, source: Fabric, target: Fabric) -> None:
        self._draft, self.fabrics, self.target = draft, (source, target), target
        self._first_link = draft.resources(LINKS_PER_RANK * draft.ranks)
        self._flows: list[tuple[Array, Array, Array, Array]] = []

    def lay(
        self, measured_on: Machine | None, source: Array, dest: Array, size: Array, legs: Legs
    ) -> Route:
        draft, count = self._draft, len(size)
        classes = MessageClasses(self.fabrics, source, dest, size)

        def busy(machine: Machine) -> tuple[Column, Column]:
            scale, offset = crossing(machine)
            idle = classes.idle(machine) - (classes.idle(measured_on) if measured_on else 0)
            return scale, offset + np.maximum(idle, 0)

        crossing = retimed(measured_on, lambda machine: classes.costs(machine).wire)
        sending = retimed(measured_on, lambda machine: classes.costs(machine).send)
        head = draft.tasks(
            count, legs.head, draft.prices(classes.count, sending) + classes.of_message
        )
        price = draft.prices(classes.count, crossing, second=busy) + classes.of_message
        out, into = draft.tasks(count, legs.out, price), np.full(count, NONE, np.int32)
        draft.after_end(head, out)
        if self.target.machine.is_ideal:
            return Route(head, out, into, classes)
        leaves_by, comes_by = self.target.end_links(source, dest)
        if not self.target.is_switched:
            flows = ~self.target.is_local(source, dest)
            scale, offset = np.broadcast_arrays(*crossing(self.target.machine))
            alone = np.maximum(legs.out * scale[classes.of_message] + offset[classes.of_message], 0)
            self._flows.append((out[flows], source[flows], dest[flows], alone[flows]))
            leaves_by[flows] = comes_by[flows] = NONE
        leaves, comes = leaves_by != NONE, comes_by != NONE
        draft.claim(out[leaves], Role.USE, second=self._first_link + leaves_by[leaves])
        into[comes] = draft.tasks(int(comes.sum()), rows_of(legs.into, comes), price[comes])
        draft.claim(into[comes], Role.USE, first=self._first_link + comes_by[comes])
        draft.after_start(out, into)
        return Route(head, out, into, classes)

    def finish(self) -> None:
        """Route the flows. A flow's size is its time alone, so one link carries a rate of 1."""
        if self._flows:
            tasks, source, dest, alone = map(np.concatenate, zip(*self._flows, strict=True))
            start, link, width = self.target.routes(source, dest)
            self._draft.claim(tasks, Role.FLOW, row=np.arange(len(tasks)))
            self._draft.parts["flows"] = Flows(alone, start, link.astype(np.int32), width)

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
            costs = route.classes.costs(machine)
            return np.asarray(costs.latency + receiving * costs.receive)

        draft, of_message = self._draft, route.classes.of_message[rows]
        price = draft.prices(route.classes.count, retimed(measured_on, model)) + of_message
        tasks = draft.tasks(len(of_message), rows_of(weight, rows), price)
        draft.after_end(route.out[rows], tasks)
        draft.after_end(route.into[rows], tasks)
        return tasks


def rows_of(column: Column, rows: Array | slice) -> Column:
    return column[rows] if isinstance(column, np.ndarray) else column
