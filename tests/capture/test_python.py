"""Real Python programs. A slowdown far beyond the run shows which work follows which.

SIMSPT_TEST_PYTHONS names further interpreters to try, as PATH would.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import simspt
from simspt.engine.options import ReplayOptions
from simspt.engine.replay import Replay

PROGRAM = Path(__file__).with_name("programs") / "python_threads.py"
OTHERS = [path for path in os.environ.get("SIMSPT_TEST_PYTHONS", "").split(":") if path]
SLOWER = 10_000


@pytest.fixture(params=[sys.executable, *OTHERS])
def run(request, recorded):
    return lambda way: recorded(request.param, "-I", PROGRAM, way)


def time_in(graph, *functions):
    names = [site.name for site in graph.sites]
    site_time = Replay.of(graph, ReplayOptions()).bursts.site_time
    return sum(site_time[names.index(name)] for name in functions) / 1e9


def in_sequence(graph, *functions, **options):
    """The share of these functions' time that lies on the longest path."""
    found = simspt.predict(graph, speedup=dict.fromkeys(functions, f"-{SLOWER}00%"), **options)
    assert "free order" in found.method
    return found.predicted_s / SLOWER / time_in(graph, *functions)


def test_functions_are_named_without_simspt(run, recorded):
    for graph in (run("serial"), recorded("/usr/bin/python3", "-I", PROGRAM, "serial")):
        site = next(site for site in graph.sites if site.name == "first")
        assert PROGRAM.read_text().splitlines()[site.line - 1] == "def first():"


def test_python_code_takes_turns_but_sleep_overlaps_it(run):
    graph = run("computing")
    assert in_sequence(graph, "first", "second") == pytest.approx(1, abs=0.02)
    held = np.flatnonzero(graph.ops.under_gil)
    order = held[np.argsort(graph.ops.start[held])]
    assert (graph.ops.end[order - 1][1:] >= graph.ops.start[order][:-1]).all()
    graph = run("sleeping")
    longest = max(time_in(graph, "first"), time_in(graph, "long")) / time_in(graph, "first", "long")
    assert in_sequence(graph, "first", "long") < (longest + 1) / 2


@pytest.mark.parametrize("way", ["Lock", "RLock"])
def test_a_lock_that_nobody_waited_for(run, way):
    graph = run(way)
    assert in_sequence(graph, "short") == pytest.approx(1, abs=0.02)
    assert (
        round(simspt.predict(graph, delay={"in_turn.<locals>.run:lock": "100s"}).predicted_s / 100)
        == 8
    )


def test_signals_that_had_already_come(run):
    assert in_sequence(run("signals"), "short", "afterwards") == pytest.approx(1, abs=0.02)


def test_clean_under_sanitizers(recorded, need, monkeypatch):
    asked = [need("gcc"), "-print-file-name=libasan.so"]
    runtime = subprocess.run(asked, capture_output=True, text=True).stdout.strip()
    flags = "-O0 -fsanitize=address,undefined -fno-sanitize-recover=all"
    monkeypatch.setenv("SIMSPT_CFLAGS", flags)
    shell = ["sh", "-c", f'LD_PRELOAD=$LD_PRELOAD:{runtime} exec "$0" "$@"']
    options = {"ASAN_OPTIONS": "detect_leaks=0:verify_asan_link_order=0"}
    ways = "wait", "daemons", "computing", "signals", "looks"
    graph = recorded(*shell, sys.executable, "-I", PROGRAM, *ways, env=options)
    assert len(graph.pools) == 3


@pytest.mark.parametrize("way", ["map", "result", "wait", "as_completed", "daemons"])
def test_workers_share_the_jobs_that_one_had(run, way):
    graph = run(way)
    assert len(graph.pools) == 1
    assert 0.49 < in_sequence(graph, "short") < 0.8
    assert 0.24 < in_sequence(graph, "short", set={"threads": 4}) < 0.49
    assert in_sequence(graph, "short", set={"threads": 1}) == pytest.approx(1, abs=0.02)
    if way != "map":
        alone = in_sequence(graph, "short") * time_in(graph, "short")
        both = in_sequence(graph, "short", "afterwards") * time_in(graph, "short", "afterwards")
        assert both - alone == pytest.approx(time_in(graph, "afterwards"), rel=0.05)


@pytest.mark.parametrize("way", ["polling", "ThreadPool"])
def test_idle_threads_do_not_hide_a_gain(run, way):
    graph = run(way)
    found = simspt.predict(graph, speedup={"long": "100%", "short": "100%"})
    assert len(graph.pools) == 1
    assert found.baseline_s - found.predicted_s > 0.5 * time_in(graph, "long")


@pytest.mark.parametrize("room", [1, 2])
def test_jobs_pass_a_semaphore_as_they_come(run, room):
    graph = run(f"room for {room}")
    assert in_sequence(graph, "short", set={"threads": 1}) == pytest.approx(1, abs=0.02)
    assert 0.98 / room < in_sequence(graph, "short", set={"threads": 8}) < 1.25 / room
    recorded = simspt.predict(graph, speedup={"short": f"-{SLOWER}00%"}, order="recorded")
    assert recorded.predicted_s / SLOWER > 0.98 / room * time_in(graph, "short")


@pytest.mark.parametrize(("way", "share"), [("needing", 1), ("relay", 0.75)])
def test_a_pool_that_stalls_leaves_the_others_free(run, way, share):
    """Each of two pools has two long jobs. Those that wait through another thread stay apart."""
    graph = run(way)
    assert in_sequence(graph, "long", set={"threads": 1}) == pytest.approx(share, abs=0.03)
    assert any("stalled" in text for text in simspt.predict(graph, set={"threads": 1}).warnings)


def test_work_at_a_queue_of_its_own_stays(run):
    assert in_sequence(run("own_queues"), "short") == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("python", [sys.executable, *OTHERS])
def test_tracebacks_and_signatures_are_unchanged(python, tmp_path, capfd):
    command = [python, "-I", str(PROGRAM), "looks"]
    plain = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    simspt.record(command, tmp_path / "run.sspt")
    assert "as it should" in plain
    assert capfd.readouterr().out == plain
