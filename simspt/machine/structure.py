"""The parameters that give a machine its structure: placement, topology and uneven speeds."""

import math
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from simspt.machine import values
from simspt.machine.machine import Machine
from simspt.machine.placement import read_placement
from simspt.machine.topology import Kind, Routing
from simspt.support.errors import InputError
from simspt.support.units import NS_PER_S, bounded_time

PLACEMENTS = ("block", "round-robin")
_MOST_NODES = 2**30
_MOST_SIDES = 30


def _placement(machine: Machine, value: Any) -> Machine:
    placement: str | tuple[int, ...] = values.word(value)
    if isinstance(value, list | tuple):
        if not value or not all(type(node) is int and 0 <= node < _MOST_NODES for node in value):
            raise InputError("a list must give the node of each rank, as in [0, 0, 1, 1].")
        placement = tuple(value)
    elif placement not in PLACEMENTS:
        if not os.path.exists(path := Path(str(value))):  # noqa: PTH110 (Path raises on odd names)
            raise InputError(f"there is no file {path}. Write block, round-robin or a file's name.")
        placement = read_placement(path)
    return machine.changed(placement=placement)


def _with_topology(machine: Machine, **fields: Any) -> Machine:
    return machine.changed(topology=replace(machine.topology, **fields))


def _kind(machine: Machine, value: object) -> Machine:
    return _with_topology(machine, kind=values.choice(value, get_args(Kind)))


def _routing(machine: Machine, value: object) -> Machine:
    return _with_topology(machine, routing=values.choice(value, get_args(Routing)))


def _shape(machine: Machine, value: object) -> Machine:
    sides = value if isinstance(value, list | tuple) else re.split("[x×X]", str(value))
    if len(sides) > _MOST_SIDES:
        raise InputError(f"{len(sides):,} sides or levels are over the limit of {_MOST_SIDES}.")
    if not sides or not all(re.fullmatch(r"\s*[1-9][0-9]{0,8}\s*", str(side)) for side in sides):
        raise InputError(f"cannot read {value}. Write whole numbers from 1 up, as in 8x4.")
    shape = tuple(map(int, sides))
    if math.prod(shape) > _MOST_NODES:
        raise InputError(f"{value} is over the limit of {_MOST_NODES:,} nodes.")
    return _with_topology(machine, shape=shape)


def _oversubscription(machine: Machine, value: object) -> Machine:
    ratio = values.speed(machine.topology.oversubscription, str(value).removesuffix(":1"))
    if ratio < 1:
        raise InputError(f"it must be 1 (full bisection) or more, not {ratio:g}.")
    return _with_topology(machine, oversubscription=ratio)


def _hop_latency(machine: Machine, value: object) -> Machine:
    ns = values.time(machine.topology.hop_latency_ns, value)
    return _with_topology(machine, hop_latency_ns=ns)


def _node_speed(key: str, machine: Machine, value: object) -> Machine:
    speeds = dict(machine.node_speeds)
    for part in key.split(","):
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part.strip())
        if not match or not (nodes := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise InputError(f"cannot read the nodes {key!r}. Write them as in 3 or 0,8-11.")
        speeds[nodes] = values.speed(speeds.pop(nodes, 1.0), value)
    return machine.changed(node_speeds=tuple(speeds.items()))


def _site_speed(site: str, machine: Machine, value: object) -> Machine:
    speeds = dict(machine.site_speeds)
    speeds[site] = values.speed(speeds.get(site, 1.0), value)
    return machine.changed(site_speeds=tuple(speeds.items()))


def _site_transfer(site: str, machine: Machine, value: object) -> Machine:
    transfers = dict(machine.site_transfers)
    transfers[site] = values.time(transfers.get(site, 0.0), value, _transfer_time)
    return machine.changed(site_transfers=tuple(transfers.items()))


def _transfer_time(value: object) -> float:
    """A time, or data and a bandwidth: `64MiB at 25GB/s`."""
    size, at, rate = str(value).partition(" at ")
    if not at:
        return values.duration(value)
    return bounded_time(values.size(size) / values.rate(rate) * NS_PER_S, value)


SETTERS: dict[str, Callable[[Machine, Any], Machine]] = {
    "placement": _placement,
    "topology": _kind,
    "topology.kind": _kind,
    "topology.shape": _shape,
    "topology.oversubscription": _oversubscription,
    "topology.routing": _routing,
    "topology.hop_latency": _hop_latency,
}
# Tables whose keys are the user's own: nodes or sites.
KEYED_SETTERS: dict[str, Callable[[str, Machine, Any], Machine]] = {
    "node_speed": _node_speed,
    "site_speed": _site_speed,
    "site_transfer": _site_transfer,
}
