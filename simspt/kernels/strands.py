"""A DAG in which only locks are competed for, written as *strands*: chains of tasks.

A thread that takes a lock over and over is one strand, whose steps are read in a row. So it needs
no state for each task, and its steps need not be in memory. strand_loop.py replays them.

The low bits of a step's first word are its kind, and the others its operand:

    COST     its class, and then its weight
    ACQUIRE  the task, and then the lock and the amount
    RELEASE  likewise. Where threads sleep, its latency, waking and patience follow
    HEAR     a strand that waits for this moment
    FINISH   a rank
"""

from typing import NamedTuple

import numpy as np

from simspt.kernels.dag import FIXED, FREE, ROW, Locks, Role, TaskDag
from simspt.kernels.jit import as_bits, hot_kernel, step, unchecked
from simspt.support.arrays import NONE, Array, flat, is_one_of

COST, ACQUIRE, RELEASE, HEAR, FINISH, END = range(6)
KIND, SLEEPS, OPERAND = 7, 8, 4  # Two masks and a shift.
_FEW_SUCCESSORS = 4


class Strands(NamedTuple):
    steps: Array
    first: Array  # By strand: the place of its first step,
    head: Array  # its first task,
    waits: Array  # and how many others it has to hear from.
    capacity: Array  # By lock.
    ranks: int


class _Tasks(NamedTuple):
    weight: Array
    cost_class: Array
    finishes: Array
    successor_start: Array
    successors: Array  # NONE where a longer way makes an edge needless.
    role: Array
    needs: Array  # Flat.
    locks: Locks
    waits: Array
    following: Array  # The next task of the strand, or NONE.
    strand: Array  # That which the task begins, or NONE.


def _has_only_locks(dag: TaskDag) -> bool:
    others = len(dag.offers.task), len(dag.takes.task), len(dag.pools.worker_pool)
    if any(others) or dag.early_tickets or dag.locks.turn.any():
        return False
    return bool(is_one_of(dag.role, (Role.PLAIN, Role.ACQUIRE, Role.RELEASE)).all())


def write_strands(dag: TaskDag) -> Strands | None:
    """None if the DAG needs the general loop."""
    if not _has_only_locks(dag):
        return None
    tasks = _Tasks(
        weight=flat(dag.weight),
        cost_class=flat(dag.cost_class),
        finishes=flat(dag.finishes),
        successor_start=flat(dag.successor_start, np.int32),
        successors=dag.successors.astype(np.int32),
        role=flat(dag.role),
        needs=flat(dag.needs.ravel()),
        locks=Locks(*map(flat, dag.locks)),
        waits=np.zeros(dag.tasks, np.int32),
        following=np.full(dag.tasks, NONE, np.int32),
        strand=np.zeros(dag.tasks, np.int32),
    )
    if not _chain(tasks, dag.tasks):
        return None
    head = np.flatnonzero(tasks.strand != NONE)
    tasks.strand[head], first = np.arange(len(head)), np.empty(len(head), np.int64)
    words = 2 * dag.tasks + 7 * len(dag.locks.lock) + len(head) + tasks.waits[head].sum()
    steps = np.empty(words + np.count_nonzero(dag.finishes != NONE), np.int64)
    length, written = _write(tasks, head, first, steps)
    if written < dag.tasks:  # The others wait for each other in a circle.
        return None
    return Strands(steps[:length], first, head, tasks.waits[head], dag.locks.capacity, dag.ranks)


@hot_kernel
def _chain(given: _Tasks, count: int) -> bool:
    tasks = unchecked(given)
    for task in range(count):
        first, end = tasks.successor_start[task], tasks.successor_start[task + 1]
        for edge in range(first, end):
            entry = tasks.successors[edge]
            if entry & 1 and tasks.role[task] != Role.PLAIN:
                return False  # A strand learns only when a turn at a lock ends.
            if 1 < end - first <= _FEW_SUCCESSORS and _has_detour(tasks, first, end, entry):
                tasks.successors[edge] = NONE
            else:
                tasks.waits[entry >> 1] += 1
    for task in range(count):
        _choose_following(tasks, task)
    return True


