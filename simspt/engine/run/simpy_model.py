"""The rules of replay, as a SimPy model. The compiled evaluators must give the same answers.

Each task is a process. It waits for its predecessors, gets what its role needs, and takes its time.
A CPU or a link is a `Resource`, a lock is a `Container`, a mailbox is a `FilterStore`, and a pool
is a `Store` of free workers.

To add a primitive, give it a `Role` and a method in `SimpyModel.admission`. To change how tasks
spend their time, override `work`, as the model behind users' hooks does.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np
import simpy
from networkx.utils import UnionFind

from simspt.engine.run.simpy_resources import (
    Dispatcher,
    FairLinks,
    Flow,
    Process,
    SleepingLock,
    TurnLock,
    WorkerStore,
)
from simspt.kernels.dag import FIRST, ROW, SECOND, Costs, Outcome, Role, TaskDag
from simspt.support.arrays import NONE


class SimpyModel:
    def __init__(self, dag: TaskDag, costs: Costs) -> None:
        self.dag, self.costs, self.env = dag, costs, simpy.Environment(0.0)
        self.cost_class = dag.cost_class.copy()
        self.cost = costs.cost(dag.weight, dag.cost_class)
        self.second_cost = costs.cost(dag.weight, dag.second_class[dag.cost_class])

        self.dispatcher = Dispatcher(self.env, dag)
        self.resources = [simpy.Resource(self.env) for _ in range(dag.resources)]
        locks, sleeps = dag.locks, dag.locks.latency > 0
        self.locks = {
            lock: TurnLock(self.env, locks.capacity[lock], locks.turn[lock])
            for lock in set(locks.lock[~sleeps])
        }
        self.futexes = {
            lock: SleepingLock(self.env, locks.capacity[lock]) for lock in set(locks.lock[sleeps])
        }
        self.waking: dict[int, float] = {}  # By release.
        self.free_since: dict[int, float] = {}  # By acquire that slept.
        self.mailboxes = _mailboxes(self.env, dag)
        self.pools = [WorkerStore(self.env, dag.pools, pool) for pool in range(dag.pools.pools)]
        self.links = [FairLinks(self.env, dag.flows.capacity) for _ in range(dag.flows.domains)]
        self.occupants: dict[int, tuple[FairLinks, Flow]] = {}
        self.admission: dict[int, Callable[[int], Process]] = {
            Role.USE: self.use,
            Role.OFFER: self.offer,
            Role.TAKE: self.take,
            Role.ACQUIRE: self.acquire,
            Role.RELEASE: self.release,
            Role.FLOW: self.wait_turn,
            Role.OCCUPY: self.occupy,
            Role.VACATE: self.vacate,
            Role.ENLIST: self.enlist,
            Role.JOB: self.start_job,
            Role.DONE: self.end_job,
        }

        self.started = [self.env.event() for _ in range(dag.tasks)]
        self.ended = [self.env.event() for _ in range(dag.tasks)]
        self.matched = {relay: self.env.event() for relay in dag.relays()}
        self.order: list[int] = []
        self.partner = np.full(len(dag.takes.task), NONE, np.int32)
        self.worker = np.full(len(dag.pools.start), NONE, np.int32)

    def run(self) -> Outcome:
        """Simulate until every task has ended, or until nothing more can happen."""
        awaited = defaultdict(list, {relay: [event] for relay, event in self.matched.items()})
        for source, target, on_start in zip(*(c.tolist() for c in self.dag.edges()), strict=True):
            awaited[target].append((self.started if on_start else self.ended)[source])
        for task, role in enumerate(self.dag.role.tolist()):
            self.env.process(self.task(task, role, awaited[task]))
        for pool in range(len(self.pools)):
            self.env.process(self._dismiss(pool))
        everything = self.env.all_of(self.ended)
        # `env.run(everything)` would call a stall a fault, and say nothing of where it is.
        while not everything.triggered and self.env.peek() < simpy.core.Infinity:
            self.env.step()
        return self._outcome()

    def task(self, task: int, role: int, predecessors: list[simpy.Event]) -> Process:
        for predecessor in predecessors:  # noqa: UP028 (a list takes no values back)
            yield predecessor
        if role != Role.PLAIN:
            yield from self.admission[role](task)
            self.dispatcher.announce_start(task)
        self.order.append(task)
        self.started[task].succeed(self.env.now)
        yield from self.work(task, role)
        self.ended[task].succeed(self.env.now)

    def work(self, task: int, role: int) -> Process:
        if role == Role.FLOW and (size := self.size(task)):
            links, route = self.route(task)
            yield links.carry(route, size, size / self.cost.item(task)).done
        else:
            yield self.env.timeout(self.cost.item(task) + self.waking.get(task, 0.0))

    def size(self, task: int) -> float:
        """What a flow has to move. With nothing, it just lasts its cost."""
        flows, row, cost = self.dag.flows, self.dag.needs[task, ROW], self.cost[task]
        size = flows.size[row]
        if flows.follows_cost[row]:
            size = (
                cost - (1 - size) * self.dag.weight[task] * self.costs.scale[self.cost_class[task]]
            )
        return max(float(size), 0.0) if cost else 0.0

    def route(self, task: int) -> tuple[FairLinks, list[int]]:
        flows, row = self.dag.flows, self.dag.needs[task, ROW]
        job = flows.job[row]
        route = flows.route_of[row] if job == NONE else flows.worker_route[self.worker[job]]
        hops = flows.route[flows.route_start[route] : flows.route_start[route + 1]]
        return self.links[flows.domain[route]], hops.tolist()

    def occupy(self, task: int) -> Process:
        yield self.dispatcher.turn(task)
        row, (links, route) = self.dag.needs[task, ROW], self.route(task)
        self.occupants[row] = links, links.carry(route, np.inf, self.dag.flows.size.item(row))

    def vacate(self, task: int) -> Process:
        yield self.dispatcher.turn(task)
        links, flow = self.occupants.pop(self.dag.needs[task, ROW])
        links.stop(flow)

    def wait_turn(self, task: int) -> Process:
        yield self.dispatcher.turn(task)

    def use(self, task: int) -> Process:
        """Take both resources at once, when both are free. Each is held for its own time."""
        times = {FIRST: self.cost[task], SECOND: self.second_cost[task]}
        needs = self.dag.needs[task]
        holds = {needs[column]: time for column, time in times.items() if needs[column] != NONE}
        yield self.dispatcher.turn(task, lambda: not any(self.resources[r].count for r in holds))
        for resource, time in holds.items():
            self.dispatcher.watch(resource, self.env.process(self._hold(resource, time)))

    def acquire(self, task: int) -> Process:
        row, locks = self.dag.needs[task, ROW], self.dag.locks
        yield self.dispatcher.turn(task)
        if not (futex := self.futexes.get(locks.lock[row])):
            yield self.locks[locks.lock[row]].ask(locks.amount[row])
            return
        while futex.room < locks.amount[row]:
            yield self.env.timeout((yield futex.sleep()))
            yield self.dispatcher.turn(task)
            futex.is_waking, self.free_since[task] = False, futex.released
        futex.room -= locks.amount[row]

    def release(self, task: int) -> Process:
        row, locks = self.dag.needs[task, ROW], self.dag.locks
        yield self.dispatcher.turn(task)
        if not (futex := self.futexes.get(locks.lock[row])):
            self.locks[locks.lock[row]].give_back(locks.amount[row])
        elif futex.give_back(locks.amount[row], locks.latency.item(row), locks.patience.item(row)):
            self.waking[task] = locks.waking.item(row)

    def offer(self, task: int) -> Process:
        row = self.dag.needs[task, ROW]
        yield from self.use(task)
        if queues := set(self.dag.offers.queues[row].tolist()) - {NONE}:
            self.mailboxes[min(queues)].put((row, queues))

    def take(self, task: int) -> Process:
        """Only post the request. The take's relay stands for its completion."""
        yield self.dispatcher.turn(task)
        self.env.process(self._receive(self.dag.needs[task, ROW]))

    def enlist(self, task: int) -> Process:
        worker = self.dag.needs[task, ROW]
        yield self.dispatcher.turn(task)
        self.pools[self.dag.pools.worker_pool[worker]].come_free(worker)

    def start_job(self, task: int) -> Process:
        job, pools = self.dag.needs[task, ROW], self.dag.pools
        yield self.dispatcher.turn(task)
        self.worker[job] = worker = yield self.pools[pools.job_pool[job]].for_job(job)
        if len(pools.shift):
            work = pools.work[pools.work_start[job] : pools.work_start[job + 1]]
            self.cost_class[work] += pools.shift[worker]
            self.cost[work] = self.costs.cost(self.dag.weight[work], self.cost_class[work])

    def end_job(self, task: int) -> Process:
        job = self.dag.needs[task, ROW]
        yield self.dispatcher.turn(task)
        self.pools[self.dag.pools.job_pool[job]].come_free(self.worker[job])

    def _dismiss(self, pool: int) -> Process:
        pools = self.dag.pools
        yield self.env.all_of(self.started[task] for task in pools.start[pools.job_pool == pool])
        while True:
            worker = yield self.pools[pool].for_job(len(pools.start))
            self.matched[pools.dismissal.item(worker)].succeed()

    def _hold(self, resource: int, time: float) -> Process:
        with self.resources[resource].request() as request:
            yield request
            yield self.env.timeout(time)

    def _receive(self, take: int) -> Process:
        offers, takes = self.dag.offers, self.dag.takes
        queue = takes.queues.item(take, 0)
        offer, _ = yield self.mailboxes[queue].get(lambda message: queue in message[1])
        self.partner[take] = offer
        sender, receiver = offers.relay.item(offer), takes.relay.item(take)
        self.dispatcher.announce_match(sender, receiver)
        if sender != NONE:
            self.matched[sender].succeed()
        yield self.ended[offers.task[offer]]
        if receiver != NONE:
            self.matched[receiver].succeed()

    def _outcome(self) -> Outcome:
        start, end = (
            np.array([event.value if event.triggered else 0.0 for event in events], float)
            for events in (self.started, self.ended)
        )
        start[list(self.free_since)] = list(self.free_since.values())
        rank_finish = np.zeros(self.dag.ranks + 1)  # The last is for tasks of no rank.
        np.maximum.at(rank_finish, self.dag.finishes, end)
        stretched = np.flatnonzero(end != start + self.cost)
        return Outcome(
            start=start,
            order=np.array(self.order, np.int32),
            partner=self.partner,
            worker=self.worker,
            rank_finish=rank_finish[:-1],
            stretched=stretched,
            duration=(end - start)[stretched],
        )


def _mailboxes(env: simpy.Environment, dag: TaskDag) -> list[simpy.FilterStore]:
    """By queue. Queues that one offer can stand in share a store."""
    together = UnionFind()
    for queues in np.unique(dag.offers.queues, axis=0).tolist():
        together.union(*(queue for queue in queues if queue != NONE))
    stores: dict[int, simpy.FilterStore] = defaultdict(partial(simpy.FilterStore, env))
    return [stores[together[queue]] for queue in range(dag.queues)]
