"""The screening of a run: which factors can matter, their effects and gains, and their pairs."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from simspt.analysis.designs import Design, choose_design, contrasts, lenth_margin, pair_effects
from simspt.analysis.pooling import mean
from simspt.analysis.screen.experiment import Experiment
from simspt.analysis.screen.factors import Factor, Treatment
from simspt.engine.replay import Replay
from simspt.engine.streaming import StreamedReplay
from simspt.engine.timeline import Timeline
from simspt.support.arrays import NONE, Array
from simspt.support.text import counted
from simspt.support.units import NS_PER_S

_RUNS_IF_CHEAP, _RUNS_OTHERWISE = 1024, 64
_LEADERS = 8  # As many as have clear pairs in 64 runs.
_NEGLIGIBLE = 1e-4  # Of run time.
# By whether the order is fixed or the run is small, so that scenarios cost little.
_ALWAYS_MEASURED = {True: 128, False: 16}  # However small they are.
_MOST_IN_A_DESIGN = {True: 256, False: 32}  # It takes two to four runs for each factor.
_WORTH_A_SEARCH = 0.01  # Of run time. A site of a large run with less has no peak that matters.
_STRAIGHT = 0.02
PROBE = 0.1  # The speedup that `gain_s` stands for.
_MOST_PAIRS = 28
_MEANINGS = {
    "parallel": "they run in parallel and mask each other, so both must be fixed",
    "series": "they lie on one path and use up the same slack",
    "overlap": "they hold some of the same computation",
    "weaken": "each weakens the other's effect",
    "strengthen": "each strengthens the other's effect",
}
Curve = dict[int, float]  # The gain at each speedup tried, in per cent.


@dataclass(frozen=True)
class Prescreen:
    kept: list[Factor]
    off_path: list[Factor] = field(default_factory=list)  # Effect, gain and ceiling are zero.
    tiny: dict[Factor, float] = field(default_factory=dict)  # With a bound on all three.
    in_doubt: list[Factor] = field(default_factory=list)  # Off the path in the likely reading only.

    def sparing(self, may_matter: Callable[[Factor], bool]) -> "Prescreen":
        off_path = [factor for factor in self.off_path if not may_matter(factor)]
        return replace(self, off_path=off_path, in_doubt=[*filter(may_matter, self.off_path)])

    @property
    def note(self) -> str | None:
        reasons = {
            "with too much slack to reach the critical path in any scenario": len(self.off_path),
            f"too small to move the run time by {_NEGLIGIBLE:.2%}": len(self.tiny),
        }
        if not (dropped := sum(reasons.values())):
            return None
        why = " and ".join(f"{count:,} {reason}" for reason, count in reasons.items() if count)
        total = counted(dropped + len(self.kept) + len(self.in_doubt), "site")
        return f"Pre-screening dropped {dropped:,} of {total}: {why}."


class Gain(NamedTuple):
    at_probe: float
    ceiling: float
    ceiling_speedup: float


class Measurement:
    """`sift` leaves out of the design the factors that provably cannot matter."""

    def __init__(
        self, experiment: Experiment, factors: Sequence[Factor], treatment: Treatment, *, sift: bool
    ) -> None:
        self.experiment, self.treatment = experiment, treatment
        sifted = _prescreen(experiment, factors, treatment) if sift else Prescreen(list(factors))
        self.prescreen, kept, off_path = sifted, sifted.kept, sifted.off_path
        # A fraction's earliest columns are the least aliased, so they go to the largest factors.
        kept.sort(key=lambda factor: -factor.time if factor.target else -np.inf)
        most = _MOST_IN_A_DESIGN[_costs_little(experiment)]
        self.design, self._alone = _design(experiment, len(kept[:most])), kept[most:]
        # By recording, run of the design, and column of the response.
        self.responses = experiment.run(self.design.levels, kept[:most], treatment)
        self._singly = self.responses[:, :0]
        if self._alone:
            self._singly = experiment.run_alone(self._alone, treatment) - self.responses[:, :1]
        estimates = contrasts(self.design.levels, mean(self.responses))
        estimates = experiment.tidy(np.concatenate([estimates, mean(self._singly)]))
        self.effects = dict(zip(kept, estimates, strict=True))  # Means, by column of the response.
        self.effects |= dict.fromkeys(off_path, np.zeros(self.responses.shape[-1]))
        self.gains = dict.fromkeys(kept, Gain(np.nan, np.nan, np.nan))
        self.gains |= dict.fromkeys(off_path, Gain(0.0, 0.0, 0.0))
        self.gains |= _measure_gains(experiment, kept)

    @property
    def design_name(self) -> str:
        others = f", and {counted(len(self._alone), 'smaller factor')} one at a time"
        return self.design.name + others * bool(self._alone)

    @property
    def aliasing(self) -> float:
        """In a fraction, the size up to which an effect may be only higher interactions."""
        if self.design.has_clear_pairs:
            return np.nan
        designed = self.prescreen.kept[: self.design.factors]
        return lenth_margin(np.array([self.effects[factor][0] for factor in designed]))

    def by_recording(self) -> Array:
        """Effect, gain and ceiling by recording and factor. Ceilings are at the mean's speedup."""
        experiment, kept = self.experiment, self.prescreen.kept
        figures = np.zeros((len(self.responses), len(self.effects), 3))
        effects = contrasts(self.design.levels, self.responses[..., 0].T)
        figures[:, : len(kept), 0] = experiment.tidy(np.hstack([effects.T, self._singly[..., 0]]))
        for row, factor in enumerate(kept):
            shares = PROBE, self.gains[factor].ceiling_speedup
            for column, share in enumerate(shares, 1):
                if not factor.can_speed_up:
                    figures[:, row, column] = np.nan
                elif share:
                    figures[:, row, [column]] = experiment.gains_by_recording([{factor: share}])
        return figures

    def interactions(self) -> pd.DataFrame:
        """From the first design if its pairs are clear, else from a second one for the leaders."""
        experiment, factors = self.experiment, self.prescreen.kept
        design, responses = self.design, self.responses
        if not design.has_clear_pairs:
            # Factors that mask each other gain nothing alone, so effects pick the leaders.
            factors = sorted(factors, key=lambda factor: -abs(self.effects[factor][0]))[:_LEADERS]
            design = _design(experiment, len(factors))
            responses = experiment.run(design.levels, factors, self.treatment)
        effects = pair_effects(design.levels, mean(responses)[:, 0])
        largest = sorted(effects, key=lambda pair: -abs(effects[pair]))[:_MOST_PAIRS]
        found = [(factors[a], factors[b], effects[a, b]) for a, b in largest]
        return _pair_table(self, [p for p in found if abs(p[2]) > experiment.rounding])


