"""Cutting a run down to the part that counts."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from simspt.graph.draft import any_in, renumber, without_collectives
from simspt.graph.graph import Graph
from simspt.graph.profile_tables import Counters, CpuTimes, Samples
from simspt.graph.tables import (
    Accesses,
    EdgeKind,
    Edges,
    Holds,
    Jobs,
    Members,
    MemberSizes,
    OpKind,
    Ops,
    Receives,
    Sends,
    Stretches,
)
from simspt.graph.thread_names import is_profiled
from simspt.graph.weights import refuse_weights
from simspt.support.arrays import NONE, Array, is_one_of, lookup, ranges
from simspt.support.errors import InputError
from simspt.support.units import format_time, parse_time

_MAY_WAIT = (OpKind.MPI, OpKind.INIT, OpKind.FINALIZE, OpKind.SYNC, OpKind.BEGIN)
_MOST_COLONS = 5
_ONE_CLOCK_TIME = re.compile(r"[0-9]+:[0-9]+:[0-9.]+")

_Requests = TypeVar("_Requests", Sends, Receives, Members, Accesses)
_Usage = TypeVar("_Usage", CpuTimes, Counters)
_Named = TypeVar("_Named", Jobs, Stretches)


@dataclass(frozen=True)
class _Cut:
    """Where the window lies for each operation, and how the operation lies to it."""

    opens: Array
    closes: Array
    before: Array  # Over before the window opens.
    after: Array  # Not begun when it closes.
    uncalled: Array  # Its call is not entered before the window closes.
    unfinished: Array  # Its call does not return before the window closes.
    fills: bool = True


class RunEdges(NamedTuple):
    """What a part of a long run cannot tell about the window by itself."""

    begins: float
    init_ends: Array  # By rank, or -inf.
    finalize_starts: Array  # Or inf.


def trim(graph: Graph, window: str = "mpi") -> Graph:
    """The part of `graph` in `window`: `mpi`, `all`, or `START:END` from the run's beginning.

    Messages and collectives that cross an edge of the window are kept as far as they can still
    make somebody wait inside it. Timestamps keep their values.
    """
    interval = interval_of(window, timed=graph.timed)
    if window.strip().lower() == "all" or not graph.timed:
        return graph
    if not interval and "window" in graph.notes.provenance:  # It was chosen for the recording.
        return graph
    if interval:
        if "budget_bytes" in graph.notes.provenance:  # Its timestamps are not the whole run's.
            refuse_weights(graph, "A window of time")
        origin = graph.began
        cut = _cut_by_time(graph, origin + interval[0], origin + interval[1])
        if origin + interval[0] >= graph.ops.end.max() or (cut.before | cut.after).all():
            raise empty_window(interval[0], graph.ops.end.max() - origin)
        if is_profiled(graph) and origin + interval[1] < graph.ops.end.max():
            known = {**graph.notes.provenance, "cut_short": True}  # So its last step is not whole.
            graph = replace(graph, notes=replace(graph.notes, provenance=known))
        return _apply(graph, cut, window)
    if not is_one_of(graph.ops.kind, (OpKind.INIT, OpKind.FINALIZE)).any():
        return graph
    return _apply(graph, _cut_by_mpi(graph), window)


def without_operations(graph: Graph, dropped: Array) -> Graph:
    """They go as if they came before a window, so those that post what is awaited later stay."""
    never, endless = np.zeros(len(dropped), bool), np.broadcast_to(np.inf, len(dropped))
    return _apply(graph, _Cut(-endless, endless, dropped, never, never, never), "all")


def between_times(graph: Graph, start: float, end: float) -> Graph | None:
    """By its own timestamps. None if nothing happens then."""
    cut = _cut_by_time(graph, start, end)
    return None if (cut.before | cut.after).all() else _apply(graph, cut, "all")


def trim_part(part: Graph, window: str, edges: RunEdges, *, fills: bool = False) -> Graph | None:
    """Likewise for a part of a long run. None if it lies wholly outside.

    With `fills`, its last call that is cut short may last to the window's end; see `_clipped`.
    """
    interval = interval_of(window, timed=part.timed)
    if window.strip().lower() == "all" or not part.timed:
        return part
    if interval:
        opens, closes = (edges.begins + each for each in interval)
    else:
        opens, closes = edges.init_ends.max(), edges.finalize_starts.min()
    if opens < part.began and part.ops.end.max() < closes:
        return part
    cut = _cut_by_time(part, opens, closes) if interval else _cut_by_mpi(part, edges)
    if (cut.before | cut.after | (part.ops.echo != NONE)).all():
        return None
    return _apply(part, replace(cut, fills=fills), window)


def open_end(part: Graph, closes: float) -> float:
    """The last entry into a call that waits beyond `closes`. If anything runs up to it, inf."""
    ops = part.ops
    crosses = (part.work_start < closes) & (ops.end >= closes) & (ops.echo == NONE)
    waits = (ops.start < closes) & (ops.end > closes) & is_one_of(ops.kind, _MAY_WAIT)
    return float(np.where(waits, ops.start, np.inf)[crosses].max(initial=-np.inf))


def interval_of(window: str, *, timed: bool) -> tuple[float, float] | None:
    """From the run's beginning. None for `mpi` and `all`."""
    interval = None if window.strip().lower() in ("mpi", "all") else _ends(window)
    if interval and not 0 <= interval[0] < interval[1]:
        raise InputError(f"The window {window} must start at 0 or later, and end after its start.")
    if interval and not timed:
        raise InputError(f"The window {window} needs timestamps, and this run has none. Drop it.")
    return interval


