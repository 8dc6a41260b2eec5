"""A plain DAG as a max-plus program, which runs many scenarios side by side.

A step is `t[to] = max(t[a], t[b]) + cost`. Slots of `t` are reused once nothing needs them, so a
batch takes memory for the frontier only. Each slot is a row of lanes, one lane a scenario.
"""

from typing import NamedTuple

import numpy as np
from numba import uint64

from simspt.kernels.dag import FREE, Costs, TaskDag
from simspt.kernels.jit import hot_kernel, max_plus, step, unchecked
from simspt.support.arrays import NONE, Array, flat

LANES, VECTOR = 32, 8  # Scenarios that are best played at once, and those that cost as much as one.
_STEPS_A_CALL = 1 << 22
_SELDOM = 64  # Where fewer than one task in so many finishes, striking some out does not pay.
_TO, _A, _B, _PRICE = range(4)
_ZERO = 0  # The slot that holds time 0.
_WAITING = -1  # In place of a cost class: add `t[a] - t[b]` to the sum numbered `to`.
_STEPS, _SLOTS, _SPARE = range(3)
_max_plus = max_plus(VECTOR)


class WaitSums(NamedTuple):
    """By task: the sum that its wait goes to (or NONE), and the task from whose end it counts."""

    group: Array
    since: Array
    groups: int


NO_WAITS = WaitSums(np.zeros(0, np.int32), np.zeros(0, np.int32), 0)


