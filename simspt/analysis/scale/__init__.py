"""`scale`: formulas for a program's lost cycles, and what they say about larger runs."""

import glob
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd

from simspt.analysis.ensemble import Options, split_options
from simspt.analysis.results import Result
from simspt.analysis.scale.fit import ENOUGH_POINTS, FEWEST_POINTS
from simspt.analysis.scale.limit import Limit, find_limit
from simspt.analysis.scale.model import ScalingModel, crossover_line, crossovers, intervals
from simspt.analysis.scale.regimes import FitSum
from simspt.analysis.scale.runs import Runs, leading_sites
from simspt.analysis.scale.series import extrap_series
from simspt.analysis.scale.study import ScalingStudy
from simspt.engine.options import ReplayOptions, in_one_order
from simspt.engine.scenario import Scenario
from simspt.formats import Run
from simspt.formats.extrap import is_extrap
from simspt.support.arrays import Array
from simspt.support.errors import InputError
from simspt.support.text import counted, percent

MOST_TARGETS = 1000
_POOR_FIT = 0.1


@dataclass(frozen=True, eq=False, kw_only=True)
class Scaling(Result):
    """docs/scale.md describes each table's columns."""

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
    programs = [_listed(runs), *([others] if (others := _listed([against])) else [])]
    scenario, replay_options = split_options(what_if, options)
    studies = in_one_order(
        lambda chosen: [_study(each, asked, metric, scenario, chosen) for each in programs],
        replay_options,
    )
    studies[0].check_targets()
    if len(studies) == 1:
        return _summary(studies[0])
    first, second = studies
    axis, line = crossover_line(first.model, second.model)
    try:
        second.check_targets()
    except InputError as error:
        raise InputError(f"--against: {error}") from None
    line = _sound_stretch(line, first.is_sound(line) & second.is_sound(line))
    return _summary(
        first,
        crossovers=crossovers(first.model, second.model, axis, line),
        crossovers_sought=line[[0, -1], axis].tolist() if len(line) else None,
        against=_summary(second),
    )


def _sound_stretch(line: Array, is_sound: Array) -> Array:
    """The first unbroken stretch of sound points."""
    start = int(is_sound.argmax())
    return line[start:][np.logical_and.accumulate(is_sound[start:])]


def _checked(at: Mapping[str, float | Sequence[float]]) -> dict[str, list[float]]:
    if not isinstance(at, Mapping):
        raise InputError('`at` takes a mapping, as in at={"ranks": 1024}.')
    asked = {}
    for name, given in at.items():
        try:
            asked[name] = [float(value) for value in np.atleast_1d(given).tolist()]
        except ValueError:
            asked[name] = []
        if not asked[name] or not all(0 < value < 1e30 for value in asked[name]):
            raise InputError(f"--at {name} takes numbers above 0, as in --at {name}=1024.")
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


def _study(
    inputs: list[Any],
    asked: Mapping[str, Sequence[float]],
    metric: str | None,
    what_if: Scenario,
    options: ReplayOptions,
) -> ScalingStudy:
    files = [Path(run) for run in inputs if isinstance(run, str | os.PathLike)]
    if not any(map(is_extrap, files)):
        if metric:
            raise InputError("--metric applies only to an Extra-P file. Leave it out.")
        runs = Runs(inputs, asked, what_if, options)
        return ScalingStudy(runs.series(), asked, runs)
    if len(inputs) > 1:
        raise InputError("An Extra-P file holds all of its points. Give it alone.")
    if what_if or options != ReplayOptions():
        raise InputError("An Extra-P file holds no run to replay. Leave out the replay's options.")
    return ScalingStudy(extrap_series(files[0], metric), asked)


