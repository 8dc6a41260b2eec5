"""Where samples found threads spinning on memory, and how long each spin lasted."""

from typing import NamedTuple

import numpy as np

from simspt.capture.disassembly import idle_loops
from simspt.capture.naming import Namer
from simspt.capture.records import SAMPLE_SLEEP
from simspt.capture.threads.events import Detail, Sighting, ThreadEvents
from simspt.capture.trace import Trace, is_timed
from simspt.support.arrays import NONE, Array, group_ids, lookup, offsets, starts_run

_MOST_DISASSEMBLED = 400  # Addresses in one file.
_LOOP_BYTES = 64
_FEWEST_SIGHTINGS = 2
_STILL_FOR_EACH_MOVE = 3
_LONGEST_GAP = 2  # In periods: a thread that runs for longer is sampled.
_BETWEEN_NAPS_NS = 20_000  # A thread that is awake for longer has left its loop.
_ERRORS = 3
# Bursts with no sample in a spin get one if this share of the samples at its place would agree.
_MOSTLY = 0.5
_FEWEST_SAMPLES = 3


class Spins(NamedTuple):
    """In order. Each begins after so much of the work of `op`, and ends between two amounts."""

    op: Array
    address: Array
    begin: Array
    earliest_end: Array
    latest_end: Array


def idle_loops_at(namer: Namer, rank: Array, address: Array, *, delays: bool = False) -> Array:
    """For each address, the first of the loop around it if the code shows that it idles, or 0."""
    head = np.zeros(len(rank), np.int64)
    for code, rows, offset in namer.machine_code(rank, address):
        distinct, index, count = np.unique(offset, return_inverse=True, return_counts=True)
        hottest = distinct[np.argsort(-count)[:_MOST_DISASSEMBLED]]
        heads = idle_loops(code, hottest.tolist(), delays=delays)
        own = np.array([heads.get(at, 0) for at in distinct.tolist()])[index]
        head[rows] = np.where(own, address[rows] - offset + own, 0)
    return head


def spin_loops(trace: Trace, namer: Namer) -> Array:
    """By sample, the first address of the spin loop that it fell in, or else 0."""
    seen = ThreadEvents(trace).details(Detail.SPIN)
    loops, rank_of = np.zeros(len(trace.samples), np.int64), trace.op_rank[trace.sample_op]
    naps = trace.samples["kind"] == SAMPLE_SLEEP  # Each has the last byte of its call.
    if len(trace.thread_rank) > 1:  # The code shows spins that are too short for a second look.
        is_threaded = len(trace.thread_rank) > len(trace.processes)
        loops = idle_loops_at(namer, rank_of, trace.samples["address"] + naps, delays=is_threaded)
    for rank in np.unique(seen.rank[seen.kind == Sighting.STILL]):
        still, moving = (
            np.sort(seen.key[(seen.rank == rank) & (seen.kind == kind)])
            for kind in (Sighting.STILL, Sighting.MOVING)
        )
        rows = np.flatnonzero((rank_of == rank) & (loops == 0) & ~naps)
        address = trace.samples["address"][rows]
        for loop in np.split(still, np.flatnonzero(np.diff(still) > _LOOP_BYTES) + 1):
            moves = np.isin(moving, loop).sum()
            if len(loop) >= max(_FEWEST_SIGHTINGS, _STILL_FOR_EACH_MOVE * moves):
                inside = (address >= loop[0]) & (address <= loop[-1])
                inside &= ~np.isin(address, np.setdiff1d(moving, loop))  # Work between two loops.
                loops[rows[inside]] = loop[0]
    return np.where(np.isnan(trace.sample_at), 0, loops)


def find_spins(trace: Trace, loops: Array) -> Spins:
    """Those of bursts between the same two calls of a thread help to time each other."""
    calls = trace.calls
    kind, _ = group_ids(calls.thread, calls.caller, np.roll(calls.caller, 1))
    placed = ~np.isnan(trace.sample_at)
    found = []
    for each in np.unique(kind[trace.sample_op[loops != 0]]):
        ops = np.flatnonzero((kind == each) & (calls.visits <= 1))
        rows = np.flatnonzero(placed & np.isin(trace.sample_op, ops))
        if loops[rows].any():
            found += _LikeBursts(trace, ops, rows, loops[rows]).spins()
    none = Spins(*np.zeros((len(Spins._fields), 0), np.int64))
    spins = Spins(*map(np.concatenate, zip(none, *found, strict=True)))
    order = np.lexsort((spins.begin, spins.op))
    return Spins(*(column[order] for column in spins))


