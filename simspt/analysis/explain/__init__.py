"""`explain`: why a run takes as long as it does."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Unpack

import pandas as pd

from simspt.analysis.ensemble import Ensemble, Options, analysed
from simspt.analysis.explain.critical_path import CriticalPath
from simspt.analysis.explain.delay_spread import DelaySpread, follow_delay, mean_spread
from simspt.analysis.explain.execution import Execution
from simspt.analysis.explain.findings import findings, time_in_calls
from simspt.analysis.explain.iterations import (
    Period,
    are_alike,
    find_period,
    iteration_table,
    mean_period,
)
from simspt.analysis.explain.lost_cycles import (
    efficiencies,
    ideal_network_time,
    lost_cycles,
    mean_efficiencies,
    mean_regions,
)
from simspt.analysis.explain.network_tolerance import network_tolerance
from simspt.analysis.explain.phases import find_phases, mean_phases
from simspt.analysis.explain.sensitivity import sensitivities
from simspt.analysis.explain.waiting import root_cause_table, wait_table
from simspt.analysis.pooling import mean, mean_table, typical_note
from simspt.analysis.results import Result
from simspt.engine.scenario import Scenario, select
from simspt.formats import Run
from simspt.support import progress
from simspt.support.units import NS_PER_S

_STRETCHES = 50
_FROM_ONE = "The stretches of the critical path come from"


@dataclass(frozen=True, eq=False, kw_only=True)
class Explanation(Result):
    """docs/results.md describes each table's columns."""

    baseline_s: float  # With the what-if, except for its delays.
    predicted_s: float  # With all of it. This is the run that the tables describe.
    ideal_network_s: float
    processors: float  # Has a fraction only where recordings differ in their threads.
    findings: pd.DataFrame
    efficiency: dict[str, float]
    lost_cycles_s: dict[str, float]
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
        executions = [Execution(replay, change, by) for replay, change in ensemble]
        tolerance = network_tolerance(ensemble) if network else None
        method, notes = (
            ensemble.method,
            [*ensemble.warnings, *typical_note(_FROM_ONE, len(ensemble))],
        )
        del ensemble  # So that each execution can free its replay.
        result = explain_executions(executions, iterations)
        return replace(result, network=tolerance, method=method, warnings=notes)

    return analysed(analyse, run, what_if, options)


def explain_executions(executions: list[Execution], iterations: str | None = None) -> Explanation:
    """The mean of one execution for each recording. The list is emptied, to free memory."""
    typical, parts = executions[0], list[Explanation]()
    run_times, ideal_times, in_calls = [], [], []
    while executions:
        part, ideal_time = _explain(execution := executions.pop(0))
        if iterations is not None and are_alike(part.period, (parts or [part])[0].period):
            part = replace(part, iterations=iteration_table(execution, part.period, iterations))
        parts.append(part)
        run_times.append(execution.run_time)
        ideal_times.append(ideal_time)
        in_calls.append(time_in_calls(execution))
    whole = _mean(parts) if parts[1:] else parts[0]
    tables = whole.root_causes, whole.sensitivity, whole.critical_path, whole.lost_cycles_s
    times = mean(ideal_times), mean(run_times), mean(in_calls)
    return replace(whole, findings=findings(typical, *tables, *times))


def _mean(parts: Sequence[Explanation]) -> Explanation:
    def table(name: str, keys: list[str], *by: str, **rules: str) -> pd.DataFrame:
        tables = [getattr(part, name) for part in parts]
        return mean_table([each for each in tables if each is not None], keys, by, **rules)

    typical, run_times = parts[0], [part.predicted_s for part in parts]
    lost = {name: mean(p.lost_cycles_s[name] for p in parts) for name in typical.lost_cycles_s}
    delays = [part.delay for part in parts if part.delay]
    same_processors = len({part.processors for part in parts}) == 1
    return replace(
        typical,
        baseline_s=mean(part.baseline_s for part in parts),
        predicted_s=mean(run_times),
        ideal_network_s=mean(part.ideal_network_s for part in parts),
        processors=typical.processors if same_processors else sum(lost.values()) / mean(run_times),
        efficiency=mean_efficiencies([part.efficiency for part in parts], run_times),
        lost_cycles_s=lost,
        ranks=table("ranks", ["rank"]),
        regions=mean_regions([part.regions for part in parts]),
        critical_path=table("critical_path", ["id"], "time_s"),
        sensitivity=table("sensitivity", ["id"], "least_s", "most_s", "time_s", tolerance_s="min"),
        waits=table("waits", ["id", "pattern"], "time_s", longest_s="max", rank="first"),
        root_causes=table("root_causes", ["id", "rank", "activity"], "cost_s"),
        phases=mean_phases([part.phases for part in parts]),
        period=mean_period([part.period for part in parts]),
        iterations=None
        if typical.iterations is None
        else table("iterations", ["rank", "iteration"]),
        delay=mean_spread(delays) if delays else None,
        _recordings=len(parts),
    )


def _explain(execution: Execution) -> tuple[Explanation, float]:
    """The tables, and the time on a free network.

    Only its steps are left to `execution` afterwards.
    """
    source = execution.replay.describe_source()
    # The questions go from those that need the most memory to those that need the least.
    with progress.stage("Explaining", 5) as advance:
        ideal_time = ideal_network_time(execution)
        advance(1)
        delay = follow_delay(execution) if execution.change.delays else None
        execution.keep_only_timeline()
        advance(1)
        sensitivity, path = sensitivities(execution), CriticalPath(execution)
        execution.keep_only_steps()
        advance(1)
        lost, root_causes = lost_cycles(execution), root_cause_table(execution)
        advance(1)
        period, phases = find_period(execution), find_phases(execution)
    by_site = path.by_site()
    run_time = execution.run_time / NS_PER_S
    return Explanation(
        baseline_s=run_time - (delay.simulated_s if delay else 0.0),
        predicted_s=run_time,
        ideal_network_s=ideal_time / NS_PER_S,
        processors=execution.processors,
        findings=pd.DataFrame(),
        efficiency=efficiencies(execution, ideal_time),
        lost_cycles_s=lost.total,
        ranks=lost.by_rank.assign(critical_path_s=path.by_rank() / NS_PER_S),
        regions=lost.by_region,
        critical_path=by_site,
        critical_stretches=path.longest_stretches(_STRETCHES),
        sensitivity=sensitivity,
        waits=wait_table(execution),
        root_causes=root_causes,
        phases=phases,
        period=period,
        iterations=None,
        network=None,
        delay=delay,
        source_machine=source,
        method="",
    ), ideal_time
