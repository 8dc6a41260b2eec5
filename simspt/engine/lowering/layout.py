"""What the parts of the lowering of an ordered run share."""

from dataclasses import dataclass

from simspt.arrays import Array
from simspt.engine.draft import Draft
from simspt.engine.lowering.links import Wires
from simspt.graph.graph import Graph
from simspt.machine.fabric import Fabric
from simspt.machine.machine import Machine


@dataclass(frozen=True)
class Layout:
    graph: Graph
    source: Machine
    machine: Machine  # Only its structure counts; its figures come in through the prices.
    free_order: bool
    draft: Draft
    work: Array
    call: Array
    wires: Wires | None  # None: the network is the recorded one, and transfers keep their times.

    @property
    def measured_on(self) -> Machine | None:
        return self.source if self.graph.timed else None

    @property
    def fabrics(self) -> tuple[Fabric, ...]:
        return self.wires.fabrics if self.wires else (Fabric(self.source, self.graph.ranks),)
