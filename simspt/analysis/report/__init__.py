"""Everything that a report shows, worked out on one shared replay. views/report renders it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import pandas as pd

from simspt.analysis.bounds import EffectBounds, deviations
from simspt.analysis.ensemble import Ensemble
from simspt.analysis.explain import explain_executions
from simspt.analysis.explain.execution import Execution
from simspt.analysis.explain.iterations import iteration_table
from simspt.analysis.explain.network_tolerance import mean_network
from simspt.analysis.machines import machines
from simspt.analysis.pooling import mean
from simspt.analysis.races import Races
from simspt.analysis.report.pictures import (
    RankGrid,
    category_grid,
    iteration_grid,
    shift_grid,
    timeline_picture,
)
from simspt.analysis.screen import Screening, idle_tables, screen_ensemble
from simspt.analysis.screen.experiment import RUN_TIME, Experiment, parse_response
from simspt.analysis.screen.factors import Factor, Treatment, choose_factors
from simspt.analysis.screen.measurement import Measurement
from simspt.engine.replay import Replay
from simspt.engine.scenario import Change, Scenario
from simspt.graph.graph import Graph
from simspt.graph.tables import CollectiveKind, OpKind, RunKind
from simspt.support import progress
from simspt.support.arrays import Array
from simspt.support.units import NS_PER_S

_TREATMENT = Treatment(slowdown=0.1)
_LEADERS, _HEAT_MAPS, _SITE_SLIDERS, _SYNCHRONISATIONS = 5, 3, 3, 8
_MINOR = 0.02  # Of the first leader's time.
_SMALL_RUN, _LARGE_RUN = 50_000, 500_000  # Operations. Beyond each, fewer points are replayed.
_FOR_A_LARGE_RUN = ("ideal", "infiniband-400g", "ethernet-10g")
_STOPS_IN_A_DECADE = (1, 1.5, 2, 3, 5, 7)


@dataclass(frozen=True)
class Slider:
    """It sets a cost: the multiple of its time that a site or the network takes."""

    factor: Factor
    stops: Sequence[float]  # From left to right.
    alone: Sequence[float]  # The costs that are replayed, rising.
    together: Sequence[float]
    base: float = 1.0  # A network parameter's own value, in ns or bytes a second.

    def value(self, cost: float) -> float:
        return self.base / cost if self.factor.id == "bandwidth" else self.base * cost


class ReplayedPoint(NamedTuple):
    time_s: float
    bounds_s: list[float]


class Sliders:
    """Each is replayed alone at many costs, and all on a coarse grid for their interactions."""

    def __init__(self, ensemble: Ensemble, leaders: Sequence[Factor]) -> None:
        experiment, size = Experiment(ensemble, RUN_TIME), len(ensemble.typical.graph.ops)
        sites = [_site_slider(factor, size) for factor in leaders]
        network = list(_network_sliders(ensemble, size))
        self.joined = [*sites[:_SITE_SLIDERS], *network]  # Those that the page lets move.
        alone = [[(s.factor, cost)] for s in (*sites, *network) for cost in s.alone]
        corners = product(*([(s.factor, cost) for cost in s.together] for s in self.joined))
        trials = [{f: 1 - cost for f, cost in point if cost != 1} for point in (*alone, *corners)]
        seconds = (experiment.baseline - experiment.gains(trials)) / NS_PER_S
        bounds = experiment.bounds(trials)
        self.bounds_from = bounds.causes
        times = map(ReplayedPoint, seconds.tolist(), bounds.run_times(seconds))
        self.start_s = experiment.baseline / NS_PER_S  # With every slider at rest.
        # Run time at each of `alone`, for every leader; then at each combination of `together`.
        self.curves = [(s, [next(times) for _ in s.alone]) for s in (*sites, *network)]
        self.grid = list(times)  # The last slider runs fastest.


class Study:
    """`by` is the kind of site to rank, and `path` names the run in the commands to try.

    The replay, the timelines, the shift and the iterations are those of the typical recording.
    """

    def __init__(self, ensemble: Ensemble, by: str | None, path: str | None) -> None:
        ensemble.keep_typical_samples()
        self.replay, self.recordings = ensemble.typical, len(ensemble)
        self.screening = _screen(ensemble, by, path)
        self.leaders = _leaders(ensemble, self.screening) if self.screening else []
        self._explain(ensemble, None if by == "lock" else by)
        # Taken now, as the machines that the report goes on to try have caveats of their own.
        screened = self.screening.warnings if self.screening else []
        self.warnings = list(dict.fromkeys([*screened, *ensemble.warnings]))
        self.synchronisations = _against_synchronisations(ensemble, self.leaders)
        self.sliders = Sliders(ensemble, self.leaders)
        known = ensemble.warnings
        self.machines, self._machine_doubts = _on_other_machines(ensemble)
        self.machine_warnings = [caveat for caveat in ensemble.warnings if caveat not in known]
        self.method = ensemble.method

    def _explain(self, ensemble: Ensemble, by: str | None) -> None:
        """All that needs an execution, whose steps are as large as the replays to come."""
        (replay, change), *others = ensemble
        self.timelines, shift, execution = _draw(replay, change, by)
        self.shift = None if self.is_task_graph else shift
        baselines = [other.timeline(Change()).run_time for other, _ in others]
        self.baseline_s: float = mean([self.timelines[0]["runTime"], *baselines]) / NS_PER_S
        self.explanation = explain_executions(
            [execution, *(Execution(*other, by) for other in others)], method=ensemble.method
        )
        ranks = replay.graph.ranks
        self.categories = category_grid(self.explanation.ranks)
        self.iterations: dict[Factor, RankGrid] = {}
        if not self.is_task_graph and (period := self.explanation.period):
            for leader in self.leaders[:_HEAT_MAPS]:
                rows = iteration_table(execution, period, leader.id, sparse=True)
                self.iterations[leader] = iteration_grid(rows, ranks, period.iterations)

    @property
    def findings(self) -> list[str]:
        advice = [self.screening.conclusion] if self.screening else []
        return [*advice, *self.explanation.findings["text"]]

    @property
    def bounds_from(self) -> list[str]:
        screened = self.screening.bounds_from if self.screening else []
        others = *self.explanation.bounds_from, *self.sliders.bounds_from, *self._machine_doubts
        return list(dict.fromkeys([*screened, *others]))

    @property
    def is_task_graph(self) -> bool:
        return self.replay.graph.kind is RunKind.TASKS

    @property
    def is_aggregated(self) -> bool:
        return any("cells" in view for view in self.timelines)

    @property
    def has_races(self) -> bool:
        return Races(self.replay.graph).exist

    @property
    def uses_network(self) -> bool:
        return _uses_network(self.replay.graph)

    @property
    def measured_ns(self) -> float:
        return float(self.replay.graph.ops.end.max() - self.replay.graph.work_start.min())

    @property
    def unmodelled_share(self) -> float | None:
        """Of processor time. None if every call is modelled."""
        ops = self.replay.graph.ops
        in_calls, is_unmodelled = ops.end - ops.start, ops.kind == OpKind.UNMODELLED
        whole = in_calls.sum() + ops.work.sum() or 1.0
        return float(in_calls[is_unmodelled].sum() / whole) if is_unmodelled.any() else None


def _screen(ensemble: Ensemble, by: str | None, path: str | None) -> Screening | None:
    """None if no site takes any time."""
    if not any(bursts.site_time.any() for bursts in ensemble.bursts):
        return None
    factors = choose_factors(ensemble, by, (), _TREATMENT)
    return screen_ensemble(ensemble, factors, _TREATMENT, path or "RUN.sspt")


def _leaders(ensemble: Ensemble, screening: Screening) -> list[Factor]:
    """The plan's first steps, the site that a profiler would name, and then the best gains."""
    factors = screening.factors[screening.factors["time_s"] > 0]
    contenders = factors[factors["id"].isin(screening._contenders)]
    first = contenders[contenders["ceiling_bounds_s"].str[1] > 0]["id"][:1]
    largest = contenders.nlargest(1, "time_s")["id"]
    planned = screening.plan["id"]
    ids = list(dict.fromkeys([*first, *planned[:2], *largest, *planned, *contenders["id"]]))
    leaders = choose_factors(ensemble, None, ids[:_LEADERS], _TREATMENT) if ids else []
    return [factor for factor in leaders if factor.time >= _MINOR * leaders[0].time]


