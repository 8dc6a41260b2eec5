"""A task graph in Graphviz's DOT language. docs/formats.md says where durations are found."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple

from simspt.formats.tasks import (
    Task,
    bare_number,
    duration_key,
    field_of,
    parse_duration,
    task_graph,
    unit_of,
)
from simspt.formats.tasks.dot_labels import LabelReader
from simspt.formats.tasks.dot_syntax import (
    Attributes,
    DotEdge,
    DotGraph,
    DotNode,
    check_edge_count,
    parse_dot,
)
from simspt.graph.draft import Draft
from simspt.graph.graph import Graph
from simspt.support.errors import InputError
from simspt.support.reading import line_error, quoted
from simspt.support.text import counted, printable
from simspt.support.units import format_time, parse_size

_AMOUNTS = ("cost", "work", "weight")  # Durations, where nothing else is.
_LABELS = ("label", "xlabel")
_UNIT_KEYS = ("time_unit", "timeunit", "unit", "units")
_SERIAL_NUMBER = re.compile(r"(?i:n|node)?_?(\d+|0x[0-9a-f]+)|[0-9a-f-]{16,}")
_FLOPS = (
    "The tasks have sizes and no durations. As in SimGrid, a size counts flops, and replay "
    "assumes 1 Gflop/s. For 4 Gflop/s, say, set cpu_speed=x4."
)


class _Arrow(NamedTuple):
    """An edge as it is drawn, which may be from or to a whole cluster."""

    edge: DotEdge
    tails: list[str]
    heads: list[str]
    duration: float | None


def read_dot(path: Path) -> Graph:
    draft = Draft(format="tasks (DOT)")
    reader = _DotReader(parse_dot(path), draft.ignored)
    tasks = reader.tasks()
    draft.warnings += reader.warnings()
    return task_graph(tasks, path, draft)


def _lowered(attributes: Attributes) -> Attributes:
    """With keys in snake case, and without the empty values that take back a default."""
    stated = ((key, value.strip()) for key, value in attributes.items() if value.strip())
    return {re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower(): value for key, value in stated}


def _amount(attributes: Attributes) -> str | None:
    return next((key for key in _AMOUNTS if key in attributes), None)


def _stated_unit(attributes: Attributes) -> float | None:
    stated = (unit_of(attributes[key]) for key in _UNIT_KEYS if key in attributes)
    return next(filter(None, stated), None)


def _is_hidden(attributes: Attributes) -> bool:
    return "invis" in attributes.get("style", "")


class _DotReader:
    def __init__(self, dot: DotGraph, ignored: Counter[str]) -> None:
        self.path, self.dot, self.ignored = dot.path, dot, ignored
        self.from_labels: dict[str | tuple[str, str], list[float]] = {}  # By node or edge.
        self.attributes = {key: _lowered(n.inherited | n.own) for key, n in dot.nodes.items()}
        self.unit = _stated_unit(_lowered(dot.attributes))
        labelled = [{"label": key} | attributes for key, attributes in self.attributes.items()]
        labelled += [edge.own for edge in dot.edges.values()]
        self.labels = LabelReader((a.get(k, "") for a in labelled for k in _LABELS), self.unit)
        self.durations = {key: self._node_duration(key, node) for key, node in dot.nodes.items()}
        has_sizes = any("size" in attributes for attributes in self.attributes.values())
        self.counts_flops = has_sizes and not self._has_timed_nodes()
        if self.counts_flops:
            self.durations = {key: self._flops(key, node) for key, node in dot.nodes.items()}
        self.nodes_are_tasks = self._has_timed_nodes()  # Otherwise the edges are.

    def _has_timed_nodes(self) -> bool:
        return any(duration is not None for duration in self.durations.values())

    @contextmanager
    def _at(self, line: int, what: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            place = f"{self.path}, line {line}" if line else self.path
            raise InputError(f"{place}, {what}: {printable(str(error))}") from None

    def warnings(self) -> Iterator[str]:
        if self.counts_flops:
            yield _FLOPS
        if self.from_labels:
            key, (duration, *_) = next(iter(self.from_labels.items()))
            count = sum(map(len, self.from_labels.values()))
            example = quoted(key if isinstance(key, str) else " -> ".join(key))
            yield (
                f"Took {counted(count, 'duration')} from labels, such as "
                f"{format_time(duration)} for {example}. Where a label's time means something "
                'else, state the duration, as in duration="5s".'
            )

    def tasks(self) -> list[Task]:
        arrows = list(self._arrows())
        self._check_durations(any(arrow.duration for arrow in arrows))
        names = self._names()
        tasks = [self._task(key, names[key]) for key in self.dot.nodes]
        number = {key: n for n, key in enumerate(self.dot.nodes)}
        repeats: Counter[str] = Counter()
        for edge, tails, heads, duration in arrows:
            needed = dict.fromkeys((number[key] for key in tails), 0)
            giver, taker = number[edge.tail], tasks[number[edge.head]]
            if duration:
                repeats[name := f"{names[edge.tail]} -> {taker.name}"] += 1
                name += f" ({repeats[name]})" * (repeats[name] > 1)
                tasks.append(Task(name, duration, needed, line=taker.line))
                needed = {(giver := len(tasks) - 1): 0}
            for key in heads:
                for earlier in needed:
                    tasks[number[key]].needs.setdefault(earlier, 0)
            with self._at_edge(edge):
                taker.needs[giver] += round(parse_size((edge.inherited | edge.own).get("size", 0)))
        if self.counts_flops:
            _add_root_and_end(tasks, number.get("root"), number.get("end"))
        return tasks

    def _task(self, key: str, name: str) -> Task:
        node, attributes = self.dot.nodes[key], self.attributes[key]
        roles = {field.role: value for k, value in attributes.items() if (field := field_of(k))}
        category = roles.get("category", node.cluster)
        return Task(name, self.durations[key] or 0, {}, roles.get("worker"), category, node.line)

    def _names(self) -> dict[str, str]:
        """A node is named by its id, unless a tool numbered the nodes and labelled them."""
        names = {key: key for key in self.dot.nodes}
        for key, attributes in self.attributes.items():
            if _SERIAL_NUMBER.fullmatch(key):
                label = attributes.get("label", "")
                names[key] = attributes.get("name") or self.labels.name(label) or key
            elif key in self.from_labels and attributes.keys().isdisjoint(_LABELS):
                names[key] = self.labels.name(key) or key  # As in "mesh (5s)" -> "solve (2s)".
        count = Counter(names.values())
        repeated = (key for key, name in names.items() if count[name] > 1 and name != key)
        return names | {key: f"{names[key]} ({key})" for key in repeated}

    def _node_duration(self, key: str, node: DotNode) -> float | None:
        """What a node says itself comes before the defaults."""
        own, attributes = _lowered(node.own), self.attributes[key]
        unit = _stated_unit(attributes) or self.unit
        with self._at(node.line, f"the node {quoted(key)}"):
            if stated := duration_key(own):
                return _duration(stated, own[stated], unit)
            default, amount = duration_key(attributes), _amount(own)
            if amount and (bare_number(own[amount]) is None or (unit and not default)):
                return _duration(amount, own[amount], unit)
            fallback = default or _amount(attributes)
            is_usable = fallback and (default or unit or bare_number(attributes[fallback]) is None)
            # An id is drawn where there is no label.
            drawn = {"label": key} | (own if is_usable else attributes)
            if (duration := self._label(key, drawn, bare=not is_usable)) is not None:
                return duration
            return _duration(fallback, attributes[fallback], unit) if fallback else None

    def _label(
        self, owner: str | tuple[str, str], attributes: Attributes, **forms: bool
    ) -> float | None:
        node = owner if isinstance(owner, str) else ""
        label = "\n".join(attributes[key] for key in _LABELS if key in attributes)
        if (duration := self.labels.duration(label, node, **forms)) is not None:
            self.from_labels.setdefault(owner, []).append(duration)
        return duration

    def _flops(self, key: str, node: DotNode) -> float | None:
        size = self.attributes[key].get("size", "0" if key in ("root", "end") else None)
        with self._at(node.line, f"the node {quoted(key)}"):
            # At 1 Gflop/s, a flop takes a nanosecond.
            return None if size is None else parse_duration(size, 1.0)

    def _check_durations(self, on_edges: bool) -> None:
        if not self.nodes_are_tasks and not on_edges and self.durations:
            example = f'{quoted(next(iter(self.durations)))[1:-1]} [duration="5s"]'
            raise InputError(
                f"{self.path} gives no durations. Add one to each node, as in {example}, or to "
                'all at once with node [duration="1s"] before the first node.'
            )
        missing = [
            key
            for key, attributes in self.attributes.items()
            if self.durations[key] is None
            and not (_is_hidden(attributes) or attributes.get("shape") == "point")
        ]
        if self.nodes_are_tasks and missing:
            others = f" (nor {counted(len(missing) - 1, 'other node')})" * (len(missing) > 1)
            problem = (
                f"The node {quoted(missing[0])} has no duration{others}. Check its spelling, or "
                'add duration="5s", or duration=0 for a milestone.'
            )
            raise line_error(self.path, self.dot.nodes[missing[0]].line, problem)

    def _arrows(self) -> Iterator[_Arrow]:
        links = 0
        for written in self.dot.edges.values():
            own = _lowered(written.own)
            attributes = _lowered(written.inherited | written.own)
            if _is_hidden(attributes):
                self.ignored["invisible edges"] += 1
                continue
            with self._at_edge(written):
                tails = self._end(written.tail, written.head, "ltail", attributes)
                heads = self._end(written.head, written.tail, "lhead", attributes)
            check_edge_count(self.path, links := links + len(tails) * len(heads))
            edge = DotEdge(written.tail, written.head, attributes, own)
            if attributes.get("dir") == "back":
                edge, tails, heads = DotEdge(edge.head, edge.tail, attributes, own), heads, tails
            yield _Arrow(edge, tails, heads, self._edge_duration(edge))

    def _end(self, node: str, other: str, side: str, attributes: Attributes) -> list[str]:
        """The nodes at one end of an arrow: all of a cluster, if it is drawn to the border."""
        if not (name := attributes.get(side)):
            return [node]
        cluster = self.dot.clusters.get(name, {})
        if self.dot.attributes.get("compound", "").lower() not in ("true", "yes", "1"):
            problem = "is drawn only with compound=true. Add that line, if the cluster is meant"
        elif node not in cluster or other in cluster:
            problem = f"must name a cluster that holds {quoted(node)} but not both ends. Mend it"
        else:
            return list(cluster)
        raise InputError(f"{side}={quoted(name)} {problem}, or else delete {side}.")

    def _at_edge(self, edge: DotEdge) -> AbstractContextManager[None]:
        return self._at(0, f"the edge from {quoted(edge.tail)} to {quoted(edge.head)}")

    def _edge_duration(self, edge: DotEdge) -> float | None:
        attributes, own = edge.inherited | edge.own, edge.own
        with self._at_edge(edge):
            stated = duration_key(own) or duration_key(attributes)
            if stated not in own:
                if (amount := _amount(own)) and bare_number(own[amount]) is None:
                    return _duration(amount, own[amount], None)
                # Between two tasks, a label is mostly about something else.
                is_task = not self.nodes_are_tasks
                ends, shown = (edge.tail, edge.head), own if stated else attributes
                drawn = self._label(ends, shown, named=is_task, bare=is_task and not stated)
                if drawn is not None:
                    return drawn
            if stated:
                return _duration(stated, attributes[stated], _stated_unit(attributes) or self.unit)
            for key in (key for key in _AMOUNTS if key in attributes):
                # Graphviz takes a bare weight as a hint for the layout.
                if bare_number(attributes[key]) is None or (self.unit and key != "weight"):
                    return _duration(key, attributes[key], self.unit)
                self.ignored[f"edges' values of {key} without a unit"] += 1
            return None


def _duration(key: str, value: str, unit: float | None) -> float:
    field = field_of(key)
    unit = (field and field.unit) or unit
    if bare_number(value) and not unit:
        raise InputError(
            f'{key}={value} needs a unit. Write {key}="{value}s", or state one for the whole '
            'graph with a line such as time_unit="ms".'
        )
    return parse_duration(value, unit)


def _add_root_and_end(tasks: list[Task], root: int | None, end: int | None) -> None:
    """In SimGrid's files, the task `root` comes before all others and `end` after them."""
    if root is not None and not tasks[root].needs:
        for number, task in enumerate(tasks):
            if not task.needs and number != root:
                task.needs[root] = 0
    needed = {number for task in tasks for number in task.needs}
    if end is not None and end not in needed:
        tasks[end].needs |= dict.fromkeys(sorted(set(range(len(tasks))) - needed - {end}), 0)
