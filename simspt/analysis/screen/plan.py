"""What to speed up first, how far and what then takes over; and that advice in words."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import starmap

import numpy as np
import pandas as pd

from simspt.analysis.screen.experiment import Experiment, Speedups
from simspt.analysis.screen.factors import Factor
from simspt.analysis.screen.measurement import PROBE, Measurement, pays_throughout
from simspt.engine.replay import Replay
from simspt.graph.sites import PAGE_FAULTS, SYSTEM
from simspt.graph.thread_names import is_profiled
from simspt.support.arrays import Array
from simspt.support.text import listed, percent
from simspt.support.units import NS_PER_S, format_seconds, format_time
from simspt.views.bounds import are_wide, span
from simspt.views.words import subject

_MOST_STEPS = 4
_CANDIDATES_IF_CHEAP, _CANDIDATES_OTHERWISE = 32, 8
_WORTHWHILE = 0.01  # Of the response. A step that saves less ends the plan.
_MATERIAL = 0.1  # Of the hold that a step's factors had. What gains less has not taken over.
_NUDGE = -0.01  # A slight slowdown, which shows whether a factor is on the critical path.
_MOST_OF_THE_GAIN = 0.8
_STANDS_OUT = 0.15  # Of the run time. Real runs soon show so large a change.
_LOOK_FURTHER = "Try screen with another --by, or --factor latency --factor bandwidth."
_ON_GPUS = "simspt explain says what the host and the GPU cost as a whole."
Group = Sequence[Factor]


@dataclass(frozen=True)
class PlanStep:
    factors: Group  # Several where each would hide the others' gain.
    speedups: Speedups  # Of all steps so far, as shares of the original times.
    gain: float  # Of all steps so far.
    takes_over: str | None  # The name of a factor.


def make_plan(measured: Measurement, contenders: Group) -> list[PlanStep]:
    """Greedily, from those that gain the most now, and the largest, which may take over later."""
    experiment, effects, gains = measured.experiment, measured.effects, measured.gains
    count = _CANDIDATES_IF_CHEAP if experiment.is_cheap else _CANDIDATES_OTHERWISE
    by_size = sorted(contenders, key=lambda factor: -factor.time if factor.target else 0)
    by_promise = sorted(by_size, key=lambda f: -max(gains[f].at_probe, abs(effects[f][0])))
    candidates = dict.fromkeys(by_promise[:count] + by_size[:count])  # The likeliest first.
    steps: list[PlanStep] = []
    done: Speedups = {}
    saved = 0.0
    while len(steps) < _MOST_STEPS:
        unfinished = [factor for factor in candidates if done.get(factor, 0) < 1]
        if not (group := _best_group(experiment, done, unfinished)):
            break
        further = _further(done, group, _knee(experiment, done, group))
        gain = float(experiment.gains([further])[0])
        if gain - saved <= _WORTHWHILE * experiment.baseline:
            break
        successor = _successor(experiment, done, further, group, unfinished)
        steps.append(PlanStep(group, further, gain, successor))
        done, saved = further, gain
    return steps


def _further(done: Speedups, group: Group, share: float) -> Speedups:
    """`done`, with `share` of what is left of each of `group` removed as well."""
    return {**done, **{f: round(1 - (1 - done.get(f, 0)) * (1 - share), 3) for f in group}}


def _extra_gains(
    experiment: Experiment, done: Speedups, moves: Sequence[tuple[Group, float]]
) -> Array:
    gains = experiment.gains([done, *(_further(done, group, share) for group, share in moves)])
    return experiment.tidy(gains[1:] - gains[0])


def _best_group(experiment: Experiment, done: Speedups, candidates: Group) -> Group:
    """The factors that save the most each: one, or some that only gain together."""
    if not candidates:
        return []
    leading = [candidates[: count + 1] for count in range(len(candidates))]
    groups = [*([factor] for factor in candidates), *leading]
    alone, together = np.split(_extra_gains(experiment, done, [(g, PROBE) for g in groups]), 2)
    best = max(alone.max(), 0.0)
    synergy = together - np.cumsum(alone)
    if synergy.max() > best + experiment.rounding:
        shortest = leading[int(np.argmax(synergy >= max(best, synergy.max() / 2)))]
        group, gain_each = _pruned(experiment, done, shortest)
        if gain_each > best + experiment.rounding:
            return group
    return [candidates[int(alone.argmax())]] if best else []


def _pruned(experiment: Experiment, done: Speedups, group: Group) -> tuple[Group, float]:
    """Drop members for as long as that raises the gain per member."""
    gain_each = _extra_gains(experiment, done, [(group, PROBE)])[0] / len(group)
    while len(group) > 1:
        smaller = [[factor for factor in group if factor != left_out] for left_out in group[::-1]]
        each = _extra_gains(experiment, done, [(g, PROBE) for g in smaller]) / (len(group) - 1)
        if each.max() <= gain_each:
            break
        group, gain_each = smaller[int(each.argmax())], each.max()
    return group, float(gain_each)


def _knee(experiment: Experiment, done: Speedups, group: Group) -> float:
    """The share beyond which more speedup pays less than half as well as at first."""
    coarse = np.r_[10:91:10, 91:101]
    if experiment.takes_passes and experiment.is_convex(group):  # A tape has lanes to spare.
        _extra_gains(experiment, done, [(group, p / 100) for p in coarse.tolist()])
    at_probe = _extra_gains(experiment, done, [(group, PROBE)])[0]
    half_rate = at_probe / PROBE / 2
    if not experiment.is_cheap and pays_throughout(
        at_probe, _extra_gains(experiment, done, [(group, 1.0)])[0]
    ):
        return 1.0

    def best_of(percents: Array) -> int:
        gains = _extra_gains(experiment, done, [(group, p / 100) for p in percents.tolist()])
        return int(percents[np.argmax(gains - half_rate * percents / 100)])

    if experiment.replays_each:  # Unless the gain has a second knee, this finds the same.
        best = best_of(np.array([10, 30, 50, 70, 90, 100]))
        for stride in (10, 5, 2, 1):
            best = best_of(np.array([max(best - stride, 1), best, min(best + stride, 100)]))
        return best / 100
    # Most sites pay all the way; fine steps at the far end spare them a second batch.
    rough = best_of(coarse)
    if rough > 90:
        return rough / 100
    return best_of(np.arange(rough - 9, rough + 10)) / 100


def _successor(
    experiment: Experiment, before: Speedups, after: Speedups, group: Group, candidates: Group
) -> str | None:
    """Names the factor whose hold on the response grows most once `group` is past its knee."""
    others = [factor for factor in candidates if factor not in group]
    if not others or all(after[factor] == 1 for factor in group):
        return None
    nudges: list[tuple[Group, float]] = [([factor], _NUDGE) for factor in others]
    beyond = _further(after, group, 1)
    # One batch holds all that is asked below.
    moves = [*((before, *each) for each in nudges), *((beyond, *each) for each in nudges)]
    experiment.gains([before, beyond, *starmap(_further, [*moves, (before, group, _NUDGE)])])
    growth = _extra_gains(experiment, before, nudges) - _extra_gains(experiment, beyond, nudges)
    hold_of_group = -_extra_gains(experiment, before, [(group, _NUDGE)])[0]
    is_material = growth.max() > max(_MATERIAL * hold_of_group, experiment.rounding)
    return others[int(growth.argmax())].subject if is_material else None


def conclusion(experiment: Experiment, contenders: pd.DataFrame, steps: Sequence[PlanStep]) -> str:
    """Where to work and what that would save. `contenders` are rows of the factor table."""

    def saving(ns: float) -> str:
        share = percent(ns, experiment.baseline)
        return f"{format_time(ns)} ({share} of the {experiment.response.name})"

    if steps and len(group := steps[0].factors) > 1:
        together = experiment.gains([dict.fromkeys(group, PROBE)])[0]
        names = listed([subject(factor.kind, factor.subject) for factor in group])
        return (
            f"Work on {names} together, as they mask each other: "
            f"{PROBE:.0%} off their time saves {saving(together)}."
        )
    further = _ON_GPUS if is_profiled(experiment.ensemble.typical.graph) else _LOOK_FURTHER
    contenders = contenders.assign(most_s=[high for _, high in contenders.ceiling_bounds_s])
    if not (contenders.most_s > 0).any():
        return f"No speedup of one factor alone cuts the {experiment.response.name}. {further}"
    best = contenders.iloc[0] if contenders.gain_s.max() > 0 else _largest(contenders, "ceiling_s")
    worthwhile_s = _WORTHWHILE * experiment.baseline / NS_PER_S
    if contenders.ceiling_s.max() < worthwhile_s:
        hope = _largest(contenders, "most_s")
        if hope.most_s >= worthwhile_s:
            return (
                f"Probably no factor matters much alone, but a speedup of {_subject(hope)} may "
                f"save up to {saving(hope.most_s * NS_PER_S)}. Try it in a real run."
            )
        best = best if best.ceiling_s else hope
        return (
            f"No factor matters much alone. The best is {_subject(best)}, which can save at most "
            f"{saving(best.most_s * NS_PER_S)}. {further}"
        )
    gain, most = saving(best.gain_s * NS_PER_S), best.most_s * NS_PER_S
    if are_wide(best.gain_bounds_s, experiment.baseline / NS_PER_S):
        gain += f", within bounds of {span(best.gain_bounds_s)}"
    return (
        f"Work on {_subject(best)}: {PROBE:.0%} off its "
        f"time saves {gain}, and no speedup of it saves more than "
        f"{format_time(most)} ({percent(most, experiment.baseline)})."
        f"{_misleading_profile(contenders, best)}"
    )


def _misleading_profile(contenders: pd.DataFrame, best: pd.Series) -> str:
    if not (contenders.time_s > best.time_s).any():
        return ""
    largest = _largest(contenders, "time_s")
    if largest.gain_bounds_s[1] > best.gain_s / 2:
        return ""
    saving = f"at most {format_seconds(largest.most_s)}" if largest.most_s else "nothing"
    why = f": {largest.why}" if largest.why else ""
    return f" The most time goes to {_subject(largest)}, but speeding that up saves {saving}{why}."


def _subject(factor: pd.Series) -> str:
    return subject(factor.kind, factor["id" if factor.kind == "parameter" else "name"])


def _largest(table: pd.DataFrame, column: str) -> pd.Series:
    return table.loc[table[column].idxmax()]


def verify_command(
    replay: Replay, path: str, steps: Sequence[PlanStep], run_time: float
) -> str | None:
    """One joint check of the first steps, if the run can be launched again.

    It takes no more of them than stand out from noise, since later steps speed up sites that gain
    nothing as yet, and their slowdown would swamp that of the site to work on.
    """
    provenance, window = replay.graph.notes.provenance, replay.options.window
    launch = provenance.get("command")
    is_real = not provenance.get("predicted")  # Or the command runs another program.
    if not (steps and is_real and isinstance(launch, list | tuple)):
        return None
    least = min(_MOST_OF_THE_GAIN * steps[-1].gain, _STANDS_OUT * run_time)
    enough = next(step for step in steps if step.gain >= least)
    if any(factor.parameter for factor in enough.speedups):
        return None
    # No delay can be put into the kernel.
    speedups = {f: s for f, s in enough.speedups.items() if f.name not in (PAGE_FAULTS, SYSTEM)}
    if not speedups:
        return None
    words = ["simspt", "verify", f"./{path}" if path.startswith("-") else path]
    for factor, share in speedups.items():
        words += ["--speedup", f"{factor.id}={share * 100:g}%"]
    words += ["--together"] * (len(speedups) > 1) + ["--window", window] * (window != "mpi")
    return shlex.join([*words, "--", *map(str, launch)])
