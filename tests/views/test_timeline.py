"""The report's timeline, in each browser. Its lanes fill all but the left 5% of the canvas."""

import pytest

import simspt
from simspt.analysis.report import timeline
from tests.views.looking import CANVAS, frame, text, tip_at
from tests.views.runs import FREE, sampled

UPPER, LOWER, STRIP = 0.2, 0.6, 0.76  # How far down each lies, with two lanes.
AFTER = f"{CANVAS}:last-of-type"
WAIT = "Rank 1: quick in · waiting: 1 ms from 19 ms · for a message from rank 0"
CAUSE = "Rank 0: slow · computation: 4 ms from 16 ms"
SPY = """(() => {
    const pen = CanvasRenderingContext2D.prototype, write = pen.fillText, written = [];
    pen.fillText = (words) => written.push(String(words));
    document.getElementById("show-path").onchange();
    pen.fillText = write;
    return written;
})()"""


def written(browser):
    """All the words on the canvases."""
    return set(browser.evaluate(SPY))


def zoom_to_a_wait(browser):
    """To the half millisecond before 20 ms."""
    browser.on("#zoom-in", "(e.click(), e.click(), e.click(), e.click())")
    browser.on("#earlier", "e.click()")


def test_a_mixed_burst_names_each_function_with_its_share(show, browser):
    run = sampled([{"solve": 6, "pack": 4}, {"solve": 5}], steps=3, paths=False)
    show(run, speedup={"solve": "50%"}, **FREE)
    assert tip_at(browser, 0.5, UPPER).splitlines()[1:] == [
        "computation: 10 ms from 10 ms, which samples divide into",
        "60% solve (≈ 6 ms)",
        "40% pack (≈ 4 ms)",
    ]
    assert tip_at(browser, 0.4, UPPER, AFTER).splitlines()[1:] == [
        "computation: 7 ms from 7 ms, which samples divide into",
        "57% pack (≈ 4 ms)",
        "43% solve (≈ 3 ms)",
    ]
    assert {"60% solve, 40% pack", "57% pack, 43% solve", "solve"} <= written(browser)


def test_computation_is_never_called_by_the_name_of_its_call(show, browser):
    builder = simspt.GraphBuilder(2)
    for _ in range(3):
        for rank in (0, 1):
            builder.compute(rank, "4ms")
        builder.collective("allreduce")
    show(builder.build(), delay={"MPI_Allreduce": "2ms"}, **FREE)
    assert tip_at(browser, 0.1, UPPER).splitlines()[1] == "before MPI_Allreduce"
    assert {words for words in written(browser) if "MPI" in words} == {"before MPI_Allreduce"}
    for selector in ("#ranking .name", "#ranking .legend", ".slider .name", "#iterated"):
        assert text(browser, selector).strip() == "before MPI_Allreduce"


@pytest.mark.parametrize("way", ["click", "tap", "keys"])
def test_a_wait_names_its_cause_and_leads_there(way, show, browser, two_sides):
    show(two_sides(), **FREE)
    zoom_to_a_wait(browser)
    before = frame(browser)
    assert tip_at(browser, 0.5, UPPER) == "rank 0, iteration 4\nslow\ncomputation: 4 ms from 16 ms"
    assert tip_at(browser, 0.5, LOWER).endswith("1 ms from 19 ms\nfor a message from rank 0")
    assert "quick in waits for rank 0" in written(browser)
    if way == "keys":
        browser.on("#whole", "e.click()")
        browser.press(CANVAS, "ArrowDown", *"wwwww")
        assert (text(browser, "#selected"), text(browser, "#follow")) == (WAIT, "Go to rank 0")
        before = frame(browser)
        browser.press(CANVAS, "Enter")
    else:
        getattr(browser, way)(CANVAS, 0.5, LOWER)
    assert text(browser, "#selected") == f"{WAIT}\n→ {CAUSE}"
    start, end = frame(browser)
    assert start <= 16e6 < 20e6 <= end
    browser.click("#back")
    assert (text(browser, "#selected"), frame(browser)) == (WAIT, pytest.approx(before))


