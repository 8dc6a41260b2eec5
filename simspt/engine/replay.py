"""Replaying one run under any number of changes. Every analysis goes through here."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, TypedDict, TypeVar

import numpy as np

from simspt.arrays import Array
from simspt.engine.batch import Means, Responses, Wanted, event_loop_jobs
from simspt.engine.bursts import Bursts
from simspt.engine.caveats import run_caveats, target_caveats
from simspt.engine.cluster import Cluster
from simspt.engine.footprint import reserve_pass, reserve_replay, reserve_responses
from simspt.engine.lowering.choice import choose_lowering
from simspt.engine.noise import NoiseSpec
from simspt.engine.plan import Networks, Plan, in_order
from simspt.engine.resolution import resolve
from simspt.engine.sampling import choose_sampler
from simspt.engine.scenario import Change, Scenario
from simspt.engine.stalls import check_matched
from simspt.engine.timeline import Timeline
from simspt.errors import DeadlockError, InputError, suggestion
from simspt.files import PathLike
from simspt.graph.graph import Graph
from simspt.graph.tables import NONE
from simspt.graph.window import trim
from simspt.machine.machine import Machine
from simspt.machine.presets import resolve_machine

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
    scheduler: str | None
    noise: str | None
    samples: int | None
    seed: int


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
        scheduler: str | None = None,
        noise: str | NoiseSpec | None = None,
        samples: int | None = None,
        seed: int = 0,
    ) -> None:
        for name, value in (("order", order), ("engine", engine)):
            if value not in _CHOICES[name]:
                raise InputError(f"{value!r} is no {name}. {suggestion(value, _CHOICES[name])}")
        if jobs is not None and jobs < 1:
            raise InputError(f"--jobs {jobs} leaves nobody to do the work. Give 1 or more.")
        self.graph = trim(graph, window)
        reserve_replay(self.graph)
        self.sampler = choose_sampler(self.graph, noise, samples, seed)
        check_matched(self.graph)
        self.source, lowering = choose_lowering(self.graph, source_machine, loggops)
        self.warnings = run_caveats(self.graph, order)
        self.warnings += self.sampler.caveats if self.sampler else []
        self._order, self._engine = order, engine
        self._jobs = jobs or len(os.sched_getaffinity(0))
        matched = self.graph.receives.send != NONE
        self._has_races = bool(
            (self.graph.receives.any_source & matched).any() or len(self.graph.holds)
        )
        self._networks = Networks(self.graph, self.source, lowering, order != "recorded")
        self._evaluators: dict[str, None] = {}
        self._cluster = None
        if scheduler:
            named = source_machine and resolve_machine(source_machine)  # Workers lack its file.
            options = {"source_machine": named, "loggops": loggops, "engine": engine, "jobs": jobs}
            luck = {"noise": self.sampler and self.sampler.spec, "samples": samples, "seed": seed}
            self._cluster = Cluster(scheduler, self.graph, {**options, **luck, "window": "all"})

    @property
    def bursts(self) -> Bursts:
        return self._networks.bursts

    @property
    def order(self) -> str:
        """`free` or `recorded`. A stall turns the first into the second."""
        free = not self.graph.ordered or (self._has_races and self._networks.free_order)
        return "free" if free else "recorded"

    @property
    def method(self) -> str:
        """The evaluators used so far, and the order."""
        method = f"{' and '.join(self._evaluators)}, {self.order} order"
        return f"{method}, {self.sampler}" if self.sampler else method

    def describe_source(self) -> str:
        source = self.source
        name = "estimated from the run" if source.name == "estimated" else source.name
        says_it_all = name.startswith("LogGOPS") or not (
            len(self.graph.sends) or len(self.graph.members)
        )
        return name if says_it_all else f"{name} ({source.summary()})"

    def resolve(self, scenario: Scenario) -> Change:
        return self.noted(resolve(scenario, self.bursts, self.source))

    def noted(self, change: Change) -> Change:
        """`change`, once whatever it assumes is among the warnings."""
        for warning in target_caveats(self.graph, self.source, change):
            self._warn(warning)
        return change

    def order_is_fixed(self, change: Change) -> bool:
        """Whether nothing competes, so that run time is convex in the durations."""
        is_mean = self.sampler is not None and self.sampler.kept is None
        return not is_mean and self._networks.lowered(change).network.is_plain

    def run_times(self, changes: Sequence[Change]) -> Array:
        """With noise, this and `responses` give means over samples that all changes share."""
        return self._in_some_order(lambda: self._evaluate(changes, Wanted())).run_time

    def responses(self, changes: Sequence[Change], groups: Array | None = None) -> Responses:
        """Run time, each rank's finish, and the waiting of each group of operations."""
        sums = 0 if groups is None else int(groups.max(initial=NONE)) + 1
        reserve_responses(len(changes), self.graph.ranks + sums)
        return self._in_some_order(lambda: self._evaluate(changes, Wanted(True, groups)))

    def plan(self, changes: Sequence[Change], wanted: Wanted) -> Plan:
        means = Means(self._engine, self._jobs, may_freeze=self._order != "free")
        return Plan(self._networks, changes, wanted, means, self.sampler)

    def parts(
        self, changes: Sequence[Change], rows: Array, wanted: Wanted
    ) -> Iterator[tuple[Array, Responses]]:
        """Some rows of a study as they finish. A stall raises; see `keep_recorded_order`."""
        plan = self.plan(changes, wanted)
        if self._cluster:
            yield from self._cluster.parts(plan, self._order, plan.by_batch(rows))
        else:
            yield from plan.parts(rows)
        self._evaluators |= plan.evaluators

    def timeline(self, change: Change, jitter: Array | None = None) -> Timeline:
        """One replay in full. `jitter` multiplies each operation's work; a stall then raises."""

        def replay() -> Timeline:
            prepared = self._networks.prepare([change], jitter)
            reserve_pass(prepared.lowered.network.tasks)
            if self.sampler and self.sampler.kept is not None and jitter is None:
                prepared = self.sampler.samples_of(prepared, change)(self.sampler.kept)
            self._evaluators["SimPy" if self._engine == "simpy" else "event loop"] = None
            return Timeline.replayed(prepared, change, self._engine)

        return self._in_some_order(replay) if jitter is None else replay()

    def by_sample(
        self, change: Change, read: Callable[[Timeline], Sequence[Array]]
    ) -> tuple[Array, list[Array]]:
        """Each noisy sample's run time, and the means of what `read` finds in its timeline."""

        def replay() -> tuple[Array, list[Array]]:
            assert self.sampler
            plain, times = self._networks.prepare([change]), np.zeros(len(self.sampler.numbers))
            sample = self.sampler.samples_of(plain, change)

            def measure(number: int) -> Sequence[Array]:
                timeline = Timeline.replayed(sample(number), change, self._engine)
                times[number] = timeline.run_time
                return read(timeline)

            return times, self.sampler.mean(
                measure, event_loop_jobs(plain, self._engine, self._jobs)
            )

        self._evaluators["SimPy" if self._engine == "simpy" else "event loop"] = None
        return self._in_some_order(replay)

    def keep_typical_sample(self, change: Change) -> None:
        """With noise, make everything from now on use the sample with the median run time."""
        if self.sampler and self.sampler.kept is None:
            self._warn(self.sampler.keep_median(self.by_sample(change, lambda _: ())[0]))
            self._cluster = None  # Its workers would go on with all samples.

    def rank_finish_with(self, change: Change, hook: Hook) -> Array:
        """A replay in SimPy, beside the processes and resources that `hook` adds."""
        from simspt.engine.hook import run_with_hook

        if self._engine == "fast":
            raise InputError("A hook runs in SimPy. Leave out engine='fast'.")
        if self.sampler:
            raise InputError(
                "A hook runs once, and noise many times. Draw inside the hook instead."
            )
        self._evaluators["SimPy"] = None
        prepared = self._networks.prepare([change])
        return run_with_hook(prepared, self.bursts, prepared.prices(change), hook).rank_finish

    def keep_recorded_order(self) -> bool:
        """After a stall: give up the free order, if there is one to give up."""
        if not (self._networks.free_order and self._has_races):
            return False
        self._networks.free_order, self._order = False, "recorded"
        self._warn(
            "Deciding wildcards and locks again stalled, since later calls keep their recorded "
            "partners. The recorded order is used instead."
        )
        return True

    def _in_some_order(self, replay: Callable[[], Answer]) -> Answer:
        try:
            return replay()
        except DeadlockError:
            if not self.keep_recorded_order():
                raise
        return replay()

    def _evaluate(self, changes: Sequence[Change], wanted: Wanted) -> Responses:
        rows = np.arange(len(changes))
        if self._cluster:
            return in_order(list(self.parts(changes, rows, wanted)))
        plan = self.plan(changes, wanted)
        responses = plan.responses(rows)
        self._evaluators |= plan.evaluators
        return responses

    def _warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)
