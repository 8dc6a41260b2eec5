"""Replaying a run with some of its factors changed, and measuring one response in it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import compress, islice
from operator import or_

import numpy as np

from simspt.analysis.bounds import EffectBounds, deviations
from simspt.analysis.ensemble import Ensemble
from simspt.analysis.pooling import mean
from simspt.analysis.screen.factors import Factor, Treatment, within
from simspt.analysis.sites import ChangedWork
from simspt.engine.anchor.readings import Doubt
from simspt.engine.cost.bursts import Bursts
from simspt.engine.cost.choices import Choices
from simspt.engine.replay import Replay
from simspt.engine.run import Outputs, Responses
from simspt.engine.scenario import Change, Target, select
from simspt.engine.streaming import StreamedReplay
from simspt.graph.graph import Graph
from simspt.graph.tables import RunKind
from simspt.graph.thread_names import holds_up_rank, job_ranks, recorded_ranks
from simspt.machine.machine import Machine
from simspt.support import progress
from simspt.support.arrays import NONE, Array
from simspt.support.errors import InputError
from simspt.support.memory import keeping_freed_memory

Speedups = Mapping[Factor, float]  # The share of its time that each factor loses.
Retuning = Mapping[Factor, Callable[[Machine], Machine]]
Trial = tuple[Change, Retuning]  # A change of the code, and those of machine parameters.
_BATCH = 256
_SMALL_GRAPH = 20_000
_ROUNDING = 1e-11
# These readings only stretch work or waking. Factors under that share are tried in them together,
# and each one's gain changes as their joint gain does.
_MINOR, _FEW_MINOR = {Doubt.MEMORY: 0.01, Doubt.GROWTH: 0.001, Doubt.WAKING: 0.001}, 8


@dataclass(frozen=True, eq=False)
class Response:
    """Run time, idle time, or when one rank finishes."""

    name: str  # As it reads in a sentence.
    rank: int | None = None
    # True for the operations of a recording whose waiting is added up.
    idle_at: Callable[[Bursts], Array] | None = None
    synchronisations: tuple[int, ...] = ()  # Sites whose idle time is measured beside run time.

    @property
    def is_run_time(self) -> bool:
        return self.rank is None and self.idle_at is None

    def measure(self, replay: Replay, responses: Callable[..., Responses]) -> Array:
        """By change: the response itself, and then the idle time at each synchronisation."""
        if self.rank is not None:
            return responses(Outputs(ranks=True)).rank_finish[:, [self.rank]]
        if self.idle_at is not None:
            groups = np.where(self.idle_at(replay.bursts), 0, NONE)
            return responses(Outputs(True, groups)).waiting[:, :1]
        if not self.synchronisations:
            return responses().run_time[:, None]
        measured = responses(Outputs(True, self.groups(replay)[replay.graph.ops.site]))
        columns = np.column_stack([measured.run_time, measured.waiting])
        lacking = 1 + len(self.synchronisations) - columns.shape[1]  # Others have those sites.
        return np.pad(columns, [(0, 0), (0, lacking)])

    def groups(self, replay: Replay) -> Array:
        """By site and lastly for none: its place among the synchronisations, or NONE."""
        group = np.full(len(replay.graph.sites) + 1, NONE)
        group[list(self.synchronisations)] = np.arange(len(self.synchronisations))
        return group


RUN_TIME = Response("run time")


class Experiment:
    """Measures one response in each recording, on top of the user's own what-if."""

    def __init__(self, ensemble: Ensemble, response: Response) -> None:
        self.ensemble, self.response = ensemble, response
        self.scenarios = 0
        self._known: dict[frozenset[tuple[Factor, float]], Array] = {}
        self._baselines = self._measure("Replaying", [(Change(), {})])[:, 0]
        self.baselines = mean(self._baselines)  # By column of the response.
        self.baseline = float(self.baselines[0])
        self.run_times = self._baselines[:, 0]  # By recording.
        if not response.is_run_time:
            self.run_times = np.array([replay.run_times([c])[0] for replay, c in ensemble])
        self.run_time = float(mean(self.run_times))
        # Differences below this come from the order in which floats were added.
        self.rounding = _ROUNDING * max(self.run_time, self.baseline)

    @cached_property
    def work(self) -> list[ChangedWork]:
        """By recording: its computation under the what-if."""
        return [ChangedWork(replay, change) for replay, change in self.ensemble]

    @property
    def is_cheap(self) -> bool:
        """Whether a scenario costs so little that larger designs and finer searches are free."""
        replay = self.ensemble.typical
        samples = len(replay.sampler.numbers) if replay.sampler else 1
        return replay.operations * samples <= _SMALL_GRAPH

    @property
    def replays_each(self) -> bool:
        """Whether every scenario so far took a replay of its own, and that of a large run."""
        return not (self.is_cheap or self.ensemble.has_used_a_tape)

    @property
    def takes_passes(self) -> bool:
        """Whether each batch goes through the parts of a long run, however small it is."""
        return isinstance(self.ensemble.typical, StreamedReplay)

    def is_convex(self, factors: Iterable[Factor]) -> bool:
        """Whether the response is the length of the longest path in each fixed graph."""
        return (
            self.response.is_run_time
            and not any(factor.parameter for factor in factors)
            and all(replay.order_is_fixed(change) for replay, change in self.ensemble)
        )

    def treating(
        self, levels: Array, factors: Sequence[Factor], treatment: Treatment
    ) -> Iterator[Trial]:
        """For each run of a design, `treatment` given to its high factors."""
        is_site = np.array([factor.target is not None for factor in factors], bool)
        amount = treatment.delay or -treatment.slowdown
        sites = Choices([(factor.target, amount) for factor in factors if factor.target])
        settings = [(f, partial(f.treated, treatment)) for f in factors if f.parameter]
        for row in levels:
            treated = sites.where(row[is_site] > 0)
            change = Change(delays=treated) if treatment.delay else Change(speedups=treated)
            yield change, dict(compress(settings, row[~is_site] > 0))

    def run(
        self,
        levels: Array,
        factors: Sequence[Factor],
        treatment: Treatment,
        response: Response | None = None,
    ) -> Array:
        """Every column of the response, or of another, by recording and run of a design."""
        trials = self.treating(levels, factors, treatment)
        return self._measure("Running the design", trials, len(levels), response)

    def run_alone(self, factors: Sequence[Factor], treatment: Treatment) -> Array:
        """Likewise, with a run for each factor in which only it is treated."""
        trials = (next(self.treating(np.ones((1, 1)), [factor], treatment)) for factor in factors)
        return self._measure("Treating single factors", trials, len(factors))

    def foresee(
        self, levels: Array, factors: Sequence[Factor], treatment: Treatment, response: Response
    ) -> None:
        """Tell a long run what `run` will ask about its synchronisations."""
        for replay, what_if in self.ensemble:
            if isinstance(replay, StreamedReplay):
                changes = _changes(replay, what_if, self.treating(levels, factors, treatment))
                replay.foresee_waiting(changes, response.groups(replay))

    def gains(self, trials: Sequence[Speedups]) -> Array:
        """By how much each of `trials` lowers the mean response."""
        return self.tidy(mean(self.gains_by_recording(trials)))

    def gains_by_recording(self, trials: Sequence[Speedups]) -> Array:
        keys = [frozenset(trial.items()) for trial in trials]
        new = {
            key: trial for key, trial in zip(keys, trials, strict=True) if key not in self._known
        }
        if new:
            measured = self._measure("Trying speedups", map(_speeding, new.values()), len(new))
            gains = self._baselines[:, :1] - measured[..., 0]
            self._known.update(zip(new, gains.T, strict=True))
        known = np.array([self._known[key] for key in keys])
        return self.tidy(known.reshape(len(keys), len(self.ensemble)).T)

    def bounds(
        self, trials: Sequence[Speedups], figures: Callable[[Array], Array] = np.asarray
    ) -> EffectBounds:
        """Of the gains of `trials`, or of the `figures` made from them, taken as effects.

        A trial that has not been replayed must be one that is known to gain nothing.
        """
        nothing = np.zeros(len(self.ensemble))
        known = [self._known.get(frozenset(trial.items()), nothing) for trial in trials]
        by_recording = self.tidy(np.reshape(known, (len(trials), len(nothing))).T)

        def replayed(reading: Replay, changes: Sequence[Change]) -> Array:
            return self.response.measure(reading, partial(reading.responses, changes))[:, 0]

        def measure(number: int, reading: Replay, changes: Sequence[Change]) -> Array:
            gains = by_recording[number]
            is_minor = self._are_minor(trials, gains, reading.doubt)
            joint = {factor: 1.0 for trial in compress(trials, is_minor) for factor in trial}
            usual = self.gains_by_recording([joint])[number, 0] if len(joint) > _FEW_MINOR else 0
            if usual > 0:
                own = np.append(True, ~is_minor)
                last = changes[0] + _speeding(joint)[0]
                *found, together = replayed(reading, [*compress(changes, own), last])
                times = found[0] - np.append(0, gains) * (found[0] - together) / usual
                times[own] = found
            else:
                times = replayed(reading, changes)
            return np.asarray(times[0] - np.append(0, figures(times[0] - times[1:])))

        found, likely = [], [*map(figures, by_recording)]
        with progress.stage("Trying other readings"):
            for number, (replay, what_if) in enumerate(self.ensemble):
                changes = speeded(replay, what_if, [{}, *trials])
                times = self._baselines[number, 0] - np.append(0, likely[number])
                found.append(deviations(replay, changes, times, partial(measure, number)))
        return EffectBounds.of(self.baseline, -self.tidy(mean(likely)), found)

    def _are_minor(self, trials: Sequence[Speedups], gains: Array, doubt: Doubt | None) -> Array:
        """By trial: whether its factor is too small to be tried alone in that reading."""
        if self.is_cheap or doubt not in _MINOR:
            return np.zeros(len(trials), bool)
        most_gain, most_time = _MINOR[doubt] * np.array(
            [self.baseline, self.ensemble.typical.computation]
        )
        major = {
            factor
            for trial, gain in zip(trials, gains, strict=True)
            for factor in trial
            if len(trial) > 1
            or abs(gain) > most_gain
            or not factor.target
            or factor.time > most_time
        }
        return np.array([major.isdisjoint(trial) for trial in trials], bool)

    def tidy(self, differences: Array) -> Array:
        """`differences`, with those that are only rounding set to zero."""
        return np.where(np.abs(differences) <= self.rounding, 0.0, differences)

    def _measure(
        self, label: str, trials: Iterable[Trial], count: int = 1, response: Response | None = None
    ) -> Array:
        # A design for thousands of factors is too large to hold as changes all at once.
        waiting, parts = iter(trials), []
        is_long = count > _BATCH and not self.takes_passes  # Those keep it already.
        with (
            progress.stage(label, count) as advance,
            keeping_freed_memory() if is_long else nullcontext(),
        ):
            while batch := list(islice(waiting, _BATCH)):
                parts.append(
                    [
                        self._responses(*recording, batch, response or self.response)
                        for recording in self.ensemble
                    ]
                )
                advance(len(batch))
        self.scenarios += count * len(self.ensemble)
        return np.concatenate(parts, axis=1)

    def _responses(
        self, replay: Replay, what_if: Change, trials: Sequence[Trial], response: Response
    ) -> Array:
        changes = _changes(replay, what_if, trials)
        if response.synchronisations and isinstance(replay, StreamedReplay):
            found = replay.waiting_at(changes, response.groups(replay))
            self.ensemble.note(replay, changes, found.methods)
            return np.column_stack([found.run_time, found.waiting])
        return response.measure(replay, partial(self.ensemble.responses, replay, changes))


