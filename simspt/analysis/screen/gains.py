"""What speeding up one factor alone saves."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from simspt.analysis.screen.experiment import Experiment
from simspt.analysis.screen.factors import Factor

PROBE = 0.1  # The speedup that `gain_s` stands for.

Curve = dict[int, float]  # The gain at each speedup tried, in per cent.


class Gain(NamedTuple):
    at_probe: float
    ceiling: float
    ceiling_speedup: float


NO_GAIN = Gain(0.0, 0.0, 0.0)
UNKNOWN_GAIN = Gain(np.nan, np.nan, np.nan)


def measure_gains(experiment: Experiment, factors: Sequence[Factor]) -> dict[Factor, Gain]:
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
    _extend(experiment, curves, {factor: range(stride, 101, stride) for factor in curves})
    uneven = [factor for factor, curve in curves.items() if _falls(curve, experiment.baseline)]
    for finer in (5, 1):
        peaks = {factor: _peak(curves[factor]) for factor in uneven}
        near = {f: range(max(0, p - stride), min(100, p + stride), finer) for f, p in peaks.items()}
        _extend(experiment, curves, near)
        stride = finer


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
