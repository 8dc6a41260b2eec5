"""Flows for the SimPy engine: the plain statement of what sharing.py computes."""

from collections import Counter
from dataclasses import dataclass

import simpy

from simspt.engine.network import Flows
from simspt.engine.sharing import TOLERANCE


@dataclass(eq=False)
class _Flow:
    route: list[int]
    size: float
    left: float
    top_rate: float
    done: simpy.Event
    rate: float = 0.0


class Links:
    def __init__(self, env: simpy.Environment, flows: Flows) -> None:
        self._env, self._flows = env, flows
        self._active: list[_Flow] = []
        self._updated = 0.0
        self._alarm: simpy.Event | None = None

    def carry(self, row: int, cost: float) -> simpy.Event:
        """Start a flow that would take `cost` alone; the event marks its end."""
        flows, size = self._flows, float(self._flows.size[row])
        if not cost or not size:
            return self._env.timeout(cost)
        self._advance(self._env.now - self._updated)
        route = flows.route[flows.route_start[row] : flows.route_start[row + 1]].tolist()
        self._active.append(flow := _Flow(route, size, size, size / cost, self._env.event()))
        self._share()
        return flow.done

    def _advance(self, elapsed: float) -> None:
        self._updated = self._env.now
        for flow in self._active:
            flow.left -= flow.rate * elapsed

    def _ring(self, alarm: simpy.Event) -> None:
        if alarm is not self._alarm:
            return
        self._advance(alarm.value)  # type: ignore[arg-type]
        for flow in self._active:
            if flow.left <= TOLERANCE * flow.size:
                flow.done.succeed()
        self._active = [flow for flow in self._active if not flow.done.triggered]
        self._share()

    def _share(self) -> None:
        """Max-min fairness: fix the most constrained flow at its fair share, and repeat."""
        spare = {link: self._flows.capacity[link] for flow in self._active for link in flow.route}
        rising = list(self._active)
        while rising:
            users = Counter(link for flow in rising for link in flow.route)
            for flow in rising:
                flow.rate = min([flow.top_rate, *(spare[k] / users[k] for k in flow.route)])
            rising.remove(slowest := min(rising, key=lambda flow: flow.rate))
            for link in slowest.route:
                spare[link] -= slowest.rate
        if self._active:
            wait = min(max(flow.left, 0.0) / flow.rate for flow in self._active)
            self._alarm = self._env.timeout(wait, wait)
            self._alarm.callbacks.append(self._ring)
