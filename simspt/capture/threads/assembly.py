"""The parts of a graph that come from threads and markers."""

from dataclasses import dataclass, replace

import numpy as np

from simspt.capture.naming import Namer
from simspt.capture.threads import links
from simspt.capture.threads.caveats import thread_caveats
from simspt.capture.threads.conditions import condition_links
from simspt.capture.threads.events import Act, Detail, Events
from simspt.capture.threads.locks import Held, read_holds
from simspt.capture.threads.regions import read_regions
from simspt.capture.trace import Trace
from simspt.graph.tables import Contexts, EdgeKind, Edges, Holds, Members, Ops
from simspt.support.arrays import Array, group_ids, starts_run


@dataclass(frozen=True)
class Threading:
    ops: Ops  # Now with their regions.
    members: Members  # Now with the barriers of threads.
    contexts: Contexts
    edges: Edges
    holds: Holds
    stranded: Array  # Operations that left a barrier with threads missing.
    provenance: dict[str, list[int]]
    warnings: list[str]
    repairs: list[str]


def read_threading(trace: Trace, namer: Namer, ops: Ops, members: Members) -> Threading:
    events = Events(trace)
    regions, held = read_regions(events, namer), read_holds(events, namer)
    site = ops.site.copy()
    site[regions.entries] = regions.entered
    edges = _edges(events, held)
    barriers, stranded = links.barriers(events)
    number = barriers.collective + members.collective.max(initial=-1) + 1
    return Threading(
        replace(ops, site=site, context=regions.context),
        Members.concatenate([members, replace(barriers, collective=number)]),
        regions.contexts,
        edges,
        held.holds,
        stranded,
        {"abandoned_threads": abandoned} if (abandoned := _abandoned(events)) else {},
        thread_caveats(events, namer, held.holds, edges),
        regions.repairs,
    )


def _edges(events: Events, held: Held) -> Edges:
    found = (
        links.keyed_links(events),
        links.joins(events),
        links.semaphores(events),
        condition_links(events, held),
    )
    source, target = map(np.concatenate, zip(*found, strict=True))
    calls = events.calls
    # An edge that went back in time could close a cycle.
    useful = (calls.thread[source] != calls.thread[target]) & (
        calls.start[source] <= calls.end[target]
    )
    source, target = source[useful], target[useful]
    once = group_ids(target, source)[1]
    return Edges(source[once], target[once], np.array(EdgeKind.WAKES))


def _abandoned(events: Events) -> list[int]:
    """Threads that were still running when their process exited, and so did not hold it up."""
    calls, trace = events.calls, events.trace
    ended = calls.thread[events.doing(Act.END)]
    exited = np.array([process.exited for process in trace.processes])[trace.thread_rank]
    running = exited & ~starts_run(trace.thread_rank)
    running[ended] = False
    last_op = np.flatnonzero(np.roll(starts_run(calls.thread), -1))
    running &= ~np.isin(last_op, events.details(Detail.POST).op)  # OpenMP's idle workers.
    return np.flatnonzero(running).tolist()
