"""What `screen`, `explain` and `predict` say first, and what they leave out."""

from dataclasses import replace

import pytest

import simspt
from simspt.support.text import percent
from tests.analysis.test_remedies import NETWORK, UNEVEN, halo, steps
from tests.explain.runs import FREE


def why(graph, name, **options):
    factors = simspt.screen(graph, **FREE, **options).factors
    return factors.set_index("name").why[name]


def coupled(fluid=10):
    parts = {"fluid": (fluid, 0), "contacts": (0, 7), "mesh": (0, 5)}
    return steps(*((name, lambda _, rank, t=times: t[rank]) for name, times in parts.items()))


@pytest.mark.parametrize("fluid", [10, 12])  # The second ties.
def test_the_biggest_consumer_is_told_whom_it_waits_for(fluid):
    expected = "it runs on rank 0, which waits in sum for rank 1, busy in contacts"
    assert why(coupled(fluid), "fluid") == expected


def test_a_site_that_pays_has_no_reason():
    result = simspt.screen(coupled(), **FREE)
    assert result.factors.set_index("name").why["contacts"] == ""
    assert result.conclusion.startswith("Work on contacts")
    assert result.conclusion.endswith(
        "saves nothing: it runs on rank 0, which waits in sum for rank 1, busy in contacts."
    )


def test_threads_are_told_of_the_lock_that_they_wait_for():
    b = simspt.GraphBuilder(1)
    crew = [b.thread(0) for _ in range(4)]
    for _ in range(30):
        for thread in crew:
            b.compute(thread, "2ms", name="hash")
            with b.lock(thread, "table"):
                b.compute(thread, "1ms", name="insert")
    b.join(0, *crew)
    expected = "it runs on threads 1-4, which wait for the lock table, held through insert"
    assert why(b.build(), "hash") == expected


def test_a_thread_is_told_of_the_one_that_outlasts_it():
    b = simspt.GraphBuilder(1)
    crew = [b.thread(0) for _ in range(3)]
    for thread, (name, time) in zip(crew, [("pack", 8), ("pack", 8), ("sort", 10)], strict=True):
        b.compute(thread, f"{time}ms", name=name)
    b.barrier(*crew, name="meet")
    b.join(0, *crew)
    expected = "it runs on threads 1 and 2, which wait in meet for thread 3, busy in sort"
    assert why(b.build(), "pack") == expected


def test_a_task_is_told_of_the_critical_path(tmp_path):
    (path := tmp_path / "tasks.csv").write_text("name,time,after\nbig,5s,\na,4s,\nb,3s,a\n")
    reasons = simspt.screen(path).factors.set_index("name").why
    assert reasons["big"] == "it is off the critical path, which runs through a"


def test_the_answer_comes_first_and_the_method_only_on_request(cli, tmp_path):
    graph = steps(UNEVEN, ("pack", lambda *_: 1), ("speck", lambda *_: 0.001))
    hint = "Stripped, so only exported functions have names: app. Build with -g for all."
    replace(graph, notes=replace(graph.notes, warnings=(hint,))).save(run := tmp_path / "run.sspt")
    openings = {"screen": "Work on solve", "explain": "1. Rank 0 is late", "predict": "The what-if"}
    for command, opening in openings.items():
        words = command, run, "--source-machine", "ideal", "--speedup", "pack=10%"
        brief, full = cli(*words), cli(*words, "--verbose")
        assert brief.out.startswith(opening)
        assert ("Method:" in brief.out, "Method:" in full.out) == (False, True)
        assert (hint in brief.err, hint in full.err) == (False, True)
        assert hint in cli(*words, "--json").json["warnings"]
    assert hint in cli("info", run).err
    brief, full = (cli("screen", run, *more).out for more in ([], ["--verbose"]))
    assert "Balance solve over the ranks" in brief
    for small_print in ("by 100%", "speck"):
        assert (small_print in brief, small_print in full) == (False, True)


def test_a_finding_and_the_legend_give_one_figure_for_communication():
    b = simspt.GraphBuilder(3)
    for _ in range(4):  # Rank 2 waits for a transfer that it has no part in.
        b.send(0, 1, "90kB")
        b.recv(1, 0)
        b.collective("barrier")
    for graph in (b.build(), halo()):
        result = simspt.explain(graph, source_machine=NETWORK)
        lost = result.lost_cycles_s
        text = result.findings.set_index("kind").text["communication"]
        share = percent(lost["communication"], sum(lost.values()))
        assert text.startswith(f"Communication takes {share} of processor time")


