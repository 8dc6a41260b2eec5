"""What each member of a collective waited for, and what its transfer took."""

from dataclasses import dataclass

import numpy as np

from simspt.engine.anchor.messages import NOTICEABLE_NS, raise_to
from simspt.engine.anchor.readings import Judge
from simspt.graph.calls import FROM_ROOT, TO_ROOT
from simspt.graph.graph import Graph
from simspt.graph.tables import CollectiveKind
from simspt.machine.fabric import Fabric, collective_time, message_count
from simspt.machine.machine import Machine
from simspt.support.arrays import NONE, Array, Column, group_ids, lookup, starts_run

# Whom a member waits for.
NOBODY, EVERYONE, ROOT, LOWER_RANKS = range(4)


class CollectiveGroups:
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
        self.group_class, self._examples = group_ids(self.kind, self._team, self.size)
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
        calls = np.bincount(self.group_class[chosen], minlength=self.classes)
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
        awaits[rooted & np.isin(members.kind, FROM_ROOT)] = ROOT
        awaits[(awaits == ROOT) & members.is_root] = NOBODY
        awaits[rooted & np.isin(members.kind, TO_ROOT) & ~members.is_root] = NOBODY
        awaits[members.kind == CollectiveKind.SCAN] = LOWER_RANKS
        awaits[(members.done == NONE) | (self.count == 1)[members.collective]] = NOBODY
        return awaits


@dataclass(frozen=True, eq=False)
class MatchedCollectives:
    groups: CollectiveGroups
    awaits: Array
    transfer: Column = 0.0
    # A further member that the recording shows each to have waited for, or NONE.
    held_by: Array | None = None


def anchor_collectives(
    graph: Graph, machine: Machine, ready: Array, judge: Judge
) -> MatchedCollectives:
    """Measure the collectives, and raise `ready` to when each member had what it awaited."""
    groups = CollectiveGroups(graph, by_ranks=not Fabric(machine, graph.ranks).is_flat)
    members, number = graph.members, graph.members.collective
    entered, left = graph.ops.start[members.post], lookup(graph.ops.end, members.done, np.inf)
    last_entry = _last_awaited_entry(groups, entered)
    # A member that left before its partners came, as with empty blocks, did not need them.
    awaits = np.where(left < last_entry, NOBODY, groups.awaited())
    model = groups.time(machine)[groups.group_class][number]
    begin = np.where(awaits == NOBODY, entered, last_entry)
    held_by = _latecomer_that_held(graph, entered, left, begin + model)
    begin = np.where(held_by != NONE, entered[held_by], begin)
    waits = (awaits != NOBODY) | (held_by != NONE)
    transfer = np.clip(left - begin, 0, model) * waits
    raise_to(ready, np.where(waits, members.done, NONE), begin + transfer)
    return MatchedCollectives(groups, awaits, transfer, held_by)


def _last_awaited_entry(groups: CollectiveGroups, entered: Array) -> Array:
    """By the meaning of the call."""
    number = groups.members.collective
    lower_ranks = np.maximum.accumulate(number + 1j * entered).imag  # By collective, then by time.
    choices = entered, groups.largest(entered)[number], entered[groups.root[number]], lower_ranks
    return np.asarray(np.choose(groups.awaited(), choices))


def _latecomer_that_held(graph: Graph, entered: Array, left: Array, modelled_end: Array) -> Array:
    """A call that outlasted the model until a further member entered was waiting for that one."""
    members, number = graph.members, graph.members.collective
    keyed = number + 1j * entered
    by_entry = np.argsort(keyed, kind="stable")
    until = np.minimum(left, entered.max(initial=0))  # A complex infinity would not sort.
    latest = by_entry[np.searchsorted(keyed[by_entry], number + 1j * until, side="right") - 1]
    explained = np.maximum(modelled_end, graph.ops.start[members.done]) + NOTICEABLE_NS
    return np.where((entered[latest] > explained) & (members.done != NONE), latest, NONE)
