"""A CSV of tasks: name, duration, predecessors and, if wanted, id, worker and category."""

import math
import re
import unicodedata
from collections import Counter
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from simspt.formats.streams import whole_text
from simspt.formats.tasks import NOTHING, Field, Task, field_of, task_graph, unit_of
from simspt.graph.draft import Draft
from simspt.graph.graph import Graph
from simspt.support.errors import InputError, suggestion
from simspt.support.reading import line_error, quoted
from simspt.support.rows import Row, decimal_mark, parse_table, split_number, to_float
from simspt.support.text import printable
from simspt.support.units import parse_time

_TOTAL = re.compile(r"((grand |sub-?)?totals?( time)?|sum|summe|gesamt):?", re.IGNORECASE)
_MEAN = re.compile(r"(mean|average|avg):?", re.IGNORECASE)
_SHORT_CLOCK = re.compile(r"\d+:\d\d")


def read_task_csv(path: Path) -> Graph:
    sheet, draft = _Sheet(path), Draft(format="tasks (CSV)")
    tasks = sheet.tasks()
    draft.warnings += sheet.spilled_lists(tasks)
    draft.ignored.update(sheet.unused_columns())
    return task_graph(_without_summaries(path, tasks, draft), path, draft)


def _role(heading: str) -> str | None:
    field = field_of(heading)
    return field.role if field else None


class _Sheet:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.separator, header, rows = parse_table(path, whole_text(path), _role)
        self.header, self.column = header.row, header.columns
        if "id" in self.column:
            self.column.setdefault("name", self.column["id"])
        for role in ("name", "duration", "predecessors"):
            if role not in self.column:
                raise self.header.error(
                    f"No column is headed {role!r}. A table of tasks needs a header such as "
                    "name,duration (ms),predecessors."
                )
        self.rows = [row for row in rows if not self._is_comment(row)]
        self.heading = field_of(header.headings["duration"]) or Field("duration")
        self.unit = self._column_unit()

    def _cell(self, row: Row, role: str) -> str:
        return row.cell(self.column.get(role))

    def _is_comment(self, row: Row) -> bool:
        return row.cell(0).startswith("#") and not split_number(self._cell(row, "duration"))

    def _column_unit(self) -> float | None:
        """The unit in the header, or in a row of units below it, which is then removed."""
        first = self.rows[0] if self.rows else self.header
        unit = unit_of(self._cell(first, "duration").strip("()[]"))
        if unit and self.rows and self._cell(first, "name").casefold() in NOTHING:
            del self.rows[0]
            return unit
        return self.heading.unit

    def unused_columns(self) -> dict[str, int]:
        return {
            f"cells of the column {quoted(heading)}": count
            for column, heading in enumerate(self.header.parsed)
            if column not in self.column.values()
            and (count := sum(bool(row.cell(column)) for row in self.rows))
        }

    def tasks(self) -> list[Task]:
        for row in self.rows:
            if len(row.parsed) > len(self.header.parsed):
                raise row.error(
                    "The row has more cells than the header. Put quotes around a list of "
                    f"predecessors or a number that holds {self.separator!r}."
                )
            if not self._cell(row, "name"):
                raise row.error("The task has no name. Name it or delete the row.")
        names, durations = self._names(), self._durations()
        finder = _Finder(self.rows, [self.column.get("id"), self.column["name"]])
        workers = self._optional("worker")
        categories = self._optional("category")
        needs = [finder.tasks_in(self._cell(row, "predecessors"), row) for row in self.rows]
        return [
            Task(names[n], durations[n], needs[n], workers[n], categories[n], row.line)
            for n, row in enumerate(self.rows)
        ]

    def _names(self) -> list[str]:
        """Names may repeat where ids tell the tasks apart."""
        pairs = [(self._cell(row, "name"), self._cell(row, "id")) for row in self.rows]
        count = Counter(name for name, _ in pairs)
        return [f"{name} ({key})" if count[name] > 1 and key else name for name, key in pairs]

    def _optional(self, role: str) -> list[str]:
        """A column in which `GPU` and `gpu` are one thing."""
        spelling: dict[str, str] = {}
        cells = (self._cell(row, role) for row in self.rows)
        return [spelling.setdefault(_folded(cell), cell) for cell in cells]

    def _durations(self) -> list[float]:
        parts = {row.line: split_number(self._cell(row, "duration")) for row in self.rows}
        digits = {line: found[0] for line, found in parts.items() if found}
        mark = decimal_mark(self.path, self.separator, digits)
        return [self._duration(row, mark) for row in self.rows]

    def _duration(self, row: Row, mark: str) -> float:
        cell = self._cell(row, "duration")
        digits, exponent, word = split_number(cell) or ("?", "", "")
        number = to_float(digits, exponent, mark)
        unit = unit_of(word) if word else self.unit
        if number is not None and (unit or not (number or word)):
            return number * (unit or 0)
        if number is not None and not word:
            raise row.error(
                f"The duration {cell} needs a unit: write {cell}ms, or head it 'duration (ms)'."
            )
        text = cell
        if mark == "," or ":" in cell:
            text = re.sub(r"(?<=\d),(?=\d)", ".", cell)
        if self.heading.clock and _SHORT_CLOCK.fullmatch(cell):
            text += self.heading.clock
        reason = "Write a time from 0, as in 1.5ms, 2h 15min or 1:30:00."
        try:
            if (duration := parse_time(text)) >= 0:
                return duration
        except InputError as error:
            if cell[:1].isdigit() and len(cell) < 100:
                reason = printable(str(error))
        name = quoted(self._cell(row, "name"))
        raise row.error(f"{quoted(cell)} is not a duration, in the task {name}. {reason}")

    def spilled_lists(self, tasks: list[Task]) -> list[str]:
        """A list of predecessors without quotes runs on into the next column."""
        column = self.column["predecessors"] + 1
        cells = [(row.cell(column), task) for row, task in zip(self.rows, tasks, strict=True)]
        # Workers and categories may well be numbers, or share a name with a task.
        own = {cell for cell, task in cells if not task.needs}
        names = {task.name for task in tasks if not task.name.isdigit()} - own
        for cell, task in cells:
            if cell in names and cell != task.name:
                return [
                    f"On line {task.line}, the task {quoted(cell)} stands in the column "
                    f"{quoted(self.header.cell(column))}. Put a list of predecessors in quotes."
                ]
        return []


