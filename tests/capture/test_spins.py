"""Spins on shared memory are waits, and loops that only look like them are not."""

import platform
from types import SimpleNamespace

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

import simspt
from simspt.capture.disassembly import idle_loops
from simspt.capture.elf import build_id
from simspt.capture.machine_code import MachineCode
from simspt.capture.postponing import postponed
from simspt.capture.records import SAMPLE
from simspt.capture.sightings import find_spins
from simspt.capture.trace import Calls, Trace
from simspt.graph.tables import EdgeKind, OpKind

PERIOD = 300_000
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="It reads x86 registers.")


def sampled_steps(before, spin, after):
    """One thread's bursts, and by sample whether it fell in the spin of its burst."""
    work, rng = before + spin + after, np.random.default_rng(1)
    end, periods = np.cumsum(work), int(work.sum() // PERIOD)
    time = (np.arange(periods) + rng.random(periods)) * PERIOD
    op = np.searchsorted(end, time)
    at, samples = time - (end - work)[op], np.zeros(periods, SAMPLE)
    samples["weight"] = PERIOD
    ones = np.ones(len(work), int)
    calls = Calls(*[ones] * 7, work=work, start=end, end=end)
    processes = [SimpleNamespace(sample_period_ns=PERIOD)]
    trace = Trace(processes, ones[:2], [], calls, op[:0], op[:0], samples, op, at, 0, ones[:2] * 0)
    return trace, ((at > before) & (at < before + spin[op])).astype(int)


@pytest.mark.parametrize("step", [40_000, 400_000, 4_000_000])
def test_spins_are_timed_whether_or_not_a_sample_fell_in_them(step):
    spin = np.random.default_rng(0).uniform(0.3, 0.7, 400_000_000 // step) * step
    spins = find_spins(*sampled_steps(0.2 * step, spin, 0.3 * step))
    assert spins.op.tolist() == list(range(len(spin)))
    assert spins.begin == pytest.approx(0.2 * step, abs=0.02 * step)
    end = (spins.earliest_end + spins.latest_end) / 2
    assert end == pytest.approx(0.2 * step + spin, abs=0.02 * step)


def test_a_rare_spin_is_not_lent_to_other_bursts():
    spin = np.zeros(5000)
    spin[7] = 5e6
    after = np.random.default_rng(0).uniform(20_000, 200_000, len(spin))
    assert find_spins(*sampled_steps(30_000, spin, after)).op.tolist() == [7]


def test_threads_that_take_quick_turns_never_all_spin_and_keep_their_shares():
    periods, shares = 2000, (0.3, 0.7)
    ones, end = np.ones(2, int), np.full(2, float(periods * PERIOD))
    calls = Calls(np.arange(2), *[ones] * 6, work=end, start=end, end=end)
    none, records = np.zeros(0, int), np.zeros(0, SAMPLE)
    trace = Trace([], ones, [], calls, records, none, records, none, none, 0, none)
    op, slot = np.nonzero(np.random.default_rng(0).random((2, periods)) < np.c_[list(shares)])
    op, start, end = postponed(trace, ones, op, slot * PERIOD, (slot + 1) * PERIOD).T
    order = np.argsort(start)
    assert (start[order][1:] >= end[order][:-1]).all()
    spun = np.bincount(op.astype(int), end - start) / (periods * PERIOD)
    assert spun == pytest.approx(shares, abs=0.03)


@on_x86
@pytest.mark.parametrize(
    ("how", "steps", "level"),
    [
        ("bare", 5, "-O2"),
        ("count", 100, "-O0"),
        ("backoff", 300, "-O2"),
        ("both", 5, "-O2"),
        ("sleep", 5, "-O2"),
    ],
)
def test_threads_that_take_turns_gain_all_that_either_saves(
    recorded, compiled, sampled_seconds, how, steps, level
):
    program = compiled("thread_spins.c", level, "-pthread", compiler="gcc")
    run = recorded(program, how, "relay", steps, 15_000_000 // steps, 1)
    seconds = sampled_seconds(run)
    both = simspt.predict(run, speedup={"produce": "50%", "consume": "50%"})
    # That is 0.75 of `produce`. With the spins as work, it would be the smaller saving, or 0.25.
    assert 0.45 < -both.effect_s / seconds["produce"] < 1.1
    assert seconds["await"] < 0.1 * seconds["produce"]


@on_x86
def test_work_until_told_to_stop_is_no_spin(recorded, compiled):
    program = compiled("thread_spins.c", "-O2", "-pthread", compiler="gcc")
    run = recorded(program, "bare", "alike", 1, 20_000_000, 1)
    assert not any(site.call == "spin" for site in run.sites)


@on_x86
@pytest.mark.parametrize(
    ("how", "shape", "level", "env"),
    [
        ("bare", "inlined", "-O2", {}),
        ("pause", "middle", "-O0", {}),
        ("bare", "middle", "-O2", {"SIMSPT_NO_PERF": "1"}),
        ("yield", "middle", "-O2", {}),
        ("sync", "middle", "-O2", {}),
    ],
)
def test_a_spin_waits_for_the_other_rank(recorded, compiled, mpirun, how, shape, level, env):
    turns = 1_500_000 if level == "-O0" else 4_000_000
    run = recorded(*mpirun(2), compiled("spins.c", level), how, shape, 6, turns, 1, env=env)
    ops, edges = run.ops, run.edges
    assert {run.sites[site].call for site in ops.site[edges.target]} == {"spin"}
    assert (edges.kind == EdgeKind.WAKES).all()
    assert (ops.kind[edges.target] == OpKind.SYNC).all()
    assert (run.op_rank[edges.source] == 0).all()
    assert (run.op_rank[edges.target] == 1).all()
    assert (ops.start[edges.source] <= ops.end[edges.target]).all()
    # The producer's speed reaches the rank that spins, whose work is then all that is left.
    free = simspt.Scenario(speedup={"produce": "100%", "tidy": "100%"})
    waited = (ops.end - ops.start)[edges.target].sum() / 1e9
    assert simspt.predict(run, free).predicted_s < simspt.predict(run).baseline_s - waited / 100


@pytest.mark.parametrize("level", ["-O0", "-O2"])
def test_loops_that_count_or_read_a_clock_are_work(recorded, compiled, mpirun, level):
    run = recorded(*mpirun(2), compiled("spins.c", level), "bare", "alike", 1, 1, 1)
    assert not len(run.edges)
    assert not any(site.call == "spin" for site in run.sites)


@pytest.mark.parametrize(("turns", "chunks", "polls"), [(500, 100_000, 1), (5000, 10_000, 26)])
def test_short_chunks_between_polls_stay_work(recorded, compiled, mpirun, turns, chunks, polls):
    run = recorded(*mpirun(2), compiled("chunks.c", "-O2"), 50_000, turns, chunks, polls)
    loop = run.ops.visits > 1
    is_chunk = np.array([site.name == "chunk" for site in run.sites])[run.samples.site]
    # Each turn is a multiplication and an addition that needs it, and no processor is faster.
    least_ns = turns * chunks * 0.4
    assert run.ops.work[loop].sum() > least_ns
    sampled = run.samples.count[is_chunk & loop[run.samples.op]].sum()
    assert sampled * run.notes.sample_period_ns > least_ns


def test_the_probes_cost_comes_out_of_merged_polls(recorded, compiled, mpirun):
    run = recorded(*mpirun(2), compiled("chunks.c", "-O2"), 500_000, 0, 0, 1)
    ops, loop = run.ops, run.ops.visits > 1
    taken_out = (ops.start - run.work_start - ops.work)[loop].sum()
    assert taken_out > ops.visits[loop].sum() * run.notes.probe_ns


@on_x86
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("level", ["-O0", "-O1", "-O2", "-Os"])
def test_only_a_loop_that_changes_nothing_is_idle_by_its_code(compiled, compiler, level):
    path = compiled("loops.c", level, compiler=compiler)
    with path.open("rb") as file:
        symbols = list(ELFFile(file).get_section_by_name(".symtab").iter_symbols())
    idle, machine_code = set(), MachineCode(str(path), build_id(path))
    for symbol in (each for each in symbols if each["st_info"]["type"] == "STT_FUNC"):
        code = range(symbol["st_value"], symbol["st_value"] + symbol["st_size"])
        starts = machine_code.reachable([code.start], len(code)).keys() & code
        if found := idle_loops(machine_code, starts, delays=False):
            idle.add(symbol.name)
            assert code.start in found, "The way into its loop is no work either."
    assert idle == {each.name for each in symbols if each.name.startswith("waits")}
