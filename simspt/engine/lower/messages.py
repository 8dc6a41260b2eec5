"""Point-to-point messages as tasks between the calls that post and complete them."""

import numpy as np

from simspt.arrays import Array, group_ids, lookup
from simspt.engine.anchor.messages import MatchedMessages, eager_limits, needs_receiver
from simspt.engine.cost.retiming import retimed
from simspt.engine.lower.links import MessageClasses, MpiLayout, rows_of
from simspt.engine.lower.matching import Posts, lay_mailboxes, open_to_wildcards
from simspt.graph.tables import NONE
from simspt.kernels.dag import FIXED
from simspt.machine.machine import Machine


def lay_messages(layout: MpiLayout, messages: MatchedMessages) -> None:
    builder, sends, receives = layout.builder, messages.sends, messages.receives
    limit, recorded_limit = (
        eager_limits(layout.graph, machine, sends) for machine in (layout.machine, layout.source)
    )
    # A send that the recording shows to be eager stays so, unless the limit falls below it.
    rendezvous = needs_receiver(sends, limit)
    rendezvous &= messages.rendezvous | ~needs_receiver(sends, recorded_limit)
    rematched = open_to_wildcards(receives, sends.dest) & layout.free_order
    first, arrival, release = _lay_transfers(layout, messages, rendezvous)
    builder.after_end(layout.work[sends.post], first)
    builder.after_end(release, lookup(layout.call, sends.done[rendezvous]))

    fixed = ~rematched if rematched.any() else slice(None)
    builder.after_end(arrival[fixed], lookup(layout.call, receives.done[fixed]))
    paired = rendezvous & ~rematched
    builder.after_end(layout.work[messages.receiver_call[paired]], first[paired])
    if len(messages.sender_call):
        builder.after_end(lookup(layout.work, messages.sender_call[paired]), first[paired])
        drains = ~rematched & (limit <= recorded_limit) & (not layout.machine.is_ideal)
        draining = lookup(layout.work, messages.draining_call[drains])
        builder.after_end(draining, lookup(layout.call, sends.done[drains]))
    _lay_probes(layout, messages, (receives.probe != NONE) & ~rematched)

    if len(rows := np.flatnonzero(rematched)):
        _lay_rematching(layout, messages, rows, rendezvous[rows], first[rows], arrival[rows])


def _lay_transfers(
    layout: MpiLayout, messages: MatchedMessages, rendezvous: Array
) -> tuple[Array, Array, Array]:
    """Each transfer's first task and its last, and the task that frees a rendezvous sender."""
    builder, sends, count = layout.builder, messages.sends, len(rendezvous)
    if layout.links is None:
        crossing = builder.tasks(count, messages.crossing, FIXED)
        arrival = builder.tasks(count, messages.to_receiver, FIXED)
        release = builder.tasks(
            int(rendezvous.sum()), rows_of(messages.to_sender, rendezvous), FIXED
        )
        builder.after_end(crossing, arrival)
        builder.after_end(crossing[rendezvous], release)
        return crossing, arrival, release
    links, measured_on = layout.links, layout.measured_on
    source = layout.graph.op_rank[sends.post]
    route = links.lay(measured_on, source, sends.dest, sends.size, messages.legs)
    arrival = links.follow(measured_on, route, slice(None), messages.to_receiver)
    return route.head, arrival, links.follow(measured_on, route, rendezvous, messages.to_sender)


def _lay_probes(layout: MpiLayout, messages: MatchedMessages, probed: Array) -> None:
    """A probe waits for the envelope, not for the data."""
    builder, source = layout.builder, layout.graph.op_rank[messages.sends.post[probed]]
    classes = MessageClasses(layout.fabrics, source, messages.sends.dest[probed], 0 * source)

    def envelope(machine: Machine) -> Array:
        costs = classes.costs(machine)
        return np.asarray(costs.send + costs.latency)

    cost_class = (
        builder.cost_classes(classes.count, retimed(layout.measured_on, envelope))
        + classes.of_message
    )
    tasks = builder.tasks(int(probed.sum()), rows_of(messages.to_probe, probed), cost_class)
    builder.after_end(layout.work[messages.sends.post[probed]], tasks)
    builder.after_end(tasks, layout.call[messages.receives.probe[probed]])


def _lay_rematching(
    layout: MpiLayout,
    messages: MatchedMessages,
    rows: Array,
    rendezvous: Array,
    first: Array,
    arrival: Array,
) -> None:
    """An eager message is offered when it arrives; a rendezvous one travels after its match."""
    builder, graph, count = layout.builder, layout.graph, len(rows)
    sends, receives = messages.sends.take(rows), messages.receives.take(rows)
    offers, takes = builder.tasks(count), builder.tasks(count)
    builder.after_end(np.where(rendezvous, layout.work[sends.post], arrival), offers)
    source = graph.op_rank[sends.post]
    channel, _ = group_ids(source, sends.dest, sends.comm)
    in_turn = np.lexsort((sends.post, channel))
    follows = np.diff(channel[in_turn]) == 0  # Messages between two ranks never overtake.
    builder.after_end(offers[in_turn[:-1]][follows], offers[in_turn[1:]][follows])

    probed = receives.probe != NONE
    asks = np.where(probed, receives.probe, receives.post)
    builder.after_end(layout.work[asks], takes)
    matched = builder.tasks(count)
    builder.after_end(matched, lookup(layout.call, np.where(probed, receives.probe, receives.done)))
    _lay_late_data(layout, messages, rows[rendezvous], matched[rendezvous])
    offered = Posts(source, offers, np.where(rendezvous, first, NONE), messages.send_row[rows])
    taken = Posts(sends.dest, takes, matched, messages.receive_row[rows])
    lay_mailboxes(builder, sends, offered, receives, taken)


def _lay_late_data(
    layout: MpiLayout, messages: MatchedMessages, rows: Array, matched: Array
) -> None:
    """A receive keeps its recorded size, whichever rendezvous message it now takes."""
    builder, graph, sends = layout.builder, layout.graph, messages.sends.take(rows)
    classes = MessageClasses(layout.fabrics, graph.op_rank[sends.post], sends.dest, sends.size)

    def transfer(machine: Machine) -> Array:
        costs = classes.costs(machine)
        return np.asarray(costs.one_way - costs.receive)

    legs = messages.legs
    weight = rows_of(legs.head + legs.out + messages.to_receiver, rows)
    cost_class = (
        builder.cost_classes(classes.count, retimed(layout.measured_on, transfer))
        + classes.of_message
    )
    data = builder.tasks(len(rows), weight, cost_class)
    builder.after_end(matched, data)
    builder.after_end(layout.work[messages.receiver_call[rows]], data)
    builder.after_end(data, lookup(layout.call, messages.receives.done[rows]))
