"""Max-min fair sharing of links among the flows that are under way."""

from typing import NamedTuple

import numpy as np

from simspt.kernels.dag import Flows
from simspt.kernels.jit import step
from simspt.support.arrays import Array

# Rates this close count as one level, and a flow with this share of its bytes left is done.
TOLERANCE = 1e-9
UPDATED, NEXT_END, STEP = range(3)


class ActiveFlows(NamedTuple):
    """Active flows fill the first `active[0]` places; `spare` and `users` go by link."""

    active: Array
    clock: Array
    task: Array
    row: Array
    left: Array
    top_rate: Array
    rate: Array
    rising: Array
    spare: Array
    users: Array

    @classmethod
    def empty(cls, flows: Flows) -> "ActiveFlows":
        places, links = len(flows.size), len(flows.capacity)
        return cls(
            np.zeros(1, np.int64),
            np.array([0.0, np.inf, 0.0]),
            np.empty(places, np.int32),
            np.empty(places, np.int32),
            np.empty(places),
            np.empty(places),
            np.empty(places),
            np.empty(places, np.int32),
            np.empty(links),
            np.zeros(links, np.int32),
        )


@step
def advance(traffic: ActiveFlows, now: float) -> None:
    """Move the bytes that have flowed since the last update."""
    clock = traffic.clock
    # The planned step is exact even where it is too small to show in `now`.
    elapsed = clock[STEP] if now == clock[NEXT_END] else now - clock[UPDATED]
    if elapsed:
        for place in range(traffic.active[0]):
            traffic.left[place] -= traffic.rate[place] * elapsed
    clock[UPDATED], clock[NEXT_END] = now, np.inf


@step
def begin(traffic: ActiveFlows, task: int, row: int, size: float, cost: float) -> None:
    place = traffic.active[0]
    traffic.active[0] += 1
    traffic.task[place], traffic.row[place] = task, row
    traffic.left[place], traffic.top_rate[place] = size, size / cost


@step
def remove(traffic: ActiveFlows, place: int) -> None:
    traffic.active[0] = last = traffic.active[0] - 1
    traffic.task[place], traffic.row[place] = traffic.task[last], traffic.row[last]
    traffic.left[place], traffic.top_rate[place] = traffic.left[last], traffic.top_rate[last]


@step
def _fair_rate(traffic: ActiveFlows, flows: Flows, place: int) -> float:
    rate: float = traffic.top_rate[place]
    row = traffic.row[place]
    for hop in range(flows.route_start[row], flows.route_start[row + 1]):
        rate = min(rate, traffic.spare[flows.route[hop]] / traffic.users[flows.route[hop]])
    return rate


@step
def share(traffic: ActiveFlows, flows: Flows) -> None:
    """Raise all rates together; a flow stops rising at its top rate or when a link is full."""
    rising = traffic.active[0]
    for place in range(rising):
        traffic.rising[place] = place
        row = traffic.row[place]
        for hop in range(flows.route_start[row], flows.route_start[row + 1]):
            traffic.spare[flows.route[hop]] = flows.capacity[flows.route[hop]]
            traffic.users[flows.route[hop]] += 1
    soonest = np.inf
    while rising:
        level = np.inf
        for index in range(rising):
            place = traffic.rising[index]
            traffic.rate[place] = _fair_rate(traffic, flows, place)
            level = min(level, traffic.rate[place])
        for index in range(rising - 1, -1, -1):
            place = traffic.rising[index]
            if traffic.rate[place] <= level * (1 + TOLERANCE):
                rising -= 1
                traffic.rising[index] = traffic.rising[rising]
                soonest = min(soonest, max(traffic.left[place], 0.0) / traffic.rate[place])
                row = traffic.row[place]
                for hop in range(flows.route_start[row], flows.route_start[row + 1]):
                    traffic.spare[flows.route[hop]] -= traffic.rate[place]
                    traffic.users[flows.route[hop]] -= 1
    traffic.clock[STEP], traffic.clock[NEXT_END] = soonest, traffic.clock[UPDATED] + soonest