def _costs_little(experiment: Experiment) -> bool:
    return experiment.is_cheap or all(r.order_is_fixed(c) for r, c in experiment.ensemble)


def _design(experiment: Experiment, factors: int) -> Design:
    return choose_design(factors, _RUNS_IF_CHEAP if experiment.is_cheap else _RUNS_OTHERWISE)


def _prescreen(
    experiment: Experiment, factors: Sequence[Factor], treatment: Treatment
) -> Prescreen:
    """Find the factors that provably cannot matter, before any experiment is spent on them.

    Both proofs need run time to be the longest path through one fixed graph. A factor is off the
    path if it is so in every recording. In another order, all that a tiny site adds to its own
    time is chance, on which a large run spends no replays.
    """
    typical, is_convex = experiment.ensemble.typical, experiment.is_convex(factors)
    is_of_sites = experiment.response.is_run_time and not any(f.parameter for f in factors)
    if not is_convex and (experiment.is_cheap or typical.sampler or not is_of_sites):
        return Prescreen(list(factors))
    if not is_convex or isinstance(typical, StreamedReplay):  # No one part knows the slack.
        tiny = _tiny(experiment, max(1 + treatment.slowdown, 1), factors, treatment)
        return Prescreen([factor for factor in factors if factor not in tiny], tiny=tiny)
    # No run of any design is faster than the first of these, or has a longer path than the second.
    none_and_all = np.repeat([[-1], [1]], len(factors), axis=1)
    (fastest, _), (slowest, _) = experiment.treating(none_and_all, factors, treatment)
    if treatment.slowdown < 0:
        fastest, slowest = slowest, fastest
    hidden, stretches = np.ones(len(factors), bool), []
    for (replay, what_if), changed in zip(experiment.ensemble, experiment.work, strict=True):
        timeline = replay.timeline(what_if + slowest)
        shortest_run = replay.run_times([what_if + fastest])[0]
        longest_path = timeline.run_time - _least_slack(replay, timeline, factors)
        hidden &= longest_path < shortest_run - experiment.rounding
        stretches.append(_stretch(timeline, changed.work))
    off_path = [factor for factor, is_hidden in zip(factors, hidden, strict=True) if is_hidden]
    on_path = [factor for factor, is_hidden in zip(factors, hidden, strict=True) if not is_hidden]
    tiny = _tiny(experiment, max(stretches), on_path, treatment)
    return Prescreen([factor for factor in on_path if factor not in tiny], off_path, tiny)


