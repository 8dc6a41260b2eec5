"""The report of a run in parts, against that of the whole graph."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

import simspt
from simspt.analysis.ensemble import analysed
from simspt.analysis.report import Study, timeline
from simspt.engine.streaming import StreamedReplay
from simspt.graph.parts import LongRun, in_parts
from tests.explain.test_long_runs import OPTIONS, example, rounds_of_threads
from tests.graph import long_runs


def studies(graph, what_if):
    study = partial(Study, what_if=what_if, by=None, path=None)
    runs = in_parts(graph, len(graph.ops) // 3), graph
    return [analysed(study, run, what_if, OPTIONS, folds=True) for run in runs]


@pytest.fixture(autouse=True)
def in_cells_and_never_whole(monkeypatch):
    monkeypatch.setattr(LongRun, "whole", None)
    for name, most in {"DETAILS": 0, "COLUMNS": 500, "PATH_PIECES": 40}.items():
        monkeypatch.setattr(timeline, f"_MOST_{name}", most)


@pytest.mark.parametrize(
    ("pattern", "speedup"), [(long_runs.halo, {"pack@0": "-80%"}), (rounds_of_threads, {})]
)
def test_the_parts_draw_what_the_whole_does(pattern, speedup):
    folded, whole = studies(example(pattern, True), simspt.Scenario(speedup=speedup))
    for found, expected in zip(folded.timelines, whole.timelines, strict=True):
        assert found["rows"] == expected["rows"]
        assert found["path"]["rows"] == expected["path"]["rows"]
        assert found["path"]["starts"] == pytest.approx(expected["path"]["starts"], abs=1)
        assert found["iterations"]["ends"] == pytest.approx(expected["iterations"]["ends"], abs=1)
        assert found["cells"]["awaited"] == expected["cells"]["awaited"]
        np.testing.assert_allclose(*(v["cells"]["percents"] for v in (found, expected)), atol=1)
    assert [f.id for f in folded.iterations] == [f.id for f in whole.iterations] != []
    grids = [
        [s.categories, *s.iterations.values(), *filter(None, [s.shift])] for s in (folded, whole)
    ]
    for found, expected in zip(*grids, strict=True):
        np.testing.assert_allclose(found.seconds, expected.seconds, rtol=1e-3, atol=1e-9)
    pd.testing.assert_frame_equal(folded.synchronisations, whole.synchronisations, atol=1e-9)
    pd.testing.assert_frame_equal(folded.flame.frames, whole.flame.frames, atol=1e-9)
    assert folded.recorded._replace(usage=0) == pytest.approx(whole.recorded._replace(usage=0))


def test_threads_that_drift_apart_take_the_whole_run_only_for_the_timelines(monkeypatch):
    graph = example(long_runs.shifts, True)
    monkeypatch.setattr(LongRun, "whole", lambda _: graph)
    monkeypatch.setattr("simspt.analysis.report.sliders.SMALL_RUN", 0)
    monkeypatch.setattr("simspt.analysis.screen.experiment._SMALL_GRAPH", 0)
    study = partial(Study, what_if=(none := simspt.Scenario()), by=None, path=None)
    folded, whole = (
        analysed(study, r, none, {}, folds=True) for r in (in_parts(graph, 300), graph)
    )
    assert isinstance(folded.replay, StreamedReplay)
    assert folded.timelines[0]["runTime"] == whole.timelines[0]["runTime"]
    pd.testing.assert_frame_equal(folded.flame.frames, whole.flame.frames, atol=2e-5)


def test_the_page_counts_all_the_parts(tmp_path):
    graph = example(long_runs.early_receive, True)
    simspt.report(in_parts(graph, 400), tmp_path / "run.html", **OPTIONS)
    assert f"{len(graph.ops):,} operations" in (tmp_path / "run.html").read_text()
