"""Which parts of a network the runs reach, and what a larger run could meet there."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import pairwise, takewhile
from typing import NamedTuple

import numpy as np

from simspt.analysis.scale.formulas import ENOUGH_POINTS, FEWEST_POINTS, Asked, free_parameters
from simspt.analysis.scale.model import ScalingModel
from simspt.analysis.scale.series import Runs
from simspt.engine.anchor.network import recorded_nodes
from simspt.graph.graph import Graph
from simspt.machine.fabric import Fabric, is_placed, place
from simspt.machine.machine import Machine
from simspt.machine.parameters import Aspect, fields_of
from simspt.machine.topology import Topology
from simspt.support.arrays import Array
from simspt.support.errors import Caveat, InputError, Topic
from simspt.support.text import counted

_NEGLIGIBLE = 0.05  # A network that can change a run time by less than this share does not matter.
_DISAGREEMENT = 1.5  # The factor by which two sound ways to predict may differ.
_WORST_STRIDE = 10  # One draw in so many is enough to reach the tail of an interval.
_MOST_PLACED = 2**20  # More ranks than these are taken to reach no further.
_UNPLACED = {
    **dict.fromkeys(("nodes", "ranks_per_node", "placement", "recorded_placement", "node")),
    "topology": Topology(),
    "node_speeds": (),
}


class Span(NamedTuple):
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
    """All messages take the worst way that `span` allows or, without one, stay inside a node."""

    span: Span | None
    keeps_nodes: bool = False

    def applied_to(self, machine: Machine) -> Machine:
        if self.span is None:
            inner = machine.node or machine
            network = {name: getattr(inner, name) for name in fields_of(Aspect.NETWORK)}
            return machine.changed(**network, **_UNPLACED)
        slower = _crowding(self.span, machine)
        if not self.keeps_nodes and machine.links == "duplex":
            # Each rank gets a node of its own, with its share of the links of a full one.
            slower *= max(self.span.most_on_a_node / machine.nics, 1)
        far = machine.changed(
            latency_ns=machine.latency_ns + self.span.hops * machine.topology.hop_latency_ns,
            pieces=tuple(replace(p, ns_per_byte=p.ns_per_byte * slower) for p in machine.pieces),
            gap_ns=machine.gap_ns * slower,
        )
        return far.changed(topology=Topology()) if self.keeps_nodes else far.changed(**_UNPLACED)


class RunsModel(ScalingModel):
    """The model of some runs, and how far their network lets it be trusted."""

    def __init__(self, runs: Runs, asked: Asked) -> None:
        free_parameters(runs.points, asked)  # Refuse too few points before any replay.
        self.runs, series = runs, runs.series()
        self._use = use = NetworkUse(runs.placed)
        self._extreme_model = cache(self._fit_extreme)
        super().__init__(series, asked, use.settled_borders)
        ends = np.concatenate([self.points[-1:], self.targets])
        if use.borders != use.settled_borders and self._network_matters(ends).any():
            self._fit_with(use.borders)

    def check_targets(self) -> None:
        """Refuse to predict where the runs say too little."""
        targets = self.targets
        for ranks in self.ranks_at(targets[self._rests_on_unknown_network(targets)]):
            raise _refusal(ranks, f"there {self._use.objection(ranks)}")
        super().check_targets()
        if self._use.is_settling:
            ratio = self(targets) / self._under_more_load(targets)[0]
            for ranks in self.ranks_at(targets[np.fmax(ratio, 1 / ratio) > _DISAGREEMENT]):
                raise _refusal(
                    ranks,
                    "the load on the network between nodes is still changing in them, and may go "
                    "on growing or level off. Add runs on more nodes",
                )

    def is_sound(self, line: Array) -> Array:
        """By point of a rising line: the machine must also have room, and its network be known."""
        fitting = len(list(takewhile(self._use.has_room, self.ranks_at(line))))
        known = np.zeros(len(line), bool)
        known[:fitting] = ~self._rests_on_unknown_network(line[:fitting])
        return np.asarray(known & super().is_sound(line))

    def widened(self, intervals: Array) -> Array:
        """The targets' intervals, made to hold what else the network could do there."""
        others = self._under_more_load(self.targets)
        if (rows := self._is_beyond_the_runs(self.targets)).any():
            others[:, rows] = self._extremes(self.targets[rows])
        low, high = np.fmin(*others) * (1 - _NEGLIGIBLE), np.fmax(*others) * (1 + _NEGLIGIBLE)
        return np.column_stack([np.fmin(intervals[:, 0], low), np.fmax(intervals[:, 1], high)])

    def allow_for_load(self, points: Array, draws: Array) -> None:
        """Give some of the draws the worst load that the links could have there."""
        draws[::_WORST_STRIDE] = np.fmax(draws[::_WORST_STRIDE], self._under_more_load(points)[1])

    def network_caveats(self) -> Iterator[Caveat]:
        targets, use = self.targets, self._use
        is_larger = max(self.ranks_at(targets), default=0) > use.largest
        if is_larger and use.stays_on_one_node and self.runs.what_if.machine is None:
            yield Caveat(
                Topic.MACHINE,
                "Every run was recorded on one node, so this holds only for ranks that fit on one. "
                "For a cluster, give --machine and --set ranks_per_node, or record on several "
                "nodes.",
            )
        if (self._under_more_load(targets)[1] > _DISAGREEMENT * self(targets)).any():
            yield Caveat(
                Topic.RESULT,
                "On more nodes, more messages may leave their node than in these runs, and the "
                "formula cannot know it. Trust the interval, which reaches the run time if all of "
                "them did, or use simspt predict on a run or model of that size.",
            )

    def _under_more_load(self, points: Array) -> Array:
        """Two more run times where links may be loaded as in no run, and elsewhere NaN.

        The load on a node's links rises in steps as nodes are added, so a flat stretch does not
        show that it has levelled off. The first time holds if it stays as far from the best
        extreme towards the worst as in the last run, and the second is the worst.
        """
        times = np.full((2, len(points)), np.nan)
        use, alike = self._use, defaultdict(list)
        for row, ranks in enumerate(self.ranks_at(points)):
            if use.may_load_more(ranks):  # Nodes may fill up, and then each has its own worst.
                alike[use.extremes(ranks)].append(row)
        for (far, near), rows in alike.items():
            ends = np.hstack([self._extremes(self.points[-1:]), self._extremes(points[rows])])
            best = ends[1] * (near != far)
            room = ends[0] - best
            share = np.clip((self.measured[-1] - best[0]) / room[0], 0, 1) if room[0] else 1
            times[:, rows] = (best + share * room)[1:], ends[0, 1:]
        return times

    def _is_beyond_the_runs(self, points: Array) -> Array:
        return np.array([bool(self._use.objection(n)) for n in self.ranks_at(points)], bool)

    def _rests_on_unknown_network(self, points: Array) -> Array:
        unknown = self._is_beyond_the_runs(points)
        if unknown.any():
            unknown[unknown] = self._network_matters(points[unknown])
        return unknown

    def _network_matters(self, points: Array) -> Array:
        predicted = self(points)
        change = np.abs(self._extremes(points) - predicted)
        return np.asarray((change > _NEGLIGIBLE * predicted).any(axis=0))

    def _extremes(self, points: Array) -> Array:
        """By point: the run times if all messages took the worst way, and if all took the best."""
        extremes = self._use.extremes(max(self.ranks_at(points)))
        return np.array([self._extreme_model(extreme)(points) for extreme in extremes])

    def _fit_extreme(self, extreme: Extreme) -> ScalingModel:
        borders = self._use.settled_borders if extreme.keeps_nodes else ()
        return ScalingModel(self.runs.series(extreme.applied_to), self.asked, borders)


