"""Time that a thread spent runnable but off a core, which is waiting wherever it fell.

A sample that strikes a call holds it up in the same way.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simspt.engine.anchor.messages import CLEARLY_NS, raise_to
from simspt.engine.anchor.peers import is_one_sided, peers_of
from simspt.engine.anchor.progress import ProgressCalls
from simspt.graph.calls import ALL_TO_ALL, FROM_ROOT, TO_ROOT
from simspt.graph.draft import any_in
from simspt.graph.gil import gil_holds
from simspt.graph.grants import recorded_grants
from simspt.graph.graph import Graph
from simspt.graph.profile_tables import CpuTimes
from simspt.graph.tables import CollectiveKind, EdgeKind, Members, SendMode, ThreadKind
from simspt.support.arrays import (
    NONE,
    Array,
    among,
    distinct,
    is_one_of,
    lookup,
    ranges,
    starts_run,
)

# No library makes a sender wait for its receiver with fewer bytes, and most do with more.
_NEVER_WAITS, _MOSTLY_WAITS = 256, 4096
_LONGEST_SAMPLE_NS = 100_000.0
_MOST_OF_MEMBERS = 16  # Spells of other members that count against one call, the latest first.

Pairs = tuple[Array, Array]


class _Preemptions(NamedTuple):
    """Waits for a core, and samples, within calls."""

    op: Array
    since: Array
    until: Array


def recorded_cores(graph: Graph) -> Array | None:
    """By thread, the cores that its node had, if the run says."""
    cores, node = graph.notes.provenance.get("cores"), graph.threads.node
    if not isinstance(cores, list) or not 0 <= node.min() <= node.max() < len(cores):
        return None
    is_count = all(isinstance(each, int | float) and 0 < each < np.inf for each in cores)
    return np.array(cores, float)[node] if is_count else None


def was_crowded(graph: Graph) -> bool:
    """Whether some node had more threads than cores."""
    cores, node = recorded_cores(graph), graph.threads.node
    needs_core = graph.threads.kind == ThreadKind.CPU
    return cores is not None and bool((np.bincount(node, needs_core)[node] > cores).any())


def without_waits_for_cores(graph: Graph) -> Graph:
    """`graph` with shorter work, and with calls that end when they would have with a core each.

    All calls are entered as recorded, so whatever waited for another still ends after its entry.
    """
    ops, times = graph.ops, graph.cpu_times
    if not (times.runnable.any() or times.sampling.any()):
        return graph
    bursts = times.take(~times.in_call)
    op, row = np.unique(bursts.op, return_inverse=True)
    waited = np.bincount(row, bursts.runnable)
    # A thread's first wait for a core lies before its work.
    otherwise = np.bincount(row, bursts.running + bursts.blocked)
    work, end = ops.work.copy(), ops.end.copy()
    work[op] = np.clip(otherwise, work[op] - waited, work[op])
    if graph.timed:
        op, time = _held_up(graph)
        end[op] = np.maximum(end[op] - time, ops.start[op])
        graph = _with_running_times(graph, op)
    return graph.with_op_columns(work=work, end=end)


def _with_running_times(graph: Graph, calls: Array) -> Graph:
    """A call with no row ran throughout. Once it is shortened, only a row can say how long."""
    ops, times = graph.ops, graph.cpu_times
    op = calls[~among(len(ops), times.op[times.in_call])[calls]]
    rows = CpuTimes(op=op, in_call=np.ones(len(op), bool), running=ops.end[op] - ops.start[op])
    times = CpuTimes.concatenate([times, rows])
    return replace(graph, cpu_times=times.take(np.lexsort((times.in_call, times.op))))


def _held_up(graph: Graph) -> Pairs:
    """Calls, and how long each or a partner lacked a core, once all it awaited was under way."""
    ops, members, times = graph.ops, graph.members, graph.cpu_times
    times = times.take(times.in_call & (times.runnable + times.sampling > 0))
    until = ops.end[times.op] - times.before_end
    spells = _Preemptions(times.op, until - times.runnable - times.sampling, until)
    if not len(times):
        return times.op, times.runnable

    # Spells are rare, so only the calls that they can touch are looked at closely.
    waiting, partners = distinct(spells.op), list(_partners(graph))
    pairs, is_waiting = [(waiting, waiting)], among(len(ops), waiting)
    for call, partner, _ in partners:
        rows = np.flatnonzero(lookup(is_waiting, partner, False))
        rows = rows[(call[rows] != NONE) & (call[rows] != partner[rows])]
        pairs.append((call[rows], partner[rows]))
    is_touched = among(len(ops), *(call for call, _ in pairs))
    rows = _members_beside(members, is_touched)
    is_touched |= among(len(ops), members.done[rows])

    began = ops.start.copy()
    for call, partner, is_cause in partners:
        if is_cause:
            rows = np.flatnonzero(lookup(is_touched, call, False))
            rows = rows[(partner[rows] != NONE) & (ops.start[partner[rows]] <= ops.end[call[rows]])]
            raise_to(began, call[rows], ops.start[partner[rows]])
    span = np.ptp(ops.start[members.post]) + 1 if len(members) else 1
    members = members.take(_members_beside(members, is_touched))
    awaited = _last_awaited(graph, members, span)
    waits = (members.done != NONE) & (awaited > -np.inf)
    raise_to(began, members.done[waits], awaited[waits])

    collective = np.full(len(ops) + 1, NONE, np.int32)
    collective[members.post] = collective[members.done] = members.collective
    of_members = members.done[waits], members.collective[waits]
    call, partner = map(np.concatenate, zip(*pairs, strict=True))
    found = (
        _ending_within(spells, spells.op, (call, partner), began, ops.end, len(spells.op)),
        _ending_within(spells, collective[spells.op], of_members, began, ops.end, _MOST_OF_MEMBERS),
    )
    call, spell = map(np.concatenate, zip(*found, strict=True))
    since = np.maximum(spells.since[spell], began[call])
    op, row = np.unique(call, return_inverse=True)
    time = _covered(row, since - began[call], spells.until[spell] - began[call], len(op))
    return op, _after_needed_calls(graph, op, time, ops.end[op] - began[op] - time)


def _after_needed_calls(graph: Graph, op: Array, time: Array, running: Array) -> Array:
    """A call that ran long without an end may have needed a peer's call, so it ends after that."""
    ops, is_long = graph.ops, running > CLEARLY_NS
    if not is_long.any():
        return time
    peers = peers_of(graph, among(len(ops), op[is_long]))
    row = np.searchsorted(op, peers.call)
    calls = ProgressCalls(graph, waiting=True)
    needed, _ = calls.first_in_row(
        calls.last_entered(peers.beside, ops.end[peers.call]), CLEARLY_NS
    )
    waits = (needed != NONE) & (running[row] > peers.copying + _LONGEST_SAMPLE_NS)
    np.minimum.at(time, row[waits], (ops.end[peers.call] - ops.start[needed])[waits])
    return time


