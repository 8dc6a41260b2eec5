import numpy as np
import pytest

import simspt
from simspt.engine import run as batch
from simspt.engine.run import Outputs
from tests.engine.programs import replay_of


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
