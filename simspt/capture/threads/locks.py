"""Pairing the calls that take and release locks into holds."""

from typing import NamedTuple

import numpy as np

from simspt.capture.naming import Namer
from simspt.capture.threads.events import Act, Events
from simspt.graph.tables import Holds
from simspt.support.arrays import Array, group_ids

# A lock's site is named after the first of these that its call contains.
_SORTS = ("mutex", "rwlock", "spin", "critical", "atomic", "lock")


class Held(NamedTuple):
    holds: Holds  # In the order in which they were granted.
    origin: Array  # The call that locked. For a hold after a condition's wait, it is earlier.


def read_holds(events: Events, namer: Namer) -> Held:
    """A lock that its thread was never seen to release has no hold."""
    calls = events.calls
    takes, releases = (
        events.doing(Act.TAKE, Act.SHARE, Act.WAIT),
        events.doing(Act.RELEASE, Act.WAIT),
    )
    op = np.concatenate([releases, takes])
    is_take, lock, thread = (
        np.arange(len(op)) >= len(releases),
        events.objects(op),
        calls.thread[op],
    )
    order = np.lexsort((is_take, op, lock))
    op, is_take, lock, thread = op[order], is_take[order], lock[order], thread[order]
    locks_anew = is_take & (events.act[op] != Act.WAIT)
    origin = op[np.maximum.accumulate(np.where(locks_anew, np.arange(len(op)), 0))]
    rows = np.flatnonzero(
        is_take[:-1] & ~is_take[1:] & (np.diff(lock) == 0) & (np.diff(thread) == 0)
    )
    rows = rows[np.argsort(calls.end[op[rows]], kind="stable")]
    holds = Holds(
        lock=group_ids(lock[rows])[0],
        acquire=op[rows],
        release=op[rows + 1],
        site=_sites(events, namer, origin[rows]),
        shared=events.act[op[rows]] == Act.SHARE,
    )
    return Held(holds, origin[rows])


def _sites(events: Events, namer: Namer, ops: Array) -> Array:
    sorts = [next((sort for sort in _SORTS if sort in name), "") for name in events.trace.names]
    calls = events.calls
    return namer.callers("lock", events.rank[ops], calls.caller[ops], sorts, calls.name[ops])
