"""The GPU that a run was recorded on, and its links, as far as its transfers show them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from simspt.graph.columns import Table, column
from simspt.graph.gpu_tables import DeviceWorkKind
from simspt.graph.graph import Graph
from simspt.graph.tables import CollectiveKind
from simspt.machine.gpu import NVLINK_STEP_NS, Gpu, LinkFigure, gpu_presets, preset_of_device
from simspt.machine.group_transfers import USUAL_GPUS_PER_NODE, gloo_time, link_rate, nccl_time
from simspt.machine.machine import Machine
from simspt.machine.values import Piece
from simspt.support.arrays import NONE, Array, among, group_ids
from simspt.support.errors import Caveat, Topic
from simspt.support.units import NS_PER_S, format_rate, format_time

_LARGE_BYTES = 65536  # Transfers above this show the bandwidth, and the others the latency.
_USUAL_TCP = 25_000.0, 1.0  # Its latency, and nanoseconds a byte.
_LEAST_LATENCY_NS, _LEAST_NS_PER_BYTE = 50.0, 1e-4
_MOST_STEPS = 12


@dataclass(frozen=True, eq=False)
class RecordedTransfers(Table):
    """Those of groups, with copies between GPUs and kernels that communicate by other means."""

    op: Array = column(np.int32)
    time: Array = column(np.float64)
    kind: Array = column(CollectiveKind)
    size: Array = column(np.float64)  # NaN where it is not known.
    ranks: Array = column(np.int32)
    nodes: Array = column(np.int32)  # NONE where they are not known, which counts as one.
    holds_waiting: Array = column(np.bool_)  # For ranks that were not recorded.
    on_stream: Array = column(np.bool_)

    @classmethod
    def of(cls, graph: Graph) -> "RecordedTransfers":
        groups, work = graph.group_transfers, graph.device_work
        work = work.take(~among(len(graph.ops), groups.op)[work.op])
        copies, kernels = (
            work.take(work.kind == kind)
            for kind in (DeviceWorkKind.PEER_COPY, DeviceWorkKind.COMMUNICATION)
        )

        def joined(of_groups: Array, of_copies: Array | int, of_kernels: Array | float) -> Array:
            others = np.full(len(copies), of_copies), np.full(len(kernels), of_kernels)
            return np.concatenate([of_groups, *others])

        op, ranks = joined(groups.op, copies.op, kernels.op), joined(groups.ranks, 2, NONE)
        ranks = np.where(ranks > 0, ranks, max(job_size(graph), 2))
        kind = joined(groups.kind, CollectiveKind.BCAST, CollectiveKind.ALLREDUCE)
        size = joined(np.where(groups.size < 0, np.nan, groups.size), copies.bytes, np.nan)
        return cls(
            op=op,
            time=graph.ops.work[op],
            kind=kind,
            size=np.where(kind == CollectiveKind.BARRIER, 0.0, size),
            ranks=ranks,
            nodes=joined(groups.nodes, 1, NONE),
            holds_waiting=joined(groups.recorded, 2, 1) < ranks,
            on_stream=graph.on_stream[op],
        )

    @property
    def uses_network(self) -> Array:
        return np.asarray((self.ranks > 1) & (~self.on_stream | (self.nodes > 1)))

    @property
    def uses_links(self) -> Array:
        return np.asarray((self.ranks > 1) & self.on_stream)

    @property
    def may_span_nodes(self) -> Array:
        is_large = self.ranks > USUAL_GPUS_PER_NODE
        return np.asarray(self.on_stream & (self.nodes == NONE) & is_large)

    def on_usual_nodes(self) -> "RecordedTransfers":
        usual = -(-self.ranks // USUAL_GPUS_PER_NODE)
        return replace(self, nodes=np.where(self.may_span_nodes, usual, self.nodes))

    def times(self, machine: Machine, size: Array | None = None) -> Array:
        """By the formulas."""
        size, nodes = self.size if size is None else size, np.maximum(self.nodes, 1)
        by_nccl = nccl_time(machine, self.kind, size, self.ranks, nodes)
        return np.where(self.on_stream, by_nccl, gloo_time(machine, self.kind, size, self.ranks))


def job_size(graph: Graph) -> int:
    stated = graph.notes.provenance.get("world_size")
    return max(graph.ranks, stated if isinstance(stated, int) and stated < 2**31 else 0)


def recorded_gpu(graph: Graph) -> Gpu:
    provenance = graph.notes.provenance
    name, count = provenance.get("gpu"), provenance.get("multiprocessors")
    preset = gpu_presets().get(str(name)) or preset_of_device(name, count)
    return preset.gpu if preset else Gpu()


def on_gpu(graph: Graph, machine: Machine) -> Graph:
    """A predicted run names the GPU that its times are for, or none if that is no preset."""
    if not len(graph.device_work) or machine.gpu == recorded_gpu(graph):
        return graph
    stale = ("gpu", "multiprocessors")
    provenance = {key: each for key, each in graph.notes.provenance.items() if key not in stale}
    if any(machine.gpu == preset.gpu for preset in gpu_presets().values()):
        provenance["gpu"] = machine.gpu.name
    return replace(graph, notes=replace(graph.notes, provenance=provenance))


def with_gpus(machine: Machine, graph: Graph) -> Machine:
    """What `machine` states already holds, as does the network of a run that sends messages."""
    if not (len(graph.device_work) or len(graph.group_transfers)):
        return machine
    machine = machine.changed(gpu=machine.gpu.completed(recorded_gpu(graph)))
    transfers = RecordedTransfers.of(graph)
    far, local = transfers.uses_network, transfers.uses_links & ~transfers.uses_network
    if far.any() and not (len(graph.sends) or graph.notes.machine):
        by_gloo = 2 * transfers.time[far & ~transfers.on_stream].sum() >= transfers.time[far].sum()
        machine = _with_network(machine, transfers.take(far & (transfers.on_stream != by_gloo)))
    elif transfers.may_span_nodes.any() and not (len(graph.sends) or graph.notes.machine):
        machine = _with_network(machine, transfers.on_usual_nodes().take(transfers.may_span_nodes))
    if not transfers.uses_links.any() or machine.gpu_bandwidth.value:
        return machine
    # What went between nodes crossed the links within them too.
    least = 0 if local.any() else machine.bandwidth_bytes_per_s * machine.nics
    usual = NVLINK_STEP_NS, NS_PER_S / max(link_rate(machine), least)
    figures = _fitted(transfers.take(local), lambda *pair: _with_links(machine, *pair), *usual)
    return _with_links(machine, *figures)


def _with_links(machine: Machine, latency: float, ns_per_byte: float) -> Machine:
    rate = NS_PER_S / ns_per_byte if ns_per_byte else math.inf
    return machine.changed(
        gpu_latency=LinkFigure(latency, is_estimate=True),
        gpu_bandwidth=LinkFigure(rate, is_estimate=True),
    )


def _with_network(machine: Machine, transfers: RecordedTransfers) -> Machine:
    is_large = transfers.size > _LARGE_BYTES

    def network(latency: float, ns_per_byte: float) -> Machine:
        pieces = (Piece(ns_per_byte=ns_per_byte, is_guess=not is_large.any()),)
        return machine.changed(latency_ns=latency, pieces=pieces, node=None)

    def alone(*figures: float) -> Machine:
        return _with_links(network(*figures), NVLINK_STEP_NS, 0.0)

    nominal = machine.latency_ns, machine.pieces[-1].ns_per_byte
    usual = nominal if transfers.on_stream.any() else _USUAL_TCP
    latency, ns_per_byte = _fitted(transfers, alone, *usual)
    assumed = (
        (transfers.size <= _LARGE_BYTES, "latency", format_time(latency)),
        (is_large, "bandwidth", format_rate(NS_PER_S / ns_per_byte)),
    )
    notes = tuple(
        Caveat(
            Topic.NOMINAL_NETWORK,
            f"No transfer of known size shows the network's {name}, so {value} is assumed.",
        )
        for showing, name, value in assumed
        if not showing.any()
    )
    return network(latency, ns_per_byte).changed(notes=notes)


def _fitted(
    transfers: RecordedTransfers,
    machine: Callable[[float, float], Machine],
    latency: float,
    ns_per_byte: float,
) -> tuple[float, float]:
    """The figures by which the formulas give the typical times. Those given hold if none shows."""
    sized = transfers.take(~np.isnan(transfers.size) & (transfers.time > 0))
    small, large = (
        _typical(sized.take(rows))
        for rows in (sized.size <= _LARGE_BYTES, sized.size > _LARGE_BYTES)
    )

    def refined(latency: float, ns_per_byte: float) -> tuple[float, float]:
        if len(large):
            ns_per_byte = _solved(large, lambda each: machine(latency, each), _LEAST_NS_PER_BYTE)
        if len(small):
            # A few that something held up would outweigh all others in a sum.
            excess = small.time / small.times(machine(latency, ns_per_byte))
            place = 0 if small.holds_waiting.all() else (len(small) - 1) // 2
            usual = small.take(np.argsort(excess)[place : place + 1])
            latency = _solved(usual, lambda each: machine(each, ns_per_byte), _LEAST_LATENCY_NS)
        return latency, ns_per_byte

    return refined(*refined(*refined(latency, ns_per_byte)))


def _typical(transfers: RecordedTransfers) -> RecordedTransfers:
    """One of each kind and size: the median, or if all hold waiting, the shortest."""
    if not len(transfers):
        return transfers
    rows = transfers.take(transfers.holds_waiting == transfers.holds_waiting.all())
    like, _ = group_ids(rows.kind, rows.size.astype(np.int64), rows.ranks, rows.nodes)
    count = np.bincount(like)
    place = np.cumsum(count) - count + (0 if rows.holds_waiting.all() else (count - 1) // 2)
    return rows.take(np.lexsort((rows.time, like))[place])


def _solved(
    transfers: RecordedTransfers, machine: Callable[[float], Machine], least: float
) -> float:
    """Newton's method from below, which ends, as the time is the least of a few straight lines."""
    figure = least
    for _ in range(_MOST_STEPS):
        time, further = (transfers.times(machine(each)).sum() for each in (figure, 1.001 * figure))
        missing = transfers.time.sum() - time
        if missing <= 1e-9 * time or further <= time:
            break
        figure += missing * 0.001 * figure / (further - time)
    return float(figure)
