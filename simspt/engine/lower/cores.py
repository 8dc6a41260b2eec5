"""Threads and ranks that share the cores of their node. Where each has one, nothing is laid."""

from collections.abc import Hashable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from simspt.engine.anchor import demand
from simspt.engine.anchor.cores import recorded_cores
from simspt.engine.anchor.placement import CorePlacement, recorded_placement
from simspt.engine.anchor.readings import Judge
from simspt.engine.lower.builder import Crew
from simspt.engine.lower.links import MpiLayout
from simspt.graph.graph import Graph
from simspt.graph.tables import ThreadKind
from simspt.kernels.dag import FIXED, FREE, Flows
from simspt.machine.fabric import is_placed, place
from simspt.machine.machine import Machine
from simspt.support.arrays import NONE, Array, Column, distinct, group_ids, heaviest, starts_run

_LEAST_LOSS = 0.01


class Seating(NamedTuple):
    node: Array  # By rank, from 0.
    cores: Array  # By node.


def seating(graph: Graph, source: Machine, machine: Machine) -> Seating | None:
    """None where every thread has a core of its own.

    The recorded cores are those of the recorded nodes, so they do not hold for ranks placed anew.
    """
    is_main, recorded = starts_run(graph.threads.rank), recorded_cores(graph)
    node, is_as_recorded = graph.threads.node[is_main], True
    if is_placed(machine) or (node == NONE).any():
        placed = place(machine, graph.ranks)
        is_as_recorded = np.array_equal(placed, place(source, graph.ranks))
        node = placed if machine.cores or not is_as_recorded else node
    node, first = group_ids(node)
    if machine.cores:
        return Seating(node, np.full(len(first), float(machine.cores)))
    if recorded is None or not is_as_recorded:
        return None
    return Seating(node, recorded[is_main][first])


class SharedCores:
    def __init__(self, graph: Graph, source: Machine, judge: Judge) -> None:
        self._graph, self._source, self._judge = graph, source, judge

    def shape(self, machine: Machine) -> Hashable:
        """None if no node can be short of cores."""
        seats = seating(self._graph, self._source, machine)
        if seats is None or not (machine.threads or self._is_crowded(seats, Crew()).any()):
            return None
        _ = self._spinning  # The judge must hear of it also where others do the lowering.
        return seats.node.tobytes(), seats.cores.tobytes(), self._placement_on(machine) is None

    def lay(
        self,
        layout: MpiLayout,
        crew: Crew | None,
        own: Column,
        call_class: Array,
        waited: Array,
    ) -> Array:
        """Returns the tasks that stand for time slices."""
        graph, builder, crew = self._graph, layout.builder, crew or Crew()
        seats = seating(graph, self._source, layout.machine)
        if seats is None or not (is_crowded := self._is_crowded(seats, crew)).any():
            return np.zeros(0, np.int32)
        node, worker_node = seats.node[graph.op_rank], seats.node[crew.rank]
        link, worker_link, capacity = node, worker_node, seats.cores
        placement = self._placement_on(layout.machine) or CorePlacement()
        if (core := placement.core) is not None:
            link, worker_link = core, _cores_of_workers(graph, core)[crew.like]
            capacity = np.ones(core.max() + 1)
        job = graph.ops.job if len(distinct(worker_link)) > 1 else np.full(len(node), NONE)
        shares = (is_crowded[node] | (job != NONE)) & ~graph.on_stream
        works, calls, spins = (
            np.flatnonzero(shares & rows) for rows in (True, call_class != FREE, self._spinning > 0)
        )
        begins, ends = builder.tasks(len(spins)), builder.tasks(len(spins))
        builder.after_end(layout.work[spins], begins)
        builder.after_end(begins, ends)
        builder.after_start(layout.call[spins], ends)
        slices = self._lay_time_slices(layout, seats, spins[waited[spins]])
        op, links = np.concatenate([works, calls, spins]), np.arange(len(capacity))
        demands = demand.of_work(graph), demand.of_calls(graph, own), self._spinning
        flows = Flows(
            size=np.concatenate([demands[0][works], demands[1][calls], demands[2][spins]]),
            route_start=np.arange(len(links) + 1),
            route=links,
            capacity=capacity,
            domain=links,
            route_of=link[op],
            job=job[op],
            worker_route=worker_link,
            follows_cost=np.ones(len(op), bool),
        )
        flows = _with_losses(flows, works, placement)
        tasks = np.concatenate([layout.work[works], layout.call[calls], begins])
        builder.add_flows(tasks, flows, np.append(np.full(len(op) - len(spins), NONE), ends))
        return slices

    def _lay_time_slices(self, layout: MpiLayout, seats: Seating, spins: Array) -> Array:
        """A spin that keeps its core also keeps its partner off it, until its time slice ends."""
        graph, builder = self._graph, layout.builder
        node = seats.node[graph.threads.rank]
        busy = np.bincount(node, demand.busy_threads(graph, self._spinning))
        turns = (busy / np.ceil(seats.cores) - 1)[node[graph.ops.thread[spins]]]
        spins, turns = spins[turns > 0], turns[turns > 0]
        length = demand.time_slice(graph) * turns * self._spinning[spins]
        slices = builder.tasks(len(spins), length, FIXED)
        builder.after_end(layout.work[spins], slices)
        builder.after_end(slices, layout.call[spins])
        return slices

    def _is_crowded(self, seats: Seating, crew: Crew) -> Array:
        """By node."""
        threads = self._graph.threads
        recorded = threads.rank[threads.kind == ThreadKind.CPU]
        thread, first = np.unique(crew.thread, return_index=True)
        rank = np.append(recorded, crew.rank[first[thread >= len(threads)]])
        return np.asarray(np.bincount(seats.node[rank], minlength=len(seats.cores)) > seats.cores)

    def _placement_on(self, machine: Machine) -> CorePlacement | None:
        """The recorded one holds only for the same threads on the same cores."""
        now, before = (seating(self._graph, self._source, each) for each in (machine, Machine()))
        is_same = now and before and all(map(np.array_equal, now, before))
        return self._placement if is_same and not machine.threads else None

    @cached_property
    def _placement(self) -> CorePlacement | None:
        return recorded_placement(self._graph, self._spinning, self._judge)

    @cached_property
    def _spinning(self) -> Array:
        return demand.of_waits(self._graph, self._judge)


