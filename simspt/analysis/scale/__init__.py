"""`scale`: formulas for a program's lost cycles, and what they say about larger runs."""

import glob
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd

from simspt.analysis.ensemble import Options, split_options
from simspt.analysis.results import Result
from simspt.analysis.scale.formulas import RANKS, Asked, moved
from simspt.analysis.scale.model import COMPUTATION, POOR_FIT, TAILS, Projection, ScalingModel
from simspt.analysis.scale.network import RunsModel
from simspt.analysis.scale.regimes import FitSum
from simspt.analysis.scale.series import Runs, extrap_series
from simspt.engine.options import ReplayOptions, in_one_order
from simspt.engine.scenario import Scenario
from simspt.formats import Run, detect
from simspt.formats.extrap import is_extrap
from simspt.support.arrays import Array
from simspt.support.errors import Caveat, InputError, Topic
from simspt.support.reading import located

MOST_TARGETS = 1000
_LARGEST_TARGET = 1e30
_CROSSOVER_REACH = 64  # How many times beyond the last measurement a crossover is sought.
_NOTHING = 1e-9  # Of the run time.
_WORKINGS = ["fit", "draws"]  # Columns that the limit is found from, and that results leave out.
_STRONG = -0.25  # Work that falls faster than this power of the ranks is being shared out.


@dataclass(frozen=True)
class Limit:
    """What costs the most at the last point predicted, or else at the last one measured."""

    category: str
    share: float  # Of the run time there.
    chance: float  # That it is the largest, given how loosely the data fix the formulas.
    site: str | None
    site_id: str | None
    site_chance: float | None


@dataclass(frozen=True, eq=False, kw_only=True)
class Scaling(Result):
    """docs/results.md describes each table's columns."""

    parameters: dict[str, str]  # What each symbol in the formulas stands for.
    formula: str  # Of the run time.
    fitted_as: list[str]  # The parts whose formulas add up to it.
    measurements: pd.DataFrame
    models: pd.DataFrame
    sites: pd.DataFrame
    predictions: pd.DataFrame
    regime_changes: pd.DataFrame
    limit: Limit | None
    crossovers: pd.DataFrame | None = None
    crossovers_sought: list[float] | None = None  # The first and last value searched.
    against: "Scaling | None" = None


def scale(
    *runs: Run | Sequence[Run],
    at: Mapping[str, float | Sequence[float]] | None = None,
    against: Run | Sequence[Run] = (),
    metric: str | None = None,
    what_if: Scenario | None = None,
    **options: Unpack[Options],
) -> Scaling:
    """Fit runs at a few rank counts or problem sizes, and predict at others.

    `at` gives values by parameter, as in `{"ranks": [256, 1024]}`. `against` is the runs of another
    implementation. One Extra-P file can stand for either. The other options are `predict`'s.
    """
    asked = _checked(at or {})
    inputs = [_listed(runs), *([others] if (others := _listed([against])) else [])]
    scenario, replay_options = split_options(what_if, options)
    programs = in_one_order(
        lambda chosen: [_fitted(each, asked, metric, scenario, chosen) for each in inputs],
        replay_options,
    )
    programs[0].check_targets()
    return _comparison(*programs) if others else _summary(programs[0])


def _checked(at: Mapping[str, float | Sequence[float]]) -> dict[str, list[float]]:
    if not isinstance(at, Mapping):
        raise InputError('`at` takes a mapping, as in at={"ranks": 1024}.')
    asked = {}
    for name, given in at.items():
        try:
            asked[name] = [float(value) for value in np.atleast_1d(given).tolist()]
        except ValueError:
            asked[name] = []
        if not asked[name] or not all(0 < value < _LARGEST_TARGET for value in asked[name]):
            raise InputError(
                f"--at {name} takes numbers above 0 and below 1e30, as in --at {name}=1024."
            )
        if name == "ranks" and not all(value.is_integer() for value in asked[name]):
            raise InputError("--at ranks takes whole numbers.")
    if (count := math.prod(map(len, asked.values()))) > MOST_TARGETS:
        raise InputError(f"--at asks for {count:,} points; the limit is {MOST_TARGETS:,}.")
    return asked


def _listed(runs: Sequence[Any]) -> list[Any]:
    """One flat list, with patterns such as `runs/*.sspt` filled in."""
    listed = []
    for run in runs:
        if isinstance(run, list | tuple):
            listed += _listed(run)
        elif isinstance(run, str) and not Path(run).exists():
            listed += sorted(glob.glob(run)) or [run]  # noqa: PTH207
        else:
            listed.append(run)
    return listed