def _summary(study: ScalingStudy, **comparison: Any) -> Scaling:
    model, runs = study.model, study.runs
    last = np.concatenate([model.points, model.targets()])[-1:]
    random = np.random.default_rng(0)
    draws = {name: fit.draws(last, random) for name, fit in model.parts.items()}
    models = _formula_table(model, model.parts, last, draws).rename(columns={"key": "category"})
    site_fits = model.fit(model.series.sites[leading_sites(model.series)])
    site_draws = {name: fit.draws(last, random) for name, fit in site_fits.items()}
    sites = _formula_table(model, site_fits, last, site_draws).rename(columns={"key": "id"})
    if runs:
        sites = sites.merge(runs.scaling_test(list(sites.id)), on="id", how="left")
        sites.insert(1, "name", sites.pop("name"))
    predictions = study.predictions()
    other = comparison.get("against")
    warnings = [*model.warnings, *study.warnings, *_doubts(model, predictions)]
    warnings += [f"--against: {w}" for w in (other.warnings if other else ()) if w not in warnings]
    return Scaling(
        parameters=dict(zip(model.symbols, model.parameters, strict=True)),
        formula=model.formula,
        fitted_as=list(model.summands),
        measurements=model.coordinates(model.points).assign(
            measured_s=model.measured, model_s=model(model.points)
        ),
        models=models,
        sites=sites,
        predictions=predictions,
        regime_changes=study.regime_changes(),
        limit=find_limit(model, last, sites, site_fits, draws, site_draws),
        warnings=warnings,
        **comparison,
    )


def _formula_table(
    model: ScalingModel, fits: Mapping[str, FitSum], last: Array, draws: Mapping[str, Array]
) -> pd.DataFrame:
    rows = [
        (
            key,
            fit.formula.without_dust(model.points).spelled(model.symbols),
            fit.error,
            float(fit(last)[0]),
            intervals(draws[key], fit(last))[0],
            {model.parameters[change.axis]: change.after for change in fit.changes} or None,
        )
        for key, fit in fits.items()
    ]
    columns = ["key", "formula", "error", "predicted_s", "interval_s", "holds_from"]
    return pd.DataFrame(rows, columns=columns)


def _doubts(model: ScalingModel, predictions: pd.DataFrame) -> list[str]:
    """What the measurements cannot say."""
    doubts = []
    for name, values in zip(model.parameters, model.points.T, strict=True):
        if (count := len(set(values))) < ENOUGH_POINTS:
            doubts.append(
                f"{count} values of {name} can show a trend but not its form: several formulas "
                f"fit them{', and none with over two terms is tried' * (count == FEWEST_POINTS)}. "
                f"Trust the interval rather than the formula, or measure {ENOUGH_POINTS} values."
            )
    last = {c.axis: c for fit in model.summands.values() for c in fit.changes}
    doubts += [
        f"The last regime has {counted(change.values, 'value')} of {model.parameters[axis]}, too "
        f"few to fix its form. Trust the interval rather than the formula, or measure more."
        for axis, change in last.items()
        if change.values <= FEWEST_POINTS
    ]
    for name, fit in model.parts.items():
        matters = (model.series.parts[name] / model.measured).max() > 0.05
        label = name.replace("_", " ") if model.series.is_run else name
        if matters and not fit.changes and fit.error > _POOR_FIT:
            doubts.append(
                f"No formula fits {label} well: a point left out is missed by about "
                f"{percent(fit.error)}. Its behaviour may change between the points measured."
            )
    if len(predictions):
        parts = sum(fit(model.targets())[-1] for fit in model.parts.values())
        if abs(parts / (predictions.predicted_s.iloc[-1] or 1) - 1) > _POOR_FIT:
            doubts.append(
                "The categories do not add up to the prediction: their sum is more regular than "
                "they are, and was fitted directly. Trust it more than the split."
            )
        low, high = predictions.interval_s.iloc[-1]
        if high > 4 * low:
            doubts.append(
                "These measurements do not fix the run time that far out: its interval spans "
                "more than a factor of 4. Measure nearer to the target."
            )
    return doubts
