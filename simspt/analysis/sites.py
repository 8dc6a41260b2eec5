"""`sites`: the code points of a run, with the time that a profiler would give them."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from simspt.analysis.pooling import aligned, by_falling, mean, mean_table, stored_caveats
from simspt.analysis.results import Result
from simspt.analysis.site_usage import usage_columns
from simspt.engine.anchor.cores import without_waits_for_cores
from simspt.engine.anchor.readings import Judge
from simspt.engine.anchor.waits import with_waits_as_waits
from simspt.engine.cost.bursts import Bursts
from simspt.engine.cost.profiles import Shares
from simspt.engine.scenario import Change, Target
from simspt.formats import Run, load
from simspt.graph.graph import Graph, site_frame
from simspt.graph.sites import SITE_KINDS
from simspt.graph.window import trim
from simspt.support.arrays import NONE, Array
from simspt.support.errors import InputError, suggestion
from simspt.support.units import NS_PER_S

if TYPE_CHECKING:
    from simspt.engine.replay import Replay

_FUNCTIONS_AT_ONCE = 32


@dataclass(frozen=True, eq=False, kw_only=True)
class Profile(Result):
    computation_s: float
    sites: pd.DataFrame
    _recordings: int = field(default=1, repr=False)


def sites(run: Run, *, kind: str | None = None, window: str = "mpi") -> Profile:
    """The sites of `run`, longest first. `time_s` is the time that a speedup would shorten."""
    if kind is not None and kind not in SITE_KINDS:
        raise InputError(f"{kind!r} is no kind of site. {suggestion(kind, SITE_KINDS)}")
    quiet = (without_waits_for_cores(trim(graph, window)) for graph in aligned(load(run)))
    recordings = [with_waits_as_waits(graph, Judge()) for graph in quiet]
    table = mean_table([*map(_profile, recordings)], ["id"], line="first", ipc="mean")
    if kind:
        table = table[table["kind"] == kind]
    return Profile(
        computation_s=mean(float(graph.ops.work.sum()) for graph in recordings) / NS_PER_S,
        sites=by_falling(table, "time_s"),
        _recordings=len(recordings),
        warnings=stored_caveats(recordings),
    )


def _profile(graph: Graph) -> pd.DataFrame:
    """One row a site, in the graph's order. `call_time_s` is the measured time inside calls."""
    ops, bursts, table = graph.ops, Bursts(graph), site_frame(graph.sites)
    named = ops.site != NONE
    inside = np.bincount(ops.site[named], (ops.end - ops.start)[named], len(graph.sites))
    # A lock is charged the calls that take it, but not the waits on its conditions.
    holds = graph.holds.take(~np.isin(graph.holds.acquire, graph.holds.release))
    holds = holds.take((holds.site != NONE) & (holds.site != ops.site[holds.acquire]))
    inside = inside + np.bincount(holds.site, (ops.end - ops.start)[holds.acquire], len(inside))
    return table.assign(
        visits=bursts.site_visits.astype(np.int64),
        time_s=bursts.site_time / NS_PER_S,
        call_time_s=np.where(table["kind"].isin(["call", "lock"]), inside / NS_PER_S, np.nan),
    )[["id", "name", "kind", *table.columns[3:], "visits", "time_s", "call_time_s"]].assign(
        **usage_columns(bursts)
    )


class ChangedWork:
    """The computation of one recording under a what-if, and the sites that it then belongs to.

    `work`, `delay` and `cost_class` go by operation. A delay is no site's: no speedup reaches it.
    """

    def __init__(self, replay: Replay, change: Change) -> None:
        self.bursts, self._change = replay.bursts, change
        self._costs = replay.costed([change]).work
        scale, offset = self._costs.costs([change])
        self.cost_class, self._scale = self._costs.of_op, scale
        self.work = replay.graph.ops.work * scale[self.cost_class, 0]
        self.delay = offset[self.cost_class, 0]

    @cached_property
    def functions(self) -> Shares:
        """Rows sorted by cost class: the share of its changed work that each function has.

        That is what would go if the function were removed, which leaves the rules to the engine.
        """
        sampled = np.unique(self.bursts.graph.samples.site)
        parts = [Shares(sampled[:0], sampled[:0], np.zeros(0))]
        for first in range(0, len(sampled), _FUNCTIONS_AT_ONCE):
            some = sampled[first : first + _FUNCTIONS_AT_ONCE]
            without = [self._change + Change(((Target(site), 1.0),)) for site in some.tolist()]
            removed = self._scale - self._costs.costs(without).scale
            owner, column = np.nonzero(removed > 0)
            parts.append(
                Shares(owner, some[column], removed[owner, column] / self._scale[owner, 0])
            )
        owner, site, share = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(owner, kind="stable")
        return Shares(owner[order], site[order], share[order])

    @cached_property
    def site_time(self) -> Array:
        """The computation that a further speedup of each site would shorten."""
        return self.by_site(self.work) if self._change else self.bursts.site_time

    @property
    def own_time(self) -> Array:
        """By site: its time, less that of the regions inside it."""
        innermost = self.bursts.by_site(self.work, "region", innermost=True)
        return np.where(self.bursts.kinds == "region", innermost, self.site_time)

    def by_site(self, time: Array) -> Array:
        """Charge a time for each operation to sites of all kinds."""
        owner, site, share = self.functions
        by_class = np.bincount(self.cost_class, time)
        sampled = np.bincount(site, by_class[owner] * share, len(self.bursts.kinds))
        whole = (self.bursts.by_site(time, kind) for kind in SITE_KINDS if kind != "function")
        return np.asarray(sum(whole, sampled))
