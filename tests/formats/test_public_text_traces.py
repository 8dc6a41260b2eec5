"""Real Paraver, GOAL and WfFormat files, against facts that were gathered without simspt."""

import json

import pytest

import simspt
from simspt.graph.tables import EdgeKind


@pytest.fixture(scope="module")
def traces(shared):
    folder = shared / "data" / "traces"
    entries = json.loads((folder / "manifest.json").read_text())
    return {
        entry["path"].split("/")[1]: (folder / entry["path"], entry["facts"])
        for entry in entries
        if entry["format"] in ("paraver", "goal", "wfformat")
    }


def of_format(traces, name):
    found = [(path, facts) for path, facts in traces.values() if facts["format"] == name]
    assert len(found) >= 3
    return found


def test_every_trace_goes_through_info_predict_and_screen(traces):
    assert len(traces) >= 14
    for path, facts in traces.values():
        graph = simspt.load(path)
        info = simspt.info(graph)
        expected = [facts.get("ranks", 1), facts.get("p2p_messages", 0), facts.get("p2p_bytes", 0)]
        assert [info.ranks, info.messages, info.bytes] == expected, path
        assert (info.threads, info.unmatched) == (facts.get("threads", 1), 0), path
        assert info.span_s == pytest.approx(facts["wall_span_s"], abs=1e-9), path
        screening = simspt.screen(graph)
        assert screening.baseline_s == pytest.approx(simspt.predict(graph).baseline_s), path
        assert len(screening.factors), path


def test_paraver_computation_is_the_running_state(traces):
    for path, facts in of_format(traces, "paraver"):
        computation = simspt.info(path).computation_s
        assert computation == pytest.approx(facts["running_state_s"]["sum"], abs=2e-5), path


@pytest.mark.parametrize("name", ["epoch-1", "epoch-4", "epoch-16", "lulesh-8-cut-4+4"])
def test_paraver_calls_are_counted_and_collectives_joined(traces, name):
    path, facts = traces[name]
    graph = simspt.load(path)
    visits = simspt.sites(graph).sites.groupby("call").visits.sum()
    assert {call: visits[call] for call in facts["mpi_calls"]} == facts["mpi_calls"]
    calls = [graph.sites[site].call for site in graph.ops.site[graph.members.post]]
    assert {call: calls.count(call) for call in facts["collective_calls"]} == facts[
        "collective_calls"
    ]


@pytest.mark.parametrize("name", ["epoch-1", "epoch-4", "epoch-16"])
def test_epoch_on_an_ideal_network_takes_the_published_time(traces, name):
    path, facts = traces[name]
    published, measured = facts["published_pop"]["Runtime (ideal)"] / 1e6, facts["wall_span_s"]
    ideal = simspt.predict(path, machine="ideal", window="all").predicted_s
    assert ideal == pytest.approx(published, rel=0.005)
    assert measured - ideal == pytest.approx(measured - published, rel=0.25)


def test_paraver_needs_no_pcf(traces, tmp_path):
    path, _ = traces["epoch-4"]
    (tmp_path / "bare.prv.gz").write_bytes(path.read_bytes())
    bare, whole = (simspt.predict(run, machine="ideal") for run in (tmp_path / "bare.prv.gz", path))
    assert bare.predicted_s == whole.predicted_s
    assert any("bare.pcf is missing" in warning for warning in bare.warnings)


def test_paraver_sites_carry_the_caller_and_its_line(traces):
    sites = simspt.sites(traces["lulesh-8-cut-4+4"][0]).sites.set_index("name")
    send = sites.loc["CommSend:MPI_Isend:420"]
    assert (send.function, send.file, send.line) == ("CommSend", "lulesh-comm.cc", 420)


def test_serial_time_in_an_openmp_run_is_saved_in_full(traces):
    """The workers are born after 5 s, and flush their buffers at the very end."""
    graph = simspt.load(traces["imagemagick-omp4"][0])
    serial = graph.ops.work[(graph.ops.thread == 0) & (graph.ops.context < 0)].sum() / 1e9
    result = simspt.predict(graph, speedup={"omp_unlock": "100%"}, order="recorded")
    ends_at_unlock = simspt.sites(graph).sites.set_index("name").time_s["omp_unlock"]
    assert 0.01 < ends_at_unlock < serial
    assert result.baseline_s - result.predicted_s == pytest.approx(ends_at_unlock, rel=1e-3)


@pytest.mark.parametrize("name", ["epoch-1", "lulesh-8-cut-4+4", "qsort-4-2004"])
def test_a_truncated_paraver_trace_is_refused(traces, tmp_path, cli, name):
    content = traces[name][0].read_bytes()
    for end in (len(content) // 2, content.rfind(b"\n", 0, len(content) // 2) + 1):
        (tmp_path / "cut.prv").write_bytes(content[:end])
        outcome = cli("info", tmp_path / "cut.prv")
        assert outcome.status == 2
        assert "cut.prv" in outcome.err


def test_goal_statements_are_all_kept(traces):
    for path, facts in of_format(traces, "goal"):
        graph, statements = simspt.load(path), facts["statements"]
        assert (len(graph.ops), graph.ops.work.sum()) == (facts["events"], facts["calc_total"])
        assert (graph.edges.kind == EdgeKind.AFTER_END).sum() == statements["requires"]
        assert (graph.edges.kind == EdgeKind.AFTER_START).sum() == statements.get("irequires", 0)
        assert graph.receives.any_source.sum() == facts["wildcards"]


def test_workflows_have_their_critical_path_and_total_work(traces):
    for path, facts in of_format(traces, "wfformat"):
        graph = simspt.load(path)
        assert (len(graph.ops), len(graph.edges)) == (facts["tasks"], facts["edges"])
        assert graph.edges.size.sum() == facts["bytes_over_edges"]
        result = simspt.predict(graph, set={"workers": 1})
        assert result.baseline_s == pytest.approx(facts["critical_path_s_runtime_only"])
        assert result.predicted_s == pytest.approx(facts["total_work_s"])
