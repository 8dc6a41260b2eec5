"""The screening of a run: effects, gains and the pairs among the leaders."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from simspt.analysis.designs import Design, choose_design, contrasts, lenth_margin
from simspt.analysis.pooling import mean
from simspt.analysis.screen.experiment import Experiment
from simspt.analysis.screen.factors import Factor, Treatment
from simspt.analysis.screen.gains import NO_GAIN, PROBE, UNKNOWN_GAIN, Gain, measure_gains
from simspt.analysis.screen.interactions import Interaction, find_interactions
from simspt.analysis.screen.prescreening import Prescreen, prescreen
from simspt.support.arrays import Array

_RUNS_IF_CHEAP, _RUNS_OTHERWISE = 1024, 64
_LEADERS = 8  # As many as have clear pairs in 64 runs.


@dataclass(frozen=True, eq=False)
class Measurement:
    experiment: Experiment
    treatment: Treatment
    prescreen: Prescreen
    design: Design
    responses: Array  # By recording, run of the design, and column of the response.
    effects: dict[Factor, Array]  # Means, by column of the response.
    gains: dict[Factor, Gain]

    @property
    def aliasing(self) -> float:
        """In a fraction, the size up to which an effect may be only higher interactions."""
        if self.design.has_clear_pairs:
            return np.nan
        return lenth_margin(np.array([self.effects[factor][0] for factor in self.prescreen.kept]))

    def by_recording(self) -> Array:
        """Effect, gain and ceiling by recording and factor. Ceilings are at the mean's speedup."""
        experiment, kept = self.experiment, self.prescreen.kept
        figures = np.zeros((len(self.responses), len(self.effects), 3))
        effects = contrasts(self.design.levels, self.responses[..., 0].T)
        figures[:, : len(kept), 0] = experiment.tidy(effects).T
        for row, factor in enumerate(kept):
            shares = PROBE, self.gains[factor].ceiling_speedup
            for column, share in enumerate(shares, 1):
                if not factor.can_speed_up:
                    figures[:, row, column] = np.nan
                elif share:
                    figures[:, row, [column]] = experiment.gains_by_recording([{factor: share}])
        return figures

    def interactions(self) -> list[Interaction]:
        """From the first design if its pairs are clear, else from a second one for the leaders."""
        experiment, factors = self.experiment, self.prescreen.kept
        if self.design.has_clear_pairs:
            return find_interactions(experiment, factors, self.design, mean(self.responses)[:, 0])
        # Factors that mask each other gain nothing alone, so effects pick the leaders.
        leaders = sorted(factors, key=lambda factor: -abs(self.effects[factor][0]))[:_LEADERS]
        design = _design(experiment, len(leaders))
        responses = experiment.run(design.levels, leaders, self.treatment)
        return find_interactions(experiment, leaders, design, mean(responses)[:, 0])


def measure(
    experiment: Experiment, factors: Sequence[Factor], treatment: Treatment, *, sift: bool
) -> Measurement:
    """`sift` leaves out of the design the factors that provably cannot matter."""
    sifted = prescreen(experiment, factors, treatment) if sift else Prescreen(list(factors))
    # The earliest columns of a fraction are the least aliased, so they go to the largest factors.
    sifted.kept.sort(key=lambda factor: -factor.time if factor.target else -np.inf)
    design = _design(experiment, len(sifted.kept))
    responses = experiment.run(design.levels, sifted.kept, treatment)
    estimates = experiment.tidy(contrasts(design.levels, mean(responses)))
    effects = dict(zip(sifted.kept, estimates, strict=True))
    effects |= dict.fromkeys(sifted.off_path, np.zeros(responses.shape[-1]))
    gains = dict.fromkeys(sifted.kept, UNKNOWN_GAIN) | dict.fromkeys(sifted.off_path, NO_GAIN)
    gains |= measure_gains(experiment, sifted.kept)
    return Measurement(experiment, treatment, sifted, design, responses, effects, gains)


def _design(experiment: Experiment, factors: int) -> Design:
    return choose_design(factors, _RUNS_IF_CHEAP if experiment.is_cheap else _RUNS_OTHERWISE)
