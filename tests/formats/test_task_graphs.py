import csv
import json
import random
from datetime import timedelta

import networkx as nx
import pytest

import simspt
from simspt.support.errors import InputError

PLAIN = 'name,duration (ms),predecessors\nload,1500.5,\nfit é,20,load\nplot,3000,"load,fit é"\n'


def load_text(folder, content, name="tasks.csv"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return simspt.load(folder / name)


def contents(graph):
    names = [graph.sites[site].name for site in graph.ops.site]
    links = {
        (names[a], names[b]) for a, b in zip(graph.edges.source, graph.edges.target, strict=True)
    }
    return dict(zip(names, graph.ops.work.round().tolist(), strict=True)), links


def workflow(durations, links):
    tasks = [
        {
            "name": name,
            "id": name,
            "parents": [a for a, b in links if b == name],
            "children": [b for a, b in links if a == name],
        }
        for name in durations
    ]
    runs = [{"id": name, "runtimeInSeconds": ms / 1e3} for name, ms in reversed(durations.items())]
    parts = {"specification": {"tasks": tasks}, "execution": {"tasks": runs}}
    return {"schemaVersion": "1.5", "workflow": parts}


@pytest.mark.parametrize("seed", range(10))
def test_three_forms_of_a_random_dag_take_its_longest_path(tmp_path, seed):
    rng = random.Random(seed)
    names = [f"task {number}" for number in range(rng.randint(1, 30))]
    links = {(a, b) for i, b in enumerate(names) for a in names[:i] if rng.random() < 0.15}
    durations = {name: rng.randint(0, 999) for name in rng.sample(names, len(names))}
    digraph = nx.DiGraph(list(links))
    digraph.add_nodes_from((name, {"duration": f"{ms}ms"}) for name, ms in durations.items())
    with (tmp_path / "tasks.csv").open("w", newline="") as file:
        writer = csv.writer(file, delimiter=rng.choice(",;\t"))
        writer.writerow(["Task", "Duration_ms", "Depends on"])
        writer.writerows(
            [n, ms, rng.choice(",;").join(digraph.pred[n])] for n, ms in durations.items()
        )
    (tmp_path / "flow.json").write_text(json.dumps(workflow(durations, sorted(links))))
    weighted = nx.DiGraph([("start", name) for name in names] + list(links))
    nx.set_edge_attributes(weighted, {(a, b): durations[b] for a, b in weighted.edges}, "weight")
    longest = nx.dag_longest_path_length(weighted) / 1e3
    for run in (digraph, tmp_path / "tasks.csv", tmp_path / "flow.json"):
        assert contents(simspt.load(run)) == ({n: ms * 1e6 for n, ms in durations.items()}, links)
        assert simspt.predict(run).baseline_s == pytest.approx(longest)
    simspt.convert(digraph, tmp_path / "tasks.goal")
    assert simspt.predict(tmp_path / "tasks.goal").baseline_s == pytest.approx(longest)


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.encode("cp1252"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace("\n", ",,\r\n,,\r\n"),
        "Plan, with time and tasks\n\n" + PLAIN,
        "# a comment\n" + PLAIN + "# another\n",
        PLAIN + "Total,4520.5,\n",
        "sep=;\nNAME;TIME [MS];AFTER\nload;1.500,5;-\nfit é;20;LOAD\nplot;3.000;load, fit é",
        "after\ttask\ttime\n\tload\t1.5005 s\nload\tfit é\t20000µs\nload;fit é\tplot\t0:00:03\n",
        'name, seconds, deps\nload, 1.5005\n"fit é" , 2e-2 , load\nplot, 3, "[load, \'fit é\']"',
        PLAIN.replace(" (ms),predecessors\n", ",predecessors\n,(ms),\n"),
        'id,name,duration_ms,depends_on\n1,load,"1,500.5",\n2,fit é,20,1.0\n3,plot,"3,000",1 2\n',
    ],
)
def test_a_table_is_read_however_it_was_saved(tmp_path, content):
    durations = {"load": 1500.5e6, "fit é": 20e6, "plot": 3000e6}
    links = {("load", "fit é"), ("load", "plot"), ("fit é", "plot")}
    assert contents(load_text(tmp_path, content)) == (durations, links)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (" (ms)", "", "line 2: .*needs a unit"),
        ("1500.5", '"1,500"', "line 2: 1,500 is ambiguous"),
        (",20,", ',"2,5",', "line 3: .*decimal mark"),
        (",20,", ",-20,", "line 3: '-20' is not a duration"),
        (",20,", ",,", "line 3: '' is not a duration"),
        (",20,", ",1:30,", "line 3: '1:30' is not a duration.*ambiguous"),
        (",20,", ",15min 2h,", "line 3: .*from the largest down"),
        (",20,", ",1e999,", "line 3: .*from 0 to 30 years"),
        ("20,load", "20,laod", "line 3: .*'laod' is not a task. Did you mean load"),
        ("1500.5,", "1500.5,plot", r"cycle: load \(line 2\) needs plot \(line 4\) needs"),
        ("plot", "load", "line 3: .*line 2 or 4"),
        ('"load,fit é"', "load,fit é", "line 4: .*more cells than the header"),
        ('é"', "é", "line 4: A quoted cell"),
        ("predecessors", "links", "line 1: No column is headed 'predecessors'"),
        ("predecessors", "after,needs", "line 1: .*could each be"),
        ('é"\n', 'é"\nTotal,7,\n', "line 5: .*task or a row of totals"),
    ],
)
def test_faults_and_ambiguities_are_named(tmp_path, old, new, message):
    with pytest.raises(InputError, match=rf"tasks\.csv.*{message}"):
        load_text(tmp_path, PLAIN.replace(old, new))


