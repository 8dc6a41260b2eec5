"""Pools on atomics and work stealing are dealt out again, and fixed partitions are not."""

import platform
import subprocess

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

import simspt
from simspt.capture.elf import build_id
from simspt.capture.fetching import FetchLoops
from simspt.capture.machine_code import MachineCode

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="It reads x86 code.")

ITEMS, TURNS = 100, 600_000


@pytest.fixture(scope="module")
def built(programs, need, tmp_path_factory):
    folder = tmp_path_factory.mktemp("silent")

    def build(compiler, *flags):
        if not (program := folder / "".join([compiler, *flags])).exists():
            source = programs / "silent_pools.cpp"
            subprocess.run([need(compiler), source, *flags, "-pthread", "-o", program], check=True)
        return program

    return build


@pytest.mark.parametrize("build", [("g++", "-O2"), ("g++", "-O0"), ("clang++", "-O1")], ids=str)
def test_only_a_loop_that_an_atomic_update_steers_fetches_jobs(built, build):
    path = built(*build)
    with path.open("rb") as file:
        symbols = ELFFile(file).get_section_by_name(".symtab").iter_symbols()
        start = {symbol.name: symbol["st_value"] for symbol in symbols}
    code = MachineCode(str(path), build_id(path))
    workers = [name for name in start if name.startswith(("pool_", "fixed_")) and "." not in name]
    assert len(workers) == 7
    if "-O0" in build:  # There, what a swap found goes back through a pointer.
        workers.remove("pool_swapping")
    for name in workers:
        calls = code.reachable([start[name]], 500).values()
        verdicts = {FetchLoops(code).hold(c.end) for c in calls if c.target == start["item"]}
        assert any(verdicts) == name.startswith("pool_"), name


@pytest.mark.parametrize("how", ["adding", "locking", "stealing"])
def test_others_take_over_what_a_long_job_leaves(recorded, built, sampled_seconds, how):
    flags = ["-DWITH_TBB", "-ltbb"] * (how == "stealing")
    run = recorded(built("g++", "-O2", *flags), how, ITEMS, TURNS, 60, 1, 1)
    # Both workers end together, so they share what is saved.
    saved = -simspt.predict(run, speedup={"large": "75%"}).effect_s
    assert saved == pytest.approx(0.75 * sampled_seconds(run)["large"] / 2, rel=0.3)


def test_a_long_job_is_not_shared_out(recorded, built, sampled_seconds):
    run = recorded(built("g++", "-O2"), "adding", ITEMS, TURNS, 60, 1, 1)
    time, answer = sampled_seconds(run), simspt.predict(run, speedup={"small": "100%"})
    assert answer.predicted_s > 0.9 * (time["large"] + time["serial"])


def test_the_bounds_allow_that_a_stolen_job_was_many(recorded, built, sampled_seconds):
    run = recorded(built("g++", "-O2", "-DWITH_TBB", "-ltbb"), "stealing", ITEMS, TURNS, 60, 1, 1)
    answer = simspt.predict(run, speedup={"small": "100%"})
    assert answer.predicted_s - answer.bounds_s[0] > 0.3 * sampled_seconds(run)["large"]
    assert any("one job or many" in cause for cause in answer.bounds_from)


@pytest.mark.parametrize("how", ["summing", "counting"])
def test_a_fixed_partition_with_atomics_is_no_pool(recorded, built, how):
    run = recorded(built("g++", "-O2"), how, ITEMS, TURNS, 60, 1, 1)
    assert not len(run.pools)
    answer = simspt.predict(run, speedup={"large": "75%"})
    assert np.ptp(answer.bounds_s) < 0.05 * answer.baseline_s
