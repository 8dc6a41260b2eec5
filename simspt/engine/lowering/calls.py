"""The price of a call's own time: what is left of it once all waiting is taken out."""

import numpy as np

from simspt.arrays import Array, group_ids, lookup
from simspt.engine.draft import Draft
from simspt.engine.lowering.collectives import NOBODY, Collectives
from simspt.engine.lowering.layout import Layout
from simspt.engine.lowering.message_anchors import Messages
from simspt.engine.lowering.retiming import retimed
from simspt.engine.network import FIXED, FREE
from simspt.graph.graph import Graph
from simspt.graph.tables import NONE, CollectiveKind, OpKind
from simspt.machine.costs import message_costs
from simspt.machine.machine import Machine

_NOT_MPI = (OpKind.COMPUTE, OpKind.ENTER, OpKind.SYNC, OpKind.BEGIN, OpKind.PAUSE)


def call_prices(
    draft: Draft, graph: Graph, source: Machine, messages: Messages, collectives: Collectives
) -> Array:
    """By operation."""
    ops, measured_on = graph.ops, source if graph.timed else None
    # A call that moves no data keeps its time, except on the ideal network.
    local = draft.prices(1, retimed(measured_on, lambda _: np.zeros(1)))
    names_mpi = np.array([(site.call or "MPI").upper().startswith("MPI") for site in graph.sites])
    foreign = (ops.kind == OpKind.UNMODELLED) & ~lookup(names_mpi, ops.site, True).astype(bool)
    price = np.where(np.isin(ops.kind, _NOT_MPI) | foreign, FIXED, local).astype(np.int32)
    if graph.timed:
        price[ops.end == ops.start] = FREE
    else:
        price[:] = FREE
    _price_messages(draft, graph, measured_on, messages, price)
    _price_collectives(draft, graph, measured_on, collectives, price)
    return price


def lay_posting(layout: Layout, messages: Messages) -> None:
    """A call that both sends and receives pays for its sends while it waits."""
    graph, draft = layout.graph, layout.draft
    if layout.wires is None:
        return
    sending, receiving = _counts(graph, messages)
    both = np.flatnonzero((sending > 0) & (receiving > 0))
    counts, count_class = np.unique(sending[both], return_inverse=True)
    tariff = retimed(layout.measured_on, lambda machine: counts * machine.send_overhead_ns)
    tasks = draft.tasks(len(both), 0.0, draft.prices(len(counts), tariff) + count_class)
    draft.after_end(layout.work[both], tasks)
    draft.after_end(tasks, layout.call[both])


def _counts(graph: Graph, messages: Messages) -> tuple[Array, Array]:
    """How many sends each operation posts, and how many receives it completes."""
    sending = np.bincount(messages.sends.post, minlength=len(graph.ops))
    return sending, np.bincount(messages.receives.done + 1, minlength=len(graph.ops) + 1)[1:]


def _price_messages(
    draft: Draft, graph: Graph, measured_on: Machine | None, messages: Messages, price: Array
) -> None:
    sends, receives = messages.sends, messages.receives
    largest = np.full(len(graph.ops) + 1, NONE)
    for op in (sends.post, sends.done, receives.done, receives.post, receives.probe):
        np.maximum.at(largest, op, sends.size)
    moving = np.flatnonzero(largest[:-1] != NONE)
    sending, receiving = (count[moving] for count in _counts(graph, messages))
    sending[receiving > 0] = 0  # See lay_posting.
    call_class, first = group_ids(largest[moving], sending, receiving)
    size, sending, receiving = largest[moving[first]], sending[first], receiving[first]
    tariff = retimed(
        measured_on,
        lambda machine: (
            sending * machine.send_overhead_ns + receiving * machine.receive_overhead_ns
        ),
        shrinks_with=lambda machine: message_costs(machine, size).one_way,
    )
    price[moving] = draft.prices(len(first), tariff) + call_class


def _price_collectives(
    draft: Draft, graph: Graph, measured_on: Machine | None, collectives: Collectives, price: Array
) -> None:
    """A member that waits pays through its transfer; one that does not still sends."""
    groups, members = collectives.groups, graph.members
    moving = (members.kind != CollectiveKind.THREAD_BARRIER) & (members.post == members.done)
    moving &= (groups.count > 1)[members.collective] & (graph.ops.kind[members.post] == OpKind.MPI)
    only_sends = np.repeat([0.0, 1.0], groups.classes)
    tariff = retimed(
        measured_on,
        lambda machine: only_sends * machine.send_overhead_ns,
        shrinks_with=lambda machine: np.tile(groups.time(machine), 2),
    )
    call_class = groups.cost_class[members.collective] + groups.classes * (
        collectives.awaits == NOBODY
    )
    price[members.done[moving]] = draft.prices(2 * groups.classes, tariff) + call_class[moving]
