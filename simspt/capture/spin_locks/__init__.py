"""Locks that a program makes of atomic updates become calls that take and release a lock."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simspt.capture.naming import Namer
from simspt.capture.spin_locks.cycles import Cycles, LockBursts, fitted
from simspt.capture.spin_locks.placing import LockUse, Looks, with_holds
from simspt.capture.spin_locks.roles import LockRole, LockRoles, SpinLock
from simspt.capture.trace import Trace
from simspt.graph.calls import LIKELY_SPIN_LOCK, POSSIBLE_SPIN_LOCK, SPIN_LOCK
from simspt.support.arrays import NONE, Array, among, group_ids

_NOTABLE = 0.02  # Of a thread's samples.
_FEWEST_SAMPLES = 5
_MOST_BURSTS = 50_000
_ERRORS, _SLACK = 3, 0.05  # By how much more than was seen one lock may make threads wait.
_MOST_SHORTENED = 0.1


class _SeenLocks(NamedTuple):
    trace: Trace
    looks: Looks
    lock: Array


def add_spin_locks(trace: Trace, namer: Namer) -> Trace:
    """`trace` itself if there are none. A burst gets the holds of its busiest lock only."""
    first = trace.processes[0]
    ranks = 1 if first.rank is None else len(trace.processes)
    if first.cpu_bursts or len(trace.thread_rank) <= ranks or not trace.samples["weight"].any():
        return trace
    roles = LockRoles(trace, namer)
    role, lock = roles.of_samples()
    if not role.any():
        return trace
    samples = trace.samples
    looks = Looks(trace.sample_op, samples["time"], samples["weight"], role, np.arange(len(role)))
    seen = _SeenLocks(trace, looks, lock)
    # The yields of a lock that turns out to be none have to stay calls.
    if uses := _uses(whole := _with_yields(seen, roles, np.unique(lock[role > 0])), roles):
        whole = _with_yields(seen, roles, np.array(list(uses)))
        uses = _uses(whole, roles)
    return with_holds(whole.trace, list(uses.values())) if uses else trace


def _with_yields(seen: _SeenLocks, roles: LockRoles, locks: Array) -> _SeenLocks:
    """A yield in a loop that takes one of `locks` is no call, but time in that loop."""
    trace, calls = seen.trace, seen.trace.calls
    op = np.flatnonzero((np.array(trace.names) == "sched_yield")[calls.name])
    role, lock = roles.at(trace.op_rank[op], calls.caller[op] - 1, np.ones(len(op)))
    is_taking = (role == LockRole.TAKING) & np.isin(lock, locks)
    op, lock = op[is_taking], lock[is_taking]
    if not len(op):
        return seen
    dropped = among(len(calls.kind), op)
    length = (calls.end - calls.start) * dropped
    lengthened = replace(calls, work=calls.work + length, start=calls.start + length)
    trace = replace(trace, calls=lengthened).without(dropped)
    more = op, calls.start[op] + length[op] / 2, length[op], 0 * op + LockRole.TAKING, 0 * op + NONE
    looks = Looks(*map(np.append, seen.looks, more))
    heir = (np.cumsum(~dropped) - ~dropped)[looks.op]
    order = np.lexsort((looks.time, heir))
    return _SeenLocks(trace, looks._replace(op=heir).take(order), np.append(seen.lock, lock)[order])


def _uses(seen: _SeenLocks, roles: LockRoles) -> dict[int, LockUse]:
    calls, looks, found = seen.trace.calls, seen.looks, dict[int, LockUse]()
    kind, _ = group_ids(calls.thread, calls.caller, np.roll(calls.caller, 1))
    busiest = np.bincount(calls.thread[looks.op], looks.weight).max()
    weight, count = (np.bincount(seen.lock + 1, each)[1:] for each in (looks.weight, None))
    is_free = calls.work > 0
    for number in np.argsort(-weight).tolist():
        if weight[number] < _NOTABLE * busiest or count[number] < _FEWEST_SAMPLES:
            continue
        is_own = seen.lock == number
        is_used = np.isin(kind, kind[looks.op[is_own]])
        ops = np.flatnonzero(is_used)
        if not is_free[looks.op[is_own]].all() or len(ops) > _MOST_BURSTS:
            continue
        ops = ops[is_free[ops]]
        own = looks._replace(role=looks.role * is_own).take(np.isin(looks.op, ops))
        if use := _use(seen.trace, roles.locks[number], ops, kind[ops], own):
            found[number], is_free = use, is_free & ~is_used
    return found


def _use(trace: Trace, lock: SpinLock, ops: Array, kind: Array, looks: Looks) -> LockUse | None:
    """None where threads held it together for too long to have had one lock between them."""
    calls, period = trace.calls, float(trace.processes[0].sample_period_ns)
    threads = len(np.unique(calls.thread[ops]))
    if threads < 2:
        return None
    burst, began = np.searchsorted(ops, looks.op), trace.burst_start[ops]
    length = np.minimum(calls.work[ops], np.bincount(burst, looks.weight, len(ops)) + 2 * period)
    place = (looks.time - began[burst]) / np.maximum(calls.start[ops] - began, 1)[burst]
    bursts = LockBursts(kind, began, length, burst, looks.role, looks.weight, place)
    error = threads * looks.weight.sum() / np.sqrt(len(burst)) / 4
    _, taking, holding = np.bincount(looks.role, looks.weight, 3) / looks.weight.sum()
    spun = seen = taking * length.sum()
    if threads <= len(trace.processes[0].cores):  # Only others, or the probe, held a holder up.
        lost = (calls.start[ops] - began - length).sum()
        seen -= min(lost * (taking + holding) * (threads - 1), spun)
    cycles, waiting = fitted(bursts, period, seen, error)
    if waiting > spun + _ERRORS * error + _SLACK * length.sum():
        return None
    notable = _NOTABLE * length.sum()
    if lock.is_turn and not notable < spun < waiting + 2 * error + (spun - seen):
        return None  # Turns are like a lock only while they are what all threads wait for.
    name = _name(lock, is_contended=spun > notable, is_explained=waiting > max(seen / 2, notable))
    unexplained = (seen - waiting) / spun if seen - waiting > notable else 0.0
    cycles = _shortened(cycles, (waiting - spun) / threads)
    return LockUse(name, lock, ops, length, looks, cycles, unexplained)


def _name(lock: SpinLock, *, is_contended: bool, is_explained: bool) -> str:
    """Behind a pointer, each thread may have a lock of its own, or one of many."""
    signs = int(is_contended) + int(is_contended and is_explained) - int(lock.is_computed)
    if lock.is_fixed or signs == 2:
        return SPIN_LOCK
    return LIKELY_SPIN_LOCK if signs == 1 else POSSIBLE_SPIN_LOCK


def _shortened(cycles: Cycles, excess: float) -> Cycles:
    """Holds that do not fit into the run had more than their share of samples."""
    moved = cycles.holding * np.clip(excess / max(cycles.holding.sum(), 1), 0, _MOST_SHORTENED)
    return cycles._replace(holding=cycles.holding - moved, taking=cycles.taking + moved)
