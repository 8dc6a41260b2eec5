import gzip
import random
import re

import networkx as nx
import pytest

import simspt
from simspt.formats.tasks import dot_syntax
from simspt.support.errors import InputError
from tests.formats.test_task_graphs import contents, load_text

DIAMOND = (
    {"a": 1e9, "b": 2e9, "c": 2e9, "d": 90e9},
    {tuple(link) for link in ("ab", "ac", "bd", "cd")},
)
EDGES = "a -> {b c} -> d"


def load_dot(folder, content):
    return load_text(folder, content, "tasks.dot")


@pytest.mark.parametrize("seed", range(4))
def test_a_graph_that_networkx_writes_gives_the_answers_of_its_table(tmp_path, seed):
    rng = random.Random(seed)
    dag = nx.DiGraph()
    for n in range(12):
        earlier = [name for name in dag if rng.random() < 0.25]
        dag.add_node(f"task {n}", duration_ms=rng.randint(1, 999), category=rng.choice("xy"))
        dag.add_edges_from((name, f"task {n}") for name in earlier)
    nx.nx_pydot.write_dot(dag, tmp_path / "tasks.dot")
    rows = (
        f"{name},{node['duration_ms']},{';'.join(dag.pred[name])},{node['category']}\n"
        for name, node in dag.nodes(data=True)
    )
    table = load_text(tmp_path, "name,duration_ms,after,category\n" + "".join(rows))
    drawing = simspt.load(tmp_path / "tasks.dot")
    assert contents(drawing) == contents(table)
    what_if = {"speedup": {"x": "50%"}, "set": {"workers": 2}}
    times = [simspt.predict(graph, **what_if).predicted_s for graph in (drawing, table)]
    assert times[0] == times[1]


@pytest.mark.parametrize(
    "body",
    [
        f'a [duration=1s] b [time="2 s"] c [Runtime=2e+3ms] d [cost="1min 30s"] {EDGES}',
        f"a [weight=1s; color=red] b, c [duration_s=2] d [seconds=90, name=x] {EDGES}",
        f"time_unit=ms; a [Weight=1000] node [weight=2000] b c d [weight=9e4, label=4] {EDGES}",
        f"node [duration=1s] a {{ node [duration=2s] b c }} d [durationMin=1.5] {EDGES}",
        f"node [time=2s] a [time=1s] {EDGES}; node [time=7s] b; d [time=7s] d [time=90s]",
        rf'a [label="\N\n1s"] b [label="b (2 s)"] c [label="{{<in> c|time: 2s|timeout 9s}}"]'
        f"d [label=<<b>d &amp; e</b><br/>0:01:30>] {EDGES}",
        r'a [label="fft 2d\n1s"] b [xlabel="2s"] c [label="conv (3D)\l2s\l"] d [label="9s\nt=90s"]'
        + EDGES,
        '"a (1s)" -> {"b 2s" "c: 2s"} -> "d\\n90s"',
        f'0 [label="a\\n1s"] n1 [label=b time=2s] c [time=2s] d [time=90s] {EDGES}'.replace(
            EDGES, "0 -> n1, c -> d"
        ),
        """node [time=2s] // a -> z {
        # 1 "generated"
        a [time=1s, tooltip="// \\" ] }"] /* d -> a */ d [time="9" + "0s"]
        "a":out:s -> b:n -> "d"; a -> subgraph s { c } subgraph s {} -> d; a -> b""",
        "node [time=2s] a [time=1s] d [time=90s] a -> {b c}; d -> {b c} [dir=back]\n"
        "b -> c [style=invis] a -> b [weight=100]",
    ],
    ids=range(11),
)
def test_dot_is_read_however_it_is_written(tmp_path, body):
    assert contents(load_dot(tmp_path, f"digraph G {{\n{body}\n}}\n")) == DIAMOND


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_names_are_text_in_any_encoding(tmp_path, encoding):
    text = 'DiGraph {\r\nnode [time=1s] // all\r\nsubgraph_é -> "node" -> graph1 -> -1.5 }'
    graph = load_dot(tmp_path, gzip.compress(text.encode(encoding)))
    assert list(contents(graph)[0]) == ["subgraph_é", "node", "graph1", "-1.5"]


