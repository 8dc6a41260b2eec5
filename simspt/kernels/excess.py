"""Delay analysis, after Scalasca's: what a latecomer did for longer than the one who waited for it.

These are the rules. tests/explain/naive.py restates them slowly, under the same names.

- The interval: the two are compared from when they were last in step, which is when one waited for
  the other or both left one collective. A wait for a lock is compared over its own length.
- The excess: by slot, the time that the latecomer spent in the interval beyond the waiter's.
- Direct cost: a wait is shared among the slots in proportion to their excess. Where there is none,
  the waiter's own call bears it.
- Indirect cost: what falls to the latecomer's waiting is passed on to the causes of that.
- The kind of loss: excess in a call is communication, synchronisation or storage, and excess
  waiting is of the kinds that it was itself. Excess work is imbalance, or serial if the waiter had
  no such work.

Blocks only make the sums fast, and change no answer.
"""

import math
from enum import IntEnum
from typing import NamedTuple

from simspt.kernels import jit as compiled
from simspt.support.arrays import NONE, Array

# Two ranks that seldom meet are compared over this many of their waits and collectives at most.
_MOST_SYNCHRONISATIONS = 64
# One side does not run a site, or has no job of its own, below this share of the other's time.
_HARDLY = 0.1
FAN = 16  # Steps in the smallest block, and blocks in the next larger.


class Pattern(IntEnum):
    LATE_SENDER = 0
    LATE_RECEIVER = 1
    COLLECTIVE = 2
    LOCK = 3
    THREAD = 4  # A fork, a join or a signal.
    DEPENDENCY = 5  # Of a task on another.
    START = 6  # The processor has not begun.
    FINISH = 7  # It has ended, and others have not.


class Steps(NamedTuple):
    """A step computes from `begin`, waits from `called`, and is in its call from `ready` to `end`.

    Steps are sorted by processor, or lane. An idle step lies between operations; its `op` is the
    one that its waiting is listed under, or NONE.
    """

    first: Array  # By lane, and lastly the number of steps.
    rank: Array  # By lane.
    lane: Array
    op: Array
    is_idle: Array
    begin: Array
    called: Array
    ready: Array
    end: Array
    cause: Array  # The step of another lane that ends the waiting, or NONE.
    pattern: Array
    meeting: Array  # The collective that brings this lane into step with others, or NONE.
    synchronises: Array  # Whether the call moves no data.
    queued_step: Array  # The steps whose calls queue for shared hardware, and for how long.
    queued_time: Array


class Loss(IntEnum):
    LOAD_IMBALANCE = 0
    INSUFFICIENT_PARALLELISM = 1
    SYNCHRONISATION = 2
    COMMUNICATION = 3
    STORAGE = 4


_IMBALANCE, _SERIAL, _SYNCHRONISATION, *_ = map(int, Loss)
_LOSSES, _LOCK, _START = len(Loss), int(Pattern.LOCK), int(Pattern.START)
DIRECT, INDIRECT = range(2)


class Blocks(NamedTuple):
    """Sums over aligned runs of steps that lie wholly inside some comparison.

    A root that serves its peers in turn is compared with each over the whole round. Step by step,
    that would be quadratic in the ranks.
    """

    number: Array  # By `_middle`, or NONE.
    last: Array  # By block: its last step, its number of steps, and its first row.
    size: Array
    bounds: Array
    slot: Array  # By row.
    time: Array
    rate: Array  # By row: as in DelayCosts, until it is charged to the steps.
    passing: Array  # What each nanosecond of the block's waiting has caused.
    losses: Array  # Its waiting by kind of Loss; NaN until asked for.


class StepProfiles(NamedTuple):
    """How each kind of step on each rank spends time: rows for its work, and one for its call.

    A slot is twice a site, plus one for time in the call. The last slot is waiting.
    """

    kind: Array  # By step.
    bounds: Array  # By kind: its first row.
    slot: Array  # By row.
    share: Array  # By row: its part of the step's work.
    account: Array  # By row: a number for the slot on this rank.
    slots: int
    blocks: Blocks


class WaitStates(NamedTuple):
    """The steps that wait, causes before effects."""

    step: Array
    since: Array  # When the interval begins.
    number: Array  # By step: its place here.


class TimeProfile(NamedTuple):
    """How one processor spent an interval."""

    time: Array  # By slot.
    used: Array  # How many slots hold time, and then those slots.


class DelayCosts(NamedTuple):
    by_account: Array  # Direct and indirect.
    by_step: Array  # What each step's computation caused.
    passed: Array  # By wait: the later waiting that it caused.
    rate: Array  # By slot: what each nanosecond of the latecomer's costs, directly and indirectly.


