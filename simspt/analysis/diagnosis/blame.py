"""Charging each wait to what made the latecomer late, after Scalasca's delay analysis.

The waiter and the latecomer are compared from the last time that they were in step. The wait is
shared among the sites in which the latecomer spent longer, and what falls to the latecomer's own
waiting is passed on to the causes of that. So costs add up to the total waiting.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from simspt.analysis.diagnosis.ledger import Ledger
from simspt.analysis.diagnosis.steps import Pattern, Steps
from simspt.arrays import Array, group_ids, lookup
from simspt.compiled import inlined, kernel
from simspt.graph.tables import NONE

# Two ranks that seldom meet are compared over this many of their waits and collectives at most.
_MOST_SYNCHRONISATIONS = 64
# One side does not run a site, or has no job of its own, below this share of the other's time.
_HARDLY = 0.1


class Loss(IntEnum):
    LOAD_IMBALANCE = 0
    INSUFFICIENT_PARALLELISM = 1
    SYNCHRONISATION = 2
    COMMUNICATION = 3


@dataclass(frozen=True)
class Blame:
    """Waiting by cause. An account is the computation, or the calls, of one site on one rank."""

    rank: Array
    site: Array
    in_call: Array
    direct: Array  # By account: waiting by those who waited for it.
    indirect: Array  # By account: waiting further down the chains.
    by_step: Array  # The waiting that each step's computation caused.


class _Books(NamedTuple):
    """A page for each kind of step on each rank: the rows of its work, and then one for its call.

    A slot is twice a site, plus one for time in the call. The last slot is waiting.
    """

    page: Array  # By step.
    bounds: Array
    slot: Array
    share: Array
    account: Array
    slots: int


class _Tally(NamedTuple):
    time: Array  # By slot.
    used: Array  # How many slots hold time, and then those slots.


class Waits:
    """The steps that wait, causes before effects, each with the start of its comparison."""

    def __init__(self, steps: Steps, ledger: Ledger) -> None:
        self.steps = steps
        waited = steps.ready > steps.called
        is_landmark = waited | (steps.meeting != NONE)
        is_landmark[steps.first[:-1]] = True
        self.step = _in_causal_order(steps, np.flatnonzero(waited).astype(np.int32))
        self.time = steps.ready[self.step] - steps.called[self.step]
        self._number = np.full(len(waited), NONE, np.int32)
        self._number[self.step] = np.arange(len(self.step))
        self._since = _last_in_step(steps, self.step, _latest(is_landmark))
        self._books, self._accounts = _open_books(steps, ledger)

    def losses(self) -> Array:
        """For each wait, the share of it that is each kind of Loss."""
        steps, books = self.steps, self._books
        loss = np.full(books.slots, Loss.COMMUNICATION, np.uint8)
        loss[books.slot[books.bounds[books.page[steps.synchronises] + 1] - 1]] = (
            Loss.SYNCHRONISATION
        )
        return _classify(steps, books, self.step, self._number, self._since, loss)

    def blame(self) -> Blame:
        rank, slot = self._accounts
        costs, by_step = _charge(
            self.steps, self._books, self.step, self._number, self._since, len(rank)
        )
        return Blame(rank, slot // 2, slot % 2 == 1, costs[:, 0], costs[:, 1], by_step)


def _latest(marked: Array) -> Array:
    """For each step, the last marked one up to it."""
    return np.maximum.accumulate(np.where(marked, np.arange(len(marked), dtype=np.int32), NONE))


def _in_causal_order(steps: Steps, waits: Array) -> Array:
    """By time. Where messages are free a chain's waits end together, so then by place in it."""
    cause, ready = steps.cause[waits], steps.ready[waits]
    ahead = np.searchsorted(waits, cause + (steps.called[cause] < ready)) - 1
    chained = (
        (ahead >= 0) & (ready[ahead] == ready) & (steps.lane[waits[ahead]] == steps.lane[cause])
    )
    ahead, depth = np.where(chained, ahead, NONE), chained.astype(np.int64)
    for _ in range(len(waits).bit_length()):
        if not len(open_ := np.flatnonzero(ahead != NONE)):
            break
        depth[open_], ahead[open_] = depth[open_] + depth[ahead[open_]], ahead[ahead[open_]]
    return np.asarray(waits[np.lexsort((cause, depth, ready))])


