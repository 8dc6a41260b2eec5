"""One replay in the terms of the graph: when each operation worked, waited and returned."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from simspt.engine.cost.dag import CostedDag
from simspt.engine.cost.noise import BusyTimes
from simspt.engine.lower.builder import LoweredRun
from simspt.engine.lower.pools import leaves_thread
from simspt.engine.run import run_loop
from simspt.graph.graph import Graph
from simspt.graph.pools import rearranged, without_masters_messages
from simspt.graph.tables import Threads
from simspt.kernels.dag import Role, TaskDag
from simspt.kernels.passes import TaskTimes, accumulate, freeze, hear_all, inherit
from simspt.support.arrays import NONE, Array, lookup

_ROUNDING = 1e-12


@dataclass(frozen=True, eq=False)
class Timeline:
    """Arrays go by operation unless they say otherwise, and time counts from the window's start."""

    graph: Graph
    lowered: LoweredRun
    schedule: TaskTimes  # By task, with the replayed order frozen into `dag`.
    delay: Array  # By cost class.
    partner: Array
    worker: Array  # By job.
    # The tasks that lasted longer than their cost, as they shared something, and by how much.
    stretched: Array
    stretch: Array
    memory_waits: Array | None = None  # In the work, where the replay shared the memory.

    @classmethod
    def of(cls, costed: CostedDag, engine: str) -> "Timeline":
        """Replay the first change of `costed`."""
        costs = costed.costs(costed.changes[0])
        streamed = costed.streamed(costed.changes[0], costs)
        outcome = run_loop(costed, costs, engine, streamed)
        dag, order = freeze(costed.dag, costs, outcome)
        cost, naps = outcome.cost(dag, costs), costed.lowered.naps
        times = TaskTimes.of(dag, order, naps.as_lags(outcome.start, cost) if naps else cost)
        task = outcome.stretched
        alone = costs.cost(dag.weight[task], dag.cost_class[task])
        if waits := streamed and streamed.waits():
            op = costed.lowered.op_of_task(dag.tasks)[task]
            is_work = (op != NONE) & (costed.lowered.work[op] == task)
            alone = np.where(is_work, outcome.duration - waits.for_cores[op], alone)
        is_longer = outcome.duration > alone + _ROUNDING * (outcome.start[task] + alone)
        return cls(
            graph=costed.graph,
            lowered=costed.lowered,
            schedule=times,
            delay=costs.offset,
            partner=outcome.partner,
            worker=outcome.worker,
            stretched=task[is_longer],
            stretch=(outcome.duration - alone)[is_longer],
            memory_waits=waits.for_memory if waits else None,
        )

    def with_extra_work(self, extra: Array) -> "Timeline":
        """The same order of events, with more (or less) work in each operation."""
        cost, works = self.schedule.cost.copy(), self.work_task != NONE
        cost[self.work_task[works]] = np.maximum(cost[self.work_task[works]] + extra[works], 0)
        return replace(self, schedule=TaskTimes.of(self.dag, self.schedule.order, cost))

    def stamped(self, graph: Graph) -> Graph:
        """`graph`, which has this one's operations, with their times and on their threads."""
        if not graph.ordered:
            return graph
        start = np.where(graph.is_file_work, self.call_end, self.call_start)
        ops = replace(graph.ops, thread=self.thread, start=start, end=self.call_end)
        if not len(self.worker):
            return replace(graph, ops=ops)
        thread = np.argsort(self._threads)
        crew, recorded = self.lowered.crew, graph.workers
        is_own = crew.thread < len(graph.threads)
        resumes = np.where(is_own, recorded.resumes[crew.like], NONE)
        workers = replace(recorded.take(crew.like), thread=thread[crew.thread], resumes=resumes)
        return rearranged(
            without_masters_messages(graph), self.threads, ops, self.sequence, workers
        )

    @property
    def dag(self) -> TaskDag:
        return self.schedule.dag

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
    def thread(self) -> Array:
        """A job runs on its worker's. They count `threads`, as a what-if may add some."""
        ops = self.graph.ops
        if not len(self.worker):
            return ops.thread
        crew, renumbered = self.lowered.crew, np.argsort(self._threads).astype(np.int32)
        dealt = np.where(ops.job == NONE, ops.thread, crew.thread[self.worker][ops.job])
        return np.asarray(renumbered[dealt])

    @property
    def threads(self) -> Threads:
        return self.graph.threads.take(self._like[self._threads])

    @cached_property
    def _like(self) -> Array:
        """For the recorded threads and then the added ones, a recorded thread of the same rank."""
        crew, ranks = self.lowered.crew, self.graph.threads.rank
        like = np.arange(max(len(ranks), crew.thread.max(initial=0) + 1))
        is_added = crew.thread >= len(ranks)
        like[crew.thread[is_added]] = np.searchsorted(ranks, crew.rank[is_added], "right") - 1
        return like

    @property
    def _threads(self) -> Array:
        return np.argsort(self._like, kind="stable")

    @cached_property
    def sequence(self) -> Array:
        """The operations by thread, and in the order in which each thread ran them."""
        if not len(self.worker):
            return np.arange(len(self.graph.ops), dtype=np.int32)
        turn = np.argsort(self.schedule.order)
        return np.lexsort((turn[self.work_task], self.thread)).astype(np.int32)

    @cached_property
    def work_start(self) -> Array:
        return np.asarray(self.schedule.start[self._first_task])

    @cached_property
    def work_end(self) -> Array:
        delay = self.delay[self.dag.cost_class[self.work_task]]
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

    @property
    def core_waits(self) -> tuple[Array, Array]:
        """How much of the work, and of the call, went to waiting for a core."""
        if not (len(self.stretched) and self.graph.ordered):
            none = np.broadcast_to(0.0, len(self.graph.ops))
            return none, none
        by_task = np.bincount(self.stretched, self.stretch, self.dag.tasks)
        call = self.lowered.call
        is_sliced = np.isin(self.schedule.bound_by[call], self.lowered.time_slices)
        in_call = lookup(by_task, call, 0.0) + (self.ready - self.call_start) * is_sliced
        return lookup(by_task, self.work_task, 0.0), in_call

    @cached_property
    def slack(self) -> Array:
        """How much longer the work, or a delay after it, could last without lengthening the run."""
        return np.asarray(self.schedule.slack[self._first_task])

    @cached_property
    def task_op(self) -> Array:
        """By task: its operation, or for a transfer the operation that set it off."""
        op = self.lowered.op_of_task(self.dag.tasks)
        inherit(op, self.schedule.order, self._set_off_by)
        return op

    @cached_property
    def cause(self) -> Array:
        """The operation whose call, or in a schedule whose end, was awaited last, or NONE."""
        call = self.lowered.call
        waits = (call != NONE) & (call != self.lowered.entry)
        awaiting = np.where(waits, call, self._first_task)
        cause = lookup(self.task_op, self.schedule.bound_by[awaiting])
        return np.where(self.ready > self.call_start, cause, NONE) if self.graph.ordered else cause

    @property
    def starter(self) -> Array:
        """The operation that the work had to wait for last, or NONE."""
        return lookup(self.task_op, self.schedule.bound_by[self.work_task])

    @cached_property
    def task_ready(self) -> Array:
        """By task: when it could have started but for a resource, a lock or a match."""
        return self._unhindered[0]

    @cached_property
    def queued(self) -> Array:
        """Time in line for a CPU or a worker, and for the links of what the call awaited last."""
        if self.lowered.dag.is_plain:
            return np.zeros(len(self.graph.ops))
        in_line = self.schedule.start - self.task_ready
        in_line[: self.lowered.dag.tasks] *= self.lowered.dag.role != Role.PLAIN
        is_op = self.lowered.op_of_task(self.dag.tasks) != NONE
        if self.graph.ordered:  # Waiting for a lock is synchronisation.
            in_line[: self.lowered.dag.tasks] *= self.lowered.dag.role != Role.ACQUIRE
        accumulate(in_line, self.schedule.order, self._set_off_by, is_op)
        first, call = self._first_task, self.lowered.call
        awaited = np.minimum(in_line[call], self.ready - self.call_start) * (call != NONE)
        return np.asarray(in_line[first] + awaited)

    @cached_property
    def matches(self) -> Array:
        """By receive: the send that it took in this replay."""
        matches, taking = self.graph.receives.send.copy(), self.lowered.taking
        matches[taking[taking != NONE]] = self.lowered.offered[self.partner[taking != NONE]]
        return matches

    @property
    def busy(self) -> BusyTimes:
        """From when the previous call stopped waiting to the entry into this one."""
        start = self.work_start
        if self.graph.ordered:
            start = np.where(self.graph.opens_thread, start, np.roll(self.ready, 1))
            if len(self.worker):
                start = np.where(leaves_thread(self.graph), self.work_start, start)
        return BusyTimes(start, self.call_start)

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
        dag, schedule = self.lowered.dag, self.schedule
        if dag.is_plain:
            return schedule.start, schedule.bound_by
        ready, by = schedule.start.copy(), schedule.bound_by.copy()
        ready[: dag.tasks], by[: dag.tasks] = 0, NONE
        hear_all(dag.successor_start, dag.successors, schedule.start, schedule.cost, ready, by)
        return ready, by

    @cached_property
    def _set_off_by(self) -> Array:
        """By task: `bound_by`, but looking past a queue for a resource to the task's own cause."""
        role = self.lowered.dag.role
        queues = np.flatnonzero((role == Role.USE) | (role == Role.OFFER))
        if not len(queues):
            return self.schedule.bound_by
        by = self.schedule.bound_by.copy()
        by[queues] = self._unhindered[1][queues]
        return by