def _draw(
    replay: Replay, change: Change, by: str | None
) -> tuple[list[dict[str, Any]], RankGrid | None, Execution]:
    """Timelines without and with any what-if, how far it moves each rank, and its execution."""
    changes = [Change(), change] if change else [change]
    views: list[dict[str, Any]] = []
    ends: list[Array] = []
    with progress.stage("Drawing the timeline", len(changes)) as advance:
        for each in changes:
            execution = Execution(replay, each, by)
            views.append(timeline_picture(execution))
            ends.append(execution.timeline.call_end)
            advance(1)
    return views, shift_grid(replay.graph, ends[0], ends[1]) if change else None, execution


def _site_slider(factor: Factor, size: int) -> Slider:
    stride = 5 if size <= _SMALL_RUN else 10 if size <= _LARGE_RUN else 25
    return Slider(
        factor,
        stops=[percent / 100 for percent in range(100, -1, -1)],
        alone=[percent / 100 for percent in sorted({*range(0, 101, stride), 90})],
        together=(0, 0.5, 1) if size <= _SMALL_RUN else (0, 1),
    )


def _network_sliders(ensemble: Ensemble, size: int) -> Iterator[Slider]:
    if not any(_uses_network(replay.graph) for replay in ensemble.replays):
        return
    latency, bandwidth = mean_network(ensemble)
    for name, base, decades in (("latency", latency, 3), ("bandwidth", bandwidth, 2)):
        if not 0 < base < float("inf"):  # No multiple of it is any different.
            continue
        stops = [round(m * 10.0**e, 2) for e in range(-1, decades) for m in _STOPS_IN_A_DECADE]
        stops.append(10.0**decades)
        together = (1, 10 * (decades - 1), stops[-1]) if size <= _SMALL_RUN else (1, stops[-1])
        yield Slider(
            Factor(name, name, "parameter"),
            stops=stops if name == "latency" else stops[::-1],
            alone=stops[:: 2 if size <= _LARGE_RUN else len(_STOPS_IN_A_DECADE)],
            together=together if size <= _LARGE_RUN else (1,),  # Another network is a slow replay.
            base=base,
        )


