"""Folding the samples of a long run all at once, where too few of its bursts have any.

No part could tell its kinds of burst apart. So the sampled bursts of the whole run are split as
those of one graph are, and each part then sorts its own bursts by the same splits.
"""

import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from simspt.engine.anchor.readings import Doubt, Judge, Reading
from simspt.engine.cost.burst_kinds import BurstKind
from simspt.engine.cost.bursts import ending_calls, families
from simspt.engine.cost.circumstances import Circumstances
from simspt.engine.cost.profiles import Folding, Profiles
from simspt.engine.cost.splits import BurstSplit
from simspt.engine.streaming.profiles import family_keys
from simspt.graph.graph import Graph
from simspt.graph.parts import SHARED
from simspt.graph.profile_tables import Samples
from simspt.graph.stacks import Stacks
from simspt.graph.tables import OpKind, Ops
from simspt.support.arrays import NONE, Array, among, distinct, group_ids, lookup

MOST_SAMPLED_BURSTS = 100_000


class _Told(Circumstances):
    """Of bursts that are in no one graph. A turn counts the bursts of a family, on one thread."""

    def __init__(self, thread: Array, turn: Array, of: Array, work: Array, previous: Array) -> None:
        self.thread, self.turn, self.all_turns = thread, turn, of
        self._work, self._site = work, previous

    @cached_property
    def length(self) -> Array:
        return np.asarray(np.log2(np.maximum(self._work, 1)))

    @property
    def previous(self) -> Array:
        return np.asarray(self._site + 1)

    def take(self, rows: Array) -> "_Told":
        columns = self.thread, self.turn, self.all_turns, self._work, self._site
        return _Told(*(column[rows] for column in columns))


class SampledPart(NamedTuple):
    """A *series* is the bursts of one family on one thread."""

    family: Array  # By series, sorted.
    thread: Array
    length: Array
    op: Array  # By sampled burst.
    series: Array
    turn: Array
    work: Array
    previous: Array
    samples: Samples  # Each names a sampled burst.

    @classmethod
    def of(cls, part: Graph) -> "SampledPart":
        ops, site = part.ops, families(part, ending_calls(part))
        series, first = group_ids(site, ops.context, ops.thread)
        op, is_own = distinct(part.samples.op), ops.echo == NONE
        return cls(
            family=family_keys(site[first], ops.context[first]),
            thread=ops.thread[first],
            length=np.bincount(series, is_own).astype(np.int64),
            op=op,
            series=series[op],
            turn=_turns(series, is_own)[op],
            work=ops.work[op],
            previous=ops.site[op - 1],
            samples=replace(part.samples, op=np.searchsorted(op, part.samples.op)),
        )


class SparseSamples:
    """Each sampled burst has a twin with no samples, which stands for those that are like it."""

    def __init__(self, parts: Sequence[SampledPart], run: Graph) -> None:
        family, thread, count = (np.concatenate([p[n] for p in parts]) for n in range(3))
        series, first = group_ids(family, thread)
        order = np.argsort(series, kind="stable")
        total, earlier = np.bincount(series, count).astype(np.int64), np.empty_like(count)
        earlier[order] = np.cumsum(count[order]) - count[order]
        earlier -= earlier[first][series]
        self._series_bounds = np.cumsum([0, *(len(part.family) for part in parts)])
        self._burst_bounds = np.cumsum([0, *(len(part.op) for part in parts)])
        self._family, self._thread, self._earlier = family, thread, earlier
        self._total = total[series].clip(1)
        self._op, turn, work, previous = (
            np.concatenate([getattr(part, name) for part in parts])
            for name in ("op", "turn", "work", "previous")
        )
        row = np.concatenate(
            [p.series + n for p, n in zip(parts, self._series_bounds, strict=False)]
        )
        columns = thread[row], earlier[row] + turn, self._total[row], work, previous
        self.told = _Told(*(column.repeat(2) for column in columns))
        self.families, self.family = np.unique(family[row].repeat(2), return_inverse=True)
        samples = [
            replace(part.samples, op=2 * (part.samples.op + first))
            for part, first in zip(parts, self._burst_bounds, strict=False)
        ]
        ops = Ops(np.zeros(len(self.family)), np.array(OpKind.COMPUTE), work=np.array(0.0))
        shared = {name: getattr(run, name) for name in SHARED}
        self.graph = Graph(ops=ops, sites=run.sites, samples=Samples.concatenate(samples), **shared)
        self._learned: dict[Stacks | None, _RunFolding] = {}
        self._lock = threading.Lock()

    def other_readings(self, stacks: Stacks | None) -> list[Reading]:
        judge = Judge()
        found = [self._of_run(by).by_kind(judge).of_run for by in dict.fromkeys([None, stacks])]
        has_errors = any(np.isfinite(each.precision).any() for each in found)
        return [*judge.others, *[Reading(Doubt.SHARES, v) for v in (False, True)] * has_errors]

    def _of_run(self, stacks: Stacks | None) -> "_RunFolding":
        with self._lock:
            if stacks not in self._learned:
                self._learned[stacks] = _RunFolding(self, stacks)
            return self._learned[stacks]

    def folding(self, number: int, part: Graph, site: Array, stacks: Stacks | None) -> Folding:
        """For that part, whose `ops.stored` say which of its operations are which."""
        run, ops = self._of_run(stacks), part.ops
        series, first = group_ids(site, ops.context, ops.thread)
        keys = family_keys(site[first], ops.context[first])
        family = _place_in(self.families, keys).astype(np.int32)
        kind = family[series]
        if len(op := np.flatnonzero(np.isin(family, run.split)[series])):
            rows = slice(*self._series_bounds[number : number + 2])
            known = self._family[rows] + 1j * self._thread[rows]
            row = _place_in(known, keys + 1j * ops.thread[first])[series[op]]
            is_new = (ops.stored[op] != ops.stored[op - 1]) & (ops.echo[op] == NONE)
            turn = lookup(self._earlier[rows], row, 0) + _turns(series[op], is_new)
            of = np.maximum(lookup(self._total[rows], row, 1), turn + 1)
            told = _Told(ops.thread[op], turn, of, ops.work[op], ops.site[op - 1])
            kind[op] = run.sorted(told, kind[op])
        first_burst, end = self._burst_bounds[number : number + 2]
        burst = np.full(max(ops.stored.max(), self._op[first_burst:end].max(initial=0)) + 2, NONE)
        burst[self._op[first_burst:end]] = np.arange(first_burst, end)
        op = np.flatnonzero(among(len(burst), self._op[first_burst:end])[ops.stored])
        return _SortedFolding(run, kind, op, burst[ops.stored[op]], number)


