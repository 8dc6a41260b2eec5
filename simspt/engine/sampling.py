"""Samples of a noisy run. Sample n depends on the seed and on n, and on nothing else."""

import re
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from numbers import Integral

import numpy as np

from simspt.arrays import Array, group_ids
from simspt.compiled import kernel
from simspt.engine.batch import Batch, Means, Responses, Wanted, event_loop_jobs, in_threads
from simspt.engine.lowering.lowered import Lowered
from simspt.engine.network import FREE, Network, Prices
from simspt.engine.noise import Busy, Luck, NoiseSpec, OperatingSystem, parse_noise
from simspt.engine.prepared import Prepared
from simspt.engine.scenario import Change
from simspt.engine.timeline import Timeline
from simspt.errors import InputError
from simspt.graph.graph import Graph
from simspt.graph.tables import NONE
from simspt.progress import stage
from simspt.text import counted
from simspt.units import format_time

DEFAULT_SAMPLES, MOST_SAMPLES = 100, 100_000
_TASKS_KEPT = 10_000_000  # Up to this many in all, samples are kept for the next part of a study.
_LEVELS = 32  # Steps between the least and the greatest factor on a transfer.


def choose_sampler(
    graph: Graph, noise: str | NoiseSpec | None, samples: int | None, seed: int
) -> "Sampler | None":
    if samples is not None and not (isinstance(samples, Integral) and 1 <= samples <= MOST_SAMPLES):
        raise InputError(f"--samples must be from 1 to {MOST_SAMPLES:,}, not {samples}.")
    if not isinstance(seed, Integral) or seed < 0:
        raise InputError(f"--seed must be a whole number, 0 or more, not {seed}.")
    if noise is None and samples is not None:
        raise InputError("--samples repeats a random replay. Add --noise, as in --noise normal:5%.")
    if noise is None:
        return None
    return Sampler(graph, parse_noise(noise), samples or DEFAULT_SAMPLES, seed)


