"""Replaying one run under any number of changes. Every analysis goes through here."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, TypedDict, TypeVar

import numpy as np

from simspt.arrays import Array
from simspt.engine.batch import Batch, Responses, Wanted
from simspt.engine.bursts import Bursts
from simspt.engine.caveats import run_caveats, target_caveats
from simspt.engine.lowering.choice import choose_lowering
from simspt.engine.lowering.lowered import Lowered, Setting
from simspt.engine.prepared import Prepared
from simspt.engine.resolution import resolve
from simspt.engine.scenario import Change, Scenario
from simspt.engine.stalls import check_matched
from simspt.engine.timeline import Timeline
from simspt.errors import DeadlockError, InputError, suggestion
from simspt.files import PathLike
from simspt.graph.graph import Graph
from simspt.graph.tables import NONE
from simspt.graph.window import trim
from simspt.machine.machine import Machine

if TYPE_CHECKING:
    from simspt.engine.hook import Hook

Answer = TypeVar("Answer")
_CHOICES = {"order": ("auto", "recorded", "free"), "engine": ("auto", "simpy", "fast")}


class ReplayOptions(TypedDict, total=False):
    source_machine: Machine | PathLike | None
    loggops: str | None
    window: str
    order: str
    engine: str
    jobs: int | None


class Replay:
    def __init__(
        self,
        graph: Graph,
        source_machine: Machine | PathLike | None = None,
        loggops: str | None = None,
        window: str = "mpi",
        order: str = "auto",
        engine: str = "auto",
        jobs: int | None = None,
    ) -> None:
        for name, value in (("order", order), ("engine", engine)):
            if value not in _CHOICES[name]:
                raise InputError(f"{value!r} is no {name}. {suggestion(value, _CHOICES[name])}")
        if jobs is not None and jobs < 1:
            raise InputError(f"--jobs {jobs} leaves nobody to do the work. Give 1 or more.")
        self.graph = trim(graph, window)
        check_matched(self.graph)
        self.source, self._lowering = choose_lowering(self.graph, source_machine, loggops)
        self.warnings = run_caveats(self.graph, order)
        self._order, self._engine = order, engine
        self._jobs = jobs or len(os.sched_getaffinity(0))
        matched = self.graph.receives.send != NONE
        self._has_races = bool(
            (self.graph.receives.any_source & matched).any() or len(self.graph.holds)
        )
        self._free_order = order != "recorded"
        self._evaluators: dict[str, None] = {}
        self._last_lowered: tuple[Hashable, Lowered] | None = None

    @cached_property
    def bursts(self) -> Bursts:
        return Bursts(self.graph)

    @property
    def method(self) -> str:
        """The evaluators used so far, and the order."""
        free = not self.graph.ordered or (self._has_races and self._free_order)
        return f"{' and '.join(self._evaluators)}, {'free' if free else 'recorded'} order"

    def describe_source(self) -> str:
        source = self.source
        name = "estimated from the run" if source.name == "estimated" else source.name
        says_it_all = name.startswith("LogGOPS") or not (
            len(self.graph.sends) or len(self.graph.members)
        )
        return name if says_it_all else f"{name} ({source.summary()})"

    def resolve(self, scenario: Scenario) -> Change:
        change = resolve(scenario, self.bursts, self.source)
        for warning in target_caveats(self.graph, self.source, change):
            self._warn(warning)
        return change

    def order_is_fixed(self, change: Change) -> bool:
        """Whether nothing competes, so that run time is convex in the durations."""
        return self._lowered(self._setting(change)).network.is_plain

    def run_times(self, changes: Sequence[Change]) -> Array:
        return self._in_some_order(lambda: self._evaluate(changes, Wanted())).run_time

    def responses(self, changes: Sequence[Change], groups: Array | None = None) -> Responses:
        """Run time, each rank's finish, and the waiting of each group of operations."""
        return self._in_some_order(lambda: self._evaluate(changes, Wanted(True, groups)))

    def timeline(self, change: Change, jitter: Array | None = None) -> Timeline:
        """One replay in full. `jitter` multiplies each operation's work; a stall then raises."""

        def replay() -> Timeline:
            prepared = self._prepare([change], jitter)
            prices = prepared.prices(change)
            self._evaluators["SimPy" if self._engine == "simpy" else "event loop"] = None
            return Timeline.of(prepared, prices, prepared.run(prices, self._engine))

        return self._in_some_order(replay) if jitter is None else replay()

    def rank_finish_with(self, change: Change, hook: Hook) -> Array:
        """A replay in SimPy, beside the processes and resources that `hook` adds."""
        from simspt.engine.hook import run_with_hook

        if self._engine == "fast":
            raise InputError("A hook runs in SimPy. Leave out engine='fast'.")
        self._evaluators["SimPy"] = None
        prepared = self._prepare([change])
        return run_with_hook(prepared, self.bursts, prepared.prices(change), hook).rank_finish

    def _in_some_order(self, replay: Callable[[], Answer]) -> Answer:
        try:
            return replay()
        except DeadlockError:
            if not (self._free_order and self._has_races):
                raise
        self._free_order = False
        answer = replay()
        self._warn(
            "Deciding wildcards and locks again stalled, since later calls keep their recorded "
            "partners. The recorded order is used instead."
        )
        return answer

    def _evaluate(self, changes: Sequence[Change], wanted: Wanted) -> Responses:
        by_shape: dict[Hashable, list[int]] = defaultdict(list)
        for row, change in enumerate(changes):
            by_shape[self._lowering.shape(self._setting(change))].append(row)
        parts = [Responses(np.zeros(0), np.zeros((0, 0)), np.zeros((0, 0)))] * (not changes)
        for rows in by_shape.values():
            alike = [changes[row] for row in rows]
            batch = Batch(self._prepare(alike), wanted, self._engine, self._jobs)
            responses, evaluator = batch.evaluate(alike, may_freeze=self._order != "free")
            self._evaluators[evaluator] = None
            parts.append(responses)
            del batch  # Its network must go before the next is lowered.
        place = np.argsort([row for rows in by_shape.values() for row in rows])
        return Responses(*(np.concatenate(column)[place] for column in zip(*parts, strict=True)))

    def _prepare(self, changes: Sequence[Change], jitter: Array | None = None) -> Prepared:
        bursts, lowered = self.bursts, self._lowered(self._setting(changes[0]))
        return Prepared(lowered, bursts, self.source, changes, jitter)

    def _setting(self, change: Change) -> Setting:
        delayed = frozenset(target.site for target, _ in change.delays)
        return Setting(change.machine or self.source, self._free_order, delayed)

    def _lowered(self, setting: Setting) -> Lowered:
        key = self._lowering.shape(setting), setting.free_order
        if self._last_lowered is None or self._last_lowered[0] != key:
            self._last_lowered = None
            self._last_lowered = key, self._lowering.lower(setting)
        return self._last_lowered[1]

    def _warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)
