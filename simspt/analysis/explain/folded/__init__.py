"""An execution of a long run, which is explained part by part.

One replay leaves each part's rows and tasks in temporary files. The critical paths are followed
backwards through the tasks. The rows are laid out forwards, each part after a short history, which
gives the kind of each loss. Blame then flows backwards, from each history to the steps behind it.
"""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from operator import attrgetter
from typing import NamedTuple, TypeVar

import numpy as np
import pandas as pd

from simspt.analysis.explain.critical_path import PathPieces, PathTotals
from simspt.analysis.explain.execution import Execution
from simspt.analysis.explain.folded.episodes import PartEpisode, PartSteps, laid_out
from simspt.analysis.explain.folded.history import StepHistory, condensed
from simspt.analysis.explain.folded.iterations import IterationCounter, LongPeriod
from simspt.analysis.explain.folded.kinds import OpKinds
from simspt.analysis.explain.folded.paths import LongPaths, PartTasks, TaskWriter
from simspt.analysis.explain.folded.rows import PartRows, RowWriter
from simspt.analysis.explain.folded.seating import LongSeating
from simspt.analysis.explain.iterations import (
    LaneSteps,
    Period,
    TimedSamples,
    reserve_table,
    tabulated,
)
from simspt.analysis.explain.keyed_sums import KeyedSums
from simspt.analysis.explain.lost_cycles import on_ideal_network
from simspt.analysis.explain.overview import Overview
from simspt.analysis.explain.totals import CallFacts, StepTotals
from simspt.analysis.explain.waiting import Causes, Waits
from simspt.engine.scenario import Change, select
from simspt.engine.streaming import PartTimeline, StreamedReplay
from simspt.engine.streaming.errors import WholeRunError
from simspt.engine.streaming.shelf import Shelf
from simspt.kernels.steps import Loss
from simspt.support.arrays import Array, lookup, starts_run
from simspt.support.errors import TooLargeError
from simspt.support.memory import give_back_memory
from simspt.support.progress import stage
from simspt.support.text import counted
from simspt.support.threads import meanwhile
from simspt.support.units import NS_PER_S, format_size

Item = TypeVar("Item")
Sums = TypeVar("Sums", Overview, CallFacts, StepTotals, Causes, KeyedSums)

_BYTES_AN_OPERATION = 200  # In temporary files.


class _Explainable(NamedTuple):
    part: PartSteps
    waits: Waits
    into: Array | None  # By step: its row in the next part's history.


