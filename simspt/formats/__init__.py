"""One door for every kind of input. A file's format is found by its content, never its name."""
# ruff: noqa: E501

import gzip
import os
import re
import zlib
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, Union
from weakref import WeakKeyDictionary

from simspt.formats.json_kinds import LIST_THE_TASKS, USE_A_TRACE, check_is_wfformat
from simspt.graph.graph import Graph
from simspt.support.errors import InputError, suggestion
from simspt.support.files import PathLike
from simspt.support.outputs import note_input
from simspt.support.reading import without_byte_order_mark

if TYPE_CHECKING:
    import networkx as nx

Run: TypeAlias = Union[Graph, PathLike, "nx.DiGraph"]

_read_from: WeakKeyDictionary[Graph, Path] = WeakKeyDictionary()

_HEAD_BYTES = 1 << 16
_MOST_FILES_IN_AN_ARCHIVE = 1000


@dataclass(frozen=True)
class Format:
    name: str
    signature: bytes  # A pattern that matches the start of the file, once `_head` has tidied it.
    reader: str  # `module:function` under simspt. It takes a Path and returns a Graph.
    gzip: bool = False  # Whether the reader also takes a compressed file.
    distinctive: bool = True  # Whether the signature can pick the file out of a folder.


_COMMENTS = rb"(?:\s++|//[^\r\n]*+|#[^\r\n]*+|/\*.*?\*/)*+"
_DOT_KEYWORDS = rb"(?i:(?:strict\s+)?(?:di)?graph)\b"
_DOT_NAME = rb'(?:"(?:[^"\\]|\\.)*+"|[^\r\n{,;"/#]*+)'

_DOT = Format(
    "DOT",
    _COMMENTS + _DOT_KEYWORDS + _COMMENTS + _DOT_NAME + _COMMENTS + rb"\{",
    "formats.tasks.dot:read_dot",
    gzip=True,
)
# This signature fits all JSON, so `detect` then looks at the keys.
_WFFORMAT = Format(
    "WfFormat",
    _COMMENTS + rb'(?:\{|\[\s*[\[\]{"\d])',
    "formats.tasks.wfformat:read_wfformat",
    gzip=True,
)

# The first that matches is taken.
FORMATS = (
    Format(".sspt", rb"\x89S", "graph.graph:read_sspt"),
    Format("unmerged records", rb'\{"simspt": ', "capture.merging:read_parts"),
    Format("OTF2", rb"..OTF2\0", "formats.otf2:read_otf2"),
    Format("Paraver", rb"\s*#Paraver", "formats.paraver.reader:read_paraver", gzip=True),
    Format(
        "GOAL", _COMMENTS + rb"(?:num_ranks|rank\s+\d+\s*\{)", "formats.goal:read_goal", gzip=True
    ),
    _WFFORMAT,
    _DOT,
    Format(
        "task CSV",
        rb"(?!\s*[\[{<])[^\0]*?(?i:duration|time|predecessor|depend|task|name|after)[^\0]*\Z",
        "formats.tasks.csv:read_task_csv",
        distinctive=False,
    ),
)
_MODEL_READER = "formats.models:read_model"
_DIGRAPH_READER = "formats.tasks.fields:read_digraph"

_UNPACK = "Unpack it first."
# What else people may hand us: its signature, what it is, and what to do.
_NOT_READ = (
    (rb"\x7fELF|#!/", "a program", "Record it first: simspt record -o run.sspt -- mpirun ..."),
    (rb"\x03B[\x01\x02]\0{7}", "one part of an OTF2 archive", "Give the .otf2 file or its folder."),
    (rb"\s*(?:DEFAULT_OPTIONS|STATES\s|EVENT_TYPE\s|LEVEL \w+ SIZE)", "the labels of a Paraver trace", "Give the .prv file."),
    (rb"\s*#DIMEMAS", "a Dimemas trace", "Give the Paraver trace that it was made from."),
    (rb"\s*%EventDef|(?:#[^\n]*\n)+%EventDef", "a Paje trace", USE_A_TRACE),
    (rb"\s*(?:graph|flowchart) +(?:T[BD]|BT|LR|RL)\b", "a Mermaid diagram", LIST_THE_TASKS),
    (rb"(?:[^\n]*+\n)*?(?:cwlVersion:|jobs:\s*\n\s+[\w-]+:)", "a workflow's definition, which holds no run times", LIST_THE_TASKS),
    (rb"\s*```", "text in a Markdown fence", "Delete the lines that begin with ```."),
    (rb"(?:anchor\.xml|\d+\.(?:data|index))\0", "a Cube profile, which holds no events", "Run Score-P with SCOREP_ENABLE_TRACING=true."),
    (rb"\d+ templated_functions", "a TAU profile, which holds no events", USE_A_TRACE),
    (rb"HPCTOOLKIT|HPCRUN|HPCPROF", "HPCToolkit data", USE_A_TRACE),
    (rb"PERFILE2", "a perf recording", USE_A_TRACE),
    (rb"SQLite format 3", "an SQLite database, such as Nsight exports", USE_A_TRACE),
    (rb"PAR1|ARROW1", "a Parquet or Arrow table", "Give the run that it was made from."),
    (rb"(?:\s|#[^\n]*+)*+PARAMETER\s", "Extra-P's text input", "Give it to simspt scale."),
    (rb".*(?:# OSU MPI|Intel ?\(R\) MPI Benchmarks|# Netgauge)", "a benchmark's output", "Give it to simspt calibrate --from."),
    (rb"PK\x03\x04.*(?:xl/|\[Content_Types|opendocument)|\xd0\xcf\x11\xe0", "a spreadsheet", "Save the tasks as CSV."),
    (rb"PK\x03\x04", "a zip archive", _UNPACK),
    (rb".{257}ustar", "a tar archive", _UNPACK),
    (rb"BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd", "compressed with bzip2, xz or zstd", _UNPACK),
)  # fmt: skip


