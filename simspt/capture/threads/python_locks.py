"""Python's locks, which serve both as mutexes and as signals from one thread to another."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from simspt.capture.threads.events import PYTHON_LOCK, Act, ThreadEvents
from simspt.capture.threads.gil import returned_at
from simspt.graph.draft import Pairs
from simspt.graph.sites import Site
from simspt.graph.tables import Ops
from simspt.support.arrays import NONE, Array, lookup

_BRIEF_NS = 200_000


def settle_python_locks(events: ThreadEvents, ops: Ops, sites: Sequence[Site]) -> Pairs:
    """A lock that its taker releases becomes a mutex's hold. Returns the others' signals."""
    calls, op = events.calls, events.doing(Act.DRAW, Act.GIVE)
    op = op[events.extra(op) == PYTHON_LOCK]
    if not len(op):
        return op, op
    takes, lock = events.act[op] == Act.DRAW, events.objects(op)
    order = np.lexsort((np.where(takes, returned_at(events.trace, op), calls.start[op]), lock))
    op, takes, follows = op[order], takes[order], np.diff(lock[order]) == 0
    thread, start = calls.thread[op], calls.start[op]
    is_method = np.array([name.startswith("lock.") for name in events.trace.names])[calls.name[op]]

    is_hold = follows & takes[:-1] & ~takes[1:] & (np.diff(thread) == 0)
    is_hold &= is_method[:-1] == is_method[1:]
    in_hold = _either_end(is_hold)
    passes = follows & ~takes[:-1] & takes[1:]
    waited = passes & (start[1:] < start[:-1])
    # The library's own bookkeeping would only add races that cannot matter.
    is_aside = lookup(np.array([*map(_is_in_library, sites)], bool), ops.site[op], False)
    is_aside = (is_aside | ~is_method)[:-1] & is_hold & (np.diff(start) < _BRIEF_NS)
    is_aside &= ~_either_end(waited)[:-1] & ~_either_end(waited)[1:]
    counts = in_hold & ~_either_end(is_aside)
    events.change(op, np.select([~counts, takes], [0, Act.TAKE], Act.RELEASE))

    # The interpreter releases a lock that it frees, and that for which a thread is joined.
    last_method = np.full(len(events.trace.thread_rank), NONE)
    np.maximum.at(last_method, thread[is_method], op[is_method])
    is_freed = ~is_method[:-1] & is_method[1:] & (op < last_method[thread])[:-1]
    signals = passes & ~is_freed & (~in_hold[:-1] | (~in_hold[1:] & waited))
    return op[:-1][signals], op[1:][signals]


def _either_end(pairs: Array) -> Array:
    """By row, from a truth for each pair of neighbours."""
    return np.asarray(np.append(pairs, False) | np.append(False, pairs))


def _is_in_library(site: Site) -> bool:
    return Path(site.file or "").match("concurrent/futures/*.py") or site.module == "threading.py"
