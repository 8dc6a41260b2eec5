"""The phases of a run: bursts of computation that lie in the same code and last about as long."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from simspt.analysis.explain.execution import Execution
from simspt.analysis.pooling import by_falling, mean_table
from simspt.support.arrays import (
    Array,
    group_ids,
    heaviest,
)
from simspt.support.units import NS_PER_S

Track = dict[int, Any]  # A phase's row in each run that has it.
# Columns that only serve to find a phase again. `purity` is the share of its largest site.
FOR_TRACKING = ["region", "purity"]
_OTHER_WORK = 10  # Phases without any site in common are as far apart as lengths of 1 and e**10.
_BINS_AN_OCTAVE = 8
_WIDEST_GAP = 2  # In bins, inside one phase: lengths 30% apart are always told apart.
_DENSE = 0.1  # Of the fullest bin of the same code, by bursts or by time.
_SMALLEST_SHARE = 0.005
_FAR = 1 << 20  # More bins than any two lengths can differ by.


def find_phases(run: Execution) -> pd.DataFrame:
    """One row a phase, the longest in total first. Those under 0.5% of computation are left out."""
    steps = run.steps
    burst = np.flatnonzero(steps.called > steps.begin)
    length, op = steps.called[burst] - steps.begin[burst], steps.op[burst]
    phase = _cluster(run.code_of_steps[burst], length)
    count, total = np.bincount(phase), np.bincount(phase, length)
    mean = total / count
    first, last = np.full(len(count), np.inf), np.zeros(len(count))
    np.minimum.at(first, phase, steps.begin[burst])
    np.maximum.at(last, phase, steps.called[burst])
    _, on_rank = group_ids(phase, run.graph.op_rank[op])
    _, example = group_ids(phase)
    group = run.bursts.group[op[example]]
    owner, site, part = run.ledger.split(phase, op, length)
    largest = heaviest(owner, site, part)
    names = np.array([*(site.name for site in run.graph.sites), None], object)
    table = run.ledger.table(
        largest,
        call=names[run.ending_call[group]],
        bursts=count,
        ranks=np.bincount(phase[on_rank]),
        mean_s=mean / NS_PER_S,
        variation=np.sqrt(np.bincount(phase, (length - mean[phase]) ** 2) / count) / mean,
        time_s=total / NS_PER_S,
        share=total / total.sum(),
        first_s=first / NS_PER_S,
        last_s=last / NS_PER_S,
        region=np.append(run.stems, "")[run.region[group]],
        purity=np.bincount(owner, part * (site == largest[owner])) / total,
    )
    table = table[table["share"] >= min(_SMALLEST_SHARE, table["share"].max())]
    return by_falling(table, "time_s")


def mean_phases(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """The phases of a run, from those of its recordings."""
    if len(tables) == 1:
        return tables[0]
    numbered = [table.assign(track=0, unrounded=table["bursts"] * 1.0) for table in tables]
    for number, track in enumerate(track_phases(tables)):
        for column, phase in track.items():
            numbered[column].loc[phase.Index, "track"] = number
    where_found = dict.fromkeys(("variation", "first_s", "last_s", "purity"), "mean")
    pooled = mean_table(numbered, ["track"], ["time_s"], ranks="max", **where_found)
    pooled["mean_s"] = pooled["time_s"] / pooled.pop("unrounded")
    return pooled.drop(columns="track")


def track_phases(
    tables: Sequence[pd.DataFrame], calls: Sequence[Mapping[str, Hashable]] = ()
) -> list[Track]:
    """Follow phases through several runs. `calls` says by run which call each name stands for.

    Their code pairs them, and not their names: where two functions take about half of a loop each,
    chance decides which of them names it.
    """
    by_code: dict[Hashable, list[Track]] = defaultdict(list)
    for run, table in enumerate(tables):
        phases: dict[Hashable, list[Any]] = defaultdict(list)
        for phase in table.fillna({"call": ""}).itertuples():
            phases[phase.region, calls[run].get(phase.call) if calls else phase.call].append(phase)
        for code, alike in phases.items():
            _extend(by_code[code], alike, run)
    return [track for tracks in by_code.values() for track in tracks]


def _extend(tracks: list[Track], phases: list[Any], run: int) -> None:
    """Give each of one run's phases to the nearest track, or else to a new one."""
    from scipy.optimize import linear_sum_assignment

    distance = [[_distance(phase, track[max(track)]) for track in tracks] for phase in phases]
    paired = dict(zip(*linear_sum_assignment(np.array(distance)), strict=True))
    for index, phase in enumerate(phases):
        if index in paired:
            tracks[paired[index]][run] = phase
        else:
            tracks.append({run: phase})


def _distance(one: Any, other: Any) -> float:
    """In length, in count, and in the share of their work that must lie at different sites."""
    places = np.log([[phase.mean_s, phase.bursts / phase.ranks] for phase in (one, other)])
    different = max(one.purity + other.purity - 1, 0) * (one.name != other.name)
    return float(np.sum(np.diff(places, axis=0) ** 2) + (_OTHER_WORK * different) ** 2)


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
