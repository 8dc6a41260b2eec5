"""Why a what-if left the run time as it was."""

import numpy as np

from simspt.arrays import Array
from simspt.engine.cost.work import delayed_ops, hastened_ops
from simspt.engine.replay import Replay
from simspt.engine.scenario import Change, Target
from simspt.engine.timeline import Timeline
from simspt.units import format_time

_ROUNDING = 1e-9
_LISTED = 3


def why_no_effect(replay: Replay, change: Change) -> list[str]:
    timeline = replay.timeline(Change())
    reasons = [_speedup(replay, timeline, *entry) for entry in change.speedups[:_LISTED]]
    reasons += [_delay(replay, timeline, *entry) for entry in change.delays[:_LISTED]]
    if change.machine is not None:
        reasons.append(_machine(replay, change))
    return [f"The run time does not change: {reason}." for reason in dict.fromkeys(reasons)]


def _named(replay: Replay, target: Target) -> str:
    name = replay.graph.sites[target.site].name
    return f"{name} on the chosen ranks" if target.ranks else name


def _least_slack(timeline: Timeline, ops: Array) -> float:
    slack = float(timeline.slack[ops].min())
    return slack if slack > _ROUNDING * timeline.run_time else 0.0


def _speedup(replay: Replay, timeline: Timeline, target: Target, share: float) -> str:
    graph, name = replay.graph, _named(replay, target)
    ops = np.flatnonzero(replay.bursts.share_of(target.site))
    if target.visit is not None:
        ops = hastened_ops(replay.bursts, target)
    ops = ops[
        (graph.ops.work[ops] > 0) & np.isin(graph.op_rank[ops], target.ranks or graph.op_rank[ops])
    ]
    if not share:
        return f"the speedup of {name} is 0%"
    if not len(ops):
        return f"{name} has no computation in the window, and a speedup shortens only computation"
    if slack := _least_slack(timeline, ops):
        return f"{name} is off the critical path, with at least {format_time(slack)} of slack"
    return f"{name} is on a critical path, but another path is just as long"


def _delay(replay: Replay, timeline: Timeline, target: Target, delay: float) -> str:
    ops, name = delayed_ops(replay.bursts, target), _named(replay, target)
    if not delay:
        return f"the delay at {name} is 0"
    if not len(ops):
        return f"{name} is not visited in the window"
    slack = _least_slack(timeline, ops)
    amount = f" (at least {format_time(slack)} of slack)" if slack else ""
    return f"the delay at {name} is absorbed by waiting{amount}"


def _machine(replay: Replay, change: Change) -> str:
    graph = replay.graph
    if change.machine == replay.source:
        return "the machine is the same as the baseline's"
    if not len(graph.sends) and not len(graph.members):
        return "the run sends no messages, and what else the machine changes does not limit it"
    return "nothing on the critical path depends on what the machine changes"
