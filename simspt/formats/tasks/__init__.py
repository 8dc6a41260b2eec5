"""What the readers of task graphs share: from a list of tasks to a graph."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from simspt.formats.cycles import describe_cycle, find_cycle
from simspt.formats.streams import quoted
from simspt.graph.draft import assemble
from simspt.graph.graph import Graph, Notes
from simspt.graph.sites import SiteTable
from simspt.graph.tables import NONE, Contexts, Edges, OpKind, Ops, Origins, RunKind, Threads
from simspt.support.errors import InputError
from simspt.support.text import printable

MAX_DURATION = 1e18  # Thirty years, so that no sum of tasks overflows.
MAX_SIZE = 2**62
_INDEPENDENT = (
    "No task depends on another, so replay starts each as soon as a worker is free. "
    "If some must wait for others, add those dependencies."
)


@dataclass
class Task:
    name: str
    duration: float
    # The index of each task that it needs, and the bytes that it takes from that task.
    needs: dict[int, int] = field(default_factory=dict)
    worker: str | None = None
    category: str | None = None
    line: int = 0


def task_graph(tasks: Sequence[Task], source: object, notes: Notes) -> Graph:
    """One operation and one region a task. `source` names the input in errors."""
    if not tasks:
        raise InputError(f"{source} holds no tasks.")
    _check_tasks(tasks, source)
    edges = _edges(tasks, source)
    workers = list(dict.fromkeys(task.worker for task in tasks if task.worker))
    thread_of = {worker: thread for thread, worker in enumerate([None, *workers])}
    sites, contexts = _regions(tasks)
    own = np.arange(len(contexts) - len(tasks), len(contexts))
    ops = Ops(
        thread=np.array([thread_of[task.worker or None] for task in tasks]),
        kind=np.array(OpKind.COMPUTE),
        site=own,
        work=np.array([task.duration for task in tasks]),
        context=own,
    )
    if len(tasks) > 1 and not len(edges):
        notes = replace(notes, warnings=(_INDEPENDENT, *notes.warnings))
    if workers:
        notes = replace(notes, provenance={**notes.provenance, "workers": workers})
    return assemble(
        Threads(np.zeros(len(thread_of))),
        ops,
        sites=sites.freeze(),
        contexts=contexts,
        edges=edges,
        origins=Origins(np.array([task.line for task in tasks if task.line])),
        kind=RunKind.TASKS,
        notes=notes,
    )


def _place(source: object, task: Task) -> str:
    return f"{source}, line {task.line}" if task.line else str(source)


def _check_tasks(tasks: Sequence[Task], source: object) -> None:
    seen: set[str] = set()
    for task in tasks:
        if task.name in seen:
            problem = "is the name of two tasks. Rename one."
        elif math.isnan(task.duration) or not 0 <= task.duration <= MAX_DURATION:
            problem = "needs a duration from 0 to 30 years."
        elif not all(0 <= size <= MAX_SIZE for size in task.needs.values()):
            problem = "takes a negative or impossible number of bytes from another task."
        else:
            seen.add(task.name)
            continue
        raise InputError(f"{_place(source, task)}: {quoted(task.name)} {problem}")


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


def _regions(tasks: Sequence[Task]) -> tuple[SiteTable, Contexts]:
    """The categories and then the tasks, numbered alike as sites and as contexts."""
    sites, names = SiteTable(), {task.name for task in tasks}
    categories: dict[str | None, int] = {}
    for task in tasks:
        if (name := task.category) and name not in categories:
            label = f"all {name}" if name in names else name
            categories[name] = sites.add("region", label, key=f"category {name}")
    for task in tasks:
        sites.add("region", task.name, key=f"task {task.name}")
    parent = [NONE] * len(categories) + [categories.get(task.category, NONE) for task in tasks]
    return sites, Contexts(np.arange(len(parent)), np.array(parent))
