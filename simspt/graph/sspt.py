"""The `.sspt` file, written and read a chunk at a time. docs/sspt.md is its reference."""

import hashlib
import json
import os
import shutil
import struct
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import MISSING, asdict, dataclass, fields, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from simspt.graph import migration
from simspt.graph.columns import Table, Tier
from simspt.graph.recording import TABLES, TIERS, Notes
from simspt.graph.sites import Site
from simspt.graph.tables import RunKind
from simspt.support.arrays import Array
from simspt.support.errors import InputError
from simspt.support.files import PathLike
from simspt.support.memory import SHORTER_RUN, reserve
from simspt.support.outputs import Output, writing
from simspt.support.text import legible

MAGIC = b"\x89SSPT\r\n\x1a"
FORMAT_VERSION = 2
CHUNK_ROWS = 2**18

_PREFIX = struct.Struct("<8sIQQ")  # magic, version, bytes in the file, bytes in the index
_DIGEST_BYTES = 32
_AGAIN = "Copy or record it again."
_MALFORMED = (pa.ArrowException, ValueError, LookupError, TypeError, AttributeError, OSError)
_KNOWN = {
    *TIERS,
    *(f"notes.{spec.name}" for spec in fields(Notes)),
    *(f"sites.{spec.name}" for spec in fields(Site)),
}


@dataclass(frozen=True)
class Chunk:
    """Where some consecutive rows of a table lie in the file."""

    table: str
    first_row: int
    rows: int
    offset: int
    size: int
    sha256: str | None  # Version 1 has one checksum for the whole file.
    columns: Mapping[str, Sequence[float] | None]  # The least and greatest value, where known.

    def may_hold(self, column: str, low: float, high: float) -> bool:
        """False if surely no row has a value of `column` from `low` to `high`."""
        default = TABLES[self.table].specs()[column].default
        bounds = self.columns.get(column, (default, default))
        return bounds is None or (bounds[0] <= high and low <= bounds[1])


@dataclass(frozen=True)
class RecordingIndex:
    """What a file says of one recording before any chunk is read."""

    kind: RunKind
    sites: tuple[Site, ...]
    notes: Notes
    chunks: Mapping[str, Sequence[Chunk]]  # Of each table, in the order of the rows.
    lengths: Mapping[str, int]  # Of each table, and of the sites.
    # Of a long run, whose own chunks are only those that all parts share. A part lists them too.
    parts: Sequence["RecordingIndex"] = ()
    weight: float = 1.0
    echoes: int = 0


class Packed(NamedTuple):
    """Some columns of a chunk, as they are stored."""

    rows: int
    stream: bytes
    columns: dict[str, list[float] | None]

    def beside(self, other: "Packed") -> "Packed":
        """With further columns of the same rows."""
        return Packed(self.rows, self.stream + other.stream, self.columns | other.columns)


def packed(name: str, columns: Mapping[str, Array]) -> Iterator[Packed]:
    """The chunks for some columns of the table `name`."""
    specs, rows = TABLES[name].specs(), len(next(iter(columns.values())))
    for first in range(0, rows, CHUNK_ROWS):
        whole = {each: values[first : first + CHUNK_ROWS] for each, values in columns.items()}
        used = {each: part for each, part in whole.items() if not specs[each].is_default(part)}
        used = used or dict([next(iter(whole.items()))])
        bounds = {each: _bounds(part) for each, part in used.items()}
        yield Packed(min(CHUNK_ROWS, rows - first), _encode(used).to_pybytes(), bounds)


def unpacked(name: str, chunk: Packed) -> dict[str, Array]:
    specs = TABLES[name].specs()
    return _decode(
        name, chunk.stream, {each: specs[each].dtype for each in chunk.columns}, chunk.rows
    )


