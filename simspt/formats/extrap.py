"""Extra-P's inputs: repeated measurements of regions at points of a parameter space.

The text form has PARAMETER, POINTS, METRIC, REGION and DATA lines. The JSON forms are the current
one, the older one that refers by ids, and JSON Lines.
"""

import io
import json
import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from simspt.formats.streams import blocks, whole_text
from simspt.support.errors import InputError
from simspt.support.reading import located, parse_nested, quoted, without_byte_order_mark

MOST_BYTES = 64 << 20

_TEXT = re.compile(rb"(?:\s|#[^\n\r]*+)*+PARAMETER\s", re.IGNORECASE)
# The keys may come in any order. A comment or a fence is let through, for the parser to name.
_JSON = re.compile(
    rb'\s*[{\[/#`](?!.*"(?:workflow|schemaVersion|traceEvents)"\s*:)(?!"simspt")'
    rb'.*?"(?:measurements|callpaths|parameter_value_pairs|params|parameters)"\s*:',
    re.DOTALL,
)

MOST_POINTS, MOST_REGIONS = 2000, 10_000
LARGEST = 1e30

_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)

_INNERMOST_BRACKETS = re.compile(r"\(\s*([^()\s]+)\s*\)")

_ROOT = "<root>"  # Extra-P's name for the region of a line that names none.
_KINDS: dict[type, str] = {dict: "an object", list: "a list", str: "text"}

Point = tuple[float, ...]

Kind = TypeVar("Kind")


@dataclass
class ExtrapExperiment:
    parameters: list[str] = field(default_factory=list)
    # By metric ("" if the file names none), region and point: the repetitions.
    data: dict[str, dict[str, dict[Point, list[float]]]] = field(default_factory=dict)

    def add_parameters(self, names: Iterable[str]) -> None:
        self.parameters += names
        if len(set(self.parameters)) < len(self.parameters):
            raise InputError("A parameter is named twice. Name each once.")

    def add(self, metric: str, region: str, point: Point, values: Iterable[float]) -> None:
        regions = self.data.setdefault(metric, {})
        points = regions.setdefault(region, {})
        points.setdefault(point, []).extend(values)
        if len(regions) > MOST_REGIONS or len(points) > MOST_POINTS:
            raise InputError(
                f"The limit is {MOST_REGIONS:,} regions and {MOST_POINTS:,} points. Give fewer."
            )


def is_extrap(path: Path) -> bool:
    if not path.is_file():
        return False
    head = next(without_byte_order_mark(blocks(path)), b"")
    return bool(_TEXT.match(head) or _JSON.match(head))


def read_extrap(path: Path) -> ExtrapExperiment:
    """The text form, either JSON form or JSON Lines, plain or gzipped."""
    remedy = "Leave out the metrics that are not to be fitted."
    text = whole_text(path, "an Extra-P file", MOST_BYTES, remedy)
    return (_read_text if _TEXT.match(text.encode()) else _read_json)(text, path)


def _parse_number(word: str) -> float:
    if not _NUMBER.fullmatch(word):
        raise InputError(f"{quoted(word)} is not a number. Write numbers like 4.1 or 2e-3.")
    if not math.fabs(value := float(word)) < LARGEST:
        raise InputError(f"{quoted(word)} is over the limit of {LARGEST:g}. Check the value.")
    return value


def _read_text(text: str, path: Path) -> ExtrapExperiment:
    reader = _SectionReader()
    for line_number, line in enumerate(io.StringIO(text, newline=None), 1):
        with located(f"{path}, line {line_number}"):
            reader.take(line.split())
    experiment = reader.experiment
    if not experiment.data:
        raise InputError(f"{path} has no DATA lines. Give one for each point under each REGION.")
    for (_, region), rows in reader.rows.items():
        if rows < len(reader.points):
            raise InputError(
                f"{path}: the region {quoted(region)} has DATA for {rows} of "
                f"{len(reader.points)} points. Give one DATA line for each point."
            )
    if empty := reader.regions.difference(*experiment.data.values()):
        raise InputError(f"{path}: the region {quoted(min(empty))} has no DATA lines. Add them.")
    return experiment


