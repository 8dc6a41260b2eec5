"""The kernels that compare a waiter with its latecomer, site by site. blame.py prepares them."""

from enum import IntEnum
from typing import NamedTuple

from simspt import compiled
from simspt.analysis.diagnosis.steps import Pattern, Steps
from simspt.arrays import Array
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


_IMBALANCE, _SERIAL, _SYNCHRONISATION, _ = map(int, Loss)
_LOSSES, _LOCK, _START = len(Loss), int(Pattern.LOCK), int(Pattern.START)
DIRECT, INDIRECT = range(2)


class Books(NamedTuple):
    """A page for each kind of step on each rank: the rows of its work, and then one for its call.

    A slot is twice a site, plus one for time in the call. The last slot is waiting.
    """

    page: Array  # By step.
    bounds: Array
    slot: Array
    share: Array
    account: Array
    slots: int


class Queue(NamedTuple):
    """The steps that wait, causes before effects."""

    step: Array
    since: Array  # When the comparison begins.
    number: Array  # By step: its place here.


class Tally(NamedTuple):
    time: Array  # By slot.
    used: Array  # How many slots hold time, and then those slots.


class Charges(NamedTuple):
    by_account: Array  # Direct and indirect.
    by_step: Array
    passed: Array  # By wait: the later waiting that it caused.
    rate: Array  # By slot: what each nanosecond of the latecomer's costs, directly and indirectly.


@compiled.hot_kernel
def find_starts(steps: Steps, waits: Queue, landmark: Array) -> None:
    """Set `since`. `landmark` is each step's latest that waits, meets others or opens its lane."""
    for number, wait in enumerate(waits.step):
        waits.since[number] = steps.called[wait]
        if steps.cause[wait] != NONE and steps.pattern[wait] != _LOCK:
            waits.since[number] = min(_last_in_step(steps, wait, landmark), steps.called[wait])


@compiled.step
def _last_in_step(steps: Steps, wait: int, landmark: Array) -> float:
    """When one of the two last waited for the other, or both left the same collective."""
    cause = steps.cause[wait]
    if wait == steps.first[steps.lane[wait]] or cause == steps.first[steps.lane[cause]]:
        return 0.0
    later, other = landmark[wait - 1], landmark[cause - 1]
    for _ in range(_MOST_SYNCHRONISATIONS):
        if _goes_back_first(steps, other, later):
            later, other = other, later
        awaited = steps.cause[later]
        if steps.meeting[later] == steps.meeting[other] != NONE:
            break
        if awaited != NONE and steps.lane[awaited] == steps.lane[other]:
            break
        if later == steps.first[steps.lane[later]]:
            return 0.0
        later = landmark[later - 1]
    return float(steps.ready[later])


@compiled.step
def _goes_back_first(steps: Steps, one: int, other: int) -> bool:
    """The later does. At one instant, a collective stays, as the other lane may yet reach it."""
    if steps.ready[one] != steps.ready[other]:
        return bool(steps.ready[one] > steps.ready[other])
    return bool(steps.meeting[one] < steps.meeting[other])


@compiled.hot_kernel
def classify(
    steps: Steps, books: Books, waits: Queue, late: Tally, own: Tally, of_call: Array, losses: Array
) -> None:
    """Fill `losses` by wait. Its spare last row holds the mix of the latecomer's own waiting."""
    for number, wait in enumerate(waits.step):
        cause, since, until = steps.cause[wait], waits.since[number], steps.ready[wait]
        if cause != NONE and not _repeats(steps, waits, number, number - 1):
            for loss in range(_LOSSES):
                losses[-1, loss] = 0.0
            for step in range(_count(steps, books, cause, since, until, late), cause + 1):
                time = _overlap(steps.called[step], steps.ready[step], since, until)
                for loss in range(_LOSSES if time > 0 else 0):
                    losses[-1, loss] += losses[waits.number[step], loss] * time / late.time[-1]
        if cause != NONE and steps.pattern[wait] != _LOCK:
            _count(steps, books, wait, since, steps.called[wait], own)
            _split(late, own, of_call, losses, number)
        total = 0.0
        for loss in range(_LOSSES):
            total += losses[number, loss]
        if total == 0:
            losses[number, _SERIAL if steps.pattern[wait] == _START else _SYNCHRONISATION] = 1.0
        for loss in range(_LOSSES if total > 0 else 0):
            losses[number, loss] /= total


