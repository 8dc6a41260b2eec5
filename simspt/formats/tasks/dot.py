"""A task graph in Graphviz's DOT language. docs/formats.md says where durations are found."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from simspt.formats.streams import line_error, quoted
from simspt.formats.tasks import Task, task_graph
from simspt.formats.tasks.dot_syntax import Attributes, DotEdge, DotGraph, DotNode, parse_dot
from simspt.formats.tasks.fields import bare_number, duration_key, field_of, parse_duration, unit_of
from simspt.graph.graph import Graph, Notes
from simspt.support.errors import InputError
from simspt.support.text import counted, printable
from simspt.support.units import parse_size, parse_time

_AMOUNTS = ("cost", "work", "weight")  # Durations, where nothing else is.
_UNIT_KEYS = ("time_unit", "timeunit", "unit", "units")
_SERIAL_NUMBER = re.compile(r"(?i:n|node)?_?(\d+|0x[0-9a-f]+)|[0-9a-f-]{16,}")
_FLOPS = (
    "The tasks have sizes and no durations. As in SimGrid, a size counts flops, and replay "
    "assumes 1 Gflop/s. For 4 Gflop/s, say, set cpu_speed=x4."
)


def read_dot(path: Path) -> Graph:
    reader = _DotReader(path, parse_dot(path))
    tasks = reader.tasks()
    warnings = (_FLOPS,) if reader.counts_flops else ()
    notes = Notes({"format": "tasks (DOT)"}, warnings=warnings, ignored=reader.ignored)
    return task_graph(tasks, path, notes)


def _lowered(attributes: Attributes) -> Attributes:
    """With keys in snake case, and without the empty values that take back a default."""
    stated = ((key, value.strip()) for key, value in attributes.items() if value.strip())
    return {re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower(): value for key, value in stated}


def _is_hidden(attributes: Attributes) -> bool:
    return "invis" in attributes.get("style", "")


class _DotReader:
    def __init__(self, path: Path, dot: DotGraph) -> None:
        self.path, self.dot = path, dot
        self.ignored: Counter[str] = Counter()
        self.timed_by_label: set[str] = set()
        self.attributes = {key: _lowered(n.inherited | n.own) for key, n in dot.nodes.items()}
        self.unit = self._unit(_lowered(dot.attributes), None)
        self.durations = {key: self._node_duration(key, node) for key, node in dot.nodes.items()}
        self.counts_flops = all(duration is None for duration in self.durations.values()) and any(
            "size" in attributes for attributes in self.attributes.values()
        )

    @contextmanager
    def _at(self, line: int, what: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            place = f"{self.path}, line {line}" if line else self.path
            raise InputError(f"{place}, {what}: {printable(str(error))}") from None

    def tasks(self) -> list[Task]:
        if self.counts_flops:
            self.durations = {key: self._flops(key, node) for key, node in self.dot.nodes.items()}
        edges = [(edge, self._edge_duration(edge)) for edge in self._dependencies()]
        self._check_durations(any(duration for _, duration in edges))
        names = self._names()
        tasks = [self._task(key, names[key]) for key in self.dot.nodes]
        number = {key: n for n, key in enumerate(self.dot.nodes)}
        repeats: Counter[str] = Counter()
        for edge, duration in edges:
            needed, task = number[edge.tail], tasks[number[edge.head]]
            if duration:
                repeats[name := f"{names[edge.tail]} -> {task.name}"] += 1
                name += f" ({repeats[name]})" * (repeats[name] > 1)
                tasks.append(Task(name, duration, {needed: 0}, line=task.line))
                needed = len(tasks) - 1
            task.needs[needed] = task.needs.get(needed, 0) + self._bytes(edge)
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
                names[key] = attributes.get("name") or name_in(attributes.get("label", "")) or key
            elif key in self.timed_by_label and not {"label", "xlabel"} & attributes.keys():
                names[key] = name_in(key) or key  # As in "mesh (5s)" -> "solve (2s)".
        count = Counter(names.values())
        return {
            k: f"{name} ({k})" if count[name] > 1 and name != k else name
            for k, name in names.items()
        }

    @staticmethod
    def _unit(attributes: Attributes, otherwise: float | None) -> float | None:
        stated = (unit_of(attributes[key]) for key in _UNIT_KEYS if key in attributes)
        return next(filter(None, stated), otherwise)

    def _node_duration(self, key: str, node: DotNode) -> float | None:
        with self._at(node.line, f"the node {quoted(key)}"):
            attributes = self.attributes[key]
            unit = self._unit(attributes, self.unit)
            if stated := duration_key(_lowered(node.own)) or duration_key(attributes):
                return _duration(stated, attributes[stated], unit)
            amount = next((name for name in _AMOUNTS if name in attributes), None)
            if not amount or (not unit and bare_number(attributes[amount]) is not None):
                drawn = self._drawn_duration(key, {"label": key} | attributes)
                if drawn is not None:
                    self.timed_by_label.add(key)
                    return drawn
            return _duration(amount, attributes[amount], unit) if amount else None

    def _drawn_duration(self, key: str, attributes: Attributes) -> float | None:
        drawn = (duration_in(attributes.get(k, ""), key, self.unit) for k in ("label", "xlabel"))
        return next((duration for duration in drawn if duration is not None), None)

    def _flops(self, key: str, node: DotNode) -> float | None:
        size = self.attributes[key].get("size", "0" if key in ("root", "end") else None)
        with self._at(node.line, f"the node {quoted(key)}"):
            # At 1 Gflop/s, a flop takes a nanosecond.
            return None if size is None else parse_duration(size, 1.0)

    def _check_durations(self, on_edges: bool) -> None:
        timed = any(duration is not None for duration in self.durations.values())
        if not timed and not on_edges and self.durations:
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
        if timed and missing:
            others = f" (nor {counted(len(missing) - 1, 'other node')})" * (len(missing) > 1)
            problem = (
                f"The node {quoted(missing[0])} has no duration{others}. Check its spelling, or "
                'add duration="5s", or duration=0 for a milestone.'
            )
            raise line_error(self.path, self.dot.nodes[missing[0]].line, problem)

    def _dependencies(self) -> Iterator[DotEdge]:
        """The arrows as they are drawn."""
        for edge in self.dot.edges:
            attributes = _lowered(edge.attributes)
            if _is_hidden(attributes):
                self.ignored["invisible edges"] += 1
            elif attributes.get("dir") == "back":
                yield DotEdge(edge.head, edge.tail, attributes)
            else:
                yield DotEdge(edge.tail, edge.head, attributes)

    def _at_edge(self, edge: DotEdge) -> AbstractContextManager[None]:
        return self._at(0, f"the edge from {quoted(edge.tail)} to {quoted(edge.head)}")

    def _edge_duration(self, edge: DotEdge) -> float | None:
        attributes = edge.attributes
        with self._at_edge(edge):
            if stated := duration_key(attributes):
                return _duration(stated, attributes[stated], self._unit(attributes, self.unit))
            if (drawn := self._drawn_duration("", attributes)) is not None:
                return drawn
            for key in (key for key in _AMOUNTS if key in attributes):
                # Graphviz takes a bare weight as a hint for the layout.
                if bare_number(attributes[key]) is None or (self.unit and key != "weight"):
                    return _duration(key, attributes[key], self.unit)
                self.ignored[f"edges' values of {key} without a unit"] += 1
            return None

    def _bytes(self, edge: DotEdge) -> int:
        with self._at_edge(edge):
            return round(parse_size(edge.attributes.get("size", 0)))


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


_BREAK = re.compile(r"\\[nlrN]|[\n|{}()\[\];]|<\w+>")
_NUMBER_BEGINS = re.compile(r"(?:^|(?<=[\s=~≈])|(?<=\D:))(?:-?\.?|PT?)\d")
_SAYS_DURATION = {"t", "took", "takes", "cost", "weight", "work"}
_DIMENSIONS = re.compile(r"[1-4]d", re.IGNORECASE)
# Meant as a time, so that the reason why it is none should be told.
_DOUBTFUL_TIME = re.compile(r"\d+:\d\d|[\d.,]+ ?(m|m?s|h|min)")
_LONGEST_PART = 200


def name_in(label: str) -> str:
    return next((words for part in _parts(label) if (words := _split(part)[0])), "")


def duration_in(label: str, node: str, unit: float | None) -> float | None:
    """`unit` is that of bare numbers. Without it, they count only after a word such as `time`."""
    stated, implied = set(), set()
    for position, part in enumerate(_parts(label)):
        words, time = _split(part)
        field = field_of(words)
        if not time or time == node:
            continue
        if words.lower() in _SAYS_DURATION or (field and field.role == "duration"):
            stated.add(parse_duration(time, (field and field.unit) or unit))
        elif bare_number(time) is not None and not unit:
            continue
        elif not words or not position:  # On a later line, `timeout 5s` is something else.
            implied.add(parse_duration(time, unit))
    if len(times := stated or implied) > 1:
        raise InputError('Its label holds several times. Add the right one, as in duration="5s".')
    return next(iter(times), None)


def _parts(label: str) -> list[str]:
    """Lines, fields of a record, and whatever stands in brackets."""
    label = re.sub(r"\(([1-4]D)\)", r"\1", label)
    return [text for part in _BREAK.split(label) if (text := " ".join(part.split()))]


def _split(part: str) -> tuple[str, str]:
    """The words of a part, and the time that follows them, if any."""
    for start in _NUMBER_BEGINS.finditer(part if len(part) <= _LONGEST_PART else ""):
        words, time = part[: start.start()].rstrip(" :=~≈,-–"), part[start.start() :]
        follows_name = part[: start.start()].rstrip()[-1:].isalnum()
        # In `step 2` the number is an index, and `fft 2d` does not take two days.
        if follows_name and (bare_number(time) is not None or _DIMENSIONS.fullmatch(time)):
            break
        if bare_number(time) is not None or _is_time(time) or _DOUBTFUL_TIME.fullmatch(time):
            return words, time
    return part, ""


def _is_time(text: str) -> bool:
    try:
        parse_time(text)
    except InputError:
        return False
    return True