class _SectionReader:
    def __init__(self) -> None:
        self.experiment = ExtrapExperiment()
        self.points: list[Point] = []
        self.rows: Counter[tuple[str, str]] = Counter()  # DATA lines, by metric and region.
        self.regions: set[str] = set()
        self._metric = ""
        self._region: str | None = None

    def take(self, words: list[str]) -> None:
        if not words or words[0].startswith("#"):
            return
        keyword, rest = words[0].upper(), words[1:]
        if keyword not in ("PARAMETER", "POINTS", "METRIC", "REGION", "DATA"):
            raise InputError(
                f"{quoted(words[0])} is none of PARAMETER, POINTS, METRIC, REGION and DATA."
            )
        if not rest:
            raise InputError(f"Nothing follows {keyword}.")
        if keyword == "PARAMETER":
            if self.points:
                raise InputError("PARAMETER must come before POINTS.")
            self.experiment.add_parameters(rest)
        elif keyword == "POINTS":
            self._points(" ".join(rest))
        elif keyword == "METRIC":
            self._metric = " ".join(rest)
        elif keyword == "REGION":
            self._region = " ".join(rest)
            self.regions.add(self._region)
        else:
            self._data(rest)

    def _points(self, text: str) -> None:
        if self.experiment.data:
            raise InputError("POINTS must come before DATA.")
        count = len(self.experiment.parameters)
        text = _INNERMOST_BRACKETS.sub(r" \1 ", text)  # A single coordinate may have its own.
        points = [point.split() for point in re.findall(r"\(([^()]*)\)", text)]
        loose = re.sub(r"\([^()]*\)", " ", text).split()
        if loose and (points or count > 1):
            raise InputError("Put each point in brackets, as in POINTS (4 100) (8 100).")
        for words in points or [[word] for word in loose]:
            if len(words) != count:
                raise InputError(f"The point {quoted(' '.join(words))} needs {count} coordinates.")
            self.points.append(tuple(map(_parse_number, words)))

    def _data(self, words: list[str]) -> None:
        if self._region is None or not self.points:
            raise InputError("DATA must come after POINTS and a REGION.")
        row = self.rows[self._metric, self._region]
        if row == len(self.points):
            raise InputError(
                f"The region {quoted(self._region)} already has DATA for all {row} points."
            )
        self.experiment.add(self._metric, self._region, self.points[row], map(_parse_number, words))
        self.rows[self._metric, self._region] += 1


def _read_json(text: str, path: Path) -> ExtrapExperiment:
    experiment = ExtrapExperiment()
    lines = [(n, line) for n, line in enumerate(io.StringIO(text, None), 1) if line.strip()]
    if lines and _is_a_measurement(lines[0][1]):
        for line_number, line in lines:
            with located(f"{path}, line {line_number}"):
                _add_line(experiment, _parsed(_without_semicolons(line)))
    else:
        with located(path):
            document = _parsed(text)
            read = _add_by_ids if "callpaths" in document else _add_nested
            read(experiment, document)
    if not experiment.data or not experiment.parameters:
        raise InputError(f"{path} holds no measurements. Give values at three points or more.")
    return experiment


def _is_a_measurement(line: str) -> bool:
    is_talpas = '"parameters"' in line and '"value"' in line
    return (is_talpas or '"params"' in line) and '"measurements"' not in line


def _without_semicolons(line: str) -> str:
    """TaLPas writes them in place of JSON's commas."""
    return re.sub(r'("(?:[^"\\]|\\.)*")|;', lambda found: found[1] or ",", line)


def _add_line(experiment: ExtrapExperiment, line: dict[str, Any]) -> None:
    given = _field(line, "parameters" if "parameters" in line else "params", dict)
    if not experiment.parameters:
        experiment.add_parameters(given)
    if set(given) != set(experiment.parameters):
        names = quoted(", ".join(experiment.parameters))
        raise InputError(f"Its params differ from the first line's, {names}. Give each line all.")
    names_by_default = {"metric": "", "callpath": _ROOT} | line
    metric, region = (_field(names_by_default, key, str) for key in ("metric", "callpath"))
    point = tuple(_number(given[name]) for name in experiment.parameters)
    experiment.add(metric, region, point, _repetitions(line, "value"))


