import os

import pytest

from simspt.support.errors import InputError
from simspt.support.files import check_writable, replacing


def test_a_replaced_file_keeps_its_mode_and_its_links(tmp_path):
    target, link = tmp_path / ("名" * 84), tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    with replacing(link) as scratch:
        scratch.write_text("new")
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("new", 0o600)
    assert link.is_symlink()


def test_an_interrupted_write_leaves_nothing(tmp_path):
    def write():
        with replacing(tmp_path / "out") as scratch:
            scratch.write_text("half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write()
    assert not list(tmp_path.iterdir())


def test_a_pipe_is_written_in_place(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with replacing(tmp_path / "pipe") as scratch:
        assert scratch.is_fifo()
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize(("name", "message"), [(".", "is a folder"), ("a/b", "does not exist")])
def test_an_impossible_output_is_refused_early(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        check_writable(tmp_path / name)
