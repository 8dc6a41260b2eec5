"""`info`: what a run holds, and what of it is left out, repaired or unmatched."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from simspt.arrays import lookup
from simspt.graph.graph import Graph
from simspt.graph.tables import CollectiveKind, OpKind
from simspt.loading import Run, load
from simspt.results import Result
from simspt.units import NS_PER_S


@dataclass(frozen=True, eq=False, kw_only=True)
class Summary(Result):
    ranks: int
    threads: int
    operations: int
    messages: int
    bytes: int
    collectives: int
    locks: int
    sites: int
    samples: int
    recordings: int
    span_s: float | None
    computation_s: float
    unmatched: int
    unmodelled: pd.DataFrame
    ignored: dict[str, int]
    repairs: list[str]
    provenance: dict[str, Any]


def info(run: Run) -> Summary:
    """Describe the whole of `run`, without replaying it."""
    graph = load(run)
    members, notes = graph.members, graph.notes
    startup = np.isin(graph.ops.kind[members.post], (OpKind.INIT, OpKind.FINALIZE))
    between_ranks = ~startup & (members.kind != CollectiveKind.THREAD_BARRIER)
    return Summary(
        ranks=graph.ranks,
        threads=len(graph.threads),
        operations=len(graph.ops),
        messages=len(graph.sends),
        bytes=int(graph.sends.size.sum()),
        collectives=len(np.unique(members.collective[between_ranks])),
        locks=len(np.unique(graph.holds.lock)),
        sites=len(graph.sites),
        samples=int(graph.samples.count.sum()),
        recordings=1 + len(graph.repeats),
        span_s=None if graph.span_ns is None else graph.span_ns / NS_PER_S,
        computation_s=float(graph.ops.work.sum()) / NS_PER_S,
        unmatched=graph.unmatched,
        unmodelled=_unmodelled(graph),
        ignored=dict(notes.ignored),
        repairs=list(notes.repairs),
        provenance=dict(notes.provenance),
        warnings=list(notes.warnings),
    )


def _unmodelled(graph: Graph) -> pd.DataFrame:
    ops = graph.ops.take(graph.ops.kind == OpKind.UNMODELLED)
    calls = np.array([site.call or site.name for site in graph.sites], object)
    rows = pd.DataFrame(
        {
            "call": lookup(calls, ops.site, "unknown"),
            "count": ops.visits.astype(np.int64),
            "time_s": (ops.end - ops.start) / NS_PER_S,
        }
    )
    totals = rows.groupby("call", as_index=False).sum()
    return totals.sort_values("time_s", ascending=False, kind="stable", ignore_index=True)
