from dataclasses import replace

import numpy as np
import pytest

from simspt import GraphBuilder
from simspt.graph.tables import MemberSizes, OpKind
from simspt.graph.window import trim
from simspt.support.arrays import NONE
from simspt.support.errors import InputError
from tests.graph.examples import assert_same_graph, every_column, every_table, ping


def test_mpi_runs_from_the_first_return_of_init_to_the_last_entry_of_finalize():
    part = trim(ping(), "mpi")
    assert (part.work_start.min(), part.span_ns) == (100, 40)
    bounds = np.isin(part.ops.kind, (OpKind.INIT, OpKind.FINALIZE))
    assert part.ops.start[bounds].tolist() == part.ops.end[bounds].tolist() == [100, 135, 102, 140]
    assert part.ops.work[bounds].tolist() == [0, 2, 0, 5]
    assert (len(part.members), len(part.sends), part.unmatched) == (0, 3, 0)


def test_a_timed_window_cuts_computation_and_keeps_the_messages_inside():
    part = trim(ping(), "115ns:128ns")
    assert part.span_ns == 13
    assert part.ops.work.tolist() == [6, 6, 0, 1]
    assert part.ops.kind[1] == OpKind.COMPUTE
    assert (part.sends.post.tolist(), part.receives.done.tolist()) == ([0], [2])
    # The last receive waits for a send beyond the window, and must not hold the end in place.
    assert part.ops.end[3] == part.ops.start[3] == 125


def test_a_window_that_ends_inside_calls_keeps_its_length():
    assert trim(ping(), ":50ns").span_ns == 50


def test_a_call_that_the_end_cuts_awaits_nothing():
    part = trim(ping(), "105ns:112ns")
    assert (part.receives.done.tolist(), part.sends.done.tolist()) == ([NONE], [0])


@pytest.mark.parametrize(("make", "length"), [(ping, 600), (every_table, 13_000)])
def test_two_halves_of_a_run_share_its_computation(make, length):
    graph = make()
    for middle in np.random.default_rng(1).uniform(0, length, 40):
        halves = trim(graph, f"0:{middle}ns"), trim(graph, f"{middle}ns:")
        assert sum(half.ops.work.sum() for half in halves) == pytest.approx(graph.ops.work.sum())
        assert [half.unmatched for half in halves] == [0, 0]


@pytest.mark.parametrize(
    "window",
    [
        "0:00:00.000002:0:00:00.000009",
        "0:00:00.000002..9us",
        "1us 1000ns:PT0.000009S",
        "2us:0:00:00.000009",
    ],
)
def test_the_ends_of_a_window_may_hold_colons(window):
    expected = trim(every_table(), "2us:9us").ops.end
    assert trim(every_table(), window).ops.end == pytest.approx(expected)


def test_a_window_around_the_whole_run_keeps_every_column():
    graph = every_column().recordings[0]
    assert_same_graph(replace(trim(graph, "0:1s"), notes=graph.notes), graph)


def test_two_halves_of_a_run_share_its_cpu_times_and_counts():
    graph = every_column()
    for middle in np.random.default_rng(2).uniform(0, 13_000, 40):
        halves = trim(graph, f"0:{middle}ns"), trim(graph, f"{middle}ns:")
        assert sum(half.cpu_times.runnable.sum() for half in halves) == pytest.approx(800)
        for half in halves:
            calls = half.cpu_times.take(half.cpu_times.in_call)
            length = (half.ops.end - half.ops.start)[calls.op]
            assert calls.running + calls.blocked == pytest.approx(length)
        assert sum(half.counters.cycles.sum() for half in halves) == pytest.approx(2900)


def test_a_window_keeps_the_jobs_stretches_and_accesses_that_it_touches():
    late = trim(every_column(), "3.5us:")
    (job,) = np.flatnonzero(late.ops.job != NONE)
    assert (late.ops.job[job], late.ops.thread[job], len(late.jobs)) == (0, 2, 1)
    assert late.stretches.weight[late.ops.stretch[late.ops.stretch != NONE]].tolist() == [3]
    assert len(late.stretches) == 1
    later = trim(every_column(), "10.5us:").accesses
    assert (later.size.tolist(), later.post.tolist(), later.done.tolist()) == ([64], [0], [1])
    early = trim(every_column(), ":7.5us")
    assert (early.accesses.done.tolist(), len(early.member_sizes)) == ([NONE], 0)


def test_varying_sizes_stay_with_their_members():
    b = GraphBuilder(2)
    for _ in range(3):
        b.collective("alltoall")
    graph, start = b.build(), np.array([0.0, 10, 20] * 2)
    sizes = MemberSizes(member=np.arange(6), dest=0, size=np.arange(6) * 100)
    graph = replace(graph, ops=replace(graph.ops, start=start, end=start + 1), member_sizes=sizes)
    kept = trim(graph, "5ns:15ns").member_sizes
    assert (kept.member.tolist(), kept.size.tolist()) == ([0, 1], [200, 300])


def test_a_lock_that_is_held_across_the_start_stays_held():
    part = trim(every_table(), "3.5us:")
    assert part.ops.end[part.holds.acquire].tolist() == [3500]
    assert part.ops.visits[part.holds.acquire].tolist() == [0]


@pytest.mark.parametrize(
    ("window", "message"),
    [
        ("middle", "Write mpi, all or times"),
        ("1:2", "needs a unit"),
        ("1:30..2:00", "1:30 is ambiguous"),
        ("1:30:2:00", "1:30 is ambiguous"),
        ("0:00:01.5", "Write mpi, all or times"),
        ("2ms:1ms", "end after its start"),
        ("1s:2s", "The run lasts 600 ns"),
    ],
)
def test_a_bad_window_is_explained(window, message):
    with pytest.raises(InputError, match=message):
        trim(ping(), window)


def test_an_untimed_graph_has_no_times_to_cut_at():
    b = GraphBuilder(1)
    b.compute(0, "1s")
    graph = b.build()
    assert trim(graph, "mpi") is graph
    with pytest.raises(InputError, match="needs timestamps"):
        trim(graph, "0:1ms")
