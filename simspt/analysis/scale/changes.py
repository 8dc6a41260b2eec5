"""Finding where measurements stop following one formula and start to follow another.

One formula for all points competes with several for stretches of them, by marginal likelihood. All
stretches share one noise, so that a lucky few points cannot pass for a regime.
"""

from collections.abc import Iterable
from functools import cache
from itertools import combinations, pairwise
from math import inf, log
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Polynomial

from simspt.analysis.scale.fit import Fit, Residual, Scatter, log_evidence
from simspt.support.arrays import Array

FEWEST_TO_SPLIT = 4
_CHANGE_SURPRISE, _OUTLIER_SURPRISE, _FREE_SLOPE_SURPRISE = 3.5, 3.0, 2.0
_CURVE_SURPRISES = (4.0, 7.0)
_MOST_CHANGES, _MOST_CANDIDATES, _MOST_LINES = 3, 7, 6
_REMOTE = 3.5  # A change with log odds below minus this is not worth seeking.
_CONTRADICTION = 2  # Missing the last measurement by this factor is no noise.


class Observations(NamedTuple):
    """Values at points (a row each), the least that errors are relative to, and their noise."""

    points: Array
    values: Array
    floor: Array
    noise: Scatter
    ranks_axis: int | None = None

    def take(self, rows: Array | slice) -> "Observations":
        return self._replace(
            points=self.points[rows], values=self.values[rows], floor=self.floor[rows]
        )


class Split(NamedTuple):
    starts: tuple[float, ...]  # The first measured value of each regime but the first.
    log_odds: float  # Against one formula for all points.


def find_splits(observed: Observations, axis: int) -> list[Split]:
    """The likeliest for each line of points along `axis`."""
    others = np.delete(observed.points, axis, axis=1)
    line = np.unique(others, axis=0, return_inverse=True)[1].ravel()
    long = np.flatnonzero(np.bincount(line) >= FEWEST_TO_SPLIT)
    long = long[:: max(-(-len(long) // _MOST_LINES), 1)]
    along = observed._replace(
        points=observed.points[:, [axis]], ranks_axis=0 if axis == observed.ranks_axis else None
    )
    found = []
    for rows in (np.flatnonzero(line == each) for each in long):
        ordered = along.take(rows[np.argsort(along.points[rows, 0])])
        # Every further line is a further chance to be fooled by noise.
        found.append(_likeliest_split(ordered, _CHANGE_SURPRISE + log(len(long))))
    return found


def contradicts(fit: Fit, observed: Observations) -> bool:
    """Whether `fit` is far from the last measurement."""
    fitted, measured = fit.unanchored, observed.values[-1]
    least = max(min(abs(fitted), abs(measured)), observed.floor[-1])
    return bool(abs(fitted - measured) > (_CONTRADICTION - 1) * least)


def _likeliest_split(line: Observations, surprise: float) -> Split:
    count = len(line.values)

    @cache
    def stretch(start: int, end: int) -> tuple[list[Residual], bool]:
        return _explanations(line.take(slice(start, end)), is_whole=end - start == count)

    def evidence(starts: tuple[int, ...]) -> float:
        parts = [stretch(*ends)[0] for ends in pairwise((0, *starts, count))]
        return _best_evidence(parts, line.noise) - surprise * len(starts)

    is_contradicted = stretch(0, count)[1]
    unbroken = -inf if is_contradicted else evidence(())
    flawless = log_evidence(Residual(0.0, count - 2, 0.0), line.noise) - surprise
    if flawless < unbroken - _REMOTE:
        return Split((), -inf)
    candidates = _abrupt_steps(line)
    splits = (each for n in range(_MOST_CHANGES) for each in combinations(candidates, n + 1))
    best = max((each for each in splits if not stretch(each[-1], count)[1]), key=evidence)
    if not is_contradicted and evidence(best) > unbroken - _REMOTE:
        unbroken = max(unbroken, _outlier_evidence(line, candidates))
    starts = tuple(float(line.points[start, 0]) for start in best)
    return Split(starts, evidence(best) - unbroken)


def _abrupt_steps(line: Observations) -> list[int]:
    """The points at which the slope on logarithmic axes turns most, and the last."""
    size = np.maximum(np.abs(line.values), np.maximum(line.floor, 1e-9 * np.abs(line.values).max()))
    slope = np.diff(np.log(size)) / np.diff(np.log(line.points[:, 0]))
    turn = np.pad(np.abs(np.diff(slope)), 1)
    abruptness = turn[:-1] + turn[1:]
    abruptness[-1] = np.inf
    return sorted(map(int, 1 + np.argsort(-abruptness)[:_MOST_CANDIDATES]))


def _outlier_evidence(line: Observations, candidates: Iterable[int]) -> float:
    """For one stray point, after which the measurements return to their formula."""
    rows = np.arange(len(line.values))
    without = (line.take(rows != row) for row in candidates if row != rows[-1])
    best = max(_best_evidence([_explanations(each)[0]], line.noise) for each in without)
    return best - _OUTLIER_SURPRISE


def _explanations(stretch: Observations, *, is_whole: bool = False) -> tuple[list[Residual], bool]:
    """How formulas of each length explain a stretch, and whether the chosen one contradicts it."""
    count = len(stretch.values)
    if count == 1 or not stretch.values.any():
        return [Residual(0.0, count - 1, 0.0)], False
    fit = Fit(*stretch[:3], ranks_axis=stretch.ranks_axis, most_terms=3 if is_whole else 2)
    if count == 2:
        return [*fit.residuals(stretch.noise), Residual(0.0, 0, _FREE_SLOPE_SURPRISE)], False
    return [*fit.residuals(stretch.noise), *_curves(stretch)], contradicts(fit, stretch)


def _curves(stretch: Observations) -> list[Residual]:
    """A line and a parabola on logarithmic axes: what is smooth need not be in the family."""
    if stretch.values.min() <= 0:
        return []
    x, y = np.log(stretch.points[:, 0]), np.log(stretch.values)
    return [
        Residual(float(Polynomial.fit(x, y, degree, full=True)[1][0].sum()), spare, surprise)
        for degree, surprise in enumerate(_CURVE_SURPRISES, 1)
        if (spare := len(x) - degree - 1) > 0
    ]


def _best_evidence(stretches: list[list[Residual]], noise: Scatter) -> float:
    sums = np.zeros((1, len(Residual._fields)))
    for choices in stretches:
        sums = (sums[:, None] + np.array(choices)).reshape(-1, sums.shape[1])
    return max(log_evidence(Residual(*row), noise) for row in sums)
