"""Max-min fair sharing of links, or of cores, among the flows that are under way.

Flows of different domains share nothing, so an event touches only its own domain.
"""

from typing import NamedTuple

import numpy as np

from simspt.kernels.dag import Flows
from simspt.kernels.jit import step
from simspt.support.arrays import NONE, Array

# Rates this close count as one level, and a flow with this share of its bytes left is done.
TOLERANCE = 1e-9
_UPDATED, _STEP = range(2)
_LEFT, _TOP_RATE, _RATE, _DUST = range(4)
TASK, BEHIND, _ROUTE = range(3)


class ActiveFlows(NamedTuple):
    domains: int
    # By domain.
    first: Array  # Of the list of its active flows.
    clock: Array
    next_end: Array
    is_stale: Array
    stale: Array  # The domains whose rates must be worked out again; there are `stale_count[0]`.
    stale_count: Array
    soonest: Array  # A tournament of the domains by `next_end`. The winner is in place 1.
    # By flow.
    entry: Array
    progress: Array
    rising: Array
    # By link.
    spare: Array
    users: Array

    @classmethod
    def empty(cls, flows: Flows) -> "ActiveFlows":
        count, links, domains = len(flows.size), len(flows.capacity), max(flows.domains, 1)
        soonest = np.tile(np.arange(domains, dtype=np.int32), 2)
        for place in range(domains - 1, 0, -1):
            soonest[place] = soonest[2 * place]
        return cls(
            domains=domains,
            first=np.full(domains, NONE, np.int32),
            clock=np.zeros((domains, 2)),
            next_end=np.full(domains, np.inf),
            is_stale=np.zeros(domains, np.uint8),
            stale=np.empty(domains, np.int32),
            stale_count=np.zeros(1, np.int64),
            soonest=soonest,
            entry=np.empty((count, 3), np.int32),
            progress=np.empty((count, 4)),
            rising=np.empty(count, np.int32),
            spare=np.empty(links),
            users=np.zeros(links, np.int32),
        )


@step
def next_end(traffic: ActiveFlows) -> float:
    return traffic.next_end[traffic.soonest[1]]  # type: ignore[no-any-return]


@step
def _plan(traffic: ActiveFlows, domain: int, end: float) -> None:
    ends, soonest = traffic.next_end, traffic.soonest
    ends[domain] = end
    place = (traffic.domains + domain) >> 1
    while place:
        one, other = soonest[2 * place], soonest[2 * place + 1]
        soonest[place] = other if ends[other] < ends[one] else one
        place >>= 1


@step
def advance(traffic: ActiveFlows, domain: int, now: float) -> None:
    """Move the bytes that have flowed since the last update, before the flows change."""
    if traffic.is_stale[domain]:
        return
    clock, progress, flow = traffic.clock, traffic.progress, traffic.first[domain]
    # The planned step is exact even where it is too small to show in `now`.
    is_planned = now == traffic.next_end[domain]
    elapsed = clock[domain, _STEP] if is_planned else now - clock[domain, _UPDATED]
    while flow != NONE:
        progress[flow, _LEFT] -= progress[flow, _RATE] * elapsed
        flow = traffic.entry[flow, BEHIND]
    clock[domain, _UPDATED], traffic.is_stale[domain] = now, True
    traffic.stale[traffic.stale_count[0]] = domain
    traffic.stale_count[0] += 1
    _plan(traffic, domain, np.inf)


@step
def begin(traffic: ActiveFlows, domain: int, flow: int, task: int, route: int) -> None:
    entry = traffic.entry
    entry[flow, TASK], entry[flow, BEHIND], entry[flow, _ROUTE] = task, traffic.first[domain], route
    traffic.first[domain] = flow


@step
def load(traffic: ActiveFlows, flow: int, size: float, top_rate: float) -> None:
    """With an infinite `size`, the flow goes on until it is removed."""
    progress = traffic.progress
    progress[flow, _LEFT], progress[flow, _TOP_RATE] = size, top_rate
    progress[flow, _DUST] = TOLERANCE * size if size < np.inf else 0.0


@step
def is_done(traffic: ActiveFlows, flow: int) -> bool:
    return bool(traffic.progress[flow, _LEFT] <= traffic.progress[flow, _DUST])


@step
def remove(traffic: ActiveFlows, domain: int, flow: int, ahead: int) -> None:
    """`ahead` is the flow before it in the list, or NONE."""
    if ahead == NONE:
        traffic.first[domain] = traffic.entry[flow, BEHIND]
    else:
        traffic.entry[ahead, BEHIND] = traffic.entry[flow, BEHIND]


@step
def stop(traffic: ActiveFlows, flows: Flows, flow: int, now: float) -> None:
    domain = flows.domain[traffic.entry[flow, _ROUTE]]
    advance(traffic, domain, now)
    ahead, each = NONE, traffic.first[domain]
    while each != flow:
        ahead, each = each, traffic.entry[each, BEHIND]
    remove(traffic, domain, flow, ahead)


@step
def _fair_rate(traffic: ActiveFlows, flows: Flows, flow: int) -> float:
    rate: float = traffic.progress[flow, _TOP_RATE]
    route = traffic.entry[flow, _ROUTE]
    for hop in range(flows.route_start[route], flows.route_start[route + 1]):
        rate = min(rate, traffic.spare[flows.route[hop]] / traffic.users[flows.route[hop]])
    return rate


@step
def share_anew(traffic: ActiveFlows, flows: Flows) -> None:
    for index in range(traffic.stale_count[0]):
        domain = traffic.stale[index]
        traffic.is_stale[domain] = False
        traffic.clock[domain, _STEP] = wait = _share(traffic, flows, domain)
        _plan(traffic, domain, traffic.clock[domain, _UPDATED] + wait)
    traffic.stale_count[0] = 0


@step
def _share(traffic: ActiveFlows, flows: Flows, domain: int) -> float:
    """Raise all rates together; a flow stops rising at its top rate or when a link is full.

    Returns the time until the first of them ends.
    """
    entry, progress, rising, flow = traffic.entry, traffic.progress, 0, traffic.first[domain]
    while flow != NONE:
        traffic.rising[rising], route = flow, entry[flow, _ROUTE]
        for hop in range(flows.route_start[route], flows.route_start[route + 1]):
            traffic.spare[flows.route[hop]] = flows.capacity[flows.route[hop]]
            traffic.users[flows.route[hop]] += 1
        rising, flow = rising + 1, entry[flow, BEHIND]
    soonest = np.inf
    while rising:
        level = np.inf
        for index in range(rising):
            flow = traffic.rising[index]
            progress[flow, _RATE] = _fair_rate(traffic, flows, flow)
            level = min(level, progress[flow, _RATE])
        for index in range(rising - 1, -1, -1):
            flow = traffic.rising[index]
            rate, route = progress[flow, _RATE], entry[flow, _ROUTE]
            if rate <= level * (1 + TOLERANCE):
                rising -= 1
                traffic.rising[index] = traffic.rising[rising]
                soonest = min(soonest, max(progress[flow, _LEFT], 0.0) / rate)
                for hop in range(flows.route_start[route], flows.route_start[route + 1]):
                    traffic.spare[flows.route[hop]] -= rate
                    traffic.users[flows.route[hop]] -= 1
    return soonest
