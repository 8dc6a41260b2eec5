"""A program's run time as a sum of fitted parts, and where two such programs cross over."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product

import numpy as np
import pandas as pd

from simspt import progress
from simspt.analysis.formula_fit import Fit, FitSum
from simspt.analysis.formulas import Formula
from simspt.analysis.scaling_series import RANKS, Series, free_parameters, parameter_named
from simspt.arrays import Array
from simspt.errors import InputError

_TAILS = (0.025, 0.975)
_ROUNDING = 1e-10  # Of the run time.
_REGULAR = 0.2  # The cross-validated error below which a part follows a formula.
_CROSSOVER_REACH = 64  # How many times beyond the last measurement a crossover is sought.
# Ever coarser ways to add up the categories of lost cycles before fitting them.
_GROUPINGS: tuple[Callable[[str], str], ...] = (
    lambda name: {"computation": name, "communication": "network", "contention": "network"}.get(
        name, "idle"
    ),
    lambda name: name if name == "computation" else "overhead",
    lambda name: "run time",
)
# On the errors of measured categories and of each grouping. The borders within idle time and within
# the network's shift with the ranks, but in a coarser sum noise can hide a small part that grows.
_HANDICAPS = np.array([1.5, 1, 2, 3])
# A grouping within this factor of the best one's error gives one draw in so many.
_PLAUSIBLE, _RIVAL_STRIDE = 2, 10


class ScalingModel:
    def __init__(self, series: Series, asked: Mapping[str, Sequence[float]]) -> None:
        self.asked = {parameter_named(name, list(series.points)): v for name, v in asked.items()}
        self.parameters, warnings = free_parameters(series.points, self.asked)
        self.series = series.averaged(self.parameters)
        self.warnings = self.series.warnings + warnings
        self.points = self.series.points[self.parameters].to_numpy(float)
        self.measured = self.series.parts.sum(axis=1).to_numpy()
        self.parts = self.fit(self.series.parts)
        self.summands, *self._rivals = self._groupings()

    def fit(self, table: pd.DataFrame, grouping: Callable[[str], str] = str) -> dict[str, FitSum]:
        """A formula for each column, or for each sum of the columns that `grouping` names alike."""
        latency = self.series.latency.reindex(columns=table.columns, fill_value=0.0)
        table, latency = (each.T.groupby(grouping, sort=False).sum().T for each in (table, latency))
        fits = {}
        with progress.stage("Fitting formulas", table.shape[1]) as advance:
            for name, column in table.items():
                fits[name] = self._fit_with_latency(
                    column.to_numpy(float), latency[name].to_numpy()
                )
                advance(1)
        return fits

    def _fit_with_latency(self, values: Array, latency: Array) -> FitSum:
        """Latency can be a sliver of the runs at hand and most of a larger one.

        A fit of the sum would overlook it, so where it is regular it gets terms of its own.
        """
        whole = FitSum(self._fit(values))
        dust = _ROUNDING * self.measured.max()
        if latency.max() <= dust or latency.min() < -dust:
            return whole
        alone = self._fit(latency, is_latency=True)
        if alone.error >= _REGULAR:
            return whole
        apart = FitSum(self._fit(values - latency), alone)
        # Measurements cannot judge this: their noise is what hides the latency.
        is_better = self._error([apart]) < self._error([whole])
        return apart if is_better or self.series.is_measured else whole

    def _fit(self, values: Array, *, is_latency: bool = False) -> Fit:
        ranks_axis = self.parameters.index(RANKS) if RANKS in self.parameters else None
        values = np.where(np.abs(values) < _ROUNDING * self.measured, 0, values)
        # Where a part is a sliver of the run it is mostly noise, and must not steer.
        floor = np.minimum(0.01 * self.measured, 0.25 * np.abs(values).max())
        floor *= self.series.is_run and not is_latency
        if not self.series.is_measured:
            fit = Fit(self.points, values, exact=True, ranks_axis=ranks_axis)
            if fit.error < _REGULAR:  # Otherwise the values are as good as noisy.
                return fit
        return Fit(self.points, values, floor, ranks_axis=ranks_axis)

    @property
    def formula(self) -> str:
        """Of the run time."""
        formulas = (fit.formula for fit in self.summands.values())
        return sum(formulas, Formula((), ())).without_dust(self.points).spelled(self.symbols)

    def _groupings(self) -> list[dict[str, FitSum]]:
        """The ways to add up the run time that the data allow, the best first.

        Time can pass from one category to another irregularly while their sum is smooth.
        """
        if not self.series.is_run:
            return [self.parts]
        ways = [self.parts, *(self.fit(self.series.parts, grouping) for grouping in _GROUPINGS)]
        errors = np.array([self._error(fits.values()) for fits in ways])
        # Few distinct values let several ways fit exactly; the shortest formula then holds.
        terms = [sum(len(fit.formula.terms) for fit in fits.values()) for fits in ways]
        order = np.lexsort((terms, errors * (_HANDICAPS if self.series.is_measured else 1)))
        return [ways[each] for each in order if errors[each] <= _PLAUSIBLE * errors[order[0]]]

    def _error(self, fits: Iterable[FitSum]) -> float:
        misses = sum(fit.misses for fit in fits) / self.measured
        return max(float(np.linalg.norm(misses)), _ROUNDING)

    @property
    def symbols(self) -> list[str]:
        short = {} if "p" in self.series.points else {RANKS: "p"}
        return [short.get(name, name) for name in self.parameters]

    def targets(self) -> Array:
        """The grid of points asked for. A parameter left out keeps its largest measured value."""
        axes = zip(self.parameters, self.points.max(axis=0), strict=True)
        grid = product(*(self.asked.get(name, [largest]) for name, largest in axes))
        return np.array(list(grid) if self.asked else [], float).reshape(-1, len(self.parameters))

    def __call__(self, points: Array) -> Array:
        return np.asarray(sum(fit(points) for fit in self.summands.values()))

    def draws(self, points: Array, seed: int = 0) -> Array:
        """By draw and point: plausible run times."""
        random = np.random.default_rng(seed)
        best, *rivals = (
            np.asarray(sum(fit.draws(points, random) for fit in fits.values()))
            for fits in (self.summands, *self._rivals)
        )
        for number, rival in enumerate(rivals):
            best[number::_RIVAL_STRIDE] = rival[number::_RIVAL_STRIDE]
        return best

    def coordinates(self, points: Array) -> pd.DataFrame:
        """`points` as a table that always has a column of ranks."""
        table = pd.DataFrame(points, columns=self.parameters)
        if RANKS not in table:
            given = self.series.points.get(RANKS)
            fixed = given is not None and given.nunique() == 1
            table.insert(0, RANKS, self.series.points[RANKS][0] if fixed else np.nan)
        return table.convert_dtypes()

    def predictions(self) -> pd.DataFrame:
        points = self.targets()
        predicted = self(points)
        return self.coordinates(points).assign(
            predicted_s=predicted, interval_s=intervals(self.draws(points), predicted)
        )


def intervals(draws: Array, predicted: Array) -> list[list[float]]:
    """The middle 95% of the draws at each point, widened to hold the prediction."""
    return [
        [float(min(low, value)), float(max(high, value))]
        for (low, high), value in zip(
            (np.quantile(column, _TAILS) for column in draws.T), predicted, strict=True
        )
    ]


def crossovers(first: ScalingModel, second: ScalingModel) -> pd.DataFrame:
    """Where the faster of two programs changes, along ranks or else the first parameter asked."""
    if first.parameters != second.parameters:
        raise InputError(
            f"The runs vary in {', '.join(first.parameters)}, but those of --against in "
            f"{', '.join(second.parameters)}. Measure both against the same parameters."
        )
    name = next(n for n in (RANKS, *first.asked, *first.parameters) if n in first.parameters)
    axis = first.parameters.index(name)
    known = np.concatenate([first.points, second.points])
    last = np.concatenate([first.points.max(axis=0, keepdims=True), first.targets()])[-1]
    end = max(known[:, axis].max() * _CROSSOVER_REACH, *first.asked.get(name, [0]))
    line = np.tile(last, (400, 1))
    line[:, axis] = x = np.geomspace(known[:, axis].min(), end, len(line))
    lead = second(line) - first(line)
    chance = (first.draws(line) < second.draws(line, seed=1)).mean(axis=0)
    clear = np.flatnonzero((chance < _TAILS[0]) | (chance > _TAILS[1]))
    rows = []
    for i in np.flatnonzero((lead[:-1] > 0) != (lead[1:] > 0)):
        value = x[i] + (x[i + 1] - x[i]) * lead[i] / (lead[i] - lead[i + 1])
        before, after = clear[clear <= i], clear[clear > i]
        bounds = [x[before[-1]] if len(before) else None, x[after[0]] if len(after) else None]
        rows.append((name, value, bounds, "runs" if lead[i + 1] > 0 else "against"))
    return pd.DataFrame(rows, columns=["parameter", "value", "interval", "faster_beyond"])
