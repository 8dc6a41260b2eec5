"""`screen`: Synthetic Perturbation Tuning in simulation."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Unpack

import numpy as np
import pandas as pd

from simspt.analysis.designs import mean_interval
from simspt.analysis.ensemble import Ensemble, Options, analysed
from simspt.analysis.gpu.step_times import forecast_steps
from simspt.analysis.pooling import by_falling, mean
from simspt.analysis.results import Result
from simspt.analysis.screen.advice import Advisor
from simspt.analysis.screen.experiment import Experiment, parse_response
from simspt.analysis.screen.factors import (
    Factor,
    Treatment,
    choose_factors,
    outermost,
    parse_treatment,
)
from simspt.analysis.screen.measurement import Measurement, Prescreen
from simspt.analysis.screen.plan import PlanStep, conclusion, make_plan, verify_command
from simspt.analysis.screen.readings import GainBounds
from simspt.analysis.screen.storage import limiting_storage
from simspt.analysis.stability import any_order_warnings
from simspt.analysis.wrappers import wrappers
from simspt.engine.scenario import Scenario
from simspt.formats import Run
from simspt.support.arrays import Array
from simspt.support.units import NS_PER_S

_FIGURES = ("effect", "gain", "ceiling")
_OF_WAITING = ("idle", "all")  # These responses go by operation, so they need the whole run.


@dataclass(frozen=True, eq=False, kw_only=True)
class Screening(Result):
    """docs/results.md describes each table's columns."""

    baseline_s: float  # Run time with the what-if, and no factor treated.
    baseline_interval_s: tuple[float, float] | None
    steps: int | None  # Of a GPU run that marks them; and the mean one, with the what-if.
    step_s: float | None
    response: str  # What effects, gains and ceilings are changes in.
    response_s: float
    treatment: str
    design: str
    method: str
    scenarios: int
    recordings: int
    aliasing_s: float | None
    factors: pd.DataFrame
    bounds_from: list[str]
    interactions: pd.DataFrame
    dropped: pd.DataFrame
    prescreening: str | None
    synchronisations: pd.DataFrame
    idle_effects: pd.DataFrame
    remedies: pd.DataFrame
    plan: pd.DataFrame
    verify_command: str | None
    conclusion: str
    _contenders: list[str] = field(repr=False)  # The ids of the factors worth naming.


def screen(
    run: Run,
    what_if: Scenario | None = None,
    *,
    by: str | None = None,
    factor: str | Sequence[str] | None = None,
    treatment: str = "10%",
    response: str = "time",
    prescreen: bool = True,
    **options: Unpack[Options],
) -> Screening:
    """Rank code points by what speeding them up would save.

    `by` is a kind of site, and `factor` names sites or machine parameters. `treatment` is a
    slowdown or a delay. `response` is `time`, `idle`, `idle:SITE`, `rank:N` or `all`. The other
    options are those of `predict`.
    """
    high_level = parse_treatment(treatment)
    named = [factor] if isinstance(factor, str) else list(factor or ())
    path = os.fspath(run) if isinstance(run, str | os.PathLike) else "RUN.sspt"

    def analyse(ensemble: Ensemble) -> Screening:
        factors = choose_factors(ensemble, by, named, high_level)
        factors += [] if by or named else limiting_storage(ensemble, high_level)
        return screen_ensemble(ensemble, factors, high_level, path, response, prescreen)

    return analysed(
        analyse, run, what_if, options, folds=not response.lower().lstrip().startswith(_OF_WAITING)
    )


def screen_ensemble(
    ensemble: Ensemble,
    factors: Sequence[Factor],
    treatment: Treatment,
    path: str,
    response: str = "time",
    prescreen: bool = True,
) -> Screening:
    """Screen the mean of the recordings. `path` goes into the advice."""
    experiment = Experiment(ensemble, parse_response(ensemble.bursts, response))
    sift = prescreen and not experiment.response.synchronisations
    measured = Measurement(experiment, factors, treatment, sift=sift)
    contenders = _contenders(measured)
    interactions, steps = measured.interactions(), make_plan(measured, contenders)
    bounds = GainBounds(measured, [step.speedups for step in steps])
    table, sifted = _factor_table(measured, bounds), measured.prescreen.sparing(bounds.may_matter)
    interval = None
    if len(ensemble) > 1:
        interval = tuple(mean_interval(experiment.run_times / NS_PER_S).clip(min=0).tolist())
    contender_ids = [factor.id for factor in contenders]
    synchronisations, idle_effects = idle_tables(measured)
    can_verify = experiment.response.is_run_time and not any(ensemble.changes)
    check = verify_command(ensemble.typical, path, steps, experiment.run_time)
    unstable, advisor = any_order_warnings(ensemble), Advisor(measured, contenders)
    reasons = advisor.reasons()
    table["why"] = [reasons.get(factor, "") for factor in table.id]
    remedies, remedy_doubts = advisor.remedies()
    forecast = forecast_steps(ensemble, is_in_doubt=False)
    return Screening(
        baseline_s=experiment.run_time / NS_PER_S,
        baseline_interval_s=interval,
        steps=forecast.steps,
        step_s=forecast.predicted_step_s,
        response=experiment.response.name,
        response_s=experiment.baseline / NS_PER_S,
        treatment=str(treatment),
        design=measured.design_name,
        method=ensemble.method,
        scenarios=experiment.scenarios,
        recordings=len(ensemble),
        aliasing_s=measured.aliasing / NS_PER_S if measured.aliasing > 0 else None,
        factors=table,
        bounds_from=list(dict.fromkeys([*bounds.causes, *remedy_doubts])),
        interactions=interactions,
        dropped=_dropped_table(sifted),
        prescreening=sifted.note,
        synchronisations=synchronisations,
        idle_effects=idle_effects,
        remedies=remedies,
        plan=_plan_table(steps, bounds),
        verify_command=check if can_verify else None,
        conclusion=conclusion(experiment, table[table.id.isin(contender_ids)], steps),
        _contenders=contender_ids,
        warnings=[*ensemble.warnings, *unstable],
    )


