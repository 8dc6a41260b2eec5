"""Extra-P's JSON forms: the current one, the older one that refers by ids, and JSON Lines."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from simspt.formats.extrap_experiment import ExtrapExperiment, Point, number
from simspt.support.errors import InputError
from simspt.support.reading import parse_nested, quoted

Kind = TypeVar("Kind")

_ROOT = "<root>"  # Extra-P's name for the region of a line that names none.
_KINDS: dict[type, str] = {dict: "an object", list: "a list", str: "text"}


def read_json(text: str, path: Path) -> ExtrapExperiment:
    experiment = ExtrapExperiment()
    lines = [(n, line) for n, line in enumerate(io.StringIO(text, None), 1) if line.strip()]
    if lines and _is_a_measurement(lines[0][1]):
        for line_number, line in lines:
            with _at(f"{path}, line {line_number}"):
                _add_line(experiment, _parsed(line))
    else:
        with _at(str(path)):
            document = _parsed(text)
            read = _add_by_ids if "callpaths" in document else _add_nested
            read(experiment, document)
    if not experiment.data or not experiment.parameters:
        raise InputError(f"{path} holds no measurements. Give values at three points or more.")
    return experiment


def _is_a_measurement(line: str) -> bool:
    return '"params"' in line and '"measurements"' not in line


def _add_line(experiment: ExtrapExperiment, line: dict[str, Any]) -> None:
    given = _field(line, "params", dict)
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
                with _at(f"entry {position} of {quoted(metric)} in {quoted(region)}"):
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
        with _at(f"coordinate {key:g}"):
            pairs = _by_id(entry, "parameter_value_pairs", "parameter_id")
            if pairs.keys() != parameters.keys():
                raise InputError("Give it one value for each parameter.")
            points[key] = tuple(_number(_field(p, "parameter_value")) for p in pairs.values())
    for position, entry in enumerate(_field(document, "measurements", list), 1):
        with _at(f"measurement {position}"):
            experiment.add(
                _referred(metrics, entry, "metric_id"),
                _referred(regions, entry, "callpath_id"),
                _referred(points, entry, "coordinate_id"),
                _repetitions(entry, "value"),
            )


def _by_id(parent: object, table: str, key: str = "id") -> dict[float, Any]:
    """The entries of a list, in the order of their ids."""
    entries = _field(parent, table, list)
    with _at(table):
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
    return number(value.strip() if isinstance(value, str) else json.dumps(value))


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


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
