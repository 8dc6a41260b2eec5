"""A run's ranks laid out on a machine: what each message costs and which links it crosses."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from simspt.arrays import Array, offsets, position_in_group
from simspt.errors import InputError
from simspt.graph.tables import CollectiveKind
from simspt.machine.algorithms import Step
from simspt.machine.collectives import steps_by_size
from simspt.machine.costs import MessageCosts, message_costs
from simspt.machine.machine import Machine
from simspt.machine.placement import place
from simspt.machine.topology import Crossings

_SAMPLED_REPEATS = 8


class Routes(NamedTuple):
    """Message `i` crosses `link[start[i]:start[i + 1]]`."""

    start: Array
    link: Array
    width: Array  # By link: how many messages it carries at full speed.


class Layout:
    def __init__(self, machine: Machine, ranks: int) -> None:
        self.machine, self.inner = machine, machine.node or machine
        self.node = place(machine, ranks)
        self.most_on_a_node = int(np.unique(self.node, return_counts=True)[1].max())
        self._nic = self.node * machine.nics + position_in_group(self.node) % machine.nics

    @property
    def is_flat(self) -> bool:
        """Whether every rank has a node of its own, on one switch."""
        return self.most_on_a_node == 1 and self.machine.topology.kind == "switch"

    def is_local(self, source: Array, dest: Array) -> Array:
        return np.asarray(self.node[source] == self.node[dest])

    def eager_limit(self, source: Array, dest: Array) -> Array:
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
        is_local = self.is_local(source, dest)
        local, remote = np.flatnonzero(is_local & (source != dest)), np.flatnonzero(~is_local)
        if self.inner.links == "duplex":
            yield from (Crossings(local, end[local], 1.0) for end in (source, dest))
        elif self.inner.links == "shared":
            yield Crossings(local, self.node[source[local]], 1.0)
        if self.machine.links == "duplex":
            yield from (Crossings(remote, self._nic[end[remote]], 1.0) for end in (source, dest))
        elif self.machine.links == "shared":
            yield Crossings(remote, np.zeros(len(remote), np.int64), 1.0)
        ends = self.node[source[remote]], self.node[dest[remote]]
        for crossings in self.machine.topology.crossings(*ends, self.machine.nics):
            yield crossings._replace(message=remote[crossings.message])
