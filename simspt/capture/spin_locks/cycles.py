"""Samples say how long a lock was held and awaited, but seldom when. These holds fit them.

A thread goes round in cycles: it works, takes the lock, and works under it. They are made as
uneven as they have to be for threads to wait as long as they were seen to.
"""

from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from typing import NamedTuple

import numpy as np

from simspt.capture.spin_locks.roles import LockRole
from simspt.support.arrays import Array, offsets, starts_run

_ENOUGH_SAMPLES = 64  # In a burst. With fewer, like bursts are taken together.
_MOST_CYCLES, _MOST_IN_A_BURST = 6000, 24  # Of those that samples do not show.
_LONG_HOLD = 2.5  # In samples.
_BY_CHANCE = 0.6  # Of the runs that samples in no order would form.
_GAP_CYCLES, _GAP_SAMPLES = 10, 12  # So long outside, a thread is in another phase.
_MOSTLY = 0.75
_UNEVENNESS = np.linspace(0, 2, 9)  # Powers of the lengths that samples or chance gave.


class LockBursts(NamedTuple):
    """Those in which a lock is used, and their samples in order."""

    kind: Array
    began: Array
    length: Array  # On a core.
    burst: Array
    role: Array
    weight: Array
    place: Array  # From 0 to 1.


class Cycles(NamedTuple):
    """In order. What is left of a burst comes after its last."""

    burst: Array
    phase: Array  # Within one, time may be moved between cycles.
    outside: Array
    taking: Array
    holding: Array


class FittedCycles(NamedTuple):
    cycles: Cycles
    waiting: float  # What they explain.


def fitted(bursts: LockBursts, period: float, seen: float, error: float) -> FittedCycles:
    """`seen` is the time that threads waited, and `error` that of its samples."""
    is_shown = _shows_holds(bursts)
    parts = list(_cycles_of(bursts, period, is_shown))
    rough = Cycles(*map(np.concatenate, zip(*parts, strict=True)))
    rough = Cycles(*(column[np.argsort(rough.burst, kind="stable")] for column in rough))
    tries = [_evened(rough, power) for power in _UNEVENNESS]
    waits = [_waits(each, bursts.began) for each in tries]
    misfit = np.abs(np.sum(waits, axis=1) - seen) / error + np.abs(_UNEVENNESS - is_shown)
    cycles, waited = tries[best := int(np.argmin(misfit))], waits[best] + 1
    share = waited / np.bincount(cycles.burst, waited)[cycles.burst]
    taking = share * np.bincount(cycles.burst, cycles.taking)[cycles.burst]
    return FittedCycles(cycles._replace(taking=taking), float(waits[best].sum()))


def _shows_holds(bursts: LockBursts) -> bool:
    holds = bursts.role == LockRole.HOLDING
    runs = np.count_nonzero(holds & (starts_run(holds) | starts_run(bursts.burst)))
    by_chance = holds.sum() * (1 - holds.mean())
    return bool(holds.sum() >= _LONG_HOLD * runs and runs < _BY_CHANCE * by_chance)


def _cycles_of(bursts: LockBursts, period: float, is_shown: bool) -> Iterator[Cycles]:
    bounds = offsets(bursts.burst, len(bursts.kind))
    count = int(np.clip(_MOST_CYCLES // len(bursts.kind), 1, _MOST_IN_A_BURST))
    for kind in np.unique(bursts.kind):
        own = np.flatnonzero(bursts.kind == kind)
        if is_shown or np.diff(bounds)[own].mean() >= _ENOUGH_SAMPLES:
            for burst in own.tolist():
                yield _as_sampled(bursts, burst, slice(*bounds[burst : burst + 2]), period)
        else:
            yield _alike(bursts, own, count)


def _as_sampled(bursts: LockBursts, burst: int, rows: slice, period: float) -> Cycles:
    """Each run of samples under the lock is a hold."""
    role, weight = bursts.role[rows], bursts.weight[rows]
    weight = weight * bursts.length[burst] / max(weight.sum(), 1)
    ends = (role == LockRole.HOLDING) & np.roll(starts_run(role), -1)
    ends[np.flatnonzero(role != LockRole.OUTSIDE)[-1:]] = True
    cycle, count = np.cumsum(ends) - ends, int(ends.sum())
    outside, taking, holding = (
        np.bincount(cycle, weight * (role == each), count)[:count] for each in LockRole
    )
    usual = np.median(outside + taking + holding) if count else 0
    is_gap = outside > max(_GAP_CYCLES * usual, _GAP_SAMPLES * period)
    phase = np.cumsum(is_gap | np.roll(is_gap, 1))
    return Cycles(np.full(count, burst), phase, outside, taking, holding)


def _alike(bursts: LockBursts, own: Array, count: int) -> Cycles:
    """Each locks once if the lock's samples lie together, and otherwise `count` times."""
    rows = np.isin(bursts.burst, own)
    role, weight, place = bursts.role[rows], bursts.weight[rows], bursts.place[rows]
    outside, taking, holding = (np.bincount(role, weight, 3) / weight.sum()).tolist()
    length, at_lock = bursts.length[own], role != LockRole.OUTSIDE
    low, high = np.percentile(place[at_lock], [10, 90], method="nearest")
    is_once = at_lock[(place >= low) & (place <= high)].mean() > max(_MOSTLY, 1.25 * at_lock.mean())
    # The longer bursts are those that waited.
    beyond = np.maximum(length - (1 - taking) * length.mean(), 0)
    waited = beyond * taking * length.sum() / max(beyond.sum(), 1)
    rest = (length - waited) / max(outside + holding, 1e-9)
    if is_once:
        is_before = (place < (low + high) / 2)[~at_lock]
        before = outside * is_before.sum() / max(len(is_before), 1)
        return Cycles(own, 0 * own, before * rest, waited, holding * rest)
    draws = np.random.default_rng(own[0]).gamma(2, size=(2, len(own), count))
    parts = draws / draws.sum(axis=2, keepdims=True) * np.outer([outside, holding], rest)[..., None]
    burst, waited = own.repeat(count), waited.repeat(count) / count
    return Cycles(burst, 0 * burst, parts[0].ravel(), waited, parts[1].ravel())


def _evened(cycles: Cycles, power: float) -> Cycles:
    phase = np.cumsum(starts_run(cycles.burst) | starts_run(cycles.phase))

    def evened(time: Array) -> Array:
        share = (time + 1) ** power
        return np.asarray(
            share * (np.bincount(phase, time) / np.bincount(phase, share).clip(1))[phase]
        )

    return cycles._replace(outside=evened(cycles.outside), holding=evened(cycles.holding))


def _waits(cycles: Cycles, began: Array) -> Array:
    """By cycle, if each burst begins as it did and the lock goes to the first to come."""
    outside, holding = cycles.outside.tolist(), cycles.holding.tolist()
    opens = starts_run(cycles.burst)
    goes_on, first = np.append(~opens[1:], False).tolist(), np.flatnonzero(opens)
    times = began[cycles.burst[first]] + cycles.outside[first]
    arrivals = list(zip(times.tolist(), first.tolist(), strict=True))
    heapify(arrivals)
    waits, free = [0.0] * len(outside), -np.inf
    while arrivals:
        time, row = heappop(arrivals)
        waits[row] = max(free - time, 0)
        free = time + waits[row] + holding[row]
        if goes_on[row]:
            heappush(arrivals, (free + outside[row + 1], row + 1))
    return np.array(waits)
