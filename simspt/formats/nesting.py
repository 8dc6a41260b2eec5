"""Turning enter and leave events into operations and a tree of regions."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from simspt.arrays import Array, group_ids, lookup, offsets
from simspt.graph.sites import SiteTable
from simspt.graph.tables import NONE, Contexts, OpKind, Ops
from simspt.kernels.jit import inlined, kernel
from simspt.text import counted, printable


class Step(IntEnum):
    MARK = 0  # Shows only that the thread was alive.
    ENTER = 1
    LEAVE = 2
    NOTE = 3  # Belongs to the open call. Outside any, it is a call of its region, of no length.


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


@dataclass(frozen=True)
class Events:
    """Sorted by thread, each thread's in the order of time."""

    thread: Array
    time: Array
    step: Array
    region: Array


@dataclass(frozen=True)
class Nested:
    ops: Ops  # Their work is left for `assemble`.
    contexts: Contexts
    region: Array  # By operation: what it calls or enters, or NONE.
    op: Array  # By event: the operation that it opens, closes or lies in, or NONE.
    repairs: tuple[str, ...]


_PAIRED, _OPEN_AT_START, _STRAY = -1, -2, -3


def nest(events: Events, regions: Sequence[Region], sites: SiteTable) -> Nested:
    """The operations of `events`, which need not balance. Equal regions must share one index."""
    kind = np.array([region.kind for region in regions], np.uint8)
    events, given, repairs = _balanced(events, kind, regions)
    rows, times, tree, op = _walk(events.thread, events.time, events.step, events.region, kind)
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
    return Nested(ops, contexts, region.copy(), op[given], repairs)


def _first_work(events: Events, thread: Array, start: Array) -> Array:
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
    events: Events, kind: Array, regions: Sequence[Region]
) -> tuple[Events, Array | slice, tuple[str, ...]]:
    """The events with every region closed, where the given ones are among them, and the repairs."""
    bounds = offsets(events.thread, int(events.thread.max(initial=0)) + 1)
    fate = _pair(bounds, events.step, events.region, kind)
    if (fate == _PAIRED).all():
        return events, slice(None), ()
    # Going backwards closes inner regions first, and opens outer ones first.
    unclosed, unopened = (
        np.flatnonzero(fate >= 0)[::-1],
        np.flatnonzero(fate == _OPEN_AT_START)[::-1],
    )
    stray = np.flatnonzero(fate == _STRAY)
    closing, opening = fate[unclosed], bounds[events.thread[unopened]]
    ends_early = (closing == bounds[events.thread[unclosed] + 1]) | (
        kind[events.region[unclosed]] != OpKind.ENTER
    )
    at, like = np.concatenate([closing, opening]), np.concatenate([unclosed, unopened])
    step = np.where(fate == _STRAY, Step.MARK, events.step).astype(np.uint8)
    balanced = Events(
        np.insert(events.thread, at, events.thread[like]),
        np.insert(events.time, at, events.time[np.concatenate([closing - ends_early, opening])]),
        np.insert(step, at, np.where(step[like] == Step.ENTER, Step.LEAVE, Step.ENTER)),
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


@kernel
def _pair(bounds: Array, step: Array, region: Array, kind: Array) -> Array:
    """Each event's fate. For an enter with no leave, it is the event before which one goes."""
    fate = np.full(len(step), _PAIRED)
    stack = np.empty(len(step), np.int64)
    is_open = np.zeros(len(kind), np.int64)
    for thread in range(len(bounds) - 1):
        depth, stop, untouched, intact = 0, bounds[thread + 1], True, True
        for event in range(bounds[thread], stop + 1):
            if event < stop and step[event] != Step.ENTER and step[event] != Step.LEAVE:
                continue
            here = region[event] if event < stop else NONE
            if event < stop and step[event] == Step.ENTER:
                stack[depth] = event
                depth += 1
                is_open[here] += 1
            elif event < stop and not is_open[here]:
                was_open = depth == 0 and intact if kind[here] == OpKind.ENTER else untouched
                fate[event] = _OPEN_AT_START if was_open else _STRAY
            else:
                while depth:
                    depth -= 1
                    enter = stack[depth]
                    is_open[region[enter]] -= 1
                    if region[enter] == here:
                        break
                    # A call that is never left must not swallow what follows it.
                    close = event if kind[region[enter]] == OpKind.ENTER else enter + 1
                    while close < event and step[close] != Step.ENTER and step[close] != Step.LEAVE:
                        close += 1
                    fate[enter] = close
                    intact = False
            untouched = False
    return fate


@kernel
def _walk(
    thread: Array, time: Array, step: Array, region: Array, kind: Array
) -> tuple[Array, Array, Array, Array]:
    """Rows of (thread, region, context, visits), their times, the tree, and each event's row."""
    events = len(step)
    # An event adds two rows at most. Pages that stay untouched cost no memory.
    rows, times = np.empty((3 * events, 4), np.int32), np.empty((3 * events, 2))
    tree, stack = np.empty((events, 2), np.int32), np.empty(events, np.int32)
    children = {key: key for key in range(0)}  # Empty, but of a type that numba can tell.
    op = np.full(events, NONE, np.int32)
    count, depth, inside, context, call = 0, 0, 0, NONE, NONE
    for event in range(events):
        now, here, what = time[event], region[event], step[event]
        if call != NONE and what == Step.ENTER and (inside or kind[rows[call, 1]] != OpKind.SYNC):
            inside += 1
        elif inside and what == Step.LEAVE:
            inside -= 1
        elif what == Step.NOTE and call != NONE:
            op[event] = call
        elif what != Step.MARK:
            if call != NONE:
                times[call, 1] = now
                op[event] = call
            if what != Step.LEAVE or call == NONE:
                visited = NONE if what == Step.LEAVE else here
                op[event] = count
                count = _add(rows, times, count, thread[event], visited, context, 1, now)
            call = NONE
            if what == Step.ENTER:
                stack[depth] = here
                depth += 1
                if kind[here] == OpKind.ENTER:
                    key = context * len(kind) + here
                    if key not in children:
                        tree[len(children), 0], tree[len(children), 1] = here, context
                        children[key] = len(children)
                    context = children[key]
                else:
                    call = count - 1
            elif what == Step.LEAVE:
                depth -= 1
                if kind[stack[depth]] == OpKind.ENTER:
                    context = tree[context, 1]
                if depth and kind[stack[depth - 1]] == OpKind.SYNC:
                    call = count
                    count = _add(
                        rows, times, count, thread[event], stack[depth - 1], context, 0, now
                    )
        is_last = event + 1 == events or thread[event + 1] != thread[event]
        if is_last and (
            not count or rows[count - 1, 0] != thread[event] or times[count - 1, 1] < now
        ):
            count = _add(rows, times, count, thread[event], NONE, NONE, 1, now)
    return rows[:count], times[:count], tree[: len(children)], op


@inlined
def _add(
    rows: Array,
    times: Array,
    row: int,
    thread: int,
    region: int,
    context: int,
    visits: int,
    now: float,
) -> int:
    rows[row, 0], rows[row, 1], rows[row, 2], rows[row, 3] = thread, region, context, visits
    times[row, 0] = times[row, 1] = now
    return row + 1