def test_a_cluster_is_a_category_and_a_worker_runs_one_task_at_a_time(tmp_path):
    text = """digraph { node [time=2s, worker=gpu]; a
        subgraph cluster_0 { label="Solve"; b; subgraph cluster_io { c } } }"""
    graph = load_dot(tmp_path, text)
    assert simspt.predict(graph, speedup={"Solve": "50%", "io": "100%"}).predicted_s == 3


@pytest.mark.parametrize(("kind", "size"), [("digraph", 30), ("strict digraph", 20)])
def test_sizes_count_flops_and_bytes(tmp_path, kind, size):
    text = """{ 1 [size="3000000000", alpha="0.10"] 1 -> 2 [size ="10"] 1 -> 2 [size ="20"]
        2 [size="1e9", alpha="0.05"] }"""
    graph = load_dot(tmp_path, kind + text)
    assert graph.edges.size.tolist() == [size]
    assert "assumes 1 Gflop/s" in graph.notes.warnings[0]
    assert simspt.predict(graph, set={"cpu_speed": "x4"}).predicted_s == 1


def test_simgrids_root_and_end_enclose_the_other_tasks(tmp_path):
    text = "digraph { end [size=1e9] root [size=2e9] a [size=4e9] b [size=3e9] }"
    assert simspt.predict(load_dot(tmp_path, text)).baseline_s == 7


def test_a_time_on_an_edge_is_a_task_between_its_ends(tmp_path):
    text = 'digraph { 1 -> 2 [label="dig (3s)"] 2 -> 3 [duration=4s] 1 -> 3 [time=6s] }'
    assert simspt.predict(load_dot(tmp_path, text)).baseline_s == 7


UNCLEAR = [
    "load 12s ± 2s", "train 12 ± 2 s", "load 12s +/- 2s", r"load\n12s ± 2s", "test 1h + 30min",
    r"test\n1h\n+ 30min", "train 5s to 10s", "train 5 to 10 s", "train 5 - 10 s", "a 5 or 6 s",
    "load 1 200 ms", "mix 3 x 5s", "mix 3x5s", "mix 5s (x3)", "scan 5s (per file)", "wait < 5s",
    "fft (2d)", "timeout 30s", "poll every 5 min", "backup at 02:00:00", r"load 5s\nsave 3s",
    r"solve\nstartup 5s", "5s of work", r"load\n1 1/2 h",
]  # fmt: skip


@pytest.mark.parametrize("label", UNCLEAR)
@pytest.mark.parametrize(
    "body", ['a [label="{}"]', 'node [time=1s] a [label="{}"]', 'a -> b [label="{}"]']
)
def test_a_label_that_could_mean_something_else_is_refused_by_name(tmp_path, label, body):
    with pytest.raises(InputError, match=re.escape(f"Its label '{label}'")):
        load_dot(tmp_path, f"digraph {{ {body.format(label)} }}")


@pytest.mark.parametrize("label", ["timeout 30s", "every 5 min", "cache 10s", "4096"])
def test_an_edges_label_between_two_tasks_is_no_task_by_chance(tmp_path, label):
    text = f'digraph {{ time_unit=ms node [time=1000] a -> b [label="{label}" %s] }}'
    with pytest.raises(InputError, match=f"the edge from 'a' to 'b': Its label '{label}'"):
        load_dot(tmp_path, text % "")
    graph = load_dot(tmp_path, text % "duration=0")
    assert contents(graph) == ({"a": 1e9, "b": 1e9}, {("a", "b")})
    assert not graph.notes.warnings


@pytest.mark.parametrize(
    ("body", "seconds"),
    [
        (r'node [duration=1s] a [label="mesh\n5s"] b [label="solve (10s)"] a -> b -> c', 16),
        ('node [weight="1s"] "mesh (5s)" -> b', 6),
        ('node [time=1s] edge [time=2s] a -> b [label="30 s"] b -> c [cost=3s] c -> d', 39),
        ('"design (2d)" -> "test 3d" -> "build (10d)"', 15 * 86400),
        (r'a [label="fft (2d)\n5s\ntimeout 1h"] b [label="24h report\n2s"] a -> b', 7),
        ('"step 2 10s" -> "C++ 3s" -> "conv 3x3: 1min 30s"', 103),
    ],
    ids=range(6),
)
def test_a_clear_label_beats_a_default_and_is_told_of(tmp_path, body, seconds):
    graph = load_dot(tmp_path, f"digraph {{ {body} }}")
    assert simspt.predict(graph).baseline_s == seconds
    assert "from labels" in graph.notes.warnings[0]


