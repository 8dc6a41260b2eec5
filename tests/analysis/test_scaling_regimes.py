import itertools

import numpy as np
import pytest

import simspt
from simspt.analysis.scale.formulas import family
from simspt.support.errors import InputError

P = (2, 4, 8, 16, 32, 64, 128, 256)
JUMP = (1.0, 1.1, 1.2, 1.3, 40, 80, 160, 320)


@pytest.fixture
def experiment(tmp_path):
    def write(points, parameters="p", **regions):
        spelled = (" ".join(map(str, np.atleast_1d(point))) for point in points)
        lines = [f"PARAMETER {parameters}", "POINTS " + " ".join(f"({each})" for each in spelled)]
        for name, values in regions.items():
            lines.append(f"REGION {name}")
            lines += ["DATA " + " ".join(map(str, np.atleast_1d(value))) for value in values]
        (path := tmp_path / f"{len(list(tmp_path.iterdir()))}.txt").write_text("\n".join(lines))
        return path

    return write


def holds(result, truth):
    low, high = result.predictions.interval_s.iloc[-1]
    return low <= truth <= high


def test_the_last_regime_is_followed_and_named(experiment, cli, tmp_path):
    path = experiment(P, main=JUMP)
    result = cli("scale", path, "--at", "p=3,24,512", "--json").json
    early, between, late = result["predictions"]
    assert late["predicted_s"] == pytest.approx(640)
    assert 1.0 < early["predicted_s"] < 1.1
    assert between["interval_s"][0] < 1.4 < 30 < between["interval_s"][1]
    change = {"part": "main", "parameter": "ranks", "before": 16, "after": 32, "values_after": 4}
    assert result["regime_changes"] == [change]
    assert result["models"][0]["holds_from"] == {"ranks": 32}
    assert "regime of main changes between ranks=16 and 32" in cli("scale", path).out
    legend = simspt.scale(path).plot().axes[0].get_legend()
    assert "change of regime" in [text.get_text() for text in legend.texts]


@pytest.mark.parametrize(
    "time",
    [
        lambda p: 900 / p if p < 32 else 100 / p,
        lambda p: max(5, 5 * p / 16),
        lambda p: max(200 / p, p**2 / 20),
        lambda p: 1 if p < 8 else 6 if p < 32 else 2 * p,
        lambda p: 3 if p < 64 else p,
        lambda p: 1e-3 if p < 32 else p - 16,
    ],
    ids=["drop", "kink", "valley", "two jumps", "three values", "onset"],
)
def test_each_kind_of_change_under_noise(experiment, time):
    random = np.random.default_rng(0)
    path = experiment(P, main=[time(p) * random.normal(1, 0.03, 4) for p in P])
    result = simspt.scale(path, at={"p": 1024})
    assert result.predictions.predicted_s[0] == pytest.approx(time(1024), rel=0.15)
    assert holds(result, time(1024))


def test_one_value_in_the_last_regime_predicts_nothing_beyond_it(experiment):
    path = experiment(P[:5], main=JUMP[:5])
    with pytest.raises(InputError, match=r"between ranks=16 and 32.* 2 more values above 32"):
        simspt.scale(path, at={"p": 64})
    within = simspt.scale(path, at={"p": [8, 32]}).predictions.predicted_s
    assert list(within) == pytest.approx([1.2, 40])


@pytest.mark.parametrize("truth", [80, 640, 1500], ids=["flat", "as it began", "steeper"])
def test_two_values_in_the_last_regime_leave_a_wide_interval(experiment, truth):
    result = simspt.scale(experiment(P[:6], main=JUMP[:6]), at={"p": 512})
    assert result.predictions.predicted_s[0] == pytest.approx(640)
    assert holds(result, truth)
    assert any("last regime has 2 values" in warning for warning in result.warnings)


def test_a_change_that_is_still_small_in_the_sum_is_found_in_its_region(experiment):
    path = experiment(P, big=[1e4] * 8, small=JUMP, odd=[1] * 7 + [9])
    result = simspt.scale(path, at={"p": 8192})
    assert result.predictions.predicted_s[0] == pytest.approx(1e4 + 10240, rel=0.01)
    assert list(result.regime_changes.part) == ["small", "odd"]


def test_noise_is_seldom_taken_for_a_change_and_the_interval_allows_for_it(experiment):
    random, p = np.random.default_rng(0), np.array(P[:6], float)
    shapes = 3 + 0 * p, 0.5 + 20 / p, 40 / p + 0.05 * p, p**0.8, 10 + 0.05 * p**2
    regions = {
        f"r{number}": shape * random.lognormal(0, noise, len(p))
        for number, (shape, noise) in enumerate(itertools.product(shapes, (0, 0.02, 0.05)))
    }
    result = simspt.scale(experiment(P[:6], **regions), at={"p": 256})
    assert len(result.regime_changes) <= 1
    truths = np.repeat([3, 0.5 + 20 / 256, 40 / 256 + 12.8, 256**0.8, 10 + 0.05 * 256**2], 3)
    low, high = np.transpose(list(result.models.interval_s))
    assert ((low < truths) & (truths < high)).all()


