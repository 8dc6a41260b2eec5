"""Choosing a formula for a few measurements by cross-validation, and saying how far to trust it.

A form is a set of terms; its coefficients come from least squares on relative errors. The form
that best predicts each point from the others is the one printed. Intervals come from all forms,
each weighted by its evidence, since the choice of form is most of an extrapolation's risk.
"""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from math import lgamma, log, pi
from typing import Any, NamedTuple

import numpy as np

from simspt.analysis.scale.formulas import (
    FEWEST_POINTS,
    POWERS,
    Formula,
    TermFactor,
    family,
    moved,
    term_values,
)
from simspt.support.arrays import Array

_MOST_TERMS = 3
_FORMS_PER_STEP = 12_000
_EXACT = 1e-9  # A relative error that is only rounding.
_NEGATIVE_SURPRISE, _CANCELLING_SURPRISE = 1.5, 5
# Intervals assume this much noise, with the weight of this many points, however well a form fits.
_NOISE_OF_MEASURED, _NOISE_OF_EXACT, _ASSUMED_POINTS = 0.01, 1e-4, 2
# The true power may lie between those of the family: by this much with many points, and with three.
_LEAST_DRIFT, _MOST_DRIFT = 0.03, 0.12
_MOST_LAST_MISS = 0.2
# The standard deviation of the power beyond a regime of one value, and of two.
_POWER_DRIFTS = (1.0, 0.4)
_CONTRADICTION = 2  # Missing the last measurement by this factor is no noise.
DRAWS = 4000


class Scatter(NamedTuple):
    """The relative noise that is assumed however well a form fits, with its weight in points."""

    size: float = 0.015
    weight: float = 0.5  # Without repetitions, next to nothing is known of it.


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


class Residual(NamedTuple):
    """What a form leaves unexplained. Those of separate stretches of points add up."""

    squares: float
    spare: int  # Points, less coefficients.
    surprise: float


@dataclass(frozen=True, eq=False)
class _Forms:
    """Forms with one number of terms, each fitted."""

    terms: Array  # By form and position.
    coefficients: Array
    spread: Array  # By form: turns unit noise into noise on the coefficients.
    squares: Array  # The sum of squared relative residuals.
    spare: int
    misses: Array  # By form and point: the relative error there when that point is left out.
    surprise: Array

    @cached_property
    def error(self) -> Array:
        return np.asarray(np.sqrt((self.misses**2).mean(axis=1)))


def log_evidence(fitted: Residual | _Forms, noise: Scatter) -> Any:
    """The log marginal likelihood of a form, or of each, times its prior."""
    half = (fitted.spare + noise.weight) / 2
    squares = fitted.squares + noise.weight * noise.size**2
    return lgamma(half) - half * np.log(pi * squares) - fitted.surprise


