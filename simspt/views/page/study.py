"""Everything that a report shows, worked out on one shared replay."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from simspt.analysis.ensemble import Ensemble
from simspt.analysis.explain import Explanation, explain_executions
from simspt.analysis.explain.execution import Execution
from simspt.analysis.explain.phases import iteration_table
from simspt.analysis.pooling import mean
from simspt.analysis.screen import Screening, screen_ensemble
from simspt.analysis.screen.experiment import RUN_TIME, Experiment
from simspt.analysis.screen.factors import Factor, choose_factors
from simspt.engine.options import ReplayOptions
from simspt.engine.replay import Replay
from simspt.engine.scenario import Change
from simspt.graph.graph import Graph
from simspt.graph.tables import RunKind
from simspt.support import progress
from simspt.support.arrays import Array
from simspt.support.units import NS_PER_S
from simspt.views.page.comparisons import (
    TREATMENT,
    Machines,
    against_synchronisations,
    on_other_machines,
)
from simspt.views.page.grids import Grid, iteration_grid, shift_grid
from simspt.views.page.request import Request
from simspt.views.page.sliders import Sliders, replay_sliders
from simspt.views.page.timeline import timeline_view

_LEADERS, _HEAT_MAPS = 5, 3
_MINOR = 0.02  # Of the first leader's time.


@dataclass(frozen=True, eq=False)
class Study:
    request: Request
    replay: Replay  # Of the typical recording, as are the timelines, the shift and the iterations.
    recordings: int
    method: str
    screening: Screening | None  # None if no site takes any time.
    explanation: Explanation
    baseline_s: float
    timelines: list[dict[str, Any]]  # Without the what-if, and with it if there is one.
    shift: Grid | None
    iterations: dict[Factor, Grid]
    sliders: Sliders
    synchronisations: pd.DataFrame | None
    machines: Machines | None
    warnings: list[str]

    @property
    def findings(self) -> list[str]:
        advice = [self.screening.conclusion] if self.screening else []
        return [*advice, *self.explanation.findings["text"]]

    @property
    def is_task_graph(self) -> bool:
        return self.replay.graph.kind is RunKind.TASKS

    @property
    def is_aggregated(self) -> bool:
        return any("cells" in view for view in self.timelines)


def make_study(graph: Graph, request: Request, options: ReplayOptions) -> Study:
    ensemble = Ensemble(graph, request.what_if, options)
    ensemble.keep_typical_samples()
    replay, change = ensemble.typical, ensemble.changes[0]
    screening = _screen(ensemble, request)
    leaders = _leaders(ensemble, screening) if screening else []
    has_ranks = graph.kind is not RunKind.TASKS
    by = None if request.by == "lock" else request.by
    timelines, shift, execution = _draw(replay, change, by)
    others = list(ensemble)[1:]
    baselines = [timelines[0]["runTime"], *(r.timeline(Change()).run_time for r, _ in others)]
    explanation = explain_executions(
        [execution, *(Execution(*other, by) for other in others)], method=ensemble.method
    )
    iterations = {}
    if has_ranks and (period := explanation.period):
        for factor in leaders[:_HEAT_MAPS]:
            times = iteration_table(execution, period, factor.id, sparse=True)
            iterations[factor] = iteration_grid(times, graph.ranks, period.iterations)
    del execution  # Its steps are as large as the replays to come.
    # Taken now, as the machines that the report goes on to try have caveats of their own.
    warnings = list(dict.fromkeys([*(screening.warnings if screening else ()), *ensemble.warnings]))
    return Study(
        request=request,
        replay=replay,
        recordings=len(ensemble),
        screening=screening,
        explanation=explanation,
        baseline_s=mean(baselines) / NS_PER_S,
        timelines=timelines,
        shift=shift if has_ranks else None,
        iterations=iterations,
        synchronisations=against_synchronisations(ensemble, leaders),
        sliders=replay_sliders(Experiment(ensemble, RUN_TIME), leaders),
        machines=on_other_machines(ensemble),
        method=ensemble.method,
        warnings=warnings,
    )


def _screen(ensemble: Ensemble, request: Request) -> Screening | None:
    if not any(bursts.site_time.any() for bursts in ensemble.bursts):
        return None
    factors = choose_factors(ensemble, request.by, (), TREATMENT)
    return screen_ensemble(ensemble, factors, TREATMENT, request.path or "RUN.sspt")


def _leaders(ensemble: Ensemble, screening: Screening) -> list[Factor]:
    """The plan's first steps, the site that a profiler would name, and then the best gains."""
    factors = screening.factors[screening.factors["time_s"] > 0]
    contenders = factors[factors["id"].isin(screening._contenders)]
    first = contenders[contenders["ceiling_s"] > 0]["id"][:1]
    largest = contenders.nlargest(1, "time_s")["id"]
    planned = screening.plan["id"]
    ids = list(dict.fromkeys([*first, *planned[:2], *largest, *planned, *contenders["id"]]))
    leaders = choose_factors(ensemble, None, ids[:_LEADERS], TREATMENT) if ids else []
    return [factor for factor in leaders if factor.time >= _MINOR * leaders[0].time]


def _draw(
    replay: Replay, change: Change, by: str | None
) -> tuple[list[dict[str, Any]], Grid | None, Execution]:
    """The timelines, how far the what-if moves each rank, and the execution with the what-if."""
    changes = [Change(), change] if change else [change]
    views: list[dict[str, Any]] = []
    ends: list[Array] = []
    with progress.stage("Drawing the timeline", len(changes)) as advance:
        for each in changes:
            execution = Execution(replay, each, by)
            views.append(timeline_view(execution))
            ends.append(execution.timeline.call_end)
            advance(1)
    return views, shift_grid(replay.graph, ends[0], ends[1]) if change else None, execution