def test_a_chain_of_waits_is_followed_to_a_rank_out_of_view(show, browser):
    builder = simspt.GraphBuilder(60)
    for rank in range(60):
        builder.compute(
            rank, "10ms" if rank == 59 else "1ms", name="late" if rank == 59 else "work"
        )
    for source, dest in ((59, 58), (58, 0)):
        builder.send(source, dest)
        builder.recv(dest, source)
    show(builder.build(), **FREE)
    browser.press(CANVAS, "w")
    assert float(browser.on("#timeline", "e.dataset.bottom")) < 58
    browser.press(CANVAS, "Enter")
    assert text(browser, "#follow") == "Go to rank 59"
    browser.press(CANVAS, "Enter")
    assert text(browser, "#selected").endswith("→ Rank 59: late · computation: 10 ms from 0 ns")
    assert {"rank 59", "late"} <= written(browser)


def test_an_aggregated_timeline_also_leads_to_the_cause(show, browser, two_sides, monkeypatch):
    monkeypatch.setattr(timeline, "_MOST_DETAILS", 10)
    monkeypatch.setattr(timeline, "_MOST_COLUMNS", 10)
    assert show(two_sides(), **FREE).aggregated
    browser.drag(CANVAS, 0.2, 0.6)
    assert tip_at(browser, 0.5, LOWER).splitlines()[1:] == [
        "a cell of 4 ms",
        "computation: 75%",
        "waiting: 25%",
        "around here it mostly waits for rank 0",
    ]
    browser.click(CANVAS, 0.5, LOWER)
    assert text(browser, "#selected").endswith("→ Rank 0: a cell of 4 ms · computation: 100%")


def test_a_what_if_leaves_the_marks_of_all_iterations(show, browser, two_sides):
    show(two_sides(), speedup={"slow": "100%"}, **FREE)
    assert "repeats itself 10 times" in text(browser, "#lost")
    assert {"iteration", *map(str, range(10))} <= written(browser)
    assert tip_at(browser, 0.99, STRIP) == "iteration 9: 4 ms"
    assert tip_at(browser, 0.74, STRIP, AFTER) == "iteration 9: 3 ms"
    browser.click(CANVAS, 0.99, STRIP)
    assert frame(browser) == [36e6, 40e6]


def test_fingers_pinch_pan_and_tap(show, browser, two_sides):
    show(two_sides(), 400, **FREE)
    browser.pinch(CANVAS, (0.5, 0.6), (0.35, 0.75))
    start, end = frame(browser)
    assert end - start == pytest.approx(10e6, rel=0.05)
    browser.pinch(CANVAS, (0.3, 0.9), (0.45, 0.75))
    start, end = frame(browser)
    assert end - start == pytest.approx(20e6, rel=0.05)
    browser.pinch(CANVAS, (0.7,), (0.5,))
    later = frame(browser)
    assert later[0] > start
    assert later[1] - later[0] == pytest.approx(end - start)
    browser.tap(CANVAS, 0.5, UPPER)
    assert "slow\ncomputation: 4 ms" in browser.on("#tip", "e.hidden || e.textContent")
    assert frame(browser) == later


def test_a_task_graph_lists_its_critical_tasks(show, browser, tmp_path):
    """Without `long`, the path through `short` takes over, which is 2 s shorter."""
    (tmp_path / "tasks.dot").write_text(
        """digraph { first [time="1s"]; long [time="5s"]; short [time="3s"]; last [time="2s"];
        first -> long -> last; first -> short -> last; }"""
    )
    show(tmp_path / "tasks.dot")
    rows = browser.on_all("#tasks tr:has(td)", "[...e.cells].map((cell) => cell.textContent)")
    assert rows == [
        ["first", "0", "1 s", "12.5%"],
        ["long", "1 s", "5 s", "25.0%"],
        ["last", "6 s", "2 s", "25.0%"],
    ]
    browser.click("#tasks tr:nth-child(3) button")
    assert text(browser, "#selected").endswith(": long · computation: 5 s from 1 s")
