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


def predicted_us(builder, **settings):
    machine = Machine(latency="10us", bandwidth="1GB/s", **settings)
    return simspt.predict(builder.build(), machine=machine).predicted_s * 1e6


def test_copying_adds_nothing_to_one_way_but_holds_up_an_exchange():
    copying = {"copy_startup": "5us", "copy_bandwidth": "2GB/s"}
    one_way, exchange, alltoall = (simspt.GraphBuilder(2) for _ in range(3))
    one_way.send(0, 1, 20_000)
    one_way.recv(1, 0)
    for rank in range(2):
        sent = exchange.isend(rank, 1 - rank, 20_000)
        exchange.compute(rank, "100us")
        exchange.wait(rank, sent, exchange.irecv(rank, 1 - rank))
    alltoall.collective("alltoall", size=20_000)
    assert predicted_us(one_way, **copying) == pytest.approx(30)
    assert predicted_us(exchange, **copying) == pytest.approx(15 + 100 + 15)
    assert predicted_us(alltoall, copy_bandwidth="500MB/s") == pytest.approx(2 * 40)


@pytest.mark.parametrize(
    ("opening", "expected"), [("send", 1010), ("bcast", 1010), ("barrier", 30)]
)
def test_a_rank_that_listens_first_waits_once_for_its_connection(opening, expected):
    builder = simspt.GraphBuilder(2)
    if opening == "send":
        builder.send(0, 1)
        builder.recv(1, 0)
    else:
        builder.collective(opening)
    builder.send(1, 0)
    builder.recv(0, 1)
    if opening == "barrier":
        builder.collective(opening)
    assert predicted_us(builder, connection="1ms") == pytest.approx(expected)


def test_a_recorded_connection_goes_on_a_machine_that_needs_none():
    start, end = np.array([0, 0, 0, 0.0]), np.array([0, 9e6, 0, 9e6 + 1e3])
    kind, send, receive = np.tile([OpKind.INIT, OpKind.MPI], 2), np.array([1]), np.array([3])
    graph = assemble(
        Threads(np.arange(2)),
        Ops(np.array([0, 0, 1, 1]), kind, start=start, end=end),
        sites=(),
        sends=Sends(send, send, 1, 0),
        receives=Receives(receive, receive, 0),
    )
    slow_start = FAST.changed(connection_ns=9e6)
    result = simspt.predict(graph, machine=FAST, source_machine=slow_start)
    assert (result.baseline_s, result.predicted_s) == pytest.approx((9.001e-3, 1e-6), abs=2e-6)


def test_a_large_broadcast_still_waits_for_its_root():
    builder = simspt.GraphBuilder(2)
    builder.compute(0, "1ms")
    builder.collective("bcast", size=100_000)
    builder.compute(1, "1ms")
    assert predicted_us(builder) == pytest.approx(1000 + 110 + 1000)


@pytest.mark.parametrize(("longer", "on_a_fast_link"), [(100, 1000), (600, 1300)])
def test_packets_that_interrupted_computation_go_with_the_slow_link(longer, on_a_fast_link):
    """Every second burst of 1,000 us follows a send. No interrupts would take 600 us of it."""
    slow = Machine(latency="1us", bandwidth="50MB/s")
    entry = np.cumsum(np.tile([1000e3, 1000e3 + longer * 1e3], 20))
    arrival, posts, takes = entry[::2] + 1001e3, np.arange(1, 41, 2), np.arange(41, 61)
    start = np.concatenate([[0], entry, [0], arrival[:-1]])
    graph = assemble(
        Threads(np.arange(2)),
        Ops(
            np.repeat([0, 1], [41, 20]),
            np.array(OpKind.MPI),
            start=start,
            end=np.concatenate([[0], entry, arrival]),
        ),
        sites=(),
        sends=Sends(posts, posts, 1, 50_000),
        receives=Receives(takes, takes, 0),
    )
    result = simspt.predict(graph, set={"bandwidth": "x1e6"}, source_machine=slow)
    assert result.baseline_s == pytest.approx(graph.span_ns / 1e9)
    assert result.predicted_s == pytest.approx(40 * on_a_fast_link * 1e-6, rel=1e-3)


def test_with_no_quiet_burst_to_compare_interrupts_go_into_the_bounds():
    """Each of 20 bursts of 900 us runs while the message before it is still leaving."""
    slow = Machine(latency="1us", bandwidth="50MB/s", eager_limit="1MB")
    entry, posts, takes = 900e3 * np.arange(1, 21), np.arange(1, 21), np.arange(21, 41)
    arrival = entry + 901e3
    graph = assemble(
        Threads(np.arange(2)),
        Ops(
            np.repeat([0, 1], [21, 20]),
            np.array(OpKind.MPI),
            start=np.concatenate([[0], entry, [0], arrival[:-1]]),
            end=np.concatenate([[0], entry, arrival]),
        ),
        sites=(),
        sends=Sends(posts, posts, 1, 45_000),
        receives=Receives(takes, takes, 0),
    )
    result = simspt.predict(graph, set={"bandwidth": "x1e6"}, source_machine=slow)
    assert result.predicted_s == pytest.approx(20 * 900e-6, rel=1e-3)
    assert result.bounds_s[0] == pytest.approx(900e-6 + 19 * 600e-6, rel=1e-3)