def _contenders(measured: Measurement) -> list[Factor]:
    """The factors worth naming. `main` gains the most of any region, but that is no advice."""
    is_wrapper = wrappers(measured.experiment.work)
    factors = [factor for factor in measured.effects if factor.can_speed_up]
    factors = outermost(measured.experiment.ensemble.typical.graph, factors)
    return [f for f in factors if not (f.target and is_wrapper[f.target.site])] or factors


def _factor_table(measured: Measurement, bounds: GainBounds) -> pd.DataFrame:
    """By falling gain, with intervals if there are several recordings."""
    factors, recordings = list(measured.effects), measured.experiment.work
    computation = mean(each.work.sum() + each.delay.sum() for each in recordings)
    rows = [(measured.effects[f][0], *measured.gains[f][:2]) for f in factors]
    figures = np.array(rows, float).reshape(len(factors), len(_FIGURES)) / NS_PER_S
    times = np.array([factor.time for factor in factors], float)
    all_sites, unknown = measured.experiment.ensemble.typical.graph.sites, [np.nan, np.nan]
    sites = [all_sites[factor.target.site] if factor.target else None for factor in factors]
    table = pd.DataFrame(
        {
            "id": [factor.id for factor in factors],
            "name": [factor.name for factor in factors],
            "kind": [factor.kind for factor in factors],
            "time_s": times / NS_PER_S,
            "time_share": times / (computation or np.nan),
            **{f"{figure}_s": figures[:, i] for i, figure in enumerate(_FIGURES)},
            "ceiling_speedup": [measured.gains[factor].ceiling_speedup for factor in factors],
            "gain_bounds_s": [bounds.gain.get(factor, unknown) for factor in factors],
            "ceiling_bounds_s": [bounds.ceiling.get(factor, unknown) for factor in factors],
            "module": [site and site.module for site in sites],
            "file": [site and site.file for site in sites],
            "line": pd.array([site and site.line for site in sites], "Int64"),
        }
    )
    if len(recordings) > 1:
        intervals = _intervals(measured)
        for i, figure in enumerate(_FIGURES):
            table[f"{figure}_interval_s"] = intervals[:, i].tolist()
    table["most"] = [high for _, high in table["ceiling_bounds_s"]]
    return by_falling(table, "gain_s", "ceiling_s", "most", "effect_s", "time_s").drop(
        columns="most"
    )


def _intervals(measured: Measurement) -> Array:
    """By factor and figure. Student's limits are cut off where the figure cannot go."""
    intervals = mean_interval(measured.by_recording() / NS_PER_S)
    effect, gain, ceiling = intervals.swapaxes(0, 1)
    ceiling[:] = ceiling.clip(min=0)
    if measured.experiment.is_convex(measured.effects):  # More work then never shortens the run.
        gain[:] = gain.clip(min=0)
        effect[:] = effect.clip(max=0) if measured.treatment.slowdown < 0 else effect.clip(min=0)
    return intervals


def _dropped_table(sifted: Prescreen) -> pd.DataFrame:
    dropped = [(factor, "slack", 0.0) for factor in sifted.off_path]
    dropped += [(factor, "tiny", bound) for factor, bound in sifted.tiny.items()]
    rows = [(f.id, f.name, f.time / NS_PER_S, why, bound / NS_PER_S) for f, why, bound in dropped]
    return pd.DataFrame(rows, columns=["id", "name", "time_s", "reason", "bound_s"])


def _plan_table(steps: Sequence[PlanStep], bounds: GainBounds) -> pd.DataFrame:
    """A row for each factor of each step."""
    rows = [
        (number, f.id, f.subject, step.speedups[f], step.gain / NS_PER_S, step.takes_over, limits)
        for number, (step, limits) in enumerate(zip(steps, bounds.steps, strict=True), start=1)
        for f in step.factors
    ]
    columns = ["step", "id", "name", "speedup", "cumulative_gain_s", "takes_over"]
    return pd.DataFrame(rows, columns=[*columns, "cumulative_gain_bounds_s"])


def idle_tables(measured: Measurement) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The idle time at each synchronisation, and each factor's effect on it."""
    experiment = measured.experiment
    graph = experiment.ensemble.typical.graph
    sites = [graph.sites[site] for site in experiment.response.synchronisations]
    idle = experiment.tidy(experiment.baselines[1:]) / NS_PER_S
    longest_first = np.argsort(-idle, kind="stable").tolist()
    effects = [
        (factor.id, factor.name, sites[i].id, sites[i].name, by_column[1 + i] / NS_PER_S)
        for factor, by_column in measured.effects.items()
        for i in longest_first
    ]
    waits = [(sites[i].id, sites[i].name, idle[i]) for i in longest_first]
    return (
        pd.DataFrame(waits, columns=["id", "name", "idle_s"]),
        pd.DataFrame(effects, columns=["id", "name", "at", "at_name", "effect_s"]),
    )
