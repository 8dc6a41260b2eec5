"""Choosing an offset and a rate for each rank's clock, from the bounds that causality sets."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from simspt.support.arrays import NONE, Array, group_ids

# Bounds closer than this come from quick round trips, whose middle is the best estimate.
_NARROW_NS = 20e3
_PERIODS = 16
_MOST_ROWS = 50_000  # More would keep the solver busy for minutes.
_LARGEST_DRIFT = 1e-2


@dataclass(frozen=True)
class Bounds:
    """Each says that `offset[source] - offset[target] <= slack`, as seen at `time`."""

    source: Array
    target: Array
    slack: Array
    time: Array

    def tightest(self, periods: int = 1) -> Self:
        """The least slack for each pair of ranks in each equal part of the run."""
        part = (self.time - self.time.min()) * periods // (np.ptp(self.time) + 1)
        group, first = group_ids(self.source, self.target, part.astype(np.int64))
        row = least_rows(group, self.slack, len(first))
        return type(self)(self.source[row], self.target[row], self.slack[row], self.time[row])


def least_rows(group: Array, value: Array, groups: int) -> Array:
    """For each group, the last row that has its least value, or NONE if it has no rows."""
    least, row = np.full(groups, np.inf), np.full(groups, NONE)
    np.minimum.at(least, group, value)
    wins = np.flatnonzero(value == least[group])
    row[group[wins]] = wins
    return row


def fit_offsets(bounds: Bounds, guess: Array) -> Array | None:
    """Offsets within all the bounds, or None if there are none. `guess` is NaN where unknown.

    Ranks whose clocks already agree with most others are not moved against each other.
    """
    bounds = bounds.tightest()
    if _lowered(np.zeros(len(guess)), bounds.target, bounds.source, bounds.slack) is None:
        return None
    ranks = np.arange(len(guess))
    free = _centred(bounds, guess, ranks == 0)
    assert free is not None
    typical = np.argsort(free, kind="stable")[(len(free) - 1) // 2]
    reach = _reach(bounds, ranks == typical)
    assert reach is not None
    agrees = (reach[0] <= 0) & (reach[1] >= 0) & (abs(free - free[typical]) <= _NARROW_NS * 50)
    held = _centred(bounds, guess - guess[typical], agrees) if agrees.sum() > 1 else None
    return free - free[typical] if held is None else held


def fit_loosely(bounds: Bounds, guess: Array) -> Array:
    """Offsets that overstep the bounds by about as little as any can."""
    bounds, allowance = bounds.tightest(), 0.0
    while True:
        eased = replace(bounds, slack=bounds.slack + allowance)
        if (offset := fit_offsets(eased, guess)) is not None:
            return offset
        allowance = max(2 * allowance, 16.0)


def rates_of_exits(exits: Array) -> Array:
    """The rates at which ranks (columns) would keep leaving collectives (rows) together."""
    exits = exits[np.argsort(exits[:, 0])]
    half = len(exits) // 2
    elapsed = exits[-half:] - exits[:half] + 1
    rate = np.median(elapsed[:, :1] / elapsed, axis=0) - 1
    return np.asarray(np.clip(_from_typical(rate), -_LARGEST_DRIFT, _LARGEST_DRIFT))


def _from_typical(rate: Array) -> Array:
    return np.asarray(rate - np.sort(rate)[(len(rate) - 1) // 2])


def fit_rates(bounds: Bounds, ranks: int) -> Array:
    """The rates that leave the most slack between each pair of ranks, by linear programming.

    The unknowns are each rank's offset, what its clock gains and loses over the run, and each
    pair's least slack, as a margin less a shortfall.
    """
    from scipy.optimize import linprog
    from scipy.sparse import coo_array

    bounds = bounds.tightest(_PERIODS)
    if len(bounds.slack) > _MOST_ROWS:
        bounds = bounds.tightest(3)
    if len(bounds.slack) > _MOST_ROWS:
        return np.zeros(ranks)
    source, target, span = bounds.source, bounds.target, np.ptp(bounds.time) + 1
    when = (bounds.time - bounds.time.min()) / span
    pair, first = group_ids(np.minimum(source, target), np.maximum(source, target))
    pairs, one = len(first), np.ones(len(pair))
    terms = [(3 * ranks + pair, one), (3 * ranks + pairs + pair, -one)]
    for block, factor in enumerate((one, when, -when)):
        terms += [(block * ranks + source, factor), (block * ranks + target, -factor)]
    column, value = (np.concatenate(side) for side in zip(*terms, strict=True))
    matrix = coo_array((value, (np.tile(np.arange(len(pair)), len(terms)), column)))
    sizes = (ranks, 2 * ranks, pairs, pairs)
    cost = np.repeat((0, 1e-3, -1, 100), sizes)
    low = np.repeat((-np.inf, 0, 0, 0), sizes)
    high = np.repeat((np.inf, _LARGEST_DRIFT * span, _NARROW_NS, np.inf), sizes)
    # Microseconds keep the numbers within the solver's tolerances.
    best = linprog(cost, matrix, bounds.slack / 1e3, bounds=np.column_stack([low, high]) / 1e3)
    if not best.success:
        return np.zeros(ranks)
    rate = (best.x[ranks : 2 * ranks] - best.x[2 * ranks : 3 * ranks]) * 1e3 / span
    return _from_typical(rate)


def _centred(bounds: Bounds, guess: Array, fixed: Array) -> Array | None:
    """The likeliest offsets if the `fixed` ranks stay where they are."""
    if (reach := _reach(bounds, fixed)) is None:
        return None
    low, high = reach
    two_sided = np.isfinite(high - low)
    middle = (np.where(two_sided, low, 0) + np.where(two_sided, high, 0)) / 2
    wanted = np.where(np.isnan(guess) | (high - low < _NARROW_NS), middle, guess)
    wanted = np.floor(np.clip(wanted, low, high))
    return _lowered(wanted, bounds.target, bounds.source, bounds.slack)


def _reach(bounds: Bounds, fixed: Array) -> tuple[Array, Array] | None:
    """The least and greatest offset of each rank, given 0 for the `fixed` ones."""
    origin = np.where(fixed, 0.0, np.inf)
    high = _lowered(origin, bounds.target, bounds.source, bounds.slack)
    low = _lowered(origin, bounds.source, bounds.target, bounds.slack)
    if high is None or low is None or high[fixed].any():
        return None
    return -low, high


def _lowered(value: Array, source: Array, target: Array, length: Array) -> Array | None:
    """Bellman and Ford's shortest paths from the given values; None if a cycle is negative."""
    value, parent = value.copy(), np.full(len(value) + 1, -1)
    for _ in range(len(value) + 1):
        offer = value[source] + length
        better = offer < value[target]
        if not better.any():
            return value
        np.minimum.at(value, target[better], offer[better])
        taken = better & (offer == value[target])
        parent[target[taken]] = source[taken]
        if _loops(parent):
            break
    return None


def _loops(parent: Array) -> bool:
    """Whether some chain of parents never reaches -1, which is the last place and its own."""
    for _ in range(len(parent).bit_length()):
        parent = parent[parent]
    return bool((parent != -1).any())
