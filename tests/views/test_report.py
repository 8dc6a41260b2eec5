import json
import re

import numpy as np
import pytest

import simspt
from simspt.analysis.report import grids, timeline
from tests.views.looking import MS, Page
from tests.views.runs import FREE

CHECKED = {
    "runs": 12,
    "baseline_s": 0.04,
    "warnings": [],
    "rows": [
        {
            "what": "<i>slow</i> 50% slower",
            "predicted_effect_s": 0.02,
            "measured_effect_s": 0.021,
            "interval_s": [0.019, 0.023],
            "verdict": "confirmed",
        }
    ],
}


@pytest.fixture
def page(tmp_path):
    def write(run, **options):
        simspt.report(run, tmp_path / "run.html", **options)
        return Page(tmp_path / "run.html")

    return write


def test_the_figures_of_a_known_run(page, two_sides):
    report = page(two_sides(), **FREE)
    assert "slow 57.1% 10.0% 25.0% quick It saves little, as it runs on rank 1" in report.text
    assert "busy in slow. 42.9% 0.0% 0.0%" in report.text
    assert '"doubtful">Machine' in page(two_sides()).markup  # Its network is only assumed.
    assert "Parallel efficiency is 87.5%" in report.text
    assert "quick in 10 ms +4 ms -3 ms" in report.text
    curve = report.data["charts"]["speedups"]["curves"][0]
    removed, times = np.array(curve["x"]), np.array(curve["times"]) / MS
    assert times == pytest.approx(np.maximum(40 * (1 - removed / 100), 30))
    assert report.cells_ms("ranks")[:, :2].tolist() == [[40, 0], [30, 10]]
    heat_maps = [name for name in report.data["charts"] if name.startswith("iterations")]
    assert report.cells_ms(heat_maps[0]).tolist() == [[4] * 10, [0] * 10]
    (view,) = report.data["timelines"]
    assert view["path"] == {"rows": [0], "starts": [0]}
    assert sorted(view["links"]["lengths"]) == [0] * 10 + [MS] * 10


def test_a_delay_is_shown_before_and_after(page, two_sides):
    """3 ms on the quick side: its slack takes 1 ms, and both ranks stay 2 ms late."""
    report = page(two_sides(), delay={"quick@1:5": "3ms"}, **FREE)
    assert "takes 42 ms instead of 40 ms (+2 ms, +5.0%)" in report.text
    assert "It reaches 2 of 2 ranks, and adds 2 ms" in report.text
    lengths = [np.reshape(view["steps"]["lengths"], (-1, 4)) for view in report.data["timelines"]]
    assert [(each.sum(axis=0) / MS).tolist() for each in lengths] == [
        [70, 0, 10, 0],
        [70, 3, 11, 0],
    ]
    shift = report.cells_ms("shift")
    assert (shift[:, 90].tolist(), shift[:, -1].tolist()) == ([0, 0], [2, 2])


def test_the_network_s_figures_are_those_of_predict(page):
    run = simspt.load("model:halo,ranks=4")
    report = page(run, speedup={"stencil": "50%"})
    slowest = simspt.predict(run, speedup={"stencil": "50%"}, set={"latency": "x1000"})
    latency = report.data["sliders"]["axes"][-2]
    assert (latency["alone"][-1], latency["times"][-1][0]) == pytest.approx(
        (1000, slowest.predicted_s)
    )
    other = simspt.predict(run, speedup={"stencil": "50%"}, machine="ethernet-1g").predicted_s
    assert re.search(rf"ethernet-1g\* \S+ us \S+ MB/s {other * 1e3:.4g} ms", report.text)


def test_a_large_run_is_aggregated_and_keeps_all_its_time(page, monkeypatch):
    run = simspt.load("model:wavefront,ranks=16")
    (exact,) = page(run).data["timelines"]
    limits = {"_MOST_DETAILS": 10, "_MOST_ROWS": 3, "_MOST_COLUMNS": 500}
    monkeypatch.setattr(grids, "_GRID_ROWS", 3)
    for name, limit in limits.items():
        monkeypatch.setattr(timeline, name, limit)
    report = page(run)
    assert "too large to show each operation" in report.text
    (view,) = report.data["timelines"]
    assert view["rows"] == ["rank 0+", "rank 6+", "rank 12+"]
    percents = np.reshape(view["cells"]["percents"], (4, 3, -1))
    assert np.abs(percents.sum(axis=0) - 100).max() <= 2
    by_state = percents.mean(axis=2) @ [6, 6, 4] / 16
    expected = np.reshape(exact["steps"]["lengths"], (-1, 4)).sum(axis=0)
    assert by_state == pytest.approx(100 * expected / expected.sum(), abs=0.3)


def test_verify_s_results_join_the_findings(page, two_sides, tmp_path):
    checks = tmp_path / "checks.json"
    assert "No prediction here has been checked" in page(two_sides(), **FREE).text
    checks.write_text(json.dumps(CHECKED))
    report = page(two_sides(), verify=checks, **FREE)
    assert "12 real runs: 1 confirmed." in report.text
    assert "<i>slow</i> 50% slower 20 ms 21 ms 19 ms to 23 ms confirmed" in report.text
    assert '"sound">Real runs' in report.markup
    checks.write_text(json.dumps(CHECKED | {"baseline_s": 0.05}))
    report = page(two_sides(), verify=checks, **FREE)
    assert "another recording or window, of 50 ms" in report.text
    assert '"doubtful">Real runs' in report.markup


def test_doubts_are_said(page, shared):
    report = page(shared / "data/eztrace/lammps_melt_2")
    assert re.search(r"[\d.]+% of processor time is in calls that keep their recorded", report.text)
    assert "network is estimated from the run" in report.text
    assert "The trace was repaired" in report.text


def test_an_unstable_order_is_said(page):
    builder = simspt.GraphBuilder(3)
    for _ in range(10):
        for rank in (1, 2):
            builder.compute(rank, "1ms", name="work")
            builder.send(rank, 0, 8)
            builder.recv(0, None)
    assert '"doubtful">Stability' in page(builder.build()).markup


@pytest.mark.parametrize("time", ["0ms", "1ms"])
def test_a_run_with_nothing_to_rank(page, time):
    builder = simspt.GraphBuilder(1)
    builder.compute(0, time)
    report = page(builder.build())
    assert "Timeline" in report.text
    assert "Where to work" not in report.text


def test_the_command(cli, tmp_path):
    out = tmp_path / "run.html"
    what_if = ("model:halo,ranks=2", "--set", "latency=x10", "--json")
    result = cli("report", *what_if, "-o", out).json
    expected = cli("predict", *what_if).json
    assert result["bytes"] == out.stat().st_size
    for key in ("baseline_s", "predicted_s"):
        assert result[key] == pytest.approx(expected[key])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--verify", "absent.json"], "Cannot read absent.json"),
        (["--verify", "run.html"], "run.html: it is an input"),
        (["--verify", "list.json"], "list.json is no result of verify"),
        (["--speedup", "nothing=5%"], "No site matches nothing"),
        (["--by", "rank"], "Cannot screen by rank"),
        (["-o", "absent/run.html"], "its folder does not exist"),
    ],
)
def test_bad_input_leaves_the_old_report(arguments, message, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.html").write_text(old := "<!doctype html><title>simspt</title>")
    (tmp_path / "list.json").write_text("[1]")
    outcome = cli("report", "model:halo,ranks=2", "-o", "run.html", *arguments)
    assert (outcome.status, (tmp_path / "run.html").read_text()) == (2, old)
    assert message in outcome.err
