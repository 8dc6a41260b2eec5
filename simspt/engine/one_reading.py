"""Lowering, costing and evaluating changes to a run that has been read in one way."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np

from simspt.engine.anchor.readings import Reading
from simspt.engine.cost.bursts import Bursts
from simspt.engine.cost.dag import CostedDag
from simspt.engine.cost.memory import MemoryModel
from simspt.engine.cost.noise import Sampler
from simspt.engine.cost.remedies import MovedWork, WorkMoves
from simspt.engine.cost.serial import Activity
from simspt.engine.cost.work import resolve
from simspt.engine.lower import Baseline, Rules
from simspt.engine.lower.builder import LoweredRun, Variant, reserve_pass
from simspt.engine.lower.schedule import ScheduleLowering
from simspt.engine.lower.weights import with_weights
from simspt.engine.options import ReplayOptions
from simspt.engine.remedies import resolve_remedies
from simspt.engine.run import (
    Evaluator,
    Method,
    Outputs,
    Responses,
    TapeCache,
    choose_evaluator,
    in_threads,
    loop_jobs,
)
from simspt.engine.scenario import Change, Scenario
from simspt.engine.timeline import Timeline
from simspt.graph.graph import Graph
from simspt.graph.weights import has_weights
from simspt.machine.machine import Machine
from simspt.support.arrays import Array
from simspt.support.errors import InputError
from simspt.support.memory import reserve
from simspt.support.progress import stage
from simspt.support.text import counted

if TYPE_CHECKING:
    from simspt.engine.run.hook import Hook


Answer = TypeVar("Answer")

_TASKS_KEPT = 10_000_000  # Up to this many in all, samples are kept for the next part of a study.


class Latest(Generic[Answer]):
    """A cache of one large thing, which goes before the next is made."""

    def __init__(self) -> None:
        self._held: dict[Hashable, Answer] = {}

    def get(self, key: Hashable, make: Callable[[], Answer]) -> Answer:
        if key not in self._held:
            self._held.clear()
            self._held[key] = make()
        return self._held[key]


@dataclass(frozen=True, eq=False, kw_only=True)
class OneReading:
    """What a `Replay` does in this process, and without its other readings."""

    graph: Graph
    options: ReplayOptions
    baseline: Baseline
    sampler: Sampler | None
    _bursts: Callable[[], Bursts]
    _recorded: Graph  # Before any of its work was found to be waiting.
    _reading: Reading | None = None  # None for the likely one.
    _likely_moves: WorkMoves | None = None  # Where this reading has the same stages.
    _dags: Latest[tuple[Callable[[], LoweredRun], TapeCache]] = field(default_factory=Latest)

    @property
    def source(self) -> Machine:
        return self.baseline.machine

    @property
    def bursts(self) -> Bursts:
        return self._bursts()

    @cached_property
    def moves(self) -> WorkMoves:
        """It holds a copy of this replay, as a circle of references would keep both in memory."""
        plain = replace(self, sampler=None)

        def activity() -> Activity:
            return Activity.of(plain.timeline(Change()))

        return self._likely_moves or WorkMoves(self._bursts, self.source, activity, self._reading)

    @cached_property
    def memory(self) -> MemoryModel | None:
        """LogGOPS and task graphs know no nodes."""
        if self.baseline.rules is not Rules.MPI:
            return None
        return MemoryModel(self.graph, self._bursts, self.source, self._reading)

    # Batches of scenarios

    def resolve(self, scenario: Scenario) -> Change:
        change = resolve(scenario, self.bursts, self.source)
        if not scenario.remedy:
            return change
        rules = self.baseline.rules
        return change + resolve_remedies(scenario.remedy, self.graph, rules, self.moves)

    def order_is_fixed(self, change: Change) -> bool:
        """Whether nothing competes, so that run time is convex in the durations."""
        is_mean = self.sampler is not None and not self.sampler.is_median
        if is_mean or change.moving or (self.memory and self.memory.matters(change)):
            return False
        return self._lowering_for(change)[0]().dag.is_plain

    def evaluator(
        self, changes: Sequence[Change], outputs: Outputs
    ) -> Callable[[Array], Responses]:
        """What evaluates any rows of `changes`, in any parts, with the same answers."""
        return self._evaluator(changes, outputs, self.batches(changes))

    def costed(self, changes: Sequence[Change]) -> CostedDag:
        """`changes` must share one DAG."""
        return self._costed(CostedDag, changes)

    def _costed(self, kind: type[CostedDag], changes: Sequence[Change]) -> CostedDag:
        moves = any(change.moving for change in changes)
        moved = MovedWork(self.moves, self.source, changes) if moves else None
        lower, _ = self._lowering_for(changes[0])
        return kind(lower, self.bursts, self.source, changes, moved, self.memory)

    # Single scenarios in full

    def timeline(self, change: Change) -> Timeline:
        """Without noise, unless this is the replay of one typical sample."""
        costed = self.costed([change])
        reserve_pass(costed.lowered.dag.tasks)
        if self.sampler and self.sampler.is_median:
            costed = self._samples_of(costed)(self.sampler.numbers[0])
        return Timeline.of(costed, self.options.engine)

    def read_timelines(
        self, change: Change, read: Callable[[Timeline], Array]
    ) -> list[tuple[Array, float]]:
        """What `read` finds in each part's timeline, with that part's weight."""
        return [(read(self.timeline(change)), 1)]

    def by_sample(
        self, change: Change, read: Callable[[Timeline], Sequence[Array]]
    ) -> tuple[Array, list[Array]]:
        """Each noisy sample's run time, and the means of what `read` finds in its timeline."""
        sample, times = self._samples_of(self.costed([change])), {}

        def measure(number: int) -> Sequence[Array]:
            timeline = Timeline.of(sample(number), self.options.engine)
            times[number] = timeline.run_time
            return read(timeline)

        means = self._mean_over_samples(measure)
        return np.array([times[number] for number in sorted(times)]), means

    def with_hook(self, change: Change, hook: Hook) -> Responses:
        """A replay in SimPy, beside the processes and resources that `hook` adds."""
        from simspt.engine.run.hook import run_with_hook

        if self.options.engine == "fast":
            raise InputError("A hook runs in SimPy. Leave out engine='fast'.")
        if self.sampler:
            raise InputError(
                "A hook runs once, and noise many times. Draw inside the hook instead."
            )
        finish = run_with_hook(self.costed([change]), self.bursts, hook).rank_finish[None]
        return Responses(finish.max(axis=1), finish, finish[:, :0], (Method(Evaluator.SIMPY),))

    def _variant(self, change: Change) -> Variant:
        delayed = frozenset(target.site for target, _ in change.delays)
        calls = tuple(fix for fix in change.remedies if fix.kind.changes_calls)
        is_free = self.options.order != "recorded"
        return Variant(change.machine or self.source, is_free, delayed, calls)

    def _lowering_for(self, change: Change) -> tuple[Callable[[], LoweredRun], TapeCache]:
        variant, lowering, graph = self._variant(change), self.baseline.lowering, self.graph
        is_weighed = has_weights(self._recorded)

        def lower() -> LoweredRun:
            reserve_replay(graph, lowered=True)
            lowered = lowering.lower(variant)
            return with_weights(lowered, graph) if is_weighed else lowered

        shape = lowering.shape(variant), variant.free_order
        return self._dags.get(shape, lambda: (cache(lower), TapeCache()))

    def batches(self, changes: Sequence[Change]) -> Array:
        """A number for each change, equal for those that share a DAG."""
        if self.sampler and self.sampler.depends_on_scenario:
            return np.arange(len(changes))
        numbers: dict[Hashable, int] = {}
        variants = [*map(self._variant, changes)]
        keys = [(id(each.machine), *each[1:]) for each in variants]  # A machine is slow to hash.
        found = {
            key: numbers.setdefault(self.baseline.lowering.shape(variant), len(numbers))
            for key, variant in dict(zip(keys, variants, strict=True)).items()
        }
        return np.array([found[key] for key in keys], int)

    def _evaluator(
        self, changes: Sequence[Change], outputs: Outputs, batch_of: Array
    ) -> Callable[[Array], Responses]:
        latest: Latest[Callable[[Array], Responses]] = Latest()

        def evaluate(rows: Array) -> Responses:
            parts = []
            for number in np.unique(batch_of[rows]).tolist():
                members, part = np.flatnonzero(batch_of == number), rows[batch_of[rows] == number]
                batch = (changes[row] for row in members.tolist())
                choose = partial(self._choose, batch, outputs)
                parts.append((part, latest.get(number, choose)(np.searchsorted(members, part))))
            return in_order(parts)

        return evaluate

    def _choose(self, batch: Iterable[Change], outputs: Outputs) -> Callable[[Array], Responses]:
        costed, lowering = self.costed(list(batch)), self.baseline.lowering
        if not self.sampler:
            _, tapes = self._lowering_for(costed.changes[0])
            schedule = lowering if isinstance(lowering, ScheduleLowering) else None
            return choose_evaluator(costed, outputs, self.options, tapes, schedule)
        sample, alone = self._samples_of(costed), replace(self.options, jobs=1)
        fits = costed.dag.tasks * len(self.sampler.numbers) <= _TASKS_KEPT

        @lru_cache(None if fits else 0)
        def evaluator_of(number: int) -> Callable[[Array], Responses]:
            return choose_evaluator(sample(number), outputs, alone, TapeCache())

        def evaluate(rows: Array) -> Responses:
            methods: set[Method] = set()

            def measure(number: int) -> Sequence[Array]:
                responses = evaluator_of(number)(rows)
                methods.update(Method(method.evaluator) for method in responses.methods)
                return responses.columns

            run_time, finish, waiting = self._mean_over_samples(measure)
            return Responses(run_time, finish, waiting, tuple(sorted(methods, key=str)))

        return evaluate

    def _samples_of(self, costed: CostedDag) -> Callable[[int], CostedDag]:
        sampler, busy = self.sampler, cache(lambda: Timeline.of(costed, "fast").busy)
        assert sampler
        return lambda number: costed.with_noise(sampler.draw(number, busy))

    def _mean_over_samples(self, measure: Callable[[int], Sequence[Array]]) -> list[Array]:
        """The sums go in the order of the samples, so that threads change no digit."""
        assert self.sampler
        numbers, totals = self.sampler.numbers, list[Array]()
        with stage("Replaying samples", len(numbers)) as advance:
            for arrays in in_threads(measure, numbers, loop_jobs(self.graph, self.options)):
                totals = totals or [np.zeros(array.shape) for array in arrays]
                totals = [total + array for total, array in zip(totals, arrays, strict=True)]
                advance(1)
        return [total / len(numbers) for total in totals]


def in_order(parts: Sequence[tuple[Array, Responses]]) -> Responses:
    """The responses of some parts, by rising row."""
    joined = Responses.joined([responses for _, responses in parts])
    return joined.take(np.argsort(np.concatenate([rows for rows, _ in parts]))) if parts else joined


def reserve_replay(graph: Graph, *, lowered: bool) -> None:
    """For a DAG and one event loop, or else for the schedule loop. The bytes were measured."""
    ops, sends, members = len(graph.ops), len(graph.sends), len(graph.members)
    size = 170 * ops + 230 * sends + 60 * members if lowered else 36 * (ops + sends)
    reserve(size, f"Replaying {counted(ops, 'operation')}")