class SsptWriter:
    """Takes the rows of each table in order, and the tables in any order or by turns."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._tables: dict[str, list[dict[str, Any]]] = {}
        self._parts: list[dict[str, Any]] = []
        self._recordings: list[dict[str, Any]] = []
        file.seek(_PREFIX.size)

    def append(self, name: str, table: Table) -> None:
        """Write further rows of the table `name`. They may refer to rows that are yet to come."""
        for chunk in packed(name, table.columns()):
            self.append_packed(name, chunk)

    def append_packed(self, name: str, chunk: Packed) -> None:
        entry = {
            "rows": chunk.rows,
            "offset": self._file.tell(),
            "size": len(chunk.stream),
            "sha256": hashlib.sha256(chunk.stream).hexdigest(),
            "columns": chunk.columns,
        }
        self._tables.setdefault(name, []).append(entry)
        self._file.write(chunk.stream)

    def end_part(self, echoes: int, weight: float = 1.0) -> None:
        """The rows since the last part are the next. Those that all parts share come last."""
        self._parts.append({"tables": self._tables, "echoes": echoes, "weight": weight})
        self._tables = {}

    def end_recording(self, *, kind: RunKind, sites: Sequence[Site], notes: Notes) -> None:
        """Describe the rows since the last call. Later rows belong to a repeat."""
        recording = {
            "kind": kind.name.lower(),
            "notes": vars(notes),
            "sites": [asdict(site) for site in sites],
            "tables": self._tables,
            **({"parts": self._parts} if self._parts else {}),
        }
        advisory = sorted(name for name in _names(recording) if TIERS.get(name) is Tier.ADVISORY)
        self._recordings.append(recording | {"advisory": advisory})
        self._tables, self._parts = {}, []

    def finish(self) -> None:
        if self._tables or self._parts or not self._recordings:
            raise ValueError("A .sspt file must end with end_recording.")
        index = json.dumps({"recordings": self._recordings}, default=dict).encode()
        total = self._file.tell() + len(index) + _DIGEST_BYTES
        prefix = _PREFIX.pack(MAGIC, FORMAT_VERSION, total, len(index))
        self._file.write(index + hashlib.sha256(prefix + index).digest())
        self._file.seek(0)
        self._file.write(prefix)


class SsptReader:
    """Reads the index at once, and each chunk when it is asked for."""

    def __init__(self, file: BinaryIO, path: PathLike) -> None:
        self._file, self._path = file, path
        self._lock = threading.Lock()
        self._length = os.fstat(file.fileno()).st_size
        self._whole: memoryview | None = None  # Version 1 can only be checked as a whole.
        index = self._read_index()
        with self.naming_the_file():
            self.recordings = [_recording(entry) for entry in index["recordings"]]
            if not self.recordings:
                raise InputError("The file holds no recording.")

    def read_chunk(self, recording: RecordingIndex, chunk: Chunk) -> Table:
        """The rows of one chunk, checked as far as they can be without the others."""
        table = self._table(chunk.table, [chunk])
        with self.naming_the_file():
            table.check(chunk.table, recording.lengths, chunk.first_row)
        return table

    def read_fields(self, recording: RecordingIndex) -> dict[str, Any]:
        """Those of a graph, for a recording that has no parts or for one part."""
        with self.naming_the_file():
            reserve(sum(map(_size, recording.chunks.values())), "Unpacking", SHORTER_RUN)
        described = {"kind": recording.kind, "sites": recording.sites, "notes": recording.notes}
        return described | {name: self._table(name, of) for name, of in recording.chunks.items()}

    @contextmanager
    def naming_the_file(self) -> Iterator[None]:
        """For faults in what a file says, once its checksums are known to be right."""
        try:
            yield
        except InputError as error:
            raise InputError(f"{self._path}: {error}") from error
        except _MALFORMED as error:
            raise InputError(f"{self._path} was not written by simspt: {error}") from error

    def _read_index(self) -> Any:
        path, length, prefix = self._path, self._length, self._file.read(_PREFIX.size)
        if not MAGIC.startswith(prefix[: len(MAGIC)]):
            raise InputError(f"{path} is not a .sspt file.")
        if length < _PREFIX.size:
            raise InputError(f"{path} is truncated to {length} bytes. {_AGAIN}")
        _, version, total, index_bytes = _PREFIX.unpack(prefix)
        if version > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, but this simspt reads up to "
                f"{FORMAT_VERSION}. Upgrade simspt."
            )
        if length < total:
            raise InputError(f"{path} is truncated: it has {length} of {total} bytes. {_AGAIN}")
        if version == 1:
            self._whole = content = self._read(0, length)
            self._expect(migration.is_whole(content))
            with self.naming_the_file():
                return migration.index_of(content, _PREFIX.size, index_bytes)
        self._expect(length == total >= _PREFIX.size + index_bytes + _DIGEST_BYTES)
        index = bytes(self._read(total - _DIGEST_BYTES - index_bytes, index_bytes))
        self._expect(hashlib.sha256(prefix + index).digest() == self._file.read())
        with self.naming_the_file():
            return json.loads(index)

    def _read(self, offset: int, size: int) -> memoryview:
        self._expect(offset + size <= self._length)
        if self._whole is not None:
            return self._whole[offset : offset + size]
        reserve(size, f"Reading {self._path}", SHORTER_RUN)
        with self._lock:
            self._file.seek(offset)
            return memoryview(self._file.read(size))

    def _expect(self, is_sound: bool) -> None:
        if not is_sound:
            raise InputError(f"{self._path} is corrupt: its checksum is wrong. {_AGAIN}")

    def _table(self, name: str, chunks: Sequence[Chunk]) -> Table:
        """Consecutive chunks as one table."""
        if not chunks:
            return TABLES[name].empty()
        specs, rows = TABLES[name].specs(), sum(chunk.rows for chunk in chunks)
        if len(chunks) == 1:
            columns = self._columns(chunks[0])
        else:
            columns = {each: np.empty(rows, dtype) for each, dtype in _stored(chunks).items()}
            for chunk in chunks:
                found, first = self._columns(chunk), chunk.first_row - chunks[0].first_row
                for each, values in columns.items():
                    values[first : first + chunk.rows] = found.get(each, specs[each].default)
        leader, spec = next(iter(specs.items()))
        columns.setdefault(leader, np.broadcast_to(spec.default, rows))  # It gives the length.
        return TABLES[name](**columns)

    def _columns(self, chunk: Chunk) -> dict[str, Array]:
        stream = self._read(chunk.offset, chunk.size)
        self._expect(chunk.sha256 is None or chunk.sha256 == hashlib.sha256(stream).hexdigest())
        with self.naming_the_file():
            return _decode(chunk.table, stream, _stored([chunk]), chunk.rows)


@contextmanager
def writing_sspt(path: PathLike) -> Iterator[SsptWriter]:
    """The file takes the place of `path` only if the block succeeds."""
    with (
        writing(path, Output.RUN) as scratch,
        scratch.open("wb") as file,
        # The prefix is written last, and a pipe cannot go back to it.
        nullcontext(file) if file.seekable() else TemporaryFile() as spool,
    ):
        yield (writer := SsptWriter(spool))
        writer.finish()
        if spool is not file:
            spool.seek(0)
            shutil.copyfileobj(spool, file)


@contextmanager
def reading_sspt(path: PathLike) -> Iterator[SsptReader]:
    with Path(path).open("rb") as file:
        yield SsptReader(file, path)


def _names(recording: Mapping[str, Any]) -> set[str]:
    """Of all that an entry of the index holds, as in "ops", "ops.site" and "notes.repairs"."""
    keys = {"notes": [recording["notes"]], "sites": recording["sites"]}
    names = {f"{name}.{key}" for name, rows in keys.items() for key in set().union(*rows)}
    for each in (recording, *recording.get("parts", ())):
        for name, chunks in each["tables"].items():
            names |= {name, *(f"{name}.{key}" for chunk in chunks for key in chunk["columns"])}
    return names


def _recording(entry: Mapping[str, Any]) -> RecordingIndex:
    unknown = _names(entry) - _KNOWN
    unknown -= {name for name in unknown if "." in name and name.partition(".")[0] in unknown}
    needed = sorted(unknown - set(entry["advisory"]))
    if (kind := entry["kind"].upper()) not in RunKind.__members__:
        needed.append(f"a run of the kind {entry['kind']}")
    if needed:
        listed = legible(", ".join(needed))
        raise InputError(f"It holds {listed}, which this simspt does not know. Upgrade simspt.")
    notes = Notes(**legible(_known("notes", entry["notes"])))
    if unknown:
        listed = legible(", ".join(sorted(unknown)))
        warning = f"Details from a newer simspt are left out: {listed}. Upgrade to use them."
        notes = replace(notes, warnings=(*notes.warnings, warning))
    sites = tuple(Site(**_known("sites", site)) for site in entry["sites"])

    def index(tables: Mapping[str, Any], **more: Any) -> RecordingIndex:
        chunks = {name: list(_chunks(name, tables.get(name, ()))) for name in TABLES}
        lengths = {name: sum(chunk.rows for chunk in each) for name, each in chunks.items()}
        lengths["sites"] = len(sites)
        return RecordingIndex(RunKind[kind], sites, notes, chunks, lengths, **more)

    shared, parts = entry["tables"], entry.get("parts", ())
    if any(
        shared.keys() & part["tables"].keys() or not 0 < part["weight"] < 2**53 for part in parts
    ):
        raise ValueError("a part has no weight, or a table that all parts share")
    return index(
        shared,
        parts=[
            index(shared | p["tables"], weight=p["weight"], echoes=int(p["echoes"])) for p in parts
        ],
    )


def _known(name: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if f"{name}.{key}" in _KNOWN}


def _chunks(name: str, entries: Sequence[Mapping[str, Any]]) -> Iterator[Chunk]:
    first_row = 0
    for entry in entries:
        for column, spec in TABLES[name].specs().items():
            if spec.default is MISSING and column not in entry["columns"]:
                raise ValueError(f"{name} has no column {column}")
        place = {key: entry[key] for key in ("rows", "offset", "size")}
        if not all(isinstance(number, int) and number >= 0 for number in place.values()):
            raise ValueError(f"a chunk of {name} has no place")
        columns = _known(name, entry["columns"])
        yield Chunk(name, first_row, **place, sha256=entry["sha256"], columns=columns)
        first_row += entry["rows"]


def _stored(chunks: Sequence[Chunk]) -> dict[str, type]:
    """The type of each column that one of `chunks` holds."""
    return {name: TABLES[c.table].specs()[name].dtype for c in chunks for name in c.columns}


def _size(chunks: Sequence[Chunk]) -> int:
    width = sum(np.dtype(dtype).itemsize for dtype in _stored(chunks).values())
    return width * sum(chunk.rows for chunk in chunks)


def _bounds(values: Array) -> list[float] | None:
    bounds = np.array([values.min(), values.max()])
    return bounds.tolist() if np.isfinite(bounds).all() else None


def _arrow_type(dtype: Any) -> pa.DataType:
    return pa.from_numpy_dtype(np.uint8 if np.dtype(dtype) == bool else dtype)


# Columns cross as raw buffers, since Arrow's own conversions import pandas, which is slow.
def _encode(columns: Mapping[str, Array]) -> pa.Buffer:
    arrays = [
        pa.Array.from_buffers(_arrow_type(raw.dtype), len(raw), [None, pa.py_buffer(raw)])
        for raw in map(np.ascontiguousarray, columns.values())
    ]
    batch, sink = pa.RecordBatch.from_arrays(arrays, list(columns)), pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def _decode(
    table: str, content: bytes | memoryview, types: Mapping[str, type], rows: int
) -> dict[str, Array]:
    source, arrays = pa.BufferReader(pa.py_buffer(content)), dict[str, pa.Array]()
    while source.tell() < len(content):
        (batch,) = pa.ipc.open_stream(source)
        batch.validate(full=True)
        arrays |= dict(zip(batch.schema.names, batch.columns, strict=True))
    columns: dict[str, Array] = {}
    for name, dtype in types.items():
        array = arrays[name]
        if array.type != _arrow_type(dtype) or array.null_count or len(array) != rows:
            raise ValueError(f"{table}.{name} is not {rows} of {np.dtype(dtype)}")
        columns[name] = np.frombuffer(array.buffers()[1] or b"", dtype, rows)
    return columns
