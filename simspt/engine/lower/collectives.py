"""Collectives as a join with a closed-form cost, or as the messages of a chosen algorithm."""

from typing import NamedTuple

import numpy as np

from simspt.engine.anchor.collectives import (
    EVERYONE,
    LOWER_RANKS,
    NOBODY,
    ROOT,
    CollectiveGroups,
    MatchedCollectives,
)
from simspt.engine.anchor.messages import Legs
from simspt.engine.lower.builder import DagBuilder, retimed
from simspt.engine.lower.links import MpiLayout, rows_of
from simspt.graph.graph import Graph
from simspt.graph.tables import CollectiveKind
from simspt.machine.collectives import ALGORITHMS
from simspt.machine.fabric import check_message_count, collective_messages
from simspt.machine.machine import Machine
from simspt.support.arrays import NONE, Array, group_ids, lookup, starts_run

_MOST_UNASKED_MESSAGES = 2_000_000


def lay_collectives(layout: MpiLayout, collectives: MatchedCollectives) -> None:
    builder, groups, members = layout.builder, collectives.groups, layout.graph.members
    machine, number = layout.machine, members.collective
    entry = layout.work[members.post]
    as_messages = _needing_messages(layout, groups)
    _lay_as_messages(layout, groups, as_messages)

    awaits = np.where(as_messages[number], NOBODY, collectives.awaits)
    held = np.zeros(len(members), bool)
    if collectives.held_by is not None and not machine.is_ideal:
        held = (collectives.held_by != NONE) & ~as_messages[number]
    rows = np.flatnonzero((awaits != NOBODY) | held)
    cost_class = builder.cost_classes(groups.classes, retimed(layout.measured_on, groups.time))
    transfer = np.full(len(members), NONE, np.int32)
    transfer[rows] = builder.tasks(
        len(rows),
        rows_of(collectives.transfer, rows),
        cost_class + groups.group_class[number[rows]],
    )
    builder.after_end(transfer[rows], layout.call[members.done[rows]])
    if collectives.held_by is not None:
        builder.after_end(entry[collectives.held_by[held]], transfer[held])

    join = builder.tasks(len(groups.first))[number]
    builder.after_end(entry, join)
    builder.after_end(join[awaits == EVERYONE], transfer[awaits == EVERYONE])
    builder.after_end(entry[groups.root[number[awaits == ROOT]]], transfer[awaits == ROOT])
    scans = np.flatnonzero(members.kind == CollectiveKind.SCAN)
    prefix, follows = builder.tasks(len(scans)), np.diff(number[scans]) == 0
    builder.after_end(entry[scans], prefix)
    builder.after_end(prefix[:-1][follows], prefix[1:][follows])
    builder.after_end(prefix, np.where(awaits[scans] == LOWER_RANKS, transfer[scans], NONE))


def _needing_messages(layout: MpiLayout, groups: CollectiveGroups) -> Array:
    """Those with a newly named algorithm, and those that may meet each other on shared links."""
    machine, recorded = layout.machine, layout.measured_on
    if layout.links is None or machine.is_ideal:
        return np.zeros(len(groups.kind), bool)
    named = set(machine.chosen_algorithms) - set(recorded.chosen_algorithms if recorded else ())
    chosen = np.isin(groups.kind, [kind for kind, _ in named])
    check_message_count(groups.messages(machine, chosen))
    shares_links = machine.links == "shared" or not layout.links.target.is_flat
    if shares_links and not (recorded and recorded.structure == machine.structure):
        side_by_side = (groups.count < layout.graph.ranks) & np.isin(groups.kind, list(ALGORITHMS))
        if groups.messages(machine, side_by_side) <= _MOST_UNASKED_MESSAGES:
            chosen |= side_by_side
    return chosen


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
    ends = np.stack([layout.work, layout.call])
    exchange = lay_steps(builder, layout.graph, layout.machine, groups, chosen, ends)
    source, dest = (layout.graph.op_rank[op] for op in (exchange.sender, exchange.receiver))
    route = links.lay(None, source, dest, exchange.size, Legs())
    builder.after_end(exchange.send_gate, route.head)
    rendezvous = exchange.size > links.target.eager_limit(source, dest)
    builder.after_end(exchange.receive_gate[rendezvous], route.head[rendezvous])
    builder.after_end(route.out, exchange.send_gate + 1)
    arrival = links.follow(None, route, slice(None), 0.0, receiving=True)
    builder.after_end(arrival, exchange.receive_gate + 1)
