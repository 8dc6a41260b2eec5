"""One-sided transfers, and the target's calls that serve them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from simspt.engine.anchor.accesses import ServingCalls
from simspt.engine.anchor.messages import Legs
from simspt.engine.anchor.one_sided import RemoteAccesses
from simspt.engine.lower.builder import retimed
from simspt.engine.lower.links import MessageClasses, MpiLayout
from simspt.graph.graph import Graph
from simspt.kernels.dag import FIXED, FREE, Locks
from simspt.machine.fabric import Fabric
from simspt.machine.machine import Machine
from simspt.support.arrays import NONE, Array, Column, group_ids, lookup, starts_run

_BY_ACCIDENT = 0.25  # So many accesses may only seem to have needed their target.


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
    leaves, at_target = layout.work[rows.leaves_in], np.where(fetches, word, data)
    if by_target.any():
        serve = _serve_as_recorded if layout.graph.timed and not layout.free_order else _serve_anew
        leaves[by_target], at_target[by_target] = serve(
            layout, rows.take(by_target), at_target[by_target]
        )
    builder.after_end(leaves, np.where(fetches, word, head))
    builder.after_end(at_target, np.where(fetches, head, word))
    landed = np.where(fetches, data, at_target)
    replies = ~fetches & (rows.exposed == NONE)
    builder.after_end(np.where(replies, word, landed), lookup(layout.call, rows.done))
    builder.after_end(landed, lookup(layout.call, rows.exposed))


def pins_jobs(graph: Graph, rows: RemoteAccesses, fabrics: Sequence[Fabric]) -> bool:
    """Whether a pool's ranks serve each other's accesses, which ties each job to its rank."""
    if not len(rows) or fabrics[-1].machine.is_ideal:
        return False
    asked = _to_workers(graph, rows) & ~rows.is_idle
    return bool(_by_target(rows, fabrics)[asked].sum() > _BY_ACCIDENT * asked.sum())


def _to_workers(graph: Graph, rows: RemoteAccesses) -> Array:
    workers, rank = graph.workers, graph.threads.rank[graph.workers.thread]
    ranks = np.bincount(workers.pool[group_ids(workers.pool, rank)[1]])
    return np.isin(rows.target, rank[ranks[workers.pool] > 1])


def _needing_target(layout: MpiLayout, rows: RemoteAccesses) -> Array:
    """As recorded, unless the machine says otherwise than the one recorded on."""
    if layout.machine.is_ideal and layout.links:
        return np.zeros(len(rows.post), bool)
    needs, graph = _by_target(rows, layout.fabrics), layout.graph
    if layout.free_order and len(graph.jobs) and not pins_jobs(graph, rows, layout.fabrics):
        needs &= ~_to_workers(graph, rows)
    return needs


def _by_target(rows: RemoteAccesses, fabrics: Sequence[Fabric]) -> Array:
    (had_to, had_not_to), (has_to, has_not_to) = map(rows.stated_by, (fabrics[0], fabrics[-1]))
    return np.asarray((rows.by_target | (has_to & ~had_to)) & ~(has_not_to & ~had_not_to))


def _serve_as_recorded(
    layout: MpiLayout, rows: RemoteAccesses, arrival: Array
) -> tuple[Array, Array]:
    """The tasks after which each access sets out, and those after which its target has it."""
    graph, served = layout.graph, layout.builder.tasks(len(rows))
    next_call = ServingCalls(graph).first_after(rows.target, graph.ops.start[rows.done])
    call = np.where(rows.served_in != NONE, rows.served_in, next_call)
    layout.builder.after_end(arrival, served)
    layout.builder.after_end(lookup(layout.work, call), served)
    return layout.work[rows.done], served


def _serve_anew(layout: MpiLayout, rows: RemoteAccesses, arrival: Array) -> tuple[Array, Array]:
    """Likewise, in whichever call the target makes next.

    A rank's processor is a lock, which the rank holds while it is outside MPI. Each access takes
    that of its origin, and that of its target.
    """
    builder = layout.builder
    holds = [_time_outside_mpi(layout)]

    def hold(rank: Array, after: Array, cost_class: Column = FREE) -> tuple[Array, Array]:
        takes, busy, frees = (builder.tasks(len(rank), 0.0, c) for c in (FREE, cost_class, FREE))
        for source, target in pairwise((after, takes, busy, frees)):
            builder.after_end(source, target)
        holds.append((rank, takes, frees))
        return takes, frees

    def handling(machine: Machine) -> Array:
        """At each end, of the data and of the empty message."""
        costs = classes.costs(machine)
        return np.asarray(costs.receive + costs.send + costs.copying + machine.copy_startup_ns)

    classes = MessageClasses(layout.fabrics, rows.origin, rows.target, rows.size)
    first = builder.cost_classes(classes.count, retimed(layout.measured_on, handling))
    leaves = layout.work[rows.done]
    hold(rows.origin, leaves.copy(), first + classes.of_message)
    for number in range(rows.rounds.max()):
        more = rows.rounds > number
        answered, _ = hold(rows.target[more], leaves[more])
        leaves[more] = builder.tasks(len(answered), rows.pause[more], FIXED)
        builder.after_end(answered, leaves[more])
    begun, handled = hold(rows.target, arrival, first + classes.of_message)
    served = np.where(rows.fetches, handled, begun)  # Data leaves only once it is copied.
    rank, takes, frees = map(np.concatenate, zip(*holds, strict=True))
    builder.add_locks(takes, frees, Locks(rank, np.ones(len(rank)), np.ones(layout.graph.ranks)))
    return leaves, served


def _time_outside_mpi(layout: MpiLayout) -> tuple[Array, Array, Array]:
    """For each serving call: its rank, and tasks at the end of the one before and at its entry."""
    builder, graph, serving = layout.builder, layout.graph, ServingCalls(layout.graph)
    calls, opens = serving.calls, starts_run(serving.rank)
    openings = np.flatnonzero(graph.opens_thread)
    resumes = np.where(opens, openings[graph.ops.thread[calls]], np.roll(calls, 1) + 1)
    leaves, enters = builder.tasks(len(calls)), builder.tasks(len(calls))
    builder.after_end(np.where(opens, NONE, layout.call[resumes - 1]), leaves)
    builder.after_end(leaves, layout.work[resumes])
    builder.after_end(layout.work[calls], enters)
    return serving.rank, leaves, enters
