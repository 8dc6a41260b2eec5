"""Recordings written by hand after what real MPIs do, and moved to another network."""

import numpy as np
import pytest

import simspt
from simspt import Machine
from simspt.graph.draft import assemble
from simspt.graph.tables import OpKind, Ops, Receives, Sends, Threads
from tests.machine.test_estimate import halo

FAST = Machine(latency="1us", bandwidth="4GB/s", eager_limit="4KiB")


def test_data_that_moved_only_in_waitall_overlaps_nothing_on_a_slower_network():
    # Neither call ends before both are in Waitall, and then two messages take turns on the link.
    slow = Machine(latency="1us", bandwidth="40MB/s", links="shared")
    result = simspt.predict(halo(held_until=1.005e6), machine=slow, source_machine=FAST)
    assert result.effect_s == pytest.approx(20 * 2 * (16384 / 40e6 - 16384 / 4e9), rel=0.02)


def test_the_wait_for_a_partners_waitall_is_not_kept_as_cost():
    graph = halo(held_until=1.005e6)
    assert simspt.predict(graph, set={"cpu_speed": 2}).predicted_s == pytest.approx(
        graph.span_ns / 2e9, rel=0.01
    )


def test_a_receive_that_outlasts_the_senders_next_call_does_not_wait_for_it():
    start, end = np.array([0, 60e3, 20e3, 70e3]), np.array([25e3, 80e3, 65e3, 80e3])
    first, second = np.array([0, 1]), np.array([2, 3])
    graph = assemble(
        Threads(np.arange(2)),
        Ops(np.array([0, 0, 1, 1]), np.array(OpKind.MPI), start=start, end=end),
        sites=(),
        sends=Sends(first, first, 1, 8192),
        receives=Receives(second, second, 0),
    )
    assert simspt.predict(graph, source_machine=FAST).baseline_s == pytest.approx(80e-6)
