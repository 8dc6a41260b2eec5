"""Waiting for a core, and sharing cores, against closed forms. Times are in microseconds."""

from dataclasses import replace

import numpy as np
import pytest

import simspt
from simspt.engine.anchor.stacking import core_losses
from simspt.engine.options import ReplayOptions
from simspt.engine.replay import Replay
from simspt.engine.scenario import Scenario
from simspt.graph.pools import Takes, with_pools
from simspt.graph.tables import OpKind, PoolKind, Pools, Threads
from tests.engine.timed import US, Recording

ENGINES = pytest.mark.parametrize("engine", ["fast", "simpy"])


def on_one_node(recording, cores, ranks=None):
    graph = recording.graph()
    threads = Threads(ranks or graph.threads.rank, np.zeros(len(graph.threads)))
    return replace(
        graph, threads=threads, notes=replace(graph.notes, provenance={"cores": [cores]})
    )


def on_cores(graph, core):
    return replace(graph, ops=replace(graph.ops, core=core))


def spent(recording, op, **times):
    row = {name: time * US for name, time in times.items() if name != "in_call"}
    recording.add("cpu_times", op=op, in_call=times.get("in_call", False), **row)


def predicted(graph, **options):
    return simspt.predict(graph, **options).predicted_s * 1e6


def near(time):
    return pytest.approx(time, abs=15)


def uneven(cores=3):
    recording = Recording(3)
    recording.barrier({"long": 30_000}, {"middle": 20_000}, {"short": 10_000})
    return on_one_node(recording, cores)


@ENGINES
@pytest.mark.parametrize(("cores", "time"), [(1, 60_000), (2, 35_000), (3, 30_000)])
def test_cores_are_shared_fairly(engine, cores, time):
    assert predicted(uneven(), set={"cores": cores}, engine=engine) == near(time)


@ENGINES
def test_work_off_the_critical_path_costs_its_share(engine):
    assert predicted(uneven(2), speedup={"short": "100%"}, engine=engine) == near(30_000)
    assert predicted(uneven(2), delay={"MPI_Barrier@2": "10ms"}, engine=engine) == near(40_000)


def test_with_enough_cores_the_dag_is_plain():
    replay = Replay.of(uneven(), ReplayOptions())
    assert replay.order_is_fixed(replay.resolve(Scenario()))
    assert not replay.order_is_fixed(replay.resolve(Scenario(set={"cores": 2})))


def test_ranks_that_are_placed_anew_share_only_the_cores_that_are_named():
    assert predicted(uneven(1), set={"ranks_per_node": 2}) == near(30_000)
    assert predicted(uneven(1), set={"ranks_per_node": 2, "cores": 1}) == near(50_000)


@ENGINES
def test_a_sleep_needs_no_core_but_a_delay_does(engine):
    recording = Recording()
    recording.barrier({"compute": 10_000}, {"sleep": 8_000})
    spent(recording, 3, blocked=8_000)
    graph = on_one_node(recording, 1)
    assert predicted(graph, engine=engine) == near(10_000)
    assert predicted(graph, delay={"MPI_Barrier@1": "2ms"}, engine=engine) == near(12_000)


def test_a_hook_takes_a_thread_off_the_shared_cores():
    def hook(simulation):
        yield simulation.timeout("3ms")
        with simulation.cpu(0).request(priority=-1) as turn:
            yield turn
            yield simulation.timeout("40ms")

    # The long one has done 1 ms by then, and the others end while it is away.
    assert predicted(uneven(1), hook=hook) == near(43_000 + 29_000)


def test_a_spin_that_may_keep_its_core_goes_into_the_bounds():
    result = simspt.predict(uneven(), set={"cores": 1})
    # The long one gets a third of the core, and then waits for the others' time slices to end.
    assert np.array(result.bounds_s) * 1e6 == near([60_000, 90_000 + 2 * 3000])


