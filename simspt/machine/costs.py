"""What one message, and one stretch of computation, cost on a machine."""

import math
from typing import NamedTuple

import numpy as np

from simspt.arrays import Array
from simspt.machine.machine import Machine


class MessageCosts(NamedTuple):
    """The parts of a message's one-way time, when nothing else is on the network."""

    send: Array
    latency: Array
    wire: Array  # The only part during which a link is busy.
    receive: Array

    @property
    def one_way(self) -> Array:
        return np.asarray(self.send + self.latency + self.wire + self.receive)


def message_costs(machine: Machine, size: Array) -> MessageCosts:
    first_size, startup, ns_per_byte = np.array(
        [(piece.first_size, piece.startup_ns, piece.ns_per_byte) for piece in machine.pieces]
    ).T
    piece = np.searchsorted(first_size, size, side="right") - 1
    # On a shared medium, the handshake and copying behind `startup` keep others off it too.
    busy = startup[piece] * (machine.links == "shared")
    return MessageCosts(
        send=np.full(np.shape(size), machine.send_overhead_ns),
        latency=machine.latency_ns + startup[piece] - busy,
        wire=size * ns_per_byte[piece] + busy,
        receive=np.full(np.shape(size), machine.receive_overhead_ns),
    )


def work_factor(source: Machine, target: Machine) -> float:
    """How many times as long as on `source` computation takes on `target`."""
    stated = (source.cpu_speed or 1.0) / (target.cpu_speed or source.cpu_speed or 1.0)
    return stated * _kernel_ratio(source, target)


def _kernel_ratio(source: Machine, target: Machine) -> float:
    """Calibrations differ in speed only for other processors, and by more than their noise."""
    if not (source.kernel_ns and target.kernel_ns):
        return 1.0
    same_processor = source.processor and source.processor == target.processor
    noise = 2 * math.hypot(source.kernel_error_ns, target.kernel_error_ns)
    if same_processor or abs(target.kernel_ns - source.kernel_ns) <= noise:
        return 1.0
    return target.kernel_ns / source.kernel_ns
