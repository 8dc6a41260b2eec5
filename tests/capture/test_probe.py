"""The probe measures what a program does, and changes none of it."""

import os
import subprocess

import numpy as np
import pytest

import simspt
from simspt.graph.tables import OpKind

MS = 1e6


@pytest.fixture
def habit(recorded, compiled, mpirun):
    return lambda ranks, *how, **options: recorded(
        *mpirun(ranks), compiled("habits.c"), *how, **options
    )


def sampled_ms(run):
    time = np.bincount(run.samples.site, run.samples.count) * run.notes.sample_period_ns / MS
    return {run.sites[site].name: time[site] for site in np.flatnonzero(time)}


@pytest.mark.parametrize("env", [{}, {"SIMSPT_NO_PERF": "1"}], ids=["task clock", "CPU timer"])
def test_samples_find_functions_and_interrupt_no_sleep(habit, env):
    time = sampled_ms(habit(1, "profile", env=env))  # It fails if a sleep or poll is cut short.
    assert 2 < time["heavy"] / time["light"] < 5
    assert time["dozing"] >= 99
    assert time["polling"] >= 99


def test_samples_keep_their_places_and_count_once(recorded, compiled, mpirun):
    run = recorded(*mpirun(1), compiled("spins.c", "-O2"), "bare", "middle", 10000, 3000, 1)
    names = np.array([site.name for site in run.sites])[run.samples.site]
    produce, tidy = (run.samples.take(names == name) for name in ("produce", "tidy"))
    assert np.median(produce.count) == 1  # A burst is far shorter than the period.
    assert 2.5 < produce.count.sum() / tidy.count.sum() < 7
    # They are at 0.4 and 0.9, but an interrupt may take longer than the whole burst.
    assert np.median(produce.place) + 0.2 < np.median(tidy.place)


def test_a_spin_is_one_wait(habit):
    run = habit(2, "spin")
    (done,) = run.receives.done
    assert run.ops.visits[done] > 10
    assert run.ops.end[done] - run.ops.start[done] > 50 * MS
    faster = simspt.predict(run, simspt.Scenario(speedup={"*MPI_Send": "50%"}))
    assert faster.baseline_s - faster.predicted_s > 0.02


def test_a_loop_that_sleeps_between_polls_is_one_wait(habit):
    run = habit(2, "poll", "sleeps")
    done = run.receives.done.max()
    assert run.ops.visits[done] > 2
    assert 19 * MS < run.ops.work[done] < run.ops.end[done] - run.ops.start[done]
    faster = simspt.predict(run, simspt.Scenario(speedup={"*MPI_Send": "50%"}))
    assert faster.effect_s < -0.08
    assert not any("polls" in text for text in faster.warnings)


@pytest.mark.parametrize(("how", "is_waiting"), [("computes", True), ("fixed", False)])
def test_work_between_polls_is_waiting_unless_it_goes_on(habit, how, is_waiting):
    faster = simspt.predict(habit(2, "poll", how), simspt.Scenario(speedup={"*MPI_Send": "50%"}))
    assert (faster.effect_s < -0.08) == is_waiting


def test_many_calls_take_bounded_memory_and_polls_merge(habit, capfd):
    run = habit(1, "many")
    assert int(capfd.readouterr().out.split()[1]) < 4096  # KiB; the records alone are 19 MB.
    is_poll = np.array([site.call == "MPI_Iprobe" for site in run.sites] + [False])[run.ops.site]
    polls = run.ops.take(is_poll)
    assert len(polls) < 10
    assert sorted(np.bincount(polls.site, polls.visits))[-3:] == [10, 500_000, 500_000]
    assert polls.work[polls.site == polls.site[-1]].sum() > 19 * MS  # Work between polls stays.
    assert len(run.members) == 200_001


def test_the_probes_own_cost_is_taken_out(habit):
    run = habit(2, "forks")
    gaps = run.ops.start - run.work_start
    assert run.notes.probe_ns > 0
    assert (run.ops.work < gaps)[~run.opens_thread].all()
    assert (len(run.threads), len(run.sends), run.unmatched) == (2, 40, 0)


def test_an_unreceived_message_is_counted(habit):
    assert habit(2, "lose").unmatched == 1


def test_cpu_clock_predicts_a_core_for_each_rank(recorded, compiled, mpirun):
    core = str(min(os.sched_getaffinity(0)))
    crowded = [*mpirun(2), "taskset", "-c", core, compiled("habits.c"), "uneven"]
    run = recorded(*crowded, clock="cpu")
    assert run.ops.work[run.ops.kind == OpKind.INIT].sum() == 0
    assert simspt.predict(run).baseline_s == pytest.approx(0.06, rel=0.1)  # Of 0.08 in all.


def test_cpu_clock_keeps_the_work_of_threads_that_take_turns(recorded, compiled, capfd):
    """Most turns end while a sample is being taken, whose cost must not include the wait."""
    core = str(min(os.sched_getaffinity(0)))
    run = recorded(
        "taskset", "-c", core, compiled("turns.c", "-pthread", compiler="gcc"), clock="cpu"
    )
    assert run.ops.work.sum() / 1e9 == pytest.approx(float(capfd.readouterr().out), rel=0.15)


def test_clean_under_sanitizers(recorded, compiled, mpirun, need, monkeypatch, tmp_path, capfd):
    asked = [need("gcc"), "-print-file-name=libasan.so"]
    runtime = subprocess.run(asked, capture_output=True, text=True).stdout.strip()
    program = compiled("every_call.c")
    monkeypatch.setenv(
        "SIMSPT_CFLAGS", "-O0 -fsanitize=address,undefined -fno-sanitize-recover=all"
    )
    ranks = ["sh", "-c", f'env true; env -i true; LD_PRELOAD={runtime} exec "$0" "$@"', program]
    options = {"ASAN_OPTIONS": "detect_leaks=0:verify_asan_link_order=0"}
    assert recorded(*mpirun(4), *ranks, tmp_path / "written", env=options).unmatched == 0
    assert "Sanitizer" not in capfd.readouterr().err
