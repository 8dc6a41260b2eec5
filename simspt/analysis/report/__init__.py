"""Everything that a report shows, worked out on one shared replay. views/report renders it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from simspt.analysis.ensemble import Ensemble
from simspt.analysis.explain import explain_executions
from simspt.analysis.explain.critical_path import CriticalPath
from simspt.analysis.explain.execution import Execution
from simspt.analysis.explain.iterations import iteration_table
from simspt.analysis.explain.ledger import KINDS
from simspt.analysis.explain.lost_cycles import on_ideal_network
from simspt.analysis.pooling import mean
from simspt.analysis.report.drawings import (
    burst_labels,
    draw,
    draw_in_parts,
    iteration_grids,
    on_summed_bursts,
)
from simspt.analysis.report.flame import flame_graph
from simspt.analysis.report.grids import (
    RankGrid,
    category_grid,
    iteration_grid,
)
from simspt.analysis.report.networks import on_other_machines, usable_presets, uses_network
from simspt.analysis.report.parts import leading_parts, loop_listings
from simspt.analysis.report.recorded import RecordedFigures
from simspt.analysis.report.sliders import Sliders, network_trials
from simspt.analysis.report.source import SourceFinder
from simspt.analysis.report.synchronisations import against_synchronisations
from simspt.analysis.report.tasks import critical_tasks
from simspt.analysis.screen import Screening, screen_ensemble
from simspt.analysis.screen.experiment import speeded
from simspt.analysis.screen.factors import Factor, Treatment, choose_factors
from simspt.analysis.sites import ChangedWork
from simspt.engine.scenario import Change, Scenario, require_kind
from simspt.engine.streaming import StreamedReplay
from simspt.graph.sites import Site
from simspt.graph.tables import RunKind
from simspt.support.arrays import Array
from simspt.support.units import NS_PER_S

_TREATMENT = Treatment(slowdown=0.1)
_LEADERS, _HEAT_MAPS = 5, 3
_MINOR = 0.02  # Of the first leader's time.


class Study:
    """`by` is the kind of site to rank, and `path` names the run in the commands to try.

    The replay, the timelines, the shift and the iterations are those of the typical recording.
    """

    def __init__(
        self, ensemble: Ensemble, what_if: Scenario, by: str | None, path: str | None
    ) -> None:
        if len(ensemble.typical.graph.samples):  # First, as the study may have to start again.
            require_kind(ensemble.typical.graph, "module")
        ensemble.keep_typical_samples()
        self.iterations: dict[Factor, RankGrid] = {}
        self.replay, self.recordings = ensemble.typical, len(ensemble)
        drifting = None
        if isinstance(self.replay, StreamedReplay):
            self.replay.keep_readings()
            if self.replay.needs_whole_timelines:
                drifting = self.replay
            else:
                self.replay.keep_in_step()
        self.screening = _screen(ensemble, by, path)
        self.leaders = _leaders(ensemble, self.screening) if self.screening else []
        _foresee_networks(ensemble, what_if)
        timed = ensemble.with_replay(drifting.whole()) if drifting else ensemble
        synchronisations = against_synchronisations(timed, self.leaders, _TREATMENT)
        on_path = self._explain(timed, by if by in KINDS else None, ensemble.method)
        if drifting:
            on_path = on_summed_bursts(burst_labels(timed.typical.bursts), on_path, drifting.bursts)
        self._look_at_code(ensemble, on_path, path)
        # Taken now, as the machines that the report goes on to try have caveats of their own.
        screened = self.screening.warnings if self.screening else []
        self.warnings = list(dict.fromkeys([*screened, *ensemble.warnings]))
        self.synchronisations = synchronisations()
        del timed, synchronisations
        self.sliders = Sliders(ensemble, self.leaders)
        known = ensemble.warnings
        self.machines, self._machine_doubts = on_other_machines(ensemble, what_if)
        self.machine_warnings = [caveat for caveat in ensemble.warnings if caveat not in known]
        self.method = ensemble.method

    def _look_at_code(self, ensemble: Ensemble, on_path: Array, path: str | None) -> None:
        work = [ChangedWork(replay, change) for replay, change in ensemble]
        self.flame = flame_graph(ensemble, work, on_path)
        self.parts = leading_parts(ensemble, work, on_path)
        finder = SourceFinder(self.replay.graph.notes.provenance, path)
        self.listings = [] if self.parts is None else loop_listings(self.parts, work, finder)
        others = map(RecordedFigures.of, ensemble.replays[1:])
        self.usage = _usage(self.replay.graph.sites, [self.recorded, *others])

    def _explain(self, ensemble: Ensemble, by: str | None, method: str) -> Array:
        """All that needs an execution, whose steps are as large as the replays to come.

        Returns each operation's computation on the critical path.
        """
        (replay, change), *others = ensemble
        if isinstance(replay, StreamedReplay):
            return self._explain_in_parts(ensemble, replay, by)
        (self.timelines, shift, self.recorded), execution = draw(replay, change, by)
        self.shift = None if self.is_task_graph else shift
        path = CriticalPath(execution)
        self.tasks = critical_tasks(ensemble, execution, path) if self.is_task_graph else None
        on_path = np.bincount(path.op, path.length * path.is_work, len(replay.graph.ops))
        baselines = [other.timeline(Change()).run_time for other, _ in others]
        self.baseline_s: float = mean([self.timelines[0]["runTime"], *baselines]) / NS_PER_S
        self.explanation = explain_executions(
            [execution, *(Execution(*other, by) for other in others)], method=method
        )
        ranks = replay.graph.ranks
        self.categories = category_grid(self.explanation.ranks)
        if not self.is_task_graph and (period := self.explanation.period):
            for leader in self.leaders[:_HEAT_MAPS]:
                rows = iteration_table(execution, period, leader.id, sparse=True)
                self.iterations[leader] = iteration_grid(rows, ranks, period.iterations)
        return on_path

    def _explain_in_parts(
        self, ensemble: Ensemble, replay: StreamedReplay, by: str | None
    ) -> Array:
        mapped = self.leaders[:_HEAT_MAPS]
        drawings, execution = draw_in_parts(replay, ensemble.changes[0], by, [f.id for f in mapped])
        self.timelines, self.shift, self.recorded = drawings
        self.tasks, self.baseline_s = None, self.timelines[0]["runTime"] / NS_PER_S
        self.explanation = explain_executions([execution], method=ensemble.method)
        self.categories = category_grid(self.explanation.ranks)
        if mapped and execution.period:
            self.iterations = dict(
                zip(mapped, iteration_grids(execution, len(mapped)), strict=True)
            )
        on_path = execution.on_path
        return on_summed_bursts(on_path.keys.values(), on_path.sums["time"], replay.bursts)

    @property
    def findings(self) -> list[str]:
        advice = [self.screening.conclusion] if self.screening else []
        first, *others = self.explanation.findings["text"]
        return (
            [first, *advice, *others] if self.explanation.bottleneck else [*advice, first, *others]
        )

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
    def uses_network(self) -> bool:
        return uses_network(self.replay.graph)


def _foresee_networks(ensemble: Ensemble, what_if: Scenario) -> None:
    """Each reading of a long run then takes one pass for all the networks that the page shows."""
    replay, change = next(iter(ensemble))
    if isinstance(replay, StreamedReplay) and uses_network(replay.graph):
        presets = usable_presets(replay, what_if).values()
        moved = speeded(replay, change, network_trials(ensemble))
        ideal = on_ideal_network(change, ensemble.machines[0])
        replay.foresee([*moved, *(replace(change, machine=each) for each in presets), ideal])


def _usage(
    sites: Sequence[Site], recordings: Sequence[RecordedFigures]
) -> dict[str, tuple[float, float]]:
    """By a site's id: the share of its time in the system, and its instructions a cycle."""
    time, system, known, weighted = np.array([each.usage for each in recordings]).swapaxes(0, 1)
    share = system.sum(axis=0) / np.where(time.any(axis=0), time.sum(axis=0), 1)
    ipc = pd.DataFrame(weighted / np.where(known > time / 2, known, np.nan)).mean()
    figures = zip(share.tolist(), ipc.tolist(), strict=True)
    return dict(zip((site.id for site in sites), figures, strict=True))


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
