"""Ranks that nap between polls, poll between tasks or draw on a counter. Times are in us."""

import math

import numpy as np
import pytest

import simspt
from simspt import Machine
from simspt.engine.options import ReplayOptions
from simspt.engine.replay import Replay
from simspt.engine.scenario import Change, Scenario
from simspt.graph.tables import AccessKind, CollectiveKind, OpKind
from tests.engine.test_pools import in_turn, list_schedule
from tests.engine.test_streaming import both, finishes
from tests.engine.timed import US, Recording

STEPS = 10
FAST = Machine(latency="100ns", bandwidth="1000GB/s", eager_limit="4KiB")


def gains_us(run, **options):
    """The gain, and its least and most."""
    result = simspt.predict(run.graph(), source_machine=FAST, **options)
    return tuple((result.baseline_s - np.array([result.predicted_s, *result.bounds_s[::-1]])) * 1e6)


def napping(produce, other=lambda step: 0, nap=lambda number: 1000, poll="Test"):
    """After `other`, rank 1 naps between polls until rank 0 has sent."""
    run = Recording()
    for step in range(STEPS):
        send = run.call(0, "Send", produce=produce)
        post = run.call(1, "Irecv", **({"other": other(step)} if other(step) else {}))
        naps = []
        while run.now[1] + sum(naps) < run.now[0]:
            naps.append(nap(len(naps)))
        done = run.call(1, poll, run.now[1] + sum(naps), visits=len(naps) + 1)
        for number, length in enumerate(naps, 1):
            times = {"blocked": length * US, "before_end": (sum(naps[number:]) + 1) * US}
            run.add("cpu_times", op=done, in_call=True, running=US * (number == len(naps)), **times)
        run.add("sends", post=send, done=send, dest=1, size=8)
        if poll == "Iprobe":
            taken = run.call(1, "Recv")
            run.add("receives", post=taken, done=taken, probe=done, source=0)
        else:
            run.add("receives", post=post, done=done, source=0)
        run.barrier()
    return run


def reducing(produce):
    """Rank 0 passes the sum on one nap after both have posted. Rank 1 naps until it has that."""
    run = Recording()
    for step in range(STEPS):
        posts = run.call(0, "Iallreduce", produce=produce), run.call(1, "Iallreduce", other=1200)
        ready = max(run.now)
        for rank, post in enumerate(posts):
            naps = max(math.ceil((ready - run.now[rank]) / 800), 0) + (rank == 0)
            done = run.call(rank, "Test", run.now[rank] + 800 * naps, visits=naps + 1)
            for left in reversed(range(naps)):
                times = {"blocked": 800 * US, "before_end": (800 * left + 1) * US}
                run.add("cpu_times", op=done, in_call=True, running=US * (left == 0), **times)
            run.add("members", collective=step, kind=CollectiveKind.ALLREDUCE, post=post, done=done)
            ready = run.now[rank]
    return run


@pytest.mark.parametrize("engine", ["fast", "simpy"])
@pytest.mark.parametrize("now", [850, 2550])
def test_a_loop_that_naps_at_a_collective_needs_its_partners_last_poll(now, engine):
    found = gains_us(reducing(1700), speedup={"produce": f"{1 - now / 1700:%}"}, engine=engine)
    assert found[0] == pytest.approx(max(reducing(1700).now) - max(reducing(now).now), abs=100)


@pytest.mark.parametrize(("poll", "produce"), [("Iprobe", 2400), ("Iprobe", 400), ("Test", 400)])
def test_a_nap_is_no_latency_of_the_network(poll, produce):
    graph = napping(produce, poll=poll).graph()
    assert Replay.of(graph, ReplayOptions()).source.latency_ns < 2 * US


@pytest.mark.parametrize("engine", ["fast", "simpy"])
@pytest.mark.parametrize("now", [2100, 1500, 600, 2900, 3300, 7500])
def test_a_loop_that_naps_notices_its_message_when_it_next_wakes(now, engine):
    found = gains_us(napping(2400), speedup={"produce": f"{1 - now / 2400:%}"}, engine=engine)
    stepwise, smooth = STEPS * (3000 - 1000 * math.ceil(now / 1000)), STEPS * (2400 - now)
    assert found == pytest.approx((stepwise, *sorted([stepwise, smooth])), abs=50)


def test_a_message_that_is_now_there_at_once_saves_the_whole_nap():
    run = napping(1200, lambda _: 1000)
    assert gains_us(run, speedup={"produce": "50%"})[0] == pytest.approx(STEPS * 1000, abs=50)


def test_a_poll_that_needed_no_nap_may_come_to_need_one():
    run = napping(1200, lambda step: 1400 if step else 100)
    # The first step still takes two naps. The others go from 1400 to 700 and a nap.
    assert gains_us(run, speedup={"other": "50%"})[0] == pytest.approx(50 - 9 * 300, abs=50)


def test_a_rank_that_never_napped_would_nap_as_the_one_that_did():
    run = napping(2400, lambda step: 3000 if step else 0)
    for _ in range(10 * STEPS):
        send, post = run.call(1, "Send", answer=500), run.call(0, "Irecv", check=600)
        done = run.call(0, "Test")
        run.add("sends", post=send, done=send, dest=0, size=8)
        run.add("receives", post=post, done=done, source=1)
        run.barrier()
    assert gains_us(run, speedup={"check": "50%"})[0] == pytest.approx(-100 * 700, rel=0.01)


