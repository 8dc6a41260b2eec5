"""From states and events to operations.

Events name the calls and regions. Any other time that a thread spends not running becomes a call
named after its state, so that computation is exactly Paraver's Running state.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from simspt.formats.nesting import Nested, Region, RegionEvents, nest
from simspt.formats.paraver import vocabulary as words
from simspt.formats.paraver.records import Events, Records, States
from simspt.formats.paraver.vocabulary import CHANNEL_OF, Labels, Type
from simspt.graph.columns import Table, column
from simspt.graph.sites import Site, SiteTable
from simspt.graph.tables import OpKind, Threads
from simspt.kernels.paraver import bisect_moments
from simspt.kernels.traces import STATE_STEP, Nesting, nest_states
from simspt.support.arrays import NONE, Array, group_ids, offsets, starts_run
from simspt.support.text import counted


def find_moments(owner: Array, moments: Array, thread: Array, time: Array, *, after: bool) -> Array:
    """The thread's last moment at or before each time, or its first at or `after` it; else NONE.

    The moments are sorted by the thread that owns them, and then by time.
    """
    bounds, found = offsets(owner, int(owner.max(initial=0)) + 1), np.full(len(thread), NONE)
    wanted = thread.astype(int), time.astype(float)
    bisect_moments(bounds, moments.astype(float), bounds.copy(), *wanted, after, found)
    return found


def in_order(thread: Array, time: Array) -> Array:
    """A stable sort by thread and then time, which is quick as traces come sorted by time."""
    by_time = np.argsort(time, kind="stable")
    narrow = thread.astype(np.min_scalar_type(int(thread.max(initial=0))))
    return by_time[np.argsort(narrow[by_time], kind="stable")]


@dataclass(frozen=True, eq=False)
class _Items(Table):
    thread: Array = column(np.int32)
    time: Array = column(np.int64)
    step: Array = column(np.uint8)
    region: Array = column(np.int32, NONE)
    channel: Array = column(np.uint8, 0)


@dataclass(frozen=True)
class ParaverCalls(Nested):
    """The operations, and ways to find them by time."""

    threads: Threads
    sites: tuple[Site, ...]
    channel: Array  # By operation: the type of the event that made it.

    @cached_property
    def rank(self) -> Array:
        return np.asarray(self.threads.rank[self.ops.thread])

    def of(self, *regions: Region) -> Array:
        return self.where([region in regions for region in self.regions])

    def around(self, among: Array, thread: Array, time: Array, *, latest: bool) -> Array:
        """The first or latest operation `among` a mask whose call spans each moment, or NONE."""
        chosen = np.flatnonzero(among)
        if not len(chosen) or not len(time):
            return np.full(len(time), NONE)
        start, end = self.ops.start[chosen], self.ops.end[chosen]
        owner = self.ops.thread[chosen]
        found = find_moments(owner, start if latest else end, thread, time, after=not latest)
        spans = time <= end[found] if latest else start[found] <= time
        return np.where((found != NONE) & spans, chosen[found], NONE)

    def detail(self, events: Events, kind: Type, among: Array, missing: int = 0) -> Array:
        """By operation, the value of an event that comes during its call."""
        rows = np.flatnonzero(events.of(kind))
        rows = rows[events.value[rows] != missing]
        latest = kind != Type.LOCK_ADDRESS  # An address comes as its call returns.
        op = self.around(among, events.thread[rows], events.time[rows], latest=latest)
        values = np.full(len(self.ops) + 1, missing, np.int64)  # The last takes what fits no call.
        values[op] = events.value[rows]
        return values[:-1]


def find_calls(
    records: Records, labels: Labels, extra: dict[Region, tuple[Array, Array]]
) -> ParaverCalls:
    """`extra` gives the threads and times of calls that only their messages betray."""
    index: dict[Region, int] = {}

    def number(region: Region | None) -> int:
        return index.setdefault(region, len(index)) if region else NONE

    states, events = _state_changes(records), records.events
    distinct, first = group_ids(states.state)
    in_state = np.array([number(words.state_region(s)) for s in states.state[first]], np.int32)
    parts = [_Items(states.thread, states.begin, np.array(STATE_STEP), in_state[distinct])]
    events = events.take(np.flatnonzero(~events.of(*words.DETAILS)))
    distinct, first = group_ids(events.channel, events.value)
    types = list(Type)
    pairs = zip(events.channel[first].tolist(), events.value[first].tolist(), strict=True)
    meanings = [words.meaning(types[channel], value, labels) for channel, value in pairs]
    step = np.array([step for step, _ in meanings], np.uint8)[distinct]
    region = np.array([number(region) for _, region in meanings], np.int32)[distinct]
    parts.append(_Items(events.thread, events.time, step, region, events.channel))
    for call, (thread, time) in extra.items():
        parts.append(_Items(thread, time, np.array(Nesting.NOTE), np.array(number(call))))
    items = _Items.concatenate(parts)
    items = items.take(in_order(items.thread, items.time))
    items, regions = _opened_collectives(items, list(index))
    return _nested(records.threads, items, regions)


def _state_changes(records: Records) -> States:
    """The states without gaps. A worker idles from its rank's start, and between its states."""
    states, events, rank = records.states, records.events, records.threads.rank
    real = np.flatnonzero((states.end > states.begin) & (states.state != words.NOT_CREATED))
    states = states.take(real[in_order(states.thread[real], states.begin[real])])
    is_last = np.roll(starts_run(states.thread), -1)
    stops = np.flatnonzero(is_last | (states.end < np.roll(states.begin, -1)))
    afterwards = np.where(is_last[stops], words.RUNNING, words.IDLE_STATE)
    parts = [States(states.thread[stops], states.end[stops], states.end[stops], afterwards), states]
    if len(workers := np.flatnonzero(~starts_run(rank))):
        born = np.full(len(rank), np.iinfo(np.int64).max)
        np.minimum.at(born, events.thread, events.time)
        np.minimum.at(born, states.thread, states.begin)
        main = np.searchsorted(rank, rank[workers])
        late = (born[workers] > born[main]) & (born[workers] < np.iinfo(np.int64).max)
        for time, state in ((born[workers], words.RUNNING), (born[main], words.IDLE_STATE)):
            parts.insert(0, States(workers[late], time[late], time[late], np.array(state)))
    return States.concatenate(parts)


