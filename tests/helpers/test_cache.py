import os
import tempfile

import pytest

from simspt.capture.building import build_program
from simspt.support.cache import cache_folder
from simspt.support.errors import InputError

NOBODY = 65534


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SIMSPT_CACHE", str(tmp_path / "above" / "cache"))
    return tmp_path / "above" / "cache"


@pytest.fixture
def build(tmp_path, cache):
    (source := tmp_path / "main.c").write_text("int main(void) { return 0; }")
    return lambda: build_program([source])


def test_the_cache_falls_back_to_a_private_temporary_folder(tmp_path, cache, monkeypatch):
    assert cache_folder("probes") == cache / "probes"
    (tmp_path / "file").touch()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("SIMSPT_CACHE", str(tmp_path / "file"))
    assert cache_folder("probes") == tmp_path / f"simspt-{os.getuid()}" / "probes"


@pytest.mark.parametrize("level", range(5))
def test_code_that_others_could_replace_is_refused(build, level):
    product = build()
    exposed = [product, *product.parents][level]
    exposed.chmod(0o757)
    with pytest.raises(InputError, match=f"{exposed} can be changed by other users"):
        build()


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize("level", range(5))
@pytest.mark.parametrize(("owners", "mode"), [((NOBODY, 0), 0o755), ((0, NOBODY), 0o775)])
def test_code_of_another_user_or_a_shared_group_is_refused(build, level, owners, mode):
    product = build()
    exposed = [product, *product.parents][level]
    os.chown(exposed, *owners)
    exposed.chmod(mode)
    with pytest.raises(InputError, match=r"another user|other users"):
        build()


def test_a_shared_temporary_folder_may_hold_the_cache_but_not_be_it(build, cache):
    product = build()
    cache.parent.chmod(0o1777)
    assert build() == product
    cache.chmod(0o1777)
    with pytest.raises(InputError, match="other users"):
        build()


def test_a_loose_umask_still_makes_a_private_cache(build):
    before = os.umask(0)
    try:
        assert build() == build()
    finally:
        os.umask(before)
