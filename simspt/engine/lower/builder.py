"""Putting a task DAG together from whole arrays, and the way back from its tasks to the graph."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from simspt.engine.scenario import Fix
from simspt.kernels.dag import (
    FIRST,
    FREE,
    ROW,
    SECOND,
    Flows,
    Locks,
    MatchSide,
    Role,
    TaskDag,
    WorkerPools,
)
from simspt.kernels.passes import EdgeBlock, link_edges
from simspt.machine.machine import Machine
from simspt.support.arrays import NONE, Array, Column, flat
from simspt.support.errors import InputError, Topic
from simspt.support.memory import reserve
from simspt.support.text import counted

# The scale and the offset of a block of cost classes, on a given machine.
CostModel = Callable[[Machine], tuple[Column, Column]]
TimeModel = Callable[[Machine], Array]

_MOST_TASKS = 2**30 - 1
_BYTES_A_TASK = 60  # Of one more form of a DAG, such as a timeline or a tape.


class PoolLayout(NamedTuple):
    """By worker and then by job: its pool, and its two tasks."""

    worker_pool: Array
    enlist: Array
    dismissal: Array
    job_pool: Array
    start: Array
    done: Array
    polls: Column = 0  # By worker, as in `WorkerPools`.


class Crew(NamedTuple):
    """The workers of a replay's pools. A thread beyond the graph's is one that a what-if added."""

    like: Array = np.zeros(0, np.int32)  # The recorded worker that it is, or comes with.
    thread: Array = np.zeros(0, np.int32)
    rank: Array = np.zeros(0, np.int32)


class FileWork(NamedTuple):
    """Tasks of the reads and writes that are some operations' work, and follow its speedups."""

    op: Array = np.zeros(0, np.int32)
    task: Array = np.zeros(0, np.int32)


class WorkAhead(NamedTuple):
    """For each batch that workers prefetch: its task, and its longest operation."""

    task: Array
    op: Array


class NapTasks(NamedTuple):
    """Of loops that sleep between polls."""

    ready: Array  # By loop: the task that starts once its message is there,
    notices: Array  # and the one that starts when it next wakes.
    sleeps: Array

    def as_lags(self, start: Array, cost: Array) -> Array:
        """Costs that give the same times, but lead the critical path past the naps."""
        cost = cost.copy()
        cost[self.sleeps], cost[self.ready] = 0, start[self.notices] - start[self.ready]
        return cost


@dataclass(frozen=True, eq=False)
class LoweredRun:
    dag: TaskDag
    cost_models: Sequence[tuple[int, CostModel]]
    # By operation, each NONE where it has no such task. Work gets its cost class later.
    work: Array
    entry: Array  # The task from whose end the call waits.
    call: Array  # The task that starts when the waiting is over.
    offered: Array  # By offer: its send, or NONE.
    taking: Array  # By take: its receive, or NONE.
    crew: Crew
    handling: Sequence[Array] = ()  # Tasks beside work and calls, in which a core moves data.
    time_slices: Array | tuple[()] = ()  # The tasks in which a spin waits for the next to end.
    file_work: FileWork = FileWork()  # noqa: RUF009 (it is a tuple)
    prefetching: Mapping[Fix, WorkAhead] = field(default_factory=dict)
    naps: NapTasks | None = None

    def machine_costs(self, machine: Machine) -> tuple[Array, Array]:
        """The scale and offset of every cost class but those of work."""
        scale, offset = np.empty((2, len(self.dag.second_class)))
        first = 0
        for count, model in self.cost_models:
            scale[first : first + count], offset[first : first + count] = model(machine)
            first += count
        return scale, offset

    def op_of_task(self, tasks: int) -> Array:
        """For that many tasks: the operation of which each is the work or the call, or NONE."""
        op = np.full(tasks, NONE, np.int32)
        for task in (self.call, self.entry, self.work):
            op[task[task != NONE]] = np.flatnonzero(task != NONE)
        for ahead in self.prefetching.values():
            op[ahead.task] = ahead.op
        return op

    def as_work(self, task: Array) -> Array:
        """`task`, with each that prefetches replaced by the work that it stands for."""
        for ahead in self.prefetching.values():
            row = (task - ahead.task[0]).clip(0, len(ahead.task) - 1)
            task = np.where(task == ahead.task[row], self.work[ahead.op[row]], task)
        return task


