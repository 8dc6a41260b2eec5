"""A lowered run made ready for some changes: the one place where evaluators get their input."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from simspt.arrays import Array
from simspt.engine.bursts import Bursts
from simspt.engine.event_loop import run_event_loop
from simspt.engine.lowering.lowered import Lowered
from simspt.engine.network import Network, Outcome, Prices
from simspt.engine.processors import Processors
from simspt.engine.scenario import Change
from simspt.engine.shortcut import Shortcut
from simspt.engine.stalls import check_finished
from simspt.engine.work_prices import WorkPrices
from simspt.graph.graph import Graph
from simspt.graph.tables import NONE
from simspt.machine.machine import Machine


class Prepared(ABC):
    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    @property
    @abstractmethod
    def lowered(self) -> Lowered: ...

    @property
    @abstractmethod
    def network(self) -> Network: ...

    @property
    @abstractmethod
    def work_price(self) -> Array:
        """By operation: which of the prices of computation it pays."""

    @abstractmethod
    def batch_prices(self, changes: Sequence[Change]) -> Prices:
        """A column for each change."""

    def rank_finish(self, change: Change, engine: str) -> Array:
        """One scenario, by the shortest way."""
        return self.run(self.prices(change), engine).rank_finish

    def prices(self, change: Change) -> Prices:
        return Prices(*(column.ravel() for column in self.batch_prices([change])))

    def run(self, prices: Prices, engine: str) -> Outcome:
        """One scenario through an event loop. A stall is an error."""
        if engine == "simpy":
            from simspt.engine.simpy_engine import SimpyReplay

            outcome = SimpyReplay(self.network, prices).run()
        else:
            outcome = run_event_loop(self.network, prices)
        check_finished(self.graph, self.lowered, outcome)
        return outcome


class Noiseless(Prepared):
    """With the graph's own durations. sampling.py draws others."""

    def __init__(
        self,
        lower: Callable[[], Lowered],
        bursts: Bursts,
        source: Machine,
        changes: Sequence[Change],
        jitter: Array | None = None,
        shortcut: Shortcut | None = None,
    ) -> None:
        super().__init__(bursts.graph)
        self._lower, self._source, self._jitter = lower, source, jitter
        self._shortcut, self._lock = shortcut, threading.Lock()
        self._processors = Processors(bursts, source)
        changes = [self._processors.with_site_changes(change) for change in changes]
        targets = (target for c in changes for target, _ in (*c.speedups, *c.delays))
        by_rank = any((change.machine or source).node_speeds for change in (*changes, Change()))
        self._work_prices = WorkPrices(bursts, targets, by_rank=by_rank)

    @cached_property
    def lowered(self) -> Lowered:
        with self._lock:  # Threads that replay side by side must not each lower the run.
            return self._lower()

    @property
    def work_price(self) -> Array:
        return self._work_prices.of_op

    @cached_property
    def network(self) -> Network:
        network, works = self.lowered.network, self.lowered.work != NONE
        work, price, weight = self.lowered.work[works], network.price.copy(), network.weight
        price[work] = len(network.second_price) + self._work_prices.of_op[works]
        if self._jitter is not None:
            weight = weight.copy()
            weight[work] *= self._jitter[works]
        second_price = np.pad(network.second_price, (0, len(self._work_prices.rank)))
        return network._replace(weight=weight, price=price, second_price=second_price)

    def batch_prices(self, changes: Sequence[Change]) -> Prices:
        machines = [change.machine or self._source for change in changes]
        known = {id(machine): machine for machine in machines}
        by_machine = {key: self.lowered.network_prices(machine) for key, machine in known.items()}
        scale, offset = np.stack([by_machine[id(machine)] for machine in machines], axis=-1)
        work = self._prices_of_work(changes)
        return Prices(np.vstack([scale, work.scale]), np.vstack([offset, work.offset]))

    def _prices_of_work(self, changes: Sequence[Change]) -> Prices:
        machines = [change.machine or self._source for change in changes]
        work = self._work_prices.prices([self._processors.with_site_changes(c) for c in changes])
        slowness = self._processors.slowness(machines, self._work_prices.rank)
        return Prices(work.scale * slowness, work.offset)

    def rank_finish(self, change: Change, engine: str) -> Array:
        machine, shortcut = change.machine or self._source, self._shortcut
        if engine != "simpy" and shortcut and shortcut.fits(change, machine):
            work = Prices(*(column.ravel() for column in self._prices_of_work([change])))
            if (finish := shortcut.rank_finish(machine, self.work_price, work)) is not None:
                return finish
        return super().rank_finish(change, engine)
