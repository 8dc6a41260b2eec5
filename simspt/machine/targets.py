"""Target machines derived from others: completed from the source, or moved by their errors."""

from dataclasses import replace
from itertools import chain

from simspt.machine.machine import Machine
from simspt.machine.placement import is_placed

_NORMAL_95 = 1.96
_FIELDS = {
    "latency": ("latency_ns", "latency_error_ns"),
    "bandwidth": ("pieces",),
    "eager_limit": ("eager_limit",),
}
_REST_OF_NETWORK = ("send_overhead_ns", "receive_overhead_ns", "gap_ns", "links")


def completed(target: Machine, source: Machine) -> Machine:
    """`target`, with the essentials that it does not state taken from the machine recorded on."""
    fields = [field for name in target.unstated for field in _FIELDS[name]]
    if {"latency", "bandwidth"} <= target.unstated:
        fields += [f for f in _REST_OF_NETWORK if getattr(target, f) == getattr(Machine, f)]
    if target.cpu_speed is None:
        fields.append("cpu_speed")
    fields.append("recorded_placement")
    if not is_placed(target):
        fields += ["ranks_per_node", "placement"]
    # A machine that states no network has none in its fields, but is not therefore ideal.
    if not target.is_ideal or {"latency", "bandwidth"} & target.unstated:
        fields += ["cpu_ns_per_byte", *["node"] * (target.node is None)]
    inherited = {field: getattr(source, field) for field in fields}
    return target.changed(**inherited, unstated=target.unstated & source.unstated)


def network_of(machine: Machine) -> Machine:
    """What a message costs on `machine`, and nothing else about it."""
    fields = (*chain(*_FIELDS.values()), *_REST_OF_NETWORK, "unstated")
    return Machine().changed(**{field: getattr(machine, field) for field in fields})


def error_bounds(machine: Machine) -> tuple[Machine, Machine] | None:
    """The fastest and slowest network within 95% limits, or None without standard errors.

    All errors move together, so the two bracket any mix of message sizes.
    """
    fast, slow = _moved(machine, -_NORMAL_95), _moved(machine, _NORMAL_95)
    return None if fast == slow else (fast, slow)


def _moved(machine: Machine, errors: float) -> Machine:
    pieces = tuple(
        replace(
            piece,
            startup_ns=max(piece.startup_ns + errors * piece.startup_error_ns, 0.0),
            ns_per_byte=piece.ns_per_byte * max(1 + errors * piece.rate_error, 0.0),
        )
        for piece in machine.pieces
    )
    latency = max(machine.latency_ns + errors * machine.latency_error_ns, 0.0)
    node = machine.node and _moved(machine.node, errors)
    return machine.changed(latency_ns=latency, pieces=pieces, node=node)


def without_processors(machine: Machine) -> Machine:
    """`machine` without what no message depends on, for comparing networks."""
    plain = Machine()
    labels = (
        "name",
        "description",
        "source",
        "nominal",
        "notes",
        "unstated",
        "processor",
        "workers",
    )
    speeds = ("cpu_speed", "kernel_ns", "kernel_error_ns", "node_speeds")
    sites = ("site_speeds", "site_transfers")
    return machine.changed(**{name: getattr(plain, name) for name in (*labels, *speeds, *sites)})
