"""A quantity with a formula for each of its regimes, and finding where they change.

One formula for all points competes with several for stretches of them, by marginal likelihood. All
stretches share one noise, so that a lucky few points cannot pass for a regime.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import combinations, pairwise
from math import inf, log
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Polynomial

from simspt.analysis.scale.fit import (
    DRAWS,
    FormulaFit,
    Observations,
    PowerLaw,
    Residual,
    Scatter,
    log_evidence,
)
from simspt.analysis.scale.formulas import FEWEST_POINTS, Formula, moved
from simspt.support.arrays import Array

_FEWEST_TO_SPLIT = 4
_CHANGE_SURPRISE, _OUTLIER_SURPRISE, _FREE_SLOPE_SURPRISE = 3.5, 3.0, 2.0
_CURVE_SURPRISES = (4.0, 7.0)
_MOST_CHANGES, _MOST_CANDIDATES, _MOST_LINES = 3, 7, 6
_REMOTE = 3.5  # A change with log odds below minus this is not worth seeking.
_LEAST_CHANCE = 0.03  # Of a second reading that an interval still allows for.

Fitter = Callable[[Observations], FormulaFit]


class RegimeChange(NamedTuple):
    """Along the parameter `axis`, between the measured values `before` and `after`."""

    axis: int
    before: float
    after: float
    values: int  # How many values of the parameter were measured in the new regime.


class FitSum:
    """One quantity, fitted in parts."""

    def __init__(self, *parts: Regimes) -> None:
        self._parts = parts
        self.measured = np.sum([part.observed.values for part in parts], axis=0)
        self.formula = sum((part.formula for part in parts), Formula())
        self.changes = sorted({change for part in parts for change in part.changes})
        self.misses = np.sum([part.misses for part in parts], axis=0)
        scale = np.sum([part.scale for part in parts], axis=0)
        relative = np.divide(self.misses, scale, out=np.zeros(len(scale)), where=scale > 0)
        self.error = float(np.sqrt(np.mean(relative**2)))

    def __call__(self, points: Array) -> Array:
        return np.asarray(sum(part(points) for part in self._parts))

    def draws(self, points: Array, random: np.random.Generator) -> Array:
        return np.asarray(sum(part.draws(points, random) for part in self._parts))

    def guessed(self, points: Array) -> Array:
        """By point: the seconds in parts that have no formula there, or had when last measured."""
        seconds = np.zeros(len(points))
        for part in self._parts:
            nearest = np.clip(points, *part.bounds)
            seconds += part.is_guess(points) * np.abs([part(points), part(nearest)]).max(axis=0)
        return seconds


class Regimes:
    """`fit` of each stretch that follows one formula. `formula` is that of the last.

    `borders` are the values of a parameter, by its axis, from which a new regime is known to hold.
    In a rival, they are only a second reading of the points.
    """

    def __init__(
        self,
        observed: Observations,
        fit: Fitter,
        borders: Mapping[int, Sequence[float]] | None = None,
        *,
        is_rival: bool = False,
    ) -> None:
        self.observed = observed
        self.bounds = observed.points.min(axis=0), observed.points.max(axis=0)
        self._axis, self._starts, self._is_moving = 0, np.zeros(0), False
        self._pieces: list[FormulaFit | PowerLaw | Regimes] = []
        self._rival: tuple[float, FormulaFit | Regimes] | None = None  # What lost, and its chance.
        self._is_known = bool(borders and observed.values.any()) and not is_rival
        if borders and observed.values.any():
            ((self._axis, starts),) = borders.items()
            self._starts = np.array(starts, float)
        else:
            self._find(whole := fit(observed), fit)
            self._pieces += [] if len(self._starts) else [whole]
        regime = self._regime_of(observed.points)
        stretches = [observed.take(regime == n) for n in range(len(self._starts) + 1)]
        self._measured = [np.unique(each.points[:, self._axis]) for each in stretches]
        self._pieces = self._pieces or [self._piece(each, fit) for each in stretches]
        self.formula: Formula = self._pieces[-1].formula
        self.scale, self.misses = np.zeros((2, len(observed.values)))
        for number, piece in enumerate(self._pieces):
            rows = regime == number
            self.scale[rows], self.misses[rows] = piece.scale, piece.misses
            if number and isinstance(piece, PowerLaw) and not self._is_known:
                # It meets its own points by construction, so the earlier formula is on trial.
                earlier = self._pieces[number - 1](observed.points[rows])
                self.misses[rows] = observed.values[rows] - earlier

    @property
    def changes(self) -> list[RegimeChange]:
        """Those on the way to the last regime, in order."""
        own = [
            RegimeChange(self._axis, float(earlier[-1]), float(later[0]), len(later))
            for earlier, later in pairwise(self._measured)
        ]
        last = self._pieces[-1]
        return own + (last.changes if isinstance(last, Regimes) else [])

    def __call__(self, points: Array) -> Array:
        values = np.zeros(len(points))
        for piece, rows in self._by_piece(points):
            values[rows] = piece(points[rows])
        for number, rows in self._gaps(points):
            edges = self._measured[number][-1], self._measured[number + 1][0]
            share = np.interp(np.log(points[rows, self._axis]), np.log(edges), (0, 1))
            left, right = (
                piece(moved(points[rows], self._axis, edge))
                for piece, edge in zip(self._pieces[number:], edges, strict=False)
            )
            values[rows] = left + share * (right - left)
        return values

    def draws(self, points: Array, random: np.random.Generator) -> Array:
        """By draw and point. Between two regimes, either may hold."""
        drawn = np.zeros((DRAWS, len(points)))
        for piece, rows in self._by_piece(points):
            drawn[:, rows] = piece.draws(points[rows], random)
        for number, rows in self._gaps(points):
            drawn[::2, rows] = self._pieces[number + 1].draws(points[rows], random)[::2]
        if self._rival:
            chance, rival = self._rival
            # Twice its chance, or a rival would hardly reach the interval's tails.
            chosen = random.random(DRAWS) < min(2 * chance, 0.5)
            drawn[chosen] = rival.draws(points, random)[chosen]
        return drawn

    def is_guess(self, points: Array) -> Array:
        """By point: whether it lies outside the measurements, where no formula is fixed."""
        outside = points != np.clip(points, *self.bounds)
        guess = outside.any(axis=1) & self._is_moving
        for piece, rows in self._by_piece(points):
            if isinstance(piece, PowerLaw) and not piece.has_slope:
                guess[rows] |= outside[rows, self._axis]
            elif isinstance(piece, Regimes):
                known = np.where(outside, points, np.clip(points, *piece.bounds))
                guess[rows] |= piece.is_guess(known[rows])
        return np.asarray(guess)

    def _find(self, whole: FormulaFit, fit: Fitter) -> None:
        """Split along the parameter on which the most lines of points change."""
        observed = self.observed
        is_wrong = whole.contradicts(observed)
        if whole.error < observed.noise.size and not is_wrong:
            return
        found = [_find_splits(observed, axis) for axis in range(observed.points.shape[1])]
        chances = [(1 + np.tanh([split.log_odds / 2 for split in each])) / 2 for each in found]
        self._axis = int(np.argmax([each.mean() if len(each) else 0 for each in chances]))
        splits, chance = found[self._axis], chances[self._axis]
        won = [split.starts for split in splits if split.log_odds > 0]
        x = observed.points[:, self._axis]
        if won:
            self._starts = np.unique(np.concatenate(won))
            # Lines may disagree by one point about a kink; by more, the border itself moves.
            self._is_moving = len({starts[-1] for starts in won}) > 2
            if (doubt := 1 - chance.max()) > _LEAST_CHANCE:
                self._rival = doubt, whole
        elif is_wrong and x.min() < x.max():
            self._starts = x.max(keepdims=True)
        elif splits and chance.max() > _LEAST_CHANCE:
            borders = {self._axis: splits[chance.argmax()].starts}
            self._rival = chance.max(), Regimes(observed, fit, borders, is_rival=True)

    def _piece(self, stretch: Observations, fit: Fitter) -> PowerLaw | Regimes | FormulaFit:
        if len(np.unique(stretch.points[:, self._axis])) < FEWEST_POINTS:
            return PowerLaw(stretch, self._axis, fit)
        is_searched = stretch.points.shape[1] == 1 and not self._is_known
        return fit(stretch) if is_searched else Regimes(stretch, fit)

    def _regime_of(self, points: Array) -> Array:
        return np.searchsorted(self._starts, points[:, self._axis], side="right")

    def _by_piece(self, points: Array) -> Iterator[tuple[FormulaFit | PowerLaw | Regimes, Array]]:
        regime = self._regime_of(points)
        return ((self._pieces[number], regime == number) for number in np.unique(regime))

    def _gaps(self, points: Array) -> Iterator[tuple[int, Array]]:
        """The points that follow a regime's last measurement and precede the next one's first."""
        x = points[:, self._axis]
        for number, (earlier, later) in enumerate(pairwise(self._measured)):
            if not self._is_known and (rows := (earlier[-1] < x) & (x < later[0])).any():
                yield number, rows


class _Split(NamedTuple):
    starts: tuple[float, ...]  # The first measured value of each regime but the first.
    log_odds: float  # Against one formula for all points.


def _find_splits(observed: Observations, axis: int) -> list[_Split]:
    """The likeliest for each line of points along `axis`."""
    others = np.delete(observed.points, axis, axis=1)
    line = np.unique(others, axis=0, return_inverse=True)[1].ravel()
    long = np.flatnonzero(np.bincount(line) >= _FEWEST_TO_SPLIT)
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


def _likeliest_split(line: Observations, surprise: float) -> _Split:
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
        return _Split((), -inf)
    candidates = _abrupt_steps(line)
    splits = (each for n in range(_MOST_CHANGES) for each in combinations(candidates, n + 1))
    best = max((each for each in splits if not stretch(each[-1], count)[1]), key=evidence)
    if not is_contradicted and evidence(best) > unbroken - _REMOTE:
        unbroken = max(unbroken, _outlier_evidence(line, candidates))
    starts = tuple(float(line.points[start, 0]) for start in best)
    return _Split(starts, evidence(best) - unbroken)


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
    fit = FormulaFit(*stretch[:3], ranks_axis=stretch.ranks_axis, most_terms=3 if is_whole else 2)
    if count == 2:
        return [*fit.residuals(stretch.noise), Residual(0.0, 0, _FREE_SLOPE_SURPRISE)], False
    return [*fit.residuals(stretch.noise), *_curves(stretch)], fit.contradicts(stretch)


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
    return float(max(log_evidence(Residual(*row), noise) for row in sums))
