"""The spells in which a thread or a stream waited, and what each of them waited for.

A *moment* is the start or the end of an activity, or the beginning of a wait. Each becomes an
operation. Whatever time lies in no wait is work.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from simspt.graph.columns import Table, column
from simspt.support.arrays import NONE, Array, Column


class Certainty(IntEnum):
    SURE = 0
    LIKELY = 1  # The bounds allow that there is no such dependency.
    POSSIBLE = 2  # Only the bounds allow that there is.


@dataclass(frozen=True, eq=False)
class WaitSpells(Table):
    """A wait lies between the moment `before` and the one that comes before that on its lane."""

    before: Array = column(np.int64)
    start: Array = column(np.float64)
    end: Array = column(np.float64)
    call: Array = column(np.int32, NONE)  # A row of `WaitList.calls`. Without one, it has no site.


@dataclass(frozen=True, eq=False)
class WaitCauses(Table):
    """A wait ends no sooner than `lag` after the moment `source`."""

    wait: Array = column(np.int64)
    source: Array = column(np.int64)
    certainty: Array = column(Certainty, Certainty.SURE)
    lag: Array = column(np.float64, 0.0)


def starts(activity: Array) -> Array:
    return 2 * np.asarray(activity, np.int64)


def ends(activity: Array) -> Array:
    return 2 * np.asarray(activity, np.int64) + 1


class WaitList:
    """Each rule adds its own. What a wait lasted beyond its causes is the call's own cost."""

    def __init__(self, activities: int) -> None:
        self.first = self._next = 2 * activities  # The moment of the first wait.
        self.calls: dict[str, int] = {}
        self._spells: list[WaitSpells] = []
        self._causes: list[WaitCauses] = []

    def add(self, before: Array, start: Array, end: Array, call: Array | int = NONE) -> Array:
        """Returns their moments."""
        self._spells.append(WaitSpells(before, start, end, np.asarray(call)))
        self._next += len(before)
        return np.arange(self._next - len(before), self._next)

    def within(self, activity: Array, time: Array, end: Array) -> Array:
        """A moment at each `time`, in activities that call nothing. `end` is by activity."""
        moment, early = ends(activity), time < end[activity]
        moment[early] = self.add(moment[early], time[early], time[early])
        return moment

    def call(self, name: str) -> int:
        return self.calls.setdefault(name, len(self.calls))

    def need(
        self,
        wait: Array,
        source: Array,
        certainty: Array | Certainty = Certainty.SURE,
        lag: Column = 0.0,
    ) -> None:
        self._causes.append(WaitCauses(wait, source, np.asarray(certainty), np.asarray(lag)))

    def spells(self) -> WaitSpells:
        return WaitSpells.concatenate(self._spells)

    def causes(self) -> WaitCauses:
        return WaitCauses.concatenate(self._causes)
