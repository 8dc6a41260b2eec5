"""`predict`: the run time under one what-if."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Unpack

import numpy as np

from simspt.analysis.no_effect import why_no_effect
from simspt.analysis.order_stability import order_warnings
from simspt.analysis.session import Options, open_replay
from simspt.arrays import Array
from simspt.engine.replay import Replay
from simspt.engine.scenario import Change, Scenario
from simspt.loading import Run, load
from simspt.machine.targets import error_bounds
from simspt.results import Result
from simspt.units import NS_PER_S

if TYPE_CHECKING:
    from simspt.analysis.distribution import Distribution
    from simspt.engine.hook import Hook

_NO_EFFECT = 1e-9  # Of the run time.


@dataclass(frozen=True, eq=False, kw_only=True)
class Prediction(Result):
    baseline_s: float
    predicted_s: float
    effect_s: float
    rank_finish_s: list[float]
    baseline_rank_finish_s: list[float]
    # 95% limits, and what they cover, where anything is uncertain or random.
    interval_s: tuple[float, float] | None
    interval_from: list[str]
    distribution: Distribution | None  # With noise, when the times above are means.
    has_what_if: bool
    source_machine: str
    method: str


def predict(
    run: Run,
    what_if: Scenario | None = None,
    *,
    hook: Hook | None = None,
    **options: Unpack[Options],
) -> Prediction:
    """Replay `run` as it was, and again with the what-if.

    `hook` is called with a `Simulation`, and may add SimPy processes and resources to the what-if.
    """
    graph = load(run)
    replay, change = open_replay(graph, what_if, **options)
    baseline, predicted, before, after, distribution = _compare(replay, change, hook)
    reasons = []
    if change and not hook and abs(predicted - baseline) <= _NO_EFFECT * baseline:
        reasons = why_no_effect(replay, change)

    margins = {} if hook else _margins(replay, change, predicted, distribution)
    if graph.repeats and not hook:
        others = [open_replay(again, what_if, **options) for again in graph.repeats]
        times = [predicted, *(again.run_times([same])[0] for again, same in others)]
        margins[f"spread of {len(times)} recordings"] = _repeat_margins(np.array(times))
    below, above = np.linalg.norm([(0.0, 0.0), *margins.values()], axis=0)
    interval = max(predicted - below, 0) / NS_PER_S, (predicted + above) / NS_PER_S
    unstable = order_warnings(replay, change)
    return Prediction(
        baseline_s=float(baseline / NS_PER_S),
        predicted_s=float(predicted / NS_PER_S),
        effect_s=float((predicted - baseline) / NS_PER_S),
        rank_finish_s=(after / NS_PER_S).tolist(),
        baseline_rank_finish_s=(before / NS_PER_S).tolist(),
        interval_s=(float(interval[0]), float(interval[1])) if margins else None,
        interval_from=list(margins),
        distribution=distribution,
        has_what_if=bool(change or hook or distribution),
        source_machine=replay.describe_source(),
        method=replay.method,
        warnings=[*reasons, *replay.warnings, *unstable],
    )


def _compare(
    replay: Replay, change: Change, hook: Hook | None
) -> tuple[float, float, Array, Array, Distribution | None]:
    """Run time without and with the what-if, and then each rank's finish likewise."""
    if replay.sampler and not hook:
        from simspt.analysis.distribution import under_noise

        return under_noise(replay, change)
    hooked = [replay.rank_finish_with(change, hook)] if hook else []
    finishes = [*replay.responses([Change(), change][: 1 + bool(change)]).rank_finish, *hooked]
    return finishes[0].max(), finishes[-1].max(), finishes[0], finishes[-1], None


def _margins(
    replay: Replay, change: Change, predicted: float, distribution: Distribution | None
) -> dict[str, tuple[float, float]]:
    """How far below and above the prediction each source of doubt reaches."""
    limits = {}
    target = change.machine or (None if replay.graph.timed else replay.source)
    if bounds := error_bounds(target) if target else None:
        times = replay.run_times([replace(change, machine=machine) for machine in bounds])
        limits["machine's standard errors"] = times.min(), times.max()
    if distribution:
        percentiles = distribution.percentiles_s
        limits["noise"] = percentiles["2.5"] * NS_PER_S, percentiles["97.5"] * NS_PER_S
    return {
        cause: (max(predicted - low, 0), max(high - predicted, 0))
        for cause, (low, high) in limits.items()
    }


def _repeat_margins(times: Array) -> tuple[float, float]:
    """The confidence interval of the mean, stretched to hold the first recording's answer."""
    from simspt.analysis.effects import mean_interval

    low, high = mean_interval(times)
    return max(times[0] - low, 0), max(high - times[0], 0)
