"""Which calls of one rank are the same as which of another, by their order, kind, size and time."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from simspt.graph.columns import Table, column
from simspt.graph.gpu_tables import CLOCK_SKEW_NS
from simspt.support.arrays import NONE, Array, distinct, lookup

_DRIFT = 50e-6  # Of two hosts' clocks, at worst.
_JITTER_NS = 5e3  # What is left between clocks once they are aligned.
_NEIGHBOURS = np.arange(-3, 3)
_SAMPLED = 256
_OFFSETS_TRIED = 64  # On each side of a guess.
_MOSTLY = 0.9
_APART = 0.6  # The worth of a pair that does not overlap, beside one that does.


@dataclass(frozen=True, eq=False)
class CallSpans(Table):
    """Some calls of one rank, in the order in which they were issued. NONE fits anything."""

    row: Array = column(np.int64)
    start: Array = column(np.float64)
    end: Array = column(np.float64)
    meets: Array = column(np.bool_)  # It cannot end before its partners have started.
    size: Array = column(np.int64, NONE)
    kind: Array = column(np.int8, NONE)
    group: Array = column(np.int32, NONE)
    sequence: Array = column(np.int64, NONE)

    def later(self, by: Array | float) -> Self:
        return replace(self, start=self.start + by, end=self.end + by)


class Agreement(NamedTuple):
    """How well the calls of one rank that meet others fit those of a second rank."""

    calls: int  # Within the second's window.
    paired: int
    offset: float = 0.0  # The median of how much later the first's end.
    miss: float = np.inf  # The ends of four in five pairs are closer than this.
    length: float = 0.0  # The median of the shorter call of each pair.

    @property
    def holds(self) -> bool:
        return self.paired > 0 and self.paired >= _MOSTLY * self.calls

    @property
    def is_tight(self) -> bool:
        """Two runs of one program differ by more."""
        return self.holds and self.miss <= CLOCK_SKEW_NS / 2 + 0.1 * self.length


def agreement(ours: CallSpans, theirs: CallSpans, skew: float = CLOCK_SKEW_NS) -> Agreement:
    inside = (ours.end >= theirs.start.min()) & (ours.start <= theirs.end.max())
    rows = np.flatnonzero(ours.meets & inside)
    rows = rows[:: len(rows) // _SAMPLED + 1]
    our, their = np.broadcast_arrays(rows[:, None], _nearest(ours.end[rows], theirs))
    fits = _are_alike(ours, our, theirs, their) & _overlap(ours, our, theirs, their, skew)
    # At an edge, the partner may have been cut off.
    is_due = (ours.start[rows] >= theirs.start.min()) & (ours.end[rows] <= theirs.end.max())
    if not (paired := fits.any(axis=1)).any():
        return Agreement(int(is_due.sum()), 0)
    best = np.where(fits, np.abs(ours.end[our] - theirs.end[their]), np.inf).argmin(axis=1)
    our, their = rows[paired], their[paired, best[paired]]
    apart = ours.end[our] - theirs.end[their]
    length = np.minimum((ours.end - ours.start)[our], (theirs.end - theirs.start)[their])
    miss = np.quantile(np.abs(apart), 0.8)
    return Agreement(
        int((is_due | paired).sum()), len(our), np.median(apart), miss, np.median(length)
    )


def is_one_group(ours: CallSpans, theirs: CallSpans) -> bool:
    """Whether nothing speaks against it. Groups that run in step nearly overlap too."""
    found = agreement(ours, theirs)
    if not found.holds:
        return not found.calls
    centred = theirs.later(np.clip(found.offset, -CLOCK_SKEW_NS, CLOCK_SKEW_NS))
    return any(agreement(ours, side, _JITTER_NS).holds for side in (theirs, centred))


def best_offset(ours: CallSpans, theirs: CallSpans) -> tuple[float, Agreement]:
    """What to add to their clock so that most calls pair, and end closest together."""
    ours = ours.take(ours.meets)
    best, least = (0.0, Agreement(0, 0)), min(len(ours), theirs.meets.sum(), _SAMPLED // 2) / 2
    for probe in distinct(len(ours) * np.arange(1, 4) // 4).tolist() if len(ours) else ():
        like = np.flatnonzero(_are_alike(ours, probe, theirs, slice(None)))
        offsets = ours.end[probe] - theirs.end[like]
        # The clocks nearly agree, or else the windows do.
        for distance in (np.abs(offsets), np.abs(like / len(theirs) - probe / len(ours))):
            for offset in offsets[np.argsort(distance)[:_OFFSETS_TRIED]].tolist():
                if (found := agreement(ours, theirs.later(offset))).holds:
                    found = agreement(ours, theirs.later(offset := offset + found.offset))
                if found.paired >= least and _merit(offset, found) > _merit(*best):
                    best = offset, found
        if best[1].is_tight:
            break
    return best


def _merit(offset: float, found: Agreement) -> tuple[bool, float, float]:
    return found.holds, found.paired / (1 + found.miss / CLOCK_SKEW_NS), -abs(offset)


def pair_in_order(ours: CallSpans, theirs: CallSpans) -> tuple[Array, Array]:
    """The `row` of both sides of as many pairs as keep the order of both.

    Windows begin and end at different calls, and profilers lose records, so some stay single.
    """
    if not len(ours) or not len(theirs):
        return ours.row[:0], theirs.row[:0]
    our, their = _candidates(ours, theirs)
    overlap = _overlap(ours, our, theirs, their)
    is_numbered = (ours.sequence[our] != NONE) & (theirs.sequence[their] != NONE)
    may_be_apart = is_numbered | ~(ours.meets[our] | theirs.meets[their])
    fits = _are_alike(ours, our, theirs, their) & (overlap | may_be_apart)
    our, their, overlap = our[fits], their[fits], overlap[fits]
    chain = heaviest_chain(our, their, _worth(ours.end[our] - theirs.end[their], overlap))
    return ours.row[our[chain]], theirs.row[their[chain]]


def pair_messages(sends: CallSpans, receives: CallSpans) -> tuple[Array, Array]:
    """Likewise, but a message that is buffered may be received at any time after it was sent."""
    if not len(sends) or not len(receives):
        return sends.row[:0], receives.row[:0]
    send, receive = _candidates(sends, receives)
    overlap = _overlap(sends, send, receives, receive)
    is_buffered = ~sends.meets[send] & (sends.start[send] <= receives.end[receive])
    fits = _are_alike(sends, send, receives, receive) & (overlap | is_buffered)
    send, receive, overlap = send[fits], receive[fits], overlap[fits]
    chain = heaviest_chain(send, receive, _worth(sends.end[send] - receives.end[receive], overlap))
    return sends.row[send[chain]], receives.row[receive[chain]]


def overlapping_pairs(ours: CallSpans, theirs: CallSpans) -> tuple[Array, Array]:
    """The rows of those that are alike and overlap, among the few that end near each other."""
    if not len(ours) or not len(theirs):
        return ours.row[:0], theirs.row[:0]
    our, their = _candidates(ours, theirs)
    fits = _are_alike(ours, our, theirs, their) & _overlap(ours, our, theirs, their)
    return ours.row[our[fits]], theirs.row[their[fits]]


def _worth(apart: Array, overlap: Array) -> Array:
    """Calls that end together are worth a little more than those that only touch."""
    return np.asarray(np.where(overlap, 1, _APART) + 0.2 / (1 + np.abs(apart) / CLOCK_SKEW_NS))


def _candidates(ours: CallSpans, theirs: CallSpans) -> tuple[Array, Array]:
    """Pairs that end near each other, have one number, or are as far apart as earlier pairs."""
    rows, near = np.arange(len(ours)), _nearest(ours.end, theirs)
    fits = _are_alike(ours, rows[:, None], theirs, near)
    fits &= _overlap(ours, rows[:, None], theirs, near)
    is_anchor = ours.meets & (fits.sum(axis=1) == 1)
    anchors = np.flatnonzero(is_anchor)
    shifts = np.r_[
        0, near[anchors, fits[anchors].argmax(axis=1)] - anchors, len(theirs) - len(ours)
    ]
    order = np.argsort(theirs.sequence, kind="stable")
    numbered = lookup(order, np.searchsorted(theirs.sequence[order], ours.sequence, "right") - 1)
    before = is_anchor.cumsum()
    their = np.column_stack([near, numbered, rows + shifts[before], rows + shifts[before + 1]])
    pairs = distinct(rows[:, None] * len(theirs) + their.clip(0, len(theirs) - 1))
    return pairs // len(theirs), pairs % len(theirs)


def _nearest(end: Array, theirs: CallSpans) -> Array:
    """For each time, the calls that ended around it."""
    order = np.argsort(theirs.end, kind="stable")
    place = np.searchsorted(theirs.end[order], end)[:, None] + _NEIGHBOURS
    return np.asarray(order[place.clip(0, len(order) - 1)])


def _are_alike(ours: CallSpans, our: Array | int, theirs: CallSpans, their: Array | slice) -> Array:
    alike = np.array(True)
    for name in ("kind", "size", "group", "sequence"):
        one, other = getattr(ours, name)[our], getattr(theirs, name)[their]
        alike = alike & ((one == other) | (one == NONE) | (other == NONE))
    return alike


def _overlap(
    ours: CallSpans, our: Array, theirs: CallSpans, their: Array, skew: float = CLOCK_SKEW_NS
) -> Array:
    slack = skew + _DRIFT * min(np.ptp(ours.end), np.ptp(theirs.end))
    last_start = np.maximum(ours.start[our], theirs.start[their])
    return np.asarray(last_start <= np.minimum(ours.end[our], theirs.end[their]) + slack)


def heaviest_chain(first: Array, second: Array, worth: Array) -> Array:
    """The pairs with the greatest worth in all, of which both sides strictly rise."""
    order = np.lexsort((-second, first))
    if (np.diff(first[order]) > 0).all() and (np.diff(second[order]) > 0).all():
        return order
    # The best chains so far, by the second side of their last pair. Their worth rises too.
    keys, totals, lasts = [NONE], [0.0], [NONE]
    previous = np.full(len(order), NONE)
    for pair, key, gain in zip(
        *(c.tolist() for c in (order, second[order], worth[order])), strict=True
    ):
        place = stop = bisect_left(keys, key)
        total = totals[place - 1] + gain
        while stop < len(keys) and totals[stop] <= total:
            stop += 1
        if stop == len(keys) or keys[stop] != key:
            previous[pair] = lasts[place - 1]
            keys[place:stop], totals[place:stop], lasts[place:stop] = [key], [total], [pair]
    chain = [lasts[-1]]
    while previous[chain[-1]] != NONE:
        chain.append(previous[chain[-1]])
    return np.array(chain[::-1])
