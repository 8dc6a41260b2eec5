"""`screen`: Synthetic Perturbation Tuning in simulation."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Unpack

import numpy as np
import pandas as pd

from simspt.analysis.order_stability import order_warnings
from simspt.analysis.session import Options, open_replay
from simspt.analysis.tuning import advice, tables
from simspt.analysis.tuning.experiment import Experiment
from simspt.analysis.tuning.factors import (
    Factor,
    Treatment,
    choose_factors,
    find_again,
    own_time,
    parse_treatment,
)
from simspt.analysis.tuning.measurement import Measurement, measure
from simspt.analysis.tuning.plan import Step, make_plan
from simspt.analysis.tuning.responses import parse_response
from simspt.engine.replay import Replay
from simspt.engine.scenario import Change, Scenario
from simspt.loading import Run, load
from simspt.results import Result
from simspt.units import NS_PER_S

_OWN_SHARE_OF_A_WRAPPER = 0.25
_CANDIDATES_IF_CHEAP, _CANDIDATES_OTHERWISE = 32, 8


@dataclass(frozen=True, eq=False, kw_only=True)
class Screening(Result):
    """docs/screen.md describes each table's columns."""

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
    graph, high_level = load(run), parse_treatment(treatment)
    named = [factor] if isinstance(factor, str) else list(factor or ())
    opened = [open_replay(each, what_if, **options) for each in (graph, *graph.repeats)]
    factors = choose_factors(opened[0][0].bursts, by, named, high_level)
    path = os.fspath(run) if isinstance(run, str | os.PathLike) else "RUN.sspt"
    window = options.get("window", "mpi")
    return screen_replays(opened, factors, high_level, path, window, response, prescreen)


def screen_replays(
    opened: Sequence[tuple[Replay, Change]],
    factors: Sequence[Factor],
    treatment: Treatment,
    path: str,
    window: str,
    response: str = "time",
    prescreen: bool = True,
) -> Screening:
    """`opened` has each recording of a run. `path` and `window` go into the advice."""
    while True:
        orders = [replay.order for replay, _ in opened]
        recordings = _measure_all(opened, factors, treatment, response, prescreen)
        result = _summarise(recordings, path, window)
        # A free order that stalls gives way for good, and figures from two orders must not mix.
        if orders == [replay.order for replay, _ in opened]:
            return result


def _measure_all(
    opened: Sequence[tuple[Replay, Change]],
    factors: Sequence[Factor],
    treatment: Treatment,
    response: str,
    prescreen: bool,
) -> list[Measurement]:
    recordings: list[Measurement] = []
    for replay, change in opened:
        experiment = Experiment(replay, change, parse_response(replay.bursts, response))
        if recordings:
            factors = find_again(list(recordings[0].effects), replay.bursts)
        sift = prescreen and not experiment.response.synchronisations
        recordings.append(measure(experiment, factors, treatment, sift=sift))
    return recordings


def _summarise(recordings: Sequence[Measurement], path: str, window: str) -> Screening:
    """All comes from the first recording, except for the intervals."""
    first, experiments = recordings[0], [recording.experiment for recording in recordings]
    experiment, replay = first.experiment, first.experiment.replay
    table = tables.factor_table(recordings)
    contenders = _contenders(first)
    interactions, steps = first.interactions(), _plan(first, contenders)
    run_times = np.array([each.run_time for each in experiments]) / NS_PER_S
    contender_ids = [factor.id for factor in contenders]
    synchronisations, idle_effects = tables.idle_tables(first)
    can_verify = experiment.response.is_run_time and not experiment.what_if
    unstable = order_warnings(replay, experiment.what_if)
    return Screening(
        baseline_s=float(run_times[0]),
        baseline_interval_s=tuple(tables.spread(run_times).tolist()) if experiments[1:] else None,
        response=experiment.response.name,
        response_s=experiment.baseline / NS_PER_S,
        treatment=str(first.treatment),
        design=first.design.name,
        method=replay.method,
        scenarios=sum(each.scenarios for each in experiments),
        recordings=len(recordings),
        aliasing_s=first.aliasing / NS_PER_S if first.aliasing > 0 else None,
        factors=table,
        interactions=tables.interaction_table(interactions),
        dropped=tables.dropped_table(first),
        prescreening=advice.prescreen_note(first.prescreen),
        synchronisations=synchronisations,
        idle_effects=idle_effects,
        plan=tables.plan_table(steps),
        verify_command=advice.verify_command(replay.graph, path, steps, window)
        if can_verify
        else None,
        conclusion=advice.conclusion(experiment, table[table.id.isin(contender_ids)], steps),
        _contenders=contender_ids,
        warnings=[*dict.fromkeys(w for e in experiments for w in e.replay.warnings), *unstable],
    )


def _contenders(measured: Measurement) -> list[Factor]:
    """The factors worth naming. `main` gains the most of any region, but that is no advice."""
    bursts = measured.experiment.replay.bursts
    is_wrapper = own_time(bursts) < _OWN_SHARE_OF_A_WRAPPER * bursts.site_time
    is_wrapper &= bursts.graph.ordered  # What holds tasks is the program that they all run.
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