def empty_window(start: float, length: float) -> InputError:
    return InputError(
        f"Nothing happens in the window that starts at {format_time(start)}. "
        f"The run lasts {format_time(length)}."
    )


def _ends(window: str) -> tuple[float, float]:
    """The times on either side of `..`, or of the one colon that is no part of a time."""
    mark = ".." if ".." in window else ":"
    parts = window.split(mark, _MOST_COLONS)
    if len(parts) == 2:
        return _times(*parts)
    readings = set()
    if not _ONE_CLOCK_TIME.fullmatch(window.strip()):
        for cut in range(1, len(parts)):
            with suppress(InputError):
                readings.add(_times(mark.join(parts[:cut]), mark.join(parts[cut:])))
    if len(readings) != 1:
        raise InputError(
            f"Cannot read the window {window}. Write mpi, all or times, as in 1s:2.5s or "
            "0:01:30..0:02:00. A time such as 1:30 is ambiguous: write 1min30s or 1h30min."
        )
    return readings.pop()


def _times(start: str, end: str) -> tuple[float, float]:
    opens = 0.0 if start.strip() in ("", "0") else parse_time(start)
    return opens, parse_time(end) if end.strip() else np.inf


def _cut_by_time(graph: Graph, start: float, end: float) -> _Cut:
    ops = graph.ops
    before, after = ops.end < start, graph.work_start >= end
    opens, closes = np.broadcast_to(start, len(ops)), np.broadcast_to(end, len(ops))
    return _Cut(opens, closes, before, after, ops.start >= closes, ops.end > closes)


def _cut_by_mpi(graph: Graph, edges: RunEdges | None = None) -> _Cut:
    """Each rank counts from its own return from MPI_Init to its own entry into MPI_Finalize."""
    ops, first = graph.ops, graph.thread_starts
    count = np.diff(first, append=len(ops))
    init = _call_of_rank(graph, np.flatnonzero(ops.kind == OpKind.INIT)[::-1])
    finalize = _call_of_rank(graph, np.flatnonzero(ops.kind == OpKind.FINALIZE))
    opens, closes = lookup(ops.end, init, -np.inf), lookup(ops.start, finalize, np.inf)
    if edges:
        rank = graph.op_rank[first]
        opens, closes = edges.init_ends[rank], edges.finalize_starts[rank]
    opens, closes = opens.repeat(count), closes.repeat(count)
    # What another thread has not finished by then cannot have held up MPI_Finalize.
    before, after = ops.end < opens, ops.end > closes
    # On the thread that makes the call, program order decides.
    own = lookup(ops.thread, init) == ops.thread[first]
    before &= ~own.repeat(count)
    before[ranges(first[own], (init - first)[own])] = True
    own = lookup(ops.thread, finalize) == ops.thread[first]
    after &= ~own.repeat(count)
    after[ranges(finalize[own] + 1, (first + count - finalize - 1)[own])] = True
    return _Cut(opens, closes, before, after, after, after)


def _call_of_rank(graph: Graph, calls: Array) -> Array:
    """For each thread that has operations, the last of `calls` that is on its rank."""
    by_rank = np.full(graph.ranks, NONE, np.int32)
    by_rank[graph.op_rank[calls]] = calls
    return np.asarray(by_rank[graph.op_rank[graph.thread_starts]])


