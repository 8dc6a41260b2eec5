import gzip

import pytest

import simspt
from simspt.formats import WRITERS, detect, find_writer
from simspt.formats.tables import TimedGraph, Times
from simspt.machine.machine import Machine
from simspt.support.errors import InputError
from tests.graph.examples import ping

PARAVER = b"#Paraver (01/01/2020 at 10:00):100_ns:1(1):1:1(1:1)\n"


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (b"\x03BOTF2\0\x03", "OTF2"),
        (PARAVER, "Paraver"),
        (gzip.compress(PARAVER, mtime=0), "Paraver"),
        (b"\xef\xbb\xbf// made by hand\r\n/* time */ num_ranks 2\r\n", "GOAL"),
        (b'{"workflow": {"specification": {"tasks": [', "WfFormat"),
        (b'/* time */ strict DiGraph "a, b" // name\n{', "DOT"),
        (b"graph,task,time,after\n", "task CSV"),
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
        (b'```json\n{"workflow": {"tasks": []}}\n```', "Markdown fence"),
        ("name,time".encode("utf-16-le"), "save it as UTF-8"),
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


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"name": "app", "scripts": {"workflow": "make"}}', "JSON that holds no run"),
        ('{"schemaVersion": 2, "layers": []}', "JSON that holds no run"),
        ('{"keywords": ["workflow", "time"]}', "JSON that holds no run"),
        ('[{"name": "a", "time": 1}]', "JSON that holds no run"),
        ('{"cells": [{"cell_type": "code", "source": ["\\"workflow\\": {"]}]}', "notebook"),
        ('{"schema": 1, "warnings": [], "baseline_s": 1}', "simspt printed with --json"),
        ('{"on": ["push"], "jobs": {"workflow": {}}}', "another format than WfFormat"),
        ('{"cwlVersion": "v1.2", "class": "Workflow"}', "another format than WfFormat"),
        ('{"schemaVersion": "1.0", "workflow": {"tasks": [{"run": 1}]}}', "another format"),
        ("name: tests\non: push\njobs:\n  build:\n    needs: lint\n", "holds no run times"),
        ('{"parameters": ["p"], "measurements": {"workflow": {}}}', "simspt scale"),
        ('{"params": {"p": 1}, "value": 2}\n{"params": {"p": 2}, "value": 3}\n', "simspt scale"),
        ('{"schemaVersion": 1, "traceEvents": [{"name": "workflow"}]}', "Chrome"),
        ('[{"args": {"a": 1}, "ph": "X"},', "Chrome"),
        ('{"format": "simspt-journal", "version": 1, "plan": {}}\n{"round": 0}\n', "verify"),
        ("{'schemaVersion': '1.5', 'workflow': {}}", "line 1: The JSON is damaged"),
        ('{"a": ' + "[" * 100_000, "limit of 64 levels"),
    ],
    ids=range(17),
)
def test_json_of_another_kind_is_called_what_it_is(tmp_path, content, message):
    (tmp_path / "input").write_text(content)
    with pytest.raises(InputError, match=message):
        detect(tmp_path / "input")


def test_a_drawing_beside_a_run_is_not_a_second_run(tmp_path):
    (tmp_path / "graph.dot").write_text("digraph { a [time=1s] }")
    assert simspt.load(tmp_path).ranks == 1
    ping().save(tmp_path / "a.sspt")
    assert simspt.load(tmp_path).ranks == 2


def test_an_endless_or_huge_file_of_labels_is_refused(tmp_path):
    (tmp_path / "a.prv").write_bytes(PARAVER + b"1:1:1:1:1:0:100:1\n")
    (tmp_path / "a.row").symlink_to("/dev/zero")
    assert simspt.load(tmp_path / "a.prv").span_ns == 100
    with (tmp_path / "a.pcf").open("wb") as file:
        file.truncate(2**31)
    with pytest.raises(InputError, match=r"a\.pcf is over the limit of 64 MiB"):
        simspt.load(tmp_path / "a.prv")
    (tmp_path / "a.pcf").unlink()
    (tmp_path / "a.pcf").symlink_to("/dev/zero")
    with pytest.raises(InputError, match=r"a\.pcf .* at most 64 MiB"):
        simspt.load(tmp_path / "a.prv")


@pytest.mark.parametrize("writer", WRITERS, ids=lambda writer: writer.name)
def test_each_writer_is_found_by_name_or_suffix_and_writes_what_convert_does(tmp_path, writer):
    graph = ping()
    direct, converted = (tmp_path / f"{stem}{writer.suffixes[0]}" for stem in "ab")
    assert find_writer(direct) is find_writer(tmp_path / "x", writer.name.upper()) is writer
    execution = TimedGraph(graph, Times.measured(graph))
    writer.write(direct, graph=graph, execution=execution, machine=Machine(), table="operations")
    simspt.convert(graph, converted)
    assert direct.read_bytes() == converted.read_bytes()
