"""WfFormat, the JSON in which WfCommons publishes runs of workflows."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from simspt.formats.other_kinds import parse_json
from simspt.formats.streams import whole_text
from simspt.formats.tasks import MAX_SIZE, Task, bare_number, task_graph
from simspt.graph.draft import Draft
from simspt.graph.graph import Graph
from simspt.support.errors import InputError
from simspt.support.reading import quoted
from simspt.support.text import counted, listed, printable
from simspt.support.units import NS_PER_S, format_size, format_time

_REQUIRED: Any = object()
_KINDS: dict[type, str] = {dict: "an object", list: "a list", str: "text"}
_REPLAY = "Replay counts only the tasks' run times, with unlimited workers unless you set workers."
_RUN_TIME = ("runtimeInSeconds", "runtime")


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
        number: Any = bare_number(self.value) if isinstance(self.value, str) else self.value
        if type(number) not in (int, float) or not 0 <= number <= MAX_SIZE:
            raise self.error(f"must be a number from 0, not {quoted(str(self.value))}.")
        return float(number)


@dataclass(frozen=True)
class _Entry:
    """One task, in the same terms for every version."""

    structure: _Node
    execution: _Node
    inputs: set[str]
    outputs: dict[str, int]

    @property
    def kind(self) -> str:
        """compute, transfer or auxiliary. Version 1.5 dropped the key, but some writers keep it."""
        stated = self.structure.value.get("type") or self.execution.value.get("type")
        return str(stated or "compute").lower()

    @property
    def is_untimed(self) -> bool:
        """SimGrid's transfers have a size in place of a run time."""
        seconds = self.execution.get(*_RUN_TIME, default=None).value
        return seconds is None and self.kind in ("transfer", "auxiliary")

    @property
    def transferred(self) -> int:
        if self.kind != "transfer":
            return 0
        return round(self.execution.get("writtenBytes", "bytesWritten", default=0).amount())


def read_wfformat(path: Path) -> Graph:
    root = _Node(parse_json(path, whole_text(path)), path)
    version = str(root.get("schemaVersion", default="1.5").value)
    if not re.match(r"1(\.|$)", version):
        raise InputError(f"{path} is WfFormat {quoted(version)}. simspt reads versions 1.x.")
    workflow = root.get("workflow")
    if "specification" in workflow.of(dict):
        execution, entries = workflow.get("execution"), _split_entries(workflow)
    else:
        execution, entries = workflow, _flat_entries(workflow)
    tasks = [_task(name, entry) for name, entry in entries.items()]
    draft = Draft(format=f"tasks (WfFormat {version})")
    draft.repairs += _link(tasks, entries)
    span = execution.get("makespanInSeconds", "makespan", default=0).amount() * NS_PER_S
    draft.warnings += [*_about_untimed(entries), *_about_makespan(span, tasks)]
    return task_graph(tasks, path, draft, span_ns=span or None)


def _about_untimed(entries: dict[str, _Entry]) -> Iterator[str]:
    if untimed := [name for name, entry in entries.items() if entry.is_untimed]:
        size = sum(entries[name].transferred for name in untimed)
        moved = f" for moving {format_size(size)}" if size else ""
        yield (
            f"The file gives no run time for {printable(listed(untimed))}, so replay counts none"
            f"{moved}. Add a runtimeInSeconds to each such transfer or auxiliary task."
        )


def _about_makespan(span: float, tasks: list[Task]) -> Iterator[str]:
    if span and any(task.needs for task in tasks):
        yield (
            f"The recorded makespan of {format_time(span)} includes any queueing and file "
            f"transfers between tasks. {_REPLAY}"
        )
    elif span:  # Lost dependencies would explain it as well as a queue would.
        total = format_time(sum(task.duration for task in tasks))
        yield (
            f"The recorded makespan is {format_time(span)}, and the run times add up to {total}. "
            f"{_REPLAY}"
        )


def _by_name(nodes: list[_Node], *keys: str) -> dict[str, _Node]:
    named: dict[str, _Node] = {}
    for node in nodes:
        name = node.get(*keys).text()
        if named.setdefault(name, node) is not node:
            raise node.error(f"repeats the {keys[0]} {quoted(name)}. Rename one of them.")
    return named


def _size(file: _Node) -> int:
    return round(file.get("sizeInBytes", "size", default=0).amount())