def test_a_named_worker_runs_one_task_at_a_time(tmp_path):
    text = "name,duration,after,worker,owner\na,2s,,gpu,Ann\nb,3s,,GPU,\nc,4s,,,\nd,4s,,,\n"
    graph = load_text(tmp_path, text)
    assert simspt.predict(graph).baseline_s == 5
    assert dict(graph.notes.ignored) == {"cells of the column 'owner'": 1}


def test_a_category_is_a_site_above_its_tasks():
    digraph = nx.DiGraph([(1, 2), (2, 3)])
    digraph.add_node(1, duration_s=2, category="solve")
    digraph.add_node(2, duration=timedelta(seconds=4), category="solve")
    digraph.add_node(3, duration="1s")
    assert simspt.predict(digraph, speedup={"solve": "50%"}).predicted_s == pytest.approx(4)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({}, "has no duration"),
        ({"duration": 5}, "needs a unit"),
        ({"duration_s": float("nan")}, "needs a duration"),
        ({"duration_s": 1, "duration_ms": 5}, "duration_s and duration_ms"),
    ],
)
def test_a_node_needs_one_duration_with_a_unit(attributes, message):
    digraph = nx.DiGraph()
    digraph.add_node("a", **attributes)
    with pytest.raises(InputError, match=f"'a'.*{message}"):
        simspt.load(digraph)


