import numpy as np
import pytest

import simspt
from simspt.engine import run as batch
from simspt.engine.run import Outputs
from tests.engine.programs import replay_of
from tests.graph import long_runs


def test_a_tape_is_written_again_only_when_it_no_longer_fits(monkeypatch):
    graph = simspt.load("model:wavefront,ranks=4")
    replay, reference = replay_of(graph, "ideal"), replay_of(graph, "ideal", engine="simpy")
    site = next(site.id for site in graph.sites if site.kind == "region")
    written, write = [], batch.write_tape
    monkeypatch.setattr(batch, "write_tape", lambda *parts: written.append(1) or write(*parts))
    by_rank = graph.op_rank.astype(int)
    steps = [
        (site, None, 1),
        (site, None, 1),
        (f"{site}@1", None, 2),
        (f"{site}@1:0", None, 3),
        (site, by_rank, 4),
        (site, by_rank, 4),
        (site, by_rank[::-1], 5),
    ]
    for target, groups, tapes in steps:
        shares = (f"{share}%" for share in range(10, 70, 10))
        changes = [replay.resolve(simspt.Scenario({target: s})) for s in shares]
        found, expected = (
            each.responses(changes, Outputs(True, groups)).columns for each in (replay, reference)
        )
        assert np.column_stack(found) == pytest.approx(np.column_stack(expected))
        assert len(written) == tapes


def test_strands_give_the_event_loops_answers_and_are_written_once_for_their_classes(monkeypatch):
    graph, written, write = long_runs.example(long_runs.shifts, False), [], batch.write_strands
    monkeypatch.setattr(batch, "write_strands", lambda dag: written.append(1) or write(dag))
    replay = replay_of(graph, "ideal", order="free")
    for site, times in (("solve", 1), ("add", 1), ("solve@0", 2)):
        changes = [replay.resolve(simspt.Scenario({site: share})) for share in ("20%", "90%")]
        expected = [replay.timeline(change).run_time for change in changes]
        monkeypatch.setattr(batch, "_WORTH_STRANDS", 0)
        assert list(replay.run_times(changes)) == expected
        assert len(written) <= times
    assert written


def test_eager_limits_that_no_message_reaches_share_a_dag():
    builder = simspt.GraphBuilder(2)
    builder.send(0, 1, 1000)
    builder.recv(1, 0)
    replay = replay_of(builder.build(), "infiniband-400g")
    limits = (simspt.Scenario(set={"eager_limit": f"{size}B"}) for size in (999, 2000, 9000))
    assert list(replay.batches([*map(replay.resolve, limits)])) == [0, 1, 1]
