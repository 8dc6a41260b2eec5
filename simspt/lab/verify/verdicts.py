"""From real run times to an effect, its interval and a verdict.

Looking at an interval again and again, and stopping when it pleases, gives false verdicts. So
an experiment is judged only after set numbers of rounds, and those looks share the 5% risk: all
their intervals hold the true effect at once in at least 95% of experiments.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import stdtrit

from simspt.analysis.designs import contrasts
from simspt.support.arrays import Array

Verdict = Literal["confirmed", "within bounds", "refuted", "matters", "harmless", "inconclusive"]

TOLERANCE = 0.15  # Of the predicted effect.
HARMLESS = 0.02  # Of the run time.

ONLY_RISK, LAST_RISK = 0.05, 0.025  # Without early looks, and after them.
SECOND_BUDGET_RISK = 0.005  # For the last look of an experiment whose budget was changed.
_EARLY_RISK = 0.004  # Four looks take this much and the rest halve it, which adds up to 0.02.
_FIRST_LOOKS = (2, 4, 7, 10, 15)


@dataclass(frozen=True)
class Estimate:
    effect: float
    low: float
    high: float


def early_risks(rounds: int, *, paired: bool) -> dict[int, float]:
    """The risk that each look before `rounds` may take, by the rounds done at that look."""
    looks = list(_FIRST_LOOKS[1:] if paired else _FIRST_LOOKS)  # Two pairs show nothing.
    while looks[-1] < rounds:
        looks.append(looks[-1] * 5 // 3)
    early = [look for look in looks if look < rounds]
    return {look: _EARLY_RISK / 2 ** max(0, index - 3) for index, look in enumerate(early)}


def estimate(times: Array, signs: Array, risk: float) -> Estimate:
    """The effect that `signs` picks out of `times`, which is by round and treatment."""
    if not len(times):
        return Estimate(math.nan, math.nan, math.nan)
    effect, error, freedom = _paired(times @ signs) if len(signs) == 2 else _blocked(times, signs)
    margin = error * float(stdtrit(freedom, 1 - risk / 2)) if freedom else math.nan
    return Estimate(effect, effect - margin, effect + margin)


def _paired(differences: Array) -> tuple[float, float, int]:
    """The 20% trimmed mean, which a run hit by another job cannot drag, after Tukey-McLaughlin."""
    rounds = len(differences)
    cut = rounds // 5 if rounds > 5 else 0
    kept = np.sort(differences)[cut : rounds - cut]
    winsorised = np.clip(differences, kept[0], kept[-1])
    squares = float(np.sum((winsorised - winsorised.mean()) ** 2))
    freedom = len(kept) - 1
    return float(kept.mean()), math.sqrt(squares / max(len(kept) * freedom, 1)), freedom


def _blocked(times: Array, signs: Array) -> tuple[float, float, int]:
    """A factorial main effect. Each round is a block, so drift between rounds drops out."""
    rounds, treatments = times.shape
    residuals = times - times.mean(axis=0) - times.mean(axis=1, keepdims=True) + times.mean()
    freedom = (rounds - 1) * (treatments - 1)
    variance = float(np.sum(residuals**2)) / max(freedom, 1)
    effect = float(contrasts(signs[:, None], times.mean(axis=0))[0])
    return effect, 2 * math.sqrt(variance / times.size), freedom


def judge(
    predicted: float, measured: Estimate, run_time: float, bounds: tuple[float, float] | None = None
) -> Verdict:
    """Whether the interval lies inside a band that bears the prediction out, or outside all.

    What misses the prediction refutes nothing if another reading of the recording allows it.
    """
    likely = _against(predicted, predicted, measured, run_time)
    if likely != "refuted" or bounds is None:
        return likely
    allowed = _against(*bounds, measured, run_time)
    return "within bounds" if allowed == "confirmed" else allowed


def weigh(measured: Estimate, run_time: float) -> Verdict:
    """The verdict where nothing was predicted."""
    if _against(0, 0, measured, run_time) == "confirmed":
        return "harmless"
    is_real = measured.low > 0 or measured.high < 0
    return "matters" if is_real and abs(measured.effect) > HARMLESS * run_time else "inconclusive"


def _against(least: float, most: float, measured: Estimate, run_time: float) -> Verdict:
    low, high = least - TOLERANCE * abs(least), most + TOLERANCE * abs(most)
    if least < HARMLESS * run_time and most > -HARMLESS * run_time:
        low, high = min(low, -HARMLESS * run_time), max(high, HARMLESS * run_time)
    if low <= measured.low and measured.high <= high:
        return "confirmed"
    return "refuted" if measured.high < low or high < measured.low else "inconclusive"
