"""Sorting and finding moments by thread and time."""

import numpy as np

from simspt.graph.tables import NONE
from simspt.kernels.paraver import bisect_moments
from simspt.support.arrays import Array, offsets


def in_order(thread: Array, time: Array) -> Array:
    """A stable sort by thread and then time, which is quick as traces come sorted by time."""
    by_time = np.argsort(time, kind="stable")
    narrow = thread.astype(np.min_scalar_type(int(thread.max(initial=0))))
    return by_time[np.argsort(narrow[by_time], kind="stable")]


class Clock:
    """Finds moments among others that are sorted by thread and then by time."""

    def __init__(self, thread: Array, time: Array) -> None:
        self._bounds = offsets(thread, int(thread.max(initial=0)) + 1)
        self._time = time.astype(float)

    def last_until(self, thread: Array, time: Array) -> Array:
        """The thread's last moment at or before each time, or NONE."""
        return self._search(thread, time, after=False)

    def first_from(self, thread: Array, time: Array) -> Array:
        return self._search(thread, time, after=True)

    def _search(self, thread: Array, time: Array, after: bool) -> Array:
        found, hint = np.full(len(thread), NONE), self._bounds.copy()
        bisect_moments(
            self._bounds, self._time, hint, thread.astype(int), time.astype(float), after, found
        )
        return found
