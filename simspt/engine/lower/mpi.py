"""The lowering of a run in program order, anchored to its timestamps where it has them.

Each operation is two tasks: its work, and then its call. The call starts once everything that it
awaits has arrived, and costs what the recording leaves after that.
"""

from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property

import numpy as np

from simspt.engine.anchor.calls import anchor_calls
from simspt.engine.anchor.collectives import untimed_collectives
from simspt.engine.anchor.connections import first_contacts
from simspt.engine.anchor.exchanges import keeps_links
from simspt.engine.anchor.groups import CollectiveGroups
from simspt.engine.anchor.messages import matched_messages
from simspt.engine.anchor.naps import find_naps
from simspt.engine.anchor.needed_calls import NeededCalls
from simspt.engine.anchor.one_sided import remote_accesses
from simspt.engine.anchor.processor import Interrupts
from simspt.engine.anchor.readings import Judge
from simspt.engine.anchor.storage import untimed_transfers
from simspt.engine.anchor.wakeups import with_settled_latency
from simspt.engine.lower.accesses import lay_accesses, pins_jobs
from simspt.engine.lower.builder import DagBuilder, LoweredRun, Variant
from simspt.engine.lower.calls import call_classes, lay_processor_time
from simspt.engine.lower.collectives import lay_collectives
from simspt.engine.lower.cores import SharedCores
from simspt.engine.lower.links import Links, MpiLayout, lay_connections
from simspt.engine.lower.messages import lay_interrupts, lay_messages
from simspt.engine.lower.naps import lay_naps
from simspt.engine.lower.pools import lay_pools, leaves_thread, past_masters, within_jobs
from simspt.engine.lower.prefetching import lay_prefetching
from simspt.engine.lower.remedies import ChangedCalls, moves_unaided
from simspt.engine.lower.seams import lay_seams
from simspt.engine.lower.storage import FileSystem
from simspt.engine.lower.teams import ResizedTeams
from simspt.engine.lower.threads import lay_threads
from simspt.engine.lower.weights import with_turns
from simspt.graph.graph import Graph
from simspt.machine.fabric import Fabric
from simspt.machine.machine import Machine
from simspt.machine.targets import without_processors
from simspt.support.arrays import NONE, Column

# Beyond this share of the run, queueing for links is replayed even on the recorded network.
_NOTABLE_QUEUEING = 0.02


