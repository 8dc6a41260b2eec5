"""The machine that a run was recorded on, as far as its own messages show it."""

from dataclasses import replace
from functools import partial

import numpy as np

from simspt.engine.anchor.accesses import ServingCalls
from simspt.engine.anchor.connections import FirstContacts, first_contacts
from simspt.engine.anchor.gpus import with_gpus
from simspt.engine.anchor.groups import largest_by_collective
from simspt.engine.anchor.storage import with_storage
from simspt.engine.anchor.transfers import ENOUGH, SMALL_BYTES, Transfers, size_classes
from simspt.graph.calls import SYMMETRIC, Trait, sites_that
from simspt.graph.graph import Graph
from simspt.graph.tables import CollectiveKind, OpKind
from simspt.machine.fabric import collective_time
from simspt.machine.fit import fit_network, with_overheads
from simspt.machine.machine import Machine, message_costs
from simspt.machine.values import Piece
from simspt.support.arrays import NONE, Array, among, group_ids, is_one_of, lookup, starts_run
from simspt.support.errors import Caveat, Topic
from simspt.support.units import format_rate, format_size, format_time

_NOMINAL_LATENCY_NS = 1000.0
_NOMINAL_NS_PER_BYTE = 0.1
_LEAST_CONNECTION_NS = 1e6
_ALONE = 1.25  # A message had its link to itself if the link carried at most this multiple of it.


def estimate_machine(graph: Graph) -> Machine:
    """A model of uncontended one-way times; its `notes` say what the run did not show."""
    return with_gpus(with_storage(_estimate_network(graph), graph), graph)


def _estimate_network(graph: Graph) -> Machine:
    if graph.notes.machine:
        return Machine(**graph.notes.machine).changed(unstated=frozenset())
    if not graph.timed:
        return _nominal("The run has no timestamps").changed(name="nominal", unstated=frozenset())
    machine, contacts = _from_transfers(graph), first_contacts(graph)
    # Hardly any first message is this slow by chance, or by its size.
    if not ((took := contacts.took(graph)) > _LEAST_CONNECTION_NS).any():
        return machine
    slow = took[took > _LEAST_CONNECTION_NS + 4 * _longest_message(graph, machine, contacts)]
    return machine.changed(connection_ns=float(np.median(slow))) if len(slow) else machine


def _longest_message(graph: Graph, machine: Machine, contacts: FirstContacts) -> float:
    sizes = [
        rows.size[among(len(graph.ops), contacts.sent)[rows.post]]
        for rows in (graph.sends, graph.members)
    ]
    return float(message_costs(machine, np.concatenate(sizes)).one_way.max(initial=0))


def _from_transfers(graph: Graph) -> Machine:
    transfers = Transfers(graph)
    everything = np.ones(len(transfers.size), bool)
    node = recorded_nodes(graph)
    if node is None or not 0 < node.max() < len(node) - 1:
        return _network(transfers, everything, np.arange(graph.ranks)).changed(name="estimated")
    local = node[transfers.source] == node[transfers.dest]
    inside, between = (m if transfers.watched[m].any() else everything for m in (local, ~local))
    return _network(transfers, between, node).changed(
        name="estimated",
        recorded_placement=tuple(node.tolist()),
        node=_network(transfers, inside, np.arange(graph.ranks)).changed(links="duplex"),
    )


def recorded_nodes(graph: Graph) -> Array | None:
    """Each rank's node, numbered from 0 in the order of the ranks, if the run says."""
    node = graph.threads.node[starts_run(graph.threads.rank)]
    if (node == NONE).any():
        return None
    _, first, index = np.unique(node, return_index=True, return_inverse=True)
    return np.asarray(np.argsort(np.argsort(first))[index])


def _network(transfers: Transfers, chosen: Array, link: Array) -> Machine:
    """From the chosen messages, where each rank sends and receives over its `link`."""
    watched = transfers.watched[chosen]
    size, time = transfers.size[chosen][watched], transfers.duration[chosen][watched]
    leaving, entering, all_links = (
        transfers.load(chosen, links)[watched]
        for links in (link[transfers.source], link[transfers.dest], 0 * transfers.dest)
    )
    own_links = np.maximum(leaving, entering)
    shared = _looks_shared(size, time, own_links, all_links)
    size, time = _typical_times(size, time, all_links if shared else own_links)
    if chosen.all():
        size, time = _with_stand_ins(transfers.graph, size, time)
    machine = _through(size, time) if len(size) else _unwatched(transfers, chosen)
    machine = machine.changed(links="shared" if shared else "duplex")
    # Half stays latency, so that multiplying it means something.
    machine = with_overheads(machine, *transfers.overheads(chosen), most=0.5)
    return machine.changed(eager_limit=transfers.eager_limit, unstated=frozenset())


