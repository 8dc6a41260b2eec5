"""Pairs of factors whose effects do not add up, and what that says about the program."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from simspt.analysis.designs import Design, terms
from simspt.analysis.effects import contrasts, term_columns
from simspt.analysis.tuning.experiment import Experiment
from simspt.analysis.tuning.factors import Factor
from simspt.analysis.tuning.gains import PROBE
from simspt.arrays import Array

_MOST_PAIRS = 28


@dataclass(frozen=True)
class Interaction:
    a: Factor
    b: Factor
    effect: float
    joint_gain: float  # With both sped up as for `gain_s`.
    meaning: str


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
        Interaction(a, b, effect, joint.get((a, b), np.nan), _meaning(experiment, a, b, effect))
        for a, b, effect in found
    ]


def _meaning(experiment: Experiment, a: Factor, b: Factor, effect: float) -> str:
    if experiment.response.idle_ops is not None or a.parameter or b.parameter:
        return f"each {'weakens' if effect < 0 else 'strengthens'} the other's effect"
    if effect < 0:
        return "they run in parallel and mask each other, so both must be fixed"
    return "they lie on one path and use up the same slack, or one contains the other"
