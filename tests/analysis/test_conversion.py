import gzip
import json
from collections import defaultdict

import networkx as nx
import pandas as pd
import pytest

import simspt
from tests.formats.programs import NETWORK, random_program, timed_program

FREE = "L=0,o=0,g=0,G=0,O=0"
WHAT_IF = {"speedup": {"a": "30%"}, "delay": {"b@1": "70us"}, "set": {"latency": "x10"}}


def events_of(path):
    """The events by phase, once every slice is known to nest and every arrow to end in a slice."""
    events = defaultdict(list)
    for event in json.loads(path.read_text())["traceEvents"]:
        events[event["ph"]].append(event)
    tracks = defaultdict(list)
    for event in events["X"]:
        start = round(event["ts"] * 1e3)
        tracks[event["pid"], event["tid"]].append((start, start + round(event["dur"] * 1e3)))
    for spans in tracks.values():
        open_until = []
        for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
            open_until = [until for until in open_until if until > start]
            assert all(start <= end <= until for until in open_until)
            open_until.append(end)
    for event in events["s"] + events["f"]:
        at = round(event["ts"] * 1e3)
        assert any(start <= at <= end for start, end in tracks[event["pid"], event["tid"]])
    assert [e["id"] for e in events["s"]] == [e["id"] for e in events["f"]]
    return events


def last_moment_s(events):
    return max(event["ts"] + event["dur"] for event in events["X"]) / 1e6


@pytest.mark.parametrize("seed", range(6))
def test_a_predicted_run_replays_to_its_prediction(tmp_path, seed):
    run = timed_program(seed, tmp_path)
    predicted = simspt.predict(run, **WHAT_IF).predicted_s
    assert simspt.convert(run, tmp_path / "out.sspt", **WHAT_IF).predicted_s == predicted
    assert simspt.info(tmp_path / "out.sspt").span_s == pytest.approx(predicted)
    assert simspt.predict(tmp_path / "out.sspt").baseline_s == pytest.approx(predicted)
    assert predicted != pytest.approx(run.span_ns / 1e9)


@pytest.mark.parametrize("seed", range(6))
def test_goal_keeps_the_dependencies_of_a_program(tmp_path, seed):
    """With free messages only the dependencies decide the run time.

    A broadcast would differ, as its tree makes ranks wait for others than the root.
    """
    program = random_program(seed, broadcasts=False)
    simspt.convert(program, tmp_path / "out.goal")
    ideal = simspt.predict(program, machine="ideal").predicted_s
    assert simspt.predict(tmp_path / "out.goal", loggops=FREE).baseline_s == pytest.approx(
        ideal, rel=1e-9
    )


def test_goal_gives_threads_their_own_cpus(tmp_path):
    program = simspt.GraphBuilder(1)
    program.compute(0, "1ms")
    worker = program.thread(0)
    program.compute(0, "2ms")
    program.compute(worker, "5ms")
    program.barrier(0, worker)
    program.compute(0, "4ms")
    program.compute(worker, "3ms")
    program.join(0, worker)
    program.compute(0, "1ms")
    simspt.convert(program.build(), tmp_path / "out.goal")
    assert simspt.predict(tmp_path / "out.goal").baseline_s == pytest.approx(11e-3)


def test_sends_that_were_eager_do_not_deadlock_in_goal(shared, tmp_path):
    simspt.convert(shared / "data/traces/paraver/qsort-4-2004", tmp_path / "out.goal")
    assert simspt.predict(tmp_path / "out.goal").baseline_s > 0.08


@pytest.mark.parametrize("seed", range(3))
def test_perfetto_shows_regions_calls_and_every_message(tmp_path, seed):
    run = timed_program(seed, tmp_path)
    simspt.convert(run, tmp_path / "out.json")
    events = events_of(tmp_path / "out.json")
    assert sorted(e["args"]["bytes"] for e in events["s"]) == sorted(run.sends.size)
    assert last_moment_s(events) == pytest.approx(run.span_ns / 1e9, abs=1e-9)
    names = [event["name"] for event in events["X"]]
    assert names.count("step") == names.count("a") + names.count("b") == 25 * run.ranks
    predicted = simspt.convert(run, tmp_path / "out.json", **WHAT_IF).predicted_s
    events = events_of(tmp_path / "out.json")
    assert last_moment_s(events) == pytest.approx(predicted, abs=1e-9)
    assert {e["dur"] for e in events["X"] if e["name"] == "delay"} == {70}


def test_perfetto_spreads_overlapping_tasks_over_lanes(tmp_path):
    name = '"}]</script>\n'
    tasks = nx.DiGraph([(name, "b"), (name, "c"), (name, "d")])
    nx.set_node_attributes(tasks, "1s", "duration")
    for workers, seconds in ((3, 2), (2, 3)):
        simspt.convert(tasks, tmp_path / "out.json", set={"workers": workers})
        events = events_of(tmp_path / "out.json")
        assert {event["name"] for event in events["X"]} == set(tasks)
        assert (len({e["tid"] for e in events["X"]}), last_moment_s(events)) == (workers, seconds)
        assert len(events["s"]) == 3


def test_a_schedule_is_timed_by_replaying_it(shared, tmp_path):
    run = shared / "data/loggops/stencil_r4_s1.goal"
    result = simspt.convert(run, tmp_path / "out.json")
    events = events_of(tmp_path / "out.json")
    assert len(events["s"]) == simspt.info(run).messages
    assert result.predicted_s == simspt.predict(run).baseline_s
    simspt.convert(run, tmp_path / "out.json.gz")
    assert (
        gzip.decompress((tmp_path / "out.json.gz").read_bytes())
        == (tmp_path / "out.json").read_bytes()
    )
    simspt.convert(run, tmp_path / "out.csv", set={"latency": "1ms"}, table="messages")
    messages = pd.read_csv(tmp_path / "out.csv")
    assert (messages.received_s - messages.sent_s).min() >= 1e-3


def test_csv_and_parquet_hold_the_same_table(tmp_path, cli):
    graph = timed_program(0, tmp_path)
    for name in ("out.csv", "out.parquet"):
        result = cli(
            "convert", tmp_path / "timed.sspt", tmp_path / name, "--table", "messages", "--json"
        )
        assert (result.json["table"], result.json["predicted_s"]) == ("messages", None)
    table = pd.read_parquet(tmp_path / "out.parquet")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "out.csv"), table, check_dtype=False)
    assert table.bytes.sum() == graph.sends.size.sum()


def test_a_format_without_times_says_so(tmp_path):
    result = simspt.convert(random_program(0), tmp_path / "out.goal", machine=NETWORK)
    assert any("no timestamps" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["out.otf2"], "End it in .sspt"),
        (["out.csv", "--table", "mesages"], "Did you mean messages"),
        (["out.goal", "--table", "sites"], "--table goes with"),
        (["out.csv", "--to", "perfeto"], "Did you mean perfetto"),
        (["in.goal"], "is an input"),
        (["missing/out.csv"], "folder does not exist"),
        (["out.csv", "--speedup", "nothing=5%"], "nothing"),
    ],
)
def test_bad_usage_writes_nothing(tmp_path, monkeypatch, cli, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.goal").write_text("num_ranks 1\nrank 0 {\ncalc 5\n}\n")
    outcome = cli("convert", "in.goal", *arguments)
    assert (outcome.status, [path.name for path in tmp_path.iterdir()]) == (2, ["in.goal"])
    assert message in outcome.err
