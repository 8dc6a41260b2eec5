"""LogGOPSim's rules, against its own finish times and against the rules worked by hand."""

import json

import numpy as np
import pytest

import simspt
from simspt.engine.run import Evaluator, Method, Outputs
from simspt.engine.scenario import Change
from tests.engine.programs import replay_of


def finish_ns(run, **options):
    return np.array(simspt.predict(run, **options).rank_finish_s) * 1e9


@pytest.mark.parametrize("engine", ["fast", "simpy"])
def test_tie_free_schedules_finish_as_in_loggopsim(shared, engine):
    folder = shared / "data" / "loggops"
    entries = [e for e in json.loads((folder / "expected.json").read_text()) if e["tie_free"]]
    wrong = []
    for entry in entries:
        loggops = ",".join(f"{name}={value}" for name, value in entry["params"].items())
        finish = finish_ns(folder / entry["file"], loggops=loggops, engine=engine)
        if np.abs(finish - entry["finish_ns"]).max() > 0.01:
            wrong.append((entry["file"], loggops))
    assert entries
    assert not wrong


def schedule(tmp_path, *ranks):
    blocks = (
        f"rank {rank} {{\n{text.replace('; ', chr(10))}\n}}" for rank, text in enumerate(ranks)
    )
    path = tmp_path / "schedule.goal"
    path.write_text("\n".join([f"num_ranks {len(ranks)}", *blocks, ""]))
    return path


@pytest.mark.parametrize("engine", ["fast", "simpy"])
@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        # An empty message costs as much as one byte.
        (("send 0b to 1", "recv 0b from 0"), [1500, 5500]),
        # A dependency between CPUs carries time.
        (("a: calc 1000; b: calc 10 cpu 1; b requires a",), [1010]),
        # The receiver's own CPU absorbs, whichever the sender named.
        (("send 1b to 1 cpu 1", "calc 9000; recv 1b from 0"), [1500, 10500]),
        # The sender's size decides the protocol, and the sender is done at the match.
        (
            ("send 65537b to 1", "a: calc 500000 cpu 1; b: recv 1b from 0; b requires a"),
            [500000, 500000],
        ),
    ],
)
def test_loggopsims_quirks_are_not_imitated(tmp_path, engine, ranks, expected):
    assert finish_ns(schedule(tmp_path, *ranks), engine=engine) == pytest.approx(expected)


def test_delays_and_settings_apply_to_a_schedule(tmp_path):
    path = schedule(tmp_path, "a: calc 100; b: send 1b to 1; b requires a", "recv 1b from 0")
    assert finish_ns(path, delay={"send": "1us"}) == pytest.approx([2600, 6600])
    assert finish_ns(path, speedup={"calc": "50%"}, set={"latency": "x2"}) == pytest.approx(
        [1550, 8050]
    )
    assert finish_ns(path, machine="ideal", loggops="O=5") == pytest.approx([100, 100])


@pytest.mark.parametrize("engine", ["fast", "simpy"])
@pytest.mark.parametrize(
    ("ranks", "message"),
    [
        (
            ("recv 1b from 1 tag 7", "send 1b to 0"),
            r"rank 0 \(line 3\) awaits a message from rank 1 with tag 7",
        ),
        (("send 70000b to 1", "calc 1"), r"rank 0 \(line 3\) awaits a receive on rank 1"),
        (("send 1b to 1", "calc 1"), r"rank 1 never receives that of send on rank 0 \(line 3\)"),
    ],
)
def test_a_schedule_that_cannot_finish_is_an_error_with_the_line(tmp_path, engine, ranks, message):
    with pytest.raises(simspt.SimsptError, match=message):
        simspt.predict(schedule(tmp_path, *ranks), engine=engine)


def test_a_run_in_program_order_can_be_replayed_under_loggops():
    builder = simspt.GraphBuilder(16)
    builder.collective("barrier")
    # LogGOPSim's README gives this time for a dissemination among 16 processes.
    assert finish_ns(builder.build(), loggops="") == pytest.approx([22000] * 16)


def test_the_short_loop_agrees_with_the_general_one_on_ties_too(shared):
    folder = shared / "data" / "loggops"
    slower = simspt.Scenario(speedup={"calc@0": "-30%"}, delay={"calc": "7ns"}, set={"gap": "0"})
    for entry in json.loads((folder / "expected.json").read_text()):
        loggops = ",".join(f"{name}={value}" for name, value in entry["params"].items())
        replay = replay_of(simspt.load(folder / entry["file"]), loggops=loggops)
        changes = [Change(), replay.resolve(slower)]
        general = [replay.timeline(change).rank_finish for change in changes]
        short = replay.responses(changes, Outputs(ranks=True))
        several = replay.graph.origins.cpu.any() or replay.graph.origins.nic.any()
        assert several or short.methods == (Method(Evaluator.SCHEDULE_LOOP),)
        assert (short.rank_finish == general).all(), entry["file"]
