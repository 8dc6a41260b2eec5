import numpy as np
import pytest

from simspt import GraphBuilder, Program
from simspt.graph.tables import OpKind
from simspt.support.errors import InputError


def test_each_rank_keeps_its_own_order():
    b = GraphBuilder(2)
    b.compute(1, "3ms")
    with b.region(0, "step"):
        b.compute(0, "1ms", name="solve")
        b.send(0, 1, "2KiB")
    b.recv(1, 0, name="collect")
    b.compute(0, "2ms", name="solve")
    graph = b.build()
    ops = graph.to_pandas()
    assert ops["rank"].tolist() == [0, 0, 0, 0, 1, 1]
    assert ops["work_s"].tolist() == [0, 0.001, 0, 0.002, 0.003, 0]
    assert ops["site"].dropna().tolist() == ["step", "solve", "step:MPI_Send", "solve", "collect"]
    assert graph.contexts.parent.tolist() == [-1, 0, -1]
    assert (graph.sends.post[0], graph.sends.size[0], graph.receives.done[0]) == (2, 2048, 5)
    assert not graph.timed


def test_a_wildcard_leaves_a_message_that_a_later_receive_needs():
    b = GraphBuilder(3)
    b.send(1, 0)
    b.send(2, 0)
    b.recv(0, None)
    b.recv(0, 1)
    receives = b.build().receives
    assert receives.source.tolist() == [2, 1]
    assert receives.any_source.tolist() == [True, False]


def test_tags_pick_messages_and_equal_ones_never_overtake():
    b = GraphBuilder(2)
    for size, tag in [(10, 1), (20, 2), (30, 1)]:
        b.send(0, 1, size, tag=tag)
    b.wait(1, *(b.irecv(1, 0, tag=tag) for tag in (2, 1, None)))
    graph = b.build()
    assert graph.sends.size[graph.receives.send].tolist() == [20, 10, 30]
    assert graph.receives.done.tolist() == [6, 6, 6]


def test_the_threads_of_a_rank_send_in_the_order_written():
    b = GraphBuilder(2)
    b.send(b.thread(0), 1, 10)
    b.send(0, 1, 20)
    b.recv(1, 0)
    b.recv(1, None)
    graph = b.build()
    assert graph.sends.size[graph.receives.send].tolist() == [10, 20]


@pytest.mark.parametrize(("size", "count"), [("4.03kB", 4030), ("0.1KiB", 103), (2.2, 3)])
def test_both_builders_read_a_size_alike(size, count):
    b, mpi = GraphBuilder(1), Program(1)
    b.collective("bcast", size=size)
    mpi.collective("bcast", size)
    assert b.build().members.size.tolist() == mpi.build().members.size.tolist() == [count]


def test_threads_are_sorted_under_their_ranks():
    b = GraphBuilder(2)
    late, early = b.thread(1), b.thread(0)
    for thread in (late, early, 0):
        with b.lock(thread, "queue"):
            b.compute(thread, "1us")
    b.join(0, early)
    graph = b.build()
    assert graph.threads.rank.tolist() == [0, 0, 1, 1]
    assert graph.ops.thread[graph.holds.acquire].tolist() == [3, 1, 0]
    assert graph.holds.lock.tolist() == [0, 1, 1]
    assert graph.ops.thread[graph.edges.source].tolist() == [2, 0, 1]
    assert graph.ops.kind[graph.edges.target].tolist() == [OpKind.BEGIN, OpKind.BEGIN, OpKind.SYNC]


def test_a_collective_keeps_the_order_of_its_communicator():
    b = GraphBuilder(4)
    b.collective("reduce", [3, 1], size=8, root=1)
    b.collective("barrier")
    graph = b.build()
    assert graph.op_rank[graph.members.post].tolist() == [3, 1, 0, 1, 2, 3]
    assert np.flatnonzero(graph.members.is_root).tolist() == [1]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b: b.send(0, 1, tag=4), "to rank 1, which never receives it with tag 4"),
        (lambda b: b.recv(1, None), "on rank 1 awaits any rank"),
        (lambda b: b.compute(0, 5), "needs a unit"),
        (lambda b: b.compute(0, "-5ms"), "cannot take"),
        (lambda b: b.compute(-1, "5ms"), "no rank -1"),
        (lambda b: b.send(0, 2), "no rank 2"),
        (lambda b: b.send(0, 1, -8), "size is negative"),
        (lambda b: b.collective("all_reduce"), "Did you mean allreduce"),
        (lambda b: b.collective("bcast", [0], root=1), "not among its ranks"),
        (lambda b: b.collective("barrier", [0, 0]), "distinct ranks"),
        (lambda b: [b.wait(0, request) for request in [b.isend(0, 1)] * 2], "awaited twice"),
        (lambda b: b.recv(1, 0) or b.wait(1, b.isend(0, 1)), "completed on another rank"),
        (lambda b: None, "no operations"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    def build():
        b = GraphBuilder(2)
        mistake(b)
        b.build()

    with pytest.raises(InputError, match=message):
        build()
