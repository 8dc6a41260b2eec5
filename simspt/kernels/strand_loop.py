"""The event loop for strands. It may run those of many DAGs at once, which then share locks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from simspt.kernels.dag import Costs, Locks
from simspt.kernels.jit import as_time, hot_kernel, step, unchecked
from simspt.kernels.loop_state import TASK_BITS, later
from simspt.kernels.queues import Agenda, Lines, first_time, join, leave, pop, push
from simspt.kernels.sleeping import Dormitory, take_or_sleep, wake_next
from simspt.kernels.strands import (
    ACQUIRE,
    COST,
    FINISH,
    HEAR,
    KIND,
    OPERAND,
    RELEASE,
    SLEEPS,
    Strands,
)
from simspt.support.arrays import NONE, Array, flat, offsets

_TURNS_A_CALL = 1 << 20  # Then Python gets one, so that Ctrl-C works.
_READY, _TURNS, _ENDED = range(3)
_NO_TICKET = 1 << 62


class Braid(NamedTuple):
    """The strands of some DAGs, numbered in a row, as are their classes, ranks and own locks."""

    steps: Array
    first: Array  # By strand.
    waits: Array
    dag: Array
    first_strand: Array  # By DAG.
    first_class: Array
    first_rank: Array
    shared_locks: Array  # Its first so many locks are those of all DAGs,
    lock_shift: Array  # and the others are further on by this.
    capacity: Array
    follower_start: Array  # By rank: the strands that wait for its one finishing task.
    followers: Array

    @classmethod
    def of(
        cls,
        steps: Array,
        dags: Sequence[Strands],
        classes: Sequence[int] = (0,),
        shared_locks: Sequence[int] = (0,),
        ties: tuple[Array, Array] = (np.zeros(0, int),) * 2,
    ) -> "Braid":
        """Each DAG's `first` points into `steps`. `ties` are ranks and the strands that follow."""
        counts = [[len(each.first), each.ranks] for each in dags]
        strands, ranks = np.cumsum([[0, 0], *counts], axis=0).T
        common = np.full(max(shared_locks), np.iinfo(np.int32).max, np.int32)
        own = []
        for each, shared in zip(dags, shared_locks, strict=True):
            common[:shared] = np.minimum(common[:shared], each.capacity[:shared])
            own.append(each.capacity[shared:])
        rank, follower = ties
        waits = np.concatenate([each.waits for each in dags])
        columns = (
            steps,
            np.concatenate([each.first for each in dags]),
            waits + np.bincount(follower, minlength=len(waits)),
            np.repeat(np.arange(len(dags)), np.diff(strands)),
            strands,
            np.cumsum([0, *classes]),
            ranks,
            np.array(shared_locks),
            np.cumsum([len(common), *map(len, own[:-1])]) - shared_locks,
            np.concatenate([common, *own]),
            offsets(rank, ranks[-1]),
            follower[np.argsort(rank, kind="stable")],
        )
        return cls(*(flat(column, np.int64) for column in columns))


class _Progress(NamedTuple):
    """A strand is at one lock at a time, so it stands for its hold in `turns` and in the lines."""

    scale: Array
    offset: Array
    wake_factor: float
    counts: Array
    at: Array
    time: Array
    pending: Array
    ready: Array
    agenda: Agenda
    turns: Locks
    ticket: Array
    room: Array
    lines: Lines
    beds: Dormitory
    rank_finish: Array


def run_strands(
    braid: Braid, costs: Costs, wake_factor: float = 1.0, pause: Callable[[], None] = lambda: None
) -> Array | None:
    """The finish time of each rank, or None after a stall. `wake_factor` scales the latencies."""
    count, roots = len(braid.first), np.flatnonzero(braid.waits == 0)
    lock, amount, ready, ticket = np.empty((4, count), np.int64)
    latency, waking, patience = np.empty((3, count))
    turns = Locks(lock, amount, braid.capacity, latency=latency, waking=waking, patience=patience)
    ready[: len(roots)] = roots
    run = _Progress(
        scale=flat(costs.scale),
        offset=flat(costs.offset),
        wake_factor=float(wake_factor),
        counts=np.array([len(roots), 0, 0]),
        at=braid.first.copy(),
        time=np.zeros(count),
        pending=braid.waits.copy(),
        ready=ready,
        agenda=Agenda.with_room(count),
        turns=turns,
        ticket=ticket,
        room=braid.capacity.copy(),
        lines=Lines.empty(len(braid.capacity), count),
        beds=Dormitory.of(turns),
        rank_finish=np.zeros(braid.first_rank[-1]),
    )
    while _run(braid, run, run.counts[_TURNS] + _TURNS_A_CALL):
        pause()
    return run.rank_finish if run.counts[_ENDED] == count else None


