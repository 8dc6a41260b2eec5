import io

import numpy as np
import pandas as pd
import pytest

import simspt
from simspt.machine.fabric import place
from simspt.machine.placement import read_placement
from simspt.support.errors import InputError


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "ranks").write_bytes(text.encode(encoding))
        return read_placement(tmp_path / "ranks").nodes

    return read


@pytest.mark.parametrize(
    "text",
    [
        "\t0 0\n1,0\n3;2\n2\t1\n",
        "0\n0\n1\n2\n",
        "rank node\n0 0\n1 0\n2 1\n3 2\n",
        "node,rank\n0,0\n0,1\n1,2\n2,3\n",
        "# node rank\n0 0\n0 1\n1 2\n2 3\n",
        "# rank 0 is on the head node\n0 0\n1 0\n2 1\n3 2\n",
        'Job 17;;\n\nMPI rank;Cores;Host name\n0;"0,1";b\n1;;B\n2;4;a\n3;4;c\n;;\n',
        "| rank | host |\n|---|---|\n| 0 | b |\n| 1 | b |\n| 2 | a |\n| 3 | c |\n",
        "3,c\n0,b\n1,b\n2,a\n",
        "c 3\nb 0\nb 1\na 2\n",
        "2: a\n0: b\n3: c\n1: b\n",
        "b\nb\na\nc\n",
        "hostname\nb\nb\na\nc",
        "hostlist\nb\nb\na\nc",
        "SLURM_JOB_NODELIST\nn1,n[1-3]",
        "nid\nnid001\nnid001\nnid002\nnid003",
        "server\nserver\nclient1\nclient2\n",
        "10.0.0.2\n10.0.0.2\n10.0.0.1\n10.0.0.3\n",
        "b,b\na,c\n",
        "b*2,a,c\n",
        "n09,n[09-10,12]\n",
        "b:2\na\nc:1 ifhn=c-ib\n",
        "b slots=2 max_slots=8\nme@a slots = 1 # small\nc max-slots=1\n",
        "head slots=0\nb slots=2\na slots=1\nc slots=1\n",
        "host,slots\nb,2\na,1\nc,1\n",
        "rank 0=b slot=1:0-2\nrank 2=a slot=0:0,1\nrank 1=b slot=1-2\nrank 3 = c slot=0\n",
        "rank 3=+n2 slot=0\nrank 0=+n0 slot=0\nrank 1=+n0 slot=1\nrank 2=+n1 slot=0\n",
    ],
)
def test_every_form_gives_the_same_placement(read, text):
    assert read(text) == (0, 0, 1, 2)
    assert read(text.replace("\n", "\r\n"), "utf-16") == (0, 0, 1, 2)


def test_tables_as_pandas_and_numpy_write_them(read):
    random = np.random.default_rng(0)
    node, order = random.integers(2000, size=200), random.permutation(200)
    table = pd.DataFrame({"node": node[order], "rank": order})
    saved = io.StringIO()
    np.savetxt(saved, table, header="node rank")
    for text in (table.to_csv(), table.to_csv(sep="\t"), table.to_string(index=False)):
        assert read(text) == tuple(node)
    assert read(saved.getvalue()) == tuple(node)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a 4\nb 4\n", "write HOST:4"),
        ("1 a\n2 b\n", "Ranks count from 0"),
        ("a:0\nb:1\n", "line 1: Cannot read"),
        ("a slots=4\nb\n", "line 2: Open MPI gives a host without slots"),
        ("a slot=4\n", "line 1: Cannot read"),
        ("a\na.cluster.org\n", "may be one host"),
        ("rank 0=a slot=0\nrank 1=+n0 slot=0\n", "line 2: Some nodes have names"),
        ("0 0 0\n1 0 1\n", "line 1: Cannot read"),
        ("0,0,0\n1,0,1\n", "name the columns in a header"),
        ("who,where\n0,0\n1,0\n", "line 2"),
        ("rank,node,host\n0,0,a\n", "same meaning"),
        ("rank cores node\n0 1 2 0\n", "Fill the columns"),
        ("rank,host\n0,a\n1,#N/A\n", "line 3: #N/A is a spreadsheet's error"),
        ("rank;node\n0;1.000\n", "line 2"),
        ("node\nnode\nother\n", "may be a heading or a host"),
        ("a:999999999\n", "limit of 4,194,304 ranks"),
        ("n[1-999999999]\n", "limit of 4,194,304 ranks"),
    ],
)
def test_nothing_is_guessed(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_a_host_file_predicts_as_ranks_per_node_does(tmp_path):
    def predicted(**settings):
        run, settings["node.latency"] = "model:halo,ranks=8,iterations=2", "100ns"
        return simspt.predict(run, machine="ethernet-1g", set=settings).predicted_s

    (tmp_path / "hosts").write_text("a slots=4\nb slots=4\n")
    assert predicted(placement=tmp_path / "hosts") == predicted(ranks_per_node=4) != predicted()


def placed(tmp_path, text, ranks):
    (tmp_path / "hosts").write_text(text.replace(" ", "\n"))
    return place(simspt.Machine(placement=tmp_path / "hosts"), ranks).tolist()


@pytest.mark.parametrize(
    ("text", "nodes"),
    [
        ("server a a b", [0, 1, 1, 2]),
        ("head a a b b", [0, 1, 1, 2, 2]),
        ("placement a b c", [0, 1, 2]),
        ("head:1 a a b b", [0, 1, 1, 2]),
        ("n1 n2 n2 n3 n3", [0, 1, 1, 2]),
    ],
)
def test_a_first_line_is_a_host_if_the_run_needs_it_or_it_cannot_matter(tmp_path, text, nodes):
    assert placed(tmp_path, text, len(nodes)) == nodes


@pytest.mark.parametrize("word", ["placement", "Column1", "server", "Knoten"])
def test_a_first_line_that_may_be_a_heading_is_named(tmp_path, word):
    with pytest.raises(InputError, match=f"line 1: {word.lower()} may be a heading or a host"):
        placed(tmp_path, f"{word} a a b b", 4)
    with pytest.raises(InputError, match="may be a heading or a host"):
        simspt.Machine(placement=tmp_path / "hosts").save(tmp_path / "m.toml")
