"""Calls that need a later call of their peer. Each gain is worked out by hand, in microseconds."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import simspt
from simspt.graph.tables import SendMode
from tests.engine.test_cores import spent
from tests.engine.test_hidden_waits import FAST, STEPS, saved_us
from tests.engine.timed import Recording


def pushed(late_steps=0):
    """A partitioned message leaves only once its sender waits, 3,000 us after it was ready."""
    run = Recording()
    for step in range(STEPS):
        send, post = run.call(0, "Pready"), run.call(1, "Start")
        sent = run.call(0, "Wait", produce=3000)
        done = run.call(1, "Wait", run.now[0], other=3500 if step < late_steps else 500)
        run.add("sends", post=send, done=sent, dest=1, size=8)
        run.add("receives", post=post, done=done, source=0)
        run.barrier({}, {"consume": 1000})
    return run


def test_a_message_may_leave_only_when_its_sender_waits():
    assert saved_us(pushed(), produce="50%") == (1500, 1500, 1500)
    assert saved_us(pushed(), other="50%") == (0, 0, 0)


def test_such_a_wait_is_no_latency_of_the_network():
    graph = pushed().graph()
    result = simspt.predict(graph, speedup={"produce": "50%"})
    assert result.baseline_s - result.predicted_s == pytest.approx(STEPS * 1500e-6, rel=0.02)


def test_the_calls_that_showed_the_need_speak_for_those_that_came_late():
    assert saved_us(pushed(late_steps=STEPS // 2), other="80%") == (250, 250, 250)


def acknowledged(preempted=0):
    """A synchronous send ends only when its receiver, which posted long ago, comes to wait."""
    run = Recording()
    for _ in range(STEPS):
        post, send = run.call(1, "Irecv"), run.call(0, "Issend", pack=10)
        done = run.call(1, "Wait", overlap=4000)
        sent = run.call(0, "Wait", run.now[1])
        run.add("sends", post=send, done=sent, dest=1, size=8, mode=SendMode.SYNCHRONOUS)
        run.add("receives", post=post, done=done, source=0)
        if preempted:
            spent(run, sent, in_call=True, runnable=preempted, before_end=2000)
        run.barrier({"consume": 1000}, {})
    return run


@pytest.mark.parametrize("preempted", [0, 500])
def test_a_wait_for_a_core_in_the_midst_of_it_does_not_hide_the_need(preempted):
    run = acknowledged(preempted)
    assert saved_us(run, overlap="75%") == (3000, 3000, 3000)
    assert simspt.predict(run.graph()).baseline_s == pytest.approx(STEPS * 5010e-6, rel=0.005)


def test_a_long_copy_is_no_wait_though_the_peer_calls_mpi_as_it_ends():
    run = Recording()
    for _ in range(STEPS):
        send = run.call(0, "Bsend", run.now[0] + 900)
        done = run.call(1, "Recv", run.now[0], other=890)
        run.add("sends", post=send, done=send, dest=1, size=10**6, mode=SendMode.BUFFERED)
        run.add("receives", post=done, done=done, source=0)
        run.barrier({"consume": 1000}, {})
    assert saved_us(run, other="90%") == (0, 0, 0)


def test_a_call_that_waited_only_once_may_have_been_stalled():
    run = Recording()
    for step in range(STEPS):
        taken = run.call(1, "Recv", other=20_000 if step == 5 else 100)
        send = run.call(0, "Send", run.now[1] if step == 5 else 0, produce=50)
        run.add("sends", post=send, done=send, dest=1, size=8)
        run.add("receives", post=taken, done=taken, source=0)
        run.barrier({"consume": 1000}, {})
    likely, _, most = saved_us(run, other="50%").expected
    assert (likely, most) == pytest.approx((1000, 1000), abs=25)


def alternating(step):
    return [{"short": 1000}, {"long": 1500}][:: 1 - 2 * (step % 2)]


@pytest.mark.parametrize("blocks", [True, False])
def test_the_first_rank_of_a_scan_may_wait_for_the_next(blocks):
    """The ranks take turns at being slow, so only a scan that blocks keeps them in step."""
    run = Recording()
    for step in range(STEPS):
        work = alternating(step)
        come = [now + sum(each.values()) for now, each in zip(run.now, work, strict=True)]
        first = run.call(0, "Scan", come[1] * blocks, **work[0])
        run.collective("SCAN", 2000, [first, run.call(1, "Scan", come[0], **work[1])])
    run.barrier()
    assert saved_us(run, short="-100%") == (-500 if blocks else -550,) * 3
    assert saved_us(run, short="50%") == (250 * (not blocks),) * 3


@pytest.mark.parametrize(("waited", "gain"), [(200, 400), (0, 200)])
def test_a_collective_whose_wait_took_its_whole_time_did_not_overlap(waited, gain):
    """Its data takes 200 us on the machine, and the work beside it 400."""
    run = Recording()
    for _ in range(STEPS):
        posts = [run.call(rank, "Ibcast") for rank in (0, 1)]
        dones = [run.call(r, "Wait", run.now[r] + 400 + waited, overlap=400) for r in (0, 1)]
        run.collective("BCAST", 2 * 10**6, posts, dones, root=0)
        run.barrier()
    machine = simspt.Machine(latency="100ns", bandwidth="10GB/s")
    result = simspt.predict(run.graph(), speedup={"overlap": "100%"}, source_machine=machine)
    assert (result.baseline_s - result.predicted_s) * 1e6 / STEPS == pytest.approx(gain, abs=25)


def test_a_fixed_number_of_polls_is_work_though_the_same_wait_follows_either_way():
    run = Recording()
    for step in range(STEPS):
        late = step % 2
        send, post = run.call(0, "Send", produce=5000 if late else 2900), run.call(1, "Irecv")
        run.call(1, "Test", chunk=500)
        run.call(1, "Test", visits=7 if late else 4, chunk=3500 if late else 2000)
        done = None if late else run.call(1, "Test", chunk=500)
        wait = run.call(1, "Wait", run.now[0], **({} if late else {"rest": 1000}))
        run.add("sends", post=send, done=send, dest=1, size=8)
        run.add("receives", post=post, done=wait if late else done, source=0)
        run.barrier({}, {"consume": 2000})
    assert saved_us(run, produce="90%").expected[0] == pytest.approx(500, abs=25)


@pytest.mark.parametrize(
    ("mpi", "gains"), [("Open MPI v4", (0, 0, 2000)), ("MPICH", (2000, 0, 2000))]
)
def test_where_no_root_came_early_its_library_says_whether_it_would_wait(mpi, gains):
    run = Recording(provenance={"mpi": mpi})
    for _ in range(STEPS):
        root = run.call(0, "Scatter", produce=4000)
        run.collective(
            "SCATTER", 312, [root, run.call(1, "Scatter", run.now[0], other=3990)], root=0
        )
        run.barrier({"consume": 3000}, {})
    graph = run.graph()
    graph = replace(graph, threads=replace(graph.threads, node=np.zeros(2)))
    assert saved_us(SimpleNamespace(graph=lambda: graph), produce="50%") == gains


@pytest.mark.parametrize("struck", ["send", "receive"])
def test_a_sample_that_held_up_a_call_is_no_part_of_the_run(struck):
    run = Recording()
    for _ in range(STEPS):
        send = run.call(0, "Send", run.now[0] + 100 + 60 * (struck == "send"), produce=100)
        calls = {"send": send, "receive": run.call(1, "Recv", run.now[1] + 161)}
        run.add("sends", post=send, done=send, dest=1, size=8)
        run.add("receives", post=calls["receive"], done=calls["receive"], source=0)
        spent(run, calls[struck], in_call=True, running=61, sampling=60)
        run.barrier({}, {"consume": 100})
    result = simspt.predict(run.graph(), source_machine=FAST)
    assert result.baseline_s == pytest.approx(STEPS * 203e-6, rel=0.02)


def test_a_message_on_a_slow_link_is_late_by_itself():
    """It takes 3,000 us for the machine's 1,600, and so comes just after its sender's next call."""
    run = Recording()
    for _ in range(STEPS):
        send = run.call(0, "Send")
        done = run.call(1, "Recv", run.now[1] + 3000)
        run.add("sends", post=send, done=send, dest=1, size=200_000)
        run.add("receives", post=done, done=done, source=0)
        run.barrier({"produce": 2990}, {})
    slow = simspt.Machine(latency="1us", bandwidth="125MB/s", eager_limit="1MB")
    result = simspt.predict(run.graph(), speedup={"produce": "50%"}, source_machine=slow)
    assert result.predicted_s == pytest.approx(result.baseline_s, rel=0.01)


@pytest.mark.parametrize(("mpi", "loss"), [("MPICH", 2900), ("Open MPI v4", 1400)])
def test_in_mpich_even_a_small_scan_waits_for_the_higher_ranks(mpi, loss):
    """Rank 0 always came last, so only its library says whether it would wait."""
    run = Recording(provenance={"mpi": mpi})
    for _ in range(STEPS):
        first = run.call(0, "Scan", count=1100)
        run.collective("SCAN", 8, [first, run.call(1, "Scan", run.now[0], other=1000)])
        run.barrier({"consume": 1500}, {})
    assert saved_us(run, other="-300%").expected[0] == pytest.approx(-loss, abs=25)


def test_a_small_scan_that_was_seen_to_wait_does_so_in_other_steps_too():
    run = Recording()
    for step in range(STEPS):
        work = alternating(step)
        last = max(run.now) + 1500
        run.collective("SCAN", 8, [run.call(r, "Scan", last, **work[r]) for r in (0, 1)])
    run.barrier()
    assert saved_us(run, short="-100%") == (-500,) * 3


def test_the_rank_that_sums_for_a_pair_does_not_need_the_others_wait():
    """Rank 1 awaits the answer, which rank 0 sends in its own wait. Rank 0 was never early."""
    run = Recording(provenance={"mpi": "Open MPI v4"})
    for _ in range(STEPS):
        posts = [run.call(rank, "Iallreduce") for rank in (0, 1)]
        first = run.call(0, "Wait", long=2000)
        run.collective("ALLREDUCE", 8, posts, [first, run.call(1, "Wait", run.now[0], short=1000)])
        run.barrier({"consume": 2000}, {})
    assert saved_us(run, short="-200%").expected[0] == pytest.approx(0, abs=25)
    assert saved_us(run, long="25%") == (500,) * 3


def test_a_packed_message_needs_its_sender_though_a_slow_link_would_take_as_long():
    """Nothing else shows the bandwidth, so the estimate takes the 2,000 us of overlap for it."""
    run = Recording()
    for _ in range(STEPS):
        send = run.call(0, "Isend", run.now[0] + 3)
        sent = run.call(0, "Wait", run.now[0] + 2400, overlap=2000)
        done = run.call(1, "Recv", run.now[0] - 1)
        run.add("sends", post=send, done=sent, dest=1, size=400_000)
        run.add("receives", post=done, done=done, source=0)
        run.barrier({}, {"consume": 1000})
    result = simspt.predict(run.graph(), speedup={"overlap": "75%"})
    assert (result.baseline_s - result.predicted_s) * 1e6 / STEPS == pytest.approx(1500, abs=25)


def test_a_fetched_message_that_met_a_call_of_its_sender_by_chance_did_not_need_it():
    """The sender is far ahead. One receive is slow, and ends just after the sender's last post."""
    run = Recording()
    sends = [run.call(0, "Isend", produce=199) for _ in range(STEPS)]
    last_post, sent = run.now[0], run.call(0, "Waitall", 4000 * STEPS, rest=1)
    for step, send in enumerate(sends):
        slow = step == 1
        work = (last_post - 100 - run.now[1]) if slow else 2000 if step else 250
        done = run.call(1, "Recv", run.now[1] + work + (110 if slow else 10), consume=work)
        run.add("sends", post=send, done=sent, dest=1, size=20_000)
        run.add("receives", post=done, done=done, source=0)
    run.barrier({}, {"finish": 4000 * STEPS})
    # The first receive then waits 150 us for its own message, and no other waits at all.
    assert saved_us(run, produce="-100%") == (-150 / STEPS,) * 3


def test_two_slow_barriers_on_one_node_are_no_latency():
    run = Recording()
    for _ in range(2):
        run.collective("BARRIER", 0, [run.call(r, "Barrier", run.now[r] + 2000) for r in (0, 1)])
    graph = run.graph()
    graph = replace(graph, threads=replace(graph.threads, node=np.zeros(2)))
    assert simspt.predict(graph, set={"latency": "x10"}).effect_s < 50e-6
