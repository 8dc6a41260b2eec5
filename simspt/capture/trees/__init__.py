"""From the records of a tree of processes to one rank, whose threads wait for each other."""

from dataclasses import replace

import numpy as np

from simspt.capture.naming import Namer
from simspt.capture.trace import Trace
from simspt.capture.trees import channels
from simspt.capture.trees.dispatch import dispatched_crews
from simspt.capture.trees.events import Deed, TreeEvents, as_pairs, joined
from simspt.capture.trees.lives import Lives
from simspt.capture.trees.naps import nap_links
from simspt.capture.trees.script_loops import ScriptLoops
from simspt.capture.trees.slots import SlotFinder
from simspt.capture.trees.unfollowed import stand_in_for_unfollowed
from simspt.capture.trees.wiring import ProcessCrew, Wiring
from simspt.capture.trees.workers import worker_crews
from simspt.graph.calls import INCIDENTAL_WAIT
from simspt.graph.draft import noting, renumber
from simspt.graph.graph import Graph
from simspt.graph.pools import Takes, with_pools
from simspt.graph.tables import Holds, PoolKind, Pools
from simspt.support.arrays import NONE, Array, among, group_ids, lookup, position_in_group
from simspt.support.text import legible


class ProcessTree:
    """Read while the records are at hand, and marked once the pools of threads have been."""

    def __init__(self, graph: Graph, trace: Trace, namer: Namer) -> None:
        """`graph` has the operations of `trace`."""
        self._graph, self._events, self._namer = graph, TreeEvents(trace), namer

    def marked_in(self, graph: Graph) -> Graph:
        events, processes = self._events, self._events.trace.processes
        if processes[0].rank is not None:
            return graph
        if len(processes) == 1 and not len(events.deeds(Deed.CHANNEL, Deed.SPAWN).op):
            return graph
        lives, locks = Lives(events), channels.SharedSemaphores(events)
        streams = channels.streams_of(events)
        wiring = self._wired(lives, streams, locks)
        abandoned = self._abandoned(lives)
        warnings = stand_in_for_unfollowed(events, lives, wiring, self._namer.sites)
        self._mark_incidental_waits(lives, wiring)
        loops = ScriptLoops(events, lives, wiring, self._namer.sites)
        abandoned += np.flatnonzero(np.isin(events.trace.thread_rank, loops.programs)).tolist()

        index = _same_operations(self._graph, graph)
        claimed = lookup(graph.ops.job != NONE, index, True)
        is_kept, crews = locks.is_whole & (index[locks.release] != NONE), []
        for crew in worker_crews(events, lives, streams, locks):
            if crew.works_together and not claimed[crew.ops].any():
                claimed[crew.ops] = True
                is_kept &= ~crew.loosen(wiring, streams)
                crews.append(ProcessCrew(crew.takes.tolist(), wiring.site[crew.takes[0]], False))
        slots = SlotFinder(events, lives, wiring)
        crews += dispatched_crews(events, lives, streams, slots, claimed)
        crews += slots.crews(claimed | loops.covering(len(claimed)))
        wiring.drop(wiring.into(locks.acquire[is_kept]))
        holds = renumber(self._holds(locks, is_kept, graph.holds.lock.max(initial=NONE) + 1), index)

        number = {life: number for number, life in enumerate(lives.all)}
        process = np.array([number[life] for life in lives.of_program])[events.trace.thread_rank]
        graph = replace(
            _abandoning(graph, abandoned),
            threads=replace(graph.threads, process=process),
            sites=self._namer.sites.freeze(),
            holds=Holds.concatenate([graph.holds, holds]),
        )
        graph, index = wiring.finish(graph, index)
        graph = _with_crews(loops.collapsed_in(graph, index), index, crews)
        return noting(graph, warnings=legible(warnings))

    def _wired(
        self, lives: Lives, streams: list[channels.Stream], locks: channels.SharedSemaphores
    ) -> Wiring:
        events = self._events
        needs = joined(channels.channel_links(events, streams), as_pairs([*lives.endings()]))
        stated = as_pairs([*lives.starts, *nap_links(events, streams)])
        woken = channels.poll_links(events, needs, streams), channels.signal_links(events)
        return Wiring(self._graph, joined(needs, stated, locks.links, *woken))

    def _abandoned(self, lives: Lives) -> list[int]:
        """The threads of processes that were killed, or that nobody waited for."""
        trace, root = self._events.trace, lives.all[0]
        is_script = trace.processes[0].wrapper  # Whose jobs are what it is run for.
        programs = [
            program
            for life in lives.all[1:]
            if not (life.exited or life.unfollowed)
            or (life.reap == NONE and not (is_script and life.parent is root))
            for program in life.programs
        ]
        return np.flatnonzero(np.isin(trace.thread_rank, programs)).tolist()

    def _mark_incidental_waits(self, lives: Lives, wiring: Wiring) -> None:
        """A shell also collects its background jobs while it waits for a command."""
        events = self._events
        for parent in lives.all:
            reaped = [child for child in parent.children if NONE < child.spawn < child.reap]
            commands = sorted((c.spawn, c.reap) for c in reaped if not c.in_background)
            since, until = as_pairs(commands)
            for child in reaped:
                shell = events.trace.processes[events.rank[child.reap]]
                around = lookup(until, np.searchsorted(since, [child.reap]) - 1)
                if shell.wrapper and child.in_background and around > child.reap:
                    wiring.site[child.reap] = self._namer.sites.call(INCIDENTAL_WAIT, shell.program)

    def _holds(self, locks: channels.SharedSemaphores, is_kept: Array, first_lock: int) -> Holds:
        events, acquire = self._events, locks.acquire[is_kept]
        rank, caller = events.rank[acquire], events.calls.caller[acquire]
        site = self._namer.callers("lock", rank, caller, ["semaphore"], 0 * acquire)
        lock = first_lock + group_ids(locks.lock[is_kept])[0]
        room = locks.room[is_kept] * (locks.room[is_kept] > 1)
        return Holds(lock, acquire, locks.release[is_kept], site, shared=room > 0, room=room)


def _same_operations(old: Graph, new: Graph) -> Array:
    """Where the operations of `old` are once others were put before some, or the last were cut."""
    before, after = (g.ops.thread + 1j * (g.ops.start + g.ops.end) for g in (old, new))
    if len(before) == len(after) and np.array_equal(before.real, after.real):
        return np.arange(len(before))
    ties = position_in_group(group_ids(before.real, before.imag)[0][::-1])[::-1]
    index = np.searchsorted(after, before, "right") - 1 - ties
    return np.where(lookup(after, index) == before, index, NONE)


def _abandoning(graph: Graph, threads: list[int]) -> Graph:
    notes = graph.notes
    threads = sorted({*threads, *notes.provenance.get("abandoned_threads", ())})
    if not threads:
        return graph
    counts = ~among(len(graph.threads), np.array(threads))[graph.ops.thread]
    span = float(graph.ops.end[counts].max() - graph.work_start.min())
    provenance = {**notes.provenance, "abandoned_threads": threads}
    return replace(graph, notes=replace(notes, provenance=provenance, span_ns=span))


def _with_crews(graph: Graph, index: Array, crews: list[ProcessCrew]) -> Graph:
    if not crews:
        return graph
    takes, site, in_doubt = zip(*crews, strict=True)
    pools = Pools(np.array(PoolKind.QUEUE), np.array(site), np.array(in_doubt))
    pool = np.repeat(np.arange(len(crews)), [*map(len, takes)])
    return with_pools(graph, pools, Takes(pool, index[np.concatenate(takes)]))
