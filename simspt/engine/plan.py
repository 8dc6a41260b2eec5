"""Sorting changes into batches that can share one network."""

import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, cached_property, partial

import numpy as np

from simspt.arrays import Array
from simspt.engine.batch import Batch, Means, Responses, TapeShelf, Wanted
from simspt.engine.bursts import Bursts
from simspt.engine.footprint import reserve_network
from simspt.engine.lowering.lowered import Lowered, Lowering, Setting
from simspt.engine.lowering.schedule import ScheduleLowering
from simspt.engine.prepared import Noiseless, Prepared
from simspt.engine.sampling import NoisyBatch, Sampler
from simspt.engine.scenario import Change
from simspt.engine.shortcut import Shortcut
from simspt.engine.tape import LANES
from simspt.graph.graph import Graph
from simspt.machine.machine import Machine

_SECONDS_A_PART = 1.0


class Networks:
    """Lowers one run as changes demand. Networks are large, so only the last is kept."""

    def __init__(self, graph: Graph, source: Machine, lowering: Lowering, free_order: bool) -> None:
        self._graph, self._source, self._lowering = graph, source, lowering
        self.free_order = free_order
        self._last: tuple[Hashable, Callable[[], Lowered]] | None = None
        self.shelf = TapeShelf()
        self._shortcut = None
        if isinstance(lowering, ScheduleLowering):
            self._shortcut = Shortcut(graph, lowering.cpu_per_byte)

    @cached_property
    def bursts(self) -> Bursts:
        return Bursts(self._graph)

    def shape(self, change: Change) -> Hashable:
        return self._lowering.shape(self._setting(change)), self.free_order

    def lowered(self, change: Change) -> Lowered:
        return self._lowering_for(change)()

    def prepare(self, changes: Sequence[Change], jitter: Array | None = None) -> Prepared:
        """`changes` must be of one shape."""
        lower = self._lowering_for(changes[0])
        return Noiseless(lower, self.bursts, self._source, changes, jitter, self._shortcut)

    def _lowering_for(self, change: Change) -> Callable[[], Lowered]:
        shape = self.shape(change)
        if self._last is None or self._last[0] != shape:
            lower = partial(_lower, self._graph, self._lowering, self._setting(change))
            self._last = shape, cache(lower)
            self.shelf = TapeShelf()
        return self._last[1]

    def _setting(self, change: Change) -> Setting:
        delayed = frozenset(target.site for target, _ in change.delays)
        return Setting(change.machine or self._source, self.free_order, delayed)


def _lower(graph: Graph, lowering: Lowering, setting: Setting) -> Lowered:
    reserve_network(graph)
    return lowering.lower(setting)


class Plan:
    """Any of its rows can be evaluated, in any parts, with the same answers."""

    def __init__(
        self,
        networks: Networks,
        changes: Sequence[Change],
        wanted: Wanted,
        means: Means,
        sampler: Sampler | None = None,
    ) -> None:
        self._networks, self.changes, self.wanted, self._means = networks, changes, wanted, means
        self._sampler = sampler
        numbers: dict[Hashable, int] = {}
        shapes = list(map(networks.shape, changes))
        if sampler and sampler.depends_on_scenario:
            shapes = list(range(len(changes)))
        self._batch_of = np.array([numbers.setdefault(s, len(numbers)) for s in shapes], int)
        self._open: tuple[int, Array, Batch | NoisyBatch] | None = None
        self.evaluators: dict[str, None] = {}

    def by_batch(self, rows: Array) -> Array:
        """`rows` in the order that lowers least often."""
        return np.asarray(rows[np.argsort(self._batch_of[rows], kind="stable")])

    def responses(self, rows: Array) -> Responses:
        batch_of = self._batch_of[rows]
        parts = (rows[batch_of == number] for number in np.unique(batch_of))
        return in_order([(part, self._evaluate(part)) for part in parts])

    def parts(self, rows: Array) -> Iterator[tuple[Array, Responses]]:
        """The rows a part at a time, in parts that grow until each takes about a second."""
        rows, size = self.by_batch(rows), self._means.jobs
        while len(rows):
            part, rows, began = np.sort(rows[:size]), rows[size:], time.monotonic()
            yield part, self.responses(part)
            size *= 4 if time.monotonic() - began < _SECONDS_A_PART / 2 else 1
            if self._open and self._open[2].is_taped:
                size = max(size, LANES * self._means.jobs)

    def _evaluate(self, rows: Array) -> Responses:
        number = self._batch_of[rows[0]]
        if self._open is None or self._open[0] != number:
            self._open, members = None, np.flatnonzero(self._batch_of == number)
            alike = [self.changes[row] for row in members.tolist()]
            parts = self._networks.prepare(alike), alike, self.wanted, self._means
            shelf = self._networks.shelf
            batch = NoisyBatch(self._sampler, *parts) if self._sampler else Batch(*parts, shelf)
            self._open = number, members, batch
        _, members, batch = self._open
        responses = batch.evaluate(np.searchsorted(members, rows))
        self.evaluators[batch.evaluator] = None
        return responses


def in_order(parts: Sequence[tuple[Array, Responses]]) -> Responses:
    """The responses of some parts, by rising row."""
    if not parts:
        return Responses(np.zeros(0), np.zeros((0, 0)), np.zeros((0, 0)))
    rows, responses = zip(*parts, strict=True)
    order = np.argsort(np.concatenate(rows))
    return Responses(*(np.concatenate(column)[order] for column in zip(*responses, strict=True)))
