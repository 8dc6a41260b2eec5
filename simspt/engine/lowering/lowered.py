"""A network, and the way back from its tasks to the graph."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from simspt.arrays import Array
from simspt.engine.draft import Tariff
from simspt.engine.network import Network
from simspt.machine.machine import Machine


def _no_rows() -> Array:
    return np.zeros(0, np.int32)


@dataclass(frozen=True, eq=False)
class Lowered:
    network: Network
    tariffs: list[tuple[int, Tariff]]
    # By operation, each NONE where it has no such task. Work is priced later, by its sites.
    work: Array
    entry: Array  # The task from whose end the call waits.
    call: Array  # The task that starts when the waiting is over.
    arrival: Array = field(default_factory=_no_rows)  # By send: the task that ends on arrival.
    offered: Array = field(default_factory=_no_rows)  # By offer: its send, or NONE.
    taking: Array = field(default_factory=_no_rows)  # By take: its receive, or NONE.

    def network_prices(self, machine: Machine) -> tuple[Array, Array]:
        """The scale and offset of every price but those of work."""
        scale, offset = np.empty((2, len(self.network.second_price)))
        first = 0
        for count, tariff in self.tariffs:
            scale[first : first + count], offset[first : first + count] = tariff(machine)
            first += count
        return scale, offset


class Setting(NamedTuple):
    """What, beside the graph, a network's structure can depend on."""

    machine: Machine
    free_order: bool
    delayed_sites: frozenset[int] = frozenset()


class Lowering(Protocol):
    def shape(self, setting: Setting) -> Hashable:
        """Settings of one shape share a network, and differ only in its prices."""

    def lower(self, setting: Setting) -> Lowered: ...
