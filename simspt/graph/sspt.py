"""The `.sspt` file. docs/sspt.md gives its layout."""

import hashlib
import json
import struct
from collections.abc import Iterator
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from simspt.graph.graph import TABLES, Graph, Notes
from simspt.graph.sites import Site
from simspt.graph.tables import RunKind, Table
from simspt.support.arrays import Array
from simspt.support.errors import InputError
from simspt.support.files import PathLike
from simspt.support.memory import SHORTER_RUN, reserve
from simspt.support.outputs import Output, writing
from simspt.support.text import legible

MAGIC = b"\x89SSPT\r\n\x1a"
FORMAT_VERSION = 1

_PREFIX = struct.Struct("<8sIQQ")  # magic, version, bytes in the file, bytes in the header
_DIGEST_BYTES = 32


def write_sspt(graph: Graph, path: PathLike) -> None:
    blocks: list[pa.Buffer] = []
    runs = []
    for run in (graph, *graph.repeats):
        encoded = {name: _encode(getattr(run, name)) for name in TABLES}
        blocks += encoded.values()
        runs.append(
            {
                "ordered": run.ordered,
                "notes": {spec.name: getattr(run.notes, spec.name) for spec in fields(Notes)},
                "sites": [asdict(site) for site in run.sites],
                "tables": {name: block.size for name, block in encoded.items()},
                "unpacked": sum(_bytes_in(getattr(run, name)) for name in TABLES),
            }
        )
    header = json.dumps({"runs": runs}, default=dict).encode()
    total = _PREFIX.size + len(header) + sum(block.size for block in blocks) + _DIGEST_BYTES
    digest = hashlib.sha256()
    with writing(path, Output.RUN) as scratch, scratch.open("wb") as file:
        for piece in (_PREFIX.pack(MAGIC, FORMAT_VERSION, total, len(header)), header, *blocks):
            digest.update(piece)
            file.write(piece)
        file.write(digest.digest())


def read_sspt(path: PathLike) -> Graph:
    reserve(Path(path).stat().st_size, f"Reading {path}", SHORTER_RUN)
    content = memoryview(Path(path).read_bytes())
    header_end = _check_envelope(content, path)
    try:
        header = json.loads(bytes(content[_PREFIX.size : header_end]))
        reserve(sum(run.get("unpacked", 0) for run in header["runs"]), "Unpacking", SHORTER_RUN)
        first, *repeats = _decode_runs(header["runs"], content[header_end:])
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (pa.ArrowException, ValueError, LookupError, TypeError, OSError) as error:
        raise InputError(f"{path} was not written by simspt: {error}") from error
    return replace(first, repeats=tuple(repeats)) if repeats else first


def _check_envelope(content: memoryview, path: PathLike) -> int:
    """Where the header ends, once the file is known to be whole and readable."""
    if not MAGIC.startswith(bytes(content[: len(MAGIC)])):
        raise InputError(f"{path} is not a .sspt file.")
    if len(content) < _PREFIX.size:
        raise InputError(f"{path} is truncated to {len(content)} bytes. Copy or record it again.")
    _, version, total, header_bytes = _PREFIX.unpack_from(content)
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, but this simspt reads up to "
            f"{FORMAT_VERSION}. Upgrade simspt."
        )
    if len(content) < total:
        raise InputError(
            f"{path} is truncated: it has {len(content)} of {total} bytes. Copy or record it again."
        )
    if hashlib.sha256(content[:-_DIGEST_BYTES]).digest() != content[-_DIGEST_BYTES:]:
        raise InputError(f"{path} is corrupt: its checksum is wrong. Copy or record it again.")
    return int(_PREFIX.size + header_bytes)


def _decode_runs(runs: list[dict[str, Any]], blocks: memoryview) -> Iterator[Graph]:
    for run in runs:
        tables: dict[str, Any] = {}
        for name, size in run["tables"].items():
            tables[name], blocks = TABLES[name](**_decode(blocks[:size])), blocks[size:]
        sites = (Site(**site | {"addresses": tuple(site["addresses"])}) for site in run["sites"])
        notes = Notes(**legible(run["notes"]))
        has_tasks = str(notes.provenance.get("format")).startswith("tasks")
        kind = (
            RunKind.PROGRAM if run["ordered"] else RunKind.TASKS if has_tasks else RunKind.SCHEDULE
        )
        yield Graph(sites=tuple(sites), kind=kind, notes=notes, **tables)


def _bytes_in(table: Table) -> int:
    return sum(values.nbytes for values in table.columns().values())


# Columns cross as raw buffers, since Arrow's own conversions import pandas, which is slow.
def _encode(table: Table) -> pa.Buffer:
    arrays = {}
    for name, values in table.columns().items():
        raw = np.ascontiguousarray(values, np.uint8 if values.dtype == bool else None)
        arrays[name] = pa.Array.from_buffers(
            pa.from_numpy_dtype(raw.dtype), len(raw), [None, pa.py_buffer(raw)]
        )
    batch = pa.RecordBatch.from_arrays(list(arrays.values()), list(arrays))
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def _decode(block: memoryview) -> dict[str, Array]:
    batch = pa.ipc.open_stream(pa.py_buffer(block)).read_next_batch()
    batch.validate(full=True)
    return {name: _to_numpy(batch.column(name)) for name in batch.schema.names}


def _to_numpy(array: pa.Array) -> Array:
    dtype = np.dtype(str(array.type))  # Arrow and NumPy name fixed-width numbers alike.
    return np.frombuffer(array.buffers()[1] or b"", dtype, len(array))
