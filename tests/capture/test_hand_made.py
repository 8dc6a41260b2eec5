"""Locks on files, spin locks, flags and OpenMP's dependences, against closed forms."""

import platform
import subprocess

import numpy as np
import pytest

import simspt
from simspt.capture.elf import build_id
from simspt.capture.machine_code import MachineCode
from simspt.capture.spin_locks.sections import LockingCode

x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="It reads machine code.")


@pytest.fixture(scope="module")
def program(compiled):
    return lambda compiler="gcc": compiled("hand_made.c", "-O2", "-fopenmp", compiler=compiler)


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def gains(graph):
    """The shares of the run that go without `inside`, and without `outside`."""
    results = (
        simspt.predict(graph, set={"cores": 4}, speedup=speedup).predicted_s
        for speedup in ({}, {"inside": "100%"}, {"outside": "100%"})
    )
    before, *after = results
    return [1 - each / before for each in after]


def about(*shares):
    return pytest.approx(shares, abs=0.12)


# Ten turns of 3 under one lock and 1 outside take 61, or 40 without the lock.
LOCKED, FREE = about(51 / 61, 1 / 61), about(3 / 4, 1 / 4)


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ("file_closed", LOCKED),
        ("file_overlaps", LOCKED),
        ("file_read", FREE),
        ("file_apart", FREE),
        ("file_inherited", FREE),
        ("mutex_turns", LOCKED),
        ("mutex_sum", FREE),
    ],
)
def test_only_work_under_a_lock_is_serial(recorded, program, how, expected):
    assert gains(recorded(program(), how, "10", "3000", "1000")) == expected


def test_a_shell_holds_the_lock_that_its_child_took(recorded, program, need):
    work = f"{program()} alone 1"
    job = f"{work} 0 20000; {{ {need('flock')} 9; {work} 40000 0; }} 9>lock; {work} 0 20000"
    graph = recorded("sh", "-c", f"({job}) & ({job}) & wait")
    assert (len(graph.holds), gains(graph)) == (2, about(2 / 3, 1 / 3))


@x86
@pytest.mark.parametrize(
    ("how", "turns"), [("spin_turns", 10), ("spin_yield", 1000), ("spin_called", 1000)]
)
def test_a_spin_lock_takes_back_the_gain_outside_it(recorded, program, how, turns):
    graph = recorded(program(), how, str(turns), str(75_000 / turns), str(25_000 / turns))
    assert gains(graph) == LOCKED


@x86
def test_jobs_that_are_drawn_under_a_spin_lock_move(recorded, program):
    assert gains(recorded(program(), "spin_queue", "50", "0", "2000")) == about(1 / 2, 0)


@x86
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_the_code_under_a_spin_lock_is_found(program, need, compiler):
    path = str(program(compiler))
    listing = subprocess.check_output([need("nm"), "-P", "--defined-only", path], text=True)
    address = {line.split()[0]: int(line.split()[2], 16) for line in listing.splitlines()}
    code = MachineCode(path, build_id(path))

    def called_under_lock(name):
        function = int(code.functions.containing(np.array([address[name]]))[0])
        sections = LockingCode(code).sections_in(function)
        targets = {each.target for section in sections for each in section.holding.values()}
        return {work for work in ("inside", "outside") if address[work] in targets}

    locks = [f"spin_{how}" for how in ("swap", "yield", "compare", "ticket", "called", "turns")]
    assert [*map(called_under_lock, locks)] == [{"inside"}] * len(locks)
    assert [*map(called_under_lock, ("atomic_sum", "atomic_barrier"))] == [set(), set()]


@x86
@pytest.mark.parametrize(
    ("how", "gain"), [("mutex_flag", 1 / 3), ("atomic_flag_set", 1 / 3), ("no_flag", 7 / 12)]
)
def test_a_flag_that_was_ready_is_still_needed(recorded, program, how, gain):
    assert gains(recorded(program(), how, "1", "25000", "50000")) == about(0, gain)


@pytest.mark.parametrize(
    ("compiler", "arguments", "expected"),
    [
        ("gcc", "wavefront 30000 2 1", about(1 / 2, 0)),
        ("clang", "chain 10 3000 1000", LOCKED),
        ("gcc", "detach 1 40000 20000", about(1 / 4, 0)),
        ("clang", "detach 1 40000 20000", about(1 / 4, 0)),
    ],
)
def test_openmp_waits_for_iterations_and_events(recorded, program, compiler, arguments, expected):
    assert gains(recorded(program(compiler), *arguments.split())) == expected
