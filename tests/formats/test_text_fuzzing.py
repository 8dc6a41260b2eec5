"""Damaged input gives a graph that replays, or an error that names the file. Never a traceback.

SIMSPT_FUZZ=5000 tries that many files of each format.
"""

import json
import os
import random
import re

import pytest

import simspt
from simspt.support.errors import InputError
from tests.formats import test_goal, test_paraver, test_task_graphs
from tests.formats.programs import paraver_text, timed_program

TRIALS = int(os.environ.get("SIMSPT_FUZZ", "100"))
TOKENS = [
    b"", b"0", b"-1", b"1", b"2", b"3", b"5", b"6", b"10", b"31", b"32", b"155", b"4294967296",
    b"9" * 18, b"9" * 20, b"1e999", b"null", b"[]", b"{}", b'"', b",", b":", b"\n", b"\0", b"\xff",
]  # fmt: skip


def damaged(rng, content):
    for _ in range(rng.choice([1, 1, 2, 5])):
        pieces = re.findall(rb"\w+|\W", content) if rng.random() < 0.6 else content.splitlines(True)
        if not pieces:
            break
        at, other, action = rng.randrange(len(pieces)), rng.randrange(len(pieces)), rng.random()
        if action < 0.3:
            pieces[at] = rng.choice(TOKENS)
        elif action < 0.6:
            alike = [piece for piece in pieces if abs(len(piece) - len(pieces[at])) < 2]
            pieces[at] = rng.choice(alike)
        elif action < 0.75:
            pieces[at], pieces[other] = pieces[other], pieces[at]
        elif action < 0.95:
            del pieces[at : at + rng.randint(1, 4)]
        else:
            del pieces[at:]
        content = b"".join(pieces)
    return content


def threads_text():
    lock, barrier = test_paraver.LOCK, test_paraver.BARRIER
    spans = [(11, 20, 1), (20, 21, 5, (lock, 3)), (21, 30, 1, (lock, 6), (60000032, 9))]
    spans += [(30, 31, 5, (lock, 5)), (31, 40, 1, (lock, 0), (30000000, 2))]
    spans += [(40, 50, 5, (barrier, 1)), (50, 60, 1, (barrier, 0), (test_paraver.PTHREAD, 3))]
    return test_paraver.team(spans, spans[:1] + spans[5:], 70)


SAMPLES = {
    "goal": lambda folder: test_goal.PING,
    "csv": lambda folder: (
        "Plan\nid;name;time (ms);after;worker\n1;a;1,5;;x\n2;b;2 s;1;\n3;c;4;a, b;x\n"
    ),
    "wfformat": lambda folder: json.dumps(
        test_task_graphs.workflow({"a": 1, "b": 2, "c": 3}, [("a", "b"), ("a", "c")]), indent=0
    ),
    "paraver ping": lambda folder: test_paraver.PING,
    "paraver mpi": lambda folder: paraver_text(timed_program(1, folder)),
    "paraver threads": lambda folder: threads_text(),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_damage_never_ends_in_a_traceback(tmp_path, name):
    rng, sample, path = random.Random(name), SAMPLES[name](tmp_path).encode(), tmp_path / "fuzzed"
    graphs, errors = [], []
    for _ in range(TRIALS):
        path.write_bytes(damaged(rng, sample))
        try:
            graphs.append(simspt.load(path))
        except InputError as error:
            errors.append(str(error))
    assert graphs
    assert errors
    assert [text for text in errors if "fuzzed" not in text or "Invalid graph" in text] == []
    for graph in graphs:
        try:
            assert simspt.predict(graph).baseline_s >= 0
        except InputError:  # A deadlock, say.
            continue
