"""Each remedy against a closed form, or against the program rewritten by hand."""

from dataclasses import replace

import numpy as np
import pytest

import simspt
from simspt.graph.profile_tables import Samples
from simspt.graph.sites import SiteTable
from simspt.support.errors import InputError
from tests.engine.test_pools import in_turn, threaded
from tests.explain.runs import FREE, as_recorded, random_program

MS = 1e-3
NETWORK = simspt.Machine(latency="500us", bandwidth="1GB/s", eager_limit="100kB", links="unlimited")


def steps(*phases, ranks=2, count=6, meeting="allreduce"):
    """Each phase is a name and its milliseconds by step and rank, or the name of a barrier."""
    b = simspt.GraphBuilder(ranks)
    for step in range(count):
        for phase in phases:
            if isinstance(phase, str):
                b.collective("barrier", name=phase)
                continue
            for rank in range(ranks):
                if time := phase[1](step, rank):
                    b.compute(rank, f"{time}ms", name=phase[0])
        b.collective(meeting, name="sum")
    return b.build()


def halo(size="8B", fixed=False, ranks=3, interior=lambda step, rank: 2):
    b = simspt.GraphBuilder(ranks)
    for step in range(8):
        for rank in range(ranks):
            requests = []
            for side in (-1, 1):
                peer, source = (rank + side) % ranks, (rank - side) % ranks
                requests += [b.irecv(rank, source, side + 1), b.isend(rank, peer, size, side + 1)]
                if not fixed:
                    b.wait(rank, *requests[-2:], name=f"swap{side + 1}")
            b.compute(rank, f"{interior(step, rank)}ms", name="interior")
            if fixed:
                b.wait(rank, *requests)
    return b.build()


def team(*times, serial=0, barrier=False):
    """Each step forks new threads, and its main thread works with them."""
    b = simspt.GraphBuilder(1)
    for _ in range(3):
        b.compute(0, f"{serial}ms", name="plan")
        crew = [0, *(b.thread(0) for _ in times[1:])]
        for thread, time in zip(crew, times, strict=True):
            b.compute(thread, f"{time}ms", name="solve")
        if barrier:
            b.barrier(*crew, name="meet")
            for thread, time in zip(crew, times[::-1], strict=True):
                b.compute(thread, f"{time}ms", name="smooth")
        b.join(0, *crew[1:])
    return b.build()


def saved(graph, remedy, source_machine="ideal", **options):
    return -simspt.predict(graph, remedy=remedy, source_machine=source_machine, **options).effect_s


def offered(graph, source_machine="ideal", **options):
    table = simspt.screen(graph, source_machine=source_machine, **options).remedies
    return {(row.name, row.remedy): row for row in table.itertuples()}


UNEVEN = ("solve", lambda step, rank: (4, 2)[rank])
MOVING = ("solve", lambda step, rank: (4, 0)[(rank + step) % 2])
OTHER_WAY = ("smooth", lambda step, rank: (2, 4)[rank])


@pytest.mark.parametrize("engine", ["fast", "simpy"])
@pytest.mark.parametrize(("phase", "each"), [(UNEVEN, 1), (MOVING, 2)])
def test_balancing_gives_every_rank_the_mean(phase, each, engine):
    assert saved(steps(phase), {"solve": "balance"}, engine=engine) == pytest.approx(6 * each * MS)


def test_balancing_follows_the_what_if_and_the_chosen_ranks():
    graph = steps(("solve", lambda step, rank: (6, 2, 1)[rank]), ranks=3)
    assert saved(graph, {"solve@0-1": "balance"}) == pytest.approx(6 * 2 * MS)
    (remedy,) = offered(graph, speedup={"solve@0": "50%"}).values()
    assert remedy.gain_s == pytest.approx(6 * (3 - 2) * MS)
    assert "rank 0 has 1.50 times the mean" in remedy.advice


def test_a_screen_after_balancing_is_that_of_the_balanced_program():
    rest = ("rest", lambda step, rank: 1)
    after = simspt.screen(steps(MOVING, rest), remedy={"solve": "balance"}, **FREE)
    rewritten = simspt.screen(steps(("solve", lambda step, rank: 2), rest), **FREE)
    columns = ["effect_s", "gain_s", "ceiling_s"]
    np.testing.assert_allclose(after.factors[columns], rewritten.factors[columns])
    assert not len(after.remedies)


