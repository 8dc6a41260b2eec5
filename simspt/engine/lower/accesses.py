"""One-sided transfers, the target's calls that serve them, and I/O beside computation."""

import numpy as np

from simspt.engine.anchor.accesses import BackgroundIo, RemoteAccesses, ServingCalls
from simspt.engine.lower.builder import retimed
from simspt.engine.lower.links import MessageClasses, MpiLayout
from simspt.kernels.dag import FIXED, Locks
from simspt.machine.fabric import Fabric
from simspt.machine.machine import Machine
from simspt.support.arrays import NONE, Array, Column, lookup, starts_run


def lay_storage(layout: MpiLayout, io: BackgroundIo) -> None:
    tasks = layout.builder.tasks(len(io.time), io.time, FIXED)
    layout.builder.after_end(layout.work[io.post], tasks)
    layout.builder.after_end(tasks, layout.call[io.done])


def lay_accesses(layout: MpiLayout, rows: RemoteAccesses, measured_on: Machine | None) -> None:
    """A get is a request and then the data. A put is the data, and then a reply if need be."""
    if not len(rows.post):
        return
    builder, fetches, by_target = layout.builder, rows.fetches, _needing_target(layout, rows)
    classes = MessageClasses(layout.fabrics, *rows.data_ends, rows.size)
    empty = MessageClasses(layout.fabrics, rows.origin, rows.target, 0 * rows.size)

    def lay(messages: MessageClasses, weight: Column) -> Array:
        cost_model = retimed(measured_on, lambda machine: messages.costs(machine).one_way)
        first = builder.cost_classes(messages.count, cost_model)
        return builder.tasks(len(fetches), weight, first + messages.of_message)

    if layout.links:
        route = layout.links.lay(measured_on, *rows.data_ends, rows.size, rows.legs)
        head = route.head
        data = layout.links.follow(measured_on, route, slice(None), rows.landing, receiving=True)
    else:
        head = data = lay(classes, rows.crossing + rows.landing)
    word = lay(empty, rows.empty_message)
    builder.after_end(layout.work[rows.leaves_in(by_target)], np.where(fetches, word, head))
    at_target = np.where(fetches, word, data)
    if by_target.any():
        at_target[by_target] = _lay_serving(layout, rows, by_target, at_target[by_target], empty)
    builder.after_end(at_target, np.where(fetches, head, word))
    landed = np.where(fetches, data, at_target)
    replies = ~fetches & (rows.exposed == NONE)
    builder.after_end(np.where(replies, word, landed), lookup(layout.call, rows.done))
    builder.after_end(landed, lookup(layout.call, rows.exposed))


def _needing_target(layout: MpiLayout, rows: RemoteAccesses) -> Array:
    """As recorded, unless the machine says otherwise than the one recorded on."""
    if layout.machine.is_ideal and layout.links:
        return np.zeros(len(rows.post), bool)
    source, target = (Fabric(each, layout.graph.ranks) for each in (layout.source, layout.machine))
    always, never = (
        target.one_sided(rows.origin, rows.target, way)
        & ~source.one_sided(rows.origin, rows.target, way)
        for way in ("by-target", "direct")
    )
    return np.asarray((rows.by_target | (always & (rows.done != NONE))) & ~never)


def _lay_serving(
    layout: MpiLayout, rows: RemoteAccesses, chosen: Array, arrival: Array, empty: MessageClasses
) -> Array:
    """Tasks that end once the target is inside MPI, after each arrival.

    Which call that is depends on the timing. So a rank holds a lock whenever it is outside MPI,
    and each access takes that lock for as long as the target needs to answer it.
    """
    builder, graph, target = layout.builder, layout.graph, rows.target[chosen]
    serving, served = ServingCalls(graph), builder.tasks(len(target))
    builder.after_end(arrival, served)
    if graph.timed and not layout.free_order:
        asked = graph.ops.start[rows.done[chosen]]
        recorded = np.where(rows.by_target[chosen], rows.served_in[chosen], NONE)
        call = np.where(recorded != NONE, recorded, serving.first_after(target, asked))
        builder.after_end(lookup(layout.work, call), served)
        return served

    def answering(machine: Machine) -> Array:
        costs = empty.costs(machine)
        return np.asarray(costs.receive + costs.send)

    first = builder.cost_classes(empty.count, retimed(layout.measured_on, answering))
    busy = builder.tasks(len(target), 0.0, first + empty.of_message[chosen])
    answered = builder.tasks(len(target))
    builder.after_end(served, busy)
    builder.after_end(busy, answered)

    is_target = np.isin(serving.rank, target)
    calls, rank = serving.calls[is_target], serving.rank[is_target]
    opens = starts_run(rank)
    openings = np.flatnonzero(graph.opens_thread)
    resumes = np.where(opens, openings[graph.ops.thread[calls]], np.roll(calls, 1) + 1)
    leaves, enters = builder.tasks(len(calls)), builder.tasks(len(calls))
    builder.after_end(np.where(opens, NONE, layout.call[resumes - 1]), leaves)
    builder.after_end(leaves, layout.work[resumes])
    builder.after_end(layout.work[calls], enters)
    lock = np.concatenate([rank, target])
    locks = Locks(lock, np.ones(len(lock)), np.ones(graph.ranks))
    builder.add_locks(np.append(leaves, served), np.append(enters, answered), locks)
    return served
