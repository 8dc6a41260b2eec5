"""One-sided transfers, the target's calls that serve them, and I/O beside computation."""

from dataclasses import replace

import numpy as np

from simspt.engine.anchor.accesses import BackgroundIo, ServingCalls
from simspt.engine.anchor.messages import Legs
from simspt.engine.anchor.one_sided import RemoteAccesses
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
    needs_target = _needing_target(layout, rows)
    served_in = np.where(rows.by_target, rows.served_in, NONE)
    rows = replace(rows, by_target=needs_target, served_in=served_in).take(
        needs_target | ~rows.is_idle
    )
    if not len(rows):
        return
    builder, fetches, by_target = layout.builder, rows.fetches, rows.by_target
    classes = MessageClasses(layout.fabrics, *rows.data_ends, rows.size)
    empty = MessageClasses(layout.fabrics, rows.origin, rows.target, 0 * rows.size)

    def lay(messages: MessageClasses, weight: Column) -> Array:
        cost_model = retimed(measured_on, lambda machine: messages.costs(machine).one_way)
        first = builder.cost_classes(messages.count, cost_model)
        return builder.tasks(len(fetches), weight, first + messages.of_message)

    if layout.links:
        legs = Legs(rows.head, rows.out, rows.into)
        route = layout.links.lay(measured_on, *rows.data_ends, rows.size, legs)
        head = route.head
        data = layout.links.follow(measured_on, route, slice(None), rows.landing, receiving=True)
    else:
        head = data = lay(classes, rows.crossing + rows.landing)
    word = lay(empty, rows.empty_message)
    builder.after_end(layout.work[rows.leaves_in], np.where(fetches, word, head))
    at_target = np.where(fetches, word, data)
    if by_target.any():
        at_target[by_target] = _lay_serving(layout, rows.take(by_target), at_target[by_target])
    builder.after_end(at_target, np.where(fetches, head, word))
    landed = np.where(fetches, data, at_target)
    replies = ~fetches & (rows.exposed == NONE)
    builder.after_end(np.where(replies, word, landed), lookup(layout.call, rows.done))
    builder.after_end(landed, lookup(layout.call, rows.exposed))


def _needing_target(layout: MpiLayout, rows: RemoteAccesses) -> Array:
    """As recorded, unless the machine says otherwise than the one recorded on."""
    if layout.machine.is_ideal and layout.links:
        return np.zeros(len(rows.post), bool)
    (had_to, had_not_to), (has_to, has_not_to) = (
        rows.stated_by(Fabric(each, layout.graph.ranks)) for each in (layout.source, layout.machine)
    )
    return np.asarray((rows.by_target | (has_to & ~had_to)) & ~(has_not_to & ~had_not_to))


def _lay_serving(layout: MpiLayout, rows: RemoteAccesses, arrival: Array) -> Array:
    """Tasks that end once the target is inside MPI, after each arrival.

    Which call that is depends on the timing. So a rank's processor is a lock, which the rank holds
    while it is outside MPI. Each access takes that of its origin, and then that of its target.
    """
    builder, graph = layout.builder, layout.graph
    serving, served = ServingCalls(graph), builder.tasks(len(rows))
    builder.after_end(arrival, served)
    if graph.timed and not layout.free_order:
        next_call = serving.first_after(rows.target, graph.ops.start[rows.done])
        call = np.where(rows.served_in != NONE, rows.served_in, next_call)
        builder.after_end(lookup(layout.work, call), served)
        return served

    classes = MessageClasses(layout.fabrics, rows.origin, rows.target, rows.size)

    def handling(machine: Machine) -> Array:
        """At each end, of the data and of the empty message."""
        costs = classes.costs(machine)
        return np.asarray(costs.receive + costs.send + costs.copying + machine.copy_startup_ns)

    cost_class = builder.cost_classes(classes.count, retimed(layout.measured_on, handling))
    asked = builder.tasks(len(rows))
    builder.after_end(layout.work[rows.done], asked)
    begins = np.append(asked, served)
    busy = builder.tasks(len(begins), 0.0, cost_class + np.tile(classes.of_message, 2))
    ends = builder.tasks(len(begins))
    builder.after_end(begins, busy)
    builder.after_end(busy, ends)

    calls, rank = serving.calls, serving.rank
    opens = starts_run(rank)
    openings = np.flatnonzero(graph.opens_thread)
    resumes = np.where(opens, openings[graph.ops.thread[calls]], np.roll(calls, 1) + 1)
    leaves, enters = builder.tasks(len(calls)), builder.tasks(len(calls))
    builder.after_end(np.where(opens, NONE, layout.call[resumes - 1]), leaves)
    builder.after_end(leaves, layout.work[resumes])
    builder.after_end(layout.work[calls], enters)
    lock = np.concatenate([rank, rows.origin, rows.target])
    locks = Locks(lock, np.ones(len(lock)), np.ones(graph.ranks))
    builder.add_locks(np.append(leaves, begins), np.append(enters, ends), locks)
    return served
