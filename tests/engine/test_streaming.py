"""Replay part by part, against the replay of the whole graph."""

import gc
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from simspt.engine.anchor.readings import Doubt
from simspt.engine.options import ReplayOptions
from simspt.engine.replay import Replay
from simspt.engine.run import Outputs
from simspt.engine.scenario import Scenario
from simspt.engine.streaming import StreamedReplay, drift, passes, shelf
from simspt.graph.graph import Graph
from simspt.graph.parts import in_parts
from simspt.graph.tables import Members, OpKind
from simspt.kernels import strand_loop
from simspt.machine.machine import Machine
from tests.engine.programs import random_program, with_timestamps
from tests.graph import long_runs
from tests.graph.long_runs import PATTERNS

SIZE = 400
BY_RANK = Outputs(ranks=True)
SOURCE = Machine(latency="1us", bandwidth="10GB/s")
CODE = (
    Scenario(),
    Scenario(speedup={"solve": "60%"}),
    Scenario(speedup={"pack": "-150%"}),
    Scenario(speedup={"solve@0": "-80%"}, delay={"pack": "3us"}),
)
example = cache(long_runs.example)


def both(graph, size=SIZE, **options):
    options = ReplayOptions(source_machine=SOURCE, jobs=1, **options)
    run = in_parts(graph, size)
    assert len(run) > 1
    return Replay.of(graph, options), StreamedReplay.over(run, options)


def finishes(replay, scenarios):
    return replay.responses([*map(replay.resolve, scenarios)], BY_RANK).rank_finish


@pytest.mark.parametrize("is_timed", [False, True])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_fixed_order_gives_the_answers_of_the_whole(pattern, is_timed):
    whole, streamed = both(example(pattern, is_timed), order="recorded")
    expected = finishes(whole, CODE)
    assert np.ptp(expected.max(axis=1)) > 0.2 * expected.max()
    assert finishes(streamed, CODE) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("is_timed", [False, True])
@pytest.mark.parametrize("pattern", [long_runs.mutex, long_runs.shifts])
def test_threads_at_their_own_pace_give_the_answers_of_the_whole(pattern, is_timed, monkeypatch):
    monkeypatch.setattr(shelf, "_MOST_MAPPED_BYTES", 0)
    monkeypatch.setattr(strand_loop, "_TURNS_A_CALL", 100)
    graph = example(pattern, False)
    untied = graph.ops.work * np.random.default_rng(0).uniform(1, 1.01, len(graph.ops))
    graph = graph.with_op_columns(work=untied)
    whole, streamed = both(long_runs.timed(graph) if is_timed else graph, order="free")
    assert finishes(streamed, CODE) == pytest.approx(finishes(whole, CODE), rel=1e-9)


@pytest.mark.parametrize("pattern", [long_runs.master, long_runs.mutex])
def test_a_free_order_in_step_is_within_half_a_per_cent(pattern, monkeypatch):
    monkeypatch.setattr(drift, "available", lambda: (0, "the test"))
    whole, streamed = both(example(pattern, True), order="free")
    streamed.keep_in_step()
    expected = finishes(whole, CODE).max(axis=1)
    assert finishes(streamed, CODE).max(axis=1) == pytest.approx(expected, rel=0.005)


def test_foreseen_changes_share_one_pass_and_keep_their_answers(monkeypatch):
    _, streamed = both(example(PATTERNS[0], True), order="recorded")
    networks = [Scenario(set={"latency": "30us"}), Scenario(machine="ideal")]
    asked = [networks[1], CODE[1], networks[0]]
    expected = finishes(streamed, asked)
    streamed.foresee([*map(streamed.resolve, networks)])
    assert finishes(streamed, asked) == pytest.approx(expected, rel=1e-12)
    monkeypatch.setattr(passes, "replay_of_part", None)
    assert finishes(streamed, networks[:1])[0] == pytest.approx(expected[2], rel=1e-12)


@pytest.mark.parametrize("pattern", PATTERNS[:-1])
def test_another_network_is_within_a_thousandth(pattern):
    whole, streamed = both(example(pattern, True), order="recorded")
    networks = [
        Scenario(set={"latency": "30us"}),
        Scenario(set={"bandwidth": "1MB/s"}),
        Scenario(machine="ideal"),
    ]
    assert finishes(streamed, networks) == pytest.approx(finishes(whole, networks), rel=1e-3)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_timelines_are_those_of_the_whole(pattern):
    whole, streamed = both(example(pattern, True), order="recorded")
    change, ends = whole.resolve(CODE[3]), []
    for part in streamed.timelines(change):
        ops = part.replay.graph.ops
        ends.append(np.array([ops.thread, part.timeline.call_end])[:, ops.echo < 0])
    thread, end = np.concatenate(ends, axis=1)
    assert end[np.argsort(thread, kind="stable")] == pytest.approx(whole.timeline(change).call_end)


