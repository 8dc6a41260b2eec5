"""The lowering of a GOAL schedule, in which only dependencies order the operations."""

import threading
from collections.abc import Hashable

import numpy as np

from simspt.engine.lower.builder import DagBuilder, LoweredRun, Variant
from simspt.engine.lower.loggops import Units, lay_traffic, wire_time_per_byte
from simspt.engine.lower.messages import mail_queues
from simspt.engine.scenario import Change
from simspt.graph.graph import Graph
from simspt.graph.tables import EdgeKind, OpKind
from simspt.kernels.passes import link_edges
from simspt.kernels.schedule_loop import CALC, RECEIVE, SEND, FlatSchedule, LogGops
from simspt.machine.machine import Machine
from simspt.support.arrays import NONE, Array, flat, group_ids, lookup, position_in_group


class ScheduleLowering:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._lock = graph, threading.Lock()
        self._has_one_cpu = not (graph.origins.cpu.any() or graph.origins.nic.any())
        self._flat: FlatSchedule | None = None

    def shape(self, variant: Variant) -> Hashable:
        return variant.machine.eager_limit, self._delayed_calls(variant)

    def lower(self, variant: Variant) -> LoweredRun:
        graph, builder = self._graph, DagBuilder(self._graph.ranks, early_tickets=True)
        ops, sends, receives, edges = graph.ops, graph.sends, graph.receives, graph.edges
        units = _Hardware(graph, builder)
        traffic = lay_traffic(
            builder,
            variant.machine,
            (sends, np.arange(len(sends), dtype=np.int32), units.of(sends.post), units.absorbing()),
            (receives, np.arange(len(receives), dtype=np.int32), units.of(receives.post)),
        )
        works = (ops.kind == OpKind.COMPUTE) | np.isin(ops.site, self._delayed_calls(variant))
        works = np.flatnonzero(works)
        work, entry, call = np.full((3, len(ops)), NONE, np.int32)
        work[works] = calcs = builder.tasks(len(works), ops.work[works])
        place = units.of(works)
        builder.use(calcs, place.cpu)
        builder.finishing(calcs, place.rank)
        entry[sends.post], entry[receives.post] = traffic.send, traffic.take
        call[sends.post], call[receives.post] = traffic.sent, traffic.received
        builder.after_end(calcs, entry[works])

        on_start = edges.kind == EdgeKind.AFTER_START
        target = np.where(work != NONE, work, entry)[edges.target]
        builder.after_start(
            np.where(entry != NONE, entry, work)[edges.source[on_start]], target[on_start]
        )
        builder.after_end(
            np.where(call != NONE, call, work)[edges.source[~on_start]], target[~on_start]
        )
        del traffic, target, place, works, on_start  # The DAG is about to need their room.
        return builder.lowered(work=work, entry=entry, call=call)

    def is_classic(self, change: Change, machine: Machine) -> bool:
        """Whether the schedule loop can stand in for the DAG."""
        delays_a_call = any(self._graph.sites[t.site].kind == "call" for t, _ in change.delays)
        simple = len(machine.pieces) == 1 and not machine.site_transfers
        return self._has_one_cpu and simple and not delays_a_call

    def flat(self) -> FlatSchedule:
        with self._lock:
            self._flat = self._flat or _flattened(self._graph)
            return self._flat

    @staticmethod
    def figures(machine: Machine) -> LogGops:
        return LogGops(
            latency=float(machine.latency_ns + machine.pieces[0].startup_ns),
            send_overhead=float(machine.send_overhead_ns),
            receive_overhead=float(machine.receive_overhead_ns),
            gap=float(machine.gap_ns),
            gap_per_byte=float(wire_time_per_byte(machine, np.ones(1))[0]),
            cpu_per_byte=float(machine.cpu_ns_per_byte),
            eager_limit=float(machine.eager_limit),
        )

    def _delayed_calls(self, variant: Variant) -> tuple[int, ...]:
        """A send or a receive gets a calc before it only when there is a delay to spend."""
        sites = self._graph.sites
        return tuple(sorted(site for site in variant.delayed_sites if sites[site].kind == "call"))


