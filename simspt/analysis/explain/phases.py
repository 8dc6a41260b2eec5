"""How a run repeats itself: its phases, its period, and a site's time by rank and iteration.

A phase is the bursts of computation that lie in the same code and last about as long.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from simspt.analysis.explain.execution import Execution
from simspt.analysis.pooling import by_falling, mean, mean_table
from simspt.engine.scenario import select
from simspt.graph.tables import OpKind
from simspt.support.arrays import (
    NONE,
    Array,
    group_ids,
    heaviest,
    lookup,
    position_in_group,
    starts_run,
)
from simspt.support.errors import InputError
from simspt.support.memory import reserve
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
_BYTES_A_ROW = 64
_FEWEST_ITERATIONS = 3
_MOST_BURSTS, _LONGEST_LAG = 12_000, 3_000
# Polls and handshakes come and go, and would hide a period. They are cut off at the widest gap
# among the lengths between these shares of a typical burst.
_SMALL_BURSTS = np.array([0.01, 0.25])
_USUAL = 0.85  # Bursts beyond this quantile of their code are noise or a rare extra step.
# Mismatch is the share of computation that does not line up with a shifted copy of itself.
_WORST_MISMATCH = 0.5
_MISMATCH_ALLOWED = 0.15  # Beyond the best, so that the shortest period wins.
_CYCLE_GAIN = 0.03


@dataclass(frozen=True)
class Period:
    iterations: int
    period_s: float  # The median, without the first iteration, which includes start-up.
    # The iterations after which the pattern repeats more exactly, as with output every tenth.
    cycle: int | None
    _ends: Array  # The steps that end the iterations on the busiest processor.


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


def find_period(run: Execution) -> Period | None:
    steps = run.steps
    work = steps.called - steps.begin
    busiest = np.bincount(steps.lane, work).argmax()
    own = np.arange(steps.first[busiest], steps.first[busiest + 1])
    own = own[~steps.is_idle[own]]
    code = run.code_of_steps[own]
    burst, length = _main_bursts(code, work[own])
    lag = _best_lag(code[burst], length)
    if lag is None:
        return None
    ends = own[_iteration_ends(code, burst, length, lag)]
    if len(ends) < _FEWEST_ITERATIONS:
        return None
    multiples = _mismatch(code[burst], length)[lag - 1 :: lag]
    closer = (multiples < multiples[0] / 2) & (multiples < multiples[0] - _CYCLE_GAIN)
    return Period(
        iterations=len(ends),
        period_s=float(np.median(np.diff(steps.end[ends]))) / NS_PER_S,
        cycle=1 + int(closer.argmax()) if closer.any() else None,
        _ends=ends,
    )


def mean_period(periods: Sequence[Period | None]) -> Period | None:
    """The first recording's, with the mean length of those that count as many iterations."""
    if (first := periods[0]) is None:
        return None
    return replace(first, period_s=mean(p.period_s for p in periods if p and are_alike(p, first)))


def are_alike(one: Period | None, other: Period | None) -> bool:
    return (one and one.iterations) == (other and other.iterations)


def _main_bursts(code: Array, work: Array) -> tuple[Array, Array]:
    """The bursts that recur and matter, and their lengths, with one-off giants cut down."""
    burst = np.flatnonzero((work > 0) & (np.bincount(code)[code] >= _FEWEST_ITERATIONS))
    if len(burst) < _FEWEST_ITERATIONS:
        return burst[:0], work[:0]
    length = np.minimum(work[burst], np.sort(work[burst])[-_FEWEST_ITERATIONS])
    rising = np.sort(length)
    typical = rising[np.searchsorted(np.cumsum(rising), rising.sum() / 2)]
    low, high = _SMALL_BURSTS * typical
    between = np.concatenate([[low], rising[(low < rising) & (rising < high)], [high]])
    large = length > between[np.argmax(between[1:] / between[:-1])]
    return burst[large], length[large]


def _best_lag(code: Array, length: Array) -> int | None:
    """By code and length; or by code alone, where lengths are too uneven to show a pattern."""
    by_code = pd.Series(length).groupby(code)
    usual = np.minimum(length, by_code.transform("quantile", _USUAL, "higher").to_numpy())
    for lengths in (usual, by_code.transform("median").to_numpy()):
        mismatch = _mismatch(code, lengths)
        fits = mismatch <= min(mismatch.min(initial=1) + _MISMATCH_ALLOWED, _WORST_MISMATCH)
        if fits.any():
            return 1 + int(fits.argmax())
    return None


