"""Sorting and finding moments by thread and time."""

import numpy as np

from simspt.arrays import Array, offsets
from simspt.graph.tables import NONE
from simspt.kernels.jit import hot_kernel, step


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
        _bisect(
            self._bounds, self._time, hint, thread.astype(int), time.astype(float), after, found
        )
        return found


@step
def _precedes(moment: float, time: float, strictly: bool) -> bool:
    return moment < time or (moment == time and not strictly)


@hot_kernel
def _bisect(
    bounds: Array,
    moments: Array,
    hint: Array,
    thread: Array,
    time: Array,
    after: bool,
    found: Array,
) -> None:
    """Most answers lie just past the thread's previous one, which `hint` keeps."""
    for query in range(len(thread)):
        own, now = thread[query], time[query]
        if own + 1 >= len(bounds):
            continue
        low, high, near = bounds[own], bounds[own + 1], hint[own]
        if near > low and _precedes(moments[near - 1], now, after):
            low = near
        if near + 4 < high and not _precedes(moments[near + 4], now, after):
            high = near + 4
        while low < high:
            middle = (low + high) // 2
            if _precedes(moments[middle], now, after):
                low = middle + 1
            else:
                high = middle
        hint[own], answer = low, low - (not after)
        if bounds[own] <= answer < bounds[own + 1]:
            found[query] = answer
