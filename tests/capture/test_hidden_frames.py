"""Tail calls, Python's loops, and code whose time is charged to a caller in another file."""

import shutil
import subprocess
import sys

import pytest

import simspt
from simspt.lab.verify import planning, real_runs

SCRIPT = """import zlib
def work(n):
    total = 0
    for i in range(n):
        total += i
for step in range(10):
    def pack():
        zlib.compress(bytes(range(256)) * 8000, 9)
    work(100_000)
    while step:
        step = 0
        work(200_000)
    else:
        work(20_000)
for step in range(10):
    pack()
"""


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def program(compiled, tmp_path_factory):
    built = compiled("tail_calls.c", "-O2", "-DLIBRARY", "-shared", "-fPIC", compiler="gcc")
    library = shutil.copy(built, tmp_path_factory.mktemp("library") / "libtail.so")
    return compiled("tail_calls.c", "-O2", str(library), "-lm", compiler="gcc")


def times(kind):
    return simspt.sites("run.sspt", kind=kind).sites.set_index("name").time_s


def injected(monkeypatch, command, site, whole):
    """The share of the samples in `whole` that `verify` slows for `site`."""
    reports, plans, read, make = [], [], real_runs._read_report, planning.make_plan
    with monkeypatch.context() as patch:
        patch.setattr(real_runs, "_read_report", lambda *a: reports.append(read(*a)) or reports[-1])
        patch.setattr(
            planning, "make_plan", lambda *a, **k: plans.append(make(*a, **k)) or plans[0]
        )
        speedup = dict.fromkeys([site, whole], "-1%")
        simspt.verify("run.sspt", command=command, speedup=speedup, together=True, max_runs=2)
    *parts, last = (sum(r.visits[at] for r in reports) for at in plans[0].treatments[1].points)
    return sum(parts) / last


def test_a_function_that_ends_in_a_jump_keeps_its_subtree(program, monkeypatch):
    simspt.record([program], "run.sspt")
    under = times("under") / times("under")["under:main"]
    expected = {"wrapper": 0.4, "outer": 0.2, "inner": 0.2, "dispatch": 0.2, "exported": 0.2}
    assert {name: under[f"under:{name}"] for name in expected} == pytest.approx(expected, abs=0.07)
    seen = injected(monkeypatch, [program], "under:wrapper/kernel*", "under:main")
    assert seen == pytest.approx(0.4, abs=0.1)


def test_a_module_has_the_code_that_ran_in_it(program, monkeypatch):
    simspt.record([program, "waves"], "run.sspt")
    modules, whole = times("module"), times("function")["waves"]
    assert modules["module:libm.so.6"] > 0.6 * whole > modules.get(f"module:{program.name}", 0)
    seen = injected(monkeypatch, [program, "waves"], "module:libm.so.6", "under:main")
    assert seen == pytest.approx(modules["module:libm.so.6"] / whole, abs=0.2)


def test_python_has_loops_and_its_extensions_are_modules(tmp_path, monkeypatch):
    (tmp_path / "job.py").write_text(SCRIPT)
    command = [sys.executable, "-I", "job.py"]
    simspt.record(command, "run.sspt", stdout=subprocess.DEVNULL)
    loops, under = times("loop"), times("under")
    for line, function in ((4, "work"), (6, "work"), (15, "pack")):
        assert loops[f"loop:job.py:{line}"] == pytest.approx(under[f"under:{function}"], rel=0.1)
    assert loops["loop:job.py:10"] / loops["loop:job.py:6"] == pytest.approx(0.6, abs=0.15)
    assert times("module")["module:job.py"] < under["under:work"] + 0.2 * under["under:pack"]
    seen = injected(monkeypatch, command, "loop:job.py:10", "under:work")
    assert seen == pytest.approx(0.6, abs=0.15)