def test_only_a_sampled_functions_own_share_of_a_burst_moves():
    b = simspt.GraphBuilder(2)
    for rank, time in enumerate(("80ms", "40ms")):
        b.compute(rank, time)
    b.collective("allreduce")
    graph, functions = b.build(), SiteTable()
    solve, rest = (len(graph.sites) + functions.add("function", n) for n in ("solve", "rest"))
    op = np.repeat(np.flatnonzero(graph.ops.work), 2)
    samples = Samples(op, np.tile([solve, rest], 2), np.array([5000, 3000, 3000, 1000]))
    graph = replace(graph, sites=graph.sites + functions.freeze(), samples=samples)
    result = simspt.predict(graph, remedy={"solve": "balance"}, **FREE)
    assert result.predicted_s == pytest.approx((40 + 30) * MS)
    assert result.bounds_s[0] < result.predicted_s < result.bounds_s[1]


def test_noise_is_not_promised_away():
    def jittering(spread):
        noise = np.random.default_rng(0).normal(1, spread, (40, 4))
        return steps(("solve", lambda step, rank: noise[step, rank]), ranks=4, count=40)

    assert not offered(jittering(0.03))
    unclear = jittering(0.11)
    assert ("solve", "balance") not in offered(unclear)
    result = simspt.predict(unclear, remedy={"solve": "balance"}, **FREE)
    assert result.bounds_s[1] - result.bounds_s[0] > 0.05 * result.baseline_s
    assert "at each visit" in offered(jittering(0.25))["solve", "balance"].advice


def test_a_gain_that_one_recording_of_three_shows_is_left_out():
    even = steps(("solve", lambda step, rank: 3))
    assert not offered(replace(steps(UNEVEN), repeats=(even, even)))
    assert offered(replace(steps(UNEVEN), repeats=(steps(UNEVEN),) * 2))


def test_sites_that_make_up_for_each_other_are_not_balanced_alone():
    assert not offered(steps(UNEVEN, OTHER_WAY))


def test_sites_that_lean_one_way_are_also_balanced_together():
    found = offered(steps(UNEVEN, ("pack", lambda step, rank: (2, 1)[rank])))
    assert found["solve and pack", "balance"].gain_s == pytest.approx(6 * 1.5 * MS)


def test_threads_are_balanced_within_each_fork():
    remedy = offered(team(6, 2, 1))["solve", "balance"]
    assert remedy.gain_s == pytest.approx(3 * 3 * MS)
    assert "over the threads: thread 0 has 2.00 times" in remedy.advice


def test_a_hybrid_run_is_balanced_over_threads_and_ranks():
    b = simspt.GraphBuilder(2)
    for rank, times in enumerate([(8, 4), (3, 1)]):
        b.compute(rank, "2ms", name="plan")
        helper = b.thread(rank)
        for thread, time in zip((rank, helper), times, strict=True):
            b.compute(thread, f"{time}ms", name="solve")
        b.join(rank, helper)
    b.collective("allreduce")
    found = offered(b.build())
    assert found["solve", "balance"].gain_s == pytest.approx(4 * MS)
    assert found["plan", "parallelise"].gain_s == pytest.approx(1 * MS, rel=0.01)


@pytest.mark.parametrize(("beside", "left"), [(0, 3), (2, 4.5)])
def test_a_serial_part_goes_to_the_ranks_as_far_as_they_are_idle(beside, left):
    plan, other = ("plan", lambda _, rank: 12 * (rank == 0)), ("log", lambda _, r: beside * (r > 0))
    found = offered(steps(plan, other, ranks=4))
    assert found["plan", "parallelise"].gain_s == pytest.approx(6 * (12 - left) * MS, rel=1e-3)


def test_a_part_beside_busy_ranks_is_not_serial():
    assert not offered(steps(("a", lambda _, rank: 5 * (rank == 0)), ("b", lambda _, r: 4 * r)))


def test_a_serial_part_goes_to_as_many_threads_as_have_cores():
    graph = team(2, 2, 2, 2, serial=8)
    assert offered(graph)["plan", "parallelise"].gain_s == pytest.approx(3 * 6 * MS, rel=1e-3)
    on_two = offered(graph, set={"cores": 2})["plan", "parallelise"]
    assert on_two.gain_s == pytest.approx(3 * 4 * MS, rel=2e-3)


