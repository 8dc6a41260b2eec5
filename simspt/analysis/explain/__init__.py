"""`explain`: why a run takes as long as it does."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Unpack

import numpy as np
import pandas as pd

from simspt.analysis.bounds import EffectBounds, deviations
from simspt.analysis.ensemble import Ensemble, Options, analysed
from simspt.analysis.explain.cores import core_shortage, with_slopes
from simspt.analysis.explain.critical_path import CriticalPath
from simspt.analysis.explain.delay_spread import DelaySpread, follow_delay, mean_spread
from simspt.analysis.explain.doubts import of_what_if, sites_in_doubt
from simspt.analysis.explain.execution import Execution
from simspt.analysis.explain.findings import RunFacts, chance_findings, findings
from simspt.analysis.explain.folded import LongExecution
from simspt.analysis.explain.host_waits import waits_of
from simspt.analysis.explain.iterations import (
    Period,
    are_alike,
    find_period,
    iteration_table,
    mean_period,
    retimed,
)
from simspt.analysis.explain.lost_cycles import (
    CATEGORIES,
    efficiencies,
    lost_tables,
    mean_efficiencies,
    mean_regions,
    needs_no_network,
    on_ideal_network,
)
from simspt.analysis.explain.memory import memory_shortage
from simspt.analysis.explain.network_tolerance import network_tolerance
from simspt.analysis.explain.overview import Overview
from simspt.analysis.explain.paging import paging_findings
from simspt.analysis.explain.phases import FOR_TRACKING, mean_phases, phase_table
from simspt.analysis.explain.profiled import limit_findings, with_job_ranks, with_job_ranks_in
from simspt.analysis.explain.sensitivity import sensitivities
from simspt.analysis.explain.totals import CallFacts, StepTotals
from simspt.analysis.explain.waiting import Causes, root_cause_table, wait_table
from simspt.analysis.gpu.bottleneck import Bottleneck, find_bottleneck, mean_bottleneck
from simspt.analysis.pooling import mean, mean_table, typical_note
from simspt.analysis.results import Result
from simspt.engine.replay import Replay
from simspt.engine.scenario import Change, Scenario, select
from simspt.engine.streaming import StreamedReplay
from simspt.formats import Run
from simspt.kernels.steps import Pattern
from simspt.support import progress
from simspt.support.arrays import NONE, lookup
from simspt.support.errors import Caveat
from simspt.support.units import NS_PER_S

_FROM_ONE = "The stretches of the critical path come from"


@dataclass(frozen=True, eq=False, kw_only=True)
class Explanation(Result):
    """docs/results.md describes each table's columns."""

    baseline_s: float  # With the what-if, except for its delays.
    predicted_s: float  # With all of it. This is the run that the tables describe.
    bounds_s: tuple[float, float]
    ideal_network_s: float
    ideal_network_bounds_s: tuple[float, float]
    bounds_from: list[str]
    processors: float  # Has a fraction only where recordings differ in their threads.
    findings: pd.DataFrame
    bottleneck: Bottleneck | None  # Of a run that a GPU profiler recorded.
    efficiency: dict[str, float]
    lost_cycles_s: dict[str, float]
    memory_wait_s: float | None  # The part of computation that waited for bandwidth, if known.
    ranks: pd.DataFrame
    regions: pd.DataFrame
    critical_path: pd.DataFrame
    critical_stretches: pd.DataFrame
    sensitivity: pd.DataFrame
    waits: pd.DataFrame
    root_causes: pd.DataFrame
    phases: pd.DataFrame
    period: Period | None
    iterations: pd.DataFrame | None
    network: pd.DataFrame | None
    delay: DelaySpread | None
    source_machine: str
    method: str
    _recordings: int = field(default=1, repr=False)


