"""Small runs whose diagnosis can be worked out by hand."""

import csv
import json

import networkx as nx
import numpy as np
import pytest

import simspt
from tests.explain.runs import FREE, PLAIN, as_recorded, steps

approx = pytest.approx


def rows(frame, *columns):
    return frame[list(columns)].to_numpy().tolist()


def lost(result):
    return {name: time for name, time in result.lost_cycles_s.items() if time > 1e-15}


def test_a_straggler_is_charged_for_its_excess_and_not_for_what_it_did_last():
    usual = {"solve": "4s", "smooth": "9s"}
    result = simspt.explain(steps([usual, usual | {"solve": "7s"}, usual], rounds=2), **FREE)
    assert rows(result.root_causes, "name", "rank", "cost_s") == [["solve", 1, approx(12)]]
    assert rows(result.waits, "name", "pattern", "time_s") == [["MPI_Barrier", "collective", 12]]
    assert rows(result.critical_path, "name", "time_s", "imbalance_s") == [
        ["smooth", 18, 0],
        ["solve", 14, 4],
    ]
    assert lost(result) == approx({"computation": 84, "load_imbalance": 12})
    assert result.efficiency["load_balance"] == approx(14 / 16)
    assert result.findings["text"][0].startswith("Rank 1 is late in solve")


def test_a_rank_that_is_slow_everywhere_is_named_without_a_site():
    usual, slow = ({f"part{n}": time for n in range(20)} for time in ("4s", "5s"))
    first = simspt.explain(steps([usual, usual, slow]), **FREE).findings.iloc[0]
    assert first[["kind", "rank", "cost_s"]].tolist() == ["scattered", 2, approx(40)]


def test_work_that_one_rank_does_alone_is_insufficient_parallelism():
    usual = {"solve": "4s"}
    result = simspt.explain(steps([usual | {"output": "2s"}, usual, usual]), **FREE)
    assert lost(result) == approx({"computation": 14, "insufficient_parallelism": 4})


def test_unequal_branches_are_imbalance_and_the_shorter_has_slack():
    result = simspt.explain(steps([{"long": "10s"}, {"short": "8s"}]), **FREE)
    assert lost(result) == approx({"computation": 18, "load_imbalance": 2})
    table = result.sensitivity.query("kind == 'region'")
    assert rows(table, "name", "least_s", "tolerance_s") == [["long", 10, 0], ["short", 0, 2]]


def test_of_tied_branches_each_can_harm_and_neither_can_help():
    result = simspt.explain(steps([{"a": "5s"}, {"b": "5s"}], rounds=2), **FREE)
    table = result.sensitivity.query("kind == 'region'")
    assert rows(table, "least_s", "most_s", "visits") == [[0, 10, 2], [0, 10, 2]]


def test_a_chain_of_waits_is_charged_to_its_head():
    b = simspt.GraphBuilder(4)
    b.compute(3, "6s", name="read")
    for rank in (2, 1, 0):
        b.send(rank + 1, rank)
        b.recv(rank, rank + 1)
    result = simspt.explain(b.build(), **FREE)
    assert rows(result.waits, "pattern", "time_s") == [["late sender", 18]]
    assert rows(result.root_causes, "name", "rank", "direct_s", "indirect_s") == [
        ["read", 3, 6, 12]
    ]


def test_a_wait_is_shared_between_the_latecomers_work_and_its_own_wait():
    b = simspt.GraphBuilder(3)
    b.compute(0, "3s", name="first")
    b.send(0, 1)
    b.recv(1, 0)
    b.compute(1, "1s", name="second")
    b.send(1, 2)
    b.recv(2, 1)
    b.compute(0, "1s", name="rest")
    causes = simspt.explain(b.build(), **FREE).root_causes
    assert rows(causes, "name", "direct_s", "indirect_s") == [["first", 3, 3], ["second", 1, 0]]


