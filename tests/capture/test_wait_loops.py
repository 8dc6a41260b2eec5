"""Loops that poll. Halving `produce` saves 100 ms where a loop awaits it."""

import os
import platform
import sys

import pytest

import simspt
from simspt.capture.records import PythonPlace
from simspt.capture.wait_loops.python_source import PythonSources
from simspt.capture.wait_loops.repeats import LoopExit

PYTHONS = [sys.executable, *filter(None, os.environ.get("SIMSPT_TEST_PYTHONS", "").split(":"))]
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86-64 code")


def gains_ms(graph):
    """The likely gain, the least and the most."""
    found = simspt.predict(graph, speedup={"produce": "50%"}, set={"cores": 8})
    base = simspt.predict(graph, set={"cores": 8}).predicted_s
    return [1e3 * (base - time) for time in (found.predicted_s, *reversed(found.bounds_s))]


def about(ms):
    return pytest.approx(ms, abs=12)


@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize(
    "way",
    [
        "flag",
        "locked",
        "get_until_flag",
        "is_set",
        "join",
        "future",
        "stepping",
    ],
)
def test_a_python_loop_waits_for_what_it_polls(recorded, programs, python, way):
    graph = recorded(python, "-IS", programs / "wait_loops.py", way)
    assert gains_ms(graph)[0] == about(100)


@pytest.mark.parametrize("way", ["counted", "in_passing"])
def test_a_python_loop_that_ends_by_itself_gains_nothing(recorded, programs, way):
    graph = recorded(sys.executable, "-IS", programs / "wait_loops.py", way)
    assert gains_ms(graph) == [about(0)] * 3


@on_x86
@pytest.mark.parametrize(
    ("way", "level", "is_sure"),
    [
        ("computing", "-O2", False),
        ("asking", "-O2", False),
        ("working", "-O2", False),
        ("reading_a_clock", "-O0", False),
        ("locked", "-O2", True),
        ("condition", "-O0", True),
        ("semaphore", "-O2", True),
    ],
)
def test_a_c_loop_waits_for_its_flag(recorded, compiled, way, level, is_sure):
    graph = recorded(compiled("wait_loops.c", level, "-pthread", compiler="gcc"), way)
    likely, least, _ = gains_ms(graph)
    assert (likely, least > 50) == (about(100), is_sure)


@on_x86
def test_a_rank_that_naps_until_a_file_is_there_waits_for_its_maker(
    recorded, compiled, mpirun, tmp_path
):
    graph = recorded(*mpirun(2), compiled("habits.c"), "file", tmp_path / "ready")
    assert gains_ms(graph)[0] == about(100)


@on_x86
@pytest.mark.parametrize("way", ["counted", "timed", "converging"])
def test_a_c_loop_that_ends_by_itself_gains_nothing(recorded, compiled, way):
    graph = recorded(compiled("wait_loops.c", "-O2", "-pthread", compiler="gcc"), way)
    assert gains_ms(graph) == [about(0)] * 3


@pytest.mark.parametrize(
    ("loop", "expected"),
    [
        ("while not self.done: sleep(1)", LoopExit.WATCHES),
        ("while not done and time.time() < limit: print(n); sleep(1)", LoopExit.WATCHES),
        ("while any(t.is_alive() for t in threads): sleep(1)", LoopExit.WATCHES),
        ("while True:\n  n = len(results)\n  if n == 4: break\n  sleep(1)", LoopExit.WATCHES),
        ("while not done: step(); sleep(1)", LoopExit.ASKS),
        ("while not done: sleep(jobs.get())", LoopExit.ASKS),
        ("while has_more(): sleep(1)", LoopExit.ASKS),
        ("for _ in range(9):\n  if done: break\n  sleep(1)", LoopExit.ASKS),
        ("while jobs: jobs = [j for j in jobs if not j.done()]; sleep(1)", LoopExit.ASKS),
        ("for _ in range(9): sleep(1)", LoopExit.OWN),
        ("while n < 9: n += 1; sleep(1)", LoopExit.OWN),
        ("while self.items: sleep(self.items.pop())", LoopExit.OWN),
        ("while time.monotonic() < limit: sleep(1)", LoopExit.OWN),
        ("while True: sleep(1)", LoopExit.OWN),
        ("sleep(1)", LoopExit.UNKNOWN),
        ("while (: sleep(1)", LoopExit.UNKNOWN),
    ],
)
def test_what_ends_a_python_loop(tmp_path, loop, expected):
    (path := tmp_path / "program.py").write_text(f"def run():\n {loop}\n")
    for line in (1, 2 + loop.count("\n")):  # That of its function, or of the sleep.
        assert PythonSources().exit_of(PythonPlace(line, "run", str(path)), naps=True) is expected
