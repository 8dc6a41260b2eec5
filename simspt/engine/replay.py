"""Replaying one run under any number of changes. Every analysis goes through here."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from simspt.engine.anchor.cores import without_waits_for_cores
from simspt.engine.anchor.polls import with_single_polls
from simspt.engine.anchor.pools import with_inferred_pools
from simspt.engine.anchor.readings import Doubt, Judge, Reading
from simspt.engine.anchor.stalled_pools import with_remedy
from simspt.engine.anchor.stretches import half_sample, half_samples
from simspt.engine.anchor.waits import with_waits_as_waits
from simspt.engine.caveats import (
    growth_caveats,
    has_races,
    memory_caveats,
    run_caveats,
    storage_caveats,
    target_caveats,
)
from simspt.engine.cost.bursts import SAMPLING_DOUBTS, Bursts
from simspt.engine.cost.devices import DEVICE_DOUBTS, device_readings
from simspt.engine.cost.memory import control_of, is_control
from simspt.engine.cost.new_network import network_readings, on_other_network
from simspt.engine.cost.noise import Sampler, parse_noise
from simspt.engine.cost.occupancies import with_demands
from simspt.engine.lower import Rules, choose_baseline
from simspt.engine.one_reading import Latest, OneReading, in_order, reserve_replay
from simspt.engine.options import ReplayOptions
from simspt.engine.run import (
    RUN_TIME_ONLY,
    Evaluator,
    Method,
    Outputs,
    Responses,
)
from simspt.engine.run.cluster import Cluster
from simspt.engine.run.stalls import check_matched
from simspt.engine.scenario import Change
from simspt.formats import Run, load
from simspt.graph.deriving import with_stacks
from simspt.graph.graph import Graph
from simspt.graph.stacks import Stacks
from simspt.graph.weights import weighed
from simspt.graph.window import trim
from simspt.kernels.tape import LANES
from simspt.machine.machine import resolve_machine
from simspt.machine.storage import Storage
from simspt.support.arrays import NONE, Array
from simspt.support.errors import Caveat, Topic, about_option
from simspt.support.memory import reserve
from simspt.support.text import counted
from simspt.support.units import format_time

_SECONDS_A_PART = 1.0
_BYTES_A_NUMBER = 24  # A response is held in parts, joined and sorted.
_OF_OTHER_STORAGE = (Doubt.STORAGE_LIMIT, Doubt.PAGE_CACHE)  # Moot on the recorded storage.


@dataclass(frozen=True, eq=False, kw_only=True)
class Replay(OneReading):
    """It never changes, so all its answers share one kind of order.

    A stall is an error here, which `in_one_order` handles.
    """

    notes: tuple[Caveat, ...]
    _cluster: Cluster | None
    _judge: Judge

    @classmethod
    def of(cls, graph: Graph, options: ReplayOptions) -> Replay:
        if options.memory_from is not None:
            with about_option("memory_from"):
                graph, _ = with_demands([graph, load(options.memory_from)])
            options = replace(options, memory_from=None)
        with about_option("window"):
            trimmed = trim(with_inferred_pools(graph), options.window)
        recorded = with_single_polls(without_waits_for_cores(trimmed))
        recorded = with_remedy(recorded, *options.after_stall or ())
        reserve_replay(recorded, lowered=graph.ordered)
        graph = with_waits_as_waits(recorded, judge := Judge())
        with about_option("noise"):
            noise = None if options.noise is None else parse_noise(options.noise)
            draws = options.samples, options.seed
            sampler = Sampler.of(noise, weighed(graph), *draws) if noise else None
        check_matched(graph)
        named = None if options.source_machine is None else resolve_machine(options.source_machine)
        cluster = None
        if options.scheduler:  # Workers may lack the files that the options name.
            theirs = replace(
                options, source_machine=named, noise=noise, window="all", scheduler=None
            )
            cluster = Cluster(options.scheduler, trimmed, partial(_opened, graph.stacks, theirs))
        return cls(
            graph=weighed(graph),
            options=options,
            baseline=choose_baseline(graph, recorded, named, options.loggops, judge),
            sampler=sampler,
            notes=tuple(run_caveats(weighed(graph), options, sampler)),
            _bursts=cache(partial(Bursts, graph)),
            _cluster=cluster,
            _recorded=recorded,
            _judge=judge,
        )

    def typical(self, change: Change) -> Replay:
        """With noise, the replay of the one sample that has the median run time under `change`."""
        if not self.sampler or self.sampler.is_median:
            return self
        times, _ = self.by_sample(change, lambda _: ())
        note = Caveat(
            Topic.NOISE,
            f"This describes one noisy replay: the median of {len(times):,}, whose run times "
            f"go from {format_time(times.min())} to {format_time(times.max())}.",
        )
        sampler = self.sampler.median(times)
        return replace(self, sampler=sampler, notes=(*self.notes, note), _cluster=None)

    def other_readings(self, changes: Sequence[Change]) -> Iterator[tuple[Doubt, Replay]]:
        """The same recording, read in each other way that could matter to `changes`.

        Each is made when its turn comes, as it may be as large as this one.
        """
        machines = (self.source, *(change.machine for change in changes if change.machine))
        is_moot = () if len({*map(Storage.of, machines)}) > 1 else _OF_OTHER_STORAGE
        for reading in self.open_readings(changes, self.is_sampled(changes)):
            if reading.doubt in is_moot or is_control(reading):
                continue
            if reading.doubt is not Doubt.OVERLAP or any(change.remedies for change in changes):
                yield reading.doubt, self._read_as(reading)

    def memory_control(self, reading: Replay) -> Replay:
        """What the guess of this replay, or of another `reading`, does on the source's memory."""
        return self._read_as(control_of(reading._reading))

    def is_sampled(self, changes: Sequence[Change]) -> bool:
        """Whether samples have a say in what `changes` do."""
        sites = {t.site for change in changes for t, _ in change.speedups}
        sites |= {t.site for change in changes for fix in change.moving for t in fix.targets}
        machines = (self.source, *(change.machine for change in changes if change.machine))
        by_machine = any(machine.site_speeds for machine in machines)
        return bool(by_machine or self._bursts().is_sampled[list(sites)].any())

    def open_readings(self, changes: Sequence[Change], is_sampled: bool) -> list[Reading]:
        """Those of every rule, whether or not they could matter."""
        moving = dict.fromkeys(fix for change in changes for fix in change.moving)
        return [
            *(self.bursts.other_readings if is_sampled else ()),
            *self._judge.others,
            *half_samples(self._recorded),
            *(self.memory.other_readings(changes) if self.memory else ()),
            *self.moves.other_readings(moving),
            *device_readings(self.graph, self.source, changes),
            *network_readings(self.graph, self.source, changes),
        ]

    def _read_as(self, reading: Reading) -> Replay:
        other = replace(self, _reading=reading)
        if reading.doubt in (Doubt.JITTER, Doubt.MEMORY, Doubt.WORKERS):
            return other
        if reading.doubt in DEVICE_DOUBTS:
            return replace(other, _bursts=cache(partial(self.bursts.read_on_devices, reading)))
        if reading.doubt is Doubt.SHARES:
            other = replace(other, _likely_moves=self.moves)
        if reading.doubt in SAMPLING_DOUBTS:
            return replace(other, _bursts=cache(partial(self.bursts.read_as, reading)))
        if reading.doubt is Doubt.STRETCHES:
            graph = half_sample(self.graph, reading.case)
            bursts = cache(partial(self.bursts.with_work_of, graph))
            return replace(other, graph=graph, _bursts=bursts, _dags=Latest())
        graph = with_waits_as_waits(self._recorded, judge := Judge(reading, self._judge))
        if reading.doubt is Doubt.NEW_NETWORK:
            graph = on_other_network(graph, self.source, is_slow=reading.verdict)
        baseline = choose_baseline(graph, self._recorded, self.source, self.options.loggops, judge)
        if reading.doubt in (Doubt.GROWTH, Doubt.ABSENT_RANKS, Doubt.SPIN_HOLDS, Doubt.SPIN_CYCLES):
            other = replace(other, _bursts=cache(partial(self.bursts.with_work_of, graph)))
        if reading.doubt in (Doubt.POLLS, Doubt.WAIT_LOOPS, Doubt.DEADLINES, Doubt.LOADER):
            other = replace(other, _bursts=cache(partial(Bursts, graph)))
        return replace(other, graph=weighed(graph), baseline=baseline, _dags=Latest())

    # What results say about the replay

    @property
    def doubt(self) -> Doubt | None:
        """What this reading settles otherwise than the likely one."""
        return self._reading.doubt if self._reading else None

    @property
    def sampled_sites(self) -> Array:
        """With those whose samples this reading takes for waiting."""
        return np.unique(self._recorded.samples.site)

    @property
    def operations(self) -> int:
        return len(self.graph.ops)

    @property
    def computation(self) -> float:
        return float(self.graph.ops.work.sum())

    @property
    def drifts(self) -> bool:
        """Whether a long run's threads were seen to get parts ahead of those they compete with."""
        return False

    @property
    def has_races(self) -> bool:
        return has_races(self.graph)

    @property
    def source_is_estimate(self) -> bool:
        is_named = self.options.source_machine is not None
        return self.baseline.rules is Rules.MPI and self.graph.timed and not is_named

    def caveats(self, *changes: Change) -> list[Caveat]:
        """Whatever was guessed, kept or left out, in the run and under these changes."""
        machines = {id(change.machine): change.machine for change in changes}.values()
        assumed = (
            caveat
            for machine in filter(None, machines)
            for caveat in target_caveats(
                self.graph, self.baseline, self.source_is_estimate, machine
            )
        )
        targets = [*filter(None, machines)] or [self.source] * bool(changes)
        on_files = storage_caveats(self.graph, self.baseline, targets)
        of_memory = (
            caveat
            for machine in filter(None, machines)
            for caveat in memory_caveats(self.graph, self.source, self.memory, machine)
        )
        is_unplaced = bool(changes) and not any(machines) and self.options.source_machine is None
        of_growth = growth_caveats(self.graph) if is_unplaced else ()
        return list(dict.fromkeys([*self.notes, *assumed, *on_files, *of_memory, *of_growth]))

    def describe_method(self, methods: Iterable[Method]) -> str:
        """`methods` are those of the responses and timelines that a result rests on."""
        used = " and ".join(dict.fromkeys(map(str, methods)))
        is_free = self.options.order != "recorded" and self.has_races
        order = "free" if is_free or not self.graph.ordered else "recorded"
        return f"{used}, {order} order" + f", {self.sampler}" * bool(self.sampler)

    def describe_source(self) -> str:
        name = "estimated from the run" if self.source_is_estimate else self.source.name
        has_figures = self.baseline.rules is Rules.LOGGOPS and self.options.source_machine is None
        communicates = len(self.graph.sends) or len(self.graph.members)
        return f"{name} ({self.source.summary()})" if communicates and not has_figures else name

    # Batches of scenarios

    def run_times(self, changes: Sequence[Change]) -> Array:
        return self.responses(changes).run_time

    def responses(self, changes: Sequence[Change], outputs: Outputs = RUN_TIME_ONLY) -> Responses:
        """With noise, these are means over samples that all the changes share."""
        sums = 0 if outputs.groups is None else int(outputs.groups.max(initial=NONE)) + 1
        numbers = self.graph.ranks * outputs.ranks + sums
        work = (
            f"Keeping {counted(numbers, 'result')} for each of {counted(len(changes), 'scenario')}"
        )
        reserve(_BYTES_A_NUMBER * len(changes) * numbers, work, "Ask for fewer")
        rows = np.arange(len(changes))
        if self._cluster:
            return in_order(list(self.parts(changes, rows, outputs)))
        return self.evaluator(changes, outputs)(rows)

    def parts(
        self,
        changes: Sequence[Change],
        rows: Array,
        outputs: Outputs = RUN_TIME_ONLY,
    ) -> Iterator[tuple[Array, Responses]]:
        """Some rows of a long study as they finish, in parts of about a second."""
        batch_of = self.batches(changes)
        rows = rows[np.argsort(batch_of[rows], kind="stable")]  # So that it is lowered least often.
        if self._cluster:
            study = partial(_on_a_worker, self._reading, self.options.order, changes, outputs)
            yield from self._cluster.parts(study, rows)
            return
        evaluate, size = self._evaluator(changes, outputs, batch_of), self.options.threads
        while len(rows):
            part, rows, began = np.sort(rows[:size]), rows[size:], time.monotonic()
            yield part, (responses := evaluate(part))
            size *= 4 if time.monotonic() - began < _SECONDS_A_PART / 2 else 1
            if responses.methods[-1].evaluator in (Evaluator.TAPE, Evaluator.FROZEN_TAPE):
                size = max(size, LANES * self.options.threads)


def _opened(stacks: Stacks | None, options: ReplayOptions, stored: Run) -> Replay:
    return Replay.of(with_stacks(load(stored), stacks), options)


def _on_a_worker(
    reading: Reading | None, order: str, changes: Sequence[Change], outputs: Outputs, likely: Replay
) -> Callable[[Array], Responses]:
    replay = likely._read_as(reading) if reading else likely
    return replace(replay, options=replace(replay.options, order=order)).evaluator(changes, outputs)
