import hashlib
import json
import os
import struct
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import MISSING, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import simspt
from simspt.graph import sspt
from simspt.graph.columns import Tier
from simspt.graph.recording import TABLES, Notes
from simspt.graph.sspt import MAGIC, reading_sspt, writing_sspt
from simspt.graph.tables import OpKind, Ops, Origins, RunKind, Threads
from simspt.support.errors import InputError
from tests.graph.examples import assert_same_graph, every_column, every_table, ping

OLD, NEW = (Path(__file__).parents[1] / "fixtures" / f"version-{n}.sspt" for n in (1, 2))
both_versions = pytest.mark.parametrize("fixture", [OLD, NEW], ids=["1", "2"])


def edited(path, edit, stream=b""):
    """The version-2 fixture, with `edit` made to its first recording and a sound checksum.

    `edit` also gets the place of `stream`, a further chunk.
    """
    content = NEW.read_bytes()
    end = len(content) - 32 - struct.unpack_from("<Q", content, 20)[0]
    index = json.loads(content[end:-32])
    place = {"offset": end, "size": len(stream), "sha256": hashlib.sha256(stream).hexdigest()}
    edit(index["recordings"][0], place)
    text = json.dumps(index).encode()
    prefix = content[:12] + struct.pack("<QQ", end + len(stream) + len(text) + 32, len(text))
    digest = hashlib.sha256(prefix + text).digest()
    path.write_bytes(prefix + content[28:end] + stream + text + digest)
    return path


def with_threads(path, advisory=(), **columns):
    """The fixture as another writer might have made it, with these columns of `threads`."""
    batch, sink = pa.RecordBatch.from_pydict(columns), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)

    def edit(run, place):
        run["tables"]["threads"] = [place | {"rows": 3, "columns": dict.fromkeys(columns)}]
        run["advisory"] += advisory

    return edited(path, edit, sink.getvalue().to_pybytes())


@pytest.mark.parametrize("rows", [1, 3, sspt.CHUNK_ROWS])
@pytest.mark.parametrize("make", [every_column, ping])
def test_a_saved_graph_comes_back_the_same(tmp_path, monkeypatch, make, rows):
    monkeypatch.setattr(sspt, "CHUNK_ROWS", rows)
    make().save(tmp_path / "run.sspt")
    assert_same_graph(simspt.load(tmp_path / "run.sspt"), make())


def test_a_table_of_nothing_but_defaults_keeps_its_length(tmp_path):
    graph = ping()
    graph = replace(graph, origins=Origins(line=np.zeros(len(graph.ops))))
    graph.save(tmp_path / "run.sspt")
    assert_same_graph(simspt.load(tmp_path / "run.sspt"), graph)


@pytest.mark.parametrize("kind", RunKind)
def test_the_kind_of_a_run_does_not_depend_on_its_label(tmp_path, kind):
    graph = replace(simspt.load("model:halo,ranks=2,iterations=1"), kind=kind)
    replace(graph, notes=Notes(provenance={"format": "tasks"})).save(tmp_path / "run.sspt")
    assert simspt.load(tmp_path / "run.sspt").kind is kind


def test_a_version_1_file_opens_whole():
    graph = simspt.load(OLD)
    assert list(graph.filled()) == [name for name in TABLES if TABLES[name].tier is Tier.CORE]
    assert_same_graph(graph, every_table())


@pytest.mark.parametrize(("label", "kind"), [("goal", "SCHEDULE"), ("tasks (CSV)", "TASKS")])
def test_version_1_tells_the_kind_of_a_run_by_its_label(label, kind):
    run = {"ordered": False, "notes": {"provenance": {"format": label}}, "sites": [], "tables": {}}
    header = json.dumps({"runs": [run]}).encode()
    (found,) = sspt.migration.index_of(memoryview(header), 0, len(header))["recordings"]
    assert found["kind"] == kind.lower()


def test_a_version_2_file_opens_whole():
    graph = simspt.load(NEW)
    assert_same_graph(graph, every_column())
    for name, table in TABLES.items():
        for column, spec in table.specs().items():
            is_of_replay = column in ("echo", "echoed", "stored", "done_later", "turns", "mailbox")
            if (table.tier, spec.tier) != (Tier.CORE, Tier.CORE) and not is_of_replay:
                assert not spec.is_default(getattr(getattr(graph, name), column)), (name, column)


def test_the_declarations_allow_for_files_that_lack_them():
    for table in TABLES.values():
        for spec in table.specs().values():
            assert spec.tier is Tier.CORE or spec.default is not MISSING


def test_what_is_empty_is_not_in_the_file(tmp_path):
    ping().save(tmp_path / "run.sspt")
    with reading_sspt(tmp_path / "run.sspt") as reader:
        (run,) = reader.recordings
    assert [name for name in TABLES if run.chunks[name]] == list(ping().filled())
    assert list(run.chunks["threads"][0].columns) == ["rank"]