@compiled.step
def _split(late: Tally, own: Tally, of_call: Array, losses: Array, number: int) -> None:
    """Work that only the latecomer ran is serial, unless the waiter had another job beside it."""
    waiting, only_late, only_own = len(late.time) - 1, 0.0, 0.0
    for slot in _slots(late):
        excess = max(late.time[slot] - own.time[slot], 0.0)
        if slot == waiting:
            for loss in range(_LOSSES):
                losses[number, loss] += excess * losses[-1, loss]
        elif slot % 2:
            losses[number, of_call[slot]] += excess
        elif own.time[slot] < _HARDLY * late.time[slot]:
            only_late += excess
        else:
            losses[number, _IMBALANCE] += excess
    for slot in _slots(own):
        if slot != waiting and slot % 2 == 0 and late.time[slot] < _HARDLY * own.time[slot]:
            only_own += own.time[slot]
    losses[number, _SERIAL if only_own < _HARDLY * only_late else _IMBALANCE] += only_late


@compiled.hot_kernel
def charge(steps: Steps, books: Books, waits: Queue, late: Tally, own: Tally, out: Charges) -> None:
    """Go from the last wait to the first, so that each knows all that it has passed on."""
    first = 0
    for number in range(len(waits.step) - 1, -1, -1):
        wait, since = waits.step[number], waits.since[number]
        cause, until, excess = steps.cause[wait], steps.ready[wait], 0.0
        if cause != NONE:
            if not _repeats(steps, waits, number, number + 1):
                first = _count(steps, books, cause, since, until, late)
            _count(steps, books, wait, since, steps.called[wait], own)
            for slot in _slots(late):
                excess += max(late.time[slot] - own.time[slot], 0.0)
        if excess == 0:  # Nobody else is to blame.
            account = books.account[_call_row(books, wait)]
            out.by_account[account, DIRECT] += until - steps.called[wait]
            out.by_account[account, INDIRECT] += out.passed[number]
        else:
            for slot in _slots(late):
                part = max(1 - own.time[slot] / late.time[slot], 0.0) / excess
                out.rate[slot, DIRECT] += part * (until - steps.called[wait])
                out.rate[slot, INDIRECT] += part * out.passed[number]
        if cause != NONE and not _repeats(steps, waits, number, number - 1):
            for step in range(first, cause + 1):
                _post(steps, books, waits, step, since, until, out)
            for slot in _slots(late):
                out.rate[slot, DIRECT] = out.rate[slot, INDIRECT] = 0.0


@compiled.step
def _post(
    steps: Steps, books: Books, waits: Queue, step: int, since: float, until: float, out: Charges
) -> None:
    """Charge one step of the latecomer at the rates found."""
    waited = _overlap(steps.called[step], steps.ready[step], since, until)
    if waited > 0:
        out.passed[waits.number[step]] += waited * (out.rate[-1, DIRECT] + out.rate[-1, INDIRECT])
    work = _overlap(steps.begin[step], steps.called[step], since, until)
    in_call = _overlap(steps.ready[step], steps.end[step], since, until)
    call = _call_row(books, step)
    for row in range(books.bounds[books.page[step]] if work > 0 else call, call + 1):
        time = in_call if row == call else work * books.share[row]
        for column in (DIRECT, INDIRECT):
            cost = time * out.rate[books.slot[row], column]
            out.by_account[books.account[row], column] += cost
            out.by_step[step] += 0.0 if row == call else cost


@compiled.step
def _count(steps: Steps, books: Books, step: int, since: float, until: float, tally: Tally) -> int:
    """Tally a processor's time from `step` backwards. Returns the first step that has a part."""
    for slot in _slots(tally):
        tally.time[slot] = 0.0
    tally.used[0] = 0
    while True:
        call = _call_row(books, step)
        work = _overlap(steps.begin[step], steps.called[step], since, until)
        for row in range(books.bounds[books.page[step]] if work > 0 else call, call):
            _add(tally, books.slot[row], work * books.share[row])
        _add(tally, books.slots - 1, _overlap(steps.called[step], steps.ready[step], since, until))
        _add(tally, books.slot[call], _overlap(steps.ready[step], steps.end[step], since, until))
        if steps.begin[step] <= since:
            return step
        step -= 1


@compiled.step
def _repeats(steps: Steps, waits: Queue, number: int, other: int) -> bool:
    """Whether two waits look at the same stretch of one latecomer, as in a collective."""
    if not 0 <= other < len(waits.step):
        return False
    one, two = waits.step[number], waits.step[other]
    same_end = steps.cause[one] == steps.cause[two] and steps.ready[one] == steps.ready[two]
    return bool(same_end and waits.since[number] == waits.since[other])


@compiled.step
def _overlap(start: float, end: float, since: float, until: float) -> float:
    return max(min(end, until) - max(start, since), 0.0)


@compiled.step
def _call_row(books: Books, step: int) -> int:
    return int(books.bounds[books.page[step] + 1] - 1)


@compiled.inlined
def _slots(tally: Tally) -> Array:
    return tally.used[1 : tally.used[0] + 1]


@compiled.step
def _add(tally: Tally, slot: int, time: float) -> None:
    if time > 0:
        if tally.time[slot] == 0:
            tally.used[0] += 1
            tally.used[tally.used[0]] = slot
        tally.time[slot] += time