class _Explained:
    """What one recording adds to an explanation. Only its steps are left to `run` afterwards."""

    def __init__(self, run: Execution | LongExecution, *, is_pooled: bool) -> None:
        # The questions go from those that need the most memory to those that need the least.
        with progress.stage("Explaining", 5) as advance:
            recorded, self.delay, self.bottleneck, work = None, None, None, None
            networks = [run.change, on_ideal_network(run.change, run.machine)]
            is_moot = isinstance(run, Execution) and needs_no_network(run.replay)
            if isinstance(run, Execution):
                recorded = find_period(Execution(run.replay, Change())) if run.change else None
                self.ideal_time = (
                    run.timeline.run_time
                    if is_moot
                    else float(run.replay.run_times(networks[1:])[0])
                )
                times = np.array([np.nan, self.ideal_time])
            else:
                self.ideal_time = run.ideal_time
                times = np.array([run.run_time, self.ideal_time])
            self.ideal_doubts = {} if is_moot else deviations(run.replay, networks, times)
            advance(1)
            if isinstance(run, Execution):
                self.delay = follow_delay(run) if run.change.delays else None
                seen, path = Overview.of(run), CriticalPath(run).totals()
                if run.limited:
                    self.bottleneck = find_bottleneck(run.replay, run.change, run.limited)
                    work = seen.work
            else:
                seen, path = run.overview, run.path
            self.unchanged_time, self.what_if_doubts = of_what_if(
                run, seen.run_time, is_pooled=is_pooled
            )
            self.in_doubt = {} if self.bottleneck else sites_in_doubt(run, seen, path)
            self.shortage, self.memory = core_shortage(run, seen), memory_shortage(run, seen)
            advance(1)
            if isinstance(run, Execution):
                sensitivity, totals, causes, calls = _summed(run)
                self.period, lanes = (
                    retimed(recorded, run) if run.change else find_period(run),
                    run.steps.rank,
                )
            else:
                sensitivity, totals, causes, calls = (
                    run.sensitivity,
                    run.totals,
                    run.causes,
                    run.calls,
                )
                self.period, lanes = run.period, run.lane_ranks
            advance(2)
        graph, ledger, short = run.graph, run.ledger, self.shortage or self.memory
        self.sensitivity = with_slopes(sensitivity, short.slopes if short else None)
        self.root_causes = root_cause_table(graph, ledger, causes)
        self.phases = phase_table(graph, ledger, totals.bursts)
        self.run_time, self.processors = seen.run_time, len(lanes)
        self.in_calls, self.waits = totals.in_calls, wait_table(ledger, totals.waits)
        self.efficiency = efficiencies(totals.spent, self.run_time, self.ideal_time)
        lost = lost_tables(graph, ledger, lanes, totals.spent)
        self.lost, self.regions = lost.total, lost.by_region
        self.ranks = lost.by_rank.assign(critical_path_s=path.by_rank / NS_PER_S)
        self.critical_path = path.by_site(
            ledger, (totals.work if work is None else work) / len(lanes)
        )
        self.stretches = path.longest_stretches(ledger)
        waits_for_a_lock = Pattern.LOCK in totals.waits.keys["pattern"]
        self.facts = RunFacts(graph, ledger, self.run_time, len(lanes), waits_for_a_lock, calls)


def _summed(run: Execution) -> tuple[pd.DataFrame, StepTotals, Causes, CallFacts]:
    run.keep_only_timeline()
    sensitivity = sensitivities(run)
    run.keep_only_steps()
    waits, steps = waits_of(run), run.steps
    totals, causes = StepTotals.of(run, waits, waits.losses()), Causes.of(run, waits.blame())
    op = np.where(steps.is_idle & lookup(run.traits.stores, steps.op, False), NONE, steps.op)
    calls = CallFacts.of(run, op, steps.end - steps.ready, steps.queued_time.sum())
    return sensitivity, totals, causes, calls


def execution_of(
    replay: Replay, change: Change, by: str | None, watched: Sequence[str] = ()
) -> Execution | LongExecution:
    """`watched` names the sites that are to be tabulated by iteration."""
    if isinstance(replay, StreamedReplay):
        return LongExecution(replay, change, by, watched)
    return Execution(replay, change, by)


def explain(
    run: Run,
    what_if: Scenario | None = None,
    *,
    by: str | None = None,
    network: bool = False,
    iterations: str | None = None,
    **options: Unpack[Options],
) -> Explanation:
    """Find the critical path, the waiting and its causes, and where processor time is lost.

    `by` is the kind of site that tables name. `network` adds the tolerance of latency and
    bandwidth, and `iterations` names a site to tabulate by rank and iteration. A delay in the
    what-if is followed through the run. The other options are those of `predict`.
    """

    def analyse(ensemble: Ensemble) -> Explanation:
        if iterations is not None:  # A mistyped name should fail now, not after the work.
            select(ensemble.typical.graph, iterations)
        ensemble.keep_typical_samples()
        watched = [] if iterations is None else [iterations]
        executions = [execution_of(*each, by, watched) for each in ensemble]
        tolerance = network_tolerance(ensemble) if network else None
        method = ensemble.method
        warnings = [*ensemble.warnings, *typical_note(_FROM_ONE, len(ensemble))]
        del ensemble  # So that each execution can free its replay.
        return explain_executions(
            executions, method=method, warnings=warnings, iterations=iterations, network=tolerance
        )

    return analysed(analyse, run, what_if, options, folds=True)


