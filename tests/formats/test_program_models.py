import numpy as np
import pytest

import simspt
from simspt.formats.models import shipped_models
from simspt.graph.tables import CollectiveKind
from simspt.support.errors import InputError


def names_on(graph, rank):
    return [graph.sites[site].name for site in graph.ops.site[graph.op_rank == rank]]


def messages(graph):
    sends = graph.sends
    return sorted(zip(graph.op_rank[sends.post], sends.dest, sends.size, strict=True))


@pytest.mark.parametrize("name", shipped_models())
@pytest.mark.parametrize("ranks", [2, 6, 14])
def test_every_shipped_model_is_matched_and_untimed(name, ranks):
    graph = simspt.load(f"model:{name},ranks={ranks}")
    assert (graph.ranks, graph.unmatched, graph.timed) == (ranks, 0, False)


def test_halo_sends_to_the_four_neighbours_on_a_torus():
    graph = simspt.load("model:halo,ranks=12,iterations=1,size=100")
    expected = [
        (4 * y + x, 4 * ((y + dy) % 3) + (x + dx) % 4, 100)
        for y in range(3)
        for x in range(4)
        for dx, dy in ((1, 0), (-1, 0), (0, 1), (0, -1))
    ]
    assert messages(graph) == sorted(expected)
    assert len(graph.members) == 12
    assert graph.notes.provenance["parameters"] == {"iterations": 1, "dimensions": 2}


def test_a_repeated_rank_runs_the_whole_block_each_time():
    mpi = simspt.Program(3)
    mpi.compute("1us", name="before")
    with mpi.on([1, 2]):
        mpi.send(0, mpi.rank * 10)
    with mpi.on([0, 0]):
        mpi.recv([2, 1])
        with mpi.on([True, False]):
            mpi.compute("1us", name="first only")
        mpi.compute("1us", [5, 7], name="merge")
    mpi.collective("barrier")
    graph = mpi.build()
    assert names_on(graph, 0) == [
        *("before", "MPI_Recv", "first only", "merge", "MPI_Recv", "merge", "MPI_Barrier")
    ]
    assert list(graph.ops.work[[3, 5]]) == [5000, 7000]
    assert list(graph.sends.size[graph.receives.send]) == [20, 10]


def test_only_ranks_with_a_partner_post_and_wait():
    mpi = simspt.Program(3)
    requests = mpi.isend([1, -1, -1], 8), mpi.irecv([-1, 0, -1])
    mpi.compute("1ms")
    mpi.wait(*requests)
    graph = mpi.build()
    assert names_on(graph, 1) == ["MPI_Irecv", "compute", "MPI_Waitall"]
    assert names_on(graph, 2) == ["compute"]
    assert (graph.sends.done[0], graph.receives.done[0]) == (2, 5)


def test_groups_make_separate_collectives():
    mpi = simspt.Program(6)
    mpi.collective("bcast", "1KiB", group=mpi.rank % 2, root=1)
    graph = mpi.build()
    members = graph.members
    assert list(graph.op_rank[members.post]) == [0, 2, 4, 1, 3, 5]
    assert list(members.collective) == [0, 0, 0, 1, 1, 1]
    assert list(graph.op_rank[members.post[members.is_root]]) == [2, 3]
    assert set(members.kind) == {CollectiveKind.BCAST}


def test_changing_an_array_after_a_call_changes_nothing():
    mpi, dest, work = simspt.Program(2), np.array([1, 0]), np.array([1.0, 2.0])
    mpi.compute("1ns", work)
    mpi.sendrecv(dest, dest, work)
    dest[:], work[:] = 0, 9
    graph = mpi.build()
    assert messages(graph) == [(0, 1, 1), (1, 0, 2)]
    assert graph.ops.work.sum() == 3


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda mpi: mpi.send(mpi.rank + 1, 8), "on rank 3 names rank 4"),
        (lambda mpi: mpi.send(mpi.rank / 2, 8), "must be a rank"),
        (lambda mpi: mpi.send([1, 2], 8), "has 2 values, but 4 ranks"),
        (lambda mpi: mpi.send(0, -8), "size is negative"),
        (lambda mpi: mpi.send([1, -1, -1, -1], 8), "rank 0 sends to rank 1, which never receives"),
        (lambda mpi: mpi.recv([-1, -1, 3, -1]), "rank 2 awaits rank 3"),
        (lambda mpi: mpi.compute(5), "needs a unit"),
        (lambda mpi: mpi.compute("1us", np.nan), "negative or not a number"),
        (lambda mpi: mpi.collective("alreduce"), "Did you mean allreduce"),
        (lambda mpi: mpi.collective("bcast", root=4), "no such member"),
        (lambda mpi: None, "does nothing"),
    ],
)
def test_a_wrong_program_is_refused(act, message):
    def build():
        mpi = simspt.Program(4)
        act(mpi)
        mpi.build()

    with pytest.raises(InputError, match=message):
        build()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hallo", "Did you mean halo"),
        ("halo,rank=4", "Did you mean ranks"),
        ("halo,ranks", "NAME=VALUE"),
        ("halo,ranks=0", "from 1 to 4,194,304 ranks"),
        ("halo,ranks=1e12", "from 1 to 4,194,304 ranks"),
        ("halo,ranks=2.5", "whole number"),
        ("halo,ranks=4,ranks=8", "twice"),
        ("halo,work=5", "needs a unit"),
        ("pipeline,ranks=65536,items=1000000", "too large"),
        ("fft-pipelined,ranks=3", "even number"),
        ("absent.py", "no model file"),
    ],
)
def test_a_wrong_model_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        simspt.load(f"model:{text}")


def test_own_code_runs_only_when_named_as_a_model(tmp_path):
    source, trace = tmp_path / "ring.py", tmp_path / "ran"
    source.write_text(
        f"open({str(trace)!r}, 'w').close()\n"
        "def model(mpi, laps=1, size=8.0):\n"
        "    for _ in range(laps):\n"
        "        mpi.sendrecv((mpi.rank + 1) % mpi.ranks, (mpi.rank - 1) % mpi.ranks, size)\n"
    )
    for run in (source, str(source), tmp_path):
        with pytest.raises(InputError):
            simspt.load(run)
    assert not trace.exists()
    graph = simspt.load(f"model:{source},ranks=5,laps=3,size=16")
    assert trace.exists()
    assert list(graph.sends.size) == [16] * 15


def test_a_fault_in_own_code_names_its_line(tmp_path):
    source = tmp_path / "broken.py"
    source.write_text("def model(mpi):\n    mpi.compute('1ms')\n    1 / 0\n")
    with pytest.raises(InputError, match=r"broken.py, line 3: ZeroDivisionError"):
        simspt.load(f"model:{source}")
