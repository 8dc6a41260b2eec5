"""The replay of one part, which begins wherever the parts before it left each thread."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np

from simspt.engine.anchor.cores import without_waits_for_cores
from simspt.engine.anchor.polls import with_single_polls
from simspt.engine.anchor.pools import with_inferred_pools
from simspt.engine.anchor.readings import Doubt, Judge, Reading
from simspt.engine.anchor.stalled_pools import with_remedy
from simspt.engine.anchor.waits import with_waits_as_waits
from simspt.engine.cost.bursts import SAMPLING_DOUBTS, Bursts
from simspt.engine.cost.dag import CostedDag
from simspt.engine.cost.profiles import Folding
from simspt.engine.lower import Baseline, Rules, check_modelled
from simspt.engine.lower.builder import LoweredRun
from simspt.engine.lower.mpi import MpiLowering
from simspt.engine.lower.seams import echoed_ops, last_ops
from simspt.engine.options import ReplayOptions
from simspt.engine.replay import Replay
from simspt.engine.run.stalls import check_matched
from simspt.engine.scenario import Change
from simspt.engine.streaming.drift import at_busy_locks, without_rivals
from simspt.engine.streaming.echoes import call_keys, with_echoes
from simspt.engine.streaming.profiles import PartFolding
from simspt.engine.streaming.survey import Survey
from simspt.engine.timeline import Timeline
from simspt.graph.graph import Graph
from simspt.graph.stacks import Stacks
from simspt.graph.window import interval_of
from simspt.kernels.dag import Costs, TaskDag
from simspt.machine.machine import Machine
from simspt.support.arrays import NONE, Array

OF_BURSTS: tuple[Doubt, ...] = (Doubt.POLLS, Doubt.WAIT_LOOPS, Doubt.DEADLINES, Doubt.LOADER)


class Seams(NamedTuple):
    """Which times a part takes and gives, in the order of `lay_seams`."""

    echoes: Array  # Their calls' keys.
    resumed: Array  # By echo: the thread that resumes with it, or NONE.
    began: Array  # By echo: its time in the recording.
    threads: Array  # Those that end somewhere else than they began.
    echoed: Array  # Keys.
    locks_much: Array  # By thread: whether it takes a lock that is often held.


@dataclass(frozen=True)
class Resumed(Change):
    """A change, and under it the times at which a part's echoes happen and its links are free."""

    gates: Array = field(default_factory=lambda: np.zeros(0), compare=False)
    links: Array = field(default_factory=lambda: np.zeros(0), compare=False)
    is_apart: bool = False  # Then no thread meets another at a lock.

    @classmethod
    def of(cls, change: Change, gates: Array, links: Array, *, is_apart: bool = False) -> Resumed:
        given = change.speedups, change.delays, change.machine, change.remedies
        return cls(*given, gates, links, is_apart)

    def __add__(self, other: Change) -> Change:
        return Resumed.of(super().__add__(other), self.gates, self.links, is_apart=self.is_apart)


