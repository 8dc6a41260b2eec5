"""What `scale` fits: times against parameters, from runs or from an Extra-P file."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from simspt.analysis.scale.fit import FEWEST_POINTS, Scatter
from simspt.analysis.scale.formulas import MOST_PARAMETERS
from simspt.formats.extrap import read_extrap
from simspt.support.arrays import Array
from simspt.support.errors import InputError, suggestion
from simspt.support.reading import quoted
from simspt.support.text import counted

RANKS = "ranks"
_NAMES_FOR_RANKS = ("ranks", "p", "np", "procs", "nprocs", "processes")
_IN_STEP = 0.995  # The correlation of logarithms above which two parameters are one.
_REPEATS_DIFFER = 1.25
_MOST_NOISE_WEIGHT = 6  # Repeats miss the noise that differs from point to point.


@dataclass(frozen=True)
class Series:
    """Each frame has a row for each measurement."""

    points: pd.DataFrame  # A column for each parameter.
    parts: pd.DataFrame  # Seconds that add up to the run time: a column a category or region.
    sites: pd.DataFrame  # Seconds on the critical path: a column a site's id.
    warnings: list[str] = field(default_factory=list)
    is_measured: bool = True  # Or else worked out from a model, without noise.
    # How much of each part and site is due to latency and the other fixed costs of a message.
    latency: pd.DataFrame = field(default_factory=pd.DataFrame)
    # What repetitions show of each part's and site's noise.
    noise: Mapping[str, Scatter] = field(default_factory=dict)

    @property
    def is_run(self) -> bool:
        """Whether the parts are categories of lost cycles."""
        return len(self.sites.columns) > 0

    def averaged(self, parameters: list[str]) -> "Series":
        """One row for each point of `parameters`, in rising order."""
        keys = [self.points[name].to_numpy() for name in parameters]
        total = self.parts.sum(axis=1).groupby(keys)
        warnings = list(self.warnings)
        if (total.max() > _REPEATS_DIFFER * total.min()).any():
            warnings.append(
                f"Runs with the same {' and '.join(parameters)} differ by over 25%, and were "
                "averaged. If they are different cases, tell them apart with record --param; "
                "if different programs, give one of them with --against."
            )
        points, parts, sites, latency = (
            frame.reindex(self.points.index).groupby(keys).mean().reset_index(drop=True)
            for frame in (self.points, self.parts, self.sites, self.latency)
        )
        noise = dict(self.noise)
        if self.is_run:  # Time passes between categories, so all are as noisy as their sum.
            noise = dict.fromkeys(parts, noise_of([group.to_numpy() for _, group in total]))
            for site, column in self.sites.items():
                noise[site] = noise_of([group.to_numpy() for _, group in column.groupby(keys)])
        return replace(
            self,
            points=points,
            parts=parts,
            sites=sites,
            warnings=warnings,
            latency=latency,
            noise=noise,
        )


def noise_of(repetitions: Sequence[Sequence[float] | Array]) -> Scatter:
    """The relative noise in the means of each point's repetitions."""
    repeated = [np.asarray(each) for each in repetitions if len(each) > 1 and np.mean(each)]
    if not repeated:
        return Scatter()
    variance = np.mean([each.var(ddof=1) / each.mean() ** 2 for each in repeated])
    size = np.sqrt(variance * np.mean([1 / len(each) for each in repetitions]))
    weight = min(Scatter().weight + sum(len(each) - 1 for each in repeated), _MOST_NOISE_WEIGHT)
    return Scatter(float(np.hypot(size, Scatter().size)), weight)