def _mismatch(code: Array, length: Array) -> Array:
    """For each lag from 1, over the middle of the run."""
    skipped = max(len(code) - _MOST_BURSTS, 0) // 2
    code, length = (values[skipped : skipped + _MOST_BURSTS] for values in (code, length))
    mismatch = np.ones(min(len(code) // _FEWEST_ITERATIONS, _LONGEST_LAG))
    for lag in range(1, len(mismatch) + 1):
        lined_up = np.minimum(length[lag:], length[:-lag])[code[lag:] == code[:-lag]].sum()
        mismatch[lag - 1] -= 2 * lined_up / (length[lag:].sum() + length[:-lag].sum())
    return mismatch


def _iteration_ends(code: Array, burst: Array, length: Array, lag: int) -> Array:
    """Count by the heaviest code; cut at the last code that recurs in step with it."""
    per_iteration = np.rint(np.bincount(code[burst]) * lag / len(burst)).astype(int)
    if not per_iteration.any():
        return burst[:0]
    heaviest = np.argmax(np.bincount(code[burst], length) * (per_iteration > 0))
    visits = burst[code[burst] == heaviest]
    stride = per_iteration[heaviest]
    ends = visits[len(visits) % stride :][stride - 1 :: stride]
    regular = np.flatnonzero(np.bincount(code)[code] % len(ends) == 0)
    if len(regular) and regular[-1] > ends[-1]:
        closing = np.flatnonzero(code == code[regular[-1]]).reshape(len(ends), -1)[:, -1]
        if (closing >= ends).all() and (closing[:-1] < ends[1:]).all():
            return closing
    return np.asarray(ends)


def iteration_table(
    run: Execution, period: Period | None, site: str, *, sparse: bool = False
) -> pd.DataFrame:
    """A row for each rank and iteration: the computation of `site`, and the time in its calls.

    A master may have an iteration for each rank. `sparse` leaves out the rows without a step.
    """
    if period is None:
        raise InputError(
            "--iterations needs a run that repeats itself. Choose such a part with --window."
        )
    graph, steps, targets = run.graph, run.steps, select(run.graph, site)
    if targets[0].visit is not None:
        raise InputError(f"--iterations shows every visit. Leave the visit out of {site}.")
    share = np.minimum(sum(run.bursts.share_of(target.site) for target in targets), 1)
    work = (steps.called - steps.begin) * lookup(share, steps.op, 0.0)
    calls = np.isin(lookup(graph.ops.site, steps.op), [target.site for target in targets])
    iteration, count = _iteration_of_steps(run, period._ends), period.iterations
    inside = iteration < count
    cell = (steps.rank[steps.lane].astype(np.int64) * count + iteration)[inside]
    if sparse:
        cells, cell = np.unique(cell, return_inverse=True)
    else:
        reserve(_BYTES_A_ROW * graph.ranks * count, "The table of ranks by iterations")
        cells = np.arange(graph.ranks * count)
    rank, number = np.divmod(cells, count)
    table = pd.DataFrame({"rank": rank, "iteration": number})
    for name, time in (("time_s", work), ("call_time_s", (steps.end - steps.called) * calls)):
        table[name] = np.bincount(cell, time[inside], len(table)) / NS_PER_S
    if targets[0].ranks is not None:
        table = table[table["rank"].isin(targets[0].ranks)].reset_index(drop=True)
    return table


def _iteration_of_steps(run: Execution, ends: Array) -> Array:
    """Processors count their own iterations where they can, or else use the busiest one's clock."""
    steps = run.steps
    alike, regular = _ends_in_the_same_code(run, ends), _ends_at_a_regular_site(run, len(ends))
    own = np.union1d(alike, regular[~np.isin(steps.lane[regular], steps.lane[alike])])
    passed = np.searchsorted(own, np.arange(len(steps.op)))
    by_clock = np.searchsorted(steps.end[ends], (steps.begin + steps.called) / 2)
    counts = np.bincount(steps.lane[own], minlength=run.processors) > 0
    return np.where(counts[steps.lane], passed - passed[steps.first[steps.lane]], by_clock)


def _ends_in_the_same_code(run: Execution, ends: Array) -> Array:
    steps, code = run.steps, run.code_of_steps
    visits = np.flatnonzero((code == code[ends[0]]) & ~steps.is_idle)
    lane = steps.lane[visits]
    turn, count = position_in_group(lane), np.bincount(lane)
    is_alike = count[lane] == count[steps.lane[ends[0]]]
    return np.asarray(visits[is_alike & np.isin(turn, turn[np.isin(visits, ends)])])


def _ends_at_a_regular_site(run: Execution, iterations: int) -> Array:
    """On each processor, at the last site that it visits equally often in every iteration."""
    steps, ops = run.steps, run.graph.ops
    can_end = (ops.site != NONE) & (ops.kind != OpKind.ENTER)
    visits = np.flatnonzero(can_end[steps.op] & ~steps.is_idle)
    series, _ = group_ids(steps.lane[visits], ops.site[steps.op[visits]])
    stride, rest = np.divmod(np.bincount(series)[series], iterations)
    regular = np.flatnonzero(rest == 0)
    last = regular[np.roll(starts_run(steps.lane[visits[regular]]), -1)]
    closes = (position_in_group(series) + 1) % np.maximum(stride, 1) == 0
    return np.asarray(visits[np.isin(series, series[last]) & closes])
