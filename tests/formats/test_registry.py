import gzip

import pytest

import simspt
from simspt.errors import InputError
from simspt.loading import detect
from tests.graph.examples import ping

PARAVER = b"#Paraver (01/01/2020 at 10:00):100_ns:1(1):1:1(1:1)\n"


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (b"\x03BOTF2\0\x03", "OTF2"),
        (PARAVER, "Paraver"),
        (gzip.compress(PARAVER), "Paraver"),
        (b"\xef\xbb\xbf// made by hand\r\n/* time */ num_ranks 2\r\n", "GOAL"),
        (b'{"name": "x", "schemaVersion": "1.5"}', "WfFormat"),
        ("Name;Duration;Predecessors\n".encode("utf-16"), "task CSV"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_content_decides_and_not_the_name(tmp_path, content, name):
    (tmp_path / "run.sspt").write_bytes(content)
    assert detect(tmp_path / "run.sspt").name == name


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\x00\x01\x02", "no format that simspt reads"),
        (b"\x7fELF\x02", "simspt record"),
        (b'{"traceEvents": []}', "Perfetto"),
        (b"#DIMEMAS:app:1", "Dimemas"),
        (b"DEFAULT_OPTIONS\n\nUNITS time\n", "Give the .prv file"),
        (b"# OSU MPI Latency Test\n# Size time\n", "calibrate --from"),
        (gzip.compress(PARAVER, mtime=0)[:20], "damaged gzip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_run_is_named(tmp_path, cli, content, message):
    (tmp_path / "input").write_bytes(content)
    outcome = cli("info", tmp_path / "input")
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err
    assert str(tmp_path / "input") in outcome.err


def test_a_folder_stands_for_its_one_run(tmp_path):
    with pytest.raises(InputError, match="holds no run"):
        simspt.load(tmp_path)
    ping().save(tmp_path / "a.sspt")
    (tmp_path / "notes.txt").write_text("run time was long")
    assert simspt.load(tmp_path).ranks == 2
    ping().save(tmp_path / "b.sspt")
    with pytest.raises(InputError, match=r"2 runs \(a.sspt, b.sspt\)"):
        simspt.load(tmp_path)


def test_a_mistyped_name_gets_a_suggestion(tmp_path):
    (tmp_path / "melt.sspt").touch()
    with pytest.raises(InputError, match=r"does not exist\. Did you mean melt\.sspt"):
        simspt.load(tmp_path / "melt")