def _least_slack(replay: Replay, timeline: Timeline, factors: Sequence[Factor]) -> Array:
    """For each factor, the least slack of any operation that its site can lengthen or shorten."""
    graph, holds = replay.graph, replay.graph.holds
    bursts, slack = replay.bursts, timeline.slack
    by_group = np.full(len(bursts.example), np.inf)
    np.minimum.at(by_group, bursts.group, slack)
    touched = [
        (slack, graph.ops.site),
        (slack[holds.acquire], holds.site),
        (slack[holds.release], holds.site),
    ]
    for kind in {graph.sites[factor.target.site].kind for factor in factors if factor.target}:
        group, site, _ = bursts.group_shares(kind)
        touched.append((by_group[group], site))
    least = np.full(len(graph.sites), np.inf)
    for spare, site in touched:
        np.minimum.at(least, site[site != NONE], spare[site != NONE])
    return least[[factor.target.site for factor in factors if factor.target]]


def _stretch(slowest: Timeline, work: Array) -> float:
    """The most that any computation has grown by beyond `work`, as with noise."""
    replayed = (slowest.work_end - slowest.work_start)[work > 0]
    return float(np.max(replayed / work[work > 0], initial=1.0))


def _tiny(
    experiment: Experiment, stretch: float, factors: Sequence[Factor], treatment: Treatment
) -> dict[Factor, float]:
    """A path can gain or lose no more than the whole of a site's time, or of its delays."""
    if len(factors) <= (always := _ALWAYS_MEASURED[_costs_little(experiment)]):
        return {}
    growth = max(1, treatment.slowdown)
    bounds = {f: max(f.time * stretch * growth, f.visits * treatment.delay) for f in factors}
    smallest = sorted(bounds, key=bounds.__getitem__)[:-always]
    return {f: bounds[f] for f in smallest if bounds[f] < _NEGLIGIBLE * experiment.run_time}


def _measure_gains(experiment: Experiment, factors: Sequence[Factor]) -> dict[Factor, Gain]:
    """The gains of those `factors` that can be sped up."""
    probe = round(100 * PROBE)
    curves: dict[Factor, Curve] = {factor: {0: 0.0} for factor in factors if factor.can_speed_up}
    _extend(experiment, curves, {factor: [probe] for factor in curves})
    if experiment.is_convex(curves):
        # Gain then never falls as the speedup grows, and never starts late.
        _extend(experiment, curves, {f: [100] for f, curve in curves.items() if curve[probe] > 0})
    else:
        _search_for_peaks(experiment, curves)
    return {
        factor: Gain(curve[probe], curve[_peak(curve)], _peak(curve) / 100)
        for factor, curve in curves.items()
    }


