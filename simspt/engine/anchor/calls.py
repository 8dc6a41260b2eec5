"""All that the calls of a timed run waited for, and what is left of each call after that.

It goes in steps, so that another reading repeats only those from its own doubt on.
"""

from dataclasses import dataclass

import numpy as np

from simspt.engine.anchor.accesses import anchor_accesses
from simspt.engine.anchor.collectives import MatchedCollectives, anchor_collectives
from simspt.engine.anchor.connections import FirstContacts, anchor_connections
from simspt.engine.anchor.message_waits import anchor_messages
from simspt.engine.anchor.messages import MatchedMessages
from simspt.engine.anchor.needed_calls import NeededCalls, anchor_needed_calls
from simspt.engine.anchor.one_sided import RemoteAccesses
from simspt.engine.anchor.processor import Interrupts, anchor_processor_time, find_interrupts
from simspt.engine.anchor.readings import Judge
from simspt.engine.anchor.storage import FileTransfers, anchor_storage
from simspt.engine.anchor.threads import anchor_threads
from simspt.engine.anchor.wakeups import Sleepers, find_sleepers
from simspt.graph.graph import Graph
from simspt.machine.machine import Machine
from simspt.support.arrays import Array, Column, flat


@dataclass(frozen=True, eq=False)
class _Pairwise:
    """What one thread awaited of another."""

    waking: Array
    messages: MatchedMessages
    ready: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class AnchoredCalls:
    waking: Array  # By edge.
    messages: MatchedMessages
    collectives: MatchedCollectives
    accesses: RemoteAccesses
    contacts: FirstContacts
    interrupts: Interrupts
    on_files: FileTransfers
    needed_calls: NeededCalls
    sleepers: Sleepers | None
    # By operation.
    busy: Column  # While it waited.
    own: Array
    has_waited: Array


def anchor_calls(graph: Graph, source: Machine, judge: Judge) -> AnchoredCalls:
    return judge.once(_anchor_the_rest, graph, source, judge.once(_anchor_pairs, graph, source))


def _anchor_pairs(graph: Graph, source: Machine, judge: Judge) -> _Pairwise:
    ready = graph.ops.start.copy()
    waking = anchor_threads(graph, ready)
    return _Pairwise(waking, anchor_messages(graph, source, ready, judge), flat(ready))


def _anchor_the_rest(
    graph: Graph, source: Machine, pairs: _Pairwise, judge: Judge
) -> AnchoredCalls:
    ready = pairs.ready.copy()
    collectives = anchor_collectives(graph, source, ready, judge)
    accesses = anchor_accesses(graph, source, ready, judge)
    contacts = anchor_connections(graph, source, ready)
    interrupts = find_interrupts(graph, source, pairs.messages, judge)
    on_files = anchor_storage(graph, source, ready, judge)
    busy = anchor_processor_time(graph, source, pairs.messages, ready)
    needed_calls = anchor_needed_calls(graph, source, accesses, ready, judge)
    own = flat(np.maximum(graph.ops.end - ready - graph.notes.probe_ns, 0))
    return AnchoredCalls(
        waking=pairs.waking,
        messages=pairs.messages,
        collectives=collectives,
        accesses=accesses,
        contacts=contacts,
        interrupts=interrupts,
        on_files=on_files,
        needed_calls=needed_calls,
        sleepers=find_sleepers(graph, own, pairs.waking),
        busy=busy,
        own=own,
        has_waited=ready > graph.ops.start,
    )
