"""Version 1 of the `.sspt` file, read as if it were the present version.

It has a JSON header, then each table as one Arrow stream, and then the SHA-256 of all that. Such a
stream is a valid chunk, so only the index has to be made.
"""

import hashlib
import json
from typing import Any

import pyarrow as pa

from simspt.graph.tables import RunKind

_DIGEST_BYTES = 32


def is_whole(content: memoryview) -> bool:
    return hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]


def index_of(content: memoryview, header_start: int, header_bytes: int) -> dict[str, Any]:
    offset, recordings = header_start + header_bytes, []
    for run in json.loads(bytes(content[header_start:offset]))["runs"]:
        tables = {}
        for name, size in run["tables"].items():
            chunk = {"offset": offset, "size": size, "sha256": None}
            tables[name] = [chunk | _rows_and_columns(content[offset : offset + size])]
            offset += size
        described = {"kind": _kind(run).name.lower(), "notes": run["notes"], "sites": run["sites"]}
        recordings.append(described | {"tables": tables, "advisory": []})
    return {"recordings": recordings}


def _kind(run: dict[str, Any]) -> RunKind:
    if run["ordered"]:
        return RunKind.PROGRAM
    label = str(run["notes"].get("provenance", {}).get("format"))
    return RunKind.TASKS if label.startswith("tasks") else RunKind.SCHEDULE


def _rows_and_columns(stream: memoryview) -> dict[str, Any]:
    """Unpacks only the narrowest column, since the rest may not fit in memory."""
    schema = pa.ipc.open_stream(pa.py_buffer(stream)).schema
    narrowest = min(range(len(schema)), key=lambda index: schema.types[index].bit_width)
    options = pa.ipc.IpcReadOptions(included_fields=[narrowest])
    rows = pa.ipc.open_stream(pa.py_buffer(stream), options=options).read_next_batch().num_rows
    return {"rows": rows, "columns": dict.fromkeys(schema.names)}