def _without_summaries(path: Path, tasks: list[Task], draft: Draft) -> list[Task]:
    """Remove rows of totals and averages, which would pass for more tasks."""
    needed = {number for task in tasks for number in task.needs}
    place: dict[int, int] = {}
    durations: list[float] = []
    section = 0
    for number, task in enumerate(tasks):
        is_total, is_linked = _TOTAL.fullmatch(task.name), task.needs or number in needed
        if is_linked or not durations or not (is_total or _MEAN.fullmatch(task.name)):
            place[number] = len(durations)
            durations.append(task.duration)
            continue
        summary, what = (sum, "totals") if is_total else (fmean, "averages")
        parts = durations, durations[section:] or durations
        if not any(math.isclose(task.duration, summary(part), rel_tol=1e-2) for part in parts):
            problem = f"{quoted(task.name)} may be a task or a row of {what}. Rename or delete it."
            raise line_error(path, task.line, problem)
        section = len(durations)
        draft.repairs.append(f"Left out the row of {what} on line {task.line}.")
    return [
        replace(tasks[number], needs={place[n]: size for n, size in tasks[number].needs.items()})
        for number in place
    ]


def _folded(name: str) -> str:
    """Without letter case, doubled spaces, a full stop, or the `.0` that pandas adds to numbers."""
    words = unicodedata.normalize("NFKC", name).casefold().split()
    return re.sub(r"^(\d+)\.0$", r"\1", " ".join(words).rstrip("."))


class _Finder:
    """Finds the tasks that a cell lists, by id or else by name, exactly or else loosely."""

    def __init__(self, rows: list[Row], columns: list[int | None]) -> None:
        self.rows, self.name_column = rows, columns[-1]
        self.indexes: list[tuple[bool, dict[str, list[int]]]] = []
        for loose in (False, True):
            for column in columns:
                index: dict[str, list[int]] = {}
                for number, row in enumerate(rows):
                    if key := row.cell(column):
                        index.setdefault(_folded(key) if loose else key, []).append(number)
                self.indexes.append((loose, index))

    def _matches(self, name: str) -> list[int]:
        for loose, index in self.indexes:
            if found := index.get(_folded(name) if loose else name):
                return found
        return []

    def tasks_in(self, cell: str, row: Row) -> dict[int, int]:
        names = [cell] if self._matches(cell) else self._split(cell)
        return {self._task(name, row): 0 for name in names}

    def _split(self, cell: str) -> list[str]:
        names = []
        # With a stronger separator in the cell, commas may be part of the names.
        for piece in map(str.strip, re.split(r"[;|\r\n]", cell)):
            for part in [piece] if self._matches(piece) else piece.split(","):
                name = part.strip() if self._matches(part.strip()) else part.strip(" []{}'\"")
                words = [word for word in re.split(r"[\s+&]+", name) if word]
                if self._matches(name):
                    names.append(name)
                elif name.casefold() not in NOTHING:
                    names += words if any(map(self._matches, words)) else [name]
        return names

    def _task(self, name: str, row: Row) -> int:
        found = self._matches(name)
        if len(found) == 1:
            return found[0]
        if found:
            lines = " or ".join(str(self.rows[number].line) for number in found[:2])
            problem = f"could be the task on line {lines}. Give each task a name of its own."
        else:
            hint = suggestion(name[:100], (each.cell(self.name_column) for each in self.rows))
            hint = printable(hint) if hint.startswith("Did you") else "Add a row for it."
            problem = f"is not a task. {hint}"
        raise row.error(f"The predecessor {quoted(name)} {problem}")
