"""What the other readings of one recording do to the claims of an explanation."""

import numpy as np

from simspt.analysis.bounds import Deviations, EffectBounds, deviations
from simspt.analysis.explain.critical_path import CriticalPath
from simspt.analysis.explain.execution import Execution
from simspt.engine.scenario import Change, Target

_SMALLEST_CAUSE = 0.005  # Of the run time. A site with less causes too little waiting to be named.


def of_what_if(run: Execution, *, is_pooled: bool) -> tuple[float, Deviations]:
    """The run time without the what-if, where any bounds need it, and the effect's deviations."""
    times = np.array([np.nan, run.timeline.run_time])
    found = deviations(run.replay, [Change(), run.change], times) if run.change else {}
    if found or (is_pooled and run.change):
        return float(run.replay.run_times([Change()])[0]), found
    return run.timeline.run_time, found


def sites_in_doubt(run: Execution, path: CriticalPath) -> dict[str, list[str]]:
    """By id, the sites off this path that gain in another reading, each with its notable doubts."""
    timeline, ledger = run.timeline, run.ledger
    work = timeline.work_end - timeline.work_start
    is_large = ledger.charge_work(np.arange(len(work)), work) > _SMALLEST_CAUSE * timeline.run_time
    is_off = ledger.charge_work(path.op, path.length * path.is_work) == 0
    sites = np.flatnonzero((is_large & is_off)[: ledger.unnamed]).tolist()
    if not sites:
        return {}
    changes = [run.change, *(run.change + Change(((Target(site), 1.0),)) for site in sites)]
    found = deviations(run.replay, changes, np.full(len(changes), timeline.run_time))
    bounds = EffectBounds.of(timeline.run_time, np.zeros(len(sites)), [found])
    gaining = np.flatnonzero(bounds.gains[:, 1] > 0).tolist()
    return {run.graph.sites[sites[row]].id: bounds.take([row]).causes for row in gaining}