@pytest.mark.parametrize(("speedup", "woke"), [("60%", 1500), ("-150%", 12_700)])
def test_naps_that_double_go_on_doubling(speedup, woke):
    run = napping(3000, nap=lambda number: 100 << number)
    assert gains_us(run, speedup={"produce": speedup})[0] == pytest.approx(
        STEPS * (3100 - woke), abs=50
    )


def test_the_critical_path_leads_past_the_naps_to_the_sender():
    graph = napping(2400).graph()
    timeline = Replay.of(graph, ReplayOptions(source_machine=FAST)).timeline(Change())
    assert timeline.run_time == pytest.approx(graph.ops.end.max(), abs=2 * US)
    assert timeline.slack[graph.sends.post].max() < US
    assert list(timeline.cause[graph.receives.done]) == list(graph.sends.post)


def test_a_long_run_naps_as_the_whole_does():
    changes = Scenario(), Scenario(speedup={"produce": "10%"}), Scenario(speedup={"produce": "20%"})
    whole, streamed = both(napping(2400).graph(), size=16)
    assert finishes(streamed, changes) == pytest.approx(finishes(whole, changes))


def test_a_rank_that_looks_for_reports_between_its_steps_is_not_waiting_for_them():
    """Rank 0 has 100 steps of 1 ms, and takes the last reports after them."""
    run, due = Recording(), []
    for number in range(25):
        send = run.call(1, "Send", report=3500 + 3000 * (number % 2))
        run.add("sends", post=send, done=send, dest=0, size=8)
        due.append(run.now[1])
    for _ in range(100):
        poll = run.call(0, "Iprobe", step=1000)
        if due[0] < run.now[0]:
            taken = run.call(0, "Recv", due.pop(0))
            run.add("receives", post=taken, done=taken, probe=poll, source=1)
    for time in due:
        taken = run.call(0, "Recv", time)
        run.add("receives", post=taken, done=taken, source=1)
    assert gains_us(run, speedup={"report": "70%"})[0] == pytest.approx(23_500, abs=500)
    assert gains_us(run, speedup={"step": "-100%"})[0] == pytest.approx(-76_500, abs=500)


def test_what_a_rank_sends_at_every_step_does_not_wait_for_the_messages_that_it_polls_for():
    """Both send after each of 50 steps, and take whatever has come."""
    run, steps = Recording(), 50
    due = [[(step + 1) * (length + 10) - 8 for step in range(steps)] for length in (1200, 700)]
    for rank, work in enumerate(({"quick": 700}, {"slow": 1200})):
        for step in range(steps):
            send = run.call(rank, "Send", **work)
            run.add("sends", post=send, done=send, dest=1 - rank, size=8)
            while due[rank] and due[rank][0] < run.now[rank]:
                poll, taken = run.call(rank, "Iprobe"), run.call(rank, "Recv", due[rank].pop(0))
                run.add("receives", post=taken, done=taken, probe=poll, source=1 - rank)
            run.call(rank, "Iprobe", (step + 1) * (sum(work.values()) + 10))
        for time in due[rank]:
            taken = run.call(rank, "Recv", time)
            run.add("receives", post=taken, done=taken, source=1 - rank)
    run.barrier()
    assert gains_us(run, speedup={"quick": "-100%"})[0] == pytest.approx(-steps * 200, abs=1000)


def counting(turns, locks):
    run = Recording(3)
    run.barrier()
    for rank, job in turns:
        if locks:
            run.call(rank, "Win_lock")
        post = run.call(rank, "Fetch_and_op")
        done = run.call(rank, "Win_unlock" if locks else "Win_flush")
        run.add("accesses", post=post, done=done, kind=AccessKind.ACCUMULATE, size=8, target=0)
        if job:
            run.call(rank, "Wtime", kind=OpKind.LOCAL, **{job[0]: job[1]})
    run.barrier()
    return run


@pytest.mark.parametrize("locks", [False, True])
def test_ranks_that_draw_numbers_from_a_window_are_a_pool(locks):
    jobs = [("long", 30_000), *(("short", 1000 + 37 * number) for number in range(30))]
    before, after = (
        list_schedule(
            [length * (share if name == "long" else 1) for name, length in jobs], [1] * 3
        )[1]
        for share in (1, 0.2)
    )
    found = gains_us(counting(in_turn(jobs, 3), locks), speedup={"long": "80%"})
    assert found == pytest.approx((before - after,) * 3, abs=100)


def test_ranks_that_add_to_a_word_after_each_of_their_own_items_are_none():
    turns = [
        (rank, ("short" if rank else "long", 1000 if rank else 3000))
        for _ in range(10)
        for rank in range(3)
    ]
    assert gains_us(counting(turns, False), speedup={"long": "50%"}) == pytest.approx(
        (15_000,) * 3, abs=100
    )


def test_ranks_that_spin_on_a_word_to_take_a_lock_wait_for_its_holder():
    run, free = Recording(), 0

    def update(rank, call, **work):
        post, done = run.call(rank, call, **work), run.call(rank, "Win_flush")
        run.add("accesses", post=post, done=done, kind=AccessKind.ACCUMULATE, size=8, target=0)

    for turn in range(2 * STEPS):
        update(turn % 2, "Compare_and_swap", outside=50)
        while run.now[turn % 2] - 2 < free:
            update(turn % 2, "Compare_and_swap", retry=4)
        update(turn % 2, "Accumulate", inside=300)
        free = run.now[turn % 2] - 2
    assert gains_us(run, speedup={"inside": "50%"})[0] == pytest.approx(2 * STEPS * 150, rel=0.02)
    assert gains_us(run, speedup={"outside": "50%"})[0] == pytest.approx(25, abs=10)
