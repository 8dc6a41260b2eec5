"""One slice, from its records to a part of the run that lacks only the numbers of its names."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from simspt.capture import merging
from simspt.capture.assembly import Assembly
from simspt.capture.naming import CodeFiles
from simspt.capture.records import MESSAGE, OPERATION, SAMPLE, RecordType, chained, selected
from simspt.capture.slices.placeholders import Caller, DeferringNamer, DeferringPaths
from simspt.capture.slices.ranges import Slice, ThreadRange, UncuttableError
from simspt.capture.threads.caveats import ThreadFigures
from simspt.capture.threads.events import ThreadEvents
from simspt.capture.trace import search_by_thread, trace_of
from simspt.graph.columns import Table
from simspt.graph.draft import Draft, renumber
from simspt.graph.graph import Graph
from simspt.graph.parts import SHARED, as_echoes
from simspt.graph.recording import Notes
from simspt.graph.sites import Site
from simspt.graph.sspt import Packed, packed
from simspt.graph.tables import Contexts, OpKind, Threads
from simspt.graph.totals import Totals
from simspt.support.arrays import NONE, Array, among, group_ids, offsets, ranges, starts_run

# These state their own time, and may be written some calls before or after it.
_SPELLS_AND_COUNTS, _MOVED = (45, 46, 66, 67, 68), 58
_MARGINS, _LEAST_MARGIN = 2**15, 256  # Records around a slice: for all threads, and for each.
_NAMED = ("sites", "paths", "contexts")


@dataclass(frozen=True, kw_only=True)
class PackedPart:
    """The columns that are final, and those whose numbers hold only within the slice."""

    chunks: Mapping[str, list[Packed]]
    local: Mapping[str, Mapping[str, Array]]


@dataclass(frozen=True, kw_only=True)
class DecodedSlice:
    part: PackedPart
    threads: Threads
    own: Array  # By thread, how many operations are no echoes.
    # What the local numbers stand for.
    sites: tuple[Site, ...]
    callers: Mapping[int, Caller]
    any_function: int
    like_sample: Mapping[int, tuple[int, ...]]
    sample_paths: Array
    sample_counts: Array
    call_paths: Array
    contexts: Contexts
    locks: Array  # Rows of a rank and an address.
    echoes: list[tuple[int, float]]  # A thread, and the end of its call.
    places: Mapping[tuple[int, float], int]  # Of those that may be echoed later. NONE if earlier.
    # For the notes of the run.
    notes: Notes
    totals: Totals
    effort: merging.Effort
    figures: ThreadFigures
    names: list[str]
    opaque_ns: float
    clocks: Any


@lru_cache(1)
def code_files(run: str) -> CodeFiles:
    """A worker reads each binary once for all its slices of a run."""
    return CodeFiles()


def decode(piece: Slice) -> DecodedSlice:
    processes, margin = piece.processes, max(_MARGINS // len(piece.threads), _LEAST_MARGIN)
    since = np.full(len(piece.threads), -np.inf)
    files = (
        (each.rank, each.file.began, _records(each, margin, since[thread:]))
        for thread, each in enumerate(piece.threads)
    )
    trace = merging.tidied(trace_of(processes, files))
    trace = replace(trace, path_records=piece.path_records, path_rank=piece.path_rank)
    trace.earlier_kernel = piece.kernel_evidence
    since += trace.thread_shift
    trace.calls.work[_carried(trace.calls, since)] = 0
    effort, draft = merging.Effort.of(trace), Draft()
    namer = DeferringNamer(processes, draft.sites, code_files(piece.run))
    assembly = Assembly(trace, draft, namer, paths := DeferringPaths(namer), piece.handles)
    if assembly.silent.are_found:
        raise UncuttableError("a pool that makes no calls")
    if assembly.looks.are_found:
        raise UncuttableError("a loop that polls under a mutex")
    if assembly.has_spin_locks:
        raise UncuttableError("a lock that makes no calls")
    graph, events = assembly.finish(), ThreadEvents(assembly.trace)
    taken = graph.holds.acquire[group_ids(graph.holds.lock)[1]]
    locks = np.column_stack([events.rank[taken], events.address(taken)])

    is_untimed, clocks = processes[0].cpu_bursts, None
    if not merging.has_several_clocks(processes):
        graph = assembly.traffic.settled(graph)
    elif not is_untimed:
        from simspt.graph.repair.long_clocks import ClockEvidence

        clocks = ClockEvidence.of(graph)
    if piece.is_last:
        graph = merging.as_it_ended(graph, trace, assembly.stranded)
    graph = assembly.with_pools(graph)

    ops, carried = graph.ops, _carried(graph.ops, since)
    own = np.diff(offsets(ops.thread, len(since))) - np.bincount(
        ops.thread[carried], None, len(since)
    )
    places = _places(graph, piece, trace.thread_shift, own)
    span, opaque = (float(graph.work_start.min()), float(ops.end.max())), 0.0
    if is_untimed:
        graph, opaque = _untimed(graph, assembly)
    tables, echoes = _own_tables(graph, carried, piece.is_last)
    totals = Totals.of_tables(tables, graph.sites, ordered=True)
    return DecodedSlice(
        part=_packed(tables),
        threads=graph.threads,
        own=own,
        sites=graph.sites,
        callers=namer.deferred,
        any_function=paths.any_function,
        like_sample=paths.like_sample,
        sample_paths=paths.samples,
        sample_counts=paths.count,
        call_paths=paths.calls,
        contexts=graph.contexts,
        locks=locks,
        echoes=list(zip(ops.thread[echoes].tolist(), ops.end[echoes].tolist(), strict=True)),
        places=places,
        notes=graph.notes,
        totals=replace(totals, began=span[0], ended=span[1], locks=totals.locks[:0]),
        effort=effort,
        figures=assembly.figures,
        names=assembly.trace.names,
        opaque_ns=opaque,
        clocks=clocks,
    )


def _records(thread: ThreadRange, margin: int, since: Array) -> Array:
    """Also sets the first of `since` to the end of the last carried call."""
    file, earlier = thread.file, thread.earlier()
    if not thread.end:  # It has not begun, but has its place among the threads.
        blank = (RecordType.OP, OpKind.COMPUTE, 0, 0, 0, file.began, file.began, 0, 0)
        earlier = np.array([blank], OPERATION).view(MESSAGE)
    if len(earlier):
        since[0] = earlier.view(OPERATION)["end"][-1]
    if thread.first == thread.end:
        return earlier
    own = file.mapped(thread.first, thread.end)
    before, after = (
        file.read(max(thread.first - margin, 0), thread.first),
        file.read(thread.end, thread.end + margin),
    )
    ahead = [earlier, _timed(before, _SPELLS_AND_COUNTS, since[0], np.inf)]
    if thread.end < file.length:  # Details count only if a call follows them.
        last = own[-1][-1:]
        until = last.view(OPERATION)["end"][0]
        own[-1:] = [
            own[-1][:-1],
            _timed(after, (*_SPELLS_AND_COUNTS, _MOVED), since[0], until),
            last,
        ]
    else:
        own, until = [file.read(thread.first, thread.end)], np.inf
    records = chained([*ahead, *own])
    thread.patch_own(records[sum(map(len, ahead)) :])
    samples = np.flatnonzero(records["type"] == RecordType.SAMPLE.value)
    time = records.view(SAMPLE)["time"][samples]
    records["type"][samples[(time <= since[0]) | (time > until)]] = RecordType.PATH  # Another's.
    return records


def _timed(records: Array, kinds: tuple[int, ...], since: float, until: float) -> Array:
    kind, time = records["type"].copy(), records.view(SAMPLE)["time"]
    is_sample = (kind == RecordType.SAMPLE.value) & (time > since) & (time <= until)
    return selected(records, is_sample | np.logical_or.reduce([kind == each for each in kinds]))


def _carried(calls: Any, since: Array) -> Array:
    """The operations of earlier slices, which are the first of their threads."""
    threads = np.arange(len(since))
    first = calls.thread.searchsorted(threads.astype(calls.thread.dtype))
    return ranges(first, search_by_thread(calls.thread, calls.end, threads, since, "right") - first)


def _places(graph: Graph, piece: Slice, shift: Array, own: Array) -> dict[tuple[int, float], int]:
    ops, found = graph.ops, dict[tuple[int, float], int]()
    ends = offsets(ops.thread, len(own))[1:]
    for thread, times in enumerate(piece.handed_on):
        asked = (times + shift[thread]).astype(float)
        place = ops.end[ends[thread] - own[thread] : ends[thread]].searchsorted(asked, "right") - 1
        found |= {(thread, t): at for t, at in zip(asked.tolist(), place.tolist(), strict=True)}
    return found


def _untimed(graph: Graph, assembly: Assembly) -> tuple[Graph, float]:
    """No timestamp is kept, so each slice may have clocks of its own."""
    if merging.has_several_clocks(assembly.trace.processes):
        from simspt.graph.repair.clocks import repair_clocks

        graph = assembly.traffic.settled(replace(repair_clocks(graph), notes=graph.notes))
    return merging.without_timestamps(graph)


def _own_tables(graph: Graph, carried: Array, is_last: bool) -> tuple[dict[str, Any], Array]:
    """Without what other slices hold. Also returns the carried operations that stay as echoes."""
    tables: dict[str, Any] = {n: table for n, table in graph.filled().items() if n not in SHARED}
    is_own = ~among(len(graph.ops), carried)
    homes = {"members": "done", "edges": "target", "holds": "release", "accesses": "post"}
    homes |= dict.fromkeys(("samples", "cpu_times", "counters"), "op")
    kept = {name: is_own[getattr(tables[name], homes[name])] for name in homes.keys() & tables}
    if "members" in kept:
        kept["members"] |= is_own[graph.members.post]
    if not is_last:
        kept["receives"] = graph.receives.done != NONE
        kept["sends"] = among(len(graph.sends), graph.receives.send[kept["receives"]])
    for name, rows in kept.items():
        if not rows.all():
            tables[name] = tables[name].take(np.flatnonzero(rows))
            for other, table in tables.items():
                if name in table.references().values():
                    tables[other] = renumber(table, np.cumsum(rows) - 1, name)
    if "members" in tables and not kept["members"].all():
        number = np.cumsum(starts_run(tables["members"].collective)) - 1
        tables["members"] = replace(tables["members"], collective=number)

    columns = [
        (name, c) for name, t in tables.items() for c, to in t.references().items() if to == "ops"
    ]
    stays = is_own | among(len(is_own), *(getattr(tables[name], c) for name, c in columns))
    echoes = carried[stays[carried]]
    if not stays.all():
        index = np.cumsum(stays, dtype=np.int32) - 1
        tables = {name: renumber(table, index) for name, table in tables.items()}
        tables["ops"] = graph.ops.take(stays)
    if len(echoes):
        echo = np.full(len(is_own), NONE)
        echo[echoes] = np.arange(len(echoes))
        tables["ops"] = as_echoes(tables["ops"], echo[stays])
    return {name: table for name, table in tables.items() if len(table)}, echoes


def _packed(tables: Mapping[str, Table]) -> PackedPart:
    chunks, local = {}, {}
    for name, table in tables.items():
        columns = table.columns()
        later = [c for c, to in table.references().items() if to in _NAMED] + ["lock", "echo"]
        local[name] = {c: _narrow(columns.pop(c)) for c in later if c in columns}
        if name == "samples":
            local[name] |= {"count": columns.pop("count"), "in_system": table.in_system}  # type: ignore[attr-defined]
            columns.pop("in_system", None)
        chunks[name] = list(packed(name, columns)) if columns else []
    return PackedPart(chunks=chunks, local=local)


def _narrow(numbers: Array) -> Array:
    return numbers.astype(np.min_scalar_type(-2 - int(numbers.max())))