def _opened_collectives(items: _Items, regions: list[Region]) -> tuple[_Items, list[Region]]:
    """Old traces show the sends and receives inside collectives, which then count as regions."""
    channels = CHANNEL_OF[Type.COLLECTIVE], CHANNEL_OF[Type.POINT_TO_POINT]
    rows = np.flatnonzero((items.channel == channels[0]) | (items.channel == channels[1]))
    calls = items.take(rows)
    opens = (calls.channel == channels[0]) & (calls.step == Nesting.ENTER)
    holds_more = opens & np.roll((calls.step == Nesting.ENTER) & ~starts_run(calls.thread), -1)
    entries = np.bincount(calls.region[opens], minlength=len(regions))
    # One lost exit must not pass for the old way of tracing.
    opened = np.bincount(calls.region[holds_more], minlength=len(regions)) > entries / 3
    if not opened.any():
        return items, regions
    # Their tracer also ends a reduction by repeating its entry.
    own, step = rows[calls.channel == channels[0]], items.step.copy()
    for earlier, later in zip(own[:-1].tolist(), own[1:].tolist(), strict=True):
        same = items.region[earlier] == items.region[later] and step[earlier] == Nesting.ENTER
        if same and items.thread[earlier] == items.thread[later]:
            step[later] = Nesting.LEAVE
    regions = [Region(r.name) if is_open else r for r, is_open in zip(regions, opened, strict=True)]
    local = replace(words.GROUP_COMMUNICATION, kind=OpKind.LOCAL)
    regions = [local if r == words.GROUP_COMMUNICATION else r for r in regions]
    return replace(items, step=step), regions


def _nested(threads: Threads, items: _Items, regions: list[Region]) -> ParaverCalls:
    is_call = np.array([region.kind != OpKind.ENTER for region in regions], bool)
    steps = np.empty((3 * len(items), 3), np.int32)  # Most of it is never touched.
    below, top = np.empty(len(items), np.int32), np.empty(len(CHANNEL_OF), np.int32)
    columns = items.thread, items.time, items.step, items.region, items.channel
    count, strays = nest_states(*columns, is_call, below, top, steps)
    item, step, region = (np.ascontiguousarray(values) for values in steps[:count].T)
    sites = SiteTable()
    events = RegionEvents(
        items.thread[item], items.time[item].astype(float), step.astype(np.uint8), region
    )
    nested = nest(events, regions, sites)
    channel = np.zeros(len(nested.ops), np.uint8)
    made = np.flatnonzero((nested.op != NONE) & (items.step[item] == step))
    channel[nested.op[made]] = items.channel[item[made]]
    cut = f"Dropped {counted(strays, 'exit')} without an entry, as at the ends of a cut trace."
    nested = replace(nested, repairs=(*nested.repairs, cut)) if strays else nested
    return ParaverCalls(**vars(nested), threads=threads, sites=sites.freeze(), channel=channel)
