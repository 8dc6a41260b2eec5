"""Replaying a run with some of its factors changed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress, islice

import numpy as np

from simspt import progress
from simspt.analysis.tuning.factors import Factor, Treatment
from simspt.analysis.tuning.responses import Response
from simspt.arrays import Array
from simspt.engine.replay import Replay
from simspt.engine.scenario import Change, Scenario

Speedups = Mapping[Factor, float]  # The share of its time that each factor loses.

_BATCH = 256
_SMALL_GRAPH = 20_000
_ROUNDING = 1e-11


class Experiment:
    """Measures one response of a replay, on top of the user's own what-if."""

    def __init__(self, replay: Replay, what_if: Change, response: Response) -> None:
        self.replay, self.what_if, self.response = replay, what_if, response
        self.scenarios = 0
        self._known: dict[frozenset[tuple[Factor, float]], float] = {}
        self.baselines = self._measure("Replaying", [what_if])[0]
        self.baseline = float(self.baselines[0])
        self.run_time = self.baseline if response.is_run_time else replay.run_times([what_if])[0]
        # Differences below this come from the order in which floats were added.
        self.rounding = _ROUNDING * max(self.run_time, self.baseline)

    @property
    def is_cheap(self) -> bool:
        """Whether a scenario costs so little that larger designs and finer searches are free."""
        samples = len(self.replay.sampler.numbers) if self.replay.sampler else 1
        return len(self.replay.graph.ops) * samples <= _SMALL_GRAPH

    def is_convex(self, factors: Iterable[Factor]) -> bool:
        """Whether the response is the length of the longest path in one fixed graph."""
        return (
            self.response.is_run_time
            and not any(factor.parameter for factor in factors)
            and self.replay.order_is_fixed(self.what_if)
        )

    def treating(
        self, levels: Array, factors: Sequence[Factor], treatment: Treatment
    ) -> Iterator[Change]:
        """For each run of a design, the what-if with `treatment` given to its high factors."""
        is_site = np.array([factor.target is not None for factor in factors], bool)
        sites = [(f.target, treatment.delay or -treatment.slowdown) for f in factors if f.target]
        settings = [(f.parameter, f.level) for f in factors if f.parameter]
        for row in levels:
            treated = tuple(compress(sites, (row[is_site] > 0).tolist()))
            change = Change(delays=treated) if treatment.delay else Change(speedups=treated)
            yield self._on_top(change, dict(compress(settings, row[~is_site] > 0)))

    def speeding(self, speedups: Speedups) -> Change:
        """The what-if, with each factor sped up by its share."""
        sites = tuple((f.target, share) for f, share in speedups.items() if f.target)
        settings = {f.parameter: f.faster(share) for f, share in speedups.items() if f.parameter}
        return self._on_top(Change(speedups=sites), settings)

    def run(self, levels: Array, factors: Sequence[Factor], treatment: Treatment) -> Array:
        """Every column of the response, for each run of a design."""
        changes = self.treating(levels, factors, treatment)
        return self._measure("Running the design", changes, len(levels))

    def gains(self, trials: Sequence[Speedups]) -> Array:
        """By how much each of `trials` lowers the response."""
        keys = [frozenset(trial.items()) for trial in trials]
        new = {
            key: trial for key, trial in zip(keys, trials, strict=True) if key not in self._known
        }
        if new:
            measured = self._measure("Trying speedups", map(self.speeding, new.values()), len(new))
            self._known.update(zip(new, self.baseline - measured[:, 0], strict=True))
        return self.tidy(np.array([self._known[key] for key in keys]))

    def tidy(self, differences: Array) -> Array:
        """`differences`, with those that are only rounding set to zero."""
        return np.where(np.abs(differences) <= self.rounding, 0.0, differences)

    def _on_top(self, change: Change, settings: Mapping[str, str]) -> Change:
        joined = self.what_if + change
        if not settings:
            return joined
        retuned = self.replay.resolve(Scenario(machine=self.what_if.machine, set=settings))
        return replace(joined, machine=retuned.machine)

    def _measure(self, label: str, changes: Iterable[Change], count: int = 1) -> Array:
        # A design for thousands of factors is too large to hold as changes all at once.
        waiting, parts = iter(changes), []
        with progress.stage(label, count) as advance:
            while batch := list(islice(waiting, _BATCH)):
                parts.append(self.response.measure(self.replay, batch))
                advance(len(batch))
        self.scenarios += count
        return np.concatenate(parts)