def _open_books(steps: Steps, ledger: Ledger) -> tuple[_Books, tuple[Array, Array]]:
    rank, group = steps.rank[steps.lane], lookup(ledger.group, steps.op)
    page, example = group_ids(rank, group)
    rank, group = rank[example], group[example]
    rows, count = ledger.rows_of(np.maximum(group, 0))  # A step without an operation has no work.
    ends = np.cumsum(count)
    call_slot = 2 * lookup(ledger.call_site, group, ledger.unnamed) + 1
    slot = np.insert(2 * ledger.site[rows], ends, call_slot).astype(np.int32)
    row_rank = np.repeat(rank, count + 1)
    account, first = group_ids(row_rank, slot)
    books = _Books(
        page.astype(np.int32),
        np.append(0, np.cumsum(count + 1)),
        slot,
        np.insert(ledger.share[rows], ends, 1.0),
        account,
        2 * ledger.unnamed + 3,
    )
    return books, (row_rank[first], slot[first])


@kernel
def _last_in_step(steps: Steps, waits: Array, landmark: Array) -> Array:
    """When one of the two last waited for the other, or both left the same collective."""
    since = np.zeros(len(waits))
    for number, wait in enumerate(waits):
        cause = steps.cause[wait]
        since[number] = steps.called[wait]
        if cause == NONE or steps.pattern[wait] == Pattern.LOCK:
            continue
        later, other = landmark[max(wait - 1, steps.first[steps.lane[wait]])], landmark[cause - 1]
        if steps.lane[other] != steps.lane[cause]:
            other = cause
        for _ in range(_MOST_SYNCHRONISATIONS):
            if (steps.ready[later], -steps.meeting[later]) < (
                steps.ready[other],
                -steps.meeting[other],
            ):
                later, other = other, later
            awaited = steps.cause[later]
            if later != wait and (
                steps.meeting[later] == steps.meeting[other] != NONE
                or (awaited != NONE and steps.lane[awaited] == steps.lane[other])
            ):
                break
            if later == steps.first[steps.lane[later]]:
                later = NONE
                break
            later = landmark[later - 1]
        since[number] = 0.0 if later == NONE else min(steps.ready[later], steps.called[wait])
    return since


@inlined
def _overlap(start: float, end: float, since: float, until: float) -> float:
    return max(min(end, until) - max(start, since), 0.0)


@inlined
def _new_tally(books: _Books) -> _Tally:
    return _Tally(np.zeros(books.slots), np.zeros(books.slots + 1, np.int32))


@inlined
def _slots(tally: _Tally) -> Array:
    return tally.used[1 : tally.used[0] + 1]


@inlined
def _add(tally: _Tally, slot: int, time: float) -> None:
    if time > 0:
        if tally.time[slot] == 0:
            tally.used[0] += 1
            tally.used[tally.used[0]] = slot
        tally.time[slot] += time


@kernel
def _count(
    steps: Steps, books: _Books, last: int, since: float, until: float, tally: _Tally
) -> int:
    """Tally a processor's time up to the step `last`. Returns the first step that has a part."""
    for slot in _slots(tally):
        tally.time[slot] = 0.0
    tally.used[0] = 0
    step = last
    while True:
        call = books.bounds[books.page[step] + 1] - 1
        work = _overlap(steps.begin[step], steps.called[step], since, until)
        if work > 0:
            for row in range(books.bounds[books.page[step]], call):
                _add(tally, books.slot[row], work * books.share[row])
        _add(tally, books.slots - 1, _overlap(steps.called[step], steps.ready[step], since, until))
        _add(tally, books.slot[call], _overlap(steps.ready[step], steps.end[step], since, until))
        if steps.begin[step] <= since:
            return step
        step -= 1


@inlined
def _repeats(steps: Steps, waits: Array, since: Array, number: int, other: int) -> bool:
    """Whether two waits look at the same stretch of one latecomer, as in a collective."""
    if not 0 <= other < len(waits):
        return False
    one, two = waits[number], waits[other]
    return bool(
        steps.cause[one] == steps.cause[two]
        and steps.ready[one] == steps.ready[two]
        and since[number] == since[other]
    )