def _changes(replay: Replay, what_if: Change, trials: Iterable[Trial]) -> list[Change]:
    changes = []
    for change, settings in trials:
        machine = what_if.machine
        for factor in sorted(settings, key=_turn):
            machine = settings[factor](machine or replay.source)
        changes.append(replace(what_if + change, machine=machine))
    return changes


def speeded(replay: Replay, what_if: Change, trials: Iterable[Speedups]) -> list[Change]:
    return _changes(replay, what_if, map(_speeding, trials))


def _speeding(speedups: Speedups) -> Trial:
    sites = tuple((f.target, share) for f, share in speedups.items() if f.target)
    settings = {f: partial(f.faster, share) for f, share in speedups.items() if f.parameter}
    return Change(speedups=sites), settings


def _turn(factor: Factor) -> tuple[bool, bool]:
    """A whole goes before its parts, and the outer network before the node's that copies it."""
    name = factor.parameter.removeprefix("node.")
    return name != factor.parameter, name not in ("base", "overhead")


def parse_response(recordings: Sequence[Bursts], text: str) -> Response:
    """Read `time`, `idle`, `idle:SITE`, `rank:N` or `all`."""
    graphs = [bursts.graph for bursts in recordings]
    graph = graphs[0]
    kind, _, subject = (part.strip() for part in text.partition(":"))
    if kind.lower() in ("idle", "all") and graph.kind is RunKind.TASKS:
        raise InputError(
            f"--response {kind} measures waiting in calls, and tasks make none. "
            "For the workers' idle time, see simspt explain --waits."
        )
    match kind.lower(), subject:
        case "time", "":
            return RUN_TIME
        case "all", "":
            sites = np.unique(np.concatenate([g.ops.site[_can_wait(g)] for g in graphs]))
            return Response("run time", synchronisations=tuple(sites[sites != NONE].tolist()))
        case "idle", "":
            return Response("idle time", idle_at=lambda each: holds_up_rank(each.graph))
        case "idle", pattern:
            return Response(f"idle time at {pattern}", idle_at=_waiting_at(recordings, pattern))
        case "rank", number if number.isdecimal():
            if int(number) > (last := job_ranks(graph)[-1]):
                raise InputError(f"There is no rank {number}. The last is {last}.")
            (rank,) = recorded_ranks(graph, [int(number)], f"--response {text}")
            return Response(f"finish time of rank {int(number)}", rank=rank)
    raise InputError(f"Cannot read --response {text}. Write time, idle, idle:SITE, rank:N or all.")