def _fitted(
    inputs: list[Any], asked: Asked, metric: str | None, what_if: Scenario, options: ReplayOptions
) -> ScalingModel:
    files = [Path(run) for run in inputs if isinstance(run, str | os.PathLike)]
    is_named = any(map(is_extrap, files))
    if not is_named and not (len(inputs) == 1 and any(map(_holds_no_run, files))):
        if metric:
            raise InputError("--metric applies only to an Extra-P file. Leave it out.")
        return RunsModel(Runs(inputs, what_if, options), asked)
    if len(inputs) > 1:
        raise InputError("An Extra-P file holds all of its points. Give it alone.")
    try:
        series = extrap_series(files[0], metric)
    except InputError as error:
        hint = " scale takes three or more runs, or one Extra-P file." * (not is_named)
        raise InputError(f"{error}{hint}") from None
    if what_if or options != ReplayOptions():
        raise InputError("An Extra-P file holds no run to replay. Leave out the replay's options.")
    return ScalingModel(series, asked)


def _holds_no_run(path: Path) -> bool:
    try:
        detect(path)
    except InputError:
        return path.is_file()
    return False


def _summary(model: ScalingModel) -> Scaling:
    projection = model.projection(model.targets)
    intervals, warnings = projection.intervals, list(model.warnings)
    if not np.isfinite(intervals).all():
        raise InputError("--at lies so far out that the formula overflows. Ask nearer.")
    last, random = np.concatenate([model.points, model.targets])[-1:], np.random.default_rng(0)
    site_fits = model.fit(model.series.sites[model.series.leading_sites()])
    models = _formula_table(model, model.parts, last, random).rename(columns={"id": "category"})
    sites = _formula_table(model, site_fits, last, random)
    if isinstance(model, RunsModel):
        intervals = model.widened(intervals)
        sites = sites.join(model.runs.scaling_test(list(sites.id)))
        sites.insert(1, "name", sites.pop("name"))
        warnings += model.network_caveats()
    predictions = model.coordinates(model.targets).assign(
        predicted_s=projection.values, interval_s=intervals.tolist()
    )
    doubts = [*model.doubts(), *(_doubts(models, predictions) if model.asked else ())]
    warnings += [Caveat(Topic.RESULT, text) for text in doubts]
    return Scaling(
        parameters=dict(zip(model.symbols, model.parameters, strict=True)),
        formula=model.spelled(*model.summands.values()),
        fitted_as=list(model.summands),
        measurements=model.coordinates(model.points).assign(
            measured_s=model.measured, model_s=model(model.points)
        ),
        models=models.drop(columns=_WORKINGS),
        sites=sites.drop(columns=_WORKINGS),
        predictions=predictions,
        regime_changes=model.regime_changes(),
        limit=_limit(model, last, models, sites),
        warnings=warnings,
    )


def _formula_table(
    model: ScalingModel, fits: Mapping[str, FitSum], point: Array, random: np.random.Generator
) -> pd.DataFrame:
    """A row for each fit, with its value and its draws at `point`."""
    rows = []
    for name, fit in fits.items():
        there = Projection(fit(point), fit.draws(point, random))
        if model.asked:  # Otherwise the table shows what the formula makes of the last run.
            there = model.through_measurements(fit, point, there.draws)
        value, interval, draws = there.values[0], there.intervals[0].tolist(), there.draws[:, 0]
        start = {model.parameters[change.axis]: change.after for change in fit.changes} or None
        rows.append((name, model.spelled(fit), fit.error, value, interval, start, fit, draws))
    columns = ["id", "formula", "error", "predicted_s", "interval_s", "holds_from", *_WORKINGS]
    return pd.DataFrame(rows, columns=columns)


def _doubts(models: pd.DataFrame, predictions: pd.DataFrame) -> Iterator[str]:
    """About the last point predictions."""
    if abs(models.predicted_s.sum() / (predictions.predicted_s.iloc[-1] or 1) - 1) > POOR_FIT:
        yield (
            "The categories do not add up to the prediction: their sum is more regular than "
            "they are, and was fitted directly. Trust it more than the split."
        )
    low, high = predictions.interval_s.iloc[-1]
    if high > 4 * low:
        yield (
            "These measurements do not fix the run time that far out: its interval spans "
            "more than a factor of 4. Measure nearer to the target."
        )


