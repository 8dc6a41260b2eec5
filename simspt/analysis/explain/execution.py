"""One replayed execution, with the views of it that several questions share."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from simspt.analysis.explain.blame import Waits
from simspt.analysis.explain.ledger import Ledger
from simspt.analysis.explain.processors import lay_out
from simspt.analysis.explain.steps import fill
from simspt.engine.replay import Replay
from simspt.engine.scenario import Change
from simspt.engine.timeline import Timeline
from simspt.graph.tables import NONE
from simspt.kernels.excess import Steps
from simspt.support.arrays import Array

ROUNDING = 1e-11  # Of the run time. Paths that differ by less are tied.


class Execution:
    """Each view is made on first use. `by` is the kind of site that tables name."""

    def __init__(self, replay: Replay, change: Change, by: str | None = None) -> None:
        self.replay, self.change, self.by = replay, change, by
        self.graph, self.bursts = replay.graph, replay.bursts
        self.machine = change.machine or replay.source
        self.ledger = Ledger(self.bursts, by)

    @cached_property
    def timeline(self) -> Timeline:
        return self.replay.timeline(self.change)

    @cached_property
    def steps(self) -> Steps:
        return fill(*lay_out(self.graph, self.timeline, self.machine.workers))

    @cached_property
    def waits(self) -> Waits:
        return Waits(self.steps, self.ledger)

    @property
    def run_time(self) -> float:
        return float(self.steps.end[-1])

    @property
    def slack(self) -> Array:
        """By operation, without the dust that rounding leaves on a critical path."""
        slack = _bare(self.timeline).slack
        return np.where(slack > ROUNDING * self.timeline.run_time, slack, 0.0)

    @property
    def processors(self) -> int:
        return len(self.steps.rank)

    @cached_property
    def ending_call(self) -> Array:
        """For each group of operations, the call site at which its bursts end."""
        shares, call = self.bursts.group_shares("call"), np.full(len(self.bursts.example), NONE)
        call[shares.owner] = shares.site
        return call

    def keep_only_timeline(self) -> None:
        """Give up the replay, to free memory."""
        _ = self.timeline
        del self.replay

    def keep_only_steps(self) -> None:
        """Give up the timeline, which is several times as large."""
        self.timeline = _bare(self.timeline)
        parts = lay_out(self.graph, self.timeline, self.machine.workers)
        del self.timeline
        self.steps = fill(*parts)


def _bare(timeline: Timeline) -> Timeline:
    """A copy without the arrays that `timeline` has worked out, and that keeps its own apart."""
    return replace(timeline, schedule=replace(timeline.schedule))
