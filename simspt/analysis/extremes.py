"""The expected run time of a noisy fork-join program, from the distribution of a maximum.

The run is cut wherever everything joins. Between two joins the strands are taken as independent,
so the chance that all are done by some time is the product of their chances.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from simspt.arrays import Array, group_ids, starts_run
from simspt.engine.anchor.collectives import EVERYONE, CollectiveGroups
from simspt.engine.cost.noise import Noise, Normal, OperatingSystem, Uniform
from simspt.engine.timeline import Timeline
from simspt.graph.tables import NONE

_FORK_JOIN = 0.7  # The least share of the run that each phase's last strand must account for.
_ONE_TASK = 0.9  # The share of a strand's work above which it has the shape of that one task.
_REACH = 6.0  # Standard deviations, for a sum of many tasks.
_HALVINGS, _STEPS, _NEGLIGIBLE = 24, 64, 1e-4


class _Lateness(NamedTuple):
    """By strand: the bounds of what noise adds, and the chance that it adds at most so much."""

    least: Array
    most: Array
    chance: Callable[[Array], Array]


def extreme_value_estimate(timeline: Timeline, noise: Noise) -> float | None:
    """From the noiseless `timeline`. None unless it is a fork-join, and the noise has a formula."""
    phase, lane = _phases(timeline)
    strand, first = group_ids(phase, lane)
    phase = group_ids(phase[first])[0]
    bounds = np.flatnonzero(starts_run(phase))
    work = timeline.work_end - timeline.work_start
    arrival = np.zeros(len(first))
    np.maximum.at(arrival, strand, timeline.call_start)
    arrival -= np.maximum.reduceat(arrival, bounds)[phase]
    # A strand that ends last without much work of its own has followed others, not raced them.
    own = np.maximum.reduceat(np.bincount(strand, work) * (arrival == 0), bounds)
    lateness = _lateness(timeline, noise, strand, work)
    is_wide = len(first) > len(bounds)
    if lateness is None or not is_wide or own.sum() < _FORK_JOIN * timeline.run_time:
        return None

    def all_done_by(time: Array) -> Array:
        return np.multiply.reduceat(lateness.chance(time[phase] - arrival), bounds)

    low, high = (np.maximum.reduceat(arrival + bound, bounds) for bound in lateness[:2])
    return timeline.run_time + float(_expectation(all_done_by, low, high).sum())


def _phases(timeline: Timeline) -> tuple[Array, Array]:
    """By operation: how many joins came before it, and its strand there (a thread or a task)."""
    graph = timeline.graph
    if not graph.ordered:
        order = np.argsort(timeline.work_start, kind="stable")
        reached = np.maximum.accumulate(timeline.call_end[order])
        joins = timeline.work_start[order][1:] >= reached[:-1]
        return np.append(0, np.cumsum(joins))[np.argsort(order)], np.arange(len(order))
    groups, members, thread = CollectiveGroups(graph), graph.members, graph.ops.thread
    partial = groups.largest(groups.awaited() != EVERYONE) | (groups.count < len(graph.threads))
    joined = np.zeros(len(thread), np.int64)
    joined[members.done[~partial[members.collective] & (members.done != NONE)]] = 1
    before = np.cumsum(joined) - joined
    return before - np.maximum.accumulate(before * graph.opens_thread), thread


def _lateness(timeline: Timeline, noise: Noise, strand: Array, work: Array) -> _Lateness | None:
    if isinstance(noise, Uniform | Normal):
        return _scattered(noise, strand, work)
    if isinstance(noise, OperatingSystem) and len(noise.detours.length) == 1:
        start, end = timeline.busy
        whole, fraction = np.divmod(np.bincount(strand, end - start) / noise.detours.cycle, 1)
        least, most = (count * noise.detours.length[0] for count in (whole, whole + 1))
        return _Lateness(
            least, most, lambda late: np.where(late >= most, 1, (late >= least) * (1 - fraction))
        )
    return None


def _scattered(noise: Uniform | Normal, strand: Array, work: Array) -> _Lateness:
    """One task keeps its distribution, and a sum of several is nearly normal."""
    chances = np.linspace(0, 1, 20_001)
    excess = noise.quantile(chances) - 1
    total, size = np.bincount(strand, work), np.sqrt(np.bincount(strand, work**2))
    is_one, size = size >= _ONE_TASK * total, np.maximum(size, 1e-9)
    deviation = np.maximum(size * excess.std(), 1e-9)
    reach = np.minimum(total * excess[-1], _REACH * deviation)

    def chance(late: Array) -> Array:
        within = np.where(is_one, np.interp(late / size, excess, chances), ndtr(late / deviation))
        return np.where(late >= reach, 1, within)

    return _Lateness(-reach, reach, chance)


def _expectation(chance: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """The means of distributions on [low, high], which may crowd into a sliver at the top."""
    above = high
    for _ in range(_HALVINGS):
        middle = (low + above) / 2
        unlikely = chance(middle) < _NEGLIGIBLE
        low, above = np.where(unlikely, middle, low), np.where(unlikely, above, middle)
    step = (high - low) / _STEPS
    return np.asarray(high - step * sum(chance(low + (i + 0.5) * step) for i in range(_STEPS)))
