"""Calls that went on waiting, after all that their meaning explains, until a peer called MPI.

Libraries differ in which of their messages need an answer, and in which calls give one. So this
rule comes after the others, and asks only the timestamps.
"""

from typing import NamedTuple

import numpy as np

from simspt.engine.anchor.messages import CLEARLY_NS, raise_to
from simspt.engine.anchor.one_sided import RemoteAccesses
from simspt.engine.anchor.peers import CallPeers, is_one_sided, peers_of
from simspt.engine.anchor.progress import ProgressCalls, vote
from simspt.engine.anchor.readings import Doubt, Judge, is_notable
from simspt.graph.calls import Trait, sites_that
from simspt.graph.graph import Graph
from simspt.graph.tables import OpKind
from simspt.machine.fabric import Fabric
from simspt.machine.machine import Machine
from simspt.support.arrays import NONE, Array, among, group_ids, lookup

_BY_CHANCE = 0.05  # How often a call may end as soon after a peer's entry for no reason.
_SLOWER_THAN_MODELLED = 2  # As when both directions share a link.
_LONGER_THAN_A_SAMPLE_NS = 100_000.0


class NeededCalls(NamedTuple):
    call: Array = np.zeros(0, np.int32)
    needed: Array = np.zeros(0, np.int32)  # The peer's.

    def on(self, graph: Graph, source: Machine, machine: Machine) -> "NeededCalls":
        """The ideal network moves data by itself, and any may say how it serves one-sided calls."""
        holds = np.full(len(self.call), not machine.is_ideal)
        if holds.any() and machine.one_sided != source.one_sided:
            holds = ~is_one_sided(graph)[self.call]
        return NeededCalls(self.call[holds], self.needed[holds])


def anchor_needed_calls(
    graph: Graph, source: Machine, accesses: RemoteAccesses, ready: Array, judge: Judge
) -> NeededCalls:
    """Raises `ready` to the entries of the needed calls."""
    ops = graph.ops
    may = (ops.kind == OpKind.MPI) & ~_naps(graph)
    may &= ~among(len(ops), accesses.done[accesses.by_target])  # Replay finds who serves those.
    slow = np.flatnonzero(may & (ops.end > ready + CLEARLY_NS))
    unexplained = np.bincount(ops.site[slow] + 1, (ops.end - ready)[slow], len(graph.sites) + 1)
    if not (is_suspect := is_notable(graph, unexplained)).any():
        return NeededCalls()
    peers = peers_of(graph, may & is_suspect[ops.site + 1])
    ranks = graph.op_rank[peers.call], graph.op_rank[peers.beside]
    transfer = peers.in_all(Fabric(source, graph.ranks).costs(*ranks, peers.size).one_way)
    moving = np.maximum(peers.copying, _SLOWER_THAN_MODELLED * transfer)
    calls = ProgressCalls(graph, waiting=True)
    always = _always_needed(graph, peers, calls, ready[peers.call] + moving, judge)
    raise_to(ready, always.call, ops.start[always.needed])
    once = _needed_once(graph, peers, calls, ready[peers.call] + moving, judge)
    raise_to(ready, once.call, ops.start[once.needed])
    return NeededCalls(*map(np.append, always, once))


def _naps(graph: Graph) -> Array:
    """By operation: a loop that slept between its polls, and so noticed everything late."""
    ops, times = graph.ops, graph.cpu_times
    slept = times.op[times.in_call & (times.blocked > 0)]
    polls = lookup(sites_that(Trait.POLLS, graph.sites), ops.site[slept], False)
    return among(len(ops), slept[polls])


def _always_needed(
    graph: Graph, peers: CallPeers, calls: ProgressCalls, latest: Array, judge: Judge
) -> NeededCalls:
    """The calls that found their peer computing vote for the others from their site.

    By `latest`, each would have ended if it needed nothing more.
    """
    ops = graph.ops
    needed = calls.first_after(peers.beside, peers.since)
    exists = (needed != NONE) & (ops.job[needed] == NONE)
    stayed = exists & (ops.end[peers.call] >= ops.start[needed])
    witness = exists & (ops.start[needed] > latest + CLEARLY_NS)
    alike = ops.site[peers.call], peers.role, np.frexp(peers.size)[1]
    ranks = graph.op_rank[peers.call], graph.op_rank[peers.beside]
    own, is_known = vote(witness, stayed, *alike, *ranks)
    at_site, _ = vote(witness, stayed, *alike)
    likely = np.where(is_known, own, at_site) & stayed
    found = judge.decide(Doubt.PROGRESS, likely, likely & ~is_known)
    return NeededCalls(peers.call[found], needed[found])


def _needed_once(
    graph: Graph, peers: CallPeers, calls: ProgressCalls, latest: Array, judge: Judge
) -> NeededCalls:
    """A call that ended as soon as its peer came back from a long burst had waited for that."""
    ops = graph.ops
    is_long = ops.end[peers.call] > latest + _LONGER_THAN_A_SAMPLE_NS
    peers, latest = peers.take(is_long), latest[is_long]
    needed = calls.last_entered(peers.beside, ops.end[peers.call])
    # The peer may have come back with an earlier call of several in a row.
    needed, away = calls.first_in_row(needed, CLEARLY_NS)
    waited, left = ops.start[needed] - latest, ops.end[peers.call] - ops.start[needed]
    found = (needed != NONE) & (ops.job[needed] == NONE)
    found &= waited > _LONGER_THAN_A_SAMPLE_NS
    found &= left - peers.copying < _BY_CHANCE * np.minimum(away, waited)
    group, _ = group_ids(ops.site[peers.call], ops.site[needed])
    is_alone = np.bincount(group, found)[group] == 1
    found = judge.decide(Doubt.PROGRESS, found, found & is_alone & is_notable(graph, waited))
    return NeededCalls(peers.call[found], needed[found])
