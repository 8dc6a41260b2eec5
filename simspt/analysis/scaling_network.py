"""Which parts of a machine's network the runs reach, and which a larger run would."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from itertools import pairwise
from math import prod
from typing import NamedTuple

import numpy as np

from simspt.analysis.formula_fit import FEWEST_POINTS
from simspt.arrays import Array
from simspt.graph.graph import Graph
from simspt.machine.estimate import recorded_nodes
from simspt.machine.machine import Machine
from simspt.machine.placement import is_placed, place
from simspt.machine.topology import Topology
from simspt.text import counted

_MOST_PLACED = 2**20  # More ranks than these are taken to reach no further.


class PlacedRun(NamedTuple):
    machine: Machine
    recorded: Array | None  # The node of each rank as it was recorded, if known.
    communicates: bool

    @classmethod
    def of(cls, graph: Graph, machine: Machine) -> "PlacedRun":
        # Only MPI's rules know nodes; those of schedules and task graphs do not.
        communicates = graph.ordered and bool(len(graph.sends) or len(graph.members))
        return cls(machine, recorded_nodes(graph) if graph.timed else None, communicates)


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

    def objection(self, ranks: int) -> str | None:
        """Why the runs cannot show what messages cost on so many ranks, and the remedy."""
        if not self._communicates or ranks in self._runs or ranks == 1:
            return None
        reach = self.reach(ranks)
        alike = [each for each in self._runs if self._networks(each) == reach.networks]
        if len(alike) >= FEWEST_POINTS or (alike and alike[0] < ranks < alike[-1]):
            if reach.hops <= (seen := max(self.reach(each).hops for each in alike)):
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

    def extremes(self, ranks: int) -> list[Callable[[Machine], Machine]]:
        """Machines without structure, between which the cost of a message there must lie."""
        reach = self.reach(ranks)

        def inside(machine: Machine) -> Machine:
            return _flat(machine, machine.node or machine, 1, 0.0)

        def furthest(machine: Machine) -> Machine:
            delay = reach.hops * machine.topology.hop_latency_ns
            return _flat(machine, machine, _crowding(machine, reach), delay)

        return [furthest, inside]

    def _networks(self, ranks: int) -> tuple[bool, bool, int]:
        """A single rank uses no network, so it goes with the next run."""
        return self.reach(
            min((n for n in self._runs if n > 1), default=1) if ranks == 1 else ranks
        ).networks

    def _nearest_unlike(self, ranks: int) -> int:
        unlike = [n for n in self._runs if n > 1 and self._networks(n) != self._networks(ranks)]
        return max((n for n in unlike if n < ranks), default=min(unlike, default=1))

    def _first_like(self, ranks: int, fewer: int) -> int:
        between = range(fewer + 1, min(ranks, _MOST_PLACED) + 1)
        networks = self._networks(ranks)
        return between.start + bisect_left(
            between, True, key=lambda n: self._networks(n) == networks
        )

    def _reach(self, ranks: int) -> Reach:
        recorded = self._runs[ranks].recorded if self._as_recorded and ranks in self._runs else None
        node = place(self._machine, min(ranks, _MOST_PLACED)) if recorded is None else recorded
        used, count = np.unique(node, return_counts=True)
        topology = self._machine.topology
        sides = topology.shape if topology.kind != "switch" else ()
        groups = [prod(sides[:level]) for level in range(1, len(sides))]
        levels = sum(used[0] // group != used[-1] // group for group in groups)
        hops = topology.extra_hops(np.full(len(used), used[0]), used).max()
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


def _crowding(machine: Machine, reach: Reach) -> float:
    """How many ranks' messages may meet on one link."""
    topology = machine.topology
    crowding = 1.0
    if machine.links == "duplex":
        crowding = max(reach.most_on_a_node / machine.nics, 1)
    if topology.kind == "torus":
        return max(crowding, reach.most_on_a_node * (reach.hops + 1))
    if topology.kind == "fat-tree" and reach.levels:
        # Static routing may send all that leaves a switch up one link.
        crowding *= topology.shape[0] if topology.routing == "static" else 1
        crowding *= topology.oversubscription
    return crowding


def _flat(machine: Machine, network: Machine, crowding: float, delay_ns: float) -> Machine:
    """`machine` with each rank on a node of its own, joined by a slowed `network`."""
    pieces = (replace(piece, ns_per_byte=piece.ns_per_byte * crowding) for piece in network.pieces)
    return machine.changed(
        latency_ns=network.latency_ns + delay_ns,
        pieces=tuple(pieces),
        gap_ns=network.gap_ns * crowding,
        send_overhead_ns=network.send_overhead_ns,
        receive_overhead_ns=network.receive_overhead_ns,
        eager_limit=network.eager_limit,
        links=network.links,
        topology=Topology(),
        node_speeds=(),
        **dict.fromkeys(("nodes", "ranks_per_node", "placement", "recorded_placement", "node")),
    )