def test_a_synchronous_send_waits_for_a_late_receiver():
    b = simspt.GraphBuilder(2)
    b.send(0, 1, synchronous=True)
    b.compute(1, "2s", name="busy")
    b.recv(1, 0)
    result = simspt.explain(b.build(), **FREE)
    assert rows(result.waits, "name", "pattern", "time_s") == [["MPI_Ssend", "late receiver", 2]]


def test_waiting_for_a_lock_is_synchronisation_and_is_charged_to_the_holder():
    b = simspt.GraphBuilder(1)
    worker = b.thread(0)
    for thread in (0, worker):
        with b.lock(thread, "queue"):
            b.compute(thread, "3s", name="update")
    b.compute(0, "3s", name="rest")
    result = simspt.explain(b.build(), order="recorded")
    assert rows(result.waits, "name", "pattern", "time_s") == [["queue", "lock", 3]]
    assert rows(result.root_causes, "name", "thread", "cost_s") == [["update", 0, 3]]
    assert lost(result) == approx({"computation": 9, "synchronisation": 3})
    assert result.findings["text"][0].startswith("The lock queue is held through update")


def test_a_delay_that_reorders_a_lock_parts_the_analytic_from_the_simulated_effect():
    b = simspt.GraphBuilder(1)
    for thread, name, lead, tail in ((0, "a", "1s", "0s"), (b.thread(0), "b", "2s", "9s")):
        b.compute(thread, lead, name=name)
        with b.lock(thread, "queue"):
            b.compute(thread, "4s")
        b.compute(thread, tail)
    delay = simspt.explain(b.build(), delay={"a": "2s"}).delay
    assert (delay.analytic_s, delay.simulated_s) == approx((2, -3))


def test_queueing_for_a_shared_medium_is_contention():
    b = simspt.GraphBuilder(4)
    for rank in (0, 2):
        b.send(rank, rank + 1, "1MB")
        b.recv(rank + 1, rank)
    machine = simspt.Machine(latency="0us", bandwidth="1MB/s", eager_limit="1GB", links="shared")
    result = simspt.explain(b.build(), source_machine=machine)
    assert result.predicted_s == approx(2)
    assert result.lost_cycles_s["contention"] == approx(1)
    assert result.efficiency["transfer"] == 0


def test_calls_far_slower_than_the_machine_raise_a_doubt():
    b = simspt.GraphBuilder(2)
    b.send(0, 1, 1000, synchronous=True)
    b.recv(1, 0)
    for latency, doubted in (("1us", False), ("1ms", True)):
        run = as_recorded(b.build(), simspt.Machine(latency=latency, bandwidth="1GB/s"))
        text = simspt.explain(run, source_machine=PLAIN).findings["text"][0]
        assert text.startswith("Communication takes")
        assert ("shared their cores" in text) == doubted


def test_regions_include_those_inside_them():
    b = simspt.GraphBuilder(2)
    with b.region(0, "step"), b.region(1, "step"):
        b.compute(0, "1s", name="solve")
        b.compute(1, "3s", name="solve")
        b.collective("barrier")
    regions = simspt.explain(b.build(), **FREE).regions
    assert rows(regions, "name", "depth", "computation_s", "load_imbalance_s") == [
        ["step", 0, 4, 2],
        ["solve", 1, 4, 0],
    ]


def test_a_fork_and_a_join_of_tasks():
    tasks = nx.DiGraph([("split", "a"), ("split", "b"), ("a", "merge"), ("b", "merge")])
    nx.set_node_attributes(tasks, {"split": 1, "a": 5, "b": 3, "merge": 2}, "duration_s")
    result = simspt.explain(tasks)
    assert rows(result.critical_path, "name", "time_s") == [["a", 5], ["merge", 2], ["split", 1]]
    assert result.processors == 2
    # After b, its worker idles for 4 s, while the other has run 5 s of a and 2 s of merge.
    costs = dict(rows(result.root_causes, "name", "cost_s"))
    assert costs == approx({"split": 1, "a": 4 * 5 / 7, "merge": 4 * 2 / 7})


