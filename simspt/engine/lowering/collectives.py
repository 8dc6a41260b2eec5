"""Collectives as a join with a closed-form cost, or as the messages of a chosen algorithm."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from simspt.arrays import Array, group_ids, lookup, starts_run
from simspt.engine.draft import Column, Draft
from simspt.engine.lowering.layout import Layout
from simspt.engine.lowering.links import Legs, rows_of
from simspt.engine.lowering.message_anchors import NOTICEABLE_NS, raise_to
from simspt.engine.lowering.retiming import retimed
from simspt.graph.graph import Graph
from simspt.graph.tables import NONE, CollectiveKind
from simspt.machine.algorithms import ALGORITHMS
from simspt.machine.collectives import (
    check_message_count,
    collective_messages,
    collective_time,
    message_count,
)
from simspt.machine.fabric import Fabric
from simspt.machine.machine import Machine

# Whom a member waits for.
NOBODY, EVERYONE, ROOT, LOWER_RANKS = range(4)
_MOST_UNASKED_MESSAGES = 2_000_000
_OUTWARD = (CollectiveKind.BCAST, CollectiveKind.SCATTER)
_INWARD = (CollectiveKind.REDUCE, CollectiveKind.GATHER)


class Groups:
    """The collectives of a graph, and their classes of equal kind, rank count and size.

    Where it matters which ranks take part, `by_ranks` tells those apart too.
    """

    def __init__(self, graph: Graph, *, by_ranks: bool = False) -> None:
        members = self.members = graph.members
        self._graph = graph
        self.first = np.flatnonzero(starts_run(members.collective))
        self.count = np.diff(self.first, append=len(members))
        self.kind, self.size = members.kind[self.first], self.largest(members.size)
        self.root = self.largest(np.where(members.is_root, np.arange(len(members)), NONE))
        self._team = self._teams() if by_ranks else self.count
        self.cost_class, self._examples = group_ids(self.kind, self._team, self.size)
        self.classes = len(self._examples)

    def largest(self, by_member: Array) -> Array:
        return np.maximum.reduceat(by_member, self.first) if len(self.first) else by_member

    def time(self, machine: Machine) -> Array:
        """By class."""
        rows, fabric = self._examples, Fabric(machine, self._graph.ranks)
        if fabric.is_flat:
            return collective_time(machine, self.kind[rows], self.count[rows], self.size[rows])
        time = np.zeros(len(rows))
        pattern, first = group_ids(self.kind[rows], self._team[rows])
        for number, one in enumerate(rows[first]):
            posts = self.members.post[self.first[one] :][: self.count[one]]
            ranks = np.roll(self._graph.op_rank[posts], -max(self.root[one] - self.first[one], 0))
            sizes = self.size[rows[pattern == number]]
            time[pattern == number] = fabric.collective_time(
                CollectiveKind(self.kind[one]), ranks, sizes
            )
        return time

    def messages(self, machine: Machine, chosen: Array) -> int:
        """How many messages the chosen collectives send."""
        calls = np.bincount(self.cost_class[chosen], minlength=self.classes)
        return sum(
            int(count) * message_count(machine, self.kind[one], self.count[one], self.size[one])
            for one, count in zip(self._examples[calls > 0], calls[calls > 0], strict=True)
        )

    def _teams(self) -> Array:
        """Equal for collectives with the same ranks in the same order, and the same root."""
        members = self.members
        if not len(members):
            return self.count
        position = np.arange(len(members)) - self.first[members.collective]
        by_rank, by_position = np.random.default_rng(0).integers(
            2**63, size=(2, len(self._graph.threads) + 1)
        )
        rank = self._graph.op_rank[members.post]
        digest = np.add.reduceat(
            by_rank[rank] * by_position[position % len(by_position)], self.first
        )
        return group_ids(self.count, digest, np.maximum(self.root - self.first, 0))[0]

    def awaited(self) -> Array:
        """Whom each member must wait for, by the meaning of the call."""
        members = self.members
        rooted = (self.root != NONE)[members.collective]
        awaits = np.full(len(members), EVERYONE, np.uint8)
        awaits[rooted & np.isin(members.kind, _OUTWARD)] = ROOT
        awaits[(awaits == ROOT) & members.is_root] = NOBODY
        awaits[rooted & np.isin(members.kind, _INWARD) & ~members.is_root] = NOBODY
        awaits[members.kind == CollectiveKind.SCAN] = LOWER_RANKS
        awaits[(members.done == NONE) | (self.count == 1)[members.collective]] = NOBODY
        return awaits


@dataclass(frozen=True, eq=False)
class Collectives:
    groups: Groups
    awaits: Array
    transfer: Column = 0.0
    # A further member that the recording shows each to have waited for, or NONE.
    held_by: Array | None = None


def anchor_collectives(graph: Graph, machine: Machine, ready: Array) -> Collectives:
    """Measure the collectives, and raise `ready` to when each member had what it awaited."""
    groups = Groups(graph, by_ranks=not Fabric(machine, graph.ranks).is_flat)
    members = graph.members
    number = members.collective
    entered, left = graph.ops.start[members.post], lookup(graph.ops.end, members.done, np.inf)
    keyed = number + 1j * entered  # Sorts by collective, then by time.
    last_entry = np.choose(
        groups.awaited(),
        [
            entered,
            groups.largest(entered)[number],
            entered[groups.root[number]],
            np.maximum.accumulate(keyed).imag,
        ],
    )
    # A member that left before its partners came, as with empty blocks, did not need them.
    awaits = np.where(left < last_entry, NOBODY, groups.awaited())
    model = groups.time(machine)[groups.cost_class][number]
    begin = np.where(awaits == NOBODY, entered, last_entry)
    by_entry = np.argsort(keyed, kind="stable")
    until = np.minimum(left, entered.max(initial=0))  # A complex infinity would not sort.
    latest = by_entry[np.searchsorted(keyed[by_entry], number + 1j * until, side="right") - 1]
    explained = np.maximum(begin + model, graph.ops.start[members.done]) + NOTICEABLE_NS
    held_by = np.where((entered[latest] > explained) & (members.done != NONE), latest, NONE)
    begin = np.where(held_by != NONE, entered[held_by], begin)
    waits = (awaits != NOBODY) | (held_by != NONE)
    transfer = np.clip(left - begin, 0, model) * waits
    raise_to(ready, np.where(waits, members.done, NONE), begin + transfer)
    return Collectives(groups, awaits, transfer, held_by)


def lay_collectives(layout: Layout, collectives: Collectives) -> None:
    draft, groups, members = layout.draft, collectives.groups, layout.graph.members
    machine, number = layout.machine, members.collective
    entry = layout.work[members.post]
    as_messages = _needing_messages(layout, groups)
    _lay_as_messages(layout, groups, as_messages)

    awaits = np.where(as_messages[number], NOBODY, collectives.awaits)
    held = np.zeros(len(members), bool)
    if collectives.held_by is not None and not machine.is_ideal:
        held = (collectives.held_by != NONE) & ~as_messages[number]
    rows = np.flatnonzero((awaits != NOBODY) | held)
    price = draft.prices(groups.classes, retimed(layout.measured_on, groups.time))
    transfer = np.full(len(members), NONE, np.int32)
    transfer[rows] = draft.tasks(
        len(rows), rows_of(collectives.transfer, rows), price + groups.cost_class[number[rows]]
    )
    draft.after_end(transfer[rows], layout.call[members.done[rows]])
    if collectives.held_by is not None:
        draft.after_end(entry[collectives.held_by[held]], transfer[held])

    join = draft.tasks(len(groups.first))[number]
    draft.after_end(entry, join)
    draft.after_end(join[awaits == EVERYONE], transfer[awaits == EVERYONE])
    draft.after_end(entry[groups.root[number[awaits == ROOT]]], transfer[awaits == ROOT])
    scans = np.flatnonzero(members.kind == CollectiveKind.SCAN)
    prefix, follows = draft.tasks(len(scans)), np.diff(number[scans]) == 0
    draft.after_end(entry[scans], prefix)
    draft.after_end(prefix[:-1][follows], prefix[1:][follows])
    draft.after_end(prefix, np.where(awaits[scans] == LOWER_RANKS, transfer[scans], NONE))


def _needing_messages(layout: Layout, groups: Groups) -> Array:
    """Those with a newly named algorithm, and those that may meet each other on shared links."""
    machine, recorded = layout.machine, layout.measured_on
    if layout.wires is None or machine.is_ideal:
        return np.zeros(len(groups.kind), bool)
    named = set(machine.chosen_algorithms) - set(recorded.chosen_algorithms if recorded else ())
    chosen = np.isin(groups.kind, [kind for kind, _ in named])
    check_message_count(groups.messages(machine, chosen))
    shares_links = machine.links == "shared" or not layout.wires.target.is_flat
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
    draft: Draft, graph: Graph, machine: Machine, groups: Groups, chosen: Array, ends: Array
) -> Exchange:
    """Chain each member's steps from `ends[0]` to `ends[1]`, which are tasks by operation."""
    members, collectives = graph.members, np.flatnonzero(chosen)
    root = np.maximum(groups.root - groups.first, 0)[collectives]
    pattern, examples = group_ids(groups.cost_class[collectives], root)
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
    gates, opens = draft.tasks(len(first_row)), starts_run(everyone[first_row])
    draft.after_end(ends[0][members.post[member]], gates[opens])
    draft.after_end(gates[~opens] - 1, gates[~opens])
    send_gate, receive_gate, last = np.split(gates[gate_of], [len(step), 2 * len(step)])
    draft.after_end(last, lookup(ends[1], members.done[member]))
    return Exchange(members.post[sender], members.post[receiver], size, send_gate, receive_gate)


def _lay_as_messages(layout: Layout, groups: Groups, chosen: Array) -> None:
    draft, wires = layout.draft, layout.wires
    if wires is None or not chosen.any():
        return
    ends = np.stack([layout.work, layout.call])
    exchange = lay_steps(draft, layout.graph, layout.machine, groups, chosen, ends)
    source, dest = (layout.graph.op_rank[op] for op in (exchange.sender, exchange.receiver))
    route = wires.lay(None, source, dest, exchange.size, Legs())
    draft.after_end(exchange.send_gate, route.head)
    rendezvous = exchange.size > wires.target.eager_limit(source, dest)
    draft.after_end(exchange.receive_gate[rendezvous], route.head[rendezvous])
    draft.after_end(route.out, exchange.send_gate + 1)
    arrival = wires.follow(None, route, slice(None), 0.0, receiving=True)
    draft.after_end(arrival, exchange.receive_gate + 1)