class _Hardware:
    """The CPUs and NICs that a schedule names, as resources."""

    def __init__(self, graph: Graph, builder: DagBuilder) -> None:
        self._graph, origins = graph, graph.origins
        self._several = bool(origins.cpu.any() or origins.nic.any())
        if self._several:
            self._cpu = group_ids(graph.op_rank, origins.cpu)[0].astype(np.int32)
            self._nic = group_ids(graph.op_rank, origins.nic)[0].astype(np.int32)
            cpus, nics = (max(int(unit.max()) + 1, graph.ranks) for unit in (self._cpu, self._nic))
        else:
            self._cpu = self._nic = graph.op_rank
            cpus = nics = graph.ranks
        self._first_cpu, self._first_nic = builder.resources(cpus), builder.resources(2 * nics)

    def of(self, op: Array) -> Units:
        return self._place(self._graph.op_rank[op], self._cpu[op], self._nic[op])

    def absorbing(self) -> Units:
        """A message is absorbed where the receive that is written for it runs."""
        dest = self._graph.sends.dest
        if not self._several:
            return self._place(dest, dest, dest)
        op = lookup(self._graph.receives.post, _written_receives(self._graph), 0)
        return self._place(dest, self._cpu[op], self._nic[op])

    def _place(self, rank: Array, cpu: Array, nic: Array) -> Units:
        return Units(rank, self._first_cpu + cpu, self._first_nic + 2 * nic)


def _written_receives(graph: Graph) -> Array:
    """For each send the receive that fits best; equal ones are paired in the order of lines."""
    sends, receives = graph.sends, graph.receives
    found = np.full(len(sends), NONE)
    for any_source, any_tag in ((False, False), (False, True), (True, False), (True, True)):
        asking = np.flatnonzero((receives.any_source == any_source) & (receives.any_tag == any_tag))
        left = np.flatnonzero(found == NONE)
        fields = [(graph.op_rank[receives.post], sends.dest)]
        fields += [] if any_source else [(receives.source, graph.op_rank[sends.post])]
        fields += [] if any_tag else [(receives.tag, sends.tag)]
        channel, _ = group_ids(*(np.concatenate([r[asking], s[left]]) for r, s in fields))
        turn = np.concatenate([position_in_group(c) for c in np.split(channel, [len(asking)])])
        pair, first = group_ids(channel, turn)
        partner = first[pair[len(asking) :]]
        found[left[partner < len(asking)]] = asking[partner[partner < len(asking)]]
    return found


def _flattened(graph: Graph) -> FlatSchedule:
    ops, sends, receives, edges = graph.ops, graph.sends, graph.receives, graph.edges
    rank = ops.thread  # A schedule has one thread a rank.
    queues, offer_queues, take_queues = mail_queues(
        rank[sends.post], sends, rank[receives.post], receives
    )
    kind, row = np.full(len(ops), CALC, np.uint8), np.zeros(len(ops), np.int32)
    for table, its_kind in ((sends, SEND), (receives, RECEIVE)):
        kind[table.post], row[table.post] = its_kind, np.arange(len(table), dtype=np.int32)
    predecessors = np.zeros(len(ops), np.int32)
    np.add.at(predecessors, edges.target, np.int32(1))
    on_start = edges.kind == EdgeKind.AFTER_START
    bounds, successors = link_edges(len(ops), [(edges.source, edges.target, on_start)])
    return FlatSchedule(
        ranks=graph.ranks,
        kind=kind,
        row=row,
        work=flat(ops.work),
        predecessors=predecessors,
        successor_start=bounds,
        successors=successors,
        send_op=flat(sends.post),
        dest=flat(sends.dest),
        size=flat(sends.size),
        offer_queues=offer_queues,
        receive_op=flat(receives.post),
        take_queues=take_queues,
        rank=flat(rank),
        queues=queues,
    )