class FormulaFit:
    """`values` as a function of `points` (a row each).

    Errors are relative to `floor` at least. A third term, or a second that only grows, takes six
    points unless the values are `exact`: with fewer, it would mostly fit their noise.
    """

    def __init__(
        self,
        points: Array,
        values: Array,
        floor: Array | float = 0.0,
        *,
        exact: bool = False,
        ranks_axis: int | None = None,
        most_terms: int = _MOST_TERMS,
    ) -> None:
        self._points, self._values = points, values
        self._assumed = Scatter(_NOISE_OF_EXACT if exact else _NOISE_OF_MEASURED, _ASSUMED_POINTS)
        self._lowest = 0 if values.min() >= 0 else -np.inf
        self._is_sparse = len(values) < (4 if exact else 6)
        self._family, self._surprise, self._grows = family(points, values, ranks_axis)
        self._levels: list[_Forms] = []
        self.scale = np.zeros(len(values))  # What the errors are relative to.
        self.formula, self.error, self.misses = Formula(), 0.0, np.zeros(len(values))
        self._unanchored = 0.0  # What least squares gives at the last point.
        if not values.any():
            return
        self._floor = np.maximum(floor, np.abs(values[values != 0]).min() / 2)
        self.scale = np.maximum(np.abs(values), self._floor)
        far = points.max(axis=0) * np.array([[1], [4], [1e3]])
        self._basis, self._far = np.split(term_values(self._family, np.vstack([points, far])), [-3])
        self._search(most_terms)
        level = min(self._levels, key=lambda forms: self._score(forms).min(initial=np.inf))
        best = self._score(level).argmin()
        self.formula, self.error = self._polished(level, best), float(level.error[best])
        self.misses = level.misses[best] * self.scale
        self._unanchored = float(self(points[-1:])[0])
        self.formula = self._anchored()

    def __call__(self, points: Array) -> Array:
        return np.maximum(self.formula(points), self._lowest)

    def draws(self, points: Array, random: np.random.Generator) -> Array:
        """By draw and point: values that a run there could plausibly give."""
        if not self._levels:
            return np.zeros((DRAWS, len(points)))
        term_surprise = log(len(self._values)) / 2
        evidence = [
            log_evidence(forms, self._assumed) - forms.terms.shape[1] * term_surprise
            for forms in self._levels
        ]
        weights = np.exp(np.concatenate(evidence) - np.concatenate(evidence).max())
        chosen = np.concatenate([self._score(forms) for forms in self._levels]).argmin()
        weights[chosen] += weights.sum() / 4  # The printed formula is always well inside.
        counts = random.multinomial(DRAWS, weights / weights.sum())
        by_level = np.split(counts, np.cumsum([len(each) for each in evidence])[:-1])
        basis = term_values(self._family, points)
        parts = [
            self._draw(forms, np.repeat(np.arange(len(count)), count), basis, random)
            for forms, count in zip(self._levels, by_level, strict=True)
        ]
        beyond = np.maximum(points / self._points.max(axis=0), self._points.min(axis=0) / points)
        spare = min(len(np.unique(x)) for x in self._points.T) - FEWEST_POINTS + 1
        drift = random.normal(0, max(_MOST_DRIFT / max(spare, 1), _LEAST_DRIFT), (DRAWS, 1))
        drawn = random.permutation(np.concatenate(parts)) * np.maximum(beyond, 1).prod(1) ** drift
        return np.asarray(np.maximum(drawn, self._lowest))

    def contradicts(self, observed: Observations) -> bool:
        """Whether least squares ends far from the last measurement."""
        fitted, measured = self._unanchored, observed.values[-1]
        least = max(min(abs(fitted), abs(measured)), observed.floor[-1])
        return bool(abs(fitted - measured) > (_CONTRADICTION - 1) * least)

    def residuals(self, noise: Scatter) -> list[Residual]:
        """Of the likeliest form with each number of terms."""
        levels = (forms for forms in self._levels if len(forms.terms))
        best = ((forms, log_evidence(forms, noise).argmax()) for forms in levels)
        return [Residual(forms.squares[i], forms.spare, forms.surprise[i]) for forms, i in best]

    def _search(self, most_terms: int) -> None:
        """Try every form where that is cheap, and otherwise extend and vary the best."""
        width = max(_FORMS_PER_STEP // len(self._family), 1)
        parents = np.zeros((1, 0), int)
        for size in range(1, min(most_terms, len(self._values) - 1) + 1):
            candidates = self._extended(parents)
            if len(parents) == width:
                leaders = self._leaders(candidates, width // size)
                varied = np.concatenate([np.delete(leaders, i, axis=1) for i in range(size)])
                candidates = np.unique(np.concatenate([candidates, self._extended(varied)]), axis=0)
            self._levels.append(self._fitted(candidates))
            parents = candidates if len(candidates) < width else self._leaders(candidates, width)
            if size == 1:
                parents[-1] = 0 if 0 not in parents else parents[-1]  # Always try a constant.

    def _extended(self, parents: Array) -> Array:
        count = len(self._family)
        added = np.tile(np.arange(count), len(parents))
        forms = np.sort(np.column_stack([np.repeat(parents, count, axis=0), added]))
        forms = forms[(np.diff(forms) > 0).all(axis=1)]
        _, first = np.unique(forms @ count ** np.arange(forms.shape[1]), return_index=True)
        return np.asarray(forms[first])

    def _leaders(self, candidates: Array, count: int) -> Array:
        forms = self._fitted(candidates)
        return np.asarray(forms.terms[np.argsort(forms.squares)[:count]])

    def _fitted(self, terms: Array) -> _Forms:
        design, target = self._basis / self.scale[:, None], self._values / self.scale
        length = np.maximum(np.linalg.norm(design, axis=0), 1e-300)
        q, r = np.linalg.qr((design / length)[:, terms].transpose(1, 0, 2))
        pivots = np.abs(np.diagonal(r, axis1=1, axis2=2))
        terms, q, r, pivots = (a[pivots.min(axis=1) > 1e-9] for a in (terms, q, r, pivots))
        spread = np.linalg.inv(r) / length[terms][:, :, None]
        projection = target @ q
        coefficients = np.einsum("fij,fj->fi", spread, projection)
        residual = target - np.einsum("fnj,fj->fn", q, projection)
        # Leaving a point out needs no new fit: its residual grows by its leverage.
        freedom = 1 - (q**2).sum(axis=2)
        left_out = np.where(freedom > 1e-9, residual / np.maximum(freedom, 1e-9), np.inf)
        surprise = self._surprise[terms].sum(axis=1)
        surprise += _NEGATIVE_SURPRISE * (coefficients < 0).sum(axis=1)
        # Terms that cancel at the last point can follow any bend, and beyond it they fly apart.
        last = self._far[0, terms] * coefficients
        net = np.maximum(np.abs(last.sum(axis=1)), self._floor.min())
        surprise += _CANCELLING_SURPRISE * np.log(np.maximum(np.abs(last).sum(axis=1) / net, 1))
        if self._lowest == 0:
            far = np.einsum("pfj,fj->fp", self._far[:, terms], coefficients)
            surprise[far.min(axis=1) < 0] = np.inf
        squares, spare = (residual**2).sum(axis=1), len(target) - terms.shape[1]
        return _Forms(terms, coefficients, spread, squares, spare, left_out, surprise)

    def _score(self, forms: _Forms) -> Array:
        """Lower is better. A further term must cut the error enough to pay for a point."""
        # With so few points, the error left out hangs on one or two; the residuals steady it.
        scatter = np.sqrt(forms.squares / forms.spare + _EXACT**2)
        misfit = forms.spare * np.log(np.sqrt(np.maximum(forms.error, _EXACT) * scatter))
        is_rich = (self._grows[forms.terms].sum(axis=1) > 1) | (forms.terms.shape[1] > 2)
        return np.where(is_rich & self._is_sparse, np.inf, misfit + forms.surprise)

    def _polished(self, forms: _Forms, best: np.intp) -> Formula:
        """Fit again relative to the fitted values, since weighting by noisy ones reads low."""
        basis = self._basis[:, forms.terms[best]]
        scale = np.maximum(np.abs(basis @ forms.coefficients[best]), self._floor)
        if forms.error[best] > 0.25:
            scale = self.scale
        design = basis / scale[:, None]
        length = np.linalg.norm(design, axis=0)
        coefficients = np.linalg.lstsq(design / length, self._values / scale, rcond=None)[0]
        terms = tuple(self._family[index] for index in forms.terms[best])
        return Formula(terms, tuple(map(float, coefficients / length)))

    def _anchored(self) -> Formula:
        """Predictions go on from the last measurement, so a formula far from it is scaled to it."""
        fitted, last = self._unanchored, float(self._values[-1])
        if fitted * last <= 0 or abs(fitted - last) <= _MOST_LAST_MISS * self.scale[-1]:
            return self.formula
        scaled = (coefficient * last / fitted for coefficient in self.formula.coefficients)
        return Formula(self.formula.terms, tuple(scaled))

    def _draw(self, forms: _Forms, form: Array, basis: Array, random: np.random.Generator) -> Array:
        size, weight = self._assumed
        squares = forms.squares[form] + weight * size**2
        noise = np.sqrt(squares / random.chisquare(forms.spare + weight, len(form)))[:, None]
        shake = noise * random.standard_normal(forms.coefficients[form].shape)
        coefficients = forms.coefficients[form] + np.einsum("fij,fj->fi", forms.spread[form], shake)
        values = np.einsum("pfj,fj->fp", basis[:, forms.terms[form]], coefficients)
        return np.asarray(values * (1 + noise * random.standard_normal((len(form), 1))))


class PowerLaw:
    """A regime with too few values of one parameter for a formula. It passes through the last."""

    def __init__(
        self, observed: Observations, axis: int, fit: Callable[[Observations], FormulaFit]
    ) -> None:
        x = observed.points[:, axis]
        self._axis, self._ends = axis, (x.min(), x.max())
        first, last = (observed.take(x == end) for end in self._ends)
        level = Formula(((TermFactor(Fraction(0)),) * observed.points.shape[1],), (last.values[0],))
        level = fit(last).formula if len(last.values) > 1 else level
        start, end = first.values.sum(), level(moved(first.points, self._axis, x.max())).sum()
        self._slope = 0.0
        if x.min() < x.max() and start * end > 0:
            self._slope = float(np.log(end / start) / np.log(x.max() / x.min()))
        power = Fraction(float(np.clip(self._slope, *POWERS))).limit_denominator(6)
        self.formula = level.with_power(axis, x.max(), power)
        self._power, self.has_slope = float(power), bool(x.min() < x.max())
        self._noise = observed.noise.size
        self.scale = np.maximum(np.abs(observed.values), observed.floor)
        self.misses = observed.values - self(observed.points)

    def __call__(self, points: Array) -> Array:
        """Between the two measured values the power is exact, and not that of the formula."""
        x = points[:, self._axis]
        inside = self.formula(moved(points, self._axis, self._ends[1]))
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
