"""Three chains of tasks on two threads, as two runtimes would run them. Times in microseconds."""

from dataclasses import replace

import numpy as np
import pytest

import simspt
from simspt.graph.pools import Takes, with_pools
from simspt.graph.tables import EdgeKind, OpKind, PoolKind, Pools, Threads
from tests.engine.timed import Recording

CHAINS, TASKS, LONG = 3, 18, 3


def played(long_us, follows_chains):
    run, takes, ends = Recording(2), [], {}
    ready, running = list(range(CHAINS)), {0: (0.0, None), 1: (0.1, None)}
    while running:
        thread = min(running, key=lambda each: running[each][0])
        _, task = running.pop(thread)
        if task is not None:
            work = {"long": long_us} if task == LONG else {"short": 10_000 + 10 * task}
            ends[task] = run.call(thread, "end", kind=OpKind.SYNC, **work)
            if task + CHAINS < TASKS:
                ready.insert(0 if follows_chains else len(ready), task + CHAINS)
        takes.append(run.call(thread, "next", kind=OpKind.SYNC))
        if ready:
            task = ready.pop(0)
            length = long_us if task == LONG else 10_000 + 10 * task
            running[thread] = run.now[thread] + length, task
            if task >= CHAINS:
                run.add("edges", source=ends[task - CHAINS], target=takes[-1], kind=EdgeKind.WAKES)
    graph, row = run.graph(), np.argsort([op["thread"] for op in run.rows["ops"]], kind="stable")
    graph = replace(graph, threads=Threads([0, 0]))
    pool = Pools(np.array([PoolKind.TASKS]))
    return with_pools(graph, pool, Takes(np.zeros(len(takes), int), np.argsort(row)[takes]))


def test_threads_that_followed_chains_still_do():
    graph = played(50_000, follows_chains=True)
    found = simspt.predict(graph, speedup={"long": "80%"})
    # Each thread finishes a chain of six, and then one runs the third alone.
    assert found.predicted_s == pytest.approx(12 * 0.01, rel=0.02)


def test_threads_that_took_the_oldest_task_follow_no_chains():
    graph = played(12_000, follows_chains=False)
    found = simspt.predict(graph, speedup={"long": "10%"})
    assert found.predicted_s == pytest.approx(TASKS / 2 * 0.01, rel=0.03)