def explain_executions(
    executions: list[Execution | LongExecution],
    *,
    method: str,
    warnings: Sequence[Caveat] = (),
    iterations: str | None = None,
    network: pd.DataFrame | None = None,
) -> Explanation:
    """The mean of one execution for each recording. The list is emptied, to free memory."""
    source = executions[0].replay.describe_source()
    paging = paging_findings(executions)
    parts: list[_Explained] = []
    by_iteration, is_pooled = [], len(executions) > 1
    while executions:
        parts.append(part := _Explained(execution := executions.pop(0), is_pooled=is_pooled))
        if iterations is not None and are_alike(part.period, parts[0].period):
            by_iteration.append(
                iteration_table(execution, part.period, iterations)
                if isinstance(execution, Execution)
                else execution.iteration_table(iterations)
            )

    typical = parts[0].facts

    def table(name: str, keys: list[str], *by: str, **rules: str) -> pd.DataFrame:
        found = mean_table([getattr(part, name) for part in parts], keys, by, **rules)
        return with_job_ranks(found, typical.graph)

    run_times = [part.run_time / NS_PER_S for part in parts]
    run_time, ideal_time = mean(p.run_time for p in parts), mean(p.ideal_time for p in parts)
    lost = {name: mean(part.lost[name] for part in parts) for name in CATEGORIES}
    path = table("critical_path", ["id"], "time_s")
    sensitivity = table("sensitivity", ["id"], "least_s", "most_s", "time_s", tolerance_s="min")
    root_causes = table("root_causes", ["id", "rank", "activity"], "cost_s")
    delay = mean_spread([part.delay for part in parts if part.delay]) if parts[0].delay else None
    delayed = [part.delay.simulated_s if part.delay else 0.0 for part in parts]
    same_processors = len({part.processors for part in parts}) == 1
    before = mean(part.unchanged_time for part in parts)
    what_if = EffectBounds.of(
        before, np.array([run_time - before]), [p.what_if_doubts for p in parts]
    )
    ideal = EffectBounds.of(
        run_time, np.array([ideal_time - run_time]), [p.ideal_doubts for p in parts]
    )
    ideal_s = mean(part.ideal_time / NS_PER_S for part in parts)
    memory_waits = [part.memory.waiting / NS_PER_S for part in parts if part.memory]
    bottlenecks = [part.bottleneck for part in parts if part.bottleneck]
    bottleneck = mean_bottleneck(bottlenecks) if bottlenecks else None
    return Explanation(
        baseline_s=mean(time - added for time, added in zip(run_times, delayed, strict=True)),
        predicted_s=mean(run_times),
        bounds_s=what_if.run_time(mean(run_times)),
        ideal_network_s=ideal_s,
        ideal_network_bounds_s=ideal.run_time(ideal_s),
        bounds_from=list(dict.fromkeys([*what_if.causes, *ideal.causes])),
        processors=typical.processors if same_processors else sum(lost.values()) / mean(run_times),
        bottleneck=bottleneck,
        findings=limit_findings(bottleneck)
        if bottleneck
        else findings(
            typical,
            root_causes=root_causes,
            sensitivity=sensitivity,
            path=path,
            lost=lost,
            ideal=ideal,
            in_doubt={site: why for part in parts[::-1] for site, why in part.in_doubt.items()},
            shortage=parts[0].shortage,
            memory=parts[0].memory,
            paging=paging,
            in_calls=mean(part.in_calls for part in parts),
            by_chance=chance_findings([p.root_causes for p in parts], [p.lost for p in parts]),
        ),
        efficiency=mean_efficiencies([part.efficiency for part in parts], run_times),
        lost_cycles_s=lost,
        memory_wait_s=mean(memory_waits) if memory_waits else None,
        ranks=table("ranks", ["rank"]),
        regions=mean_regions([part.regions for part in parts]),
        critical_path=path,
        critical_stretches=with_job_ranks(parts[0].stretches, typical.graph),
        sensitivity=sensitivity,
        waits=table("waits", ["id", "pattern"], "time_s", longest_s="max", rank="first"),
        root_causes=root_causes,
        phases=mean_phases([part.phases for part in parts]).drop(columns=FOR_TRACKING),
        period=mean_period([part.period for part in parts]),
        iterations=with_job_ranks(mean_table(by_iteration, ["rank", "iteration"]), typical.graph)
        if by_iteration
        else None,
        network=network,
        delay=delay and with_job_ranks_in(delay, typical.graph),
        source_machine=source,
        method=method,
        warnings=[*warnings],
        _recordings=len(parts),
    )
