"""Python's global lock against times worked out by hand, in milliseconds."""

from dataclasses import replace

import numpy as np
import pytest

import simspt
from simspt import GraphBuilder


def with_gil(builder, *names):
    graph = builder.build()
    named = [row for row, site in enumerate(graph.sites) if site.name in names]
    region = np.append(graph.contexts.site, -1)[graph.ops.context]
    ops = replace(graph.ops, under_gil=np.isin(region, named), start=np.nan, end=np.nan)
    return replace(graph, ops=ops)


@pytest.mark.parametrize("engine", ["auto", "simpy"])
@pytest.mark.parametrize(("computing", "expected"), [(100, 100 + 10 * 5.4), (20, 20 + 18 * 5.4)])
def test_a_nap_ends_in_a_whole_turn_of_waiting(engine, computing, expected):
    """A nap of 5.4 and a wait of 4.6 make a round of 10, for as long as the other computes."""
    builder = GraphBuilder(1)
    napper = builder.thread(0)
    with builder.region(0, "computing"):
        for _ in range(computing):
            builder.compute(0, "1ms")
    for _ in range(20):
        builder.compute(napper, "5.4ms", "nap")
        builder.compute(napper, "1ns", "awake")
    found = simspt.predict(with_gil(builder, "computing", "awake"), engine=engine)
    assert 1e3 * found.baseline_s == pytest.approx(expected, abs=0.1)
