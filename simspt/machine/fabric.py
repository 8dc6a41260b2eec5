"""A run's ranks placed on a machine: what each message costs and which links it crosses."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from simspt.graph.tables import NONE, CollectiveKind
from simspt.machine.collectives import Step, steps_by_size
from simspt.machine.machine import Machine, MessageCosts, message_costs
from simspt.machine.placement import is_placed, place
from simspt.machine.topology import Crossings
from simspt.support.arrays import Array, group_ids, offsets, position_in_group
from simspt.support.errors import InputError

LINKS_PER_RANK = 4
_SAMPLED_REPEATS = 8


class Routes(NamedTuple):
    """Message `i` crosses `link[start[i]:start[i + 1]]`."""

    start: Array
    link: Array
    width: Array  # By link: how many messages it carries at full speed.


class Fabric:
    def __init__(self, machine: Machine, ranks: int) -> None:
        self.machine, self.inner = machine, machine.node or machine
        self.node = place(machine, ranks)

    @cached_property
    def most_on_a_node(self) -> int:
        if not (is_placed(self.machine) or self.machine.recorded_placement):
            return 1
        return int(np.unique(self.node, return_counts=True)[1].max())

    @property
    def is_switched(self) -> bool:
        """Whether the nodes' own links are the only ones."""
        return self.machine.topology.kind == "switch"

    @property
    def is_flat(self) -> bool:
        """Whether every rank has a node of its own, on one switch."""
        return self.is_switched and self.most_on_a_node == 1

    def distance(self, source: Array, dest: Array) -> Array:
        """-1 inside a node, and else the extra hops. Equal distances have equal costs."""
        hops = self.machine.topology.extra_hops(self.node[source], self.node[dest])
        return np.where(self.is_local(source, dest), -1, hops)

    def is_local(self, source: Array, dest: Array) -> Array:
        return np.asarray(self.node[source] == self.node[dest])

    def gap(self, source: Array, dest: Array) -> Array:
        return np.where(self.is_local(source, dest), self.inner.gap_ns, self.machine.gap_ns)

    def eager_limit(self, source: Array, dest: Array) -> Array | float:
        if self.is_flat or self.inner.eager_limit == self.machine.eager_limit:
            return self.machine.eager_limit
        local = self.is_local(source, dest)
        return np.where(local, self.inner.eager_limit, self.machine.eager_limit)

    def costs(self, source: Array, dest: Array, size: Array) -> MessageCosts:
        topology, local = self.machine.topology, self.is_local(source, dest)
        outer = message_costs(self.machine, size)
        hops = topology.extra_hops(self.node[source], self.node[dest])
        outer = outer._replace(latency=outer.latency + hops * topology.hop_latency_ns)
        inner = message_costs(self.inner, size)
        return MessageCosts(*(np.where(local, *pair) for pair in zip(inner, outer, strict=True)))

    def speeds(self) -> Array:
        """Each rank's speed, beside that of the machine's usual node."""
        speed, last = np.ones(len(self.node)), int(self.node.max())
        for nodes, factor in self.machine.node_speeds:
            if nodes.start > last:
                raise InputError(
                    f"node_speed names node {nodes.start}, and the run ends on node {last}."
                )
            speed[(self.node >= nodes.start) & (self.node < nodes.stop)] = factor
        return speed

    def end_links(self, source: Array, dest: Array) -> tuple[Array, Array]:
        """The link by which each message leaves and that by which it comes in, or NONE.

        Their numbers are below LINKS_PER_RANK times the ranks. A shared link counts as the first.
        """
        ranks, local = len(self.node), self.is_local(source, dest)
        leaves, comes = np.full((2, len(source)), NONE, np.int32)
        inside, between = local & (source != dest), ~local
        if self.inner.links == "duplex":
            leaves[inside], comes[inside] = source[inside], ranks + dest[inside]
        elif self.inner.links == "shared":
            leaves[inside] = _first_alike(self.node)[source[inside]]
        if self.machine.links == "duplex":
            leaves[between] = 2 * ranks + self._nic[source[between]]
            comes[between] = 3 * ranks + self._nic[dest[between]]
        elif self.machine.links == "shared":
            leaves[between] = 2 * ranks
        return leaves, comes

    def routes(self, source: Array, dest: Array) -> Routes:
        messages, links, widths = ([np.zeros(0, np.int64)] for _ in range(3))
        for crossings in self._crossings(source, dest):
            distinct, link = np.unique(crossings.link, return_inverse=True)
            messages.append(crossings.message)
            links.append(link + sum(map(len, widths)))
            widths.append(np.full(len(distinct), crossings.width))
        message = np.concatenate(messages)
        link = np.concatenate(links)[np.argsort(message, kind="stable")]
        return Routes(offsets(message, len(source)), link, np.concatenate(widths).astype(float))

    def crowding(self, source: Array, dest: Array) -> Array:
        """How many times longer each message is on the wire if all of them start together."""
        crowding = np.ones(len(source))
        for message, link, width in self._crossings(source, dest):
            _, index, count = np.unique(link, return_inverse=True, return_counts=True)
            np.maximum.at(crowding, message, count[index] / width)
        return crowding

    def collective_time(self, kind: CollectiveKind, members: Array, size: Array) -> Array:
        """The closed form for `members`, the root first: each step lasts as its slowest message."""
        time = np.zeros(len(size))
        for rows, sizes, steps in steps_by_size(self.machine, kind, len(members), size):
            time[rows] = sum(self._step_time(step, members, sizes) for step in steps)
        return time

    def _step_time(self, step: Step, members: Array, size: Array) -> Array:
        turns = np.unique(np.linspace(0, step.repeats - 1, _SAMPLED_REPEATS + 2).round())
        times = [self._turn_time(step, int(turn), members, size) for turn in turns]
        return np.asarray(step.repeats * np.mean(times, axis=0))

    def _turn_time(self, step: Step, turn: int, members: Array, size: Array) -> Array:
        source, dest = (members[ranks] for ranks in step.pairs(np.array([turn])))
        topology, local = self.machine.topology, self.is_local(source, dest)
        crowding = self.crowding(source, dest)
        hops = topology.extra_hops(self.node[source], self.node[dest]).max()
        time = np.zeros(len(size))
        for network, chosen in ((self.inner, local), (self.machine, ~local)):
            if chosen.any():
                far = 0.0 if chosen is local else hops * topology.hop_latency_ns
                time = np.maximum(time, far + step.time(network, size, crowding[chosen].max()))
        return time

    def _crossings(self, source: Array, dest: Array) -> Iterator[Crossings]:
        for link in self.end_links(source, dest):
            yield Crossings(np.flatnonzero(link != NONE), link[link != NONE], 1.0)
        remote = np.flatnonzero(~self.is_local(source, dest))
        ends = self.node[source[remote]], self.node[dest[remote]]
        for crossings in self.machine.topology.crossings(*ends, self.machine.nics):
            yield crossings._replace(message=remote[crossings.message])

    @cached_property
    def _nic(self) -> Array:
        """By rank, the lowest rank that uses the same NIC."""
        return _first_alike(self.node, position_in_group(self.node) % self.machine.nics)


def _first_alike(*keys: Array) -> Array:
    group, first = group_ids(*keys)
    return np.asarray(first[group], np.int32)