def test_too_few_points_to_split_still_go_on_from_the_last(experiment):
    result = simspt.scale(experiment(P[:3], main=[2.9, 2.9, 5.5]), at={"p": 9})
    assert result.predictions.predicted_s[0] == pytest.approx(5.5, rel=0.25)


def test_a_stray_point_is_no_regime(experiment):
    result = simspt.scale(experiment(P, main=[5, 5, 5, 5, 5, 9, 5, 5]), at={"p": 1024})
    assert result.regime_changes.empty
    assert holds(result, 5)


def test_a_prediction_goes_through_a_stray_point(experiment):
    times = [100 / p if p != 64 else 12.6 for p in P]
    result = simspt.scale(experiment(P, main=times), at={"p": [32, 48, 64]})
    before, between, stray = result.predictions.predicted_s
    assert (before, stray) == pytest.approx((100 / 32, 12.6))
    assert before < between < stray
    assert result.models.predicted_s[0] == pytest.approx(12.6)


@pytest.mark.parametrize("noise", [0, 0.02])
@pytest.mark.parametrize(
    "time",
    [*(lambda p, k=k: p**k for k in (-4, -1.5, 2.5, 3.7, 4, 9)), lambda p: 900 + p**5],
)
def test_a_power_law_of_any_steepness_is_one_regime(experiment, time, noise):
    p = np.array(P, float)
    times = time(p) * np.random.default_rng(0).normal(1, noise, len(p))
    result = simspt.scale(experiment(P, main=times), at={"p": 1024})
    assert result.regime_changes.empty
    assert result.predictions.predicted_s[0] == pytest.approx(time(1024.0), rel=0.1)
    assert holds(result, time(1024.0))


def test_an_exponential_is_not_taken_for_a_steep_power():
    n = np.arange(4.0, 25, 4)[:, None]
    assert family(n, 2 ** n[:, 0], None).terms == family(n, n[:, 0], None).terms


def test_repetitions_tell_a_step_from_noise(experiment):
    means = np.array([5, 5, 5, 5, 7.5])[:, None]
    tight, loose = (experiment(P[:5], main=means * [1 - d, 1, 1 + d]) for d in (0.001, 0.5))
    assert list(simspt.scale(tight).regime_changes.after) == [32]
    assert simspt.scale(loose).regime_changes.empty


def test_a_change_along_one_of_two_parameters(experiment):
    grid = list(itertools.product((2, 4, 8), (10, 20, 40, 80, 160, 320)))
    path = experiment(grid, "p n", main=[n / p * (8 if n > 50 else 1) for p, n in grid])
    result = simspt.scale(path, at={"p": 64, "n": [20, 1280]})
    assert list(result.predictions.predicted_s) == pytest.approx([20 / 64, 8 * 1280 / 64])
    assert result.regime_changes[["parameter", "after"]].to_numpy().tolist() == [["n", 80]]


def test_a_border_that_moves_with_another_parameter_is_not_extrapolated(experiment):
    grid = list(itertools.product((2, 4, 8, 16, 32, 64), (100, 200, 400)))
    path = experiment(grid, "p n", main=[n / p * (8 if n / p > 30 else 1) for p, n in grid])
    with pytest.raises(InputError, match="regime changes"):
        simspt.scale(path, at={"p": 64, "n": 6400})


def test_runs_change_regime_by_category_and_site():
    def program(ranks):
        mpi = simspt.Program(ranks)
        mpi.compute("1s", 1 / ranks, name="solve")
        mpi.collective("barrier")
        with mpi.on([0]):
            mpi.compute("10ms", ranks if ranks >= 16 else 1, name="tally")
        mpi.collective("barrier")
        return mpi.build()

    result = simspt.scale([program(p) for p in P[:6]], at={"ranks": 512}, machine="ideal")
    assert result.predictions.predicted_s[0] == pytest.approx(1 / 512 + 5.12, rel=0.03)
    assert set(result.regime_changes.after) == {16}
    sites = result.sites.set_index("name")
    assert (sites.formula["tally"], sites.holds_from["tally"]) == ("0.01 * p", {"ranks": 16})
    assert (sites.formula["solve"], sites.holds_from["solve"]) == ("1 / p", None)


def test_a_crossover_is_not_sought_where_a_regime_has_no_formula(experiment):
    result = simspt.scale(experiment(P[:5], a=JUMP[:5]), against=experiment(P[:5], b=[9] * 5))
    assert 16 < result.crossovers.value.item() < 32
    assert result.crossovers_sought == pytest.approx([2, 32], rel=0.03)


def test_two_extrap_files_are_compared_and_each_keeps_its_warnings(experiment):
    ours, theirs = experiment(P, main=P), experiment(P, main=[20] * len(P))
    result = simspt.scale(ours, against=theirs)
    assert result.crossovers.value.tolist() == pytest.approx([20])
    assert any(
        text.startswith(f"--against: The values in {theirs.name}") for text in result.warnings
    )