class MpiLowering:
    def __init__(self, graph: Graph, source: Machine, judge: Judge, is_part: bool = False) -> None:
        self._is_part = is_part
        self._graph, self._source, self._judge = graph, source, judge
        self._cores = SharedCores(graph, source, judge)
        self._own: Column = 0.0
        self._busy: Column = 0.0
        self._waking = self._sleepers = self._naps = None
        self._teams = ResizedTeams(graph, source, judge)
        self._has_waited = np.broadcast_to(True, len(graph.ops))
        self._interrupts, self._needed_calls = Interrupts(), NeededCalls()
        if graph.timed:
            found = anchor_calls(graph, source, judge)
            self._waking, self._messages = found.waking, found.messages
            self._collectives, self._accesses = found.collectives, found.accesses
            self._contacts, self._interrupts = found.contacts, found.interrupts
            self._needed_calls = found.needed_calls
            self._busy, self._own, self._has_waited = found.busy, found.own, found.has_waited
            self._sleepers = found.sleepers and with_settled_latency(found.sleepers, judge)
            self._naps = find_naps(graph, found.own, judge)
            on_files, span = found.on_files, graph.ops.end.max() - graph.began
            queues = self._messages.queueing > _NOTABLE_QUEUEING * span * graph.ranks
            queues &= source.topology.kind == "switch"
        else:
            queues = True
            self._own = graph.ops.in_call.astype(float) if graph.has_call_times else 0.0
            self._waking = np.nan_to_num(graph.edges.lag)
            self._messages = matched_messages(graph, source)
            self._accesses, self._contacts = remote_accesses(graph, source), first_contacts(graph)
            self._collectives = untimed_collectives(graph, source, judge)
            on_files = untimed_transfers(graph, judge)
        self._files = FileSystem(graph, source, on_files, judge)
        self._kept_network = None if queues else without_processors(source)

    @property
    def own_time(self) -> Column:
        """What each call takes once all that it awaits has arrived."""
        return self._own

    def shape(self, variant: Variant) -> Hashable:
        machine = variant.machine
        calls = None
        if fixes := variant.remedies:
            calls = fixes, keeps_links(self._source, machine), moves_unaided(fixes, self._judge)
        processors = self._teams.shape(machine), self._cores.shape(machine)
        return self._network_shape(machine), processors, calls, self._files.shape(machine)

    def _network_shape(self, machine: Machine) -> Hashable:
        if without_processors(machine) == self._kept_network:
            return None
        if machine.topology.kind != "switch":  # The sizes of flows depend on all of it.
            return without_processors(machine)
        protocols = [
            (min(each.eager_limit, self._largest), len(self._graph.accesses) and each.one_sided)
            for each in (machine, machine.node or machine)
        ]
        return (
            machine.structure,
            machine.chosen_algorithms,
            *protocols,
            machine.copies,
            machine.is_ideal,
        )

    @cached_property
    def _largest(self) -> float:
        """No message is as large, even in a collective, so all higher eager limits are alike."""
        graph = self._graph
        blocks = max(each.size.max(initial=0) for each in (graph.members, graph.member_sizes))
        single = max(each.size.max(initial=0) for each in (graph.sends, graph.accesses))
        return max(float(blocks) * graph.ranks**2, float(single)) + 1

    def lower(self, variant: Variant) -> LoweredRun:
        graph, builder = self._graph, DagBuilder(self._graph.ranks)
        machine, free_order = variant.machine, variant.free_order
        fabrics = Fabric(self._source, graph.ranks), Fabric(machine, graph.ranks)
        collectives = self._collectives
        if not all(fabric.is_flat for fabric in fabrics):
            collectives = replace(collectives, groups=CollectiveGroups(graph, by_ranks=True))
        sleepers = self._sleepers if free_order else None
        own = self._files.left_in_calls(sleepers.own if sleepers else self._own, machine)
        if naps := self._naps if free_order else None:
            own = own - np.bincount(naps.op, naps.lag, len(graph.ops))
        cost_class = call_classes(
            builder, graph, fabrics, self._messages, collectives, self._accesses, own
        )
        interrupts, computing = self._interrupts, graph.ops.work
        if len(interrupts.op):
            computing = computing - np.bincount(interrupts.op, interrupts.time, len(computing))
        if graph.is_file_work.any():
            computing = computing * ~graph.is_file_work
        work = builder.tasks(len(graph.ops), self._teams.scaled(computing, machine))
        changed = None
        prefetched = [fix for fix in variant.remedies if fix.kind.moves_work]
        if fixes := [fix for fix in variant.remedies if fix not in prefetched]:
            changed = ChangedCalls(graph, fixes, unaided=moves_unaided(fixes, self._judge))
        left, own_class, has_waited = own, cost_class, self._has_waited
        if changed:
            left, own_class = changed.left_in_calls(own, cost_class)
            has_waited = has_waited & ~changed.is_gone
        call = builder.tasks(len(graph.ops), left, own_class)
        builder.after_end(work, call)
        deals = free_order and len(graph.jobs)
        deals = deals and not pins_jobs(graph, self._accesses, fabrics)
        follows = ~(leaves_thread(graph) if deals else graph.opens_thread)
        builder.after_end(np.where(follows, call - 1, NONE), work)
        links = None if self._network_shape(machine) is None else Links(builder, *fabrics)
        layout = MpiLayout(
            graph=graph,
            source=self._source,
            machine=machine,
            free_order=free_order,
            builder=builder,
            work=work,
            call=call,
            links=links,
            keeps_queueing=self._kept_network is not None,
            is_part=self._is_part,
        )
        lay_threads(layout, self._waking, sleepers)
        messages = within_jobs(graph, self._messages) if deals else self._messages
        files = self._files.lay(layout)
        calls, nap_tasks = lay_naps(files.waiting, naps) if naps else (files.waiting, None)
        meetings = calls
        if changed:
            calls = changed.lay(calls, messages, own, cost_class)
            meetings = changed.for_collectives(calls, collectives)
            messages = changed.progress(layout, messages)
        lay_processor_time(calls, self._messages, self._busy)
        lay_collectives(meetings, collectives)
        calls, messages = past_masters(calls, messages) if deals else (calls, messages)
        lay_messages(calls, messages)
        lay_accesses(calls, self._accesses, layout.measured_on)
        lay_interrupts(layout, self._messages, interrupts)
        lay_connections(calls, self._contacts)
        held, needed = self._needed_calls.on(graph, self._source, machine)
        builder.after_end(
            np.where(calls.work[needed] == NONE, NONE, work[needed]), calls.call[held]
        )
        if links:
            links.finish()
        crew = lay_pools(layout) if deals else None
        left = self._files.with_transfers(left)
        slices = self._cores.lay(files.running, crew, left, own_class, has_waited)
        prefetching = lay_prefetching(layout, prefetched)
        seams = lay_seams(layout) if self._is_part else 0
        lowered = builder.lowered(work=work, entry=work, call=call, crew=crew)
        lowered = replace(
            lowered,
            time_slices=slices,
            file_work=files.file_work,
            prefetching=prefetching,
            naps=nap_tasks,
        )
        return with_turns(lowered, graph, seams)