@kernel
def _classify(
    steps: Steps, books: _Books, waits: Array, number_of: Array, since: Array, call_loss: Array
) -> Array:
    losses, inherited = np.zeros((len(waits), 4)), np.zeros(4)
    late, own, waiting = _new_tally(books), _new_tally(books), books.slots - 1
    for number, wait in enumerate(waits):
        cause, start, until = steps.cause[wait], since[number], steps.ready[wait]
        if cause != NONE and not _repeats(steps, waits, since, number, number - 1):
            inherited[:] = 0.0
            for step in range(_count(steps, books, cause, start, until, late), cause + 1):
                time = _overlap(steps.called[step], steps.ready[step], start, until)
                if time > 0:
                    for loss in range(4):
                        inherited[loss] += losses[number_of[step], loss] * time / late.time[waiting]
        parts = losses[number]
        if cause != NONE and steps.pattern[wait] != Pattern.LOCK:
            _count(steps, books, wait, start, steps.called[wait], own)
            _split(late, own, inherited, call_loss, parts)
        total = parts.sum()
        if total > 0:
            parts /= total
        elif steps.pattern[wait] == Pattern.START:
            parts[Loss.INSUFFICIENT_PARALLELISM.value] = 1.0
        else:
            parts[Loss.SYNCHRONISATION.value] = 1.0
    return losses


@inlined
def _split(late: _Tally, own: _Tally, inherited: Array, call_loss: Array, parts: Array) -> None:
    """Work that only the latecomer ran is serial, unless the waiter had another job beside it."""
    waiting, only_late, only_own = len(late.time) - 1, 0.0, 0.0
    for slot in _slots(late):
        excess = max(late.time[slot] - own.time[slot], 0.0)
        if slot == waiting:
            for loss in range(4):
                parts[loss] += excess * inherited[loss]
        elif slot % 2:
            parts[call_loss[slot]] += excess
        elif own.time[slot] < _HARDLY * late.time[slot]:
            only_late += excess
        else:
            parts[Loss.LOAD_IMBALANCE.value] += excess
    for slot in _slots(own):
        if slot != waiting and slot % 2 == 0 and late.time[slot] < _HARDLY * own.time[slot]:
            only_own += own.time[slot]
    if only_own < _HARDLY * only_late:
        parts[Loss.INSUFFICIENT_PARALLELISM.value] += only_late
    else:
        parts[Loss.LOAD_IMBALANCE.value] += only_late


@kernel
def _charge(
    steps: Steps, books: _Books, waits: Array, number_of: Array, since: Array, accounts: int
) -> tuple[Array, Array]:
    costs, by_step = np.zeros((accounts, 2)), np.zeros(len(steps.op))
    passed = np.zeros(len(waits))
    late, own, first = _new_tally(books), _new_tally(books), 0
    # What each nanosecond of the latecomer's time in a slot costs, directly and indirectly.
    rate = np.zeros((books.slots, 2))
    for number in range(len(waits) - 1, -1, -1):
        wait, start = waits[number], since[number]
        cause, until, total = steps.cause[wait], steps.ready[wait], 0.0
        if cause != NONE:
            if not _repeats(steps, waits, since, number, number + 1):
                first = _count(steps, books, cause, start, until, late)
            _count(steps, books, wait, start, steps.called[wait], own)
            for slot in _slots(late):
                total += max(late.time[slot] - own.time[slot], 0.0)
        if total == 0:
            account = books.account[books.bounds[books.page[wait] + 1] - 1]
            costs[account, 0] += until - steps.called[wait]
            costs[account, 1] += passed[number]
        else:
            for slot in _slots(late):
                part = max(1 - own.time[slot] / late.time[slot], 0.0) / total
                rate[slot, 0] += part * (until - steps.called[wait])
                rate[slot, 1] += part * passed[number]
        if cause == NONE or _repeats(steps, waits, since, number, number - 1):
            continue
        for step in range(first, cause + 1):
            time = _overlap(steps.called[step], steps.ready[step], start, until)
            if time > 0:
                passed[number_of[step]] += time * (rate[-1, 0] + rate[-1, 1])
            by_step[step] += _post(steps, books, step, start, until, rate, costs)
        for slot in _slots(late):
            rate[slot] = 0.0
    return costs, by_step


@inlined
def _post(
    steps: Steps, books: _Books, step: int, since: float, until: float, rate: Array, costs: Array
) -> float:
    """Charge one step's accounts. Returns what its computation was charged."""
    call, charged = books.bounds[books.page[step] + 1] - 1, 0.0
    work = _overlap(steps.begin[step], steps.called[step], since, until)
    in_call = _overlap(steps.ready[step], steps.end[step], since, until)
    for row in range(books.bounds[books.page[step]] if work else call, call + 1):
        for column in range(2):
            cost = (in_call if row == call else work * books.share[row]) * rate[
                books.slot[row], column
            ]
            costs[books.account[row], column] += cost
            charged += 0.0 if row == call else cost
    return charged