@step
def _has_detour(tasks: _Tasks, first: int, end: int, entry: int) -> bool:
    """A call waits for its work and for its lock, which waits for that work too."""
    for edge in range(first, end):
        via = tasks.successors[edge]
        if not (via | entry) & 1 and via != entry:
            onward = tasks.successor_start[via >> 1]
            if onward < tasks.successor_start[(via >> 1) + 1] and tasks.successors[onward] == entry:
                return True
    return False


@step
def _choose_following(tasks: _Tasks, task: int) -> None:
    """A release that nothing waits for goes in between, as it takes no time."""
    main = aside = NONE
    for edge in range(tasks.successor_start[task], tasks.successor_start[task + 1]):
        other = tasks.successors[edge] >> 1
        if tasks.successors[edge] & 1 or tasks.waits[other] != 1:
            continue
        if aside == NONE and _is_idle_release(tasks, other):
            aside = other
        elif main == NONE:
            main = other
    last = task
    if aside != NONE:
        tasks.following[last], tasks.strand[aside], last = aside, NONE, aside
    if main != NONE:
        tasks.following[last], tasks.strand[main] = main, NONE


@step
def _is_idle_release(tasks: _Tasks, task: int) -> bool:
    return bool(
        tasks.role[task] == Role.RELEASE
        and tasks.successor_start[task] == tasks.successor_start[task + 1]
        and tasks.locks.waking[tasks.needs[3 * task + ROW]] == 0
        and _is_free(tasks, task)
    )


@step
def _is_free(tasks: _Tasks, task: int) -> bool:
    cost_class = tasks.cost_class[task]
    return bool(cost_class == FREE or (cost_class == FIXED and tasks.weight[task] == 0))


@hot_kernel
def _write(given: _Tasks, head: Array, first: Array, room: Array) -> tuple[int, int]:
    """Returns how many words and how many tasks."""
    tasks, steps, at, written = unchecked(given), unchecked(room), 0, 0
    for strand in range(len(head)):
        task, first[strand] = head[strand], at
        while task != NONE:
            if tasks.role[task] != Role.PLAIN:
                at = _write_turn(tasks, task, steps, at)
            at = _write_edges(tasks, task, 1, steps, at)
            if not _is_free(tasks, task):
                steps[at] = np.int64(tasks.cost_class[task]) << OPERAND | COST
                steps[at + 1], at = as_bits(tasks.weight[task]), at + 2
            if tasks.finishes[task] != NONE:
                steps[at], at = np.int64(tasks.finishes[task]) << OPERAND | FINISH, at + 1
            at = _write_edges(tasks, task, 0, steps, at)
            task, written = tasks.following[task], written + 1
        steps[at], at = END, at + 1
    return at, written


@step
def _write_turn(tasks: _Tasks, task: int, steps: Array, at: int) -> int:
    locks, row = tasks.locks, tasks.needs[3 * task + ROW]
    kind, sleeps = ACQUIRE if tasks.role[task] == Role.ACQUIRE else RELEASE, locks.latency[row] > 0
    steps[at] = task << OPERAND | SLEEPS * sleeps | kind
    steps[at + 1] = np.int64(locks.lock[row]) << 32 | locks.amount[row]
    if kind == ACQUIRE or not sleeps:
        return at + 2
    steps[at + 2], steps[at + 3] = as_bits(locks.latency[row]), as_bits(locks.waking[row])
    steps[at + 4] = as_bits(locks.patience[row])
    return at + 5


@step
def _write_edges(tasks: _Tasks, task: int, on_start: int, steps: Array, at: int) -> int:
    for edge in range(tasks.successor_start[task], tasks.successor_start[task + 1]):
        entry = tasks.successors[edge]
        if entry != NONE and entry & 1 == on_start and tasks.strand[entry >> 1] != NONE:
            steps[at], at = np.int64(tasks.strand[entry >> 1]) << OPERAND | HEAR, at + 1
    return at
