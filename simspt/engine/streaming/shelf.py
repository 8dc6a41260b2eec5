"""Keeping what each part has cost to make: in memory at first, and then in a temporary file."""

import mmap
import pickle
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import IO, TypeVar

import numpy as np

from simspt.support.arrays import Array

Item = TypeVar("Item")

MEMORY_BYTES = 30_000_000
_SPARE_DISK_BYTES = 2**30
_MOST_MAPPED_BYTES = 300_000_000
_CACHE_LINE = 64


class Shelf:
    def __init__(self, *, in_memory: bool = True) -> None:
        self._held, self._written = 0 if in_memory else MEMORY_BYTES, 0
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def keep(self, item: Item) -> Callable[[], Item] | None:
        """What gives `item` back. None if there is no room, so that it has to be made again."""
        buffers: list[pickle.PickleBuffer] = []
        outline = pickle.dumps(item, protocol=5, buffer_callback=buffers.append)
        pieces = [buffer.raw() for buffer in buffers]
        sizes = [len(piece) for piece in pieces]
        with self._lock:
            if self._held + sum(sizes) <= MEMORY_BYTES:
                self._held += sum(sizes)
                return lambda: item
            try:
                start = self._write(pieces)
            except OSError:
                return None
        return lambda: pickle.loads(outline, buffers=self._read(start, sizes))

    def put(self, words: Array) -> int | None:
        """Where in `mapped` they begin. None if there is no room."""
        with self._lock:
            try:
                return self._write([words.data.cast("B")]) // words.itemsize
            except OSError:
                return None

    def mapped(self) -> tuple[Array, Callable[[], None]]:
        """The file as words, and what lets go of the pages that were read, if they may be many."""
        assert self._file
        mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)

        def give_back() -> None:
            if len(mapped) > _MOST_MAPPED_BYTES:
                mapped.madvise(mmap.MADV_DONTNEED)

        return np.frombuffer(mapped, np.int64, len(mapped) // 8), give_back

    def _write(self, pieces: list[memoryview]) -> int:
        start, size = self._written, sum(_padded(len(piece)) for piece in pieces) + 1
        if shutil.disk_usage(tempfile.gettempdir()).free < size + _SPARE_DISK_BYTES:
            raise OSError("The temporary folder is nearly full.")
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        self._file.seek(start)
        for piece in pieces:
            self._file.writelines([piece, bytes(-len(piece) % _CACHE_LINE)])
        self._file.write(b"\0")  # Nothing cannot be mapped.
        self._file.flush()
        self._written += _padded(size, mmap.ALLOCATIONGRANULARITY)
        return start

    def _read(self, start: int, sizes: list[int]) -> Iterable[memoryview]:
        """Mapping spares a copy. The pages count as the process's only while the item lives."""
        assert self._file
        length = sum(map(_padded, sizes)) + 1
        mapped = mmap.mmap(self._file.fileno(), length, access=mmap.ACCESS_COPY, offset=start)
        first, view = 0, memoryview(mapped)
        for size in sizes:
            yield view[first : first + size]
            first += _padded(size)


def _padded(size: int, unit: int = _CACHE_LINE) -> int:
    return size + -size % unit
