"""The matched messages of a run, and what all rules for transfers share."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from simspt.graph.graph import Graph
from simspt.graph.tables import Receives, SendMode, Sends
from simspt.kernels.serving import serve_in_turn
from simspt.machine.fabric import Fabric
from simspt.machine.machine import Machine, MessageCosts
from simspt.support.arrays import NONE, Array, Column

# A call must outlast the model by this much before another rank is blamed for it.
NOTICEABLE_NS = 2_000.0
CLEARLY_NS = 10_000.0  # And by this much before it may speak for other calls.
SURELY_EAGER = 256  # No library makes a send of so few bytes wait while it has buffers.
_OPEN_MPI_FRAGMENT = 4096
SLOWEST_COPY_NS_PER_BYTE = 1.0  # With page faults, or a reduction.


class Legs(NamedTuple):
    """The measured parts of each transfer, without any queueing."""

    head: Column = 0.0
    out: Column = 0.0
    into: Column = 0.0


@dataclass(frozen=True, eq=False)
class MatchedMessages:
    """The matched messages in the order of their sends, and their measured times."""

    send_row: Array
    receive_row: Array
    sends: Sends
    receives: Receives
    rendezvous: Array
    # MPI moves data only inside calls. These are the calls that a transfer needed, or NONE.
    receiver_call: Array
    sender_call: Array = field(default_factory=lambda: np.zeros(0, np.int32))
    draining_call: Array = field(default_factory=lambda: np.zeros(0, np.int32))
    legs: Legs = field(default_factory=Legs)
    crossing: Column = 0.0  # The legs with their queueing.
    to_receiver: Column = 0.0
    to_sender: Column = 0.0
    to_probe: Column = 0.0

    @property
    def queueing(self) -> float:
        legs = self.legs
        return float(np.sum(self.crossing - legs.head - np.maximum(legs.out, legs.into)))


def needs_receiver(sends: Sends, eager_limit: Column) -> Array:
    large = (sends.size > eager_limit) & (sends.mode == SendMode.STANDARD)
    return np.asarray(large | (sends.mode == SendMode.SYNCHRONOUS))


def uses(graph: Graph, library: str) -> bool:
    return library in str(graph.notes.provenance.get("mpi"))


def awaits_answer(graph: Graph, size: Array) -> Array:
    """Within a node, Open MPI ends all but a tiny eager send only in a call of its receiver."""
    return np.asarray(
        uses(graph, "Open MPI") & (size > SURELY_EAGER) & (size <= _OPEN_MPI_FRAGMENT)
    )


def eager_limits(graph: Graph, machine: Machine, sends: Sends) -> Column:
    if (machine.node or machine).eager_limit == machine.eager_limit:
        return machine.eager_limit
    return Fabric(machine, graph.ranks).eager_limit(graph.op_rank[sends.post], sends.dest)


def matched_messages(graph: Graph, machine: Machine) -> MatchedMessages:
    receive_of = np.full(len(graph.sends) + 1, NONE, np.int32)
    receive_of[graph.receives.send] = np.arange(len(graph.receives))
    send_row = np.flatnonzero(receive_of[:-1] != NONE).astype(np.int32)
    sends = graph.sends if len(send_row) == len(graph.sends) else graph.sends.take(send_row)
    receives = graph.receives.take(receive_of[send_row])
    rendezvous = needs_receiver(sends, eager_limits(graph, machine, sends))
    return MatchedMessages(
        send_row=send_row,
        receive_row=receive_of[send_row],
        sends=sends,
        receives=receives,
        rendezvous=rendezvous,
        receiver_call=receives.post,
    )


def raise_to(ready: Array, op: Array, time: Array) -> None:
    if op.min(initial=0) == NONE:
        rows = np.flatnonzero(op != NONE)
        op, time = op[rows], time[rows]
    np.maximum.at(ready, op.astype(np.intp, copy=False), time)


def measure_legs(
    costs: MessageCosts, ends: tuple[Array, Array], begin: Array, deadline: Array
) -> tuple[Legs, Array]:
    """The model's legs, cut to meet the recorded deadlines, and when each message cleared them."""
    deadline = np.maximum(deadline, begin)
    head = np.minimum(costs.send, deadline - begin)
    left_at, out = serve_in_turn(ends[0], begin + head, costs.wire, deadline)
    came_at, into = serve_in_turn(ends[1], left_at, out, deadline)
    return Legs(head, out, into), np.maximum(left_at + out, came_at + into)
