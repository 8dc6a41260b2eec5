"""One replay in the terms of the graph: when each operation worked, waited and returned."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from simspt.arrays import Array, lookup
from simspt.compiled import kernel
from simspt.engine.freezing import freeze
from simspt.engine.lowering.lowered import Lowered
from simspt.engine.network import Network, Outcome, Prices, Role
from simspt.engine.passes import Schedule
from simspt.engine.prepared import Prepared
from simspt.engine.scenario import Change
from simspt.graph.graph import Graph
from simspt.graph.tables import NONE


@dataclass(frozen=True, eq=False)
class Timeline:
    """Arrays go by operation unless they say otherwise, and time counts from the window's start."""

    graph: Graph
    lowered: Lowered
    schedule: Schedule  # By task, with the replayed order frozen into `network`.
    delay: Array  # By price.
    partner: Array

    @classmethod
    def of(cls, prepared: Prepared, prices: Prices, outcome: Outcome) -> "Timeline":
        network, order = freeze(prepared.network, prices, outcome)
        cost = prices.cost(network.weight, network.price)
        cost[outcome.stretched] = outcome.duration
        schedule = Schedule.of(network, order, cost)
        return cls(prepared.graph, prepared.lowered, schedule, prices.offset, outcome.partner)

    @classmethod
    def replayed(cls, prepared: Prepared, change: Change, engine: str) -> "Timeline":
        prices = prepared.prices(change)
        return cls.of(prepared, prices, prepared.run(prices, engine))

    def with_extra_work(self, extra: Array) -> "Timeline":
        """The same order of events, with more (or less) work in each operation."""
        cost, works = self.schedule.cost.copy(), self.work_task != NONE
        cost[self.work_task[works]] = np.maximum(cost[self.work_task[works]] + extra[works], 0)
        return replace(self, schedule=Schedule.of(self.network, self.schedule.order, cost))

    @property
    def network(self) -> Network:
        return self.schedule.network

    @property
    def work_task(self) -> Array:
        """The task that carries the work and any delay; NONE for a bare GOAL send or receive."""
        return self.lowered.work

    @property
    def rank_finish(self) -> Array:
        return self.schedule.rank_finish

    @property
    def run_time(self) -> float:
        return float(self.rank_finish.max())

    @cached_property
    def work_start(self) -> Array:
        return np.asarray(self.schedule.start[self._first_task])

    @cached_property
    def work_end(self) -> Array:
        delay = self.delay[self.network.price[self.work_task]]
        work = np.maximum(self.schedule.cost[self.work_task] - delay, 0)
        return np.asarray(self.work_start + work * (self.work_task != NONE))

    @cached_property
    def call_start(self) -> Array:
        entry = self.lowered.entry
        entry = np.where(entry == NONE, self.work_task, entry)
        schedule = self.schedule
        return np.asarray(schedule.start[entry] + schedule.cost[entry] * (entry == self.work_task))

    @cached_property
    def ready(self) -> Array:
        """When all that the call awaited had arrived. Its waiting is `ready - call_start`."""
        entry, call, schedule = self.lowered.entry, self.lowered.call, self.schedule
        waited = schedule.start[call] - (schedule.start[entry] + schedule.cost[entry])
        return np.asarray(self.call_start + waited * ((call != NONE) & (call != entry)))

    @cached_property
    def call_end(self) -> Array:
        last = np.where(self.lowered.call == NONE, self.work_task, self.lowered.call)
        return np.asarray(self.schedule.start[last] + self.schedule.cost[last])

    @cached_property
    def slack(self) -> Array:
        """How much longer the work could last without lengthening the run."""
        return np.asarray(self.schedule.slack[self._first_task])

    @property
    def call_slack(self) -> Array:
        """The same for a delay before the call, which follows the work at once."""
        return self.slack

    @cached_property
    def task_op(self) -> Array:
        """By task: its operation, or for a transfer the operation that set it off."""
        op = np.full(self.network.tasks, NONE, np.int32)
        for task in (self.lowered.call, self.lowered.entry, self.work_task):
            op[task[task != NONE]] = np.flatnonzero(task != NONE)
        _inherit(op, self.schedule.order, self._set_off_by)
        return op

    @cached_property
    def cause(self) -> Array:
        """The operation whose call, or in a schedule whose end, was awaited last, or NONE."""
        call = self.lowered.call
        waits = (call != NONE) & (call != self.lowered.entry)
        awaiting = np.where(waits, call, self._first_task)
        cause = lookup(self.task_op, self.schedule.bound_by[awaiting])
        return np.where(self.ready > self.call_start, cause, NONE) if self.graph.ordered else cause

    @cached_property
    def task_ready(self) -> Array:
        """By task: when it could have started but for a resource, a lock or a match."""
        return self._unhindered[0]

    @cached_property
    def queued(self) -> Array:
        """Time in line for a CPU or a worker, and for the links of what the call awaited last."""
        if self.lowered.network.is_plain:
            return np.zeros(len(self.graph.ops))
        in_line = self.schedule.start - self.task_ready
        in_line[: self.lowered.network.tasks] *= self.lowered.network.role != Role.PLAIN
        is_op = np.zeros(self.network.tasks, bool)
        for task in (self.lowered.call, self.lowered.entry, self.work_task):
            is_op[task[task != NONE]] = True
        if self.graph.ordered:  # Waiting for a lock is synchronisation.
            in_line[: self.lowered.network.tasks] *= self.lowered.network.role != Role.ACQUIRE
        _accumulate(in_line, self.schedule.order, self._set_off_by, is_op)
        first, call = self._first_task, self.lowered.call
        awaited = np.minimum(in_line[call], self.ready - self.call_start) * (call != NONE)
        return np.asarray(in_line[first] + awaited)

    @cached_property
    def matches(self) -> Array:
        """By receive: the send that it took in this replay."""
        matches, taking = self.graph.receives.send.copy(), self.lowered.taking
        matches[taking[taking != NONE]] = self.lowered.offered[self.partner[taking != NONE]]
        return matches

    @cached_property
    def arrival(self) -> Array:
        """By send: when its message was at the receiver; NaN if unmatched."""
        if not len(self.lowered.arrival):
            return np.full(len(self.graph.sends), np.nan)
        return lookup(self.schedule.end, self.lowered.arrival, np.nan)

    @property
    def grant_time(self) -> Array:
        """By hold."""
        return np.asarray(self.ready[self.graph.holds.acquire])

    @cached_property
    def _first_task(self) -> Array:
        return np.where(self.work_task == NONE, self.lowered.entry, self.work_task)

    @cached_property
    def _unhindered(self) -> tuple[Array, Array]:
        """Ready times and the predecessors behind them, without the edges of the frozen order."""
        network, schedule = self.lowered.network, self.schedule
        if network.is_plain:
            return schedule.start, schedule.bound_by
        ready, by = schedule.start.copy(), schedule.bound_by.copy()
        ready[: network.tasks], by[: network.tasks] = 0, NONE
        _hear_all(
            network.successor_start, network.successors, schedule.start, schedule.cost, ready, by
        )
        return ready, by

    @cached_property
    def _set_off_by(self) -> Array:
        """By task: `bound_by`, but looking past a queue for a resource to the task's own cause."""
        role = self.lowered.network.role
        queues = np.flatnonzero((role == Role.USE) | (role == Role.OFFER))
        if not len(queues):
            return self.schedule.bound_by
        by = self.schedule.bound_by.copy()
        by[queues] = self._unhindered[1][queues]
        return by


@kernel
def _inherit(op: Array, order: Array, set_off_by: Array) -> None:
    for task in order:
        if op[task] == NONE and set_off_by[task] != NONE:
            op[task] = op[set_off_by[task]]


@kernel
def _accumulate(time: Array, order: Array, set_off_by: Array, is_op: Array) -> None:
    for task in order:
        if set_off_by[task] != NONE and not is_op[set_off_by[task]]:
            time[task] += time[set_off_by[task]]


@kernel
def _hear_all(
    bounds: Array, successors: Array, start: Array, cost: Array, ready: Array, by: Array
) -> None:
    for task in range(len(bounds) - 1):
        for entry in successors[bounds[task] : bounds[task + 1]]:
            time = start[task] if entry & 1 else start[task] + cost[task]
            if time > ready[entry >> 1] or by[entry >> 1] == NONE:
                ready[entry >> 1], by[entry >> 1] = time, task
