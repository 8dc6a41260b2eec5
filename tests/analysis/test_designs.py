import json
from itertools import combinations

import numpy as np
import pandas as pd
import pytest

from simspt.analysis.designs import (
    Design,
    choose_design,
    contrasts,
    full_factorial,
    lenth_margin,
    mean_interval,
    pair_effects,
    resolution_five,
    resolution_four,
)


def pair_columns(levels):
    return np.transpose([a * b for a, b in combinations(levels.T, 2)])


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
    pairs = pair_columns(levels)
    assert not (levels.T @ pairs).any()


@pytest.mark.parametrize(("factors", "runs"), [(4, 16), (5, 16), (6, 32), (8, 64), (17, 256)])
def test_resolution_five_separates_all_pairs(factors, runs):
    design = resolution_five(factors)
    assert design.runs == runs
    assert_orthogonal(np.hstack([design.levels, pair_columns(design.levels)]))


def test_effects_of_two_racing_branches():
    levels = full_factorial(2).levels
    run_time = np.max([10, 9] + 4 * (levels > 0), axis=1)
    assert contrasts(levels, run_time).tolist() == [2.5, 1.5]
    assert pair_effects(levels, run_time) == {(0, 1): -1.5}


class Study:
    def __init__(self, shared, name, factors=None):
        folder = shared / "data" / "doe"
        source = json.loads((folder / "sources.json").read_text())[name]
        data = pd.read_csv(folder / name)
        self.factors = factors or [column for column in data if column.startswith("x")]
        self.levels = data[self.factors].to_numpy()
        self.response = data[source["response"]].to_numpy()
        self.published, self.tolerance = source["published"], source["tolerance"]

    def effects(self):
        """Of each factor and each pair, by the two functions that `screen` calls."""
        pairs = pair_effects(self.levels, self.response)
        effects = dict(zip(self.factors, contrasts(self.levels, self.response), strict=True))
        return effects | {f"{self.factors[a]}*{self.factors[b]}": x for (a, b), x in pairs.items()}


def test_nist_eddy_current(shared):
    study = Study(shared, "nist_eddy_current.csv")
    published, effects = study.published["coefficients"], study.effects()
    assert np.array_equal(study.levels, choose_design(3, 64).levels)
    assert effects == pytest.approx({name: 2 * published[name] for name in effects}, abs=1e-9)


def test_nist_ceramic(shared):
    study = Study(shared, "nist_ceramic.csv")
    published = study.published["sum_of_squares"]
    squares = {name: 32 * effect**2 / 4 for name, effect in study.effects().items()}
    assert squares == pytest.approx({name: published[name] for name in squares}, abs=0.01)


@pytest.mark.parametrize("model", ["all_two_factor_terms", "log_response_all_two_factor_terms"])
def test_nist_catapult(shared, model):
    """Its four centre points bear only on `b`, which they hold at -1 and +1."""
    study = Study(shared, "nist_catapult.csv", list("hsble"))
    corners = study.levels.all(axis=1)
    response = np.log(study.response) if model.startswith("log") else study.response
    published, tolerance = study.published[model]["terms"], study.tolerance[model]
    (bands,) = contrasts(study.levels[:, [2]], response)
    study.levels, study.response = study.levels[corners], response[corners]
    halves = {name: effect / 2 for name, effect in (study.effects() | {"b": bands}).items()}
    expected = {name: published[name]["coefficient"] for name in halves}
    assert halves == pytest.approx(expected, abs=tolerance)


def test_nist_sonoluminescence(shared):
    study = Study(shared, "nist_sonoluminescence.csv")
    assert np.array_equal(Design((1, 2, 4, 8, 0b1110, 0b1101, 0b0111), 4).levels, study.levels)
    effects = study.effects()
    assert effects["x1*x3"] == pytest.approx(study.published["effects"]["x1*x3"])
    for first, *aliases in study.published["alias_groups"]:
        assert [effects[name] for name in aliases] == pytest.approx([effects[first]] * 2)
    # The one triple that is aliased with no factor fills the design's last column.
    effects["x1*x2*x4"] = contrasts(study.levels[:, [0, 1, 3]].prod(1)[:, None], study.response)[0]
    sizes = np.abs([effects[name] for name in study.published["rank_by_absolute_effect"]])
    assert (np.diff(sizes) < 0).all()
    assert (sizes > lenth_margin(sizes)).tolist() == [True] * 7 + [False] * 8


def test_lenth_margins_against_tables_of_t():
    effects = np.array([2.0] * 13 + [-50, 80])  # The pseudo standard error is 3, on 5 degrees.
    assert lenth_margin(effects) == pytest.approx(3 * 2.571, abs=0.01)
    assert np.isnan(lenth_margin(np.array([0.0, 0, 0, 5])))


def test_interval_of_a_mean():
    margin = 4.303 / 3**0.5
    assert mean_interval(np.array([1.0, 2, 3])) == pytest.approx([2 - margin, 2 + margin], abs=1e-3)
