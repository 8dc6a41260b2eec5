"""Following a delay: whom it reaches and when, where it is absorbed, and how much is left."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from simspt.analysis.explain.execution import Execution
from simspt.analysis.explain.waiting import site_of_waits
from simspt.analysis.pooling import by_falling, mean, mean_count, mean_table
from simspt.engine.cost.work import delayed_ops
from simspt.engine.replay import Replay
from simspt.engine.scenario import Change
from simspt.support.arrays import Array, group_ids
from simspt.support.units import NS_PER_S

_FELT = 1e-3  # Of the smallest delay. Less than that has not reached a rank.
_WAVE_FIT = 0.9  # The least R squared at which arrivals count as a wave.


@dataclass(frozen=True)
class DelaySpread:
    visits: float
    injected_s: float
    slack_s: float  # The least slack of a delayed visit.
    analytic_s: float  # What reaches the end if nothing changes its order.
    simulated_s: float
    ranks_reached: int
    speed_ranks_per_s: float | None
    ranks: pd.DataFrame
    absorbed: pd.DataFrame


def analytic_effect(replay: Replay, change: Change) -> float:
    """Nanoseconds that the delays of `change` add, from one pass over the undelayed schedule."""
    before = Execution(replay, _undelayed(change))
    return _passed_on(before, _injected(before, change))


def _undelayed(change: Change) -> Change:
    """Delays of no length, rather than none, keep their places in the network."""
    return replace(change, delays=tuple((target, 0.0) for target, _ in change.delays))


def follow_delay(after: Execution) -> DelaySpread:
    change, graph = after.change, after.graph
    before = Execution(after.replay, _undelayed(change), after.by)
    injected = _injected(before, change)
    delayed = np.flatnonzero(injected)
    ranks = _by_rank(before, after, injected)
    return DelaySpread(
        visits=len(delayed),
        injected_s=float(injected.sum()) / NS_PER_S,
        slack_s=float(before.slack[delayed].min(initial=np.inf)) / NS_PER_S,
        analytic_s=_passed_on(before, injected) / NS_PER_S,
        simulated_s=(after.run_time - before.run_time) / NS_PER_S,
        ranks_reached=int(ranks["reached_s"].count()),
        speed_ranks_per_s=_wave_speed(ranks["reached_s"].to_numpy(), graph.op_rank[delayed]),
        ranks=ranks,
        absorbed=_absorbed(before, after, injected),
    )


def mean_spread(spreads: Sequence[DelaySpread]) -> DelaySpread:
    """A rank counts as reached if it is in any recording."""
    if len(spreads) == 1:
        return spreads[0]
    ranks = mean_table([each.ranks for each in spreads], ["rank"], reached_s="mean")
    speeds = [each.speed_ranks_per_s for each in spreads if each.speed_ranks_per_s]
    return DelaySpread(
        visits=mean_count(each.visits for each in spreads),
        injected_s=mean(each.injected_s for each in spreads),
        slack_s=min(each.slack_s for each in spreads),
        analytic_s=mean(each.analytic_s for each in spreads),
        simulated_s=mean(each.simulated_s for each in spreads),
        ranks_reached=int(ranks["reached_s"].count()),
        speed_ranks_per_s=mean(speeds) if speeds else None,
        ranks=ranks,
        absorbed=mean_table([each.absorbed for each in spreads], ["id", "rank"], ["time_s"]),
    )


def _injected(run: Execution, change: Change) -> Array:
    injected = np.zeros(len(run.graph.ops))
    for target, delay in change.delays:
        ops = delayed_ops(run.bursts, target)
        once = target.visit is not None
        np.add.at(injected, ops, delay * (1 if once else run.bursts.delay_count[ops]))
    return injected


def _passed_on(before: Execution, injected: Array) -> float:
    return before.timeline.with_extra_work(injected).run_time - before.timeline.run_time


def _margin(injected: Array) -> float:
    return float(_FELT * np.abs(injected[injected != 0]).min(initial=np.inf))


def _by_rank(before: Execution, after: Execution, injected: Array) -> pd.DataFrame:
    """`reached_s` is when, without the delay, the first call that it holds up would return."""
    graph, old, new = before.graph, before.timeline, after.timeline
    shift = new.call_end - old.call_end
    felt = np.flatnonzero(shift > _margin(injected))
    reached, peak = np.full(graph.ranks, np.nan), np.zeros(graph.ranks)
    np.fmin.at(reached, graph.op_rank[felt], old.call_end[felt])
    np.maximum.at(peak, graph.op_rank[felt], shift[felt])
    return pd.DataFrame({"rank": np.arange(graph.ranks)}).assign(
        injected_s=np.bincount(graph.op_rank, injected, graph.ranks) / NS_PER_S,
        reached_s=reached / NS_PER_S,
        peak_s=peak / NS_PER_S,
        final_s=(new.rank_finish - old.rank_finish) / NS_PER_S,
    )


def _absorbed(before: Execution, after: Execution, injected: Array) -> pd.DataFrame:
    """A delay is absorbed where an operation now waits less than it did."""
    sides = []
    for run, sign in ((before, 1), (after, -1)):
        steps = run.steps
        step = np.flatnonzero(steps.ready > steps.called)
        waiting = sign * (steps.ready[step] - steps.called[step])
        rank = steps.rank[steps.lane[step]]
        sides.append((steps.op[step], rank, site_of_waits(run, step), waiting))
    op, rank, site, waiting = map(np.concatenate, zip(*sides, strict=True))
    wait, example = group_ids(op, rank)
    less = np.bincount(wait, waiting)
    example, less = example[less > _margin(injected)], less[less > _margin(injected)]
    row, first = group_ids(site[example], rank[example])
    example, time = example[first], np.bincount(row, less) / NS_PER_S
    table = before.ledger.table(site[example], rank=rank[example], time_s=time)
    table.loc[table["id"].isna(), "name"] = "(end of run)"
    return by_falling(table, "time_s")


def _wave_speed(reached: Array, origins: Array) -> float | None:
    """Ranks a second, if arrival times rise evenly with some distance from the one origin."""
    if len(np.unique(origins)) != 1:
        return None
    rank = np.flatnonzero(~np.isnan(reached) & (np.arange(len(reached)) != origins[0]))
    time, offset = reached[rank], rank - origins[0]
    if len(rank) < 3 or np.ptp(time) == 0:
        return None
    up, down = offset % len(reached), -offset % len(reached)
    distances = (up, down, np.minimum(up, down), np.abs(offset))
    fits = [(np.corrcoef(d, time)[0, 1], np.polyfit(d, time, 1)[0]) for d in distances if np.ptp(d)]
    correlation, slope = max(fits)
    return float(1 / slope) if correlation > 0 and correlation**2 >= _WAVE_FIT else None