def _against_synchronisations(ensemble: Ensemble, leaders: Sequence[Factor]) -> pd.DataFrame | None:
    """A row for each of the longest waits: `name`, `idle_s`, and each leader's effect by its id."""
    if not (leaders and ensemble.typical.graph.ordered):
        return None
    response = parse_response(ensemble.bursts, "all")
    if not response.synchronisations:
        return None
    experiment = Experiment(ensemble, response)
    waits, effects = idle_tables(Measurement(experiment, leaders, _TREATMENT, sift=False))
    longest = waits[waits["idle_s"] > 0].head(_SYNCHRONISATIONS)
    by_wait = effects.pivot(index="at", columns="id", values="effect_s")
    return longest.join(by_wait, on="id") if len(longest) else None


def _on_other_machines(ensemble: Ensemble) -> tuple[pd.DataFrame | None, list[str]]:
    """The presets with the what-if's code, fastest first; and the causes of their `bounds_s`."""
    if not any(_uses_network(replay.graph) for replay in ensemble.replays):
        return None, []
    table = machines().machines
    if len(ensemble.typical.graph.ops) > _LARGE_RUN:
        table = table[table["name"].isin(_FOR_A_LARGE_RUN)]
    with progress.stage("Trying other machines"):
        by_recording, found = [], []
        for replay, what_if in ensemble:
            presets = (replay.resolve(Scenario(machine=name)) for name in table["name"])
            changes = [what_if, *(what_if + preset for preset in presets)]
            by_recording.append(ensemble.responses(replay, changes).run_time)
            found.append(deviations(replay, changes, by_recording[-1]))
    times = mean(by_recording)
    bounds, seconds = EffectBounds.of(times[0], times[1:] - times[0], found), times[1:] / NS_PER_S
    table = table.assign(predicted_s=seconds, bounds_s=bounds.run_times(seconds))
    return table.sort_values("predicted_s", kind="stable"), bounds.causes


def _uses_network(graph: Graph) -> bool:
    members = graph.members
    between_ranks = (members.kind != CollectiveKind.THREAD_BARRIER) & (
        graph.ops.kind[members.post] == OpKind.MPI
    )
    return bool(len(graph.sends) or (graph.ranks > 1 and between_ranks.any()))
