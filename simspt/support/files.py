"""Writing a file all at once or not at all, and finding the shipped models."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from simspt.support.errors import InputError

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


def models_folder() -> Path:
    """The shipped models: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "models" if (package / "models").is_dir() else package.parent / "models"
