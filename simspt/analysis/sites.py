"""`sites`: the code points of a run, with the time that a profiler would give them."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from simspt.analysis.pooling import aligned, mean, mean_table, merged
from simspt.analysis.results import Result
from simspt.engine.cost.bursts import Bursts
from simspt.formats import Run, load
from simspt.graph.graph import Graph, site_frame
from simspt.graph.sites import SITE_KINDS
from simspt.graph.tables import NONE
from simspt.graph.window import trim
from simspt.support.errors import InputError, suggestion
from simspt.support.units import NS_PER_S


@dataclass(frozen=True, eq=False, kw_only=True)
class Profile(Result):
    computation_s: float
    sites: pd.DataFrame
    _recordings: int = field(default=1, repr=False)


def sites(run: Run, *, kind: str | None = None, window: str = "mpi") -> Profile:
    """The sites of `run`, longest first. `time_s` is the time that a speedup would shorten."""
    if kind is not None and kind not in SITE_KINDS:
        raise InputError(f"{kind!r} is no kind of site. {suggestion(kind, SITE_KINDS)}")
    recordings = [trim(graph, window) for graph in aligned(load(run))]
    tables = [site_profile(graph, Bursts(graph)) for graph in recordings]
    table = mean_table(tables, ["id"], line="first")
    if kind:
        table = table[table["kind"] == kind]
    return Profile(
        computation_s=mean(float(graph.ops.work.sum()) for graph in recordings) / NS_PER_S,
        sites=table.sort_values("time_s", ascending=False, kind="stable", ignore_index=True),
        _recordings=len(recordings),
        warnings=merged(graph.notes.warnings for graph in recordings),
    )


def site_profile(graph: Graph, bursts: Bursts) -> pd.DataFrame:
    """One row a site, in the graph's order. `call_time_s` is the measured time inside calls."""
    ops, table = graph.ops, site_frame(graph.sites)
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
    )[["id", "name", "kind", *table.columns[3:], "visits", "time_s", "call_time_s"]]