@pytest.mark.parametrize("engine", ["fast", "simpy"])
@pytest.mark.parametrize("place", [0, 13, 30])
def test_a_long_job_of_a_pool_goes_to_the_workers_that_have_run_out(place, engine):
    jobs = [("short", 1 + job / 100) for job in range(30)]
    jobs.insert(place, ("long", 90))
    graph = threaded(3, in_turn(jobs, 3))
    even_ms = sum(length for _, length in jobs) / 3
    result = simspt.predict(graph, remedy={"long": "parallelise"}, engine=engine, **FREE)
    assert result.predicted_s == pytest.approx(even_ms * MS, rel=0.02)
    assert offered(graph)["long", "parallelise"].gain_s == pytest.approx(-result.effect_s)
    assert ("short", "parallelise") not in offered(graph)
    with pytest.raises(InputError, match="try parallelise"):
        saved(graph, {"long": "balance"})


@pytest.mark.parametrize("timed", [False, True])
def test_dropping_a_barrier_is_the_program_without_it(timed):
    graph, without = steps(UNEVEN, "meet", OTHER_WAY), steps(UNEVEN, OTHER_WAY)
    graph = as_recorded(graph, NETWORK) if timed else graph
    result = simspt.predict(graph, remedy={"meet@1": "drop"}, source_machine=NETWORK)
    assert result.predicted_s == pytest.approx(
        simspt.predict(without, source_machine=NETWORK).predicted_s
    )


def test_only_a_barrier_that_holds_something_up_is_offered():
    remedy = offered(team(3, 1, barrier=True))["meet", "drop"]
    assert remedy.gain_s == pytest.approx(3 * 2 * MS)
    assert "check that this is safe" in remedy.advice
    assert ("meet", "drop") not in offered(steps(UNEVEN, "meet"))


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("interior", [lambda *_: 2, lambda *_: 0.2, lambda s, r: 1 + (s + r) % 3])
def test_overlap_is_the_program_that_waits_after_its_interior(interior, timed):
    graph = halo(interior=interior)
    graph = as_recorded(graph, NETWORK) if timed else graph
    result = simspt.predict(graph, remedy={"swap*": "overlap"}, source_machine=NETWORK)
    rewritten = simspt.predict(halo(fixed=True, interior=interior), source_machine=NETWORK)
    assert result.predicted_s == pytest.approx(rewritten.predicted_s)
    assert result.effect_s < 0


def test_large_messages_hide_only_behind_polls():
    graph, transfer = halo("500kB"), 1 * MS
    plain = simspt.predict(graph, remedy={"swap*": "overlap"}, source_machine=NETWORK)
    assert -plain.effect_s == pytest.approx(8 * transfer)  # The two now travel side by side.
    assert plain.bounds_s[0] == pytest.approx(8 * 2 * MS)
    polled = offered(graph, NETWORK)["swap0 and swap2", "overlap+poll"]
    assert polled.gain_s == pytest.approx(8 * 2 * transfer)
    assert "with interior" in polled.advice
    assert "MPI_Test" in polled.advice


def test_a_program_that_overlaps_already_is_only_told_to_poll():
    b = simspt.GraphBuilder(2)
    for _, rank in np.ndindex(12, 2):
        requests = b.irecv(rank, 1 - rank), b.isend(rank, 1 - rank, "500kB")
        b.compute(rank, "2ms", name="interior")
        b.wait(rank, *requests, name="complete")
        b.compute(rank, "2ms", name="boundary")
    graph = as_recorded(b.build(), NETWORK)
    assert not offered(graph, NETWORK)
    # The same calls, under a library that began each transfer only in the wait.
    ops, waits = graph.ops, np.isin(np.arange(len(graph.ops)), graph.receives.done)
    later = np.cumsum(waits.reshape(2, -1), axis=1).ravel() * 1e6
    ops = replace(ops, start=ops.start + later - waits * 1e6, end=ops.end + later)
    found = offered(replace(graph, ops=ops), NETWORK)
    assert list(found) == [("complete", "poll")]
    assert found["complete", "poll"].gain_s == pytest.approx(12 * MS)


def test_copying_within_a_node_is_not_hidden():
    memory = NETWORK.changed(latency_ns=0.0)
    graph = as_recorded(halo("500kB"), memory)
    graph = replace(graph, threads=replace(graph.threads, node=0))
    assert saved(graph, {"swap*": "overlap+poll"}, memory) == pytest.approx(0, abs=1e-9)
    assert not offered(graph, memory)


def test_a_reduction_among_many_moves_only_with_polls():
    graph = steps(("solve", lambda *_: 5), ranks=4)
    each = simspt.predict(graph, source_machine=NETWORK).predicted_s / 6 - 5 * MS
    assert saved(graph, {"sum": "overlap+poll"}, NETWORK) == pytest.approx(5 * each)
    assert list(offered(graph, NETWORK)) == [("sum", "overlap+poll")]


