import json

import numpy as np
import pandas as pd
import pytest

from simspt.analysis.designs import (
    Design,
    choose_design,
    contrasts,
    fit_effects,
    full_factorial,
    lenth_margin,
    mean_interval,
    resolution_five,
    resolution_four,
    term_columns,
    terms,
)


def assert_orthogonal(columns):
    model = np.column_stack([np.ones(len(columns)), columns]).astype(np.float32)
    assert np.array_equal(model.T @ model, len(model) * np.eye(model.shape[1]))


@pytest.mark.parametrize("max_runs", [1, 16, 128, 1024])
def test_every_design_is_orthogonal_and_starts_untreated(max_runs):
    for factors in [*range(1, 70), 100, 128, 129, 300]:
        design = choose_design(factors, max_runs)
        assert design.levels.shape == (design.runs, factors)
        assert design.runs <= max(max_runs, 4 * factors - 1)
        assert (design.levels[0] == -1).all()
        assert len(np.unique(design.levels, axis=0)) == design.runs
        assert_orthogonal(design.levels)


def test_a_thousand_factors_take_2048_runs():
    design = choose_design(1000, 128)
    assert design.name == "2^(1000-989) fraction of resolution IV"
    assert_orthogonal(design.levels)


@pytest.mark.parametrize("factors", [4, 5, 8, 9, 33, 100])
def test_resolution_four_keeps_pairs_out_of_main_effects(factors):
    levels = resolution_four(factors).levels.astype(np.float32)
    pairs = term_columns(levels, terms(factors, 2)[factors:])
    assert not (levels.T @ pairs).any()


@pytest.mark.parametrize(("factors", "runs"), [(4, 16), (5, 16), (6, 32), (8, 64), (17, 256)])
def test_resolution_five_separates_all_pairs(factors, runs):
    design = resolution_five(factors)
    assert design.runs == runs
    assert_orthogonal(term_columns(design.levels, terms(factors, 2)))


def test_effects_of_two_racing_branches():
    levels = full_factorial(2).levels
    run_time = np.max([10, 9] + 4 * (levels > 0), axis=1)
    assert contrasts(term_columns(levels, terms(2, 2)), run_time).tolist() == [2.5, 1.5, -1.5]


class Study:
    def __init__(self, shared, name, factors=None):
        folder = shared / "data" / "doe"
        source = json.loads((folder / "sources.json").read_text())[name]
        data = pd.read_csv(folder / name)
        self.factors = factors or [column for column in data if column.startswith("x")]
        self.levels = data[self.factors].to_numpy()
        self.response = data[source["response"]].to_numpy()
        self.published, self.tolerance = source["published"], source["tolerance"]

    def terms(self, names):
        return [tuple(map(self.factors.index, name.split("*"))) for name in names]

    def effects(self, names):
        return contrasts(term_columns(self.levels, self.terms(names)), self.response)


def test_nist_eddy_current(shared):
    study = Study(shared, "nist_eddy_current.csv")
    published = study.published["coefficients"]
    assert np.array_equal(study.levels, full_factorial(3).levels)
    assert study.effects(published) / 2 == pytest.approx(list(published.values()), abs=1e-9)
    fit = fit_effects(study.levels, study.response, study.terms(published))
    assert fit.mean == pytest.approx(study.published["mean"], abs=1e-9)
    assert np.isnan(fit.margins()).all()


def test_nist_ceramic(shared):
    study = Study(shared, "nist_ceramic.csv")
    squares = study.published["sum_of_squares"]
    assert 32 * study.effects(squares) ** 2 / 4 == pytest.approx(list(squares.values()), abs=0.01)
    fit = fit_effects(study.levels, study.response, terms(5, 3))
    assert fit.residual_sd == pytest.approx(study.published["root_mean_square_error"], abs=1e-5)
    assert fit.r_squared == pytest.approx(study.published["r_squared"], abs=1e-6)


@pytest.mark.parametrize(
    "model", ["all_two_factor_terms", "reduced_model", "log_response_all_two_factor_terms"]
)
def test_nist_catapult(shared, model):
    study = Study(shared, "nist_catapult.csv", list("hsble"))
    published, tolerance = study.published[model], study.tolerance[model]
    table = pd.DataFrame(published["terms"]).T.drop("intercept")
    response = np.log(study.response) if model.startswith("log") else study.response
    fit = fit_effects(study.levels, response, study.terms(table.index))
    assert fit.mean == pytest.approx(published["terms"]["intercept"]["coefficient"], abs=tolerance)
    assert fit.effects / 2 == pytest.approx(table.coefficient.to_numpy(), abs=tolerance)
    assert fit.standard_errors / 2 == pytest.approx(table.std_error.to_numpy(), abs=tolerance)
    assert fit.degrees_of_freedom == published["residual_df"]
    assert (np.abs(fit.effects) > fit.margins()).tolist() == (table.p < 0.05).tolist()


def test_nist_sonoluminescence(shared):
    study = Study(shared, "nist_sonoluminescence.csv")
    sizes = np.abs(study.effects(study.published["rank_by_absolute_effect"]))
    assert study.effects(["x1*x3"]) == pytest.approx(study.published["effects"]["x1*x3"])
    assert (np.diff(sizes) < 0).all()
    assert (sizes > lenth_margin(sizes)).tolist() == [True] * 7 + [False] * 8
    design = Design((1, 2, 4, 8, 0b1110, 0b1101, 0b0111), 4)
    assert np.array_equal(design.levels, study.levels)
    for first, *others in map(study.terms, study.published["alias_groups"]):
        assert design.aliases(first) == sorted(others)


def test_lenth_margins_against_tables_of_t():
    effects = np.array([2.0] * 13 + [-50, 80])  # The pseudo standard error is 3, on 5 degrees.
    assert lenth_margin(effects) == pytest.approx(3 * 2.571, abs=0.01)
    assert lenth_margin(effects, simultaneous=True) == pytest.approx(3 * 5.22, abs=0.01)
    assert np.isnan(lenth_margin(np.array([0.0, 0, 0, 5])))


def test_interval_of_a_mean():
    margin = 4.303 / 3**0.5
    assert mean_interval(np.array([1.0, 2, 3])) == pytest.approx([2 - margin, 2 + margin], abs=1e-3)


def test_aliased_terms_cannot_be_fitted():
    with pytest.raises(ValueError, match="apart"):
        fit_effects(resolution_four(4).levels, np.arange(8.0), [(0, 1), (2, 3)])
