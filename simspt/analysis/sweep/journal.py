"""The journal that lets an interrupted sweep resume: a line of JSON for each finished part."""

import hashlib
import json
import os
import time
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from simspt.analysis.sweep.grid import MOST_POINTS
from simspt.graph.graph import TABLES, Graph
from simspt.machine.machine import Machine
from simspt.support.arrays import Array
from simspt.support.errors import InputError, Topic
from simspt.support.files import PathLike, replacing
from simspt.support.reading import parse_nested
from simspt.support.rows import read_lines

FORMAT = "simspt sweep journal"
FORMAT_VERSION = 1
_IMPLIED = ("nominal", "cpu_ns_per_byte")  # By the rest of a study, so they identify nothing.
_LARGEST_FILE = 2**27
_MOST_LINES = 2 * MOST_POINTS
_SECONDS_BETWEEN_TABLES = 2.0


def fingerprint(graph: Graph, words: object) -> str:
    """Identifies a study by its run and by the JSON `words` that describe the rest."""
    digest = hashlib.sha256(json.dumps(words, default=_in_words, sort_keys=True).encode())
    for name in TABLES:
        for column in getattr(graph, name).columns().values():
            digest.update(np.ascontiguousarray(column).view(np.uint8).data)
    return digest.hexdigest()


def _in_words(value: object) -> object:
    if hasattr(value, "__dataclass_fields__"):
        # Defaults are left out, so that a field added by a later release changes nothing.
        defaults = {spec.name: spec.default for spec in fields(value) if spec.name not in _IMPLIED}  # type: ignore[arg-type]
        given = {name: getattr(value, name) for name in defaults}
        if isinstance(value, Machine):  # Version 1 holds this advice as a part of the note.
            given["notes"] = tuple(
                note
                + " Name the real one with --source-machine."
                * (note.topic is Topic.NOMINAL_NETWORK)
                for note in value.notes
            )
        return {name: item for name, item in given.items() if item != defaults[name]}
    return sorted(value) if isinstance(value, frozenset) else str(value)


def read_journal(path: PathLike) -> tuple[str, dict[int, float]]:
    """The study's fingerprint, and the run time of each finished point."""
    lines = read_lines(Path(path), "a sweep journal", _LARGEST_FILE, _MOST_LINES)
    if not lines[-1].rstrip().endswith("}"):  # An interruption cut it short.
        lines.pop()
    entries = (parse_nested(json.loads, line, path) for line in lines if line.strip())
    try:
        header: dict[str, Any] = next(entries, {})
        if header["format"] != FORMAT:
            raise ValueError(header["format"])
        if header["version"] > FORMAT_VERSION:
            raise InputError(f"{path} was written by a newer simspt. Upgrade, or delete it.")
        done = (zip(part["points"], part["run_time_ns"], strict=True) for part in entries)
        return header["study"], dict(_finished(*pair) for part in done for pair in part)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise InputError(
            f"{path} is no sweep journal, or is damaged. Delete it to start again."
        ) from error


def _finished(point: int, ns: float) -> tuple[int, float]:
    if not (type(point) is int and 0 <= point <= MOST_POINTS and 0 <= ns < np.inf):
        raise ValueError(point, ns)
    return point, float(ns)


class Journal:
    def __init__(self, table: PathLike, study: str) -> None:
        self.table, self.path = table, Path(f"{table}.journal")
        self._table_written = -np.inf
        self._study = study
        self.done: dict[int, float] = {}
        if self.path.exists():
            found, self.done = read_journal(self.path)
            if found != study and self.done:
                raise InputError(
                    f"{self.path} holds an unfinished sweep with another run or other options. "
                    "Repeat that command to finish it, delete the journal, or name another file."
                )
        self._begun = False

    def add(self, points: Array, run_times: Array) -> None:
        if not self._begun:  # Written afresh, since an interruption may have cut its last line.
            header = {"format": FORMAT, "version": FORMAT_VERSION, "study": self._study}
            with replacing(self.path) as scratch:
                scratch.write_text(_line(header) + _part([*self.done], [*self.done.values()]))
            self._begun = True
        with self.path.open("a") as file:
            file.write(_part(points.tolist(), run_times.tolist()))
            file.flush()
            os.fsync(file.fileno())

    def table_is_due(self) -> bool:
        """The table is written whole, so that it is never seen cut short, and so not too often."""
        due = time.monotonic() - self._table_written > _SECONDS_BETWEEN_TABLES
        if due:
            self._table_written = time.monotonic()
        return due

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)


def _part(points: list[int], run_times: list[float]) -> str:
    return _line({"points": points, "run_time_ns": run_times})


def _line(entry: object) -> str:
    return json.dumps(entry) + "\n"
