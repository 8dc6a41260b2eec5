"""programs/every_call.c, against what its source says that it does."""

from collections import Counter

import numpy as np
import pytest

import simspt
from simspt.graph.tables import CollectiveKind, SendMode
from simspt.support.arrays import NONE


@pytest.fixture(scope="module", params=["Open MPI", "MPICH"])
def run(request, recorded, compiled, mpirun, need, tmp_path_factory):
    file = tmp_path_factory.mktemp("io") / "written"
    if request.param == "MPICH":
        program = compiled("every_call.c", compiler="mpicc.mpich")
        graph = recorded(need("mpirun.mpich"), "-np", "4", program, file)
    else:
        graph = recorded(*mpirun(4), compiled("every_call.c"), file)
    assert file.read_text() == "12345678" * 4
    return graph


def call_of(run, ops):
    return {run.sites[site].call for site in run.ops.site[ops]}


def receives_of(run, size):
    return run.receives.take(run.sends.size[run.receives.send] == size)


def test_every_message_is_there_once_and_matched(run):
    ring = dict.fromkeys((1, 2, 3, 4, 5, 6, 30, 31, 32, 33, 40, 53, 54), 1)
    ring |= dict.fromkeys(range(10, 16), 40) | {20: 3}
    expected = Counter({(r, (r + 1) % 4, size): n for size, n in ring.items() for r in range(4)})
    expected += Counter((r, r + 1, size) for r in range(3) for size in (41, 55))
    expected += Counter((r + 1, r, 55) for r in range(3))
    expected += Counter((r, r ^ flip, size) for r in range(4) for flip, size in ((2, 50), (1, 52)))
    sends = run.sends
    assert Counter(zip(run.op_rank[sends.post], sends.dest, sends.size, strict=True)) == expected
    assert run.unmatched == 0
    assert (run.ops.start[sends.post[run.receives.send]] <= run.ops.end[run.receives.done]).all()


def test_send_modes(run):
    mode = dict(zip(run.sends.size, run.sends.mode, strict=True))
    assert [mode[size] for size in range(1, 7)] == 2 * [
        SendMode.SYNCHRONOUS,
        SendMode.BUFFERED,
        SendMode.STANDARD,
    ]
    assert (run.sends.done[run.sends.size == 6] == NONE).all()


@pytest.mark.parametrize(
    ("size", "posts", "completes", "probes"),
    [
        (10, "Irecv", "Waitany", None),
        (11, "Irecv", "Waitsome", None),
        (12, "Irecv", "Testany", None),
        (13, "Irecv", "Testsome", None),
        (14, "Irecv", "Testall", None),
        (15, "Irecv", "Test", None),
        (20, "Start", "Waitall", None),
        (30, "Recv", "Recv", "Probe"),
        (31, "Recv", "Recv", "Iprobe"),
        (32, "Mprobe", "Mrecv", "Mprobe"),
        (33, "Improbe", "Waitall", "Improbe"),
        (40, "Sendrecv_replace", "Sendrecv_replace", None),
    ],
)
def test_receives_begin_and_end_at_the_right_calls(run, size, posts, completes, probes):
    receives = receives_of(run, size)
    assert call_of(run, receives.post) == {f"MPI_{posts}"}
    assert call_of(run, receives.done) == {f"MPI_{completes}"}
    seen = receives.probe[receives.probe != NONE]
    assert call_of(run, seen) == ({f"MPI_{probes}"} if probes else set())


def test_wildcards_are_kept(run):
    size = run.sends.size[run.receives.send]
    assert set(size[run.receives.any_source]) == {*range(10, 16), 30, 32, 52}  # 30 by its probe.
    assert set(size[run.receives.any_tag]) == {30}


def test_copies_of_a_communicator_stay_apart(run):
    assert (receives_of(run, 54).post < receives_of(run, 53).post).all()


def test_collectives_have_their_kind_size_and_root(run):
    kinds = "BCAST REDUCE ALLREDUCE GATHER GATHER SCATTER SCATTER ALLGATHER ALLGATHER ALLTOALL "
    kinds += "ALLTOALL ALLTOALL REDUCE_SCATTER REDUCE_SCATTER SCAN SCAN"
    for size, kind in enumerate(kinds.split(), 60):
        members = run.members.take(run.members.size == size)
        assert list(members.kind) == [CollectiveKind[kind]] * 8
        assert len(set(members.collective)) == 2
        assert np.count_nonzero(members.post != members.done) == 4
        rooted = kind in ("BCAST", "REDUCE", "GATHER", "SCATTER")
        assert list(run.op_rank[members.post[members.is_root]]) == [2, 2] * rooted


def test_a_split_communicator_keeps_its_own_order(run):
    members = run.members.take(run.members.size == 51)
    assert sorted(run.op_rank[members.post].reshape(2, 2).tolist()) == [[2, 0], [3, 1]]
    assert list(members.is_root) == [True, False] * 2


def test_it_replays(run):
    predicted = simspt.predict(run, simspt.Scenario(machine="ideal"))
    assert 0 < predicted.predicted_s < predicted.baseline_s < run.span_ns / 1e9