# The interval


@compiled.hot_kernel
def find_intervals(steps: Steps, waits: WaitStates, landmark: Array) -> None:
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


@compiled.step
def _same_interval(steps: Steps, waits: WaitStates, number: int, other: int) -> bool:
    """Whether two waits look at the same stretch of one latecomer, as in a collective."""
    if not 0 <= other < len(waits.step):
        return False
    one, two = waits.step[number], waits.step[other]
    same_end = steps.cause[one] == steps.cause[two] and steps.ready[one] == steps.ready[two]
    return bool(same_end and waits.since[number] == waits.since[other])


# The excess


@compiled.step
def _excess(late: TimeProfile, own: TimeProfile, slot: int) -> float:
    return float(max(late.time[slot] - own.time[slot], 0.0))


@compiled.step
def _profile_interval(
    steps: Steps,
    profiles: StepProfiles,
    step: int,
    since: float,
    until: float,
    profile: TimeProfile,
) -> int:
    """Sum a processor's time from `step` backwards. Returns the first step that has a part."""
    _clear(profile)
    blocks = profiles.blocks
    while True:
        size = _stride(steps, step, since, until)
        if size > 1:
            block = blocks.number[_middle(step, size)]
            for row in range(blocks.bounds[block], blocks.bounds[block + 1]):
                _add(profile, blocks.slot[row], blocks.time[row])
        else:
            _add_step(steps, profiles, step, since, until, profile)
        if steps.begin[step] <= since:
            return step
        step -= size


@compiled.step
def _add_step(
    steps: Steps,
    profiles: StepProfiles,
    step: int,
    since: float,
    until: float,
    profile: TimeProfile,
) -> None:
    call = _call_row(profiles, step)
    work = _overlap(steps.begin[step], steps.called[step], since, until)
    for row in range(profiles.bounds[profiles.kind[step]] if work > 0 else call, call):
        _add(profile, profiles.slot[row], work * profiles.share[row])
    _add(profile, profiles.slots - 1, _overlap(steps.called[step], steps.ready[step], since, until))
    _add(profile, profiles.slot[call], _overlap(steps.ready[step], steps.end[step], since, until))


@compiled.step
def _add(profile: TimeProfile, slot: int, time: float) -> None:
    if time > 0:
        if profile.time[slot] == 0:
            profile.used[0] += 1
            profile.used[profile.used[0]] = slot
        profile.time[slot] += time


@compiled.step
def _clear(profile: TimeProfile) -> None:
    for slot in _slots(profile):
        profile.time[slot] = 0.0
    profile.used[0] = 0


@compiled.inlined
def _slots(profile: TimeProfile) -> Array:
    return profile.used[1 : profile.used[0] + 1]


@compiled.step
def _overlap(start: float, end: float, since: float, until: float) -> float:
    return max(min(end, until) - max(start, since), 0.0)


@compiled.step
def _call_row(profiles: StepProfiles, step: int) -> int:
    return int(profiles.bounds[profiles.kind[step] + 1] - 1)


# Direct and indirect cost


@compiled.hot_kernel
def charge(
    steps: Steps,
    profiles: StepProfiles,
    waits: WaitStates,
    late: TimeProfile,
    own: TimeProfile,
    costs: DelayCosts,
) -> None:
    """Go from the last wait to the first, so that each knows all that it has passed on.

    Waits that look at the same interval add up their rates, and the latecomer is charged once.
    """
    first = 0
    for number in range(len(waits.step) - 1, -1, -1):
        wait, since = waits.step[number], waits.since[number]
        cause, until, excess = steps.cause[wait], steps.ready[wait], 0.0
        waited = until - steps.called[wait]
        costs.passed[number] += waited * _deferred_rate(profiles.blocks, wait)
        if cause != NONE:
            if not _same_interval(steps, waits, number, number + 1):
                first = _profile_interval(steps, profiles, cause, since, until, late)
            _profile_interval(steps, profiles, wait, since, steps.called[wait], own)
            for slot in _slots(late):
                excess += _excess(late, own, slot)
        if excess == 0:
            own_call = profiles.account[_call_row(profiles, wait)]
            costs.by_account[own_call, DIRECT] += waited
            costs.by_account[own_call, INDIRECT] += costs.passed[number]
        else:
            _share_by_excess(late, own, excess, waited, costs.passed[number], costs.rate)
        if cause != NONE and not _same_interval(steps, waits, number, number - 1):
            _charge_interval(steps, profiles, waits, number, first, costs)
            for slot in _slots(late):
                costs.rate[slot, DIRECT] = costs.rate[slot, INDIRECT] = 0.0


