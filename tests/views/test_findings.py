"""What the report says first, and that the rest of the page agrees with it, in each browser."""

import re
import shlex
from dataclasses import replace

import numpy as np
import pytest

import simspt
from simspt.graph.profile_tables import Counters
from simspt.graph.sites import PAGE_FAULTS
from tests.views.looking import text
from tests.views.runs import FREE, sampled


def words(browser, selector):
    return " ".join(text(browser, selector).split())


def legend(browser):
    entries = browser.on_all("#lost .legend > span", "e.textContent")
    return dict(" ".join(entry.split()).rsplit(" ", 1) for entry in entries)


def test_the_findings_and_the_legend_give_one_figure_for_communication(show, browser):
    """Rank 2 waits while the first message moves, which is communication's doing too."""
    builder = simspt.GraphBuilder(3)
    for _ in range(5):
        for rank in range(3):
            builder.compute(rank, "1ms", name="work")
        for source in (0, 1):
            builder.send(source, source + 1, "1MB")
            builder.recv(source + 1, source)
        builder.collective("barrier")
    show(builder.build(), source_machine="ethernet-10g")
    (figure,) = re.findall(r"Communication\D*([\d.]+%)", words(browser, "#findings"))
    assert figure == legend(browser)["communication"]
    assert "with the waiting that it causes" in words(browser, "#findings")


def test_uneven_steps_are_not_called_imbalance_beside_a_perfect_load_balance(show, browser):
    builder = simspt.GraphBuilder(2)
    for step in range(10):
        for rank in (0, 1):
            builder.compute(rank, "4ms" if rank == step % 2 else "2ms", name="work")
        builder.collective("allreduce")
    show(builder.build(), **FREE)
    assert "load balance 100.0%" in words(browser, "#lost")
    assert legend(browser) == {"computation": "75.0%", "waiting for uneven work": "25.0%"}
    assert "load imbalance" not in words(browser, "main").lower()
    assert "moves from step to step" in words(browser, "#lost > p")


def test_the_answer_leads_with_its_reasons_and_remedies(show, browser, cli, tmp_path):
    """Rank 0 works for 8 ms and the others for 3 ms. With even shares of solve, they take 5 ms."""
    sampled([{"solve": 8}, *[{"solve": 2, "plot": 1}] * 2]).save(run := tmp_path / "run.sspt")
    show(run, 360, 640, **FREE)
    assert browser.on(".lead", "e.getBoundingClientRect().top") < 320
    (reason,) = browser.on_all("#ranking .why", "e.parentNode.textContent")
    assert re.match(r"plot.*ranks 1 and 2, which wait .*for rank 0", reason)
    assert words(browser, "#remedies .meter") == "37.5%"
    command = shlex.split(text(browser, "#remedies code"))[1:]
    assert cli(*command, "--json").json["predicted_s"] == pytest.approx(0.05)
    assert browser.evaluate("document.documentElement.scrollWidth") == 360


def test_a_site_shows_its_time_in_the_system_and_its_instructions_a_cycle(show, browser):
    run = sampled([{"solve:1": 6, "solve:2": 2}, {"fill": 3, "faults": 1}])
    sites = [replace(s, name=PAGE_FAULTS) if s.name == "faults" else s for s in run.sites]
    names = np.array([site.name for site in sites])[run.samples.site]
    in_system = (run.paths.line[run.samples.path] == 2) | (names == PAGE_FAULTS)
    op = np.unique(run.samples.op[names == "solve"])
    run = replace(
        run,
        sites=tuple(sites),
        samples=replace(run.samples, in_system=in_system),
        counters=Counters(op, instructions=3e6, cycles=2e6),
    )
    show(run, **FREE)
    assert text(browser, "#ranking .usage") == "25% in the system · 1.50 instructions a cycle"
    assert PAGE_FAULTS in browser.on_all("#ranking .name", "e.textContent")
    assert PAGE_FAULTS in browser.on_all("#frames button", "e.textContent")