def _split_entries(workflow: _Node) -> dict[str, _Entry]:
    """From version 1.5, structure and run times stand apart and are joined by id."""
    specification, execution = workflow.get("specification"), workflow.get("execution")
    files = specification.items("files", default=[])
    sizes = {file.get("id").text(): _size(file) for file in files}
    runs = _by_name(execution.items("tasks"), "id")
    entries = {}
    for name, task in _by_name(specification.items("tasks"), "id").items():
        inputs = {file.text() for file in task.items("inputFiles", default=[])}
        outputs = [file.text() for file in task.items("outputFiles", default=[])]
        run = runs.pop(name, task)
        entries[name] = _Entry(task, run, inputs, {f: sizes.get(f, 0) for f in outputs})
        if run is task and not entries[name].is_untimed:
            raise task.error(f"({quoted(name)}) has no run time under {execution.place}.tasks.")
    for name, run in runs.items():
        raise run.error(f"({quoted(name)}) is not among {specification.place}.tasks.")
    return entries


def _flat_entries(workflow: _Node) -> dict[str, _Entry]:
    """Up to version 1.4, each task holds its own run time and files."""
    entries = {}
    for name, task in _by_name(workflow.items("tasks", "jobs"), "name").items():
        entry = entries[name] = _Entry(task, task, inputs=set(), outputs={})
        for file in task.items("files", default=[]):
            link = file.get("link").text().lower()
            path = file.get("path", default="").text() + file.get("name", "id").text()
            size = _size(file)
            if link == "input":
                entry.inputs.add(path)
            elif link == "output":
                entry.outputs[path] = size
    return entries


def _task(name: str, entry: _Entry) -> Task:
    seconds = 0 if entry.is_untimed else entry.execution.get(*_RUN_TIME).amount()
    command = entry.execution.get("command", default={}).value
    program = command.get("program") if isinstance(command, dict) else None
    # Nextflow names a task after its process; Pegasus gives each a name of its own.
    fields = entry.structure.value
    kinds = (fields.get("category"), fields.get("name"), program, re.sub(r"_ID\d+$", "", name))
    usable = (k for k in kinds if isinstance(k, str) and k != name and len(k.split()) == 1)
    category = next(usable, "transfer" if entry.kind == "transfer" else None)
    return Task(name, seconds * NS_PER_S, category=category)


def _link(tasks: list[Task], entries: dict[str, _Entry]) -> tuple[str, ...]:
    """Fill in what each task needs. Returns the repairs."""
    index = {name: number for number, name in enumerate(entries)}
    in_order = list(entries.values())
    # In some old files, the lists name a task by its id.
    index = {str(e.structure.value.get("id")): n for n, e in enumerate(in_order)} | index

    def named_under(key: str) -> set[tuple[int, int]]:
        pairs = set()
        for number, entry in enumerate(in_order):
            for other in entry.structure.items(key, default=[]):
                if other.text() not in index:
                    raise other.error(f"names {quoted(other.text())}, which is not a task.")
                pairs.add((number, index[other.text()]))
        return pairs

    upwards, downwards = named_under("parents"), {(b, a) for a, b in named_under("children")}
    links = upwards | downwards or _links_through_files(in_order)
    for child, parent in sorted(links):
        outputs = in_order[parent].outputs
        shared = outputs.keys() & in_order[child].inputs
        size = sum(outputs[file] for file in shared)
        tasks[child].needs[parent] = size or in_order[parent].transferred
    if upwards and downwards and (one_sided := len(upwards ^ downwards)):
        return (f"Kept {one_sided:,} dependencies that only the parent or only the child lists.",)
    if links and not (upwards or downwards):
        found = counted(len(links), "dependency", "dependencies")
        return (f"No task lists a parent or a child. Took {found} from the files that they share.",)
    return ()


def _links_through_files(entries: list[_Entry]) -> set[tuple[int, int]]:
    """A task needs the writer of each file that it reads, if that file has only one."""
    writer: dict[str, int | None] = {}
    for number, entry in enumerate(entries):
        writer.update({file: None if file in writer else number for file in entry.outputs})
    return {
        (child, parent)
        for child, entry in enumerate(entries)
        for file in entry.inputs
        if (parent := writer.get(file)) is not None and parent != child
    }
