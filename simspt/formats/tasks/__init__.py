"""What the readers of task graphs share: people's words for a task's fields, and the graph."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from simspt.graph.draft import Draft, describe_cycle, find_cycle
from simspt.graph.graph import Graph
from simspt.graph.sites import SiteTable
from simspt.graph.tables import Contexts, Edges, OpKind, Ops, Origins, RunKind, Threads
from simspt.support.arrays import NONE
from simspt.support.errors import InputError
from simspt.support.reading import located, quoted
from simspt.support.text import printable
from simspt.support.units import parse_size, parse_time, time_unit

if TYPE_CHECKING:
    import networkx as nx


MAX_DURATION = 1e18  # Thirty years, so that no sum of tasks overflows.
MAX_SIZE = 2**62
# How people and their tools write that a value is missing.
NOTHING = {"", "-", "--", "–", "\u2014", "none", "n/a", "na", "#n/a", "<na>", "nan", "null", "\\n"}
_ANY_WORKER = NOTHING | {"any", "anyone", "anybody", "auto", "unassigned", "tbd", "n.a", "*", "?"}
_INDEPENDENT = (
    "No task depends on another, so replay starts each as soon as a worker is free. "
    "If some must wait for others, add those dependencies."
)

_SPELLINGS = {
    "id": "id|taskid|key|no|nr|number|#",
    "name": "name|names|task|tasks|taskname|job|jobname|step|activity|node|label",
    "duration": "duration|durations|taskduration|time|runtime|walltime|elapsed|elapsedtime"
    "|executiontime|exectime|dur",
    "predecessors": "predecessors|predecessor|pred|preds|dependencies|dependency|depends|dependson"
    "|deps|after|needs|requires|parents|parent|prerequisites|blockedby|upstream",
    "worker": "worker|workers|workerid|resource|assignedto",
    "category": "category",
}
_ROLES = {word: role for role, words in _SPELLINGS.items() for word in words.split("|")}
# These mean a duration only when they carry a unit of time, as in `cost_ms` or `Seconds`.
_WITH_A_UNIT = ("", "work", "cost", "weight", "length")
_CLOCK_PATTERN = re.compile(r"h{1,2}:mm:ss|(?P<h>h{1,2}:mm)|(?P<min>m{1,2}:ss)", re.IGNORECASE)
_BARE_NUMBER = re.compile(r"\+?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)

_SOURCE = "The DiGraph"


@dataclass
class Task:
    name: str
    duration: float
    # The index of each task that it needs, and the bytes that it takes from that task.
    needs: dict[int, int] = field(default_factory=dict)
    worker: str | None = None
    category: str | None = None
    line: int = 0

    def __post_init__(self) -> None:
        # Tasks that shared a worker called `any` would run one after another.
        if self.worker and self.worker.strip().rstrip(".").casefold() in _ANY_WORKER:
            self.worker = None
        if self.category and self.category.strip().rstrip(".").casefold() in NOTHING:
            self.category = None


@dataclass(frozen=True)
class Field:
    role: str
    unit: float | None = None  # Nanoseconds, where the name of a duration states its unit.
    clock: str | None = None  # The unit of the 1 in 1:30, where the name says h:mm or mm:ss.


def task_graph(
    tasks: Sequence[Task], source: object, draft: Draft, span_ns: float | None = None
) -> Graph:
    """One operation and one region a task. `source` names the input in errors."""
    if not tasks:
        raise InputError(f"{source} holds no tasks.")
    _check_tasks(tasks, source)
    edges = _edges(tasks, source)
    workers = list(dict.fromkeys(task.worker for task in tasks if task.worker))
    thread_of = {worker: thread for thread, worker in enumerate([None, *workers])}
    contexts = _regions(tasks, draft.sites)
    own = np.arange(len(contexts) - len(tasks), len(contexts))
    ops = Ops(
        thread=np.array([thread_of[task.worker or None] for task in tasks]),
        kind=np.array(OpKind.COMPUTE),
        site=own,
        work=np.array([task.duration for task in tasks]),
        context=own,
    )
    if len(tasks) > 1 and not len(edges):
        draft.warnings.insert(0, _INDEPENDENT)
    if workers:
        draft.provenance["workers"] = workers
    draft.add(contexts, edges, Origins(np.array([task.line for task in tasks if task.line])))
    return draft.finish(Threads(np.zeros(len(thread_of))), ops, kind=RunKind.TASKS, span_ns=span_ns)


def _check_tasks(tasks: Sequence[Task], source: object) -> None:
    seen: set[str] = set()
    for task in tasks:
        if task.name in seen:
            problem = "is the name of two tasks. Rename one."
        elif not 0 <= task.duration <= MAX_DURATION:
            problem = "needs a duration from 0 to 30 years."
        elif not all(0 <= size <= MAX_SIZE for size in task.needs.values()):
            problem = "takes a negative or impossible number of bytes from another task."
        else:
            seen.add(task.name)
            continue
        place = f"{source}, line {task.line}" if task.line else source
        raise InputError(f"{place}: {quoted(task.name)} {problem}")


def _edges(tasks: Sequence[Task], source: object) -> Edges:
    edges = Edges(
        source=np.array([needed for task in tasks for needed in task.needs]),
        target=np.repeat(np.arange(len(tasks)), [len(task.needs) for task in tasks]),
        size=np.array([size for task in tasks for size in task.needs.values()]),
    )
    if cycle := [tasks[index] for index in find_cycle(edges, len(tasks))]:
        names = [printable(t.name) + (f" (line {t.line})" if t.line else "") for t in cycle]
        raise InputError(
            f"{source} has a dependency cycle: {describe_cycle(names)}. "
            "Remove one of these dependencies."
        )
    return edges


def _regions(tasks: Sequence[Task], sites: SiteTable) -> Contexts:
    """The categories and then the tasks, numbered alike as sites and as contexts."""
    names = {task.name for task in tasks}
    categories: dict[str | None, int] = {}
    for task in tasks:
        if (name := task.category) and name not in categories:
            label = f"all {name}" if name in names else name
            categories[name] = sites.add("region", label, key=f"category {name}")
    for task in tasks:
        sites.add("region", task.name, key=f"task {task.name}")
    parent = [NONE] * len(categories) + [categories.get(task.category, NONE) for task in tasks]
    return Contexts(np.arange(len(parent)), np.array(parent))


def field_of(heading: str) -> Field | None:
    """What `Duration (ms)`, `depends_on` or the like stands for."""
    clock, heading = _CLOCK_PATTERN.search(heading), _CLOCK_PATTERN.sub("", heading)
    words = re.findall(r"[^\W_]+|#", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", heading).casefold())
    if words and (unit := unit_of(words[-1])):
        rest = "".join(word for word in words[:-1] if word != "in")
        if rest in _WITH_A_UNIT or _ROLES.get(rest) == "duration":
            return Field("duration", unit)
    role = _ROLES.get("".join(words))
    return Field(role, clock=clock.lastgroup if clock else None) if role else None


def unit_of(word: str) -> float | None:
    """Nanoseconds in a unit of time, short or spelled out."""
    return time_unit(unicodedata.normalize("NFKC", word).rstrip("."))


def duration_key(keys: Iterable[str]) -> str | None:
    """Which of a node's attributes is its duration, if any."""
    found = [key for key in keys if (field := field_of(key)) and field.role == "duration"]
    found = [key for key in found if key.casefold().startswith("duration")] or found
    if len(found) > 1:
        raise InputError(f"It has {printable(' and '.join(found))}. Give it one duration.")
    return next(iter(found), None)


