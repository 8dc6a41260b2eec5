"""The rules of replay, as SimPy processes. The compiled evaluators must give the same answers.

Each task is a process that waits for its predecessors, then for its turn, and then runs. Turns are
dealt one at a time, whenever everything else that can happen at an instant has happened.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Generator
from typing import Any

import numpy as np
import simpy

from simspt.engine.network import FIRST, ROW, SECOND, Network, Outcome, Prices, Role
from simspt.engine.simpy_links import Links
from simspt.graph.tables import NONE

Process = Generator[simpy.Event, Any, None]
_AFTER_ALL_ELSE = simpy.events.EventPriority(2)


class SimpyReplay:
    def __init__(self, network: Network, prices: Prices) -> None:
        self.network = network
        self.env = env = simpy.Environment(0.0)
        # Tasks that spend their cost in some other way than a timeout; see hook.py.
        self.runners: dict[int, Callable[[float], Process]] = {}
        self.finished = False
        self._cost = prices.cost(network.weight, network.price).tolist()
        self._second_cost = prices.cost(network.weight, network.second_price[network.price])
        self._role = network.role.tolist()
        self._needs = network.needs.tolist()
        self._started = [env.event() for _ in range(network.tasks)]
        self._ended = [env.event() for _ in range(network.tasks)]
        self._matched = {
            relay: env.event()
            for relay in (*network.offers.relay.tolist(), *network.takes.relay.tolist())
            if relay != NONE
        }
        self._awaited: list[list[simpy.Event]] = [[] for _ in range(network.tasks)]
        self._successors: list[list[int]] = [[] for _ in range(network.tasks)]
        for source, target, on_start in zip(*(c.tolist() for c in network.edges()), strict=True):
            self._awaited[target].append((self._started if on_start else self._ended)[source])
            self._successors[source].append(target)
        for relay, matched in self._matched.items():
            self._awaited[relay].append(matched)
        self._unannounced = [len(events) for events in self._awaited]

        self._tickets: dict[int, int] = {}
        self._not_before: dict[int, float] = {}
        self._asking: set[int] = set()
        self._dealing = False
        self._free_at = [0.0] * network.resources
        self._room = network.locks.capacity.tolist()
        self._lock_lines: dict[int, deque[int]] = defaultdict(deque)
        self._posted: dict[int, deque[tuple[int, int]]] = defaultdict(deque)
        self._unexpected: dict[int, dict[int, None]] = defaultdict(dict)
        self._links = Links(env, network.flows)

        self._order: list[int] = []
        self._start, self._end = np.zeros(network.tasks), np.zeros(network.tasks)
        self._partner = np.full(len(network.takes.task), NONE, np.int32)

    def run(self) -> Outcome:
        """Simulate until every task has ended, or until nothing more can happen."""
        network, env = self.network, self.env
        self._announce([task for task, count in enumerate(self._unannounced) if not count])
        everything = env.all_of([env.process(self._life(task)) for task in range(network.tasks)])
        while not everything.triggered and env.peek() < np.inf:
            env.step()
        self.finished = everything.triggered
        rank_finish = np.zeros(network.ranks + 1)
        np.maximum.at(rank_finish, network.finishes, self._end)
        flows = np.flatnonzero(network.role == Role.FLOW)
        stretched = np.concatenate([flows, np.fromiter(self.runners, int)])
        duration = (self._end - self._start)[stretched]
        order = np.array(self._order, np.int32)
        return Outcome(self._start, order, self._partner, rank_finish[:-1], stretched, duration)

    def _life(self, task: int) -> Process:
        env, cost = self.env, self._cost[task]
        yield from self._awaited[task]
        if self._role[task] == Role.PLAIN:
            self._begin(task)
        else:
            self._asking.add(task)
            self._deal_soon()
            yield self._started[task]
        if task in self.runners:
            yield from self.runners[task](cost)
        elif self._role[task] == Role.FLOW:
            yield self._links.carry(self._needs[task][ROW], cost)
        else:
            yield env.timeout(cost)
        self._end[task] = env.now
        self._ended[task].succeed()

    def _begin(self, task: int) -> None:
        self._start[task] = self.env.now
        self._order.append(task)
        self._started[task].succeed()

    # Tickets and turns

    def _announce(self, tasks: list[int]) -> None:
        """Give early tickets to tasks whose ready time is now known, looking past plain ones."""
        if not self.network.early_tickets:
            return
        for task in tasks:
            if self._role[task] == Role.PLAIN:
                tasks += self._last_to_hear(self._successors[task])
        for task in sorted(task for task in tasks if self._role[task] != Role.PLAIN):
            self._tickets[task] = len(self._tickets)
            if self._role[task] == Role.TAKE and self._needs[task][FIRST] != NONE:
                self._not_before[task] = self._free_at[self._needs[task][FIRST]]

    def _last_to_hear(self, tasks: list[int]) -> list[int]:
        known = []
        for task in tasks:
            self._unannounced[task] -= 1
            if not self._unannounced[task]:
                known.append(task)
        return known

    def _deal_soon(self, _: object = None) -> None:
        if not self._dealing:
            self._dealing = True
            event = self.env.event()
            event._ok, event._value = True, None  # SimPy has no public way to set a priority.
            event.callbacks.append(self._deal)
            self.env.schedule(event, _AFTER_ALL_ELSE)

    def _deal(self, _: simpy.Event) -> None:
        """One turn: the lowest ticket able to start, or else the next ticket to be taken."""
        self._dealing = False
        ticketed = (task for task in self._asking if task in self._tickets and self._able(task))
        task = min(ticketed, key=self._tickets.__getitem__, default=None)
        if task is None:
            newcomers = sorted(task for task in self._asking if task not in self._tickets)
            for task in newcomers:
                self._tickets[task] = len(self._tickets)
                if self._able(task):
                    break
            else:
                return
        self._asking.remove(task)
        self._take_turn(task)
        self._deal_soon()

    def _resources(self, task: int) -> list[tuple[int, float]]:
        if self._role[task] not in (Role.USE, Role.OFFER):
            return []
        needs = self._needs[task]
        holds = (needs[FIRST], self._cost[task]), (needs[SECOND], float(self._second_cost[task]))
        return [(resource, held) for resource, held in holds if resource != NONE]

    def _able(self, task: int) -> bool:
        free = all(self._free_at[resource] <= self.env.now for resource, _ in self._resources(task))
        return free and self._not_before.get(task, 0.0) <= self.env.now

    def _take_turn(self, task: int) -> None:
        role, row = self._role[task], self._needs[task][ROW]
        for resource, held in self._resources(task):
            self._free_at[resource] = self.env.now + held
            self.env.timeout(held).callbacks.append(self._deal_soon)
        starting = [] if role == Role.ACQUIRE else [task]
        if role in (Role.ACQUIRE, Role.RELEASE):
            starting += self._use_lock(task, row)
        for each in starting:
            self._begin(each)
        relays = self._match(role, row) if role in (Role.OFFER, Role.TAKE) else []
        successors = [successor for each in starting for successor in self._successors[each]]
        self._announce(self._last_to_hear(successors + relays))

    # Locks and mailboxes

    def _use_lock(self, task: int, row: int) -> list[int]:
        """Ask for a lock or give it back, and return the requests that are granted."""
        locks = self.network.locks
        lock, line = locks.lock[row], self._lock_lines[locks.lock[row]]
        if self._role[task] == Role.ACQUIRE:
            line.append(task)
        else:
            self._room[lock] += locks.amount[row]
        granted = []
        while line and (amount := locks.amount[self._needs[line[0]][ROW]]) <= self._room[lock]:
            self._room[lock] -= amount
            granted.append(line.popleft())
        return granted

    def _match(self, role: int, row: int) -> list[int]:
        """Pair the offer or take with the oldest that fits, and return the relays set off."""
        offers, takes = self.network.offers, self.network.takes
        if role == Role.OFFER:
            offer, queues = row, [queue for queue in offers.queues[row] if queue != NONE]
            lines = [self._posted[queue] for queue in queues if self._posted[queue]]
            if not lines:
                for queue in queues:
                    self._unexpected[queue][offer] = None
                return []
            _, take = min(lines, key=lambda line: line[0]).popleft()
        else:
            take, queue = row, takes.queues[row, 0]
            if not self._unexpected[queue]:
                self._posted[queue].append((len(self._order), take))
                return []
            offer = next(iter(self._unexpected[queue]))
            for queue in offers.queues[offer]:
                self._unexpected[queue].pop(offer, None)
        self._partner[take] = offer
        sender, receiver = int(offers.relay[offer]), int(takes.relay[take])
        if sender != NONE:
            self._matched[sender].succeed()
        if receiver != NONE:
            self.env.process(self._deliver(offers.task[offer], receiver))
        return [relay for relay in (sender, receiver) if relay != NONE]

    def _deliver(self, offer_task: int, relay: int) -> Process:
        yield self._ended[offer_task]
        self._matched[relay].succeed()