def _members_beside(members: Members, is_chosen: Array) -> Array:
    """True for all members of the collectives that some chosen call posts or completes."""
    return any_in(
        members.collective, is_chosen[members.post] | lookup(is_chosen, members.done, False)
    )


def _partners(graph: Graph) -> Iterator[tuple[Array, Array, bool]]:
    """Calls, the calls that they may need to run, and whether they await those calls' entries."""
    receives = graph.receives.take(graph.receives.send != NONE)
    sends, row = graph.sends, receives.send.astype(np.intp)
    posted, done, size = sends.post[row], sends.done[row], sends.size[row]
    yield receives.done, posted, True
    yield receives.probe, posted, True
    yield receives.done, done, False
    may_wait = (size > _MOSTLY_WAITS) | (sends.mode[row] == SendMode.SYNCHRONOUS)
    may_wait |= (size > _NEVER_WAITS) & ~among(len(graph.ops), receives.done)[done]
    row = np.flatnonzero(may_wait)
    yield done[row], receives.post[row], True
    yield done[row], receives.done[row], True
    if (graph.accesses.target != NONE).any():
        peers = peers_of(graph, is_one_sided(graph))
        serving = ProgressCalls(graph).last_entered(peers.beside, graph.ops.end[peers.call])
        yield peers.call, serving, False
    wakes = graph.edges.take(graph.edges.kind == EdgeKind.WAKES)
    yield wakes.target, wakes.source, True
    for holds in (graph.holds, gil_holds(graph)):
        ahead, behind = recorded_grants(graph, holds)
        yield holds.acquire[behind], holds.release[ahead], True


def _last_awaited(graph: Graph, members: Members, span: float) -> Array:
    """By member: the last entry before its own end among those that it needs, or -inf.

    `members` are those of some collectives, whose entries lie less than `span` apart.
    """
    ops = graph.ops
    if not len(members):
        return np.zeros(0)
    entered, ended = ops.start[members.post], lookup(ops.end, members.done, -np.inf)
    first = np.flatnonzero(starts_run(members.collective))
    entries = np.sort(members.collective + 1j * entered)
    asked = members.collective + 1j * np.maximum(ended, entered)
    last = entries[np.searchsorted(entries, asked, "right") - 1].imag
    root = np.maximum.reduceat(np.where(members.is_root, entered, -np.inf), first)
    count = np.diff(first, append=len(members))
    root = root.repeat(count)
    from_root, to_root = (is_one_of(members.kind, kinds) for kinds in (FROM_ROOT, TO_ROOT))
    needs_all = is_one_of(members.kind, ALL_TO_ALL) | (to_root & members.is_root)
    needs_all |= np.maximum.reduceat(members.size, first).repeat(count) > _MOSTLY_WAITS
    lower = np.maximum.accumulate(entered + span * members.collective) - span * members.collective
    needed = [needs_all, from_root & ~members.is_root, members.kind == CollectiveKind.SCAN]
    awaited = np.select(needed, [last, root, lower], -np.inf)
    return np.asarray(np.minimum(awaited, last))


def _ending_within(
    spells: _Preemptions, owner: Array, wanted: Pairs, began: Array, end: Array, most: int
) -> Pairs:
    """For each call and owner that are `wanted`, those of the owner's spells that end in the call.

    One that outlasts the call did not hold it up.
    """
    call, key = wanted
    order = np.lexsort((spells.until, owner))
    ends = owner[order] + 1j * spells.until[order]
    first, last = (np.searchsorted(ends, key + 1j * time[call], "right") for time in (began, end))
    count = np.clip(last - first, 0, most)
    return np.repeat(call, count), order[ranges(last - count, count)]


def _covered(group: Array, since: Array, until: Array, groups: int) -> Array:
    """By group, the length of the union of its stretches, none of which begins before 0."""
    order = np.lexsort((since, group))
    group, since, until = group[order], since[order], until[order]
    reach = np.maximum.accumulate(group + 1j * until).imag
    reached = np.where(starts_run(group), 0, np.roll(reach, 1))
    return np.bincount(group, np.maximum(until - np.maximum(since, reached), 0), groups)
