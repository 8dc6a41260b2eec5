"""How a run repeats itself: its period, and a site's time by rank and iteration.

Iterations belong to the program, so they are counted in the run as it was recorded. A what-if
changes only how long they take.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from simspt.analysis.explain.execution import Execution
from simspt.analysis.pooling import mean
from simspt.engine.scenario import select
from simspt.graph.tables import CallPaths, OpKind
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


def find_period(run: Execution) -> Period | None:
    """`run` has no what-if. `retimed` gives the period under one."""
    steps, ops = run.steps, run.graph.ops
    work = np.where(steps.called > steps.begin, lookup(ops.work, steps.op, 0.0), 0.0)
    busiest = np.bincount(steps.lane, work).argmax()
    own = np.arange(steps.first[busiest], steps.first[busiest + 1])
    own = own[~steps.is_idle[own]]
    code = run.code_of_steps[own]
    burst, length = _main_bursts(code, work[own])
    lag = _best_lag(code[burst], length)
    if lag is None:
        return None
    ends = own[_iteration_ends(code, burst, length, lag)]
    ends = ends[_in_the_loop(run, steps.end[ends])]
    if len(ends) < _FEWEST_ITERATIONS:
        return None
    multiples = _mismatch(code[burst], length)[lag - 1 :: lag]
    closer = (multiples < multiples[0] / 2) & (multiples < multiples[0] - _CYCLE_GAIN)
    return Period(
        iterations=len(ends),
        period_s=_median_s(steps.end[ends]),
        cycle=1 + int(closer.argmax()) if closer.any() else None,
        _ends=steps.op[ends],
    )


def retimed(period: Period | None, run: Execution) -> Period | None:
    """The same iterations in another execution of the same recording."""
    return period and replace(period, period_s=_median_s(run.steps.end[ending_steps(run, period)]))


def ending_steps(run: Execution, period: Period) -> Array:
    """In order of time, as a what-if may deal the jobs of a pool out anew."""
    steps = run.steps
    own = np.flatnonzero(~steps.is_idle & np.isin(steps.op, period._ends))
    own = own[np.argsort(steps.end[own], kind="stable")][::-1]
    return np.asarray(own[np.sort(np.unique(steps.op[own], return_index=True)[1])][::-1])


def _median_s(ends: Array) -> float:
    return float(np.median(np.diff(ends))) / NS_PER_S


def _in_the_loop(run: Execution, ends: Array) -> slice:
    """Set-up and final checks often run a step's kernel too, but from other callers."""
    graph, steps = run.graph, run.steps
    samples = graph.samples.take(graph.samples.path != NONE)
    if not len(samples) or len(ends) < 2 * _EXTRA_STEPS + _FEWEST_ITERATIONS:
        return slice(None)
    kernel = samples.take(samples.site == np.bincount(samples.site, samples.count).argmax())
    done = np.zeros(len(graph.ops))
    done[steps.op[~steps.is_idle]] = steps.called[~steps.is_idle]
    iteration = np.searchsorted(ends, done[kernel.op])
    paths, path = np.unique(kernel.path, return_inverse=True)
    callers = [_callers(graph.paths, row) for row in paths.tolist()]
    is_inner = (iteration >= _EXTRA_STEPS) & (iteration < len(ends) - _EXTRA_STEPS)
    weights = np.bincount(path, kernel.independent * is_inner)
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
    ends = _without_strays(np.flatnonzero(code == heaviest), ends)
    regular = np.flatnonzero(np.bincount(code)[code] % len(ends) == 0)
    if len(regular) and regular[-1] > ends[-1]:
        closing = np.flatnonzero(code == code[regular[-1]]).reshape(len(ends), -1)[:, -1]
        if (closing >= ends).all() and (closing[:-1] < ends[1:]).all():
            return closing
    return np.asarray(ends)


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
    share = run.bursts.share_of(*(target.site for target in targets))
    work = (steps.called - steps.begin) * lookup(share, steps.op, 0.0)
    calls = np.isin(lookup(graph.ops.site, steps.op), [target.site for target in targets])
    iteration, count = _iteration_of_steps(run, ending_steps(run, period)), period.iterations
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