def extrap_series(path: Path, metric: str | None) -> Series:
    """The mean of each region's repetitions, for `metric` (default: time, or else the first)."""
    experiment = read_extrap(path)
    metrics = list(experiment.data)
    timed = [name for name in metrics if name.lower() == "time"]
    # In JSON Lines, a slip in one line makes a metric of its own.
    size = {name: sum(map(len, regions.values())) for name, regions in experiment.data.items()}
    complete = [name for name in timed or metrics if size[name] >= FEWEST_POINTS]
    chosen = metric or (complete or timed or metrics)[0]
    if chosen not in metrics:
        hint = suggestion(chosen, metrics) if any(metrics) else "It names none."
        raise InputError(f"{path} has no metric {chosen!r}. {hint}")
    warnings = [
        f"The values in {path.name} are taken as seconds, and their sum over regions as run time."
    ]
    if len(metrics) > 1:
        others = ", ".join(name or "(unnamed)" for name in metrics if name != chosen)
        warnings.append(f"Only the metric {chosen} is fitted. --metric chooses another: {others}.")
    regions = experiment.data[chosen]
    measured = list(dict.fromkeys(point for values in regions.values() for point in values))
    for region, values in regions.items():
        for point in (point for point in measured if point not in values):
            where = ", ".join(
                f"{n}={x:g}" for n, x in zip(experiment.parameters, point, strict=True)
            )
            raise InputError(
                f"{path}: the region {quoted(region)} has no value at {where}, so the run time "
                "there is unknown. Add one; it is 0 if the region did not run."
            )
    points = pd.DataFrame(measured, columns=experiment.parameters)
    if alias := next((n for known in _NAMES_FOR_RANKS for n in points if n.lower() == known), None):
        points = points.rename(columns={alias: RANKS})
    means = pd.DataFrame({r: [np.mean(at[p]) for p in measured] for r, at in regions.items()})
    noise = {region: noise_of(list(values.values())) for region, values in regions.items()}
    return Series(points, means, pd.DataFrame(index=points.index), warnings, noise=noise)


def parameter_named(name: str, parameters: Collection[str]) -> str:
    if name in parameters:
        return name
    if RANKS in parameters and name.lower() in _NAMES_FOR_RANKS:
        return RANKS
    raise InputError(f"The runs have no parameter {name!r}. {suggestion(name, parameters)}")


def free_parameters(
    points: pd.DataFrame, asked: Mapping[str, Sequence[float]]
) -> tuple[list[str], list[str]]:
    """The parameters whose effects the points can tell apart, and warnings about the others."""
    varying = [name for name in points if points[name].nunique() > 1]
    for name, values in asked.items():
        if name not in varying and len(varying) and set(values) != {points[name].iloc[0]}:
            raise InputError(
                f"Every run has {name}={points[name].iloc[0]:g}, so its effect is unknown. "
                f"Add runs at {FEWEST_POINTS - 1} other values."
            )
    for name in varying:
        if points[name].min() <= 0:
            raise InputError(f"{name} must be above 0 to be fitted, not {points[name].min():g}.")
    free: list[str] = []
    warnings = []
    for name in sorted(varying, key=lambda name: (name not in asked, name != RANKS)):
        leader = next((other for other in free if _in_step(points[name], points[other])), None)
        if leader is None:
            free.append(name)
            continue
        if name in asked:
            _check_on_the_line(points, asked, name, leader)
        warnings.append(
            f"{name} moves in step with {leader}, so their effects cannot be told apart: "
            f"the formulas hold only while it goes on doing so."
        )
    _check_enough(points, free)
    return [name for name in points if name in free], warnings


def _in_step(first: pd.Series, second: pd.Series) -> bool:
    return bool(abs(np.corrcoef(np.log(first), np.log(second))[0, 1]) > _IN_STEP)


def _check_on_the_line(
    points: pd.DataFrame, asked: Mapping[str, Sequence[float]], name: str, leader: str
) -> None:
    line = np.polyfit(np.log(points[leader]), np.log(points[name]), 1)
    expected = np.polyval(line, np.log(asked[leader]))
    if np.abs(np.subtract.outer(np.log(asked[name]), expected)).max() > np.log(1.1):
        raise InputError(
            f"{name} moves in step with {leader} in these runs, so it cannot be set apart from it. "
            f"Ask for {leader} alone, or add runs that vary one without the other."
        )


def _check_enough(points: pd.DataFrame, free: list[str]) -> None:
    for name in free or [points.columns[0]]:
        if (count := points[name].nunique()) < FEWEST_POINTS:
            raise InputError(
                f"A formula needs at least {FEWEST_POINTS} different values of {name}, and the "
                f"runs have {count}. Add {counted(FEWEST_POINTS - count, 'more run')} at others."
            )
    if len(free) > MOST_PARAMETERS:
        raise InputError(
            f"The runs differ in {len(free)} parameters ({', '.join(free)}); "
            f"the limit is {MOST_PARAMETERS}. Hold the others fixed."
        )
