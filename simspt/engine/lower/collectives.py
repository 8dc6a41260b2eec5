"""Collectives as a join with a closed-form cost, or as the messages of a chosen algorithm."""

from typing import NamedTuple

import numpy as np

from simspt.engine.anchor.collectives import MatchedCollectives
from simspt.engine.anchor.groups import EVERYONE, LOWER_RANKS, NOBODY, ROOT, CollectiveGroups
from simspt.engine.anchor.messages import Legs
from simspt.engine.lower.builder import DagBuilder, retimed
from simspt.engine.lower.links import MpiLayout, rows_of
from simspt.graph.calls import ROOTED
from simspt.graph.graph import Graph
from simspt.graph.tables import CollectiveKind
from simspt.machine.collectives import ALGORITHMS
from simspt.machine.fabric import check_message_count, collective_messages
from simspt.machine.machine import Machine
from simspt.support.arrays import NONE, Array, group_ids, is_one_of, lookup, starts_run

_MOST_UNASKED_MESSAGES = 2_000_000


def lay_collectives(layout: MpiLayout, collectives: MatchedCollectives) -> None:
    builder, groups, members = layout.builder, collectives.groups, layout.graph.members
    as_messages, may_meet = _needing_messages(layout, groups)
    # Those that may meet keep their closed form too, or sharing a link could make them quicker.
    _lay_as_messages(layout, groups, as_messages | may_meet)

    joins, is_large = ~as_messages[members.collective], groups.is_large(layout.machine)
    holds_sender = _holds_sender(layout, collectives, is_large) & (collectives.awaits == NOBODY)
    awaits = np.where(holds_sender, groups.awaited_by_senders, collectives.awaits)
    # The ideal network moves data by itself.
    seen = None if layout.machine.is_ideal else collectives.seen
    if seen:
        is_no_smaller = is_large | ~groups.is_large(layout.source)
        awaits = np.where(seen.holds_branch & is_no_smaller, EVERYONE, awaits)
    awaits = awaits * joins
    waits = awaits != NOBODY
    if seen:
        waits[seen.held] = joins[seen.held]
    rows, member_class = np.flatnonzero(waits), groups.member_class
    classes = groups.classes * (1 + bool(groups.is_light.any()))
    cost_class = builder.cost_classes(classes, retimed(layout.measured_on, groups.member_time))
    transfer = np.full(len(members), NONE, np.int32)
    transfer[rows] = builder.tasks(
        len(rows), rows_of(collectives.transfer, rows), cost_class + member_class[rows]
    )
    builder.after_end(transfer[rows], layout.call[members.done[rows]])
    entry = layout.work[members.post]
    _lay_joins(builder, groups, awaits, entry, transfer)
    needs_itself = waits & (awaits != EVERYONE) & (is_large | (awaits == NOBODY))
    builder.after_end(entry[needs_itself], transfer[needs_itself])
    if seen:
        builder.after_end(layout.work[seen.holder], transfer[seen.held])
    if seen and seen.driven.any():
        _lay_joins(builder, groups, awaits * seen.driven, layout.work[seen.driver], transfer)


def _holds_sender(layout: MpiLayout, collectives: MatchedCollectives, is_large: Array) -> Array:
    """What the recording shows holds, unless the eager limit has moved across the size."""
    sends = is_one_of(layout.graph.members.kind, ROOTED)
    sends &= collectives.groups.awaited_by_senders != NOBODY
    if not collectives.seen or layout.machine.is_ideal:
        return np.asarray(sends & is_large & (not layout.machine.is_ideal))
    was_large = collectives.groups.is_large(layout.source)
    return np.where(is_large == was_large, collectives.seen.holds_sender, sends & is_large)


def _lay_joins(
    builder: DagBuilder, groups: CollectiveGroups, awaits: Array, entry: Array, transfer: Array
) -> None:
    """Each member's transfer waits for the `entry` of those that it `awaits`."""
    members, number = groups.members, groups.members.collective
    join = builder.tasks(len(groups.first))[number]
    builder.after_end(entry, join)
    builder.after_end(join[awaits == EVERYONE], transfer[awaits == EVERYONE])
    builder.after_end(entry[groups.root[number[awaits == ROOT]]], transfer[awaits == ROOT])
    scans = np.flatnonzero(members.kind == CollectiveKind.SCAN)
    prefix, follows = builder.tasks(len(scans)), np.diff(number[scans]) == 0
    builder.after_end(entry[scans], prefix)
    builder.after_end(prefix[:-1][follows], prefix[1:][follows])
    builder.after_end(prefix, np.where(awaits[scans] == LOWER_RANKS, transfer[scans], NONE))


