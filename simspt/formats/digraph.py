"""A networkx DiGraph of tasks."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import timedelta
from numbers import Real
from typing import TYPE_CHECKING, Any

from simspt.errors import InputError
from simspt.formats.streams import quoted
from simspt.formats.task_fields import duration_key, field_of, parse_duration
from simspt.formats.task_graph import Task, task_graph
from simspt.graph.graph import Graph, Notes
from simspt.units import parse_size

if TYPE_CHECKING:
    import networkx as nx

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
