"""The lowering of a run in program order under LogGOPS: its computation, with modelled messages."""

from collections.abc import Hashable

import numpy as np

from simspt.arrays import Array, lookup
from simspt.engine.draft import Column, Draft
from simspt.engine.lowering.collectives import Groups, lay_steps
from simspt.engine.lowering.layout import Layout
from simspt.engine.lowering.loggops import Place, lay_traffic
from simspt.engine.lowering.lowered import Lowered, Setting
from simspt.engine.lowering.matching import open_to_wildcards
from simspt.engine.lowering.message_anchors import matched_messages
from simspt.engine.lowering.threads import lay_threads
from simspt.engine.network import FIXED, Role
from simspt.graph.graph import Graph
from simspt.graph.tables import NONE, CollectiveKind, OpKind, Receives, Sends


class TraceLoggopsLowering:
    """Each thread is a CPU, and each rank has one NIC."""

    def __init__(self, graph: Graph, cpu_per_byte: float) -> None:
        self._graph, self._cpu_per_byte = graph, cpu_per_byte

    def shape(self, setting: Setting) -> Hashable:
        return setting.machine.eager_limit, setting.machine.chosen_algorithms

    def lower(self, setting: Setting) -> Lowered:
        graph, ops, draft = self._graph, self._graph.ops, Draft(self._graph.ranks)
        first_cpu, first_nic = draft.resources(len(graph.threads)), draft.resources(2 * graph.ranks)

        def place(op: Array) -> Place:
            rank = graph.op_rank[op]
            return Place(rank, first_cpu + ops.thread[op], first_nic + 2 * rank)

        entered = draft.tasks(len(ops))
        call = draft.tasks(len(ops), self._kept_times(), FIXED)
        groups, messages = Groups(graph), matched_messages(graph, setting.machine)
        networked = groups.kind != CollectiveKind.THREAD_BARRIER
        steps = lay_steps(
            draft, graph, setting.machine, groups, networked, np.stack([entered, call])
        )
        extra = np.full(len(steps.size), NONE)
        step_sends = Sends(steps.sender, extra, graph.op_rank[steps.receiver], steps.size)
        sends = Sends.concatenate([messages.sends, step_sends])
        receives = Receives.concatenate([messages.receives, Receives(steps.receiver, extra, extra)])
        sends, receives = _pinned(graph, sends, receives, len(messages.sends), setting.free_order)
        receivers = place(receives.post)
        traffic = lay_traffic(
            draft,
            setting.machine,
            self._cpu_per_byte,
            (sends, place(sends.post), receivers),
            (receives, receivers),
        )
        for table, gate, post, done in (
            (messages.sends, steps.send_gate, traffic.send, traffic.sent),
            (messages.receives, steps.receive_gate, traffic.take, traffic.received),
        ):
            draft.after_end(np.concatenate([entered[table.post], gate]), post)
            draft.after_end(post[: len(table)], call[table.post])
            draft.after_end(done, np.concatenate([lookup(call, table.done), gate + 1]))

        work = draft.tasks(len(ops), ops.work)
        draft.claim(work[ops.work > 0], Role.USE, first_cpu + ops.thread[ops.work > 0])
        draft.after_end(work, entered)
        draft.after_end(work, call)
        draft.after_end(call[~graph.opens_thread] - 1, work[~graph.opens_thread])
        barriers = graph.members.take(~networked[graph.members.collective])
        join = draft.tasks(len(groups.first))[barriers.collective]
        draft.after_end(work[barriers.post], join)
        draft.after_end(join, lookup(call, barriers.done))
        machine = setting.machine
        lay_threads(Layout(graph, machine, machine, setting.free_order, draft, work, call, None))

        arrival = np.full(len(graph.sends), NONE)
        arrival[messages.send_row] = traffic.absorb[: len(messages.sends)]
        rows = (np.concatenate([row, extra]) for row in (messages.send_row, messages.receive_row))
        return Lowered(draft.network(), draft.tariffs, work, work, call, arrival, *rows)

    def _kept_times(self) -> Column:
        """Calls that the model cannot describe keep their recorded time."""
        graph, ops = self._graph, self._graph.ops
        if not graph.timed:
            return 0.0
        kept = np.append(ops.kind == OpKind.UNMODELLED, False)
        kept[graph.receives.done[graph.receives.send == NONE]] = True
        return np.asarray((ops.end - ops.start) * kept[:-1])


def _pinned(
    graph: Graph, sends: Sends, receives: Receives, recorded: int, free_order: bool
) -> tuple[Sends, Receives]:
    """Give each pair a tag of its own, unless a wildcard may choose it again."""
    row = np.arange(len(sends))
    free = open_to_wildcards(receives, sends.dest) & (row < recorded) & free_order
    tag, comm = np.where(free, sends.tag, row), np.where(free, sends.comm, np.iinfo(np.int32).min)
    source = graph.op_rank[sends.post]
    wild = (receives.any_source & free, receives.any_tag & free)
    return (
        Sends(sends.post, sends.done, sends.dest, sends.size, tag, comm, sends.mode),
        Receives(receives.post, receives.done, source, tag, comm, *wild),
    )
