"""The lowering of a run in program order, anchored to its timestamps where it has them.

Each operation is two tasks: its work, and then its call. The call starts once everything that it
awaits has arrived, and costs what the recording leaves after that.
"""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from simspt.engine.draft import Column, Draft
from simspt.engine.lowering.calls import call_prices, lay_posting
from simspt.engine.lowering.collectives import (
    Collectives,
    Groups,
    anchor_collectives,
    lay_collectives,
)
from simspt.engine.lowering.layout import Layout
from simspt.engine.lowering.links import Wires
from simspt.engine.lowering.lowered import Lowered, Setting
from simspt.engine.lowering.message_anchors import anchor_messages, matched_messages
from simspt.engine.lowering.messages import lay_messages
from simspt.engine.lowering.retiming import without_processors
from simspt.engine.lowering.threads import anchor_threads, lay_threads
from simspt.graph.graph import Graph
from simspt.machine.fabric import Fabric
from simspt.machine.machine import Machine

# Beyond this share of the run, queueing for links is replayed even on the recorded network.
_NOTABLE_QUEUEING = 0.02


class MpiLowering:
    def __init__(self, graph: Graph, source: Machine) -> None:
        self._graph, self._source = graph, source
        self._own: Column = 0.0
        self._waking = None
        if graph.timed:
            ready = graph.ops.start.copy()
            self._waking = anchor_threads(graph, ready)
            self._messages = anchor_messages(graph, source, ready)
            self._collectives = anchor_collectives(graph, source, ready)
            self._own = np.maximum(graph.ops.end - ready - graph.notes.probe_ns, 0)
            span = graph.ops.end.max() - graph.work_start.min()
            queues = self._messages.queueing > _NOTABLE_QUEUEING * span * graph.ranks
            queues &= source.topology.kind == "switch"
        else:
            groups, queues = Groups(graph), True
            self._messages = matched_messages(graph, source)
            self._collectives = Collectives(groups, groups.awaited())
        self._kept_network = None if queues else without_processors(source)

    def shape(self, setting: Setting) -> Hashable:
        machine = setting.machine
        if without_processors(machine) == self._kept_network:
            return None
        if machine.topology.kind != "switch":  # The sizes of flows depend on all of it.
            return without_processors(machine)
        eager_limits = machine.eager_limit, (machine.node or machine).eager_limit
        return machine.structure, machine.chosen_algorithms, eager_limits, machine.is_ideal

    def lower(self, setting: Setting) -> Lowered:
        graph, draft = self._graph, Draft(self._graph.ranks)
        machine, free_order, _ = setting
        fabrics = Fabric(self._source, graph.ranks), Fabric(machine, graph.ranks)
        collectives = self._collectives
        if not all(fabric.is_flat for fabric in fabrics):
            collectives = replace(collectives, groups=Groups(graph, by_ranks=True))
        price = call_prices(draft, graph, fabrics, self._messages, collectives)
        work = draft.tasks(len(graph.ops), graph.ops.work)
        call = draft.tasks(len(graph.ops), self._own, price)
        draft.after_end(work, call)
        follows = ~graph.opens_thread
        draft.after_end(call[follows] - 1, work[follows])
        wires = None if self.shape(setting) is None else Wires(draft, *fabrics)
        layout = Layout(graph, self._source, machine, free_order, draft, work, call, wires)
        lay_threads(layout, self._waking)
        lay_posting(layout, self._messages)
        lay_collectives(layout, collectives)
        by_message = lay_messages(layout, self._messages)
        if wires:
            wires.finish()
        return Lowered(draft.network(), draft.tariffs, work, work, call, **by_message)