def _add_nested(experiment: ExtrapExperiment, document: dict[str, Any]) -> None:
    if "params" in document:
        raise InputError("In JSON Lines, write each measurement on a line of its own.")
    names = _field(document, "parameters", list)
    experiment.add_parameters(_checked(name, str, "A parameter") for name in names)
    regions = _field(document, "measurements", dict)
    for region in regions:
        for metric in _field(regions, region, dict):
            for position, entry in enumerate(_field(regions[region], metric, list), 1):
                with located(f"entry {position} of {quoted(metric)} in {quoted(region)}"):
                    point = tuple(map(_number, _field(entry, "point", list)))
                    if len(point) != len(names):
                        raise InputError(f"Give its point {len(names)} coordinates.")
                    experiment.add(metric, region, point, _repetitions(entry, "values"))


def _add_by_ids(experiment: ExtrapExperiment, document: dict[str, Any]) -> None:
    parameters, regions, metrics = (
        {key: _field(entry, "name", str) for key, entry in _by_id(document, table).items()}
        for table in ("parameters", "callpaths", "metrics")
    )
    experiment.add_parameters(parameters.values())
    points: dict[float, Point] = {}
    for key, entry in _by_id(document, "coordinates").items():
        with located(f"coordinate {key:g}"):
            pairs = _by_id(entry, "parameter_value_pairs", "parameter_id")
            if pairs.keys() != parameters.keys():
                raise InputError("Give it one value for each parameter.")
            points[key] = tuple(_number(_field(p, "parameter_value")) for p in pairs.values())
    for position, entry in enumerate(_field(document, "measurements", list), 1):
        with located(f"measurement {position}"):
            experiment.add(
                _referred(metrics, entry, "metric_id"),
                _referred(regions, entry, "callpath_id"),
                _referred(points, entry, "coordinate_id"),
                _repetitions(entry, "value"),
            )


def _by_id(parent: object, table: str, key: str = "id") -> dict[float, Any]:
    """The entries of a list, in the order of their ids."""
    entries = _field(parent, table, list)
    with located(table):
        found = {_number(_field(entry, key)): entry for entry in entries}
        if len(found) < len(entries):
            raise InputError(f'Two entries have the same "{key}". Give each its own.')
    return dict(sorted(found.items()))


def _referred(table: dict[float, Kind], entry: object, key: str) -> Kind:
    if (wanted := _number(_field(entry, key))) not in table:
        raise InputError(f'Its "{key}" is {wanted:g}, and nothing has that id. Correct it.')
    return table[wanted]


def _repetitions(entry: object, key: str) -> list[float]:
    given = _field(entry, key)
    if given == []:
        raise InputError(f'"{key}" is empty. Give at least one number.')
    return list(map(_number, given if isinstance(given, list) else [given]))


def _number(value: object) -> float:
    """Extra-P takes a number in quotes too."""
    return _parse_number(value.strip() if isinstance(value, str) else json.dumps(value))


def _field(parent: object, key: str, kind: type = object) -> Any:
    if key not in (fields := _checked(parent, dict, "Each entry")):
        raise InputError(f"The key {quoted(key)} is missing. Add it.")
    return _checked(fields[key], kind, quoted(key))


def _checked(value: object, kind: type, what: str) -> Any:
    if not isinstance(value, kind):
        raise InputError(f"{what} must be {_KINDS[kind]}, not {quoted(json.dumps(value))}.")
    return value


def _parsed(text: str) -> Any:
    # As floats, whole numbers of any length are safe to parse.
    parse = partial(json.loads, object_pairs_hook=_without_repeats, parse_int=float)
    try:
        return _checked(parse_nested(parse, text, "It"), dict, "It")
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text.strip() else ""
        raise InputError(
            f"It is not valid JSON at {line}column {error.colno} ({error.msg}). Correct it."
        ) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Otherwise the later of two regions with one name would silently replace the earlier."""
    fields = {}
    for key, value in pairs:
        if key in fields:
            raise InputError(f"The key {quoted(key)} is given twice in one object. Merge the two.")
        fields[key] = value
    return fields