def test_a_schedule_waits_until_the_send_starts_and_then_communicates(tmp_path):
    (tmp_path / "late.goal").write_text(
        "num_ranks 2\nrank 0 {\na: calc 10000\nb: send 1b to 1\nb requires a\n}\n"
        "rank 1 {\nc: recv 1b from 0\n}\n"
    )
    result = simspt.explain(tmp_path / "late.goal", delay={"send": "1us"})
    assert result.baseline_s == approx(10e-6 + 2.5e-6 + 2 * 1.5e-6)
    assert rows(result.waits, "name", "pattern", "time_s")[0] == [
        "recv",
        "late sender",
        approx(11e-6),
    ]
    assert rows(result.root_causes, "name", "rank")[0] == ["calc", 0]
    assert (result.delay.analytic_s, result.delay.simulated_s) == approx((1e-6, 1e-6))


def test_network_tolerance_of_a_message_that_computation_hides_at_first():
    """T = max(100, 50 + L + 1000 B / bandwidth) us."""
    b = simspt.GraphBuilder(2)
    b.compute(0, "50us")
    b.send(0, 1, 1000)
    b.compute(1, "100us")
    b.recv(1, 0)
    table = simspt.explain(b.build(), source_machine=PLAIN, network=True).network
    latency, bandwidth = rows(table, "cost_s", "limit_1", "limit_2", "limit_5")
    assert latency == approx([0, 50e-6, 51e-6, 54e-6], rel=1e-3)
    assert bandwidth == approx([0, 1000 / 50e-6, 1000 / 51e-6, 1000 / 54e-6], rel=1e-3)


def test_latency_costs_once_for_each_message_on_the_critical_path():
    b = simspt.GraphBuilder(2)
    for turn in range(10):
        b.compute(turn % 2, "9us")
        b.send(turn % 2, 1 - turn % 2)
        b.recv(1 - turn % 2, turn % 2)
    table = simspt.explain(b.build(), source_machine=PLAIN, network=True).network
    assert rows(table, "cost_s", "limit_5")[0] == approx([10e-6, 1.5e-6])
    assert np.isnan(table["limit_5"][1])


@pytest.mark.parametrize("reach", [1, 2])
@pytest.mark.parametrize("ways", [(1,), (1, -1)], ids=["one way", "both ways"])
def test_a_delay_crosses_a_ring_at_the_longest_partner_distance_a_step(reach, ways):
    ranks, step = 24, 101e-6
    b = simspt.GraphBuilder(ranks)
    shifts = [way * distance for way in ways for distance in range(1, reach + 1)]
    for _ in range(30):
        for rank in range(ranks):
            b.compute(rank, "100us", name="work")
            sends = [b.isend(rank, (rank + shift) % ranks) for shift in shifts]
            b.wait(rank, *sends, *(b.irecv(rank, (rank - shift) % ranks) for shift in shifts))
    delay = simspt.explain(b.build(), source_machine=PLAIN, delay={"work@5:2": "1ms"}).delay
    distance = np.min([way * (np.arange(ranks) - 5) % ranks for way in ways], axis=0)
    expected = (2 + np.ceil(distance / reach)) * step
    assert delay.ranks["reached_s"][distance > 0].tolist() == approx(expected[distance > 0])
    assert delay.speed_ranks_per_s == approx(reach / step, rel=0.05)
    assert delay.simulated_s == approx(1e-3)


def test_a_delay_is_absorbed_where_its_rank_used_to_wait():
    run = steps([{"long": "10s"}, {"short": "8s"}])
    delay = simspt.explain(run, delay={"short": "3s"}, **FREE).delay
    assert (delay.injected_s, delay.slack_s, delay.analytic_s) == (3, 2, 1)
    assert rows(delay.absorbed, "name", "rank", "time_s") == [["MPI_Barrier", 1, 2]]


def test_the_ideal_network_keeps_the_processors_of_the_what_if():
    result = simspt.explain(steps([{"a": "8s"}] * 2), source_machine=PLAIN, set={"cpu_speed": "x2"})
    assert result.ideal_network_s == approx(4)


