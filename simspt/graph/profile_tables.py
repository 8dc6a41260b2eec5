"""The tables of what computation did. The rules of graph/tables.py hold here too."""

from dataclasses import dataclass

import numpy as np

from simspt.graph.columns import Table, Tier, column
from simspt.support.arrays import NONE, Array


@dataclass(frozen=True, eq=False)
class Samples(Table):
    """How often the function `site` was found running in the computation of `op`."""

    op: Array = column(np.int32, refers_to="ops")
    site: Array = column(np.int32, refers_to="sites")
    count: Array = column(np.int32, 1)
    path: Array = column(np.int32, NONE, "paths", tier=Tier.ADVISORY)  # Its innermost frame.
    in_system: Array = column(np.bool_, False, tier=Tier.ADVISORY)
    # How far through the computation they were taken on average, from 0 to 1.
    place: Array = column(np.float32, np.nan, tier=Tier.ADVISORY)
    # How many were really taken, where some stand for several periods. 0 means `count`.
    taken: Array = column(np.int32, 0, tier=Tier.ADVISORY)

    @property
    def independent(self) -> Array:
        return np.where(self.taken > 0, np.minimum(self.taken, self.count), self.count)


@dataclass(frozen=True, eq=False)
class CpuTimes(Table):
    """How the thread spent the computation of `op`, or else its call."""

    tier = Tier.ESSENTIAL
    op: Array = column(np.int32, refers_to="ops")
    in_call: Array = column(np.bool_, False)
    running: Array = column(np.float64, 0.0)
    system: Array = column(np.float64, 0.0)  # The part of `running` that was in the kernel.
    runnable: Array = column(np.float64, 0.0)  # Waiting for a core.
    blocked: Array = column(np.float64, 0.0)
    sampling: Array = column(np.float64, 0.0)  # The part of a call's `running` that a sample took.
    # A call may have a row for each such spell: how long before its end that was.
    before_end: Array = column(np.float64, 0.0)


@dataclass(frozen=True, eq=False)
class Counters(Table):
    """What the computation of `op` did. NaN where it was not counted."""

    tier = Tier.ADVISORY
    op: Array = column(np.int32, refers_to="ops")
    instructions: Array = column(np.float64, np.nan, tier=tier)
    cycles: Array = column(np.float64, np.nan, tier=tier)
    page_faults: Array = column(np.float64, np.nan, tier=tier)
    memory_bytes: Array = column(np.float64, np.nan, tier=tier)
    flops: Array = column(np.float64, np.nan, tier=tier)
    # A further row, for some stretches of the computation that lay in this one function.
    site: Array = column(np.int32, NONE, "sites", tier=tier)


@dataclass(frozen=True, eq=False)
class CallPaths(Table):
    """The tree of frames, each a line in the function `site`. Callers come before callees."""

    tier = Tier.ADVISORY
    site: Array = column(np.int32, refers_to="sites")
    parent: Array = column(np.int32, NONE, "paths")
    line: Array = column(np.int32, NONE)
    address: Array = column(np.int64, NONE)  # In the ELF file of the site's module.
    is_loop: Array = column(np.bool_, False)  # No frame, but the loop whose head is on `line`.
