"""Stretches in which a thread only naps and looks, or computes in a loop that watches a flag."""

from collections.abc import Iterator
from itertools import islice, takewhile

import numpy as np

from simspt.capture.path_records import address_tree
from simspt.capture.records import SAMPLE_SLEEP, OpFlag
from simspt.capture.threads.events import Act, Detail, ThreadEvents
from simspt.capture.trace import Trace, is_timed
from simspt.capture.trees.events import Deed
from simspt.capture.wait_loops.exits import LoopExits
from simspt.capture.wait_loops.repeats import LoopExit, Repeat
from simspt.graph.tables import OpKind
from simspt.support.arrays import NONE, Array, among, group_ids, lookup, starts_run

_SHORTEST_NAP_NS, _SHORTEST_WAIT_NS = 50_000, 500_000
_AWAKE, _AWAKE_NS = 0.5, 2e6  # A turn computes for at most this share of its nap, and this time.
_AT_ONCE_NS = 100_000
_FEWEST_SAMPLES = 12
_DEEPEST = 12  # Frames between a sample and a loop that is looked for.
_STRAYS = 3  # So many samples in a row may miss the loop that a thread is in.
_MEANINGFUL = (Detail.POST, Detail.AWAIT, Detail.BARRIER, Detail.OPEN, Detail.CLOSE, Deed.CHANNEL)


class IdleCalls:
    """The operations that a loop may repeat without getting anything done."""

    def __init__(self, trace: Trace, linked: Array) -> None:
        calls, events = trace.calls, ThreadEvents(trace)
        self.trace, count = trace, len(calls.kind)
        waits = events.details(Detail.CONDITION)
        is_last = np.diff(waits.op, append=NONE) != 0
        self.failed = (calls.outcome == OpFlag.POLL_FAILED) & (calls.kind == OpKind.SYNC)
        self.failed[waits.op[is_last & (waits.kind != 0)]] = True
        self.tries = np.maximum(np.bincount(waits.op, minlength=count), calls.visits).clip(1)
        is_method = self.named("lock.acquire", "lock.release") & (events.act != 0)
        locks = np.isin(events.act, (Act.TAKE, Act.SHARE, Act.RELEASE)) | is_method
        self.lock = np.where(locks, events.address(np.arange(count)), 0)
        self.for_gil = self.named("take_gil")
        self.ends_thread = np.roll(starts_run(calls.thread), -1)
        self.is_idle = (calls.kind == OpKind.COMPUTE) | self.for_gil | self.failed | locks
        noted = trace.detail_op[np.isin(trace.details["type"], _MEANINGFUL)]
        self.is_idle &= ~among(count, linked, noted) & ~self.ends_thread
        self._busy = np.append(0, np.cumsum(~self.is_idle))
        self._in_calls = np.append(0, np.cumsum(calls.end - calls.start))
        samples = trace.samples
        self._times = calls.thread[trace.sample_op] + 1j * samples["time"]
        self._sampled = np.append(0, np.cumsum(samples["weight"]))

    def named(self, *names: str) -> Array:
        return np.asarray(np.isin(self.trace.names, names)[self.trace.calls.name])

    def sample_after(self, thread: Array, time: Array) -> Array:
        return np.searchsorted(self._times, thread + 1j * time).clip(max=len(self._times) - 1)

    def look(self, repeat: Repeat) -> float:
        """When a loop found that it was over. Python code first needs the global lock."""
        start, end = self.trace.calls.start[repeat.last], self.trace.calls.end[repeat.last]
        waits = self.for_gil[repeat.last] and start < repeat.ended + _AT_ONCE_NS
        return float(end if waits else repeat.ended)

    def are_all(self, first: Array, end: Array) -> Array:
        return np.asarray(self._busy[first] >= self._busy[end])

    def only_looks(self, ops: tuple[Array, Array], since: Array, until: Array, nap: Array) -> Array:
        """Whether a thread did next to nothing between two times, which enclose the calls `ops`.

        Samples leave out the time for which a busy host kept it from its core.
        """
        awake = until - since - (self._in_calls[ops[1]] - self._in_calls[ops[0]])
        if period := self.trace.processes[0].sample_period_ns:
            thread = self.trace.calls.thread[ops[1]]
            low, high = (
                np.searchsorted(self._times, thread + 1j * t, "right") for t in (since, until)
            )
            sampled = self._sampled[np.maximum(high, low)] - self._sampled[low]
            awake = np.minimum(awake, sampled)
        return np.asarray(awake <= np.maximum(_AWAKE * nap, min(_AWAKE_NS, 3 * period)))


