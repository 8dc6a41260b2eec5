"""A program's run time as a sum of fitted parts, and where two such programs cross over."""

from collections.abc import Callable, Mapping, Sequence
from itertools import product

import numpy as np
import pandas as pd

from simspt import progress
from simspt.analysis.formula_fit import Fit
from simspt.analysis.formulas import Formula
from simspt.analysis.scaling_series import RANKS, Series, free_parameters, parameter_named
from simspt.arrays import Array
from simspt.errors import InputError

_TAILS = (0.025, 0.975)
_ROUNDING = 1e-10  # Of the run time.
_CROSSOVER_REACH = 64  # How many times beyond the last measurement a crossover is sought.
# Ever coarser ways to add up the categories of lost cycles before fitting them.
_GROUPINGS: tuple[Callable[[str], str], ...] = (
    lambda name: {"computation": name, "communication": "network", "contention": "network"}.get(
        name, "idle"
    ),
    lambda name: name if name == "computation" else "overhead",
    lambda name: "run time",
)


class ScalingModel:
    def __init__(self, series: Series, asked: Mapping[str, Sequence[float]]) -> None:
        self.asked = {parameter_named(name, list(series.points)): v for name, v in asked.items()}
        self.parameters, warnings = free_parameters(series.points, self.asked)
        self.series = series.averaged(self.parameters)
        self.warnings = self.series.warnings + warnings
        self.points = self.series.points[self.parameters].to_numpy(float)
        self.measured = self.series.parts.sum(axis=1).to_numpy()
        self.parts = self.fit(self.series.parts)
        self.summands = self._best_grouping()

    def fit(self, table: pd.DataFrame) -> dict[str, Fit]:
        fits, exact = {}, not self.series.is_measured
        ranks_axis = self.parameters.index(RANKS) if RANKS in self.parameters else None
        with progress.stage("Fitting formulas", table.shape[1]) as advance:
            for name, column in table.items():
                values = column.to_numpy(float)
                values = np.where(np.abs(values) < _ROUNDING * self.measured, 0, values)
                # Where a part is a sliver of the run it is mostly noise, and must not steer.
                floor = np.minimum(0.01 * self.measured, 0.25 * np.abs(values).max())
                floor *= self.series.is_run and not exact
                fits[name] = Fit(self.points, values, floor, exact=exact, ranks_axis=ranks_axis)
                advance(1)
        return fits

    @property
    def formula(self) -> str:
        """Of the run time."""
        formulas = (fit.formula for fit in self.summands.values())
        return sum(formulas, Formula((), ())).spelled(self.symbols)

    def _best_grouping(self) -> dict[str, Fit]:
        """Time can pass from one category to another irregularly while their sum is smooth."""

        def error(fits: dict[str, Fit]) -> float:
            misses = sum(fit.misses for fit in fits.values()) / self.measured
            return max(float(np.linalg.norm(misses)), _ROUNDING)

        # Noise can hide a small part that grows, so with measurements a sum must do much better.
        best, margin = self.parts, 0.5 if self.series.is_measured else 1.0
        for grouping in _GROUPINGS if self.series.is_run else ():
            sums = self.fit(self.series.parts.T.groupby(grouping).sum().T)
            best = sums if error(sums) < margin * error(best) else best
        return best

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
        return np.asarray(sum(fit.draws(points, random) for fit in self.summands.values()))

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