def _with_losses(flows: Flows, works: Array, placement: CorePlacement) -> Flows:
    """The first flows are `works`. One that leaves other cores idle takes those too.

    One that spins hold up has more to do, and a link of its own keeps it from making up for that.
    """
    if placement.spun is None:
        return flows
    size, spun = flows.size.copy(), placement.spun[works]
    if placement.idle is None:  # Its core is such a link.
        size[: len(works)] *= 1 + spun
        return flows._replace(size=size)
    size[: len(works)] *= 1 + placement.idle[works]
    row = np.flatnonzero((spun > _LEAST_LOSS) & (flows.job[: len(works)] == NONE))
    node, own = flows.route_of[row], len(flows.capacity) + np.arange(len(row))
    capacity, route_of = np.append(flows.capacity, size[row]), flows.route_of.copy()
    size[row] *= 1 + spun[row]
    route_of[row] = own
    return flows._replace(
        size=size,
        route_start=np.append(flows.route_start, len(flows.route) + 2 * np.arange(1, len(row) + 1)),
        route=np.append(flows.route, np.column_stack([node, own])),
        capacity=capacity,
        domain=np.append(flows.domain, node),
        route_of=route_of,
    )


def _cores_of_workers(graph: Graph, core: Array) -> Array:
    """The one on which each did most of its jobs, or with no job, most of its work."""
    ops, workers, jobs = graph.ops, graph.workers, np.flatnonzero(graph.ops.job != NONE)
    usual = heaviest(ops.thread, core, ops.work)[workers.thread]
    pair, _ = group_ids(
        np.append(workers.pool, graph.jobs.pool[ops.job[jobs]]),
        np.append(workers.thread, ops.thread[jobs]),
    )
    weight = np.append(np.zeros(len(workers)), ops.work[jobs])
    return np.asarray(heaviest(pair, np.append(usual, core[jobs]), weight)[pair[: len(workers)]])