class LongExecution:
    """`watched` names the sites to tabulate by iteration, and `look` is shown each timeline."""

    overview: Overview
    calls: CallFacts
    path: PathTotals
    totals: StepTotals
    causes: Causes
    ideal_time: float
    period: Period | None
    ends: LaneSteps | None  # Those of its iterations.

    def __init__(
        self,
        replay: StreamedReplay,
        change: Change,
        by: str | None = None,
        watched: Sequence[str] = (),
        look: Callable[[PartTimeline], None] | None = None,
    ) -> None:
        if change.delays:
            raise WholeRunError("Following a delay")
        if max(replay.run.weights) > 1:
            raise WholeRunError("Explaining parts that stand for others")
        replay.keep_in_step()
        self.replay, self.change, self.by = replay, change, by
        self.graph, self.machine = replay.graph, change.machine or replay.source
        self._watched = {name: [t.site for t in select(self.graph, name)] for name in watched}
        self._check_room()
        self._shelf = Shelf(in_memory=False)
        self._samples: list[Callable[[], TimedSamples]] = []
        self._steps: list[Callable[[], _Explainable]] = []
        self._moves: list[Callable[[], tuple[Array, Array]]] = []
        rows, paths = self._replay(look)
        give_back_memory()
        with meanwhile(
            partial(self._follow_paths, paths, len(rows)), replay.options.threads
        ) as done:
            self._lay_out(rows)
            self.causes = self._causes()
            with stage("Following the critical path"):
                done()

    @property
    def run_time(self) -> float:
        return self.overview.run_time

    @property
    def lane_ranks(self) -> Array:
        return self._seating.ranks

    def episodes(self) -> Iterator[PartEpisode]:
        return (PartEpisode(self.graph, read().part) for read in self._steps)

    def path_lanes(self) -> Iterator[tuple[Array, Array]]:
        """By part: when the critical path comes to a processor, and to which."""
        return (read() for read in self._moves)

    def by_iteration(self) -> Iterator[KeyedSums]:
        """See IterationCounter.times. The run must have a period."""
        return self._counter.times([*self._watched.values()])

    def iteration_table(self, site: str) -> pd.DataFrame:
        """As for one graph. `site` is one of those that are watched."""
        targets, column = tabulated(self.graph, self.period, site), [*self._watched].index(site)
        assert self.period
        shape = self.graph.ranks, self.period.iterations
        reserve_table(*shape)
        work, calls = np.zeros((2, *shape))
        for found in self.by_iteration():
            cells = found.keys["rank"], found.keys["iteration"]
            work[cells], calls[cells] = (found.sums[f"{x}{column}"] for x in ("work", "calls"))
        rank, iteration = np.indices(shape).reshape(2, -1)
        times = {"time_s": work.ravel() / NS_PER_S, "call_time_s": calls.ravel() / NS_PER_S}
        table = pd.DataFrame({"rank": rank, "iteration": iteration, **times})
        if targets[0].ranks is not None:
            table = table[table["rank"].isin(targets[0].ranks)].reset_index(drop=True)
        return table

    @cached_property
    def _counter(self) -> IterationCounter:
        assert self.ends
        return IterationCounter(self.episodes, self._seating.busiest, self.ends)

    def _replay(
        self, look: Callable[[PartTimeline], None] | None
    ) -> tuple[list[Callable[[], PartRows]], LongPaths]:
        threads, seen, calls = len(self.graph.threads), None, None
        row_writer, task_writer = RowWriter(threads), TaskWriter(threads)
        row_shelf, task_shelf = Shelf(in_memory=False), Shelf(in_memory=False)
        rows, tasks = list[Callable[[], PartRows]](), list[Callable[[], PartTasks]]()
        ideal = on_ideal_network(self.change, self.machine)
        for part in self.replay.timelines(self.change, ideal, attrgetter("bursts.groups")):
            run, seams = Execution(part.replay, part.change, self.by), part.replay.seams
            run.timeline = timeline = part.timeline
            if len(timeline.threads) != threads:
                raise WholeRunError("Explaining a pool with more workers")
            seen = _added(seen, Overview.of(run, seen.run_time if seen else 0.0))
            kinds, kind = OpKinds.of(run, [*self._watched.values()])
            written, facts = row_writer.write(run, seams, kinds, kind)
            calls = _added(calls, facts)
            rows.append(self._keep(written, row_shelf))
            tasks.append(self._keep(task_writer.write(run, seams, kinds, kind), task_shelf))
            samples = run.graph.samples
            self._samples.append(self._keep((samples, timeline.call_start[samples.op])))
            self.ideal_time = part.beside
            if look:
                look(part)
            del part, run, timeline, written
        assert seen
        assert calls
        self.overview, self.calls, self.ledger = seen, calls, kinds.ledger(self.graph.sites)
        self._seating = LongSeating(row_writer, self.graph.threads.rank, seen.run_time)
        return rows, LongPaths(tasks, task_writer)

    def _follow_paths(self, paths: LongPaths, parts: int) -> None:
        ranks, path, on_path = self.graph.threads.rank, None, None
        with stage("Following the critical path", parts) as advance:
            for pieces, kinds in paths.pieces():
                found = PathTotals.of(pieces, kinds.ledger(self.graph.sites), kinds.traits, ranks)
                path = found.then(path) if path else found
                on_path = _added(on_path, _work_on_path(pieces, kinds, ranks))
                moves = starts_run(thread := kinds.runs_on[pieces.op])
                lane = self._seating.lane_at(thread[moves], pieces.start[moves])
                self._moves.insert(0, self._keep((pieces.start[moves], lane)))
                advance(1)
            if not (path and on_path):
                raise WholeRunError("Explaining a run that takes no time")
            self.path, self.on_path = path, on_path
            self.sensitivity = paths.sensitivity(self.ledger)

    def _lay_out(self, rows: list[Callable[[], PartRows]]) -> None:
        seating, totals = self._seating, None
        period, history = LongPeriod(seating.busiest, self._keep), None
        with stage("Finding the waits", len(rows)) as advance:
            for number in range(len(rows)):
                if found := laid_out(number, rows, seating, history, self.run_time):
                    part, (serial, work, core_waits) = found
                    waits = Waits(PartEpisode(self.graph, part, with_history=True), part.own)
                    losses = waits.losses(earlier := _earlier_losses(part, waits, history))
                    own = PartEpisode(self.graph, part, core_waits)
                    totals = _added(totals, StepTotals.of(own, waits, losses))
                    period.add(own, work)
                    into = None
                    if number < len(rows) - 1:
                        named = np.isin(serial, seating.named_after(number))
                        every = np.append(waits.step, waits.earlier), np.vstack([losses, earlier])
                        history, into = condensed(part.steps, part.kinds, serial, named, *every)
                    self._steps.append(self._keep(_Explainable(part, waits, into)))
                advance(1)
        assert totals
        self.totals = totals
        samples = (read() for read in self._samples)
        self.period, self.ends = period.find(samples, self.graph.paths) or (None, None)

    def _causes(self) -> Causes:
        causes, rate = None, np.zeros(0)  # By row of the history: what its waiting has caused.
        with stage("Finding their causes", len(self._steps)) as advance:
            for read in reversed(self._steps):
                part, waits, into = read()
                waited = part.steps.ready - part.steps.called
                blame = waits.blame(None if into is None else lookup(rate, into, 0.0) * waited)
                run = PartEpisode(self.graph, part, with_history=True)
                causes = _added(causes, Causes.of(run, blame))
                waited = waited[part.history]
                rate = blame.passed[part.history] / np.where(waited > 0, waited, np.inf)
                advance(1)
        assert causes
        return causes

    def _keep(self, item: Item, shelf: Shelf | None = None) -> Callable[[], Item]:
        if (read := (shelf or self._shelf).keep(item)) is None:
            raise self._no_room()
        return read

    def _check_room(self) -> None:
        """A window may leave out most of the run, so then only the writing can tell."""
        is_cut = self.replay.options.window not in ("mpi", "all")
        if not is_cut and self._room > shutil.disk_usage(tempfile.gettempdir()).free:
            raise self._no_room()

    @property
    def _room(self) -> int:
        return _BYTES_AN_OPERATION * self.replay.operations

    def _no_room(self) -> TooLargeError:
        folder = tempfile.gettempdir()
        return TooLargeError(
            f"Explaining {counted(self.replay.operations, 'operation')} needs about "
            f"{format_size(self._room, 2)} of temporary files and 1 GB to spare, but {folder} has "
            f"{format_size(shutil.disk_usage(folder).free, 2)} free.\n"
            "Set TMPDIR to a folder with more room, or explain a shorter window of the run."
        )


def _added(sums: Sums | None, later: Sums) -> Sums:
    return sums.then(later) if sums else later


def _earlier_losses(part: PartSteps, waits: Waits, history: StepHistory | None) -> Array:
    """A step that closes a lane early has none."""
    losses = np.zeros((len(waits.earlier), len(Loss)))
    if history:
        row = np.searchsorted(part.history, waits.earlier).clip(max=len(part.history) - 1)
        losses = history.losses[row] * (part.history[row] == waits.earlier)[:, None]
    return losses


def _work_on_path(pieces: PathPieces, kinds: OpKinds, ranks: Array) -> KeyedSums:
    time = np.bincount(pieces.op, pieces.length * pieces.is_work, len(kinds.group))
    labels = {name: label[kinds.group] for name, label in kinds.labels._asdict().items()}
    return KeyedSums.of({"rank": ranks[kinds.traits.thread], **labels}, {"time": time})
