"""The report as people use it, in headless Chromium."""

import shlex

import pytest

import simspt
from simspt.analysis.report import pictures
from tests.analysis.polling import polling

MELT = "/usr/share/lammps/examples/melt/in.melt"
MARKUP = "</script><b>x"
CANVAS = "#timeline canvas"
CHARTS = "[...document.querySelectorAll('.chart')]"
FREE = {"source_machine": "ideal"}


@pytest.fixture
def lammps(need, tmp_path):
    launch = [need("mpirun"), "--oversubscribe", "--mca", "mpi_yield_when_idle", "1", "-np", "2"]
    program = [need("lmp"), "-in", MELT, "-log", "none", "-screen", "none"]
    simspt.record([*launch, *program], tmp_path / "melt.sspt")
    return tmp_path / "melt.sspt"


@pytest.fixture
def otf2(shared):
    return shared / "data/traces/otf2/stencil4d-32"


@pytest.fixture
def tasks(shared):
    return shared / "data/traces/wfformat/montage/montage-chameleon-2mass-005d-001.json"


@pytest.fixture
def show(browser, tmp_path):
    """Open the report of a run. Whatever the test then does must raise no error and no request."""
    page = tmp_path / "run.html"

    def open_report(run, width=1280, **options):
        result = simspt.report(run, page, **options)
        browser.open(page, width)
        return result

    yield open_report
    assert browser.errors == []
    assert browser.requests == []


def text(browser, selector):
    return browser.on(selector, "e.textContent")


def frame(browser):
    return browser.on("#timeline", "[Number(e.dataset.from), Number(e.dataset.to)]")


def predicted_s(browser):
    return float(browser.on("#predicted", "e.dataset.seconds"))


def sliders(browser):
    return browser.evaluate(
        "[...document.querySelectorAll('[data-factor]')].map(e => e.dataset.factor)"
    )


def tip_at(browser, across, down, selector=CANVAS):
    browser.mouse("Moved", selector, across, down)
    return text(browser, "#tip")


@pytest.mark.parametrize("name", ["lammps", "otf2", "tasks"])
def test_zooming_and_sliding(name, request, show, browser, cli):
    run = request.getfixturevalue(name)
    result = show(run)
    assert text(browser, ".lead") == simspt.screen(run).conclusion
    assert browser.evaluate(f"{CHARTS}.every(e => e.querySelector('circle, rect, image'))")
    assert not browser.evaluate(
        f"{CHARTS}.some(e => /NaN/.test(e.innerHTML.replace(/href=\\S*/g, '')))"
    )

    assert frame(browser) == pytest.approx([0, result.baseline_s * 1e9])
    whole = browser.on(CANVAS, "e.toDataURL()")
    browser.drag(CANVAS, 0.5, 0.6)
    start, end = frame(browser)
    assert (end - start) / 1e9 == pytest.approx(0.1 * result.baseline_s, rel=0.1)
    assert 0.4 < start / 1e9 / result.baseline_s < 0.5
    assert browser.on(CANVAS, "e.toDataURL()") != whole
    browser.on("#whole", "e.click()")
    assert frame(browser)[0] == 0

    leader = sliders(browser)[0]
    browser.slide(leader, 30)
    assert text(browser, "#basis") == "replayed"
    expected = simspt.predict(run, speedup={leader: "30%"}).predicted_s
    assert expected < result.baseline_s
    assert predicted_s(browser) == pytest.approx(expected, rel=1e-9)

    browser.slide(leader, 33)
    assert text(browser, "#basis") == "interpolated"
    assert text(browser, "#predicted").startswith("≈")
    exact = cli(*shlex.split(text(browser, "#command"))[1:], "--json").json["predicted_s"]
    assert predicted_s(browser) == pytest.approx(exact, rel=0.01)


def test_sliders_together_follow_the_closed_form(show, browser, two_sides):
    """A step takes the longer side's time. With adding up, half off both would save only 1 ms."""
    show(two_sides(), **FREE)
    slow, quick = sliders(browser)
    browser.slide(slow, 50)
    assert predicted_s(browser) == pytest.approx(10 * 3e-3)
    browser.slide(quick, 50)
    assert (text(browser, "#basis"), text(browser, "#predicted")) == ("replayed", "20 ms")
    browser.slide(quick, 75)
    assert text(browser, "#basis") == "interpolated"
    assert predicted_s(browser) == pytest.approx(10 * 2e-3)
    browser.on("#rest", "e.click()")
    assert text(browser, "#predicted") == "40 ms"


