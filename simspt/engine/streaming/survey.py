"""One quick pass over a long run, for all that has to be the same in each of its parts."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simspt.engine.anchor.cores import without_waits_for_cores
from simspt.engine.anchor.readings import Judge
from simspt.engine.anchor.waits import with_waits_as_waits
from simspt.engine.caveats import LeftOut, has_races
from simspt.engine.run import in_threads
from simspt.engine.streaming.crews import Asking, LongCrews, Queue, askings
from simspt.engine.streaming.drift import NOTABLE_DRIFT, at_busy_locks, unbound_work
from simspt.engine.streaming.echoes import LastHolds, call_keys, with_echoed
from simspt.engine.streaming.errors import WholeRunError
from simspt.engine.streaming.excerpt import excerpt
from simspt.engine.streaming.profiles import RunSamples
from simspt.engine.streaming.sparse_samples import MOST_SAMPLED_BURSTS, SampledPart, SparseSamples
from simspt.graph.deriving import with_stacks
from simspt.graph.graph import Graph
from simspt.graph.parts import LongRun, joined, own_operations
from simspt.graph.stacks import Stacks
from simspt.graph.tables import OpKind
from simspt.graph.window import RunEdges, empty_window, interval_of, open_end, trim_part
from simspt.support.arrays import NONE, Array, ranges
from simspt.support.errors import InputError
from simspt.support.progress import stage

_EXCERPT_OPERATIONS = 120_000
MOST_AT_ONCE = 2  # Parts that are being made ready, as each takes its memory.


class _Findings(NamedTuple):
    """Of one part."""

    counts: Array  # By thread.
    echoes: Array
    locks: Array
    holds: LastHolds
    span: tuple[float, float]
    init_ends: Array
    finalize_starts: Array
    samples: RunSamples
    askings: list[tuple[Queue, int, Asking]]
    left_out: LeftOut
    sampled: SampledPart | None
    has_races: bool
    has_busy_lock: bool
    unbound_work: Array
    excerpt: Graph


class Survey:
    """Lists go by part."""

    def __init__(self, run: LongRun, jobs: int = 1) -> None:
        self.run, self.crews = run, LongCrews()
        self.earlier = [np.zeros(len(run.threads), np.int64)]  # Operations, by thread.
        self.spans: list[tuple[float, float]] = []
        self.holds: list[LastHolds] = []  # Those of earlier parts that it has to wait for.
        self.last_echo: dict[int, int] = {}  # By call, the last part that echoes it.
        self.left_out, self._excerpts = LeftOut(), list[Graph]()
        self.has_races = self.has_busy_lock = False
        self._unbound_work, self._work_in_step = np.zeros(len(run.threads)), 0.0
        self._last_holds: LastHolds | None = None
        self._filling: dict[str, int] = {}
        has_samples = any(site.kind == "function" for site in run.sites)
        self._sampled: list[SampledPart] | None = [] if has_samples else None
        self._samples: list[RunSamples] = []
        self._init_ends, self._finalize_starts = np.full((2, run.ranks), np.nan)
        with stage("Surveying the run", len(run)) as advance:
            for found in in_threads(self._look_at, range(len(run)), min(jobs, MOST_AT_ONCE)):
                self._add(found)
                advance(1)
        (self.samples,) = self._samples
        self.edges = RunEdges(
            begins=min(start for start, _ in self.spans),
            init_ends=np.nan_to_num(self._init_ends, nan=-np.inf),
            finalize_starts=np.nan_to_num(self._finalize_starts, nan=np.inf),
        )
        self._echoed = np.array(sorted(self.last_echo), np.int64)
        # It has all the run's sites and kinds of call, but its first operation has every sample.
        self.excerpt = replace(joined(self._excerpts, run.notes), samples=self.samples.samples)
        self._excerpts.clear()
        is_sparse = self._sampled and any(len(each.op) for each in self._sampled)
        self.sparse = SparseSamples(self._sampled or (), self.excerpt) if is_sparse else None
        self._sampled = None

    @classmethod
    def of(cls, run: LongRun, jobs: int = 1) -> "Survey":
        if cls not in run.findings:
            run.findings[cls] = cls(run, jobs)
        found: Survey = run.findings[cls]
        return found

    @property
    def repeats_itself(self) -> bool:
        return max(self.run.weights) > 1

    @property
    def drifts(self) -> bool:
        """Whether threads that compete take turns at having the most work in a part."""
        return bool(self._work_in_step > (1 + NOTABLE_DRIFT) * self._unbound_work.max())

    def check_window(self, window: str) -> None:
        if interval := interval_of(window, timed=self.excerpt.timed):
            if self.repeats_itself:
                raise InputError(
                    f"Parts of this run stand for others, so it has no window {window}. Drop it."
                )
            if interval[0] >= (length := max(end for _, end in self.spans) - self.edges.begins):
                raise empty_window(interval[0], length)

    def trimmed(self, part: Graph, number: int, window: str) -> Graph | None:
        """What `window` has of that part."""
        if window not in self._filling:
            self._filling[window] = self._part_that_fills(window)
        return trim_part(part, window, self.edges, fills=number == self._filling[window])

    def part(self, number: int, stacks: Stacks | None) -> Graph:
        """With the marks that outlast whatever replay then does to its operations."""
        part = with_stacks(self.run.part(number), stacks)
        if self.sparse:
            part = part.with_op_columns(stored=np.arange(len(part.ops), dtype=np.int32))
        return with_echoed(part, self._echoed_in(number), self.earlier[number])

    def is_outside(self, number: int, window: str) -> bool:
        """Whether that is sure without reading the part."""
        (start, end), (opens, closes) = self.spans[number], self._limits(window)
        return end < opens or start > closes

    def part_at(self, share: float, window: str) -> int:
        """The part in which that share of the window's time has passed."""
        sizes = np.array(self.run.sizes, float)
        if self.excerpt.timed:
            ends = np.maximum.accumulate(np.clip([e for _, e in self.spans], *self._limits(window)))
            sizes = np.diff(ends, prepend=max(self.edges.begins, self._limits(window)[0]))
        passed = np.cumsum(sizes * self.run.weights)
        return int(np.searchsorted(passed, passed[-1] * share))

    def _limits(self, window: str) -> tuple[float, float]:
        if interval := interval_of(window, timed=self.excerpt.timed):
            return self.edges.begins + interval[0], self.edges.begins + interval[1]
        if window.strip().lower() == "all":
            return -np.inf, np.inf
        return self.edges.init_ends.min(), self.edges.finalize_starts.max()

    def _part_that_fills(self, window: str) -> int:
        """That whose last call has to last to the window's end, as nothing else does."""
        if not interval_of(window, timed=self.excerpt.timed):
            return NONE
        closes = self._limits(window)[1]
        crossing = [n for n, (start, end) in enumerate(self.spans) if start < closes <= end]
        entered = {number: open_end(self.run.part(number), closes) for number in crossing}
        last = max(entered, key=entered.__getitem__, default=NONE)
        return last if np.isfinite(entered.get(last, np.inf)) else NONE

    def _echoed_in(self, number: int) -> Array:
        """The calls of that part which a later one echoes."""
        thread = np.arange(len(self.run.threads))
        low, high = (
            np.searchsorted(self._echoed, call_keys(thread, self.earlier[each]))
            for each in (number, number + 1)
        )
        return np.asarray(self._echoed[ranges(low, high - low)])

    def _look_at(self, number: int) -> _Findings:
        part = self.run.part(number)
        ops = part.ops
        if "under_gil" in ops.columns():
            raise WholeRunError("Python's global lock")
        if len(part.stretches):
            raise WholeRunError("A recording under a budget")
        echo = np.flatnonzero(ops.echo != NONE)
        share = _EXCERPT_OPERATIONS * len(ops) // sum(self.run.sizes)
        competes = at_busy_locks(part)
        return _Findings(
            counts=own_operations(part),
            echoes=call_keys(ops.thread[echo], ops.echo[echo]),
            locks=np.flatnonzero(np.bincount(part.holds.lock)),
            holds=LastHolds.of(part),
            span=(part.work_start.min(), ops.end.max()),
            init_ends=_by_rank(part, OpKind.INIT, ops.end),
            finalize_starts=_by_rank(part, OpKind.FINALIZE, ops.start),
            samples=RunSamples.of(part),
            sampled=None if self._sampled is None else SampledPart.of(_settled(part)),
            askings=[] if self.repeats_itself else list(askings(part, number)),
            has_races=has_races(part),
            has_busy_lock=bool(competes.any()),
            unbound_work=unbound_work(part, competes),
            left_out=LeftOut.of(part),
            excerpt=excerpt(part, share, from_start=bool((ops.kind == OpKind.INIT).any())),
        )

    def _add(self, found: _Findings) -> None:
        number, earlier = len(self.spans), self.earlier[-1]
        self.earlier.append(earlier + found.counts)
        self.spans.append(found.span)
        own = found.holds._replace(place=found.holds.place + earlier[found.holds.thread])
        last = self._last_holds or own.take(np.zeros(0, int))
        self.holds.append(awaited := last.take(np.isin(last.lock, found.locks)))
        self._last_holds = last.then(own)
        keys = np.append(found.echoes, call_keys(awaited.thread, awaited.place))
        self.last_echo |= dict.fromkeys(keys.tolist(), number)
        self._init_ends = np.fmin(self._init_ends, found.init_ends)
        self._finalize_starts = np.fmax(self._finalize_starts, found.finalize_starts)
        self._samples = [RunSamples.summed([*self._samples, found.samples])]
        if self._sampled is not None and found.sampled is not None:
            self._sampled.append(found.sampled)
            if sum(len(each.op) for each in self._sampled) > MOST_SAMPLED_BURSTS:
                self._sampled = None
        for asking in found.askings:
            self.crews.add(*asking)
        self.left_out = LeftOut(*np.add(self.left_out, found.left_out).tolist())
        self.has_races |= found.has_races
        self.has_busy_lock |= found.has_busy_lock
        self._unbound_work += found.unbound_work
        self._work_in_step += found.unbound_work.max()
        self._excerpts.append(found.excerpt)


def _settled(part: Graph) -> Graph:
    """Without the samples that fell into waiting."""
    return with_waits_as_waits(without_waits_for_cores(part), Judge())


def _by_rank(part: Graph, kind: OpKind, time: Array) -> Array:
    op, found = (
        np.flatnonzero((part.ops.kind == kind) & (part.ops.echo == NONE)),
        np.full(part.ranks, np.nan),
    )
    found[part.threads.rank[part.ops.thread[op]]] = time[op]
    return found
