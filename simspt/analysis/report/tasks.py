"""The tasks on a task graph's critical path."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from simspt.analysis.ensemble import Ensemble
from simspt.analysis.explain.critical_path import CriticalPath
from simspt.analysis.explain.execution import Execution
from simspt.analysis.report.timeline import lanes_in_a_row, lanes_of_ops
from simspt.analysis.screen.experiment import RUN_TIME, Experiment
from simspt.analysis.screen.factors import Factor
from simspt.engine.scenario import Target
from simspt.support.arrays import NONE, lookup
from simspt.support.units import NS_PER_S

_MOST_TASKS = 25


class CriticalTasks(NamedTuple):
    """`longest` has `name`, `row` on the timeline, `start_s`, `time_s` and `ceiling_s`."""

    longest: pd.DataFrame  # In order of time.
    tasks: int
    time_s: float  # The rest of the run is transfers and delays.


def critical_tasks(ensemble: Ensemble, run: Execution, path: CriticalPath) -> CriticalTasks:
    graph = run.graph
    op, start, length = (x[path.is_work] for x in (path.op, path.start, path.length))
    chosen = np.sort(np.argsort(-length, kind="stable")[:_MOST_TASKS])
    site_of_op = lookup(graph.contexts.site, graph.ops.context)
    site = site_of_op[op[chosen]]
    # A speedup goes by name, so it can price only a task that has its name to itself.
    is_alone = (site != NONE) & (np.bincount(site_of_op + 1)[site + 1] == 1)
    named = [(graph.sites[each], Target(each)) for each in site[is_alone].tolist()]
    removals = [{Factor(each.id, each.name, each.kind, target): 1.0} for each, target in named]
    ceiling = np.full(len(site), np.nan)
    ceiling[is_alone] = Experiment(ensemble, RUN_TIME).gains(removals)
    table = run.ledger.table(
        site,
        row=lanes_of_ops(run)[op[chosen]] // lanes_in_a_row(run),
        start_s=start[chosen] / NS_PER_S,
        time_s=length[chosen] / NS_PER_S,
        ceiling_s=ceiling / NS_PER_S,
    )
    return CriticalTasks(table, len(op), float(length.sum()) / NS_PER_S)
