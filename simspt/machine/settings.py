"""Parameters by name, the same for `--set`, machine files and `Machine(...)`."""

import difflib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, get_args

from simspt.machine import structure, values
from simspt.machine.collectives import ALGORITHMS
from simspt.machine.machine import Links, Machine, Piece
from simspt.machine.targets import network_of
from simspt.support.errors import InputError, suggestion
from simspt.support.masking import masked_line
from simspt.support.units import NS_PER_S

Setter = Callable[[Machine, Any], Machine]

_MOST_SETTINGS = 10_000
_LONGEST_TEXT = 2**16
_MOST_PIECES = 1000


def with_settings(machine: Machine, settings: Mapping[str, Any]) -> Machine:
    """`machine` with each parameter set (`5us`), multiplied (`x10`) or added to (`+5us`)."""
    flat = list(_flattened(settings))
    if len(flat) > _MOST_SETTINGS:
        raise InputError(
            f"{len(flat):,} parameters are over the limit of {_MOST_SETTINGS:,}. "
            "Name nodes by ranges, and sites by patterns."
        )
    for name, value in sorted(flat, key=lambda item: _turn(item[0])):
        if len(name) > _LONGEST_TEXT or (isinstance(value, str) and len(value) > _LONGEST_TEXT):
            raise InputError(f"{name[:40]}: it is over the limit of {_LONGEST_TEXT:,} characters.")
        if not (setter := _setter(name)):
            raise InputError(f"{name!r} is no machine parameter. {_advice(name)}")
        try:
            machine = setter(machine, value)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
    return machine


def configure(parameters: Mapping[str, Any]) -> Machine:
    """The machine that a file or a call of `Machine` describes."""
    from simspt.machine.presets import preset

    settings = dict(parameters)
    if "base" in settings:
        return with_settings(preset(str(settings.pop("base"))), settings)
    for name, value in settings.items():
        relative = values.is_increment(value) or str(value).lstrip().startswith(values.TIMES)
        if relative and name in ("latency", "bandwidth", "overhead", "gap", "eager_limit"):
            raise InputError(f"{name}: {value} has nothing to change. Give a value, or a base.")
    return with_settings(Machine(), settings)


def is_parameter(name: str) -> bool:
    return _setter(name) is not None


def _setter(name: str) -> Setter | None:
    table, _, key = name.partition(".")
    if key and table in structure.KEYED_SETTERS:
        return partial(structure.KEYED_SETTERS[table], key)
    return _SETTERS.get(name)


def _turn(name: str) -> tuple[bool, int]:
    """A whole goes before its parts, and the outer network before the node's that copies it."""
    key = name.removeprefix("node.")
    return key != name, {"base": 0, "pieces": 1, "overhead": 1}.get(key, 2)


def _advice(name: str) -> str:
    table, _, key = name.partition(".")
    if key in _SETTERS:
        return f"In a file, {key} goes above the first [table]."
    if table in structure.KEYED_SETTERS:
        return "Say what it applies to, as in node_speed.3=0.5 or site_speed.solve=8."
    if inside := [known for known in _SETTERS if known.startswith(f"{table}.")]:
        return suggestion(name, inside)
    if difflib.get_close_matches(name.lower(), _SETTERS):
        return suggestion(name, _SETTERS)
    return suggestion(name, dict.fromkeys(known.partition(".")[0] for known in _SETTERS))


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping) and not name.endswith("pieces"):
            yield from _flattened(value, f"{name}.")
        else:
            yield name, value


def _text(field: str, machine: Machine, value: object) -> Machine:
    if not isinstance(value, str):
        raise InputError("it must be text in quotes.")
    return machine.changed(**{field: value})


def _source(machine: Machine, value: object) -> Machine:
    """`calibrate` puts its launcher's command here."""
    return machine.changed(source=masked_line(_text("source", machine, value).source))


def _nominal(machine: Machine, value: object) -> Machine:
    if not isinstance(value, bool):
        raise InputError("write true or false, without quotes.")
    return machine.changed(nominal=value)


def _time(field: str, machine: Machine, value: object) -> Machine:
    return machine.changed(**{field: values.time(getattr(machine, field), value)})


def _count(field: str, machine: Machine, value: object) -> Machine:
    return machine.changed(**{field: values.count(getattr(machine, field), value)})


def _overhead(machine: Machine, value: object) -> Machine:
    return _time("receive_overhead_ns", _time("send_overhead_ns", machine, value), value)


def _cpu_speed(machine: Machine, value: object) -> Machine:
    return machine.changed(cpu_speed=values.speed(machine.cpu_speed or 1.0, value))


def _cpu_kernel(machine: Machine, value: object) -> Machine:
    value, error = values.with_error(value, values.duration)
    if not (ns := values.duration(value)):
        raise InputError("it must be above zero.")
    return machine.changed(kernel_ns=ns, kernel_error_ns=error)


def _latency(machine: Machine, value: object) -> Machine:
    value, error = values.with_error(value, values.duration)
    kept = values.factor_in(value) or float(values.is_increment(value))
    return machine.changed(
        latency_ns=values.time(machine.latency_ns, value),
        latency_error_ns=error or machine.latency_error_ns * kept,
        unstated=machine.unstated - {"latency"},
    )


