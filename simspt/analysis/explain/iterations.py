"""How a run repeats itself: its period, and a site's time by rank and iteration.

Iterations belong to the program, so they are counted in the run as it was recorded. A what-if
changes only how long they take.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np
import pandas as pd

from simspt.analysis.explain.execution import Execution
from simspt.analysis.explain.keyed_sums import KeyedSums
from simspt.analysis.gpu.steps import TrainingSteps
from simspt.analysis.pooling import mean
from simspt.engine.scenario import Target, select
from simspt.graph.graph import Graph
from simspt.graph.profile_tables import CallPaths, Samples
from simspt.graph.tables import OpKind
from simspt.support.arrays import NONE, Array, group_ids, lookup, position_in_group, starts_run
from simspt.support.errors import InputError
from simspt.support.memory import reserve
from simspt.support.units import NS_PER_S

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
_EXTRA_STEPS = 3  # At most, before the loop and after it.
_FEWEST_SAMPLES, _ALWAYS = 20, 0.95  # To tell which callers a step always has.
_STRAYS = 0.1  # Of the iterations: how many a stalled burst may add, or a quick one take away.


@dataclass(frozen=True)
class Period:
    iterations: int
    period_s: float  # The median, without the first iteration, which includes start-up.
    # The iterations after which the pattern repeats more exactly, as with output every tenth.
    cycle: int | None
    _ends: Array  # The operations that end the iterations on the busiest processor.


class LaneSteps(NamedTuple):
    """Some of the busiest processor's."""

    place: Array  # Rising.
    code: Array
    work: Array  # As recorded.
    end: Array

    def take(self, rows: Array | slice) -> "LaneSteps":
        return LaneSteps(*(column[rows] for column in self))

    @classmethod
    def joined(cls, pieces: Iterable["LaneSteps"]) -> "LaneSteps":
        return cls(*map(np.concatenate, zip(*pieces, strict=True)))


Pieces = Callable[[], Iterable[LaneSteps]]
TimedSamples = tuple[Samples, Array]  # With the times at which their bursts end.


def find_period(run: Execution) -> Period | None:
    """`run` has no what-if. `retimed` gives the period under one."""
    steps, graph = run.steps, run.graph
    if len(graph.stretches):  # Those that a budget kept do not follow each other.
        return None
    if run.limited and run.limited.steps:
        return _of_training(run, run.limited.steps)
    work = np.where(steps.called > steps.begin, lookup(graph.ops.work, steps.op, 0.0), 0.0)
    busiest = np.bincount(steps.lane, work).argmax()
    own = np.arange(steps.first[busiest], steps.first[busiest + 1])
    own = own[~steps.is_idle[own]]
    lane = LaneSteps(own, run.code_of_steps[own], work[own], steps.end[own])

    def samples() -> Iterable[TimedSamples]:
        if len(graph.samples):
            done = np.zeros(len(graph.ops))
            done[steps.op[~steps.is_idle]] = steps.called[~steps.is_idle]
            yield graph.samples, done[graph.samples.op]

    found = period_in(lane, lambda: [lane], samples(), graph.paths)
    return found and replace(found[0], _ends=steps.op[found[1].place])


def _of_training(run: Execution, steps: TrainingSteps) -> Period:
    length = float(np.median(steps.spans(run.timeline).length))
    return Period(len(steps), length / NS_PER_S, None, steps.last[0])


def period_in(
    typical: LaneSteps, pieces: Pieces, samples: Iterable[TimedSamples], paths: CallPaths
) -> tuple[Period, LaneSteps] | None:
    """The pattern is learned from a `typical` stretch, and counted in all the `pieces`.

    Also returns the steps that end the iterations.
    """
    burst, length, least = _main_bursts(typical.code, typical.work)
    code = typical.code[burst]
    if (lag := _best_lag(code, length)) is None:
        return None
    if not (per_iteration := np.rint(np.bincount(code) * lag / len(code)).astype(int)).any():
        return None
    heaviest = int(np.argmax(np.bincount(code, length) * (per_iteration > 0)))
    ends = _iteration_ends(pieces, heaviest, per_iteration[heaviest], least)
    ends = ends.take(_in_the_loop(samples, paths, ends.end))
    if len(ends.place) < _FEWEST_ITERATIONS:
        return None
    multiples = _mismatch(code, length, lag)
    closer = (multiples < multiples[0] / 2) & (multiples < multiples[0] - _CYCLE_GAIN)
    cycle = 1 + int(closer.argmax()) if closer.any() else None
    return Period(len(ends.place), _median_s(ends.end), cycle, ends.place), ends


def retimed(period: Period | None, run: Execution) -> Period | None:
    """The same iterations in another execution of the same recording."""
    if run.limited and run.limited.steps:
        return _of_training(run, run.limited.steps)
    return period and replace(period, period_s=_median_s(run.steps.end[ending_steps(run, period)]))


