"""Threads that sleep all the time, where each switch pays for the sampling timer."""

import subprocess

import numpy as np
import pytest

import simspt


def test_frequent_switches_keep_the_shares_and_leave_the_probe_out(programs, need, tmp_path):
    program, run = tmp_path / "relay", tmp_path / "run.sspt"
    build = [need("gcc"), "-O1", "-g", "-pthread", programs / "relay.c", "-o", program]
    subprocess.run(build, check=True)
    # A process that starts late soon gives up a dear timer.
    simspt.record(["sh", "-c", f"sleep 0.25; {program}"], run)
    graph = simspt.load(run)
    samples, times = graph.samples, graph.cpu_times
    name = np.array([site.name for site in graph.sites])[samples.site]
    most, rest = (samples.count[name == each].sum() for each in ("most", "rest"))
    assert most / (most + rest) == pytest.approx(0.75, abs=0.2)

    is_turn = np.array([site.call == "sem_post" for site in graph.sites])[graph.ops.site]
    running = np.median(graph.ops.work[is_turn]) * 10_000
    assert (most + rest) * graph.notes.sample_period_ns == pytest.approx(running, rel=0.4)
    slept = times.take(times.in_call & (times.blocked > 0))
    assert len(slept) > 1000
    assert 0 < np.median(slept.sampling) < np.median(slept.blocked) / 2
