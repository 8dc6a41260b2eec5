"""`compare` as a gate: its interval, its verdict, its exit status and its tables."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import simspt
from simspt.analysis.compare.significance import outliers, relative_change
from simspt.support.errors import InputError

BEFORE = (100, 101, 99, 100.5, 99.5)
TRIALS = 1000


def one(ms, ranks=2, **provenance):
    builder = simspt.GraphBuilder(ranks)
    for rank in range(ranks):
        builder.compute(rank, f"{ms}ms", name="solve")
    graph = builder.build()
    return replace(graph, notes=replace(graph.notes, provenance=provenance))


def repeated(times, factor=1, **details):
    first, *others = (one(factor * ms, **details) for ms in times)
    return replace(first, repeats=tuple(others))


def judged(before, after):
    return relative_change(
        *(side[~out] for side, out in zip((before, after), outliers([before, after]), strict=True))
    )


def test_the_interval_is_welchs():
    before, after = np.array(BEFORE), np.array([108, 112, 109, 111, 110.0])
    theirs = stats.ttest_ind(np.log(after), np.log(before), equal_var=False).confidence_interval()
    assert relative_change(before, after).interval == pytest.approx(np.expm1(theirs), abs=2e-4)


@pytest.mark.parametrize(
    ("counts", "spreads"),
    [
        *(((5, 5), (2, 2)), ((5, 5), (1, 4)), ((2, 2), (2, 2)), ((2, 10), (2, 2))),
        *(((3, 12), (3, 1)), ((1, 5), (2, 2)), ((20, 20), (5, 5))),
    ],
)
def test_the_interval_covers_the_true_change(counts, spreads):
    random, covered = np.random.default_rng(1), 0
    for _ in range(TRIALS):
        before, after = (
            random.lognormal(0, s / 100, n) for n, s in zip(counts, spreads, strict=True)
        )
        low, high = judged(before, 1.1 * after).interval
        covered += low < 0.1 < high
    assert 0.925 < covered / TRIALS < 0.995


def test_disturbed_runs_neither_fail_the_gate_nor_hide_a_slowdown():
    random, failed, caught = np.random.default_rng(2), 0, 0
    for _ in range(TRIALS):
        before, after = random.lognormal(0, 0.01, (2, 5))
        (before, after)[random.integers(2)][0] *= random.uniform(1.15, 3)
        failed += judged(before, after).verdict == "slower"
        caught += judged(before, 1.1 * after).interval[0] > 0.05
    assert failed / TRIALS < 0.05
    assert caught / TRIALS > 0.95


def test_an_outlier_is_named_and_left_out_but_a_habit_is_not():
    result = simspt.compare(repeated(BEFORE), repeated([*BEFORE[:4], 180]))
    assert result.change == pytest.approx(0.00125)
    assert result.recordings.query("outlier").time_s.tolist() == [0.18]
    assert any("run 2: Left out as disturbed: 180 ms" in text for text in result.warnings)
    habit = simspt.compare(repeated(BEFORE), repeated([*BEFORE[:3], 180, 181]))
    assert habit.change == pytest.approx(0.322)


@pytest.mark.parametrize(
    ("factor", "verdict", "status"),
    [(1.1, "slower", 3), (1.055, "slower", 0), (1, "unclear", 0), (0.9, "faster", 0)],
)
def test_the_exit_status_says_whether_it_is_surely_too_slow(factor, verdict, status, tmp_path, cli):
    paths = tmp_path / "before.sspt", tmp_path / "after.sspt"
    repeated(BEFORE).save(paths[0])
    repeated(BEFORE, factor).save(paths[1])
    outcome = cli("compare", *paths, "--fail-above", "5%", "--json")
    found = json.loads(outcome.out)
    assert (found["verdict"], outcome.status) == (verdict, status)
    assert found["change"] == pytest.approx(factor - 1)
    assert found["change_interval"][0] < factor - 1 < found["change_interval"][1]
    assert ("gate fails" in cli("compare", *paths, "--fail-above", "5%").out) == bool(status)
    assert cli("compare", *paths).status == 0


def test_single_runs_give_no_verdict_but_one_can_borrow_a_spread():
    alone = simspt.compare(one(100), one(200), fail_above="5%")
    assert (alone.change, alone.change_interval, alone.verdict) == (1, None, "unclear")
    assert not alone.failed
    assert any("cannot fail" in text for text in alone.warnings)
    assert simspt.compare(repeated(BEFORE), one(120), fail_above="5%").failed


def test_equal_times_are_no_change():
    result = simspt.compare(repeated([0.1] * 3), repeated([0.1] * 7), fail_above="0%")
    assert (result.change_interval, result.failed) == ((0, 0), False)


def test_blocks_allow_for_drift_and_folders_that_took_turns_do_not(tmp_path):
    def verdict(name, minutes):
        for side, factor in enumerate((1, 1.015)):
            (tmp_path / name / str(side)).mkdir(parents=True)
            for turn, ms in enumerate((100, 100.1, 99.9, 100)):
                date = f"2025-01-01T10:{minutes(side, turn):02}:00+00:00"
                run = one(factor * ms, format="recording", date=date)
                run.save(tmp_path / name / str(side) / f"{turn}.sspt")
        return simspt.compare(tmp_path / name / "0", tmp_path / name / "1").verdict

    assert verdict("blocks", lambda side, turn: 4 * side + turn) == "unclear"
    assert verdict("turns", lambda side, turn: side + 2 * turn) == "slower"


def test_a_gate_names_unlike_conditions():
    result = simspt.compare(repeated(BEFORE, host="a"), repeated(BEFORE, ranks=4), fail_above="5%")
    assert any("number of ranks and host" in text for text in result.warnings)


@pytest.mark.parametrize(
    ("runs", "limit", "complaint"),
    [
        ([one(1), one(1)], "5", "percentage"),
        ([one(1), one(1)], "-5%", "0% or more"),
        ([one(1), one(1), one(1)], "5%", "two runs, not 3"),
        ([one(9), one(1, partial=True)], "5%", "run 2 holds a run that ended early"),
    ],
)
def test_a_gate_refuses_what_it_cannot_judge(runs, limit, complaint):
    with pytest.raises(InputError, match=complaint):
        simspt.compare(runs, fail_above=limit)


def test_frames_are_tidy(tmp_path):
    repeated(BEFORE).save(path := tmp_path / "run.sspt")
    result = simspt.compare(path, path, one(50))
    for frame in (result.runs, result.recordings, result.sites, result.phases):
        assert not frame.map(lambda cell: isinstance(cell, list | tuple)).any(axis=None)
        assert frame.time_s.dtype == float
    by_run = result.sites.pivot(index="name", columns="run", values="time_s")
    assert by_run.loc["solve", result.runs.name].tolist() == pytest.approx([0.1, 0.1, 0.05])


@pytest.mark.parametrize(("work", "failed"), [("1.1ms", True), ("1.04ms", False), ("1ms", False)])
def test_models_need_no_repeats(work, failed):
    runs = "model:halo,ranks=4", f"model:halo,ranks=4,work={work}"
    result = simspt.compare(runs, fail_above="5%", source_machine="ideal")
    assert result.change_interval == pytest.approx([float(work[:-2]) - 1] * 2)
    assert result.failed == failed
    assert not any("cannot fail" in text for text in result.warnings)