def _needing_messages(layout: MpiLayout, groups: CollectiveGroups) -> tuple[Array, Array]:
    """Those with a newly named algorithm, and those that may meet each other on shared links."""
    machine, recorded = layout.machine, layout.measured_on
    nothing = np.zeros(len(groups.kind), bool)
    if layout.links is None or machine.is_ideal:
        return nothing, nothing
    named = set(machine.chosen_algorithms) - set(recorded.chosen_algorithms if recorded else ())
    chosen = is_one_of(groups.kind, [kind for kind, _ in named])
    check_message_count(groups.messages(machine, chosen))
    shares_links = machine.links == "shared" or not layout.links.target.is_flat
    if shares_links and not (recorded and recorded.structure == machine.structure):
        side_by_side = (groups.count < layout.graph.ranks) & is_one_of(
            groups.kind, list(ALGORITHMS)
        )
        if groups.messages(machine, side_by_side) <= _MOST_UNASKED_MESSAGES:
            return chosen, side_by_side
    return chosen, nothing


class Exchange(NamedTuple):
    """The messages of some collectives, and the gates between their steps."""

    sender: Array  # The operations that posted the collective.
    receiver: Array
    size: Array
    send_gate: Array  # The message is posted after this task, and the next task waits for it.
    receive_gate: Array


def lay_steps(
    builder: DagBuilder,
    graph: Graph,
    machine: Machine,
    groups: CollectiveGroups,
    chosen: Array,
    ends: Array,
) -> Exchange:
    """Chain each member's steps from `ends[0]` to `ends[1]`, which are tasks by operation."""
    members, collectives = graph.members, np.flatnonzero(chosen)
    root = np.maximum(groups.root - groups.first, 0)[collectives]
    pattern, examples = group_ids(groups.group_class[collectives], root)
    parts = [np.zeros((4, 0), np.int64)]
    for index, (example, its_root) in enumerate(
        zip(collectives[examples], root[examples], strict=True)
    ):
        rounds = collective_messages(
            machine, groups.kind[example], groups.count[example], groups.size[example], its_root
        )
        first = groups.first[collectives[pattern == index]]
        part = np.tile(np.array(rounds), len(first))
        part[1:3] += np.repeat(first, len(rounds.step))
        parts.append(part)
    step, sender, receiver, size = np.concatenate(parts, axis=1)
    member = np.flatnonzero(chosen[members.collective])
    everyone = np.concatenate([sender, receiver, member])
    steps = np.concatenate([step, step, np.full(len(member), step.max(initial=0) + 1)])
    gate_of, first_row = group_ids(everyone, steps)
    gates, opens = builder.tasks(len(first_row)), starts_run(everyone[first_row])
    builder.after_end(ends[0][members.post[member]], gates[opens])
    builder.after_end(gates[~opens] - 1, gates[~opens])
    send_gate, receive_gate, last = np.split(gates[gate_of], [len(step), 2 * len(step)])
    builder.after_end(last, lookup(ends[1], members.done[member]))
    return Exchange(members.post[sender], members.post[receiver], size, send_gate, receive_gate)


def _lay_as_messages(layout: MpiLayout, groups: CollectiveGroups, chosen: Array) -> None:
    builder, links = layout.builder, layout.links
    if links is None or not chosen.any():
        return
    ends = np.stack([layout.work[: len(layout.call)], layout.call])
    exchange = lay_steps(builder, layout.graph, layout.machine, groups, chosen, ends)
    source, dest = (layout.graph.op_rank[op] for op in (exchange.sender, exchange.receiver))
    route = links.lay(None, source, dest, exchange.size, Legs())
    builder.after_end(exchange.send_gate, route.head)
    rendezvous = exchange.size > links.target.eager_limit(source, dest)
    builder.after_end(exchange.receive_gate[rendezvous], route.head[rendezvous])
    builder.after_end(route.out, exchange.send_gate + 1)
    arrival = links.follow(None, route, slice(None), 0.0, receiving=True)
    builder.after_end(arrival, exchange.receive_gate + 1)