@hot_kernel
def _run(strands: Braid, progress: _Progress, pause_at: int) -> bool:
    """Go on until `pause_at` turns were taken, and say whether there is more to do."""
    braid, run = unchecked(strands), unchecked(progress)
    counts = run.counts
    while counts[_TURNS] < pause_at:
        while counts[_READY]:
            counts[_READY] -= 1
            _go_on(braid, run, run.ready[counts[_READY]])
        now = first_time(run.agenda)
        if now == np.inf:
            return False
        counts[_TURNS] += 1
        _take_turn(braid, run, pop(run.agenda), now)
    return True


@step
def _go_on(braid: Braid, run: _Progress, strand: int) -> None:
    """Up to its next turn at a lock, or to its end."""
    steps, at, time, dag = braid.steps, run.at[strand], run.time[strand], braid.dag[strand]
    first_class = braid.first_class[dag]
    while True:
        kind, operand = steps[at] & KIND, steps[at] >> OPERAND
        if kind == COST:
            row = first_class + operand
            time += later(as_time(steps[at + 1]) * run.scale[row] + run.offset[row], 0.0)
            at += 2
        elif kind <= RELEASE:
            run.at[strand] = at
            push(run.agenda, time, _NO_TICKET | operand << 31 | strand)
            return
        elif kind == HEAR:
            _hear(run, braid.first_strand[dag] + operand, time)
            at += 1
        elif kind == FINISH:
            rank = braid.first_rank[dag] + operand
            run.rank_finish[rank] = later(run.rank_finish[rank], time)
            for tie in range(braid.follower_start[rank], braid.follower_start[rank + 1]):
                _hear(run, braid.followers[tie], time)
            at += 1
        else:
            run.counts[_ENDED] += 1
            return


@step
def _hear(run: _Progress, strand: int, time: float) -> None:
    run.time[strand] = later(run.time[strand], time)
    run.pending[strand] -= 1
    if not run.pending[strand]:
        _resume(run, strand, 0, run.time[strand])


@step
def _resume(run: _Progress, strand: int, words: int, time: float) -> None:
    run.at[strand] += words
    run.time[strand], run.ready[run.counts[_READY]] = time, strand
    run.counts[_READY] += 1


@step
def _take_turn(braid: Braid, run: _Progress, key: int, now: float) -> None:
    """As arbiters.py does. One DAG's holds may sleep at a lock at which another's stand in line."""
    strand, turns, steps = key & TASK_BITS, run.turns, braid.steps
    at, dag = run.at[strand], braid.dag[strand]
    lock, is_acquire = steps[at + 1] >> 32, steps[at] & KIND == ACQUIRE
    if lock >= braid.shared_locks[dag]:
        lock += braid.lock_shift[dag]
    turns.lock[strand], turns.amount[strand] = lock, steps[at + 1] & TASK_BITS
    if is_acquire and key & _NO_TICKET:
        run.ticket[strand] = run.counts[_TURNS]
    if is_acquire and (steps[at] & SLEEPS or run.beds.woken[lock] == strand):
        since = take_or_sleep(run.beds, run.lines, run.room, turns, strand, now)
        if since < np.inf:
            _resume(run, strand, 2, since + (now - since))
    elif steps[at] & SLEEPS:
        turns.latency[strand] = as_time(steps[at + 2]) * run.wake_factor
        turns.waking[strand], turns.patience[strand] = (
            as_time(steps[at + 3]),
            as_time(steps[at + 4]),
        )
        run.beds.spent[strand, 1] = 0
        awake = wake_next(run.beds, run.lines, run.room, turns, strand, now)
        if awake < np.inf:
            woken = run.beds.woken[lock]
            push(run.agenda, awake, (run.ticket[woken] & TASK_BITS) << 31 | woken)
        _resume(run, strand, 5, now + run.beds.spent[strand, 1])
    else:
        if is_acquire:
            join(run.lines, lock, strand)
        else:
            run.room[lock] += turns.amount[strand]
            _resume(run, strand, 2, now)
        _grant(run, lock, now)


@step
def _grant(run: _Progress, lock: int, now: float) -> None:
    lines, amount = run.lines, run.turns.amount
    while lines.head[lock] != NONE and amount[lines.head[lock]] <= run.room[lock]:
        granted = lines.head[lock]
        leave(lines, lock)
        run.room[lock] -= amount[granted]
        _resume(run, granted, 2, now)
