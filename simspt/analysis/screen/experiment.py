"""Replaying a run with some of its factors changed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress, islice

import numpy as np

from simspt.analysis.ensemble import Ensemble
from simspt.analysis.pooling import mean
from simspt.analysis.screen.factors import Factor, Treatment
from simspt.analysis.screen.responses import Response
from simspt.engine.replay import Replay
from simspt.engine.scenario import Change, Scenario
from simspt.support import progress
from simspt.support.arrays import Array

Speedups = Mapping[Factor, float]  # The share of its time that each factor loses.
Trial = tuple[Change, Mapping[str, str]]  # A change of the code, and settings of the machine.

_BATCH = 256
_SMALL_GRAPH = 20_000
_ROUNDING = 1e-11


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

    @property
    def is_cheap(self) -> bool:
        """Whether a scenario costs so little that larger designs and finer searches are free."""
        replay = self.ensemble.typical
        samples = len(replay.sampler.numbers) if replay.sampler else 1
        return len(replay.graph.ops) * samples <= _SMALL_GRAPH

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
        sites = [(f.target, treatment.delay or -treatment.slowdown) for f in factors if f.target]
        settings = [(f.parameter, f.level) for f in factors if f.parameter]
        for row in levels:
            treated = tuple(compress(sites, (row[is_site] > 0).tolist()))
            change = Change(delays=treated) if treatment.delay else Change(speedups=treated)
            yield change, dict(compress(settings, row[~is_site] > 0))

    def run(self, levels: Array, factors: Sequence[Factor], treatment: Treatment) -> Array:
        """Every column of the response, by recording and run of a design."""
        trials = self.treating(levels, factors, treatment)
        return self._measure("Running the design", trials, len(levels))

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

    def tidy(self, differences: Array) -> Array:
        """`differences`, with those that are only rounding set to zero."""
        return np.where(np.abs(differences) <= self.rounding, 0.0, differences)

    def _measure(self, label: str, trials: Iterable[Trial], count: int = 1) -> Array:
        # A design for thousands of factors is too large to hold as changes all at once.
        waiting, parts = iter(trials), []
        with progress.stage(label, count) as advance:
            while batch := list(islice(waiting, _BATCH)):
                parts.append([self._responses(*recording, batch) for recording in self.ensemble])
                advance(len(batch))
        self.scenarios += count * len(self.ensemble)
        return np.concatenate(parts, axis=1)

    def _responses(self, replay: Replay, what_if: Change, trials: Sequence[Trial]) -> Array:
        changes = [_on_top(replay, what_if, *trial) for trial in trials]
        return self.response.measure(self.ensemble, replay, changes)


def _speeding(speedups: Speedups) -> Trial:
    sites = tuple((f.target, share) for f, share in speedups.items() if f.target)
    settings = {f.parameter: f.faster(share) for f, share in speedups.items() if f.parameter}
    return Change(speedups=sites), settings


def _on_top(replay: Replay, what_if: Change, change: Change, settings: Mapping[str, str]) -> Change:
    joined = what_if + change
    if not settings:
        return joined
    retuned = replay.resolve(Scenario(machine=what_if.machine, set=settings))
    return replace(joined, machine=retuned.machine)
