import networkx as nx
import pytest

import simspt


@pytest.mark.parametrize("engine", ["fast", "simpy"])
@pytest.mark.parametrize(("workers", "expected"), [(None, 5), (6, 5), (3, 8), (2, 11), (1, 20)])
def test_a_fork_join_takes_its_tasks_in_waves(engine, workers, expected):
    graph = nx.DiGraph()
    graph.add_nodes_from(["fork", "join"], duration="1s")
    graph.add_nodes_from(range(6), duration="3s")
    graph.add_edges_from(edge for task in range(6) for edge in (("fork", task), (task, "join")))
    settings = {"workers": workers} if workers else {}
    assert simspt.predict(graph, set=settings, engine=engine).predicted_s == pytest.approx(expected)


@pytest.mark.parametrize("engine", ["fast", "simpy"])
def test_a_named_worker_runs_one_task_at_a_time(tmp_path, engine):
    path = tmp_path / "tasks.csv"
    path.write_text("name,duration,predecessors,worker\na,2s,,gpu\nb,3s,,gpu\nc,4s,,cpu\nd,1s,b,\n")
    assert simspt.predict(path, engine=engine).predicted_s == pytest.approx(6)


def test_each_task_is_a_visit_to_its_category(tmp_path):
    path = tmp_path / "tasks.csv"
    path.write_text("name,duration,after,category\na,1s,,io\nb,10s,a,cc\nc,0,b,cc\nd,2s,a,cc\n")
    assert simspt.sites(path).sites.set_index("name").visits[["cc", "io", "b"]].tolist() == [
        3,
        1,
        1,
    ]
    for what_if in ({"delay": {"cc": "5s"}}, {"set": {"site_transfer.cc": "5s"}}):
        assert simspt.predict(path, **what_if).predicted_s == pytest.approx(11 + 2 * 5)
    assert simspt.predict(path, delay={"cc@0:0": "5s"}).predicted_s == pytest.approx(11 + 5)
    screened = simspt.screen(path, factor="cc", treatment="1s")
    assert screened.factors.effect_s.tolist() == [pytest.approx(2)]