def _place_in(known: Array, keys: Array) -> Array:
    place = np.searchsorted(known, keys).clip(max=len(known) - 1)
    return np.where(known[place] == keys, place, NONE)


def _turns(series: Array, is_new: Array) -> Array:
    """The pieces of a burst that was split share a turn."""
    order = np.argsort(series.astype(np.uint16 if series.max() < 2**16 else int), kind="stable")
    begun, turn = np.cumsum(is_new[order]), np.empty(len(order), np.int64)
    count = np.bincount(series)
    before = (begun - is_new[order])[(np.cumsum(count) - count)[count > 0]]
    turn[order] = begun - before.repeat(count[count > 0]) - 1
    return turn.clip(0)


class _KindProfiles(NamedTuple):
    of_run: Profiles
    of_twin: Array  # Sorted by kind.
    first: Array  # By kind: the place of its first twin.
    twins: Array
    varies: Array  # Where functions take turns, each twin is like its own burst.


class _RunFolding(Folding):
    """Kinds are numbered as the families are, and each split makes one more."""

    def __init__(self, run: SparseSamples, stacks: Stacks | None) -> None:
        self.told, self.kind, self.kinds = run.told, run.family.copy(), len(run.families)
        self._splits: list[tuple[int, BurstSplit]] = []
        super().__init__(run.graph, run.family, stacks, partial(_ToldKind, self))
        self.split = distinct(run.family[self.kind != run.family])
        self._known: dict[Hashable, Any] = {}
        self._lock = threading.Lock()

    def by_kind(self, judge: Judge) -> _KindProfiles:
        """Every part asks, and the work grows with the run."""
        with self._lock:
            return judge.once_in(self._known, self._by_kind)

    def _by_kind(self, judge: Judge) -> _KindProfiles:
        of_run, kind = self.profiles(judge), self.kind[1::2]
        of_twin, count = of_run.of_op[1::2][np.argsort(kind, kind="stable")], np.bincount(kind)
        first = np.cumsum(count) - count
        varies = np.minimum.reduceat(of_twin, first) != np.maximum.reduceat(of_twin, first)
        return _KindProfiles(of_run, of_twin, first, count, varies)

    def note(self, split: BurstSplit, side: Array) -> None:
        self._splits.append((int(self.kind[side[0]]), split))
        self.kind[side], self.kinds = self.kinds, self.kinds + 1

    def sorted(self, told: _Told, kind: Array) -> Array:
        """The kinds of some bursts, given their families."""
        for new, (old, split) in enumerate(self._splits, self.kinds - len(self._splits)):
            if len(rows := np.flatnonzero(kind == old)):
                kind[rows[np.isin(split.label(told.take(rows)), split.side, kind="table")]] = new
        return kind


class _ToldKind(BurstKind):
    def __init__(self, folding: _RunFolding, *given: Any) -> None:
        super().__init__(*given)
        self._folding = folding

    def circumstances(self, places: Array | None = None) -> Circumstances:
        return self._folding.told.take(self.ops if places is None else self.ops[places])

    def borrowing(self, judge: Judge) -> tuple[Array, Array | None]:
        """A twin borrows from its own burst. The parts draw lots, and twice would add to chance."""
        own, lender = super().borrowing(judge)
        return own, None if lender is None else self.ops - self.ops % 2

    def side_of(self, split: BurstSplit) -> Array:
        side = super().side_of(split)
        self._folding.note(split, self.ops[side])
        return side


@dataclass
class _SortedFolding(Folding):
    """The kind of each operation of a part, and which of the run's bursts the sampled ones are."""

    run: _RunFolding
    kind: Array
    sampled: Array
    burst: Array
    seed: int

    def profiles(self, judge: Judge) -> Profiles:
        of_run, of_twin, first, count, varies = self.run.by_kind(judge)
        of_op = np.append(of_twin[first], NONE).astype(np.int32)[self.kind]
        if varies.any() and len(op := np.flatnonzero(np.append(varies, False)[self.kind])):
            drawn = np.random.default_rng(self.seed).integers(count[self.kind[op]])
            of_op[op] = of_twin[first[self.kind[op]] + drawn]
        of_op[self.sampled] = of_run.of_op[2 * self.burst]
        return of_run._replace(of_op=of_op)