@compiled.step
def _share_by_excess(
    late: TimeProfile, own: TimeProfile, excess: float, waited: float, passed: float, rate: Array
) -> None:
    """Add to what each nanosecond of the latecomer's costs."""
    for slot in _slots(late):
        part = max(1 - own.time[slot] / late.time[slot], 0.0) / excess
        rate[slot, DIRECT] += part * waited
        rate[slot, INDIRECT] += part * passed


@compiled.step
def _charge_interval(
    steps: Steps,
    profiles: StepProfiles,
    waits: WaitStates,
    number: int,
    first: int,
    costs: DelayCosts,
) -> None:
    """Charge the latecomer's steps, back to `first`. Whole blocks are left to `settle_blocks`."""
    wait, blocks = waits.step[number], profiles.blocks
    step, since, until = steps.cause[wait], waits.since[number], steps.ready[wait]
    while step >= first:
        size = _stride(steps, step, since, until)
        if size > 1:
            _defer(blocks, blocks.number[_middle(step, size)], costs.rate)
        else:
            _charge_step(steps, profiles, waits, step, since, until, costs)
        step -= size


@compiled.step
def _charge_step(
    steps: Steps,
    profiles: StepProfiles,
    waits: WaitStates,
    step: int,
    since: float,
    until: float,
    costs: DelayCosts,
) -> None:
    """Charge one step of the latecomer at the rates found."""
    waited = _overlap(steps.called[step], steps.ready[step], since, until)
    if waited > 0:
        costs.passed[waits.number[step]] += waited * (
            costs.rate[-1, DIRECT] + costs.rate[-1, INDIRECT]
        )
    work = _overlap(steps.begin[step], steps.called[step], since, until)
    in_call = _overlap(steps.ready[step], steps.end[step], since, until)
    call = _call_row(profiles, step)
    for row in range(profiles.bounds[profiles.kind[step]] if work > 0 else call, call + 1):
        time = in_call if row == call else work * profiles.share[row]
        for column in (DIRECT, INDIRECT):
            cost = time * costs.rate[profiles.slot[row], column]
            costs.by_account[profiles.account[row], column] += cost
            costs.by_step[step] += 0.0 if row == call else cost


# The kind of loss


@compiled.hot_kernel
def classify(
    steps: Steps,
    profiles: StepProfiles,
    waits: WaitStates,
    late: TimeProfile,
    own: TimeProfile,
    loss_of_call: Array,
    losses: Array,
) -> None:
    """Fill `losses` by wait. Its spare last row holds the mix of the latecomer's own waiting."""
    for number, wait in enumerate(waits.step):
        cause, since, until = steps.cause[wait], waits.since[number], steps.ready[wait]
        if cause != NONE and not _same_interval(steps, waits, number, number - 1):
            first = _profile_interval(steps, profiles, cause, since, until, late)
            _mix_own_waiting(steps, profiles.blocks, waits, first, cause, since, until, losses)
            _divide(losses, -1, late.time[-1])
        if cause != NONE and steps.pattern[wait] != _LOCK:
            _profile_interval(steps, profiles, wait, since, steps.called[wait], own)
            _classify_excess(late, own, loss_of_call, losses, number)
        total = 0.0
        for loss in range(_LOSSES):
            total += losses[number, loss]
        if total == 0:  # A lock, a late start, or a wait without any excess.
            losses[number, _SERIAL if steps.pattern[wait] == _START else _SYNCHRONISATION] = 1.0
        _divide(losses, number, total)


@compiled.step
def _divide(losses: Array, row: int, total: float) -> None:
    for loss in range(_LOSSES if total > 0 else 0):
        losses[row, loss] /= total


@compiled.step
def _classify_excess(
    late: TimeProfile, own: TimeProfile, loss_of_call: Array, losses: Array, number: int
) -> None:
    """Work that only the latecomer ran is serial, unless the waiter had another job beside it."""
    waiting, only_late, only_own = len(late.time) - 1, 0.0, 0.0
    for slot in _slots(late):
        excess = _excess(late, own, slot)
        if slot == waiting:
            for loss in range(_LOSSES):
                losses[number, loss] += excess * losses[-1, loss]
        elif slot % 2:
            losses[number, loss_of_call[slot]] += excess
        elif own.time[slot] < _HARDLY * late.time[slot]:
            only_late += excess
        else:
            losses[number, _IMBALANCE] += excess
    for slot in _slots(own):
        if slot != waiting and slot % 2 == 0 and late.time[slot] < _HARDLY * own.time[slot]:
            only_own += own.time[slot]
    losses[number, _SERIAL if only_own < _HARDLY * only_late else _IMBALANCE] += only_late