def test_older_workflows_keep_run_times_with_their_tasks(tmp_path):
    file = {"name": "f", "sizeInBytes": 10}
    tasks = [
        {"name": "a", "runtime": "2", "parents": [], "files": [{**file, "link": "output"}]},
        {"name": "b", "runtime": 3, "parents": ["a"], "files": [{**file, "link": "input"}]},
    ]
    content = {"schemaVersion": "1.2", "workflow": {"makespan": 9, "jobs": tasks}}
    graph = load_text(tmp_path, json.dumps(content), "flow.json")
    assert contents(graph) == ({"a": 2e9, "b": 3e9}, {("a", "b")})
    assert (graph.span_ns, graph.edges.size.tolist()) == (9e9, [10])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.002", '"soon"', r"execution.tasks\[0\].runtimeInSeconds must be a number"),
        ("0.002", "NaN", "must be a number"),
        ('"parents": ["a"]', '"parents": ["x"]', r"tasks\[1\].parents\[0\] names 'x'"),
        ('"parents": []', '"parents": ["b"]', "cycle: a needs b needs a"),
        ('"id": "b", "run', '"id": "c", "run', r"\('b'\) has no run time"),
        ('"execution"', '"other"', "has no 'execution'"),
        ('"1.5"', '"2.0"', "reads versions 1.x"),
        ("}}}", "", "line 1: The JSON is damaged"),
        ('"1.5"', "[" * 5000, "limit of 64 levels"),
    ],
    ids=range(9),
)
def test_workflow_faults_name_their_place(tmp_path, old, new, message):
    text = json.dumps(workflow({"a": 1, "b": 2}, [("a", "b")]))
    with pytest.raises(InputError, match=rf"flow\.json.*{message}"):
        load_text(tmp_path, text.replace(old, new), "flow.json")


def test_subtotals_and_averages_are_not_tasks(tmp_path):
    rows = "a,1,\nb,2,\nSubtotal,3,\nc,6,b\nd,3,c\nSubtotal,9,\nTotal,12,\nAverage,3,\n"
    graph = load_text(tmp_path, "name,duration (s),predecessors\n" + rows)
    durations = {"a": 1e9, "b": 2e9, "c": 6e9, "d": 3e9}
    assert contents(graph) == (durations, {("b", "c"), ("c", "d")})
    assert len(graph.notes.repairs) == 4


def test_a_list_that_spills_into_the_next_column_is_pointed_out(tmp_path):
    header = "name,duration (s),predecessors,worker\n"
    graph = load_text(tmp_path, header + "a,1,\nb,2,\nc,3,a,b\n")
    assert "line 4, the task 'b' stands in the column 'worker'" in graph.notes.warnings[0]
    assert not load_text(tmp_path, header + "gpu,1,,gpu\nc,3,gpu,gpu\n").notes.warnings


def test_clock_times_as_slurm_and_spreadsheets_write_them(tmp_path):
    graph = load_text(tmp_path, "Task,Duration (hh:mm:ss),After\na,0:01:00,\nb,1-02:00:00,a\n")
    assert contents(graph)[0] == {"a": 60e9, "b": 26 * 3600e9}


def test_the_first_wfformat_names_a_category_only_in_the_task(tmp_path):
    jobs = [{"name": f"blast_ID00000{n}", "runtime": n} for n in (1, 2)]
    graph = load_text(tmp_path, json.dumps({"schemaVersion": "1.0", "workflow": {"jobs": jobs}}))
    assert simspt.predict(graph, speedup={"blast": "50%"}).predicted_s == 1


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("2h 15min", 8100), ("1:30:00", 5400), ("1 day, 0:00:01", 86401), ("PT1M30S", 90)],
)
def test_every_form_reads_a_time_in_several_units(tmp_path, text, seconds):
    digraph = nx.DiGraph()
    digraph.add_node("a", duration=text)
    for graph in (
        simspt.load(digraph),
        load_text(tmp_path, f'name,duration (ms),after\na,"{text}",\n'),
        load_text(tmp_path, f'digraph {{ a [duration="{text}"] }}'),
        load_text(tmp_path, f'digraph {{ a [label="a\\n{text}"] }}'),
    ):
        assert contents(graph)[0] == {"a": seconds * 1e9}


@pytest.mark.parametrize(("pattern", "seconds"), [("h:mm", 5400), ("mm:ss", 90)])
def test_a_heading_can_say_what_a_short_clock_time_means(tmp_path, pattern, seconds):
    graph = load_text(tmp_path, f"name,duration ({pattern}),after\na,1:30,\n")
    assert contents(graph)[0] == {"a": seconds * 1e9}


