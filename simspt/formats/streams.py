"""Reading text of any size, plain or gzipped, in pieces that end with a line."""

import gzip
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from simspt.support.arrays import Array
from simspt.support.errors import InputError
from simspt.support.memory import Forecast, reserve
from simspt.support.progress import stage
from simspt.support.reading import decode, line_error, over_limit, without_byte_order_mark
from simspt.support.units import format_size

MAX_RANKS = 2**24
MAX_LINE = 2**27  # A communicator of ten million ranks still fits.
MAX_WHOLE = 2**32
# Real traces shrink 5 to 30 times. Only beyond FREE_BYTES is the ratio held against a file.
MAX_EXPANSION = 200
FREE_BYTES = 2**26
CHUNK = 2**20
_PARSED_BYTES_A_BYTE = 5

_GZIP_MAGIC = b"\x1f\x8b"


def blocks(path: Path) -> Generator[bytes, None, None]:
    """The file's content, decompressed if need be."""
    with path.open("rb") as raw, stage(f"Reading {path.name}", path.stat().st_size) as advance:
        stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_MAGIC) else raw
        consumed = produced = 0
        forecast = Forecast(path, path.stat().st_size)
        try:
            while block := stream.read(CHUNK):
                advance(raw.tell() - consumed)
                consumed, produced = raw.tell(), produced + len(block)
                if produced > max(FREE_BYTES, MAX_EXPANSION * consumed):
                    raise InputError(
                        f"{path} expands more than {MAX_EXPANSION} times, which no real trace "
                        "does. If it is one, unpack it with gunzip first."
                    )
                forecast.reached(consumed)
                yield block
        except (EOFError, zlib.error, gzip.BadGzipFile):
            raise InputError(
                f"{path}: the compressed data is cut short or damaged near byte {raw.tell():,}. "
                "Copy the file again."
            ) from None


def line_chunks(path: Path) -> Iterator[tuple[int, bytes]]:
    """Whole lines, each with its newline, and the number of the first of them."""
    line, pending, bare_returns = 1, bytearray(), None
    # Undo what editors do: a byte-order mark, UTF-16, and lines that end in a bare CR.
    for block in without_byte_order_mark(blocks(path)):
        bare_returns = b"\n" not in block if bare_returns is None else bare_returns
        if bare_returns:
            block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if end := block.rfind(b"\n") + 1:
            text = b"".join((pending, memoryview(block)[:end]))
            yield line, text
            line += int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))
            pending.clear()
        pending += block[end:]
        if len(pending) > MAX_LINE:
            raise line_error(path, line, f"It is longer than the limit of {MAX_LINE >> 20} MiB.")
    if pending:
        yield line, bytes(pending + b"\n")


def whole_text(
    path: Path, what: str = "its format", limit: int = MAX_WHOLE, remedy: str = ""
) -> str:
    """A file that is parsed in one piece, of at most `limit` bytes once it is unpacked."""
    if not path.is_file():
        problem = f"is no plain file. It must be {what} of at most {format_size(limit)}."
        raise InputError(f"{path} {problem}")
    if path.stat().st_size > limit:
        raise over_limit(path, what, limit, remedy)
    content = bytearray()
    for block in blocks(path):
        content += block
        if len(content) > limit:
            raise over_limit(path, what, limit, remedy)
    reserve(_PARSED_BYTES_A_BYTE * len(content), f"Reading {path}", "Give a smaller file")
    return decode(bytes(content))


class Columns:
    """Named columns that grow. Room that is never written costs no memory."""

    def __init__(self, **dtypes: Any) -> None:
        self._columns = {name: np.empty(0, dtype) for name, dtype in dtypes.items()}
        self._rows = 0

    def append(self, *parts: Array) -> None:
        """Add a part to each column, in their order."""
        first, self._rows = self._rows, self._rows + len(parts[0])
        for (name, column), part in zip(self._columns.items(), parts, strict=True):
            if len(column) < self._rows:
                self._columns[name] = np.empty(4 * self._rows, column.dtype)
                self._columns[name][:first] = column[:first]
            self._columns[name][first : self._rows] = part

    def finish(self) -> dict[str, Array]:
        """The columns, which the caller now owns."""
        columns, self._columns = self._columns, {}
        for column in columns.values():
            column.resize(self._rows, refcheck=False)
        return columns


def scanned(
    chunks: Iterable[tuple[int, bytes]], scan: Callable[[int, bytes, Array], Array], width: int
) -> Iterator[tuple[int, bytes, Array]]:
    """Each chunk with what `scan` found in it, while a second thread scans the next.

    `scan` is lent a table `width` wide, with a row for every two bytes.
    """
    tables = [np.empty((0, width), np.int64)] * 2
    started: deque[tuple[int, bytes, Future[Array]]] = deque()
    with ThreadPoolExecutor(1) as scanner:
        for number, (line, text) in enumerate(chunks):
            if len(tables[number % 2]) <= len(text) // 2:
                tables[number % 2] = np.empty((len(text), width), np.int64)
            started.append((line, text, scanner.submit(scan, line, text, tables[number % 2])))
            if len(started) == 2:
                line, text, found = started.popleft()
                yield line, text, found.result()
        for line, text, found in started:
            yield line, text, found.result()