def ending_steps(run: Execution, period: Period) -> Array:
    """In order of time, as a what-if may deal the jobs of a pool out anew."""
    steps = run.steps
    own = np.flatnonzero(~steps.is_idle & np.isin(steps.op, period._ends))
    own = own[np.argsort(steps.end[own], kind="stable")][::-1]
    return np.asarray(own[np.sort(np.unique(steps.op[own], return_index=True)[1])][::-1])


def _median_s(ends: Array) -> float:
    return float(np.median(np.diff(ends))) / NS_PER_S


def _in_the_loop(samples: Iterable[TimedSamples], frames: CallPaths, ends: Array) -> slice:
    """Set-up and final checks often run a step's kernel too, but from other callers."""
    if len(ends) < 2 * _EXTRA_STEPS + _FEWEST_ITERATIONS:
        return slice(None)
    found: KeyedSums | None = None
    for some, done in samples:
        some, iteration = (
            some.take(some.path != NONE),
            np.searchsorted(ends, done[some.path != NONE]),
        )
        iteration[(iteration >= _EXTRA_STEPS) & (iteration < len(ends) - _EXTRA_STEPS)] = (
            _EXTRA_STEPS
        )
        keys = {"site": some.site, "path": some.path, "iteration": iteration}
        tally = KeyedSums.of(keys, {"count": some.count, "independent": some.independent})
        found = found.then(tally) if found else tally
    if not found or not len(site := found.keys["site"]):
        return slice(None)
    kernel = site == np.bincount(site, found.sums["count"]).argmax()
    iteration = found.keys["iteration"][kernel]
    paths, path = np.unique(found.keys["path"][kernel], return_inverse=True)
    callers = [_callers(frames, row) for row in paths.tolist()]
    weights = np.bincount(path, found.sums["independent"][kernel] * (iteration == _EXTRA_STEPS))
    if weights.sum() < _FEWEST_SAMPLES:
        return slice(None)
    seen = Counter[int]()
    for functions, weight in zip(callers, weights, strict=True):
        seen.update(dict.fromkeys(functions, weight))
    usual = {function for function, weight in seen.items() if weight >= _ALWAYS * weights.sum()}
    # A path that the loop takes as well, as when its unwinding was cut short, says nothing.
    is_apart = np.array([not usual <= functions for functions in callers]) & (weights == 0)
    outside = np.setdiff1d(iteration[is_apart[path]], iteration[~is_apart[path]])
    first = outside[outside < _EXTRA_STEPS].max(initial=-1) + 1
    return slice(first, outside[outside >= _EXTRA_STEPS].min(initial=len(ends)))


def _callers(paths: CallPaths, row: int) -> set[int]:
    functions = set()
    while row != NONE:
        functions.add(int(paths.site[row]))
        row = int(paths.parent[row])
    return functions


def mean_period(periods: Sequence[Period | None]) -> Period | None:
    """The first recording's, with the mean length of those that count as many iterations."""
    if (first := periods[0]) is None:
        return None
    return replace(first, period_s=mean(p.period_s for p in periods if p and are_alike(p, first)))


def are_alike(one: Period | None, other: Period | None) -> bool:
    return (one and one.iterations) == (other and other.iterations)


def _main_bursts(code: Array, work: Array) -> tuple[Array, Array, float]:
    """The bursts that recur and matter, their lengths with giants cut down, and their floor."""
    burst = np.flatnonzero((work > 0) & (np.bincount(code)[code] >= _FEWEST_ITERATIONS))
    if len(burst) < _FEWEST_ITERATIONS:
        return burst[:0], work[:0], 0.0
    length = np.minimum(
        work[burst], np.partition(work[burst], -_FEWEST_ITERATIONS)[-_FEWEST_ITERATIONS]
    )
    rising = np.sort(length)
    typical = rising[np.searchsorted(np.cumsum(rising), rising.sum() / 2)]
    low, high = _SMALL_BURSTS * typical
    between = np.concatenate([[low], rising[(low < rising) & (rising < high)], [high]])
    least = float(between[np.argmax(between[1:] / between[:-1])])
    return burst[length > least], length[length > least], least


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


