from dataclasses import replace

import numpy as np
import pytest

import simspt
from simspt.formats.nesting import Region, RegionEvents, nest
from simspt.graph.repair.clocks import repair_clocks
from simspt.graph.sites import SiteTable
from simspt.graph.tables import CollectiveKind, OpKind
from simspt.kernels.traces import Nesting
from simspt.support.arrays import NONE
from simspt.support.errors import InputError
from tests.formats.otf2_writer import US, writing

MS = 1e6


def assert_causal(graph):
    ops, members = graph.ops, graph.members
    receives = graph.receives.take(graph.receives.send != NONE)
    assert (ops.end[receives.done] >= ops.start[graph.sends.post[receives.send]]).all()
    barriers = np.isin(members.kind, (CollectiveKind.BARRIER, CollectiveKind.ALLREDUCE))
    for number in np.unique(members.collective[barriers]):
        own = members.collective == number
        assert ops.end[members.done[own]].min() >= ops.start[members.post[own]].max()


def skewed(graph, rank, offset):
    shift = np.where(graph.op_rank == rank, offset, 0)
    ops = replace(graph.ops, start=graph.ops.start + shift, end=graph.ops.end + shift)
    return replace(graph, ops=ops)


def write_ring(folder, clocks=None, barriers=True, steps=60):
    """Each step, four ranks work unevenly and swap messages of 2 us with both neighbours."""
    now, chance = np.zeros(4), np.random.default_rng(1)
    with writing(folder, 4, clocks) as archive:
        for step in range(steps):
            sent = now + chance.integers(9000, 9030, 4)
            for rank, thread in enumerate(archive.ranks):
                thread.call(now[rank], sent[rank], "work")
                peers, now[rank] = ((rank + 1) % 4, (rank - 1) % 4), sent[rank]
                for peer in peers:
                    thread.send(now[rank], now[rank], peer)
                for peer in peers:
                    arrival = max(now[rank], sent[peer] + 2)
                    thread.recv(now[rank], arrival, peer)
                    now[rank] = arrival
            if barriers and step % 10 == 9:
                for rank, thread in enumerate(archive.ranks):
                    thread.collective(now[rank], now.max() + 3, "barrier")
                now[:] = now.max() + 3
    return simspt.load(folder)


def error_us(graph, truth):
    """The largest error of any time, once the two agree on when the run began."""
    return np.ptp(graph.ops.end - truth.ops.end) / US


@pytest.mark.parametrize("barriers", [True, False])
@pytest.mark.parametrize(("rank", "offset"), [(0, 50 * MS), (2, -50 * MS), (3, 40 * US)])
def test_an_offset_is_recovered(tmp_path, barriers, rank, offset):
    truth = write_ring(tmp_path / "true", barriers=barriers)
    graph = write_ring(tmp_path / "skewed", {rank: lambda t: t + offset}, barriers)
    assert not truth.notes.repairs
    assert "clocks of 1 rank" in graph.notes.repairs[0]
    assert error_us(graph, truth) == 0


@pytest.mark.parametrize("barriers", [True, False])
def test_drift_is_recovered(tmp_path, barriers):
    clocks = {1: lambda t: t * (1 + 200e-6) + 7 * MS, 3: lambda t: t * (1 - 500e-6)}
    truth = write_ring(tmp_path / "true", barriers=barriers)
    graph = write_ring(tmp_path / "skewed", clocks, barriers)
    assert "drift" in graph.notes.repairs[0]
    assert_causal(graph)
    # The clocks drift 380 us apart. Which of them keeps the right pace cannot be known.
    line = np.polyfit(truth.ops.end, graph.ops.end, 1)
    assert np.ptp(graph.ops.end - np.polyval(line, truth.ops.end)) < 2 * US
    assert line[0] == pytest.approx(1, abs=1e-5)


def test_a_clock_that_jumps_is_made_causal(tmp_path):
    graph = write_ring(tmp_path / "run", {1: lambda t: t + 300 * US * (t > 250 * MS)})
    assert "Put off" in graph.notes.repairs[-1]
    assert_causal(graph)
    assert repair_clocks(graph) is graph


@pytest.mark.parametrize(
    "name",
    [
        "traces/otf2/ping-pong-2",
        "traces/otf2/stencil4d-32",
        "traces/otf2/partdiff-4x4-1node",
        "traces/otf2/mpi-coverage-10",
        "traces/otf2/ls-barr-4",
        "traces/otf2/bcast-4",
        "eztrace/lammps_melt_2",
    ],
)
def test_shifting_a_rank_by_50_ms_changes_no_prediction(shared, name):
    graph = simspt.load(shared / "data" / name)
    assert repair_clocks(graph) is graph
    what_if = {"speedup": {simspt.sites(graph).sites.id[0]: "50%"}}
    expected = simspt.predict(graph, **what_if).predicted_s
    for rank, offset in [(0, 50 * MS), (1, 50 * MS), (graph.ranks - 1, -50 * MS)]:
        repaired = repair_clocks(skewed(graph, rank, offset))
        assert_causal(repaired)
        # A trace holds a clock only to within the time of a message.
        predicted = simspt.predict(repaired, **what_if).predicted_s
        assert predicted == pytest.approx(expected, rel=1e-3, abs=20e-6)


