"""Messages under the LogGOPS model, as LogGOPSim runs it. docs/loggops.md gives the rules."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from simspt.arrays import Array, group_ids
from simspt.engine.draft import Draft, Tariff
from simspt.engine.lowering.matching import lay_mailboxes
from simspt.engine.lowering.message_anchors import needs_receiver
from simspt.engine.network import Role
from simspt.graph.tables import NONE, Receives, Sends
from simspt.machine.costs import message_costs
from simspt.machine.machine import Machine


class Place(NamedTuple):
    """Where some activities run. A NIC is two resources: its way out, and then its way in."""

    rank: Array
    cpu: Array
    nic: Array


class Traffic(NamedTuple):
    """The tasks that start each send and receive, and those that end once they are done."""

    send: Array
    sent: Array
    take: Array
    received: Array
    absorb: Array


def lay_traffic(
    draft: Draft,
    machine: Machine,
    cpu_per_byte: float,
    sending: tuple[Sends, Place, Place],
    receiving: tuple[Receives, Place],
) -> Traffic:
    """Call this before adding calcs: messages take tickets first, then sends, then receives."""
    (sends, sender, absorber), (receives, receiver) = sending, receiving
    size_class, first = group_ids(sends.size)
    size_class, count = size_class.astype(np.int32), len(sends)
    absorbing, posting, flying = _prices(draft, sends.size[first], cpu_per_byte)
    absorb = draft.tasks(count, price=absorbing + size_class)
    send = draft.tasks(count, price=posting + size_class)
    take = draft.tasks(len(receives))
    flight = draft.tasks(count, price=flying + size_class)
    draft.after_start(send, flight)
    draft.after_end(flight, absorb)
    draft.claim(send, Role.USE, sender.cpu, sender.nic)

    rendezvous = needs_receiver(sends, machine.eager_limit)
    matched = np.full(count, NONE, np.int32)
    matched[rendezvous] = draft.tasks(int(rendezvous.sum()))
    draft.after_end(send[rendezvous], matched[rendezvous])
    received = draft.tasks(len(receives))
    draft.after_end(take, received)
    lay_mailboxes(
        draft,
        (sender.rank, sends, absorb, matched),
        (receiver.rank, receives, take, received),
        (absorber.cpu, absorber.nic + 1),
        receiver.cpu,
    )
    draft.finishing(absorb, absorber.rank)
    draft.finishing(send, sender.rank)
    draft.finishing(matched[rendezvous], sender.rank[rendezvous])
    draft.parts["early_tickets"] = True
    return Traffic(send, np.where(rendezvous, matched, send), take, received, absorb)


def wire_time_per_byte(machine: Machine, size: Array) -> Array:
    """G. Rounding undoes its trip through a bandwidth, so that whole numbers stay whole."""
    return np.asarray((message_costs(machine, size).wire / np.maximum(size, 1)).round(12))


def cpu_time_per_byte(machine: Machine, given: float) -> float:
    """O, which machines lack: it is as `--loggops` gave it, except on `ideal`."""
    return 0.0 if machine.name == "ideal" else given


def _prices(draft: Draft, size: Array, cpu_per_byte: float) -> tuple[int, int, int]:
    """The first price of absorbing, of sending and of the flight, each by size."""
    further_bytes = np.maximum(size - 1, 0)

    def on_wire(machine: Machine) -> Array:
        return np.asarray(further_bytes * wire_time_per_byte(machine, size))

    def on_cpu(machine: Machine) -> Array:
        return np.asarray(further_bytes * cpu_time_per_byte(machine, cpu_per_byte))

    def fixed(model: Callable[[Machine], Array]) -> Tariff:
        return lambda machine: (0.0, model(machine))

    nic = fixed(lambda machine: machine.gap_ns + on_wire(machine))
    absorbing = fixed(lambda m: m.receive_overhead_ns + np.maximum(on_cpu(m), on_wire(m)))
    sending = fixed(lambda machine: machine.send_overhead_ns + on_cpu(machine))
    flying = fixed(lambda machine: machine.send_overhead_ns + message_costs(machine, size).latency)
    count = len(size)
    return (
        draft.prices(count, absorbing, second=nic),
        draft.prices(count, sending, second=nic),
        draft.prices(count, flying),
    )
