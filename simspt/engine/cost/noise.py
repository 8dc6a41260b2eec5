"""Random durations: what `--noise SPEC` means.

A source of noise is bound to a run, and then draws samples. It draws by operation, so that two
scenarios with the same generator meet the same luck.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.random import Generator

from simspt.arrays import Array, group_ids, offsets, position_in_group
from simspt.engine.cost.detours import Detours, periodic_detours, read_detours
from simspt.errors import InputError
from simspt.graph.graph import Graph
from simspt.text import counted
from simspt.units import parse_share, parse_time

DEFAULT_SAMPLES = 100
_SPELLINGS = "uniform:5%, normal:5%, empirical, os:period=10ms,length=25us or os:file=FILE"
_NORMAL_REACH = 3.0  # Standard deviations.


class NoiseDraw(NamedTuple):
    """One sample, by operation. None leaves that part of the run alone."""

    work: Array | None = None  # A factor on its computation.
    transfer: Array | None = None  # A factor on its call's own cost and on the messages it sends.
    stolen: Array | None = None  # Time added to its computation, whatever the scenario.


class BusyTimes(NamedTuple):
    """When, without noise, a thread needs its processor on the way to each operation's call."""

    start: Array
    end: Array


class Noise(Protocol):
    def draw(self, random: Generator, busy: Callable[[], BusyTimes]) -> NoiseDraw: ...


@dataclass(frozen=True)
class Uniform:
    share: float
    graph: Graph

    def draw(self, random: Generator, busy: Callable[[], BusyTimes]) -> NoiseDraw:
        return NoiseDraw(*random.uniform(1 - self.share, 1 + self.share, (2, len(self.graph.ops))))

    def quantile(self, chance: Array) -> Array:
        return np.asarray(1 + self.share * (2 * chance - 1))


@dataclass(frozen=True)
class Normal:
    """Cut off on both sides alike, so that the mean stays and no time is negative."""

    share: float
    graph: Graph

    def draw(self, random: Generator, busy: Callable[[], BusyTimes]) -> NoiseDraw:
        return NoiseDraw(*self.quantile(random.random((2, len(self.graph.ops)))))

    def quantile(self, chance: Array) -> Array:
        from scipy.special import ndtr, ndtri

        tail = ndtr(-min(_NORMAL_REACH, 1 / self.share if self.share else np.inf))
        return np.asarray(np.maximum(1 + self.share * ndtri(tail + chance * (1 - 2 * tail)), 0))


class Empirical:
    """Each computation takes the time of another visit by the same thread to the same place.

    Visits at which all threads were slow together, such as a periodic rebuild, are another kind
    of step and not noise, so they draw only from each other.
    """

    def __init__(self, graph: Graph) -> None:
        ops = graph.ops
        self._ops = len(ops)
        self._working = np.flatnonzero(ops.work > 0)
        self._work, thread = ops.work[self._working], ops.thread[self._working]
        came_from = np.where(graph.opens_thread, -1, np.roll(ops.site, 1))
        place, _ = group_ids(*(key[self._working] for key in (ops.site, ops.context, came_from)))
        step, _ = group_ids(place, position_in_group(group_ids(place, thread)[0]))
        fastest = np.full(len(step), np.inf)
        np.minimum.at(fastest, step, self._work)
        pool, first = group_ids(place, thread, _octave(fastest[step], place))
        self._by_pool = self._work[np.argsort(pool, kind="stable")]
        bounds = offsets(pool, len(first))
        self._first, self._count = bounds[pool], np.diff(bounds)[pool]
        if not (self._work != self._work[first][pool]).any():
            raise InputError(
                "Empirical noise needs a run whose repeated visits vary in length, and this one "
                "has none. Use uniform:5% or normal:5%."
            )

    def draw(self, random: Generator, busy: Callable[[], BusyTimes]) -> NoiseDraw:
        factor = np.ones(self._ops)
        drawn = self._by_pool[self._first + random.integers(self._count)]
        factor[self._working] = drawn / self._work
        return NoiseDraw(work=factor)