def test_a_run_is_written_and_read_without_being_held(tmp_path):
    threads, rows = 100, 10_000
    tracemalloc.start()
    try:
        with writing_sspt(tmp_path / "run.sspt") as writer:
            for thread in range(threads):
                writer.append("ops", Ops(thread=thread, kind=OpKind.COMPUTE, work=np.ones(rows)))
                writer.append("threads", Threads(rank=[thread]))
            writer.end_recording(kind=RunKind.PROGRAM, sites=(), notes=Notes())
        with reading_sspt(tmp_path / "run.sspt") as reader:
            (run,) = reader.recordings
            work = sum(reader.read_chunk(run, chunk).work.sum() for chunk in run.chunks["ops"])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert work == simspt.load(tmp_path / "run.sspt").ops.work.sum() == threads * rows
    assert peak < 4 * threads * rows  # The operations take ten times that.


def test_the_index_finds_the_chunks_that_an_operation_needs(tmp_path, monkeypatch):
    monkeypatch.setattr(sspt, "CHUNK_ROWS", 4)
    ping(12).save(tmp_path / "run.sspt")
    with reading_sspt(tmp_path / "run.sspt") as reader:
        (run,) = reader.recordings
        (chunk,) = (each for each in run.chunks["sends"] if each.may_hold("post", 6, 7))
        assert (chunk.first_row, reader.read_chunk(run, chunk).post.tolist()) == (4, [5, 6, 7, 8])
    assert (chunk.may_hold("tag", 0, 0), chunk.may_hold("tag", 1, 9)) == (True, False)


def test_a_chunk_is_checked_by_itself(tmp_path):
    with writing_sspt(path := tmp_path / "run.sspt") as writer:
        writer.append("threads", Threads(rank=[0]))
        for thread in ([0, 0], [0, 0], [0, 1]):
            writer.append("ops", Ops(thread=thread, kind=OpKind.COMPUTE, work=1.0))
        writer.end_recording(kind=RunKind.PROGRAM, sites=(), notes=Notes())
    with reading_sspt(path) as reader:
        (run,) = reader.recordings
    sound, damaged, astray = run.chunks["ops"]
    content = bytearray(path.read_bytes())
    content[damaged.offset + damaged.size // 2] ^= 1
    path.write_bytes(content)
    with reading_sspt(path) as reader:
        assert len(reader.read_chunk(run, sound)) == 2
        with pytest.raises(InputError, match="is corrupt"):
            reader.read_chunk(run, damaged)
        with pytest.raises(InputError, match=r"run\.sspt.*row 5 of ops has a thread"):
            reader.read_chunk(run, astray)


def test_rows_that_no_recording_claims_are_not_saved(tmp_path):
    with pytest.raises(ValueError, match="end_recording"), writing_sspt(tmp_path / "a") as writer:
        writer.append("threads", Threads(rank=[0]))
    assert not any(tmp_path.iterdir())


def test_a_run_can_be_saved_into_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as pool:
        content = pool.submit(pipe.read_bytes)
        ping().save(pipe)
    (tmp_path / "run.sspt").write_bytes(content.result())
    assert_same_graph(simspt.load(tmp_path / "run.sspt"), ping())


def test_loading_and_saving_need_no_pandas(tmp_path):
    code = (
        "import sys, simspt\n"
        "for path in sys.argv[1:3]: simspt.load(path).save(sys.argv[3])\n"
        "sys.exit('pandas' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, OLD, NEW, tmp_path / "run.sspt"], check=True)


RANK = pa.array([0, 1, 1], pa.int32())


def test_an_absent_column_has_its_default(tmp_path):
    threads = simspt.load(with_threads(tmp_path / "run.sspt", rank=RANK)).threads
    assert (threads.node.tolist(), threads.kind.tolist()) == ([-1] * 3, [0] * 3)


def test_an_unknown_column_is_left_out_only_if_it_is_advisory(tmp_path):
    columns = {"rank": RANK, "name": ["main", "main", "io"]}
    graph = simspt.load(with_threads(tmp_path / "run.sspt", ["threads.name"], **columns))
    assert "left out: threads.name." in graph.notes.warnings[-1]
    with pytest.raises(InputError, match=r"run\.sspt: It holds threads\.name.*Upgrade simspt"):
        simspt.load(with_threads(tmp_path / "run.sspt", **columns))


@pytest.mark.parametrize(
    ("name", "add"),
    [
        ("nodes", lambda run: run["tables"].update(nodes=run["tables"]["threads"])),
        ("notes.energy", lambda run: run["notes"].update(energy=1)),
        ("sites.column", lambda run: run["sites"][1].update(column=1)),
    ],
)
def test_the_same_rule_holds_for_tables_notes_and_sites(tmp_path, name, add):
    with pytest.raises(InputError, match=f"It holds {name}, which"):
        simspt.load(edited(tmp_path / "run.sspt", lambda run, _: add(run)))
    path = edited(tmp_path / "run.sspt", lambda run, _: (add(run), run["advisory"].append(name)))
    graph, expected = simspt.load(path), every_column()
    assert f"left out: {name}." in graph.notes.warnings[-1]
    assert_same_graph(replace(graph, notes=expected.notes), expected)


def test_the_writer_marks_as_advisory_only_what_is(tmp_path, monkeypatch):
    every_column().save(tmp_path / "run.sspt")
    monkeypatch.setattr(sspt, "_KNOWN", sspt._KNOWN - {"samples.in_system", "axes"})
    assert "axes, samples.in_system" in simspt.load(tmp_path / "run.sspt").notes.warnings[-1]
    monkeypatch.setattr(sspt, "_KNOWN", sspt._KNOWN - {"ops.stretch", "accesses"})
    with pytest.raises(InputError, match=r"It holds accesses, ops\.stretch, which"):
        simspt.load(tmp_path / "run.sspt")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"node": RANK}, "threads has no column rank"),
        ({"rank": [0.0, 1.0, 1.5]}, "rank is not 3 of int32"),
        ({"rank": RANK[:2]}, "rank is not 3 of int32"),
        ({"rank": pa.array([None, 1, 1], pa.int32())}, "rank is not 3 of int32"),
        ({"rank": RANK, "kind": pa.array([0, 0, 2], pa.uint8())}, "A newer simspt may know it"),
    ],
)
def test_a_column_that_cannot_be_taken_as_it_is_is_refused(tmp_path, columns, message):
    with pytest.raises(InputError, match=rf"odd\.sspt.*{message}"):
        simspt.load(with_threads(tmp_path / "odd.sspt", **columns))