class PartDag(CostedDag):
    """Its changes are all `Resumed`. Any other, as to freeze an order, is like the middle one."""

    @cached_property
    def dag(self) -> TaskDag:
        return self.as_resumed(super().dag)

    def as_resumed(self, dag: TaskDag) -> TaskDag:
        is_apart = any(isinstance(each, Resumed) and each.is_apart for each in self.changes)
        return without_rivals(dag) if is_apart else dag

    def cost_table(self, changes: Sequence[Change]) -> Costs:
        table, dag = super().cost_table(changes), self.lowered.dag
        end, middle = len(dag.second_class), self.changes[len(self.changes) // 2]
        for column, change in enumerate(changes):
            resumed = change if isinstance(change, Resumed) else middle
            assert isinstance(resumed, Resumed)
            first, links = end - dag.resources, resumed.links[: dag.resources]
            table.offset[first - len(resumed.gates) : first, column] = resumed.gates
            table.offset[first : first + len(links), column] = links
        return table


class _PartBursts(Bursts):
    survey: Survey
    number: int | None  # None where the part has other bursts than the survey saw.

    @property
    def has_samples(self) -> bool:
        return bool(len(self.survey.samples.family))

    def fold(self, family: Array, stacks: Stacks | None) -> Folding:
        if self.survey.sparse and self.number is not None:
            return self.survey.sparse.folding(self.number, self.graph, family, stacks)
        return PartFolding(self.graph, family, stacks, self.survey.samples)


@dataclass(frozen=True, eq=False, kw_only=True)
class PartReplay(Replay):
    """Unless a change is `Resumed`, the threads begin as far apart as they were recorded."""

    number: int
    _began: Array  # By thread.
    _earlier: Array
    _read: Callable[[Reading], PartReplay | None]

    @cached_property
    def seams(self) -> Seams:
        graph, ops = self.graph, self.graph.ops
        echo, echoed = np.flatnonzero(ops.echo != NONE), echoed_ops(graph)
        thread = ops.thread[echo]
        resumes = ops.echo[echo] == self._earlier[thread]
        return Seams(
            echoes=call_keys(thread, ops.echo[echo]),
            resumed=np.where(resumes, thread, NONE),
            began=np.where(resumes, self._began[thread], np.nan_to_num(ops.start[echo])),
            threads=ops.thread[last_ops(graph)],
            echoed=call_keys(ops.thread[echoed], ops.echoed[echoed]),
            locks_much=at_busy_locks(graph),
        )

    def costed(self, changes: Sequence[Change]) -> CostedDag:
        began, resumes = self.seams.began, self.seams.resumed != NONE
        gates = (began - began[resumes].min(initial=np.inf)).clip(0)
        resumed = [
            c if isinstance(c, Resumed) else Resumed.of(c, gates, gates[:0]) for c in changes
        ]
        return self._costed(PartDag, resumed)

    def lowered(self, change: Change) -> LoweredRun:
        return self._lowering_for(change)[0]()

    def with_own_dags(self) -> PartReplay:
        """A replay keeps only its latest DAG, and this one does not take the other's place."""
        return replace(self, _dags=type(self._dags)())

    def timeline(self, change: Change) -> Timeline:
        return self.with_exits(change)[0]

    def with_exits(self, change: Change) -> tuple[Timeline, Array]:
        """The timeline, and the finish times of the ranks with all that `lay_seams` adds."""
        timeline, ranks = super().timeline(change), self.graph.ranks
        dag = timeline.dag
        dag = dag._replace(ranks=ranks, finishes=np.where(dag.finishes < ranks, dag.finishes, NONE))
        return replace(timeline, schedule=replace(timeline.schedule, dag=dag)), timeline.rank_finish

    def read_as(self, reading: Reading) -> PartReplay:
        other = self._read_as(reading)
        assert isinstance(other, PartReplay)
        return other

    def _read_as(self, reading: Reading) -> Replay:
        if reading.doubt in SAMPLING_DOUBTS:
            return super()._read_as(reading)
        other = self._read(reading)
        assert other
        return replace(other, options=self.options)


def prepared(survey: Survey, number: int, window: str, stacks: Stacks | None) -> Graph | None:
    """What the window has of a part, with its inferred pools."""
    if survey.is_outside(number, window):
        return None
    part = survey.part(number, stacks)
    return survey.trimmed(with_inferred_pools(part, survey.crews.signs), number, window)


def replay_of_part(
    survey: Survey,
    number: int,
    stacks: Stacks | None,
    source: Machine,
    options: ReplayOptions,
    reading: Reading | None = None,
) -> PartReplay | None:
    """None if the part lies outside the window."""
    if (part := prepared(survey, number, options.window, stacks)) is None:
        return None
    part, began = with_echoes(part, survey.holds[number], survey.earlier[number])
    recorded = with_single_polls(without_waits_for_cores(part))
    recorded = with_remedy(recorded, *options.after_stall or ())
    del part
    graph = with_waits_as_waits(recorded, judge := Judge(reading))
    check_matched(graph)
    check_modelled(graph)
    return PartReplay(
        graph=graph,
        options=replace(options, scheduler=None),
        baseline=Baseline(Rules.MPI, MpiLowering(graph, source, judge, is_part=True), source),
        sampler=None,
        notes=(),
        _bursts=cache(partial(part_bursts, graph, survey, number, options.window, reading)),
        _cluster=None,
        _recorded=recorded,
        _judge=judge,
        _reading=reading,
        number=number,
        _began=began,
        _earlier=survey.earlier[number],
        _read=partial(replay_of_part, survey, number, stacks, source, options),
    )


def part_bursts(
    graph: Graph, survey: Survey, number: int, window: str, reading: Reading | None = None
) -> Bursts:
    doubt, bursts = reading and reading.doubt, _PartBursts(graph)
    is_as_surveyed = doubt not in OF_BURSTS and not interval_of(window, timed=graph.timed)
    bursts.survey, bursts.number = survey, number if is_as_surveyed else None
    return bursts.read_as(reading) if reading and doubt in SAMPLING_DOUBTS else bursts