class Variant(NamedTuple):
    """What, beside the graph, a DAG's structure can depend on."""

    machine: Machine
    free_order: bool
    delayed_sites: frozenset[int] = frozenset()
    remedies: tuple[Fix, ...] = ()  # Those that change calls.


class Lowering(Protocol):
    def shape(self, variant: Variant) -> Hashable:
        """Variants of one shape share a DAG, and differ only in its costs."""

    def lower(self, variant: Variant) -> LoweredRun: ...


def retimed(
    source: Machine | None, model: TimeModel, shrinks_with: TimeModel | None = None
) -> CostModel:
    """Timestamp transformation: a measured time changes by as much as `model` does from `source`.

    What the model misses shrinks with it, but never grows. With no `source`, nothing was measured.
    The cost never falls as the model rises. With `shrinks_with`, the miss follows that other time
    instead, and this holds only for times that were no shorter than the model's.
    """
    if source is None:
        return lambda target: (0.0, model(target))
    before = model(source)
    whole = shrinks_with(source) if shrinks_with else before

    def cost_model(target: Machine) -> tuple[Array, Array]:
        after = model(target)
        kept = shrinks_with(target) if shrinks_with else after
        scale = np.full(len(before), 0.0 if target.is_ideal and not source.is_ideal else 1.0)
        np.divide(kept, whole, out=scale, where=kept < whole)
        return scale, after - before * scale

    return cost_model


def check_tasks(tasks: int) -> None:
    if tasks > _MOST_TASKS:
        raise InputError(f"The replay needs over {_MOST_TASKS:,} steps.", Topic.SIZE)


def reserve_pass(tasks: int) -> None:
    reserve(_BYTES_A_TASK * tasks, f"A replay of {counted(tasks, 'step')}")


