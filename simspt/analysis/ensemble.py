"""The opening that every analysis shares: load a run, set up its replay, resolve the what-if."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, TypedDict, TypeVar

import numpy as np

from simspt.analysis.pooling import aligned, mean
from simspt.engine.cost.bursts import Bursts
from simspt.engine.options import ReplayOptions, in_one_order
from simspt.engine.replay import Replay
from simspt.engine.run import RUN_TIME_ONLY, Evaluator, Method, Outputs, Responses, loop_method
from simspt.engine.scenario import Change, Scenario, deriving, own_time_caveats, with_named_sites
from simspt.engine.streaming import StreamedReplay
from simspt.engine.streaming.errors import in_parts_or_whole
from simspt.formats import Run, load, open_run
from simspt.graph.graph import Graph
from simspt.graph.parts import LongRun
from simspt.machine.machine import Machine
from simspt.support.arrays import Array
from simspt.support.errors import Caveat, InputError, Topic, suggestion
from simspt.support.files import PathLike

Answer = TypeVar("Answer")

WHAT_IF = ("speedup", "delay", "machine", "set", "remedy")


class NoiselessOptions(TypedDict, total=False):
    speedup: Mapping[str, str]
    delay: Mapping[str, str]
    remedy: Mapping[str, str]
    machine: Machine | PathLike | None
    set: Mapping[str, str | float]
    source_machine: Machine | PathLike | None
    memory_from: Run | None
    loggops: str | None
    window: str
    order: str
    engine: str
    jobs: int | None
    scheduler: str | None


class Options(NoiselessOptions, total=False):
    """The keywords of every function that takes a what-if: its parts, and the ReplayOptions."""

    noise: str | None
    samples: int | None
    seed: int


def split_options(
    what_if: Scenario | None, keywords: Mapping[str, Any]
) -> tuple[Scenario, ReplayOptions]:
    if what_if is not None and not isinstance(what_if, Scenario):
        raise InputError(f"A what-if is a simspt.Scenario, not {type(what_if).__name__}.")
    for name in keywords.keys() - Options.__annotations__:
        raise InputError(f"{name!r} is no option. {suggestion(name, Options.__annotations__)}")
    parts = Scenario(**{name: keywords[name] for name in WHAT_IF if name in keywords})
    rest = {name: value for name, value in keywords.items() if name not in WHAT_IF}
    return (what_if or Scenario()) | parts, ReplayOptions(**rest)


def analysed(
    analyse: Callable[["Ensemble"], Answer],
    run: Run,
    what_if: Scenario | None,
    keywords: Mapping[str, Any],
    *,
    folds: bool = False,
) -> Answer:
    """What `analyse` makes of the run's replays. If it `folds`, they may be a StreamedReplay."""
    scenario, options = split_options(what_if, keywords)

    def attempt(opened: Graph | LongRun, chosen: ReplayOptions) -> Answer:
        return deriving(lambda patterns: analyse(Ensemble(opened, scenario, chosen, patterns)))

    return in_parts_or_whole(
        lambda opened: in_one_order(partial(attempt, opened), options),
        open_run(run) if folds else load(run),
    )


