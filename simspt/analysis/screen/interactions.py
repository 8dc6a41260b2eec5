"""Pairs of factors whose effects do not add up, and what that says about the program."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from simspt.analysis.designs import Design, contrasts, term_columns, terms
from simspt.analysis.screen.experiment import Experiment
from simspt.analysis.screen.factors import Factor
from simspt.analysis.screen.gains import PROBE
from simspt.support.arrays import Array

_MOST_PAIRS = 28
_MEANINGS = {
    "parallel": "they run in parallel and mask each other, so both must be fixed",
    "series": "they lie on one path and use up the same slack",
    "overlap": "they hold some of the same computation",
    "weaken": "each weakens the other's effect",
    "strengthen": "each strengthens the other's effect",
}


@dataclass(frozen=True)
class Interaction:
    a: Factor
    b: Factor
    effect: float
    joint_gain: float  # With both sped up as for `gain_s`.
    kind: str

    @property
    def meaning(self) -> str:
        return _MEANINGS[self.kind]


def find_interactions(
    experiment: Experiment, factors: Sequence[Factor], design: Design, response: Array
) -> list[Interaction]:
    """The largest pairs that are not zero, from a design that keeps pairs apart."""
    pairs = terms(len(factors), 2)[len(factors) :]
    effects = experiment.tidy(contrasts(term_columns(design.levels, pairs), response))
    largest = [i for i in np.argsort(-np.abs(effects), kind="stable")[:_MOST_PAIRS] if effects[i]]
    found = [(factors[pairs[i][0]], factors[pairs[i][1]], float(effects[i])) for i in largest]
    tunable = [(a, b) for a, b, _ in found if a.can_speed_up and b.can_speed_up]
    gains = experiment.gains([dict.fromkeys(pair, PROBE) for pair in tunable])
    joint = dict(zip(tunable, gains.tolist(), strict=True))
    return [
        Interaction(a, b, effect, joint.get((a, b), np.nan), _kind(experiment, a, b, effect))
        for a, b, effect in found
    ]


def _kind(experiment: Experiment, a: Factor, b: Factor, effect: float) -> str:
    if experiment.response.idle_at is not None or not (a.target and b.target):
        return "weaken" if effect < 0 else "strengthen"
    if effect < 0:
        return "parallel"
    share_bursts = any(
        np.isin(bursts.groups_of(a.target.site)[0], bursts.groups_of(b.target.site)[0]).any()
        for bursts in experiment.ensemble.bursts
    )
    # Sampled functions divide a burst between them, and so do the ranks of one site.
    divide = a.kind == b.kind == "function" or a.target.site == b.target.site
    return "overlap" if share_bursts and not divide else "series"