def bare_number(text: str) -> float | None:
    return float(text) if _BARE_NUMBER.fullmatch(text.strip()) else None


def parse_duration(text: str, unit: float | None) -> float:
    """Nanoseconds. A bare number counts `unit`, which only 0 can do without."""
    number = bare_number(text)
    if number is not None and (unit or not number):
        return number * (unit or 0)
    return parse_time(text)


def read_digraph(digraph: nx.DiGraph) -> Graph:
    """Nodes carry `duration="10ms"` or `duration_s=0.01`, and maybe `worker` and `category`.

    An edge from a to b means that b needs a, and may carry a `size`.
    """
    if not digraph.is_directed():
        raise InputError("The graph has no directions. Give a networkx DiGraph.")
    index = {node: number for number, node in enumerate(digraph)}
    tasks = []
    for node, attributes in digraph.nodes(data=True):
        worker, category = (str(attributes.get(key, "")) for key in ("worker", "category"))
        with located(f"{_SOURCE}, node {quoted(str(node))}"):
            tasks.append(Task(str(node), _duration(attributes), worker=worker, category=category))
    for source, target, size in digraph.edges(data="size", default=0):
        needs = tasks[index[target]].needs
        with located(f"{_SOURCE}, edge {source!r} to {target!r}"):
            needs[index[source]] = needs.get(index[source], 0) + round(parse_size(size))
    return task_graph(tasks, _SOURCE, Draft(format="tasks (networkx)"))


def _duration(attributes: Mapping[Any, Any]) -> float:
    named = {str(key): value for key, value in attributes.items()}
    if not (key := duration_key(named)) or not (field := field_of(key)):
        raise InputError(
            'It has no duration. Give it one, as in duration="10ms" or duration_s=0.01.'
        )
    if isinstance(value := named[key], timedelta):
        return value / timedelta(microseconds=1) * 1e3
    if isinstance(value, Real) and field.unit:
        return float(value) * field.unit
    return parse_duration(str(value), field.unit)
