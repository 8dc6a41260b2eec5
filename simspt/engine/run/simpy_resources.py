"""What the SimPy model needs and SimPy lacks: fixed ties, fair shares and a sorted store."""

from collections import Counter, deque
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

import numpy as np
import simpy
from simpy.resources.resource import SortedQueue
from simpy.resources.store import StoreGet

from simspt.kernels.dag import FIRST, LAST, LINGER, Role, TaskDag, WorkerPools
from simspt.kernels.sharing import TOLERANCE
from simspt.support.arrays import NONE, Array

Process = Generator[simpy.Event, Any, None]


class Dispatcher:
    """Lets tasks that compete go one at a time, so that ties never depend on SimPy's own order.

    Once all else at an instant has happened, the lowest ticket that is able to start has its turn.
    A task takes its ticket when it is ready; or, with `early_tickets`, as in LogGOPSim, as soon as
    all that it waits for has started.
    """

    def __init__(self, env: simpy.Environment, dag: TaskDag) -> None:
        self._env, self._dag = env, dag
        self._tickets: dict[int, int] = {}
        self._asking: dict[int, tuple[simpy.Event, Callable[[], bool]]] = {}
        self._last_hold: dict[int, simpy.Event] = {}
        self._held_up_by: dict[int, simpy.Event] = {}
        self._bell = env.event()
        waits = np.append(dag.successors >> 1, np.array(dag.relays(), int))
        self._unannounced = np.bincount(waits, minlength=dag.tasks)
        self._announced = np.flatnonzero(self._unannounced == 0).tolist() * dag.early_tickets
        env.process(self._deal())

    def turn(self, task: int, is_able: Callable[[], bool] = lambda: True) -> simpy.Event:
        self._asking[task] = (turn := self._env.event()), is_able
        self._ring()
        return turn

    def watch(self, resource: int, hold: simpy.Event) -> None:
        """The end of `hold` may let a task start."""
        self._last_hold[resource] = hold
        hold.callbacks.append(self._ring)

    def announce_start(self, task: int) -> None:
        if self._dag.early_tickets:
            first, last = self._dag.successor_start[task : task + 2]
            self.announce_match(*(self._dag.successors[first:last] >> 1).tolist())

    def announce_match(self, *waiters: int) -> None:
        """One more of the things that each of `waiters` waits for has a known time."""
        for task in waiters if self._dag.early_tickets else ():
            if task != NONE:
                self._unannounced[task] -= 1
                self._announced += [task] * (not self._unannounced[task])

    def _ring(self, _: object = None) -> None:
        if not self._bell.triggered:
            self._bell.succeed()

    def _deal(self) -> Process:
        while True:
            while self._env.peek() == self._env.now:
                yield self._env.timeout(0)
            self._give_early_tickets()
            if (task := self._next()) is None:
                self._bell = self._env.event()
                yield self._bell
            else:
                self._asking.pop(task)[0].succeed()

    def _give_early_tickets(self) -> None:
        role = self._dag.role
        for task in self._announced:  # The list grows, since a plain task waits for no turn.
            if role[task] == Role.PLAIN:
                self.announce_start(task)
        competing = (task for task in self._announced if role[task] != Role.PLAIN)
        for task in sorted(competing, key=self._place_in_line):
            self._tickets[task] = len(self._tickets)
            hold = self._last_hold.get(self._dag.needs[task, FIRST])
            if role[task] == Role.TAKE and hold:  # Its resource first ends what it has begun.
                self._held_up_by[task] = hold
        self._announced = []

    def _place_in_line(self, task: int) -> tuple[int, int]:
        precedence = self._dag.precedence
        return precedence.item(task) if task < len(precedence) else LAST, task

    def _next(self) -> int | None:
        """The lowest ticket that is able to start. Newcomers take theirs until one is found."""
        ticketed = (task for task in self._asking if task in self._tickets and self._is_able(task))
        if (task := min(ticketed, key=self._tickets.__getitem__, default=None)) is not None:
            return task
        for task in sorted(task for task in self._asking if task not in self._tickets):
            self._tickets[task] = len(self._tickets)
            if self._is_able(task):
                return task
        return None

    def _is_able(self, task: int) -> bool:
        hold = self._held_up_by.get(task)
        return (hold is None or hold.triggered) and self._asking[task][1]()


@dataclass(eq=False)
class Flow:
    route: list[int]
    size: float  # Infinite for one that goes on until it is stopped.
    top_rate: float
    done: simpy.Event
    moved: float = 0.0
    rate: float = 0.0


