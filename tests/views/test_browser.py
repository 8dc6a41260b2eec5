"""The report as people use it, in each browser."""

import shlex
from dataclasses import replace
from functools import cache, partial

import pytest

import simspt
from simspt.support.units import format_seconds
from tests.analysis.polling import polling
from tests.views.looking import CANVAS, frame, text, tip_at
from tests.views.runs import FREE

MELT = "/usr/share/lammps/examples/melt/in.melt"
MARKUP = "</script><b>x"
CHARTS = "[...document.querySelectorAll('.chart')]"


@pytest.fixture(scope="session")
def lammps(need, tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("lammps")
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


def predicted_s(browser):
    return float(browser.on("#predicted", "e.dataset.seconds"))


def sliders(browser):
    return browser.evaluate(
        "[...document.querySelectorAll('[data-factor]')].map(e => e.dataset.factor)"
    )


@cache
def reported(run, folder):
    """Once for all browsers, as real runs take a while."""
    return simspt.report(run, folder / f"{run.name}.html"), simspt.screen(run).conclusion


@pytest.mark.parametrize("name", ["lammps", "otf2", "tasks"])
def test_zooming_and_sliding(name, request, browser, cli, tmp_path_factory):
    run = request.getfixturevalue(name)
    result, conclusion = reported(run, tmp_path_factory.getbasetemp())
    browser.open(result.output)
    assert text(browser, ".lead") == conclusion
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
    assert (browser.errors, browser.requests) == ([], [])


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


def test_pointing_at_a_chart_tells_its_figures(show, browser, two_sides):
    show(two_sides(), **FREE)
    all_removed = "#chart-speedups polyline:last-of-type + circle"
    assert tip_at(browser, 0.5, 0.5, all_removed) == "slow\n100% off: 30 ms"
    assert tip_at(browser, 0.75, 0.1, "#chart-ranks") == "rank 1: 25% waiting for uneven work"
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


def test_a_slider_gives_its_bounds_where_the_recording_leaves_doubt(show, browser):
    show(polling(100, 80), **FREE)
    browser.slide(sliders(browser)[0], 10)
    assert text(browser, "#readings") == ""
    browser.slide(sliders(browser)[0], 50)
    assert text(browser, "#readings").endswith("so the run may take from 60 ms to 90 ms.")


def test_a_what_if_is_in_the_title_and_has_its_command(show, browser, cli):
    result = show("model:halo,ranks=2", speedup={"stencil": "20%"}, noise="normal:5%", samples=3)
    assert "halo,ranks=2 with --speedup stencil=20%" in text(browser, "h1")
    assert "halo,ranks=2 with --speedup stencil=20%" in browser.evaluate("document.title")
    assert browser.on("#command", "e.checkVisibility()")
    assert text(browser, "#command") == text(browser, "#prediction")
    exact = cli(*shlex.split(text(browser, "#command"))[1:], "--json").json["predicted_s"]
    assert exact == pytest.approx(result.predicted_s, rel=0.02)


@pytest.mark.parametrize(("latency", "bandwidth"), [("x10", "1GB/s"), ("+5us", "x0.5")])
def test_a_slider_joins_the_what_if_s_setting_of_the_same(latency, bandwidth, show, browser, cli):
    run = "model:halo,ranks=2"
    stencil = simspt.sites(run).sites.query("name == 'stencil'")["id"].item()
    show(run, speedup={stencil: "20%"}, set={"latency": latency, "bandwidth": bandwidth})
    for factor, position in ((stencil, 0), (stencil, 30), ("latency", 18), ("bandwidth", 10)):
        browser.on("#rest", "e.click()")
        browser.slide(factor, position)
        assert browser.on("#command", "e.checkVisibility()")
        exact = cli(*shlex.split(text(browser, "#command"))[1:], "--json").json["predicted_s"]
        assert predicted_s(browser) == pytest.approx(exact, rel=1e-6)


@pytest.mark.parametrize(
    "what_if", [{"set": {"cpu_speed": "4", "latency": "x10"}}, {"machine": "fast.toml"}]
)
def test_the_other_machines_keep_the_what_if(what_if, show, browser, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fast.toml").write_text('base = "ethernet-10g"\ncpu_speed = 4')
    run, delay = "model:halo,ranks=2", {"stencil@0": "100us"}
    show(run, delay=delay, **what_if)
    rows = browser.on_all("#machines tr:has(td)", "[...e.cells].map((cell) => cell.textContent)")
    (row,) = (row for row in rows if row[0] == "ethernet-1g*")
    settings = what_if.get("set", {"cpu_speed": "4"})
    expected = simspt.predict(run, delay=delay, machine="ethernet-1g", set=settings).predicted_s
    assert row[3] == format_seconds(expected, 4)
    latency = simspt.machines("ethernet-1g").machines["latency_s"].item()
    assert (row[1] == format_seconds(latency)) == ("set" not in what_if)


def test_the_printed_check_gives_json_to_verify_and_not_to_the_program(
    show, browser, two_sides, tmp_path
):
    run = two_sides()
    notes = replace(run.notes, provenance={"command": ["./app", "--size", "3 4"]})
    replace(run, notes=notes).save(tmp_path / "run.sspt")
    show(tmp_path / "run.sspt", **FREE)
    verify, report = map(shlex.split, text(browser, "#verification").splitlines())
    assert "--json" in verify[: verify.index("--")]
    assert verify[verify.index("--") + 1 :] == ["./app", "--size", "3 4", ">", "checks.json"]
    assert report[:3] == ["simspt", "report", str(tmp_path / "run.sspt")]
    assert report[report.index("--verify") + 1] == "checks.json"


@pytest.mark.parametrize("width", [1280, 360])
def test_tips_answer_a_tap_and_stay_inside_the_window(width, show, browser, two_sides):
    show(two_sides("slow" * 60, "quick" * 60), width, 340, **FREE)
    inside = "((b) => b.left >= 0 && b.top >= 0 && b.right <= innerWidth && b.bottom <= innerHeight"
    inside += " && e.scrollWidth <= e.clientWidth && b.width > 0)(e.getBoundingClientRect())"
    places = [
        ("#ranking .name", 0.5, 0.5),
        ("#chart-speedups polyline:last-of-type + circle", 0.5, 0.5),
        (CANVAS, 0.98, 0.6),
        ("#chart-ranks rect:last-of-type", 0.9, 0.9),
        ("#regions .stack i", 0.5, 0.5),
        ("#chart-iterations image", 0.99, 0.99),
    ]
    for place in places:
        for point in (partial(browser.mouse, "Moved"), browser.tap):
            browser.on("#tip", "e.hidden = true")
            point(*place)
            assert browser.on("#tip", inside), place
            assert "%%" not in text(browser, "#tip")
    browser.tap("h1")
    assert browser.on("#tip", "e.hidden")
    assert not browser.on_all("body [title]", "e.title")  # No finger can bring those up.
