"""The flame graph, and the loops, subtrees and modules beside it."""

import re
from dataclasses import replace

import pytest

import simspt
from simspt.analysis.report import flame
from tests.views.looking import MS, Page, text, tip_at
from tests.views.runs import FREE, sampled

MARKUP = "</script><b>x"
# Rank 0 takes 8 ms a step and rank 1 takes 5 ms. One routine runs under three callers.
CALLERS = [
    {
        "main:10 solve:@210 solve:219 dgemm": 5,
        "main:10 solve:@210 solve:212": 1,
        "main:11 pack dgemm": 2,
    },
    {"main:12 plot dgemm": 5},
]
PLACES = {name: {"module": "app"} for name in ("main", "pack", "plot")} | {
    "solve": {"module": "app", "file": "/nowhere/kernel.c"},
    "dgemm": {"module": "libblas.so"},
}


def frames_ms(run, tmp_path, **options):
    """By path: time, gain and ceiling."""
    simspt.report(run, tmp_path / "run.html", **FREE, **options)
    paths, found = {-1: ""}, {}
    for row, frame in enumerate(Page(tmp_path / "run.html").data["flame"]["frames"]):
        paths[row] = f"{paths[frame['parent']]} {frame['name']}".removeprefix("all ").strip()
        figures = (frame[key] for key in ("time", "gain", "ceiling"))
        found[paths[row]] = tuple(None if ns is None else round(ns / MS, 3) for ns in figures)
    return found


def frame_of(name, number=0):
    return f"[...e.children].filter((frame) => frame.textContent === '{name}')[{number}]"


def marked(browser, name):
    """A selector for the first frame of this name, until the next zoom."""
    browser.on("#frames", f"{frame_of(name)}.dataset.mark = '{name}'")
    return f"[data-mark='{name}']"


def test_each_frame_has_the_gain_of_exactly_its_own_path(tmp_path):
    assert frames_ms(sampled(CALLERS, **PLACES), tmp_path) == {
        "all": (130, 8, 80),
        "main": (130, 8, 80),
        "main solve": (60, 6, 30),
        "main solve loop:kernel.c:210": (60, 6, 30),
        "main solve loop:kernel.c:210 dgemm": (50, 5, 30),
        "main pack": (20, 2, 20),
        "main pack dgemm": (20, 2, 20),
        "main plot": (50, 0, 0),
        "main plot dgemm": (50, 0, 0),
    }


def test_under_a_what_if_the_frames_are_those_of_the_changed_run(tmp_path):
    frames = frames_ms(sampled(CALLERS, **PLACES), tmp_path, speedup={"under:solve": "75%"})
    assert (frames["main solve"], frames["main plot"]) == ((15, 0, 0), (50, 5, 15))


def test_the_frames_follow_a_remedy(tmp_path):
    frames = frames_ms(
        sampled([{"main solve": 8}, {"main solve": 4}]), tmp_path, remedy={"solve": "balance"}
    )
    assert frames["main solve"] == (120, 6, 60)


def test_several_recordings_give_their_mean(tmp_path):
    slower = [CALLERS[0], {"main:12 plot dgemm": 9, "main:13 save": 1}]
    first, second = sampled(CALLERS, **PLACES), sampled(slower, **PLACES)
    frames = frames_ms(replace(first, repeats=(second,)), tmp_path)
    assert (frames["main plot"], frames["main save"]) == ((70, 4.5, 10), (5, 0.5, 5))


def test_without_paths_functions_stand_below_their_modules(tmp_path):
    assert frames_ms(sampled(CALLERS, paths=False, **PLACES), tmp_path) == {
        "all": (130, 8, 80),
        "app": (10, 1, 10),
        "app solve": (10, 1, 10),
        "libblas.so": (120, 7, 70),
        "libblas.so dgemm": (120, 7, 70),
    }


def test_without_samples_a_region_is_priced_in_each_region_around_it(tmp_path):
    builder = simspt.GraphBuilder(2)
    for rank, (outer, time) in enumerate([("solve", "8ms"), ("plot", "5ms")]):
        with builder.region(rank, outer):
            builder.compute(rank, time, name="dgemm")
    frames = frames_ms(builder.build(), tmp_path)
    assert (frames["solve dgemm"], frames["plot dgemm"]) == ((8, 0.8, 3), (5, 0, 0))


