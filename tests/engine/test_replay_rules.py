"""Cases worked out by hand, on both engines."""

from dataclasses import FrozenInstanceError

import pytest

import simspt
from simspt import GraphBuilder, Machine, SimsptError
from tests.engine.programs import replay_of

FREE = Machine.load("ideal")
WIRE = Machine(latency="1ms", bandwidth="1MB/s", eager_limit="1000B")


@pytest.fixture(params=["fast", "simpy"])
def finish_ms(request):
    def replay(builder, source=FREE, **what_if):
        graph = builder.build()
        result = simspt.predict(graph, source_machine=source, engine=request.param, **what_if)
        return pytest.approx([1e3 * time for time in result.rank_finish_s])

    return replay


def branches():
    builder = GraphBuilder(2)
    builder.compute(0, "10ms", "long")
    builder.compute(1, "8ms", "short")
    builder.collective("barrier")
    return builder


def test_halving_the_longer_branch_saves_2_ms_and_the_shorter_nothing(finish_ms):
    assert finish_ms(branches()) == [10, 10]
    assert finish_ms(branches(), speedup={"long": "50%"}) == [8, 8]
    assert finish_ms(branches(), speedup={"short": "50%"}) == [10, 10]
    assert finish_ms(branches(), delay={"short": "5ms"}) == [13, 13]


def test_a_delay_stays_in_its_half_of_a_split_communicator(finish_ms):
    builder = GraphBuilder(4)
    for _ in range(3):
        for rank in range(4):
            builder.compute(rank, "1ms", "step")
        builder.collective("allreduce", [0, 2])
        builder.collective("allreduce", [1, 3])
    assert finish_ms(builder, delay={"step@0": "2ms"}) == [9, 3, 9, 3]
    assert finish_ms(builder, delay={"step@1,3:2": "2ms"}) == [3, 5, 3, 5]
    assert finish_ms(builder, speedup={"step@1,3:0": "50%"}) == [3, 2.5, 3, 2.5]


def late_receiver(size, **how):
    builder = GraphBuilder(2)
    builder.send(0, 1, size, **how)
    builder.compute(1, "10ms", "late")
    builder.recv(1, 0)
    return builder


def test_only_a_rendezvous_sender_waits_for_its_receiver(finish_ms):
    assert finish_ms(late_receiver(1000), WIRE) == [0, 10]
    assert finish_ms(late_receiver(2000), WIRE) == [13, 13]
    assert finish_ms(late_receiver(0, synchronous=True), WIRE) == [11, 11]
    assert finish_ms(late_receiver(2000), WIRE, set={"eager_limit": "2000B"}) == [0, 10]


def test_an_exchange_pays_each_overhead_once(finish_ms):
    builder = GraphBuilder(2)
    for rank in range(2):
        builder.wait(rank, builder.irecv(rank, 1 - rank), builder.isend(rank, 1 - rank, 500))
    assert finish_ms(builder, WIRE, set={"overhead": "2ms"}) == [5.5, 5.5]


@pytest.mark.parametrize(("links", "expected"), [("duplex", 2), ("shared", 3), ("unlimited", 2)])
def test_both_directions_compete_only_on_a_shared_link(finish_ms, links, expected):
    builder = GraphBuilder(2)
    for rank in range(2):
        builder.wait(rank, builder.irecv(rank, 1 - rank), builder.isend(rank, 1 - rank, 1000))
    builder.collective("barrier")
    assert finish_ms(builder, WIRE, set={"links": links}) == [expected + 1] * 2


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("bcast", [0, 5, 0]), ("reduce", [5, 5, 0]), ("scan", [0, 5, 5]), ("allreduce", [5, 5, 5])],
)
def test_a_late_member_holds_up_only_those_that_need_it(finish_ms, kind, expected):
    builder = GraphBuilder(3)
    builder.compute(1, "5ms")
    builder.collective(kind, root=0)
    assert finish_ms(builder) == expected


def test_a_wildcard_keeps_its_match_or_takes_the_first_to_come(finish_ms):
    builder = GraphBuilder(3)
    for worker in (1, 2):
        builder.compute(worker, f"{worker}ms", f"task{worker}")
        builder.send(worker, 0)
        builder.recv(0, None)
        builder.compute(0, "3ms")
    late = {"task1": "9ms"}
    assert finish_ms(builder, delay=late, order="recorded") == [16, 10, 2]
    assert finish_ms(builder, delay=late, order="free") == [13, 10, 2]


def stalling():
    """Delay `first`, and the wildcard takes the message that the next receive needs."""
    builder = GraphBuilder(3)
    builder.compute(1, "1ms", "first")
    builder.compute(2, "2ms")
    for worker, source in ((1, None), (2, 2)):
        builder.send(worker, 0)
        builder.recv(0, source)
    return builder.build()