def napping(idle: IdleCalls, exits: LoopExits) -> Iterator[Repeat]:
    """Sleeps, or waits that time out, which follow each other at one place."""
    trace, calls, samples = idle.trace, idle.trace.calls, idle.trace.samples
    sleeps = np.flatnonzero(samples["kind"] == SAMPLE_SLEEP)
    sleeps = sleeps[samples["weight"][sleeps] > _SHORTEST_NAP_NS]
    lasted = calls.end - calls.start
    # Polls that were merged lie among the sleeps, and a slow one is no nap.
    is_wait = idle.failed & idle.is_idle & (lasted > _SHORTEST_WAIT_NS * idle.tries)
    is_wait &= ~among(len(lasted), trace.sample_op[sleeps]) | (idle.tries == 1)
    waits, slept = np.flatnonzero(is_wait), samples[sleeps]
    if not len(waits) + len(sleeps):
        return
    call = calls.caller[waits] - (calls.caller[waits] > 0)
    of_sleeps = (
        *(trace.sample_op[sleeps], 0 * sleeps, slept["time"], slept["weight"], 1 + 0 * sleeps),
        *(slept["path"], *_sleepers(trace, exits, sleeps)),
    )
    of_waits = (
        *(waits, 1 + 0 * waits, calls.end[waits], lasted[waits], idle.tries[waits]),
        *(call, call, *exits.at(trace.op_rank[waits], call, naps=True)),
    )
    columns = [*map(np.append, of_sleeps, of_waits)]
    order = np.lexsort((columns[2], columns[0]))
    op, is_call, until, length, turns, path, address, place, exit_ = (c[order] for c in columns)
    thread, since, after = calls.thread[op], until - length, np.roll(op + is_call, 1)
    goes_on = ~np.any([starts_run(each) for each in (thread, path, address, is_call)], axis=0)
    goes_on &= idle.are_all(after, op)
    woke = np.roll(until, 1)
    works = goes_on & ~idle.only_looks((after, op), woke, since, length / turns)
    rows = np.flatnonzero(works & (exit_ >= LoopExit.ASKS))
    middle = (woke + since)[rows] / 2
    goes_on &= ~works | among(
        len(op), rows[_lie_in(idle, exits, thread[rows], middle, place[rows])]
    )
    first = np.flatnonzero(~goes_on)
    last, has_peers = np.append(first[1:], len(op)) - 1, _have_peers(thread, place)
    for a, b, count in zip(first, last, np.add.reduceat(turns, first), strict=True):
        computes = bool(works[a + 1 : b + 1].any())
        yield Repeat(
            thread=thread[a],
            place=place[a],
            address=address[a],
            exit=LoopExit(exit_[a]),
            turns=count,
            began=since[a],
            last_turn=woke[b] if computes else until[b] - length[b] / turns[b],
            ended=until[b],
            first=op[a],
            last=op[b],
            in_calls=bool(is_call[a]),
            computes=computes,
            has_peers=bool(has_peers[a]),
        )


def _lie_in(idle: IdleCalls, exits: LoopExits, thread: Array, time: Array, place: Array) -> Array:
    """Whether each thread then ran in a loop at `place` that another could end."""
    trace, found = idle.trace, np.zeros(len(thread), bool)
    if not len(thread) or not len(trace.samples):
        return found
    sample = idle.sample_after(thread, time)
    rows, which = np.unique(sample, return_inverse=True)
    row, address = map(np.concatenate, zip(*_frames(trace, rows), strict=True))
    rank = trace.op_rank[trace.sample_op[row]]
    for naps in (False, True):
        loop, exit_ = exits.at(rank, address, naps=naps)
        found |= np.isin(rows[which] + 1j * place, (row + 1j * loop)[exit_ >= LoopExit.CAPPED])
    return found