class Sampler:
    def __init__(self, graph: Graph, spec: NoiseSpec, samples: int, seed: int) -> None:
        self.spec, self.seed, self.noise = spec, seed, spec.bind(graph)
        self.numbers: Sequence[int] = range(samples)
        self.kept: int | None = None  # The one sample that stands for all, once it is chosen.

    def __str__(self) -> str:
        which = counted(len(self.numbers), "sample") if self.kept is None else "the median sample"
        return f"{which} of {self.spec.text} noise with seed {self.seed}"

    @property
    def depends_on_scenario(self) -> bool:
        """Detours strike by the clock, so what they hit differs from one scenario to the next."""
        return isinstance(self.noise, OperatingSystem)

    @property
    def caveats(self) -> list[str]:
        noise = self.noise
        if (
            isinstance(noise, OperatingSystem)
            and not noise.graph.ordered
            and len(noise.graph.sends)
        ):
            return ["In a schedule, detours strike only computation, not the overhead of messages."]
        return []

    def keep_median(self, run_times: Array) -> str:
        """Choose one sample, and say so."""
        self.kept = int(np.argsort(run_times, kind="stable")[len(run_times) // 2])
        self.numbers = [self.kept]
        return (
            f"This describes one noisy replay: the median of {len(run_times):,}, whose run times "
            f"go from {format_time(run_times.min())} to {format_time(run_times.max())}."
        )

    def samples_of(self, plain: Prepared, change: Change) -> Callable[[int], Prepared]:
        """What gives each sample by its number. `change` is the scenario that detours strike."""
        prices = plain.prices(change)
        owner = cache(lambda: _owners(plain))
        busy = cache(lambda: busy_times(Timeline.replayed(plain, change, "fast")))

        def sample(number: int) -> Prepared:
            luck = self.noise.draw(np.random.default_rng([self.seed, number]), busy)
            return Sample(plain, luck, prices.scale, owner)

        return sample

    def mean(self, measure: Callable[[int], Sequence[Array]], jobs: int) -> list[Array]:
        """Of the arrays that `measure` gives. The sums go in the order of samples."""
        totals: list[Array] = []
        with stage("Replaying samples", len(self.numbers)) as advance:
            for arrays in in_threads(measure, self.numbers, jobs):
                totals = totals or [np.zeros(array.shape) for array in arrays]
                totals = [total + array for total, array in zip(totals, arrays, strict=True)]
                advance(1)
        return [total / len(self.numbers) for total in totals]


class NoisyBatch:
    """A batch whose answers are means over samples. All its changes meet the same samples."""

    def __init__(
        self,
        sampler: Sampler,
        plain: Prepared,
        changes: Sequence[Change],
        wanted: Wanted,
        means: Means,
    ) -> None:
        sample, alone = sampler.samples_of(plain, changes[0]), means._replace(jobs=1)
        fits = plain.network.tasks * len(sampler.numbers) <= _TASKS_KEPT
        self._batch = lru_cache(None if fits else 0)(
            lambda n: Batch(sample(n), changes, wanted, alone)
        )
        self._sampler, self._jobs = sampler, event_loop_jobs(plain, means.engine, means.jobs)
        self.is_taped = False
        self._evaluators: set[str] = set()

    @property
    def evaluator(self) -> str:
        return " and ".join(sorted(self._evaluators))

    def evaluate(self, rows: Array) -> Responses:
        def measure(number: int) -> Responses:
            batch = self._batch(number)
            self.is_taped |= batch.is_taped
            self._evaluators.add(re.sub(r" within .*%", "", batch.evaluator))
            return batch.evaluate(rows)

        return Responses(*self._sampler.mean(measure, self._jobs))


def busy_times(timeline: Timeline) -> Busy:
    """From when the previous call stopped waiting to the entry into this one."""
    start = timeline.work_start
    if timeline.graph.ordered:
        start = np.where(timeline.graph.opens_thread, start, np.roll(timeline.ready, 1))
    return Busy(start, timeline.call_start)


class Sample(Prepared):
    """The same network with other durations.

    Work has its factor in its weight. A transfer's cost may lie wholly in its price, so it moves
    to a copy of that price, one for each of a few levels of the factor.
    """

    def __init__(
        self, plain: Prepared, luck: Luck, scale: Array, owner: Callable[[], Array]
    ) -> None:
        super().__init__(plain.graph)
        self._plain = plain
        self._copied, self._factor = np.zeros(0, np.int32), np.zeros(0)
        self._network = plain.network._replace(weight=self._weights(luck, scale))
        if luck.transfer is not None:
            self._reprice(luck.transfer, owner())

    @property
    def lowered(self) -> Lowered:
        return self._plain.lowered

    @property
    def network(self) -> Network:
        return self._network

    @property
    def work_price(self) -> Array:
        return self._plain.work_price

    def batch_prices(self, changes: Sequence[Change]) -> Prices:
        plain, factor = self._plain.batch_prices(changes), self._factor[:, None]
        return Prices(*(np.vstack([part, part[self._copied] * factor]) for part in plain))

    def _weights(self, luck: Luck, scale: Array) -> Array:
        network, works = self._plain.network, self.lowered.work != NONE
        weight, task = network.weight.copy(), self.lowered.work[works]
        if luck.work is not None:
            weight[task] *= luck.work[works]
        if luck.stolen is not None:  # A faster processor does not shorten a detour.
            speed = scale[network.price[task]]
            weight[task] += luck.stolen[works] / np.where(speed > 0, speed, 1)
        return weight

    def _reprice(self, factor: Array, owner: Array) -> None:
        network, known = self._network, len(self._network.second_price)
        tasks = np.flatnonzero(owner != NONE)
        step = np.abs(factor - 1).max() / (_LEVELS // 2) or 1.0
        level = np.rint((factor[owner[tasks]] - 1) / step).astype(np.int32)
        copy, example = group_ids(network.price[tasks], level)
        first, count = network.price[tasks[example]], len(example)
        self._copied = np.concatenate([first, network.second_price[first]])
        self._factor = np.tile(1 + level[example] * step, 2)
        price = network.price.copy()
        price[tasks] = known + copy
        seconds = np.concatenate([known + count + np.arange(count), np.full(count, FREE)])
        second_price = np.append(network.second_price, seconds.astype(np.int32))
        self._network = network._replace(price=price, second_price=second_price)


def _owners(prepared: Prepared) -> Array:
    """By task: the operation whose luck a call or a transfer shares; NONE for work and for free."""
    lowered, network = prepared.lowered, prepared.network
    owner = np.full(network.tasks, NONE, np.int32)
    for task in (lowered.call, lowered.entry, lowered.work):
        owner[task[task != NONE]] = np.flatnonzero(task != NONE)
    _hand_down(owner, network.successor_start, network.successors)
    owner[lowered.work[lowered.work != NONE]] = NONE
    owner[network.price == FREE] = NONE
    return owner


@kernel
def _hand_down(owner: Array, bounds: Array, successors: Array) -> None:
    """Give each task without an owner that of the nearest task before it."""
    queue, queued = np.empty(len(owner), np.int32), 0
    for task in range(len(owner)):
        if owner[task] != NONE:
            queue[queued] = task
            queued += 1
    done = 0
    while done < queued:
        for entry in successors[bounds[queue[done]] : bounds[queue[done] + 1]]:
            if owner[entry >> 1] == NONE:
                owner[entry >> 1], queue[queued] = owner[queue[done]], entry >> 1
                queued += 1
        done += 1
