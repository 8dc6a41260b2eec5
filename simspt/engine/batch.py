"""Many scenarios on one network: on the tape where that is right, else one by one."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from simspt.arrays import Array
from simspt.engine.freezing import freeze
from simspt.engine.passes import forward
from simspt.engine.prepared import Prepared
from simspt.engine.scenario import Change
from simspt.engine.tape import LANES, NO_WAITS, Waits, write_tape
from simspt.graph.tables import NONE
from simspt.progress import stage

Item = TypeVar("Item")

# Up to this many tasks in all, exact answers from the event loop take about a second.
_CHEAP_TASKS = 30_000_000
_FEW_SCENARIOS = 4
_SPOT_CHECKS = 7
_TOLERANCE = 0.01  # Of the run time.
_EFFECT_TOLERANCE = 0.05  # Of the range of run times in the batch.
_TASKS_FOR_ONE_THREAD = 20_000_000  # Each event loop has its own state; beyond this, one at a time.


class Responses(NamedTuple):
    """A row for each scenario."""

    run_time: Array
    rank_finish: Array
    waiting: Array


@dataclass(frozen=True)
class Wanted:
    ranks: bool = False
    groups: Array | None = None  # By operation: the sum that its waiting goes to, or NONE.


class Batch:
    def __init__(self, prepared: Prepared, wanted: Wanted, engine: str, jobs: int) -> None:
        self._prepared, self._wanted, self._engine, self._jobs = prepared, wanted, engine, jobs
        self._waits = _waits(prepared, wanted.groups)

    def evaluate(self, changes: Sequence[Change], *, may_freeze: bool) -> tuple[Responses, str]:
        """The responses, and how they were found."""
        network = self._prepared.network
        if self._engine == "simpy":
            return self._one_by_one(changes), "SimPy"
        cheap = network.tasks * len(changes) <= _CHEAP_TASKS and not network.is_plain
        if len(changes) <= _FEW_SCENARIOS or cheap or len(network.flows.size):
            return self._one_by_one(changes), "event loop"
        if network.is_plain:
            return self._on_tape(changes), "tape (exact)"
        if may_freeze and len(changes) > 2 * _SPOT_CHECKS:
            responses = self._on_tape(changes)
            error, acceptable = self._spot_check(changes, responses)
            if acceptable:
                return responses, f"tape (spot checks within {error:.2%})"
        return self._one_by_one(changes), "event loop"

    def _spot_check(self, changes: Sequence[Change], taped: Responses) -> tuple[float, bool]:
        """Compare with the event loop over the range of answers, the extremes included."""
        places = np.linspace(0, len(changes) - 1, _SPOT_CHECKS - 2).round().astype(int)
        rows = np.unique([0, len(changes) - 1, *np.argsort(taped.run_time, kind="stable")[places]])
        exact = self._one_by_one([changes[row] for row in rows])
        worst, acceptable = 0.0, True
        for approximate, right in zip(taped, exact, strict=True):
            error = np.abs(approximate[rows] - right).max(initial=0) / max(exact.run_time.min(), 1)
            spread = np.ptp(right, axis=0).max(initial=0) / max(exact.run_time.min(), 1)
            acceptable &= error <= min(_TOLERANCE, _EFFECT_TOLERANCE * spread + 1e-12)
            worst = max(worst, error)
        return worst, acceptable

    def _one_by_one(self, changes: Sequence[Change]) -> Responses:
        prepared, waits = self._prepared, self._waits
        waiter = np.flatnonzero(waits.group != NONE)

        def replay(change: Change) -> Responses:
            prices = prepared.prices(change)
            outcome = prepared.run(prices, self._engine)
            waiting = np.zeros(waits.groups)
            if len(waiter):
                end = outcome.start + outcome.cost(prepared.network, prices)
                waited = outcome.start[waiter] - end[waits.since[waiter]]
                waiting = np.bincount(waits.group[waiter], waited, waits.groups)
            return self._responses(outcome.rank_finish[None], waiting[None])

        alone = self._engine == "simpy" or prepared.network.tasks > _TASKS_FOR_ONE_THREAD
        return _gather(replay, changes, len(changes), 1 if alone else self._jobs)

    def _on_tape(self, changes: Sequence[Change]) -> Responses:
        prepared, waits = self._prepared, self._waits
        prices = prepared.prices(changes[len(changes) // 2])
        outcome = prepared.run(prices, self._engine)
        network, order = freeze(prepared.network, prices, outcome)
        # In order of time, few values are live at once.
        start, _ = forward(network, order, prices.cost(network.weight, network.price))
        order = order[np.argsort(start[order], kind="stable")]
        if waits.groups:
            padding = (0, network.tasks - len(waits.group))
            waits = waits._replace(group=np.pad(waits.group, padding, constant_values=NONE))
        tape = write_tape(network, order, waits)

        def replay(block: Sequence[Change]) -> Responses:
            padded = [*block, *[block[-1]] * (LANES - len(block))]
            finish, waiting = tape.play(prepared.batch_prices(padded))
            return self._responses(finish.T[: len(block)], waiting.T[: len(block)])

        blocks = [changes[first : first + LANES] for first in range(0, len(changes), LANES)]
        return _gather(replay, blocks, len(changes), self._jobs)

    def _responses(self, finish: Array, waiting: Array) -> Responses:
        kept = finish if self._wanted.ranks else finish[:, :0].copy()
        return Responses(finish.max(axis=1), kept, waiting)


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
        for part in _in_threads(replay, items, jobs):
            parts.append(part)
            advance(len(part.run_time))
    return Responses(*map(np.concatenate, zip(*parts, strict=True)))


def _in_threads(
    replay: Callable[[Item], Responses], items: Sequence[Item], jobs: int
) -> Iterator[Responses]:
    if min(jobs, len(items)) == 1:
        yield from map(replay, items)
        return
    pool = ThreadPoolExecutor(jobs)
    try:
        yield from pool.map(replay, items)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