@pytest.mark.parametrize(
    "edit",
    [
        lambda run, _: run.update(kind="dataflow"),
        lambda run, _: run.update(tables=[]),
        lambda run, _: run["tables"].pop("sends"),
        lambda run, _: run["tables"]["ops"][0].update(rows=-1),
        lambda run, _: run["tables"]["ops"][0].update(offset=2**70),
        lambda run, _: run["sites"][0].update(kind="kernel"),
    ],
)
def test_a_sound_checksum_does_not_excuse_an_index(tmp_path, edit):
    with pytest.raises(InputError, match=r"odd\.sspt"):
        simspt.load(edited(tmp_path / "odd.sspt", edit))


@pytest.mark.parametrize(
    ("old", "new"), [(b'"runs"', b'"nuns"'), (b'"holds"', b'"molds"'), (b'"lock"', b'"dock"')]
)
def test_a_sound_checksum_does_not_excuse_a_header_of_version_1(tmp_path, old, new):
    content = OLD.read_bytes()[:-32].replace(old, new, 1)
    (tmp_path / "odd.sspt").write_bytes(content + hashlib.sha256(content).digest())
    with pytest.raises(InputError, match=r"odd\.sspt"):
        simspt.load(tmp_path / "odd.sspt")


@both_versions
@pytest.mark.parametrize("length", [2, 8, 27, 28, 100, -33, -1])
def test_a_truncated_file_is_called_so(tmp_path, fixture, length):
    (tmp_path / "cut.sspt").write_bytes(fixture.read_bytes()[:length])
    with pytest.raises(InputError, match=r"cut\.sspt is truncated"):
        simspt.load(tmp_path / "cut.sspt")


@both_versions
def test_no_changed_byte_goes_unnoticed(tmp_path, fixture):
    content = fixture.read_bytes()
    for place in [*range(40), *range(40, len(content), 197), len(content) - 1]:
        damaged = bytearray(content)
        damaged[place] ^= 0x10
        (tmp_path / "bad.sspt").write_bytes(damaged)
        with pytest.raises(InputError, match=r"bad\.sspt" if place < 28 else "is corrupt"):
            simspt.load(tmp_path / "bad.sspt")
    (tmp_path / "bad.sspt").write_bytes(content + b"\n")
    with pytest.raises(InputError, match="is corrupt"):
        simspt.load(tmp_path / "bad.sspt")


def test_a_newer_file_asks_for_an_upgrade(tmp_path, cli):
    content = bytearray(NEW.read_bytes())
    struct.pack_into("<I", content, 8, sspt.FORMAT_VERSION + 1)
    (tmp_path / "new.sspt").write_bytes(content)
    outcome = cli("info", tmp_path / "new.sspt")
    assert outcome.status == 2
    assert "Upgrade simspt" in outcome.err


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    target = tmp_path / "run.sspt"
    target.write_bytes(MAGIC)
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        ping().save(target)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [MAGIC]
