"""Many scenarios on one network: on the tape where that is right, else one by one."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from simspt.arrays import Array
from simspt.engine.footprint import reserve_pass
from simspt.engine.freezing import freeze
from simspt.engine.network import Prices
from simspt.engine.passes import forward
from simspt.engine.prepared import Prepared
from simspt.engine.scenario import Change
from simspt.engine.tape import LANES, NO_WAITS, Tape, Waits, write_tape
from simspt.graph.tables import NONE
from simspt.progress import stage

Item = TypeVar("Item")
Answer = TypeVar("Answer")

# Up to this many tasks in all, exact answers from the event loop take about a second.
_CHEAP_TASKS = 10_000_000
_FEW_SCENARIOS = 4
_SPOT_CHECKS = 7
_MOST_ON_TRIAL = 4096
_TOLERANCE = 0.01  # Of the run time.
_EFFECT_TOLERANCE = 0.05  # Of the range of run times in the batch.
_LARGEST_FOR_THREADS = 8_000_000  # Operations and messages. Each event loop has its own state.


class Responses(NamedTuple):
    """A row for each scenario."""

    run_time: Array
    rank_finish: Array
    waiting: Array


@dataclass(frozen=True)
class Wanted:
    ranks: bool = False
    groups: Array | None = None  # By operation: the sum that its waiting goes to, or NONE.


class Means(NamedTuple):
    engine: str
    jobs: int
    may_freeze: bool


class TapeShelf:
    """The last tape of one network, as writing a tape costs far more than playing it."""

    def __init__(self) -> None:
        self._tape: Tape | None = None
        self._written_for: tuple[Array, ...] = ()
        self.has_passed = False  # Whether spot checks have vouched for it in some batch.

    def tape_for(self, wanted: tuple[Array, ...], write: Callable[[], Tape]) -> Tape:
        if self._tape is None or not all(map(np.array_equal, wanted, self._written_for)):
            self._tape, self.has_passed = None, False  # Its memory goes before the next is written.
            self._tape, self._written_for = write(), wanted
        return self._tape


class Batch:
    """The evaluator depends on the batch as a whole, so any part of it gives the same answers."""

    def __init__(
        self,
        prepared: Prepared,
        changes: Sequence[Change],
        wanted: Wanted,
        means: Means,
        shelf: TapeShelf | None = None,
    ) -> None:
        self._prepared, self._changes, self._wanted = prepared, changes, wanted
        self._engine, self._jobs, may_freeze = means
        self._waits = _waits(prepared, wanted.groups)
        self._shelf = shelf or TapeShelf()
        self._tape: Tape | None = None
        self._trial: Responses | None = None
        self.evaluator = "SimPy" if self._engine == "simpy" else "event loop"
        if self._engine == "simpy" or len(changes) <= _FEW_SCENARIOS:
            return
        network = prepared.network
        if len(network.flows.size):
            return
        if network.is_plain:
            self._tape, self.evaluator = self._shelved_tape(), "tape (exact)"
            return
        worth_checking = len(changes) > 2 * _SPOT_CHECKS or self._shelf.has_passed
        if may_freeze and worth_checking and len(changes) * network.tasks > _CHEAP_TASKS:
            self._try_frozen_order()

    @property
    def is_taped(self) -> bool:
        return self._tape is not None

    def evaluate(self, rows: Array) -> Responses:
        if self._trial is not None:
            return Responses(*(column[rows] for column in self._trial))
        changes = [self._changes[row] for row in rows]
        return self._on_tape(self._tape, changes) if self._tape else self._one_by_one(changes)

    def _try_frozen_order(self) -> None:
        """Compare a tape with the event loop over the range of answers, the extremes included."""
        tape = self._shelved_tape()
        changes = [self._changes[row] for row in _spread(len(self._changes), _MOST_ON_TRIAL)]
        taped = self._on_tape(tape, changes)
        by_time = np.argsort(taped.run_time, kind="stable")
        rows = np.unique([0, len(changes) - 1, *by_time[_spread(len(changes), _SPOT_CHECKS - 2)]])
        if self._shelf.has_passed:
            rows = by_time[[0, -1]]
        exact = self._one_by_one([changes[row] for row in rows])
        run_time, worst = max(exact.run_time.min(), 1), 0.0
        for approximate, right in zip(taped, exact, strict=True):
            error = np.abs(approximate[rows] - right).max(initial=0) / run_time
            spread = np.ptp(right, axis=0).max(initial=0) / run_time
            if error > min(_TOLERANCE, _EFFECT_TOLERANCE * spread + 1e-12):
                return
            worst = max(worst, error)
        self._tape, self.evaluator = tape, f"tape (spot checks within {worst:.2%})"
        self._shelf.has_passed = True
        self._trial = taped if len(changes) == len(self._changes) else None

    def _one_by_one(self, changes: Sequence[Change]) -> Responses:
        prepared, waits = self._prepared, self._waits
        waiter = np.flatnonzero(waits.group != NONE)

        def replay(change: Change) -> Responses:
            if not len(waiter):
                finish = prepared.rank_finish(change, self._engine)
                return self._responses(finish[None], np.zeros((1, waits.groups)))
            prices = prepared.prices(change)
            outcome = prepared.run(prices, self._engine)
            end = outcome.start + outcome.cost(prepared.network, prices)
            waited = outcome.start[waiter] - end[waits.since[waiter]]
            waiting = np.bincount(waits.group[waiter], waited, waits.groups)
            return self._responses(outcome.rank_finish[None], waiting[None])

        jobs = event_loop_jobs(prepared, self._engine, self._jobs)
        return _gather(replay, changes, len(changes), jobs)

    def _shelved_tape(self) -> Tape:
        prepared, waits = self._prepared, self._waits
        prices = prepared.prices(_common_ground(self._changes))
        wanted: tuple[Array, ...] = prepared.work_price, waits.group, np.array(waits.groups)
        wanted += () if prepared.network.is_plain else prices
        return self._shelf.tape_for(wanted, lambda: self._write_tape(prices))

    def _write_tape(self, prices: Prices) -> Tape:
        prepared, waits = self._prepared, self._waits
        reserve_pass(prepared.network.tasks)
        outcome = prepared.run(prices, self._engine)
        network, order = freeze(prepared.network, prices, outcome)
        # In order of time, few values are live at once.
        start, _ = forward(network, order, prices.cost(network.weight, network.price))
        order = order[np.argsort(start[order], kind="stable")]
        if waits.groups:
            padding = (0, network.tasks - len(waits.group))
            waits = waits._replace(group=np.pad(waits.group, padding, constant_values=NONE))
        return write_tape(network, order, waits)

    def _on_tape(self, tape: Tape, changes: Sequence[Change]) -> Responses:
        def replay(block: Sequence[Change]) -> Responses:
            padded = [*block, *[block[-1]] * (LANES - len(block))]
            finish, waiting = tape.play(self._prepared.batch_prices(padded))
            return self._responses(finish.T[: len(block)], waiting.T[: len(block)])

        blocks = [changes[first : first + LANES] for first in range(0, len(changes), LANES)]
        return _gather(replay, blocks, len(changes), self._jobs)

    def _responses(self, finish: Array, waiting: Array) -> Responses:
        kept = finish if self._wanted.ranks else finish[:, :0].copy()
        return Responses(finish.max(axis=1), kept, waiting)


def _common_ground(changes: Sequence[Change]) -> Change:
    """Where to freeze the order: at what all the changes share, on the middle one's machine."""
    middle = changes[len(changes) // 2]
    speedups, delays = set(middle.speedups), set(middle.delays)
    for change in changes:
        if speedups or delays:
            speedups.intersection_update(change.speedups)
            delays.intersection_update(change.delays)
    return Change(
        tuple(speedup for speedup in middle.speedups if speedup in speedups),
        tuple(delay for delay in middle.delays if delay in delays),
        middle.machine,
    )


def _spread(count: int, most: int) -> Array:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def event_loop_jobs(prepared: Prepared, engine: str, jobs: int) -> int:
    """How many event loops may run side by side."""
    graph = prepared.graph
    large = len(graph.ops) + len(graph.sends) > _LARGEST_FOR_THREADS
    return 1 if engine == "simpy" or large else jobs


def _waits(prepared: Prepared, groups: Array | None) -> Waits:
    if groups is None:
        return NO_WAITS
    lowered = prepared.lowered
    waits = (groups != NONE) & (lowered.call != NONE) & (lowered.call != lowered.entry)
    group, since = np.full((2, lowered.network.tasks), NONE, np.int32)
    group[lowered.call[waits]], since[lowered.call[waits]] = groups[waits], lowered.entry[waits]
    return Waits(group, since, max(int(groups.max(initial=0)) + 1, 1))


def _gather(
    replay: Callable[[Item], Responses], items: Sequence[Item], scenarios: int, jobs: int
) -> Responses:
    parts = []
    with stage("Replaying scenarios", scenarios) as advance:
        for part in in_threads(replay, items, jobs):
            parts.append(part)
            advance(len(part.run_time))
    return Responses(*map(np.concatenate, zip(*parts, strict=True)))


def in_threads(
    replay: Callable[[Item], Answer], items: Sequence[Item], jobs: int
) -> Iterator[Answer]:
    if min(jobs, len(items)) == 1:
        yield from map(replay, items)
        return
    pool = ThreadPoolExecutor(jobs)
    try:
        yield from pool.map(replay, items)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
