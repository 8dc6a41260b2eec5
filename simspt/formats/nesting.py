"""Turning enter and leave events into operations and a tree of regions."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from simspt.graph.sites import SiteTable
from simspt.graph.tables import Contexts, OpKind, Ops, SendMode
from simspt.kernels.traces import OPEN_AT_START, PAIRED, STRAY, Nesting, pair_events, walk_events
from simspt.support.arrays import NONE, Array, group_ids, lookup, offsets
from simspt.support.text import counted, printable


@dataclass(frozen=True)
class Region:
    """Something that threads enter: a region of code if `kind` is ENTER, and otherwise a call.

    What is entered inside a call is part of it. Only a SYNC call gives way, as a barrier does to
    a task, and then goes on as a further operation.
    """

    name: str
    kind: OpKind = OpKind.ENTER
    file: str | None = None
    line: int | None = None


class RegionEvents(NamedTuple):
    """Sorted by thread, each thread's in the order of time."""

    thread: Array
    time: Array
    step: Array
    region: Array


@dataclass(frozen=True)
class Nested:
    """The operations, and ways to find them by what they call. Readers add their own ways."""

    ops: Ops  # Their work is left for `assemble`.
    contexts: Contexts
    regions: Sequence[Region]
    region: Array  # By operation: what it calls or enters, or NONE.
    op: Array  # By event: the operation that it opens, closes or lies in, or NONE.
    repairs: tuple[str, ...]

    def where(self, by_region: Sequence[int], missing: int = False) -> Array:
        """By operation, the value for its region."""
        return np.asarray(np.array([*by_region, missing])[self.region])

    def named(self, pattern: str) -> Array:
        """True for the calls whose name matches, in any case and less `MPI_` or Fortran's `_`."""
        matches = re.compile(f"(?:mpi_)?(?:{pattern})_?", re.IGNORECASE).fullmatch
        return self.where([r.kind != OpKind.ENTER and bool(matches(r.name)) for r in self.regions])

    def send_modes(self, post: Array) -> Array:
        named = [self.named("i?ssend")[post], self.named("i?bsend")[post]]
        return np.select(named, [SendMode.SYNCHRONOUS, SendMode.BUFFERED], SendMode.STANDARD)


def startup_kind(name: str) -> OpKind | None:
    """The kind of MPI's first and last calls, by a name in lower case and without `MPI_`."""
    return {"init": OpKind.INIT, "init_thread": OpKind.INIT, "finalize": OpKind.FINALIZE}.get(name)


def latest_marked(marked: Array, group: Array, order: Array) -> Array:
    """For each row, the last marked row of its group that is not after it in `order`."""
    place = np.maximum.accumulate(np.where(marked[order], np.arange(len(order)), NONE))
    row = np.empty(len(order), np.int64)
    row[order] = lookup(order, place)
    return np.where(lookup(group, row) == group, row, NONE)


def nest(events: RegionEvents, regions: Sequence[Region], sites: SiteTable) -> Nested:
    """The operations of `events`, which need not balance. Equal regions must share one index."""
    kind = np.array([region.kind for region in regions], np.uint8)
    events, given, repairs = _balanced(events, kind, regions)
    rows, times, tree, op = walk_events(*events, kind == OpKind.ENTER, kind == OpKind.SYNC)
    thread, region, context, visits = rows.T
    entered, parent = tree.T
    contexts = Contexts(_sites(regions, sites, entered, np.full(len(entered), NONE)), parent)
    op_kind = lookup(kind, region, OpKind.COMPUTE)
    caller = np.where(op_kind == OpKind.ENTER, NONE, lookup(entered, context))
    ops = Ops(
        thread=thread,
        kind=op_kind,
        site=_sites(regions, sites, np.where(op_kind == OpKind.BEGIN, NONE, region), caller),
        work=_first_work(events, thread, times[:, 0]),
        start=times[:, 0],
        end=times[:, 1],
        context=context,
        visits=visits,
    )
    return Nested(
        ops=ops,
        contexts=contexts,
        regions=regions,
        region=region.copy(),
        op=op[given],
        repairs=repairs,
    )


def _first_work(events: RegionEvents, thread: Array, start: Array) -> Array:
    """A thread works from its first event on."""
    threads, first = np.unique(thread, return_index=True)
    work = np.full(len(thread), np.nan)
    work[first] = start[first] - events.time[np.searchsorted(events.thread, threads)]
    return work


def _sites(regions: Sequence[Region], sites: SiteTable, region: Array, caller: Array) -> Array:
    def site(index: int, caller_index: int) -> int:
        if index == NONE:
            return NONE
        it = regions[index]
        if it.kind == OpKind.ENTER:
            return sites.add("region", it.name, function=it.name, file=it.file, line=it.line)
        return sites.call(it.name, regions[caller_index].name if caller_index != NONE else None)

    pair, first = group_ids(region, caller)
    return np.array([site(region[row], caller[row]) for row in first], np.int32)[pair]


def _balanced(
    events: RegionEvents, kind: Array, regions: Sequence[Region]
) -> tuple[RegionEvents, Array | slice, tuple[str, ...]]:
    """The events with every region closed, where the given ones are among them, and the repairs."""
    bounds = offsets(events.thread, int(events.thread.max(initial=0)) + 1)
    fate = pair_events(bounds, events.step, events.region, kind == OpKind.ENTER)
    if (fate == PAIRED).all():
        return events, slice(None), ()
    # Going backwards closes inner regions first, and opens outer ones first.
    unclosed = np.flatnonzero(fate >= 0)[::-1]
    unopened = np.flatnonzero(fate == OPEN_AT_START)[::-1]
    stray = np.flatnonzero(fate == STRAY)
    closing, opening = fate[unclosed], bounds[events.thread[unopened]]
    ends_early = closing == bounds[events.thread[unclosed] + 1]
    ends_early |= kind[events.region[unclosed]] != OpKind.ENTER
    at, like = np.concatenate([closing, opening]), np.concatenate([unclosed, unopened])
    step = np.where(fate == STRAY, Nesting.MARK, events.step).astype(np.uint8)
    balanced = RegionEvents(
        np.insert(events.thread, at, events.thread[like]),
        np.insert(events.time, at, events.time[np.concatenate([closing - ends_early, opening])]),
        np.insert(step, at, np.where(step[like] == Nesting.ENTER, Nesting.LEAVE, Nesting.ENTER)),
        np.insert(events.region, at, events.region[like]),
    )
    repairs = tuple(
        sentence.format(counted(len(rows), noun), _names(regions, events.region[rows]))
        for rows, noun, sentence in (
            (unclosed, "region", "Closed {} that the trace leaves open ({})."),
            (unopened, "region", "Opened {} that the trace begins inside ({})."),
            (stray, "leave record", "Dropped {} with no open region to leave ({})."),
        )
        if len(rows)
    )
    return balanced, np.insert(np.ones(len(step), bool), at, False), repairs


def _names(regions: Sequence[Region], region: Array) -> str:
    names = [printable(regions[index].name) for index in np.unique(region)[:4]]
    return ", ".join(names[:3] + ["..."] * (len(names) > 3))
