"""A loop that only locks a mutex, looks and unlocks waits for whoever changes what it looks at.

Its turns become one wait. A look that succeeded at once needed a change all the same, so those are
counted off against the holds that make them, as at a condition variable.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simspt.capture.inferred import Likelihood
from simspt.capture.naming import Namer
from simspt.capture.records import SAMPLE_SLEEP
from simspt.capture.threads.events import Act, ThreadEvents
from simspt.capture.threads.looking_code import looking_loops
from simspt.capture.trace import Trace
from simspt.graph.draft import Pairs
from simspt.graph.tables import Ops
from simspt.support.arrays import NONE, Array, among, group_ids, lookup, ranges, starts_run

_TURN_NS = 3000  # A turn that does more than this is work.
_AWAKE_NS = 30_000  # Likewise, around a nap.
_FEWEST_TURNS, _TURNS_FOR_A_CHANGE = 8, 8
_STALL_NS = 100_000
_MOST_NEEDED = 16  # Changes that one look is tied to.


class _Visits(NamedTuple):
    """Holds with no call inside, or failed looks and then such a hold. In program order."""

    first: Array  # The operation of the first look.
    take: Array
    release: Array
    lock: Array
    place: Array
    turns: Array
    has_napped: Array
    is_in_loop: Array  # By its code.

    @property
    def is_long(self) -> Array:
        return np.asarray((self.turns >= _FEWEST_TURNS) & ~self.has_napped)


class MutexLooks:
    def __init__(self, trace: Trace, namer: Namer, links: Pairs) -> None:
        """`links` name operations of `trace`. Both are kept as they are without failed looks."""
        self.trace, self.links, self.are_found = trace, links, False
        self.needs = np.zeros(len(links[0]), int)
        events = ThreadEvents(trace)
        if trace.processes[0].cpu_bursts or not len(events.doing(Act.RELEASE)):
            return
        visits = _visits(events, namer)
        waker = _wakers(trace, visits)
        ended, long = (np.bincount(visits.place, e, 1) for e in (waker != NONE, visits.is_long))
        looks = (2 * ended > long)[visits.place] | visits.is_in_loop
        if not looks.any():
            return
        found = _needs(trace, visits, looks, np.where(looks, waker, NONE))
        source, target, need = np.array(list(found), int).reshape(-1, 3).T
        loops = np.flatnonzero(looks & (visits.first < visits.take) & ~visits.has_napped)
        self.trace, index = _without_turns(trace, visits.first[loops], visits.take[loops])
        source, target = map(np.append, links, (visits.release[source], visits.take[target]))
        self.links, self.needs = (index[source], index[target]), np.append(self.needs, need)
        self.are_found, self._polled = True, np.unique(events.address(visits.take[loops]))
        self._callers = np.unique(trace.calls.caller[visits.take[looks]])

    def without_stalls(self, trace: Trace, ops: Ops) -> Ops:
        """A failed look keeps others from the mutex for long only if its thread has no core."""
        if not self.are_found:
            return ops
        events = ThreadEvents(trace)
        takes = events.doing(Act.TAKE, Act.SHARE)
        takes = takes[np.isin(events.address(takes), self._polled)]
        takes, start = takes[~np.isin(trace.calls.caller[takes], self._callers)], ops.start.copy()
        start[takes] = np.maximum(start[takes], ops.end[takes] - _STALL_NS)
        return replace(ops, start=start)


def _visits(events: ThreadEvents, namer: Namer) -> _Visits:
    trace, calls = events.trace, events.calls
    op = events.doing(Act.TAKE, Act.SHARE, Act.RELEASE)
    lock = events.objects(op)
    order = np.argsort(lock, kind="stable")
    op, lock, takes = op[order], lock[order], events.act[op[order]] != Act.RELEASE
    rows = np.flatnonzero(takes[:-1] & ~takes[1:] & (np.diff(lock) == 0))
    rows = rows[calls.thread[op[rows]] == calls.thread[op[rows + 1]]]
    rows = rows[np.argsort(op[rows])]
    take, release, lock = op[rows], op[rows + 1], lock[rows]
    user, first = group_ids(lock, calls.thread[take], calls.caller[take])
    threads = np.bincount(
        lock[first][group_ids(lock[first], calls.thread[take[first]])[1]], None, 1
    )
    loop, asked = np.zeros(len(first), np.int64), threads[lock[first]] > 1
    loop[asked] = looking_loops(trace, namer, take[first[asked]])
    place = group_ids(lock[first], np.where(loop, loop, calls.caller[take[first]]))[0][user]

    sleeps = trace.samples["kind"] == SAMPLE_SLEEP
    asleep = np.bincount(trace.sample_op, trace.samples["weight"] * sleeps, len(calls.kind))[take]
    count = calls.visits[take].clip(1)
    is_quick = (release == take + 1) & (calls.work[release] < _TURN_NS * count)
    at_once = calls.work[take] - asleep < np.where(asleep, _AWAKE_NS, _TURN_NS * count)
    follows = ~starts_run(place) & (take == np.roll(release, 1) + 1)
    is_turn = follows & at_once & np.roll(is_quick, 1)
    # A look cannot fare better than the last unless another thread came between. If the loop then
    # seems to stop without computing, it was only interrupted.
    sampled = np.bincount(trace.sample_op, ~sleeps, len(calls.kind))
    slow = np.flatnonzero(follows & ~is_turn & (np.roll(is_turn, 1) | (np.roll(count, 1) > 1)))
    slow = slow[(sampled[take[slow]] + sampled[take[slow] - 1] < 2) & (slow > 1)]
    if len(slow):
        grants = np.sort(calls.end[take[np.isin(lock, lock[slow])]])
        between = (np.searchsorted(grants, calls.end[take[slow - back]]) for back in (1, 2))
        is_turn[slow] = np.subtract(*between) == 1
    first = np.flatnonzero(~is_turn)
    last = np.append(first[1:], len(take))[: len(first)] - 1
    visit = np.cumsum(~is_turn) - 1
    turns, naps = np.bincount(visit, count), np.bincount(visit, asleep * is_turn)
    ends = take[first], take[last], release[last]
    return _Visits(*ends, lock[last], place[last], turns, naps > 0, loop[user[last]] != 0)


def _wakers(trace: Trace, visits: _Visits) -> Array:
    """By loop, the visit that came between its last two looks, if few others came at all."""
    calls = trace.calls
    if not visits.is_long.any():
        return np.full(len(visits.take), NONE)
    order = np.lexsort((calls.end[visits.take], visits.lock))
    grants = (visits.lock + 1j * calls.end[visits.take])[order]
    began, failed, ended = (
        np.searchsorted(grants, visits.lock + 1j * calls.end[op])
        for op in (visits.first, np.maximum(visits.take - 2, visits.first), visits.take)
    )
    is_ended = (ended > failed) & (visits.turns >= _TURNS_FOR_A_CHANGE * (ended - began))
    # Another loop of the same code may just have found the same change.
    is_like = visits.place[order[ended - 1]] == visits.place
    row = np.where(is_like, failed, ended - 1)
    return np.where(
        is_ended & ~visits.has_napped, lookup(order, np.where(is_ended, row, NONE)), NONE
    )


def _needs(
    trace: Trace, visits: _Visits, looks: Array, waker: Array
) -> Iterator[tuple[int, int, int]]:
    """A visit, one that needed it, and how sure that is."""
    time, thread = trace.calls.end[visits.take], trace.calls.thread[visits.take]
    for place in np.unique(visits.place[looks]):
        passes = np.flatnonzero(visits.place == place)
        passes = passes[np.argsort(time[passes], kind="stable")]
        woken = waker[passes]
        rivals = visits.lock == visits.lock[passes[0]]
        if not np.ptp(thread[passes]):
            rivals &= thread != thread[passes[0]]
        options = (np.isin(visits.place, visits.place[woken[woken != NONE]]), ~looks, True)
        supplies = next(
            filter(len, (np.flatnonzero(rivals & each) for each in options)), passes[:0]
        )
        supplies = supplies[np.argsort(time[supplies], kind="stable")]
        stride = max(round(len(supplies) / len(passes)), 1)
        is_likely = (woken != NONE).any() or stride < len(np.unique(thread[rivals])) + 1
        need = Likelihood.LIKELY if is_likely else Likelihood.POSSIBLE
        used: dict[int, int] = {}
        has_waited = (woken != NONE) | visits.has_napped[passes]
        counts = _counted(
            time[supplies].tolist(), time[passes].tolist(), has_waited.tolist(), stride
        )
        for row, needed in zip(passes.tolist(), counts, strict=True):
            since = max(min(used.get(thread[row], 0), needed - 1), needed - _MOST_NEEDED, 0)
            used[thread[row]] = needed
            if waker[row] != NONE:
                yield waker[row], row, Likelihood.SEEN
            if not visits.has_napped[row]:  # That is a wait loop.
                others = (each for each in supplies[since:needed] if each != waker[row])
                yield from ((each, row, need) for each in others)


def _counted(
    supplies: list[float], passes: list[float], waited: list[bool], stride: int
) -> list[int]:
    """How many supplies each pass had to follow. One that waited needed all there were."""
    needs, needed = [], 0
    for time, has_waited in zip(passes, waited, strict=True):
        before = bisect_right(supplies, time - 1)
        needs.append(needed := before if has_waited else min(needed + stride, before))
    # The first wait shows how much there was at the start, such as the room in an empty queue.
    for turn in reversed(range(waited.index(True) if True in waited else 0)):
        needs[turn] = max(min(needs[turn], needs[turn + 1] - stride), 0)
    return needs


def _without_turns(trace: Trace, first: Array, take: Array) -> tuple[Trace, Array]:
    """Each loop's last look lasts from its first. Also returns where the operations now are."""
    calls, count = trace.calls, len(trace.calls.kind)
    dropped, inner = (among(count, ranges(first + step, take - first)) for step in (0, 1))
    start, visits = calls.start.copy(), calls.visits.copy()
    start[take], visits[take], visits[take + 1] = start[first], 1, 1
    calls = replace(calls, start=start, work=calls.work * ~inner, visits=visits)
    trace = replace(trace, calls=calls).with_samples(~inner[trace.sample_op])
    return trace.without(dropped), np.cumsum(~dropped) - ~dropped