def _bandwidth(machine: Machine, value: object) -> Machine:
    """A factor scales every piece, and a value is the bandwidth of the largest messages.

    What smaller messages pay for each byte beyond that is the software's doing: it stays on a
    slower link, and shrinks in proportion on a faster one.
    """
    value, error = values.with_error(value, values.rate)
    if (factor := values.factor_in(value)) == 0:
        raise InputError("a bandwidth must be above zero.")
    if factor:
        pieces = [replace(p, ns_per_byte=p.ns_per_byte / factor) for p in machine.pieces]
    else:
        old = machine.pieces[-1].ns_per_byte
        new = NS_PER_S / values.updated(machine.bandwidth_bytes_per_s, value, values.rate)
        shrink = new / old if new < old else 1.0
        pieces = [
            replace(
                piece,
                ns_per_byte=new + (piece.ns_per_byte - old) * shrink,
                rate_error=error * new / NS_PER_S,
            )
            for piece in machine.pieces
        ]
    for ns_per_byte in (max(piece.ns_per_byte for piece in pieces), pieces[-1].ns_per_byte):
        if factor and ns_per_byte:
            values.bounded_rate(NS_PER_S / ns_per_byte, value)
    return machine.changed(pieces=tuple(pieces), unstated=machine.unstated - {"bandwidth"})


def _pieces(machine: Machine, rows: object) -> Machine:
    if not rows or not isinstance(rows, list | tuple):
        raise InputError("write each piece as a [[pieces]] table with from and bandwidth.")
    if len(rows) > _MOST_PIECES:
        raise InputError(f"{len(rows):,} are over the limit of {_MOST_PIECES:,}. Join some.")
    pieces = tuple(map(_piece, rows))
    if pieces[0].first_size or any(a.first_size >= b.first_size for a, b in pairwise(pieces)):
        raise InputError('the first must be from = "0B", and each later one from a larger size.')
    return machine.changed(pieces=pieces, unstated=machine.unstated - {"bandwidth"})


def _piece(row: object) -> Piece:
    if not isinstance(row, Mapping) or "bandwidth" not in row:
        raise InputError("each piece needs a bandwidth.")
    known = ("from", "startup", "bandwidth")
    for key in row.keys() - set(known):
        raise InputError(f"a piece has no {key!r}. {suggestion(str(key), known)}")
    startup, startup_error = values.with_error(row.get("startup", 0), values.duration)
    bandwidth, bandwidth_error = values.with_error(row["bandwidth"], values.rate)
    bytes_per_s = values.rate(bandwidth)
    return Piece(
        first_size=values.size(row.get("from", 0)),
        startup_ns=values.duration(startup),
        ns_per_byte=NS_PER_S / bytes_per_s,
        startup_error_ns=startup_error,
        rate_error=bandwidth_error / bytes_per_s,
    )


def _eager_limit(machine: Machine, value: object) -> Machine:
    limit = values.updated(machine.eager_limit, value, values.size)
    return machine.changed(eager_limit=limit, unstated=machine.unstated - {"eager_limit"})


def _links(machine: Machine, value: object) -> Machine:
    return machine.changed(links=values.choice(value, get_args(Links)))


def _algorithm(kind: Any, machine: Machine, value: object) -> Machine:
    chosen = {**machine.algorithms, kind: values.choice(value, [*ALGORITHMS[kind], "auto"])}
    named = sorted(item for item in chosen.items() if item[1] != "auto")
    return machine.changed(chosen_algorithms=tuple(named))


def _in_node(setter: Setter, machine: Machine, value: object) -> Machine:
    """A node's network starts as a copy of that between nodes, in one piece."""
    largest = Piece(ns_per_byte=machine.pieces[-1].ns_per_byte)
    node = machine.node or network_of(machine).changed(pieces=(largest,), links="duplex")
    return machine.changed(node=setter(node, value))


def _node_base(machine: Machine, name: object) -> Machine:
    from simspt.machine.presets import preset

    return machine.changed(node=network_of(preset(str(name))))


_NETWORK_SETTERS: dict[str, Setter] = {
    "latency": _latency,
    "bandwidth": _bandwidth,
    "overhead": _overhead,
    "send_overhead": partial(_time, "send_overhead_ns"),
    "receive_overhead": partial(_time, "receive_overhead_ns"),
    "gap": partial(_time, "gap_ns"),
    "eager_limit": _eager_limit,
    "links": _links,
    "pieces": _pieces,
}
_SETTERS: dict[str, Setter] = {
    "cpu_speed": _cpu_speed,
    **_NETWORK_SETTERS,
    **{f"node.{name}": partial(_in_node, setter) for name, setter in _NETWORK_SETTERS.items()},
    "node.base": _node_base,
    **structure.SETTERS,
    "nodes": partial(_count, "nodes"),
    "nics": partial(_count, "nics"),
    "workers": partial(_count, "workers"),
    "ranks_per_node": partial(_count, "ranks_per_node"),
    "cpu_kernel": _cpu_kernel,
    **{name: partial(_text, name) for name in ("name", "description", "processor")},
    "source": _source,
    "nominal": _nominal,
    **{f"collectives.{kind.name.lower()}": partial(_algorithm, kind) for kind in ALGORITHMS},
}
