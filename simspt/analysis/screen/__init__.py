"""`screen`: Synthetic Perturbation Tuning in simulation."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Unpack

import pandas as pd

from simspt.analysis.designs import mean_interval
from simspt.analysis.ensemble import Ensemble, Options, analysed
from simspt.analysis.pooling import mean
from simspt.analysis.results import Result
from simspt.analysis.screen import advice, tables
from simspt.analysis.screen.experiment import Experiment
from simspt.analysis.screen.factors import (
    Factor,
    Treatment,
    choose_factors,
    own_time,
    parse_treatment,
)
from simspt.analysis.screen.measurement import Measurement, measure
from simspt.analysis.screen.plan import Step, make_plan
from simspt.analysis.screen.responses import parse_response
from simspt.analysis.stability import any_order_warnings
from simspt.engine.scenario import Scenario
from simspt.formats import Run
from simspt.support.units import NS_PER_S

_OWN_SHARE_OF_A_WRAPPER = 0.25
_CANDIDATES_IF_CHEAP, _CANDIDATES_OTHERWISE = 32, 8


@dataclass(frozen=True, eq=False, kw_only=True)
class Screening(Result):
    """docs/results.md describes each table's columns."""

    baseline_s: float  # Run time with the what-if, and no factor treated.
    baseline_interval_s: tuple[float, float] | None
    response: str  # What effects, gains and ceilings are changes in.
    response_s: float
    treatment: str
    design: str
    method: str
    scenarios: int
    recordings: int
    aliasing_s: float | None
    factors: pd.DataFrame
    interactions: pd.DataFrame
    dropped: pd.DataFrame
    prescreening: str | None
    synchronisations: pd.DataFrame
    idle_effects: pd.DataFrame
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
        factors = choose_factors(ensemble.bursts, by, named, high_level)
        return screen_ensemble(ensemble, factors, high_level, path, response, prescreen)

    return analysed(analyse, run, what_if, options)


def screen_ensemble(
    ensemble: Ensemble,
    factors: Sequence[Factor],
    treatment: Treatment,
    path: str,
    response: str = "time",
    prescreen: bool = True,
) -> Screening:
    """Screen the mean of the recordings. `path` goes into the advice."""
    measured = parse_response(ensemble.bursts, response)
    sift = prescreen and not measured.synchronisations
    measurement = measure(Experiment(ensemble, measured), factors, treatment, sift=sift)
    return _summarise(measurement, path, ensemble.typical.options.window)


def _summarise(measured: Measurement, path: str, window: str) -> Screening:
    experiment, ensemble = measured.experiment, measured.experiment.ensemble
    table = tables.factor_table(measured)
    contenders = _contenders(measured)
    interactions, steps = measured.interactions(), _plan(measured, contenders)
    run_times = experiment.run_times / NS_PER_S
    contender_ids = [factor.id for factor in contenders]
    synchronisations, idle_effects = tables.idle_tables(measured)
    can_verify = experiment.response.is_run_time and not any(ensemble.changes)
    unstable = any_order_warnings(ensemble)
    return Screening(
        baseline_s=experiment.run_time / NS_PER_S,
        baseline_interval_s=tuple(mean_interval(run_times).tolist()) if len(ensemble) > 1 else None,
        response=experiment.response.name,
        response_s=experiment.baseline / NS_PER_S,
        treatment=str(measured.treatment),
        design=measured.design.name,
        method=ensemble.method,
        scenarios=experiment.scenarios,
        recordings=len(ensemble),
        aliasing_s=measured.aliasing / NS_PER_S if measured.aliasing > 0 else None,
        factors=table,
        interactions=tables.interaction_table(interactions),
        dropped=tables.dropped_table(measured),
        prescreening=advice.prescreen_note(measured.prescreen),
        synchronisations=synchronisations,
        idle_effects=idle_effects,
        plan=tables.plan_table(steps),
        verify_command=advice.verify_command(ensemble.typical.graph, path, steps, window)
        if can_verify
        else None,
        conclusion=advice.conclusion(experiment, table[table.id.isin(contender_ids)], steps),
        _contenders=contender_ids,
        warnings=[*ensemble.warnings, *unstable],
    )


def _contenders(measured: Measurement) -> list[Factor]:
    """The factors worth naming. `main` gains the most of any region, but that is no advice."""
    recordings = measured.experiment.ensemble.bursts
    whole_time = mean(bursts.site_time for bursts in recordings)
    is_wrapper = mean(map(own_time, recordings)) < _OWN_SHARE_OF_A_WRAPPER * whole_time
    is_wrapper &= recordings[0].graph.ordered  # What holds tasks is the program that they all run.
    factors = [factor for factor in measured.effects if factor.can_speed_up]
    return [f for f in factors if not (f.target and is_wrapper[f.target.site])] or factors


def _plan(measured: Measurement, contenders: Sequence[Factor]) -> list[Step]:
    """From those that gain the most now, and the largest, which may take over later."""
    count = _CANDIDATES_IF_CHEAP if measured.experiment.is_cheap else _CANDIDATES_OTHERWISE
    by_size = sorted(contenders, key=lambda factor: -factor.time if factor.target else 0)
    by_promise = sorted(
        by_size, key=lambda f: -max(measured.gains[f].at_probe, abs(measured.effects[f][0]))
    )
    return make_plan(measured.experiment, [*dict.fromkeys(by_promise[:count] + by_size[:count])])