@pytest.mark.parametrize("order", ["recorded", "free"])
def test_a_later_batch_reads_no_part_again_even_from_the_temporary_file(order, monkeypatch):
    monkeypatch.setattr(shelf, "MEMORY_BYTES", 0)
    run, read = in_parts(example(long_runs.master, True), SIZE), []
    run = replace(run, read=lambda number, part=run.read: read.append(number) or part(number))
    options = ReplayOptions(source_machine=SOURCE, order=order)
    streamed = StreamedReplay.over(run, options)
    first, reads = finishes(streamed, CODE), len(read)
    streamed._learned.exact.clear()
    assert reads == 2 * len(run)
    assert (finishes(streamed, CODE[::-1]) == first[::-1]).all()
    assert len(read) == reads


def test_a_change_that_was_answered_is_not_played_again(monkeypatch):
    _, streamed = both(example(long_runs.halo, True))
    first = finishes(streamed, CODE * 2)
    monkeypatch.setattr(passes.Passes, "cast", None)
    assert (finishes(streamed, CODE[::-1]) == first[:3:-1]).all()


def test_a_reading_that_one_part_leaves_open_begins_there(monkeypatch):
    graph = example(long_runs.halo, True)
    late = graph.members.collective == graph.members.collective.max() - 1
    kind = graph.ops.kind.copy()
    kind[graph.members.post[late]] = OpKind.UNMODELLED
    members = graph.members.take(~late)
    members = replace(members, collective=np.unique(members.collective, return_inverse=True)[1])
    monkeypatch.setattr("simspt.engine.anchor.readings._NOTABLE", 0)
    whole, streamed = both(replace(graph, ops=replace(graph.ops, kind=kind), members=members))
    changes, made, make = [*map(whole.resolve, CODE[:3])], [], passes.replay_of_part
    streamed.run_times(changes)
    monkeypatch.setattr(passes, "replay_of_part", lambda *given: made.append(1) or make(*given))
    found, expected = (
        dict(replay.other_readings(changes))[Doubt.UNMODELLED].run_times(changes)
        for replay in (streamed, whole)
    )
    assert found == pytest.approx(expected, rel=1e-9)
    assert 0 < len(made) < len(streamed.run) / 2


def test_a_full_disk_only_costs_time(monkeypatch):
    monkeypatch.setattr(shelf, "MEMORY_BYTES", 0)
    monkeypatch.setattr(shelf, "_SPARE_DISK_BYTES", 2**70)
    whole, streamed = both(example(long_runs.halo, True))
    for scenarios in (CODE[:2], CODE[2:]):
        assert finishes(streamed, scenarios) == pytest.approx(finishes(whole, scenarios))


def test_the_other_readings_are_those_of_the_whole(monkeypatch):
    graph = example(long_runs.halo, True)
    kind = np.where(
        graph.ops.site == graph.ops.site[graph.members.post[0]], OpKind.UNMODELLED, graph.ops.kind
    )
    whole, streamed = both(
        replace(graph, ops=replace(graph.ops, kind=kind), members=Members.empty())
    )
    changes = [*map(whole.resolve, CODE)]
    found = [
        {doubt: other.run_times(changes) for doubt, other in replay.other_readings(changes)}
        for replay in (whole, streamed)
    ]
    assert found[0].keys() == found[1].keys() >= {Doubt.UNMODELLED}
    assert (found[0][Doubt.UNMODELLED] < whole.run_times(changes)).any()
    assert found[1][Doubt.UNMODELLED] == pytest.approx(found[0][Doubt.UNMODELLED])

    streamed.keep_readings()
    other = dict(streamed.other_readings(changes))[Doubt.UNMODELLED]
    other.run_times(changes * 2)
    monkeypatch.setattr("simspt.engine.streaming.passes.replay_of_part", None)
    assert other.run_times(changes[::-1]) == pytest.approx(found[0][Doubt.UNMODELLED][::-1])


@pytest.mark.parametrize("scenario", [CODE[1], Scenario(set={"bandwidth": "1MB/s", "cores": 1})])
def test_a_part_is_freed_as_soon_as_it_is_replayed(scenario):
    """Arrays do not count towards a collection, so a circle would keep dozens of parts."""
    _, streamed = both(example(long_runs.halo, True))
    graphs = lambda: sum(type(each) is Graph for each in gc.get_objects())  # noqa: E731
    gc.collect()
    gc.disable()
    try:
        before = graphs()
        finishes(streamed, [scenario])
        assert graphs() == before
    finally:
        gc.enable()


@pytest.mark.parametrize("seed", range(4))
def test_random_programs_in_their_recorded_order(seed):
    graph = with_timestamps(random_program(seed, steps=120, races=seed % 2), SOURCE)
    whole, streamed = both(graph, 150, order="recorded")
    scenarios = [Scenario(speedup={f"work{n}": "70%"}, delay={"work0": "9us"}) for n in range(3)]
    assert finishes(streamed, scenarios) == pytest.approx(finishes(whole, scenarios), rel=1e-9)
