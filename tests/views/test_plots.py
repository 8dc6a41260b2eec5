import json
import math
from xml.etree import ElementTree

import pandas as pd
import pytest

import simspt
from simspt.analysis.explain.lost_cycles import CATEGORIES
from simspt.analysis.results import Result
from simspt.lab.verify import Verification
from simspt.support.errors import Caveat, Topic
from simspt.views.colours import CATEGORY_COLOURS

FREE = {"source_machine": "ideal"}
HALOS = [f"model:halo,ranks={ranks}" for ranks in (2, 4, 8)]
ODD_NAME = r"_$\frac{$</td><b>x"


def points(figure):
    return {line.get_label(): line.get_xydata().tolist() for line in figure.axes[0].lines}


def test_a_sweep_has_a_line_for_each_other_setting(two_sides):
    vary = {"speedup:quick": "0%,50%", "speedup:slow": "50%,0%,25%"}
    lines = points(simspt.sweep(two_sides(), vary=vary, **FREE).plot())
    assert lines["0%"] == [[0, 0.04], [0.25, 0.03], [0.5, 0.03]]
    assert lines["50%"] == [[0, 0.04], [0.25, 0.03], [0.5, 0.02]]


def test_a_large_grid_is_a_map_and_machines_are_bars(two_sides):
    vary = {"speedup:quick": "0%..100%:11", "speedup:slow": "0%..100%:21"}
    image = simspt.sweep(two_sides(), vary=vary, **FREE).plot().axes[0].images[0].get_array()
    assert (image.shape, image[0, -1], image[-1, 0]) == ((11, 21), 0.03, 0.04)
    result = simspt.sweep(two_sides(), vary={"machine": "ideal,wifi"}, **FREE)
    bars = result.plot().axes[0].patches
    assert [bar.get_width() for bar in bars] == list(result.points["predicted_s"])


def test_a_scaling_shows_its_measurements_and_predictions():
    result = simspt.scale(HALOS, at={"ranks": 64})
    times = [*result.measurements["model_s"], *result.predictions["predicted_s"]]
    assert points(result.plot())["formula"] == [*map(list, zip((2, 4, 8, 64), times, strict=True))]


def test_a_verification_shows_rows_that_have_no_runs_yet(tmp_path):
    rows = pd.DataFrame(
        [(ODD_NAME, 2.0, 2.1, [1.9, 2.3], "confirmed"), ("b", 1.0, math.nan, [math.nan] * 2, "x")],
        columns=["what", "predicted_effect_s", "measured_effect_s", "interval_s", "verdict"],
    )
    rest = ("runs", "baseline_s", "measured_baseline_s", "design", "max_runs", "expected_s", "seed")
    rows, known = rows.assign(bounds_s=[[2, 3], [1, 1]]), {"notes": [], "bounds_from": ["why"]}
    result = Verification(rows=rows, measurements=rows, **known, **dict.fromkeys(rest, 0))
    lines = points(result.plot(tmp_path / "verify.png"))
    assert (lines["predicted"], lines["real (95%)"][0]) == ([[2, 0], [1, 1]], [2.1, 0])


@pytest.mark.parametrize("command", ["sites", "screen", "predict", "explain", "compare"])
def test_other_results_can_be_drawn_with_any_name(command, two_sides):
    runs = [two_sides(ODD_NAME)] * (2 if command == "compare" else 1)
    figure = getattr(simspt, command)(*runs).plot()
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert figure.axes[0].patches


@pytest.mark.parametrize(
    ("arguments", "name", "start"),
    [
        (["sweep", HALOS[0], "--vary", "latency=1us..1ms:5:log"], "a.png", b"\x89PNG"),
        (["sweep", HALOS[0], "--vary", "latency=1us,2us"], "a.HTML", b"<!doctype html>"),
        (["scale", *HALOS, "--at", "ranks=64"], "a.pdf", b"%PDF"),
        (["calibrate", "--from", "OSU"], "a.svg", b"<?xml"),
    ],
)
def test_the_option_writes_the_format_of_its_name(arguments, name, start, cli, tmp_path, shared):
    osu = next((shared / "data/traces/osu/csd3-infiniband").glob("*latency*"))
    arguments = [osu if word == "OSU" else word for word in arguments]
    outcome = cli(*arguments, "--json", "--plot", tmp_path / name)
    assert json.loads(outcome.out)["schema"] == 1
    assert (tmp_path / name).read_bytes().startswith(start)


def test_a_bad_file_is_refused_before_any_work(cli, tmp_path):
    outcome = cli("verify", "absent.sspt", "--plot", tmp_path / "plot.doc")
    assert outcome.status == 2
    assert ".png, .svg, .pdf, .html" in outcome.err


def test_each_category_has_its_colour_in_the_same_order():
    assert tuple(CATEGORY_COLOURS) == CATEGORIES


def test_a_warning_has_its_advice_in_a_notebook_and_in_json():
    result = Result(warnings=[Caveat(Topic.NOMINAL_NETWORK, "It is <nominal>.")])
    advised = "It is <nominal>. Name the real one with --source-machine."
    assert advised in "".join(ElementTree.fromstring(result._repr_html_()).itertext())
    assert result.to_dict()["warnings"] == [advised]


def test_a_notebook_gets_tables_with_units_and_names_as_text(two_sides):
    shown = ElementTree.fromstring(simspt.screen(two_sides(ODD_NAME), **FREE)._repr_html_())
    rows = [[cell.text for cell in row] for row in shown.iter("tr")]
    assert ["baseline_s", "40 ms"] in rows
    assert any(row[1:4] == [ODD_NAME, "region", "40 ms"] for row in rows)
