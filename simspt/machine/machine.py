"""A machine: what computation and messages cost on it. docs/machines.md lists the parameters."""

from __future__ import annotations

import copy
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from simspt.graph.tables import CollectiveKind
from simspt.machine.topology import Topology
from simspt.support.arrays import Array
from simspt.support.errors import Caveat
from simspt.support.files import PathLike

Links = Literal["duplex", "shared", "unlimited"]
DEFAULT_EAGER_LIMIT = 65536.0


@dataclass(frozen=True)
class Piece:
    """From `first_size` on, a message takes `startup_ns + size * ns_per_byte` beyond latency."""

    first_size: float = 0.0
    startup_ns: float = 0.0
    ns_per_byte: float = 0.0
    startup_error_ns: float = 0.0
    rate_error: float = 0.0  # As a share of `ns_per_byte`.


@dataclass(frozen=True, init=False, repr=False)
class Machine:
    """A machine, from parameters with units: `Machine(latency="5us", bandwidth="12.5GB/s")`.

    The names are those of machine files and of `--set`; a table of the file is a dict here.
    `base` names a preset to start from.
    """

    name: str = "custom"
    description: str = ""
    source: str = ""  # Where the figures come from.
    nominal: bool = False  # Whether they are round figures, which nobody measured.
    notes: tuple[Caveat, ...] = ()  # What had to be assumed.
    # The essentials that nobody gave, which a target takes from the machine recorded on.
    unstated: frozenset[str] = frozenset({"latency", "bandwidth", "eager_limit"})

    cpu_speed: float | None = None
    processor: str = ""
    kernel_ns: float | None = None  # What the calibration's CPU kernel took.
    kernel_error_ns: float = 0.0
    workers: int | None = None

    latency_ns: float = 0.0
    latency_error_ns: float = 0.0
    pieces: tuple[Piece, ...] = (Piece(),)
    send_overhead_ns: float = 0.0
    receive_overhead_ns: float = 0.0
    gap_ns: float = 0.0
    cpu_ns_per_byte: float = 0.0  # LogGOPS's O, which no other model has.
    eager_limit: float = DEFAULT_EAGER_LIMIT
    links: Links = "duplex"
    chosen_algorithms: tuple[tuple[CollectiveKind, str], ...] = ()

    nodes: int | None = None
    ranks_per_node: int | None = None
    placement: str | tuple[int, ...] | None = None  # A rule, or the node of each rank.
    recorded_placement: tuple[int, ...] | None = None  # It holds unless those three say otherwise.
    nics: int = 1
    node: Machine | None = None  # The network inside a node.
    topology: Topology = Topology()  # noqa: RUF009 (it is frozen)
    node_speeds: tuple[tuple[range, float], ...] = ()
    site_speeds: tuple[tuple[str, float], ...] = ()
    site_transfers: tuple[tuple[str, float], ...] = ()  # Nanoseconds at each visit.

    def __init__(self, **parameters: Any) -> None:
        from simspt.machine.settings import configure

        if parameters:
            vars(self).update(vars(configure(parameters)))

    def __repr__(self) -> str:
        return f"<Machine {self.name}: {self.summary()}>"

    @staticmethod
    def load(name_or_path: PathLike) -> Machine:
        """A preset, or the machine in a TOML file."""
        from simspt.machine.presets import resolve_machine

        return resolve_machine(name_or_path)

    def save(self, path: PathLike) -> None:
        """Write a machine file, atomically."""
        from simspt.machine.file import write_machine

        write_machine(self, path)

    def changed(self, **fields: Any) -> Self:
        """A copy with other values in these fields, unchecked and in nanoseconds and bytes."""
        twin = copy.copy(self)
        vars(twin).update(fields)
        return twin

    def summary(self) -> str:
        from simspt.support.units import format_rate, format_time

        return (
            f"latency {format_time(self.latency_ns)}, "
            f"bandwidth {format_rate(self.bandwidth_bytes_per_s)}"
        )

    @property
    def algorithms(self) -> Mapping[CollectiveKind, str]:
        """The collective algorithms that were asked for by name."""
        return dict(self.chosen_algorithms)

    @property
    def bandwidth_bytes_per_s(self) -> float:
        """The bandwidth of the largest messages."""
        ns_per_byte = self.pieces[-1].ns_per_byte
        return 1e9 / ns_per_byte if ns_per_byte else math.inf

    @property
    def empty_message_ns(self) -> float:
        """The one-way time of an empty message, which is what benchmarks call latency."""
        overheads = self.send_overhead_ns + self.receive_overhead_ns
        return overheads + self.latency_ns + self.pieces[0].startup_ns

    @property
    def structure(self) -> Hashable:
        """Machines that agree in this send each message over the same links."""
        topology = replace(self.topology, hop_latency_ns=0.0)
        seating = (
            self.nodes,
            self.ranks_per_node,
            self.placement,
            self.recorded_placement,
            self.nics,
        )
        return *seating, topology, self.links, (self.node or self).links

    @property
    def is_ideal(self) -> bool:
        """Whether messages cost nothing at all."""
        by_size = any(piece.startup_ns or piece.ns_per_byte for piece in self.pieces)
        delays = self.empty_message_ns or self.gap_ns or self.topology.hop_latency_ns
        return not (delays or by_size) and (self.node is None or self.node.is_ideal)


class MessageCosts(NamedTuple):
    """The parts of a message's one-way time, when nothing else is on the network."""

    send: Array
    latency: Array
    wire: Array  # The only part during which a link is busy.
    receive: Array

    @property
    def one_way(self) -> Array:
        return np.asarray(self.send + self.latency + self.wire + self.receive)


def message_costs(machine: Machine, size: Array) -> MessageCosts:
    first_size, startup, ns_per_byte = np.array(
        [(piece.first_size, piece.startup_ns, piece.ns_per_byte) for piece in machine.pieces]
    ).T
    piece = np.searchsorted(first_size, size, side="right") - 1
    # On a shared medium, the handshake and copying behind `startup` keep others off it too.
    busy = startup[piece] * (machine.links == "shared")
    return MessageCosts(
        send=np.full(np.shape(size), machine.send_overhead_ns),
        latency=machine.latency_ns + startup[piece] - busy,
        wire=size * ns_per_byte[piece] + busy,
        receive=np.full(np.shape(size), machine.receive_overhead_ns),
    )


def work_factor(source: Machine, target: Machine) -> float:
    """How many times as long as on `source` computation takes on `target`."""
    stated = (source.cpu_speed or 1.0) / (target.cpu_speed or source.cpu_speed or 1.0)
    return stated * _kernel_ratio(source, target)


def _kernel_ratio(source: Machine, target: Machine) -> float:
    """Calibrations differ in speed only for other processors, and by more than their noise."""
    if not (source.kernel_ns and target.kernel_ns):
        return 1.0
    same_processor = source.processor and source.processor == target.processor
    noise = 2 * math.hypot(source.kernel_error_ns, target.kernel_error_ns)
    if same_processor or abs(target.kernel_ns - source.kernel_ns) <= noise:
        return 1.0
    return target.kernel_ns / source.kernel_ns