class FairLinks:
    """Max-min fair sharing: the plain statement of what kernels/sharing.py computes."""

    def __init__(self, env: simpy.Environment, capacity: Array) -> None:
        self._env, self._capacity = env, capacity
        self._active: list[Flow] = []
        self._updated = 0.0
        self._alarm: simpy.Event | None = None

    def carry(self, route: list[int], size: float, top_rate: float) -> Flow:
        self._advance(self._env.now - self._updated)
        self._active.append(flow := Flow(route, size, top_rate, self._env.event()))
        self._share()
        return flow

    def stop(self, flow: Flow) -> None:
        self._advance(self._env.now - self._updated)
        self._active = [other for other in self._active if other is not flow]
        self._share()

    def _advance(self, elapsed: float) -> None:
        self._updated = self._env.now
        for flow in self._active:
            flow.moved += flow.rate * elapsed

    def _ring(self, alarm: simpy.Event) -> None:
        if alarm is not self._alarm:
            return
        self._advance(alarm.value)  # type: ignore[arg-type]
        for flow in self._active:
            if flow.moved >= (1 - TOLERANCE) * flow.size:
                flow.done.succeed()
        self._active = [flow for flow in self._active if not flow.done.triggered]
        self._share()

    def _share(self) -> None:
        """Max-min fairness: fix the most constrained flow at its fair share, and repeat."""
        spare = {link: self._capacity[link] for flow in self._active for link in flow.route}
        rising = list(self._active)
        while rising:
            users = Counter(link for flow in rising for link in flow.route)
            for flow in rising:
                flow.rate = min([flow.top_rate, *(spare[k] / users[k] for k in flow.route)])
            rising.remove(slowest := min(rising, key=lambda flow: flow.rate))
            for link in slowest.route:
                spare[link] -= slowest.rate
        ends = (max(flow.size - flow.moved, 0.0) / flow.rate for flow in self._active)
        self._alarm = None
        if (wait := min(ends, default=np.inf)) < np.inf:
            self._alarm = self._env.timeout(wait, wait)
            self._alarm.callbacks.append(self._ring)


class TurnLock(simpy.Container):
    """Granted in order of asking, except that a holder may go on until its `turn` is over."""

    def __init__(self, env: simpy.Environment, capacity: int, turn: float) -> None:
        super().__init__(env, int(capacity), init=int(capacity))
        self._turn, self._switched = turn, 0.0
        self._asked: dict[simpy.Event, float] = {}

    def ask(self, amount: int) -> simpy.Event:
        request = self.get(amount)
        self._asked[request] = self._env.now
        return request

    def give_back(self, amount: int) -> None:
        line, now = self.get_queue, self._env.now
        if self._turn and line:
            waited = now - max(self._asked[line[0]], self._switched)
            just_asked = [each for each in line if now - self._asked[each] < 2 * LINGER]
            if just_asked and waited < self._turn:
                line.insert(0, line.pop(line.index(just_asked[0])))
            else:
                self._switched = now
        self.put(amount)


class SleepingLock:
    """Whoever finds it free takes it, even while a sleeper is being woken for it."""

    def __init__(self, env: simpy.Environment, room: int) -> None:
        self._env, self.room, self.released = env, room, 0.0
        self._sleepers: deque[tuple[float, simpy.Event]] = deque()
        self.is_waking = False

    def sleep(self) -> simpy.Event:
        """Its value is how long the sleeper then takes to wake."""
        self._sleepers.append((self._env.now, alarm := self._env.event()))
        return alarm

    def give_back(self, amount: int, latency: float, patience: float) -> bool:
        """Returns whether a thread had to be woken."""
        self.room, self.released = self.room + amount, self._env.now
        if self.is_waking or not self._sleepers:
            return False
        self.is_waking, (since, alarm) = True, self._sleepers.popleft()
        is_asleep = self._env.now - since >= patience
        alarm.succeed(latency * is_asleep)
        return is_asleep


class WorkerStore(simpy.Store):
    """Free workers. Of the jobs that wait for one, the lowest goes first."""

    GetQueue = SortedQueue

    def __init__(self, env: simpy.Environment, pools: WorkerPools, pool: int) -> None:
        super().__init__(env)
        self._polls, self._jobs = pools.polls, len(pools.start)
        self._master_is_busy = bool(pools.polls[pools.worker_pool == pool].any())
        self._asking: dict[int, int] = {}  # How often the master has polled since.

    def for_job(self, job: int) -> StoreGet:
        """Beyond the last job, it is a dismissal."""
        request = _JobRequest(self, job)
        request.callbacks.append(lambda _: self._take(request.value, job))
        return request

    def come_free(self, worker: int) -> None:
        if polls := self._polls[worker]:
            self._master_is_busy = False
            self._asking = {asker: seen + 1 for asker, seen in self._asking.items()}
            self._answer(polls)
        if self._master_is_busy:
            self._asking[worker] = 0
        else:
            self.put(worker)

    def _take(self, worker: Any, job: int) -> None:
        if self._polls[worker]:
            self._master_is_busy = job < self._jobs
            if not self._master_is_busy:
                self._answer(0)

    def _answer(self, polls: int) -> None:
        for asker in [asker for asker, seen in self._asking.items() if seen >= polls]:
            del self._asking[asker]
            self.put(asker)


class _JobRequest(StoreGet):
    def __init__(self, workers: WorkerStore, job: int) -> None:
        self.key = job  # What a SortedQueue goes by.
        super().__init__(workers)
