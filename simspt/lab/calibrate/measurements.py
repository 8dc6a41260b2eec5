"""What a benchmark measured between two ranks, and the network that follows from it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from simspt.machine.fit import fit_network, with_overheads
from simspt.machine.machine import Machine
from simspt.support.arrays import Array

BySize = defaultdict[int, list[float]]
_MOST_SIZES = 200
_DISTURBED = 10  # Times the quickest repeat.
_BANDWIDTH_BOUND = 64 * 1024


@dataclass
class Measurements:
    """Nanoseconds, with one value for each repeat."""

    one_way: BySize = field(default_factory=lambda: defaultdict(list))
    two_way: BySize = field(default_factory=lambda: defaultdict(list))
    send_overhead: list[float] = field(default_factory=list)
    receive_overhead: list[float] = field(default_factory=list)
    gap: list[float] = field(default_factory=list)
    eager_limit: float | None = None
    source: str = ""
    warnings: list[str] = field(default_factory=list)

    def curve(self) -> tuple[Array, Array]:
        """The sizes, rising, and their median one-way times."""
        sizes = sorted(self.one_way)
        return np.array(sizes), np.array([undisturbed(self.one_way[size]) for size in sizes])

    def noise(self) -> Array:
        """The relative standard error of each time in the curve."""
        return np.array([relative_error(times) for _, times in sorted(self.one_way.items())])

    def two_way_slowdown(self) -> float | None:
        """How much longer large messages take when one comes the other way as well."""
        sizes = [size for size in self.two_way if size >= _BANDWIDTH_BOUND]
        ratios = [
            undisturbed(self.two_way[size]) / undisturbed(self.one_way[size]) for size in sizes
        ]
        return typical(ratios) if ratios else None

    def network(self) -> Machine:
        size, time = self.curve()
        # The fit tries every pair of sizes as a piece's ends.
        rows = np.unique(np.linspace(0, len(size) - 1, _MOST_SIZES).round().astype(int))
        machine = fit_network(size[rows], time[rows], noise=self.noise()[rows])
        overheads = typical(self.send_overhead), typical(self.receive_overhead)
        machine = with_overheads(machine, *overheads, most=0.9).changed(
            gap_ns=undisturbed(self.gap)
        )
        if (self.two_way_slowdown() or 1.0) > 1.5:
            machine = machine.changed(links="shared")
        if self.eager_limit is not None:
            machine = machine.changed(eager_limit=self.eager_limit, unstated=frozenset())
        return machine


def typical(values: Sequence[float]) -> float:
    return max(float(np.median(values)), 0.0) if values else 0.0


def undisturbed(times: Sequence[float]) -> float:
    """The median, without repeats so slow that they must have waited for a core."""
    quickest = min((time for time in times if time > 0), default=0.0)
    return typical([time for time in times if time <= _DISTURBED * quickest])


def relative_error(values: Sequence[float]) -> float:
    """The standard error of the median as a share of it, unmoved by one interrupted repeat."""
    middle = typical(values)
    deviation = 1.4826 * float(np.median(np.abs(np.subtract(values, middle))))
    return 1.2533 * deviation / math.sqrt(len(values)) / middle if middle else 0.0