def test_network_sliders_go_on_top_of_the_what_if(show, browser, cli):
    show("model:halo,ranks=4", machine="ethernet-1g", speedup={"stencil@1": "20%"})
    at_rest = predicted_s(browser)
    for positions in (
        {"latency": 18},
        {"latency": 6, "bandwidth": 2},
        {"latency": 14, "bandwidth": 6},
    ):
        for factor, position in positions.items():
            browser.slide(factor, position)
        exact = cli(*shlex.split(text(browser, "#command"))[1:], "--json").json["predicted_s"]
        assert text(browser, "#basis") == "replayed"
        assert predicted_s(browser) == pytest.approx(exact, rel=1e-6)
        assert exact > at_rest


@pytest.mark.parametrize("width", [1280, 360])
def test_names_stay_text_and_fit_the_page(width, show, browser, two_sides):
    long_name = "<!--<script>" + "{{7*7}}&amp;\x1b" * 20
    show(two_sides(MARKUP, long_name), width, delay={f"{MARKUP}@0:2": "1ms"})
    for selector in (".lead", ".callout", "#ranking .name", ".slider", "#regions", "#iterated"):
        assert MARKUP in text(browser, selector), selector
    assert MARKUP in tip_at(browser, 0.5, 0.2) + tip_at(browser, 0.55, 0.2)
    assert MARKUP in tip_at(browser, 0.5, 0.5, "#chart-speedups polyline:last-of-type + circle")
    assert "{{7*7}}&amp;\\x1b" in text(browser, "#ranking")
    assert browser.evaluate("document.querySelectorAll('b').length") == 0
    assert browser.evaluate("document.documentElement.scrollWidth") == width


def test_the_timeline_shows_who_waits(show, browser, two_sides):
    show(two_sides(), **FREE)
    browser.on("#zoom-in", "(e.click(), e.click(), e.click(), e.click())")
    browser.on("#earlier", "e.click()")  # The half millisecond before 20 ms.
    assert tip_at(browser, 0.5, 0.2) == "rank 0\nslow\ncomputation: 4 ms from 16 ms"
    assert tip_at(browser, 0.5, 0.6) == "rank 1\nquick in\nwaiting: 1 ms from 19 ms"


def test_pointing_at_a_chart_tells_its_figures(show, browser, two_sides):
    show(two_sides(), **FREE)
    all_removed = "#chart-speedups polyline:last-of-type + circle"
    assert tip_at(browser, 0.5, 0.5, all_removed) == "slow\n100% off: 30 ms"
    assert tip_at(browser, 0.75, 0.1, "#chart-ranks") == "rank 1: 25% load imbalance"
    assert tip_at(browser, 0.75, 0.6, "#chart-ranks") == "rank 1: 75% computation"
    cells = "#chart-iterations image"
    assert tip_at(browser, 0.35, 0.25, cells) == "rank 0, iteration 3: 4 ms"
    browser.on("#iterated", "(e.selectedIndex = 1, e.dispatchEvent(new Event('change')))")
    assert tip_at(browser, 0.95, 0.75, cells) == "rank 1, iteration 9: 3 ms"
    assert tip_at(browser, 0.01, 0.5, "#chart-iterations") == ""


def test_the_network_s_axis_is_logarithmic_and_marks_the_present(show, browser):
    show("model:halo,ranks=2", set={"latency": "1us"})
    labels = "[...e.querySelectorAll('text')].map(t => [t.textContent, +t.getAttribute('x')])"
    x = dict(browser.on("#chart-latency", labels))
    assert x["100 us"] - x["10 us"] == pytest.approx(x["1 us"] - x["100 ns"])
    assert browser.on("#chart-latency .present", "e.x1.baseVal.value") == pytest.approx(x["1 us"])


def test_an_aggregated_timeline_can_be_explored(show, browser, two_sides, monkeypatch):
    monkeypatch.setattr(pictures, "_MOST_DETAILS", 10)
    monkeypatch.setattr(pictures, "_MOST_COLUMNS", 10)
    assert show(two_sides(), **FREE).aggregated
    browser.drag(CANVAS, 0.2, 0.6)
    assert tip_at(browser, 0.5, 0.6) == "rank 1\na cell of 4 ms\ncomputation: 75%\nwaiting: 25%"


def test_a_slider_gives_its_bounds_where_the_recording_leaves_doubt(show, browser):
    show(polling(100, 80), **FREE)
    browser.slide(sliders(browser)[0], 10)
    assert text(browser, "#readings") == ""
    browser.slide(sliders(browser)[0], 50)
    assert text(browser, "#readings").endswith("so the run may take from 60 ms to 90 ms.")
