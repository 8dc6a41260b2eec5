"""The critical path: the chain of work and messages whose length is the run time."""

import numpy as np
import pandas as pd

from simspt.analysis.explain.chains import critical_chain, op_of_tasks
from simspt.analysis.explain.execution import Execution
from simspt.graph.tables import NONE
from simspt.support.arrays import Array, group_ids, starts_run
from simspt.support.units import NS_PER_S


class CriticalPath:
    """One such chain, in pieces. A transfer counts as time in the call that it holds up."""

    def __init__(self, run: Execution) -> None:
        timeline, self._run = run.timeline, run
        chain = critical_chain(timeline)
        start = timeline.schedule.start[chain]
        length = np.diff(start, append=timeline.run_time)
        op = op_of_tasks(run.graph, timeline)[chain]
        is_work = (op != NONE) & (timeline.lowered.work[op] == chain)
        owned = np.flatnonzero(op != NONE)
        op = op[owned[np.searchsorted(owned, np.arange(len(op))).clip(max=len(owned) - 1)]]
        kept = length > 0
        self.op, self.is_work = op[kept], is_work[kept]
        self.start, self.length = start[kept], length[kept]

    def by_site(self) -> pd.DataFrame:
        """`time_s` adds up to the run time. `imbalance_s` is computation beyond the mean's."""
        run, ledger, steps = self._run, self._run.ledger, self._run.steps
        work = ledger.charge_work(self.op, self.length * self.is_work)
        calls = ledger.charge_calls(self.op, self.length * ~self.is_work)
        mean = ledger.charge_work(steps.op, steps.called - steps.begin) / run.processors
        site = np.flatnonzero(work + calls > 0)
        site = site[np.argsort(-(work + calls)[site], kind="stable")]
        times = {
            "time_s": work + calls,
            "computation_s": work,
            "communication_s": calls,
            "imbalance_s": np.maximum(work - mean, 0),
        }
        columns = {name: time[site] / NS_PER_S for name, time in times.items()}
        return pd.DataFrame(ledger.columns(site) | columns)

    def by_rank(self) -> Array:
        return np.bincount(self._run.graph.op_rank[self.op], self.length, self._run.graph.ranks)

    def longest_stretches(self, count: int) -> pd.DataFrame:
        """The longest visits that the path pays to one site on one rank, in order of time."""
        graph, ledger = self._run.graph, self._run.ledger
        rank, group = graph.op_rank[self.op], ledger.group[self.op]
        opens = starts_run(group_ids(rank, group, self.is_work)[0])
        stretch, first = np.cumsum(opens) - 1, np.flatnonzero(opens)
        length = np.bincount(stretch, self.length)
        chosen = np.sort(np.argsort(-length, kind="stable")[:count])
        op, is_work = self.op[first[chosen]], self.is_work[first[chosen]]
        largest = ledger.largest(np.arange(len(op)), op, np.ones(len(op)))
        return pd.DataFrame(
            ledger.columns(np.where(is_work, largest, ledger.site_of_call(op)))
            | {
                "rank": graph.op_rank[op],
                "activity": np.where(is_work, "computation", "call"),
                "start_s": self.start[first[chosen]] / NS_PER_S,
                "time_s": length[chosen] / NS_PER_S,
            }
        )