def _octave(time: Array, place: Array) -> Array:
    """Powers of two, centred on each place's typical time so that no edge splits its visits."""
    logs = np.log2(time)
    count = np.bincount(place)
    median = logs[np.lexsort((logs, place))][np.cumsum(count) - (count + 1) // 2]
    return np.asarray(np.round(logs - median[place]))


@dataclass(frozen=True)
class OperatingSystem:
    """Every thread meets the same detours, each from its own random point in their cycle."""

    detours: Detours
    graph: Graph

    def draw(self, random: Generator, busy: Callable[[], BusyTimes]) -> NoiseDraw:
        phase = random.uniform(0, self.detours.cycle, len(self.graph.threads))
        start, end = (time + phase[self.graph.ops.thread] for time in busy())
        return NoiseDraw(stolen=self.detours.stolen_by(end) - self.detours.stolen_by(start))


@dataclass(frozen=True)
class NoiseSpec:
    """Noise that is not yet bound to a run. It holds what its file held, so it can travel."""

    text: str
    bind: Callable[[Graph], Noise]


def parse_noise(spec: str | NoiseSpec) -> NoiseSpec:
    if isinstance(spec, NoiseSpec):
        return spec
    kind, _, detail = (part.strip() for part in str(spec).partition(":"))
    kind = kind.lower()
    if kind in ("uniform", "normal") and detail:
        share = parse_share(detail)
        if not 0 <= share <= 1:
            raise InputError(f"Noise of {spec} would make times negative. Give 0% to 100%.")
        return NoiseSpec(spec, partial(Uniform if kind == "uniform" else Normal, share))
    if kind == "empirical" and not detail:
        return NoiseSpec(spec, Empirical)
    if kind == "os":
        return NoiseSpec(spec, partial(OperatingSystem, _detours(detail)))
    raise InputError(f"Cannot read the noise {spec}. Write {_SPELLINGS}.")


def _detours(detail: str) -> Detours:
    key, _, path = detail.partition("=")
    if key.strip() == "file" and path:
        return read_detours(Path(path.strip()).expanduser())
    pairs = [[word.strip() for word in part.split("=")] for part in detail.split(",")]
    if sorted(pair[0] for pair in pairs if len(pair) == 2) != ["length", "period"] or pairs[2:]:
        raise InputError(
            f"Cannot read the noise os:{detail}. Write os:period=10ms,length=25us or os:file=FILE."
        )
    return periodic_detours(**{name: parse_time(value) for name, value in pairs})


@dataclass(frozen=True)
class Sampler:
    """Samples of a noisy run. Sample n depends on the seed and on n, and on nothing else."""

    text: str
    noise: Noise
    numbers: Sequence[int]
    seed: int
    is_median: bool = False  # Whether one sample stands for all.

    @classmethod
    def of(cls, spec: NoiseSpec, graph: Graph, samples: int | None, seed: int) -> "Sampler":
        return cls(spec.text, spec.bind(graph), range(samples or DEFAULT_SAMPLES), seed)

    def __str__(self) -> str:
        which = "the median sample" if self.is_median else counted(len(self.numbers), "sample")
        return f"{which} of {self.text} noise with seed {self.seed}"

    @property
    def depends_on_scenario(self) -> bool:
        """Detours strike by the clock, so what they hit differs from one scenario to the next."""
        return isinstance(self.noise, OperatingSystem)

    def median(self, run_times: Array) -> "Sampler":
        middle = int(np.argsort(run_times, kind="stable")[len(run_times) // 2])
        return replace(self, numbers=[middle], is_median=True)

    def draw(self, number: int, busy: Callable[[], BusyTimes]) -> NoiseDraw:
        return self.noise.draw(np.random.default_rng([self.seed, number]), busy)