def _mismatch(code: Array, length: Array, step: int = 1) -> Array:
    """For each lag that is a multiple of `step`, over the middle of the run."""
    skipped = max(len(code) - _MOST_BURSTS, 0) // 2
    code, length = (values[skipped : skipped + _MOST_BURSTS] for values in (code, length))
    lags = np.arange(step, min(len(code) // _FEWEST_ITERATIONS, _LONGEST_LAG) + 1, step)
    lined_up = [
        (np.minimum(length[lag:], length[:-lag]) * (code[lag:] == code[:-lag])).sum()
        for lag in lags.tolist()
    ]
    before, after = np.cumsum(length[::-1])[::-1], np.cumsum(length)[::-1]
    return np.asarray(1 - 2 * np.array(lined_up) / (before[lags] + after[lags]))


def _iteration_ends(pieces: Pieces, heaviest: int, stride: int, least: float) -> LaneSteps:
    """Count by the heaviest code; cut at the last code that recurs in step with it."""
    visits = _visits(pieces, heaviest)
    main = np.flatnonzero(visits.work > least)
    main = main[len(main) % stride :][stride - 1 :: stride]
    ends = visits.take(_without_strays(np.arange(len(visits.place)), main))
    counts = (KeyedSums.of({"code": p.code}, {"count": None}, {"last": p.place}) for p in pieces())
    codes, count = reduce(KeyedSums.then, counts), len(ends.place)
    last = np.where(codes.sums["count"] % max(count, 1) == 0, codes.maxima["last"], NONE)
    if count and last.max() > ends.place[-1]:
        visits = _visits(pieces, codes.keys["code"][last.argmax()])
        closing = visits.take(np.arange(len(visits.place)).reshape(count, -1)[:, -1])
        if (closing.place >= ends.place).all() and (closing.place[:-1] < ends.place[1:]).all():
            return closing
    return ends


def _visits(pieces: Pieces, code: int) -> LaneSteps:
    return LaneSteps.joined(piece.take(piece.code == code) for piece in pieces())


def _without_strays(visits: Array, ends: Array) -> Array:
    """Count all of a code's visits, short ones too, if each iteration has as many of them.

    A short burst that stalls passes for a long one, and would add an iteration.
    """
    gaps = np.diff(place := np.searchsorted(visits, ends))
    stride = int(np.median(gaps)) if len(gaps) else 1
    turns = np.bincount(place % stride)
    if len(visits) % stride or turns.max(initial=0) < (1 - _STRAYS) * len(ends):
        return ends
    regular = visits[turns.argmax() :: stride] if len(ends) else ends
    return regular if abs(len(regular) - len(ends)) <= _STRAYS * len(ends) else ends


def tabulated(graph: Graph, period: Period | None, site: str) -> list[Target]:
    """What `site` names, if it can be tabulated by iteration."""
    if len(graph.stretches):
        raise InputError("--iterations needs every call, and this run was recorded under a budget.")
    if period is None:
        raise InputError(
            "--iterations needs a run that repeats itself. Choose such a part with --window."
        )
    if (targets := list(select(graph, site)))[0].visit is not None:
        raise InputError(f"--iterations shows every visit. Leave the visit out of {site}.")
    return targets


def reserve_table(ranks: int, iterations: int) -> None:
    reserve(_BYTES_A_ROW * ranks * iterations, "The table of ranks by iterations")


def iteration_table(
    run: Execution, period: Period | None, site: str, *, sparse: bool = False
) -> pd.DataFrame:
    """A row for each rank and iteration: the computation of `site`, and the time in its calls.

    A master may have an iteration for each rank. `sparse` leaves out the rows without a step.
    """
    graph, steps, targets = run.graph, run.lanes, tabulated(run.graph, period, site)
    assert period
    share = run.bursts.share_of(*(target.site for target in targets))
    work = (steps.called - steps.begin) * lookup(share, steps.op, 0.0)
    calls = np.isin(lookup(graph.ops.site, steps.op), [target.site for target in targets])
    iteration, count = _iteration_of_lanes(run, period), period.iterations
    inside = (iteration >= 0) & (iteration < count)
    cell = (steps.rank[steps.lane].astype(np.int64) * count + iteration)[inside]
    if sparse:
        cells, cell = np.unique(cell, return_inverse=True)
    else:
        reserve_table(graph.ranks, count)
        cells = np.arange(graph.ranks * count)
    rank, number = np.divmod(cells, count)
    table = pd.DataFrame({"rank": rank, "iteration": number})
    for name, time in (("time_s", work), ("call_time_s", (steps.end - steps.called) * calls)):
        table[name] = np.bincount(cell, time[inside], len(table)) / NS_PER_S
    if targets[0].ranks is not None:
        table = table[table["rank"].isin(targets[0].ranks)].reset_index(drop=True)
    return table


def _iteration_of_lanes(run: Execution, period: Period) -> Array:
    if run.limited and run.limited.steps:
        return lookup(run.limited.steps.of_op, run.lanes.op)
    ends = ending_steps(run, period)
    if run.limited:
        return np.asarray(
            np.searchsorted(run.steps.end[ends], (run.lanes.begin + run.lanes.called) / 2)
        )
    return _iteration_of_steps(run, ends)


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
