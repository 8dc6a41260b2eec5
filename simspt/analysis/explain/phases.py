"""Phases: bursts of computation that lie in the same code and last about as long."""

import re
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from simspt.analysis.explain.execution import Execution
from simspt.analysis.pooling import mean_table
from simspt.support.arrays import Array, group_ids, lookup
from simspt.support.units import NS_PER_S

_BINS_AN_OCTAVE = 8
_WIDEST_GAP = 2  # In bins, inside one phase: lengths 30% apart are always told apart.
_DENSE = 0.1  # Of the fullest bin of the same code, by bursts or by time.
_SMALLEST_SHARE = 0.005
_FAR = 1 << 20  # More bins than any two lengths can differ by.


def code_of_steps(run: Execution) -> Array:
    """A number for each step that stands for its innermost region and its ending call.

    Tasks have a region each, so those whose names differ only in digits count as one.
    """
    graph, bursts = run.graph, run.bursts
    region = lookup(graph.contexts.site, graph.ops.context[bursts.example])
    if not graph.ordered:
        stems = np.array([re.sub(r"\d+", "", site.name) for site in graph.sites], str)
        region = lookup(np.unique(stems, return_inverse=True)[1], region)
    code, _ = group_ids(region, run.ending_call)
    return lookup(code.astype(np.int32), lookup(bursts.group, run.steps.op))


def find_phases(run: Execution) -> pd.DataFrame:
    """One row a phase, the longest in total first. Those under 0.5% of computation are left out."""
    steps = run.steps
    burst = np.flatnonzero(steps.called > steps.begin)
    length, op = steps.called[burst] - steps.begin[burst], steps.op[burst]
    phase = _cluster(code_of_steps(run)[burst], length)
    count, total = np.bincount(phase), np.bincount(phase, length)
    mean = total / count
    first, last = np.full(len(count), np.inf), np.zeros(len(count))
    np.minimum.at(first, phase, steps.begin[burst])
    np.maximum.at(last, phase, steps.called[burst])
    _, on_rank = group_ids(phase, run.graph.op_rank[op])
    _, example = group_ids(phase)
    call = run.ending_call[run.bursts.group[op[example]]]
    table = pd.DataFrame(
        run.ledger.columns(run.ledger.largest(phase, op, length))
        | {
            "call": np.array([*(site.name for site in run.graph.sites), None], object)[call],
            "bursts": count,
            "ranks": np.bincount(phase[on_rank]),
            "mean_s": mean / NS_PER_S,
            "variation": np.sqrt(np.bincount(phase, (length - mean[phase]) ** 2) / count) / mean,
            "time_s": total / NS_PER_S,
            "share": total / total.sum(),
            "first_s": first / NS_PER_S,
            "last_s": last / NS_PER_S,
        }
    )
    table = table[table["share"] >= min(_SMALLEST_SHARE, table["share"].max())]
    return table.sort_values("time_s", ascending=False, kind="stable", ignore_index=True)


def mean_phases(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """The phases of a run, from those of its recordings."""
    if len(tables) == 1:
        return tables[0]
    tracks: dict[Hashable, list[dict[int, Any]]] = {}
    for column, table in enumerate(tables):
        codes = table[["id", "call"]].fillna("")
        for code, phases in table.groupby([codes["id"], codes["call"]]):
            extend_tracks(tracks.setdefault(code, []), list(phases.itertuples()), column)
    numbered = [table.assign(track=0, unrounded=table["bursts"] * 1.0) for table in tables]
    for number, track in enumerate(track for alike in tracks.values() for track in alike):
        for column, phase in track.items():
            numbered[column].loc[phase.Index, "track"] = number
    where_found = dict.fromkeys(("variation", "first_s", "last_s"), "mean")
    pooled = mean_table(numbered, ["track"], ["time_s"], ranks="max", **where_found)
    pooled["mean_s"] = pooled["time_s"] / pooled.pop("unrounded")
    return pooled.drop(columns="track")


def extend_tracks(tracks: list[dict[int, Any]], phases: list[Any], column: int) -> None:
    """Give each of one run's phases to the track that is nearest in length and in count."""
    from scipy.optimize import linear_sum_assignment

    def place(phase: Any) -> Array:
        return np.log([phase.mean_s, phase.bursts / phase.ranks])

    distance = [[np.sum((place(p) - place(t[max(t)])) ** 2) for t in tracks] for p in phases]
    paired = dict(zip(*linear_sum_assignment(np.array(distance)), strict=True))
    for index, phase in enumerate(phases):
        if index in paired:
            tracks[paired[index]][column] = phase
        else:
            tracks.append({column: phase})


def _cluster(code: Array, length: Array) -> Array:
    """Density clustering on a grid of log lengths. Bursts in sparse bins join the nearest."""
    if not len(code):
        return code
    grid = np.floor(np.log2(length) * _BINS_AN_OCTAVE).astype(np.int32)
    cell, example = group_ids(code, grid)
    code = code[example]
    place = code.astype(np.int64) * _FAR + grid[example]
    dense = np.zeros(len(example), bool)
    for weight in (np.bincount(cell).astype(float), np.bincount(cell, length)):
        fullest = np.zeros(code.max() + 1)
        np.maximum.at(fullest, code, weight)
        dense |= weight >= _DENSE * fullest[code]
    cores = place[dense]
    phase_of_core = np.cumsum(np.diff(cores, prepend=cores[0] - _FAR) > _WIDEST_GAP) - 1
    nearest = np.searchsorted((cores[:-1] + cores[1:]) / 2, place)
    return np.asarray(phase_of_core[nearest][cell])