def test_uneven_steps_with_even_totals_have_two_names(cli, tmp_path):
    in_turn = ("solve", lambda step, rank: (4, 2)[(rank + step) % 2])
    for phase, is_moving in ((in_turn, True), (UNEVEN, False)):
        steps(phase).save(run := tmp_path / f"{is_moving}.sspt")
        text = cli("explain", run, "--source-machine", "ideal").out
        assert "waiting for uneven work" in text
        assert "imbalance" not in text
        assert ("load balance 100.0%" in text, "compares totals" in text) == (is_moving,) * 2


def test_a_stall_in_one_recording_of_three_is_no_finding():
    even = steps(("solve", lambda step, rank: 3))
    stalled = steps(("solve", lambda step, rank: 3 + 9 * (step == rank == 1)))
    assert simspt.explain(stalled, **FREE).findings.kind[0] == "waiting"
    result = simspt.explain(replace(even, repeats=(even, stalled)), **FREE)
    assert list(result.findings.kind) == ["none"]


def test_ranks_that_wait_in_different_places_are_told_apart():
    b = simspt.GraphBuilder(2)
    for _ in range(6):
        b.compute(1, "8ms", name="force")
        b.send(1, 0, 8)
        for rank in range(2):
            b.compute(rank, "2ms", name="interior")
        b.recv(0, 1, name="forces")
        b.compute(0, "4ms", name="output")
        b.collective("barrier", name="meet")
    reason = why(b.build(), "interior")
    assert "rank 0 waits in forces for rank 1, busy in force" in reason
    assert "rank 1 waits in meet for rank 0, busy in output" in reason


def test_the_waiting_for_a_lock_is_one_finding():
    b = simspt.GraphBuilder(1)
    crew = [b.thread(0) for _ in range(2)]
    for thread in crew * 30:
        b.compute(thread, "1ms", name="hash")
        with b.lock(thread, "table"):
            b.compute(thread, "2ms", name="insert")
    b.join(0, *crew)
    findings = simspt.explain(b.build(), **FREE).findings
    assert findings.text[0].startswith("The lock table is held through insert")
    assert "synchronisation" not in list(findings.kind)


def test_a_plan_by_call_speaks_of_the_computation_before_it(cli, tmp_path):
    b = simspt.GraphBuilder(2)
    b.compute(0, "10ms")
    b.send(0, 1, 8, name="give")
    b.compute(1, "6ms")
    b.recv(1, 0, name="take")
    b.build().save(run := tmp_path / "run.sspt")
    text = " ".join(cli("screen", run, "--by", "call", "--source-machine", "ideal").out.split())
    assert "Speed up the computation before give by 40%, until the computation before take" in text
    assert "The computation before take gains little" in text


def test_the_real_check_leaves_out_a_site_that_gains_nothing():
    graph = coupled(fluid=8)
    graph = replace(graph, notes=replace(graph.notes, provenance={"command": ["./app"]}))
    result = simspt.screen(graph, **FREE)
    contacts = result.factors.set_index("name").id["contacts"]
    assert result.verify_command == f"simspt verify RUN.sspt --speedup {contacts}=57% -- ./app"


def test_a_large_run_gets_the_same_answers_from_fewer_replays(monkeypatch):
    p = simspt.Program(4)
    for _ in range(3):
        p.compute("1ms", 1 + (p.rank == 3), name="solve")
        for to, source in p.neighbours(2):
            p.sendrecv(to, source, "200kB", name="halo")
        p.collective("barrier")
        p.compute("1ms", 1.0 * (p.rank == 0), name="plan")
        p.compute("600us", 1.0 * (p.rank == 1), name="log")
        p.collective("allreduce", 8)
    monkeypatch.setattr("simspt.analysis.screen.experiment._SMALL_GRAPH", 0)
    quick = simspt.screen(p.build())
    for module in ("measurement", "plan"):
        monkeypatch.setattr(f"simspt.analysis.screen.{module}.pays_throughout", lambda *_: False)
    full = simspt.screen(p.build())
    ceilings = quick.factors.set_index("name").ceiling_s
    assert ceilings[["plan", "log"]].tolist() == pytest.approx([1.2e-3, 0], abs=1e-5)
    assert quick.factors.ceiling_s.tolist() == pytest.approx(full.factors.ceiling_s.tolist())
    assert quick.plan.speedup.tolist() == full.plan.speedup.tolist()
    assert quick.scenarios < full.scenarios
