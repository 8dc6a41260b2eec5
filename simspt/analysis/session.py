"""The opening that every analysis shares: load a run, set up its replay, resolve the what-if."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from simspt.analysis.pooling import aligned, mean, merged
from simspt.arrays import Array
from simspt.engine.bursts import Bursts
from simspt.engine.replay import Replay, ReplayOptions
from simspt.engine.scenario import Change, Scenario
from simspt.errors import InputError, suggestion
from simspt.files import PathLike
from simspt.loading import Run, load
from simspt.machine.machine import Machine

_WHAT_IF = ("speedup", "delay", "machine", "set")


class Options(ReplayOptions, total=False):
    """The keywords of every function that takes a what-if."""

    speedup: Mapping[str, str]
    delay: Mapping[str, str]
    machine: Machine | PathLike | None
    set: Mapping[str, str | float]


def split_options(what_if: Scenario | None, options: Mapping[str, Any]) -> tuple[Scenario, Any]:
    """The whole what-if, and the keywords for Replay."""
    if what_if is not None and not isinstance(what_if, Scenario):
        raise InputError(f"A what-if is a simspt.Scenario, not {type(what_if).__name__}.")
    known = [*_WHAT_IF, *ReplayOptions.__annotations__]
    for name in options.keys() - known:
        raise InputError(f"{name!r} is no option. {suggestion(name, known)}")
    keywords = Scenario(**{name: options[name] for name in _WHAT_IF if name in options})
    rest = {name: value for name, value in options.items() if name not in _WHAT_IF}
    return (what_if or Scenario()) | keywords, rest


def open_replay(run: Run, what_if: Scenario | None = None, **options: Any) -> tuple[Replay, Change]:
    scenario, rest = split_options(what_if, options)
    replay = Replay(load(run), **rest)
    return replay, replay.resolve(scenario)


class Ensemble:
    """A replay of each recording of a run, the typical one first, and the what-if in each.

    Sites have the same numbers in all, so one change of the code fits all. A change of the machine
    does not, since each recording has its own estimate of the machine that it ran on.
    """

    def __init__(self, run: Run, what_if: Scenario | None = None, **options: Any) -> None:
        scenario, rest = split_options(what_if, options)
        self.replays = [Replay(graph, **rest) for graph in aligned(load(run))]
        on_machine = replace(scenario, speedup={}, delay={})
        machines = [replay.resolve(on_machine) for replay in self.replays]
        edits = [Scenario(speedup={site: share}) for site, share in scenario.speedup.items()]
        edits += [Scenario(delay={site: time}) for site, time in scenario.delay.items()]
        code = sum((next(iter(self.resolved(edit).values())) for edit in edits), Change())
        self.changes = [code + machine for machine in machines]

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
        return mean_method([replay.method for replay in self.replays])

    @property
    def warnings(self) -> list[str]:
        """Those that quote the estimated machine come once, with the typical recording's."""
        quoted = self.typical.source.summary()
        return merged(
            [text.replace(replay.source.summary(), quoted) for text in replay.warnings]
            for replay in self.replays
        )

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
        return np.asarray(
            mean(
                replay.run_times([replace(change, machine=replay.resolve(s).machine) for s in row])
                for (replay, change), row in zip(self, scenarios, strict=True)
            )
        )

    def keep_typical_samples(self) -> None:
        for replay, change in self:
            replay.keep_typical_sample(change)


def mean_method(methods: Sequence[str]) -> str:
    """How a run was replayed, given how each of its recordings was."""
    method = "; ".join(dict.fromkeys(methods))
    return f"{method}, mean of {len(methods)} recordings" if methods[1:] else method
