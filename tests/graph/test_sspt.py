import hashlib
import struct
from pathlib import Path

import pytest

import simspt
from simspt.graph import sspt
from simspt.graph.graph import TABLES
from simspt.graph.sspt import MAGIC
from simspt.support.errors import InputError
from tests.graph.examples import assert_same_graph, every_table, ping

FIXTURE = Path(__file__).parents[1] / "fixtures" / "version-1.sspt"


@pytest.mark.parametrize("make", [every_table, ping])
def test_a_saved_graph_comes_back_the_same(tmp_path, make):
    make().save(tmp_path / "run.sspt")
    assert_same_graph(simspt.load(tmp_path / "run.sspt"), make())


def test_a_version_1_file_opens_whole():
    graph = simspt.load(FIXTURE)
    assert all(len(getattr(graph, table)) for table in TABLES)
    assert_same_graph(graph, every_table())


@pytest.mark.parametrize("length", [2, 8, 27, 28, 100, -33, -1])
def test_a_truncated_file_is_called_so(tmp_path, length):
    (tmp_path / "cut.sspt").write_bytes(FIXTURE.read_bytes()[:length])
    with pytest.raises(InputError, match=r"cut\.sspt is truncated"):
        simspt.load(tmp_path / "cut.sspt")


def test_no_changed_byte_goes_unnoticed(tmp_path):
    content = FIXTURE.read_bytes()
    for place in [*range(40), *range(40, len(content), 97), len(content) - 1]:
        damaged = bytearray(content)
        damaged[place] ^= 0x10
        (tmp_path / "bad.sspt").write_bytes(damaged)
        with pytest.raises(InputError, match=r"bad\.sspt" if place < 28 else "is corrupt"):
            simspt.load(tmp_path / "bad.sspt")


def test_a_newer_file_asks_for_an_upgrade(tmp_path, cli):
    content = bytearray(FIXTURE.read_bytes())
    struct.pack_into("<I", content, 8, sspt.FORMAT_VERSION + 1)
    (tmp_path / "new.sspt").write_bytes(content)
    outcome = cli("info", tmp_path / "new.sspt")
    assert outcome.status == 2
    assert "Upgrade simspt" in outcome.err


@pytest.mark.parametrize(
    ("old", "new"), [(b'"runs"', b'"nuns"'), (b'"holds"', b'"molds"'), (b'"lock"', b'"dock"')]
)
def test_a_sound_envelope_does_not_excuse_its_content(tmp_path, old, new):
    content = FIXTURE.read_bytes()[:-32].replace(old, new, 1)
    (tmp_path / "odd.sspt").write_bytes(content + hashlib.sha256(content).digest())
    with pytest.raises(InputError, match=r"odd\.sspt"):
        simspt.load(tmp_path / "odd.sspt")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    target = tmp_path / "run.sspt"
    target.write_bytes(MAGIC)
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        ping().save(target)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [MAGIC]
