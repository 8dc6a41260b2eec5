"""Replaying a long run part by part, so that memory follows its width and not its length.

A survey finds what has to be the same in all parts. Each part is then anchored and lowered as any
graph is, and begins at the *frontier*: where the parts before it left each thread.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import compress
from typing import NoReturn

import numpy as np

from simspt.engine.anchor.cores import without_waits_for_cores
from simspt.engine.anchor.readings import Doubt, Judge, Reading
from simspt.engine.anchor.waits import with_waits_as_waits
from simspt.engine.caveats import run_caveats
from simspt.engine.cost.bursts import SAMPLING_DOUBTS, Bursts
from simspt.engine.cost.work import resolve
from simspt.engine.lower import choose_baseline
from simspt.engine.options import ReplayOptions
from simspt.engine.replay import Replay
from simspt.engine.run import RUN_TIME_ONLY, Evaluator, Method, Outputs, Responses
from simspt.engine.run.cluster import Cluster
from simspt.engine.scenario import Change, Scenario, select, with_named_sites
from simspt.engine.streaming.drift import fits_whole
from simspt.engine.streaming.errors import WholeRunError
from simspt.engine.streaming.partwise import DRIFTING, PartTimeline, PartwiseReplay, trial_of
from simspt.engine.streaming.passes import Batch, Passes
from simspt.engine.streaming.summed import RunningSums
from simspt.engine.streaming.survey import Survey
from simspt.engine.timeline import Timeline
from simspt.graph.deriving import with_stacks
from simspt.graph.graph import Graph
from simspt.graph.parts import LongRun, in_parts
from simspt.graph.window import trim_part
from simspt.machine.machine import resolve_machine
from simspt.support.arrays import NONE, Array
from simspt.support.errors import Caveat, InputError, about_option

__all__ = ["PartTimeline", "StreamedReplay"]

_FEW_SCENARIOS = 4
_ANSWERS_KEPT = 32
_MOST_SCENARIOS = 1024  # In one pass.
_MOST_AT_OWN_PACE = 64  # Their costs in all the parts are held at once.
_MOST_TIMES = 4_000_000  # In a frontier.
_NEEDS_THE_WHOLE = {"noise": "Noise", "loggops": "LogGOPS", "memory_from": "A second occupancy"}


@dataclass(frozen=True, eq=False, kw_only=True)
class StreamedReplay(PartwiseReplay):
    """It answers for the whole run, but holds none of it.

    `graph` is only an excerpt, with all the sites and samples. `bursts` are summed over the window.
    Whatever needs every operation at once raises WholeRunError.
    """

    @classmethod
    def over(
        cls,
        run: LongRun,
        options: ReplayOptions,
        what_if: Scenario | None = None,
        patterns: Collection[str] = (),
    ) -> StreamedReplay:
        """`what_if` and `patterns` may name derived sites; see `deriving`."""
        for option, name in _NEEDS_THE_WHOLE.items():
            if getattr(options, option) is not None:
                raise WholeRunError(name)
        if "job_ranks" in run.notes.provenance or (run.threads.device != NONE).any():
            raise WholeRunError("A profiler's trace")  # Sums of bursts lose kernels and transfers.
        survey = Survey.of(run, options.threads)
        with about_option("window"):
            survey.check_window(options.window)
        (graph,) = with_named_sites([survey.excerpt], what_if or Scenario(), patterns)
        named = None if options.source_machine is None else resolve_machine(options.source_machine)
        seen = trim_part(graph, options.window, survey.edges) if options.window == "mpi" else None
        recorded = without_waits_for_cores(seen or graph)
        seen = with_waits_as_waits(recorded, Judge())
        baseline, cluster = choose_baseline(seen, recorded, named, None, Judge()), None
        if options.scheduler:  # Workers may lack the files that the options name.
            theirs = replace(options, source_machine=named, scheduler=None)
            needed = graph.stacks and {"module:*", *graph.stacks.pairs}
            cluster = Cluster(options.scheduler, run, partial(_opened, theirs, needed or ()))
        return cls(
            graph=graph,
            options=options,
            baseline=baseline,
            sampler=None,
            notes=tuple(run_caveats(graph, options, None, survey.left_out)),
            _bursts=cache(partial(Bursts, graph)),
            _cluster=cluster,
            _recorded=graph,
            _judge=Judge(),
            run=run,
            _passes=Passes(survey, graph, baseline.machine, options),
        )

    def keep_readings(self) -> None:
        """For a study that bounds many batches: its other readings are made ready only once."""
        self._passes.keeps_readings = True

    @property
    def needs_whole_timelines(self) -> bool:
        """Whether only the timelines of its drifting threads need `whole`, and that fits."""
        return self._passes.survey.drifts and self._has_own_pace and fits_whole(self.run)

    def whole(self) -> Replay:
        """With the same sites and source machine, so that it takes the same changes."""
        options = replace(self.options, source_machine=self.source, scheduler=None)
        return Replay.of(with_stacks(self.run.whole(), self.graph.stacks), options)

    def foresee(self, changes: Sequence[Change]) -> None:
        """Changes that no kept part will serve. The first that is asked for answers them all."""
        self._learned.foreseen = dict.fromkeys(changes)
        self._learned.forecasts.clear()

    @property
    def operations(self) -> int:
        return self.run.operations

    @property
    def computation(self) -> float:
        return float(self.bursts.graph.ops.work.sum())

    @property
    def drifts(self) -> bool:
        return self._learned.drifts

    @property
    def has_races(self) -> bool:
        return self._passes.survey.has_races

    def caveats(self, *changes: Change) -> list[Caveat]:
        """Whether `threads` applies shows in the pools and teams, of which the excerpt has none."""
        machines = (change.machine for change in changes if change.machine)
        if all(machine.threads == self.source.threads for machine in machines):
            return super().caveats(*changes)
        key, known = frozenset(change.machine for change in changes), self._learned.caveats
        if key not in known:
            known[key] = replace(self.typical_part(), notes=self.notes).caveats(*changes)
        return known[key]

    def read_timelines(
        self, change: Change, read: Callable[[Timeline], Array]
    ) -> list[tuple[Array, float]]:
        return [(read(part.timeline), part.weight) for part in self.timelines(change)]

    @property
    def bursts(self) -> Bursts:
        if self._learned.bursts is None:
            self._prepare([Change()], is_sampled=True)
            running = RunningSums()
            for number, weight in enumerate(self.run.weights):
                if sums := self._passes.sums(number):
                    running.add(sums, weight)
            self._learned.bursts = running.total().bursts(self.graph)
        return self._learned.bursts

    @property
    def sampled_sites(self) -> Array:
        _ = self.bursts
        return np.array(sorted(self._passes.sampled_sites), int)

    def resolve(self, scenario: Scenario) -> Change:
        named = (select(self.graph, site)[0] for site in (*scenario.speedup, *scenario.delay))
        counts_visits = any(target.visit is not None for target in named)
        change = resolve(scenario, self.bursts if counts_visits else self._bursts(), self.source)
        for site, kind in scenario.remedy.items():
            change += self._remedy(Scenario(remedy={site: kind}))
        return change

    def order_is_fixed(self, change: Change) -> bool:
        if change.remedies:
            return False
        self._prepare([change], self.is_sampled([change]))
        return (change.machine or self.source) not in self._passes.contested

    def open_readings(self, changes: Sequence[Change], is_sampled: bool) -> list[Reading]:
        tried = self._learned.tried
        if new := [each for each in changes if trial_of(each, is_sampled) not in tried]:
            self._evaluate(self._batch([new[0], new[-1]], is_sampled, changes))
        moot = set() if is_sampled else set(SAMPLING_DOUBTS)
        found = {reading: None for part in self._passes.open.values() for reading in part}
        moot |= set() if any(change.moving for change in changes) else {Doubt.JITTER}
        moot |= set() if any(change.machine for change in changes) else {Doubt.MEMORY}
        readings = sorted((r for r in found if r.doubt not in moot), key=str)
        return readings + [DRIFTING] * self.drifts

    def parts(
        self, changes: Sequence[Change], rows: Array, outputs: Outputs = RUN_TIME_ONLY
    ) -> Iterator[tuple[Array, Responses]]:
        if self._cluster:
            yield from super().parts(changes, rows, outputs)
            return
        evaluate = self.evaluator(changes, outputs)
        for some in self._in_passes(rows):
            yield some, evaluate(some)

    def evaluator(
        self, changes: Sequence[Change], outputs: Outputs
    ) -> Callable[[Array], Responses]:
        if outputs.groups is not None:
            raise WholeRunError("A response of idle time")
        foreseen = {} if outputs.exact else self._learned.foreseen
        is_foreseen = np.array([bool(foreseen) and each in foreseen for each in changes], bool)
        others = [*compress(changes, ~is_foreseen)]
        is_sampled, by_rank = self.is_sampled(others), outputs._replace(ranks=True)

        def evaluate(rows: Array) -> Responses:
            chosen = (
                [changes[r] for r in some] for some in self._in_passes(rows[~is_foreseen[rows]])
            )
            batches = (self._batch(each, is_sampled, others) for each in chosen)
            parts = [self._answer(replace(batch, outputs=by_rank)) for batch in batches]
            parts += [self._forecast(changes[row]) for row in rows[is_foreseen[rows]]]
            found = Responses.joined(parts)
            found = found.take(np.argsort(np.argsort(is_foreseen[rows], kind="stable")))
            return found if outputs.ranks else replace(found, rank_finish=found.waiting)

        return evaluate

    def batches(self, changes: Sequence[Change]) -> Array:
        return np.zeros(len(changes), int)  # Each part sorts them by its own DAGs.

    def costed(self, changes: Sequence[Change]) -> NoReturn:
        raise WholeRunError("One timeline, or a hook,")

    @property
    def moves(self) -> NoReturn:
        raise WholeRunError("Moving work")

    def _read_as(self, reading: Reading) -> Replay:
        return replace(self, _reading=reading)

    def _remedy(self, scenario: Scenario) -> Change:
        """It need only apply in one part."""
        try:
            return self.typical_part().resolve(scenario)
        except InputError:
            for part in self.replays():
                with suppress(InputError):
                    return part.resolve(scenario)
            raise

    def _in_passes(self, rows: Array) -> list[Array]:
        size = int(np.clip(_MOST_TIMES // len(self.run.threads), 1, _MOST_SCENARIOS))
        size = min(size, _MOST_AT_OWN_PACE) if self._has_own_pace else size
        return [rows[first : first + size] for first in range(0, len(rows), size)]

    def _forecast(self, change: Change) -> Responses:
        changes, known = [*self._learned.foreseen], self._learned.forecasts
        if (key := (self.options.order, self._reading)) not in known:
            if self._reading:  # Only the likely one finds which parts leave a reading open.
                replace(self, _reading=None)._forecast(change)
            batch = self._batch(changes, self.is_sampled(changes))
            known[key] = self._evaluate(replace(batch, keeps=False))
        return known[key].take(np.array([changes.index(change)]))

    def _answer(self, batch: Batch) -> Responses:
        """A small batch keeps nothing, and answers at once what its bounds ask about samples."""
        if len(batch.later) > _FEW_SCENARIOS or self._passes.has_kept or self._has_own_pace:
            return self._remembered(batch)
        answers, reading, order = self._learned.answers, self._reading, self.options.order
        is_of_samples = reading is not None and reading.doubt in SAMPLING_DOUBTS
        rows = [row for row, change in enumerate(batch.changes) if self.is_sampled([change])]
        keys = [
            (order, None if is_of_samples and row not in rows else reading, change)
            for row, change in enumerate(batch.changes)
        ]
        if not all(key in answers for key in keys):
            others = self._sampling_readings() if rows and reading is None else []
            asides = [(other, row) for other in others for row in rows]
            found = self._evaluate(replace(batch, keeps=False, asides=asides))
            if len(answers) > _ANSWERS_KEPT:
                answers.clear()
            asked = [*keys, *((order, other, batch.changes[row]) for other, row in asides)]
            answers |= {key: found.take(np.array([row])) for row, key in enumerate(asked)}
        return Responses.joined([answers[key] for key in keys])

    def _remembered(self, batch: Batch) -> Responses:
        """A study asks for its baseline and its leaders again and again, in each reading."""
        known, order = self._learned.exact, self.options.order
        if len(known) > min(_MOST_SCENARIOS, _MOST_TIMES // self.run.ranks):
            known.clear()
        keys = [(order, self._reading, change) for change in batch.changes]
        fresh = {}
        if new := [key for key in dict.fromkeys(keys) if key not in known]:
            found = self._evaluate(replace(batch, changes=[change for *_, change in new]))
            fresh = {key: found.take(np.array([row])) for row, key in enumerate(new)}
            exact = Evaluator.EVENT_LOOP if self._has_own_pace else Evaluator.TAPE
            if found.methods == (Method(exact),):
                known |= fresh
        return Responses.joined([fresh.get(key) or known[key] for key in keys])

    def _sampling_readings(self) -> list[Reading]:
        sparse = self._passes.survey.sparse
        shares = [Reading(Doubt.SHARES, verdict) for verdict in (False, True)]
        return sparse.other_readings(self.graph.stacks) if sparse else shares


def _opened(options: ReplayOptions, patterns: Collection[str], run: Graph | LongRun) -> Replay:
    long = run if isinstance(run, LongRun) else in_parts(run)
    return StreamedReplay.over(long, options, patterns=patterns)
