"""Reading the files that people type or save, within stated limits."""

import codecs
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from simspt.support.errors import InputError
from simspt.support.files import PathLike
from simspt.support.outputs import note_input
from simspt.support.text import printable
from simspt.support.units import format_size

MAX_NESTING = 64

logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())  # Readers say what is wrong.


def decode(content: bytes) -> str:
    """Text in UTF-8, in UTF-16 with a byte-order mark, or else in Windows-1252."""
    from bs4.dammit import UnicodeDammit

    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""


def without_byte_order_mark(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """A stream in UTF-8 if a byte-order mark names its encoding, and otherwise as it is."""
    first, encoding = next(blocks, b""), None
    if first >= b"\xef":  # No mark sorts lower, and the import would slow every command.
        from bs4.dammit import EncodingDetector

        first, encoding = EncodingDetector.strip_byte_order_mark(first)
    blocks = chain([first], blocks)
    if encoding in (None, "utf-8"):
        return blocks
    return map(str.encode, codecs.iterdecode(blocks, str(encoding), "replace"))


def over_limit(path: PathLike, what: str, limit: int, remedy: str = "") -> InputError:
    problem = f"{path} is over the limit of {format_size(limit)} for {what}."
    return InputError(f"{problem} {remedy}".rstrip())


def too_deep(source: object, limit: int = MAX_NESTING) -> InputError:
    return InputError(f"{source} nests deeper than the limit of {limit} levels.")


def read_bytes(path: PathLike, what: str, limit: int) -> bytes:
    """A whole file or pipe of at most `limit` bytes. `what` is its kind, as in "a placement"."""
    note_input(path)
    try:
        with Path(path).open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if len(content) > limit:
        raise over_limit(path, what, limit)
    return content


def read_text(path: PathLike, what: str, limit: int) -> str:
    return decode(read_bytes(path, what, limit))


def parse_nested(parse: Callable[[str], Any], text: str, source: object) -> Any:
    """What `parse`, such as `json.loads`, makes of `text`, unless it nests too deeply to handle."""
    try:
        level = [value := parse(text)]
    except RecursionError:
        raise too_deep(source) from None
    for _ in range(MAX_NESTING + 1):
        groups = [each for each in level if isinstance(each, dict | list)]
        if not groups:
            return value
        level = [item for g in groups for item in (g.values() if isinstance(g, dict) else g)]
    raise too_deep(source)


def line_error(path: Path, line: int, problem: str) -> InputError:
    return InputError(f"{path}, line {line}: {problem}")


def quoted(text: str | bytes, width: int = 50) -> str:
    """Some of the user's text, fit for an error message."""
    words = (decode(text[: 8 * width]) if isinstance(text, bytes) else text).strip()
    return f"'{printable(words[:width])}{'…' if len(words) > width else ''}'"


@contextmanager
def located(place: object) -> Iterator[None]:
    """Begin the errors in the block with `place`, such as a file or an entry in it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