@pytest.mark.parametrize("times", [(1, 1), (10, 1), (1, 1, 1)])
@pytest.mark.parametrize("closed", [False, True])
def test_the_input_of_the_next_computation_is_not_offered_for_overlap(times, closed):
    """A pipeline, or a token that goes round."""
    b, ranks = simspt.GraphBuilder(len(times)), len(times)
    for step in range(5):
        for rank, time in enumerate(times):
            if rank or (closed and step):
                b.recv(rank, (rank - 1) % ranks, name="take")
            b.compute(rank, f"{time}ms", name=f"stage{rank}")
            if rank < ranks - 1 or (closed and step < 4):
                b.send(rank, (rank + 1) % ranks, name="give")
    assert not [kind for _, kind in offered(b.build(), NETWORK) if "overlap" in kind]


@pytest.mark.parametrize("seed", range(3))
def test_every_offer_is_what_predict_gives_on_either_engine(seed):
    graph = random_program(seed, threads=seed == 1)
    graph = as_recorded(graph) if seed > 1 else graph
    for remedy in offered(graph, NETWORK, factor="work0").values():
        assert saved(graph, remedy.what_if, NETWORK, engine="simpy") == pytest.approx(remedy.gain_s)
    everything = {"*": "overlap+poll", "work*": "balance"}
    fast, slow = (saved(graph, everything, NETWORK, engine=each) for each in ("fast", "simpy"))
    assert fast == pytest.approx(slow)


def test_each_command_takes_a_remedy_alike(cli, tmp_path):
    steps(UNEVEN, "meet", OTHER_WAY).save(run := tmp_path / "run.sspt")
    words = run, "--source-machine", "ideal", "--remedy", "meet=drop", "--json"
    after = pytest.approx(6 * 6 * MS)
    assert cli("predict", *words).json["predicted_s"] == after
    assert cli("explain", *words).json["predicted_s"] == after
    assert cli("screen", *words).json["baseline_s"] == after
    assert cli("sweep", *words, "--vary", "cpu_speed=1,2").json["points"][0]["predicted_s"] == after
    assert cli("convert", run, tmp_path / "out.json", *words[1:]).json["predicted_s"] == after
    assert "cannot hold a remedy" in cli("convert", run, tmp_path / "out.sspt", *words[1:]).err


@pytest.mark.parametrize(
    ("remedy", "words"),
    [
        ({"solve": "balence"}, "balance"),
        ({"solve@0:1": "balance"}, "every visit"),
        ({"solve@0": "balance"}, "side by side"),
        ({"solve": "parallelise"}, "no threads"),
        ({"sum": "drop"}, "no barrier"),
        ({"solve": "overlap"}, "no MPI call"),
        ({"sum": "poll"}, r"overlap\+poll"),
    ],
)
def test_a_remedy_that_cannot_apply_says_why(remedy, words):
    with pytest.raises(InputError, match=words):
        saved(steps(UNEVEN), remedy)


@pytest.mark.parametrize("engine", ["fast", "simpy"])
def test_levelling_gives_a_straggler_the_typical_time_and_nobody_more(engine):
    def run(*times):
        return steps(("solve", lambda step, rank: times[rank]), ranks=5)

    options = {"source_machine": "ideal", "engine": engine}
    levelled = simspt.predict(run(1, 3, 9, 3, 7), remedy={"solve": "level"}, **options)
    assert levelled.predicted_s == pytest.approx(6 * 3 * MS)
    assert saved(run(1, 3, 9, 3, 7), {"solve@2": "level"}) == pytest.approx(6 * (9 - 7) * MS)
    halved = saved(run(3, 3, 9, 3, 3), {"solve": "level"}, speedup={"solve@2": "50%"})
    assert halved == pytest.approx(6 * (9 - 3) * MS)


def test_levelling_shortens_the_visits_that_were_slow_and_leaves_noise():
    sometimes = steps(("solve", lambda step, rank: 2 + 6 * (rank == 1 and step % 3 == 0)))
    assert saved(sometimes, {"solve": "level"}) == pytest.approx(2 * 6 * MS)
    by_turns = steps(("solve", lambda step, rank: (4, 2)[(rank + step) % 2]))
    result = simspt.predict(by_turns, remedy={"solve": "level"}, source_machine="ideal")
    assert result.effect_s == 0
    assert any("no rank is slower" in warning for warning in result.warnings)


def test_levelling_needs_another_rank_that_runs_the_code():
    with pytest.raises(InputError, match="no other rank runs it"):
        saved(steps(("plan", lambda step, rank: 2 * (rank == 0))), {"plan": "level"})