class Ensemble:
    """A replay of each recording of a run, the typical one first, and the what-if in each.

    Sites have the same numbers in all, so one change of the code fits all. A change of the machine
    does not, since each recording has its own estimate of the machine that it ran on. What is
    replayed through the ensemble adds to its `method` and `warnings`.
    """

    def __init__(
        self,
        run: Run,
        what_if: Scenario,
        options: ReplayOptions,
        patterns: Collection[str] = (),
        *,
        is_partial: bool = False,
    ) -> None:
        """`patterns` name derived sites; see `deriving`. A LongRun is replayed part by part.

        A what-if that `is_partial` gets its machines later, so nothing is said of the source's.
        """
        self.replays: list[Replay]
        if isinstance(run, LongRun):
            self.replays = [StreamedReplay.over(run, options, what_if, patterns)]
        else:
            recordings = with_named_sites(aligned(load(run)), what_if, patterns)
            self.replays = [Replay.of(graph, options) for graph in recordings]
        on_machine = replace(what_if, speedup={}, delay={}, remedy={})
        machines = [replay.resolve(on_machine) for replay in self.replays]
        edits = [Scenario(speedup={site: share}) for site, share in what_if.speedup.items()]
        edits += [Scenario(delay={site: time}) for site, time in what_if.delay.items()]
        edits += [Scenario(remedy={site: kind}) for site, kind in what_if.remedy.items()]
        code = sum((next(iter(self.resolved(edit).values())) for edit in edits), Change())
        self.changes = [code + machine for machine in machines]
        self._methods: dict[Graph, dict[Method, None]] = defaultdict(dict)
        self._caveats: dict[Graph, dict[Caveat, None]] = defaultdict(dict)
        for replay, change in self:
            self.note(replay, [] if is_partial else [change])
        self.warn(self.typical, own_time_caveats(self.typical.graph, what_if))

    def __len__(self) -> int:
        return len(self.replays)

    def __iter__(self) -> Iterator[tuple[Replay, Change]]:
        return zip(self.replays, self.changes, strict=True)

    @property
    def typical(self) -> Replay:
        return self.replays[0]

    @property
    def bursts(self) -> list[Bursts]:
        return [replay.bursts for replay in self.replays]

    @property
    def machines(self) -> list[Machine]:
        """Where each recording runs under the what-if."""
        return [change.machine or replay.source for replay, change in self]

    @property
    def method(self) -> str:
        each = (r.describe_method(self._methods[r.graph]) for r in self.replays)
        method = "; ".join(dict.fromkeys(each))
        return f"{method}, mean of {len(self)} recordings" if len(self) > 1 else method

    @property
    def has_used_a_tape(self) -> bool:
        used = {method.evaluator for each in self._methods.values() for method in each}
        return not used.isdisjoint((Evaluator.TAPE, Evaluator.FROZEN_TAPE))

    @property
    def warnings(self) -> list[Caveat]:
        """Only one recording's estimate of the machine is quoted, and one case of empty nodes."""
        found = dict.fromkeys(chain.from_iterable(self._caveats.values()))
        for topic in (Topic.ESTIMATED_MACHINE, Topic.NOT_GROWN):
            for repeated in [each for each in found if each.topic is topic][1:]:
                del found[repeated]
        return sorted(found, key=lambda caveat: caveat.topic is Topic.STALL)

    def note(
        self, replay: Replay, changes: Sequence[Change] = (), methods: Iterable[Method] = ()
    ) -> None:
        self.warn(replay, replay.caveats(*changes))
        self._methods[replay.graph] |= dict.fromkeys(methods)

    def warn(self, replay: Replay, caveats: Iterable[Caveat]) -> None:
        self._caveats[replay.graph] |= dict.fromkeys(caveats)

    def note_timeline(self, replay: Replay) -> None:
        """A timeline always comes from the event loop."""
        self.note(replay, methods=[loop_method(replay.options.engine)])

    def responses(
        self, replay: Replay, changes: Sequence[Change], outputs: Outputs = RUN_TIME_ONLY
    ) -> Responses:
        responses = replay.responses(changes, outputs)
        self.note(replay, changes, responses.methods)
        return responses

    def resolved(self, scenario: Scenario) -> dict[Replay, Change]:
        """`scenario` in each recording that has the visits that it names. One of them must."""
        changes, errors = {}, []
        for replay in self.replays:
            try:
                changes[replay] = replay.resolve(scenario)
            except InputError as error:
                errors.append(error)
        if not changes:
            raise errors[0]
        return changes

    def on_machines(self, scenarios: Sequence[Sequence[Scenario]]) -> Array:
        """Mean run times with the what-if's code. Each recording has a row of machines to try."""
        times = []
        for (replay, change), row in zip(self, scenarios, strict=True):
            changes = [replace(change, machine=replay.resolve(each).machine) for each in row]
            times.append(self.responses(replay, changes).run_time)
        return np.asarray(mean(times))

    def with_replay(self, replay: Replay) -> "Ensemble":
        """For another replay of the only recording. What it notes stays with it."""
        other = copy(self)
        other.replays = [replay]
        other._methods, other._caveats = defaultdict(dict), defaultdict(dict)
        return other

    def keep_typical_samples(self) -> None:
        """For analyses of timelines: with noise, go on with each recording's median sample."""
        self.replays = [replay.typical(change) for replay, change in self]
        for replay in self.replays:
            self.note_timeline(replay)