@pytest.mark.parametrize("preempted", ["burst", "sender", "receiver", "both"])
def test_a_wait_for_a_core_is_taken_out(preempted):
    recording = Recording()
    stalls = {"burst": 0, "sender": 1, "receiver": 2, "both": 3}[preempted]
    sent = 1000 + 3000 * (stalls == 0)
    left = sent + 3000 * (stalls & 1)
    taken = left + 2000 * (stalls >> 1)
    send, receive = recording.call(0, "Send", left, make=sent), recording.call(1, "Recv", taken + 4)
    recording.add("sends", post=send, done=send, dest=1, size=8)
    recording.add("receives", post=receive, done=receive, source=0)
    recording.call(1, "Comm_rank", kind=OpKind.LOCAL, use=500)
    if not stalls:
        spent(recording, send, running=1000, runnable=3000)
    if stalls & 1:
        spent(recording, send, in_call=True, runnable=left - sent - 1, before_end=1)
    if stalls >> 1:  # It lost its core before the message came.
        spent(recording, receive, in_call=True, runnable=2300, before_end=2)
    assert predicted(on_one_node(recording, 2)) == near(1500)


def test_a_schedule_leaves_out_the_waits_for_a_core(tmp_path):
    recording = Recording(1)
    call = recording.call(0, "Comm_rank", 9000, kind=OpKind.LOCAL, make=4000)
    spent(recording, call, running=1000, runnable=3000)
    spent(recording, call, in_call=True, runnable=4500, before_end=100)
    simspt.convert(on_one_node(recording, 1), tmp_path / "run.goal")
    assert predicted(tmp_path / "run.goal") == near(1000 + 500)


def test_a_partner_that_is_still_off_its_core_did_not_hold_a_call_up():
    recording = Recording()
    send, receive = recording.call(0, "Send", 5000, make=100), recording.call(1, "Recv", 900)
    recording.add("sends", post=send, done=send, dest=1, size=8)
    recording.add("receives", post=receive, done=receive, source=0)
    spent(recording, send, in_call=True, runnable=4890, before_end=1)
    assert predicted(on_one_node(recording, 2)) == near(900)


def test_explain_and_convert_know_of_the_shortage(tmp_path):
    result = simspt.explain(uneven(), set={"cores": 2})
    assert result.lost_cycles_s["computation"] * 1e6 == near(60_000)
    assert result.lost_cycles_s["waiting_for_cores"] * 1e6 == near(15_000)
    assert "would save 14.3%" in result.findings.set_index("kind").text["cores"]
    assert result.sensitivity.set_index("name").least_s["short"] * 1e6 == near(5_000)
    simspt.convert(uneven(), tmp_path / "two.sspt", set={"cores": 2})
    assert predicted(tmp_path / "two.sspt") == near(35_000)
    assert predicted(tmp_path / "two.sspt", set={"cores": 3}) == near(30_000)


def test_jobs_and_added_workers_share_the_cores():
    recording = Recording(2)
    for thread in [0, 1] * 6:
        recording.call(thread, "take", kind=OpKind.SYNC, job=1000)
    graph = on_one_node(recording, 3, ranks=[0, 0])
    asks = np.flatnonzero(graph.ops.kind == OpKind.SYNC)
    asks = asks[np.argsort(graph.ops.start[asks], kind="stable")]
    graph = with_pools(graph, Pools(np.array([PoolKind.QUEUE])), Takes(0 * asks, asks))
    assert predicted(graph, set={"threads": 10, "cores": 10}) == near(2000)
    assert predicted(graph, set={"threads": 10}) == near(1000 + 10_000 / 3)