class DagBuilder:
    """Any number of producers may add to each primitive. Each numbers its own from 0."""

    def __init__(self, ranks: int, *, early_tickets: bool = False) -> None:
        self.ranks, self._early_tickets = ranks, early_tickets
        self._models: list[tuple[int, CostModel]] = [(1, lambda _: (0, 0)), (1, lambda _: (1, 0))]
        self._second_classes: list[tuple[int, int, int]] = []
        self._tasks = self._resources = self._queues = 0
        self._blocks: list[tuple[slice, Column, Column]] = []
        self._edges: list[EdgeBlock] = []
        self._claims: list[tuple[Array, Role, Column, Column, Column]] = []
        self.handling: list[Array] = []  # See LoweredRun.
        self._finishes: list[tuple[Array, Column]] = []
        self._locks, self._flows, self._pools = Locks(), Flows(), WorkerPools()
        self._sides = {role: MatchSide() for role in (Role.OFFER, Role.TAKE)}
        self._messages = {role: np.zeros(0, np.int32) for role in self._sides}

    def cost_classes(self, count: int, model: CostModel, second: CostModel | None = None) -> int:
        """The first of `count` new classes. `second` is the cost of holding a second resource."""
        first = sum(size for size, _ in self._models)
        self._models.append((count, model))
        if second:
            self._second_classes.append((first, self.cost_classes(count, second), count))
        return first

    def tasks(self, count: int, weight: Column = 0.0, cost_class: Column = FREE) -> Array:
        """The numbers of `count` new tasks. Where tickets tie, lower numbers go first."""
        block = slice(self._tasks, self._tasks + count)
        check_tasks(block.stop)
        self._blocks.append((block, weight, cost_class))
        self._tasks = block.stop
        return np.arange(block.start, block.stop, dtype=np.int32)

    def after_end(self, source: Array, target: Array) -> None:
        """Each target waits for its source to end. Pairs that hold a NONE are left out."""
        self._add_edges(source, target, 0)

    def after_start(self, source: Array, target: Array) -> None:
        self._add_edges(source, target, 1)

    def finishing(self, tasks: Array, rank: Column) -> None:
        """The ends of `tasks` count towards their ranks' finish times."""
        self._finishes.append((tasks, rank))

    def resources(self, count: int) -> int:
        """The first of `count` new resources."""
        self._resources += count
        return self._resources - count

    @property
    def uses_resources(self) -> bool:
        return any(role is Role.USE and len(tasks) for tasks, role, *_ in self._claims)

    def use(self, tasks: Array, first: Column = NONE, second: Column = NONE) -> None:
        self._claims.append((tasks, Role.USE, first, second, 0))

    def add_locks(self, acquires: Array, releases: Array, holds: Locks) -> None:
        known, sleeps = self._locks, len(holds.latency)
        row = _rows(len(known.lock), len(holds.lock))
        self._claims.append((acquires, Role.ACQUIRE, NONE, NONE, row))
        self._claims.append((releases, Role.RELEASE, NONE, NONE, row))
        self._locks = Locks(
            lock=_appended(known.lock, holds.lock + len(known.capacity)),
            amount=_appended(known.amount, holds.amount),
            capacity=_appended(known.capacity, holds.capacity),
            turn=np.append(known.turn, holds.turn if len(holds.turn) else 0 * holds.capacity),
            latency=np.append(known.latency, holds.latency if sleeps else 0 * holds.lock),
            waking=np.append(known.waking, holds.waking if sleeps else 0 * holds.lock),
            patience=np.append(known.patience, holds.patience if sleeps else 0 * holds.lock),
        )

    def add_flows(self, tasks: Array, flows: Flows, until: Array | None = None) -> None:
        """Flows that name no routes have one each, all in one domain.

        A flow with a task `until`, which must follow its own, occupies its route up to then.
        """
        known, count = self._flows, len(tasks)
        if not len(flows.domain):
            flows = flows._replace(
                domain=np.zeros(count),
                route_of=np.arange(count),
                job=np.full(count, NONE),
                follows_cost=np.zeros(count),
            )
        row, routes = _rows(len(known.size), count), len(known.domain)
        if until is not None:
            held = until != NONE
            self._claims.append((tasks[held], Role.OCCUPY, NONE, NONE, row[held]))
            self._claims.append((until[held], Role.VACATE, NONE, NONE, row[held]))
            tasks, row = tasks[~held], row[~held]
        self._claims.append((tasks, Role.FLOW, NONE, NONE, row))
        more = flows._replace(
            route_start=flows.route_start[1:] + len(known.route),
            route=flows.route + len(known.capacity),
            domain=flows.domain + known.domains,
            route_of=flows.route_of + routes,
            worker_route=flows.worker_route + routes,
        )
        self._flows = Flows(*map(_appended, known, more))

    def add_pools(self, pools: PoolLayout) -> None:
        known = self._pools
        workers = _rows(len(known.dismissal), len(pools.dismissal))
        jobs = _rows(len(known.start), len(pools.start))
        self._claims.append((pools.enlist, Role.ENLIST, NONE, NONE, workers))
        self._claims.append((pools.start, Role.JOB, NONE, NONE, jobs))
        self._claims.append((pools.done, Role.DONE, NONE, NONE, jobs))
        self._pools = WorkerPools(
            worker_pool=_appended(known.worker_pool, pools.worker_pool + known.pools),
            dismissal=_appended(known.dismissal, pools.dismissal),
            job_pool=_appended(known.job_pool, pools.job_pool + known.pools),
            start=_appended(known.start, pools.start),
            polls=_appended(known.polls, np.broadcast_to(pools.polls, len(pools.enlist))),
        )

    def queues(self, count: int) -> int:
        """The first of `count` new mailbox queues."""
        self._queues += count
        return self._queues - count

    def add_to_mailboxes(
        self, role: Role, side: MatchSide, message: Array, needs: tuple[Column, Column]
    ) -> None:
        """Offers or takes, each for a row of sends or receives, and the resources they need."""
        known = self._sides[role]
        self._claims.append((side.task, role, *needs, _rows(len(known.task), len(side.task))))
        width = max(known.queues.shape[1], side.queues.shape[1])
        self._sides[role] = MatchSide(
            task=_appended(known.task, side.task),
            relay=_appended(known.relay, side.relay),
            queues=_appended(_widened(known.queues, width), _widened(side.queues, width)),
        )
        self._messages[role] = _appended(self._messages[role], message)

    def lowered(
        self, *, work: Array, entry: Array, call: Array, crew: Crew | None = None
    ) -> LoweredRun:
        offered, taking = self._messages[Role.OFFER], self._messages[Role.TAKE]
        return LoweredRun(
            dag=self.build(),
            cost_models=self._models,
            work=work,
            entry=entry,
            call=call,
            offered=offered,
            taking=taking,
            crew=crew or Crew(),
            handling=self.handling,
        )

    def build(self) -> TaskDag:
        """The builder gives up its arrays on the way, to spare memory."""
        reserve_pass(self._tasks)
        successor_start, successors = link_edges(self._tasks, self._edges)
        weight, cost_class = np.zeros(self._tasks), np.zeros(self._tasks, np.int32)
        while self._blocks:
            block, weights, classes = self._blocks.pop()
            cost_class[block] = classes
            if np.any(weights):
                weight[block] = weights
        role, needs = np.zeros(self._tasks, np.uint8), np.zeros((self._tasks, 3), np.int32)
        while self._claims:
            tasks, claimed, first, second, row = self._claims.pop()
            tasks = tasks.astype(np.intp)  # Or else each of these would convert it.
            role[tasks] = claimed
            needs[tasks, FIRST], needs[tasks, SECOND], needs[tasks, ROW] = first, second, row
        finishes = np.full(self._tasks, NONE, np.int32)
        while self._finishes:
            tasks, rank = self._finishes.pop()
            finishes[tasks] = rank
        second_class = np.zeros(sum(size for size, _ in self._models), np.int32)
        for first, second, count in self._second_classes:
            second_class[first : first + count] = np.arange(second, second + count)
        return TaskDag(
            weight=weight,
            cost_class=cost_class,
            finishes=finishes,
            successor_start=successor_start,
            successors=successors,
            role=role,
            needs=needs,
            second_class=second_class,
            ranks=self.ranks,
            resources=self._resources,
            queues=self._queues,
            early_tickets=self._early_tickets,
            locks=self._locks,
            offers=self._sides[Role.OFFER],
            takes=self._sides[Role.TAKE],
            flows=self._flows,
            pools=self._pools,
        )

    def _add_edges(self, source: Array, target: Array, on_start: int) -> None:
        source, target = (flat(tasks, np.int32) for tasks in (source, target))
        if source.shape != target.shape:
            raise ValueError("Each edge needs a source and a target.")
        self._edges.append((source, target, on_start))


def _rows(first: int, count: int) -> Array:
    return np.arange(first, first + count, dtype=np.int32)


def _appended(known: Array, more: Array) -> Array:
    """In the type of `known`. The first producer's array is not copied, as it may be large."""
    more = np.require(more, known.dtype, ["C", "W"])
    return np.concatenate([known, more]) if len(known) else more


def _widened(queues: Array, width: int) -> Array:
    missing = width - queues.shape[1]
    return np.pad(queues, ((0, 0), (0, missing)), constant_values=NONE) if missing else queues
