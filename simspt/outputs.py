"""The one check that keeps an output from destroying another file.

An output may take the place of an earlier file of its own kind, unless that file is an input of
the same command. Inputs are noted as they are opened, so that side files count too.
"""

import gzip
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from enum import Enum
from pathlib import Path

from simspt.errors import InputError
from simspt.files import PathLike, check_writable, replacing

_HEAD_BYTES = 1 << 14
_TEXT = rb"(?![^\0]*\0)"
# Every table of tasks has a column of predecessors, and no table of results has one.
_NO_TASKS = rb"""(?!(?:.*[\n\r,;\t|])?[ "']*(?i:(?:\w+[ _])?
    (?:pred(?:s|ecessors?)?|dep(?:s|end\w*)|after|needs|requires|parents?|prerequisites|blocked
    |upstream)(?:[ _-]?(?:on|by|ids?))?(?:\ *\([^)\n]*\))?)[ "']*[\n\r,;\t|])"""

_inputs: ContextVar[set[tuple[int, int]] | None] = ContextVar("inputs", default=None)


class Output(Enum):
    """What simspt writes: the words for each kind, and how a file of that kind begins."""

    RUN = "a run", rb"\x89SSPT"
    TABLE = "a table of results", _TEXT + _NO_TASKS + rb"(?![\s{[<#])"
    MACHINE = "a machine file", _TEXT + rb"(?:.*\n)?(?:format\ =\ \d|latency\ *=|bandwidth\ *=)"
    PAGE = "a page by simspt", rb"<!doctype\ html>.*<title>(?:[^<]*:\ )?simspt(?:\ report)?</title>"
    PNG = "a PNG image", rb"\x89PNG"
    SVG = "an SVG image", rb"<[?s].*?svg"
    PDF = "a PDF file", rb"%PDF"
    GOAL = "a GOAL schedule", rb"num_ranks\ \d"
    PERFETTO = "a Perfetto trace", rb'\{"displayTimeUnit":"ns","traceEvents"'
    PARQUET = "a Parquet table", rb"PAR1"

    def __init__(self, words: str, signature: bytes) -> None:
        self.words, self.signature = words, signature


@contextmanager
def guarding_inputs() -> Iterator[None]:
    """The extent of one command, also as a decorator. One inside another shares its inputs."""
    known = _inputs.get()
    token = _inputs.set(set() if known is None else known)
    try:
        yield
    finally:
        _inputs.reset(token)


def note_input(*given: object) -> None:
    """Keep the command's outputs off whichever of `given` name a file."""
    known = _inputs.get()
    for path in given:
        if known is not None and isinstance(path, str | os.PathLike):
            with suppress(OSError, ValueError):
                known.add(_identity(path))


def check_output(path: PathLike, kind: Output) -> None:
    """Refuse `path` unless it can be written without loss. Call it before any long work."""
    check_writable(path)
    target = Path(path)
    if not target.is_file():
        return
    if _identity(target) in (_inputs.get() or ()):
        raise InputError(f"Cannot write {path}: it is an input of this command. Name another file.")
    if not _is_replaceable(target, kind):
        raise InputError(
            f"Cannot write {path}: it exists, and is not {kind.words}. "
            "Name another file, or delete this one first."
        )


def writing(path: PathLike, kind: Output) -> AbstractContextManager[Path]:
    """A scratch path that takes the place of the output `path` if the block succeeds."""
    check_output(path, kind)
    return replacing(path)


def _identity(path: PathLike) -> tuple[int, int]:
    """The same through every link, hard or symbolic."""
    facts = Path(path).stat()
    return facts.st_dev, facts.st_ino


def _is_replaceable(path: Path, kind: Output) -> bool:
    if not path.stat().st_size:
        return True
    is_packed = kind is Output.PERFETTO and path.suffix.lower() == ".gz"
    try:
        with gzip.open(path) if is_packed else path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except (OSError, EOFError, zlib.error):
        return False
    if kind is Output.TABLE and path.resolve().suffix.lower() != ".csv":
        # Nearly any text is CSV, so under another name it must have a heading as simspt writes it.
        header = head.partition(b"\n")[0]
        if not re.fullmatch(rb"(?:[^,]+,)*(?:\w+_s|id|bytes)(?:,[^,]+)*", header):
            return False
    return re.match(kind.signature, head, re.DOTALL | re.VERBOSE) is not None