class _LikeBursts:
    """They mostly do the same work before their first spin, and the same after their last."""

    def __init__(self, trace: Trace, ops: Array, rows: Array, loops: Array) -> None:
        self.ops, self.work, self.loops, self.spinning = (
            ops,
            trace.calls.work[ops],
            loops,
            loops != 0,
        )
        self.burst = np.searchsorted(ops, trace.sample_op[rows])
        self.at = np.clip(trace.sample_at[rows], 0, self.work[self.burst])
        self.left = self.work[self.burst] - self.at
        weight = trace.samples["weight"][rows] * ~is_timed(trace.samples[rows])
        self.half_nap = (trace.samples["weight"][rows] - weight) / 2 * self.spinning
        self.counts = (weight > 0) | is_timed(trace.samples[rows])
        self.period = float(max(weight.max(), trace.processes[0].sample_period_ns))

        # A burst's samples lie before or after its spins, or where the others have theirs.
        burst, at = self.burst[self.spinning], self.at[self.spinning]
        self.pivot = self.work * np.mean(at / np.maximum(self.work[burst], 1))
        first, last = self.pivot.copy(), self.pivot.copy()
        first[burst[::-1]], last[burst] = at[::-1], at
        is_before = ~self.spinning & (self.at < first[self.burst])
        is_after = ~self.spinning & (self.at >= last[self.burst])
        self.before, self.before_error = self._boundary(self.at, is_before, ~is_after)
        self.after, self.after_error = self._boundary(self.left, is_after, ~is_before)

    def _boundary(self, distance: Array, is_work: Array, among: Array) -> tuple[float, float]:
        """How far from one end of a burst its work usually reaches, and by how much that varies."""
        among = among & self.counts
        ordered, count = np.sort(distance[among]), int(is_work[among].sum())
        usual = float(ordered[count - 1 : count + 1].mean()) if count else 0.0
        astray = (is_work & among & (distance > usual)).sum()
        return usual, float(_ERRORS * (astray + 1) * self.period / len(self.ops))

    def spins(self) -> list[Spins]:
        """Every sleep has its sample, so a spin that sleeps is never missed."""
        return [self._sampled()] + [self._unsampled()] * (not self.half_nap.any())

    def _sampled(self) -> Spins:
        follows = ~starts_run(self.burst)
        precedes = np.roll(follows, -1)
        awake = self.at - self.half_nap - np.roll(self.at + self.half_nap, 1)
        worked = (self.half_nap * np.roll(self.half_nap, 1) > 0) & (awake > _BETWEEN_NAPS_NS)
        goes_on = self.spinning & follows & np.roll(self.spinning, 1) & ~worked
        first = np.flatnonzero(self.spinning & ~goes_on)
        last = np.flatnonzero(self.spinning & ~np.roll(goes_on, -1))
        burst, reach = self.burst[first], _LONGEST_GAP * self.period
        work, opens = self.work[burst], starts_run(burst)
        previous = np.where(follows, np.roll(self.at, 1), 0)[first]
        following = np.where(precedes, np.roll(self.at, -1), self.work[self.burst])[last]
        begins = np.maximum(previous, self.at[first] - reach), self.at[first]
        ends = self.at[last], np.minimum(following, self.at[last] + reach)
        begins = _narrowed(*begins, np.where(opens, self.before, np.inf), self.before_error)
        usual_end = np.where(np.roll(opens, -1), work - self.after, np.inf)
        ends = _narrowed(*ends, usual_end, self.after_error)
        lead, lag = self.half_nap[first], self.half_nap[last]
        begin = np.where(lead, self.at[first] - lead, (begins[0] + begins[1]) / 2)
        low, high = (np.where(lag, self.at[last] + lag, each) for each in ends)
        return Spins(self.ops[burst], self.loops[first], begin, low, high)

    def _unsampled(self) -> Spins:
        """A spin that is shorter than the period fills what the usual work leaves of its burst."""
        is_short = self.work - self.before - self.after < _LONGEST_GAP * self.period
        inside = is_short[self.burst] & (self.at > self.before) & (self.left > self.after)
        agree = self.spinning[inside & self.counts]
        is_regular = len(agree) >= _FEWEST_SAMPLES and agree.mean() >= _MOSTLY
        is_short[self.burst[self.spinning]] = False
        bursts = np.flatnonzero(is_short & is_regular)
        bounds = offsets(self.burst, len(self.ops))
        early = np.bincount(self.burst, self.at < self.pivot[self.burst], len(self.ops)).astype(int)
        row, work = (bounds[:-1] + early)[bursts], self.work[bursts]
        previous = lookup(self.at, np.where(early[bursts], row - 1, NONE), 0)
        following = lookup(self.at, np.where(row < bounds[bursts + 1], row, NONE), np.inf)
        begin, limit = np.maximum(previous, self.before), np.minimum(following, work)
        end = np.minimum(work - self.after, limit)
        ends = np.maximum(end - self.after_error, begin), np.minimum(end + self.after_error, limit)
        address = np.full(len(bursts), np.sort(self.loops[self.spinning])[self.spinning.sum() // 2])
        return Spins(*(each[begin < end] for each in (self.ops[bursts], address, begin, *ends)))


def _narrowed(low: Array, high: Array, usual: Array, error: float) -> tuple[Array, Array]:
    """The part of each interval that is near its usual value, or all of it if none is."""
    near = np.maximum(low, usual - error), np.minimum(high, usual + error)
    fits = near[0] <= near[1]
    return np.where(fits, near[0], low), np.where(fits, near[1], high)