def _collective_steps(graph: Graph) -> tuple[Array, Array]:
    """The mean size and time of a step in each blocking collective, from the last entry on."""
    members, ops = graph.members, graph.ops
    if not len(members):
        return np.zeros(0), np.zeros(0)
    blocking = (members.post == members.done) & (ops.kind[members.post] == OpKind.MPI)
    blocking &= ~members.only_waits
    # Those that also work on a file or a window, or make a communicator, are no measure of it.
    does_more = lookup(sites_that(Trait.MAY_NOT_WAIT, graph.sites), ops.site[members.post], False)
    blocking &= ~(does_more & (members.kind == CollectiveKind.BARRIER))
    first = np.flatnonzero(starts_run(members.collective))
    largest = partial(largest_by_collective, members.collective, first)
    time = largest(ops.end[members.done]) - largest(ops.start[members.post]) - graph.notes.probe_ns
    kind, ranks = members.kind[first], np.diff(first, append=len(members))
    size = largest(members.size)
    alike, example = group_ids(kind, ranks, size)
    steps, moved = (
        collective_time(Machine().changed(**unit), kind[example], ranks[example], size[example])[
            alike
        ]
        for unit in ({"latency_ns": 1.0}, {"pieces": (Piece(ns_per_byte=1.0),)})
    )
    # In the others, the last rank to enter may find that most steps are behind it.
    symmetric = is_one_of(kind, SYMMETRIC)
    usable = ~largest(~blocking) & (steps > 0) & (time > 0)
    usable &= symmetric if (usable & symmetric).any() else True
    return moved[usable] / steps[usable], time[usable] / steps[usable]


def _access_steps(graph: Graph) -> tuple[Array, Array]:
    """The size and one-way time of each one-sided transfer that was awaited at once, and alone."""
    ops, rows = graph.ops, graph.accesses
    alone = np.bincount(rows.done + 1)[rows.done + 1] == 1
    remote = (rows.target != NONE) & (rows.target != graph.op_rank[rows.post])
    rows = rows.take(alone & remote & (rows.done == rows.post + 1))
    if not len(rows):
        return np.zeros(0), np.zeros(0)
    began, ended = ops.start[rows.post], ops.end[rows.done] - 2 * graph.notes.probe_ns
    serving = ServingCalls(graph)
    served = serving.served(rows.target, began)
    time = ended - np.where(served < ended, served, began)
    # A target that left MPI meanwhile may have been needed again.
    left = lookup(ops.end, serving.first_after(rows.target, began), np.inf)
    usable = (ops.work[rows.done] < time / 2) & (left > ended - time / 2)
    # A few may be just those that something held up.
    usable &= usable.sum() >= max(ENOUGH, len(usable) / 4)
    return rows.size[usable], np.where(rows.size > SMALL_BYTES, time, time / 2)[usable]


def _with_stand_ins(graph: Graph, size: Array, time: Array) -> tuple[Array, Array]:
    """Collectives and one-sided calls stand in for messages of sizes far from those sent."""
    step_size, step_time = map(np.append, _collective_steps(graph), _access_steps(graph))
    new = np.ones(len(step_size), bool)
    if len(size):
        new = (step_size <= SMALL_BYTES) & (size[0] > 4 * SMALL_BYTES)
        new |= (step_size > 16 * SMALL_BYTES) & (size[-1] <= 4 * SMALL_BYTES)
    # On one node, a first barrier or two take far longer than any message would.
    is_small = step_size <= SMALL_BYTES
    if (node := recorded_nodes(graph)) is not None and not node.any() and is_small.sum() < ENOUGH:
        new &= ~is_small
    if new.sum() >= (ENOUGH if len(size) else 1):
        more_size, more_time = _typical_times(step_size[new], step_time[new], step_size[new])
        size, time = np.append(size, more_size), np.append(time, more_time)
    order = np.argsort(size)
    return size[order], time[order]


