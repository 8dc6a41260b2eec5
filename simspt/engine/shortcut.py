"""When schedule_loop.py may stand in for the general event loop, and its input."""

import threading

import numpy as np

from simspt.arrays import Array, flat
from simspt.engine.draft import link
from simspt.engine.lowering.loggops import cpu_time_per_byte, wire_time_per_byte
from simspt.engine.lowering.matching import mail_queues
from simspt.engine.network import Prices
from simspt.engine.scenario import Change
from simspt.engine.schedule_loop import CALC, RECEIVE, SEND, Parameters, Schedule, run_schedule
from simspt.graph.graph import Graph
from simspt.graph.tables import EdgeKind
from simspt.machine.machine import Machine


class Shortcut:
    def __init__(self, graph: Graph, cpu_per_byte: float) -> None:
        self._graph, self._cpu_per_byte = graph, cpu_per_byte
        self._is_classic = not (graph.origins.cpu.any() or graph.origins.nic.any())
        self._schedule: Schedule | None = None
        self._lock = threading.Lock()

    def fits(self, change: Change, machine: Machine) -> bool:
        delays_a_call = any(self._graph.sites[t.site].kind == "call" for t, _ in change.delays)
        simple = len(machine.pieces) == 1 and not machine.site_transfers
        return self._is_classic and simple and not delays_a_call

    def rank_finish(self, machine: Machine, group: Array, work: Prices) -> Array | None:
        """None if the schedule cannot finish; the general loop then says why."""
        with self._lock:
            self._schedule = self._schedule or _schedule(self._graph)
        parameters = Parameters(
            float(machine.latency_ns + machine.pieces[0].startup_ns),
            float(machine.send_overhead_ns),
            float(machine.receive_overhead_ns),
            float(machine.gap_ns),
            float(wire_time_per_byte(machine, np.ones(1))[0]),
            float(cpu_time_per_byte(machine, self._cpu_per_byte)),
            float(machine.eager_limit),
        )
        return run_schedule(self._schedule, parameters, flat(group, np.int32), work)


def _schedule(graph: Graph) -> Schedule:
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
    successors = link(len(ops), [(edges.source, edges.target, on_start)])
    return Schedule(
        *(graph.ranks, kind, row, flat(ops.work), predecessors, *successors),
        *(flat(sends.post), flat(sends.dest), flat(sends.size), offer_queues),
        *(flat(receives.post), take_queues, flat(rank), queues),
    )