def test_thousands_of_paths_make_a_small_page_within_the_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(flame, "_MOST_PRICED", 40)
    stacks = {f"main part{n % 50} step{n % 3000 // 50} leaf{n % 7}": 0.1 for n in range(3000)}
    frames = frames_ms(sampled([stacks], steps=1), tmp_path)
    priced = {path: gain for path, (_, gain, _) in frames.items() if gain is not None}
    assert len(priced) == 41  # `main` shares the replay of `all`.
    assert priced == pytest.approx({path: frames[path][0] / 10 for path in priced})
    assert (tmp_path / "run.html").stat().st_size < 200_000


def test_one_rank_s_serial_code_is_kept_among_many_ranks(tmp_path, monkeypatch):
    monkeypatch.setattr(flame, "_NARROWEST", 0.05)
    ranks = [{"main solve": 4, "main output": 2}, *[{"main solve": 4}] * 31]
    assert frames_ms(sampled(ranks, steps=1), tmp_path)["main output"] == (2, 0.2, 2)


def test_the_leading_parts_have_the_gains_that_predict_gives(tmp_path):
    run = sampled(CALLERS, **PLACES)
    simspt.report(run, tmp_path / "run.html", **FREE)
    words = Page(tmp_path / "run.html").text
    assert "loop:kernel.c:210 in solve 46.2% 7.5% 37.5%" in words
    assert "under:plot 38.5% 0.0% 0.0%" in words
    assert re.search(r"module:libblas.so 92.3% 8.[78]% 87.5%", words)
    assert "under:main" not in words
    faster = simspt.predict(run, speedup={"module:libblas.so": "100%"}, **FREE)
    assert faster.predicted_s == pytest.approx(0.08 * (1 - 0.875))
    assert "16.7% 212 83.3% 219" in words


@pytest.mark.parametrize("way", ["click", "tap", "keys"])
def test_the_flame_graph_is_coloured_by_gain_and_zooms(way, show, browser):
    show(sampled(CALLERS, **PLACES), **FREE)

    def look(name, script):
        return browser.on("#frames", f"((frame) => frame && {script})({frame_of(name)})")

    width = "frame.getBoundingClientRect().width / e.clientWidth"
    assert look("solve", width) == pytest.approx(6 / 13, abs=0.001)
    blues = [look(name, "frame.style.backgroundColor") for name in ("plot", "pack", "solve")]
    blues = [int(colour[:-1].split(",")[2]) for colour in blues]
    assert blues[0] > blues[1] > blues[2]
    assert text(browser, "#flame-most") == "10.0%"
    assert tip_at(browser, 0.5, 0.5, marked(browser, "solve")).splitlines() == [
        "solve in kernel.c",
        "60 ms, 46.2% of this graph and 75.0% of the critical path",
        "10% off it saves 7.5% of the run time, and all of it saves 37.5%",
    ]
    if way == "keys":
        browser.press("#frames [tabindex='0']", "ArrowDown", "ArrowDown", "Enter")
    else:
        getattr(browser, way)(marked(browser, "solve"))
    assert (look("solve", width), look("plot", width)) == (pytest.approx(1), None)
    assert text(browser, "#flame-most") == "7.5%"
    browser.click(marked(browser, "all"))
    browser.on("#flame-width", "(e.value = 'critical', e.dispatchEvent(new Event('change')))")
    assert (look("solve", width), look("plot", width)) == (pytest.approx(0.75, abs=0.001), None)


def test_frames_stay_text_and_a_chain_of_wrappers_is_folded(show, browser):
    wrappers = "_start libc_start libc_call main run"
    show(sampled([{f"{wrappers} {MARKUP}": 3, f"{wrappers} other": 1}]), 360, **FREE)
    names = browser.on_all("#frames button", "e.textContent")
    assert names == ["all", "_start and 2 more", "main", "run", MARKUP, "other"]
    assert browser.on_all("b", "e.outerHTML") == []
    assert browser.evaluate("document.documentElement.scrollWidth") == 360
