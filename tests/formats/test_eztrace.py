"""What EZTrace leaves out, in archives laid out as it writes them."""

import pytest

import simspt
from simspt.graph.tables import OpKind
from tests.formats.otf2_writer import US, writing

PROC_NULL = 2**32 - 2


def write_exchange(folder, waits):
    """Rank 1 computes for 1 ms before an exchange. Rank 0 waits for it, and then computes."""
    with writing(folder, 2) as archive:
        for rank, thread in enumerate(archive.ranks):
            now = 1000 * rank
            thread.collective(0, 0, "barrier")
            thread.enter(0, "before")
            thread.leave(now, "before")
            thread.call(now, now, "MPI_Irecv", ("MpiIrecvRequest", 1))
            thread.call(now, now, "MPI_Isend", ("MpiIsend", 1 - rank, archive.world, 0, 8, 2))
            for start, end, name in waits:
                thread.call(max(start, now), max(end, now), name)
        archive.ranks[0].call(3000, 3000, "MPI_Comm_rank")
    return simspt.load(folder)


@pytest.mark.parametrize("name", ["MPI_Wait", "MPI_Waitany", "MPI_Waitall"])
@pytest.mark.parametrize("times", [[(0, 1001), (1001, 1001)], [(0, 0), (0, 1001)]])
def test_waits_in_a_row_pass_on_a_change(tmp_path, name, times):
    graph = write_exchange(tmp_path / "run", [(*pair, name) for pair in times])
    assert graph.unmatched == 0
    assert OpKind.UNMODELLED not in graph.ops.kind
    assert simspt.predict(graph, speedup={"before": "50%"}).predicted_s == pytest.approx(2500e-6)


def test_work_between_two_waits_leaves_two_choices(tmp_path):
    graph = write_exchange(tmp_path / "run", [(0, 1001, "MPI_Wait"), (1500, 1501, "MPI_Wait")])
    assert graph.unmatched == 4


def test_a_receive_from_no_rank_is_no_message(tmp_path):
    with writing(tmp_path / "run", 2) as archive:
        archive.ranks[0].recv(0, 1, source=PROC_NULL, size=0)
        archive.ranks[0].send(1, 2, dest=1)
        archive.ranks[1].recv(0, 3, source=0)
    graph = simspt.load(tmp_path / "run")
    assert (len(graph.receives), graph.unmatched, graph.notes.repairs) == (1, 0, ())


def test_receives_that_outnumber_their_messages_are_not_paired(tmp_path):
    """One receive of each step is from MPI_PROC_NULL, and the sender is a step ahead."""
    with writing(tmp_path / "run", 2) as archive:
        receiver, sender = archive.ranks
        for thread in archive.ranks:
            thread.collective(0, 1, "barrier")
        sender.send(3, 4, dest=0)
        sender.send(5, 6, dest=0)
        for time in (100, 200):
            receiver.call(time, time, "MPI_Irecv", ("MpiIrecvRequest", 1))
            receiver.call(time, time, "MPI_Irecv", ("MpiIrecvRequest", 2))
            receiver.call(time, time + 1, "MPI_Waitall")
    assert simspt.load(tmp_path / "run").unmatched == 6


def test_persistent_and_plain_requests_mix(tmp_path):
    with writing(tmp_path / "run", 2) as archive:
        receiver, sender = archive.ranks
        receiver.call(0, 1, "MPI_Start", ("MpiIrecvRequest", 1))
        receiver.call(1, 10, "MPI_Wait", ("MpiIrecv", 1, archive.world, 1, 8, 1))
        receiver.call(50, 51, "MPI_Irecv", ("MpiIrecvRequest", 2))
        receiver.call(51, 70, "MPI_Wait")
        receiver.call(70, 70, "EZTrace finalize")
        sender.send(5, 6, dest=0, tag=1)
        sender.send(60, 61, dest=0, tag=2)
    graph = simspt.load(tmp_path / "run")
    assert graph.unmatched == 0
    assert graph.ops.end[graph.receives.done].tolist() == [10 * US, 70 * US]


@pytest.mark.parametrize(
    ("name", "sent", "received"),
    [
        ("alltoall", 40, 40),
        ("alltoallv", 160, 160),
        ("allgather", 40, 40),
        ("allgatherv", 40, 160),
        ("reduce_scatter", 160, 160),
    ],
)
def test_a_collective_has_the_size_of_one_block(tmp_path, name, sent, received):
    """The counts are those that EZTrace 2.0 writes for blocks of 40 bytes on four ranks."""
    with writing(tmp_path / "run", 4) as archive:
        for thread in archive.ranks:
            thread.collective(0, 1, name, sent, received)
            thread.call(1, 1, "EZTrace finalize")
    assert simspt.load(tmp_path / "run").members.size.tolist() == [40] * 4