def _limit(
    model: ScalingModel, point: Array, models: pd.DataFrame, sites: pd.DataFrame
) -> Limit | None:
    """From the tables at `point`. None if nothing is lost."""
    draws = np.transpose(list(models.draws))
    lost, total = models.predicted_s.to_numpy(copy=True), float(models.predicted_s.sum())
    site: tuple[str | None, str | None, float | None] = None, None, None
    if len(sites):
        start, needed = _ideal_scaling(model, point)
        work = list(model.parts).index(COMPUTATION)
        lost[work] -= needed
        draws[:, work] = (draws[:, work] - needed) * (lost[work] > 0)
        first = float(model.parts[COMPUTATION](start)[0])
        ideal = np.hstack([fit(start) for fit in sites.fit])
        ideal *= needed / first if first else 0
        behind = sites.predicted_s - ideal
        if behind.max() > _NOTHING * total:
            row, leaders = behind.idxmax(), (np.transpose(list(sites.draws)) - ideal).argmax(axis=1)
            site = sites.name[row], sites.id[row], float(np.mean(leaders == row))
    worst = lost.argmax()
    if lost[worst] <= _NOTHING * total:
        return None
    chance = float(np.mean(draws.argmax(axis=1) == worst))
    return Limit(models.category[worst], min(float(lost[worst]) / total, 1), chance, *site)


def _ideal_scaling(model: ScalingModel, point: Array) -> tuple[Array, float]:
    """Where scaling starts, and what each processor would compute at `point` without extra work.

    It starts with the same problem on the fewest ranks or, if they do not vary, with the smallest.
    """
    fit = model.parts[COMPUTATION]
    there = float(fit(point)[0])
    if RANKS not in model.parameters:
        return model.points[:1], there
    axis = model.parameters.index(RANKS)
    fewest, most = model.points[:, axis].min(), model.points[:, axis].max()
    at_fewest, at_most = (fit(moved(point, axis, ranks))[0] for ranks in (fewest, most))
    if at_most < at_fewest * (most / fewest) ** _STRONG:
        there = min(float(at_fewest * fewest / point[0, axis]), there)
    return moved(point, axis, fewest), there


def _comparison(first: ScalingModel, second: ScalingModel) -> Scaling:
    axis, line = _crossover_line(first, second)
    with located("--against"):
        second.check_targets()
    is_sound = first.is_sound(line) & second.is_sound(line)
    start = int(is_sound.argmax())
    line = line[start:][np.logical_and.accumulate(is_sound[start:])]  # The first unbroken stretch.
    crossovers = _crossovers(first, second, axis, line)
    theirs, ours = _summary(second), _summary(first)
    only_theirs = (
        text.about("--against") if isinstance(text, Caveat) else f"--against: {text}"
        for text in theirs.warnings
        if text not in ours.warnings
    )
    return replace(
        ours,
        crossovers=crossovers,
        crossovers_sought=line[[0, -1], axis].tolist() if len(line) else None,
        against=theirs,
        warnings=[*ours.warnings, *only_theirs],
    )


def _crossover_line(first: ScalingModel, second: ScalingModel) -> tuple[int, Array]:
    """Where crossovers are sought: along ranks, or else along the first parameter asked."""
    if first.parameters != second.parameters:
        raise InputError(
            f"The runs vary in {', '.join(first.parameters)}, but those of --against in "
            f"{', '.join(second.parameters)}. Measure both against the same parameters."
        )
    name = next(n for n in (RANKS, *first.asked, *first.parameters) if n in first.parameters)
    axis = first.parameters.index(name)
    known = np.concatenate([first.points, second.points])
    last = np.concatenate([first.points.max(axis=0, keepdims=True), first.targets])[-1]
    end = max(known[:, axis].max() * _CROSSOVER_REACH, *first.asked.get(name, [0]))
    line = np.tile(last, (400, 1))
    line[:, axis] = np.geomspace(known[:, axis].min(), end, len(line))
    return axis, line


def _crossovers(first: ScalingModel, second: ScalingModel, axis: int, line: Array) -> pd.DataFrame:
    """Where on `line` the faster of two programs changes."""
    name, x = first.parameters[axis], line[:, axis]
    ours, theirs = first.projection(line), second.projection(line, seed=1)
    if isinstance(first, RunsModel):
        first.allow_for_load(line, ours.draws)
    if isinstance(second, RunsModel):  # In other draws, as either load may grow without the other.
        second.allow_for_load(line, theirs.draws[1:])
    lead, chance = theirs.values - ours.values, (ours.draws < theirs.draws).mean(axis=0)
    clear = np.flatnonzero((chance < TAILS[0]) | (chance > TAILS[1]))
    rows = []
    for i in np.flatnonzero((lead[:-1] > 0) != (lead[1:] > 0)):
        value = x[i] + (x[i + 1] - x[i]) * lead[i] / (lead[i] - lead[i + 1])
        before, after = clear[clear <= i], clear[clear > i]
        bounds = [x[before[-1]] if len(before) else None, x[after[0]] if len(after) else None]
        rows.append((name, value, bounds, "runs" if lead[i + 1] > 0 else "against"))
    return pd.DataFrame(rows, columns=["parameter", "value", "interval", "faster_beyond"])
