import gzip
import random

import numpy as np
import pytest

import simspt
from simspt.formats import streams
from simspt.support.errors import InputError

PING = """num_ranks 2
rank 0 {
a: calc 10
b: send 8b to 1
b requires a
}
rank 1 {
recv 8b from 0
}
"""


def load_text(folder, text):
    (folder / "in.goal").write_bytes(text.encode() if isinstance(text, str) else text)
    return simspt.load(folder / "in.goal")


def random_schedule(rng):
    """Text in every legal spelling, with the operations and dependencies that it means."""
    ranks = rng.randint(1, 4)
    lines, ops, edges = ["/* a\nb */", f"num_ranks {ranks}"], [], []
    for rank in range(ranks):
        lines.append(f"rank {rank} {{")
        labels, level = {}, {}
        for number in range(rng.randint(rank == 0, 60)):
            verb, amount = rng.choice(["calc", "send", "recv"]), rng.randint(0, 10**12)
            lowest = -1 if verb == "recv" else 0
            peer, tag = rng.randint(lowest, ranks - 1), rng.choice([lowest, 0, 7, 2**32 - 2])
            cpu, nic = rng.choice([0, 3]), rng.choice([0, 1]) * (verb != "calc")
            message = f"{rng.choice(['b', ' b'])} {'to' if verb == 'send' else 'from'} {peer}"
            text = f"{verb} {amount}" + (message + f" tag {tag}" * bool(tag)) * (verb != "calc")
            label = rng.choice(["l", "A_", "a_rather_long_label_"]) + str(number)
            labels[label], level[label] = len(ops), rng.random()
            options = f" cpu {cpu}" * bool(cpu) + f"\tnic {nic}" * bool(nic)
            lines += [
                f" {label}{rng.choice([':', ' : '])}{text}{options}",
                rng.choice(["", "// }"]),
            ]
            peer, tag = (0, 0) if verb == "calc" else (peer, tag % 2**32)
            ops.append((rank, verb, amount * (verb != "recv"), peer, tag, cpu, nic))
            for _ in range(rng.randint(0, 2) * (number > 0)):
                earlier, later = sorted(rng.sample(list(labels), 2), key=level.get)
                on_start = rng.random() < 0.3
                lines.append(f"{later} {'i' * on_start}requires {earlier}")
                edges.append((labels[earlier], labels[later], on_start))
        lines.append("}")
    return rng.choice(["\n", "\r\n"]).join(lines), ops, edges


def contents(graph):
    sends, receives, origins, edges = graph.sends, graph.receives, graph.origins, graph.edges
    amount, (peer, tag) = graph.ops.work.astype(int), np.zeros((2, len(graph.ops)), int)
    amount[sends.post], peer[sends.post], tag[sends.post] = sends.size, sends.dest, sends.tag
    peer[receives.post], tag[receives.post] = receives.source, receives.tag
    verbs = [graph.sites[site].name for site in graph.ops.site]
    ops = zip(
        graph.op_rank, verbs, amount, peer, tag % 2**32, origins.cpu, origins.nic, strict=True
    )
    return list(ops), list(zip(edges.source, edges.target, edges.kind, strict=True))


@pytest.mark.parametrize("seed", range(25))
def test_random_schedules_are_read_and_written_without_loss(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(streams, "CHUNK", rng.choice([64, 500, 2**20]))
    text, ops, edges = random_schedule(rng)
    graph = load_text(tmp_path, text)
    assert contents(graph) == (ops, edges)
    for name in ("out.goal", "out.sspt"):
        simspt.convert(graph, tmp_path / name)
        assert contents(simspt.load(tmp_path / name)) == (ops, edges)


@pytest.mark.parametrize(
    "content",
    [
        PING.encode("utf-8-sig"),
        PING.encode("utf-16"),
        PING.replace("\n", "\r"),
        PING.replace("\n", " // why\n"),
        gzip.compress(PING.encode(), mtime=0),
    ],
)
def test_saved_forms_are_equal(tmp_path, content):
    assert contents(load_text(tmp_path, content)) == contents(load_text(tmp_path, PING))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("calc 10", "calc 1.5", "line 3: .*whole numbers"),
        ("calc 10", "calc -1", "line 3"),
        ("calc 10", "calc 10 junk", "line 3"),
        ("calc 10", "calc " + "9" * 19, "line 3"),
        ("calc 10", "calc 10 cpu 40000", "line 3: .*cpu"),
        ("send 8b to 1", "send 8b to", "line 4"),
        ("to 1", "to 2", "line 4: .*does not exist"),
        ("to 1", "to -1", "line 4"),
        ("to 1", "to 1 tag -1", "line 4: .*tag"),
        ("b: send", "a: send", "line 4: .*repeats a label"),
        ("send 8b", "put 8b", "line 4: .*Portals dialect"),
        ("requires a", "requires c", "line 5: .*ends with a label"),
        ("requires a", "requires b", "cycle: line 4 needs line 4"),
        ("requires a", "requires a\na irequires b", "cycle: line 3 needs line 4 needs line 3"),
        ("recv 8b from 0", "c: calc 1\na requires c", "line 9: .*begins with a label"),
        ("}\nrank 1", "rank 1", "line 6: .*is closed"),
        ("rank 1 {", "rank 0 {", "line 7: .*rank 1 is due"),
        ("num_ranks 2", "num_ranks 16000000", "line 9: .*before the block of rank 2"),
        ("num_ranks 2", "num_ranks 99999999999", "line 1: num_ranks must be"),
        ("num_ranks 2\n", "", "line 1: .*begins with 'num_ranks"),
        ("from 0\n}\n", "from 0\n", "line 8: .*inside the block of rank 1"),
        ("from 0\n}\n", "from 0\n}\ncalc 1", "line 10: .*outside"),
        ("from 0\n}\n", "from 0\n}\nrank 2 {\n}", "line 10: .*does not exist"),
        ("b requires", "/* b requires", "line 5: .*never closed"),
    ],
)
def test_faults_name_the_file_and_the_line(tmp_path, old, new, message):
    with pytest.raises(InputError, match=rf"in\.goal.*{message}"):
        load_text(tmp_path, PING.replace(old, new))


def test_a_wildcard_leaves_the_messages_of_collectives_alone(tmp_path):
    text = (
        "num_ranks 2\nrank 0 {\nsend 1b to 1 tag 1000000\nw: calc 9000\ns: send 1b to 1 tag 5\n"
        "s requires w\n}\nrank 1 {\na: recv 1b from -1 tag -1\nb: recv 1b from 0 tag 1000000\n"
        "b requires a\n}"
    )
    result = simspt.predict(load_text(tmp_path, text), loggops="L=100,o=0,g=0,G=0")
    assert result.baseline_s == pytest.approx(9100e-9)
    only_wildcards = load_text(tmp_path, text.replace("from 0 tag 1000000", "from 0 tag -1"))
    assert not only_wildcards.notes.repairs
    assert (
        simspt.predict(only_wildcards, loggops="L=100,o=0,g=0,G=0").baseline_s == result.baseline_s
    )


def test_a_compression_bomb_is_refused_early(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "FREE_BYTES", 2**20)
    with pytest.raises(InputError, match="expands more than 200 times"):
        load_text(tmp_path, gzip.compress(b"num_ranks 1\n" + b"\n" * 2**23))


def test_an_endless_line_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "MAX_LINE", 2**20)
    with pytest.raises(InputError, match="line 2: It is longer than the limit"):
        load_text(tmp_path, "num_ranks 1\n" + "x" * 2**22)
