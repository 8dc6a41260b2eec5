"""The words that people use for a task's fields, in a table's header or a node's attributes."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from numbers import Real
from typing import TYPE_CHECKING, Any

from simspt.formats.streams import quoted
from simspt.formats.tasks import Task, task_graph
from simspt.graph.graph import Graph, Notes
from simspt.support.errors import InputError
from simspt.support.text import printable
from simspt.support.units import parse_size, parse_time, time_unit

if TYPE_CHECKING:
    import networkx as nx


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


@dataclass(frozen=True)
class Field:
    role: str
    unit: float | None = None  # Nanoseconds, where the name of a duration states its unit.
    clock: str | None = None  # The unit of the 1 in 1:30, where the name says h:mm or mm:ss.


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


_SOURCE = "The DiGraph"


def read_digraph(digraph: nx.DiGraph) -> Graph:
    """Nodes carry `duration="10ms"` or `duration_s=0.01`, and maybe `worker` and `category`.

    An edge from a to b means that b needs a, and may carry a `size`.
    """
    if not digraph.is_directed():
        raise InputError("The graph has no directions. Give a networkx DiGraph.")
    index = {node: number for number, node in enumerate(digraph)}
    tasks = [_task(str(node), attributes) for node, attributes in digraph.nodes(data=True)]
    for source, target, size in digraph.edges(data="size", default=0):
        needs = tasks[index[target]].needs
        try:
            needs[index[source]] = needs.get(index[source], 0) + round(parse_size(size))
        except (InputError, OverflowError) as error:
            raise InputError(f"{_SOURCE}, edge {source!r} to {target!r}: {error}") from None
    return task_graph(tasks, _SOURCE, Notes(provenance={"format": "tasks (networkx)"}))


def _task(name: str, attributes: Mapping[Any, Any]) -> Task:
    try:
        duration = _duration(attributes)
    except InputError as error:
        raise InputError(f"{_SOURCE}, node {quoted(name)}: {error}") from None
    worker, category = (attributes.get(key) for key in ("worker", "category"))
    return Task(name, duration, worker=_text(worker), category=_text(category))


def _text(value: object) -> str | None:
    return None if value is None or value != value else str(value)  # pandas leaves NaN.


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
