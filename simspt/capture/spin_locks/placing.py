"""Putting the holds of hand-made locks into a trace, and its samples into or between them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simspt.capture.spin_locks.cycles import Cycles
from simspt.capture.spin_locks.roles import LockRole, SpinLock
from simspt.capture.splitting import BurstClock, UnseenCalls
from simspt.capture.threads.events import ACT_SHIFT, SHARED_OBJECT, Act
from simspt.capture.trace import Trace, is_timed
from simspt.graph.calls import SPIN_UNLOCK
from simspt.graph.tables import OpKind
from simspt.support.arrays import NONE, Array, offsets, starts_run


class Looks(NamedTuple):
    """Samples and yields, in order."""

    op: Array
    time: Array
    weight: Array
    role: Array
    sample: Array  # NONE for a yield.

    def take(self, rows: Array) -> "Looks":
        return Looks(*(column[rows] for column in self))


class LockUse(NamedTuple):
    name: str
    lock: SpinLock
    ops: Array  # By burst, as is `length`.
    length: Array
    looks: Looks
    cycles: Cycles
    unexplained: float  # The share of the waiting that the holds do not account for.


def with_holds(trace: Trace, uses: list[LockUse]) -> Trace:
    names = list(dict.fromkeys([*trace.names, "spin", SPIN_UNLOCK, *(use.name for use in uses)]))
    parts = [_calls_of(trace, use, number, names) for number, use in enumerate(uses, 1)]
    columns = [*map(np.concatenate, zip(*parts, strict=True))]
    order = np.argsort(columns[0], kind="stable")
    *new, objects, roles = (column[order] for column in columns)
    trace, moved, added = BurstClock(replace(trace, names=names)).split(UnseenCalls(*new))
    trace.calls.object[added] = objects
    role, origin = np.zeros(len(trace.calls.kind), int), np.zeros(len(trace.calls.kind), int)
    role[added], origin[moved], origin[added] = roles, np.arange(len(moved)), new[0]
    looks = Looks(*map(np.concatenate, zip(*(use.looks for use in uses), strict=True)))
    return _with_samples_by_role(trace, looks.take(looks.sample != NONE), origin, role)


def _calls_of(trace: Trace, use: LockUse, number: int, names: list[str]) -> tuple[Array, ...]:
    """The columns of UnseenCalls, their objects, and the role of the work before each.

    Waiting that is unexplained follows each release, as a spin that nobody is known to end.
    """
    cycles, lock = use.cycles, use.lock
    apart = cycles.taking * use.unexplained
    steps = np.column_stack([cycles.outside, cycles.taking - apart, cycles.holding, apart])
    burst = cycles.burst.repeat(4)
    asked, taken, released, spun = _times(trace, use, burst, steps.ravel()).reshape(-1, 4).T
    word = number << 2 | SHARED_OBJECT
    calls = [
        (use.name, lock.taken_at, asked, taken, word | Act.TAKE << ACT_SHIFT, LockRole.OUTSIDE),
        (
            SPIN_UNLOCK,
            lock.released_at,
            released,
            released,
            word | Act.RELEASE << ACT_SHIFT,
            LockRole.HOLDING,
        ),
        ("spin", lock.taken_at, released, spun, 0, LockRole.TAKING),
    ][: 2 + bool(use.unexplained)]
    op = use.ops[cycles.burst]
    rows = [(op, OpKind.SYNC, names.index(name), at + 1, *rest) for name, at, *rest in calls]
    return tuple(
        np.column_stack([np.broadcast_to(each, len(op)) for each in column]).ravel()
        for column in zip(*rows, strict=True)
    )


def _times(trace: Trace, use: LockUse, burst: Array, steps: Array) -> Array:
    """When each step ended. Samples tell the time on a core from that off it."""
    looks, count = use.looks, len(use.ops)
    began, ended = trace.burst_start[use.ops], trace.calls.start[use.ops]
    own = np.searchsorted(use.ops, looks.op)
    total = np.bincount(own, looks.weight, count)
    seen = (_running(own, looks.weight) - looks.weight / 2) / total[own].clip(1)
    is_timely = np.bincount(own)[own] > 2  # A sample or two say nothing of the pace.
    lasted = np.zeros(len(own))
    lasted[looks.sample != NONE] = is_timed(trace.samples[looks.sample[looks.sample != NONE]])
    time = (looks.time - lasted * looks.weight / 2 - began[own]) / (ended - began)[own].clip(1)
    # All bursts are laid end to end, each with a length of 1.
    worked, passed = (
        np.sort(np.append(np.arange(count + 1), (own + each.clip(0, 1))[is_timely]))
        for each in (seen, time)
    )
    done = (_running(burst, steps) / use.length[burst].clip(1)).clip(0, 1)
    share = np.interp(burst + done, worked, passed) - burst
    return np.asarray(np.rint(began[burst] + share * (ended - began)[burst]))


def _running(group: Array, values: Array) -> Array:
    """Sums within each of the sorted groups."""
    total, opens = np.cumsum(values), starts_run(group)
    return np.asarray(total - (total - values)[opens][np.cumsum(opens) - 1])


def _with_samples_by_role(trace: Trace, looks: Looks, origin: Array, role: Array) -> Trace:
    """Those of each role are spread over the parts of their burst that have it. Spins get none."""
    calls, samples = trace.calls, trace.samples.copy()
    op, at, kept = trace.sample_op.copy(), trace.sample_at.copy(), np.ones(len(samples), bool)
    kept[looks.sample] = False
    looks = looks.take(np.argsort(looks.op, kind="stable"))
    for each in (LockRole.OUTSIDE, LockRole.HOLDING):
        parts = np.flatnonzero((role == each) & (calls.work > 0))
        bounds = offsets(origin[parts], origin[-1] + 1)
        own = looks.take((looks.role == each) & (np.diff(bounds)[looks.op] > 0))
        worked = np.append(0, np.cumsum(calls.work[parts]))
        share = _running(own.op, own.weight) - own.weight / 2
        share /= np.bincount(own.op, own.weight)[own.op].clip(1)
        first, end = bounds[own.op], bounds[own.op + 1]
        reached = worked[first] + share * (worked[end] - worked[first])
        row = np.clip(np.searchsorted(worked, reached) - 1, first, end - 1)
        op[own.sample], at[own.sample], kept[own.sample] = parts[row], reached - worked[row], True
        samples["time"][own.sample] = trace.burst_start[parts[row]] + at[own.sample]
    order = np.lexsort((np.where(np.isin(np.arange(len(op)), looks.sample), at, 0), op))
    return replace(trace, samples=samples, sample_op=op, sample_at=at).with_samples(
        order[kept[order]]
    )