def test_a_free_order_that_stalls_falls_back_with_a_warning():
    result = simspt.predict(stalling(), delay={"first": "5ms"}, source_machine=FREE)
    assert result.predicted_s == pytest.approx(6e-3)
    assert "recorded order" in result.method
    assert any("stalled" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("command", "options"),
    [
        (simspt.predict, {"noise": "uniform:60%", "samples": 20}),
        (simspt.explain, {"network": True}),
        (simspt.screen, {"treatment": "5ms"}),
        (simspt.sweep, {"vary": "delay:first=0ms,5ms"}),
    ],
)
def test_after_a_stall_every_figure_is_of_the_recorded_order(command, options):
    options |= {"delay": {"first": "1.5ms"}, "source_machine": FREE}
    stalled = command(stalling(), **options).to_dict()
    recorded = command(stalling(), order="recorded", **options).to_dict()
    (note,) = set(stalled.pop("warnings")) - set(recorded.pop("warnings"))
    assert "stalled" in note
    assert stalled == recorded


def test_a_replay_cannot_be_changed():
    with pytest.raises(FrozenInstanceError):
        replay_of(stalling()).options = None


def test_a_speedup_can_do_harm_once_a_lock_is_granted_again(finish_ms):
    builder = GraphBuilder(1)
    other = builder.thread(0)
    for thread, before, inside, after in ((0, "2ms", "1ms", "10ms"), (other, "3ms", "5ms", "0ms")):
        builder.compute(thread, before, f"before {before}")
        with builder.lock(thread, "table"):
            builder.compute(thread, inside)
        builder.compute(thread, after)
    faster = {"before 3ms": "50%"}
    assert finish_ms(builder, speedup=faster, order="recorded") == [13]
    assert finish_ms(builder, speedup=faster) == [17.5]
    assert finish_ms(builder, delay={"table": "4ms"}, order="recorded") == [17]
    assert finish_ms(builder, speedup={"table": "100%"}) == [12]


def test_a_region_holds_those_inside_it_and_one_option_counts_time_once(finish_ms):
    builder = GraphBuilder(1)
    with builder.region(0, "outer"):
        builder.compute(0, "2ms")
        builder.compute(0, "6ms", "inner")
    assert finish_ms(builder, speedup={"outer": "50%"}) == [4]
    assert finish_ms(builder, speedup={"*er": "50%"}) == [4]
    assert finish_ms(builder, speedup={"outer": "50%", "inner": "50%"}) == [2.5]
    assert finish_ms(builder, speedup={"inner": "-50%"}, set={"cpu_speed": 2}) == [5.5]


@pytest.mark.parametrize("engine", ["fast", "simpy"])
def test_a_deadlock_names_who_waits_for_what(engine):
    builder = GraphBuilder(2)
    for rank in range(2):
        builder.send(rank, 1 - rank, 2000)
        builder.recv(rank, 1 - rank)
    with pytest.raises(SimsptError, match=r"Deadlock.*rank 0 awaits a receive on rank 1.*rank 1"):
        simspt.predict(builder.build(), source_machine=WIRE, engine=engine)


@pytest.mark.parametrize(
    ("what_if", "reason"),
    [
        ({"speedup": {"short": "50%"}}, "off the critical path, with at least 2 ms of slack"),
        ({"delay": {"short": "1ms"}}, "absorbed by waiting"),
        ({"speedup": {"long": "0%"}}, "is 0%"),
        ({"set": {"workers": 2}}, "task graphs only"),
    ],
)
def test_a_what_if_that_changes_nothing_says_why(what_if, reason):
    assert reason in " ".join(simspt.predict(branches().build(), **what_if).warnings)


@pytest.mark.parametrize(
    ("what_if", "message"),
    [
        ({"speedup": {"lnog": "5%"}}, "Near names: long"),
        ({"speedup": {"long": "120%"}}, "100% or less"),
        ({"speedup": {"long@2": "5%"}}, "no rank 2"),
        ({"speedup": {"long@x": "5%"}}, "Write ranks as in"),
        ({"delay": {"long": "5"}}, "needs a unit"),
        ({"delay": {"long": "-5us"}}, "cannot be negative"),
        ({"delay": {"long@0:1": "5us"}}, "no visit 1"),
        ({"order": "fixed"}, "is no order"),
        ({"delays": {}}, "Did you mean delay"),
        ({"loggops": "L=1us"}, "no unit"),
    ],
)
def test_bad_what_ifs_are_refused_with_the_remedy(what_if, message):
    with pytest.raises(SimsptError, match=message):
        simspt.predict(branches().build(), **what_if)
