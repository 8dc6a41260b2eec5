"""Whether the sleeps at one place last until a deadline, and from when that counts."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from simspt.capture.deadlines.timers import TimerKind, Timers
from simspt.support.arrays import Array

_EXACT_NS = 3_000.0  # What rounding to microseconds and to floats leaves of a time.
_AT_ONCE_NS = 50_000.0
_JUST_READ_NS = 300_000.0
_MS = 1e6
_FEWEST, _MOST_TRIED = 3, 48
_MOSTLY = 0.7
_FALLS = -0.5  # The correlation of lengths that make up for the work before them.


class DeadlineSign(IntEnum):
    FIXED = 0
    POSSIBLE = 1
    LIKELY = 2
    SURE = 3


class Pacing(NamedTuple):
    """By sleep."""

    sign: Array
    origin: Array  # When the clock was read from which its deadline counts.
    period: float = np.nan  # Where each turn has a deadline of its own, so long after it began.


class SleepSeries:
    def __init__(self, timers: Timers, reads: Array, nap: float = 0.0) -> None:
        """`reads` has the latest readings of the clock before each was set.

        With a `nap`, each stands for several of that length.
        """
        self._timers, self._reads, asked = timers, reads, timers.asked
        is_absolute = timers.kind == TimerKind.ABSOLUTE
        self._woke = np.append(np.nan, timers.until[:-1])
        has_read = timers.set_at - reads[:, 0] < np.maximum(_JUST_READ_NS, asked / 20)
        self._knows_time = is_absolute | has_read
        # A time may be only a length, added to the reading before it.
        self._may_be_length = is_absolute & (timers.set_at - reads[:, 0] < _AT_ONCE_NS)
        # A length counts from the reading that it was worked out from.
        self._due = np.where(has_read & ~is_absolute, reads[:, 0], timers.set_at) + asked
        starts = np.column_stack([reads, self._woke])
        self._starts = np.where(starts < (self._due - asked - _AT_ONCE_NS)[:, None], starts, np.nan)
        self._is_coarse = bool(nap) or not (asked % _MS).any()
        self._may_round = (
            timers.caller[0] > 0 or (timers.kind == TimerKind.POLL).any()
        )  # Python's sleeps do not.
        self._spread = float(np.median(np.abs(asked - np.median(asked))))
        self._error = 1.1 * (nap or _MS) if self._is_coarse else max(_EXACT_NS, self._spread / 10)

    def pace(self) -> Pacing:
        asked = self._timers.asked
        fixed = Pacing(np.full(len(asked), DeadlineSign.FIXED), self._timers.set_at)
        if not self._knows_time.any() or (_is_round(asked).all() and not self._may_round):
            return fixed
        if self._adds_one_length():
            return fixed
        if len(asked) > 1 and np.ptp(asked) < 2:
            return self._of_one_length() or fixed
        fits = [*filter(None, (self._on_grid(), self._by_turn()))]
        if not fits:
            return self._irregular() or fixed
        pace = min(fits, key=lambda fit: fit[0])[1]
        if self._is_coarse:  # Whole milliseconds fit more easily.
            most = DeadlineSign.SURE if len(asked) > 2 * _FEWEST else DeadlineSign.LIKELY
            most = most if self._falls() else DeadlineSign.POSSIBLE
            pace = pace._replace(sign=np.minimum(pace.sign, most))
        return pace

    def _adds_one_length(self) -> bool:
        lengths = (self._due - self._reads[:, 0])[self._may_be_length]
        if len(lengths) < max(_FEWEST, _MOSTLY * len(self._due)):
            return False
        return bool(np.median(np.abs(lengths - np.median(lengths))) < _EXACT_NS / 20)

    def _falls(self) -> bool:
        """Whether the lengths fall as the time before them rises."""
        awake, asked = (self._timers.set_at - self._woke)[1:], self._timers.asked[1:]
        if len(asked) < 2 or not np.ptp(asked) or not np.ptp(awake):
            return False
        ranks = np.array([np.unique(each, return_inverse=True)[1] for each in (awake, asked)])
        return bool(np.corrcoef(ranks)[0, 1] < _FALLS)

    def _of_one_length(self) -> Pacing | None:
        """C that counts in whole milliseconds asks for the same if its work is steady."""
        timers = self._timers
        if not self._is_coarse or timers.caller[0] < 0 or (timers.kind > TimerKind.POLL).any():
            return None
        for start in self._starts[:, :-1].T[::-1]:
            is_in_turn = ~(start < self._woke) & ~np.isnan(start)
            if is_in_turn.all() and not np.ptp((self._reads[:, 0] - start) // _MS):
                return Pacing(self._knows_time * DeadlineSign.POSSIBLE, start)
        return None

    def _on_grid(self) -> tuple[float, Pacing] | None:
        """Deadlines that are whole periods apart, and by how much they usually miss that."""
        due, steps = self._due, np.diff(self._due)
        if len(due) < _FEWEST or (shortest := np.quantile(steps, 0.1)) < 4 * self._error:
            return None
        period = np.median(steps[steps < 1.5 * shortest])
        turns = np.rint(steps / period)
        miss = np.abs(steps - turns * period)
        follows = (miss < self._error) & (turns > 0)
        if follows.mean() < _MOSTLY:
            return None
        begins, misfit = np.append(True, ~follows), np.median(miss)
        run, first = np.cumsum(begins) - 1, np.flatnonzero(begins)
        if self._is_coarse:  # Their errors do not add up, as those of turns would.
            period = steps[follows].sum() / turns[follows].sum()
            drift = due - due[first][run] - np.append(0, np.cumsum(turns)) * period
            drift += np.append(0, np.cumsum(turns))[first][run] * period
            if (misfit := np.ptp(drift)) > 2 * self._error:
                return None
        ahead = due[first, None] - self._starts[first, :-1]
        is_origin = np.abs(ahead - np.rint(ahead / period).clip(1) * period) < self._error
        is_origin &= ~(self._starts[first, :-1] < self._woke[first, None] - period)
        found = self._starts[first, is_origin.argmax(axis=1)]
        origin = np.where(is_origin.any(axis=1), found, due[first] - period)
        # A helper may serve fixed sleeps too.
        is_alone = (np.bincount(run) == 1)[run] & _is_round(self._timers.asked)
        sign = np.where(is_alone & ~self._is_coarse, DeadlineSign.FIXED, DeadlineSign.SURE)
        pace = Pacing(sign, np.minimum(origin[run], self._timers.set_at))
        return float(misfit), pace

    def _by_turn(self) -> tuple[float, Pacing] | None:
        """Deadlines that are each one period after some reading of the clock."""
        if len(self._due) < _FEWEST:
            return None
        ahead = self._due[:, None] - self._starts
        tried = ahead[np.linspace(1, len(ahead) - 1, min(len(ahead) - 1, _MOST_TRIED)).astype(int)]
        periods = np.unique(tried[[0, len(tried) // 2, -1]])
        periods = periods[periods > 0]
        if not len(periods):
            return None
        misses = np.nan_to_num(np.abs(tried - periods[:, None, None]), nan=np.inf).min(axis=2)
        usual = np.quantile(misses, _MOSTLY, axis=1, method="higher")
        # A steady loop fits the readings of earlier turns nearly as well.
        best = np.argmax(usual <= usual.min() + (self._error if self._is_coarse else _EXACT_NS))
        miss = np.nan_to_num(np.abs(ahead - periods[best]), nan=np.inf)
        miss[:, -1] += _EXACT_NS / 2  # A reading just after the last sleep goes before its end.
        origin, miss = self._starts[np.arange(len(miss)), miss.argmin(axis=1)], miss.min(axis=1)
        if (miss < self._error).sum() < max(_FEWEST, _MOSTLY * len(miss)):
            return None
        is_fixed = (miss >= self._error) & _is_round(self._timers.asked) & (not self._is_coarse)
        origin = np.where(miss < self._error, origin, self._due - periods[best])
        sign = np.where(is_fixed, DeadlineSign.FIXED, DeadlineSign.SURE)
        pace = Pacing(sign, np.minimum(origin, self._timers.set_at), periods[best])
        spread = np.ptp((self._due - origin)[miss < self._error])
        return float(spread if self._is_coarse else np.median(miss)), pace

    def _irregular(self) -> Pacing | None:
        """A single deadline, or a timetable. People write those in whole milliseconds."""
        timers, asked = self._timers, self._timers.asked
        is_chosen = _is_round(asked, below=_AT_ONCE_NS / 2 * (self._spread < _AT_ONCE_NS / 2))
        may_be = self._knows_time & (~is_chosen | (self._is_coarse and len(asked) >= _FEWEST))
        starts = np.column_stack(
            [self._starts[:, :-1], np.tile(self._starts[0, :-1], (len(asked), 1))]
        )
        ahead = self._due[:, None] - starts
        is_whole = (np.abs(ahead - np.rint(ahead / _MS) * _MS) < _EXACT_NS / 2) & ~is_chosen[
            :, None
        ]
        is_steady = len(asked) >= _FEWEST and self._spread < _AT_ONCE_NS / 2 and not self._is_coarse
        if not may_be.any() or is_steady:
            return None
        # The reading that explains the most of them.
        times, which = np.unique(starts[is_whole], return_inverse=True)
        votes = np.zeros(starts.shape)
        votes[is_whole] = np.bincount(which, minlength=len(times))[which]
        found, votes = starts[np.arange(len(asked)), votes.argmax(axis=1)], votes.max(axis=1)
        is_shown = (votes > 0) & ((votes > 0).mean() > _MOSTLY)
        first = np.nan_to_num(np.fmin.reduce(self._starts[0, :2]), nan=timers.set_at[0])
        is_likely = (timers.kind == TimerKind.ABSOLUTE) & ~self._may_be_length
        is_likely |= len(asked) > 2 * _FEWEST and self._falls()
        sign = np.select(
            [is_shown & (votes >= _FEWEST), is_shown, may_be & is_likely, may_be],
            [DeadlineSign.SURE, DeadlineSign.LIKELY, DeadlineSign.LIKELY, DeadlineSign.POSSIBLE],
        )
        return Pacing(sign, np.where(is_shown, found, first))


def joined_naps(timers: Timers) -> tuple[Array, Timers, float] | None:
    """Naps of one length, each after a look at the clock, as one sleep for each run of them.

    With the first row of each, and the time from one nap to the next.
    """
    if np.ptp(timers.asked) > 1 or (timers.kind >= TimerKind.OF_LOOP).any():
        return None
    awake = timers.since[1:] - timers.until[:-1]
    follows = awake < np.maximum(timers.asked[0] / 5, 2 * _AT_ONCE_NS)
    first = np.flatnonzero(np.append(True, ~follows))
    count = np.diff(first, append=len(timers.asked))
    if len(first) < _FEWEST or not np.ptp(count) or np.median(count) < 2:
        return None
    runs, until = timers.take(first), timers.until[first + count - 1]
    nap = float(np.median(np.diff(timers.until)[follows]))
    return first, runs._replace(asked=until - runs.set_at - nap / 2, until=until), nap


def _is_round(length: Array, below: float = 0.0) -> Array:
    """A library takes the time that it has used itself off a time-out, which is then `below` it."""
    return np.asarray((np.ceil((length - 2) / 1e5) * 1e5 - length) <= 2 + below)


def skipped_sleeps(timers: Timers, reads: Array, pace: Pacing) -> tuple[Array, Array, Array]:
    """Turns that took longer than their period: the sleep after each, and its beginning and end.

    Every turn reads the clock equally often, so they show in the readings between two sleeps.
    """
    is_new = reads > np.append(np.inf, timers.set_at[:-1])[:, None]
    is_new[0] = ~np.isnan(reads[0])
    count, column = is_new.sum(axis=1), (reads > pace.origin[:, None]).sum(axis=1)
    each = max(int(np.quantile(count[1:], 0.2, method="lower")), 1)
    row, turn = np.indices((len(reads), reads.shape[1] // each)).reshape(2, -1)
    begins = column[row] + (turn + 1) * each
    row, begins = (column[begins < count[row]] for column in (row, begins))
    began, ended = reads[row, begins], reads[row, begins - each]
    is_long = (ended - began > pace.period) & (pace.sign[row] >= DeadlineSign.LIKELY)
    is_long &= (row == 0) | (count[row] % each == 0)
    return row[is_long], began[is_long], ended[is_long]
