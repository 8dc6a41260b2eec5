"""The cost of a call's own time: what is left of it once all waiting is taken out."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from simspt.engine.anchor.accesses import RemoteAccesses
from simspt.engine.anchor.collectives import MatchedCollectives
from simspt.engine.anchor.groups import NOBODY
from simspt.engine.anchor.messages import MatchedMessages
from simspt.engine.lower.builder import DagBuilder, retimed
from simspt.engine.lower.links import MpiLayout
from simspt.graph.graph import Graph
from simspt.graph.tables import CollectiveKind, OpKind, Sends
from simspt.kernels.dag import FIXED, FREE
from simspt.machine.fabric import Fabric
from simspt.machine.machine import Machine, MessageCosts
from simspt.support.arrays import NONE, Array, group_ids, lookup

_NOT_MPI = (OpKind.COMPUTE, OpKind.ENTER, OpKind.SYNC, OpKind.BEGIN, OpKind.PAUSE)


def call_classes(
    builder: DagBuilder,
    graph: Graph,
    fabrics: tuple[Fabric, Fabric],
    messages: MatchedMessages,
    collectives: MatchedCollectives,
    accesses: RemoteAccesses,
) -> Array:
    """By operation. `fabrics` are the source's and the target's."""
    ops, measured_on = graph.ops, fabrics[0].machine if graph.timed else None
    # A call that moves no data keeps its time, except on the ideal network.
    local = builder.cost_classes(1, retimed(measured_on, lambda _: np.zeros(1)))
    names_mpi = np.array([(site.call or "MPI").upper().startswith("MPI") for site in graph.sites])
    foreign = (ops.kind == OpKind.UNMODELLED) & ~lookup(names_mpi, ops.site, True).astype(bool)
    cost_class = np.where(np.isin(ops.kind, _NOT_MPI) | foreign, FIXED, local).astype(np.int32)
    if graph.timed:
        cost_class[ops.end == ops.start] = FREE
    else:
        cost_class[:] = FREE
    _class_collectives(builder, graph, measured_on, collectives, cost_class)
    _class_messages(builder, graph, fabrics, messages, accesses, cost_class)
    cost_class[graph.uses_storage] = FIXED
    return cost_class


def lay_posting(layout: MpiLayout, messages: MatchedMessages) -> None:
    """A call that both sends and receives pays for its sends while it waits."""
    graph, builder = layout.graph, layout.builder
    if layout.links is None:
        return
    sending, receiving = _counts(graph, messages)
    both = np.flatnonzero((sending > 0) & (receiving > 0))
    posted = _Handled(graph, layout.fabrics, messages.sends, messages.sends.post)
    call_class, first = group_ids(*(key[both] for key in posted.counts()))
    overheads = posted.total(both[first])
    cost_class = builder.cost_classes(
        len(first), retimed(layout.measured_on, lambda m: overheads(m).send)
    )
    tasks = builder.tasks(len(both), 0.0, cost_class + call_class)
    builder.after_end(layout.work[both], tasks)
    builder.after_end(tasks, layout.call[both])


def _counts(graph: Graph, messages: MatchedMessages) -> tuple[Array, Array]:
    """How many sends each operation posts, and how many receives it completes."""
    sending = np.bincount(messages.sends.post, minlength=len(graph.ops))
    return sending, np.bincount(messages.receives.done + 1, minlength=len(graph.ops) + 1)[1:]


class _Handled:
    """The messages that each operation handles in one way, such as by posting their sends."""

    def __init__(self, graph: Graph, fabrics: Sequence[Fabric], sends: Sends, op: Array) -> None:
        self._graph, self._fabrics, self._sends, self._op = graph, fabrics, sends, op

    def counts(self) -> Iterator[Array]:
        """By operation: how many, and how many of them stay inside a node of each machine."""
        graph, sends = self._graph, self._sends
        ends = graph.op_rank[sends.post], sends.dest
        yield np.bincount(self._op + 1, minlength=len(graph.ops) + 1)[1:]
        for local in (fabric.is_local(*ends) for fabric in self._fabrics if not fabric.is_flat):
            yield np.bincount(self._op[local] + 1, minlength=len(graph.ops) + 1)[1:]

    def total(self, ops: Array, add: np.ufunc = np.add) -> Callable[[Machine], MessageCosts]:
        """The costs of the messages of each of `ops`, added up."""
        place = np.full(len(self._graph.ops) + 1, NONE, np.int32)
        place[ops] = np.arange(len(ops))
        rows = np.flatnonzero(place[self._op] != NONE)
        place, sends, ranks = place[self._op[rows]], self._sends.take(rows), self._graph.ranks
        source = self._graph.op_rank[sends.post]

        def model(machine: Machine) -> MessageCosts:
            total = np.zeros((4, len(ops)))
            costs = Fabric(machine, ranks).costs(source, sends.dest, sends.size)
            for part, cost in zip(total, costs, strict=True):
                add.at(part, place, cost)
            return MessageCosts(*total)

        return model


def _class_messages(
    builder: DagBuilder,
    graph: Graph,
    fabrics: Sequence[Fabric],
    messages: MatchedMessages,
    accesses: RemoteAccesses,
    cost_class: Array,
) -> None:
    """One-sided calls pay their overheads on the way, so their own times only ever shrink."""
    sends, receives = messages.sends, messages.receives
    roles = [sends.post, receives.done, sends.done, receives.post, receives.probe]
    if len(accesses.post):
        nobody = np.full(len(accesses.post), NONE)
        more = nobody, nobody, accesses.done, accesses.exposed, accesses.post
        roles = [np.append(*pair) for pair in zip(roles, more, strict=True)]
        one_sided = Sends(accesses.post, accesses.done, accesses.target, accesses.size)
        sends = Sends.concatenate([sends, one_sided])
    handled = [_Handled(graph, fabrics, sends, op) for op in roles]
    posted, taken, *_ = handled
    largest = np.full(len(graph.ops) + 1, NONE)
    for op in roles:
        np.maximum.at(largest, op, sends.size)
    moving = np.flatnonzero(largest[:-1] != NONE)
    told_apart = handled[:2] if all(fabric.is_flat for fabric in fabrics) else handled
    keys = (key[moving] for role in told_apart for key in role.counts())
    call_class, first = group_ids(largest[moving], *keys)
    examples = moving[first]
    only_sends = _counts(graph, messages)[1][examples] == 0  # See lay_posting.
    sending, receiving = posted.total(examples), taken.total(examples)
    longest = [role.total(examples, np.maximum) for role in handled]
    cost_model = retimed(
        fabrics[0].machine if graph.timed else None,
        lambda machine: only_sends * sending(machine).send + receiving(machine).receive,
        shrinks_with=lambda machine: np.max([model(machine) for model in longest], axis=0),
    )
    cost_class[moving] = builder.cost_classes(len(first), cost_model) + call_class


def _class_collectives(
    builder: DagBuilder,
    graph: Graph,
    measured_on: Machine | None,
    collectives: MatchedCollectives,
    cost_class: Array,
) -> None:
    """A member that waits pays through its transfer; one that does not still sends."""
    groups, members = collectives.groups, graph.members
    moving = (members.kind != CollectiveKind.THREAD_BARRIER) & (members.post == members.done)
    moving &= (groups.count > 1)[members.collective] & (graph.ops.kind[members.post] == OpKind.MPI)
    only_sends = np.repeat([0.0, 1.0], groups.classes)
    cost_model = retimed(
        measured_on,
        lambda machine: only_sends * machine.send_overhead_ns,
        shrinks_with=lambda machine: np.tile(groups.time(machine), 2),
    )
    call_class = groups.group_class[members.collective] + groups.classes * (
        collectives.awaits == NOBODY
    )
    cost_class[members.done[moving]] = (
        builder.cost_classes(2 * groups.classes, cost_model) + call_class[moving]
    )