class Tape(NamedTuple):
    steps: Array
    weight: Array
    slots: int
    finish_slot: Array  # By rank.
    groups: int

    def play(self, costs: Costs, row_of: Array | None = None) -> tuple[Array, Array]:
        """Finish times by rank and waiting by group, with a column for each scenario.

        With `row_of`, several cost classes can share a row of `costs`.
        """
        (classes, lanes), vectors = costs.scale.shape, -(-costs.scale.shape[1] // VECTOR)
        rows = classes, classes, self.slots, self.groups
        scale, offset, times, waiting = tables = [_aligned(n, vectors * VECTOR) for n in rows]
        scale[:, :lanes], offset[:, :lanes] = costs
        row_of = flat(np.arange(classes) if row_of is None else row_of, np.int32)
        in_vectors = tuple(each.reshape(-1, VECTOR) for each in tables)
        for first in range(0, len(self.steps), _STEPS_A_CALL):
            part = slice(first, first + _STEPS_A_CALL)
            _play(self.steps[part], self.weight[part], row_of, in_vectors, vectors)
        return times[self.finish_slot, :lanes], waiting[:, :lanes]


def _aligned(rows: int, lanes: int) -> Array:
    """Zeros that begin on a cache line, so that no vector straddles two."""
    spare = np.zeros(rows * lanes + 8)
    first = -spare.ctypes.data % 64 // 8
    return spare[first : first + rows * lanes].reshape(rows, lanes)


@hot_kernel
def _play(
    steps: Array, weights: Array, row_of: Array, tables: tuple[Array, ...], vectors: int
) -> None:
    # Unsigned indices spare the test for negative ones.
    (scale, offset, times, waiting), width = tables, uint64(vectors)
    for index in range(uint64(len(steps))):
        to, a = uint64(steps[index, _TO]) * width, uint64(steps[index, _A]) * width
        b, cost_class = uint64(steps[index, _B]) * width, steps[index, _PRICE]
        if cost_class == _WAITING:
            for n in range(width):
                for lane in range(uint64(VECTOR)):
                    waiting[to + n, lane] += times[a + n, lane] - times[b + n, lane]
        else:
            row, weight = uint64(row_of[uint64(cost_class)]) * width, weights[index]
            for n in range(width):
                _max_plus(times, to + n, a + n, b + n, weight, scale, offset, row + n)


class _TapedTasks(NamedTuple):
    """The columns of a TaskDag that a tape needs. The others would only slow compiling."""

    weight: Array
    cost_class: Array
    finishes: Array
    successor_start: Array
    successors: Array


class _Writer(NamedTuple):
    """Tables are flat, so that `unchecked` makes pointers of them."""

    steps: Array
    weight: Array
    counts: Array
    users: Array  # By slot.
    made: Array  # By slot: the step that wrote it, and those that wrote that step's operands.
    spare: Array
    heard: Array  # By task: up to two slots that hold its predecessors' times.
    wait_slot: Array
    finish_slot: Array


def write_tape(
    dag: TaskDag, order: Array, waits: WaitSums = NO_WAITS, most_slots: int = 2**31
) -> Tape | None:
    """None if this order needs more than `most_slots`."""
    # Room for the worst case; pages that are never written take no memory.
    most = 4 * dag.tasks + len(dag.successors) + 1
    writer = _Writer(
        steps=np.empty(4 * most, np.int32),
        weight=np.empty(most),
        counts=np.array([0, 1, 0]),
        users=np.empty(most, np.int32),
        made=np.empty(3 * most, np.int32),
        spare=np.empty(most, np.int32),
        heard=np.zeros(2 * dag.tasks, np.int32),
        wait_slot=np.zeros(len(waits.group), np.int32),
        finish_slot=np.zeros(dag.ranks, np.int32),
    )
    writer.users[_ZERO] = writer.made[:3] = 0
    tasks = _TapedTasks(
        dag.weight, dag.cost_class, dag.finishes.copy(), dag.successor_start, dag.successors
    )
    if np.count_nonzero(dag.finishes != NONE) > dag.tasks // _SELDOM:
        _keep_last_of_ranks(tasks, order, dag.finishes.copy())
    _write(tasks, order, waits, writer, most_slots)
    steps, slots = writer.counts[_STEPS], int(writer.counts[_SLOTS])
    if slots > most_slots:
        return None
    rows = writer.steps[: 4 * steps].reshape(-1, 4)
    return Tape(rows, writer.weight[:steps], slots, writer.finish_slot, waits.groups)


@hot_kernel
def _keep_last_of_ranks(tasks: _TapedTasks, order: Array, ranks: Array) -> None:
    """Strike from `finishes` the tasks that a later one of the same rank outlasts."""
    dag, covered = unchecked((tasks, ranks))
    finishes = dag.finishes
    for place in range(len(order) - 1, -1, -1):
        task = order[place]
        for edge in range(dag.successor_start[task], dag.successor_start[task + 1]):
            entry = dag.successors[edge]
            if not entry & 1:
                if covered[entry >> 1] == finishes[task]:
                    finishes[task] = NONE
                if covered[task] == NONE:
                    covered[task] = covered[entry >> 1]


@hot_kernel
def _write(tasks: _TapedTasks, order: Array, sums: WaitSums, tape: _Writer, most: int) -> None:
    dag, waits, writer = unchecked((tasks, sums, tape))
    for task in order:
        if writer.counts[_SLOTS] > most:
            return
        edges = range(dag.successor_start[task], dag.successor_start[task + 1])
        waits_here = waits.groups > 0 and waits.group[task] != NONE
        rank, start_is_used = dag.finishes[task], waits_here
        for edge in edges:
            start_is_used |= dag.successors[edge] & 1 == 1
        start, other = writer.heard[2 * task], writer.heard[2 * task + 1]
        if start_is_used:
            start, other = _emit(writer, start, other, 0.0, FREE), _ZERO
        if waits_here:
            _append(writer, waits.group[task], start, writer.wait_slot[task], 0.0, _WAITING)
            _drop(writer, writer.wait_slot[task])
        held = _keep(writer, start) if start_is_used else _ZERO
        end = _emit(writer, start, other, dag.weight[task], dag.cost_class[task])
        for edge in edges:
            successor = dag.successors[edge] >> 1
            _hear(writer, successor, _keep(writer, held if dag.successors[edge] & 1 else end))
            if waits.groups and waits.group[successor] != NONE and waits.since[successor] == task:
                _drop(writer, writer.wait_slot[successor])
                writer.wait_slot[successor] = _keep(writer, end)
        if rank != NONE:
            finish = writer.finish_slot[rank]
            writer.finish_slot[rank] = _emit(writer, finish, _keep(writer, end), 0.0, FREE)
        _drop(writer, held)
        _drop(writer, end)


@step
def _hear(writer: _Writer, task: int, slot: int) -> None:
    heard, first, last = writer.heard, 2 * task, 2 * task + 1
    if heard[last] == _ZERO:
        heard[last] = slot
    elif _is_no_earlier(writer, slot, heard[last]) or _is_no_earlier(writer, heard[last], slot):
        heard[last] = _emit(writer, heard[last], slot, 0.0, FREE)
    else:
        heard[first], heard[last] = _emit(writer, heard[first], heard[last], 0.0, FREE), slot


@step
def _is_no_earlier(writer: _Writer, a: int, b: int) -> bool:
    """Whether `t[a] >= t[b]` in every scenario, because `a` is `b` or was made from it."""
    made, at, source = writer.made, 3 * a, writer.made[3 * b]
    return b == _ZERO or (source == made[at]) | (source == made[at + 1]) | (source == made[at + 2])


@step
def _emit(writer: _Writer, a: int, b: int, weight: float, cost_class: int) -> int:
    """A slot that holds `max(a, b) + cost`. It takes over the caller's use of `a` and `b`."""
    if _is_no_earlier(writer, b, a):
        a, b = b, a
    if cost_class == FREE and _is_no_earlier(writer, a, b):
        _drop(writer, b)
        return a
    counts = writer.counts
    if counts[_SPARE]:
        counts[_SPARE] -= 1
        to: int = writer.spare[counts[_SPARE]]
    else:
        to = counts[_SLOTS]
        counts[_SLOTS] += 1
        writer.users[to] = 0
    _append(writer, to, a, b, weight, cost_class)
    made = writer.made
    made[3 * to], made[3 * to + 1], made[3 * to + 2] = counts[_STEPS], made[3 * a], made[3 * b]
    _drop(writer, a)
    _drop(writer, b)
    return _keep(writer, to)


@step
def _append(writer: _Writer, to: int, a: int, b: int, weight: float, cost_class: int) -> None:
    steps, at = writer.steps, 4 * writer.counts[_STEPS]
    steps[at + _TO], steps[at + _A], steps[at + _B], steps[at + _PRICE] = to, a, b, cost_class
    writer.weight[writer.counts[_STEPS]] = weight
    writer.counts[_STEPS] += 1


@step
def _keep(writer: _Writer, slot: int) -> int:
    writer.users[slot] += 1
    return slot


@step
def _drop(writer: _Writer, slot: int) -> None:
    writer.users[slot] -= 1
    if slot != _ZERO and not writer.users[slot]:
        writer.spare[writer.counts[_SPARE]] = slot
        writer.counts[_SPARE] += 1
