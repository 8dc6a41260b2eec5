"""Blocking that no waker explains goes into the bounds. Each gain is worked out by hand."""

from dataclasses import replace

import pytest

import simspt
from simspt.graph.sites import SYSTEM
from simspt.graph.tables import EdgeKind, OpKind, Threads
from tests.engine.timed import Recording


@pytest.mark.parametrize(
    ("how", "gains_ms"),
    [
        ("no waker", (0, 0, 20)),
        ("early waker", (0, 0, 20)),
        ("in work", (0, 0, 20)),
        ("true waker", (20, 20, 20)),
        ("computing", (0, 0, 0)),
    ],
)
def test_a_blocked_thread_may_have_waited_for_another(how, gains_ms):
    run = Recording()
    early = run.call(1, "close", kind=OpKind.SYNC, setup=100)
    late = run.call(1, "write", kind=OpKind.SYNC, work=40_000)
    work = {"in work": {SYSTEM: 40_100}, "computing": {"other": 40_100}}.get(how, {})
    poll = run.call(0, "epoll_wait", run.now[1], kind=OpKind.SYNC, **work)
    if waker := {"early waker": early, "true waker": late}.get(how):
        run.add("edges", source=waker, target=poll, kind=EdgeKind.WAKES)
    graph = replace(run.graph(), threads=Threads([0, 0]))
    result = simspt.predict(graph, speedup={"work": "50%"})
    times = result.predicted_s, *result.bounds_s[::-1]
    assert [(result.baseline_s - t) * 1e3 for t in times] == pytest.approx(gains_ms, abs=0.1)
