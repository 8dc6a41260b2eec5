"""What each recorded message took, and what it waited for, as the timestamps show."""

from dataclasses import dataclass, field

import numpy as np

from simspt.arrays import Array, lookup
from simspt.engine.draft import Column
from simspt.engine.lowering.links import Legs, measure_legs
from simspt.graph.graph import Graph
from simspt.graph.tables import NONE, OpKind, Receives, SendMode, Sends
from simspt.machine.fabric import Fabric
from simspt.machine.machine import Machine

# A call must outlast the model by this much before another rank is blamed for it.
NOTICEABLE_NS = 2_000.0
_FEWEST_WITNESSES = 8


@dataclass(frozen=True, eq=False)
class Messages:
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


def eager_limits(graph: Graph, machine: Machine, sends: Sends) -> Column:
    return Fabric(machine, graph.ranks).eager_limit(graph.op_rank[sends.post], sends.dest)


def matched_messages(graph: Graph, machine: Machine) -> Messages:
    receive_of = np.full(len(graph.sends) + 1, NONE, np.int32)
    receive_of[graph.receives.send] = np.arange(len(graph.receives))
    send_row = np.flatnonzero(receive_of[:-1] != NONE).astype(np.int32)
    sends = graph.sends if len(send_row) == len(graph.sends) else graph.sends.take(send_row)
    receives = graph.receives.take(receive_of[send_row])
    rendezvous = needs_receiver(sends, eager_limits(graph, machine, sends))
    return Messages(send_row, receive_of[send_row], sends, receives, rendezvous, receives.post)


def anchor_messages(graph: Graph, machine: Machine, ready: Array) -> Messages:
    """Measure the messages, and raise `ready` to when each call had what it awaited."""
    messages = matched_messages(graph, machine)
    sends, receives, start, end = messages.sends, messages.receives, graph.ops.start, graph.ops.end
    sent, left = start[sends.post], lookup(end, sends.done, np.inf)
    received = lookup(end, receives.done, np.inf)
    fabric, source = Fabric(machine, graph.ranks), graph.op_rank[sends.post]
    costs = fabric.costs(source, sends.dest, sends.size)
    transfer = costs.one_way - costs.receive
    calls = _ProgressCalls(graph)

    rendezvous = messages.rendezvous & (left >= start[receives.post])
    deadline = np.minimum(received, np.where(rendezvous, left, np.inf))
    noticed = calls.first_after(receives.post, sent)
    receiver_call = np.maximum(noticed, receives.post)
    in_time = (noticed != NONE) & (start[receiver_call] <= np.minimum(left, received))
    receiver_call = np.where(in_time, receiver_call, receives.post)

    def raise_ready(times: Array, arrival: Array, release: Array) -> None:
        raise_to(times, receives.done, np.minimum(arrival, received))
        raise_to(times, np.where(rendezvous, sends.done, NONE), np.minimum(release, left))

    # Where the model leaves a call's length unexplained, look for the call that it waited for.
    begin = np.where(rendezvous, np.maximum(sent, start[receiver_call]), sent)
    explained = ready.copy()
    raise_ready(explained, begin + transfer, begin + transfer)
    by_model, awaited = lookup(explained, receives.done, np.inf), start[receives.done]
    moved_late = (begin + transfer <= awaited) & (awaited <= left)
    moved_late &= rendezvous & (received >= by_model + np.maximum(transfer / 2, NOTICEABLE_NS))
    moved_late |= _moved_when_awaited(messages, calls, rendezvous, begin, transfer)
    receiver_call = np.where(moved_late & (receives.done != NONE), receives.done, receiver_call)
    sender_call = calls.first_after(sends.post, begin + costs.send + costs.latency)
    sender_call[~(rendezvous & _between(by_model, start[sender_call], deadline))] = NONE
    unblocked = lookup(explained, sends.done, np.inf) + transfer
    draining_call = np.full(len(sent), NONE)
    for call in (receives.done, noticed):
        drains = ~rendezvous & (call != NONE) & _between(unblocked, start[call], left)
        draining_call[drains] = call[drains]

    begin = np.where(rendezvous, np.maximum(sent, start[receiver_call]), sent)
    begin = np.maximum(begin, lookup(start, sender_call, -np.inf))
    ends = fabric.end_links(source, sends.dest)
    legs, crossed = measure_legs(costs, ends, begin, deadline)
    to_receiver = np.clip(received - crossed, 0, costs.latency)
    to_sender = np.clip(np.where(rendezvous, left, np.inf) - crossed, 0, costs.latency)
    to_probe = np.clip(end[receives.probe] - sent, 0, costs.send + costs.latency)
    raise_ready(ready, crossed + to_receiver, crossed + to_sender)
    raise_to(ready, receives.probe, sent + to_probe)
    raise_to(ready, np.where(draining_call != NONE, sends.done, NONE), start[draining_call])
    return Messages(
        *(messages.send_row, messages.receive_row, sends, receives, rendezvous),
        *(receiver_call, sender_call, draining_call),
        legs,
        *(crossed - begin, to_receiver, to_sender, to_probe),
    )


def _moved_when_awaited(
    messages: Messages, calls: "_ProgressCalls", rendezvous: Array, begin: Array, transfer: Array
) -> Array:
    """Transfers that could have overlapped computation, in a run where hardly any is seen to.

    A long wait for something else hides when they moved, which matters on a slower network.
    """
    ops, done = calls.ops, messages.receives.done
    awaited, lasted = ops.start[done], ops.end[done] - ops.start[done]
    head_start = np.minimum(awaited - begin, transfer)
    computing = awaited - calls.last_end_before(done) > (awaited - begin) / 2
    could_overlap = rendezvous & (done != NONE) & computing & (head_start > NOTICEABLE_NS)
    overlapped = lasted < transfer - head_start / 2
    overlapped |= lookup(ops.end, messages.sends.done, np.inf) < awaited
    if 4 * (could_overlap & overlapped).sum() >= could_overlap.sum() - _FEWEST_WITNESSES:
        return np.zeros(len(done), bool)
    return np.asarray(could_overlap & ~overlapped)


def raise_to(ready: Array, op: Array, time: Array) -> None:
    np.maximum.at(ready, op[op != NONE], time[op != NONE])


def _between(explained: Array, entered: Array, ended: Array) -> Array:
    return np.asarray((explained + NOTICEABLE_NS < entered) & (entered <= ended))


class _ProgressCalls:
    def __init__(self, graph: Graph) -> None:
        ops = self.ops = graph.ops
        self._calls = np.flatnonzero(ops.kind == OpKind.MPI)
        # Complex numbers sort by their real part first, here by thread and then by time.
        self._ends = ops.thread[self._calls] + 1j * ops.end[self._calls]

    def first_after(self, beside: Array, time: Array) -> Array:
        """The first MPI call that ends after `time` on the thread of each operation, or NONE."""
        thread = self.ops.thread[beside]
        place = np.searchsorted(self._ends, thread + 1j * time, side="right")
        call = np.append(self._calls, NONE)[place]
        return np.where(self.ops.thread[call] == thread, call, NONE)

    def last_end_before(self, op: Array) -> Array:
        """When the MPI call before each operation ended, on its thread."""
        call = np.append(self._calls, NONE)[np.searchsorted(self._calls, op) - 1]
        same_thread = (call != NONE) & (self.ops.thread[call] == self.ops.thread[op])
        return np.where(same_thread, self.ops.end[call], -np.inf)