@compiled.step
def _mix_own_waiting(
    steps: Steps,
    blocks: Blocks,
    waits: WaitStates,
    first: int,
    step: int,
    since: float,
    until: float,
    losses: Array,
) -> None:
    """Put the waiting of the steps from `first` to `step` in the last row of `losses`."""
    for loss in range(_LOSSES):
        losses[-1, loss] = 0.0
    while step >= first:
        size = _stride(steps, step, since, until)
        block = blocks.number[_middle(step, size)] if size > 1 else NONE
        for loss in range(_LOSSES):
            time = math.nan if block == NONE else blocks.losses[block, loss]
            if math.isnan(time):
                time = 0.0
                for each in range(step + 1 - size, step + 1):
                    waited = _overlap(steps.called[each], steps.ready[each], since, until)
                    time += losses[waits.number[each], loss] * waited if waited > 0 else 0.0
            if block != NONE:
                blocks.losses[block, loss] = time
            losses[-1, loss] += time
        step -= size


# Blocks


@compiled.hot_kernel
def find_blocks(steps: Steps, waits: WaitStates, size_at: Array) -> None:
    """Set `size_at`, by `_middle`, for each block that a comparison will use."""
    for number, wait in enumerate(waits.step):
        cause, since = steps.cause[wait], waits.since[number]
        if cause == NONE:
            continue
        if not _same_interval(steps, waits, number, number - 1):
            _mark_blocks(steps, cause, since, steps.ready[wait], size_at)
        _mark_blocks(steps, wait, since, steps.called[wait], size_at)


@compiled.step
def _mark_blocks(steps: Steps, step: int, since: float, until: float, size_at: Array) -> None:
    while steps.begin[step] > since:
        size = _stride(steps, step, since, until)
        if size > 1:
            size_at[_middle(step, size)] = size
        step -= size


@compiled.step
def _stride(steps: Steps, step: int, since: float, until: float) -> int:
    """The size of the largest block that ends with `step` and lies between the times, or 1."""
    size = 1
    while (step + 1) % (size * FAN) == 0 and steps.end[step] <= until:
        first = step + 1 - size * FAN
        if steps.lane[first] != steps.lane[step] or steps.begin[first] <= since:
            break
        size *= FAN
    return size


@compiled.step
def _middle(step: int, size: int) -> int:
    """Names the block of `size` that holds `step`. No two blocks have the same middle."""
    return (2 * (step - step % size) + size) // FAN


@compiled.hot_kernel
def fill_blocks(steps: Steps, profiles: StepProfiles, profile: TimeProfile) -> None:
    blocks, row = profiles.blocks, 0
    for block, last in enumerate(blocks.last):
        _clear(profile)
        for step in range(last + 1 - blocks.size[block], last + 1):
            _add_step(steps, profiles, step, -math.inf, math.inf, profile)
        for slot in _slots(profile):
            blocks.slot[row], blocks.time[row] = slot, profile.time[slot]
            row += 1
        blocks.bounds[block + 1] = row


@compiled.step
def _defer(blocks: Blocks, block: int, rate: Array) -> None:
    blocks.passing[block] += rate[-1, DIRECT] + rate[-1, INDIRECT]
    for row in range(blocks.bounds[block], blocks.bounds[block + 1]):
        for column in (DIRECT, INDIRECT):
            blocks.rate[row, column] += rate[blocks.slot[row], column]


@compiled.step
def _deferred_rate(blocks: Blocks, step: int) -> float:
    """What the blocks around `step` owe for each nanosecond of its waiting."""
    rate, size = 0.0, FAN
    while _middle(step, size) < len(blocks.number):
        block = blocks.number[_middle(step, size)]
        rate += 0.0 if block == NONE else blocks.passing[block]
        size *= FAN
    return rate


@compiled.hot_kernel
def settle_blocks(
    steps: Steps, profiles: StepProfiles, waits: WaitStates, costs: DelayCosts
) -> None:
    """Charge the steps of each block at the rates that `charge` deferred."""
    blocks = profiles.blocks
    for block, last in enumerate(blocks.last):
        rows = range(blocks.bounds[block], blocks.bounds[block + 1])
        for row in rows:
            for column in (DIRECT, INDIRECT):
                costs.rate[blocks.slot[row], column] = blocks.rate[row, column]
        for step in range(last + 1 - blocks.size[block], last + 1):
            _charge_step(steps, profiles, waits, step, -math.inf, math.inf, costs)
        for row in rows:
            costs.rate[blocks.slot[row], DIRECT] = costs.rate[blocks.slot[row], INDIRECT] = 0.0