def test_a_nodes_own_cost_beats_a_default_and_a_label_without_a_time_does_not(tmp_path):
    text = r"""digraph { node [time=1s, label="\N\n9s"]
        a [cost=5s] b [label="fft 2d"] c [label="k8s (3D)"] a -> b -> c -> d }"""
    assert contents(load_dot(tmp_path, text))[0] == {"a": 5e9, "b": 1e9, "c": 1e9, "d": 1e9}


CLUSTERS = """digraph { %s
    subgraph cluster_a { a1 [time=1s] subgraph cluster_inner { a2 [time=10s] } }
    subgraph cluster_b { b1 [time=1s] b2 [time=20s] } }"""


@pytest.mark.parametrize(
    ("arrow", "seconds"),
    [
        ("a1 -> b1 [ltail=cluster_a, lhead=cluster_b]", 30),
        ("a1 -> b1 [ltail=cluster_a, lhead=cluster_b, time=5s, size=8]", 35),
        ("a1 -> b1 [lhead=cluster_b]", 21),
        ("b2 -> a1 [lhead=cluster_a, dir=back]", 30),
    ],
)
def test_an_arrow_to_a_clusters_border_joins_all_its_tasks(tmp_path, arrow, seconds):
    graph = load_dot(tmp_path, CLUSTERS % f"compound=true {arrow}")
    assert simspt.predict(graph).baseline_s == seconds


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("graph { a -- b }", "line 1: The graph is undirected"),
        ("digraph { a -> b\nb -- c }", "line 2: The graph is undirected"),
        ('digraph { a -> b; b [label="step 2"] }', "gives no durations"),
        ("digraph { a [time=1s]\na -> b }", "line 2: The node 'b' has no duration"),
        ("digraph { a -> b; node [time=1s] }", "gives no durations"),
        ("digraph {\na [weight=5] }", "line 2, the node 'a': weight=5 needs a unit.*time_unit"),
        ('digraph { a [time="1:30"] }', "1:30 is ambiguous"),
        ('digraph { a [label="a\\n1:30"] }', "1:30 is ambiguous"),
        ('digraph { a [label="a\\n1s\\n2s"] }', "several times"),
        ('digraph { a [time="-1s"] }', "from 0 to 30 years"),
        ("digraph { node [time=1s] a -> b -> a }", "dependency cycle"),
        ('digraph { a [label="x\ny"]\n/*\n*/ a -> [\n}', "line 4: The statement at .* is not DOT"),
        ("digraph { a [time=1s]\n", "line 1: The file ends before"),
        ("digraph {\na [time=2h 15min] }", "line 2: The attribute '15min' has no value"),
        ("digraph {\nstep-1 [time=2h] }", "line 2: The '-' can stand only inside double quotes"),
        ('digraph {\na [time="2h] }', "line 2: .* is never closed"),
        ("digraph { a [time=1s] } digraph { b }", "holds 2 graphs"),
        (CLUSTERS % "a1 -> b1 [lhead=cluster_b]", "only with compound=true"),
        (CLUSTERS % "compound=true a1 -> b1 [lhead=cluster_a]", "a cluster that holds 'b1'"),
        ("digraph { }", "holds no tasks"),
        ("digraph " + "{" * 100_000, "limit of 12 levels"),
        ("digraph {" + "a " * 100_001, "limit of 100,000 names and values"),
    ],
    ids=range(22),
)
def test_faults_and_ambiguities_are_named(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"tasks\.dot.*{message}"):
        load_dot(tmp_path, text)


def test_subgraphs_nest_up_to_the_limit_and_their_edges_are_bounded(tmp_path, monkeypatch):
    depth = dot_syntax.MAX_DEPTH - 1
    inner = "".join(f"a{n} -> subgraph {{" for n in range(depth)) + "b" + "}" * depth
    text = f"digraph {{ node [time=1s] {inner} }}"
    assert simspt.predict(load_dot(tmp_path, text)).baseline_s == depth + 1
    monkeypatch.setattr(dot_syntax, "MAX_EDGES", 50)
    with pytest.raises(InputError, match="limit of 50 edges"):
        load_dot(tmp_path, text)
