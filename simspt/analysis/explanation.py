"""`explain`: why a run takes as long as it does."""

from dataclasses import dataclass
from typing import Unpack

import pandas as pd

from simspt import progress
from simspt.analysis.diagnosis.critical_path import CriticalPath
from simspt.analysis.diagnosis.delay_spread import DelaySpread, follow_delay
from simspt.analysis.diagnosis.execution import Execution
from simspt.analysis.diagnosis.findings import findings
from simspt.analysis.diagnosis.iterations import Period, find_period, iteration_table
from simspt.analysis.diagnosis.lost_cycles import efficiencies, ideal_network_time, lost_cycles
from simspt.analysis.diagnosis.network_tolerance import network_tolerance
from simspt.analysis.diagnosis.phases import find_phases
from simspt.analysis.diagnosis.sensitivity import sensitivities
from simspt.analysis.diagnosis.waiting import root_cause_table, wait_table
from simspt.analysis.session import Options, open_replay
from simspt.engine.scenario import Scenario
from simspt.engine.selection import select
from simspt.loading import Run
from simspt.results import Result
from simspt.units import NS_PER_S

_STRETCHES = 50


@dataclass(frozen=True, eq=False, kw_only=True)
class Explanation(Result):
    """docs/explain.md describes each table's columns."""

    baseline_s: float  # With the what-if, except for its delays.
    predicted_s: float  # With all of it. This is the run that the tables describe.
    ideal_network_s: float
    processors: int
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
    execution = Execution(*open_replay(run, what_if, **options), by)
    if iterations is not None:
        select(execution.graph, iterations)  # A mistyped name should fail now, not after the work.
    execution.replay.keep_typical_sample(execution.change)
    return explain_execution(execution, network, iterations)


def explain_execution(
    execution: Execution, network: bool = False, iterations: str | None = None
) -> Explanation:
    """Only its steps are left to `execution` afterwards."""
    # The questions go from those that need the most memory to those that need the least.
    with progress.stage("Explaining", 5) as advance:
        ideal_time = ideal_network_time(execution)
        tolerance = network_tolerance(execution) if network else None
        advance(1)
        delay = follow_delay(execution) if execution.change.delays else None
        about = execution.keep_only_timeline()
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
        findings=findings(execution, root_causes, sensitivity, by_site, lost.total, ideal_time),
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
        iterations=None if iterations is None else iteration_table(execution, period, iterations),
        network=tolerance,
        delay=delay,
        **about,
    )