def test_a_transfer_without_a_run_time_passes_its_dependency_on(tmp_path):
    tasks = [
        {"name": "a", "type": "compute", "runtimeInSeconds": 2, "parents": []},
        {"name": "copy", "type": "transfer", "writtenBytes": 2**20, "parents": ["a"]},
        {"name": "b", "type": "compute", "runtimeInSeconds": 3, "parents": ["copy"]},
    ]
    content = {"schemaVersion": "1.4", "workflow": {"tasks": tasks}}
    graph = load_text(tmp_path, json.dumps(content))
    assert simspt.predict(graph).baseline_s == 5
    assert graph.edges.size.tolist() == [0, 2**20]
    assert "no run time for copy, so replay counts none for moving 1 MiB" in graph.notes.warnings[0]
    tasks[1]["runtimeInSeconds"] = 4
    graph = load_text(tmp_path, json.dumps(content))
    assert simspt.predict(graph, speedup={"transfer": "50%"}).predicted_s == 7
    assert not graph.notes.warnings
    del tasks[2]["runtimeInSeconds"]
    with pytest.raises(InputError, match=r"tasks\[2\] has no 'runtimeInSeconds'"):
        load_text(tmp_path, json.dumps(content))


def test_a_transfer_may_be_missing_from_the_execution(tmp_path):
    content = workflow({"a": 1000, "copy": 0, "b": 2000}, [("a", "copy"), ("copy", "b")])
    content["workflow"]["specification"]["tasks"][1]["type"] = "transfer"
    del content["workflow"]["execution"]["tasks"][1]
    assert simspt.predict(load_text(tmp_path, json.dumps(content))).baseline_s == 3


def test_tasks_that_depend_on_none_are_pointed_out_and_nothing_is_blamed(tmp_path):
    content = workflow({"a": 1000, "b": 3000}, [])
    content["workflow"]["execution"]["makespanInSeconds"] = 4
    for text in (
        json.dumps(content),
        "name,time,after\na,1s,\nb,3s,\n",
        "digraph { a [time=1s]; b [time=3s] }",
    ):
        explanation = simspt.explain(load_text(tmp_path, text))
        assert explanation.warnings[0].startswith("No task depends on another")
        assert "queue" not in " ".join(explanation.warnings)
        assert explanation.findings["kind"].tolist() == ["dependencies"]
    assert not load_text(tmp_path, "name,time,after\na,1s,\n").notes.warnings


def test_files_give_the_dependencies_where_no_task_lists_any(tmp_path):
    content = workflow({"a": 1000, "b": 3000}, [])
    first, second = content["workflow"]["specification"]["tasks"]
    first["outputFiles"] = second["inputFiles"] = ["mesh"]
    graph = load_text(tmp_path, json.dumps(content))
    assert simspt.predict(graph).baseline_s == 4
    assert "Took 1 dependency from the files" in graph.notes.repairs[0]


def test_a_workflow_is_found_behind_any_other_keys(tmp_path):
    content = {"notes": [{"ph": "x" * 99, "traceEvents": []}] * 20_000} | workflow({"a": 1}, [])
    content["schemaVersion"] = content.pop("schemaVersion")
    assert contents(load_text(tmp_path, json.dumps(content)))[0] == {"a": 1e6}


@pytest.mark.parametrize("word", ["NA", "<NA>", "any", "Anyone", "n.a.", "TBD", "*"])
def test_a_word_for_no_worker_does_not_make_tasks_take_turns(tmp_path, word):
    table = f"task,duration,after,worker\na,5s,,{word}\nb,5s,,{word}\n"
    drawing = f'digraph {{ node [time=5s, worker="{word}"] a b }}'
    digraph = nx.DiGraph()
    digraph.add_nodes_from("ab", duration="5s", worker=word)
    for run in (load_text(tmp_path, table), load_text(tmp_path, drawing, "tasks.dot"), digraph):
        assert simspt.predict(run).baseline_s == 5
