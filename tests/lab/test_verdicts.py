"""The statistics of `verify`, on made-up run times whose truth is known."""

import numpy as np
import pytest
from scipy import stats

from simspt.analysis.designs import full_factorial
from simspt.lab.verify import verdicts
from simspt.lab.verify.experiment import (
    ExperimentPlan,
    Question,
    Subject,
    TreatmentCombination,
    conclude,
    pending,
)
from simspt.lab.verify.verdicts import Estimate, estimate, judge

PAIR = np.array([-1, 1])


def plan_of(*predictions, rounds=20, seed=0):
    return ExperimentPlan(
        command=["./app"],
        subject=Subject(1, "app", "", False, []),
        design="pairs",
        treatments=[TreatmentCombination("", 1 + effect, "") for effect in (0, *predictions)],
        questions=[Question("", [0, i], [-1, 1], p) for i, p in enumerate(predictions, start=1)],
        max_runs=rounds * (len(predictions) + 1),
        stops_early=True,
        seed=seed,
        notes=[],
        warnings=[],
    )


def carry_out(plan, truths, noise):
    times = {}
    for slot in pending(plan, times):
        times[slot] = 1 + (0, *truths)[slot[1]] + noise(slot)
    return times, [conclude(plan, q, times, verdicts.LAST_RISK) for q in plan.questions]


@pytest.mark.parametrize(
    ("predicted", "low", "high", "verdict"),
    [
        (0.2, 0.171, 0.229, "confirmed"),
        (0.2, 0.169, 0.2, "inconclusive"),
        (0.2, 0.0, 0.5, "inconclusive"),
        (0.2, 0.231, 0.3, "refuted"),
        (0.2, -0.01, 0.01, "refuted"),
        (-0.2, -0.22, -0.18, "confirmed"),
        (0.0, -0.019, 0.019, "confirmed"),
        (0.01, -0.015, -0.005, "confirmed"),
        (0.0, -0.01, 0.03, "inconclusive"),
        (0.0, 0.021, 0.03, "refuted"),
        (0.019, 0.021, 0.03, "inconclusive"),
        (0.2, np.nan, np.nan, "inconclusive"),
    ],
)
def test_verdicts(predicted, low, high, verdict):
    assert judge(predicted, Estimate((low + high) / 2, low, high), run_time=1) == verdict


def test_a_few_pairs_give_students_interval():
    times = np.random.default_rng(1).normal(1, 0.1, (5, 2))
    found = estimate(times, PAIR, 0.05)
    expected = stats.ttest_rel(times[:, 1], times[:, 0]).confidence_interval()
    assert (found.low, found.high) == pytest.approx(tuple(expected))


def test_one_disturbed_run_moves_neither_the_effect_nor_its_interval():
    times = np.random.default_rng(2).normal([1, 1.2], 0.002, (10, 2))
    times[3, 1] += 5
    found = estimate(times, PAIR, 0.05)
    assert found.effect == pytest.approx(stats.trim_mean(times @ PAIR, 0.2))
    assert judge(0.2, found, 1) == "confirmed"


def test_factorial_intervals_cover_the_effect_despite_drift_and_interaction():
    levels, random = full_factorial(3).levels, np.random.default_rng(3)
    truth = 1 + 0.1 * levels[:, 0] + 0.05 * levels[:, 1] * levels[:, 0]
    found = [
        estimate(
            truth + random.normal(0, 0.3, (2, 1)) + random.normal(0, 0.01, (2, 8)),
            levels[:, 0],
            0.05,
        )
        for _ in range(2000)
    ]
    assert np.mean([f.low <= 0.2 <= f.high for f in found]) == pytest.approx(0.95, abs=0.015)
    assert max(f.high - f.low for f in found) < 0.06


@pytest.mark.parametrize("paired", [True, False])
def test_all_looks_together_risk_at_most_five_percent(paired):
    early = sum(verdicts.early_risks(10**6, paired=paired).values())
    assert early + verdicts.LAST_RISK + verdicts.SECOND_BUDGET_RISK <= 0.05 + 1e-12


@pytest.mark.parametrize(("truth", "wrong"), [(0.2301, "confirmed"), (0.2299, "refuted")])
@pytest.mark.parametrize("shape", ["normal", "lognormal"])
def test_stopping_early_does_not_inflate_false_verdicts(truth, wrong, shape):
    """At the very edge of the band, one fixed 95% interval would be wrong 2.5% of the time."""
    draw = getattr(np.random.default_rng(4), shape)
    findings = [
        carry_out(plan_of(0.2), [truth], lambda _: 0.005 * draw())[1][0] for _ in range(300)
    ]
    assert np.mean([finding.verdict == wrong for finding in findings]) <= 0.035


def test_a_clear_row_stops_and_a_noisy_one_spends_its_budget():
    random = np.random.default_rng(5)
    times, findings = carry_out(
        plan_of(0.5, 0.5, 0.1),
        [0.5, 0.1, 0.1],
        lambda s: random.normal(0, 0.1 if s[1] == 3 else 0.001),
    )
    assert [(f.verdict, f.rounds) for f in findings] == [
        ("confirmed", 4),
        ("refuted", 4),
        ("inconclusive", 20),
    ]
    assert len(times) == 4 + 4 + 20 + 20


def test_each_round_has_every_treatment_in_an_order_that_the_seed_fixes():
    orders = [plan_of(0.1, 0.2, 0.3).order(round_) for round_ in range(100)]
    assert all(sorted(order) == [0, 1, 2, 3] for order in orders)
    assert all(15 < [order[0] for order in orders].count(first) < 35 for first in range(4))
    assert orders[:5] == [plan_of(0.1, 0.2, 0.3).order(round_) for round_ in range(5)]
    assert orders[:5] != [plan_of(0.1, 0.2, 0.3, seed=1).order(round_) for round_ in range(5)]
