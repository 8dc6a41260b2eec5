"""Which parts of a machine's network the runs reach, and which a larger run would."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from itertools import pairwise
from math import prod
from typing import NamedTuple

import numpy as np

from simspt.analysis.scale.fit import ENOUGH_POINTS, FEWEST_POINTS
from simspt.engine.anchor.network import recorded_nodes
from simspt.graph.graph import Graph
from simspt.machine.fabric import Fabric
from simspt.machine.machine import Machine
from simspt.machine.placement import is_placed, place
from simspt.machine.topology import Topology
from simspt.support.arrays import Array
from simspt.support.text import counted

_MOST_PLACED = 2**20  # More ranks than these are taken to reach no further.
_NETWORK = (
    *("latency_ns", "pieces", "gap_ns", "send_overhead_ns", "receive_overhead_ns"),
    *("eager_limit", "links"),
)
_UNPLACED = {
    **dict.fromkeys(("nodes", "ranks_per_node", "placement", "recorded_placement", "node")),
    "topology": Topology(),
    "node_speeds": (),
}


class PlacedRun(NamedTuple):
    machine: Machine
    recorded: Array | None  # The node of each rank as it was recorded, if known.
    communicates: bool
    hops: int | None  # The most extra hops of any message. None if collectives may go anywhere.

    @classmethod
    def of(cls, graph: Graph, machine: Machine) -> "PlacedRun":
        # Only MPI's rules know nodes; those of schedules and task graphs do not.
        communicates = graph.ordered and bool(len(graph.sends) or len(graph.members))
        hops = None
        if communicates and machine.topology.kind == "torus" and not len(graph.members):
            ends = graph.op_rank[graph.sends.post], graph.sends.dest
            hops = int(Fabric(machine, graph.ranks).distance(*ends).max())
        return cls(machine, recorded_nodes(graph) if graph.timed else None, communicates, hops)


class Reach(NamedTuple):
    """What lies between the ranks of one run."""

    most_on_a_node: int
    nodes: int
    levels: int  # Those of a fat tree above its leaves, or a torus's dimensions beyond the first.
    hops: int  # The most that a route has beyond that between the nearest two nodes.

    @property
    def networks(self) -> tuple[bool, bool, int]:
        """Runs that agree in this can follow one formula."""
        return self.most_on_a_node > 1, self.nodes > 1, self.levels


class Extreme(NamedTuple):
    """All messages take the worst way that `reach` allows or, without one, stay inside a node."""

    reach: Reach | None
    keeps_nodes: bool = False

    def applied_to(self, machine: Machine) -> Machine:
        if self.reach is None:
            return _all_near(machine)
        far = _all_far(self.reach, machine)
        return far if self.keeps_nodes else _unpacked(self.reach, far)


class NetworkUse:
    def __init__(self, runs: Mapping[int, PlacedRun]) -> None:
        self._runs = dict(sorted(runs.items()))
        largest = self._runs[max(runs)]
        self._machine = largest.machine
        self._communicates = any(run.communicates for run in runs.values())
        spans = [run.recorded.max() > 0 for run in runs.values() if run.recorded is not None]
        unplaced = not is_placed(self._machine) and len(spans) == len(runs)
        self._as_recorded = unplaced and any(spans)
        self.stays_on_one_node = unplaced and not any(spans) and self._communicates
        if self._as_recorded and largest.recorded is not None:
            # A run of another size is taken to fill its nodes as the largest did.
            fullest = int(np.bincount(largest.recorded).max())
            self._machine = self._machine.changed(ranks_per_node=fullest)
        self.reach = cache(self._reach)

    @property
    def largest(self) -> int:
        return max(self._runs)

    @property
    def borders(self) -> list[int]:
        """The rank counts, among those of the runs, from which another network is in use."""
        return [
            self._first_like(more, fewer)
            for fewer, more in pairwise(self._runs)
            if self._communicates and self._networks(fewer) != self._networks(more)
        ]

    @property
    def settled_borders(self) -> list[int]:
        """Those that enough runs follow for a formula."""
        return [n for n in self.borders if sum(r >= n for r in self._runs) >= FEWEST_POINTS]

    @property
    def is_settling(self) -> bool:
        """Whether the last change of network is too recent for the runs to show its form."""
        return any(sum(r >= n for r in self._runs) < ENOUGH_POINTS for n in self.borders)

    def objection(self, ranks: int) -> str | None:
        """Why the runs cannot show what messages cost on so many ranks, and the remedy."""
        if not self._communicates or ranks in self._runs or ranks == 1:
            return None
        reach = self.reach(ranks)
        alike = [each for each in self._runs if self._networks(each) == reach.networks]
        if len(alike) >= FEWEST_POINTS or (alike and alike[0] < ranks < alike[-1]):
            seen = max(self.reach(each).hops for each in alike)
            taken = {self._runs[each].hops for each in alike[-FEWEST_POINTS:]}
            # Messages between neighbours take no longer routes in a larger run.
            if reach.hops <= seen or (len(taken) == 1 and None not in taken):
                return None
            return (
                f"routes in the torus are up to {reach.hops + 1} hops long, and in the runs at "
                f"most {seen + 1}. Add a run that spans as much of the torus"
            )
        nearest = self._nearest_unlike(ranks)
        missing = counted(FEWEST_POINTS - len(alike), "more run" if alike else "run")
        start = self._first_like(ranks, nearest)
        sizes = f"{start:,} ranks or more" if nearest < ranks else f"at most {ranks:,} ranks"
        few = f"only {len(alike)} of the runs' sizes, too few for a formula" if alike else ""
        return (
            f"{self._novelty(reach, self.reach(nearest))}, which happens in "
            f"{few or 'none of the runs'}. Add {missing} with {sizes} on the same networks"
        )

    def extremes(self, ranks: int) -> list[Extreme]:
        """Machines that the runs can show, between which the cost of a message there must lie."""
        reach, largest = self.reach(ranks), self.reach(self.largest)
        alike = [n for n in self._runs if self._networks(n)[:2] == reach.networks[:2]]
        if len(alike) >= FEWEST_POINTS and self.objection(ranks):  # Only the topology is new.
            return [Extreme(reach, keeps_nodes=True)]
        shares_nodes = max(reach.most_on_a_node, largest.most_on_a_node) > 1
        # The count of nodes makes no difference to the worst way.
        return [Extreme(reach._replace(nodes=0)), *[Extreme(None)] * shares_nodes]

    def _networks(self, ranks: int) -> tuple[bool, bool, int]:
        if ranks == 1:  # It uses no network, so it goes with the next run.
            ranks = min((n for n in self._runs if n > 1), default=1)
        return self.reach(ranks).networks

    def _nearest_unlike(self, ranks: int) -> int:
        unlike = [n for n in self._runs if n > 1 and self._networks(n) != self._networks(ranks)]
        return max((n for n in unlike if n < ranks), default=min(unlike, default=1))

    def _first_like(self, ranks: int, fewer: int) -> int:
        between = range(fewer + 1, min(ranks, _MOST_PLACED) + 1)
        wanted = self._networks(ranks)
        return between.start + bisect_left(between, True, key=lambda n: self._networks(n) == wanted)

    def _reach(self, ranks: int) -> Reach:
        recorded = self._runs[ranks].recorded if self._as_recorded and ranks in self._runs else None
        node = place(self._machine, min(ranks, _MOST_PLACED)) if recorded is None else recorded
        used, count = np.unique(node, return_counts=True)
        topology = self._machine.topology
        sides = topology.shape if _has_levels(topology) else ()
        groups = [prod(sides[:level]) for level in range(1, len(sides))]
        levels = sum(used[0] // group != used[-1] // group for group in groups)
        hops = topology.extra_hops(np.full(len(used), used[0]), used).max() if sides else 0
        return Reach(int(count.max()), len(used), int(levels), int(hops))

    def _novelty(self, new: Reach, old: Reach) -> str:
        if new.nodes == 1:
            return "all messages stay inside one node"
        if old.nodes == 1:
            return (
                f"messages cross the network between nodes ({new.most_on_a_node:,} ranks on each)"
            )
        if new.levels != old.levels:
            is_tree = self._machine.topology.kind == "fat-tree"
            where = "level {} of the fat tree" if is_tree else "dimension {} of the torus"
            return f"messages reach {where.format(new.levels + 1)}"
        if new.most_on_a_node == 1:
            return "each rank has a node of its own"
        return f"{new.most_on_a_node:,} ranks share a node, its inner network and its links"


def _has_levels(topology: Topology) -> bool:
    """A fat tree with full bisection, adaptive routing and free hops is as good as one switch."""
    is_free = topology == Topology("fat-tree", topology.shape)
    return topology.kind != "switch" and not is_free


def _all_far(reach: Reach, machine: Machine) -> Machine:
    """As if each message between nodes took the longest and most crowded route."""
    topology, crowding = machine.topology, 1.0
    if topology.kind == "torus":
        crowding = (reach.hops + 1) * machine.nics
    elif reach.levels:
        # Static routing may send all that leaves a switch up one link.
        uneven = topology.shape[0] if topology.routing == "static" else 1
        crowding = max(topology.oversubscription, uneven)
    latency = machine.latency_ns + reach.hops * topology.hop_latency_ns
    return _slowed(machine, crowding).changed(latency_ns=latency, topology=Topology())


def _unpacked(reach: Reach, machine: Machine) -> Machine:
    """Each rank on a node of its own, with its share of the links of a full one."""
    sharing = reach.most_on_a_node / machine.nics if machine.links == "duplex" else 1
    return _slowed(machine, max(sharing, 1)).changed(**_UNPLACED)


def _all_near(machine: Machine) -> Machine:
    """As if each message stayed inside a node."""
    inner = machine.node or machine
    return machine.changed(**{name: getattr(inner, name) for name in _NETWORK}, **_UNPLACED)


def _slowed(machine: Machine, factor: float) -> Machine:
    pieces = (replace(piece, ns_per_byte=piece.ns_per_byte * factor) for piece in machine.pieces)
    return machine.changed(pieces=tuple(pieces), gap_ns=machine.gap_ns * factor)