def _apply(graph: Graph, cut: _Cut, window: str) -> Graph:
    sends, receives = _messages(graph, cut)
    members, member_sizes = _collectives(graph, cut)
    holds, accesses = _holds(graph, cut), graph.accesses.take(_is_open(cut, graph.accesses))
    kept = ~(cut.before | cut.after)
    # Requests that were open, and locks that were held, as the window began keep their first call.
    for earlier in (sends.post, receives.post, members.post, accesses.post, holds.acquire):
        kept[earlier] = True
    new_index = np.cumsum(kept, dtype=np.int32) * kept - 1
    ops = _clipped(graph, cut, kept, new_index)
    ops, jobs = _in_use(ops, graph.jobs, "jobs")
    ops, stretches = _in_use(ops, graph.stretches, "stretches")
    parts: dict[str, Any] = {
        "sends": sends,
        "receives": receives,
        "members": members,
        "holds": holds,
        "accesses": _inside(cut, accesses),
        "edges": _edges(_with_later_origins(graph, cut, kept), cut, kept),
        "samples": _samples(graph, ops, new_index),
        "cpu_times": _usage(graph.cpu_times, graph.ops, ops, new_index),
        "counters": _usage(graph.counters, graph.ops, ops, new_index),
        "workers": graph.workers,
        "device_work": graph.device_work.take(kept[graph.device_work.op]),
        "group_transfers": graph.group_transfers.take(kept[graph.group_transfers.op]),
    }
    return replace(
        graph,
        ops=ops,
        origins=graph.origins.take(kept) if len(graph.origins) else graph.origins,
        member_sizes=member_sizes,
        jobs=jobs,
        stretches=stretches,
        notes=replace(graph.notes, span_ns=None),
        repeats=tuple(trim(repeat, window) for repeat in graph.repeats),
        **{name: renumber(part, new_index) if len(part) else part for name, part in parts.items()},
    )


def _clipped(graph: Graph, cut: _Cut, kept: Array, new_index: Array) -> Ops:
    """Only the operations at the window's edges are worked on, as they are few."""
    work_start = graph.work_start
    at_edge = (work_start < cut.opens) | (graph.ops.end > cut.closes)
    rows = np.flatnonzero((at_edge | cut.before | cut.uncalled | cut.unfinished) & kept)
    ops, work_start = graph.ops.take(rows), work_start[rows]
    opens, closes = cut.opens[rows], cut.closes[rows]
    start, end = np.clip(ops.start, opens, closes), np.clip(ops.end, opens, closes)
    gap, gap_left = ops.start - work_start, start - np.clip(work_start, opens, closes)
    work = ops.work * _share(gap_left, gap)
    uncalled, before = cut.uncalled[rows], cut.before[rows]

    # A call cut short was waiting for something beyond the window. If that time stayed as the
    # call's own cost, no speedup could shorten the run. Only if nobody else reaches the end
    # does the last to be entered keep it.
    stranded = np.flatnonzero(cut.unfinished[rows] & ~uncalled & is_one_of(ops.kind, _MAY_WAIT))
    end[stranded] = start[stranded]
    changed = {
        "kind": np.where(uncalled, OpKind.COMPUTE, ops.kind),
        "site": np.where(uncalled & (ops.kind != OpKind.COMPUTE), NONE, ops.site),
        "work": np.where(before, 0.0, work),
        "start": start,
        "end": end,
        "visits": np.where(before, 0, ops.visits),
    }
    columns = {name: values[kept] for name, values in graph.ops.columns().items()}
    for name, values in changed.items():
        columns[name][new_index[rows]] = values
    if cut.fills and len(stranded) and columns["end"].max() < closes[stranded[0]]:
        last = stranded[start[stranded].argmax()]
        columns["end"][new_index[rows[last]]] = closes[last]
    return Ops(**columns)


def _is_open(cut: _Cut, requests: _Requests) -> Array:
    """Whether each request is outstanding at some time in the window."""
    last_call = np.where(requests.done == NONE, requests.post, requests.done)
    return np.asarray(~cut.uncalled[requests.post] & ~cut.before[last_call])


def _inside(cut: _Cut, requests: _Requests) -> _Requests:
    """Without the completions and probes that lie outside the window."""
    calls = {name: op for name, op in requests.columns().items() if name in ("done", "probe")}
    outside = cut.before | cut.unfinished
    for name, op in calls.items():
        calls[name] = np.where(lookup(outside, op, False), NONE, op)
    return replace(requests, **calls)