def _can_wait(graph: Graph) -> Array:
    waiters = np.concatenate(
        [
            graph.sends.done,
            graph.receives.done,
            graph.receives.probe,
            graph.members.done,
            graph.holds.acquire,
            graph.edges.target[: None if graph.ordered else 0],  # A schedule waits between calls.
        ]
    )
    can_wait = np.zeros(len(graph.ops), bool)
    can_wait[waiters[waiters != NONE]] = True
    return can_wait & holds_up_rank(graph)


def _waiting_at(recordings: Sequence[Bursts], pattern: str) -> Callable[[Bursts], Array]:
    targets = select(recordings[0].graph, pattern)

    def chosen(bursts: Bursts) -> Array:
        return reduce(or_, (_calls_of(bursts, target) for target in targets))

    if not any((chosen(bursts) & _can_wait(bursts.graph)).any() for bursts in recordings):
        raise InputError(
            f"Nothing can wait at {pattern}. Name a call or lock that --response all lists."
        )
    return chosen


def _calls_of(bursts: Bursts, target: Target) -> Array:
    """True for the calls made at a site, or inside it if it is a region."""
    graph, inside = bursts.graph, within(bursts, target)
    kind = graph.sites[target.site].kind
    if kind == "lock":
        holds = graph.holds.take((graph.holds.site == target.site) & inside[graph.holds.release])
        return np.isin(np.arange(len(graph.ops)), holds.acquire)
    if kind == "region":
        return np.asarray((bursts.share_of(target.site) > 0) & inside)
    return np.asarray((graph.ops.site == target.site) & inside)
