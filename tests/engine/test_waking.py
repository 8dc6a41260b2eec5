import numpy as np
import pytest

import simspt
from simspt.graph.draft import assemble
from simspt.graph.sites import SiteTable
from simspt.graph.tables import EdgeKind, Edges, OpKind, Ops, Threads


@pytest.fixture
def woken():
    """Thread 0 waits from 1 ms. Thread 1 posts at 5 ms, which wakes it at 7 ms; it ends at 9 ms."""
    sites = SiteTable()
    start, end = np.array([[1, 9, 5], [7, 9, 5]]) * 1e6
    ops = Ops(
        thread=[0, 0, 1],
        kind=[OpKind.SYNC, OpKind.COMPUTE, OpKind.SYNC],
        site=[sites.call("sem_wait"), -1, sites.call("sem_post")],
        work=np.array([1, 2, 5]) * 1e6,
        start=start,
        end=end,
    )
    edges = Edges([2], [0], EdgeKind.WAKES)
    return assemble(Threads([0, 0]), ops, sites=sites.freeze(), edges=edges)


@pytest.mark.parametrize(
    ("delay", "expected_ms"),
    [({"sem_wait": "1ms"}, 9), ({"sem_post": "3ms"}, 12), ({"sem_wait": "19ms"}, 22)],
)
def test_only_a_call_that_waits_pays_for_waking(woken, delay, expected_ms):
    prediction = simspt.predict(woken, delay=delay)
    assert (prediction.baseline_s, prediction.predicted_s) == pytest.approx(
        (9e-3, expected_ms / 1e3)
    )