@pytest.mark.parametrize("ranks", [1, 4, 16])
def test_epoch_gives_the_published_pop_efficiencies(shared, ranks):
    folder = shared / "data" / "traces"
    entries = json.loads((folder / "manifest.json").read_text())
    (entry,) = [e for e in entries if e["path"].endswith(f"epoch_{ranks}proc.prv.gz")]
    published = entry["facts"]["published_pop"]
    efficiency = simspt.explain(folder / entry["path"], window="all").efficiency
    for ours, theirs, points in (
        ("parallel", "Parallel efficiency", 0.1),
        ("load_balance", "Load balance", 0.1),
        ("communication", "Communication efficiency", 0.1),
        ("serialisation", "Serialization efficiency", 0.5),
        ("transfer", "Transfer efficiency", 0.5),
    ):
        assert 100 * efficiency[ours] == approx(published[theirs], abs=points), ours


def test_the_default_output_fits_a_screen_and_options_open_the_detail(tmp_path, cli, monkeypatch):
    usual = {"solve": "4ms", "[b]smooth\x1b[2J": "9ms"}
    steps([usual, usual | {"solve": "7ms"}, usual], rounds=5).save(run := tmp_path / "run.sspt")
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setenv("TERM", "dumb")
    lines = cli("explain", run).out.splitlines()
    assert len(lines) <= 24
    assert lines[0].startswith("1. Rank 1 is late in solve")
    detail = cli("explain", run, "--all", "--iterations", "solve", "--delay", "solve@0=5ms").out
    assert max(map(len, detail.splitlines())) <= 80
    for text in ("Root cause", "5 iterations", "latency", "Simulated", "[b]smooth\\x1b[2J"):
        assert text in detail
    found = cli("explain", run, "--json", "--csv", tmp_path / "causes.csv").json
    assert found["root_causes"][0]["rank"] == 1
    assert (
        next(csv.DictReader((tmp_path / "causes.csv").read_text().splitlines()))["name"] == "solve"
    )


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--by", "regoin", "Did you mean region"),
        ("--iterations", "solv", "Near names: solve"),
        ("--iterations", "solve", "repeats itself"),
    ],
)
def test_bad_options_are_explained(tmp_path, cli, option, value, message):
    steps([{"solve": "1s"}]).save(tmp_path / "run.sspt")
    outcome = cli("explain", tmp_path / "run.sspt", option, value)
    assert outcome.status == 2
    assert message in outcome.err


def test_a_run_of_no_length_has_nothing_to_explain(tmp_path, cli):
    steps([{"idle": "0s"}]).save(tmp_path / "run.sspt")
    assert "takes no time" in cli("explain", tmp_path / "run.sspt", "--all").out


def forked_rounds(rounds, works, spawning="0s"):
    b = simspt.GraphBuilder(1)
    for _ in range(rounds):
        b.compute(0, "2s", name="serial")
        team = [b.thread(0) for _ in works]
        for thread, time in zip(team, works, strict=True):
            b.compute(thread, time, name="work")
        b.compute(0, spawning, name="spawn")
        b.join(0, *team)
    return b.build()


def test_threads_that_come_and_go_share_processors_with_the_one_that_joins_them():
    result = simspt.explain(forked_rounds(10, ["10s", "20s"]))
    assert (result.processors, result.predicted_s) == (2, 220)
    lost = {name: time for name, time in result.lost_cycles_s.items() if time}
    assert lost == {"computation": 320, "load_imbalance": 100, "insufficient_parallelism": 20}
    assert rows(result.root_causes, "name", "cost_s") == [["work", 100], ["serial", 20]]
    assert (result.period.iterations, result.period.period_s) == (10, 22)


@pytest.mark.parametrize(("spawning", "processors"), [("1ms", 2), ("5s", 3)])
def test_a_creator_needs_a_processor_only_if_it_works_beside_its_threads(spawning, processors):
    result = simspt.explain(forked_rounds(3, ["10s", "10s"], spawning))
    assert result.processors == processors
    assert sum(result.lost_cycles_s.values()) == pytest.approx(processors * 36)
