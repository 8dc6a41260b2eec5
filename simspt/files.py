"""Writing a file all at once or not at all, and finding simspt's own folders."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from simspt.errors import InputError

PathLike = str | os.PathLike[str]

_unfinished: set[Path] = set()


def check_writable(path: PathLike) -> None:
    """Refuse an output path now, before any long work is spent on filling it."""
    target = Path(path).resolve()
    if target.is_dir():
        raise InputError(f"Cannot write {path}: it is a folder. Name a file.")
    if not target.parent.is_dir():
        raise InputError(f"Cannot write {path}: its folder does not exist.")
    if not is_stream(path) and not os.access(target.parent, os.W_OK):
        raise InputError(f"Cannot write {path}: its folder is read-only.")


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` if the block succeeds."""
    if is_stream(path):
        yield Path(path)
        return
    check_writable(path)
    target = Path(path).resolve()
    scratch = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.part")
    _unfinished.add(scratch)
    try:
        yield scratch
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, scratch)
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)
        _unfinished.discard(scratch)


def discard_unfinished() -> None:
    """For a process that is about to end without unwinding."""
    for scratch in list(_unfinished):
        scratch.unlink(missing_ok=True)


def is_stream(path: PathLike) -> bool:
    """Devices and pipes are written in place: renaming over one would destroy it."""
    return Path(path).is_char_device() or Path(path).is_fifo()


def cache_folder(name: str) -> Path:
    """A writable folder for things that can be built again, even with a read-only home."""
    with suppress(OSError, RuntimeError):  # The latter: a user with no home folder.
        folder = Path(os.environ.get("SIMSPT_CACHE") or _home_cache() / "simspt", name)
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder.resolve()
    fallback = Path(tempfile.gettempdir(), f"simspt-{os.getuid()}")
    fallback.mkdir(mode=0o700, exist_ok=True)
    if fallback.lstat().st_uid != os.getuid():  # Code is loaded from here.
        raise InputError(f"{fallback} belongs to another user. Set SIMSPT_CACHE to a folder.")
    (fallback / name).mkdir(parents=True, exist_ok=True)
    return fallback / name


def _home_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def models_folder() -> Path:
    """The shipped models: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / "models" if (package / "models").is_dir() else package.parent / "models"
