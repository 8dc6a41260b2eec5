"""Machine files: TOML with units, written to be read and edited."""

import math
import re
import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from simspt.machine import values
from simspt.machine.machine import Machine, Piece
from simspt.machine.settings import configure
from simspt.machine.structure import PLACEMENTS
from simspt.machine.topology import Topology
from simspt.support.errors import InputError
from simspt.support.files import PathLike
from simspt.support.outputs import Output, writing
from simspt.support.reading import MAX_NESTING, parse_nested
from simspt.support.rows import read_lines
from simspt.support.text import printable
from simspt.support.units import NS_PER_S, format_rate, format_size, format_time

FORMAT_VERSION = 1
_DIGITS = 6
_LARGEST_FILE = 2**24
# tomllib needs quadratic time for these, so they are looked for before it runs.
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_DEEP_KEY = re.compile(rf"(?:\.[ \t]*+{_KEY_PART}[ \t]*+){{{MAX_NESTING}}}")
_LONG_NUMBER = re.compile(r"(?<!\w)[0-9]\w{1000}")
_HEADER = """\
# A simspt machine. A message takes send_overhead + latency + startup + size / bandwidth
# + receive_overhead, by the piece that its size falls in. +/- gives a standard error.
"""


def read_machine(path: PathLike) -> Machine:
    parameters = _parse(path)
    version = parameters.pop("format", FORMAT_VERSION)
    if str(version) != str(FORMAT_VERSION):
        raise InputError(
            f"{path} has format {version!r}, and this simspt reads format {FORMAT_VERSION}. "
            "Upgrade simspt."
        )
    if not parameters:
        raise InputError(f'{path} sets no parameter. Write lines such as latency = "5us".')
    placement = parameters.get("placement")
    if isinstance(placement, str) and values.word(placement) not in PLACEMENTS:
        parameters["placement"] = Path(path).parent / placement
    try:
        return configure({"name": Path(path).stem, **parameters})
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _parse(path: PathLike) -> dict[str, Any]:
    text = "\n".join(read_lines(Path(path), "a machine file", _LARGEST_FILE))
    for pattern, problem in (
        (_DEEP_KEY, f"a key nests deeper than the limit of {MAX_NESTING} levels"),
        (_LONG_NUMBER, "a number is over the limit of 1,000 digits"),
    ):
        if found := pattern.search(text):
            line = text.count("\n", 0, found.start()) + 1
            raise InputError(f"{path}, line {line}: {problem}.")
    try:
        return dict(parse_nested(tomllib.loads, text, path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f'{path} is not valid TOML: {error}. Write lines such as latency = "5us".'
        ) from None


def write_machine(machine: Machine, path: PathLike) -> None:
    with writing(path, Output.MACHINE) as scratch:
        scratch.write_text(as_toml(machine), encoding="utf-8", errors="replace")


def as_toml(machine: Machine) -> str:
    notes = "".join(f"# {printable(note)}\n" for note in machine.notes)
    body = tomli_w.dumps({"format": FORMAT_VERSION, **parameters_of(machine)})
    return f"{_HEADER}{notes}\n{body}"


def parameters_of(machine: Machine) -> dict[str, Any]:
    """What `Machine(**parameters)` needs to make `machine` again, to six digits."""
    everything = {
        "name": machine.name,
        "description": machine.description,
        "source": machine.source,
        "nominal": machine.nominal,
        "processor": machine.processor,
        "cpu_kernel": machine.kernel_ns and _time(machine.kernel_ns, machine.kernel_error_ns),
        "cpu_speed": machine.cpu_speed,
        "workers": machine.workers,
        "nodes": machine.nodes,
        "ranks_per_node": machine.ranks_per_node,
        "placement": machine.placement,
        "nics": machine.nics > 1 and machine.nics,
        **_network(machine),
        "node": machine.node and _node(machine.node),
        "topology": _topology(machine.topology),
        "node_speed": {f"{nodes[0]}-{nodes[-1]}": speed for nodes, speed in machine.node_speeds},
        "site_speed": dict(machine.site_speeds),
        "site_transfer": {site: _time(ns) for site, ns in machine.site_transfers},
        "collectives": {kind.name.lower(): name for kind, name in machine.chosen_algorithms},
    }
    return {name: value for name, value in everything.items() if value}


def _network(machine: Machine) -> dict[str, Any]:
    first, *others = machine.pieces
    by_size = bool(others or first.startup_ns)
    everything = {
        "latency": _time(machine.latency_ns, machine.latency_error_ns),
        "bandwidth": not by_size and _bandwidth(first),
        "send_overhead": machine.send_overhead_ns and _time(machine.send_overhead_ns),
        "receive_overhead": machine.receive_overhead_ns and _time(machine.receive_overhead_ns),
        "gap": machine.gap_ns and _time(machine.gap_ns),
        "eager_limit": _size(machine.eager_limit),
        "links": machine.links,
        "pieces": by_size and [_piece(piece) for piece in machine.pieces],
    }
    return {name: v for name, v in everything.items() if v and name not in machine.unstated}


def _node(node: Machine) -> dict[str, Any]:
    """Zeros are spelled out, as a node takes what it omits from the network around it."""
    zeros = dict.fromkeys(("send_overhead", "receive_overhead", "gap"), _time(0))
    stated = {name: value for name, value in _network(node).items() if name != "bandwidth"}
    return {**zeros, **stated, "pieces": [_piece(piece) for piece in node.pieces]}


def _topology(topology: Topology) -> dict[str, Any]:
    if topology == Topology():
        return {}
    tree = {"oversubscription": topology.oversubscription, "routing": topology.routing}
    return {
        "kind": topology.kind,
        **({"shape": "x".join(map(str, topology.shape))} if topology.shape else {}),
        **(tree if topology.kind == "fat-tree" else {}),
        "hop_latency": _time(topology.hop_latency_ns),
    }


def _piece(piece: Piece) -> dict[str, str]:
    return {
        "from": _size(piece.first_size),
        "startup": _time(piece.startup_ns, piece.startup_error_ns),
        "bandwidth": _bandwidth(piece),
    }


def _time(ns: float, error: float = 0.0) -> str:
    return format_time(ns, _DIGITS) + (f" +/- {format_time(error, 2)}" if error else "")


def _bandwidth(piece: Piece) -> str:
    if not piece.ns_per_byte:
        return "unlimited"
    error = f" +/- {float(f'{100 * piece.rate_error:.2g}'):g}%" if piece.rate_error else ""
    return format_rate(NS_PER_S / piece.ns_per_byte, _DIGITS) + error


def _size(size: float) -> str:
    """Exact, as one byte more can change the protocol."""
    return format_size(size, 17) if math.isinf(size) or size % 1024 == 0 else f"{size:.17g} B"