def _search_for_peaks(experiment: Experiment, curves: dict[Factor, Curve]) -> None:
    """Under contention too much speedup can hurt, so look along the whole range."""
    stride = 5 if experiment.is_cheap and len(curves) <= 32 else 25
    if not experiment.is_cheap:
        _extend(experiment, curves, {factor: [100] for factor in curves})
        probe = round(100 * PROBE)
        least = _WORTH_A_SEARCH * experiment.baseline * experiment.replays_each
        curves = {
            factor: curve
            for factor, curve in curves.items()
            if not (
                pays_throughout(curve[probe], curve[100]) or (factor.target and factor.time < least)
            )
        }
    _extend(experiment, curves, {factor: range(stride, 101, stride) for factor in curves})
    uneven = [factor for factor, curve in curves.items() if _falls(curve, experiment.baseline)]
    for finer in (5, 1):
        peaks = {factor: _peak(curves[factor]) for factor in uneven}
        near = {f: range(max(0, p - stride), min(100, p + stride), finer) for f, p in peaks.items()}
        _extend(experiment, curves, near)
        stride = finer


def pays_throughout(at_probe: float, in_full: float) -> bool:
    """Whether the gain goes on at its first rate, which spares a large run the points between."""
    return at_probe > 0 and math.isclose(in_full * PROBE, at_probe, rel_tol=_STRAIGHT)


def _falls(curve: Curve, baseline: float) -> bool:
    """Whether more speedup loses over a thousandth of the response anywhere."""
    return bool(np.diff([curve[percent] for percent in sorted(curve)]).min() < -1e-3 * baseline)


def _peak(curve: Curve) -> int:
    return max(sorted(curve), key=curve.__getitem__)


def _extend(
    experiment: Experiment, curves: dict[Factor, Curve], wanted: Mapping[Factor, Iterable[int]]
) -> None:
    points = [(f, percent) for f in wanted for percent in wanted[f] if percent not in curves[f]]
    gains = experiment.gains([{factor: percent / 100} for factor, percent in points])
    for (factor, percent), gain in zip(points, gains.tolist(), strict=True):
        curves[factor][percent] = gain


def _pair_table(measured: Measurement, pairs: list[tuple[Factor, Factor, float]]) -> pd.DataFrame:
    """`joint_gain_s` is with both factors sped up as for `gain_s`."""
    experiment = measured.experiment
    tunable = [(a, b) for a, b, _ in pairs if a.can_speed_up and b.can_speed_up]
    gains = experiment.gains([dict.fromkeys(pair, PROBE) for pair in tunable]) / NS_PER_S
    joint, rows = dict(zip(tunable, gains.tolist(), strict=True)), []
    for a, b, effect in pairs:
        gain, kind = joint.get((a, b), np.nan), _interaction_kind(measured, a, b, effect)
        rows.append((a.id, b.id, effect / NS_PER_S, a.name, b.name, gain, kind, _MEANINGS[kind]))
    columns = ["a", "b", "effect_s", "a_name", "b_name", "joint_gain_s", "kind", "meaning"]
    return pd.DataFrame(rows, columns=columns)


def _interaction_kind(measured: Measurement, a: Factor, b: Factor, effect: float) -> str:
    experiment = measured.experiment
    if experiment.response.idle_at is not None or not (a.target and b.target):
        both_lower = max(measured.effects[a][0], measured.effects[b][0]) < 0
        return "strengthen" if (effect < 0) == both_lower else "weaken"
    if effect < 0:
        return "parallel"
    # The ranks of one site divide it between them.
    overlap = a.target.site != b.target.site and any(
        bursts.overlap(a.target.site, b.target.site) for bursts in experiment.ensemble.bursts
    )
    return "overlap" if overlap else "series"
