"""Cost classes for the calls on hot locks, whose costs follow what a scenario does to the work."""

from collections.abc import Sequence

import numpy as np

from simspt.engine.anchor.handovers import HotLock
from simspt.engine.lower.builder import DagBuilder, Handovers
from simspt.support.arrays import Array


def lay_handovers(
    builder: DagBuilder, locks: Sequence[HotLock], cost_class: Array
) -> tuple[Handovers, ...]:
    """Changes `cost_class`, which goes by operation."""
    laid = []
    for lock in locks:
        visits, kind = np.unique(lock.visits, return_inverse=True)
        first = builder.cost_classes(2 * len(visits), lambda _: (1, 0))
        classes = first + np.arange(2 * len(visits)).reshape(2, -1)
        cost_class[lock.calls] = classes[:, kind]
        laid.append(Handovers(lock, classes, visits))
    return tuple(laid)