def _messages(graph: Graph, cut: _Cut) -> tuple[Sends, Receives]:
    sends, receives = graph.sends, graph.receives
    send_kept, receive_kept = _is_open(cut, sends), _is_open(cut, receives)
    matched = receives.send != NONE
    both = receive_kept[matched] & send_kept[receives.send[matched]]
    receive_kept[matched] = send_kept[receives.send[matched]] = both
    sends, receives = sends.take(send_kept), receives.take(receive_kept)
    if not send_kept.all():
        receives = renumber(receives, np.cumsum(send_kept) - 1, "sends")
    return _inside(cut, sends), _inside(cut, receives)


def _collectives(graph: Graph, cut: _Cut) -> tuple[Members, MemberSizes]:
    members, ops, post = graph.members, graph.ops, graph.members.post
    bounds_window = (ops.kind == OpKind.INIT) & (ops.end <= cut.opens)
    bounds_window |= (ops.kind == OpKind.FINALIZE) & (ops.start >= cut.closes)
    present = any_in(members.collective, _is_open(cut, members))
    lost = any_in(members.collective, (cut.uncalled | bounds_window)[post] | ~present)
    sizes = graph.member_sizes.take(~lost[graph.member_sizes.member])
    sizes = renumber(sizes, np.cumsum(~lost) - 1, "members")
    return _inside(cut, without_collectives(members, lost)), sizes


def _holds(graph: Graph, cut: _Cut) -> Holds:
    """A lock that is still held at the end is released by its thread's last operation."""
    holds, thread = graph.holds, graph.ops.thread
    if not len(holds):
        return holds
    begun = np.flatnonzero(~cut.after)
    last = np.full(len(graph.threads), NONE)
    np.maximum.at(last, thread[begun], begun)
    release = np.minimum(holds.release, last[thread[holds.release]])
    kept = (release > holds.acquire) & ~cut.before[release]
    return replace(holds, release=release).take(kept)


def _with_later_origins(graph: Graph, cut: _Cut, kept: Array) -> Edges:
    """A deadline that was set before the window counts from its thread's first call inside."""
    ops, edges = graph.ops, graph.edges
    rows = np.flatnonzero(edges.is_deadline & cut.before[edges.source] & kept[edges.target])
    if not len(rows):
        return edges
    inside, source, lag = np.flatnonzero(kept & ~cut.before), edges.source.copy(), edges.lag.copy()
    first = lookup(np.append(inside, len(kept) - 1), np.searchsorted(inside, source[rows]))
    rows, first = (each[first < edges.target[rows]] for each in (rows, first))
    lag[rows] -= np.maximum(ops.start[first], cut.opens[first]) - ops.start[source[rows]]
    source[rows] = first
    return replace(edges, source=source, lag=lag.clip(0))


def _edges(edges: Edges, cut: _Cut, kept: Array) -> Edges:
    wakes_too_late = (edges.kind == EdgeKind.WAKES) & cut.unfinished[edges.target]
    lost = cut.uncalled[edges.source] | wakes_too_late
    return edges.take(kept[edges.source] & kept[edges.target] & ~lost)


def _in_use(ops: Ops, table: _Named, name: str) -> tuple[Ops, _Named]:
    """Without the jobs or stretches that no operation names any more."""
    if not len(table):
        return ops, table
    used = np.isin(np.arange(len(table)), ops.job if name == "jobs" else ops.stretch)
    return renumber(ops, np.cumsum(used) - 1, name), table.take(used)


def _samples(graph: Graph, clipped: Ops, new_index: Array) -> Samples:
    samples = graph.samples.take(new_index[graph.samples.op] != NONE)
    share = _share(clipped.work[new_index[samples.op]], graph.ops.work[samples.op])
    count = np.ceil(samples.count * share)
    place = np.where(share < 1, np.nan, samples.place)
    samples = replace(samples, count=count, place=place, taken=np.ceil(samples.taken * share))
    return samples.take(count > 0)


def _usage(table: _Usage, ops: Ops, clipped: Ops, new_index: Array) -> _Usage:
    """Times and counts shrink with the computation or the call that they describe."""
    if not len(table):
        return table
    table = table.take(new_index[table.op] != NONE)
    old, new = table.op, new_index[table.op]
    share = _share(clipped.work[new], ops.work[old])
    if isinstance(table, CpuTimes):
        of_call = _share(clipped.end[new] - clipped.start[new], ops.end[old] - ops.start[old])
        share = np.where(table.in_call, of_call, share)
    amounts = {name: each for name, each in table.columns().items() if each.dtype == float}
    return replace(table, **{name: each * share for name, each in amounts.items()}).take(share > 0)


def _share(left: Array, whole: Array) -> Array:
    return np.asarray(np.divide(left, whole, out=np.ones(len(whole)), where=left < whole))