def test_eztrace_offsets_agree_with_the_published_estimate(shared):
    graph = simspt.load(shared / "data/eztrace/hpcc_4")
    assert_causal(graph)
    assert "107 ms" in " ".join(graph.notes.repairs)
    assert not graph.notes.warnings


def test_calls_that_wait_for_each_other_are_refused(tmp_path):
    with writing(tmp_path / "run", 2) as archive:
        for rank, thread in enumerate(archive.ranks):
            thread.recv(0, 1, source=1 - rank)
            thread.send(2, 3, dest=1 - rank)
    with pytest.raises(InputError, match=r"traces\.otf2: MPI_Recv on rank 0 waits on calls"):
        simspt.load(tmp_path / "run")


def test_a_cut_trace_keeps_what_is_whole(tmp_path):
    with writing(tmp_path / "run", 2) as archive:
        sender, receiver = archive.ranks
        receiver.recv(0, 5, source=0)  # It was sent before the trace began.
        for time in (10, 20):
            sender.send(time, time + 1, dest=1)
            receiver.recv(time - 2, time + 2, source=0)
        sender.collective(30, 40, "barrier")
        receiver.enter(30, "MPI_Barrier")
    graph = simspt.load(tmp_path / "run")
    assert graph.receives.send.tolist() == [NONE, 0, 1]
    assert (graph.unmatched, len(graph.members)) == (1, 0)
    assert graph.ops.end[graph.receives.done].tolist() == [5 * US, 12 * US, 22 * US]
    assert len(graph.notes.repairs) == 2


def write_blind(folder, second_send):
    """Rank 0 posts and awaits two receives in turn, with no record of what arrived."""
    with writing(folder, 3) as archive:
        receiver, first, second = archive.ranks
        for thread in archive.ranks:
            thread.collective(0, 1, "barrier")
        first.send(10, 11, dest=0, size=1)
        second.send(second_send, second_send + 1, dest=0, size=2)
        for time in (5, 25):
            receiver.call(time, time + 1, "MPI_Irecv", ("MpiIrecvRequest", 99))
            receiver.call(time + 1, time + 15, "MPI_Wait")
    return simspt.load(folder)


def test_blind_receives_are_paired_where_the_order_leaves_one_choice(tmp_path):
    graph = write_blind(tmp_path / "run", second_send=30)
    assert graph.receives.source.tolist() == [1, 2]
    assert graph.ops.end[graph.receives.done].tolist() == [20 * US, 40 * US]
    assert "Paired 2 of 2" in graph.notes.repairs[0]


def test_blind_receives_with_two_choices_stay_unmatched(tmp_path):
    graph = write_blind(tmp_path / "run", second_send=12)
    assert graph.unmatched == 4
    assert simspt.predict(graph, set={"latency": "x10"}).predicted_s >= 40e-6


REGIONS = [Region("a"), Region("b"), Region("MPI_Send", OpKind.MPI), Region("wait", OpKind.SYNC)]


def nested(text):
    """A capital enters a region, and a small letter leaves it, one a nanosecond."""
    step = [Nesting.ENTER if letter.isupper() else Nesting.LEAVE for letter in text]
    region = ["absw".index(letter) for letter in text.lower()]
    time, sites = np.arange(len(text), dtype=float), SiteTable()
    events = RegionEvents(np.zeros(len(text), np.int32), time, np.uint8(step), np.int32(region))
    result = nest(events, REGIONS, sites)
    ops, known = result.ops, sites.freeze()
    calls = np.flatnonzero(ops.kind > OpKind.ENTER)
    return [(known[ops.site[op]].name, ops.start[op], ops.end[op]) for op in calls], result


@pytest.mark.parametrize(
    ("text", "calls", "repairs"),
    [
        ("ABSsbSsa", [("b:MPI_Send", 2, 3), ("a:MPI_Send", 5, 6)], 0),
        ("SAas", [("MPI_Send", 0, 3)], 0),
        ("WAaw", [("wait", 0, 1), ("wait", 2, 3)], 0),
        ("ABaSsb", [("MPI_Send", 3, 4)], 2),
        ("ASBbSsa", [("a:MPI_Send", 1, 1), ("a:MPI_Send", 4, 5)], 1),
        ("sSsbSsa", [("b:MPI_Send", 0, 0), ("b:MPI_Send", 1, 2), ("a:MPI_Send", 4, 5)], 1),
    ],
)
def test_regions_are_balanced(text, calls, repairs):
    found, result = nested(text)
    assert (found, len(result.repairs)) == (calls, repairs)


def test_any_order_of_enters_and_leaves_covers_the_time_once():
    chance = np.random.default_rng(2)
    for _ in range(500):
        text = "".join(chance.choice(list("ABSWabsw"), chance.integers(1, 14)))
        ops = nested(text)[1].ops
        times = np.column_stack([ops.start, ops.end]).ravel()
        assert (np.diff(times) >= 0).all(), text
        assert (ops.start[0] - ops.work[0], times[-1]) == (0, len(text) - 1), text
