"""A quantity with a formula for each of its regimes, and sums of such quantities."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from simspt.analysis.scale.changes import Observations, contradicts, find_splits
from simspt.analysis.scale.fit import DRAWS, FEWEST_POINTS, Fit
from simspt.analysis.scale.formulas import Factor, Formula
from simspt.support.arrays import Array

_POWERS = (-2, 3)  # Those of the family.
# The standard deviation of the power beyond a regime of one value, and of two.
_POWER_DRIFTS = (1.0, 0.4)
_LEAST_CHANCE = 0.03  # Of a second reading that an interval still allows for.


class RegimeChange(NamedTuple):
    """Along the parameter `axis`, between the measured values `before` and `after`."""

    axis: int
    before: float
    after: float
    values: int  # How many values of the parameter were measured in the new regime.


class PowerLaw:
    """A regime with too few values of one parameter for a formula. It passes through the last."""

    def __init__(
        self, observed: Observations, axis: int, fit: Callable[[Observations], Fit]
    ) -> None:
        x = observed.points[:, axis]
        self._axis, self._ends = axis, (x.min(), x.max())
        first, last = (observed.take(x == end) for end in self._ends)
        level = Formula(((Factor(Fraction(0)),) * observed.points.shape[1],), (last.values[0],))
        level = fit(last).formula if len(last.values) > 1 else level
        start, end = first.values.sum(), level(self._moved(first.points, x.max())).sum()
        self._slope = 0.0
        if x.min() < x.max() and start * end > 0:
            self._slope = float(np.log(end / start) / np.log(x.max() / x.min()))
        power = Fraction(float(np.clip(self._slope, *_POWERS))).limit_denominator(6)
        self.formula = level.with_power(axis, x.max(), power)
        self._power, self.has_slope = float(power), bool(x.min() < x.max())
        self._noise = observed.noise.size
        self.scale = np.maximum(np.abs(observed.values), observed.floor)
        self.misses = observed.values - self(observed.points)

    def __call__(self, points: Array) -> Array:
        """Between the two measured values the power is exact, and not that of the formula."""
        x = points[:, self._axis]
        inside = self.formula(self._moved(points, self._ends[1]))
        inside *= (np.clip(x, *self._ends) / self._ends[1]) ** self._slope
        is_inside = (self._ends[0] <= x) & (x <= self._ends[1])
        return np.where(is_inside, inside, self.formula(points))

    def draws(self, points: Array, random: np.random.Generator) -> Array:
        x = points[:, self._axis]
        drift, shake = random.standard_normal((2, DRAWS, 1))
        drift *= _POWER_DRIFTS[self.has_slope]
        drift[::4] -= self._power  # The step between two values may be a second jump.
        beyond = (x / np.clip(x, *self._ends)) ** drift
        return np.asarray(self(points) * beyond * np.exp(self._noise * shake))

    def _moved(self, points: Array, x: float) -> Array:
        return np.where(np.arange(points.shape[1]) == self._axis, x, points)


class Regimes:
    """`fit` of each stretch that follows one formula. `formula` is that of the last.

    `borders` are the values of a parameter, by its axis, from which a new regime is known to hold.
    In a rival, they are only a second reading of the points.
    """

    def __init__(
        self,
        observed: Observations,
        fit: Callable[[Observations], Fit],
        borders: Mapping[int, Sequence[float]] | None = None,
        *,
        is_rival: bool = False,
    ) -> None:
        self._observed = observed
        self._axis, self._starts, self._is_moving = 0, np.zeros(0), False
        self._pieces: list[Fit | PowerLaw | Regimes] = []
        self._rival: tuple[float, Fit | Regimes] | None = None  # What lost, and its chance.
        self._is_known = bool(borders and observed.values.any()) and not is_rival
        if borders and observed.values.any():
            ((self._axis, starts),) = borders.items()
            self._starts = np.array(starts, float)
        else:
            self._find(whole := fit(observed), fit)
            self._pieces += [] if len(self._starts) else [whole]
        self._regime = self._regime_of(observed.points)
        stretches = [observed.take(self._regime == n) for n in range(len(self._starts) + 1)]
        self._measured = [np.unique(each.points[:, self._axis]) for each in stretches]
        self._pieces = self._pieces or [self._piece(each, fit) for each in stretches]
        self.formula: Formula = self._pieces[-1].formula
        self.scale, self.misses = np.zeros((2, len(observed.values)))
        for number, piece in enumerate(self._pieces):
            rows = self._regime == number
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
                piece(np.where(np.arange(points.shape[1]) == self._axis, edge, points[rows]))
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
        low, high = self._observed.points.min(axis=0), self._observed.points.max(axis=0)
        outside = (points < low) | (points > high)
        guess = outside.any(axis=1) & self._is_moving
        for piece, rows in self._by_piece(points):
            if isinstance(piece, PowerLaw) and not piece.has_slope:
                guess[rows] |= outside[rows, self._axis]
            elif isinstance(piece, Regimes):
                known = np.where(outside, points, np.clip(points, *piece.bounds))
                guess[rows] |= piece.is_guess(known[rows])
        return np.asarray(guess)

    @property
    def bounds(self) -> tuple[Array, Array]:
        return self._observed.points.min(axis=0), self._observed.points.max(axis=0)

    def _find(self, whole: Fit, fit: Callable[[Observations], Fit]) -> None:
        """Split along the parameter on which the most lines of points change."""
        observed = self._observed
        is_wrong = contradicts(whole, observed)
        if whole.error < observed.noise.size and not is_wrong:
            return
        found = [find_splits(observed, axis) for axis in range(observed.points.shape[1])]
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

    def _piece(
        self, stretch: Observations, fit: Callable[[Observations], Fit]
    ) -> "PowerLaw | Regimes | Fit":
        if len(np.unique(stretch.points[:, self._axis])) < FEWEST_POINTS:
            return PowerLaw(stretch, self._axis, fit)
        is_searched = stretch.points.shape[1] == 1 and not self._is_known
        return fit(stretch) if is_searched else Regimes(stretch, fit)

    def _regime_of(self, points: Array) -> Array:
        return np.searchsorted(self._starts, points[:, self._axis], side="right")

    def _by_piece(self, points: Array) -> Iterator[tuple["Fit | PowerLaw | Regimes", Array]]:
        regime = self._regime_of(points)
        return ((self._pieces[number], regime == number) for number in np.unique(regime))

    def _gaps(self, points: Array) -> Iterator[tuple[int, Array]]:
        """The points that follow a regime's last measurement and precede the next one's first."""
        x = points[:, self._axis]
        for number, (earlier, later) in enumerate(pairwise(self._measured)):
            if not self._is_known and (rows := (earlier[-1] < x) & (x < later[0])).any():
                yield number, rows


class FitSum:
    """One quantity, fitted in parts."""

    def __init__(self, *parts: Regimes) -> None:
        self._parts = parts
        self.formula = sum((part.formula for part in parts), Formula((), ()))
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