def _refusal(ranks: int, cause: str) -> InputError:
    return InputError(
        f"These runs cannot predict {ranks:,} ranks: {cause}, or use simspt predict on a run or "
        "model of that size."
    )


class NetworkUse:
    """Where the ranks of each run lie, and where those of another size would."""

    def __init__(self, runs: Mapping[int, tuple[Graph, Machine]]) -> None:
        self._runs = dict(sorted(runs.items()))
        self.largest = max(runs)
        self._machine = runs[self.largest][1]
        # Only MPI's rules know nodes; those of schedules and task graphs do not.
        self._communicates = any(
            graph.ordered and (len(graph.sends) or len(graph.members)) for graph, _ in runs.values()
        )
        found = {n: recorded_nodes(graph) for n, (graph, _) in runs.items() if graph.timed}
        recorded = {ranks: node for ranks, node in found.items() if node is not None}
        unplaced = not is_placed(self._machine) and len(recorded) == len(runs)
        self._recorded = recorded if unplaced and any(map(np.any, recorded.values())) else {}
        self.stays_on_one_node = unplaced and not self._recorded and self._communicates
        if self._recorded:
            # A run of another size is taken to fill its nodes as the largest did.
            fullest = int(np.bincount(recorded[self.largest]).max())
            self._machine = self._machine.changed(ranks_per_node=fullest)
        self.span, self._hops_taken = cache(self._span), cache(self._most_hops)
        # The rank counts, among those of the runs, from which another network is in use.
        self.borders = [
            self._first_like(more, fewer)
            for fewer, more in pairwise(self._runs)
            if self._communicates and self._networks(fewer) != self._networks(more)
        ]
        runs_beyond = {border: sum(n >= border for n in runs) for border in self.borders}
        self.settled_borders = [n for n in self.borders if runs_beyond[n] >= FEWEST_POINTS]
        # Whether the last change of network is too recent for the runs to show its form.
        self.is_settling = any(count < ENOUGH_POINTS for count in runs_beyond.values())

    def has_room(self, ranks: int) -> bool:
        try:
            self.span(ranks)
        except InputError:
            return False
        return True

    def may_load_more(self, ranks: int) -> bool:
        """Whether so many ranks use the runs' networks, but may crowd their links more."""
        if ranks <= self.largest or not self._communicates or self.objection(ranks):
            return False
        span = self.span(ranks)
        shares_links = span.most_on_a_node > 1 or span.levels > 0
        return self.is_settling or (span.nodes > 1 and shares_links)

    def objection(self, ranks: int) -> str | None:
        """Why the runs cannot show what messages cost on so many ranks, and the remedy."""
        if not self._communicates or ranks in self._runs or ranks == 1:
            return None
        span = self.span(ranks)
        alike = [each for each in self._runs if self._networks(each) == span.networks]
        if len(alike) >= FEWEST_POINTS or (alike and alike[0] < ranks < alike[-1]):
            seen = max(self.span(each).hops for each in alike)
            taken = {self._hops_taken(each) for each in alike[-FEWEST_POINTS:]}
            # Messages between neighbours take no longer routes in a larger run.
            if span.hops <= seen or (len(taken) == 1 and None not in taken):
                return None
            return (
                f"routes in the torus are up to {span.hops + 1} hops long, and in the runs at "
                f"most {seen + 1}. Add a run that spans as much of the torus"
            )
        unlike = [each for each in self._runs if each > 1 and each not in alike]
        nearest = max((each for each in unlike if each < ranks), default=min(unlike, default=1))
        missing = counted(FEWEST_POINTS - len(alike), "more run" if alike else "run")
        start = self._first_like(ranks, nearest)
        sizes = f"{start:,} ranks or more" if nearest < ranks else f"at most {ranks:,} ranks"
        few = f"only {len(alike)} of the runs' sizes, too few for a formula" if alike else ""
        return (
            f"{self._novelty(span, self.span(nearest))}, which happens in "
            f"{few or 'none of the runs'}. Add {missing} with {sizes} on the same networks"
        )

    def extremes(self, ranks: int) -> tuple[Extreme, Extreme]:
        """Machines that the runs can show, between which the cost of a message there must lie."""
        span, largest = self.span(ranks), self.span(self.largest)
        alike = [n for n in self._runs if self._networks(n)[:2] == span.networks[:2]]
        if len(alike) >= FEWEST_POINTS and self.objection(ranks):  # Only the topology is new.
            worst = Extreme(span, keeps_nodes=True)
            return worst, worst
        shares_nodes = max(span.most_on_a_node, largest.most_on_a_node) > 1
        # The count of nodes makes no difference to the worst way.
        worst = Extreme(span._replace(nodes=0))
        return worst, Extreme(None) if shares_nodes else worst

    def _networks(self, ranks: int) -> tuple[bool, bool, int]:
        if ranks == 1:  # It uses no network, so it goes with the next run.
            ranks = min((n for n in self._runs if n > 1), default=1)
        return self.span(ranks).networks

    def _first_like(self, ranks: int, fewer: int) -> int:
        between = range(fewer + 1, min(ranks, _MOST_PLACED) + 1)
        wanted = self._networks(ranks)
        return between.start + bisect_left(between, True, key=lambda n: self._networks(n) == wanted)

    def _span(self, ranks: int) -> Span:
        node = self._recorded.get(ranks)
        node = place(self._machine, min(ranks, _MOST_PLACED)) if node is None else node
        used, count = np.unique(node, return_counts=True)
        topology = self._machine.topology
        # A fat tree with full bisection, adaptive routing and free hops is as good as one switch.
        if topology.kind == "switch" or topology == Topology("fat-tree", topology.shape):
            topology = Topology()
        levels = sum(used[0] // group != used[-1] // group for group in topology.strides[1:])
        hops = topology.extra_hops(np.full(len(used), used[0]), used).max()
        return Span(int(count.max()), len(used), int(levels), int(hops))

    def _most_hops(self, ranks: int) -> int | None:
        """Of any message of that run on a torus. None if collectives may go anywhere."""
        graph, machine = self._runs[ranks]
        if machine.topology.kind != "torus" or len(graph.members) or not len(graph.sends):
            return None
        ends = graph.op_rank[graph.sends.post], graph.sends.dest
        return int(Fabric(machine, ranks).distance(*ends).max())

    def _novelty(self, new: Span, old: Span) -> str:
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


def _crowding(span: Span, machine: Machine) -> float:
    """How many messages may share a link on the longest and most crowded route."""
    topology = machine.topology
    if topology.kind == "torus":
        return (span.hops + 1) * machine.nics
    # Static routing may send all that leaves a switch up one link.
    uneven = topology.shape[0] if span.levels and topology.routing == "static" else 1
    return max(topology.oversubscription, uneven) if span.levels else 1