def crowding(is_mpi):
    """Two long bursts share core 0 at every step, and core 1 has a short one and then waits."""
    recording = Recording(3)
    for _ in range(10):
        names = ("first", "second", "third")
        calls = [
            recording.call(rank, "Barrier", recording.now[rank] + 2000, **{names[rank]: time})
            for rank, time in enumerate([2000, 2000, 500])
        ]
        recording.collective("BARRIER", 0, calls)
        for op in calls[:2]:
            spent(recording, op, running=1000, runnable=1000)
        if not is_mpi:
            spent(recording, calls[2], in_call=True, running=1, blocked=1500)
    graph = on_one_node(recording, 2)
    return on_cores(graph, graph.ops.thread // 2)


def test_threads_stay_on_a_shared_core_while_a_waiter_keeps_the_other_busy():
    result = simspt.predict(crowding(is_mpi=True), speedup={"first": "50%"})
    assert (result.baseline_s, result.predicted_s) == pytest.approx((20e-3, 15e-3), rel=0.01)
    # Shared evenly, a step takes 1,250 us before and 1,250 us after.
    assert result.bounds_s[1] == pytest.approx(20e-3, rel=0.01)
    assert predicted(crowding(is_mpi=True), set={"cores": 3}) == pytest.approx(10_000, rel=0.01)


def test_a_core_that_stays_empty_beside_a_queue_is_taken_to_be_another_program_s():
    assert predicted(crowding(is_mpi=False)) == pytest.approx(12_500, rel=0.01)


def stacked_in_one_step(steps):
    """Two bursts of 1 ms share a core in the first step, while a third rank always sleeps."""
    recording = Recording(3)
    for step in range(steps):
        length = 1000 if step else 2000
        end = recording.now[0] + length
        calls = [recording.call(rank, "Barrier", end, solve=length) for rank in range(2)]
        calls.append(recording.call(2, "Barrier", end))
        recording.collective("BARRIER", 0, calls)
        spent(recording, calls[2], in_call=True, blocked=length)
        for op in calls[: 2 * (step == 0)]:
            spent(recording, op, running=1000, runnable=1000)
    graph = on_one_node(recording, 2)
    ops = graph.ops
    return on_cores(graph, 1 * ((ops.thread == 1) & (ops.start > 2500 * US)))


@ENGINES
def test_a_core_that_stood_idle_beside_a_queue_is_charged_to_those_bursts(engine):
    result = simspt.predict(stacked_in_one_step(10), speedup={"solve": "50%"}, engine=engine)
    assert np.array([result.baseline_s, result.predicted_s]) * 1e6 == near([11_000, 5_500])
    # The gain is 5,000 us if they never queue, and 6,000 us if they lose twice as much.
    assert np.array(result.bounds_s) * 1e6 == near([5_000, 6_000])


def test_such_a_queue_does_not_hold_for_other_cores():
    assert predicted(stacked_in_one_step(10), set={"cores": 4}) == near(10_000)


def beside_spins(sleeps):
    """One burst of 6 ms takes 9 ms. One waiter has the other core, and one takes turns with it."""
    recording = Recording(3)
    for _ in range(5):
        end = recording.now[0] + 9000
        calls = [recording.call(0, "Barrier", end, solve=9000)]
        calls += [recording.call(rank, "Barrier", end) for rank in (1, 2)]
        recording.collective("BARRIER", 0, calls)
        spent(recording, calls[0], running=6000, runnable=3000)
        off = {"blocked": 9000} if sleeps else {"running": 3000, "runnable": 6000}
        spent(recording, calls[1], in_call=True, before_end=0 if sleeps else 3000, **off)
    graph = on_one_node(recording, 2)
    return on_cores(graph, graph.ops.thread // 2)


@ENGINES
@pytest.mark.parametrize(("sleeps", "step"), [(False, 9000), (True, 6000)])
def test_a_spin_that_gives_way_keeps_the_turns_that_it_took(engine, sleeps, step):
    result = simspt.predict(beside_spins(sleeps), speedup={"solve": "50%"}, engine=engine)
    assert [result.baseline_s, result.predicted_s] == pytest.approx(
        [5e-6 * step, 2.5e-6 * step], 0.01
    )


def test_a_master_that_waits_behind_a_worker_leaves_the_other_worker_s_core_idle():
    """It shares core 0 with rank 1, and takes rank 2's earlier request only after rank 1's."""
    recording = Recording(3)
    for _ in range(10):
        end = recording.now[0] + 1000
        asks = [recording.call(1, "Send", end, solve=1000), recording.call(2, "Send", solve=400)]
        for rank, ask in enumerate(asks, 1):
            take = recording.call(0, "Recv", end)
            recording.add("sends", post=ask, done=ask, dest=0, size=8)
            recording.add("receives", post=take, done=take, source=rank, any_source=True)
            if rank == 1:
                spent(recording, take, in_call=True, runnable=1000)
        calls = [recording.call(rank, "Barrier", end + 1) for rank in range(3)]
        recording.collective("BARRIER", 0, calls)
    graph = on_one_node(recording, 2)
    graph = Replay.of(on_cores(graph, graph.ops.thread // 2), ReplayOptions()).graph
    losses = core_losses(graph, graph.ops.core, np.full(3, 2.0), np.zeros(len(graph.ops)))
    assert graph.ops.work @ losses.idle / US == pytest.approx(10 * 600, rel=0.02)
