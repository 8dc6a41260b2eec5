"""The bounds of each factor's gain and ceiling, and of the plan's steps."""

from collections.abc import Sequence

import numpy as np

from simspt.analysis.screen.experiment import Speedups
from simspt.analysis.screen.factors import Factor
from simspt.analysis.screen.measurement import PROBE, Measurement
from simspt.support.arrays import Array
from simspt.support.units import NS_PER_S


class GainBounds:
    """A low and a high bound for each figure, in seconds, from one batch for each other reading.

    No other reading is searched for its own peak. Its ceiling is the best of the 10% speedup, the
    likely peak and the factor's removal.
    """

    def __init__(self, measured: Measurement, steps: Sequence[Speedups]) -> None:
        experiment = measured.experiment
        gains = {f: gain for f, gain in measured.gains.items() if f.can_speed_up}
        tried = [(f, s) for f, gain in gains.items() for s in (PROBE, gain.ceiling_speedup or 1, 1)]
        row_of = {trial: row for row, trial in enumerate(dict.fromkeys(tried))}
        rows = np.array([row_of[trial] for trial in tried], int).reshape(-1, 3)
        trials = [*({factor: share} for factor, share in row_of), *steps]

        def figures(gained: Array) -> Array:
            ceilings = gained[rows].max(axis=1, initial=0)
            return np.concatenate([gained[rows[:, 0]], ceilings, gained[len(row_of) :]])

        bounds = experiment.bounds(trials, figures)
        limits = np.split(bounds.gains, [len(gains), 2 * len(gains)])
        # Means over recordings peak together, while `figures` lets each have a peak of its own.
        ceilings = np.array([gain.ceiling for gain in gains.values()]) / NS_PER_S
        reach = bounds.reach[len(gains) : 2 * len(gains), ::-1] / NS_PER_S
        limits[1] = np.maximum(ceilings[:, None] - reach, limits[0].clip(min=0))
        self.gain = dict(zip(gains, limits[0].tolist(), strict=True))
        self.ceiling = dict(zip(gains, limits[1].tolist(), strict=True))
        self.steps: list[list[float]] = limits[2].tolist()
        self.causes = bounds.causes

    def may_matter(self, factor: Factor) -> bool:
        return any(self.gain[factor]) or any(self.ceiling[factor])