def _unwatched(transfers: Transfers, chosen: Array) -> Machine:
    machine = _nominal("No message of the run was awaited from start to end")
    # No message can have taken longer than from its send to its receipt.
    bound = transfers.duration[chosen] / message_costs(machine, transfers.size[chosen]).one_way
    scale = float(bound[bound > 0].min(initial=1.0))
    pieces = (Piece(ns_per_byte=_NOMINAL_NS_PER_BYTE * scale),)
    return machine.changed(latency_ns=machine.latency_ns * scale, pieces=pieces)


def _nominal(reason: str) -> Machine:
    note = Caveat(
        Topic.NOMINAL_NETWORK,
        f"{reason}, so a nominal network is assumed ({format_time(_NOMINAL_LATENCY_NS)}, "
        f"{format_rate(1e9 / _NOMINAL_NS_PER_BYTE)}).",
    )
    pieces = (Piece(ns_per_byte=_NOMINAL_NS_PER_BYTE),)
    return Machine().changed(latency_ns=_NOMINAL_LATENCY_NS, pieces=pieces, notes=(note,))


def _looks_shared(size: Array, time: Array, own_links: Array, all_links: Array) -> bool:
    """Whether large messages move at one steady total rate, alone or among others."""
    crowding, per_byte = all_links / np.maximum(own_links, 1), time / np.maximum(all_links, 1)
    votes = []
    for rows in size_classes(size):
        alone, crowded = rows[crowding[rows] <= _ALONE], rows[crowding[rows] >= 1.7]
        if size[rows[0]] > 16 * SMALL_BYTES and min(len(alone), len(crowded)) >= ENOUGH:
            # A slow message overlaps more others on any network, but not in strict proportion.
            steady = np.abs(np.log(per_byte[crowded] / np.median(per_byte[alone]))) < 0.15
            votes.append(time[rows].sum() * (1 if steady.mean() >= 0.75 else -1))
    return bool(sum(votes) > 0)


def _typical_times(size: Array, time: Array, load: Array) -> tuple[Array, Array]:
    """Median sizes and times by octave. A crowded link counts as one message of all its bytes."""
    alone = load <= _ALONE * size + SMALL_BYTES
    keep = np.ones(len(size), bool)
    for rows in size_classes(size):
        if alone[rows].sum() >= min(ENOUGH, len(rows)):
            keep[rows] = alone[rows]
    size, time = np.where(alone, size, load)[keep], time[keep]
    classes = size_classes(size)
    # A size that is rare is often a first contact, which sets up the connection as well.
    common = [rows for rows in classes if len(rows) >= ENOUGH]
    if common:
        largest = size[common[-1]].max()
        classes = common + [rows for rows in classes if size[rows[0]] > 4 * max(largest, 4096)]
    sizes, times = (np.array([np.median(v[rows]) for rows in classes]) for v in (size, time))
    return sizes, times


def _through(size: Array, time: Array) -> Machine:
    """The network that has these one-way times, with nominal values where they are too alike."""
    # Whatever made a message slower than a larger one, it was not the network.
    time = np.minimum.accumulate(time[::-1])[::-1]
    if size[-1] >= max(2 * size[0], SMALL_BYTES) and time[-1] > 1.05 * time[0]:
        machine = fit_network(size, time, most_pieces=min(max(len(size) // 3, 1), 3))
        exact = tuple(replace(p, startup_error_ns=0.0, rate_error=0.0) for p in machine.pieces)
        machine = machine.changed(latency_error_ns=0.0, pieces=exact)
        if machine.latency_ns > 0.01 * min(time[0], 10 * _NOMINAL_LATENCY_NS):
            return machine
    typical_size, typical_time = float(size[-1]), float(time[-1])
    if typical_size <= 4 * SMALL_BYTES or (len(size) > 1 and time[-1] <= 1.05 * time[0]):
        slope = min(_NOMINAL_NS_PER_BYTE, typical_time / 2 / max(typical_size, 1))
        latency = typical_time - slope * typical_size
        note = (
            f"The run's messages (up to {format_size(typical_size)}) do not show the bandwidth, "
            f"so {format_rate(1e9 / slope)} is assumed."
        )
    else:
        latency = min(_NOMINAL_LATENCY_NS, typical_time / 2)
        slope = (typical_time - latency) / typical_size
        note = (
            f"The run's messages (from {format_size(size[0])}) do not show the latency, "
            f"so {format_time(latency)} is assumed."
        )
    return Machine().changed(
        latency_ns=latency, pieces=(Piece(ns_per_byte=slope),), notes=(Caveat(Topic.MACHINE, note),)
    )
