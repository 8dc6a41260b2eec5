"""Finding the factors that provably cannot matter, before any experiment is spent on them.

Both proofs need run time to be the longest path through one fixed graph. A factor is off the
path if it is so in every recording.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from simspt.analysis.screen.experiment import Experiment
from simspt.analysis.screen.factors import Factor, Treatment
from simspt.engine.replay import Replay
from simspt.engine.timeline import Timeline
from simspt.graph.tables import NONE
from simspt.support.arrays import Array

NEGLIGIBLE = 1e-4  # Of run time.
_ALWAYS_MEASURED = 128  # However small they are: so many cost little.


@dataclass(frozen=True)
class Prescreen:
    kept: list[Factor]
    off_path: list[Factor] = field(default_factory=list)  # Effect, gain and ceiling are zero.
    tiny: dict[Factor, float] = field(default_factory=dict)  # With a bound on all three.


def prescreen(experiment: Experiment, factors: Sequence[Factor], treatment: Treatment) -> Prescreen:
    if not experiment.is_convex(factors):
        return Prescreen(list(factors))
    # No run of any design is faster than the first of these, or has a longer path than the second.
    none_and_all = np.repeat([[-1], [1]], len(factors), axis=1)
    (fastest, _), (slowest, _) = experiment.treating(none_and_all, factors, treatment)
    if treatment.slowdown < 0:
        fastest, slowest = slowest, fastest
    hidden, stretches = np.ones(len(factors), bool), []
    for replay, what_if in experiment.ensemble:
        timeline = replay.timeline(what_if + slowest)
        shortest_run = replay.run_times([what_if + fastest])[0]
        longest_path = timeline.run_time - _least_slack(replay, timeline, factors)
        hidden &= longest_path < shortest_run - experiment.rounding
        stretches.append(_stretch(timeline))
    off_path = [factor for factor, is_hidden in zip(factors, hidden, strict=True) if is_hidden]
    on_path = [factor for factor, is_hidden in zip(factors, hidden, strict=True) if not is_hidden]
    tiny = _tiny(experiment, max(stretches), on_path, treatment)
    return Prescreen([factor for factor in on_path if factor not in tiny], off_path, tiny)


def _least_slack(replay: Replay, timeline: Timeline, factors: Sequence[Factor]) -> Array:
    """For each factor, the least slack of any operation that its site can lengthen or shorten."""
    graph, holds = replay.graph, replay.graph.holds
    kinds = {graph.sites[factor.target.site].kind for factor in factors if factor.target}
    touched = [
        (np.arange(len(graph.ops)), graph.ops.site),
        (holds.acquire, holds.site),
        (holds.release, holds.site),
        *(replay.bursts.shares(kind)[:2] for kind in kinds),
    ]
    slack = timeline.slack
    least = np.full(len(graph.sites), np.inf)
    for op, site in touched:
        np.minimum.at(least, site[site != NONE], slack[op[site != NONE]])
    return least[[factor.target.site for factor in factors if factor.target]]


def _stretch(slowest: Timeline) -> float:
    """The most that any computation has grown by, as on a slower CPU."""
    work = slowest.graph.ops.work
    replayed = (slowest.work_end - slowest.work_start)[work > 0]
    return float(np.max(replayed / work[work > 0], initial=1.0))


def _tiny(
    experiment: Experiment, stretch: float, factors: Sequence[Factor], treatment: Treatment
) -> dict[Factor, float]:
    """A path can gain or lose no more than the whole of a site's time, or of its delays."""
    has_slowdown = any(share < 0 for _, share in experiment.ensemble.changes[0].speedups)
    if len(factors) <= _ALWAYS_MEASURED or has_slowdown:
        return {}
    bounds = {
        factor: max(
            factor.time * stretch * max(1, treatment.slowdown), factor.visits * treatment.delay
        )
        for factor in factors
    }
    smallest = sorted(bounds, key=bounds.__getitem__)[:-_ALWAYS_MEASURED]
    return {f: bounds[f] for f in smallest if bounds[f] < NEGLIGIBLE * experiment.run_time}