def load(run: Run) -> Graph:
    """The graph of a `.sspt` file, a trace, an archive's folder, a `model:` or a `DiGraph`."""
    if isinstance(run, Graph):
        note_input(_read_from.get(run))
        return run
    if isinstance(run, str) and run.startswith("model:"):
        return _read(_MODEL_READER, run)
    if hasattr(run, "is_directed"):
        return _read(_DIGRAPH_READER, run)
    if not isinstance(run, str | os.PathLike):
        raise InputError(f"A run is a path, a Graph or a DiGraph, not {type(run).__name__}.")
    if not os.fspath(run):
        raise InputError("The name of the run is empty. Give a file.")
    try:
        path = _find_in_folder(Path(run)) if Path(run).is_dir() else Path(run)
        note_input(path)
        graph = _read(detect(path).reader, path)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or run}: {error.strerror}.") from error
    _read_from[graph] = path.absolute()
    return graph


def detect(path: Path) -> Format:
    """The format of the file at `path`, or an error that says what else it is."""
    if not path.exists():
        raise InputError(f"{path} does not exist. {_similar_file(path)}".strip())
    if not path.is_file():
        raise InputError(f"{path} is a pipe or a device. Save the run to a file first.")
    head, compressed = _head(path)
    if not head.strip():
        raise InputError(f"{path} is empty. Copy or record it again.")
    found = next((known for known in FORMATS if _starts(head, known.signature)), None)
    if found is _WFFORMAT:
        check_is_wfformat(path)
    if not (found and found.distinctive):
        for signature, what, remedy in _NOT_READ:
            if _starts(head, signature):
                raise InputError(f"{path} is {what}; simspt does not read it as a run. {remedy}")
    if not found:
        names = ", ".join(known.name for known in FORMATS)
        hint = " It holds NUL bytes. If it is text, save it as UTF-8." * (b"\0" in head)
        raise InputError(f"{path} is in no format that simspt reads: {names}.{hint}")
    if compressed and not found.gzip:
        raise InputError(f"{path} is a compressed {found.name} file. Run gunzip on it first.")
    return found


def _read(reader: str, source: Any) -> Graph:
    module, function = reader.split(":")
    graph: Graph = getattr(import_module(f"simspt.{module}"), function)(source)
    return graph


def _starts(head: bytes, signature: bytes) -> bool:
    return re.match(signature, head, re.DOTALL) is not None


def _head(path: Path) -> tuple[bytes, bool]:
    """The first bytes, unpacked and with text in UTF-8, and whether they were compressed."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if compressed := head.startswith(b"\x1f\x8b"):
        try:
            with gzip.open(path) as unpacked:
                head = unpacked.read(_HEAD_BYTES)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(
                f"{path} is a truncated or damaged gzip file. Copy it again."
            ) from error
    return b"".join(without_byte_order_mark(iter([head]))), compressed


def _find_in_folder(folder: Path) -> Path:
    files = sorted(path for path in folder.iterdir() if path.is_file())
    if len(files) > _MOST_FILES_IN_AN_ARCHIVE:
        raise InputError(f"The folder {folder} holds {len(files):,} files. Name the run's own.")
    formats = {path: found for path in files if (found := _detect_quietly(path))}
    # A run may have a drawing of its graph beside it.
    undrawn = {path: found for path, found in formats.items() if found is not _DOT} or formats
    runs = [path for path, found in undrawn.items() if found.distinctive] or list(undrawn)
    if not runs:
        raise InputError(f"The folder {folder} holds no run that simspt reads. Name a file.")
    if len(runs) > 1:
        names = ", ".join(path.name for path in runs[:4]) + (", ..." if len(runs) > 4 else "")
        raise InputError(f"The folder {folder} holds {len(runs)} runs ({names}). Name one.")
    return runs[0]


def _detect_quietly(path: Path) -> Format | None:
    try:
        return detect(path)
    except (InputError, OSError):
        return None


def _similar_file(path: Path) -> str:
    neighbours = [other.name for other in path.parent.glob("*")][:_MOST_FILES_IN_AN_ARCHIVE]
    hint = suggestion(path.name, neighbours)
    return hint if hint.startswith("Did you mean") else ""
