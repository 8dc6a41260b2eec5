"""The folder of compiled probes and kernels. What is in it runs as code, so it must be private."""

import grp
import os
import pwd
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from simspt.support.errors import InputError
from simspt.support.files import replacing

_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH


def cache_folder(*names: str, root: str | None = None) -> Path:
    """A writable folder for things that can be built again, even with a read-only home."""
    with suppress(OSError, RuntimeError):  # The latter: a user with no home folder.
        folder = _made(Path(root or os.environ.get("SIMSPT_CACHE") or _in_home()), names)
        if os.access(folder, os.W_OK):
            return folder
    fallback = Path(tempfile.gettempdir(), f"simspt-{os.getuid()}")
    fallback.mkdir(mode=0o700, exist_ok=True)
    _check(fallback)  # Another user may have put a link here.
    return _made(fallback, names)


def is_cached(path: Path) -> bool:
    """Whether this file of a `cache_folder` exists. One that others could change is refused."""
    try:
        _check(path)
    except FileNotFoundError:
        return False
    return True


@contextmanager
def caching(path: Path) -> Iterator[Path]:
    """A scratch path that becomes this file of a `cache_folder`, whatever the umask."""
    with replacing(path) as scratch:
        yield scratch
        scratch.chmod(scratch.stat().st_mode & ~_OTHERS_WRITE)


def _in_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "simspt")


def _made(root: Path, names: tuple[str, ...]) -> Path:
    """Whoever can write to a folder above the cache can swap the cache, so those count too."""
    root = root.resolve()
    path = root.joinpath(*names).resolve()
    for folder in (*reversed(path.parents), path):
        if not folder.is_dir():
            folder.mkdir(mode=0o755, exist_ok=True)
        _check(folder, may_be_sticky=folder in root.parents)
    return path


def _check(path: Path, *, may_be_sticky: bool = False) -> None:
    facts = path.lstat()
    by_group = facts.st_mode & stat.S_IWGRP and not _is_personal(facts.st_gid)
    by_others = by_group or facts.st_mode & stat.S_IWOTH
    # In a user namespace, root's files have the number that the top folder has.
    if facts.st_uid not in (os.getuid(), 0, Path("/").stat().st_uid):
        problem, remedy = "belongs to another user", "Set"
    elif by_others and not (may_be_sticky and facts.st_mode & stat.S_ISVTX):
        problem, remedy = "can be changed by other users", "Run chmod go-w on it, or set"
    else:
        return
    raise InputError(
        f"simspt loads code from its cache, and {path} {problem}. "
        f"{remedy} SIMSPT_CACHE to a folder of your own."
    )


def _is_personal(gid: int) -> bool:
    """Many systems give each user but root a group of their own, and a umask that lets it write."""
    try:
        user, group = pwd.getpwuid(os.getuid()), grp.getgrgid(gid)
    except KeyError:
        return False
    return gid == user.pw_gid != 0 and {group.gr_name, *group.gr_mem} == {user.pw_name}