def computing(idle: IdleCalls, exits: LoopExits) -> Iterator[Repeat]:
    """Samples in a row, with no call between them, whose stacks lead through such a loop."""
    trace, calls, samples = idle.trace, idle.trace.calls, idle.trace.samples
    is_call = (calls.kind != OpKind.COMPUTE) & ~idle.for_gil & (idle.lock == 0) | ~idle.is_idle
    stretch = (np.cumsum(is_call) - is_call)[trace.sample_op]
    family = families(trace)
    has_company = np.bincount(family)[family[calls.thread[trace.sample_op]]] > 1
    is_long = np.bincount(stretch)[stretch] >= _FEWEST_SAMPLES
    rows = np.flatnonzero(is_long & has_company & ~is_timed(samples))
    if not len(rows):
        return
    row, address = map(np.concatenate, zip(*_frames(trace, rows), strict=True))
    place, exit_ = exits.at(trace.op_rank[trace.sample_op[row]], address, naps=False)
    order = np.lexsort((row, place))
    order = order[exit_[order] >= LoopExit.CAPPED]
    if not len(order):
        return
    row, address, place, exit_ = (each[order] for each in (row, address, place, exit_))
    op, time, period = trace.sample_op[row], samples["time"], trace.processes[0].sample_period_ns
    begins = starts_run(place) | starts_run(stretch[row]) | (row - np.roll(row, 1) > _STRAYS)
    begins |= np.diff(np.cumsum(samples["kind"] == SAMPLE_SLEEP)[row], prepend=0) > 0
    first, has_peers = np.flatnonzero(begins), _have_peers(calls.thread[op], place)
    for a, b in zip(first, np.append(first[1:], len(row)) - 1, strict=True):
        if row[b] - row[a] < _FEWEST_SAMPLES:
            continue
        began = max(time[row[a]] - period / 2, calls.start[op[a]] - calls.work[op[a]])
        last, ended = _end_of(idle, row[b], calls.caller[op[a] : op[b]])
        yield Repeat(
            thread=calls.thread[op[a]],
            place=place[a],
            address=address[a],
            exit=LoopExit(exit_[a]),
            turns=row[b] - row[a],
            began=min(began, time[row[a]]),
            last_turn=time[row[b]] - period,
            ended=ended,
            first=op[a],
            last=last,
            computes=True,
            has_peers=bool(has_peers[a]),
        )


def families(trace: Trace) -> Array:
    """By thread. Those with one number may share memory, as forks of a program that compute do."""
    number = {process.log.stem: row for row, process in enumerate(trace.processes)}
    samples = np.bincount(trace.op_rank[trace.sample_op], minlength=len(number))
    family = np.arange(len(trace.processes))
    for row, process in enumerate(trace.processes):
        if process.forked_from in number and samples[row] >= _FEWEST_SAMPLES:
            family[row] = family[number[process.forked_from]]
    return np.asarray(family[trace.thread_rank])


def _frames(trace: Trace, rows: Array) -> Iterator[tuple[Array, Array]]:
    """From the innermost on: those of the samples that have such a frame, and its address."""
    if not len(rows):
        return
    samples, rank = trace.samples[rows], trace.op_rank[trace.sample_op[rows]]
    tree, node = address_tree(trace, rank, samples["path"], samples["address"])
    for _ in range(_DEEPEST):
        yield rows[node >= 0], tree.address[node[node >= 0]]
        node = lookup(tree.parent, np.maximum(node, NONE))


def _sleepers(trace: Trace, exits: LoopExits, rows: Array) -> tuple[Array, Array, Array]:
    """The address, loop and exit of each sleep. One in a helper lies in a loop of its caller's."""
    rank = trace.op_rank[trace.sample_op]
    place, exit_ = np.zeros(len(rank), np.int64), np.full(len(rank), LoopExit.UNKNOWN)
    for depth, (row, at) in enumerate(islice(_frames(trace, rows), 2)):
        loop, found = exits.at(rank[row], at, naps=True)
        is_open = (exit_[row] == LoopExit.UNKNOWN) & ((found != LoopExit.UNKNOWN) | (depth == 0))
        place[row[is_open]] = loop[is_open]
        exit_[row[is_open]] = np.minimum(found[is_open], LoopExit.WATCHES - depth)
    return trace.samples["address"][rows], place[rows], exit_[rows]


def _end_of(idle: IdleCalls, row: int, looks: Array) -> tuple[int, float]:
    """The operation and the time at which a loop ended, from its last sample.

    `looks` are the places at which it calls a lock.
    """
    calls, samples, op = idle.trace.calls, idle.trace.samples[row : row + 2], idle.trace.sample_op
    last, limit = int(op[row]), op[row + 1] if len(samples) > 1 else len(calls.kind) - 1
    passes = calls.kind[last:limit] == OpKind.COMPUTE
    passes |= (idle.lock[last:limit] != 0) & np.isin(calls.caller[last:limit], looks)
    for _ in takewhile(bool, passes & idle.is_idle[last:limit]):
        last += 1
    if last < limit or len(samples) == 1:
        return last, calls.start[last]
    before, after = samples["time"]
    ended = after - (samples["weight"][1] if is_timed(samples)[1] else (after - before) / 2)
    last = int(op[row] + np.searchsorted(calls.start[op[row] : last], ended))
    return last, min(ended, calls.start[last])


def _have_peers(thread: Array, place: Array) -> Array:
    return np.asarray(np.bincount(place[group_ids(place, thread)[1]])[place] > 1)
