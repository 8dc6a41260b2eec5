"""Point-to-point messages as tasks between the calls that post and complete them."""

import numpy as np

from simspt.arrays import Array, group_ids, lookup
from simspt.engine.lowering.layout import Layout
from simspt.engine.lowering.links import MessageClasses, rows_of
from simspt.engine.lowering.matching import lay_mailboxes, open_to_wildcards
from simspt.engine.lowering.message_anchors import Messages, eager_limits, needs_receiver
from simspt.engine.lowering.retiming import retimed
from simspt.engine.network import FIXED
from simspt.graph.tables import NONE
from simspt.machine.machine import Machine


def lay_messages(layout: Layout, messages: Messages) -> dict[str, Array]:
    """Returns the fields of Lowered that concern messages."""
    draft, sends, receives = layout.draft, messages.sends, messages.receives
    limit, recorded_limit = (
        eager_limits(layout.graph, machine, sends) for machine in (layout.machine, layout.source)
    )
    # A send that the recording shows to be eager stays so, unless the limit falls below it.
    rendezvous = needs_receiver(sends, limit)
    rendezvous &= messages.rendezvous | ~needs_receiver(sends, recorded_limit)
    rematched = open_to_wildcards(receives, sends.dest) & layout.free_order
    first, arrival, release = _lay_transfers(layout, messages, rendezvous)
    draft.after_end(layout.work[sends.post], first)
    draft.after_end(release, lookup(layout.call, sends.done[rendezvous]))

    fixed = ~rematched if rematched.any() else slice(None)
    draft.after_end(arrival[fixed], lookup(layout.call, receives.done[fixed]))
    paired = rendezvous & ~rematched
    draft.after_end(layout.work[messages.receiver_call[paired]], first[paired])
    if len(messages.sender_call):
        draft.after_end(lookup(layout.work, messages.sender_call[paired]), first[paired])
        drains = ~rematched & (limit <= recorded_limit) & (not layout.machine.is_ideal)
        draining = lookup(layout.work, messages.draining_call[drains])
        draft.after_end(draining, lookup(layout.call, sends.done[drains]))
    _lay_probes(layout, messages, (receives.probe != NONE) & ~rematched)

    by_send = np.full(len(layout.graph.sends), NONE, np.int32)
    by_send[messages.send_row] = arrival
    if not rematched.any():
        return {"arrival": by_send}
    rows = np.flatnonzero(rematched)
    _lay_rematching(layout, messages, rows, rendezvous[rows], first[rows], arrival[rows])
    return {
        "arrival": by_send,
        "offered": messages.send_row[rows],
        "taking": messages.receive_row[rows],
    }


def _lay_transfers(
    layout: Layout, messages: Messages, rendezvous: Array
) -> tuple[Array, Array, Array]:
    """Each transfer's first task and its last, and the task that frees a rendezvous sender."""
    draft, sends, count = layout.draft, messages.sends, len(rendezvous)
    if layout.wires is None:
        crossing = draft.tasks(count, messages.crossing, FIXED)
        arrival = draft.tasks(count, messages.to_receiver, FIXED)
        release = draft.tasks(int(rendezvous.sum()), rows_of(messages.to_sender, rendezvous), FIXED)
        draft.after_end(crossing, arrival)
        draft.after_end(crossing[rendezvous], release)
        return crossing, arrival, release
    wires, measured_on = layout.wires, layout.measured_on
    source = layout.graph.op_rank[sends.post]
    route = wires.lay(measured_on, source, sends.dest, sends.size, messages.legs)
    arrival = wires.follow(measured_on, route, slice(None), messages.to_receiver)
    return route.head, arrival, wires.follow(measured_on, route, rendezvous, messages.to_sender)


def _lay_probes(layout: Layout, messages: Messages, probed: Array) -> None:
    """A probe waits for the envelope, not for the data."""
    draft, source = layout.draft, layout.graph.op_rank[messages.sends.post[probed]]
    classes = MessageClasses(layout.fabrics, source, messages.sends.dest[probed], 0 * source)

    def envelope(machine: Machine) -> Array:
        costs = classes.costs(machine)
        return np.asarray(costs.send + costs.latency)

    price = draft.prices(classes.count, retimed(layout.measured_on, envelope)) + classes.of_message
    tasks = draft.tasks(int(probed.sum()), rows_of(messages.to_probe, probed), price)
    draft.after_end(layout.work[messages.sends.post[probed]], tasks)
    draft.after_end(tasks, layout.call[messages.receives.probe[probed]])


def _lay_rematching(
    layout: Layout, messages: Messages, rows: Array, rendezvous: Array, first: Array, arrival: Array
) -> None:
    """An eager message is offered when it arrives; a rendezvous one travels after its match."""
    draft, graph, count = layout.draft, layout.graph, len(rows)
    sends, receives = messages.sends.take(rows), messages.receives.take(rows)
    offers, takes = draft.tasks(count), draft.tasks(count)
    draft.after_end(np.where(rendezvous, layout.work[sends.post], arrival), offers)
    source = graph.op_rank[sends.post]
    channel, _ = group_ids(source, sends.dest, sends.comm)
    in_turn = np.lexsort((sends.post, channel))
    follows = np.diff(channel[in_turn]) == 0  # Messages between two ranks never overtake.
    draft.after_end(offers[in_turn[:-1]][follows], offers[in_turn[1:]][follows])

    probed = receives.probe != NONE
    asks = np.where(probed, receives.probe, receives.post)
    draft.after_end(layout.work[asks], takes)
    matched = draft.tasks(count)
    draft.after_end(matched, lookup(layout.call, np.where(probed, receives.probe, receives.done)))
    _lay_late_data(layout, messages, rows[rendezvous], matched[rendezvous])
    lay_mailboxes(
        draft,
        (source, sends, offers, np.where(rendezvous, first, NONE)),
        (sends.dest, receives, takes, matched),
    )


def _lay_late_data(layout: Layout, messages: Messages, rows: Array, matched: Array) -> None:
    """A receive keeps its recorded size, whichever rendezvous message it now takes."""
    draft, graph, sends = layout.draft, layout.graph, messages.sends.take(rows)
    classes = MessageClasses(layout.fabrics, graph.op_rank[sends.post], sends.dest, sends.size)

    def transfer(machine: Machine) -> Array:
        costs = classes.costs(machine)
        return np.asarray(costs.one_way - costs.receive)

    legs = messages.legs
    weight = rows_of(legs.head + legs.out + messages.to_receiver, rows)
    price = draft.prices(classes.count, retimed(layout.measured_on, transfer)) + classes.of_message
    data = draft.tasks(len(rows), weight, price)
    draft.after_end(matched, data)
    draft.after_end(layout.work[messages.receiver_call[rows]], data)
    draft.after_end(data, lookup(layout.call, messages.receives.done[rows]))
