import numpy as np
import pytest
from numpy import log2

from simspt.analysis.scale.fit import FormulaFit
from simspt.analysis.scale.formulas import Formula

RANKS = 2.0 ** np.arange(1, 8)[:, None]
FAR = np.array([[1024.0]])
PLANTED = [
    "3",
    "9 / p",
    "0.5 + 20 / p",
    "1 + 0.5 * log2(p)",
    "2 + 0.1 * p",
    "1 + 2 * p^(1/2)",
    "5 + 0.2 * p * log2(p)",
    "10 + 0.05 * p^2",
    "40 / p + 0.3 * log2(p)",
    "40 / p + 0.05 * p",
]


def evaluate(text, points, names="p"):
    values = dict(zip(names, points.T, strict=True))
    return eval(text.replace("^", "**"), {"log2": log2, **values}) + 0 * points[:, 0]


def noisy_fit(text, points, seed, names="p"):
    noise = np.random.default_rng(seed).normal(1, 0.02, len(points))
    return FormulaFit(points, evaluate(text, points, names) * noise)


@pytest.mark.parametrize("text", [*PLANTED, "16 - 16 / p + 0.001 * p", "0"])
def test_an_exact_formula_comes_back_as_written(text):
    assert FormulaFit(RANKS, evaluate(text, RANKS)).formula.spelled("p") == text


@pytest.mark.parametrize("text", PLANTED)
def test_a_planted_formula_is_recovered_under_two_percent_noise(text):
    planted, truth = FormulaFit(RANKS, evaluate(text, RANKS)).formula, evaluate(text, FAR)[0]
    fits = [noisy_fit(text, RANKS, seed) for seed in range(10)]
    recovered = [fit for fit in fits if fit.formula.terms == planted.terms]
    assert len(recovered) >= 8
    assert all(fit(FAR)[0] == pytest.approx(truth, rel=0.1) for fit in recovered)
    draws = np.hstack([fit.draws(FAR, np.random.default_rng(0)) for fit in fits])
    low, high = np.quantile(draws, [0.025, 0.975], axis=0)
    assert ((low < truth) & (truth < high)).all()
    assert np.median(high / low) < 2


def test_two_parameters_are_told_apart():
    grid = np.array([(p, n) for p in (2, 4, 8, 16, 32) for n in (100, 200, 400, 800)], float)
    fit = noisy_fit("1e-4 * n^2 / p + 0.3 * log2(p)", grid, 0, "pn")
    assert Formula(fit.formula.terms, (1, 1)).spelled("pn") == "1 * n^2 / p + 1 * log2(p)"
    assert fit.formula.coefficients == pytest.approx((1e-4, 0.3), rel=0.04)


def test_three_points_give_a_wider_interval_than_seven():
    def width(points):
        draws = noisy_fit("2 + 0.1 * p", points, 1).draws(FAR, np.random.default_rng(0))
        low, high = np.quantile(draws, [0.025, 0.975])
        assert low < 104.4 < high
        return high / low

    assert width(RANKS[[1, 3, 5]]) > 2 * width(RANKS)


def test_a_falling_time_is_never_predicted_negative():
    fit = FormulaFit(RANKS, evaluate("10 - log2(p)", RANKS))
    assert (fit.formula(np.array([[512.0], [1e5]])) >= 0).all()
