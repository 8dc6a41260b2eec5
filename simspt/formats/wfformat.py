"""WfFormat, the JSON in which WfCommons publishes runs of workflows."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from simspt.errors import InputError
from simspt.formats.streams import line_error, quoted, whole_text
from simspt.formats.task_graph import MAX_SIZE, Task, task_graph
from simspt.graph.graph import Graph, Notes
from simspt.units import NS_PER_S, format_time

_REQUIRED: Any = object()
_KINDS: dict[type, str] = {dict: "an object", list: "a list", str: "text"}


@dataclass(frozen=True)
class _Node:
    """A JSON value that knows its place in the file."""

    value: Any
    path: Path
    place: str = ""

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.path}: {self.place or 'the top level'} {problem}")

    def of(self, kind: type) -> Any:
        if not isinstance(self.value, kind):
            raise self.error(f"must be {_KINDS[kind]} in WfFormat.")
        return self.value

    def get(self, *keys: str, default: Any = _REQUIRED) -> "_Node":
        """The first of `keys` that is present: the versions differ in their spelling."""
        key = next((key for key in keys if self.of(dict).get(key) is not None), None)
        if key is None and default is _REQUIRED:
            raise self.error(f"has no {keys[0]!r}, which a replay needs.")
        place = f"{self.place}.{key or keys[0]}".lstrip(".")
        return _Node(self.value[key] if key else default, self.path, place)

    def items(self, *keys: str, default: Any = _REQUIRED) -> list["_Node"]:
        found = self.get(*keys, default=default)
        return [_Node(v, self.path, f"{found.place}[{n}]") for n, v in enumerate(found.of(list))]

    def text(self) -> str:
        return str(self.value) if type(self.value) is int else str(self.of(str))

    def amount(self) -> float:
        if type(self.value) not in (int, float) or not 0 <= self.value <= MAX_SIZE:
            raise self.error(f"must be a number from 0, not {quoted(str(self.value))}.")
        return float(self.value)


@dataclass(frozen=True)
class _Entry:
    """One task, in the same terms for every version."""

    structure: _Node
    execution: _Node
    inputs: set[str]
    outputs: dict[str, int]


def read_wfformat(path: Path) -> Graph:
    root = _Node(_parse(path), path)
    version = str(root.get("schemaVersion", default="1.5").value)
    if not re.match(r"1(\.|$)", version):
        raise InputError(f"{path} is WfFormat {quoted(version)}. simspt reads versions 1.x.")
    workflow = root.get("workflow")
    if "specification" in workflow.of(dict):
        execution, entries = workflow.get("execution"), _split_entries(workflow)
    else:
        execution, entries = workflow, _flat_entries(workflow)
    tasks = [_task(name, entry) for name, entry in entries.items()]
    one_sided = _link(tasks, entries)
    span = execution.get("makespanInSeconds", "makespan", default=0).amount() * NS_PER_S
    caveat = (
        f"The recorded makespan of {format_time(span)} includes queueing and file transfers. "
        "Replay counts only the tasks' run times, with unlimited workers unless you set workers."
    )
    repair = f"Kept {one_sided:,} dependencies that only the parent or only the child lists."
    notes = Notes(
        provenance={"format": f"tasks (WfFormat {version})"},
        repairs=(repair,) if one_sided else (),
        warnings=(caveat,) if span else (),
        span_ns=span or None,
    )
    return task_graph(tasks, path, notes)


def _parse(path: Path) -> Any:
    try:
        return json.loads(whole_text(path))
    except json.JSONDecodeError as error:
        problem = f"The JSON is damaged or cut short at column {error.colno}: {error.msg}."
        raise line_error(path, error.lineno, problem) from None
    except InputError:
        raise
    except (RecursionError, ValueError):
        raise InputError(f"{path} nests too deeply or holds an endless number.") from None


def _by_name(nodes: list[_Node], *keys: str) -> dict[str, _Node]:
    named: dict[str, _Node] = {}
    for node in nodes:
        name = node.get(*keys).text()
        if named.setdefault(name, node) is not node:
            raise node.error(f"repeats the {keys[0]} {quoted(name)}. Rename one of them.")
    return named


def _size(file: _Node) -> int:
    return round(file.get("sizeInBytes", default=0).amount())


def _split_entries(workflow: _Node) -> dict[str, _Entry]:
    """From version 1.5, structure and run times stand apart and are joined by id."""
    specification, execution = workflow.get("specification"), workflow.get("execution")
    sizes = {
        file.get("id").text(): _size(file) for file in specification.items("files", default=[])
    }
    runs = _by_name(execution.items("tasks"), "id")
    entries = {}
    for name, task in _by_name(specification.items("tasks"), "id").items():
        if name not in runs:
            raise task.error(f"({quoted(name)}) has no run time under {execution.place}.tasks.")
        inputs = {file.text() for file in task.items("inputFiles", default=[])}
        outputs = [file.text() for file in task.items("outputFiles", default=[])]
        entries[name] = _Entry(task, runs.pop(name), inputs, {f: sizes.get(f, 0) for f in outputs})
    for name, run in runs.items():
        raise run.error(f"({quoted(name)}) is not among {specification.place}.tasks.")
    return entries


def _flat_entries(workflow: _Node) -> dict[str, _Entry]:
    """Up to version 1.4, each task holds its own run time and files."""
    entries = {}
    for name, task in _by_name(workflow.items("tasks", "jobs"), "name").items():
        files = [
            (file.get("link").text(), file.get("name", "id").text(), _size(file))
            for file in task.items("files", default=[])
        ]
        inputs = {file for link, file, _ in files if link == "input"}
        outputs = {file: size for link, file, size in files if link == "output"}
        entries[name] = _Entry(task, task, inputs, outputs)
    return entries


def _task(name: str, entry: _Entry) -> Task:
    seconds = entry.execution.get("runtimeInSeconds", "runtime").amount()
    command = entry.execution.get("command", default={}).value
    program = command.get("program") if isinstance(command, dict) else None
    # Nextflow names a task after its process; Pegasus gives each a name of its own.
    fields = entry.structure.value
    kinds = (fields.get("category"), fields.get("name"), program, re.sub(r"_ID\d+$", "", name))
    usable = (k for k in kinds if isinstance(k, str) and k != name and len(k.split()) == 1)
    return Task(name, seconds * NS_PER_S, category=next(usable, None))


def _link(tasks: list[Task], entries: dict[str, _Entry]) -> int:
    """Fill in what each task needs. Returns how many links only one side lists."""
    index = {name: number for number, name in enumerate(entries)}
    in_order = list(entries.values())
    # In some old files, the lists name a task by its id.
    index = {str(e.structure.value.get("id")): n for n, e in enumerate(in_order)} | index

    def listed(key: str) -> set[tuple[int, int]]:
        pairs = set()
        for number, entry in enumerate(in_order):
            for other in entry.structure.items(key, default=[]):
                if other.text() not in index:
                    raise other.error(f"names {quoted(other.text())}, which is not a task.")
                pairs.add((number, index[other.text()]))
        return pairs

    upwards, downwards = listed("parents"), {(b, a) for a, b in listed("children")}
    for child, parent in sorted(upwards | downwards):
        outputs = in_order[parent].outputs
        shared = outputs.keys() & in_order[child].inputs
        tasks[child].needs[parent] = sum(outputs[file] for file in shared)
    return len(upwards ^ downwards) if upwards and downwards else 0
