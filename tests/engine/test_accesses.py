"""One-sided calls and file I/O, in recordings written by hand. Times are microseconds."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from simspt import Machine, Scenario
from simspt.engine.anchor.readings import Doubt
from simspt.graph.draft import assemble
from simspt.graph.recording import TABLES
from simspt.graph.sites import SiteTable
from simspt.graph.tables import AccessKind, CollectiveKind, OpKind, Threads
from tests.engine.programs import replay_of

FAST = Machine(latency="1us", bandwidth="1GB/s", one_sided="direct")
SLOW = Machine(latency="20us", bandwidth="100MB/s", one_sided="direct")
SOFTWARE = FAST.changed(one_sided="by-target")


class Script:
    def __init__(self):
        self.rows, self.sites = defaultdict(list), SiteTable()
        for rank in range(2):
            self.call(rank, "Iprobe", 0, 0)

    def call(self, rank, name, start, end, kind=OpKind.MPI):
        site, times = self.sites.call(f"MPI_{name}", None), {"start": start * 1e3, "end": end * 1e3}
        self.rows["ops"].append({"thread": rank, "kind": kind, "site": site, **times})
        return len(self.rows["ops"]) - 1

    def meet(self, name, entries, end):
        ops = [self.call(rank, name, entry, end) for rank, entry in enumerate(entries)]
        shared = {"collective": len(self.rows["members"]) // 2, "kind": CollectiveKind.BARRIER}
        self.rows["members"] += [shared | {"post": op, "done": op} for op in ops]
        return ops

    def access(self, kind, post, done, size, **target):
        self.rows["accesses"].append(dict(kind=kind, post=post, done=done, size=size, **target))

    def graph(self, timed=True):
        parts = {name: TABLES[name].from_rows(rows) for name, rows in self.rows.items()}
        graph = assemble(Threads(np.arange(2)), sites=self.sites.freeze(), **parts)
        untimed = replace(graph.ops, start=np.array(np.nan), end=np.array(np.nan))
        return graph if timed else replace(graph, ops=untimed)


def other_readings(replay):
    return list(replay.other_readings([replay.resolve(Scenario(set={"cpu_speed": 2}))]))


def run_time(replay, **what_if):
    return replay.run_times([replay.resolve(Scenario(**what_if))])[0] / 1e3


def transfers(kind, post, done, takes, size=10_000, steps=10):
    """Rank 0 computes for 100 us and moves some data, while rank 1 waits in a barrier."""
    script, now = Script(), 0
    for _ in range(steps):
        posted = script.call(0, post, now + 100, now + 100)
        now += 100 + takes
        script.access(kind, posted, script.call(0, done, now - takes, now), size, target=1)
    script.meet("Barrier", (now, 0), now + 1)
    return script


@pytest.mark.parametrize("timed", [True, False])
@pytest.mark.parametrize(
    ("kind", "post"),
    [(AccessKind.PUT, "Put"), (AccessKind.GET, "Get"), (AccessKind.ACCUMULATE, "Fetch_and_op")],
)
def test_a_flush_costs_the_bytes_and_a_round_trip(kind, post, timed):
    replay = replay_of(transfers(kind, post, "Win_flush", takes=12).graph(timed), FAST)
    assert run_time(replay) == pytest.approx(10 * 112 + 1)
    assert run_time(replay, machine=SLOW) == pytest.approx(10 * (100 + 100 + 40) + 20)
    assert run_time(replay, machine="ideal") == pytest.approx(1000)


def test_loggops_times_one_sided_calls():
    graph = transfers(AccessKind.GET, "Get", "Win_flush", takes=12).graph()
    replay = replay_of(graph, loggops="L=20000,o=0,g=0,G=10")
    assert run_time(replay) == pytest.approx(10 * (100 + 100 + 40) + 20)


def test_a_small_put_is_complete_at_its_origin_at_once_and_confirmed_in_the_next_flush():
    script = Script()
    put, local = script.call(0, "Put", 10, 10), script.call(0, "Win_flush_local", 10, 10)
    script.access(AccessKind.PUT, put, local, 8, target=1)
    script.call(0, "Win_flush_all", 100, 102)
    script.meet("Barrier", (102, 0), 103)
    assert run_time(replay_of(script.graph(), FAST), machine=SLOW) == pytest.approx(100 + 40 + 20)


@pytest.mark.parametrize("order", ["free", "recorded"])
def test_ranks_that_wait_for_each_other_in_local_flushes_serve_each_other(order):
    script = Script()
    for rank in range(2):
        put = script.call(rank, "Put", 0, 0)
        script.call(rank, "Win_flush_local", 0, 102)
        flush = script.call(rank, "Win_flush", 200, 202)
        script.access(AccessKind.PUT, put, flush, 100_000, target=1 - rank)
    replay = replay_of(script.graph(), FAST, order=order)
    assert run_time(replay, machine=SOFTWARE) == pytest.approx(202)


def test_small_puts_travel_together():
    script = Script()
    puts = [script.call(0, "Put", 0, 0) for _ in range(100)]
    flush = script.call(0, "Win_flush", 0, 3)
    for put in puts:
        script.access(AccessKind.PUT, put, flush, 10, target=1)
    script.meet("Barrier", (3, 0), 4)
    spaced = SLOW.changed(gap_ns=5000.0)
    assert run_time(replay_of(script.graph(), FAST), machine=spaced) == pytest.approx(10 + 40 + 20)


def idle_flushes(each):
    script = Script()
    put, first = script.call(0, "Put", 0, 0), script.call(0, "Win_flush_all", 0, max(each, 2))
    script.access(AccessKind.PUT, put, first, 0, target=1)
    for turn in range(1, 11):
        script.call(0, "Win_flush_all", 100 * turn, 100 * turn + each)
    script.meet("Barrier", (1100, 0), 1100 + max(each / 2, 1))
    return script.graph()


def test_a_flush_of_nothing_is_a_round_trip_only_where_the_library_asks_anyway():
    asks, needs = (SLOW.changed(one_sided=way) for way in ("every-flush", "by-target"))
    free, asked = replay_of(idle_flushes(0), FAST), replay_of(idle_flushes(40), asks)
    assert run_time(free, machine=needs) == pytest.approx(1098 + 40 + 20)
    assert run_time(free, machine=asks) == pytest.approx(1098 + 11 * 40 + 20)
    looks = needs.changed(flush_overhead_ns=3000.0)
    assert run_time(free, machine=looks) == pytest.approx(1098 + 40 + 20 + 11 * 3)
    assert run_time(asked) == pytest.approx(1120)
    assert run_time(asked, machine=FAST) == pytest.approx(1100 - 11 * 40 + 2 + 1)


def test_a_fence_waits_for_what_comes_in():
    script = Script()
    put = script.call(0, "Put", 100, 100)
    script.access(AccessKind.PUT, put, script.meet("Win_fence", (100, 5), 111)[0], 10_000, target=1)
    script.call(1, "Iprobe", 611, 611)
    replay = replay_of(script.graph(), FAST)
    assert run_time(replay) == pytest.approx(611)
    assert run_time(replay, machine=SLOW) == pytest.approx(100 + 120 + 500)


def gets_from_a_busy_rank(waits, steps=10):
    """Rank 1 enters MPI every 1,000 us. Rank 0 computes for 1,300 us and then gets from it."""
    script, now = Script(), 0
    for _ in range(steps):
        now += 1300
        get = script.call(0, "Get", now, now)
        end = -(-now // 1000) * 1000 + 1 if waits else now + 2
        script.access(AccessKind.GET, get, script.call(0, "Win_flush", now, end), 0, target=1)
        now = end
    for turn in range(1, 2 * steps + 1):
        script.call(1, "Wtime", turn * 1000 - 500, turn * 1000 - 500, OpKind.LOCAL)
        script.call(1, "Iprobe", turn * 1000, turn * 1000)
    script.call(0, "Iprobe", now + 50_000, now + 50_000)
    return script.graph()


@pytest.mark.parametrize("engine", ["fast", "simpy"])
def test_the_call_that_serves_an_access_changes_with_the_what_if(engine):
    replay = replay_of(gets_from_a_busy_rank(waits=True), FAST, engine=engine)
    assert run_time(replay) == pytest.approx(20_001 + 50_000)
    # The origin now catches every call of its target, and not every second one.
    assert run_time(replay, set={"node_speed.0": 2}) == pytest.approx(10_001 + 25_000)
    assert not other_readings(replay)


@pytest.mark.parametrize("polls_needed", [1, 2])
def test_merged_polls_serve_accesses_one_step_at_a_time(polls_needed):
    script, now = Script(), 0
    for _ in range(10):
        get = script.call(0, "Get", now + 100, now + 100)
        flush = script.call(0, "Win_flush", now + 100, now := now + 1000 * polls_needed)
        script.access(AccessKind.GET, get, flush, 8, target=1)
    script.call(0, "Iprobe", now + 50_000, now + 50_000)
    script.rows["ops"][script.call(1, "Iprobe", 30_000, 30_000)]["visits"] = 30
    replay = replay_of(script.graph(), FAST)
    assert run_time(replay) == pytest.approx(now + 50_000)
    assert run_time(replay, set={"node_speed.1": 2}) == pytest.approx(now / 2 + 50_000, abs=20)


def test_a_recorded_order_keeps_the_serving_calls():
    replay = replay_of(gets_from_a_busy_rank(waits=True), FAST, order="recorded")
    assert run_time(replay, set={"node_speed.0": 2}) == pytest.approx(20_001 + 25_000)


def test_the_machine_says_whether_the_target_has_to_help():
    direct, helped = (gets_from_a_busy_rank(waits) for waits in (False, True))
    assert run_time(replay_of(direct, FAST), machine=SOFTWARE) == pytest.approx(70_001)
    assert run_time(replay_of(helped, SOFTWARE), machine=FAST) == pytest.approx(63_020)
    # One that does not say is taken to be like the recorded one.
    silent = FAST.changed(one_sided=None)
    assert run_time(replay_of(direct), machine=silent) == pytest.approx(63_020, rel=1e-3)
    assert run_time(replay_of(helped), machine=silent) == pytest.approx(70_001, rel=1e-3)


def test_a_target_that_never_computed_leaves_it_open():
    replay = replay_of(transfers(AccessKind.GET, "Get", "Win_flush", takes=12).graph(), FAST)
    assert [doubt for doubt, _ in other_readings(replay)] == [Doubt.ONE_SIDED]


@pytest.mark.parametrize("options", [{"source_machine": FAST}, {"loggops": "L=0,o=0,g=0,G=0"}])
def test_storage_time_stays_on_any_network_and_waiting_for_a_partner_does_not(options):
    script = Script()
    for op in script.meet("File_write_at_all", (400, 100), 701):
        script.access(AccessKind.WRITE, op, op, 1000)
    replay = replay_of(script.graph(), **options)
    assert run_time(replay, machine="ideal") == pytest.approx(700, abs=1)
    assert run_time(replay, set={"cpu_speed": 4}) == pytest.approx(401, abs=1)


def writes(beside, steps):
    """Each takes 2,000 us, from its post or else from the start of its wait."""
    script, now, computing = Script(), 0, np.linspace(800, 1200, steps)
    for work in computing:
        post = script.call(0, "File_iwrite", now, now)
        wait = script.call(0, "Wait", now + work, now := now + 2000 + work * (not beside))
        script.access(AccessKind.WRITE, post, wait, 10**6)
    return replay_of(script.graph(), FAST)


def test_a_write_runs_beside_computation_or_inside_its_wait_as_the_waits_show():
    for beside, expected in ((True, 20_000), (False, 25_000)):
        replay = writes(beside, steps=10)
        assert run_time(replay, set={"cpu_speed": 2}) == pytest.approx(expected)
        assert not other_readings(replay)


def test_a_slow_first_write_does_not_speak_for_the_quick_ones():
    script, now = Script(), 0
    for wait in (1500, *[2] * 9):
        post = script.call(0, "File_iwrite", now, now)
        done = script.call(0, "Wait", now + 1000, now := now + 1000 + wait)
        script.access(AccessKind.WRITE, post, done, 10**6)
    assert run_time(replay_of(script.graph(), FAST), set={"cpu_speed": 2}) == 2500 + 9 * 502


def test_one_write_cannot_show_where_it_ran():
    replay = writes(beside=True, steps=1)
    ((doubt, other),) = other_readings(replay)
    times = [run_time(each, set={"cpu_speed": 2}) for each in (replay, other)]
    assert (doubt, times) == (Doubt.STORAGE, pytest.approx([2000, 1600]))
