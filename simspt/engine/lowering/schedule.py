"""The lowering of a GOAL schedule, in which only dependencies order the operations."""

from collections.abc import Hashable

import numpy as np

from simspt.arrays import Array, group_ids, lookup, position_in_group
from simspt.engine.draft import Draft
from simspt.engine.lowering.loggops import Place, lay_traffic
from simspt.engine.lowering.lowered import Lowered, Setting
from simspt.engine.network import Role
from simspt.graph.graph import Graph
from simspt.graph.tables import NONE, EdgeKind, OpKind


class ScheduleLowering:
    def __init__(self, graph: Graph, cpu_per_byte: float) -> None:
        self._graph, self.cpu_per_byte = graph, cpu_per_byte

    def shape(self, setting: Setting) -> Hashable:
        return setting.machine.eager_limit, self._delayed_calls(setting)

    def lower(self, setting: Setting) -> Lowered:
        graph, draft = self._graph, Draft(self._graph.ranks)
        ops, sends, receives, edges = graph.ops, graph.sends, graph.receives, graph.edges
        units = _Units(graph, draft)
        traffic = lay_traffic(
            draft,
            setting.machine,
            self.cpu_per_byte,
            (sends, units.of(sends.post), units.absorbing()),
            (receives, units.of(receives.post)),
        )
        works = (ops.kind == OpKind.COMPUTE) | np.isin(ops.site, self._delayed_calls(setting))
        works = np.flatnonzero(works)
        work, entry, call = np.full((3, len(ops)), NONE, np.int32)
        work[works] = calcs = draft.tasks(len(works), ops.work[works])
        place = units.of(works)
        draft.claim(calcs, Role.USE, place.cpu)
        draft.finishing(calcs, place.rank)
        entry[sends.post], entry[receives.post] = traffic.send, traffic.take
        call[sends.post], call[receives.post] = traffic.sent, traffic.received
        draft.after_end(calcs, entry[works])

        on_start = edges.kind == EdgeKind.AFTER_START
        target = np.where(work != NONE, work, entry)[edges.target]
        draft.after_start(
            np.where(entry != NONE, entry, work)[edges.source[on_start]], target[on_start]
        )
        draft.after_end(
            np.where(call != NONE, call, work)[edges.source[~on_start]], target[~on_start]
        )
        offered, taking = (np.arange(len(rows), dtype=np.int32) for rows in (sends, receives))
        absorb = traffic.absorb
        del traffic, target, place, works, on_start  # The network is about to need their room.
        return Lowered(draft.network(), draft.tariffs, work, entry, call, absorb, offered, taking)

    def _delayed_calls(self, setting: Setting) -> tuple[int, ...]:
        """A send or a receive gets a calc before it only when there is a delay to spend."""
        sites = self._graph.sites
        return tuple(sorted(site for site in setting.delayed_sites if sites[site].kind == "call"))


class _Units:
    """The CPUs and NICs that a schedule names, as resources."""

    def __init__(self, graph: Graph, draft: Draft) -> None:
        self._graph, origins = graph, graph.origins
        self._several = bool(origins.cpu.any() or origins.nic.any())
        if self._several:
            self._cpu = group_ids(graph.op_rank, origins.cpu)[0].astype(np.int32)
            self._nic = group_ids(graph.op_rank, origins.nic)[0].astype(np.int32)
            cpus, nics = (max(int(unit.max()) + 1, graph.ranks) for unit in (self._cpu, self._nic))
        else:
            self._cpu = self._nic = graph.op_rank
            cpus = nics = graph.ranks
        self._first_cpu, self._first_nic = draft.resources(cpus), draft.resources(2 * nics)

    def of(self, op: Array) -> Place:
        return self._place(self._graph.op_rank[op], self._cpu[op], self._nic[op])

    def absorbing(self) -> Place:
        """A message is absorbed where the receive that is written for it runs."""
        dest = self._graph.sends.dest
        if not self._several:
            return self._place(dest, dest, dest)
        op = lookup(self._graph.receives.post, _written_receives(self._graph), 0)
        return self._place(dest, self._cpu[op], self._nic[op])

    def _place(self, rank: Array, cpu: Array, nic: Array) -> Place:
        return Place(rank, self._first_cpu + cpu, self._first_nic + 2 * nic)


def _written_receives(graph: Graph) -> Array:
    """For each send the receive that fits best; equal ones are paired in the order of lines."""
    sends, receives = graph.sends, graph.receives
    found = np.full(len(sends), NONE)
    for any_source, any_tag in ((False, False), (False, True), (True, False), (True, True)):
        asking = np.flatnonzero((receives.any_source == any_source) & (receives.any_tag == any_tag))
        left = np.flatnonzero(found == NONE)
        fields = [(graph.op_rank[receives.post], sends.dest)]
        fields += [] if any_source else [(receives.source, graph.op_rank[sends.post])]
        fields += [] if any_tag else [(receives.tag, sends.tag)]
        channel, _ = group_ids(*(np.concatenate([r[asking], s[left]]) for r, s in fields))
        turn = np.concatenate([position_in_group(c) for c in np.split(channel, [len(asking)])])
        pair, first = group_ids(channel, turn)
        partner = first[pair[len(asking) :]]
        found[left[partner < len(asking)]] = asking[partner[partner < len(asking)]]
    return found
